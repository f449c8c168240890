"""Calls on timestamps that have a zone, rewritten as calls on the zone's wall clock or on instants in UTC."""

from collections.abc import Callable, Sequence
from functools import reduce

import polars as pl

from pipecfg.tables.columns import TIMESTAMP, TIMESTAMPTZ, common_type, zone_of
from pipecfg.tables.expr.coercion import cast
from pipecfg.tables.expr.intervals import Days
from pipecfg.tables.expr.literals import INTERVAL
from pipecfg.tables.expr.tree import Call, Expression, Literal

_CLOCK_UNITS = ("hour", "minute", "second", "millisecond", "microsecond")


def call_in_zone(node: Call, arguments: Sequence[Expression], call: Callable[..., Expression]) -> Expression | None:
    """Rebuild a call whose `arguments` lost their zone to a `timestamp` parameter. Return None if none did."""
    moments = [index for index, coerced in enumerate(node.arguments) if coerced.type == TIMESTAMP]
    zoned = [arguments[index].type for index in moments if zone_of(arguments[index].type)]
    if not zoned:
        return None
    dtype = pl.Datetime("us", zone_of(reduce(lambda one, other: common_type(one, other) or one, zoned)))
    local = [cast(each, dtype) if index in moments else each for index, each in enumerate(arguments)]

    def on(clock: pl.DataType) -> Expression:
        plain = (cast(cast(each, clock), TIMESTAMP) if index in moments else each for index, each in enumerate(local))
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
            return on(dtype if _counts_days(interval) else TIMESTAMPTZ)
        case "-" | "epoch" | "epoch_ms", _:
            return on(TIMESTAMPTZ)
        # When clocks go back, the wall clock shows an hour twice.
        case "date_trunc", (Literal(value=str(unit)) as part, clock) if unit in _CLOCK_UNITS:
            return call("-", local[1], call("-", clock, call("date_trunc", part, clock)))
        case "date_diff", (Literal(value=str(unit)) as part, _, _) if unit in _CLOCK_UNITS:
            local[1:] = [call("date_trunc", part, each) for each in local[1:]]
            return on(TIMESTAMPTZ)
    return on(dtype)


def _counts_days(interval: Expression) -> bool:
    """Return whether an interval is written in days or longer units, which keep the time of day."""
    if isinstance(interval, Call) and interval.function in ("months", "*", "negate", "-"):
        return all(_counts_days(part) for part in interval.arguments if part.type == INTERVAL)
    return isinstance(interval, Days)
