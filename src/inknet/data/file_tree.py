"""The structure of a directory or an archive: wrappers, splits, classes and data files."""

import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

from inknet._utils.formatting import format_list, quote_text
from inknet.data.file_roles import FileRole, parse_file_role
from inknet.data.options import Split
from inknet.errors import InknetError
from inknet.imaging.directory import has_image_suffix

_MAX_IN_MEMORY_IMAGE_BYTES = 32 << 20  # Larger members of an archive are extracted to disk.


class AmbiguousSourceError(InknetError):
    """A directory or an .npz file can be interpreted in several ways."""


@dataclass
class FileTree:
    """A directory, or an archive whose files are extracted to `root` on demand."""

    root: Path
    name: str
    archive: zipfile.ZipFile | None = None
    members: dict[str, zipfile.ZipInfo] = field(default_factory=dict)  # The archive's, by path.

    def get_path(self, file: str) -> Path:
        """Return the path on disk of a file of the tree."""
        if self.archive is None:
            return self.root / file
        return Path(self.archive.extract(self.members[file], self.root))

    def get_image_source(self, file: str, as_path: bool) -> Path | str | Callable[[], bytes]:
        """Return an image's path or, for speed, a function that reads it from the archive."""
        if self.archive is None:
            return self.root / file if as_path else f"{self.root}/{file}"  # A Path is slower.
        if as_path or self.members[file].file_size > _MAX_IN_MEMORY_IMAGE_BYTES:
            return self.get_path(file)
        return partial(self.archive.read, self.members[file])

    def format_name(self, file: str) -> str:
        """Return the name of a file or directory of the tree in messages."""
        return str(Path(self.name, file))


@dataclass
class Directory:
    """The files in and below the directory `prefix`, by path relative to the tree's root."""

    prefix: str
    files: list[str]

    @property
    def name(self) -> str:
        """The last component of `prefix`."""
        return PurePosixPath(self.prefix).name

    @property
    def split(self) -> Split | None:
        """The split that the directory's name states."""
        return parse_file_role(self.name).split

    @cached_property
    def images(self) -> list[str]:
        """The image files, at any depth."""
        return [file for file in self.files if has_image_suffix(file)]

    @cached_property
    def data_files(self) -> dict[str, FileRole]:
        """The tables and arrays, at any depth."""
        others = (file for file in self.files if not has_image_suffix(file))
        roles = {file: parse_file_role(file.rpartition("/")[2]) for file in others}
        return {file: role for file, role in roles.items() if role.format}

    @cached_property
    def subdirectories(self) -> list[Directory]:
        """The subdirectories that hold images or data. Text files are documentation."""
        groups = defaultdict(list)
        for file in self.files:
            if not self.is_parent_of(file):
                groups[file[: file.index("/", len(self.prefix)) + 1]].append(file)
        directories = [Directory(*item) for item in groups.items()]
        return [d for d in directories if d.images or exclude_documentation(d.data_files)]

    def is_parent_of(self, file: str) -> bool:
        """Return True if `file` is not in a subdirectory, other than one named like an IDX file."""
        subdirectory, separator, _ = file[len(self.prefix) :].partition("/")
        return not separator or (
            "idx" in subdirectory and parse_file_role(subdirectory).format == "idx"
        )


def make_ambiguity_error(name: str, candidates: list[str]) -> AmbiguousSourceError:
    """Return the error for a directory with several data sets that are not splits."""
    return AmbiguousSourceError(
        f"{name} has several data sets: {format_list(candidates)}; expected one, or one per split. "
        "Pass the path of one, after extracting it if it is in an archive."
    )


def exclude_documentation(data_files: dict[str, FileRole]) -> dict[str, FileRole]:
    """Remove the .txt files, except those of a pair such as X_train.txt and y_train.txt."""
    return {f: role for f, role in data_files.items() if role.content or ".txt" not in f.lower()}


def select_data_files(directory: Directory, is_archived: bool) -> dict[str, FileRole]:
    """Return the directory's own files of samples: no label files, outputs or documentation."""
    roles = {f: role for f, role in directory.data_files.items() if directory.is_parent_of(f)}
    # An IDX file often comes both compressed and plain. The first in sorted order is used.
    idx_files = {
        role: file
        for file, role in reversed(roles.items())
        if role.format == "idx" and role.content == "samples"
    }
    if idx_files:
        return {file: role for role, file in reversed(idx_files.items())}
    files = {
        file: role
        for file, role in roles.items()
        if not (role.content == "labels" and any(map(role.is_paired_with, roles.values())))
    }
    files = {file: role for file, role in files.items() if not role.is_output} or files
    is_text_data = is_archived and not directory.subdirectories and not directory.images
    return exclude_documentation(files) or (files if is_text_data else {})


def unwrap_directory(directory: Directory) -> Directory:
    """Descend while one subdirectory has all the images and is not itself a class."""
    subdirectories = [d for d in directory.subdirectories if d.images]
    if len(subdirectories) != 1 or len(subdirectories[0].images) < len(directory.images):
        return directory
    (child,) = subdirectories
    is_container = child.name == directory.name or parse_file_role(child.name).content == "samples"
    if is_container or child.split or any(d.images for d in child.subdirectories):
        return unwrap_directory(child)
    return directory


def find_split_directories(tree: FileTree, directory: Directory) -> dict[Split, Directory]:
    """Return the subdirectory of each split, or nothing if the subdirectories are classes."""
    named = [(split, d) for d in directory.subdirectories if (split := d.split)]
    groups = dict(named)
    # A directory of images called "train" is a class if it stands beside "car" and "ship".
    has_structure = any(d.subdirectories or not d.images for _, d in named)
    has_only_splits = len(named) == len(directory.subdirectories)
    has_table = any(map(directory.is_parent_of, exclude_documentation(directory.data_files)))
    bare_splits = {split for split, d in named if len(parse_file_role(d.name).words) == 1}
    has_train_and_test = bare_splits >= {"train", "test"}
    is_evident = has_only_splits or has_table or has_train_and_test
    if not (has_structure or (len(groups) > 1 and is_evident)):
        return {}
    if len(groups) < len(named):
        raise make_ambiguity_error(tree.format_name(directory.prefix), [d.name for _, d in named])
    return groups


def check_class_directories(directory: Directory, name: str, label: str | None) -> None:
    """Raise InknetError unless every image is in a subdirectory that can be a class.

    A `label` of "first" or "last" states which level of nested directories has the classes.
    """
    for image in filter(directory.is_parent_of, directory.images):
        raise InknetError(
            f"{name}: {quote_text(image.removeprefix(directory.prefix))} is not in a class "
            "subdirectory. Move it into one or out of the directory, or pass label='none' "
            "(--label none)."
        )
    if label in ("first", "last"):
        return
    nested = [d for child in directory.subdirectories for d in child.subdirectories if d.images]
    # Names that recur may be the classes, of several versions or copies of the data set.
    inner = [d for d in nested if not d.prefix.endswith(f"{d.name}/{d.name}/")]
    name_counts = Counter(d.name for d in inner + directory.subdirectories)
    recurring = [d for d in inner if name_counts[d.name] > 1]
    has_recurring_names = len({d.name for d in recurring}) > 1
    if suspects := recurring if has_recurring_names else [d for d in nested if d.split]:
        prefixes = format_list(d.prefix.removeprefix(directory.prefix) for d in suspects)
        raise AmbiguousSourceError(
            f"{name} has two levels of directories ({prefixes}); expected CLASS/IMAGE or "
            "SPLIT/CLASS/IMAGE. Pass one subdirectory, or select the level of the classes with "
            "--label first or --label last (in Python, label=...)."
        )
