"""The `inknet sweep` command, the winner's command and the report."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

import inknet
from inknet.data.export import save_data
from inknet.sweeps.api import PreparedSweep, Sweep
from inknet.sweeps.grid import BOOK_EXPERIMENTS, SweepPlan
from inknet.sweeps.results import SweepRun


@pytest.fixture(autouse=True)
def data_files(small_mnist, tmp_path):
    save_data(small_mnist[:400], tmp_path / "train.npz")
    save_data(small_mnist[400:], tmp_path / "test.npz")


def test_sweep_command_with_test_set_reproduces_test_score(run_cli):
    name = "-it's $HOME; a.npz"
    Path("train.npz").rename(name)
    arguments = ["--test", "test.npz", "--hidden", "0,12", "--epochs", 2, "--rotate", 5]
    text = run_cli("sweep", *arguments, "--", name).stdout
    program, *command = shlex.split(text.splitlines()[-1])
    assert program == "inknet"
    assert f"scores {run_cli(*command, '--json')['accuracy']:.2%} on the 200 test" in text


def test_sweep_command_without_test_set_reproduces_first_seed(run_cli):
    arguments = ["--recipe", "dense", "--epochs", 3, "--batch", 16, "--balance", "--no-straighten"]
    result = run_cli("sweep", "train.npz", *arguments, "--seeds", 2, "--json")
    assert {"rate", "hidden", "epochs", "seed", "accuracy"} <= set(result["runs"][0])
    assert result["best"]["test_accuracy"] is None
    training = run_cli(*shlex.split(result["best"]["command"])[1:], "--json")
    assert training["accuracy"] == result["runs"][0]["accuracy"]


def test_sweep_table_options_apply_to_runs_and_winner_command(run_cli, write_file):
    rows = [f"note {row},{row % 7},{row % 2 + row / 100},{'ab'[row % 2]}" for row in range(40)]
    write_file("\n".join(["notes,ж,y,label", *rows]).encode("iso8859-5"), "table.csv")
    arguments = ["--ignore", "notes,ж", "--encoding", "iso8859-5", "--epochs", 1]
    command = run_cli("sweep", "table.csv", *arguments, "--json")["best"]["command"]
    assert " --ignore 'notes,ж' --encoding iso8859-5 " in command

    options = {"ignore": ["notes", "ж"], "encoding": "iso8859-5", "epochs": 1}
    result = inknet.sweep("table.csv", **options)
    assert (result.plan.shape, result.command) == ((1,), command)
    result = inknet.sweep("table.csv", inknet.RECIPES["book"], **options)
    model = eval(result.command, {"inknet": inknet, "data": "table.csv", "result": result})
    assert model.columns == ("y",)


def test_sweep_default_directory_depends_on_data(run_cli):
    first, repeated, other = (
        run_cli("sweep", name, "--epochs", 1, "--json")
        for name in ("train.npz", "train.npz", "test.npz")
    )
    assert (first["resumed"], repeated["resumed"], other["resumed"]) == (0, 3, 0)
    assert first["folder"] == repeated["folder"] != other["folder"]
    assert repeated["runs"] == first["runs"]


def test_sweep_all_diverged_exits_with_status_1(run_cli):
    result = run_cli("sweep", "train.npz", "--rate", "1e9,1e10", "--epochs", 1, "--json", status=1)
    assert result["best"] is None
    assert all(run["diverged"] for run in result["runs"])


def test_sweep_non_numeric_list_names_option_and_value(run_cli):
    message = run_cli("sweep", "train.npz", "--epochs", "1,five", status=2).stderr
    assert "--epochs" in message
    assert "'five'" in message


def test_sweep_with_input_as_output_keeps_the_file(run_cli, small_mnist):
    save_data(small_mnist, "results.csv")
    content = Path("results.csv").read_bytes()
    assert "input" in run_cli("sweep", "results.csv", "--epochs", 1, "-o", ".", status=1).stderr
    assert Path("results.csv").read_bytes() == content


def test_sweep_keyboard_interrupt_exits_with_status_130(run_cli, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(PreparedSweep, "run", raise_interrupt)
    assert "results.csv" in run_cli("sweep", "train.npz", status=130).stderr


def test_report_is_self_contained_and_escapes_data_name(small_mnist, tmp_path):
    data = replace(small_mnist, name="<script>x</script>")
    result = inknet.sweep(data, rate=[0.1, 0.2], hidden=5, epochs=[1, 2], folder=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;x" in page
    assert re.findall(r'(?:src|href)="(.{14})', page) == ["data:image/png"] * 2
    assert f"{result.best.accuracy:.2%}" in page


def compute_findings(get_accuracy):
    plan = SweepPlan(inknet.RECIPES["book"], BOOK_EXPERIMENTS, 1, (28, 28), 10)
    runs = tuple(SweepRun(setting, 0, get_accuracy(setting), 1.0) for setting in plan.settings)
    return Sweep(plan, runs, "data", 54_000, 6000).to_json()["findings"]


def test_findings_peaked_curve_describes_both_ends():
    findings = compute_findings(lambda setting: 0.95 - max(0, abs(setting.rate - 0.2) - 0.1) / 5)
    assert "too slowly: 0.01" in findings["rate"]
    assert "overshoot: 0.9" in findings["rate"]
    assert findings["rate"].endswith("0.1 to 0.3, holds.")


def test_findings_rising_curve_suggests_higher_values():
    findings = compute_findings(lambda setting: 0.5 + setting.rate / 4 + setting.epochs / 100)
    assert findings["rate"].startswith("Best: 0.9,")
    assert "overshoot" not in findings["rate"]
    assert "try higher values" in findings["epochs"]
    assert findings["epochs"].endswith("does not hold here.")
