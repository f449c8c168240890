"""Constants: their types, the casts that can be done before any row is read, and functions' constant arguments."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

import polars as pl

from pipecfg.column import BOOLEAN, DATE, EMPTY, FLOAT, INTEGER, MAX_DIGITS, TEXT, TIMESTAMP, TIMESTAMPTZ, zone_of
from pipecfg.errors import UsageError
from pipecfg.expressions.signatures import ALIASES, DATE_PARTS
from pipecfg.expressions.tree import Expression, Literal, Unsupported

INTERVAL = pl.Duration("us")
NULL = Literal(EMPTY, None)
BOOLEAN_WORDS = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(
    ["false", "f", "no", "n", "0"], False
)

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_DATE = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[T ](\d.*))?", re.ASCII)
UNITS = DATE_PARTS[: DATE_PARTS.index("decade")]
_PART_ABBREVIATIONS = {"y": "year", "yr": "year", "mon": "month", "w": "week", "d": "day", "h": "hour", "hr": "hour"}
_PART_ABBREVIATIONS |= {"m": "minute", "min": "minute", "s": "second", "sec": "second", "ms": "millisecond"}
_PART_ABBREVIATIONS |= {"us": "microsecond", "dow": "dayofweek", "doy": "dayofyear"}
_PARSE_CODES = "Y y m -m d -d b B H -H I -I M -M S -S p f g j a A z %"
_FORMAT_CODES = _PARSE_CODES.replace("z", "-j u w U W V G")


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
        try:  # of the two meanings of a time that the clocks skip or repeat, the later
            instants = (
                [moment]
                if moment.tzinfo
                else [moment.replace(tzinfo=ZoneInfo(target.time_zone), fold=fold) for fold in (0, 1)]
            )
            return Literal(target, max(instant.astimezone(UTC) for instant in instants))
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


def date_part(word: str, allowed: Collection[str] = (*DATE_PARTS, "epoch")) -> str:
    """Return the canonical name of a date part.

    >>> date_part("Days"), date_part("dow")
    ('day', 'dayofweek')
    """
    for name in (word.lower(), word.lower().removesuffix("s")):
        if (part := _PART_ABBREVIATIONS.get(name, ALIASES.get(name, name))) in allowed:
            return part
    raise Unsupported(f"unknown date part '{word}' (there are: {', '.join(allowed)})", word, allowed)


def _check_format(text: str, codes: str) -> str:
    if "%" not in text:
        raise UsageError(f"the date format '{text}' has no % code; write it like '%Y-%m-%d %H:%M:%S'", text)
    for code in re.findall(r"%(-?.?)", text):
        if code not in codes.split():
            listed = " ".join(f"%{code}" for code in codes.split())
            raise Unsupported(f"the date format '{text}' has an unsupported code, %{code} (there are: {listed})", text)
    return text


def _check_parse_format(text: str) -> str:
    codes = set(re.findall(r"%-?(.)", _check_format(text, _PARSE_CODES)))
    if ("I" in codes) != ("p" in codes):
        raise Unsupported(f"in the date format '{text}', %I and %p go together", text)
    return text


def _check_pattern(text: str) -> str:
    try:
        pl.Series([""]).str.contains(text)  # the same family of expressions as DuckDB's, unlike Python's
    except pl.exceptions.PolarsError as error:
        reason = re.search(r"^error: (.*)", str(error), re.MULTILINE)
        raise Unsupported(f"broken regular expression '{text}'" + (f": {reason[1]}" if reason else ""), text) from None
    return text


def _check_options(text: str, allowed: str = "cis") -> str:
    if set(text) - set(allowed):
        raise Unsupported(f"unsupported regexp options '{text}' (there are: {', '.join(allowed)})", text)
    return text


def _check_replacement(text: str) -> str:
    if not re.fullmatch(r"(?:[^\\]|\\[\d\\])*", text):
        raise UsageError(f"in the replacement '{text}', a backslash goes before a group's number or another one", text)
    return text


def _require(is_valid: Callable[[Any], bool], rule: str) -> Callable[[Any], object]:
    def check(value: Any) -> object:
        if not is_valid(value):
            raise UsageError(f"{rule}, not {value!r}", str(value))
        return value

    return check


_FRACTION = _require(lambda value: 0 <= value <= 1, "a quantile is between 0 and 1")
_GROUP = _require(lambda value: 0 <= value <= 9, "a regexp group is 0 to 9")
_ESCAPE = _require(lambda value: len(value) == 1, "an escape is one character")
_PADDING = _require(bool, "padding needs at least one character")

# By function, then by the argument's index.
_CHECKS: dict[str, dict[int, Callable[[Any], object]]] = {
    "date_trunc": {0: partial(date_part, allowed=UNITS)},
    "date_diff": {0: partial(date_part, allowed=UNITS)},
    "strftime": {1: partial(_check_format, codes=_FORMAT_CODES)},
    "strptime": {1: _check_parse_format},
    "try_strptime": {1: _check_parse_format},
    "regexp_matches": {1: _check_pattern, 2: _check_options},
    "regexp_full_match": {1: _check_pattern, 2: _check_options},
    "regexp_extract": {1: _check_pattern, 2: _GROUP, 3: _check_options},
    "regexp_replace": {1: _check_pattern, 2: _check_replacement, 3: partial(_check_options, allowed="cisg")},
    "like": {2: _ESCAPE},
    "ilike": {2: _ESCAPE},
    "lpad": {2: _PADDING},
    "rpad": {2: _PADDING},
    "quantile_cont": {1: _FRACTION},
    "quantile_disc": {1: _FRACTION},
    "ntile": {0: _require(lambda value: value > 0, "ntile needs at least 1 group")},
    "nth_value": {1: _require(lambda value: value > 0, "nth_value counts from 1")},
}


def check_constants(function: str, arguments: tuple[Expression, ...]) -> tuple[Expression, ...]:
    checks = _CHECKS.get(function, {})
    checked = tuple(
        literal(checks[index](argument.value)) if index in checks and isinstance(argument, Literal) else argument
        for index, argument in enumerate(arguments)
    )
    _check_combination(function, [argument.value for argument in checked[1:] if isinstance(argument, Literal)])
    return checked


def _check_combination(function: str, settings: list[object]) -> None:
    match function, settings:
        case "regexp_replace", [str(pattern), str(replacement), *_]:
            groups = len(pl.Series([""]).str.extract_groups(f"({pattern})").struct.fields) - 1
            if any(escaped.isdigit() and int(escaped) > groups for escaped in re.findall(r"\\(.)", replacement)):
                raise UsageError(f"the replacement '{replacement}' names a group that '{pattern}' lacks", replacement)
        case "like" | "ilike", [str(pattern), str(escape)] if (len(pattern) - len(pattern.rstrip(escape))) % 2:
            raise UsageError(f"the pattern '{pattern}' ends with its escape character", pattern)
