"""Fine-tuning only a reader's output layer, which takes milliseconds and suits interactive use."""

from dataclasses import replace

import numpy as np

from inknet._utils.typing import Array, FloatArray
from inknet.data.dataset import Dataset
from inknet.nn.batches import BatchLoader
from inknet.nn.inference import InferenceEngine
from inknet.nn.layers import select_weights
from inknet.nn.model import Model
from inknet.nn.preprocessing import Preprocessor
from inknet.reading import judging
from inknet.reading.adapting import (
    AUGMENTATION,
    choose_repeat_count,
    load_replay_samples,
    make_fine_tuning_recipe,
)
from inknet.training.augmentation import Augmenter
from inknet.training.loop import train

# New samples are repeated to about this many rows. Every copy but the first is augmented.
_TARGET_NEW_ROW_COUNT = 600
_EPOCHS = 4
_LEARNING_RATE = 0.01  # At 0.003, a label that contradicts a confident reading may not be learnt.


class OutputLayerTuner:
    """Fine-tunes the output layer of `reader`. Thread-safe.

    The other layers are frozen, so the features of the replay samples are computed only once.

    Parameters
    ----------
    reader : a model with a "not a digit" class and a dense last hidden layer.
    """

    def __init__(self, reader: Model) -> None:
        self._reader = judging.unfold(reader)
        self._output_prefix = f"{len(reader.layers) - 1}."
        self._feature_engine = InferenceEngine(
            reader.layers[:-1], reader.weights, reader.preprocessor, normalize=False
        )
        replay_glyphs, self._replay_labels = load_replay_samples()
        self._replay_features = self._compute_features(replay_glyphs)
        output_weights = select_weights(self._reader.weights, self._output_prefix)
        self._initial_layer = Model(
            self._reader.layers[-1:],
            {f"0.{name}": array for name, array in output_weights.items()},
            Preprocessor.make_identity(self._replay_features.shape[1]),
            self._reader.classes,
            self._reader.settings | {"layers": []},
        )

    def train_output_layer(self, glyphs: Array, labels: Array) -> Model:
        """Return the fine-tuned output layer, as a model of one layer for `build_reader`.

        Parameters
        ----------
        glyphs : uint8 array of shape (count, 784).
        labels : integer array of shape (count,), from 0 to 9.
        """
        repeat_count = choose_repeat_count(len(glyphs), _TARGET_NEW_ROW_COUNT)
        augmented_glyphs = self._augment_glyphs(np.tile(glyphs, (repeat_count - 1, 1)))
        features = self._compute_features(np.concatenate([glyphs, augmented_glyphs]))
        data = Dataset(
            np.concatenate([features, self._replay_features]),
            np.concatenate([np.tile(labels, repeat_count), self._replay_labels]),
            self._initial_layer.shape,
            "features",
        )
        recipe = make_fine_tuning_recipe(self._initial_layer)
        recipe = replace(recipe, epochs=_EPOCHS, rate=_LEARNING_RATE)
        return train(data, recipe, start=self._initial_layer, threads=1)

    def build_reader(self, output_layer: Model) -> Model:
        """Return a copy of the reader with `output_layer`, a result of `train_output_layer`."""
        weights = dict(self._reader.weights)
        for name, array in select_weights(output_layer.weights, "0.").items():
            weights[self._output_prefix + name] = array
        return judging.fold(replace(self._reader, weights=weights))

    def _compute_features(self, glyphs: Array) -> FloatArray:
        return self._feature_engine.run(glyphs, threads=1)[0]

    def _augment_glyphs(self, glyphs: Array) -> FloatArray:
        loader = BatchLoader(self._reader.preprocessor, len(glyphs))
        loader.values[:] = glyphs
        augmenter = Augmenter(AUGMENTATION, loader, seed=np.zeros(1, np.int64))
        augmenter.bind(slice(0, len(glyphs))).run()
        return loader.values
