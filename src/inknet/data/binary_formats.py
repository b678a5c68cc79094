"""Opening compressed files, detecting formats by content, and reading IDX and NumPy arrays."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal, cast

import numpy as np
from numpy.lib import format as npy_format

from inknet._utils.typing import Array
from inknet.data.dataset import MAX_FILE_BYTES, Dataset, check_limit, check_size
from inknet.errors import InknetError
from inknet.imaging.directory import MAX_FILES, has_image_suffix, is_hidden

type FileFormat = Literal["idx", "npy", "image", "table"]

# The members that `save_data` adds to an .npz file's samples and labels.
NPZ_METADATA_MEMBERS = ("shape.npy", "columns.npy", "inknet_ids.npy", "inknet_metadata.npy")

_SIGNATURE_BYTES = 512
_READ_CHUNK_BYTES = 1 << 19
_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_GZIP_SIGNATURE = b"\x1f\x8b"
_WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_DOCUMENT_MEMBERS = {"[Content_Types].xml", "mimetype", "Index/Document.iwa"}
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_FORMAT_SIGNATURES: dict[FileFormat, bytes] = {
    "idx": rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x04]",
    "npy": rb"\x93NUMPY",
    "image": rb"(?s)\x89PNG|\xff\xd8\xff|GIF8[79]a|%PDF|II\*\0|MM\0\*|RIFF.{4}WEBP|\0{3}.ftyp",
}
_UNSUPPORTED_SIGNATURES = {
    rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|meta|title|script|h1|\?xml|!--|error)": (
        "a web page, not data: the download failed, or saved the page that shows the file. "
        "Download the raw file again"
    ),
    rb"(?i)(error:? )?[45]\d\d:? (not found|forbidden|unauthorized|bad gateway)": (
        "a web server's error message, not data. Download the file again"
    ),
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch it with `git lfs pull`",
    rb"\x80[\x02-\x05]": "a pickle, which could run code. Save the arrays with numpy.savez",
    rb"(?s)BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd|PK\x03\x04|.{257}ustar": (
        "an archive in an unsupported format. Extract it first"
    ),
    rb"\x1f\x8b": "compressed with gzip twice, as some browsers save it. Decompress it once",
    rb"\x89HDF|ARROW1|MATLAB \d": "in an unsupported format. Save it as CSV, Parquet or .npz",
    rb'(?s).{4}\0{4}\{"': "a model, not data. Check the order of the arguments",
    rb'\s*(\[\s*)?\{\s*"|\s*\[\s*\[': "JSON, which is unsupported. Save it as CSV or .npz",
}


class CorruptFileError(InknetError):
    """A file is truncated, or its content contradicts its header or checksum."""


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert I/O and decompression errors on source `name` to InknetError."""
    try:
        yield
    except (
        EOFError,
        UnicodeDecodeError,
        zlib.error,
        gzip.BadGzipFile,
        zipfile.BadZipFile,
    ) as error:
        raise CorruptFileError(
            f"{name} is truncated or damaged ({str(error).rstrip('.') or 'it ends early'}). "
            "Download or copy it again."
        ) from error
    except NotImplementedError as error:
        raise InknetError(f"Cannot decompress {name} ({error}). Extract it first.") from error
    except OSError as error:
        raise InknetError(f"Cannot read {name}: {error.strerror or error}.") from error


def is_archive(path: Path) -> bool:
    """Return True if `path` is a zip file other than a workbook."""
    if not path.is_file():  # A pipe can be read only once.
        return False
    with path.open("rb") as file:
        if file.read(4) not in _ZIP_SIGNATURES:
            return False
        with zipfile.ZipFile(file) as archive:
            names = set(archive.namelist())
    return not (names & _WORKBOOK_MEMBERS and names & _DOCUMENT_MEMBERS)


def list_zip_members(archive: zipfile.ZipFile, name: str) -> list[zipfile.ZipInfo]:
    """Return the visible files of an archive, after checking them against the limits."""
    if _DOCUMENT_MEMBERS & set(archive.namelist()):
        raise InknetError(f"{name} is an unsupported office document. Save it as CSV or .xlsx.")
    for member in archive.infolist():  # Windows PowerShell separates paths with backslashes.
        member.filename = member.filename.replace("\\", "/")
    members = [
        member
        for member in archive.infolist()
        if member.filename[-1:] not in ("/", "")
        and not any(is_hidden(part) for part in member.filename.split("/") if part != ".")
    ]
    if not members:
        raise InknetError(f"{name} is an empty archive. Download or create it again.")
    # zipfile decompresses the other methods with no bound on memory.
    methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if any(member.flag_bits & 1 or member.compress_type not in methods for member in members):
        raise InknetError(
            f"{name} has a password, or a compression method other than deflate. Extract it first."
        )
    check_limit(name, len(members), MAX_FILES, "files")
    check_limit(name, sum(member.file_size for member in members), MAX_FILE_BYTES, "bytes")
    return members


@contextmanager
def open_stream(path: Path, name: str) -> Iterator[tuple[BufferedReader, FileFormat]]:
    """Open a plain file, a gzip file or a zip of one file, and detect its format by content."""
    with translate_read_errors(name), ExitStack() as stack:
        check_limit(name, path.stat().st_size, MAX_FILE_BYTES, "bytes")
        stream: Any
        if is_archive(path):
            archive = stack.enter_context(zipfile.ZipFile(path))
            stream = stack.enter_context(archive.open(list_zip_members(archive, name)[0]))
        else:
            stream = stack.enter_context(path.open("rb"))
            if path.is_file() and stream.peek(4).startswith(_ZIP_SIGNATURES):
                yield stream, "table"  # A workbook.
                return
        if stream.peek(2).startswith(_GZIP_SIGNATURE):
            stream = stack.enter_context(gzip.open(stream))
        yield stream, _detect_format(stream.peek(_SIGNATURE_BYTES)[:_SIGNATURE_BYTES], path, name)


def _detect_format(signature: bytes, path: Path, name: str) -> FileFormat:
    if not signature:
        raise InknetError(f"{name} is empty. Download or save it again.")
    for file_format, pattern in _FORMAT_SIGNATURES.items():
        if re.match(pattern, signature):
            return file_format
    for pattern, description in _UNSUPPORTED_SIGNATURES.items():
        if re.match(pattern, signature):
            raise InknetError(f"{name} is {description}.")
    # The signatures of BMP and PGM files ("BM", "P5") could also start a table's header.
    return "image" if has_image_suffix(path.name) else "table"


def read_idx(stream: BufferedReader, name: str) -> Array:
    """Read an array in IDX, the format of MNIST."""
    _, _, type_code, dimension_count = stream.read(4)
    header = stream.read(4 * dimension_count)
    if len(header) < 4 * dimension_count:
        raise EOFError("it ends within its header")
    shape = struct.unpack(f">{dimension_count}I", header)
    record_count, record_size = shape[0], math.prod(shape[1:])
    check_size(f"By its header, {name}", record_count, record_size)
    values = _read_values(stream, record_count * record_size, np.dtype(_IDX_DTYPES[type_code]))
    if len(values) < record_count * record_size:
        actual_count = len(values) // record_size
        raise EOFError(f"its header declares {record_count:,} records, and it has {actual_count:,}")
    if stream.read(1):
        raise CorruptFileError(
            f"{name} has more than the {record_count:,} records that its header declares. "
            "Download it again, or correct the count in its header."
        )
    return values.reshape(shape)


def is_emnist(path: Path) -> bool:
    """Return True if `path` is named like an EMNIST file, whose images are stored transposed."""
    pattern = r".*emnist.*idx\d|emnist-[a-z]+-(train|test)( [^.]*)?\.csv"
    return bool(re.match(pattern, path.name.lower()))


def transpose_images(data: Dataset) -> Dataset:
    """Swap the rows and columns of gray images. Return other data unchanged."""
    if len(data.shape) != 2:
        return data
    images = data.samples.reshape(-1, *data.shape).transpose(0, 2, 1)
    return replace(
        data,
        samples=np.ascontiguousarray(images).reshape(len(data), -1),
        shape=data.shape[::-1],
        diagnostics=(*data.diagnostics, "EMNIST images transposed"),
    )


def read_npy(stream: BufferedReader, name: str) -> Array:
    """Read an array like numpy.load, but check its header against the limits first."""
    try:
        if npy_format.read_magic(stream) == (1, 0):
            shape, is_fortran_order, dtype = npy_format.read_array_header_1_0(stream)
        else:
            shape, is_fortran_order, dtype = npy_format.read_array_header_2_0(stream)
    except (ValueError, SyntaxError, TokenError) as error:
        raise EOFError("its header cannot be parsed") from error
    if dtype.hasobject:
        raise InknetError(
            f"{name} holds pickled Python objects, which could run code. Save numbers or text, "
            "e.g. labels.astype(str)."
        )
    if min(shape, default=0) < 0 or dtype.itemsize == 0:
        raise EOFError(f"its header declares the shape {shape} and the dtype {dtype}")
    check_size(f"By its header, {name}", math.prod(shape[:1]), math.prod(shape[1:]))
    value_count = math.prod(shape)
    check_limit(f"By its header, {name}", value_count * dtype.itemsize, MAX_FILE_BYTES, "bytes")
    values = _read_values(stream, value_count, dtype)
    if len(values) < value_count:
        raise EOFError(f"its header declares the shape {shape}, and it has {len(values):,} values")
    stream.read(1)  # An archive verifies its checksum on reaching the end.
    return values.reshape(shape, order="F" if is_fortran_order else "C")


def read_npz_members(path: Path, name: str, members: list[str | None]) -> list[Array | None]:
    """Read the named arrays of an .npz file, with None for each that is absent."""

    def read_member(member: str) -> Array:
        with archive.open(member) as stream:
            return read_npy(cast(BufferedReader, stream), name)

    with translate_read_errors(name), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        return [read_member(member) if member and member in names else None for member in members]


def _read_values(stream: BufferedReader, count: int, dtype: np.dtype[Any]) -> Array:
    """Read up to `count` values, in chunks so that a decompressor holds no full copy."""
    buffer, offset = np.empty(count * dtype.itemsize, np.uint8), 0
    while size := stream.readinto(buffer.data[offset : offset + _READ_CHUNK_BYTES]):
        offset += size
    return buffer[: offset - offset % dtype.itemsize].view(dtype)
