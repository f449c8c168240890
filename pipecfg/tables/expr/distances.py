"""A distance along a column of numbers or dates, as a config spells it: `5`, `0.25` or `2 hours`."""

import re
from datetime import datetime, timedelta
from typing import NamedTuple

import polars as pl

from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.tables.columns import DATE, type_name
from pipecfg.tables.expr.coercion import widened_type
from pipecfg.tables.expr.intervals import add_interval, has_months, parse_interval
from pipecfg.tables.expr.literals import fold_cast, literal, parse_number
from pipecfg.tables.expr.tree import Expression, Literal

_SHORTEST_MONTH = datetime(2023, 2, 1)


class Distance(NamedTuple):
    value: Expression
    size: float  # the number, or about how many seconds
    has_months: bool = False


def parse_distance(text: str, dtype: pl.DataType, what: str, *, is_step: bool = True) -> Distance:
    """Parse the argument `what` for a column of `dtype`. A step must lead from one value of the type to another."""
    is_number = bool(re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", text.strip(), re.IGNORECASE))
    if is_number != dtype.is_numeric() and dtype != DATE:
        like = "a number" if dtype.is_numeric() else "an interval such as '2 hours'"
        raise ColumnTypeError(f"the column is {type_name(dtype)}, so '{what}' takes {like}, not '{text}'", text)
    if dtype.is_numeric():
        number = parse_number(text.strip())
        exact = number if number.type == widened_type(dtype) else fold_cast(number, widened_type(dtype))
        distance, fits = Distance(exact or number, float(text)), exact is not None
    else:
        interval = parse_interval(f"{text} days" if is_number else text)
        end = add_interval(literal(_SHORTEST_MONTH), "+", interval)
        if not (isinstance(end, Literal) and isinstance(end.value, datetime)):
            raise UsageError(f"'{what}' is too long an interval: {text}", text)
        length = end.value - _SHORTEST_MONTH
        distance = Distance(interval, length.total_seconds(), has_months(interval))
        fits = dtype != DATE or not length % timedelta(days=1)
    if distance.size < 0 or (is_step and not distance.size):
        raise UsageError(f"'{what}' must be {'above 0' if is_step else '0 or more'}, not {text}", text)
    if is_step and not fits:
        raise ColumnTypeError(f"the column is {type_name(dtype)}, which has no steps of {text}; cast it first", text)
    return distance
