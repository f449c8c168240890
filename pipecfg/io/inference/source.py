"""Sheets of text as a source of typed rows."""

import threading
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from functools import partial, reduce
from operator import or_

import polars as pl
from polars.io.plugins import register_io_source

from pipecfg.errors import DataError
from pipecfg.io.inference import messages
from pipecfg.io.inference.guess import Guess
from pipecfg.io.inference.sheets import Batch, Sheet, column_of, table_of
from pipecfg.io.inference.spellings import NoValues, Spelling
from pipecfg.io.inference.stack import Stack
from pipecfg.io.parallel import map_ahead
from pipecfg.io.read_options import ReadOptions
from pipecfg.io.scan_cancellation import stoppable
from pipecfg.tables.columns import EMPTY, TEXT, Columns, find_column, parse_type
from pipecfg.tables.source_sink import Piece, SchemaChanged, Source, SourceError

# To count rows, Polars asks for the narrowest column, and a table without columns needs one.
NO_COLUMN = "\0"

TextRows = list[list[str | None]]
Batches = Callable[[], Iterator[TextRows]]
Misfits = dict[str, pl.Series]  # masks, for the columns that have any


class TextSource(Source):
    """Guesses types from a sample, and holds every cell that a query reads against the guess."""

    def __init__(self, label: str, sheets: Sequence[Sheet], options: ReadOptions) -> None:
        self.label, self._rejects = label, options.rejects
        self._stack = stack = Stack(sheets, options)
        declared = {find_column(name, stack.names): parse_type(kind) for name, kind in options.types}
        if options.source is not None:
            declared.setdefault(options.source, TEXT)
        self._guesses = {name: Guess.start(options, stack.doubts, declared.get(name)) for name in stack.names}
        # These columns decide which rows there are, so every query uses them.
        self._gates = [name for name, dtype in declared.items() if options.rejects and dtype != TEXT]
        sample, whole = stack.sample()
        self._learn(sample, stack.names)
        self._settled = {name for name, guess in self._guesses.items() if whole or guess.is_text}
        self.columns = self._types()
        self._lock: AbstractContextManager[object] = threading.RLock()
        self._used: dict[str, Spelling] | None = None  # by queries since the last `finish`
        self._inspected: set[str] | None = None  # the columns that have been read to the end without a fault
        self._blank: dict[str, Spelling] = {}  # the columns that the latest plan takes to have no values

    def scan(self) -> pl.LazyFrame:
        return self.scan_of(self.columns)

    def scan_of(self, used: Container[str]) -> pl.LazyFrame:
        self._note_use({})
        # A plan may leave out a column that has no values, so that guess is tested whether it is asked for or not.
        self._blank = {name: NoValues() for name, dtype in self.columns.items() if dtype == EMPTY}
        rows = stoppable(partial(self._produce, self.columns, used, self._blank))
        schema = {NO_COLUMN: EMPTY, **self.columns}
        return register_io_source(rows, schema=schema, is_pure=True, explain_name=self.label).drop(NO_COLUMN)

    def pieces(self, names: Sequence[str], size: int | None) -> list[Piece] | None:
        planned, spellings = self.columns, self._prepare(names)
        if self.columns != planned:
            raise SchemaChanged
        blank: dict[str, Spelling] = {name: NoValues() for name, dtype in planned.items() if dtype == EMPTY}
        return [partial(span._rows, blank | spellings) for span in self._spans(size)] or None

    def _spans(self, size: int | None) -> Iterator["TextSource"]:
        """They learn nothing: a value that does not fit is an error."""
        settled = set(self.columns)
        for stack in self._stack.spans(size):
            span = copy(self)
            span._stack, span._settled, span._lock, span.made_of = stack, settled, nullcontext(), None
            yield span

    def finish(self) -> None:
        with self._lock:
            used, self._used = self._used, None
        if used is None:
            return
        unseen = [name for name in used if name not in (self._inspected or ())]
        if unseen or self._inspected is None or not self._settled.issuperset(self._blank):
            for _ in self._rows(self._blank | self._prepare(unseen)):
                pass
        # Polars reads ahead, and drops what is raised there if it has rows enough.
        self._hold_to(self._blank | used)
        self._spellings(list(used))

    def abandon(self) -> None:
        with self._lock:
            self._used = None

    def confirm(self) -> bool:
        before = self.columns
        self._settle(list(before))
        return self.columns != before

    def why(self, column: str) -> str | None:
        guess = self._guesses.get(column)
        if guess is None or guess.declared is not None or not guess.is_text:
            return None
        with self._blamed():
            return messages.why_text(column, guess.allowed, self._stack.batches([column], [column]))

    def rejected(self) -> Source:
        return Rejected(self, self._rejected_rows, self._rejected_by_file) if self._rejects else super().rejected()

    def _rejected_by_file(self) -> list[Batches]:
        self._settle(self._gates)
        return [span._rejected_rows for span in self._spans(None)]

    def _rejected_rows(self) -> Iterator[TextRows]:
        """The rows that `scan` leaves out, in order, as text, each followed by what is wrong with it."""
        names = self._stack.names
        self._settle(self._gates)
        spellings = self._spellings(self._gates)
        with self._blamed():
            for batch in self._stack.batches(names, names):
                found = [((row.position, 0), [*row.cells, row.problem]) for row in batch.bad_rows]
                problems: dict[int, str] = {}
                for name, mask in _typed(spellings, batch)[2].items():
                    for row in mask.arg_true():
                        problems.setdefault(row, messages.misfit(name, spellings[name].dtype, batch, row))
                found += [((row, 1), [*batch.cells.row(row), problem]) for row, problem in problems.items()]
                yield [[cell or None for cell in cells] for _, cells in sorted(found, key=lambda each: each[0])]

    def _produce(
        self,
        planned: Columns,
        used: Container[str],
        blank: dict[str, Spelling],
        asked: list[str] | None,
        keep: pl.Expr | None,
        limit: int | None,
        _: int | None,
    ) -> Iterator[pl.DataFrame]:
        asked = [NO_COLUMN, *planned] if asked is None else asked
        wanted = set(asked)
        names = [name for name in planned if name in wanted and name in used]
        self._note_use({name: self._guesses[name].spelling for name in names})
        spellings = self._prepare(names)
        if any(spelling.dtype != planned[name] for name, spelling in spellings.items()):
            raise SchemaChanged
        self._note_use(spellings)
        yield from narrowed((_only(asked, rows, planned) for rows in self._rows(blank | spellings)), keep, limit)

    def _note_use(self, spellings: Mapping[str, Spelling]) -> None:
        with self._lock:
            self._used = {**(self._used or {}), **spellings}

    def _prepare(self, used: Sequence[str]) -> dict[str, Spelling]:
        """How to read these columns, once those are settled whose guess could fit and still be wrong."""
        names = list(dict.fromkeys([*used, *self._gates]))
        self._settle([name for name in names if self._guesses[name].rival or name in self._gates])
        return self._spellings(names)

    def _rows(self, spellings: Mapping[str, Spelling]) -> Iterator[pl.DataFrame]:
        names = list(spellings)
        verbatim = [name for name in names if spellings[name].dtype == TEXT]
        with self._blamed():
            for batch, rows, misfits in map_ahead(partial(_typed, spellings), self._stack.batches(names, verbatim)):
                if batch.bad_rows and not self._rejects:
                    raise DataError(batch.bad_rows[0].problem)
                if gates := [misfits.pop(name) for name in self._gates if name in misfits]:
                    rows = rows.filter(~reduce(or_, gates))
                    telling = self._telling(batch.cells)
                    misfits = {name: mask & telling for name, mask in misfits.items() if (mask & telling).any()}
                if misfits:
                    self._settle(names, hint=batch)
                    self._hold_to(spellings)
                    self._spellings(names)
                    name, mask = next(iter(misfits.items()))
                    raise DataError(messages.misfit(name, spellings[name].dtype, batch, mask.arg_true()[0]))
                yield rows
        with self._lock:
            self._settled.update(names)
            self._inspected = {*(self._inspected or ()), *names}

    def _hold_to(self, spellings: Mapping[str, Spelling]) -> None:
        if any(self._guesses[name].spelling != spelling for name, spelling in spellings.items()):
            raise SchemaChanged

    def _spellings(self, names: Sequence[str]) -> dict[str, Spelling]:
        """How to read these columns. One that could be read in two ways, or in none, is an error."""
        with self._lock, self._blamed():
            for name in names:
                guess = self._guesses[name]
                if guess.clash is not None:
                    raise DataError(messages.ambiguous(name, guess, self._stack.batches([name])))
                if guess.is_text and guess.declared not in (None, TEXT):
                    raise DataError(messages.mixed(self.label, name, guess))
            return {name: self._guesses[name].spelling for name in names}

    def _settle(self, names: Collection[str], hint: Batch | None = None) -> None:
        """Find the true types of these columns. `hint` is a batch that is known to matter."""
        with self._lock, self._blamed():
            names = [name for name in names if name not in self._settled]
            if hint is not None:
                self._learn(hint.cells, names)
            pending = names
            while pending := [name for name in pending if not self._guesses[name].is_text]:
                before = {name: (self._guesses[name].spelling, self._guesses[name].rival) for name in pending}
                for batch in self._stack.batches(list(dict.fromkeys([*pending, *self._gates]))):
                    self._learn(batch.cells, pending)
                # A spelling taken up midway has not been held against the rows before.
                after = {name: (self._guesses[name].spelling, self._guesses[name].rival) for name in pending}
                pending = [name for name in pending if after[name] not in (before[name], (before[name][0], None))]
            self._settled.update(names)
            self.columns = self._types()

    def _learn(self, cells: pl.DataFrame, names: Sequence[str]) -> None:
        if self._gates:
            cells = cells.filter(self._telling(cells))
        for name in names:
            self._guesses[name] = self._guesses[name].learn(column_of(cells, name))

    def _telling(self, cells: pl.DataFrame) -> pl.Series:
        """A mask of the rows that count for the types: one that is sure to be rejected does not."""
        masks = (self._guesses[name].unreadable(column_of(cells, name), exactly=True) for name in self._gates)
        return ~reduce(or_, masks)

    def _types(self) -> Columns:
        return {name: guess.declared or guess.spelling.dtype for name, guess in self._guesses.items()}

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except SourceError:
            raise
        except DataError as error:
            raise SourceError(self, str(error)) from error


def narrowed(batches: Iterable[pl.DataFrame], keep: pl.Expr | None, limit: int | None) -> Iterator[pl.DataFrame]:
    """Applies the limit and the filter that Polars leaves to a source."""
    for rows in batches:
        if limit is not None:
            rows = rows.head(limit)
            limit -= rows.height
        yield rows if keep is None else rows.filter(keep)
        if limit == 0:
            return


def _only(asked: Sequence[str], rows: pl.DataFrame, planned: Columns) -> pl.DataFrame:
    columns = {column.name: column for column in rows}
    for name in (name for name in asked if name not in columns):
        columns[name] = pl.Series(name, [None], planned.get(name, EMPTY)).new_from_index(0, rows.height)
    return table_of([columns[name] for name in asked], rows.height)


def _typed(spellings: Mapping[str, Spelling], batch: Batch) -> tuple[Batch, pl.DataFrame, Misfits]:
    columns, misfits = [], {}
    for name, spelling in spellings.items():
        values, mask = spelling.read(column_of(batch.cells, name))
        columns.append(values.alias(name))
        if mask is not None:
            misfits[name] = mask
    return batch, table_of(columns, batch.cells.height), misfits


class Rejected(Source):
    """The rows that a source leaves out. In `batches`, each is followed by what is wrong with it."""

    def __init__(self, source: Source, batches: Batches, by_file: Callable[[], list[Batches]]) -> None:
        self._by_file = by_file
        self.label, self._names, self._batches = source.label, [*source.columns, "_error"], batches
        self.columns = dict.fromkeys([*source.columns, "_error"], TEXT)

    def scan(self) -> pl.LazyFrame:
        return register_io_source(stoppable(self._produce), schema=dict(self.columns), is_pure=True)

    def pieces(self, names: Sequence[str], size: int | None) -> list[Piece] | None:
        """A file each, since a problem names its line."""
        return [partial(_rejected_tables, self._names, batches) for batches in self._by_file()] or None

    def _produce(
        self, asked: list[str] | None, keep: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        for rows in narrowed(_rejected_tables(self._names, self._batches), keep, limit):
            yield rows if asked is None else _only(asked, rows, {})


def _rejected_tables(names: Sequence[str], batches: Batches) -> Iterator[pl.DataFrame]:
    for batch in batches():
        cells = pl.DataFrame(batch, {str(place): TEXT for place in range(len(names))}, orient="row")
        # Rejects that are read again have an `_error` already, which the new one replaces.
        yield pl.DataFrame(dict(zip(names, cells, strict=True)))
