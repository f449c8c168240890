"""Validates JSON files and infers their shape in one strict pass, after which Polars can be trusted to read them.

Left to itself, that reader drops late and repeated keys, and turns values of another kind into null.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

import polars as pl

from pipecfg.column import BOOLEAN, EMPTY, FLOAT, INTEGER, TEXT
from pipecfg.errors import DataError
from pipecfg.formats.inference import encoding
from pipecfg.formats.inference.numbers import round_trips
from pipecfg.formats.inference.sheets import MAX_COLUMNS
from pipecfg.formats.json.blocks import JsonBlock, JsonFile
from pipecfg.formats.json.parser import MAX_DEPTH, TOO_DEEP, InvalidJson, NumberText, parse, rows_of, to_json_text
from pipecfg.formats.options import ReadOptions
from pipecfg.formats.scans import map_ahead
from pipecfg.scanner import CellFormat, Kind, Outline, scan_json
from pipecfg.storage import workers
from pipecfg.storage.files import File
from pipecfg.tables.source_sink import Work

_FLOAT_DIGITS = 17  # programs print a float with up to this many

_GAP = r"[ \t\r]*"
_HEX = "[0-9a-fA-F]"
_ESCAPE = rf'\\["\\/bfnrt]|\\u(?:[0-9a-cefA-CEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}'
_FRACTIONS = "|".join(rf"[1-9][0-9]{{{n - 1}}}\.[0-9]{{1,{_FLOAT_DIGITS - n}}}" for n in range(1, 11))

FIRST_LINES = 50  # of a block, which are parsed before the pattern is made anew for the others
MAX_COMPARED_KEYS = 500  # beyond that, no file is searched for renamed ones
MAX_SCANNED_KEYS = 1000  # the scanner looks for a key among all the others
MAX_PATTERN = 25_000  # characters; beyond that, parsing is quicker


class ValueKind(Enum):
    """The scanner knows these by their order."""

    BOOLEAN = auto()
    INTEGER = auto()
    WIDE_INTEGER = auto()  # within 64 bits, but a float would change it
    FLOAT = auto()
    NOT_FINITE = auto()  # NaN and Infinity, which Python writes
    LONG_NUMBER = auto()  # only text holds its digits
    STRING = auto()
    LIST = auto()
    RECORD = auto()


_KINDS = {bool: ValueKind.BOOLEAN, str: ValueKind.STRING, list: ValueKind.LIST, dict: ValueKind.RECORD}
_TYPES = [
    (set(), EMPTY),
    ({ValueKind.BOOLEAN}, BOOLEAN),
    ({ValueKind.INTEGER, ValueKind.WIDE_INTEGER}, INTEGER),
    ({ValueKind.INTEGER, ValueKind.FLOAT, ValueKind.NOT_FINITE}, FLOAT),
]
_FORMATS = {
    TEXT: CellFormat(),
    INTEGER: CellFormat(Kind.INTEGER),
    FLOAT: CellFormat(Kind.FLOAT, "."),
    BOOLEAN: CellFormat(Kind.BOOLEAN),
}
_PATTERNS = {
    ValueKind.BOOLEAN: "true|false",
    ValueKind.INTEGER: "0|-?[1-9][0-9]{0,14}",
    ValueKind.WIDE_INTEGER: "-?[1-9][0-9]{0,17}|-?[1-8][0-9]{18}",
    ValueKind.FLOAT: rf"-?(?:0\.0{{0,4}}[0-9]{{1,{_FLOAT_DIGITS}}}|{_FRACTIONS})(?:[eE][-+]?[0-9]{{1,2}})?",
    ValueKind.STRING: rf'"(?:[^"\\\x00-\x1f]|{_ESCAPE})*"',
}


class JsonShape:
    """The kinds and keys of the values seen at one path. `nulls` are the texts that count as null."""

    def __init__(self, nulls: frozenset[str], depth: int = 0, keys: list[str] | None = None) -> None:
        self.kinds: set[ValueKind] = set()
        self.fields: dict[str, JsonShape] = {}
        self.item: JsonShape | None = None
        self.as_text = False  # whatever its kinds
        self._nulls, self._depth, self._keys = nulls, depth, [] if keys is None else keys  # of all paths

    def learn(self, value: Any) -> None:
        if value is None or (self._nulls and self._is_null(value)):
            return
        self.kinds.add(_KINDS.get(type(value)) or _kind_of_number(value))
        if type(value) is dict:
            for key, inner in value.items():
                (self.fields.get(key) or self._new_field(key)).learn(inner)
        elif type(value) is list:
            self.item = self.item or self._inner()
            for inner in value:
                self.item.learn(inner)

    def merge(self, later: "JsonShape") -> None:
        """Learn what has been seen at the same path in later values."""
        self.kinds |= later.kinds
        for key, shape in later.fields.items():
            (self.fields.get(key) or self._new_field(key)).merge(shape)
        if later.item:
            self.item = self.item or self._inner()
            self.item.merge(later.item)

    @property
    def is_record(self) -> bool:
        return self.kinds == {ValueKind.RECORD} and bool(self.fields) and not self.as_text

    @property
    def item_shape(self) -> "JsonShape | None":
        """Return the shape of the items, if every value is a list."""
        return self.item if self.kinds == {ValueKind.LIST} and not self.as_text else None

    @property
    def scalar_type(self) -> pl.DataType:
        return next((dtype for kinds, dtype in _TYPES if self.kinds <= kinds and not self.as_text), TEXT)

    def stored_type(self) -> pl.DataType:
        """Return the type in which Polars reads the values after `normalize`."""
        if self.is_record:
            return pl.Struct({key: field.stored_type() for key, field in self.fields.items()})
        if self.item_shape:
            return pl.List(self.item_shape.stored_type())
        return TEXT if ValueKind.NOT_FINITE in self.kinds else self.scalar_type

    def is_plain(self) -> bool:
        """Return whether Polars reads every value correctly without `normalize`."""
        if self.is_record:
            return all(field.is_plain() for field in self.fields.values())
        if self.item_shape:
            return self.item_shape.is_plain()
        return not self._nulls and (self.stored_type() != TEXT or self.kinds <= {ValueKind.STRING})

    def has_unsupported_numbers(self) -> bool:
        """Return whether there are numbers on which Polars fails even when it is asked for other columns."""
        inner = [*self.fields.values(), *([self.item] if self.item else [])]
        return bool(self.kinds & {ValueKind.NOT_FINITE, ValueKind.LONG_NUMBER}) or any(
            shape.has_unsupported_numbers() for shape in inner
        )

    def normalize(self, values: list[Any], decimal: str = ".") -> list[Any]:
        """Convert the values to the stored type. A number among strings gets their `decimal` mark."""
        if self._nulls:
            values = [None if self._is_null(value) else value for value in values]
        present = [value for value in values if value is not None]
        changed: Iterator[Any]
        if self.is_record:
            columns = [field.normalize([record.get(key) for record in present]) for key, field in self.fields.items()]
            changed = (dict(zip(self.fields, row, strict=True)) for row in zip(*columns, strict=True))
        elif self.item_shape:
            items = iter(self.item_shape.normalize([item for listed in present for item in listed]))
            changed = ([next(items) for _ in listed] for listed in present)
        elif self.kinds & {ValueKind.LIST, ValueKind.RECORD}:
            changed = map(to_json_text, present)
        elif (dtype := self.stored_type()) == TEXT:
            changed = (value if type(value) is str else to_json_text(value).replace(".", decimal) for value in present)
        else:
            changed = map(dtype.to_python(), present)
        return [None if value is None else next(changed) for value in values]

    def pattern(self) -> str:
        """Return a regular expression for valid JSON that repeats no key and would not change this shape."""
        forms = ["null", *(form for kind, form in _PATTERNS.items() if kind in self.kinds)]
        if self.item:  # each item would need the pattern twice, which doubles it with each level
            item = self.item.pattern() if self._depth < 4 else "null"
            forms.append(rf"\[{_GAP}(?:{item}(?:,{item})*)?\]")
        if ValueKind.RECORD in self.kinds:
            forms.append(self.record_pattern())
        return f"{_GAP}(?:{'|'.join(forms)}){_GAP}"

    def record_pattern(self) -> str:
        members = [f"{_GAP}(?:{_key_pattern(key)}){_GAP}:{field.pattern()}" for key, field in self.fields.items()]
        listing = "".join([*members[:1], *(f"(?:,{member})?" for member in members[1:])])
        return rf"\{{(?:{listing}|{_GAP})\}}"

    def outline(self, key: str = "") -> Outline:
        """Return what `pattern` says, for the scanner."""
        fields = tuple(field.outline(name) for name, field in self.fields.items())
        kinds = sum(1 << kind.value - 1 for kind in self.kinds)
        return Outline(key, kinds, fields, self.item.outline() if self.item else None)

    def _is_null(self, value: Any) -> bool:
        return isinstance(value, str) and value.strip() in self._nulls

    def _new_field(self, key: str) -> "JsonShape":
        self._keys.append(key)
        if len(self._keys) > MAX_COLUMNS:
            raise DataError(f"there are over {MAX_COLUMNS:,} different keys, which is the limit for columns")
        return self.fields.setdefault(key, self._inner())

    def _inner(self) -> "JsonShape":
        if self._depth >= MAX_DEPTH:
            raise DataError(TOO_DEEP)
        return JsonShape(self._nulls, self._depth + 1, self._keys)


def _kind_of_number(text: NumberText) -> ValueKind:
    if text.lstrip("-").isdigit():
        if len(text) > 20 or not -(2**63) <= int(text) < 2**63:
            return ValueKind.LONG_NUMBER
        return ValueKind.INTEGER if float(text) == int(text) else ValueKind.WIDE_INTEGER
    if text[-1].isalpha():
        return ValueKind.NOT_FINITE
    digits, _, exponent = text.lower().partition("e")
    usual = len(digits.replace(".", "").strip("-0")) <= _FLOAT_DIGITS and len(exponent.lstrip("+-")) <= 2
    return ValueKind.FLOAT if (usual and len(digits) < 40) or round_trips(text) else ValueKind.LONG_NUMBER


def _key_pattern(key: str) -> str:
    spellings = {json.dumps(key), json.dumps(key, ensure_ascii=False)}
    return "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", spelling) for spelling in sorted(spellings))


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
    def __init__(
        self, files: Sequence[File], options: ReadOptions, head_only: bool, opener: Callable[..., JsonFile] = JsonFile
    ) -> None:
        self.shape, self._rejects = JsonShape(frozenset(options.nulls)), options.rejects
        self.decimals: dict[str, str] = {}  # the mark for a column's numbers, where they are read as text
        self._files = workers.open_each(
            partial(opener, options=options, head_only=head_only), files[:1] if head_only else files
        )
        self._has_several_files, self._notes = len(self._files) > 1, list[str]()
        self._renames = dict(options.rename) if isinstance(options.rename, tuple) else {}
        self.keys: dict[str, set[str]] = {}  # of each file, if there are several
        self._pattern: str | None = None
        self._outline: Outline | None = None
        self._held: list[JsonBlock] = []  # the only block, if it is a large object, which is costly to find again
        self._summaries: list[BlockSummary] | None = None
        if size := workers.bytes_to_spread(files):
            self._survey(size)
        else:
            self._summaries = self._summarize()
        self._unsupported_numbers = self.shape.has_unsupported_numbers()

    def parts(self, names: Sequence[str], dates: Mapping[str, CellFormat] = {}) -> Iterator[ParsedBlock]:
        """Yield the valid rows, block by block, with these columns in their stored types.

        A block may have one of the `dates` typed, if all its strings are plainly in that format.
        """
        read = partial(self._read, names, dates, self._new_outline())
        if self._summaries is None:
            return map_ahead(read, self._inspected())
        return map_ahead(read, zip(self._blocks(), self._summaries, strict=True))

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
        outline = self._outline if len(block.text) <= encoding.MAX_ROW_BYTES else None
        if outline and (scanned := scan_json(block.text, outline)):
            return block, scanned[0], pl.DataFrame()
        found = block.lines()
        if len(long := found.filter(pl.col("text").str.len_bytes() > encoding.MAX_ROW_BYTES)["index"]):
            limit = f"{encoding.MAX_ROW_BYTES >> 20} MB"
            raise DataError(f"{block.locate(long[0])}: one row is over {limit}, which is the limit")
        return block, found.height, self._unmatched(found)

    def _new_outline(self) -> Outline | None:
        return self.shape.outline() if len(self.shape.fields) <= MAX_SCANNED_KEYS and self._keys_are_final() else None

    def _keys_are_final(self) -> bool:
        """Return whether a line with only known keys needs no renaming. It may if `rename` swaps two of them."""
        return self.shape.fields.keys().isdisjoint(self._renames)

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
            self._pattern = pattern if len(pattern) < MAX_PATTERN and self._keys_are_final() else None
            self._outline = self._new_outline()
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

    def _read(
        self,
        names: Sequence[str],
        dates: Mapping[str, CellFormat],
        outline: Outline | None,
        inspected: tuple[JsonBlock, BlockSummary],
    ) -> ParsedBlock:
        columns = self._scan(names, dates, outline, inspected[0]) if outline else {}
        columns |= self._parse([name for name in names if name not in columns], ParsedBlock(*inspected, {}))
        return ParsedBlock(*inspected, {name: columns[name] for name in names})

    def _scan(
        self, names: Sequence[str], dates: Mapping[str, CellFormat], outline: Outline, block: JsonBlock
    ) -> dict[str, pl.Series]:
        """Return those of the columns that the scanner can read."""
        positions = {field.key: position for position, field in enumerate(outline.fields)}
        types = {name: self.shape.fields[name].stored_type() for name in names if self.shape.fields[name].is_plain()}
        formats = {name: dates.get(name) or _FORMATS[dtype] for name, dtype in types.items() if dtype in _FORMATS}
        scanned = formats and scan_json(block.text, outline, [(positions[name], formats[name]) for name in formats])
        if not scanned:
            return {}
        found = {name: values for name, values in zip(formats, scanned[1], strict=True) if values is not None}
        return found | {name: pl.Series(dtype=EMPTY).clear(scanned[0]) for name in types if types[name] == EMPTY}

    def _parse(self, names: Sequence[str], part: ParsedBlock) -> dict[str, pl.Series]:
        shapes = {name: self.shape.fields[name] for name in names}
        schema = {name: shape.stored_type() for name, shape in shapes.items()}
        if not (names and part.summary.rows):
            return {name: pl.Series(dtype=dtype) for name, dtype in schema.items()}
        text = part.block.text
        if (
            self._unsupported_numbers
            or not part.summary.only_objects
            or part.summary.renames
            or not all(shape.is_plain() for shape in shapes.values())
        ):
            rows = [row for _, row in part.lines()]
            columns = [shapes[n].normalize([row.get(n) for row in rows], self.decimals.get(n, ".")) for n in names]
            normalized = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
            text = "\n".join(map(json.dumps, normalized)).encode()
        elif large := part.block.large_object:
            return large.read(schema)
        return {column.name: column.alias("") for column in pl.read_ndjson(text, schema=schema)}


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
