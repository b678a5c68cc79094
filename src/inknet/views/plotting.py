"""Matplotlib helpers that all plots share: style, PNG rendering, fonts and image grids."""

import base64
import html
import io
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from rich.cells import cell_len

from inknet._utils.files import FilePath, write_atomically
from inknet._utils.formatting import sanitize_text
from inknet._utils.typing import Array
from inknet.errors import InknetError

# From the Okabe-Ito palette, which stays distinct under every kind of colour blindness.
BLUE, ORANGE, GRAY = "#0072B2", "#D55E00", "#999999"
_STYLE = {
    "text.parse_math": False,  # A class name such as "$5 or $10" is not TeX.
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.h_pad": 0.06,
    "figure.constrained_layout.w_pad": 0.06,
    "figure.dpi": 110,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "grid.color": "#e4e4e4",
    "axes.axisbelow": True,
    "image.interpolation": "nearest",
}
_NOTO_SCRIPTS = "CJK SC", "CJK JP", "Devanagari", "Bengali", "Tamil", "Thai"
# Matplotlib's bundled font, then the Windows, macOS and Linux fonts for Asian scripts.
_FONT_FAMILIES = (
    "DejaVu Sans",
    *("Microsoft YaHei", "Malgun Gothic", "Nirmala UI", "Leelawadee UI"),
    *("Arial Unicode MS", "Hiragino Sans GB"),
    *(f"Noto Sans {script}" for script in _NOTO_SCRIPTS),
    *("WenQuanYi Zen Hei", "Droid Sans Fallback"),
)
_MAX_LABEL_LENGTH = 300  # Bounds the quadratic truncation loop in `truncate_label`.
_PARTIAL_ROW_PENALTY = 0.4  # In units of log(column count).
_TILE_TO_GAP_RATIO = 20


@dataclass(frozen=True, repr=False)
class Plot:
    """A rendered figure, which a notebook displays.

    Attributes
    ----------
    png : the content of the PNG file.
    """

    png: bytes

    def save(self, path: FilePath) -> None:
        """Write the PNG to `path`, whose suffix must be .png or absent."""
        if Path(path).suffix.lower() not in ("", ".png"):
            raise InknetError(f"Plots are written as PNG: expected a .png path, got {path}.")
        with write_atomically(path) as file:
            file.write(self.png)

    def to_html(self, alt_text: str) -> str:
        """Return an <img> element that embeds the PNG."""
        source = f"data:image/png;base64,{base64.b64encode(self.png).decode()}"
        return f'<img alt="{html.escape(alt_text)}" style="max-width:100%" src="{source}">'

    def _repr_png_(self) -> bytes:
        return self.png


def render_plot[**Parameters](
    build_figure: Callable[Parameters, Figure],
) -> Callable[Parameters, Plot]:
    """Decorate `build_figure` to return a Plot, ignoring the user's matplotlibrc and backend."""

    @wraps(build_figure)
    def render_figure(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Plot:
        png = io.BytesIO()
        with matplotlib.style.context(["default", _STYLE, {"font.family": [*_find_font_files()]}]):
            build_figure(*args, **kwargs).savefig(png, format="png", metadata={"Software": None})
        return Plot(png.getvalue())

    return render_figure


@cache
def _find_font_files() -> dict[str, str]:
    """Return the file of each installed font family, in fallback order."""
    installed_families = font_manager.get_font_names()
    return {
        family: font_manager.findfont(font_manager.FontProperties(family=[family]))
        for family in _FONT_FAMILIES
        if family in installed_families
    }


@cache
def find_font_file(character: str) -> str | None:
    """Return the first font file with a glyph for `character`, or None."""
    for path in _find_font_files().values():
        if font_manager.get_font(path).get_char_index(ord(character)):
            return path
    return None


def truncate_label(label: object, max_width: int = 16) -> str:
    """Return `label` as drawable text, at most `max_width` terminal cells wide.

    The middle is elided, because class names often differ only at the end. Characters that no
    font has are escaped, because their placeholder boxes would be indistinguishable.
    """
    characters = [
        character if find_font_file(character) else ascii(character)[1:-1]
        for character in sanitize_text(label, _MAX_LABEL_LENGTH)
    ]
    original_length = len(characters)
    while cell_len("".join(characters)) + (len(characters) < original_length) > max_width:
        del characters[len(characters) // 2]
    if len(characters) < original_length:
        characters.insert((len(characters) + 1) // 2, "…")
    return "".join(characters)


def truncate_labels(labels: Iterable[object], max_width: int = 16) -> list[str]:
    """Apply `truncate_label` to each label, and number all of them if any two become equal."""
    truncated = [truncate_label(label, max_width) for label in labels]
    if len(set(truncated)) == len(truncated):
        return truncated
    return [f"{number}: {label}" for number, label in enumerate(truncated, 1)]


def hide_frame(axes: Axes) -> Axes:
    """Remove the ticks and spines of `axes`, and return it."""
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
    return axes


def draw_image_grid(
    figure: FigureBase, images: Array, captions: Sequence[str], column_count: int
) -> None:
    """Fill `figure` with captioned images.

    Parameters
    ----------
    figure : the figure or subfigure to draw in.
    images : (count, height, width), drawn with high values dark, or (count, height, width, 3) RGB.
    captions : one for each image.
    column_count : images in each row.
    """
    grid = figure.add_gridspec(math.ceil(len(images) / column_count), column_count)
    for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
        axes = figure.add_subplot(grid[index])
        axes.imshow(image, cmap="gray_r")
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="#cccccc")
        axes.set_title(caption, fontsize=9, pad=3)


def choose_column_count(images: Array, aspect_ratio: float) -> int:
    """Return the column count for a mosaic near `aspect_ratio`, preferring a full last row."""
    count, height, width = images.shape[:3]
    ideal_count = math.sqrt(aspect_ratio * count * height / width)

    def compute_cost(column_count: int) -> float:
        penalty = _PARTIAL_ROW_PENALTY if count % column_count else 0
        return abs(math.log(column_count / ideal_count)) + penalty

    return min(range(1, count + 1), key=compute_cost)


def make_mosaic(images: Array, column_count: int) -> Array:
    """Tile images into one, with NaN between the tiles.

    Parameters
    ----------
    images : (count, height, width) or (count, height, width, channels).
    column_count : tiles in each row.

    Returns
    -------
    A float32 array of shape (mosaic_height, mosaic_width), with the channel axis if there is one.
    """
    count, height, width, *channels = images.shape
    row_count = math.ceil(count / column_count)
    gap = 1 + max(height, width) // _TILE_TO_GAP_RATIO
    padding = [(0, row_count * column_count - count), (0, gap), (0, gap), (0, 0)]
    tiles = np.pad(images.astype(np.float32), padding[: images.ndim], constant_values=np.nan)
    rows = tiles.reshape(row_count, column_count, *tiles.shape[1:]).swapaxes(1, 2)
    return rows.reshape(row_count * (height + gap), -1, *channels)[:-gap, :-gap]
