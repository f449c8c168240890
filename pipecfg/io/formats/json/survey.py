"""One strict pass over JSON files, after which Polars' lenient reader can be trusted with them.

Left to itself, that reader drops late and repeated keys, and turns values of another kind into null.
"""

import json
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.files import File
from pipecfg.io.formats.json.blocks import Block, JsonFile
from pipecfg.io.formats.json.shapes import Shape
from pipecfg.io.formats.json.values import Broken, parse, rows_of
from pipecfg.io.inference import lines
from pipecfg.io.parallel import map_ahead
from pipecfg.io.read_options import ReadOptions

FIRST_LINES = 50  # of a block, which are parsed before the pattern is made anew for the others
MAX_PATTERN = 25_000  # characters; beyond that, parsing is quicker


@dataclass
class Notes:
    """What was found in one block."""

    rows: int = 0
    only_objects: bool = True
    broken: dict[int, str] = field(default_factory=dict)  # the problem, by the line's index


@dataclass(frozen=True)
class Part:
    """The rows of one block, with some of their columns."""

    block: Block
    notes: Notes
    columns: dict[str, pl.Series]

    def lines(self) -> list[tuple[int, dict[str, object]]]:
        """Each row as parsed, with the index of its line."""
        good = ((index, text) for index, text in self.block.lines().iter_rows() if index not in self.notes.broken)
        return [(index, row) for index, text in good for row in rows_of(parse(text))]

    def place(self, row: int) -> str:
        return self.block.place(self.lines()[row][0])


class Survey:
    def __init__(self, files: Sequence[File], options: ReadOptions, head_only: bool) -> None:
        self.shape, self._rejects = Shape(frozenset(options.nulls)), options.rejects
        self.decimals: dict[str, str] = {}  # the mark for a column's numbers, where they are read as text
        self._files = [JsonFile(file, options, head_only) for file in (files[:1] if head_only else files)]
        self._pattern: str | None = None
        self._notes: list[Notes] | None = self._take_notes()
        self._odd_numbers = self.shape.has_odd_numbers()

    def parts(self, names: Sequence[str]) -> Iterator[Part]:
        """Every good row, in the stored types."""
        notes = self._take_notes() if self._notes is None else self._notes
        return map_ahead(partial(self._read, names), zip(self._blocks(), notes, strict=True))

    def spans(self, size: int | None) -> Iterator[tuple[int, "Survey"]]:
        """Each with the place of its file. It has other blocks, so it takes its own notes."""
        for place, file in enumerate(self._files):
            for span in file.spans(size):
                survey = copy(self)
                survey._files, survey._notes = [span], None
                yield place, survey

    def _take_notes(self) -> list[Notes]:
        return [self._inspect(*sifted) for sifted in map_ahead(self._sift, self._blocks())]

    def _blocks(self) -> Iterator[Block]:
        return (block for file in self._files for block in file.blocks())

    def _sift(self, block: Block) -> tuple[Block, int, pl.DataFrame]:
        """The block, the number of its lines, and those that may hold news."""
        found = block.lines()
        for index in found.filter(pl.col("text").str.len_bytes() > lines.MAX_ROW_BYTES)["index"]:
            raise DataError(f"{block.place(index)}: one row is over {lines.MAX_ROW_BYTES >> 20} MB, which is the limit")
        return block, found.height, self._unfamiliar(found)

    def _unfamiliar(self, found: pl.DataFrame) -> pl.DataFrame:
        pattern = self._pattern
        if pattern is None or found.height <= FIRST_LINES:
            return found
        return found.filter(~found["text"].str.contains(pattern))

    def _inspect(self, block: Block, count: int, unfamiliar: pl.DataFrame) -> Notes:
        notes = Notes(rows=count)
        self._learn(block, unfamiliar.head(FIRST_LINES), notes)
        if unfamiliar.height > FIRST_LINES:
            pattern = rf"^[ \t\r]*{self.shape.record_pattern()}[ \t\r]*$"
            self._pattern = pattern if len(pattern) < MAX_PATTERN else None
            self._learn(block, self._unfamiliar(unfamiliar.slice(FIRST_LINES)), notes)
        return notes

    def _learn(self, block: Block, found: pl.DataFrame, notes: Notes) -> None:
        for index, text in found.iter_rows():
            try:
                value = parse(text)
                rows = rows_of(value)
                for row in rows:
                    self.shape.learn(row)
            except (Broken, DataError) as error:
                problem = f"{block.place(index)}: {error}"
                if not (self._rejects and isinstance(error, Broken)):
                    raise DataError(problem) from None
                notes.broken[index], value, rows = problem, None, []
            notes.rows += len(rows) - 1
            notes.only_objects &= isinstance(value, dict)

    def _read(self, names: Sequence[str], surveyed: tuple[Block, Notes]) -> Part:
        part, shapes = Part(*surveyed, {}), {name: self.shape.fields[name] for name in names}
        schema = {name: shape.stored_type() for name, shape in shapes.items()}
        if not (names and part.notes.rows):
            return Part(*surveyed, {name: pl.Series(dtype=dtype) for name, dtype in schema.items()})
        text = part.block.text
        if self._odd_numbers or not part.notes.only_objects or not all(each.is_plain() for each in shapes.values()):
            rows = [row for _, row in part.lines()]
            columns = [shapes[n].conformed([row.get(n) for row in rows], self.decimals.get(n, ".")) for n in names]
            conformed = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
            text = "\n".join(map(json.dumps, conformed)).encode()
        return Part(*surveyed, {column.name: column.alias("") for column in pl.read_ndjson(text, schema=schema)})
