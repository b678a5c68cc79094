"""Resolving a path to the files of each split, without loading any samples."""

import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from inknet._utils.files import FilePath
from inknet._utils.formatting import format_count, format_list
from inknet.data.binary_formats import (
    NPZ_METADATA_MEMBERS,
    is_archive,
    list_zip_members,
    translate_read_errors,
)
from inknet.data.file_roles import (
    FileRole,
    find_paired_file,
    find_test_sibling,
    group_shards,
    parse_file_role,
    parse_shard_count,
)
from inknet.data.file_tree import (
    AmbiguousSourceError,
    Directory,
    FileTree,
    check_class_directories,
    exclude_documentation,
    find_split_directories,
    make_ambiguity_error,
    select_data_files,
    unwrap_directory,
)
from inknet.data.image_listings import ImageListing, read_image_listing
from inknet.data.options import LoadOptions, Split
from inknet.errors import InknetError
from inknet.imaging.directory import (
    describe_unsupported_files,
    has_image_suffix,
    list_files,
    sort_naturally,
)

MNIST_DIRECTORY = Path(__file__).parent / "mnist"
_MNIST_PREFIXES: dict[Split, str] = {"train": "train", "test": "t10k"}
_MNIST_SOURCES: dict[str, tuple[Split, ...]] = {
    "mnist": ("train", "test"),
    "mnist:train": ("train",),
    "mnist:test": ("test",),
}
_UNLABELLED_NAMES = {"unknown", "unlabeled", "unlabelled"}
_ZIP_BASED_SUFFIXES = (".npz", ".xlsx", ".ods")


@dataclass(frozen=True)
class FileSource:
    """A file, which may be one of a pair of samples and labels, or the first of `shards`."""

    path: Path
    name: str
    shards: tuple[Path, ...] = ()


@dataclass(frozen=True)
class NpzSource:
    """The members of an .npz file that hold one split."""

    path: Path
    name: str
    sample_member: str
    label_member: str | None


@dataclass(frozen=True)
class ImageSetSource:
    """Image files, labelled by their subdirectories, by a listing, or not at all.

    Attributes
    ----------
    tree, name : the directory tree, and the set's name in messages.
    images : paths relative to the tree's root.
    prefix : the images' common directory, e.g. "train/".
    has_classes : whether the subdirectories below `prefix` are the labels.
    listing : the table that has the labels, if any.
    """

    tree: FileTree
    name: str
    images: list[str]
    prefix: str
    has_classes: bool = False
    listing: ImageListing | None = None


type SplitSource = FileSource | NpzSource | ImageSetSource
type Splits = dict[Split, SplitSource]


@dataclass
class SourceResolver:
    """Finds the splits of a source. One with a single data set has it under "train".

    Attributes
    ----------
    options : `label`, `label_column` and `encoding` are used.
    cleanup : closes archives and removes temporary directories.
    skipped : receives a message about each group of files that will not be loaded.
    inspected_paths : receives each file whose content was used, such as a listing.
    """

    options: LoadOptions
    cleanup: ExitStack
    skipped: list[str] = field(default_factory=list)
    inspected_paths: list[Path] = field(default_factory=list)

    def resolve_source(self, source: FilePath) -> Splits:
        """Resolve a path or the name of the bundled MNIST."""
        if isinstance(source, str) and source in _MNIST_SOURCES:
            return {
                split: FileSource(
                    MNIST_DIRECTORY / f"{_MNIST_PREFIXES[split]}-images-idx3-ubyte.gz",
                    f"mnist:{split}",
                )
                for split in _MNIST_SOURCES[source]
            }
        name, path = os.fsdecode(source), _expand_home(source)
        if not name or not path.exists():
            hint = "Download it first" if "://" in name else "Check the path"
            raise InknetError(
                f"There is no file or directory {name}. {hint}, or use the bundled data: "
                f"{', '.join(_MNIST_SOURCES)}."
            )
        if not path.is_dir():
            return self._resolve_file(path, name, is_extracted=False)
        files, messages = list_files(path)
        self.skipped += messages
        return self._resolve_directory(FileTree(path, name), Directory("", files))

    def _resolve_file(self, path: Path, name: str, is_extracted: bool) -> Splits:
        self.inspected_paths.append(path)
        if not is_archive(path):
            return {"train": FileSource(path, name)}
        with zipfile.ZipFile(path) as archive:
            members = {member.filename: member for member in list_zip_members(archive, name)}
        files = list(members)
        is_npz = all(file.endswith(".npy") for file in files)
        if is_npz and (len(files) > 1 or not find_paired_file(path)):
            return _resolve_npz(path, name, files, self.options.label)
        if len(files) == 1 and not files[0].endswith(_ZIP_BASED_SUFFIXES):
            return {"train": FileSource(path, name)}
        if is_extracted:  # The nesting could be endless.
            raise InknetError(f"{name} is an archive within an archive. Extract it first.")
        root = self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="inknet-"))
        archive = self.cleanup.enter_context(zipfile.ZipFile(path))
        tree = FileTree(Path(root), name, archive, members)
        directory = Directory("", sort_naturally(files))
        for file, role in directory.data_files.items():
            if role.format != "table" or role.content:  # Pairs are found on disk.
                tree.get_path(file)
        top_level = {file.partition("/")[0] for file in files}
        if len(top_level) == 1 and all("/" in file for file in files):  # A zipped directory.
            directory = Directory(f"{top_level.pop()}/", directory.files)
        return self._resolve_directory(tree, directory)

    def _resolve_directory(self, tree: FileTree, directory: Directory) -> Splits:
        data_files = select_data_files(directory, is_archived=tree.archive is not None)
        if not directory.images:
            return self._resolve_data_directory(tree, directory, data_files)
        unwrapped = unwrap_directory(directory)
        split_directories = find_split_directories(tree, unwrapped)
        groups = split_directories or {"train": unwrapped}
        listings = self._read_listings(tree, directory, groups)
        has_evident_data = any(role.split or role.content for role in data_files.values()) or any(
            role.format == "idx" for role in directory.data_files.values()
        )
        if (
            listings
            or any(group.images for group in split_directories.values())
            or not (
                split_directories or has_evident_data or len(data_files) >= len(directory.images)
            )
        ):
            return self._resolve_images(tree, directory, groups, listings)
        self._report_skipped(tree, directory.images, "image", "the data files are loaded")
        other_files = [file for file in directory.files if not has_image_suffix(file)]
        return self._resolve_directory(tree, Directory(directory.prefix, other_files))

    def _resolve_data_directory(
        self, tree: FileTree, directory: Directory, data_files: dict[str, FileRole]
    ) -> Splits:
        """Resolve a directory without images, from its own files or from its subdirectories."""
        if data_files:
            split_prefixes = [d.prefix for d in directory.subdirectories if d.split]
            self._report_skipped(tree, split_prefixes, "split", "the files beside it are loaded")
            return self._resolve_data_files(tree, directory, data_files)
        if groups := find_split_directories(tree, directory):
            self._report_other_directories(tree, directory, groups)
            return {
                split: _get_only_set(self._resolve_directory(tree, group), split)
                for split, group in groups.items()
            }
        if len(directory.subdirectories) == 1:
            return self._resolve_directory(tree, directory.subdirectories[0])
        name = tree.format_name(directory.prefix)
        if directory.subdirectories:
            raise make_ambiguity_error(name, [d.name for d in directory.subdirectories])
        contents = f"; it has {format_list(directory.files)}" if directory.files else ""
        raise InknetError(
            f"{name} has no images, tables or arrays in a supported format{contents}."
        )

    def _resolve_data_files(
        self, tree: FileTree, directory: Directory, data_files: dict[str, FileRole]
    ) -> Splits:
        shards = group_shards(data_files)
        data_files = {file: data_files[file] for file in shards}

        def resolve_file(file: str) -> Splits:
            name, shard_count = tree.format_name(file), len(shards[file])
            if (declared_count := parse_shard_count(file) or 0) > shard_count:
                self.skipped.append(
                    f"{name}: only {shard_count:,} of {declared_count:,} shards are present."
                )
            if shard_count > 1:
                paths = tuple(map(tree.get_path, shards[file]))
                self.inspected_paths += paths
                return {"train": FileSource(paths[0], f"{name} and its other shards", paths)}
            return self._resolve_file(tree.get_path(file), name, tree.archive is not None)

        if len(data_files) == 1:
            return resolve_file(next(iter(data_files)))
        files = {role.split: file for file, role in data_files.items() if role.split}
        split_file_count = sum(role.split is not None for role in data_files.values())
        if len(files) < split_file_count or ("train" not in files and len(files) < len(data_files)):
            names = [file.removeprefix(directory.prefix) for file in data_files]
            raise make_ambiguity_error(tree.format_name(directory.prefix), names)
        return {split: _get_only_set(resolve_file(file), split) for split, file in files.items()}

    def _read_listings(
        self, tree: FileTree, directory: Directory, groups: dict[Split, Directory]
    ) -> list[tuple[Split | None, ImageListing]]:
        """Return each table that lists images, with the split that its name or location states."""
        listings = []
        # A listing is no deeper than the images' common directory.
        prefixes = [unwrap_directory(group).prefix for group in groups.values()]
        for file, role in directory.data_files.items():
            parent = file[: file.rfind("/") + 1]
            is_candidate = role.format == "table" and not role.is_output
            if not is_candidate or not any(prefix.startswith(parent) for prefix in prefixes):
                continue
            parent_splits = [s for s, group in groups.items() if file.startswith(group.prefix)]
            split = role.split or (parent_splits[0] if parent_splits and len(groups) > 1 else None)
            ordered = sorted(groups, key=lambda other: (other != split, other != "train"))
            images = [groups[other].images for other in ordered]
            path = tree.get_path(file)
            if listing := read_image_listing(path, tree.format_name(file), images, self.options):
                listings.append((split, listing))
                self.inspected_paths.append(path)
        return listings

    def _resolve_images(
        self,
        tree: FileTree,
        directory: Directory,
        groups: dict[Split, Directory],
        listings: list[tuple[Split | None, ImageListing]],
    ) -> Splits:
        other_files = (file for file in directory.files if file not in directory.data_files)
        self.skipped += describe_unsupported_files(tree.name, other_files)
        self._report_other_directories(tree, unwrap_directory(directory), groups)
        splits: Splits = {}
        for split, group in groups.items():
            if group.images:
                splits |= self._resolve_image_group(tree, split, group, listings)
            else:
                self._report_skipped(tree, [group.prefix], "split", "it has no images")
        has_classes = any(len(unwrap_directory(d).subdirectories) > 1 for d in groups.values())
        if not listings and not has_classes and self.options.label != "none":
            data_files = exclude_documentation(directory.data_files)
            tables = [file for file, role in data_files.items() if not role.is_output]
            reason = "expected a table with a column of the images' file names"
            self._report_skipped(tree, tables, "data file", reason)
        return splits

    def _resolve_image_group(
        self,
        tree: FileTree,
        split: Split,
        group: Directory,
        listings: list[tuple[Split | None, ImageListing]],
    ) -> Splits:
        """Resolve one directory of images, which listings may divide into several splits."""
        group = unwrap_directory(group)
        name, label = tree.format_name(group.prefix), self.options.label
        class_directories = [d for d in group.subdirectories if d.images]
        listings = [item for item in listings if not item[1].rows.keys().isdisjoint(group.images)]
        headers = [column for _, listing in listings for column in listing.header or ()]
        is_selected = label is not None or self.options.label_column in headers
        if listings and len(class_directories) > 1 and not is_selected:
            self.skipped.append(
                f"{listings[0][1].name} is not used: the labels are the subdirectories' names. "
                "To use a column of it, select that with `label` (--label)."
            )
        elif listings and label != "none":
            return self._resolve_listed_images(tree, split, group, listings)
        # Keras and torchvision need even unlabelled test images in a subdirectory.
        class_names = [d.name.casefold() for d in class_directories]
        is_placeholder = len(class_names) == 1 and class_names[0] in _UNLABELLED_NAMES
        has_classes = bool(class_directories) and label != "none" and not is_placeholder
        if has_classes:
            check_class_directories(group, name, label)
        return {split: ImageSetSource(tree, name, group.images, group.prefix, has_classes)}

    def _resolve_listed_images(
        self,
        tree: FileTree,
        split: Split,
        group: Directory,
        listings: list[tuple[Split | None, ImageListing]],
    ) -> Splits:
        splits: Splits = {}
        name = tree.format_name(group.prefix)
        for listing_split, listing in listings:
            if (listing_split or split) in splits:
                raise AmbiguousSourceError(
                    f"Several tables list the images of {name}: "
                    f"{format_list(item.path.name for _, item in listings)}; expected one."
                )
            images = [image for image in group.images if image in listing.rows]
            splits[listing_split or split] = ImageSetSource(
                tree, name, images, group.prefix, listing=listing
            )
            if cells := listing.unmatched_cells:
                self.skipped.append(
                    f"{listing.name}: skipped {format_count(len(cells), 'row')} with no single "
                    f"matching image: {format_list(cells)}."
                )
        unlisted = [i for i in group.images if all(i not in item.rows for _, item in listings)]
        self._report_skipped(tree, unlisted, "image", "no table lists them")
        return splits

    def _report_other_directories(
        self, tree: FileTree, directory: Directory, groups: dict[Split, Directory]
    ) -> None:
        prefixes = [group.prefix for group in groups.values()]
        if prefixes != [directory.prefix]:
            others = [d.prefix for d in directory.subdirectories if d.prefix not in prefixes]
            others += [image for image in directory.images if directory.is_parent_of(image)]
            self._report_skipped(tree, others, "path", f"the splits are {format_list(prefixes)}")

    def _report_skipped(self, tree: FileTree, files: list[str], noun: str, reason: str) -> None:
        if files:
            count = format_count(len(files), noun)
            self.skipped.append(f"{tree.name}: skipped {count} ({format_list(files)}); {reason}.")


def is_input_file(source: object, path: FilePath) -> bool:
    """Return True if loading any split of `source` would read the file `path`.

    Parameters
    ----------
    source : anything that `load_data` takes. Data in memory reads no file.
    path : a file, which need not exist. Symbolic and hard links are recognised.
    """
    target = _expand_home(path)
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(target):  # noqa: PTH113
        return False
    with translate_read_errors(os.fsdecode(source)):
        return any(
            file and file.exists() and file.samefile(target) for file in _list_inputs(source)
        )


def _list_inputs(source: FilePath) -> Iterator[Path | None]:
    root = _expand_home(source)
    if root.is_file() and source not in _MNIST_SOURCES:
        yield from (root, find_paired_file(root), find_test_sibling(root))
        return
    with ExitStack() as cleanup:
        resolver = SourceResolver(LoadOptions(), cleanup)
        try:
            splits = resolver.resolve_source(source)
        except InknetError:  # Other options may make it loadable, so every file counts.
            yield from (root / file for file in (list_files(root)[0] if root.is_dir() else ()))
            return
        yield from resolver.inspected_paths
        for split_source in splits.values():
            if isinstance(split_source, ImageSetSource):
                yield from (split_source.tree.root / image for image in split_source.images)
            else:
                yield from (split_source.path, find_paired_file(split_source.path))


def _expand_home(path: FilePath) -> Path:
    return Path(os.path.expanduser(os.fsdecode(path)))  # noqa: PTH111 (Path's raises on "~$a.csv")


def _get_only_set(splits: Splits, split: Split) -> SplitSource:
    return splits.get(split) or next(iter(splits.values()))


def _resolve_npz(path: Path, name: str, members: list[str], label: str | None) -> Splits:
    roles = {
        member: parse_file_role(PurePosixPath(member).name)
        for member in members
        if member not in NPZ_METADATA_MEMBERS
    }
    selected = [member for member in roles if member.lower() == f"{label}.npy".lower()]
    label_members = selected or [m for m, role in roles.items() if role.content == "labels"]
    others = [member for member in roles if member not in label_members]
    if len(others) == 1 and len(label_members) <= 1:
        return {"train": NpzSource(path, name, others[0], next(iter(label_members), None))}
    splits: Splits = {}
    # More specific names come last and override: "train", then "x", then "x_train".
    for member in sorted(others, key=lambda m: (bool(roles[m].content), len(roles[m].words) == 1)):
        role = roles[member]
        if split := role.split or ("train" if role.content and not role.words else None):
            paired = [other for other in roles if role.is_paired_with(roles[other])]
            label_member = next(iter((selected if not role.words else []) + paired), None)
            splits[split] = NpzSource(path, name, member, label_member)
    if not splits or (len(splits) < len(roles) == 2 and label != "none"):
        raise AmbiguousSourceError(
            f"{name} has the arrays {format_list(m.removesuffix('.npy') for m in members)}; "
            "expected 'samples' and 'labels', or 'x' and 'y'. Select the labels with `label` "
            "(--label)."
        )
    return splits
