import numpy as np
import pytest

from inknet import load_data
from inknet.imaging.io import open_pages, open_sized_pages

PAGE_SIZE_AT_200_DPI = (200, 100)  # The page is 72×36 points.
BLACK_SQUARE = "0 0 18 18 re f"
FULL_PAGE_IMAGE = "q 72 0 0 36 0 0 cm /Image Do Q"


def make_stream(entries, content):
    return f"<<{entries}/Length {len(content)}>>\nstream\n{content}\nendstream"


def make_pdf(content, image_size=(1, 1), has_field=False):
    """Return a page that may draw /Image, the same image through /Form, and a form field."""
    width, height = image_size
    resources = "/Resources<</XObject<</Image 5 0 R/Form 6 0 R>>>>"
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{'/AcroForm<</Fields[7 0 R]>>' * has_field}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 72 36]/Contents 4 0 R{resources}"
        f"{'/Annots[7 0 R]' * has_field}>>",
        make_stream("", content),
        make_stream(
            f"/Subtype/Image/Width {width}/Height {height}/ColorSpace/DeviceGray"
            "/BitsPerComponent 8/Filter/ASCIIHexDecode",
            "ff" * width * height + ">",
        ),
        make_stream(f"/Subtype/Form/BBox[0 0 720 360]{resources}", "720 0 0 360 0 0 cm /Image Do"),
        "<</Type/Annot/Subtype/Widget/FT/Tx/T(a)/V(1)/F 4/Rect[0 0 18 18]/P 3 0 R/AP<</N 8 0 R>>>>",
        make_stream("/Subtype/Form/BBox[0 0 18 18]", BLACK_SQUARE),
    ]
    text, offsets = "%PDF-1.7\n", []
    for number, body in enumerate(objects, 1):
        offsets.append(len(text))
        text += f"{number} 0 obj\n{body}\nendobj\n"
    table = "".join(f"{offset:010} 00000 n \n" for offset in offsets)
    trailer = f"trailer<</Size 9/Root 1 0 R>>\nstartxref\n{len(text)}\n%%EOF"
    return f"{text}xref\n0 9\n0000000000 65535 f \n{table}{trailer}".encode()


def test_open_pages_draws_form_fields():
    (pixels,) = open_pages(make_pdf("", has_field=True))
    assert pixels[55:, :45].max() == 0
    assert pixels[:45].min() == 255


@pytest.mark.parametrize(
    ("content", "image_size", "expected_size"),
    [
        (BLACK_SQUARE, (1, 1), PAGE_SIZE_AT_200_DPI),
        (f"{FULL_PAGE_IMAGE} {BLACK_SQUARE}", (1, 1), PAGE_SIZE_AT_200_DPI),
        (f"{FULL_PAGE_IMAGE} {BLACK_SQUARE}", (300, 150), (300, 150)),
        (FULL_PAGE_IMAGE, (100, 50), (100, 50)),
        (FULL_PAGE_IMAGE, (204, 49), (204, 102)),
        ("0.1 0 0 0.1 0 0 cm /Form Do", (300, 150), (300, 150)),
        ("9 0 0 9 0 0 cm /Image Do", (300, 300), PAGE_SIZE_AT_200_DPI),
    ],
    ids=["vector", "background", "stamped scan", "scan", "fax", "scan in form", "logo"],
)
def test_open_sized_pages_resolution_suits_content(content, image_size, expected_size):
    (page,) = open_sized_pages(make_pdf(content, image_size))
    assert page.size == page.pixels.shape[::-1] == expected_size


def test_load_data_pdf_keeps_colour(write_file):
    data = load_data(write_file(make_pdf("1 0 0 rg 0 0 72 36 re f"), "red.pdf"))
    np.testing.assert_array_equal(np.unique(data.samples.reshape(-1, 3), axis=0), [[255, 0, 0]])
