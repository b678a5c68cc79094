import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from inknet import InknetError
from inknet._utils.files import check_writable, write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs modes, links and named pipes")


def check_and_write(path, content):
    check_writable(path)
    with write_atomically(path) as file:
        file.write(content)


def test_write_atomically_symlink_keeps_link_and_permissions(tmp_path):
    private, link = tmp_path / "private", tmp_path / "link"
    private.touch(0o600)
    link.symlink_to(private)
    check_and_write(link, b"new")
    assert private.read_bytes() == b"new" and link.is_symlink()
    assert stat.S_IMODE(private.stat().st_mode) == 0o600


def test_write_atomically_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        check_and_write(pipe, b"through")
    assert received.result() == b"through" and pipe.is_fifo()


def test_write_atomically_read_only_file_raises(tmp_path, monkeypatch):
    (path := tmp_path / "path").write_bytes(b"old")
    path.chmod(0o444)
    if os.geteuid() == 0:  # Root bypasses permission checks.
        monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(InknetError, match="read-only"):
        check_and_write(path, b"new")
    assert path.read_bytes() == b"old"
