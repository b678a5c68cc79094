"""Atomic file writes: a failed or interrupted write leaves the existing file intact."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from inknet.errors import InknetError

FilePath = str | os.PathLike[str]


@contextmanager
def _create_temporary_file(path: FilePath) -> Iterator[tuple[Path, Path]]:
    """Yield a temporary sibling of `path` and its resolved target; for a pipe, `path` twice."""
    target = Path(path).expanduser()
    try:
        if target.is_dir():
            raise InknetError(f"Cannot write {path}: expected a file path, got a directory.")
        if target.exists() and not os.access(target, os.W_OK):
            raise InknetError(f"Cannot write {path}: the file is read-only.")
        if target.exists() and not target.is_file():  # A pipe or device must not be replaced.
            yield target, target
            return
        target = target.resolve()
        temporary_path = target.with_name(f".inknet-{secrets.token_hex(6)}.part")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_path.touch(exist_ok=False)
            if target.exists():
                with suppress(OSError):  # Some file systems have no permission bits.
                    shutil.copymode(target, temporary_path)
            yield temporary_path, target
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise InknetError(f"Cannot write {path}: {error.strerror or error}.") from error


def check_writable(path: FilePath) -> None:
    """Raise InknetError if `write_atomically(path)` would fail to start. Creates the parents."""
    with _create_temporary_file(path):
        pass


@contextmanager
def reserve_unused_path(stem: str, suffix: str) -> Iterator[Path]:
    """Create and yield the first unused path of stem.suffix, stem-2.suffix and so on.

    The file is deleted on exit if it is still empty.
    """
    for number in count(1):
        path = Path(stem + (f"-{number}" if number > 1 else "") + suffix)
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    try:
        yield path
    finally:
        if not path.stat().st_size:
            path.unlink()


@contextmanager
def write_atomically(path: FilePath) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path`, keeping its permissions, when the block ends."""
    with _create_temporary_file(path) as (temporary_path, target):
        with temporary_path.open("wb") as file:
            yield file
            if temporary_path == target:
                return
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
