"""Splits a block of lines into text cells: with Polars where it is sure to agree with the strict parser."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import polars as pl

from pipecfg.io.formats.csv.layout import CsvLayout
from pipecfg.io.formats.csv.parser import CsvRecord, count_lines, records, runs_to_end
from pipecfg.io.inference.sheets import make_frame
from pipecfg.tables.columns import TEXT

LARGE_BYTES = 1 << 20  # a smaller block does not repay the import of NumPy


@dataclass(frozen=True)
class Split:
    cells: pl.DataFrame
    lines: int  # that were used up
    rest: bytes = b""  # the start of a row whose quote is still open
    too_long: list[tuple[int, CsvRecord]] = field(default_factory=list)  # each with the number of good rows before it
    unclosed: int | None = None  # the number of lines before a quote that cannot be closed


class Splitter:
    """Extracts `columns` from blocks that begin at the start of a row."""

    def __init__(self, layout: CsvLayout, columns: Sequence[int]) -> None:
        self._dialect, self._count, self._width = layout.dialect, len(layout.names), layout.width
        self._columns = columns
        mark = f"\\x{{{ord(layout.dialect.separator):x}}}"
        cell = f'(?:[^"{mark}\r\n]*|"(?:[^"]|"")*")'
        self._well_formed = f"\\A(?:{cell}(?:{mark}|\r?\n))*\\z"
        self._open_row = f'\\A(?:{cell}{mark})*"(?:[^"]|"")*\\z'

    def split_fast(self, block: bytes) -> Split | None:
        """Split the block with Polars. Return None if it needs the strict parser."""
        separator, spaced = self._dialect.separator, self._dialect.spaced
        if separator == " " or not separator.isascii() or not block or (spaced and b'"' in block):
            return None
        if b"\n" not in block and b'"' not in block:
            block = block.replace(b"\r", b"\n")
        if not block.endswith(b"\n"):
            if block.count(b'"') % 2:  # the line end might be added to a cell
                return None
            block += b"\r\n" if b"\r" in block and not block.endswith(b"\r") else b"\n"
        try:
            return (self._wanted_columns(block) if len(block) >= LARGE_BYTES else None) or self._all_columns(block)
        except pl.exceptions.PolarsError:
            return None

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
        columns = [
            pl.Series(str(position), [row[position] or None for row in rows], TEXT) for position in self._columns
        ]
        cells_found = make_frame(columns, len(rows))
        return Split(cells_found, count_lines(text[:end]), text[end:].encode(), too_long, unclosed), lines

    def _wanted_columns(self, block: bytes) -> Split | None:
        """Parse only the wanted columns. Polars overlooks faults in the others, so `scan_block` checks them.

        A spare column catches a row's first extra cell. Only if that is empty could another hide behind it.
        """
        from pipecfg.io.formats.csv.structure import scan_block

        found = scan_block(block, self._dialect.separator)
        if found is None or not found.end or found.widest > 2 * self._width + 100:
            return None
        whole, width = block[: found.end], max(self._width, found.widest)
        cells = self._parse(whole, width, sorted({0, *self._columns, *range(self._count, width + 1)}))
        if cells[str(width)].count():
            return None
        if _blank_rows(cells) is not None:  # the other columns decide
            cells = _without_blank_rows(cells if cells.width > width else self._parse(whole, width, range(width)))
        return self._finish(cells, found.lines, block[found.end :], found.has_pairs)

    def _all_columns(self, block: bytes) -> Split | None:
        """Parse every column. Polars then refuses extra cells itself, and a pattern checks the quotes."""
        end = len(block)
        odd = block.count(b'"') % 2
        while odd and end:  # the block ends inside a cell
            start = block.rfind(b"\n", 0, end - 1) + 1
            odd, end = (odd + block.count(b'"', start, end)) % 2, start
        whole = block[:end]
        if not whole or not _as_text(whole).str.contains(self._well_formed).item():
            return None
        if end < len(block) and not _as_text(block[end:]).str.contains(self._open_row).item():
            return None
        lines = count_lines(whole.decode()) if b"\r" in whole else whole.count(b"\n")
        cells = self._parse(whole, self._width, range(self._width + 1))
        return self._finish(_without_blank_rows(cells), lines, block[end:], b'""' in whole)

    def _parse(self, block: bytes, width: int, positions: Sequence[int]) -> pl.DataFrame:
        # Polars would take some first bytes for a byte order mark or, like x^, for compression.
        shielded = block[0] in b"x(\x1f\xef"
        rows = pl.scan_csv(
            b"\n" + block if shielded else block,
            skip_lines=int(shielded),
            has_header=False,
            separator=self._dialect.separator,
            quote_char='"' if b'"' in block else None,  # quicker
            schema={str(position): TEXT for position in range(width + 1)},
            missing_columns="insert",
        )
        return rows.select(map(str, positions)).collect()

    def _finish(self, cells: pl.DataFrame, lines: int, rest: bytes, has_pairs: bool) -> Split | None:
        beyond = [column for column in cells if int(column.name) >= self._count]
        if any(column.count() and (column.str.strip_chars() != "").any() for column in beyond):
            return None
        columns = [cells[str(position)] for position in self._columns]
        if self._dialect.spaced:
            columns = [column.str.strip_chars_start(" ") for column in columns]
        if self._dialect.spaced or has_pairs:  # Polars makes a bare empty cell null, but not a quoted one
            columns = [column.replace("", None) if (column == "").any() else column for column in columns]
        return Split(make_frame(columns, cells.height), lines, rest)


def _without_blank_rows(cells: pl.DataFrame) -> pl.DataFrame:
    blank = _blank_rows(cells)
    return cells if blank is None else cells.filter(~blank)


def _blank_rows(cells: pl.DataFrame) -> pl.Series | None:
    """Return a mask of the rows without a value, or None if there are none."""
    suspects = pl.Series([True])
    for column in cells:
        # Comparing is far quicker than stripping, and no space sorts between these two.
        low, high = column < "!", column >= "\x7f"
        if not (column.null_count() or low.any() or high.any()):
            return None
        suspects = (low | high).fill_null(True) & suspects
        if not suspects.any():
            return None
    rows = suspects.arg_true()
    blank = cells[rows].select(pl.all_horizontal(pl.all().str.strip_chars().fill_null("") == "")).to_series()
    return suspects.scatter(rows, blank) if blank.any() else None


def _as_text(block: bytes) -> pl.Series:
    return pl.Series([block], dtype=pl.Binary).cast(TEXT)
