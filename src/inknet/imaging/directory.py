"""Finding the image files in a directory tree."""

import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from inknet._utils.formatting import format_count, format_list
from inknet.errors import InknetError, InknetWarning

MAX_FILES = 2_000_000
IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".heic", ".heif", ".hif", ".avif", ".webp", ".bmp", ".gif"}
    | {".tif", ".tiff", ".pgm", ".ppm", ".pbm", ".pnm", ".pdf"}
)
# Documentation, annotations, scripts and outputs. Any other file could be an image.
_NON_IMAGE_NAME = re.compile(
    r"(?is).*\.(txt|md|rst|csv|tsv|xlsx|json|jsonl|xml|xmp|ya?ml|html|ini|db|log|py|ipynb"
    r"|safetensors|onnx)|readme|licen[cs]e"
)
_DIGIT_RUN = re.compile(r"(\d+)")


class SkippedInputWarning(InknetWarning):
    """Files or directories of a source were not loaded."""


def find_images(directory: Path) -> list[Path]:
    """Return the image files in and below `directory`, in natural order.

    Issues a SkippedInputWarning for unreadable directories and for files that could be images
    in an unsupported format.
    """
    files, messages = list_files(directory)
    for message in messages + describe_unsupported_files(str(directory), files):
        warnings.warn(message, SkippedInputWarning, stacklevel=2)
    return [directory / file for file in files if has_image_suffix(file)]


def list_files(directory: Path) -> tuple[list[str], list[str]]:
    """List the visible files in and below `directory`, following symbolic links.

    Returns
    -------
    files : POSIX paths relative to `directory`, in natural order.
    messages : one for each subdirectory that could not be read.
    """
    files: list[str] = []
    messages: list[str] = []
    pending: list[tuple[str, frozenset[str]]] = [("", frozenset())]
    entry_count = 0
    while pending:
        prefix, ancestors = pending.pop()
        real_path = os.path.realpath(directory / prefix)
        if real_path in ancestors:  # A link to an ancestor, whose files are already listed.
            continue
        try:
            with os.scandir(real_path) as scan:
                entries = [entry for entry in scan if not is_hidden(entry.name)]
            for entry in entries:
                if entry.is_dir():
                    pending.append((f"{prefix}{entry.name}/", ancestors | {real_path}))
                else:
                    files.append(prefix + entry.name)
        except OSError as error:
            if not prefix:
                raise InknetError(f"Cannot read {directory}: {error.strerror}.") from error
            messages.append(f"{directory}: skipped {format_list([prefix])} ({error.strerror}).")
            continue
        entry_count += len(entries)
        if entry_count > MAX_FILES:
            raise InknetError(f"{directory} has more files than the limit of {MAX_FILES:,}.")
    return sort_naturally(files), messages


def describe_unsupported_files(name: str, files: Iterable[str]) -> list[str]:
    """Return a message that lists the `files` in an unsupported format, if there are any."""
    unsupported = [
        file
        for file in files
        if not has_image_suffix(file) and not _NON_IMAGE_NAME.fullmatch(file.rpartition("/")[2])
    ]
    if not unsupported:
        return []
    return [
        f"{name}: skipped {format_count(len(unsupported), 'file')} without the suffix of a "
        f"supported image format: {format_list(unsupported)}."
    ]


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sort `names` ignoring case and with numbers by value, so that 2.png precedes 10.png."""

    def make_sort_key(name: str) -> tuple[list[str | int], str]:
        runs = _DIGIT_RUN.split(name.casefold())
        return [int(run) if index % 2 else run for index, run in enumerate(runs)], name

    return sorted(names, key=make_sort_key)


def has_image_suffix(name: str) -> bool:
    """Return True if the file name ends in one of IMAGE_SUFFIXES."""
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_hidden(name: str) -> bool:
    """Return True for the name of a hidden file or directory, or of one that a tool generates."""
    return name.startswith((".", "__MACOSX", "__pycache__", "~$"))
