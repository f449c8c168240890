"""Builds typed calls, aggregates and windows, with every implicit cast written out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from datetime import date, datetime, time
from functools import reduce

import polars as pl

from pipecfg.column import (
    BOOLEAN,
    DATE,
    EMPTY,
    INTEGER,
    TEXT,
    TIMESTAMP,
    TIMESTAMPTZ,
    Columns,
    common_type,
    type_name,
    zone_of,
)
from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.expressions.coercion import (
    cast,
    coerce,
    common_supertype,
    describe_types,
    for_cast,
    is_text_literal,
    search_word,
    unify,
    widened_type,
)
from pipecfg.expressions.intervals import Days, add_interval, has_months, interval_of
from pipecfg.expressions.literals import INTERVAL, NULL, Parameter, check_constants, date_part, fold_cast, literal
from pipecfg.expressions.overloads import check_arity, resolve_overload
from pipecfg.expressions.signatures import AGGREGATES, ALIASES
from pipecfg.expressions.tree import AggregateCall, Call, Expression, Literal, NoOverload, Window, can_cast

_COMPARISONS = ("=", "<>", "<", "<=", ">", ">=", "is_not_distinct")
_CLOCK_UNITS = ("hour", "minute", "second", "millisecond", "microsecond")
_clock_times: ContextVar[dict[str, Expression]] = ContextVar("clock_times")


def count_rows() -> Expression:
    return AggregateCall(INTEGER, "count", ())


def count_over(partition: Sequence[Expression]) -> Expression:
    return Window(INTEGER, AggregateCall(INTEGER, "count", ()), tuple(partition))


def row_number_over(partition: Sequence[Expression]) -> Expression:
    return Window(INTEGER, Call(INTEGER, "row_number", ()), tuple(partition))


def aggregate_by_name(function: str, argument: Expression, where: Expression | None = None) -> Expression:
    name = ALIASES.get(function.lower(), function.lower())
    if name not in AGGREGATES:
        raise UsageError(f"unknown aggregate '{function}'", function, AGGREGATES)
    return replace(aggregate_call(name, [argument], function), where=where and as_condition(where, "filter"))


def aggregate_call(function: str, arguments: Sequence[Expression], display_name: str) -> AggregateCall:
    coerced, dtype = resolve_overload(function, arguments, display_name)
    if function in ("min", "max", "mode", "quantile_disc", "arg_min", "arg_max"):
        _require_orderable(display_name, coerced[-1:] if function.startswith("arg") else coerced)
    if dtype == TIMESTAMP and (zone := zone_of(arguments[0].type)):
        dtype = pl.Datetime("us", zone)
        coerced = (cast(arguments[0], dtype), *coerced[1:])
    return AggregateCall(dtype, function, check_constants(function, coerced))


def window_call(function: str, arguments: Sequence[Expression], display_name: str) -> Call:
    if function in ("lag", "lead") and len(arguments) == 3 and arguments[0].type.is_numeric():
        value, steps, default = arguments
        arguments = [value, steps, coerce(default, widened_type(value.type)) if default.type.is_numeric() else default]
    coerced, dtype = resolve_overload(function, arguments, display_name)
    return Call(dtype, function, check_constants(function, coerced))


def call(function: str, *arguments: Expression, display_name: str | None = None) -> Expression:
    """Build a typed call of a function or operator in `signatures`. `display_name` is what the user wrote."""
    display_name = display_name or function
    check_arity(function, len(arguments), display_name)
    if function in _COMPARISONS:
        arguments = (_match_constant_type(arguments[0], arguments[1]), _match_constant_type(arguments[1], arguments[0]))
    coerced, dtype = resolve_overload(function, arguments, display_name)
    if function in ("<", "<=", ">", ">=", "greatest", "least"):
        _require_orderable(display_name, coerced)
    is_untyped = function in ("+", "-", "*") and any(argument.type == EMPTY for argument in arguments)
    if is_untyped and not any(map(has_months, arguments)):  # it could be a number, a date or an interval
        return Call(EMPTY, function, arguments)
    if function == "nullif" and dtype != widened_type(arguments[0].type):  # it keeps the type of the first
        return case([call("=", *arguments, display_name=display_name)], [NULL, arguments[0]])
    if function == "nullif" and dtype == arguments[0].type:  # and its reading, since it hands on only its cells
        dtype = arguments[0].type
    node = Call(dtype, function, check_constants(function, coerced))
    result = _call_in_zone(node, arguments) or _simplify(node)
    return cast(result, TIMESTAMPTZ) if result.type == TIMESTAMP and _has_time_zone(function, arguments) else result


def as_condition(expression: Expression, what: str) -> Expression:
    """Return the expression as a boolean, or raise ColumnTypeError. `what` names the clause that needs it."""
    if expression.type not in (BOOLEAN, EMPTY):
        message = f"{what} needs a condition (true or false), but {describe_types(expression)}"
        raise ColumnTypeError(message, search_word(expression))
    return cast(expression, BOOLEAN)


def case(conditions: Sequence[Expression], results: Sequence[Expression], what: str = "case") -> Expression:
    """Build a CASE. `results` has one more item than `conditions`: the ELSE value."""
    *branches, otherwise = unify(results, what)
    pairs = zip((as_condition(predicate, what) for predicate in conditions), branches, strict=True)
    dtype = common_supertype([*branches, otherwise]) if otherwise.type == TEXT else None
    return Call(dtype or otherwise.type, "case", (*(part for pair in pairs for part in pair), otherwise))


def is_in(value: Expression, options: Sequence[Expression]) -> Expression:
    if not options:
        return literal(False)
    if value.type == TEXT:
        options = [_match_constant_type(option, value) for option in options]
    value, *options = unify([value, *options], "in")
    constants = tuple(option.value for option in options if isinstance(option, Literal))
    if len(constants) == len(options) and not value.type.is_nested() and value.type != EMPTY:
        return Call(BOOLEAN, "in", (value, Literal(pl.List(value.type), constants)))
    tests = [call("=", value, option) for option in options]
    return call("or", *tests) if len(tests) > 1 else tests[0]


def explicit_cast(expression: Expression, target: pl.DataType, function: str = "cast") -> Expression:
    if not can_cast(expression.type, target):
        is_plain = can_cast(expression.type, TEXT) and can_cast(target, TEXT)
        error = ColumnTypeError if is_plain else NoOverload
        raise error(
            f"{describe_types(expression)}, which cannot be cast to {type_name(target)}", search_word(expression)
        )
    expression = for_cast(expression, target, function)
    return expression if zone_of(expression.type) and zone_of(target) else cast(expression, target, function)


def _has_time_zone(function: str, arguments: Sequence[Expression]) -> bool:
    """Return whether the function makes an instant, which is in UTC."""
    if function.endswith("strptime"):
        return isinstance(arguments[1], Literal) and "%z" in str(arguments[1].value)
    return function == "to_timestamp"


def _require_orderable(display_name: str, arguments: Sequence[Expression]) -> None:
    for argument in arguments:
        if argument.type.is_nested():
            message = f"{display_name} needs values that have an order, but {describe_types(argument)}"
            raise NoOverload(message, search_word(argument))


def _match_constant_type(constant: Expression, other: Expression) -> Expression:
    """Cast a constant to the other operand's type if the comparison stays the same, to spare the column a cast."""
    if not isinstance(constant, Literal) or is_text_literal(other):
        return constant
    if isinstance(constant, Parameter) and isinstance(constant.value, date) and widened_type(other.type) == TEXT:
        return literal(constant.text)
    if other.type == DATE and isinstance(constant.value, datetime) and constant.value.time() == time():
        return literal(constant.value.date())
    if other.type.is_decimal() or other.type.is_integer():
        return fold_cast(constant, widened_type(other.type)) or constant
    return constant


def _simplify(node: Call) -> Expression:
    """Fold constants and rewrite functions in terms of others, so that the engines implement fewer."""
    match node.function, node.arguments:
        case "+" | "-", (timestamp, interval) if node.type == TIMESTAMP:
            timestamp, interval = (timestamp, interval) if timestamp.type == TIMESTAMP else (interval, timestamp)
            return add_interval(timestamp, node.function, interval)
        case "+", (days, day) if day.type == DATE:
            return replace(node, arguments=(day, days))
        case "//", _ if node.type != INTEGER:
            return replace(node, function="/")
        case "negate", (Literal(value=int() | float() as value),):
            return literal(-value)
        case "||", (Literal(value=str(left)), Literal(value=str(right))):
            return literal(left + right)
        case "ifnull", _:
            return replace(node, function="coalesce")
        case "contains", (items, _) if items.type != TEXT:
            return replace(node, function="list_contains")
        case "list_value", items if all(isinstance(item, Literal) for item in items):
            return Literal(node.type, tuple(item.value for item in items if isinstance(item, Literal)))
        case "floor" | "ceil", (whole,) if whole.type == INTEGER:
            return coerce(whole, node.type)
        case "date_part", (Literal(value=str(part)), timestamp):
            return call(date_part(part), timestamp)
        case "date", (timestamp,):
            return explicit_cast(timestamp, DATE)
        case "today", _:
            return read_clock("today", literal(date.today()))
        case "now", _:
            return read_clock("now", literal(datetime.now().astimezone()))
        case function, (count,) if node.type == INTERVAL and function.startswith("to_"):
            return interval_of(count, date_part(function.removeprefix("to_")))
    return node


def _call_in_zone(node: Call, arguments: Sequence[Expression]) -> Expression | None:
    """Rebuild a call whose `arguments` lost their zone to a `timestamp` parameter. Return None if none did."""
    moments = [index for index, coerced in enumerate(node.arguments) if coerced.type == TIMESTAMP]
    zoned = [arguments[index].type for index in moments if zone_of(arguments[index].type)]
    if not zoned:
        return None
    dtype = pl.Datetime("us", zone_of(reduce(lambda one, other: common_type(one, other) or one, zoned)))
    local = [cast(argument, dtype) if index in moments else argument for index, argument in enumerate(arguments)]

    def on(clock: pl.DataType) -> Expression:
        plain = (
            cast(cast(argument, clock), TIMESTAMP) if index in moments else argument
            for index, argument in enumerate(local)
        )
        result = call(node.function, *plain)
        return cast(cast(result, clock), dtype) if result.type == TIMESTAMP else result

    match node.function, node.arguments:
        case _ if dtype == TIMESTAMPTZ:
            return on(dtype)
        case "+" | "-", _ if len(moments) == 1:
            interval = node.arguments[1 - moments[0]]
            if isinstance(interval, Call) and interval.function == "+":  # such as '1 day 2 hours'
                return reduce(
                    lambda start, term: call(node.function, start, term), interval.arguments, local[moments[0]]
                )
            if not _counts_days(interval):
                return on(TIMESTAMPTZ)
            # No days must leave a time where it is, though the wall clock shows it twice.
            start, moved = local[moments[0]], on(dtype)
            return Call(dtype, "case", (call("=", cast(start, TIMESTAMP), cast(moved, TIMESTAMP)), start, moved))
        case "-" | "epoch" | "epoch_ms", _:
            return on(TIMESTAMPTZ)
        # When clocks go back, the wall clock shows an hour twice.
        case "date_trunc", (Literal(value=str(unit)) as part, clock) if unit in _CLOCK_UNITS:
            past = call("-", clock, call("date_trunc", part, clock))
            return cast(call("-", cast(local[1], TIMESTAMPTZ), past), dtype)
        case "date_diff", (Literal(value=str(unit)) as part, _, _) if unit in _CLOCK_UNITS:
            local[1:] = [call("date_trunc", part, moment) for moment in local[1:]]
            return on(TIMESTAMPTZ)
    return on(dtype)


def _counts_days(interval: Expression) -> bool:
    """Return whether an interval is written in days or longer units, which keep the time of day."""
    if isinstance(interval, Call) and interval.function in ("months", "*", "negate", "-"):
        return all(_counts_days(part) for part in interval.arguments if part.type == INTERVAL)
    return isinstance(interval, Days)


def read_clock(function: str, now: Expression) -> Expression:
    """Return the constant for a function such as `today`: the value `now`, unless the clock has been stopped."""
    return _clock_times.get({}).setdefault(function, now)


@contextmanager
def stopped_clock(times: dict[str, Expression]) -> Iterator[None]:
    """Have each function such as `now` keep the value that it first gives, in `times`."""
    token = _clock_times.set(times)
    try:
        yield
    finally:
        _clock_times.reset(token)


class StoppedClock:
    """Binds an expression with the times that it had when it was first bound."""

    def __init__(self, bind: Callable[[Columns], Expression]) -> None:
        self._bind, self._times = bind, dict[str, Expression]()

    def __call__(self, columns: Columns) -> Expression:
        with stopped_clock(self._times):
            return self._bind(columns)
