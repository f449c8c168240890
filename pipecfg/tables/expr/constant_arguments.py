"""Validates and normalises functions' constant arguments: patterns, formats and date parts."""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import polars as pl

from pipecfg.errors import UsageError
from pipecfg.tables.expr.literals import literal
from pipecfg.tables.expr.signatures import ALIASES, DATE_PARTS
from pipecfg.tables.expr.tree import Expression, Literal
from pipecfg.tables.expr.unsupported import Unsupported

UNITS = DATE_PARTS[: DATE_PARTS.index("decade")]
_PART_ABBREVIATIONS = {"y": "year", "yr": "year", "mon": "month", "w": "week", "d": "day", "h": "hour", "hr": "hour"}
_PART_ABBREVIATIONS |= {"m": "minute", "min": "minute", "s": "second", "sec": "second", "ms": "millisecond"}
_PART_ABBREVIATIONS |= {"us": "microsecond", "dow": "dayofweek", "doy": "dayofyear"}
_PARSE_CODES = "Y y m -m d -d b B H -H I -I M -M S -S p f g j a A z %"
_FORMAT_CODES = _PARSE_CODES.replace("z", "-j u w U W V G")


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
