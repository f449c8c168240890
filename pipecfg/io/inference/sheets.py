"""What a format without types provides: sheets of text cells, batch by batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.scanner import CellFormat

MAX_COLUMNS = 20_000


class BadRow(NamedTuple):
    """A row that has no place in the table."""

    position: int  # the number of good rows before it in its batch
    cells: Sequence[str]
    problem: str  # says where, too


@dataclass(frozen=True)
class TextBatch:
    """Consecutive rows. Empty cells are null, and rows without any value are left out."""

    cells: pl.DataFrame  # text; its height counts even where it has no columns
    locate: Callable[[int], str]  # says where a row is, such as "in.csv, line 3"
    bad_rows: Sequence[BadRow] = ()


class Sheet(ABC):
    """A CSV file, one sheet of a workbook, or the like."""

    label: str  # for the `source` column
    place: str  # for messages
    names: Sequence[str]
    size: int | None = None  # in bytes, for a sheet that can be read together with others
    partition: Mapping[str, str | None] = {}
    # Those in which the file says of a cell with digits that it is no number; True if it says that all is text.
    text_columns: Mapping[int, bool] = {}
    ambiguous_marks: str = ","  # the marks that, as in 1,200, could as well group thousands as begin decimals here
    left_out: Sequence[str] = ()  # describes the rows that are no part of the table, as far as they have been seen

    @property
    def assumed(self) -> Sequence[str]:
        """Describe what had to be assumed so far."""
        return ()

    @abstractmethod
    def batches(
        self, columns: Sequence[int], verbatim: Collection[int], formats: Mapping[int, CellFormat]
    ) -> Iterator[TextBatch]:
        """Yield all rows, with these columns in this order, under any names.

        Those in `verbatim` stay text. A batch may have a column typed, if all its cells are plainly in its format.
        """

    def read_together(
        self, sheets: "Sequence[Sheet]", columns: Sequence[int], formats: Mapping[int, CellFormat]
    ) -> tuple[TextBatch, list[int]] | None:
        """Return one batch for small sheets with this one's columns, and each one's number of rows; or else None."""
        return None

    @abstractmethod
    def sample(self) -> tuple[TextBatch, bool]:
        """Return the first rows, with every column, and whether they are all the rows."""

    def spans(self, size: int | None) -> "Sequence[Sheet]":
        """Split the rows into sheets that other processes can read, if possible. See `Source.pieces`."""
        return ()


def make_frame(columns: Sequence[pl.Series], height: int) -> pl.DataFrame:
    """Return a frame that keeps its height even without columns."""
    return pl.DataFrame(columns) if columns else pl.DataFrame(height=height)


def unnamed_column(cells: pl.DataFrame, name: str) -> pl.Series:
    """Return a column without its name, which Polars would take for a pattern if it were * or ^x$."""
    return cells[name].alias("")


def column_names(label: str, header: Sequence[str]) -> list[str]:
    """Return a distinct name for each cell of a header.

    >>> column_names("in.csv", [" q", "q_2", "", "q"])
    ['q', 'q_2', 'column_3', 'q_3']
    """
    if len(header) > MAX_COLUMNS:
        raise DataError(f"{label} has {len(header):,} columns; the limit is {MAX_COLUMNS:,}")
    given = {cell.strip() for cell in header}
    names: dict[str, None] = {}
    repeats: dict[str, int] = {}
    for number, cell in enumerate(header, 1):
        name = stem = cell.strip() or f"column_{number}"
        while name in names or (name != cell.strip() and name in given):
            repeats[stem] = repeats.get(stem, 1) + 1
            name = f"{stem}_{repeats[stem]}"
        names[name] = None
    return list(names)


def align_names(headers: Iterable[Sequence[str]]) -> list[list[str]]:
    """Return each file's column names for stacking: one that differs only in case joins the earlier column.

    >>> align_names([["Id", "n"], ["N", "ID", "x"]])
    [['Id', 'n'], ['n', 'Id', 'x']]
    """
    seen: dict[str, set[str]] = {}
    aligned: list[list[str]] = []
    previous = None
    for header in headers:
        if header == previous:
            aligned.append(aligned[-1])
            continue
        previous = header
        folded: dict[str, list[str]] = {}
        for name in header:
            folded.setdefault(name.casefold(), []).append(name)
        names = []
        for name in header:
            earlier = seen.get(name.casefold(), set())
            names.append(min(earlier) if len(earlier) == len(folded[name.casefold()]) == 1 else name)
        for name in names:
            seen.setdefault(name.casefold(), set()).add(name)
        aligned.append(names)
    return aligned
