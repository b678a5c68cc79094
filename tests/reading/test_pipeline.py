import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

import inknet
from inknet import InknetError
from inknet.imaging.normalization import preprocess_digit
from inknet.reading.synthetic import pen
from tests.reading.page_images import (
    add_form_cells,
    add_ruled_lines,
    crop_to_content,
    render_text,
    render_text_with_boxes,
    simulate_photo,
)

PAGE_TEXT = "052738\n964 20\n7145"
PAGE = render_text(PAGE_TEXT)
BLANK_PAGE = np.zeros((300, 400), np.float32)


def read_foreground(foreground, **photo_options):
    return inknet.read(simulate_photo(foreground, **photo_options))


@pytest.mark.parametrize(
    ("foreground", "photo_options"),
    [
        pytest.param(PAGE, {"shadow": 0.6, "noise": 4}, id="shadow"),
        pytest.param(PAGE, {"blur": 2.2}, id="blur"),
        pytest.param(PAGE, {"contrast": 0.2, "noise": 3}, id="low-contrast"),
        pytest.param(PAGE, {"angle": 9}, id="rotated"),
        pytest.param(PAGE, {"surround_level": 50, "angle": -4}, id="dark-surround"),
        pytest.param(1 - PAGE, {}, id="inverted"),
        pytest.param(add_ruled_lines(PAGE, 95, 0.9, 30), {"angle": 2}, id="ruled"),
        pytest.param(add_ruled_lines(PAGE, 33, 0.4, 7, grid=True), {"angle": -3}, id="grid"),
    ],
)
def test_read_with_degraded_photo_returns_text(foreground, photo_options):
    assert read_foreground(foreground, **photo_options).text == PAGE_TEXT


def test_read_with_small_paper_on_dark_background_returns_text():
    image = np.pad(simulate_photo(render_text("4083")), 500, constant_values=40)
    assert inknet.read(image).text == "4083"


@pytest.mark.parametrize(("text", "shadow"), [("3", 0), ("4885 32", 0), ("5289\n0016", 0.3)])
def test_read_with_textured_background_returns_text(text, shadow):
    paper = simulate_photo(render_text(text))
    height, width = np.add(paper.shape, 240)
    texture = np.random.default_rng(0).normal(75, 12, (height // 4, 8))
    image = cv2.resize(texture, (width, height)).astype(np.uint8)
    image[120:-120, 120:-120] = paper
    reading = read_foreground(1 - image / 255, paper_level=255, contrast=1, angle=3, shadow=shadow)
    assert reading.text == text


@pytest.mark.parametrize("text", ["3", "0", "71"])
def test_read_with_shadow_and_bright_border_returns_text_and_boxes(text):
    foreground, boxes = render_text_with_boxes(text)
    image = np.pad(np.pad(1 - 0.8 * foreground, 70, constant_values=0.3), 15, constant_values=1)
    photo = simulate_photo(1 - image, paper_level=230, contrast=1, shadow=0.3)
    reading = inknet.read(photo)
    assert reading.text == text
    np.testing.assert_allclose(reading.digits[0].box, np.add(boxes[0], 85), atol=3)
    if len(text) == 1:
        assert inknet.load_model("reader").predict(preprocess_digit(photo)) == int(text)


@pytest.mark.parametrize("border_level", [0, 140, 255])
def test_read_with_uniform_border_only_offsets_boxes(border_level):
    photo = simulate_photo(render_text("4085")[55:135], paper_level=140, contrast=0.5, noise=9)
    original = inknet.read(photo)
    padded = inknet.read(np.pad(photo, 25, constant_values=border_level))
    assert original.text == padded.text == "4085"
    for expected, actual in zip(original.digits, padded.digits, strict=True):
        assert actual.confidence == expected.confidence
        assert actual.box == tuple(np.add(expected.box, 25))


def test_read_with_dark_page_on_light_background_returns_text():
    image = np.pad(~simulate_photo(render_text("6")), 60, constant_values=200)
    assert read_foreground(1 - image / 255, paper_level=255, contrast=1, angle=3).text == "6"


def test_read_with_thick_light_stroke_returns_one():
    image = cv2.line(np.zeros((280, 280), np.uint8), (145, 40), (135, 240), 255, 36)
    assert inknet.read(image).text == "1"


def test_read_with_rectangular_stroke_returns_zero():
    image = cv2.rectangle(np.full((280, 280), 255, np.uint8), (90, 50), (190, 220), 0, 10)
    assert inknet.read(image).text == "0"


@pytest.mark.parametrize("text", ["12.50", "1,234", "-7", "3/4", "314", "24/06/85", "10:45"])
def test_read_with_unseen_font_returns_text(text):
    image = Image.new("L", (300, 100), 255)
    ImageDraw.Draw(image).text((30, 20), text, 0, ImageFont.load_default(48))
    assert inknet.read(image).text == text


def test_read_with_cell_border_omits_it_and_flags_digit():
    foreground, [(_, _, right, _)] = render_text_with_boxes("6")
    foreground[50:150, right + 20 : right + 22] = 1
    reading = read_foreground(foreground)
    assert reading.text == "6"
    assert reading.digits[0].doubtful


@pytest.mark.parametrize("text", ["60", "35", "82"])
@pytest.mark.parametrize("symbol", "-,.")
def test_read_with_touching_punctuation_reads_or_flags_it(text, symbol):
    foreground, [(left, top, right, bottom), _] = render_text_with_boxes(text, gap=0.5)
    assert not read_foreground(foreground).lines[0].doubtful
    y = (top + bottom) // 2 if symbol == "-" else bottom - 8
    stroke_left, stroke_right = np.flatnonzero(foreground[y, :right] > 0.5)[[0, -1]].tolist()
    if symbol == "-":
        cv2.line(foreground, (left - 24, y), (stroke_left, y), 1, 3)
    elif symbol == ",":
        cv2.line(foreground, (stroke_right + 2, y), (stroke_right + 9, y + 20), 1, 3)
    else:
        cv2.circle(foreground, (stroke_right + 4, y + 3), 3, 1, -1)
        cv2.line(foreground, (stroke_right, y), (stroke_right + 4, y + 3), 1, 1)
    line = read_foreground(foreground).lines[0]
    assert symbol in line.text or line.doubtful


def test_read_with_overlapping_decimal_point_usually_reads_or_flags_it():
    detected_count = 0
    for seed in range(20):
        foreground, boxes = render_text_with_boxes(f"{seed % 10}25", stroke_width=4, seed=seed)
        _, _, right, bottom = boxes[0]
        y = bottom - 6
        stroke_right = np.flatnonzero(foreground[y, :right] > 0.5)[-1]
        line = read_foreground(cv2.circle(foreground, (stroke_right + 3, y + 1), 4, 1, -1)).lines[0]
        detected_count += "." in line.text or line.doubtful
    assert detected_count >= 16


def test_read_with_round_letters_flags_them():
    foreground = render_text("     4083")
    word = cv2.putText(np.zeros(foreground.shape, np.uint8), "wOkOx", (20, 120), 0, 2, 255, 3)
    digits = read_foreground(np.maximum(foreground, word / 255)).digits
    assert all(letter.doubtful for letter in digits[:-4])
    assert [digit.label for digit in digits[-4:]] == list("4083")
    assert not digits[-1].doubtful


@pytest.mark.parametrize("inset", [0, 5])
def test_read_with_form_cells_returns_text(inset):
    foreground = add_form_cells(render_text("10482", cell_width=1.5), 5, 1.5, inset)
    assert read_foreground(foreground, angle=2).text == "10482"


def test_read_with_100_small_dim_digits_makes_at_most_one_error():
    expected = "\n".join(("0123456789" * 2)[start : start + 10] for start in range(10))
    foreground = render_text(expected, height=22, gap=0.5)
    actual = read_foreground(foreground, paper_level=70, contrast=0.6, shadow=0.3).text
    assert sum(a != b for a, b in zip(actual, expected, strict=True)) <= 1


@pytest.mark.parametrize("text", ["12.50", "3,75", "-3", "3/4", "314", ".5", "12:30", "24/06/85"])
@pytest.mark.parametrize("is_cropped", [False, True])
def test_read_with_punctuation_returns_text(text, is_cropped):
    foreground = render_text(text)
    assert read_foreground(crop_to_content(foreground) if is_cropped else foreground).text == text


def test_read_with_dotted_line_ignores_it():
    foreground = render_text("382.05")
    foreground[128:131, np.arange(foreground.shape[1]) % 10 < 3] = 1
    assert read_foreground(foreground).text == "382.05"


def test_read_with_touching_digits_splits_or_flags_them():
    foregrounds = [render_text("3860", gap=-0.05, seed=seed) for seed in range(20)]
    lines = [
        read_foreground(foreground).lines[0]
        for foreground in foregrounds
        if cv2.connectedComponents((foreground > 0.5).view(np.uint8))[0] < 5
    ]
    misread_lines = [line for line in lines if line.text != "3860"]
    assert len(lines) >= 10
    assert len(misread_lines) <= 0.25 * len(lines)
    assert all(line.doubtful for line in misread_lines)


def test_read_with_aligned_horizontal_strokes_keeps_them():
    text = "5707725073757027"
    assert read_foreground(render_text(text, gap=0.08)).text == text


@pytest.mark.parametrize("margin", [0, 3, 12])
@pytest.mark.parametrize("text", ["1", "11", "1052836471", "120\n135\n148\n160"])
def test_read_with_one_at_image_border_keeps_it(text, margin):
    foreground = np.pad(crop_to_content(render_text(text, line_spacing=1.4)), margin)
    assert read_foreground(foreground).text == text


def test_read_with_touching_lines_splits_them():
    foreground, boxes = render_text_with_boxes("2580\n3694", line_spacing=1.2, cell_width=1)
    x = (boxes[2][0] + boxes[2][2]) // 2
    foreground[boxes[2][3] - 4 : boxes[6][1] + 5, x - 1 : x + 2] = 1
    assert read_foreground(foreground).text == "2580\n3694"


def test_read_with_broken_strokes_joins_them():
    foreground = render_text("3", height=100)
    foreground[np.arange(len(foreground)) % 26 < 5] = 0
    assert read_foreground(foreground).text == "3"


@pytest.mark.parametrize(
    "image",
    [
        pytest.param(np.full((50, 50), 255, np.uint8), id="white"),
        pytest.param(simulate_photo(BLANK_PAGE, noise=6, shadow=0.5), id="noise"),
        pytest.param(
            simulate_photo(add_ruled_lines(BLANK_PAGE, 40, 0.5, 9, grid=True), angle=2), id="grid"
        ),
        pytest.param(simulate_photo(add_form_cells(BLANK_PAGE, 3, 1.5)), id="form-cells"),
        pytest.param(simulate_photo(BLANK_PAGE, surround_level=50, angle=4), id="dark-surround"),
        pytest.param(simulate_photo(render_text("-", height=150)), id="dash"),
        pytest.param(simulate_photo(render_text(".", height=150, stroke_width=14)), id="dot"),
    ],
)
def test_read_without_digits_returns_none(image):
    assert inknet.read(image).digits == []


def test_read_with_scribbles_rarely_returns_confident_digit():
    rng = np.random.default_rng(1)
    images = [~np.pad(pen.draw(pen.scribble(rng), 90, 4, 0, rng), 20) for _ in range(60)]
    readings = map(inknet.read, images)
    assert sum(any(not digit.doubtful for digit in reading.digits) for reading in readings) <= 6


@pytest.mark.parametrize("digit_count", [1, 2, 3, 4])
def test_read_with_digit_count_returns_that_many_and_flags_mismatch(digit_count):
    digits = inknet.read(simulate_photo(render_text("285")), digits=digit_count).digits
    assert len(digits) == digit_count
    assert any(digit.doubtful for digit in digits) == (digit_count != 3)


def test_read_with_digit_count_on_blank_page_returns_none():
    assert inknet.read(simulate_photo(BLANK_PAGE), digits=2).digits == []


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 90), st.integers(1, 200), st.integers(0, 999), st.sampled_from([None, 1, 5]))
def test_read_with_random_strokes_returns_valid_boxes(height, width, seed, digit_count):
    rng = np.random.default_rng(seed)
    image = np.full((height, width), 230, np.uint8)
    for endpoints in rng.integers(0, (width, height), (seed % 12, 2, 2)).tolist():
        cv2.line(image, *endpoints, int(rng.integers(200)), int(rng.integers(1, 6)))
    for digit in inknet.read(image, digits=digit_count).digits:
        left, top, right, bottom = digit.box
        assert 0 <= left < right <= width
        assert 0 <= top < bottom <= height
        assert 0 <= digit.confidence <= 1
    assert preprocess_digit(image).shape == (28, 28)


def test_preprocess_digit_with_large_photo_matches_mnist_geometry():
    glyph = preprocess_digit(simulate_photo(render_text("6", height=300, stroke_width=5)))
    rows, columns = np.nonzero(glyph > 100)
    assert 19 <= np.ptp(rows) + 1 <= 22
    np.testing.assert_allclose([rows.mean(), columns.mean()], 14, atol=1)


def test_preprocess_digit_without_ruled_keeps_horizontal_stroke():
    image = cv2.line(np.full((280, 280), 255, np.uint8), (40, 60), (240, 60), 0, 4)
    assert preprocess_digit(image, ruled=False).any()


def test_read_with_book_model_returns_its_labels(mnist_train):
    model = inknet.train(mnist_train[:6000], epochs=2, threads=1)
    assert inknet.read(simulate_photo(render_text("302", stroke_width=6)), model).text == "302"


@pytest.mark.parametrize(
    "convert_images",
    [
        pytest.param(lambda images: images / 16, id="0-16"),
        pytest.param(lambda images: images / 255, id="0-1"),
        pytest.param(lambda images: images / 127.5 - 1, id="signed"),
        pytest.param(lambda images: images.astype(np.uint16) * 257, id="16-bit"),
        pytest.param(lambda images: 255 - images, id="dark-on-light"),
        pytest.param(lambda images: np.stack([images] * 3, -1), id="rgb"),
        pytest.param(lambda images: np.stack([255 - images] * 3, -1) / 255, id="rgb-0-1-inverted"),
    ],
)
def test_read_with_any_image_model_returns_its_labels(mnist_train, convert_images):
    data = mnist_train[:6000]
    images = np.array(
        [
            cv2.resize(image[4:24, 4:24], (8, 8), interpolation=cv2.INTER_AREA)
            for image in data.samples.reshape(-1, 28, 28)
        ]
    )
    labels = np.where(data.labels == 0, "z", "n")
    model = inknet.train((convert_images(images), labels), "dense", threads=1)
    assert inknet.read(simulate_photo(render_text("302", stroke_width=6)), model).text == "nzn"


def test_read_with_tabular_model_raises():
    model = inknet.train((np.eye(4), [0, 1, 0, 1]), epochs=1, threads=1)
    with pytest.raises(InknetError, match="4 features"):
        inknet.read(simulate_photo(BLANK_PAGE), model)
