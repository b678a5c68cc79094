from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inknet
from inknet import InknetError
from inknet.sweeps import store
from inknet.sweeps.grid import Setting
from inknet.sweeps.results import SweepRun
from inknet.sweeps.store import open_results
from inknet.training import loop

pytestmark = pytest.mark.usefixtures("skip_report")

GRID = {"rate": [0.1, 0.2, 0.3], "hidden": 8, "epochs": 2, "seeds": 1, "threads": 1}
FINGERPRINT = "sweep-0123456789ab"


def test_sweep_interrupted_mid_run_saves_only_finished_runs(small_mnist, tmp_path, monkeypatch):
    run_epochs, run_count = loop.run_epochs, 0

    def interrupt_second_run(*args, **kwargs):
        nonlocal run_count
        run_count += 1
        for position in run_epochs(*args, **kwargs):
            yield position
            if run_count == 2:
                raise KeyboardInterrupt

    monkeypatch.setattr(loop, "run_epochs", interrupt_second_run)
    with pytest.raises(KeyboardInterrupt):
        inknet.sweep(small_mnist, folder=tmp_path, **GRID)
    result = inknet.sweep(small_mnist, folder=tmp_path, **GRID)
    assert (result.resumed, run_count) == (1, 4)
    expected = inknet.sweep(small_mnist, **GRID)
    assert [run.accuracy for run in result.runs] == [run.accuracy for run in expected.runs]


def test_sweep_overlapping_grid_reuses_runs_and_ranks_only_its_own(small_mnist, tmp_path):
    inknet.sweep(small_mnist, folder=tmp_path, **GRID)
    result = inknet.sweep(small_mnist, folder=tmp_path, **GRID | {"rate": [0.01, 0.1]})
    assert result.resumed == 1
    assert {setting.rate for setting in result.outcomes} == {0.01, 0.1}
    assert len((tmp_path / "results.csv").read_text().splitlines()) == 1 + 4


@pytest.mark.parametrize(
    "change", ["pixel", "label", "own_validation", "validation", "rule", "recipe"]
)
def test_sweep_changed_data_or_options_raises_and_keeps_results(small_mnist, tmp_path, change):
    inknet.sweep(small_mnist, folder=tmp_path, **GRID)
    content = (tmp_path / "results.csv").read_bytes()
    samples, labels = small_mnist.samples.copy(), small_mnist.labels.copy()
    samples[300, 5] += change == "pixel"
    labels[0] += change == "label"
    validation = small_mnist[:50] if change == "own_validation" else None
    data = replace(small_mnist, samples=samples, labels=labels, validation=validation)
    changed_options = {"validation": 0.3, "rule": "gradient", "recipe": "dense"}
    options = {change: changed_options[change]} if change in changed_options else {}
    with pytest.raises(InknetError, match="fingerprint"):
        inknet.sweep(data, folder=tmp_path, **GRID, **options)
    assert (tmp_path / "results.csv").read_bytes() == content


def test_sweep_changed_source_code_raises(small_mnist, tmp_path, write_file, monkeypatch):
    write_file("RATE = 0.1", "old/training/loop.py")
    write_file("RATE = 0.2", "new/training/loop.py")
    monkeypatch.setattr(store, "_PACKAGE_DIRECTORY", tmp_path / "old")
    inknet.sweep(small_mnist, folder=tmp_path, **GRID)
    monkeypatch.setattr(store, "_PACKAGE_DIRECTORY", tmp_path / "new")
    with pytest.raises(InknetError, match="fingerprint"):
        inknet.sweep(small_mnist, folder=tmp_path, **GRID)


@pytest.mark.parametrize("name", ["results.csv", "report.html"])
def test_sweep_unrelated_file_raises_and_keeps_it(small_mnist, tmp_path, write_file, name):
    path = write_file("unrelated", name)
    with pytest.raises(InknetError, match=name):
        inknet.sweep(small_mnist, folder=tmp_path, **GRID)
    assert path.read_text() == "unrelated"


def test_sweep_locked_directory_raises(small_mnist, tmp_path):
    with open_results(tmp_path, FINGERPRINT), pytest.raises(InknetError, match="locked"):
        inknet.sweep(small_mnist, folder=tmp_path, **GRID)


def test_open_results_invalid_row_names_its_line(tmp_path):
    with open_results(tmp_path, FINGERPRINT), (tmp_path / "results.csv").open("a") as file:
        file.write(f"0.1,8,1,0,95,0.1,{FINGERPRINT}\n")
    with pytest.raises(InknetError, match="Line 2"), open_results(tmp_path, FINGERPRINT):
        pass


HIDDEN_SIZES = st.lists(st.integers(1, 999), max_size=3).map(tuple)
SETTINGS = st.builds(Setting, st.floats(0, 1e9), HIDDEN_SIZES, st.integers(1, 99))
ACCURACIES = st.none() | st.floats(0, 1)
RUNS = st.builds(SweepRun, SETTINGS, st.integers(0, 9), ACCURACIES, st.floats(0, 1e3))


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(RUNS, min_size=1, max_size=4), st.integers(0, 20), st.sampled_from(["\n", "\r\n"]))
def test_open_results_truncated_file_keeps_complete_rows(
    tmp_path_factory, runs, truncated_length, newline
):
    directory = tmp_path_factory.mktemp("results")
    with open_results(directory, FINGERPRINT) as (_, append_run):
        for run in runs:
            append_run(run)
    path = directory / "results.csv"
    text = path.read_text()
    path.write_text(text[: len(text) - truncated_length], "utf-8-sig", newline=newline)
    with open_results(directory, FINGERPRINT) as (saved_runs, append_run):
        assert saved_runs == (runs if truncated_length <= 1 else runs[:-1])
        append_run(runs[0])
    with open_results(directory, FINGERPRINT) as (reloaded_runs, _):
        assert reloaded_runs == [*saved_runs, runs[0]]
