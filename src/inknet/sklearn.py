"""inknet as a scikit-learn classifier. Requires the `sklearn` extra."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, assert_all_finite, check_consistent_length, check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from inknet._utils.formatting import format_list
from inknet._utils.typing import Array
from inknet.data.dataset import Dataset
from inknet.data.loading import load_data
from inknet.data.options import parse_shape
from inknet.data.sparse import SparseDataset, is_large_sparse, is_sparse, to_csr
from inknet.errors import InknetError
from inknet.nn.inputs import wrap_samples
from inknet.training.loop import create_run
from inknet.training.minibatch import OptimizerState
from inknet.training.recipes import Recipe, resolve_recipe
from inknet.training.task import prepare_task, to_sample_weights

_ARRAY_CHECKS: dict[str, Any] = {
    "dtype": (np.float64, np.float32, np.uint8),  # Any other is converted to the first.
    "accept_sparse": "csr",
    "ensure_all_finite": "allow-nan",
    "order": "C",
}
_FRAME_OPTIONS: dict[str, Any] = {"label": "none", "ignore": "none", "shape": "flat"}
_RECIPE_PARAMETERS = "hidden", "rate", "epochs", "batch", "weight_decay", "patience"
_PARTIAL_FIT_RATE = 0.002  # A constant rate must be lower than a schedule's peak.
_MAX_MERGED_VALUES = 100_000
_MAX_MERGED_COPIES = 10  # A more frequent sample belongs in every fold.


class NetClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A neural network classifier with calibrated probabilities.

    X may be an array, a sparse matrix or a data frame. Its columns may hold numbers on any scale,
    categories and missing values. Rows are treated as images only if `shape` is given.

    Parameters
    ----------
    recipe : str or Recipe
        A recipe's name, or a Recipe for settings that have no parameter here, such as layers.
        With `shape`, and for a model that `partial_fit` starts, "table" selects "dense".
    hidden, rate, epochs, batch, weight_decay, patience : optional
        As in `inknet.train`. None keeps the recipe's value.
    class_weight : "balanced" or mapping from class to weight, optional
    shape : (height, width) or (height, width, channels), optional
        The shape of the image in each row.
    random_state : int or RandomState, optional
    threads : int, optional
        Defaults to all cores.

    Attributes
    ----------
    classes_ : ndarray of shape (class_count,)
    model_ : Model
        The trained model, with `classes_` and the training data's column names.
    loss_curve_ : list of float
        The training loss of each epoch.
    """

    def __init__(
        self,
        recipe: str | Recipe = "table",
        *,
        hidden: int | Sequence[int] | None = None,
        rate: float | None = None,
        epochs: int | None = None,
        batch: int | None = None,
        weight_decay: float | None = None,
        class_weight: str | Mapping[Any, float] | None = None,
        patience: int | None = None,
        shape: tuple[int, ...] | None = None,
        random_state: Any = None,
        threads: int | None = None,
    ) -> None:
        self.recipe = recipe
        self.hidden = hidden
        self.rate = rate
        self.epochs = epochs
        self.batch = batch
        self.weight_decay = weight_decay
        self.class_weight = class_weight
        self.patience = patience
        self.shape = shape
        self.random_state = random_state
        self.threads = threads

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self.shape is None
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new model. After KeyboardInterrupt, which propagates, there is none.

        Parameters
        ----------
        X : array-like of shape (sample_count, feature_count)
        y : array-like of shape (sample_count,)
        sample_weight : array-like of shape (sample_count,), optional
            Each sample's relative weight in the loss.

        Returns
        -------
        self
        """
        self.__dict__.pop("model_", None)
        data = self._build_dataset(X, y, reset=True)
        self._reset_state(data.classes)
        recipe = self._resolve_recipe(data)
        if recipe.is_ensemble and self.class_weight is None:
            data, sample_weight = _merge_duplicates(data, sample_weight)
        return self._train_model(data, recipe, sample_weight)

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Train for one epoch at a constant rate. The first call's samples fix the encoding.

        Parameters
        ----------
        X : array-like of shape (sample_count, feature_count)
        y : array-like of shape (sample_count,)
        classes : array-like of shape (class_count,), optional
            Every class that `y` can hold in any call. Required in the first.
        sample_weight : array-like of shape (sample_count,), optional

        Returns
        -------
        self
        """
        is_first_call = not self.__sklearn_is_fitted__()
        data = self._build_dataset(X, y, reset=is_first_call)
        if is_first_call:
            if classes is None:
                raise InknetError("classes must be passed on the first call to partial_fit.")
            self._reset_state(classes)
        elif classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
            raise InknetError(
                f"classes is {unique_labels(classes)}; expected the first call's, {self.classes_}."
            )
        if unknown_labels := set(data.classes.tolist()) - set(self.classes_.tolist()):
            raise InknetError(
                f"y has the labels {format_list(sorted(unknown_labels))}; expected only those in "
                f"classes, {self.classes_}."
            )
        # A stream has no held-out samples to calibrate on, so it is trained without smoothing.
        recipe = self._resolve_recipe(data, is_partial=True)
        recipe = recipe.with_options(epochs=1, patience=None, calibrate=False)
        if not recipe.is_book:
            rate = _PARTIAL_FIT_RATE if self.rate is None else self.rate
            recipe = recipe.with_options(schedule="constant", rate=rate, smoothing=0.0)
        return self._train_model(data, recipe, sample_weight)

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Estimate each class's probability.

        Parameters
        ----------
        X : array-like of shape (sample_count, feature_count)

        Returns
        -------
        ndarray of shape (sample_count, class_count)
            In the order of `classes_`.
        """
        check_is_fitted(self)
        if self.model_.categories or _has_categories(X):
            samples = wrap_samples(self.model_, self._load_frame(X, reset=False).samples)
        else:
            samples = validate_data(self, X, reset=False, **_ARRAY_CHECKS)
        probabilities = self.model_.probabilities(samples, self.threads).astype(np.float64)
        return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))

    def predict_log_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Return the natural logarithm of `predict_proba(X)`."""
        return np.asarray(np.log(self.predict_proba(X)))

    def predict(self, X: ArrayLike) -> Array:
        """Predict the most probable class.

        Parameters
        ----------
        X : array-like of shape (sample_count, feature_count)

        Returns
        -------
        ndarray of shape (sample_count,)
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[class_indices])

    def _load_frame(self, X: Any, reset: bool) -> Dataset:
        """Load a table that may have categories, with every column as a feature."""
        if not hasattr(X, "columns"):
            X = X.toarray() if is_sparse(X) else np.asarray(X, getattr(X, "dtype", object))
            if X.ndim != 2:
                raise InknetError(f"X has shape {X.shape}; expected (n_samples, n_features).")
        validate_data(self, X, reset=reset, skip_check_array=True)
        if reset:
            return load_data(X, **_FRAME_OPTIONS)
        return self.model_.load_data(X, **_FRAME_OPTIONS)

    def _build_dataset(self, X: ArrayLike, y: ArrayLike, reset: bool) -> Dataset:
        """Wrap numbers directly, since `load_data` would infer a shape and a pixel scale."""
        samples: Any
        categories = None
        if _has_categories(X) or (not reset and self.model_.categories):
            labels = column_or_1d(y, warn=True)
            assert_all_finite(labels, input_name="y")
            table = self._load_frame(X, reset)
            samples, categories = table.samples, table.categories
            check_consistent_length(samples, labels)
        else:
            samples, labels = validate_data(self, X, y, reset=reset, **_ARRAY_CHECKS)
        data_class = Dataset
        if is_large_sparse(samples) and self.shape is None:
            data_class, samples = SparseDataset, to_csr(samples, "X")
        elif is_sparse(samples):
            samples = samples.toarray()
        check_classification_targets(labels)
        feature_names, label_name = getattr(self, "feature_names_in_", None), getattr(y, "name", "")
        return data_class(
            samples,
            np.array(labels.tolist()) if labels.dtype == object else labels,
            tuple(parse_shape(self.shape) or samples.shape[1:]),
            name="X",
            columns=None if feature_names is None else tuple(feature_names),
            label_column=label_name if label_name and isinstance(label_name, str) else None,
            categories=categories,
        )

    def _reset_state(self, classes: ArrayLike) -> None:
        self.classes_ = unique_labels(classes)
        if len(self.classes_) < 2:
            raise InknetError(f"Expected at least 2 classes, got 1 class: {self.classes_}.")
        self._optimizer_state, self._rng = OptimizerState(), check_random_state(self.random_state)

    def _resolve_recipe(self, data: Dataset, is_partial: bool = False) -> Recipe:
        options = {
            name: value for name in _RECIPE_PARAMETERS if (value := getattr(self, name)) is not None
        }
        if self.class_weight == "balanced":
            options["class_weights"] = "balanced"
        elif self.class_weight is not None:
            weights = compute_class_weight(self.class_weight, classes=self.classes_, y=data.labels)
            options["class_weights"] = dict(zip(self.classes_.tolist(), weights, strict=True))
        recipe, start = self.recipe, getattr(self, "model_", None)
        if recipe == "table" and (data.is_images or is_partial):
            recipe = "dense"
        elif is_partial and isinstance(recipe, Recipe):
            recipe = recipe.with_options(members=1)
        if start:
            options.pop("hidden", None)  # The model's layers are kept.
        return resolve_recipe(recipe, data, start, options)

    def _train_model(self, data: Dataset, recipe: Recipe, sample_weight: ArrayLike | None) -> Self:
        task = prepare_task(
            data,
            recipe,
            seed=int(self._rng.randint(np.iinfo(np.int32).max)),
            start=getattr(self, "model_", None),
            threads=self.threads,
            classes=self.classes_,
            detect_scale=False,
            sample_weight=sample_weight,
        )
        self.model_ = create_run(task, optimizer_state=self._optimizer_state).fit()
        self.loss_curve_ = [epoch.loss for epoch in self.model_.history]
        return self


def _merge_duplicates(
    data: Dataset, sample_weight: ArrayLike | None
) -> tuple[Dataset, ArrayLike | None]:
    """Replace a small table by its sorted distinct samples and the sum of each one's weights.

    Copies of a sample then cannot lie in both a member's training rows and its validation fold,
    and repeating a sample equals weighting it, as scikit-learn expects.
    """
    if is_sparse(data.samples) or data.samples.size > _MAX_MERGED_VALUES:
        return data, sample_weight
    weights = np.ones(len(data))
    if sample_weight is not None:
        weights = to_sample_weights(sample_weight, len(data))
    rows = np.flatnonzero(weights)
    records = np.c_[data.samples, np.searchsorted(data.classes, data.require_labels())][rows]
    _, first_indices, inverse, counts = np.unique(
        records.view(f"V{records[0].nbytes}").ravel(),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    if counts.max() > _MAX_MERGED_COPIES:
        return data, sample_weight
    totals = np.bincount(inverse, weights[rows])
    return data[rows[first_indices]], totals if np.ptp(totals) else None


def _has_categories(X: Any) -> bool:
    """Return True for a data frame with a non-numeric column, or an array with text in it."""
    if hasattr(X, "columns") and hasattr(X, "dtypes"):
        return not all(
            dtype.is_numeric() if hasattr(dtype, "is_numeric") else dtype.kind in "iufc"
            for dtype in X.dtypes
        )
    if isinstance(X, list | tuple):
        X = np.asarray(X, object)
    if not isinstance(X, np.ndarray):
        return False
    return X.dtype.kind == "U" or (X.dtype == object and str in map(type, X.flat))
