"""A table's first rows, for people."""

import shutil
import unicodedata

import polars as pl

from pipecfg.spec.scalars import as_text
from pipecfg.tables.printing import printable
from pipecfg.text import counting

MAX_CELL = 40


def preview(shown: pl.DataFrame, total: int) -> str:
    count = counting(total, "row") if total == shown.height else f"the first {shown.height} of {total:,} rows"
    return f"{grid(shown)}\n({count})".lstrip("\n")


def grid(frame: pl.DataFrame) -> str:
    """Return the rows as aligned text. Columns that do not fit the terminal go on below."""
    room, blocks = shutil.get_terminal_size((120, 0)).columns, [[""] * (frame.height + 2)]
    for column in printable(frame):
        cells = [_cell(column.name), *map(_cell, column.to_list())]
        width = max(map(_width, cells))
        gaps = [" " * (width - _width(cell)) for cell in cells]
        head, *body = (
            gap + cell if column.dtype.is_numeric() else cell + gap for gap, cell in zip(gaps, cells, strict=True)
        )
        if blocks[-1][1] and len(blocks[-1][1]) + width > room:
            blocks.append([""] * (frame.height + 2))
        blocks[-1] = [f"{line}{cell}  " for line, cell in zip(blocks[-1], [head, "-" * width, *body], strict=True)]
    return "\n\n".join("\n".join(line.rstrip() for line in block) for block in blocks).strip("\n")


def _cell(value: object) -> str:
    text = repr(float(f"{value:.15g}")) if isinstance(value, float) else as_text(value)
    text = text if len(text) <= MAX_CELL else f"{text[: MAX_CELL - 1]}…"
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF") for each in text)
