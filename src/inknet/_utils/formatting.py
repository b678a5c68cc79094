"""Formatting of values, user-supplied text and tables, for messages, terminals and HTML."""

import html
import textwrap
from collections.abc import Callable, Iterable, Sequence

LINE_WIDTH = 88


class Markup(str):
    """Trusted HTML, which `format_html_table` inserts without escaping."""


def sanitize_text(text: object, max_length: int = 40) -> str:
    """Truncate `text` and escape its control characters, which a terminal would interpret."""
    escaped = "".join(
        character if character.isprintable() else ascii(character)[1:-1]
        for character in str(text)[: max_length + 1]
    )
    return escaped if len(escaped) <= max_length else escaped[: max_length - 1] + "…"


def quote_text(text: object) -> str:
    """Return `text` sanitized and in single quotes."""
    return f"'{sanitize_text(text)}'"


def format_list(items: Iterable[object], max_items: int = 6) -> str:
    """Quote and join the first `max_items` items, e.g. "'a', 'b' and 3 more"."""
    values = list(items)
    suffix = f" and {len(values) - max_items:,} more" if len(values) > max_items else ""
    return ", ".join(map(quote_text, values[:max_items])) + suffix


def format_size(shape: Sequence[int]) -> str:
    """Format `shape` as e.g. "28×28"."""
    return "×".join(map(str, shape))


def format_shape(shape: Sequence[int]) -> str:
    """Format a sample's shape as e.g. "28×28 pixels" or "4 features"."""
    return f"{format_size(shape)} pixels" if len(shape) > 1 else format_count(shape[0], "feature")


def format_count(count: int, noun: str) -> str:
    """Format `count` with a regular noun, e.g. "1 class" or "2,000 classes"."""
    plural_suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural_suffix}"


def make_row_locator(name: str) -> Callable[[int], str]:
    """Return a function that formats a row index of source `name` for an error message."""
    return lambda row: f"{name}, row {row}"


def wrap_paragraph(text: str) -> str:
    """Wrap `text` at LINE_WIDTH without splitting words."""
    return textwrap.fill(text, LINE_WIDTH, break_long_words=False, break_on_hyphens=False)


def format_heading(text: str) -> str:
    """Underline `text` with hyphens."""
    return f"{text}\n{'-' * len(text)}"


def format_text_table(rows: Sequence[Sequence[str]], left_column_count: int = 0) -> str:
    """Align `rows` by terminal cell width, with the first `left_column_count` columns flush left.

    Rich's Table would wrap or crop cells at the terminal's width, so only its width
    function is used.
    """
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def pad_cell(index: int, cell: str) -> str:
        padding = " " * (widths[index] - cell_len(cell))
        return cell + padding if index < left_column_count else padding + cell

    lines = ("".join(f"  {pad_cell(*item)}" for item in enumerate(row)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def format_html_table(
    rows: Iterable[Sequence[str]],
    header: Sequence[str] = (),
    *,
    caption: str = "",
    row_headers: bool = False,
) -> str:
    """Return an HTML table. Every string that is not `Markup` is escaped.

    Parameters
    ----------
    rows : the body's cells.
    header : the column headings, if any.
    caption : the table's caption, if any.
    row_headers : whether each row's first cell is a heading.
    """

    def format_element(tag: str, text: str) -> str:
        return f"<{tag}>{text if isinstance(text, Markup) else html.escape(text)}</{tag}>"

    def format_row(cells: Sequence[str], heading_count: int) -> str:
        elements = (
            format_element("th" if index < heading_count else "td", cell)
            for index, cell in enumerate(cells)
        )
        return f"<tr>{''.join(elements)}</tr>"

    head = format_element("caption", caption) if caption else ""
    head += format_row(header, len(header)) if header else ""
    return f"<table>{head}{''.join(format_row(row, int(row_headers)) for row in rows)}</table>"
