import numpy as np
import pytest
from scipy.special import expit
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss

import inknet
from inknet import Dataset, Dense, InknetError
from inknet.errors import TrainingInterruptedWarning
from inknet.nn.layers import initialize_weights
from inknet.nn.serialization import serialize_model
from inknet.training.members import merge_weights, split_weights


def compute_true_probabilities(samples):
    return expit(2 * samples[:, 0] * samples[:, 1] + 2 * np.sign(samples[:, 2]))


def make_table(row_count=1000, seed=0):
    rng = np.random.default_rng(seed)
    samples = rng.normal(size=(row_count, 4))
    return samples, (rng.random(row_count) < compute_true_probabilities(samples)).astype(int)


def compute_logits(weights, inputs):
    layer_count = len(weights) // 2
    for index in range(layer_count):
        inputs = inputs @ weights[f"{index}.weights"].T + weights[f"{index}.bias"]
        inputs = np.maximum(inputs, 0) if index < layer_count - 1 else inputs
    return inputs


@pytest.mark.parametrize("hidden", [[], [5], [5, 7, 3]])
def test_merge_weights_averages_logits_and_split_weights_inverts_it(hidden):
    rng, layers = np.random.default_rng(0), [*map(Dense, hidden), Dense(2, "linear")]
    members = [initialize_weights(layers, (6,), seed) for seed in range(3)]
    members = [{k: rng.normal(size=v.shape) for k, v in member.items()} for member in members]
    merged, inputs = merge_weights(layers, members), rng.normal(size=(10, 6))
    expected = np.mean([compute_logits(member, inputs) for member in members], axis=0)
    np.testing.assert_allclose(compute_logits(merged, inputs), expected, atol=1e-4)
    for name, array in merge_weights(layers, split_weights(layers, merged, 3)).items():
        np.testing.assert_allclose(array, merged[name], rtol=1e-6)


def test_train_on_table_nears_optimal_loss_with_honest_calibrated_score():
    data, (samples, labels) = make_table(8000), make_table(20_000, seed=1)
    model = inknet.train(data)
    score, probabilities = model.score(samples, labels), model.probabilities(samples)[:, 1]
    assert model.settings["name"] == "table"
    assert score.log_loss < 1.1 * log_loss(labels, compute_true_probabilities(samples))
    assert model.settings["validation_metrics"]["log_loss"] == pytest.approx(
        score.log_loss, rel=0.1
    )
    errors = np.bincount((probabilities * 10).astype(int), probabilities - labels)
    assert abs(errors).sum() / len(labels) < 0.02


def test_train_on_random_labels_reports_chance_level():
    rng = np.random.default_rng(0)
    model = inknet.train((rng.normal(size=(600, 30)), rng.integers(2, size=600)))
    assert model.settings["validation_score"] < 0.56


def test_train_on_many_classes_is_accurate():
    samples, labels = load_digits(return_X_y=True)
    model = inknet.train(Dataset(samples[::2], labels[::2], (64,)))
    assert model.score(samples[1::2], labels[1::2]) > 0.95


def test_train_gives_same_model_on_any_thread_count():
    contents = {serialize_model(inknet.train(make_table(), threads=count)) for count in (1, 2, 3)}
    assert len(contents) == 1


def test_train_with_hidden_and_epochs_sizes_members_and_runs_every_epoch():
    model = inknet.train(make_table(200), hidden=[10, 6], epochs=40, members=3)
    assert [layer.nodes for layer in model.layers] == [30, 18, 2]
    losses = [epoch.validation_loss for epoch in model.history]
    assert (len(losses), model.settings["best_epoch"]) == (40, np.argmin(losses) + 1)


def test_train_with_patience_keeps_best_epoch_on_validation_data():
    validation = inknet.load_data(make_table(300, seed=1))
    model = inknet.train(make_table(300), validation=validation, patience=2, calibrate=False)
    losses = [epoch.validation_loss for epoch in model.history]
    assert len(losses) == model.settings["best_epoch"] + 2
    assert model.score(validation).log_loss == pytest.approx(min(losses), rel=1e-4)


@pytest.mark.parametrize("recipe", ["table", "dense"])
def test_train_with_start_and_zero_rate_keeps_merged_network(recipe):
    data = make_table(300)
    start = inknet.train(data)
    model = inknet.train(data, recipe, start=start, rate=0, epochs=1)
    np.testing.assert_allclose(model.probabilities(data), start.probabilities(data), atol=1e-5)
    assert model.settings["validation_metrics"] is None  # `start` was trained on the folds.


@pytest.mark.parametrize("recipe", ["table", "dense"])
def test_train_with_sample_or_class_weights_shifts_probabilities(recipe):
    samples, labels = make_table(2000)[0], np.arange(2000) % 2
    for weights in {"sample_weight": 1 + 2 * labels}, {"class_weights": {1: 3}}:
        model = inknet.train((samples, labels), recipe, **weights)
        assert model.probabilities(samples)[:, 1].mean() == pytest.approx(0.75, abs=0.04)


def test_train_with_zero_sample_weights_ignores_those_labels():
    samples, labels = make_table(400)
    weights = np.arange(400) < 300
    first, second = (
        inknet.train((samples, values), sample_weight=weights)
        for values in (labels, np.where(weights, labels, 1 - labels))
    )
    assert serialize_model(first) == serialize_model(second)


@pytest.mark.parametrize("weights", [[1, 2], [-1] * 50, [np.nan] * 50, [0] * 50])
def test_train_with_invalid_sample_weight_raises(weights):
    with pytest.raises(InknetError, match="sample_weight"):
        inknet.train(make_table(50), sample_weight=weights)


def test_train_on_keyboard_interrupt_returns_kept_epoch():
    def interrupt_after_epochs(progress):
        if len(progress.history) == 5:
            raise KeyboardInterrupt

    with pytest.warns(TrainingInterruptedWarning):
        model = inknet.train(make_table(), progress=interrupt_after_epochs)
    assert model.settings["stopped"] == "interrupted"
    assert model.score(*make_table(seed=1)) > 0.7


@pytest.mark.parametrize("recipe", ["table", "dense"])
def test_train_with_large_vocabulary_learns_each_category(recipe):
    codes = np.random.default_rng(0).integers(2000, size=(20_000, 1))
    data = Dataset(codes, codes[:, 0] % 2, (1,), categories=(tuple(f"c{i}" for i in range(2000)),))
    assert inknet.train(data[:18_000], recipe).score(data[18_000:]) > 0.97


def test_sweep_winner_repeats_with_train():
    data = make_table(300)
    result = inknet.sweep(data, "table", rate=[0.001, 0.01], epochs=[8], seeds=1)
    model = inknet.train(data, result.recipe, validation=0.2)
    assert model.settings["validation_score"] == pytest.approx(result.best.accuracy, abs=1e-4)


def test_commands_on_kaggle_directory_write_submission(run_cli, tmp_path):
    rows = [f"{i},{'fm'[i % 2]},{i % 7 or ''},{1 - i % 2}" for i in range(1, 101)]
    (tmp_path / "ship").mkdir()
    (tmp_path / "ship/train.csv").write_text("\n".join(["PassengerId,Sex,Age,Survived", *rows]))
    (tmp_path / "ship/test.csv").write_text("PassengerId,Sex,Age\n201,m,\n202,f,3\n")
    assert "Validation score: 100.00%" in run_cli("train", "ship", "-o", "model").stdout
    assert run_cli("predict", "model", "ship").stdout.split() == [
        "PassengerId,Survived",
        "201,0",
        "202,1",
    ]
    assert "Input 'Sex': string" in run_cli("export", "model", "-o", "model.onnx").stdout
    assert "1 categorical" in run_cli("inspect", "model", "-o", "plots").stdout
    assert "(missing)" in run_cli("explain", "model", "ship/test.csv").stdout
