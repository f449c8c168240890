"""Infers the type of the JSON values at one path from their kinds and keys."""

import json
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.formats.json.parser import MAX_DEPTH, TOO_DEEP, NumberText, to_json_text
from pipecfg.io.inference.numbers import round_trips
from pipecfg.io.inference.sheets import MAX_COLUMNS
from pipecfg.tables.columns import BOOLEAN, EMPTY, FLOAT, INTEGER, TEXT

_FLOAT_DIGITS = 17  # programs print a float with up to this many


class ValueKind(Enum):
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
_GAP = r"[ \t\r]*"
_HEX = "[0-9a-fA-F]"
_ESCAPE = rf'\\["\\/bfnrt]|\\u(?:[0-9a-cefA-CEF]{_HEX}|[dD][0-7]|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]){_HEX}{{2}}'
_FRACTIONS = "|".join(rf"[1-9][0-9]{{{n - 1}}}\.[0-9]{{1,{_FLOAT_DIGITS - n}}}" for n in range(1, 11))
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
        for key, field in later.fields.items():
            (self.fields.get(key) or self._new_field(key)).merge(field)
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
            each.has_unsupported_numbers() for each in inner
        )

    def normalize(self, values: list[Any], decimal: str = ".") -> list[Any]:
        """Convert the values to the stored type. A number among strings gets their `decimal` mark."""
        if self._nulls:
            values = [None if self._is_null(value) else value for value in values]
        present = [value for value in values if value is not None]
        changed: Iterator[Any]
        if self.is_record:
            columns = [field.normalize([each.get(key) for each in present]) for key, field in self.fields.items()]
            changed = (dict(zip(self.fields, row, strict=True)) for row in zip(*columns, strict=True))
        elif self.item_shape:
            items = iter(self.item_shape.normalize([item for each in present for item in each]))
            changed = ([next(items) for _ in each] for each in present)
        elif self.kinds & {ValueKind.LIST, ValueKind.RECORD}:
            changed = map(to_json_text, present)
        elif (dtype := self.stored_type()) == TEXT:
            changed = (each if type(each) is str else to_json_text(each).replace(".", decimal) for each in present)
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
    return "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", each) for each in sorted(spellings))
