"""Reads text such as `$1,200.50` or `007` by its value, where a step calculates with it or orders by it."""

import polars as pl

from pipecfg.errors import UsageError
from pipecfg.tables.columns import TEXT
from pipecfg.tables.expr.tree import Call, Expression, Literal, can_cast
from pipecfg.tables.written import Reading, reading_of, written_of


def by_value(expression: Expression) -> Expression:
    """Return the values that the text spells. Any other expression, and text with odd cells, is returned as it is."""
    reading = reading_of(expression.type)
    if reading is None or reading.odd_cell:
        return expression
    return read_as(expression, reading.dtype, reading)


def for_ordering(expression: Expression) -> Expression:
    """As `by_value`, but refuse to let a few odd cells make an order alphabetical."""
    reading = reading_of(expression.type)
    if reading and reading.odd_cell:
        advice = "list such cells under `nulls` in `read`, or make the column text under `types` to order it as text"
        raise UsageError(f"this order would be alphabetical: {reading.odd_cell}; {advice}")
    return by_value(expression)


def for_cast(expression: Expression, target: pl.DataType, function: str) -> Expression:
    """Return what a cast starts from. A cast to the column's own type confirms it, so its spelling no longer counts."""
    if written_of(expression.type) is None:
        return expression
    if expression.type == target:
        return Call(type(target)(), "cast", (expression,))
    if function == "exact_cast" or not (target.is_numeric() or target.is_temporal()):
        return expression
    value = by_value(expression)
    return value if can_cast(value.type, target) else expression


def read_as(text: Expression, target: pl.DataType, reading: Reading, function: str = "read_text") -> Expression:
    """Return the text as `types` would read it. Where it does not fit, that fails; `try_read_text` gives null."""
    if reading.doubt:
        raise UsageError(reading.doubt)
    return Call(target, function, (text, Literal(TEXT, reading.convention), Literal(TEXT, reading.unit)))
