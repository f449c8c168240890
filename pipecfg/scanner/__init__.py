"""The compiled scanner of CSV, JSON Lines and xlsx. It is optional: without it, the same answers come more slowly."""

import os
from collections.abc import Iterable, Sequence
from enum import IntEnum
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import polars as pl

WINDOW_BYTES = 64 << 10  # that are split at a time, so that they stay in the processor's cache
MIN_MAPPED_BYTES = 512 << 10


def _load() -> ModuleType | None:
    try:
        return None if os.environ.get("PIPECFG_NO_SCANNER") else import_module(f"{__name__}._native")
    except ImportError:
        return None


native = _load()


class Kind(IntEnum):
    TEXT = 0
    INTEGER = 1
    FLOAT = 2
    BOOLEAN = 3
    DATE = 4
    TIMESTAMP = 5
    TIMESTAMP_UTC = 6


class CellFormat(NamedTuple):
    """How the scanner reads a column's cells."""

    kind: Kind = Kind.TEXT
    convention: str = "y"  # the decimal mark; or d or m, for dates that may also start with the day or the month
    nulls: tuple[str, ...] = ()  # exact words; in text they count only without quotes


class Scanned(NamedTuple):
    used: int  # bytes; any further ones are a row whose quote is still open
    lines: int  # in those bytes
    rows: int
    wrapped_separators: int  # the most on a line that begins within quotes
    columns: "list[pl.Series | None]"  # None where a cell is not plainly of the kind asked for


class Scanner:
    """Reads some columns from blocks of UTF-8 that begin with a row. `width` is the most values that a row may have."""

    def __init__(self, separator: str, spaced: bool, width: int, columns: Sequence[tuple[int, CellFormat]]) -> None:
        self._arguments = separator, spaced, width, _requests(columns)

    def scan(self, block: bytes) -> Scanned | None:
        """Return the block's columns, or None if it needs the Python parser."""
        if native is None or (found := native.scan(block, *self._arguments, WINDOW_BYTES)) is None:
            return None
        used, lines, rows, wrapped, columns = found
        if block.find(b'\\"', used) >= 0:  # the parser may take that for an escape, and so close the cell
            return None
        return Scanned(used, lines, rows, wrapped, _series(columns))


class Outline(NamedTuple):
    """What is known of the JSON values at one path."""

    key: str
    kinds: int  # a bit for each `ValueKind`
    fields: "tuple[Outline, ...]"
    item: "Outline | None"


def scan_json(
    block: bytes, outline: Outline, columns: Sequence[tuple[int, CellFormat]] = ()
) -> "tuple[int, list[pl.Series | None]] | None":
    """Return the number of rows and these fields' values, or None unless every line is an object within the outline."""
    found = native and native.scan_json(block, outline, _requests(columns))
    return (found[2], _series(found[4])) if found else None


def scan_cells(rows: bytes, styles: bytes) -> "list[pl.Series | None] | None":
    """Return the row, column, content, number, formula and text of each cell, as sheet.h has them; or give up."""
    found = native and is_utf8(rows) and native.scan_xml(rows, styles)
    return _series(found[4]) if found else None


def scan_strings(items: bytes) -> "pl.Series | None":
    """Return the texts of some of a workbook's shared strings, or give up."""
    found = native and is_utf8(items) and native.scan_xml(items)
    return _series(found[4])[0] if found else None


def _requests(columns: Sequence[tuple[int, CellFormat]]) -> tuple[tuple[int, Kind, str, bytes], ...]:
    return tuple((position, each.kind, each.convention, _packed(each.nulls)) for position, each in columns)


def _series(columns: Iterable[tuple[object, object] | None]) -> "list[pl.Series | None]":
    import polars as pl

    return [pl.Series(_ArrowArray(each)) if each else None for each in columns]


class _ArrowArray:
    def __init__(self, capsules: tuple[object, object]) -> None:
        self._capsules = capsules

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]:
        return self._capsules


def _packed(words: Iterable[str]) -> bytes:
    """Put each word after a byte with its length. The scanner gives up at a cell that holds one of those left out."""
    plain = (word.encode() for word in words if word == word.strip() and '"' not in word)
    return b"".join(bytes([len(word)]) + word for word in plain if 0 < len(word) < 256)


def count_lines(block: bytes) -> int:
    return int(native.count_lines(block)) if native else block.count(b"\n")


def is_ascii(block: bytes) -> bool:
    return bool(native.is_ascii(block)) if native else block.isascii()


def is_utf8(block: bytes) -> bool:
    if native is not None:
        return bool(native.is_utf8(block))
    try:
        return block.isascii() or bool(block.decode())
    except UnicodeDecodeError:
        return False


def read_mapped(descriptor: int, size: int, offset: int) -> bytes | None:
    """Read these bytes of a file quickly, or return None if they must be read the usual way.

    The caller must then check that the file is unchanged: one that has shrunk may seem to end with zeros.
    """
    return native.read_mapped(descriptor, size, offset) if native and size >= MIN_MAPPED_BYTES else None


def describe() -> str:
    """Say whether the scanner is in use."""
    if native is None:
        return "no compiled scanner, so CSV, JSON Lines and xlsx are read slowly"
    return f"compiled scanner, {native.INSTRUCTIONS}"
