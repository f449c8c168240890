"""The cells of any kind of workbook, each as text that has only one meaning."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

import polars as pl

from pipecfg.errors import DataError

MAX_EXTENT = 200_000_000  # rows times columns, from A1 to the last value
DAY = 86_400_000  # in milliseconds, which is as fine as a workbook's times go

# Kinds of cell. Dates, booleans and errors are PLAIN, since their spelling says what they are.
PLAIN, NUMBER, UNCALCULATED = range(3)
CELL_SCHEMA = pl.Schema({"row": pl.Int32(), "column": pl.Int32(), "text": pl.String(), "kind": pl.Int8()})


class MergedRange(NamedTuple):
    rows: range
    columns: range


@dataclass(frozen=True)
class Cells:
    listed: pl.DataFrame  # as in LISTING; rows and columns count from 1
    merges: Sequence[MergedRange] = ()


class Workbook(ABC):
    names: Sequence[str]

    @abstractmethod
    def is_visible(self, name: str) -> bool: ...

    @abstractmethod
    def cells(self, name: str) -> Cells: ...


def column_letters(column: int) -> str:
    """Return the letters of a column, counting from 1.

    >>> column_letters(1), column_letters(27), column_letters(16_384)
    ('A', 'AA', 'XFD')
    """
    return column_letters((column - 1) // 26) + chr(ord("A") + (column - 1) % 26) if column else ""


def check_extent(place: str, rows: int, columns: int) -> None:
    if rows * columns > MAX_EXTENT:
        raise DataError(
            f"{place} reaches to {column_letters(columns)}{rows}, past the limit of {MAX_EXTENT:,} cells; "
            "delete any stray cells far from the table"
        )


def epoch(from_1904: bool) -> datetime:
    return datetime(1904, 1, 1) if from_1904 else datetime(1899, 12, 30)


def format_number(number: float) -> str:
    return str(int(number)) if number.is_integer() and abs(number) <= 2**53 else repr(number)


def format_time(days: float) -> str:
    """Format a number of days as hours, minutes and seconds.

    >>> format_time(0.5), format_time(-1.25)
    ('12:00:00', '-30:00:00')
    """
    seconds, fraction = divmod(round(abs(days) * DAY), 1000)
    clock = f"{'-' * (days < 0)}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{clock}.{fraction:03}" if fraction else clock


def format_datetime(days: float, from_1904: bool, with_time: bool) -> str:
    """Format a serial number as a date or timestamp. One that is no day of the calendar stays a number.

    >>> format_datetime(59, False, False), format_datetime(61.5, False, False), format_datetime(0, True, False)
    ('1900-02-28', '1900-03-01 12:00:00', '1904-01-01')
    """
    if not 0 <= days < 2_958_466 - 1462 * from_1904 or (not from_1904 and int(days) == 60):
        return format_number(days)
    if not from_1904 and days < 1:
        return format_time(days)
    leap = not from_1904 and days < 60  # Excel counts a 29 February 1900
    ticks = round(days * DAY)
    moment = epoch(from_1904) + timedelta(days=leap, milliseconds=ticks)
    if ticks % DAY or with_time:
        return moment.isoformat(" ", "milliseconds" if ticks % 1000 else "seconds")
    return moment.date().isoformat()
