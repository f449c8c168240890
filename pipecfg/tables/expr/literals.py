"""Constants: their types, and the casts that can be done before any row is read."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import polars as pl

from pipecfg.errors import UsageError
from pipecfg.tables.columns import (
    BOOLEAN,
    DATE,
    EMPTY,
    FLOAT,
    INTEGER,
    MAX_DIGITS,
    TEXT,
    TIMESTAMP,
    TIMESTAMPTZ,
    zone_of,
)
from pipecfg.tables.expr.tree import Literal

INTERVAL = pl.Duration("us")
NULL = Literal(EMPTY, None)
BOOLEAN_WORDS = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(
    ["false", "f", "no", "n", "0"], False
)

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_DATE = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[T ](\d.*))?", re.ASCII)


@dataclass(frozen=True)
class Parameter(Literal):
    """The value of a `${}`. It keeps its original text, in case it is used as text."""

    text: str


def literal(value: object) -> Literal:
    """Return the literal for a plain value. An instance of a subclass is converted to the built-in type."""
    match value:
        case None:
            return NULL
        case bool():
            return Literal(BOOLEAN, value)
        case str():
            return Literal(TEXT, str(value))
        case int():
            return Literal(INTEGER, int(value)) if -(2**63) <= value < 2**63 else _decimal_literal(Decimal(value))
        case float():
            return Literal(FLOAT, float(value))
        case Decimal():
            return _decimal_literal(Decimal(value))
        case datetime():
            moment = datetime.combine(value.date(), value.timetz())
            return Literal(TIMESTAMPTZ, moment.astimezone(UTC)) if moment.tzinfo else Literal(TIMESTAMP, moment)
        case date():
            return Literal(DATE, date(value.year, value.month, value.day))
        case timedelta():
            return Literal(INTERVAL, value)
    raise UsageError(
        f"a value in an expression is a number, text, a date or a list of those, not {type(value).__name__}"
    )


def parameter(value: object) -> Literal:
    """Return the literal for the value of a `${}`."""
    plain = literal(value)
    return plain if value is None or isinstance(value, bool | str) else Parameter(plain.type, plain.value, str(value))


def parse_number(text: str) -> Literal:
    """Parse an SQL number.

    >>> [parse_number(text).type for text in ("1", "1.50", "1e3")]
    [Int64, Decimal(precision=3, scale=2), Float64]
    """
    try:
        if "e" in text.lower():
            return literal(float(text))
        return literal(Decimal(text) if "." in text else int(text))
    except (ValueError, ArithmeticError):
        raise UsageError(f"'{text}' is not a number", text) from None


def fold_cast(constant: Literal, target: pl.DataType) -> Literal | None:
    """Cast the constant now. Return None if that would round it, or if the engine has to decide."""
    value = constant.value
    if value is None:
        return Literal(target, None)
    if target == TEXT and isinstance(constant, Parameter):
        return literal(constant.text)
    if isinstance(value, tuple) and isinstance(target, pl.List):
        items = [literal(item) for item in value]
        folded = [item if item.type == target.inner else fold_cast(item, target.inner) for item in items]  # type: ignore[arg-type]
        return Literal(target, tuple(item.value for item in folded if item)) if all(folded) else None
    if isinstance(value, str):
        return literal(value) if target == TEXT else _parse_text(value, target)
    if isinstance(value, int | Decimal) and not isinstance(value, bool):
        return _as_number(value, target)
    if isinstance(value, date) and isinstance(target, pl.Datetime):
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        if not target.time_zone:
            zone = zone_of(constant.type)
            return Literal(target, (moment.astimezone(ZoneInfo(zone)) if zone else moment).replace(tzinfo=None))
        try:  # of the two readings of a time that the clocks skip or repeat, the later
            readings = (
                [moment]
                if moment.tzinfo
                else [moment.replace(tzinfo=ZoneInfo(target.time_zone), fold=fold) for fold in (0, 1)]
            )
            return Literal(target, max(each.astimezone(UTC) for each in readings))
        except OverflowError:
            return None
    return None


def _decimal_literal(value: Decimal) -> Literal:
    _, digits, exponent = value.as_tuple()
    if isinstance(exponent, int):
        scale = max(-exponent, 0)
        precision = max(len(digits) + exponent, 1) + scale
        if precision <= MAX_DIGITS:
            return Literal(pl.Decimal(precision, scale), value)
    return Literal(FLOAT, float(value))


def _as_number(value: int | Decimal, target: pl.DataType) -> Literal | None:
    if target == FLOAT:
        return Literal(FLOAT, float(value))
    numerator, denominator = value.as_integer_ratio()
    if target == INTEGER and denominator == 1 and -(2**63) <= numerator < 2**63:
        return Literal(INTEGER, numerator)
    if isinstance(target, pl.Decimal):
        units, rest = divmod(numerator * 10**target.scale, denominator)
        if not rest and abs(units) < 10**target.precision:
            return Literal(target, Decimal(f"{units}e-{target.scale}"))
    return None


def _parse_text(text: str, target: pl.DataType) -> Literal | None:
    if target == BOOLEAN:
        return literal(BOOLEAN_WORDS[text.lower()]) if text.lower() in BOOLEAN_WORDS else None
    text = text.strip()
    if target == FLOAT and text.lower().lstrip("+-") in ("inf", "infinity", "nan"):
        return literal(float(text))
    if target.is_numeric():
        return _as_number(Decimal(text), target) if _NUMBER.fullmatch(text) else None
    if not isinstance(target, pl.Date | pl.Datetime) or not (parts := _DATE.fullmatch(text)):
        return None
    try:
        day = date(*map(int, parts.groups()[:3]))
        moment = datetime.combine(day, time.fromisoformat(re.sub(r"^(\d:)", r"0\1", parts[4] or "00:00")))
    except ValueError:
        return None
    if isinstance(target, pl.Date):
        return literal(day)
    # Like DuckDB, a timestamp without a zone takes no notice of an offset.
    return fold_cast(literal(moment if target.time_zone else moment.replace(tzinfo=None)), target)
