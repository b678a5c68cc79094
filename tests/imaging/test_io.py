import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, TiffImagePlugin

import inknet
from inknet import InknetError
from inknet.imaging.directory import SkippedInputWarning, find_images
from inknet.imaging.io import open_pages, open_sized_pages
from tests.reading.page_images import render_text, render_text_with_boxes, simulate_photo

FOREGROUND, BOXES = render_text_with_boxes("207")
PIXELS = simulate_photo(FOREGROUND, noise=0)
IMAGE = Image.fromarray(PIXELS)


def encode_image(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def make_transparent_image(level):
    channels = [np.full_like(FOREGROUND, level)] * 3 + [FOREGROUND * 255]
    return Image.fromarray(np.dstack(channels).astype(np.uint8))


SOURCES = {
    **{
        name: encode_image(IMAGE, name)
        for name in ["PNG", "JPEG", "WEBP", "AVIF", "BMP", "TIFF", "PDF"]
    },
    "rotated HEIC": Path(__file__).with_name("207.heic"),
    "CMYK": encode_image(IMAGE.convert("CMYK"), "JPEG"),
    "palette": encode_image(IMAGE.convert("RGB").quantize(16), "PNG"),
    "fax": encode_image(Image.fromarray(PIXELS > 128), "TIFF", compression="group4"),
    "16-bit": encode_image(Image.fromarray(PIXELS.astype(np.uint16) * 257), "PNG"),
    "12 of 16 bits": encode_image(Image.fromarray(PIXELS.astype(np.uint16) * 16), "PNG"),
    "black on transparent": encode_image(make_transparent_image(0), "PNG"),
    "white on transparent": encode_image(make_transparent_image(255), "PNG"),
    "PIL": IMAGE,
    "floats": PIXELS / 255,
    "floats with overshoot": PIXELS / PIXELS.max() * 1.02,
    "booleans": FOREGROUND > 0.5,
    "colour array": np.dstack([PIXELS] * 3),
    "strided array": np.asfortranarray(PIXELS),
}


@pytest.mark.parametrize("source_name", SOURCES)
def test_read_any_format_returns_same_text(source_name):
    assert inknet.read(SOURCES[source_name]).text == "207"


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_read_exif_orientation_returns_displayed_boxes(file_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    reading = inknet.read(encode_image(IMAGE.rotate(90, expand=True), file_format, exif=exif))
    assert reading.page_sizes == (IMAGE.size,)
    np.testing.assert_allclose([digit.box for digit in reading.digits], BOXES, atol=3)


def test_read_large_photo_returns_full_resolution_boxes():
    large = IMAGE.resize((IMAGE.width * 14, IMAGE.height * 14))
    reading = inknet.read(encode_image(large, "JPEG"))
    assert reading.text == "207"
    np.testing.assert_allclose([d.box for d in reading.digits], np.multiply(BOXES, 14), atol=40)


@pytest.mark.parametrize("file_format", ["PDF", "TIFF"])
def test_read_multipage_file_reads_every_page(file_format):
    pages = [Image.new("L", (200, 200), 255), Image.fromarray(simulate_photo(render_text("58")))]
    reading = inknet.read(encode_image(IMAGE, file_format, save_all=True, append_images=pages))
    assert [(line.page, line.text) for line in reading.lines] == [(1, "207"), (3, "58")]


@pytest.mark.parametrize("thumbnail_index", [0, 1])
def test_open_pages_tiff_thumbnail_is_not_page(thumbnail_index):
    frames = [IMAGE.copy(), IMAGE.copy()]
    frames[thumbnail_index] = IMAGE.reduce(3)
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for index, frame in enumerate(frames):
            tags = {ExifTags.Base.NewSubfileType: int(index == thumbnail_index)}
            frame.save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
        content = file.getvalue()
    np.testing.assert_array_equal(list(open_pages(content)), [PIXELS])


@pytest.mark.parametrize(
    ("dpi", "orientation", "expected_size"),
    [
        ((204, 102), 1, (60, 40)),
        ((102, 204), 1, (120, 20)),
        ((204, 102), 6, (40, 60)),
        ((1, 72), 1, (60, 20)),
    ],
)
def test_open_pages_unequal_resolutions_gives_square_pixels(dpi, orientation, expected_size):
    tags = {ExifTags.Base.Orientation: orientation}
    fax = encode_image(Image.new("1", (60, 20)), "TIFF", dpi=dpi, tiffinfo=tags)
    (page,) = open_sized_pages(fax)
    assert page.size == page.pixels.shape[::-1] == expected_size


@pytest.mark.parametrize("side", [9000, 12_000, 100_000])
def test_open_pages_oversized_header_raises(side):
    content = bytearray(SOURCES["PNG"])
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(InknetError, match="70 megapixels"):
        next(open_pages(content))


@pytest.mark.parametrize(
    "source",
    ["missing.png", b"", b"text", b"%PDF-1.4", None, np.zeros((0, 5)), np.full((9, 9), np.nan)],
)
def test_read_invalid_source_raises(source):
    with pytest.raises(InknetError):
        inknet.read(source)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "AVIF", "BMP", "TIFF", "PDF"]), st.data())
def test_open_pages_corrupt_file_decodes_or_raises(file_format, data):
    content = bytearray(SOURCES[file_format])
    content[data.draw(st.integers(0, 200))] = data.draw(st.integers(0, 255))
    try:
        pages = list(open_pages(content[: data.draw(st.sampled_from([None, 300, -20]))]))
    except InknetError as error:
        assert "the image" in str(error)
    else:
        assert all(page.ndim == 2 and page.dtype == np.uint8 for page in pages)


def test_find_images_sorts_naturally_and_warns_about_other_formats(tmp_path):
    for name in "10.png", "2.JPG", "._2.png", "notes.txt", "raw.dng":
        (tmp_path / name).touch()
    with pytest.warns(SkippedInputWarning, match="1 file .*'raw.dng'"):
        assert [path.name for path in find_images(tmp_path)] == ["2.JPG", "10.png"]
