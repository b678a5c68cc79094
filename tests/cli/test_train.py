"""`inknet train`."""

import resource
import signal

import numpy as np
import pytest

import inknet


@pytest.fixture
def digit_directory(mnist_train, tmp_path):
    for name, data in ("train.csv", mnist_train[:2000]), ("test.csv", mnist_train[-500:]):
        np.savetxt(tmp_path / name, np.c_[data.labels, data.samples], "%d", ",")
    return tmp_path


def list_filenames(directory):
    return sorted(path.name for path in directory.iterdir())


def test_train_test_set_reports_same_metrics_as_test_command(run_cli, digit_directory):
    trained = run_cli("train", "train.csv", "--test", "test.csv", "--json")
    assert (trained["samples"], trained["scored_on"]) == (2000, "test")
    assert trained["accuracy"] > 0.88
    tested = run_cli("test", trained["model"], "test.csv", "--json")
    assert tested["accuracy"] == np.trace(tested["confusion"]) / 500
    for metric in "accuracy", "log_loss", "balanced_accuracy", "majority_fraction":
        assert tested[metric] == trained[metric]


def test_train_from_model_keeps_earlier_file(run_cli, digit_directory):
    first = run_cli("train", "train.csv", "--hidden", "20x20", "--epochs", 1)
    assert "Training score" in first.stdout and "--validation" in first.stderr
    assert "gradient rule" in first.stderr
    original_bytes = (digit_directory / "book.safetensors").read_bytes()
    second = run_cli("train", "train.csv", "--from", "book.safetensors", "--validation", 0.25)
    assert "Validation score" in second.stdout and "1,500 samples" in second.stdout
    assert (digit_directory / "book.safetensors").read_bytes() == original_bytes
    assert len(inknet.load_model("book-2.safetensors").history) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "train.csv/model"], "Cannot write"),
        (["-o", "train.csv"], "also an input"),
        (["--test", "test.csv", "-o", "test.csv"], "also an input"),
        (["--from", "test.csv"], "not an inknet model"),
        (["--test", "missing.csv"], "missing.csv"),
    ],
)
def test_train_invalid_arguments_fail_before_training(run_cli, digit_directory, arguments, message):
    stderr = run_cli("train", "train.csv", *arguments, status=1).stderr
    assert message in stderr and "Recipe" not in stderr
    assert list_filenames(digit_directory) == ["test.csv", "train.csv"]


def test_train_imbalanced_table_prints_columns_and_metrics(run_cli, write_file):
    rng = np.random.default_rng(0)
    rows = (f"{row},{rng.normal()},{'fraud' if row % 50 == 0 else 'ok'}\n" for row in range(500))
    path = write_file("customer_id,amount,target\n" + "".join(rows))
    label, classes, ignored, *rest = run_cli("train", path, "--validation", 0.2).stdout.splitlines()
    assert "target" in label and "'fraud', 'ok'" in classes and "customer_id" in ignored
    assert "balanced accuracy 50.00%; the majority class is 98.00%" in "".join(rest)


def test_train_full_disk_keeps_existing_model(start_process, digit_directory):
    (digit_directory / "model").write_bytes(b"old")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    arguments = "-m", "inknet", "train", "train.csv", "--epochs", 1, "-o", "model"
    process = start_process(*arguments, preexec_fn=limit_file_size)
    stderr = process.communicate()[1]
    assert process.returncode == 1 and "Error: Cannot write model" in stderr
    assert (digit_directory / "model").read_bytes() == b"old"
    assert list_filenames(digit_directory) == ["model", "test.csv", "train.csv"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_train_signal_saves_partial_model(start_process, digit_directory, signal_number):
    process = start_process("-m", "inknet", "train", "train.csv", "--epochs", 1_000_000)
    next(line for line in process.stderr if line.startswith("Recipe"))
    process.send_signal(signal_number)
    assert "Interrupted" in process.stderr.read()
    assert process.wait(timeout=120) == 130
    model = inknet.load_model(digit_directory / "book.safetensors")
    assert model.settings["stopped"] == "interrupted"


def test_train_book_recipe_on_table_names_better_recipe(run_cli, write_file):
    path = write_file("x,label\n" + "".join(f"{row}.5,{row % 2}\n" for row in range(30)))
    assert "--recipe table" in run_cli("train", path, "--recipe", "book").stderr
