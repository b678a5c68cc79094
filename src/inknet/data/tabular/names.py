"""Column names: conventions for labels, identifiers and pixels, and lookup by name."""

import re
from collections.abc import Sequence

from inknet._utils.formatting import format_list
from inknet.data.cells import normalize_text
from inknet.errors import InknetError

LABEL_NAMES = frozenset(
    {"label", "labels", "class", "classes", "target", "klasse", "classe", "clase", "etiqueta"}
    | {"étiquette", "метка", "класс", "标签", "類別", "类别", "標籤", "ラベル"}
)
# Features have these names too, so they count only if the column's values could be classes.
LIKELY_LABEL_NAMES = frozenset(
    {"y", "digit", "letter", "character", "category", "species", "outcome", "diagnosis"}
    | {"survived", "ziffer", "数字"}
)
# Events that are either predicted or used as features. They count only as the last column.
FINAL_LABEL_NAMES = frozenset({"churn", "churned", "exited", "attrition", "fraud", "spam"})

_INDEX_NAME = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__")
_ID_NAME = re.compile(r"index|idx|level_0|#|(image|img|row|sample)?[ _]?id|file[ _]?(name)?|path")
_LIKELY_ID_NAME = re.compile(
    r"(.*[ _.-])?id([ _.-].*)?|[pu]id|[gu]uid|key"
    r"|(row|serial|sample|sl?)?[ _.]*(no\.?|nr\.?|number|names?)|row|date|序号|编号"
)
# Pixel names, and the defaults of pandas, Polars and R, with # for each number.
_PIXEL_STEM = re.compile(r"#|#x#|r#_?c#|(p|px|pix|pixels?)[ _.-]?#([ _.,x-]#)*|column_#|v#")


def fold_name(name: str) -> str:
    """Return `name` in the form that case-insensitive comparisons use."""
    return normalize_text(name).casefold()


def is_index_name(name: str) -> bool:
    """Return True if `name` is what pandas writes or reads for an unnamed index."""
    return bool(_INDEX_NAME.fullmatch(name.casefold()))


def is_id_name(name: str) -> bool:
    """Return True if `name` is conventional for identifiers only."""
    return bool(_ID_NAME.fullmatch(name.casefold()))


def is_likely_id_name(name: str) -> bool:
    """Return True if `name` is conventional for identifiers, though features may have it too."""
    is_camel_case = name.endswith(("Id", "ID")) and name[-3:-2].islower()
    return is_camel_case or is_id_name(name) or bool(_LIKELY_ID_NAME.fullmatch(name.casefold()))


def list_stems(names: Sequence[str]) -> list[str]:
    """Return the casefolded names with # in place of each number."""
    return re.sub(r"\d+", "#", "\0".join(names).casefold()).split("\0")


def has_pixel_names(names: Sequence[str]) -> bool:
    """Return True if `names` are blank, defaults, or pixel names such as pixel0 or 1x1."""
    return all(not stem or _PIXEL_STEM.fullmatch(stem) for stem in set(list_stems(names)))


def argsort_serial_names(names: Sequence[str]) -> list[int] | None:
    """Return the numeric order of names such as pixel0, pixel1, or None if their stems differ."""
    if len(set(list_stems(names))) > 1:
        return None
    numbers = [list(map(int, re.findall(r"\d{1,9}", name))) for name in names]
    return sorted(range(len(names)), key=numbers.__getitem__)


def is_positional_header(names: Sequence[str]) -> bool:
    """Return True if `names` only count the columns, as 0, 1, … and V1, V2, … do."""
    if argsort_serial_names(names) != list(range(len(names))):
        return False
    first, last = (re.findall(r"\d{1,9}", name) for name in (names[0], names[-1]))
    if len(first) != 1:
        return len(first) > 1
    # Counting starts at 0 or 1, or at 2 after a label in column 1.
    return int(first[0]) <= 2 and int(last[0]) - int(first[0]) == len(names) - 1


def make_grid_names(height: int, width: int) -> list[str]:
    """Return the pixel names 1x1, 1x2, … of a `height` × `width` image."""
    return [f"{row + 1}x{column + 1}" for row in range(height) for column in range(width)]


def parse_grid_shape(names: list[str]) -> tuple[int, int] | None:
    """Invert `make_grid_names`, or return None for other names."""
    if names and (match := re.fullmatch(r"(\d{1,6})x(\d{1,6})", names[-1])):
        height, width = map(int, match.groups())
        if height * width == len(names) and names == make_grid_names(height, width):
            return height, width
    return None


def find_columns(names: Sequence[str] | None, requested: Sequence[str]) -> list[int] | None:
    """Return the index of each requested name, or None if one is absent or duplicated."""
    for normalize in (normalize_text, fold_name):
        index_by_name: dict[str, int] = {}
        for index, name in enumerate(map(normalize, names or ())):
            index_by_name[name] = -1 if name in index_by_name else index
        indices = [index_by_name.get(normalize(name), -1) for name in requested]
        if -1 not in indices and len(set(indices)) == len(indices):
            return indices
    return None


def find_column(names: Sequence[str] | None, column_count: int, spec: str) -> int | None:
    """Return the index of the column that `spec` gives by name or by its number from 1."""
    if indices := find_columns(names, [spec]):
        return indices[0]
    is_number = re.fullmatch(r"\d{1,9}", spec) and 0 < int(spec) <= column_count
    return int(spec) - 1 if is_number else None


def match_columns(
    source_name: str, names: Sequence[str] | None, expected: Sequence[str] | None
) -> list[int] | None:
    """Return the indices of a model's `expected` columns, or None if they match by position.

    Raises InknetError if `names` are meaningful and lack one of `expected`.
    """
    if not names or not expected or tuple(names) == tuple(expected):
        return None
    if (indices := find_columns(names, expected)) is not None:
        return indices
    has_other_stem = list_stems(expected)[0] not in list_stems(names)
    if is_positional_header(names) or (is_positional_header(expected) and has_other_stem):
        return None
    present = set(map(fold_name, names))
    missing = [name for name in expected if fold_name(name) not in present]
    if not missing:
        raise InknetError(f"{source_name} has duplicate column names; expected unique names.")
    raise InknetError(
        f"{source_name} lacks the model's column{'s' * (len(missing) > 1)} {format_list(missing)}; "
        f"it has {format_list(names)}. Use the column names of the training data."
    )
