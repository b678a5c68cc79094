"""A dataset's records, drawn in the terminal or as a PNG."""

import math
from itertools import batched, groupby
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from rich.cells import set_cell_size
from rich.color import Color
from rich.style import Style
from rich.text import Text

from inknet._utils.files import FilePath, write_atomically
from inknet._utils.formatting import sanitize_text
from inknet.data.dataset import Dataset, format_record_rows, make_thumbnails
from inknet.errors import InknetError

if TYPE_CHECKING:
    from PIL.ImageDraw import ImageDraw
    from rich.console import Console

MAX_RECORDS = 1000
_MAX_LABEL_LENGTH = 20

# Terminal images, in characters.
_MAX_TERMINAL_SIZE = 38
_UPSCALED_TERMINAL_SIZE = 20  # Smaller images are enlarged by an integer factor, up to this size.
_ASCII_RAMP = " .:-=+*#%@"

# PNG tiles, in pixels.
_TILE_SIZE, _TILE_GAP, _CAPTION_HEIGHT = 112, 8, 22
_MIN_TILES_PER_ROW = 10
_MIN_SPACED_BAR_WIDTH = 6  # Narrower bars have no gap between them.
_BAR_WIDTH_FRACTION = 0.8
_BAR_GRAY_LEVEL, _BACKGROUND_GRAY_LEVEL = 40, 235


def print_records(data: Dataset, rows: range, console: Console) -> None:
    """Print records as a table, or as images side by side.

    Parameters
    ----------
    data : the whole dataset.
    rows : the consecutive rows to print, at most MAX_RECORDS.
    console : the destination. Images are ASCII art if it has no colour.
    """
    records = _select_records(data, rows)
    if data.is_images:
        _print_images(records, rows, console)
        return
    from rich.table import Table

    header, *body = format_record_rows(records)
    table = Table(box=None, pad_edge=False)
    for heading in ("row", *header):
        table.add_column(Text(heading), justify="right")
    for row, cells in zip(rows, body, strict=True):
        table.add_row(str(row), *map(Text, cells))
    console.print(table)


def save_records(data: Dataset, rows: range, path: FilePath) -> None:
    """Write records as a PNG of captioned tiles: enlarged images, or a bar for each feature.

    Parameters
    ----------
    data : the whole dataset. Its columns' ranges scale the bars.
    rows : the consecutive rows to draw, at most MAX_RECORDS.
    path : the file to write.
    """
    from PIL import ImageDraw

    records = _select_records(data, rows)
    images = make_thumbnails(records) if data.is_images else _render_bar_charts(records, data)
    height, width = images.shape[1:3]
    scale = _TILE_SIZE // max(height, width) or _TILE_SIZE / max(height, width)
    resampling = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.HAMMING
    image_size = max(round(width * scale), 1), max(round(height * scale), 1)
    tile_height = image_size[1] + _CAPTION_HEIGHT
    x_stride, y_stride = _TILE_SIZE + _TILE_GAP, tile_height + _TILE_GAP
    column_count = min(len(records), max(_MIN_TILES_PER_ROW, math.isqrt(len(records))))
    row_count = math.ceil(len(records) / column_count)
    canvas_size = column_count * x_stride + _TILE_GAP, row_count * y_stride + _TILE_GAP
    canvas = Image.new("RGB", canvas_size, "white")
    for index, caption in enumerate(_format_captions(records, rows)):
        tile = Image.new("RGB", (_TILE_SIZE, tile_height), "white")
        _draw_caption(ImageDraw.Draw(tile), caption)
        image = Image.fromarray(images[index]).resize(image_size, resampling)
        tile.paste(image, (0, _CAPTION_HEIGHT))
        row, column = divmod(index, column_count)
        canvas.paste(tile, (_TILE_GAP + column * x_stride, _TILE_GAP // 2 + row * y_stride))
    with write_atomically(path) as file:
        canvas.save(file, "PNG")


def render_ascii_art(image: Image.Image) -> list[str]:
    """Return `image` as lines of text, with one character for two vertically adjacent pixels."""
    grayscale = image.convert("L").reduce((1, 2))
    characters = (_ASCII_RAMP[level * len(_ASCII_RAMP) // 256] for level in grayscale.tobytes())
    return ["".join(line) for line in batched(characters, grayscale.width, strict=True)]


def _select_records(data: Dataset, rows: range) -> Dataset:
    if len(rows) > MAX_RECORDS:
        raise InknetError(
            f"--rows selects {len(rows):,} records; the limit for drawing is {MAX_RECORDS:,}."
        )
    return data[rows.start : rows.stop]


def _format_captions(records: Dataset, rows: range) -> list[str]:
    if records.labels is None:
        return [f"row {row}" for row in rows]
    return [
        f"row {row}: {sanitize_text(label, _MAX_LABEL_LENGTH)}"
        for row, label in zip(rows, records.labels, strict=True)
    ]


def _print_images(records: Dataset, rows: range, console: Console) -> None:
    has_color = bool(console.color_system) and not (console.no_color or console.options.ascii_only)
    tiles = []
    captions = _format_captions(records, rows)
    for caption, pixels in zip(captions, make_thumbnails(records), strict=True):
        image = Image.fromarray(pixels)
        image.thumbnail((_MAX_TERMINAL_SIZE, _MAX_TERMINAL_SIZE))
        if (scale := _UPSCALED_TERMINAL_SIZE // max(image.size)) > 1:
            size = image.width * scale, image.height * scale
            image = image.resize(size, Image.Resampling.NEAREST)
        lines = _render_half_blocks(image) if has_color else map(Text, render_ascii_art(image))
        tiles.append([Text(set_cell_size(caption, image.width)), *lines])
    column_count = max((console.width + 1) // (len(tiles[0][1]) + 1), 1)
    for tile_row in batched(tiles, column_count, strict=False):
        lines = [Text(" ").join(segments) for segments in zip(*tile_row, strict=True)]
        console.print(Text("\n").join(lines), soft_wrap=True)


def _render_half_blocks(image: Image.Image) -> list[Text]:
    """Render pixel pairs as "▀", with the upper as foreground and the lower as background."""
    padded = image.convert("RGB").crop((0, 0, image.width, image.height + image.height % 2))
    lines = []
    for upper_row, lower_row in batched(np.asarray(padded).tolist(), 2, strict=True):
        line = Text()
        for upper, lower in zip(upper_row, lower_row, strict=True):
            line.append("▀", Style.from_color(Color.from_rgb(*upper), Color.from_rgb(*lower)))
        lines.append(line)
    return lines


def _draw_caption(draw: ImageDraw, caption: str) -> None:
    if caption.isascii():  # Pillow's default font suffices, which avoids importing Matplotlib.
        draw.text((0, 2), caption, "black", font_size=14)
        return
    from PIL import ImageFont

    from inknet.views.plotting import find_font_file, truncate_label

    x = 0.0
    for font_file, characters in groupby(truncate_label(caption, 24), find_font_file):
        text, font = "".join(characters), ImageFont.truetype(str(font_file), 12)
        draw.text((x, 16), text, "black", font, anchor="ls")
        x += draw.textlength(text, font)


def _render_bar_charts(records: Dataset, data: Dataset) -> NDArray[np.uint8]:
    """Render (count, height, width) bars, scaled to each column's range. NaN has no bar."""
    # Unlike nanmin and nanmax, fmin and fmax do not warn about a column that is all NaN.
    minimum = np.fmin.reduce(data.samples).astype(np.float64)
    maximum = np.fmax.reduce(data.samples).astype(np.float64)
    fractions = (records.samples - minimum) / np.where(maximum > minimum, maximum - minimum, 1)
    feature_count, chart_height = fractions.shape[1], _TILE_SIZE // 2
    positions = np.arange(_TILE_SIZE) * feature_count / _TILE_SIZE
    bar_heights = 1 + fractions[:, positions.astype(int)] * (chart_height - 1)
    if feature_count * _MIN_SPACED_BAR_WIDTH <= _TILE_SIZE:
        bar_heights[:, positions % 1 > _BAR_WIDTH_FRACTION] = 0
    is_bar = np.arange(chart_height, 0, -1)[:, None] <= bar_heights[:, None, :]
    return np.where(is_bar, _BAR_GRAY_LEVEL, _BACKGROUND_GRAY_LEVEL).astype(np.uint8)
