"""Column names and types. Polars' data types are the vocabulary, whichever engine computes."""

import re
from collections.abc import Iterable, Mapping, Sequence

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
MAX_DIGITS = 38


def find_column(name: str, columns: Iterable[str]) -> str:
    """The column that `name` means: the exact one, or else the only one that differs just in case."""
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


def deduplicate_names(names: Sequence[str], start: int = 1) -> list[str]:
    """Add a number to each repeated name, counting from `start`.

    >>> deduplicate_names(["a", "a", "a_1", "a"])
    ['a', 'a_2', 'a_1', 'a_3']
    >>> deduplicate_names(["id", "id", "id_2"], start=2)
    ['id', 'id_3', 'id_2']
    """
    unique: dict[str, None] = {}
    for name in names:
        new, number = name, start
        while new in unique or (new != name and new in names):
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
    """The type as users know it."""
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
        each.dt.replace_time_zone(zone, ambiguous="latest", non_existent="null")
        for each in (clock, clock.dt.offset_by("-1d"))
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
    """The type that holds the values of both, if there is one. Text mixes with nothing."""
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
        known = {name: dtype for name, dtype in fields.items() if dtype is not None}
        return pl.Struct(known) if len(known) == len(fields) else None
    return None


def _common_number(one: pl.DataType, other: pl.DataType) -> pl.DataType:
    if one.is_float() or other.is_float():
        return FLOAT
    if one.is_integer() and other.is_integer():
        return INTEGER
    shapes = [(each.precision, each.scale) if isinstance(each, pl.Decimal) else (19, 0) for each in (one, other)]
    scale = max(scale for _, scale in shapes)
    whole = max(precision - scale for precision, scale in shapes)
    return pl.Decimal(min(whole + scale, MAX_DIGITS), scale)
