"""The model file: safetensors arrays with one JSON description. docs/models.md specifies it."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from inknet._utils.files import FilePath
from inknet._utils.typing import Array
from inknet.data.arrays import MAX_FLOAT32
from inknet.data.dataset import to_categories
from inknet.data.pixels import MNIST_SHAPE
from inknet.errors import InknetError, check_integer, check_number
from inknet.nn.encoding import ARRAY_DTYPES, TableEncoding
from inknet.nn.layers import deserialize_layer, serialize_layer
from inknet.nn.model_state import Epoch, ModelState, has_digit_labels
from inknet.nn.preprocessing import MAX_STROKE_FRACTION, Preprocessor

FORMAT_VERSION = 2
_METADATA_KEY = "inknet"  # The only one, as safetensors writes several keys in random order.

type Description = dict[str, Any]


class ModelFileError(InknetError):
    """A file is not an inknet model, or is truncated or corrupt."""


class ModelVersionError(InknetError):
    """A model file has a newer format than this version of inknet reads."""


def serialize_model(model: ModelState) -> bytes:
    """Return the contents of `model`'s file. Equal models give equal bytes."""
    preprocessor, encoding = model.preprocessor, model.preprocessor.encoding
    description = {
        "format": FORMAT_VERSION,
        "layers": [serialize_layer(layer) for layer in model.layers],
        "shape": model.shape,
        "lift": preprocessor.input_offset,
        "pixel_range": preprocessor.pixel_range,
        "straighten": preprocessor.deskew,
        "background": preprocessor.background,
        "centered": preprocessor.is_centered,
        "faint_images": preprocessor.has_faint_images,
        "classes": model.classes.tolist(),
        "columns": model.columns,
        "encoding": encoding and {"categories": encoding.categories},
        "label_column": model.label_column,
        "glyphs": model.glyphs,
        "temperature": model.temperature,
        "settings": model.settings,
        "history": [epoch.to_json() for epoch in model.history],
    }
    # The checksum covers the description as a reader will parse it.
    parsed = json.loads(json.dumps(description, default=lambda scalar: scalar.item()))
    arrays = {**model.weights, "shift": preprocessor.shift, "scale": preprocessor.scale}
    if preprocessor.fill_values is not None:
        arrays["fill_values"] = preprocessor.fill_values
    if encoding:
        arrays |= {name: getattr(encoding, name) for name in ARRAY_DTYPES}
    parsed["checksum"] = compute_checksum(parsed, arrays)
    return save(arrays, {_METADATA_KEY: json.dumps(parsed)})


def compute_checksum(description: Description, arrays: dict[str, Array]) -> int:
    """Return the CRC-32 of `description`, without its checksum, and of `arrays` by name."""
    content = {key: value for key, value in description.items() if key != "checksum"}
    checksum = zlib.crc32(json.dumps(content, sort_keys=True).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, zlib.crc32(name.encode(), checksum))
    return checksum


def read_model_file[M: ModelState](path: FilePath, model_class: type[M]) -> M:
    """Read a model file of any released format as a `model_class`.

    Raises
    ------
    ModelFileError
        If the file is foreign, truncated or corrupt.
    ModelVersionError
        If its format is newer than FORMAT_VERSION.
    """
    resolved_path = Path(path).expanduser()
    if not resolved_path.is_file():
        raise InknetError(f"There is no model file {path}. `inknet train` makes one.")
    try:
        with safe_open(resolved_path, "numpy") as file:
            text = (file.metadata() or {}).get(_METADATA_KEY)
            if text is None:
                raise ValueError("another program wrote it")
            description = json.loads(text)
            check_integer("format", version := description["format"])
            if version <= FORMAT_VERSION:
                names = file.keys()
                arrays = {name: file.get_tensor(name) for name in names}
                return _build_model(description, arrays, model_class)
    except (
        SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise ModelFileError(
            f"{path} is not an inknet model, or is truncated or corrupt "
            f"({str(error).rstrip('.')}). Copy it again, or train a new one."
        ) from error
    raise ModelVersionError(
        f"{path} has format {version}, from a newer inknet; this one reads formats up to "
        f"{FORMAT_VERSION}. Upgrade inknet to open it."
    )


def _migrate_format_1(description: Description) -> Description:
    """Add the keys of format 2."""
    # Format 1 does not say whether all training images had one background. Digits are assumed to.
    background = None
    is_digit_model = tuple(description["shape"]) == MNIST_SHAPE and has_digit_labels(
        np.array(description["classes"])
    )
    if is_digit_model and description["pixel_range"] is not None:
        bright_fraction = dict(description["settings"]).get("bright_share", 0)
        if bright_fraction <= MAX_STROKE_FRACTION:
            background = "dark"
        elif bright_fraction >= 1 - MAX_STROKE_FRACTION:
            background = "light"
    return description | {
        "background": background,
        "centered": True,
        "faint_images": False,
        "label_column": None,
        "temperature": None,
        "history": [{**epoch, "validation_loss": None} for epoch in description["history"]],
    }


def _build_encoding(
    description: Description | None, arrays: dict[str, Array]
) -> TableEncoding | None:
    """Return the table encoding, if there is one, and remove its arrays from `arrays`."""
    if description is None:
        return None
    categories = to_categories(description["categories"])
    return TableEncoding(categories, **{name: arrays.pop(name) for name in ARRAY_DTYPES})


def _build_model[M: ModelState](
    description: Description, arrays: dict[str, Array], model_class: type[M]
) -> M:
    if description["format"] == 1 and "checksum" not in description:
        description = _migrate_format_1(description)
    elif description["checksum"] != compute_checksum(description, arrays):
        raise ValueError("its checksum does not match its contents")
    for name, array in arrays.items():
        dtype = np.dtype(ARRAY_DTYPES.get(name, float))
        if array.dtype.kind != dtype.kind or not np.isfinite(array).all():
            raise ValueError(f"the array {name!r} does not hold finite values like {dtype}")
    if not arrays["scale"].all():
        raise ValueError("the array 'scale' holds zeros")
    settings: Any = dict(description["settings"])
    check_number("bright_share", settings.get("bright_share", 0))
    check_number("lift", description["lift"], minimum=-MAX_FLOAT32)
    pixel_range, columns = description["pixel_range"], description["columns"]
    if pixel_range is not None:
        low, high = map(float, pixel_range)
        pixel_range = low, high
    preprocessor = Preprocessor(
        shape=tuple(description["shape"]),
        shift=arrays.pop("shift"),
        scale=arrays.pop("scale"),
        input_offset=float(description["lift"]),
        pixel_range=pixel_range,
        deskew=bool(description["straighten"]),
        background=description["background"],
        is_centered=bool(description["centered"]),
        has_faint_images=bool(description["faint_images"]),
        encoding=_build_encoding(description.get("encoding"), arrays),
        fill_values=arrays.pop("fill_values", None),
    )
    return model_class(
        layers=tuple(deserialize_layer(layer) for layer in description["layers"]),
        weights=arrays,
        preprocessor=preprocessor,
        classes=np.array(description["classes"]),
        settings=settings,
        history=tuple(
            Epoch(epoch["loss"], epoch["validation"], validation_loss=epoch["validation_loss"])
            for epoch in description["history"]
        ),
        columns=None if columns is None else tuple(map(str, columns)),
        glyphs=bool(description["glyphs"]),
        label_column=description["label_column"],
        temperature=description["temperature"],
    )
