"""Page images annotated with a Reading: boxes, labels, and the glyphs that were classified."""

from collections.abc import Iterator, Sequence
from itertools import batched

from PIL import Image, ImageDraw, ImageFont

from inknet.imaging.io import ImageSource, open_sized_pages
from inknet.reading.results import Digit, Line, Reading

_CONFIDENT_COLOR, _DOUBTFUL_COLOR = "#0072b2", "#d55e00"

# In pixels.
_MIN_PAGE_SIZE, _MAX_PAGE_SIZE = 560, 1600  # Bounds on the page's longer side.
_MARGIN = 26
_HEADING_HEIGHT = 44
_TILE_SIZE, _TILE_GAP, _CAPTION_HEIGHT = 56, 10, 22
_X_STRIDE = _TILE_SIZE + _TILE_GAP
_Y_STRIDE = _TILE_SIZE + _CAPTION_HEIGHT + _TILE_GAP
_SMALL_FONT_SIZE, _LARGE_FONT_SIZE = 14, 20


def annotate_pages(source: ImageSource, reading: Reading) -> Iterator[Image.Image]:
    """Draw a reading on its pages.

    Parameters
    ----------
    source : the image or document that was read.
    reading : the result of `read(source)`.

    Yields
    ------
    An RGB image for each page, with its digits boxed and their glyphs in rows below it.
    """
    for page_number, page in enumerate(open_sized_pages(source, _MAX_PAGE_SIZE**2), 1):
        lines = [line for line in reading.lines if line.page == page_number]
        yield _annotate_page(Image.fromarray(page.pixels), page.size, lines)


def _annotate_page(
    image: Image.Image, original_size: tuple[int, int], lines: list[Line]
) -> Image.Image:
    """Annotate one page, whose boxes are in the coordinates of `original_size`."""
    longer_side = max(original_size)
    scale = min(max(longer_side, _MIN_PAGE_SIZE), _MAX_PAGE_SIZE) / longer_side
    width, height = (max(round(side * scale), 1) for side in original_size)
    content_width = max(width, _MIN_PAGE_SIZE)
    column_count = (content_width + _TILE_GAP) // _X_STRIDE
    symbol_rows = [
        row for line in lines for row in batched(line.symbols, column_count, strict=False)
    ]
    tiles_top = _MARGIN + height + _HEADING_HEIGHT
    canvas_height = tiles_top + len(symbol_rows) * _Y_STRIDE + _TILE_GAP
    canvas = Image.new("RGB", (content_width + 2 * _MARGIN, canvas_height), "white")
    canvas.paste(image.resize((width, height)), (_MARGIN, _MARGIN))

    draw = ImageDraw.Draw(canvas)
    draw.rectangle((_MARGIN - 1, _MARGIN - 1, _MARGIN + width, _MARGIN + height), outline="#ccc")
    font = ImageFont.load_default(_LARGE_FONT_SIZE)
    for digit in (digit for line in lines for digit in line.digits):
        box, color = [edge * scale + _MARGIN for edge in digit.box], _get_color(digit)
        draw.rectangle(box, outline=color, width=2)
        text = digit.label + ("?" if digit.doubtful else "")
        draw.text(
            (box[0], box[1] - 3), text, color, font, "ls", stroke_width=2, stroke_fill="white"
        )
    heading = "What the network saw. A question mark means: check this one."
    heading = heading if lines else "No digits found."
    draw.text((_MARGIN, tiles_top - _MARGIN), heading, "#444", font_size=_SMALL_FONT_SIZE)
    _draw_symbol_rows(canvas, symbol_rows, tiles_top)
    return canvas


def _draw_symbol_rows(canvas: Image.Image, rows: Sequence[Sequence[Digit | str]], top: int) -> None:
    """Draw each digit as its captioned glyph, and each punctuation mark as text."""
    draw = ImageDraw.Draw(canvas)
    small_font, large_font = map(ImageFont.load_default, (_SMALL_FONT_SIZE, _LARGE_FONT_SIZE))
    for row, symbols in enumerate(rows):
        for column, symbol in enumerate(symbols):
            x, y = _MARGIN + column * _X_STRIDE, top + row * _Y_STRIDE
            center_x = x + _TILE_SIZE / 2
            if isinstance(symbol, str):
                draw.text((center_x, y + _TILE_SIZE / 2), symbol, "black", large_font, "mm")
                continue
            glyph = Image.fromarray(symbol.glyph)
            canvas.paste(glyph.resize((_TILE_SIZE, _TILE_SIZE), Image.Resampling.NEAREST), (x, y))
            separator = "?" if symbol.doubtful else ":"
            caption = f"{symbol.label}{separator} {int(symbol.confidence * 100)}%"
            draw.text((center_x, y + _TILE_SIZE + 4), caption, _get_color(symbol), small_font, "mt")


def _get_color(digit: Digit) -> str:
    return _DOUBTFUL_COLOR if digit.doubtful else _CONFIDENT_COLOR
