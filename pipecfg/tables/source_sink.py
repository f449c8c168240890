"""The two ends of a plan: where rows come from, and where they go."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import polars as pl

from pipecfg.column import TEXT, Columns
from pipecfg.errors import DataError
from pipecfg.protocols import CommitToken, MarkMove

Value = TypeVar("Value")


@dataclass(frozen=True)
class Work(Generic[Value]):
    """A call that can be pickled for another process."""

    call: Callable[[], Value]
    size: int  # roughly, the bytes that it reads

    def __call__(self) -> Value:
        return self.call()


Notes = Mapping[str, tuple[Sequence[str], Sequence[str]]]  # for a file, what was left out and what was assumed
PieceRows = Generator[pl.DataFrame, None, Notes | None]
Piece = Work[PieceRows]  # some consecutive rows of a source
Predicate = Callable[[], pl.Expr | None]  # gives a test that every wanted row passes


class Convention(NamedTuple):
    """What a column's cells have shown about how they are to be read."""

    name: str  # the decimal mark, or the order of day and month; "" if they show neither
    is_text: bool = False


class Corrections:
    """Counts how often a guess about some rows has proved wrong. Each time, the plans that build on them go stale."""

    count = 0


class Source(ABC):
    """Rows that can be read any number of times, by several queries at once, and are the same each time.

    A large file without types is typed from a sample. A scan that meets a value which the guess
    does not allow corrects `columns` and raises `SchemaChanged`; the plan is then built and run again.
    """

    label: str  # as the user wrote it, without any password
    columns: Columns
    size: int | None = None  # roughly, in bytes, where the engine cannot tell by itself
    partial = False  # only the head of its files has been read, so it may have more columns
    guesses = False  # its types and conventions are final only when every cell has been read
    is_fetched = False  # it holds its rows, so a scan costs little
    is_columnar = False  # Polars reads it by itself: it knows its statistics, and reads columns again quickly
    made_of: tuple[Sequence[Any], object] | None = None  # the files and the settings that alone decide its rows

    @cached_property
    def corrections(self) -> Corrections:
        return Corrections()

    @abstractmethod
    def scan(self) -> pl.LazyFrame:
        """Return the rows, in order. Only the columns that a query uses are read and typed."""

    def collect(self) -> pl.DataFrame:
        """Return all rows. A scan alone does not keep the source alive, whose temporary files go with it."""
        return self.scan().collect()

    def scan_of(self, used: Container[str]) -> pl.LazyFrame:
        """As `scan`, but the other columns may be all null. To count rows, Polars reads any column that it likes."""
        return self.scan()

    def stated_height(self) -> int | None:
        """Return the number of rows, if the files state it."""
        return None

    def shared_bytes(self) -> int:
        """Return the size of a source without `made_of`, if it is for other processes to read in `pieces`."""
        return 0

    def pieces(self, names: Sequence[str], size: int | None, wanted: Predicate = lambda: None) -> list[Piece] | None:
        """Split the rows into pieces of `size` bytes, or else of one file, that other processes can read.

        A piece relies on the guessed types and on where it starts, so only a whole file's error means anything.
        """
        return None

    def correct(self, names: Sequence[str]) -> bool:
        """After a piece has failed: find out how these columns are to be read. Return whether a guess was wrong."""
        return False

    def take_notes(self, notes: Notes) -> None:  # noqa: B027
        """Keep for `note` what a piece has left out or assumed."""

    def version(self) -> str | None:
        """Return a text that differs if the rows do; None if that cannot be told."""
        from xxhash import xxh3_128

        if self.made_of is None:
            return str(self.scan().select(pl.len(), pl.struct(pl.all()).hash().sum().alias(" sum")).collect().row(0))
        digest = xxh3_128()
        for file in self.made_of[0]:
            for chunk in [file.stamp.encode()] if file.stamp else file.chunks(8 << 20):
                digest.update(chunk)
        return digest.hexdigest()

    def check_unchanged(self) -> None:  # noqa: B027
        """After other processes have read its `pieces`: raise `SourceError` if the files have changed."""

    def recover(self, error: BaseException) -> bool:
        """After Polars failed: return whether the rows will now be read in another way, which is worth a new try."""
        return False

    def confirm(self) -> bool:
        """Replace every guessed type by the true one. Return whether any changed."""
        return False

    def conventions(self) -> Mapping[str, Convention]:
        """Return what the columns of files without types have shown so far, for a later read of further rows."""
        return {}

    def why(self, column: str) -> str | None:
        """Say which value made a column text, and where it stands, if most of its values are something else."""
        return None

    def note(self) -> str | None:
        """Say in one line what has been left out or assumed so far, if anything."""
        return None

    def rejected(self) -> "Source":
        """Return the rows that `rejects` keeps out of `scan`, as they came, as text, with an `_error` column."""
        return _NoRejects(self)


class _NoRejects(Source):
    def __init__(self, source: Source) -> None:
        self.label, self.columns = source.label, dict.fromkeys([*source.columns, "_error"], TEXT)

    def scan(self) -> pl.LazyFrame:
        return pl.LazyFrame(schema=dict(self.columns))


class SchemaChanged(Exception):
    """A source has corrected its `columns`, or the way to its rows, so the query must be planned and run again."""


class SourceError(DataError):
    """A source cannot be read. It is named because the error may surface many steps later."""

    def __init__(self, source: Source, message: str) -> None:
        super().__init__(message)
        self.source = source


class Sink(ABC):
    """An output that is all or nothing: staged while the query runs, made visible once every check has passed."""

    label: str  # as the user wrote it, without any password
    commit_token: CommitToken | None = None  # set before a `commit` that must not be repeated
    uses_commit_token = False  # its `commit` then calls `commit_token.begin` just before the point of no return
    moves: tuple[MarkMove, ...] = ()  # set before a `commit` that is to move the target's marks with its rows
    takes_rows = True  # or else it only has them computed

    @abstractmethod
    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        """Return a query that puts the rows aside, unseen. It may be asked for again after `discard`."""

    @abstractmethod
    def commit(self, staged: pl.DataFrame) -> None:
        """Make the output visible. `staged` is the result of that query."""

    def was_committed(self, commit_token: CommitToken) -> bool | None:
        """Return whether the commit that gave `commit_token.earlier_value` took place; None if that cannot be told."""
        return None

    def explain(self, error: Exception) -> Exception:
        """Return an error of the query in the user's terms, if it is about this output."""
        return error

    @abstractmethod
    def discard(self) -> None:
        """Remove whatever is staged. Harmless if nothing is."""
