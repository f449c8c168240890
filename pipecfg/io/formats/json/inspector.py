"""Validates JSON files and infers their shape in one strict pass, after which Polars can be trusted to read them.

Left to itself, that reader drops late and repeated keys, and turns values of another kind into null.
"""

import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import partial

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io import workers
from pipecfg.io.files import File
from pipecfg.io.formats.json.blocks import JsonBlock, JsonFile
from pipecfg.io.formats.json.parser import InvalidJson, parse, rows_of
from pipecfg.io.formats.json.shapes import JsonShape
from pipecfg.io.inference import lines
from pipecfg.io.parallel import map_ahead
from pipecfg.io.read_options import ReadOptions
from pipecfg.tables.source_sink import Work

FIRST_LINES = 50  # of a block, which are parsed before the pattern is made anew for the others
MAX_COMPARED_KEYS = 500  # beyond that, no file is searched for renamed ones
MAX_PATTERN = 25_000  # characters; beyond that, parsing is quicker


@dataclass
class BlockSummary:
    """The row count and the broken lines of one block."""

    rows: int = 0
    only_objects: bool = True
    renames: Mapping[str, str] = field(default_factory=dict)  # those that apply to some of its keys
    broken: dict[int, str] = field(default_factory=dict)  # the problem, by the line's index


@dataclass(frozen=True)
class ParsedBlock:
    """The rows of one block, with some of their columns."""

    block: JsonBlock
    summary: BlockSummary
    columns: dict[str, pl.Series]

    def lines(self) -> list[tuple[int, dict[str, object]]]:
        """Return each parsed row, after the index of its line."""
        good = ((index, text) for index, text in self.block.lines().iter_rows() if index not in self.summary.broken)
        return [(index, _renamed(row, self.summary.renames)) for index, text in good for row in rows_of(parse(text))]

    def locate(self, row: int) -> str:
        return self.block.locate(self.lines()[row][0])


class JsonInspector:
    def __init__(self, files: Sequence[File], options: ReadOptions, head_only: bool) -> None:
        self.shape, self._rejects = JsonShape(frozenset(options.nulls)), options.rejects
        self.decimals: dict[str, str] = {}  # the mark for a column's numbers, where they are read as text
        self._files = workers.open_each(
            partial(JsonFile, options=options, head_only=head_only), files[:1] if head_only else files
        )
        self._has_several_files, self._notes = len(self._files) > 1, list[str]()
        self._renames = dict(options.rename) if isinstance(options.rename, tuple) else {}
        self.keys: dict[str, set[str]] = {}  # of each file, if there are several
        self._pattern: str | None = None
        self._held: list[JsonBlock] = []  # the only block, if it is a large object, which is costly to find again
        self._summaries: list[BlockSummary] | None = None
        if size := workers.bytes_to_spread(files):
            self._survey(size)
        else:
            self._summaries = self._summarize()
        self._unsupported_numbers = self.shape.has_unsupported_numbers()

    def parts(self, names: Sequence[str]) -> Iterator[ParsedBlock]:
        """Yield the valid rows, block by block, with these columns in their stored types."""
        if self._summaries is None:
            return map_ahead(partial(self._read, names), self._inspected())
        return map_ahead(partial(self._read, names), zip(self._blocks(), self._summaries, strict=True))

    def notes(self) -> list[str]:
        return self._notes or [note for file in self._files for note in file.notes()]

    @property
    def size(self) -> int:
        return sum(file.size for file in self._files)

    def spans(self, size: int | None) -> Iterator[tuple[int, "JsonInspector"]]:
        """Split into ranges, each after the index of its file. A range has other blocks, so it is inspected again."""
        for position, file in enumerate(self._files):
            for span in file.spans(size):
                inspector = copy(self)
                inspector._files, inspector._summaries, inspector._held = [span], None, []
                inspector.keys, inspector._notes = {}, []
                yield position, inspector

    def _survey(self, size: int) -> None:
        """Have the workers inspect the files."""

        def work(span_bytes: int | None) -> list[Work[tuple[JsonShape, dict[str, set[str]], list[str]]]]:
            return [Work(span._surveyed, span.size) for _, span in self.spans(span_bytes)]

        for shape, keys, notes in workers.over_spans(size, work):
            self.shape.merge(shape)
            self._notes += notes
            for label, own in keys.items():
                self.keys.setdefault(label, set()).update(own)

    def _surveyed(self) -> tuple[JsonShape, dict[str, set[str]], list[str]]:
        self.shape = deepcopy(self.shape)  # which the ranges share, and is still empty
        deque(self._inspected(), maxlen=0)
        return self.shape, self.keys, self.notes()

    def _inspected(self) -> Iterator[tuple[JsonBlock, BlockSummary]]:
        for block, count, unmatched in map_ahead(self._prefilter, self._blocks()):
            yield block, self._inspect(block, count, unmatched)

    def _summarize(self) -> list[BlockSummary]:
        summaries = []
        for block, summary in self._inspected():
            summaries.append(summary)
            self._held = [block] if len(summaries) == 1 and block.large_object else []
        return summaries

    def _blocks(self) -> Iterator[JsonBlock]:
        return iter(self._held) if self._held else (block for file in self._files for block in file.blocks())

    def _prefilter(self, block: JsonBlock) -> tuple[JsonBlock, int, pl.DataFrame]:
        """Return the block, its number of lines, and the lines that do not match the known shape."""
        found = block.lines()
        for index in found.filter(pl.col("text").str.len_bytes() > lines.MAX_ROW_BYTES)["index"]:
            raise DataError(
                f"{block.locate(index)}: one row is over {lines.MAX_ROW_BYTES >> 20} MB, which is the limit"
            )
        return block, found.height, self._unmatched(found)

    def _unmatched(self, found: pl.DataFrame) -> pl.DataFrame:
        pattern = self._pattern
        if pattern is None or found.height <= FIRST_LINES:
            return found
        return found.filter(~found["text"].str.contains(pattern))

    def _inspect(self, block: JsonBlock, count: int, unmatched: pl.DataFrame) -> BlockSummary:
        summary = BlockSummary(rows=count)
        self._learn(block, unmatched.head(FIRST_LINES), summary)
        if unmatched.height > FIRST_LINES:
            pattern = rf"^[ \t\r]*{self.shape.record_pattern()}[ \t\r]*$"
            self._pattern = pattern if len(pattern) < MAX_PATTERN else None
            self._learn(block, self._unmatched(unmatched.slice(FIRST_LINES)), summary)
        if self._has_several_files and len(self.shape.fields) <= MAX_COMPARED_KEYS:
            seen = self.keys.setdefault(block.file.label, set())
            seen.update(summary.renames.values())
            seen.update([key for key in self.shape.fields if key not in seen and _may_have(block.text, key)])
        return summary

    def _learn(self, block: JsonBlock, found: pl.DataFrame, summary: BlockSummary) -> None:
        for index, text in found.iter_rows():
            try:
                large = block.large_object
                value = parse(large.skeleton if large else text)
                rows = rows_of(value)
                for row in rows:
                    if renames := {old: new for old, new in self._renames.items() if old in row}:
                        summary.renames = {**summary.renames, **renames}
                    self.shape.learn(_renamed(row, renames))
                for (name, *keys), items in large.lists.items() if large else ():
                    _learn_items(self.shape, [self._renames.get(name, name), *keys], items)
            except (InvalidJson, DataError) as error:
                problem = f"{block.locate(index)}: {error}"
                if not (self._rejects and isinstance(error, InvalidJson)):
                    raise DataError(problem) from None
                summary.broken[index], value, rows = problem, None, []
            summary.rows += len(rows) - 1
            summary.only_objects &= isinstance(value, dict)

    def _read(self, names: Sequence[str], inspected: tuple[JsonBlock, BlockSummary]) -> ParsedBlock:
        part, shapes = ParsedBlock(*inspected, {}), {name: self.shape.fields[name] for name in names}
        schema = {name: shape.stored_type() for name, shape in shapes.items()}
        if not (names and part.summary.rows):
            return ParsedBlock(*inspected, {name: pl.Series(dtype=dtype) for name, dtype in schema.items()})
        text = part.block.text
        if (
            self._unsupported_numbers
            or not part.summary.only_objects
            or part.summary.renames
            or not all(each.is_plain() for each in shapes.values())
        ):
            rows = [row for _, row in part.lines()]
            columns = [shapes[n].normalize([row.get(n) for row in rows], self.decimals.get(n, ".")) for n in names]
            normalized = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
            text = "\n".join(map(json.dumps, normalized)).encode()
        elif large := part.block.large_object:
            return ParsedBlock(*inspected, large.read(schema))
        return ParsedBlock(
            *inspected, {column.name: column.alias("") for column in pl.read_ndjson(text, schema=schema)}
        )


def _learn_items(shape: JsonShape, keys: list[str], items: pl.Series) -> None:
    """Learn the items of the list that the keys lead to. As with rows, most only have to match a pattern."""
    for key in keys:
        shape = shape.fields[key]
    assert shape.item
    for text in items.head(FIRST_LINES):
        shape.item.learn(parse(text))
    pattern, others = f"^{shape.item.pattern()}$", items.slice(FIRST_LINES)
    for text in others.filter(~others.str.contains(pattern)) if len(pattern) < MAX_PATTERN else others:
        shape.item.learn(parse(text))


def _renamed(row: dict[str, object], renames: Mapping[str, str]) -> dict[str, object]:
    if not renames:
        return row
    renamed = {renames.get(key, key): value for key, value in row.items()}
    if len(renamed) < len(row):
        raise DataError("`rename` would give this object one key twice")
    return renamed


def _may_have(text: bytes, key: str) -> bool:
    return any(json.dumps(key, ensure_ascii=escaped).encode() in text for escaped in (False, True))
