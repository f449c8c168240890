"""JSON files as a source of typed rows. Strings, at any depth, are typed by the code that types a CSV file's cells."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import polars as pl
from polars.io.plugins import register_io_source

from pipecfg.column import EMPTY, FLOAT, TEXT, find_column, parse_type, reading_of, written_of, written_type
from pipecfg.errors import DataError, UsageError
from pipecfg.expressions.coercion import item_type
from pipecfg.formats.inference.by_value import WrittenColumn, different_cells
from pipecfg.formats.inference.guess import (
    TypeGuess,
    ambiguous,
    infer_column,
    learn_in_parts,
    mismatch,
    mixed,
    still_holds,
)
from pipecfg.formats.inference.sheets import TextBatch, suspected_renames
from pipecfg.formats.inference.source import NO_COLUMN
from pipecfg.formats.inference.spellings import NoValues, TextSpelling
from pipecfg.formats.json.blocks import JsonFile
from pipecfg.formats.json.inspector import JsonInspector, JsonShape, ParsedBlock, ValueKind
from pipecfg.formats.json.parser import to_json_text
from pipecfg.formats.options import ReadOptions
from pipecfg.formats.scans import RejectedSource, TextRows, after_query, apply_pushdown, stoppable
from pipecfg.formats.widening import fields_of, items_of, with_fields, with_items
from pipecfg.scanner import CellFormat
from pipecfg.storage import workers
from pipecfg.storage.files import File, head_only
from pipecfg.tables.source_sink import Convention, Piece, PieceRows, Predicate, Source, SourceError, Work

Value = TypeVar("Value")
JsonPath = tuple[str | None, ...]  # a column, then a key for each record and None for each list on the way in

_NO_FIELDS = pl.Struct({})  # of a column that has nothing but {}


class JsonSource(Source):
    """Any row may bring a new key, so the files are inspected to their end, and no type is a guess.

    For the checker, large files are inspected only at their head, and the source is then `partial`.
    """

    def __init__(
        self,
        label: str,
        files: Sequence[File],
        options: ReadOptions,
        opener: Callable[..., JsonFile] = JsonFile,
        untyped: TypeGuess | None = None,
    ) -> None:
        """A format that has no types of its own gives an `opener` for its files, and the first guess for a string."""
        self.label, self._files, self._options = label, list(files), options
        self.partial = head_only(files)
        self._positions = {file.label: position for position, file in enumerate(files)}
        self._inspector = JsonInspector(files, options, self.partial, opener)
        self._shapes = shapes = self._inspector.shape.fields
        headers = {name: [key for key in shapes if key in own] for name, own in self._inspector.keys.items()}
        self._suspected_renames = suspected_renames(list(headers), list(headers.values()), options)
        keys = dict.fromkeys(key for file in files for key in file.partition if key not in shapes)
        constants = {key: pl.Series([file.partition.get(key) for file in files], dtype=TEXT) for key in keys}
        if options.source in (*shapes, *constants):
            raise UsageError(
                f"there is a column '{options.source}' already; give `source` another name", options.source
            )
        if self.partial or not shapes:  # no row has said which columns there are, or not all of them
            known = {name.casefold() for name in (*shapes, *constants)}
            shapes |= {name: JsonShape(frozenset()) for name, _ in options.types if name.casefold() not in known}
        declared = {find_column(name, [*shapes, *constants]): parse_type(kind) for name, kind in options.types}
        self._constants = {key: self._constant(key, cells, declared.pop(key, None)) for key, cells in constants.items()}
        if options.source is not None:
            self._constants[options.source] = pl.Series([file.label for file in files])
        self._guesses: dict[JsonPath, TypeGuess] = {}
        for name, shape in shapes.items():
            if name in declared:
                self._declare(name, shape, declared[name])
            else:
                self._guesses |= {path: _dates_or_text(options, path) for path in _strings(shape, (name,))}
        if untyped:
            self._guesses |= {path: untyped for path in self._guesses if path[0] not in declared}
        if size := workers.bytes_to_spread(files):
            self._guesses = learn_in_parts(
                self._guesses,
                lambda start: workers.over_spans(size, partial(self._work, JsonSource._learned, (start,))),
            )
        else:
            self._infer_types()
        # These columns decide which rows there are, so every query uses them.
        self._reject_columns = [name for name in declared if options.rejects and (name,) in self._guesses]
        self.columns = {name: declared.get(name) or self._type(shape, (name,)) for name, shape in shapes.items()}
        guessed = (name for name in shapes if name not in declared or name in options.codes)
        self.columns |= {name: self._as_written(self.columns[name], (name,)) for name in guessed}
        self.columns |= {name: cells.dtype for name, cells in self._constants.items()}
        self._inspected: set[str] = set()  # read to the end without a fault

    def scan(self) -> pl.LazyFrame:
        schema = {NO_COLUMN: EMPTY, **self.columns}
        used: set[str] = set()
        after_query(partial(self._verify, used))
        rows = stoppable(partial(self._produce, used))
        return register_io_source(rows, schema=schema, is_pure=True, explain_name=self.label).drop(NO_COLUMN)

    def pieces(self, names: Sequence[str], size: int | None, wanted: Predicate = lambda: None) -> list[Piece] | None:
        self._refuse(names)
        return self._work(JsonSource._rows, (names,), size)

    def _work(self, method: Callable[..., Value], arguments: tuple[Any, ...], size: int | None) -> list[Work[Value]]:
        """Return a call of the method for each range."""
        work = []
        for position, inspector in self._inspector.spans(size):
            span, file = copy(self), self._files[position]
            span._inspector, span._files, span._positions, span.made_of = inspector, [file], {file.label: 0}, None
            span._constants = {name: cells.gather(position) for name, cells in self._constants.items()}
            work.append(Work(partial(method, span, *arguments), inspector.size))
        return work

    def _as_written(self, dtype: pl.DataType, path: JsonPath) -> pl.DataType:
        """Return the type with a reading for its text, at any depth."""
        if isinstance(dtype, pl.List):
            return pl.List(self._as_written(item_type(dtype), (*path, None)))
        if isinstance(dtype, pl.Struct):
            fields = pl.Schema(dtype.to_schema()).items()
            return pl.Struct({key: self._as_written(field, (*path, key)) for key, field in fields})
        if dtype != TEXT:
            return dtype
        batches, cells = partial(_batches, self._inspector, path), partial(self._different_cells, path)
        no_sample = pl.Series(dtype=TEXT)
        return written_type(TEXT, WrittenColumn(_name_of(path), no_sample, batches, self._options, ",", None, cells))

    def _different_cells(self, path: JsonPath, limit: int | None) -> pl.Series:
        if size := workers.bytes_to_spread(self._files):
            return different_cells(workers.over_spans(size, partial(self._work, JsonSource._own_cells, (path,))), limit)
        return self._own_cells(path)[:limit]

    def _own_cells(self, path: JsonPath) -> pl.Series:
        return different_cells(_cells(part, path) for part in self._inspector.parts([str(path[0])]))

    def _verify(self, used: set[str]) -> None:
        """Hold the rows that a query did not wait for against their declared types."""
        unseen = used - self._inspected
        if names := [name for name in unseen if (name,) in self._guesses and self._guesses[name,].declared is not None]:
            for _ in self._rows(names):
                pass

    def note(self) -> str | None:
        return "; ".join(self._inspector.notes()[:3]) or None

    def conventions(self) -> dict[str, Convention]:
        shown = {path: guess.convention_shown(pl.Series(dtype=TEXT)) for path, guess in self._guesses.items()}
        found = {_name_of(path): Convention(convention) for path, convention in shown.items()}
        blank = {path[0] for path, guess in self._guesses.items() if isinstance(guess.spelling, NoValues)}
        texts = {name for name, dtype in self.columns.items() if written_of(dtype)} - blank
        texts |= {name for name, cells in self._constants.items() if cells.dtype == TEXT and cells.count()}
        return found | dict.fromkeys(texts, Convention("", is_text=True))

    def why(self, column: str) -> str | None:
        reading = reading_of(self.columns.get(column, EMPTY))
        return reading.odd_cell if reading else None

    def rejected(self) -> Source:
        if not self._options.rejects:
            return super().rejected()
        return RejectedSource(self, self._rejected_rows, self._rejected_by_file)

    def _rejected_by_file(self) -> list[Work[Iterator[TextRows]]]:
        return self._work(JsonSource._rejected_rows, (), None)

    def _rejected_rows(self) -> Iterator[TextRows]:
        """Yield the rows that `scan` leaves out, as text, each with its problem, which quotes a broken line."""
        for part in self._inspector.parts(self._reject_columns):
            found: list[tuple[int, dict[str, object], str]] = []
            if part.summary.broken:
                texts = dict(part.block.lines().iter_rows())
                found += [(i, {}, f"{why}; the line is: {texts[i].strip()}") for i, why in part.summary.broken.items()]
            found += self._mismatches(part)
            constants = {name: cells.cast(TEXT)[0] for name, cells in self._constants_of(part).items()}
            rows: TextRows = []
            for _, row, problem in sorted(found, key=lambda entry: entry[0]):
                cells = (row.get(name, constants.get(name)) for name in self.columns)
                rows.append(
                    [*(cell if cell is None or type(cell) is str else to_json_text(cell) for cell in cells), problem]
                )
            yield rows

    def _mismatches(self, part: ParsedBlock) -> list[tuple[int, dict[str, object], str]]:
        names: dict[int, str] = {}
        for name in reversed(self._reject_columns):
            if (mask := self._guesses[name,].spelling.read(part.columns[name].cast(TEXT))[1]) is not None:
                names |= dict.fromkeys(mask.arg_true(), name)
        lines = part.lines() if names else []
        cells = pl.DataFrame({name: part.columns[name].cast(TEXT) for name in self._reject_columns})
        batch = TextBatch(cells, lambda row: part.block.locate(lines[row][0]))
        return [(*lines[row], mismatch(n, self.columns[n], batch, row)) for row, n in sorted(names.items())]

    def _produce(
        self, used: set[str], asked: list[str] | None, keep: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        asked = [NO_COLUMN, *self.columns] if asked is None else asked
        used.update(asked)
        yield from apply_pushdown(self._rows(asked), keep, limit)

    def _rows(self, asked: Sequence[str]) -> PieceRows:
        names = [name for name in dict.fromkeys([*asked, *self._reject_columns]) if name in self._shapes]
        self._refuse(names)
        try:
            for part in self._inspector.parts(names, self._date_formats((name,) for name in names)):
                constants = {NO_COLUMN: pl.Series([None]), **self._constants_of(part)}
                columns = {name: cells.new_from_index(0, part.summary.rows) for name, cells in constants.items()}
                good = pl.Series([True]).new_from_index(0, part.summary.rows)
                for name, stored in part.columns.items():
                    columns[name], mismatches = self._typed(self._shapes[name], (name,), stored)
                    if mismatches is not None and name in self._reject_columns:
                        good &= ~mismatches
                    elif mismatches is not None:
                        batch = TextBatch(stored.cast(TEXT).to_frame(name), part.locate)
                        raise DataError(mismatch(name, self.columns[name], batch, mismatches.arg_true()[0]))
                rows = pl.DataFrame({name: columns[name] for name in asked}, height=part.summary.rows)
                yield rows.filter(good) if self._reject_columns else rows
        except DataError as error:
            raise SourceError(self, str(error)) from error
        self._inspected.update(names)
        return None

    def _refuse(self, names: Sequence[str]) -> None:
        """Refuse to read columns that could mean two things, or that seem to have another name in some files."""
        try:
            self._refuse_ambiguous([*names, *self._reject_columns])
            if suspected := [name for name in (*names, *self._reject_columns) if name in self._suspected_renames]:
                raise DataError(self._suspected_renames[suspected[0]])
        except DataError as error:
            raise SourceError(self, str(error)) from error

    def _typed(self, shape: JsonShape, path: JsonPath, stored: pl.Series) -> tuple[pl.Series, pl.Series | None]:
        """Return the typed values, and a mask of those that do not fit a declared type, if any."""
        if path in self._guesses and not stored.dtype.is_temporal():
            guess = self._guesses[path]
            values, mismatches = guess.spelling.read(stored.cast(TEXT))
            return values.cast(guess.declared or values.dtype), mismatches
        if (dtype := self._type(shape, path)) == stored.dtype:
            return stored, None
        if item := shape.item_shape:
            return with_items(stored, lambda items: self._typed(item, (*path, None), items)[0]), None
        if shape.is_record:
            typed = {k: self._typed(shape.fields[k], (*path, k), v)[0] for k, v in fields_of(stored).items()}
            return with_fields(stored, typed), None
        if dtype == _NO_FIELDS:  # which Polars has read as text
            return pl.Series([{}, None], dtype=dtype).gather(stored.alias("").is_null().cast(pl.UInt32)), None
        return stored.cast(dtype), None

    def _type(self, shape: JsonShape, path: JsonPath) -> pl.DataType:
        if shape.item_shape:
            return pl.List(self._type(shape.item_shape, (*path, None)))
        if shape.is_record:
            return pl.Struct({key: self._type(field, (*path, key)) for key, field in shape.fields.items()})
        if shape.kinds == {ValueKind.RECORD} and not shape.as_text:
            return _NO_FIELDS
        return self._guesses[path].spelling.dtype if path in self._guesses else shape.scalar_type

    def _declare(self, name: str, shape: JsonShape, dtype: pl.DataType) -> None:
        if dtype == shape.scalar_type and not shape.kinds & {ValueKind.LIST, ValueKind.RECORD}:
            return
        shape.as_text = shape.scalar_type in (FLOAT, TEXT)  # which keeps the digits as they are spelled
        options = self._options if ValueKind.STRING in shape.kinds else replace(self._options, decimal=".")
        self._guesses[name,] = TypeGuess.start(options, ",", dtype, name)
        if dtype.is_numeric() and options.decimal:
            self._inspector.decimals[name] = options.decimal

    def _infer_types(self) -> None:
        """Infer the type of every string that may not be text. If a guess changes midway, check all rows again."""
        pending = list(self._guesses)
        while pending := [path for path in pending if not self._guesses[path].is_text]:
            before: dict[JsonPath, TypeGuess] = {}
            names, dates = list(dict.fromkeys(str(path[0]) for path in pending)), dict[str, CellFormat]()
            for part in self._inspector.parts(names, dates):
                for path in pending:
                    if not part.columns[str(path[0])].dtype.is_temporal():  # or else they fit the guess
                        self._guesses[path] = self._guesses[path].learn(_cells(part, path))
                if not before:
                    before = {path: self._guesses[path] for path in pending}
                    dates |= self._date_formats(pending)
                if all(self._guesses[path].is_text for path in pending):
                    return
            pending = [path for path, guess in before.items() if not still_holds(guess, self._guesses[path])]

    def _date_formats(self, paths: Iterable[JsonPath]) -> dict[str, CellFormat]:
        """Return how the scanner reads the columns that are guessed to be dates or times, in one convention."""
        guesses = {str(path[0]): self._guesses[path] for path in paths if len(path) == 1 and path in self._guesses}
        return {
            name: format
            for name, guess in guesses.items()
            if guess.declared is None and not guess.alternative and guess.spelling.dtype.is_temporal()
            if (format := guess.spelling.cell_format())
        }

    def _learned(self, start: Mapping[JsonPath, TypeGuess]) -> dict[JsonPath, TypeGuess]:
        """Return the true types of a range."""
        self._guesses = dict(start)
        self._infer_types()
        return self._guesses

    def _refuse_ambiguous(self, names: Sequence[str]) -> None:
        for path, guess in self._guesses.items():
            name = _name_of(path)
            if guess.ambiguous_value is not None and path[0] in names:
                raise DataError(ambiguous(name, guess, _batches(self._inspector, path)))
            if guess.is_text and guess.declared not in (None, TEXT) and path[0] in names:
                raise DataError(mixed(self.label, name, guess))

    def _constant(self, name: str, texts: pl.Series, dtype: pl.DataType | None) -> pl.Series:
        """Return a partition column's typed value for each file."""
        if dtype is None:
            return infer_column(texts)
        values, mismatches = TypeGuess.start(self._options, "", dtype).learn(texts).spelling.read(texts)
        if mismatches is not None:
            batch = TextBatch(texts.to_frame(name), lambda row: self._files[row].label)
            raise DataError(mismatch(name, dtype, batch, mismatches.arg_true()[0]))
        return values

    def _constants_of(self, part: ParsedBlock) -> dict[str, pl.Series]:
        return {name: cells.slice(self._positions[part.block.file.label], 1) for name, cells in self._constants.items()}


def _dates_or_text(options: ReadOptions, path: JsonPath) -> TypeGuess:
    """Return a guess between dates and text. JSON tells "1" from 1 and "true" from true, but has no dates."""
    guess = TypeGuess.start(options, ",", name=_name_of(path))
    dates = tuple(spelling for spelling in guess.allowed if spelling.dtype.is_temporal())
    return TypeGuess((NoValues(TEXT), *dates, TextSpelling()), dates, preferred=guess.preferred)


def _name_of(path: JsonPath) -> str:
    return ".".join(key for key in path if key is not None)


def _strings(shape: JsonShape, path: JsonPath) -> Iterator[JsonPath]:
    if shape.item_shape:
        yield from _strings(shape.item_shape, (*path, None))
    elif shape.is_record:
        for key, field in shape.fields.items():
            yield from _strings(field, (*path, key))
    elif shape.kinds == {ValueKind.STRING}:
        yield path


def _cells(part: ParsedBlock, path: JsonPath) -> pl.Series:
    values = part.columns[str(path[0])]
    for key in path[1:]:
        values = items_of(values) if key is None else fields_of(values)[key]
    return values.cast(TEXT)


def _batches(inspector: JsonInspector, path: JsonPath) -> Iterator[TextBatch]:
    return map(partial(_batch, _name_of(path), path), inspector.parts([str(path[0])]))


def _batch(name: str, path: JsonPath, part: ParsedBlock) -> TextBatch:
    return TextBatch(
        _cells(part, path).to_frame(name), lambda row: part.block.file.label if None in path else part.locate(row)
    )
