"""Turns a condition into a spreadsheet's formula, for a conditional format.

A spreadsheet takes an empty cell for 0 and ignores case. The formula is true only where the condition is.
"""

import math
import re
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal

from pipecfg.column import BOOLEAN, DATE, TEXT, common_type, zone_of
from pipecfg.errors import UsageError
from pipecfg.expressions.coercion import describe, widened_type
from pipecfg.expressions.literals import INTERVAL
from pipecfg.expressions.tree import Call, Column, Expression, Literal, walk

_MAX_TEXT, _MAX_FORMULA = 255, 8_000
_COMPARISONS = ("=", "<>", "<", "<=", ">", ">=")
_FORMULAS = {
    **{operator: f"({{0}}{operator}{{1}})" for operator in (*_COMPARISONS, "+", "-", "*", "/")},
    **{name: f"{name.upper()}({{0}})" for name in ("abs", "lower", "upper", "year", "month", "day")},
    "negate": "(-{0})",
    "round": "ROUND({0},{1})",
    "length": "LEN({0})",
    "contains": "ISNUMBER(FIND({1},{0}))",
    "starts_with": "EXACT(LEFT({0},LEN({1})),{1})",
    "ends_with": "EXACT(RIGHT({0},LEN({1})),{1})",
}
_PATTERNS = {("", ""): "=", ("%", "%"): "contains", ("", "%"): "starts_with", ("%", ""): "ends_with"}

Cells = Mapping[str, str]  # the address of each column's first cell, such as $B2


def formula_of(condition: Expression, cells: Cells) -> str:
    """Return the formula, or raise `UsageError` if a spreadsheet has none that means the same.

    >>> formula_of(Call(BOOLEAN, "=", (Column(TEXT, "team"), Literal(TEXT, 'I"T'))), {"team": "$A2"})
    'AND(ISTEXT($A2),EXACT($A2,"I""T"))'
    """
    if len(formula := _is(True, condition, cells)) > _MAX_FORMULA:
        raise _refusal("so long a condition")
    return formula


def _is(outcome: bool, condition: Expression, cells: Cells) -> str:
    """Return a test that the condition has this outcome. One that is null has neither."""
    match condition:
        case Call(function="not", arguments=(inner,)):
            return _is(not outcome, inner, cells)
        case Call(function="and" | "or" as function, arguments=parts):
            both = "AND" if (function == "and") == outcome else "OR"
            return f"{both}({','.join(_is(outcome, part, cells) for part in parts)})"
        case Call(function="in", arguments=(value, Literal(value=tuple() as options))):
            tests = tuple(Call(BOOLEAN, "=", (value, Literal(value.type, option))) for option in options)
            return _is(outcome, Call(BOOLEAN, "or", tests), cells)
        case Call(function="is_null", arguments=(Column(name=name),)):
            return f"ISBLANK({cells[name]})" if outcome else f"NOT(ISBLANK({cells[name]}))"
    parts = tuple(walk(condition))
    if any(isinstance(part, Literal) and part.value is None for part in parts):
        _value(condition, cells)  # for its faults
        return "FALSE"
    guards = [_has_value(part, cells) for part in parts if isinstance(part, Column)]
    test = _value(condition, cells)
    formula = f"AND({','.join([*dict.fromkeys(guards), test if outcome else f'NOT({test})'])})"
    # A division by an empty cell is an error, which would spread through an OR.
    return f"IFERROR({formula},FALSE)" if "/" in test else formula


def _has_value(column: Column, cells: Cells) -> str:
    kind = "LOGICAL" if column.type == BOOLEAN else "TEXT" if widened_type(column.type) == TEXT else "NUMBER"
    return f"IS{kind}({cells[column.name]})"


def _value(expression: Expression, cells: Cells) -> str:
    if zone_of(expression.type):
        raise _refusal("a time with a zone, which its cell holds as text")
    match expression:
        case Column(name=name):
            return cells[name]
        case Literal(value=value):
            return _constant(value)
        case Call(function="cast" | "widen", arguments=(inner,)) if _keeps_value(inner, expression):
            return _value(inner, cells)
        case Call(function="cast", arguments=(inner,)) if expression.type == DATE and inner.type.is_temporal():
            return f"INT({_value(inner, cells)})"
        case Call(function="read_text", arguments=(Column(name=name), *_)):
            raise _refusal(f"the value of '{name}', which its cells hold as text")
        case Call(function="like" | "ilike", arguments=(text, Literal(value=str(pattern)))):
            if found := re.fullmatch("(%?)([^%_]+)(%?)", pattern):
                sides: tuple[Expression, ...] = text, Literal(TEXT, found[2])
                if expression.function == "ilike":
                    sides = tuple(Call(TEXT, "lower", (side,)) for side in sides)
                return _value(Call(BOOLEAN, _PATTERNS[found[1], found[3]], sides), cells)
        case Call(function=function, arguments=sides) if (
            function in _COMPARISONS and widened_type(sides[0].type) == TEXT
        ):
            if function not in ("=", "<>"):
                raise _refusal("the order of text")
            test = f"EXACT({_value(sides[0], cells)},{_value(sides[1], cells)})"
            return test if function == "=" else f"NOT({test})"
        case Call(function=function, arguments=arguments) if function in _FORMULAS:
            if not (function == "day" and arguments[0].type == INTERVAL):
                return _FORMULAS[function].format(*(_value(argument, cells) for argument in arguments), 0)
    raise _refusal(describe(expression))


def _keeps_value(inner: Expression, cast: Expression) -> bool:
    """Return whether a cast only widens a type, so that a cell's value stays as it is."""
    return widened_type(cast.type) == common_type(widened_type(inner.type), widened_type(cast.type))


def _constant(value: object) -> str:
    match value:
        case None:
            return "NA()"
        case bool():
            return str(value).upper()
        case int() | float() | Decimal() if math.isfinite(value):
            return str(value).upper()
        case datetime():
            return f"({_constant(value.date())}+{_constant(value - datetime.combine(value, time()))})"
        case date() if value >= date(1900, 3, 1):
            return f"DATE({value.year},{value.month},{value.day})"
        case timedelta():
            return f"({value.total_seconds()}/86400)"
        case str() if value.isprintable() and len(value.encode("utf-16-le")) <= 2 * _MAX_TEXT:
            return '"' + re.sub("_(?=x[0-9A-Fa-f]{4}_)", '_"&"', value.replace('"', '""')) + '"'  # _x0041_ would be A
    raise _refusal(repr(value))


def _refusal(what: str) -> UsageError:
    return UsageError(
        f"`highlight` becomes a sheet's formula, which cannot use {what}; "
        "`derive` the condition as a column, and name that"
    )
