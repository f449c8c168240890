"""A column's name, type and reading. Polars' data types are the vocabulary, whichever engine computes.

The reading says how a file wrote the values, and so how steps order them and calculate with them. It is a field of
the column's type, so it follows the values through each operation that hands them on, and a computed column has none.
A frame does not hold it: whoever saves rows saves their `saved_readings` too, and reads them back `with_readings`.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, cast

import polars as pl

from pipecfg.errors import UnknownColumn, UsageError

Columns = Mapping[str, pl.DataType]

INTEGER, FLOAT, TEXT, BOOLEAN, DATE = pl.Int64(), pl.Float64(), pl.String(), pl.Boolean(), pl.Date()
TIMESTAMP, TIMESTAMPTZ = pl.Datetime("us"), pl.Datetime("us", "UTC")
EMPTY = pl.Null()  # of a column without values, which fits any type

_BY_NAME: dict[str, pl.DataType] = {
    "integer": INTEGER,
    "float": FLOAT,
    "text": TEXT,
    "boolean": BOOLEAN,
    "date": DATE,
    "timestamp": TIMESTAMP,
    "timestamptz": TIMESTAMPTZ,
}
_AMOUNT = re.compile(r"-?(\D*?) ?[0-9]{1,15}(?:([.,])([0-9]{1,2}))? ?(\D*)")  # with a unit before or after it
MAX_DIGITS = 38
MAX_SAVED_SPELLINGS = 10_000  # a float column with more holds measurements rather than codes


def find_column(name: str, columns: Iterable[str]) -> str:
    """Return the column that `name` means: the exact one, or else the only one that differs just in case."""
    if name in columns:
        return name
    alike = [column for column in columns if column.casefold() == name.casefold()]
    if len(alike) == 1:
        return alike[0]
    if alike:
        raise UsageError(f"column '{name}' could be {' or '.join(map(repr, alike))}; spell it exactly", name)
    raise unknown_column(name, columns)


def unknown_column(name: str, names: Iterable[str], where: str = "") -> UnknownColumn:
    known = list(dict.fromkeys(names))
    listed = ", ".join(known[:12]) + (", …" if len(known) > 12 else "")
    return UnknownColumn(f"unknown column '{name}'{where} (there are: {listed or 'none'})", name, known)


def only(rows: pl.LazyFrame, names: Sequence[str]) -> pl.LazyFrame:
    """Select columns by names that may look like patterns."""
    places = {name: place for place, name in enumerate(rows.collect_schema().names())}
    return rows.select(pl.nth(places[name]) for name in names)


def deduplicate_names(names: Sequence[str], start: int = 1) -> list[str]:
    """Add a number to each repeated name, counting from `start`.

    >>> deduplicate_names(["a", "a", "a_1", "a"])
    ['a', 'a_2', 'a_1', 'a_3']
    >>> deduplicate_names(["id", "id", "id_2"], start=2)
    ['id', 'id_3', 'id_2']
    """
    unique, taken = dict[str, None](), set(names)
    for name in names:
        new, number = name, start
        while new in unique or (new != name and new in taken):
            new, number = f"{name}_{number}", number + 1
        unique[new] = None
    return list(unique)


def parse_type(name: str) -> pl.DataType:
    """
    >>> parse_type("decimal(10, 2)")
    Decimal(precision=10, scale=2)
    """
    if digits := re.fullmatch(r"decimal\s*\(\s*(\d+)\s*,\s*(\d+)\s*\)", name.strip().lower()):
        precision, scale = map(int, digits.groups())
        if not max(scale, 1) <= precision <= MAX_DIGITS:
            raise UsageError(f"in decimal(p,s), p is 1 to {MAX_DIGITS} and s is at most p", name)
        return pl.Decimal(precision, scale)
    if known := _BY_NAME.get(name.strip().lower()):
        return known
    names = [*_BY_NAME, "decimal(p,s)"]
    raise UsageError(f"unknown type '{name}' (there are: {', '.join(names)})", name, _BY_NAME)


def type_name(dtype: pl.DataType) -> str:
    """Return the type's name as users know it."""
    if isinstance(dtype, pl.Decimal):
        return f"decimal({dtype.precision},{dtype.scale})"
    if isinstance(dtype, pl.List | pl.Array):
        return f"list of {type_name(dtype.inner)}"  # type: ignore[arg-type]
    if dtype.is_numeric():
        return "integer" if dtype.is_integer() else "float"
    if zone_of(dtype):
        return "timestamptz"
    names = {
        "String": "text",
        "Enum": "text",
        "Datetime": "timestamp",
        "Duration": "interval",
        "Struct": "record",
        "Null": "empty",
    }
    kind = dtype.base_type().__name__
    return names.get(kind, kind.lower())


def zone_of(dtype: pl.DataType) -> str | None:
    return dtype.time_zone if isinstance(dtype, pl.Datetime) else None


def in_zone(clock: pl.Expr, zone: str) -> pl.Expr:
    """Return the instants at which a zone's clocks show these times; the later one, where they skip or repeat it."""
    if zone == "UTC":
        return clock.dt.replace_time_zone(zone)
    same, day_before = (
        time.dt.replace_time_zone(zone, ambiguous="latest", non_existent="null")
        for time in (clock, clock.dt.offset_by("-1d"))
    )
    return pl.coalesce(same, day_before.dt.offset_by("24h"))


def usual_zone(zone: str | None) -> str | None:
    """Return the zone in which a source's timestamps are kept: the place that it names, or UTC for a mere offset.

    >>> [usual_zone(zone) for zone in ("Europe/Rome", "+05:30", "Etc/GMT-1", "dateutil/Asia/Tokyo", None)]
    ['Europe/Rome', 'UTC', 'UTC', 'Asia/Tokyo', None]
    """
    if not zone:
        return None
    place = re.sub("^dateutil/(.*zoneinfo/)?", "", zone)
    try:
        pl.Series([0], dtype=TIMESTAMPTZ).dt.convert_time_zone(place)
    except pl.exceptions.PolarsError:
        return "UTC"
    return "UTC" if re.match("Etc/|GMT|UTC|[-+]", place, re.IGNORECASE) else place


def common_type(one: pl.DataType, other: pl.DataType) -> pl.DataType | None:
    """Return the type that holds the values of both, if there is one. Text mixes with nothing."""
    if one == other or other == EMPTY:
        return one
    if one == EMPTY:
        return other
    if {one.base_type(), other.base_type()} <= {pl.String, pl.Enum}:
        return TEXT
    if one.is_numeric() and other.is_numeric():
        return _common_number(one, other)
    if {one.base_type(), other.base_type()} <= {pl.Date, pl.Datetime}:
        stamps = [dtype for dtype in (one, other) if isinstance(dtype, pl.Datetime)]
        zones = {stamp.time_zone for stamp in stamps} - {None}
        zone = "UTC" if len(zones) > 1 else next(iter(zones), None)
        return pl.Datetime("ns" if any(stamp.time_unit == "ns" for stamp in stamps) else "us", zone)
    if isinstance(one, pl.Duration) and isinstance(other, pl.Duration):
        return pl.Duration("ns" if "ns" in (one.time_unit, other.time_unit) else "us")
    if isinstance(one, pl.List | pl.Array) and isinstance(other, pl.List | pl.Array):
        inner = common_type(one.inner, other.inner)  # type: ignore[arg-type]
        return None if inner is None else pl.List(inner)
    if isinstance(one, pl.Struct) and isinstance(other, pl.Struct):
        ours, theirs = pl.Schema(one.to_schema()), pl.Schema(other.to_schema())
        fields = {name: common_type(ours.get(name, EMPTY), theirs.get(name, EMPTY)) for name in (*ours, *theirs)}
        fields |= {name: mixed_type([own, theirs[name]]) for name, own in ours.items() if own == theirs.get(name)}
        known = {name: dtype for name, dtype in fields.items() if dtype is not None}
        return pl.Struct(known) if len(known) == len(fields) else None
    return None


def _common_number(one: pl.DataType, other: pl.DataType) -> pl.DataType:
    if one.is_float() or other.is_float():
        return FLOAT
    if one.is_integer() and other.is_integer():
        return INTEGER
    shapes = [(dtype.precision, dtype.scale) if isinstance(dtype, pl.Decimal) else (19, 0) for dtype in (one, other)]
    scale = max(scale for _, scale in shapes)
    whole = max(precision - scale for precision, scale in shapes)
    return pl.Decimal(min(whole + scale, MAX_DIGITS), scale)


@dataclass(frozen=True)
class Reading:
    """How a column of text is read by its value."""

    dtype: pl.DataType
    convention: str  # the decimal mark, the order of day and month, or a format
    unit: str = ""  # a currency, or %
    odd_cell: str | None = None  # describes the first cell that cannot be read so
    doubt: str | None = None  # why the cells have no single reading


class Written:
    """What a file's cells tell about a column. They are looked at only when a step asks, or the rows are saved."""

    def reading(self) -> Reading | None:
        """Return how the text is read by value, if most of it spells numbers or dates."""
        return None

    def spellings(self, limit: int | None = None) -> pl.DataFrame:
        """Return each different `cell` of a guessed float column with its `value`, or the first `limit` of them."""
        return pl.DataFrame(schema={"cell": TEXT, "value": FLOAT})

    def categories(self) -> list[str] | None:
        """Return the labels of text that its files hold as unordered categories. Only pandas gets it as such."""
        return None


@dataclass(frozen=True, eq=False, repr=False)
class _WrittenType(pl.DataType):
    """A type with a reading. It equals the plain type, since an engine holds and computes both alike."""

    written: Written

    @classmethod
    def base_type(cls) -> Any:
        return cls.__bases__[-1]

    def __eq__(self, other: Any) -> Any:
        return self.base_type()() == (other.base_type() if isinstance(other, _WrittenType) else other)

    def __hash__(self) -> int:
        return hash(self.base_type())

    def __reduce__(self) -> tuple[Any, ...]:
        """Give the plain type to another process, which builds no plan."""
        return self.base_type(), ()


# Polars knows a type by the name of its class.
class String(_WrittenType, pl.String):
    pass


class Float64(_WrittenType, pl.Float64):
    pass


def written_type(dtype: pl.DataType, written: Written) -> pl.DataType:
    """Return the type of a text or float column that its file wrote like this."""
    return String(written) if dtype == TEXT else Float64(written)


def written_of(dtype: pl.DataType) -> Written | None:
    return dtype.written if isinstance(dtype, _WrittenType) else None


def reading_of(dtype: pl.DataType) -> Reading | None:
    return dtype.written.reading() if isinstance(dtype, String) else None


@dataclass(frozen=True)
class Categories(Written):
    """A column of unordered categories."""

    by_file: Sequence[Callable[[], list[str]]]

    def categories(self) -> list[str]:
        return list(dict.fromkeys(label for labels in self.by_file for label in labels()))


@dataclass(frozen=True)
class _Mixed(Written):
    """A column whose values come from several others, as by `union` or `coalesce`."""

    parts: Sequence[Written]

    def reading(self) -> Reading | None:
        readings = [reading for part in self.parts if (reading := part.reading())]
        if len(readings) < len(self.parts):
            return None
        if flawed := next((reading for reading in readings if reading.odd_cell or reading.doubt), None):
            return flawed
        dtype: pl.DataType | None = EMPTY
        for reading in readings:
            dtype = None if dtype is None else common_type(dtype, reading.dtype)
        units = {reading.unit for reading in readings if reading.unit}
        if dtype is None or len(units) > 1 or len({reading.convention for reading in readings}) > 1:
            doubt = "a column is made of others that are spelled in different ways or units; cast each of them first"
            return replace(readings[0], doubt=doubt)
        return replace(readings[0], dtype=dtype, unit=min(units, default=""))

    def spellings(self, limit: int | None = None) -> pl.DataFrame:
        cells = pl.concat(part.spellings(limit) for part in self.parts)
        return cells if limit is None else cells.unique(maintain_order=True).head(limit)

    def categories(self) -> list[str] | None:
        found = [labels for part in self.parts if (labels := part.categories()) is not None]
        return list(dict.fromkeys(chain(*found))) if len(found) == len(self.parts) else None


@dataclass(frozen=True)
class _WithConstants(Written):
    """A column with some constants among its values. It keeps its reading if they are numbers spelled as its own."""

    column: Written
    constants: Sequence[str]

    def reading(self) -> Reading | None:
        numbers = [number for text in self.constants if (number := _AMOUNT.fullmatch(text))]
        if len(numbers) < len(self.constants) or not (reading := self.column.reading()):
            return None
        for before, mark, decimals, after in (number.groups("") for number in numbers):
            convention = reading.convention or mark
            if not reading.dtype.is_numeric() or before + after not in ("", reading.unit) or mark not in convention:
                return None
            reading = replace(reading, convention=convention, dtype=FLOAT if decimals.strip("0") else reading.dtype)
        return reading


def with_constants(dtype: pl.DataType, constants: Sequence[str]) -> pl.DataType:
    """Return the type of a text column that may also hold these constants, as after `coalesce(amount, '$0.00')`."""
    written = written_of(dtype)
    return String(_WithConstants(written, constants)) if written and constants else dtype


def mixed_type(dtypes: Sequence[pl.DataType]) -> pl.DataType:
    """Return the type of a column made of others of equal types. Text is read by value only if all of it would be."""
    if isinstance(dtypes[0], pl.List):
        return pl.List(mixed_type([getattr(dtype, "inner", EMPTY) for dtype in dtypes]))
    if isinstance(dtypes[0], pl.Struct):
        records = [_fields(dtype) for dtype in dtypes]
        return pl.Struct({key: mixed_type([own[key] for own in records if key in own]) for key in records[0]})
    found = [written for dtype in dtypes if (written := written_of(dtype))]
    if not found:
        return dtypes[0]
    if dtypes[0] == TEXT and len(found) < len(dtypes):
        return TEXT
    groups = (written.parts if isinstance(written, _Mixed) else [written] for written in found)
    parts = list({id(part): part for part in chain(*groups)}.values())
    return written_type(dtypes[0], _Mixed(parts) if len(parts) > 1 else parts[0])


@dataclass(frozen=True)
class _Saved(Written):
    """A column whose rows were saved, and whose file may be gone."""

    by_value: Reading | None
    floats: dict[str, str]  # the value of each cell; as text, since JSON has no infinity
    labels: list[str] | None

    def reading(self) -> Reading | None:
        return self.by_value

    def spellings(self, limit: int | None = None) -> pl.DataFrame:
        cells = {"cell": list(self.floats), "value": list(map(float, self.floats.values()))}
        return pl.DataFrame(cells, {"cell": TEXT, "value": FLOAT})[:limit]

    def categories(self) -> list[str] | None:
        return self.labels


def saved_readings(columns: Columns) -> str:
    """Return the columns' readings as JSON, or "" if they have none. Equal texts mean equal readings."""
    return json.dumps(saved, ensure_ascii=False) if (saved := _facts_of(columns)) else ""


def _facts_of(columns: Columns) -> dict[str, object]:
    saved: dict[str, object] = {}
    for name, dtype in columns.items():
        while isinstance(dtype, pl.List):
            dtype = cast(pl.DataType, dtype.inner)
        if fields := _facts_of(_fields(dtype)):
            saved[name] = {"fields": fields}
        elif isinstance(dtype, Float64):
            cells = dtype.written.spellings(MAX_SAVED_SPELLINGS).iter_rows()
            saved[name] = {"floats": {cell: repr(value) for cell, value in cells}}
        elif reading := reading_of(dtype):
            saved[name] = {"by_value": vars(reading) | {"dtype": type_name(reading.dtype)}}
        elif isinstance(dtype, String) and (labels := dtype.written.categories()) is not None:
            saved[name] = {"labels": labels}
    return saved


def _fields(dtype: pl.DataType) -> Columns:
    return pl.Schema(dtype.to_schema()) if isinstance(dtype, pl.Struct) else {}


def with_readings(columns: Columns, saved: str) -> Columns:
    """Return the columns with the readings that `saved_readings` gave."""
    return _with_facts(columns, json.loads(saved)) if saved else columns


def _with_facts(columns: Columns, saved: dict[str, Any]) -> Columns:
    return {**columns, **{name: _restored(columns[name], facts) for name, facts in saved.items()}}


def _restored(dtype: pl.DataType, facts: dict[str, Any]) -> pl.DataType:
    if isinstance(dtype, pl.List):
        return pl.List(_restored(cast(pl.DataType, dtype.inner), facts))
    if "fields" in facts:
        return pl.Struct(_with_facts(_fields(dtype), facts["fields"]))
    fields = facts.get("by_value")
    reading = fields and Reading(**fields | {"dtype": parse_type(fields["dtype"])})
    return written_type(dtype, _Saved(reading, facts.get("floats", {}), facts.get("labels")))


def require_one_spelling(name: str, *dtypes: pl.DataType) -> None:
    """Refuse a key in which guessing floats has made one value of two cells, such as 2.4 and 2.40."""
    if found := [dtype.written.spellings() for dtype in dtypes if isinstance(dtype, Float64)]:
        cells = pl.concat(found).unique(maintain_order=True)
        repeated = cells.filter(pl.col("value").is_duplicated())
        if repeated.height:
            one, other, *_ = repeated.filter(pl.col("value") == repeated["value"][0])["cell"]
            raise UsageError(
                f"the key '{name}' holds both {one} and {other}, which are one number but two codes; "
                "say which is meant with `types` in `read`: text or float",
                name,
            )


def respelt_cell(dtype: pl.DataType) -> str | None:
    """Return a cell of a guessed float column that would not come back as it was if the float became text."""
    if not isinstance(dtype, Float64):
        return None
    respelt = dtype.written.spellings().filter(pl.col("value").cast(pl.String) != pl.col("cell"))
    return next(iter(respelt["cell"]), None)
