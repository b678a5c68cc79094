"""The loading, deskewing and augmentation kernels, against NumPy."""

import numpy as np
import pytest

from inknet import Distortion
from inknet.kernels import transforms
from inknet.kernels.arrays import copy_to_matrix
from inknet.kernels.jit.runtime import STEP
from inknet.nn.batches import BatchLoader
from inknet.nn.preprocessing import Preprocessor
from inknet.training.augmentation import Augmenter
from tests.nn.reference import deskew_image

ALL_ROWS = slice(0, None)


def make_loader(images):
    preprocessor = Preprocessor.from_pixel_range(images.shape[1:], 0, 1, 0, deskew=True)
    loader = BatchLoader(preprocessor, len(images))
    loader.values[...] = images.reshape(len(images), -1)
    return loader


def augment_images(images, distortion):
    loader = make_loader(images)
    Augmenter(distortion, loader, np.array([1])).bind(ALL_ROWS).run()
    return loader.values.reshape(images.shape)


def compute_source_positions(distortion):
    """Return the central pixels' positions x + iy, and those that 200 augmentations sample."""
    coordinates = np.moveaxis(np.indices((21, 21))[::-1], 0, -1) - 10.0
    augmented = augment_images(np.tile(coordinates, (200, 1, 1, 1)), distortion)
    return coordinates[6:15, 6:15] @ [1, 1j], augmented[:, 6:15, 6:15] @ [1, 1j]


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
@pytest.mark.parametrize("feature_count", [1, 16, 37, 150])
def test_load_rows_gathers_scales_and_zeroes_missing_rows(dtype, feature_count):
    rng = np.random.default_rng(0)
    samples = rng.integers(0, 256, (5, feature_count)).astype(dtype)
    shift, scale = copy_to_matrix(rng.random((2, feature_count)))
    order, out = np.array([[0, 0, 0], [4, -1, 2]]), copy_to_matrix(np.ones((3, feature_count)))
    transforms.load_rows(STEP, order, samples, shift, scale, out).run(1)
    expected = (samples[order[1]] - shift) * scale * (order[1] >= 0)[:, None]
    np.testing.assert_allclose(out, expected, rtol=1e-6)


def test_load_rows_float64_large_shift_keeps_small_differences():
    samples, out = 1.7e9 + np.array([[1.0], [2.0]]), copy_to_matrix(np.ones((3, 1)))
    shift, scale = np.array([1.7e9]), np.float32([0.5])
    transforms.load_rows_float64(STEP, np.array([[1, 0, -1]]), samples, shift, scale, out).run()
    assert out.tolist() == [[1], [0.5], [0]]


@pytest.mark.parametrize("column_count", [1, 16, 37, 150])
def test_screen_rows_ignores_padding_and_flags_nonfinite_rows(column_count):
    rows = copy_to_matrix(np.random.default_rng(0).uniform(1, 2, (6, column_count)))
    rows[1] *= -1
    rows[2, -1], rows[3, 0], rows[4, column_count // 2] = np.nan, -np.inf, np.inf
    intervals = np.array([(1, np.inf), (1, np.inf), (1, 2), (0, 0), (0, 0)], np.float32)
    flags = np.full(12, -1, np.int64)
    transforms.screen_rows(STEP, rows, intervals, flags).run(1)
    assert flags.tolist() == [-1] * 6 + [0, 1, 1, 1, 1, 0]


def test_screen_rows_applies_each_interval():
    values = [[2, 1, 7], [2, -1, 7], [2, 1, 10], [4, 1, 7], [2, 0.5, 7], [2, 1, 8], [3, 0, 9]]
    intervals = np.array([(0, 1), (6, 9), (2, 3), (0.4, 0.6), (8, 8)], np.float32)
    flags = np.zeros(7, np.int64)
    transforms.screen_rows(STEP, copy_to_matrix(np.array(values)), intervals, flags).run()
    assert flags.tolist() == [0, 1, 1, 1, 1, 1, 0]


@pytest.mark.parametrize("column_count", [1, 10, 37])
def test_store_argmax_ties_and_negative_values_match_numpy(column_count):
    rows = copy_to_matrix(np.random.default_rng(0).integers(-6, 0, (50, column_count)))
    indices = np.full(100, -1, np.int64)
    transforms.store_argmax(STEP, rows, indices).run(1)
    assert indices.tolist() == [-1] * 50 + rows.argmax(axis=1).tolist()


def test_store_rows_last_step_writes_only_existing_rows():
    rows, buffer = copy_to_matrix(np.arange(57).reshape(3, 19)), np.full((6, 19), -1, np.float32)
    transforms.store_rows(STEP, rows, buffer[:5]).run(1)
    np.testing.assert_array_equal(buffer[3:5], rows[:2])
    assert (buffer[:3] == -1).all() and (buffer[5] == -1).all()


@pytest.mark.parametrize("shape", [(28, 28, 1), (9, 5, 3), (1, 40, 1), (33, 1, 1)])
def test_deskew_images_any_shape_matches_numpy(shape):
    images = np.random.default_rng(0).random((6, *shape)) ** 30
    images[0] = 0
    loader = make_loader(images)
    [call] = loader.make_deskew_calls(ALL_ROWS)
    call.run()
    expected = [deskew_image(image).ravel() for image in images]
    np.testing.assert_allclose(loader.values, expected, atol=1e-4)


def test_augment_images_rotation_is_rigid_and_within_limit():
    positions, sources = compute_source_positions(Distortion(rotation=10))
    rotations = sources[:, 0, 0] / positions[0, 0]
    np.testing.assert_allclose(sources, rotations[:, None, None] * positions, atol=1e-3)
    np.testing.assert_allclose(abs(rotations), 1, atol=1e-4)
    degrees = np.angle(rotations, deg=True)
    assert -10 <= degrees.min() < -9 and 9 < degrees.max() <= 10


@pytest.mark.parametrize(
    ("field", "max_pixels"), [("zoom", 0.4), ("shear", 0.4), ("shift", 2.1), ("elastic", 2.1)]
)
def test_augment_images_displacement_is_smooth_and_within_limit(field, max_pixels):
    positions, sources = compute_source_positions(Distortion(**{field: 0.1}))
    assert 0.7 * max_pixels < abs((sources - positions).real).max() <= max_pixels + 1e-3
    assert abs(np.diff(sources - positions)).max() < 1.5


@pytest.mark.parametrize("shape", [(8, 8, 1), (32, 32, 3), (5, 7, 3)])
def test_augment_images_flip_mirrors_half_and_keeps_channel_order(shape):
    images = np.random.default_rng(0).random((400, *shape), np.float32)
    augmented = augment_images(images, Distortion(flip=True))
    is_mirrored = (augmented == images[:, :, ::-1]).all(axis=(1, 2, 3))
    np.testing.assert_array_equal(augmented[~is_mirrored], images[~is_mirrored])
    assert is_mirrored.mean() == pytest.approx(0.5, abs=0.08)
