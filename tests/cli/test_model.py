"""`inknet test`, `predict` and `export`."""

import csv
import io
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image, ImageOps

import inknet
from inknet.data.export import save_data


@pytest.fixture
def model_path(book_model, tmp_path):
    book_model.save(tmp_path / "model")
    return tmp_path / "model"


def test_test_command_default_data_prints_confusion_matrix(run_cli, model_path, mnist_test):
    stdout = run_cli("test", model_path).stdout
    expected = inknet.load_model(model_path).score(mnist_test)
    assert f"Score: {expected:.2%} of 10,000 samples" in stdout
    assert stdout.splitlines()[-1].split()[2:] == list(map(str, expected.confusion[9]))


def test_export_writes_valid_onnx(run_cli, model_path):
    assert run_cli("export", model_path, "-o", "model.onnx", "--json")["features"] == 784
    onnx.checker.check_model("model.onnx")


def test_predict_without_identifiers_writes_image_ids(run_cli, model_path, mnist_test, tmp_path):
    digits = mnist_test[:40]
    save_data(replace(digits, labels=None), "test.csv")
    labels = inknet.load_model(model_path).predict(digits).tolist()
    arguments = "predict", model_path, "test.csv"
    assert run_cli(*arguments, "-o", "out.csv", "--json")["labels"] == labels
    expected = "ImageId,Label\n" + "".join(f"{n},{label}\n" for n, label in enumerate(labels, 1))
    assert (tmp_path / "out.csv").read_bytes().decode() == run_cli(*arguments).stdout == expected


def test_predict_directory_with_identifiers_writes_submission(run_cli, write_file, tmp_path):
    rows = (f"{row},{row % 2},{row % 2 * 30 + row / 100},{row % 3}\n" for row in range(1, 101))
    write_file("PassengerId,Survived,Fare,Pclass\n" + "".join(rows), "ship/train.csv")
    write_file("PassengerId,Fare,Pclass\n892,30.5,1\n0893,0.5,2\n", "ship/test.csv")
    run_cli("train", "ship", "-o", "model")
    for _ in range(2):  # An earlier submission in the directory is not an input.
        run_cli("predict", "model", "ship", "-o", "ship/submission.csv")
    assert (tmp_path / "ship/submission.csv").read_text() == "PassengerId,Survived\n892,1\n0893,0\n"


def test_predict_probabilities_adds_column_per_class(run_cli, model_path, mnist_test):
    save_data(mnist_test[:5], "test.npz")
    arguments = "predict", model_path, "test.npz", "--probabilities"
    header, *rows = csv.reader(io.StringIO(run_cli(*arguments).stdout))
    expected = inknet.load_model(model_path).probabilities(mnist_test[:5])
    assert header == ["ImageId", "Label", *"0123456789"]
    np.testing.assert_array_equal(np.array(rows, np.float32)[:, 2:], expected)
    np.testing.assert_array_equal(run_cli(*arguments, "--json")["probabilities"], expected)


def test_predict_one_dark_on_light_image_prints_its_digit(run_cli, model_path, mnist_test):
    ImageOps.invert(Image.fromarray(mnist_test.samples[0].reshape(28, 28))).resize((140, 140)).save(
        "photo.jpg"
    )
    assert run_cli("predict", model_path, "photo.jpg", "--json")["labels"] == [7]


def test_predict_reordered_columns_matches_by_name_and_escapes_formulas(run_cli, write_file):
    rows = "".join(f"{n}.5,0.5,=up\n0.5,{n}.5,@down\n" for n in range(3, 40))
    inknet.train(write_file("a,b,label\n" + rows), epochs=30).save("model")
    stdout = run_cli("predict", "model", write_file("b,a\n0.5,30\n30,0.5\n")).stdout
    assert stdout == "ImageId,Label\n1,'=up\n2,'@down\n"
