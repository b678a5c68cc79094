import threading
from dataclasses import replace

import joblib
import numpy as np
import pytest

import inknet
from inknet import InknetError
from inknet.sweeps import runner
from inknet.sweeps.grid import make_plan

GRID = {"rate": [0.1, 0.3], "hidden": [8, "12x6"], "epochs": [1, 3], "seeds": 2}
TIMEOUT_SECONDS = 60


def list_scores(result):
    return [(run.setting, run.seed, run.accuracy) for run in result.runs]


@pytest.fixture(scope="module")
def serial_result(small_mnist):
    return inknet.sweep(small_mnist, threads=1, **GRID)


@pytest.mark.parametrize(
    ("recipe", "options", "job_count"),
    [
        ("book", {}, 2),
        ("dense", {}, 4),
        ("dense", {"schedule": "constant"}, 2),
        ("book", {"distortion": inknet.Distortion(rotation=20), "fade": 0.9}, 4),
    ],
)
def test_sweep_each_run_equals_separate_training(small_mnist, recipe, options, job_count):
    grid = {"rate": 0.02, "hidden": 9, "epochs": [1, 3], "seeds": 2}
    result = inknet.sweep(small_mnist, recipe, **grid, **options)
    assert len(result.plan.make_jobs()) == job_count
    assert len(result.runs) == 4
    split = runner.ValidationSplit.from_dataset(small_mnist, 0.2)
    for run in result.runs:
        model = inknet.train(
            split.training, recipe, seed=run.seed, **run.setting.options, **options
        )
        assert run.accuracy == model.score(split.validation)


def test_sweep_calibrates_only_the_winner(small_mnist, monkeypatch):
    calibrate_flags = []

    def record_calibrate_flag(data, recipe, **kwargs):
        calibrate_flags.append(recipe.calibrate)
        return inknet.train(data, recipe, **kwargs)

    monkeypatch.setattr(runner, "train", record_calibrate_flag)
    inknet.sweep(small_mnist, "dense", hidden=4, epochs=1, seeds=2, test=small_mnist[:50])
    assert calibrate_flags == [False, False, True]


def test_sweep_outcomes_are_ranked_by_mean_accuracy(serial_result):
    means = [summary.accuracy for summary in serial_result.outcomes.values()]
    assert len(means) == 8
    assert means == sorted(means, reverse=True)
    best = serial_result.best
    scores = [run.accuracy for run in serial_result.runs if run.setting == best.setting]
    assert best.accuracy == pytest.approx(np.mean(scores))
    assert best.spread == pytest.approx(np.std(scores, ddof=1))


def test_sweep_tied_settings_prefers_lowest_cost():
    labels = np.arange(200) % 2
    samples = np.column_stack([labels, 1 - labels]).astype(float)
    result = inknet.sweep((samples, labels), "book", rate=0.5, hidden=[40, 4], epochs=[30, 20])
    assert {summary.accuracy for summary in result.outcomes.values()} == {1}
    assert result.best.setting == (0.5, (4,), 20)


def test_sweep_test_set_scores_winner_without_affecting_runs(small_mnist, serial_result):
    mislabelled = replace(small_mnist[:100], labels=small_mnist.labels[100:200])
    result = inknet.sweep(small_mnist, test=mislabelled, **GRID)
    assert list_scores(result) == list_scores(serial_result)
    assert result.test_accuracy == inknet.train(small_mnist, result.recipe).score(mislabelled)


def test_sweep_python_command_reproduces_first_seed(small_mnist, serial_result):
    namespace = {"inknet": inknet, "data": small_mnist, "result": serial_result}
    model = eval(serial_result.command, namespace)
    assert model.settings["validation_score"] == serial_result.best.runs[0].accuracy


def test_sweep_own_validation_split_is_used_unless_fraction_is_given(small_mnist):
    data = replace(small_mnist[:400], validation=small_mnist[400:550])
    grid = {"hidden": 8, "epochs": 2, "seeds": 1}
    result = inknet.sweep(data, **grid)
    assert (result.training_samples, result.validation_samples) == (400, 150)
    model = eval(result.command, {"inknet": inknet, "data": data, "result": result})
    assert result.runs[0].accuracy == model.score(data.validation)
    assert result.runs[0].accuracy == model.settings["validation_score"]
    assert "Trained on all 400 samples" in str(inknet.sweep(data, test=small_mnist[550:], **grid))
    result = inknet.sweep(data, validation=0.25, **grid)
    assert (result.training_samples, result.validation_samples) == (300, 100)


@pytest.mark.usefixtures("skip_report")
def test_sweep_diverged_run_is_recorded_and_others_continue(small_mnist, tmp_path):
    grid = {"rate": [0.01, 1e9], "hidden": 8, "epochs": 2, "seeds": 1, "folder": tmp_path}
    result = inknet.sweep(small_mnist, "dense", **grid)
    assert [run.accuracy is None for run in result.runs] == [False, True]
    assert result.best.setting.rate == 0.01
    assert "diverged at 1000000000.0" in str(result)
    assert inknet.sweep(small_mnist, "dense", **grid).resumed == 2


def test_make_plan_without_axes_plans_book_experiments_or_rates(small_mnist):
    plan = make_plan(replace(small_mnist, shape=(784,)), None, {}, 1, {})
    assert plan.recipe.name == "book"
    assert [grid.varied_axes for grid in plan.grids] == [["rate"], ["epochs"], ["hidden"]]
    assert (len(plan.settings), len(plan.make_jobs())) == (17, 12)
    assert make_plan(small_mnist, "fast", {}, 1, {}).grids[0].varied_axes == ["rate"]


def test_run_jobs_concurrent_jobs_divide_the_threads(small_mnist, monkeypatch):
    thread_counts = []

    def record_thread_count(*args, threads, **kwargs):
        thread_counts.append(threads)
        return inknet.train(*args, threads=threads, **kwargs)

    monkeypatch.setattr(runner, "train", record_thread_count)
    monkeypatch.setattr(runner, "resolve_thread_count", lambda _: 4)
    inknet.sweep(small_mnist, rate=[0.1, 0.2], hidden=4, epochs=1, seeds=1)
    inknet.sweep(small_mnist, rate=[0.1, 0.2], hidden=4, epochs=1, seeds=3)
    assert thread_counts == [2] * 2 + [1] * 6


def test_run_jobs_interrupt_cancels_jobs_on_other_threads(small_mnist, monkeypatch):
    both_started, stop_reasons = threading.Barrier(2, timeout=TIMEOUT_SECONDS), []

    def train_after_barrier(*args, **kwargs):
        both_started.wait()
        model = inknet.train(*args, **kwargs)
        stop_reasons.append(model.settings["stopped"])
        return model

    def interrupt_after_first_run(progress):
        if progress.done:
            raise KeyboardInterrupt

    monkeypatch.setattr(runner, "train", train_after_barrier)
    monkeypatch.setattr(runner, "resolve_thread_count", lambda _: 2)
    grid = {"hidden": 4, "epochs": [1, 20_000], "seeds": 1}
    with pytest.raises(KeyboardInterrupt):
        inknet.sweep(small_mnist, "dense", progress=interrupt_after_first_run, **grid)
    assert stop_reasons == [None, "on request"]


def test_sweep_on_dask_cluster_matches_serial_result(small_mnist, serial_result):
    from distributed import Client, get_task_stream

    cluster_options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": "127.0.0.1:0"}
    with (
        Client(host="127.0.0.1", **cluster_options),
        get_task_stream() as tasks,
        joblib.parallel_config(backend="dask"),
    ):
        result = inknet.sweep(small_mnist, **GRID)
    assert len(tasks.data) == len(result.plan.make_jobs())
    assert list_scores(result) == list_scores(serial_result)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"rate": []}, r"rate .* \[\]"),
        ({"rate": [0.1, float("nan")]}, "rate .* nan"),
        ({"epochs": [1.5]}, "epochs .* 1.5"),
        ({"hidden": "ten"}, "'ten'"),
        ({"hidden": [5, 3_000_000]}, "3,000,000"),
        ({"seeds": 0}, "seeds .* 0"),
        ({"epochs": range(1, 5000)}, "14,997 runs"),
        ({"patience": 2}, "patience .* 2"),
        ({"colour": 1}, "'colour'"),
        ({"test": (np.zeros((2, 784)), ["a", "b"])}, "'a'"),
    ],
)
def test_sweep_invalid_argument_raises_before_writing(small_mnist, tmp_path, options, expected):
    with pytest.raises(InknetError, match=expected):
        inknet.sweep(small_mnist, folder=tmp_path, **options)
    assert not list(tmp_path.iterdir())
