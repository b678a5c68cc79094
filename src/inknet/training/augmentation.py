"""Image augmentation: random affine and elastic transforms, drawn afresh for every sample."""

from dataclasses import dataclass
from math import radians

import numpy as np

from inknet._utils.typing import Array, IntArray
from inknet.errors import check_boolean, check_number
from inknet.kernels.arrays import allocate_aligned, copy_to_matrix
from inknet.kernels.jit.runtime import STEP, KernelCall
from inknet.kernels.jit.simd import LANES
from inknet.kernels.transforms import AUGMENT_SCRATCH_SIZE, CONTROL_POINT_COUNT, augment_images
from inknet.nn.batches import BatchLoader

_BORDER_PIXELS = 3  # Rows and columns of zeros that the kernel adds for bilinear interpolation.


@dataclass(frozen=True)
class Distortion:
    """The limits of image augmentation. Each amount is drawn uniformly from ± its limit.

    Parameters
    ----------
    rotation : float
        In degrees.
    zoom : float
        A fraction of the size, drawn separately for each axis.
    shear : float
        Horizontal pixels per pixel of height.
    shift, elastic : float
        Fractions of the image's shorter side. Shifts are rounded to whole pixels.
    flip : bool
        Whether to mirror half of the images horizontally. `Recipe.fade` lowers that fraction, so
        that classes that are mirror images of each other can still be learnt.
    """

    rotation: float = 0.0
    zoom: float = 0.0
    shear: float = 0.0
    shift: float = 0.0
    elastic: float = 0.0
    flip: bool = False

    def __post_init__(self) -> None:
        check_number("rotation", self.rotation, below=181)
        for name in "zoom", "shear", "shift", "elastic":
            check_number(name, getattr(self, name), below=1)
        check_boolean("flip", self.flip)


class Augmenter:
    """Augments the batch of `loader` in place. `seed`, of shape (1,), is read at every step."""

    def __init__(self, distortion: Distortion, loader: BatchLoader, seed: IntArray) -> None:
        self._loader, self._seed = loader, seed
        shorter_side = min(loader.shape[:2])
        self._full_limits = np.array(
            [
                radians(distortion.rotation),
                distortion.zoom,
                distortion.shear,
                distortion.shift * shorter_side,
                distortion.elastic * shorter_side,
                0.5 if distortion.flip else 0.0,  # The probability of a flip.
            ]
        )
        self._limits = self._full_limits.astype(np.float32)

    def set_strength(self, strength: float) -> None:
        """Scale the limits and the flip probability by `strength` (0 to 1), in bound calls too."""
        self._limits[:] = self._full_limits * strength

    def bind(self, rows: slice) -> KernelCall:
        """Return the kernel call that augments these rows of the batch."""
        height, width, channels = self._loader.shape
        column_and_channel_indices = np.indices((width, channels)).reshape(2, -1)
        padded_size = (height + _BORDER_PIXELS) * (width + _BORDER_PIXELS) * channels
        return augment_images(
            STEP,
            self._seed,
            rows.start,
            self._loader.values[rows],
            channels,
            self._limits,
            copy_to_matrix(_compute_control_point_weights(height)),
            copy_to_matrix(_compute_control_point_weights(width).repeat(channels, axis=0).T),
            copy_to_matrix(column_and_channel_indices),
            allocate_aligned(AUGMENT_SCRATCH_SIZE),
            allocate_aligned(padded_size + LANES),
        )


def _compute_control_point_weights(pixel_count: int) -> Array:
    """Return Gaussian interpolation weights of shape (pixel_count, CONTROL_POINT_COUNT)."""
    positions = np.linspace(0, CONTROL_POINT_COUNT - 1, pixel_count)
    weights = np.exp(-2 * (positions[:, None] - np.arange(CONTROL_POINT_COUNT)) ** 2)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
