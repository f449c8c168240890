"""What the results of `trace` and `diff` share: they are lines and tables, for a terminal or a notebook."""

import html
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from pipecfg.preview.rehearsal import LeftOut
from pipecfg.run.to_json import to_json
from pipecfg.security.redaction import Secrets
from pipecfg.spec.scalars import as_text
from pipecfg.tables.printing import MAX_CELL, display_width, printable
from pipecfg.text import escape_unprintable, truncate

Row = dict[str, Any]
_TINTS = {"+": "#2da44e30", "-": "#cf222e30", "~": "#bf870030"}  # of a row that starts so; they suit a dark page too


class Heading(str):
    """A line that stands out."""


class Grid(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: Collection[int] = ()  # the columns that are aligned to the right
    indent: str = ""

    def without_blank_columns(self) -> "Grid":
        kept = [place for place in range(len(self.header)) if any(row[place] for row in self.rows)]
        header, *rows = ([row[place] for place in kept] for row in (self.header, *self.rows))
        return Grid(header, rows, [kept.index(place) for place in self.numbers if place in kept], self.indent)

    def as_text(self) -> str:
        rows = [list(map(escape_unprintable, row)) for row in (self.header, *self.rows)]
        widths = [max(map(display_width, column)) for column in zip(*rows, strict=True)]

        def padded(place: int, cell: str) -> str:
            gap = " " * (widths[place] - display_width(cell))
            return gap + cell if place in self.numbers else cell + gap

        return "\n".join((self.indent + "  ".join(map(padded, range(len(row)), row))).rstrip() for row in rows)

    def as_html(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            cells = (
                f'<{tag} style="text-align: {"right" if place in self.numbers else "left"}">{html.escape(cell)}</{tag}>'
                for place, cell in enumerate(row)
            )
            tint = f' style="background: {_TINTS[row[0]]}"' if not self.header[0] and row[0] in _TINTS else ""
            return f"<tr{tint}>{''.join(cells)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        return f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>"


Block = str | Grid


@dataclass(repr=False, kw_only=True)
class Report(ABC):
    """A result that holds plain values, with secrets masked."""

    left_out: list[LeftOut] = field(default_factory=list)  # the effects that were neither made nor foreseen
    functions: list[str] = field(default_factory=list)  # the user's own that have run
    notes: list[str] = field(default_factory=list)

    @abstractmethod
    def blocks(self) -> Iterator[Block]:
        """Yield the findings, as people are to see them."""

    @abstractmethod
    def data(self) -> object:
        """Return what `--format json` prints."""

    def to_json(self) -> str:
        data = self.data()
        return "[" + ",\n ".join(map(to_json, data)) + "]" if isinstance(data, list) else to_json(data)

    def caveats(self) -> list[str]:
        """Return a line for each thing that the findings cannot tell, and one on what has really taken place."""
        lines = [*self.notes, *map(str, self.left_out)]
        if not self.functions:
            return [*lines, "Nothing was written or sent."]
        names = ", ".join(self.functions)
        return [*lines, f"pipecfg wrote and sent nothing, but your own functions did run, with any effects: {names}."]

    def __str__(self) -> str:
        blocks = (block.as_text() if isinstance(block, Grid) else escape_unprintable(block) for block in self.blocks())
        return "\n\n".join([*blocks, "\n".join(map(escape_unprintable, self.caveats()))])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def render(block: Block) -> str:
            if isinstance(block, Grid):
                return block.as_html()
            return (
                f"<p><b>{html.escape(block)}</b></p>" if isinstance(block, Heading) else f"<p>{html.escape(block)}</p>"
            )

        content = "".join(map(render, [*self.blocks(), *self.caveats()]))
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'  # or text between two $ becomes a formula


def masked(value: Any, secrets: Secrets) -> Any:
    """Return a value without secrets. A number that is one becomes text."""
    if isinstance(value, dict):
        return {masked(name, secrets): masked(item, secrets) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item, secrets) for item in value]
    text = value if isinstance(value, str) else as_text(value)
    return value if value is None or (shown := secrets.mask(text)) == text else shown


def plain_rows(rows: pl.DataFrame, secrets: Secrets) -> list[Row]:
    return [masked(row, secrets) for row in printable(rows).to_dicts()]


def cell(value: object) -> str:
    """Return a value as a table shows it.

    >>> cell(0.1 + 0.2), cell(None), cell(""), cell("a ")
    ('0.3', 'null', "''", "'a '")
    """
    text = repr(float(f"{value:.12g}")) if isinstance(value, float) else as_text(value)
    is_unclear = isinstance(value, str) and (text != text.strip() or text in ("", "null"))
    return truncate(f"'{text}'" if is_unclear else text, MAX_CELL).replace("\t", "\\t")


def is_number(value: object) -> bool:
    return hasattr(value, "as_integer_ratio") and not isinstance(value, bool) and not hasattr(value, "days")
