"""Splits a block of lines into cells: with the compiled scanner, or else with the strict parser."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from pipecfg.io.formats.csv.layout import CsvLayout
from pipecfg.io.formats.csv.parser import CsvRecord, count_lines, records, runs_to_end
from pipecfg.io.inference.sheets import make_frame
from pipecfg.io.scanner import CellFormat, Scanner
from pipecfg.tables.columns import TEXT


@dataclass(frozen=True)
class Split:
    cells: pl.DataFrame
    lines: int  # that were used up
    rest: bytes = b""  # the start of a row whose quote is still open
    too_long: list[tuple[int, CsvRecord]] = field(default_factory=list)  # each with the number of good rows before it
    unclosed: int | None = None  # the number of lines before a quote that cannot be closed
    may_join: bool = True  # a line that begins within quotes may be as wide as a row
    may_repeat: bool = True  # a line from above the body may be among the rows


class Splitter:
    """Extracts `columns` from blocks that begin at the start of a row. See `Sheet.batches` for `formats`."""

    def __init__(self, layout: CsvLayout, columns: Sequence[int], formats: Mapping[int, CellFormat] = {}) -> None:
        self._dialect, self._count, self._columns = layout.dialect, len(layout.names), columns
        # The scanner gets a column in which each line that may be repeated would show.
        lines = layout.later.lines if layout.later else ()
        places = [(line, min(line.words.intersection(columns) or line.words)) for line in lines]
        self._words = [(place, line.cells[place]) for line, place in places if place < self._count]
        self._words += [(0, f"\ufeff{q}{word}{q}") for place, word in self._words if not place for q in ("", '"')]
        self._scanned = list(dict.fromkeys([*columns, *(place for place, _ in self._words)]))
        self._scanner = self._scanner_of(self._scanned, formats)

    def split(self, block: bytes) -> Split:
        return self.split_fast(block) or self.split_strict(block)[0]

    def split_fast(self, block: bytes) -> Split | None:
        """Split the block with the scanner. Return None if it needs the strict parser."""
        if self._dialect.backslashes and b"\\" in block:
            return None
        if b"\n" not in block and b'"' not in block:
            block = block.replace(b"\r", b"\n")
        if (found := self._scanner.scan(block)) is None:
            return None
        may_wrap = found.lines > found.rows or found.used < len(block) or not block.endswith(b"\n")
        if may_wrap and not self._dialect.multiline:
            return None
        columns = dict(zip(self._scanned, found.columns, strict=True))
        if untyped := [position for position, cells in columns.items() if cells is None]:
            texts = self._scanner_of(untyped, {}).scan(block)
            assert texts
            columns |= zip(untyped, texts.columns, strict=True)
        cells = {position: each.alias(str(position)) for position, each in columns.items() if each is not None}
        may_join = found.wrapped_separators >= self._count - 1
        may_repeat = any(holds(cells[place], word) for place, word in self._words)
        rows = make_frame([cells[position] for position in self._columns], found.rows)
        return Split(rows, found.lines, block[found.used :], may_join=may_join, may_repeat=may_repeat)

    def split_strict(self, block: bytes) -> tuple[Split, list[int]]:
        """Split the block with the strict parser. Also return the number of lines before each row."""
        text, count = block.decode(), self._count
        rows: list[list[str]] = []
        lines, too_long = [], []
        end, unclosed = len(text), None
        for record in records(text, self._dialect):
            if record.unclosed is not None:
                end = record.start
                if not runs_to_end(text, record.unclosed):
                    unclosed = count_lines(text[: record.unclosed])
                break
            cells = record.cells
            if len(cells) > count and "".join(cells[count:]).strip():
                too_long.append((len(rows), record))
            elif "".join(cells).strip():
                rows.append(cells + [""] * (count - len(cells)))
                lines.append(record.line)
        columns = [pl.Series(str(place), [row[place] or None for row in rows], TEXT) for place in self._columns]
        split = Split(make_frame(columns, len(rows)), count_lines(text[:end]), text[end:].encode(), too_long, unclosed)
        return split, lines

    def _scanner_of(self, columns: Sequence[int], formats: Mapping[int, CellFormat]) -> Scanner:
        requests = [(position, formats.get(position, CellFormat())) for position in columns]
        return Scanner(self._dialect.separator, self._dialect.spaced, self._count, requests)


def holds(cells: pl.Series, text: str) -> bool:
    return cells.dtype == TEXT and (cells == text).any()
