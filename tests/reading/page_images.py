"""Synthetic pages of known text, and simulated photos of them.

A foreground is a float32 array from 0 (background) to 1 (stroke).
"""

import cv2
import numpy as np

from inknet.reading.synthetic import pen, shapes

# Polylines as x, y pairs, in digit heights.
PUNCTUATION_STROKES = {
    ".": [(0.03, 0.93, 0.05, 0.95)],
    ":": [(0.03, 0.3, 0.05, 0.31), (0.03, 0.75, 0.05, 0.76)],
    ",": [(0.12, 0.88, 0.1, 1.03, 0, 1.2)],
    "-": [(0, 0.52, 0.5, 0.49)],
    "/": [(0, 1.1, 0.55, -0.1)],
}


def render_text_with_boxes(
    text, height=50, stroke_width=None, gap=0.25, line_spacing=1.9, seed=0, cell_width=None
):
    """Return the foreground of `text`, and each digit's (left, top, right, bottom).

    `height` and `stroke_width` are in pixels; `gap`, `line_spacing` and `cell_width` are in digit
    heights. With `cell_width`, each digit is centred in a form's cell.
    """
    rng = np.random.default_rng(seed)
    stroke_width = stroke_width or max(height / 15, 1.5)
    lines = text.split("\n")
    canvas_width = height * (3 + max(map(len, lines)) * (cell_width or 1.3 + gap))
    canvas = np.zeros((int(height * (len(lines) * line_spacing + 2)), int(canvas_width)), np.uint8)
    boxes, max_x = [], 0

    def draw_punctuation(symbol, x, y):
        """Draw `symbol` at (x, y) and return its right edge."""
        thickness = max(round(stroke_width), 1) + (symbol in ".:")
        for stroke in PUNCTUATION_STROKES[symbol]:
            points = (np.reshape(stroke, (-1, 2)) * height + (x, y)).astype(np.int32)
            cv2.polylines(canvas, [points], False, 255, thickness, cv2.LINE_AA)
        return points[:, 0].max() + stroke_width

    for line_index, line in enumerate(lines):
        x, y = height, height * (1 + line_index * line_spacing + (line_spacing - 1) / 2)
        for index, symbol in enumerate(line):
            if symbol.isdigit():
                strokes = pen.trace(shapes.DIGITS[int(symbol)][0], rng)
                glyph = pen.draw(strokes, height, stroke_width, 0.05, rng)
                glyph_height, glyph_width = glyph.shape
                if cell_width:
                    x = height * (1 + cell_width * (index + 0.5)) - glyph_width / 2
                left, top = int(x), int(y + (height - glyph_height) / 2)
                region = canvas[top : top + glyph_height, left : left + glyph_width]
                np.maximum(region, glyph, out=region)
                boxes.append((left, top, left + glyph_width, top + glyph_height))
                x = left + glyph_width
            elif symbol == " ":
                x += height
            else:
                x = draw_punctuation(symbol, x, y)
            x += gap * height
        max_x = max(max_x, x)
    return canvas[:, : int(max_x + height)] / np.float32(255), boxes


def render_text(text, **options):
    """Return the foreground of `text`. `options` are those of `render_text_with_boxes`."""
    return render_text_with_boxes(text, **options)[0]


def crop_to_content(foreground):
    left, top, width, height = cv2.boundingRect((foreground > 0).view(np.uint8))
    return foreground[top : top + height, left : left + width]


def add_ruled_lines(foreground, spacing, intensity, offset=0, grid=False):
    """Overlay horizontal lines `spacing` pixels apart, and with `grid` vertical ones too."""
    lines = np.zeros_like(foreground)
    for view in (lines, lines.T) if grid else (lines,):
        for row in range(offset, len(view), spacing):
            view[row : row + 2] = intensity
    return 1 - (1 - foreground) * (1 - lines)


def add_form_cells(foreground, cell_count, cell_width, inset=0, height=50):
    """Overlay a form's cell borders on one line rendered with `cell_width` and `height`."""
    borders = np.zeros_like(foreground)
    for index in range(cell_count):
        left, right = (int(height * (1 + cell_width * edge)) for edge in (index, index + 1))
        corners = (left + inset, int(1.15 * height)), (right - inset, int(2.75 * height))
        cv2.rectangle(borders, *corners, 1.0, 2)
    return np.maximum(foreground, borders)


def simulate_photo(
    foreground,
    paper_level=220,
    contrast=0.8,
    noise=2.0,
    blur=0.7,
    angle=0.0,
    shadow=0.0,
    surround_level=None,
):
    """Return a uint8 photo of `foreground`, rotated by `angle` degrees, blurred and noisy.

    `surround_level` is the gray level of a border around the paper, if there is one.
    """
    rng = np.random.default_rng(0)
    image = (paper_level * (1 - contrast * foreground)).astype(np.float32)
    padding = int(abs(np.sin(np.radians(angle))) * max(foreground.shape) / 2)
    padding += 0 if surround_level is None else 40
    border_level = paper_level if surround_level is None else surround_level
    image = np.pad(image, padding, constant_values=border_level)
    height, width = image.shape
    rotation = cv2.getRotationMatrix2D((width / 2, height / 2), angle, 1)
    image = cv2.warpAffine(image, rotation, (width, height), borderValue=border_level)
    if shadow:
        y, x = np.ogrid[:height, :width]
        edge_distance = (x / width + 0.4 * y / height - 0.7) * 60
        image *= (1 - shadow * (1 + np.tanh(edge_distance)) / 2) * (1 - 0.2 * y / height)
    image = cv2.GaussianBlur(image, (0, 0), blur)
    image += noise * rng.standard_normal(image.shape, np.float32)
    return image.clip(0, 255).astype(np.uint8)
