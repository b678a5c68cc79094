"""What the name of a file, directory or array says: its split, and samples or labels."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from inknet.data.options import Split

_SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_SAMPLE_WORDS = {"x", "samples", "images", "image", "imgs", "data", "features", "inputs", "arr_0"}
_LABEL_WORDS = {"y", "labels", "label", "targets", "target", "arr_1"}
_OUTPUT_WORDS = {"submission", "submissions", "samplesubmission", "prediction", "predictions"}
_SPLIT_PATTERN = "|".join(_SPLIT_WORDS)
_AFFIX_PATTERN = "|".join(sorted(_SAMPLE_WORDS | _LABEL_WORDS | {"set", "dataset", "dir"}))
# Matches trainX and trainingSet, but not "latest".
_JOINED_WORDS = re.compile(
    f"^({_AFFIX_PATTERN})({_SPLIT_PATTERN})$|^({_SPLIT_PATTERN})({_AFFIX_PATTERN})$"
)
_NUMBERED_SPLIT = re.compile(rf"({_SPLIT_PATTERN})\d+")  # Directories such as test1 and val2017.
# The zero-padded counter in train-00001-of-00002.parquet and part-00001-UUID.parquet.
_SHARD_NAME = re.compile(r"(?is)((?:.*/)?[^/]*?)\b0\d{3,}\b(?:-of-(\d{1,9}))?[^/]*\.parquet")
_FORMAT_PATTERNS = {
    file_format: re.compile(rf"(?is)(.*){suffix}( ?\(\d+\))?(\.gz)?(\.zip)?")
    for file_format, suffix in {
        "idx": r"[-._]idx\d[-._](u?byte|int|float)",
        "numpy": r"\.np[yz]",
        "table": r"\.(csv|tsv|data|txt|parquet|arff|xlsx|xls|ods)",
    }.items()
}


class FileRole(NamedTuple):
    """A parsed name.

    Attributes
    ----------
    format : "idx", "numpy", "table", or None for any other suffix.
    words : the words that identify the data set, e.g. ("emnist", "train").
    content : "samples" or "labels", if the name says so.
    """

    format: str | None
    words: tuple[str, ...]
    content: Literal["samples", "labels"] | None

    @property
    def split(self) -> Split | None:
        """The split that the name states. "train_val" is a training split."""
        splits = {_SPLIT_WORDS[word] for word in self.words if word in _SPLIT_WORDS}
        splits = splits - {"validation"} or splits
        return splits.pop() if len(splits) == 1 else None

    @property
    def is_output(self) -> bool:
        """True if the name is that of a file of predictions, such as sample_submission.csv."""
        return not _OUTPUT_WORDS.isdisjoint(self.words)

    def is_paired_with(self, other: FileRole) -> bool:
        """Return True if one name is of samples and the other of their labels."""
        contents = {self.content, other.content}
        # Beside train_labels.npy, train.npy holds samples.
        is_implied = self.format != "table" and contents == {None, "labels"}
        is_same_set = (self.format, self.words) == (other.format, other.words)
        return is_same_set and (contents == {"samples", "labels"} or is_implied)


def parse_file_role(name: str) -> FileRole:
    """Parse the name of a file, a directory or a member of an .npz file."""
    file_format, stem = None, name
    for candidate, pattern in _FORMAT_PATTERNS.items():
        if match := pattern.fullmatch(name):
            file_format, stem = candidate, match[1]
    stem = _JOINED_WORDS.sub(r"\1\3_\2\4", stem.lower())
    if file_format is None and (match := _NUMBERED_SPLIT.fullmatch(stem)):
        stem = match[1]
    words = re.findall(r"arr_[01]$|[^\W_]+", stem)
    # A table called labels.csv or data.csv may hold anything, such as predictions.
    sample_words, label_words = (
        ({"x"}, {"y"}) if file_format == "table" else (_SAMPLE_WORDS, _LABEL_WORDS)
    )
    other_words = tuple(word for word in words if word not in sample_words | label_words)
    if label_words.intersection(words):
        return FileRole(file_format, other_words, "labels")
    content: Literal["samples"] | None = "samples" if sample_words.intersection(words) else None
    return FileRole(file_format, other_words, content)


def group_shards(files: Iterable[str]) -> dict[str, list[str]]:
    """Map each table's first shard to all its shards, and any other file to itself."""
    groups = defaultdict(list)
    for file in files:
        match = _SHARD_NAME.fullmatch(file)
        groups[match.groups() if match else file].append(file)
    return {shards[0]: shards for shards in groups.values()}


def parse_shard_count(file: str) -> int | None:
    """Return the number of shards that a name such as train-00000-of-00002.parquet declares."""
    match = _SHARD_NAME.fullmatch(file)
    return int(match[2]) if match and match[2] else None


def find_paired_file(path: Path) -> Path | None:
    """Return the label file beside a sample file, or the sample file beside a label file."""
    role = parse_file_role(path.name)
    if role.format is None or (role.format == "table" and role.content is None):
        return None
    # Some archive tools extract each IDX file into a directory of the same name.
    directory = path.parent.parent if parse_file_role(path.parent.name) == role else path.parent
    for entry in _list_entries(directory):
        if role.is_paired_with(parse_file_role(entry.name)):
            for file in _list_entries(entry) if entry.is_dir() else [entry]:
                if role.is_paired_with(parse_file_role(file.name)):
                    return file
    return None


def find_test_sibling(path: Path) -> Path | None:
    """Return the table beside a training table whose name differs only in the split."""
    role = parse_file_role(path.name)
    if role.format != "table" or role.split != "train":
        return None
    set_words = [word for word in role.words if word not in _SPLIT_WORDS]
    for entry in _list_entries(path.parent):
        other = parse_file_role(entry.name)
        if (
            (other.format, other.split, other.content) == ("table", "test", role.content)
            and [word for word in other.words if word not in _SPLIT_WORDS] == set_words
            and entry.is_file()
        ):
            return entry
    return None


def _list_entries(directory: Path) -> list[Path]:
    """Return the visible entries, shortest name first, so that x.csv precedes x.csv.gz."""
    return sorted(directory.glob("[!.]*"), key=lambda entry: (len(entry.name), entry.name))
