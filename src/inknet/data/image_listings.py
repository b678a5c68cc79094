"""Tables that list image files, one per row, usually with their labels."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from inknet._utils.formatting import format_list, quote_text
from inknet.data.binary_formats import open_stream
from inknet.data.options import LoadOptions
from inknet.data.tabular.names import LABEL_NAMES, is_index_name
from inknet.errors import InknetError
from inknet.imaging.directory import has_image_suffix

# A table larger than these allow cannot be a listing, and is not read.
_MAX_BYTES_PER_IMAGE = 2048
_MAX_OVERHEAD_BYTES = 1 << 20
_MAX_COLUMNS = 50  # A wider table holds features, even if its identifiers match file names.
_MIN_MATCHED_FRACTION = 0.5  # More than this fraction of a listing's rows name an image.
_PATH_SEPARATORS = re.compile(r"[/\\]")


@dataclass(frozen=True)
class ImageListing:
    """A table in which one column names image files.

    Attributes
    ----------
    path, name : the table's path, and its name in messages.
    header : the column names, or None.
    file_column : the index of the column that names the images.
    rows : the cells of each listed image's row, by the image's relative path.
    unmatched_cells : the cells of `file_column` that name no image.
    """

    path: Path
    name: str
    header: list[str] | None
    file_column: int
    rows: dict[str, list[str]]
    unmatched_cells: list[str]

    def find_label_column(self, options: LoadOptions) -> int | None:
        """Return the index of the label column, or None if there is only `file_column`."""
        names = [name.casefold() for name in self.header or ()]
        column_count = len(next(iter(self.rows.values())))
        candidates = [index for index in range(column_count) if index != self.file_column]
        label = options.label
        if label is not None and label.casefold() in names:
            return names.index(label.casefold())
        if label is not None and label.isdecimal() and 0 < int(label) <= column_count:
            return int(label) - 1
        if not candidates:
            return None
        if label in ("first", "last"):
            return candidates[0 if label == "first" else -1]
        if label is None:
            for label_names in ({(options.label_column or "").casefold()} - {""}, LABEL_NAMES):
                matches = [index for index in candidates if names and names[index] in label_names]
                if len(matches) == 1:
                    return matches[0]
            if options.label_column and names:  # A test listing without the training labels.
                return None
            candidates = [index for index in candidates if not names or names[index]]
            if len(candidates) == 1:
                return candidates[0]
        problem = f"has no column {quote_text(label)}" if label else "has no evident label column"
        choices = format_list(self.header[i] if self.header else i + 1 for i in candidates)
        raise InknetError(
            f"{self.name} lists the images, but {problem}. Select one of {choices} with `label` "
            "(--label)."
        )


def read_image_listing(
    path: Path, name: str, image_groups: Sequence[Sequence[str]], options: LoadOptions
) -> ImageListing | None:
    """Read a table if it lists images by path, by file name or by file name without suffix.

    Parameters
    ----------
    path, name : the table's path, and its name in messages.
    image_groups : relative image paths for each split. Of several splits that have an image
        of the listed name, the first is used.
    options : `encoding` is used.

    Returns
    -------
    The listing, or None if the table is something else, such as features or predictions.
    """
    from inknet.data.tabular.readers import read_rows

    image_count = sum(map(len, image_groups))
    if path.stat().st_size > _MAX_OVERHEAD_BYTES + _MAX_BYTES_PER_IMAGE * image_count:
        return None
    try:
        with open_stream(path, name) as (stream, _):
            rows = [[cell.strip() for cell in row] for row in read_rows(stream, name, options)]
    except InknetError:
        return None  # The caller loads it as data, or reports it as skipped.
    if not rows or len(rows[0]) > _MAX_COLUMNS or _is_prediction_header(rows[0]):
        return None
    if len(rows[-1]) == 1 and has_image_suffix(rows[-1][0].rpartition(" ")[0]):
        rows = [" ".join(row).rsplit(maxsplit=1) for row in rows]  # Caffe's "PATH LABEL" lines.
    column_count = len(rows[0])
    rows = [(row + [""] * column_count)[:column_count] for row in rows]
    index: dict[str, str | None] = {}
    for group in reversed(image_groups):
        index |= _index_images(group)

    matches = [[_find_image(row[column], index) for row in rows] for column in range(column_count)]
    if (file_column := _find_file_column(rows, matches, name, options)) is None:
        return None
    images = matches[file_column]
    has_header = images[0] is None and not has_image_suffix(rows[0][file_column])
    if has_header and options.label is None and (collapsed := _collapse_one_hot(rows, file_column)):
        rows, file_column = collapsed, 0
    body = list(zip(images, rows, strict=True))[has_header:]
    listed_rows: dict[str, list[str]] = {}
    for image, row in body:
        if image is not None and listed_rows.setdefault(image, row) != row:
            raise InknetError(
                f"{name} has different rows for {quote_text(row[file_column])}; expected one row "
                "per image."
            )
    unmatched_cells = [row[file_column] for image, row in body if image is None]
    header = rows[0] if has_header else None
    return ImageListing(path, name, header, file_column, listed_rows, unmatched_cells)


def _find_file_column(
    rows: list[list[str]], matches: list[list[str | None]], name: str, options: LoadOptions
) -> int | None:
    """Return the index of the column that names the images, given each column's matches."""

    def rank_column(column: int) -> tuple[bool, bool, int]:
        # Row numbers and numeric labels also match images called 0.png, 1.png and so on.
        header = rows[0][column].casefold()
        is_label = header in (*LABEL_NAMES, (options.label or "").casefold())
        is_other = is_label or is_index_name(header)
        return has_image_suffix(rows[-1][column]), not is_other, counts[column]

    counts = [len(set(images) - {None}) for images in matches]
    ranks = {
        column: rank_column(column)
        for column, images in enumerate(matches)
        if counts[column] > _MIN_MATCHED_FRACTION * (len(rows) - (images[0] is None))
    }
    best = [column for column, rank in ranks.items() if rank == max(ranks.values())]
    if any(matches[column] != matches[best[0]] for column in best):
        raise InknetError(
            f"{name}: columns {format_list(column + 1 for column in best)} could each name the "
            "images; expected one. Add the images' suffix, e.g. .png, to that column's cells."
        )
    return best[0] if best else None


def _collapse_one_hot(rows: list[list[str]], file_column: int) -> list[list[str]] | None:
    """Return (file, label) rows with a header if the other columns are one-hot, or else None."""
    classes, *records = (row[:file_column] + row[file_column + 1 :] for row in rows)
    one_hot = ["0"] * (len(classes) - 1) + ["1"]
    records = [[cell.removesuffix(".0") for cell in record] for record in records]
    if len(classes) < 2 or any(sorted(record) != one_hot for record in records):
        return None
    labels = ["label", *(classes[record.index("1")] for record in records)]
    return [[row[file_column], label] for row, label in zip(rows, labels, strict=True)]


def _is_prediction_header(cells: list[str]) -> bool:
    """Return True for a header that `inknet predict` writes for images."""
    return "File" in cells[2:]


def _list_path_suffixes(path: str) -> list[str]:
    """Return e.g. ["a/b.png", "b.png"] for "A\\b.png"."""
    parts = _PATH_SEPARATORS.split(unicodedata.normalize("NFC", path).casefold())
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _index_images(images: Iterable[str]) -> dict[str, str | None]:
    """Map each way to name an image to its path, or to None if several images share the name."""
    index: dict[str, str | None] = {}
    for image in images:
        for suffix in _list_path_suffixes(image):
            for key in (suffix, suffix.rpartition(".")[0]):
                index[key] = None if key in index else image
    return index


def _find_image(cell: str, index: dict[str, str | None]) -> str | None:
    """Look up the longest known path suffix of `cell`, which may be another machine's path."""
    return next((index[key] for key in _list_path_suffixes(cell) if key in index), None)
