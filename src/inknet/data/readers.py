"""Loading one resolved split: a file or pair of files, .npz members, or a set of images."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from inknet._utils.formatting import quote_text, sanitize_text
from inknet._utils.typing import Array
from inknet.data.binary_formats import (
    NPZ_METADATA_MEMBERS,
    CorruptFileError,
    is_archive,
    is_emnist,
    open_stream,
    read_idx,
    read_npy,
    read_npz_members,
    transpose_images,
)
from inknet.data.dataset import Dataset, to_categories
from inknet.data.file_roles import find_paired_file, parse_file_role
from inknet.data.image_listings import ImageListing
from inknet.data.labels import clean_labels
from inknet.data.options import LoadOptions, parse_shape
from inknet.data.sources import MNIST_DIRECTORY, FileSource, ImageSetSource, NpzSource, SplitSource
from inknet.errors import InknetError
from inknet.imaging.directory import has_image_suffix

if TYPE_CHECKING:  # The table modules are imported on first use, since images do not need them.
    from inknet.data.tabular.table import Table


def read_split(source: SplitSource, options: LoadOptions) -> Dataset:
    """Load the samples and labels of one split."""
    match source:
        case FileSource(shards=()):
            return _read_file(source.path, source.name, options)
        case FileSource():
            from inknet.data.tabular.features import from_table
            from inknet.data.tabular.readers import read_parquet_shards

            return from_table(read_parquet_shards(source.shards, source.name), options)
        case NpzSource():
            return _read_npz(source, options)
        case ImageSetSource():
            return _read_image_set(source, options)


def read_column_names(source: FileSource, options: LoadOptions) -> tuple[str, ...] | None:
    """Return a table's header, or None if it has none or is not a readable table."""
    from inknet.data.tabular.readers import read_header

    if not source.path.is_file():  # A pipe can be read only once.
        return None
    try:
        with open_stream(source.path, source.name) as (stream, file_format):
            return read_header(stream, source.name, options) if file_format == "table" else None
    except InknetError:
        return None  # The error is reported if the file is loaded.


def _read_file(path: Path, name: str, options: LoadOptions) -> Dataset:
    role = parse_file_role(path.name)
    # `label` states that the labels are in the file itself, or that there are none.
    label_path = find_paired_file(path) if options.label is None or role.format == "idx" else None
    label_name = name.removesuffix(path.name) + label_path.name if label_path else name
    if label_path and role.content == "labels":
        path, name, label_path, label_name = label_path, label_name, path, name
    samples: Any
    with open_stream(path, name) as (stream, file_format):
        if role.format == "idx" and file_format not in ("idx", "npy"):
            raise CorruptFileError(f"{name} does not start with an IDX header. Download it again.")
        if file_format == "image":
            from inknet.data.image_directory import decode_images

            is_plain_file = has_image_suffix(path.name) and path.is_file() and not is_archive(path)
            image = path if is_plain_file else stream.read()
            return decode_images([image], name, options, [path.name])
        if file_format == "table":
            from inknet.data.tabular.readers import read_table

            samples = read_table(stream, name, options)
            sample_count = samples.row_count
        else:
            samples = read_idx(stream, name) if file_format == "idx" else read_npy(stream, name)
            sample_count = len(np.atleast_1d(samples))
    if file_format == "idx" and samples.ndim == 1:
        raise InknetError(
            f"{name} has only labels. Put its images beside it, under the same name with "
            "'images-idx3' for 'labels-idx1'."
        )
    labels = None
    if label_path:
        table = samples if file_format == "table" else None
        labels = _read_label_file(label_path, label_name, options, sample_count, table)
    if labels is not None and len(labels) != sample_count:
        raise InknetError(
            f"{name} has {sample_count:,} samples, but {label_name} has {len(labels):,} labels. "
            "Use two files of the same set or, if they are unrelated, move one elsewhere."
        )
    from inknet.data.memory import from_samples_and_labels

    data = from_samples_and_labels(samples, labels, name, options, from_file=True)
    if label_path and data.labels is not None:
        is_bundled = path.parent == MNIST_DIRECTORY
        label_source = "bundled with the images" if is_bundled else sanitize_text(label_path.name)
        data = replace(data, label_source=label_source)
    return transpose_images(data) if is_emnist(path) else data


def _read_label_file(
    path: Path, name: str, options: LoadOptions, sample_count: int, table: Table | None
) -> Array:
    with open_stream(path, name) as (stream, file_format):
        if file_format == "npy":
            return np.atleast_1d(read_npy(stream, name))
        if file_format == "idx":
            labels = read_idx(stream, name)
            # QMNIST's further columns describe the writer.
            return labels[:, 0] if labels.ndim == 2 and labels.size else labels
        if parse_file_role(path.name).format == "idx":
            raise CorruptFileError(f"{name} does not start with an IDX header. Download it again.")
        from inknet.data.tabular.readers import read_labels

        return read_labels(stream, name, options, sample_count, table)


def _read_npz(source: NpzSource, options: LoadOptions) -> Dataset:
    from inknet.data.memory import from_samples_and_labels

    members = [source.sample_member, source.label_member, *NPZ_METADATA_MEMBERS]
    samples, labels, shape, columns, ids, metadata = read_npz_members(
        source.path, source.name, members
    )
    if shape is not None and options.shape is None:
        options = replace(options, shape=parse_shape(shape.ravel().tolist()))
    if metadata is not None:  # The samples are codes of the file's own vocabularies.
        options = replace(options, columns=None, categories=None)
    data = from_samples_and_labels(samples, labels, source.name, options, from_file=True)
    if source.label_member and data.labels is not None:
        array_name = source.label_member.removesuffix(".npy")
        data = replace(data, label_source=f"array {quote_text(array_name)}")
    if columns is not None and columns.shape == data.samples.shape[1:]:
        data = replace(data, columns=tuple(map(str, columns)))
    return data if metadata is None else _apply_npz_metadata(data, ids, metadata)


def _apply_npz_metadata(data: Dataset, ids: Array | None, metadata: Array) -> Dataset:
    try:
        fields = json.loads(metadata.item())
        categories = to_categories(fields["categories"])
        for codes, vocabulary in zip(data.samples.T, categories or (), strict=bool(categories)):
            if vocabulary is not None and ((codes < 0) | (codes >= len(vocabulary))).any():
                raise ValueError("a category code is outside its vocabulary")
        id_column, label_column = fields["id_column"], fields["label_column"]
    except (ValueError, TypeError, KeyError) as error:
        raise CorruptFileError(f"{data.name} has damaged metadata ({error}).") from error
    return replace(
        data, ids=ids, id_column=id_column, label_column=label_column, categories=categories
    )


def _read_image_set(source: ImageSetSource, options: LoadOptions) -> Dataset:
    from inknet.data.image_directory import decode_images

    listing = source.listing
    label_index = listing.find_label_column(options) if listing else None
    images = [source.tree.get_image_source(i, bool(options.prepare)) for i in source.images]
    files = [image.removeprefix(source.prefix) for image in source.images]
    data = decode_images(images, source.name, options, files)
    assert data.files is not None
    files = data.files.tolist()  # A file of several pages is repeated.
    if listing:
        rows = [listing.rows[source.prefix + file] for file in files]
        return _apply_listing(data, listing, np.array(rows, object), label_index)
    if not source.has_classes:
        return data
    level = -2 if options.label == "last" else 0
    cells = np.array([file.split("/")[level] for file in files], object)
    labels = clean_labels(cells, lambda row: f"{source.name}/{sanitize_text(files[row])}")
    return replace(data, labels=labels, label_source="the subdirectories' names")


def _apply_listing(
    data: Dataset, listing: ImageListing, cells: Array, label_index: int | None
) -> Dataset:
    """Add the identifiers and labels from `cells`, of shape (sample_count, column_count)."""
    header, ids = listing.header, cells[:, listing.file_column].astype(str)
    data = replace(data, ids=ids, id_column=header[listing.file_column] if header else None)
    if label_index is None or not any(cells[:, label_index]):
        return data
    labels = clean_labels(
        cells[:, label_index], lambda row: f"{listing.name}, the row of {quote_text(ids[row])}"
    )
    label_column = header[label_index] if header else None
    column = quote_text(label_column) if label_column else label_index + 1
    label_source = f"column {column} of {sanitize_text(listing.path.name)}"
    return replace(data, labels=labels, label_column=label_column, label_source=label_source)
