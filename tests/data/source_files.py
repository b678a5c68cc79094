"""Writers of the files that the loading tests read, and a comparison of the results."""

import struct

import numpy as np
from PIL import Image


def assert_data_equal(actual, expected):
    assert actual.shape == expected.shape
    assert actual.samples.flags.c_contiguous
    np.testing.assert_array_equal(actual.samples, expected.samples, strict=True)
    np.testing.assert_array_equal(actual.labels, expected.labels)


def encode_idx(array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def get_images(data):
    return data.samples.reshape(-1, *data.shape)


def write_image(pixels, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_class_directories(data, directory):
    """Write LABEL/ROW.png files, and return `data` in the order that they load in."""
    for row, (label, pixels) in enumerate(zip(data.labels, get_images(data), strict=True)):
        write_image(pixels, directory / str(label) / f"{row}.png")
    return data[np.argsort(data.labels, kind="stable")]


def write_flat_directory(data, directory):
    for row, pixels in enumerate(get_images(data)):
        write_image(pixels, directory / f"{row}.png")
