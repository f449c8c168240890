"""JSON files as a source of typed rows. Strings, at any depth, are typed by the code that types a CSV file's cells."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import polars as pl
from polars.io.plugins import register_io_source

from pipecfg.errors import DataError, UsageError
from pipecfg.io.files import File, head_only
from pipecfg.io.formats.json.nesting import fields_of, items_of, with_fields, with_items
from pipecfg.io.formats.json.shapes import Kind, Shape
from pipecfg.io.formats.json.survey import Part, Survey
from pipecfg.io.formats.json.values import spelled
from pipecfg.io.inference import messages
from pipecfg.io.inference.guess import Guess, typed_values
from pipecfg.io.inference.sheets import Batch
from pipecfg.io.inference.source import NO_COLUMN, Batches, Rejected, TextRows, narrowed
from pipecfg.io.inference.spellings import NoValues, Text
from pipecfg.io.read_options import ReadOptions
from pipecfg.io.scan_cancellation import stoppable
from pipecfg.tables.columns import EMPTY, FLOAT, TEXT, find_column, parse_type
from pipecfg.tables.source_sink import Piece, Source, SourceError

Path = tuple[str | None, ...]  # a column, then a key for each record and None for each list on the way in


class JsonSource(Source):
    """Any row may bring a new key, so the files are surveyed to their end, and no type is a guess.

    For the checker, large files are surveyed only at their head, and the source is then `partial`.
    """

    def __init__(self, label: str, files: Sequence[File], options: ReadOptions) -> None:
        self.label, self._files, self._options = label, list(files), options
        self.partial = head_only(files)
        self._survey = Survey(files, options, self.partial)
        self._shapes = shapes = self._survey.shape.fields
        keys = dict.fromkeys(key for file in files for key in file.partition if key not in shapes)
        constants = {key: pl.Series([file.partition.get(key) for file in files], dtype=TEXT) for key in keys}
        if options.source in (*shapes, *constants):
            raise UsageError(
                f"there is a column '{options.source}' already; give `source` another name", options.source
            )
        if self.partial or not shapes:  # no row has said which columns there are, or not all of them
            known = {name.casefold() for name in (*shapes, *constants)}
            shapes |= {name: Shape(frozenset()) for name, _ in options.types if name.casefold() not in known}
        declared = {find_column(name, [*shapes, *constants]): parse_type(kind) for name, kind in options.types}
        self._constants = {key: self._constant(key, each, declared.pop(key, None)) for key, each in constants.items()}
        if options.source is not None:
            self._constants[options.source] = pl.Series([file.label for file in files])
        self._guesses: dict[Path, Guess] = {}
        for name, shape in shapes.items():
            if name in declared:
                self._declare(name, shape, declared[name])
            else:
                self._guesses |= dict.fromkeys(_strings(shape, (name,)), _dates_or_text(options))
        self._settle()
        # These columns decide which rows there are, so every query uses them.
        self._gates = [name for name in declared if options.rejects and (name,) in self._guesses]
        self.columns = {name: declared.get(name) or self._type(shape, (name,)) for name, shape in shapes.items()}
        self.columns |= {name: each.dtype for name, each in self._constants.items()}
        self._used: set[str] = set()  # by queries since the last `finish`
        self._inspected: set[str] = set()  # read to the end without a fault

    def scan(self) -> pl.LazyFrame:
        schema = {NO_COLUMN: EMPTY, **self.columns}
        rows = stoppable(self._produce)
        return register_io_source(rows, schema=schema, is_pure=True, explain_name=self.label).drop(NO_COLUMN)

    def pieces(self, names: Sequence[str], size: int | None) -> list[Piece] | None:
        return [partial(span._rows, names) for span in self._spans(size)]

    def _spans(self, size: int | None) -> Iterator["JsonSource"]:
        for place, survey in self._survey.spans(size):
            span = copy(self)
            span._survey, span._files, span.made_of = survey, [self._files[place]], None
            span._constants = {name: each.slice(place, 1) for name, each in self._constants.items()}
            yield span

    def finish(self) -> None:
        unseen, self._used = self._used - self._inspected, set()
        if names := [name for name in unseen if (name,) in self._guesses and self._guesses[name,].declared is not None]:
            for _ in self._rows(names):
                pass

    def rejected(self) -> Source:
        if not self._options.rejects:
            return super().rejected()
        return Rejected(self, self._rejected_rows, self._rejected_by_file)

    def _rejected_by_file(self) -> list[Batches]:
        return [span._rejected_rows for span in self._spans(None)]

    def _rejected_rows(self) -> Iterator[TextRows]:
        """The rows that `scan` leaves out, as text, each followed by its problem. A broken line is in the latter."""
        for part in self._survey.parts(self._gates):
            found: list[tuple[int, dict[str, object], str]] = []
            if part.notes.broken:
                texts = dict(part.block.lines().iter_rows())
                found += [(i, {}, f"{why}; the line is: {texts[i].strip()}") for i, why in part.notes.broken.items()]
            found += self._misfits(part)
            constants = {name: each.cast(TEXT)[0] for name, each in self._constants_of(part).items()}
            rows: TextRows = []
            for _, row, problem in sorted(found, key=lambda each: each[0]):
                cells = (row.get(name, constants.get(name)) for name in self.columns)
                rows.append(
                    [*(cell if cell is None or type(cell) is str else spelled(cell) for cell in cells), problem]
                )
            yield rows

    def _misfits(self, part: Part) -> list[tuple[int, dict[str, object], str]]:
        names: dict[int, str] = {}
        for name in reversed(self._gates):
            if (mask := self._guesses[name,].spelling.read(part.columns[name].cast(TEXT))[1]) is not None:
                names |= dict.fromkeys(mask.arg_true(), name)
        lines = part.lines() if names else []
        cells = pl.DataFrame({name: part.columns[name].cast(TEXT) for name in self._gates})
        batch = Batch(cells, lambda row: part.block.place(lines[row][0]))
        return [(*lines[row], messages.misfit(n, self.columns[n], batch, row)) for row, n in sorted(names.items())]

    def _produce(
        self, asked: list[str] | None, keep: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        asked = [NO_COLUMN, *self.columns] if asked is None else asked
        self._used.update(asked)
        yield from narrowed(self._rows(asked), keep, limit)

    def _rows(self, asked: Sequence[str]) -> Iterator[pl.DataFrame]:
        names = [name for name in dict.fromkeys([*asked, *self._gates]) if name in self._shapes]
        try:
            self._refuse_unclear(names)
            for part in self._survey.parts(names):
                constants = {NO_COLUMN: pl.Series([None]), **self._constants_of(part)}
                columns = {name: each.new_from_index(0, part.notes.rows) for name, each in constants.items()}
                good = pl.Series([True]).new_from_index(0, part.notes.rows)
                for name, stored in part.columns.items():
                    columns[name], misfits = self._typed(self._shapes[name], (name,), stored)
                    if misfits is not None and name in self._gates:
                        good &= ~misfits
                    elif misfits is not None:
                        batch = Batch(stored.cast(TEXT).to_frame(name), part.place)
                        raise DataError(messages.misfit(name, self.columns[name], batch, misfits.arg_true()[0]))
                rows = pl.DataFrame({name: columns[name] for name in asked}, height=part.notes.rows)
                yield rows.filter(good) if self._gates else rows
        except DataError as error:
            raise SourceError(self, str(error)) from error
        self._inspected.update(names)

    def _typed(self, shape: Shape, path: Path, stored: pl.Series) -> tuple[pl.Series, pl.Series | None]:
        """The values, and a mask of those that do not fit a declared type, if any."""
        if path in self._guesses:
            guess = self._guesses[path]
            values, misfits = guess.spelling.read(stored.cast(TEXT))
            return values.cast(guess.declared or values.dtype), misfits
        if (dtype := self._type(shape, path)) == stored.dtype:
            return stored, None
        if item := shape.listed:
            return with_items(stored, lambda items: self._typed(item, (*path, None), items)[0]), None
        if shape.is_record:
            typed = {k: self._typed(shape.fields[k], (*path, k), v)[0] for k, v in fields_of(stored).items()}
            return with_fields(stored, typed), None
        return stored.cast(dtype), None

    def _type(self, shape: Shape, path: Path) -> pl.DataType:
        if shape.listed:
            return pl.List(self._type(shape.listed, (*path, None)))
        if shape.is_record:
            return pl.Struct({key: self._type(field, (*path, key)) for key, field in shape.fields.items()})
        return self._guesses[path].spelling.dtype if path in self._guesses else shape.scalar_type

    def _declare(self, name: str, shape: Shape, dtype: pl.DataType) -> None:
        if dtype == shape.scalar_type and not shape.kinds & {Kind.LIST, Kind.RECORD}:
            return
        shape.as_text = shape.scalar_type in (FLOAT, TEXT)  # which keeps the digits as they are spelled
        options = self._options if Kind.STRING in shape.kinds else replace(self._options, decimal=".")
        self._guesses[name,] = Guess.start(options, ",", dtype)
        if dtype.is_numeric() and options.decimal:
            self._survey.decimals[name] = options.decimal

    def _settle(self) -> None:
        """Learn every string that may be something else. A spelling taken up midway is held against all rows again."""
        pending = list(self._guesses)
        while pending := [path for path in pending if not self._guesses[path].is_text]:
            before: dict[Path, Guess] = {}
            for part in self._survey.parts(list(dict.fromkeys(str(path[0]) for path in pending))):
                for path in pending:
                    self._guesses[path] = self._guesses[path].learn(_cells(part, path))
                    before.setdefault(path, self._guesses[path])
                if all(self._guesses[path].is_text for path in pending):
                    return
            pending = [path for path, guess in before.items() if not _still_holds(guess, self._guesses[path])]

    def _refuse_unclear(self, names: Sequence[str]) -> None:
        for path, guess in self._guesses.items():
            name = ".".join(key for key in path if key is not None)
            if guess.clash is not None and path[0] in names:
                batches = map(partial(_batch, name, path), self._survey.parts([str(path[0])]))
                raise DataError(messages.ambiguous(name, guess, batches))
            if guess.is_text and guess.declared not in (None, TEXT) and path[0] in names:
                raise DataError(messages.mixed(self.label, name, guess))

    def _constant(self, name: str, texts: pl.Series, dtype: pl.DataType | None) -> pl.Series:
        """A partition's value for each file."""
        if dtype is None:
            return typed_values(texts)
        values, misfits = Guess.start(self._options, "", dtype).learn(texts).spelling.read(texts)
        if misfits is not None:
            batch = Batch(texts.to_frame(name), lambda row: self._files[row].label)
            raise DataError(messages.misfit(name, dtype, batch, misfits.arg_true()[0]))
        return values

    def _constants_of(self, part: Part) -> dict[str, pl.Series]:
        return {name: each.slice(self._files.index(part.block.file), 1) for name, each in self._constants.items()}


def _dates_or_text(options: ReadOptions) -> Guess:
    """JSON tells "1" from 1 and "true" from true, but has no dates."""
    dates = tuple(each for each in Guess.start(options).allowed if each.dtype.is_temporal())
    return Guess((NoValues(TEXT), *dates, Text()), dates)


def _still_holds(before: Guess, after: Guess) -> bool:
    return after.spelling == before.spelling and after.rival in (before.rival, None)


def _strings(shape: Shape, path: Path) -> Iterator[Path]:
    if shape.listed:
        yield from _strings(shape.listed, (*path, None))
    elif shape.is_record:
        for key, field in shape.fields.items():
            yield from _strings(field, (*path, key))
    elif shape.kinds == {Kind.STRING}:
        yield path


def _cells(part: Part, path: Path) -> pl.Series:
    values = part.columns[str(path[0])]
    for key in path[1:]:
        values = items_of(values) if key is None else fields_of(values)[key]
    return values.cast(TEXT)


def _batch(name: str, path: Path, part: Part) -> Batch:
    return Batch(
        _cells(part, path).to_frame(name), lambda row: part.block.file.label if None in path else part.place(row)
    )
