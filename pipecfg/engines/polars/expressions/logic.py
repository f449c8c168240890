"""Comparisons and conditional functions."""

from collections.abc import Callable, Sequence

import polars as pl

from pipecfg.column import BOOLEAN, EMPTY
from pipecfg.engines.polars.expressions.base import CallSite, Implementation, method


def reduce_balanced(combine: Callable[[pl.Expr, pl.Expr], pl.Expr], values: Sequence[pl.Expr]) -> pl.Expr:
    """Combine the values in a balanced tree, since Polars is slow to plan a deep one."""
    half = len(values) // 2
    return (
        combine(reduce_balanced(combine, values[:half]), reduce_balanced(combine, values[half:])) if half else values[0]
    )


def _comparison(name: str) -> Implementation:
    def compare(site: CallSite, left: pl.Expr, right: pl.Expr) -> pl.Expr:
        if any(argument.type == EMPTY for argument in site.arguments):
            return pl.lit(None, BOOLEAN)
        return method(name)(site, left, right)

    return compare


def _in(site: CallSite, value: pl.Expr, _: pl.Expr) -> pl.Expr:
    options = pl.Series(site.constant(1), dtype=site.source)
    found = value.is_in(pl.lit(options.drop_nulls()).implode())
    return found | pl.lit(None, BOOLEAN) if options.has_nulls() else found


def _greatest(site: CallSite, *values: pl.Expr) -> pl.Expr:
    if not site.type.is_float():
        return pl.max_horizontal(values)
    has_nan = pl.any_horizontal(value.is_nan() for value in values)  # in SQL, NaN is above every number
    return pl.when(has_nan).then(float("nan")).otherwise(pl.max_horizontal(values))


def _field(site: CallSite, record: pl.Expr, _: pl.Expr) -> pl.Expr:
    """Select a struct field; by index if Polars would read its name as a pattern."""
    assert isinstance(site.source, pl.Struct)
    if (name := site.constant(1)) != "*" and not name.startswith("^"):
        return record.struct.field(name)
    names = [field.name for field in site.source.fields]
    return record.struct.rename_fields(list(map(str, range(len(names))))).struct[names.index(name)]


FUNCTIONS: dict[str, Implementation] = {
    "=": _comparison("eq"),
    "<>": _comparison("ne"),
    "<": _comparison("lt"),
    "<=": _comparison("le"),
    ">": _comparison("gt"),
    ">=": _comparison("ge"),
    "is_not_distinct": method("eq_missing"),
    "is_null": method("is_null"),
    "in": _in,
    "nullif": lambda _, value, other: pl.when(value.ne_missing(other)).then(value),
    "greatest": _greatest,
    "least": lambda _, *values: pl.min_horizontal(values),
    "field": _field,
    "require": lambda _, holds: (holds.cast(pl.Int8) - 1).cast(pl.UInt8) == 0,  # true, or the cast fails
}
