"""Builds typed calls, aggregates and windows, with every implicit cast written out."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, time

import polars as pl

from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.tables.columns import BOOLEAN, DATE, EMPTY, INTEGER, MAX_DIGITS, TEXT, TIMESTAMP, type_name
from pipecfg.tables.expr.coercion import cast, coerce, is_text_literal, name_of, unify, widened, word_in
from pipecfg.tables.expr.constants import check_constants, date_part
from pipecfg.tables.expr.intervals import has_months, interval_of, shift
from pipecfg.tables.expr.literals import INTERVAL, NULL, UTC_TIMESTAMP, Given, fold_cast, literal
from pipecfg.tables.expr.overloads import check_count, resolve
from pipecfg.tables.expr.signatures import AGGREGATES, ALIASES
from pipecfg.tables.expr.tree import Aggregate, Call, Expression, Literal, Window, can_cast

__all__ = [
    "aggregate_call",
    "aggregate_of",
    "call",
    "can_cast",
    "case",
    "condition",
    "count_over",
    "count_rows",
    "explicit_cast",
    "is_in",
    "row_number_over",
    "window_call",
]

_COMPARISONS = ("=", "<>", "<", "<=", ">", ">=", "is_not_distinct")


def count_rows() -> Expression:
    return Aggregate(INTEGER, "count", ())


def count_over(partition: Sequence[Expression]) -> Expression:
    return Window(INTEGER, Aggregate(INTEGER, "count", ()), tuple(partition))


def row_number_over(partition: Sequence[Expression]) -> Expression:
    return Window(INTEGER, Call(INTEGER, "row_number", ()), tuple(partition))


def aggregate_of(function: str, argument: Expression, where: Expression | None = None) -> Expression:
    name = ALIASES.get(function.lower(), function.lower())
    if name not in AGGREGATES:
        raise UsageError(f"unknown aggregate '{function}'", function, AGGREGATES)
    return replace(aggregate_call(name, [argument], function), where=where and condition(where, "filter"))


def aggregate_call(function: str, arguments: Sequence[Expression], typed: str) -> Aggregate:
    fitted, dtype = resolve(function, arguments, typed)
    if function in ("min", "max", "mode", "quantile_disc", "arg_min", "arg_max"):
        _refuse_nested(typed, fitted[-1:] if function.startswith("arg") else fitted)
    return Aggregate(dtype, function, check_constants(function, fitted))


def window_call(function: str, arguments: Sequence[Expression], typed: str) -> Call:
    if function in ("lag", "lead") and len(arguments) == 3 and arguments[0].type.is_numeric():
        value, steps, default = arguments
        arguments = [value, steps, coerce(default, widened(value.type)) if default.type.is_numeric() else default]
    fitted, dtype = resolve(function, arguments, typed)
    return Call(dtype, function, check_constants(function, fitted))


def call(function: str, *arguments: Expression, typed: str | None = None) -> Expression:
    """A function or operator of `signatures`. `typed` is the user's name for it."""
    typed = typed or function
    check_count(function, len(arguments), typed)
    if function in _COMPARISONS:
        arguments = (_beside(arguments[0], arguments[1]), _beside(arguments[1], arguments[0]))
    fitted, dtype = resolve(function, arguments, typed)
    if function in ("<", "<=", ">", ">=", "greatest", "least"):
        _refuse_nested(typed, fitted)
    is_open = function in ("+", "-", "*") and any(each.type == EMPTY for each in arguments)
    if is_open and not any(map(has_months, arguments)):  # it could be a number, a date or an interval
        return Call(EMPTY, function, arguments)
    if function == "nullif" and dtype != widened(arguments[0].type):  # it keeps the type of the first
        return case([call("=", *arguments, typed=typed)], [NULL, arguments[0]])
    result = _simplified(Call(dtype, function, check_constants(function, fitted)))
    return cast(result, UTC_TIMESTAMP) if result.type == TIMESTAMP and _is_zoned(function, arguments) else result


def condition(expression: Expression, what: str) -> Expression:
    if expression.type not in (BOOLEAN, EMPTY):
        told = f"{name_of(expression)} is {type_name(expression.type)}"
        raise ColumnTypeError(f"{what} needs a condition (true or false), but {told}", word_in(expression))
    return cast(expression, BOOLEAN)


def case(conditions: Sequence[Expression], results: Sequence[Expression], what: str = "case") -> Expression:
    """`results` has one more than `conditions`: the `else`."""
    *branches, otherwise = unify(results, what)
    pairs = zip((condition(each, what) for each in conditions), branches, strict=True)
    return Call(otherwise.type, "case", (*(part for pair in pairs for part in pair), otherwise))


def is_in(value: Expression, options: Sequence[Expression]) -> Expression:
    if not options:
        return literal(False)
    if value.type == TEXT:
        options = [_beside(option, value) for option in options]
    value, *options = unify([value, *options], "in")
    constants = tuple(option.value for option in options if isinstance(option, Literal))
    if len(constants) == len(options) and not value.type.is_nested() and value.type != EMPTY:
        return Call(BOOLEAN, "in", (value, Literal(pl.List(value.type), constants)))
    tests = [call("=", value, option) for option in options]
    return call("or", *tests) if len(tests) > 1 else tests[0]


def explicit_cast(expression: Expression, target: pl.DataType, function: str = "cast") -> Expression:
    if not can_cast(expression.type, target):
        told = f"{name_of(expression)} is {type_name(expression.type)}"
        raise ColumnTypeError(f"{told}, which cannot be cast to {type_name(target)}", word_in(expression))
    return cast(expression, target, function)


def _is_zoned(function: str, arguments: Sequence[Expression]) -> bool:
    """Timestamps are worked on in UTC without a zone. This tells whether the result gets its zone back."""
    if function.endswith("strptime"):
        return isinstance(arguments[1], Literal) and "%z" in str(arguments[1].value)
    return function == "to_timestamp" or any(getattr(each.type, "time_zone", None) for each in arguments)


def _refuse_nested(typed: str, arguments: Sequence[Expression]) -> None:
    for argument in arguments:
        if argument.type.is_nested():
            told = f"{name_of(argument)} is {type_name(argument.type)}"
            raise ColumnTypeError(f"{typed} needs values that have an order, but {told}", word_in(argument))


def _beside(constant: Expression, other: Expression) -> Expression:
    """A constant in the type of what it is compared with, if that keeps the answer: the column then needs no cast."""
    if not isinstance(constant, Literal) or is_text_literal(other):
        return constant
    if isinstance(constant, Given) and isinstance(constant.value, date) and widened(other.type) == TEXT:
        return literal(constant.spelling)
    if other.type == DATE and isinstance(constant.value, datetime) and constant.value.time() == time():
        return literal(constant.value.date())
    if other.type.is_decimal() or other.type.is_integer():
        return fold_cast(constant, widened(other.type)) or constant
    return constant


def _simplified(made: Call) -> Expression:
    """Spares the engines the functions that are other ones in disguise, or constants."""
    match made.function, made.arguments:
        case "+" | "-", (moment, interval) if made.type == TIMESTAMP:
            moment, interval = (moment, interval) if moment.type == TIMESTAMP else (interval, moment)
            return shift(moment, made.function, interval)
        case "+", (days, day) if day.type == DATE:
            return replace(made, arguments=(day, days))
        case "//", _ if made.type != INTEGER:
            return replace(made, function="/")
        case "negate", (Literal(value=int() | float() as value),):
            return literal(-value)
        case "||", (Literal(value=str(left)), Literal(value=str(right))):
            return literal(left + right)
        case "ifnull", _:
            return replace(made, function="coalesce")
        case "contains", (items, _) if items.type != TEXT:
            return replace(made, function="list_contains")
        case "list_value", items if all(isinstance(item, Literal) for item in items):
            return Literal(made.type, tuple(item.value for item in items if isinstance(item, Literal)))
        case "list_sum", _ if isinstance(made.type, pl.Decimal):
            return replace(made, type=pl.Decimal(MAX_DIGITS, made.type.scale))
        case "floor" | "ceil", (whole,) if whole.type == INTEGER:
            return coerce(whole, made.type)
        case "date_part", (Literal(value=str(part)), moment):
            return call(date_part(part), moment)
        case "date", (moment,):
            return explicit_cast(moment, DATE)
        case "today", _:
            return literal(date.today())
        case "now", _:
            return literal(datetime.now().astimezone())
        case function, (count,) if made.type == INTERVAL and function.startswith("to_"):
            return interval_of(count, date_part(function.removeprefix("to_")))
    return made
