"""Sheets of text as a source of typed rows."""

import threading
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from functools import partial, reduce
from operator import or_
from typing import Any, TypeVar

import polars as pl
from polars.io.plugins import register_io_source

from pipecfg.column import (
    EMPTY,
    FLOAT,
    TEXT,
    TIMESTAMP,
    Columns,
    find_column,
    parse_type,
    reading_of,
    written_of,
    written_type,
)
from pipecfg.errors import DataError
from pipecfg.formats.inference.by_value import ReadAhead, WrittenColumn, different_cells_of
from pipecfg.formats.inference.conventions import with_own_conventions
from pipecfg.formats.inference.dates import DateTimeSpelling
from pipecfg.formats.inference.guess import TypeGuess, ambiguous, learn_in_parts, mismatch, mixed, why_text
from pipecfg.formats.inference.sheets import Sheet, TextBatch, unnamed_column
from pipecfg.formats.inference.spellings import NoValues, Spelling
from pipecfg.formats.inference.stack import SheetStack
from pipecfg.formats.options import ReadOptions
from pipecfg.formats.scans import (
    RejectedSource,
    TextRows,
    after_query,
    apply_pushdown,
    asked_columns,
    make_frame,
    map_ahead,
    stoppable,
)
from pipecfg.storage import workers
from pipecfg.tables.source_sink import (
    Convention,
    Notes,
    Piece,
    PieceRows,
    Predicate,
    SchemaChanged,
    Source,
    SourceError,
    Work,
)

# To count rows, Polars asks for the narrowest column, and a table without columns needs one.
NO_COLUMN = "\0"
_NOTED_FILES = 3

Value = TypeVar("Value")
Mismatches = dict[str, pl.Series]  # masks, for the columns that have any


class TextSource(Source):
    """Guesses types from a sample, and checks every cell that a query reads against the guess."""

    guesses = True

    def __init__(self, label: str, sheets: Sequence[Sheet], options: ReadOptions) -> None:
        self._taken_notes: dict[str, tuple[Sequence[str], Sequence[str]]] = {}
        self.label, self._rejects, self._options = label, options.rejects, options
        self._stack = stack = SheetStack(sheets, options)
        declared = {find_column(name, stack.names): parse_type(kind) for name, kind in options.types}
        if options.source is not None:
            declared.setdefault(options.source, TEXT)
        self._guesses = {
            name: TypeGuess.start(options, stack.ambiguous_marks, declared.get(name), name) for name in stack.names
        }
        self._guesses |= {name: self._guesses[name].of_text_cells(only) for name, only in stack.text_columns.items()}
        # These columns decide which rows there are, so every query uses them.
        self._reject_columns = [name for name, dtype in declared.items() if options.rejects and dtype != TEXT]
        self._first_guesses = dict(self._guesses)
        sample, whole = stack.sample()
        self._learn(sample, stack.names)
        self._evident: set[tuple[str, Spelling]] = set()  # conventions that each file shows for itself
        self._sample = sample.head(1000)
        self._known_types: dict[tuple[str, Spelling], pl.DataType] = {}
        self._ahead = ReadAhead[str]()
        self._final = {name for name, guess in self._guesses.items() if whole or guess.is_text}
        for name in [name for name, guess in self._guesses.items() if guess.is_text]:
            self._try_own_conventions(name)
        self.columns = self._types()
        self._lock: AbstractContextManager[object] = threading.RLock()
        self._inspected: set[str] | None = None  # the columns that have been read to the end without a fault

    def scan(self) -> pl.LazyFrame:
        return self.scan_of(self.columns)

    def scan_of(self, used: Container[str]) -> pl.LazyFrame:
        planned, spelled = self.columns, dict[str, Spelling]()  # the latter gets the columns that the query asks for
        # A plan may leave out a column that has no values, so that guess is tested whether it is asked for or not.
        blank: dict[str, Spelling] = {name: NoValues() for name, dtype in planned.items() if dtype == EMPTY}
        after_query(partial(self._verify, blank, spelled))
        rows = stoppable(partial(self._produce, planned, used, blank, spelled))
        schema = {NO_COLUMN: EMPTY, **planned}
        frame = register_io_source(rows, schema=schema, is_pure=True, explain_name=self.label)
        # A filter that Polars left to the source would be a query for each batch. An opaque step keeps it in this one.
        return frame.map_batches(
            lambda batch: batch,
            streamable=True,
            projection_pushdown=True,
            slice_pushdown=True,
            validate_output_schema=False,
        ).drop(NO_COLUMN)

    def pieces(self, names: Sequence[str], size: int | None, wanted: Predicate = lambda: None) -> list[Piece] | None:
        planned, spellings = self.columns, self._prepare(names)
        if self.columns != planned:
            raise SchemaChanged
        blank: dict[str, Spelling] = {name: NoValues() for name, dtype in planned.items() if dtype == EMPTY}
        return self._work(TextSource._piece, (blank | spellings,), size) or None

    def _piece(self, spellings: Mapping[str, Spelling]) -> PieceRows:
        yield from self._rows(spellings)
        return self._stack.noted()

    def correct(self, names: Sequence[str]) -> bool:
        names = [*names, *(name for name, dtype in self.columns.items() if dtype == EMPTY and name not in names)]
        before, respelled = [self._guesses[name].spelling for name in names], len(self._stack.respelled)
        self._infer_types(names)
        return before != [self._guesses[name].spelling for name in names] or respelled != len(self._stack.respelled)

    def take_notes(self, notes: Notes) -> None:
        for place, (left_out, assumed) in notes.items():
            before = self._taken_notes.get(place, ((), ()))
            self._taken_notes[place] = [*before[0], *left_out], [*before[1], *assumed]

    def _bytes_for_workers(self) -> int:
        return workers.bytes_to_spread(self.made_of[0]) if self.made_of else 0

    def _work(self, method: Callable[..., Value], arguments: tuple[Any, ...], size: int | None) -> list[Work[Value]]:
        """Return a call of the method for each range. Its types are fixed, so a value that does not fit is an error."""
        bare = copy(self)
        bare._final, bare._lock, bare.made_of = set(self.columns), nullcontext(), None
        bare._sample, bare._taken_notes, bare._ahead = self._sample.clear(), {}, ReadAhead()
        work = []
        for stack in self._stack.spans(size):
            span = copy(bare)
            span._stack = stack
            work.append(Work(partial(method, span, *arguments), stack.size))
        return work

    def _verify(self, blank: dict[str, Spelling], spelled: dict[str, Spelling]) -> None:
        """Inspect the rows that a query did not wait for, so that a `limit` hides nothing."""
        unseen = [name for name in spelled if name not in (self._inspected or ())]
        if unseen or self._inspected is None or not self._final.issuperset(blank):
            for _ in self._rows(blank | self._prepare(unseen)):
                pass
        # Polars reads ahead, and drops what is raised there if it has rows enough.
        self._require_spellings(blank | spelled)
        self._spellings(list(spelled))

    def confirm(self) -> bool:
        before = self.columns
        self._infer_types(list(before))
        return self.columns != before

    def conventions(self) -> dict[str, Convention]:
        found = {}
        for name, guess in self._guesses.items():
            is_text = guess.spelling.dtype == TEXT and not isinstance(guess.spelling, NoValues)
            if is_text and isinstance(written := written_of(self.columns[name]), WrittenColumn):
                found[name] = Convention(written.convention_shown(), is_text=True)
            else:
                found[name] = Convention(guess.convention_shown(unnamed_column(self._sample, name)))
        return found

    def why(self, column: str) -> str | None:
        guess = self._guesses.get(column)
        if guess is None or guess.declared is not None or not guess.is_text:
            return None
        with self._attribute_errors():
            if reading := reading_of(self.columns[column]):
                return reading.odd_cell
            return why_text(column, guess.allowed, self._stack.batches([column], [column]))

    def note(self) -> str | None:
        notes = self._stack.notes(self._taken_notes)
        if len(notes) > _NOTED_FILES:
            notes[_NOTED_FILES:] = [f"and the like in {len(notes) - _NOTED_FILES:,} more"]
        if days_first := [f"'{name}'" for name in self._guesses if self._assumes_day_first(name)]:
            start = "" if notes else f"{self.label}: "
            notes.append(f"{start}took the day to be before the month in {', '.join(days_first)}")
        return "; ".join(notes) or None

    def _assumes_day_first(self, name: str) -> bool:
        """Return whether only the dots in the column's first dates say that the day comes first."""
        guess = self._guesses[name]
        if self._options.dates or guess.spelling.convention != "day-first" or guess.alternative:
            return False
        cells = unnamed_column(self._sample, name)
        other = DateTimeSpelling(TIMESTAMP, "month-first", told=True, declared=True)
        return other.read(cells)[1] is None and cells.str.contains(".", literal=True).any()

    def rejected(self) -> Source:
        return (
            RejectedSource(self, self._rejected_rows, self._rejected_by_file) if self._rejects else super().rejected()
        )

    def _rejected_by_file(self) -> list[Work[Iterator[TextRows]]]:
        self._infer_types(self._reject_columns)
        return self._work(TextSource._rejected_rows, (), None)

    def _rejected_rows(self) -> Iterator[TextRows]:
        """Yield the rows that `scan` leaves out, in order, as text, each followed by its problem."""
        names = self._stack.names
        self._infer_types(self._reject_columns)
        spellings = self._spellings(self._reject_columns)
        with self._attribute_errors():
            for batch in self._stack.batches(names, names):
                found = [((row.position, 0), [*row.cells, row.problem]) for row in batch.bad_rows]
                problems: dict[int, str] = {}
                for name, mask in _typed(spellings, batch)[2].items():
                    for row in mask.arg_true():
                        problems.setdefault(row, mismatch(name, spellings[name].dtype, batch, row))
                found += [((row, 1), [*batch.cells.row(row), problem]) for row, problem in problems.items()]
                yield [[cell or None for cell in cells] for _, cells in sorted(found, key=lambda entry: entry[0])]

    def _produce(
        self,
        planned: Columns,
        used: Container[str],
        blank: dict[str, Spelling],
        spelled: dict[str, Spelling],
        asked: list[str] | None,
        keep: pl.Expr | None,
        limit: int | None,
        _: int | None,
    ) -> Iterator[pl.DataFrame]:
        asked = [NO_COLUMN, *planned] if asked is None else asked
        wanted = set(asked)
        names = [name for name in planned if name in wanted and name in used]
        spelled.update({name: self._guesses[name].spelling for name in names})
        spellings = self._prepare(names)
        if any(spelling.dtype != planned[name] for name, spelling in spellings.items()):
            raise SchemaChanged
        spelled.update(spellings)
        yield from apply_pushdown(
            (asked_columns(asked, rows, planned) for rows in self._rows(blank | spellings)), keep, limit
        )

    def _prepare(self, used: Sequence[str]) -> dict[str, Spelling]:
        """Return the columns' spellings, after a full scan of those whose guess could fit and still be wrong."""
        names = list(dict.fromkeys([*used, *self._reject_columns]))
        self._infer_types([name for name in names if self._guesses[name].alternative or name in self._reject_columns])
        spellings = self._spellings(names)
        with self._lock, self._attribute_errors():
            for name in names if self._stack.has_several_sheets else ():
                try:
                    if name not in self._stack.respelled:
                        self._require_own_evidence(name, spellings[name])
                except DataError:  # a file may show its own convention only far down
                    if not self._try_own_conventions(name):
                        raise
                    self.columns = self._types()
                    spellings |= self._spellings([name])
        return spellings

    def _try_own_conventions(self, name: str) -> bool:
        """Read a column that no single convention fits in each file's own. Return whether that works."""
        start = self._first_guesses[name]
        if not self._stack.has_several_sheets or start.is_text:
            return False
        if start.learn(unnamed_column(self._sample, name).head(1)).is_text:  # which spares most text a pass
            return False
        if guess := with_own_conventions(self._stack, name, start):
            self._guesses[name], self._ahead = guess, ReadAhead()  # its cells are respelt from now on
            self._final.add(name)
        return guess is not None

    def _require_own_evidence(self, name: str, spelling: Spelling) -> None:
        """Refuse to read one file's numbers or dates by a convention that only other files show."""
        is_usual = spelling.convention == "." and not self._stack.ambiguous_marks
        if spelling.convention in ("", self._guesses[name].preferred) or is_usual or (name, spelling) in self._evident:
            return
        if self._bytes_for_workers():
            workers.on_workers(self._work(TextSource._require_own_evidence, (name, spelling), None))
            self._evident.add((name, spelling))
            return
        for stack in self._stack.sheets_without(name, self._guesses[name].shows_convention):
            own = TypeGuess.start(self._options, stack.ambiguous_marks, self._guesses[name].declared)
            for batch in stack.batches([name]):
                own = own.learn(unnamed_column(batch.cells, name))
                if own.spelling.convention and not own.alternative:
                    break
            if own.ambiguous_value is not None:
                raise DataError(ambiguous(name, own, stack.batches([name])))
            if own.spelling.dtype.is_numeric() and own.spelling.convention not in ("", spelling.convention):
                for batch in stack.batches([name]):
                    cells = unnamed_column(batch.cells, name)
                    if not own.spelling.read(cells)[0].cast(FLOAT).equals(spelling.read(cells)[0].cast(FLOAT)):
                        raise DataError(mixed(self.label, name, self._guesses[name]))
        self._evident.add((name, spelling))

    def _rows(self, spellings: Mapping[str, Spelling]) -> Iterator[pl.DataFrame]:
        names, respelled = list(spellings), self._stack.respelled.keys() & spellings
        recalls = self._stack.recalls
        verbatim = [name for name in names if spellings[name].dtype == TEXT]
        formats = {name: spellings[name].cell_format() for name in names if name not in self._reject_columns}
        batches = self._stack.batches(names, verbatim, {name: format for name, format in formats.items() if format})
        with self._attribute_errors():
            for batch, rows, mismatches in map_ahead(partial(_typed, spellings), batches):
                if batch.bad_rows and not self._rejects:
                    raise DataError(batch.bad_rows[0].problem)
                if rejected_masks := [mismatches.pop(name) for name in self._reject_columns if name in mismatches]:
                    rows = rows.filter(~reduce(or_, rejected_masks))
                    counted = self._inference_mask(batch.cells)
                    mismatches = {name: mask & counted for name, mask in mismatches.items() if (mask & counted).any()}
                if mismatches:
                    self._infer_types(names, hint=batch)
                    if respelled != self._stack.respelled.keys() & spellings:
                        raise SchemaChanged
                    self._require_spellings(spellings)
                    self._spellings(names)
                    name, mask = next(iter(mismatches.items()))
                    raise DataError(mismatch(name, spellings[name].dtype, batch, mask.arg_true()[0]))
                yield rows
        if self._stack.recalls != recalls:
            raise SchemaChanged  # so that the query runs again, without those rows
        with self._lock:
            self._final.update(names)
            self._inspected = {*(self._inspected or ()), *names}

    def _require_spellings(self, spellings: Mapping[str, Spelling]) -> None:
        """Raise `SchemaChanged` unless these are still the guessed spellings."""
        if any(self._guesses[name].spelling != spelling for name, spelling in spellings.items()):
            raise SchemaChanged

    def _spellings(self, names: Sequence[str]) -> dict[str, Spelling]:
        """Return the columns' spellings. One that could be read in two ways, or in none, is an error."""
        with self._lock, self._attribute_errors():
            for name in names:
                guess = self._guesses[name]
                if name in self._stack.suspected_renames:
                    raise DataError(self._stack.suspected_renames[name])
                if guess.ambiguous_value is not None:
                    raise DataError(ambiguous(name, guess, self._stack.batches([name])))
                if guess.is_text and guess.declared not in (None, TEXT):
                    raise DataError(mixed(self.label, name, guess))
            return {name: self._guesses[name].spelling for name in names}

    def _infer_types(self, names: Collection[str], hint: TextBatch | None = None) -> None:
        """Find the true types of these columns. `hint` is a batch that is known to matter."""
        with self._lock, self._attribute_errors():
            names = [name for name in names if name not in self._final]
            if hint is not None:
                self._learn(hint.cells, [name for name in names if hint.cells[name].dtype == TEXT])
            pending = names
            if size := self._bytes_for_workers():
                pending, guesses = [], {name: self._guesses[name] for name in names}
                self._guesses |= learn_in_parts(
                    guesses, lambda start: workers.over_spans(size, partial(self._work, TextSource._learned, (start,)))
                )
            while pending := [name for name in pending if not self._guesses[name].is_text]:
                before = {name: (self._guesses[name].spelling, self._guesses[name].alternative) for name in pending}
                for batch in self._stack.batches(list(dict.fromkeys([*pending, *self._reject_columns]))):
                    self._learn(batch.cells, pending)
                # A spelling taken up midway has not been held against the rows before.
                after = {name: (self._guesses[name].spelling, self._guesses[name].alternative) for name in pending}
                pending = [name for name in pending if after[name] not in (before[name], (before[name][0], None))]
            for name in (name for name in names if self._guesses[name].is_text):
                self._try_own_conventions(name)
            self._final.update(names)
            self.columns = self._types()

    def _learned(self, start: Mapping[str, TypeGuess]) -> dict[str, TypeGuess]:
        """Return the true types of a range."""
        self._guesses, self._final = {**self._guesses, **start}, set()
        self._infer_types(list(start))
        return {name: self._guesses[name] for name in start}

    def _different_cells(self, name: str, limit: int | None) -> pl.Series:
        alike = (other for other, dtype in self.columns.items() if dtype == self.columns[name])
        return self._ahead.cells(name, limit, alike, partial(self._different_cells_of, limit))

    def _different_cells_of(self, limit: int | None, names: Sequence[str]) -> list[pl.Series]:
        if size := self._bytes_for_workers():
            work = partial(self._work, TextSource._different_cells_of, (limit, names))
            return different_cells_of(workers.over_spans(size, work), len(names), limit)
        return different_cells_of((batch.cells for batch in self._stack.batches(names)), len(names), limit)

    def _learn(self, cells: pl.DataFrame, names: Sequence[str]) -> None:
        if self._reject_columns:
            cells = cells.filter(self._inference_mask(cells))
        for name in names:
            self._guesses[name] = self._guesses[name].learn(unnamed_column(cells, name))

    def _inference_mask(self, cells: pl.DataFrame) -> pl.Series:
        """Return a mask of the rows that count for inference, which those sure to be rejected do not."""
        masks = (
            self._guesses[name].unreadable(unnamed_column(cells, name), exactly=True) for name in self._reject_columns
        )
        return ~reduce(or_, masks)

    def _types(self) -> Columns:
        return {
            name: (name not in self._options.codes and guess.declared) or self._guessed_type(name, guess.spelling)
            for name, guess in self._guesses.items()
        }

    def _guessed_type(self, name: str, spelling: Spelling) -> pl.DataType:
        if spelling.dtype not in (TEXT, FLOAT):
            return spelling.dtype
        if (name, spelling) not in self._known_types:
            batches = partial(self._stack.batches, [name])
            sample, marks = unnamed_column(self._sample, name), self._stack.ambiguous_marks
            written = WrittenColumn(
                name, sample, batches, self._options, marks, spelling, partial(self._different_cells, name)
            )
            self._known_types[name, spelling] = written_type(spelling.dtype, written)
        return self._known_types[name, spelling]

    @contextmanager
    def _attribute_errors(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:  # which may have named one of its ranges
            raise SourceError(self, str(error)) from error


def _typed(spellings: Mapping[str, Spelling], batch: TextBatch) -> tuple[TextBatch, pl.DataFrame, Mismatches]:
    columns, mismatches = [], {}
    for name, spelling in spellings.items():
        cells = unnamed_column(batch.cells, name)
        values, mask = spelling.read(cells) if cells.dtype == TEXT else (cells, None)
        columns.append(values.alias(name))
        if mask is not None:
            mismatches[name] = mask
    return batch, make_frame(columns, batch.cells.height), mismatches
