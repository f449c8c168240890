"""A literal such as `0.1` is a decimal, so that arithmetic with it is exact. It makes no decimal column."""

from collections.abc import Iterable
from decimal import Decimal

import polars as pl
from sqlglot import exp

from pipecfg.sql.parse import parameter_value
from pipecfg.tables.columns import FLOAT
from pipecfg.tables.expr.coercion import cast
from pipecfg.tables.expr.literals import Parameter
from pipecfg.tables.expr.tree import AggregateCall, Call, Column, Expression, Literal, Window


def float_unless_asked(expression: Expression, node: exp.Expr, aliases: Iterable[Expression]) -> Expression:
    """Cast a decimal result to float, unless a decimal column, a decimal value or a cast in `node` has made it one."""
    target = with_floats(expression.type)
    if target == expression.type or any(each.is_type("decimal") for each in node.find_all(exp.DataType)):
        return expression
    known, seen, waiting = {id(each) for each in aliases}, set(), [expression]
    while waiting:
        if id(part := waiting.pop()) in seen or with_floats(part.type) == part.type:
            continue
        seen.add(id(part))
        is_huge = isinstance(part, Literal) and getattr(part.type, "scale", 1) == 0 and abs(part.value or 0) >= 2**63  # type: ignore[arg-type]
        if isinstance(part, Column | Parameter) or id(part) in known or is_huge:
            return expression
        if isinstance(part, Window):
            waiting.append(part.function)
        elif isinstance(part, Call | AggregateCall):
            waiting += part.arguments
    return cast(expression, target)


def asks_for_decimals(query: exp.Expr, dtypes: Iterable[pl.DataType]) -> bool:
    """Return whether the query has decimals other than literals such as `0.1`. `dtypes` are its tables' types."""
    numbers = (each.name for each in query.find_all(exp.Literal) if not each.is_string)
    return (
        any(with_floats(dtype) != dtype for dtype in dtypes)
        or any(each.is_type("decimal") for each in query.find_all(exp.DataType))
        or any(_is_decimal(parameter_value(each)) for each in query.find_all(exp.Placeholder))
        or any(number.isdigit() and _is_decimal(int(number)) for number in numbers)
    )


def _is_decimal(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_decimal, value))
    return isinstance(value, Decimal) or (isinstance(value, int) and abs(value) >= 2**63)


def with_floats(dtype: pl.DataType) -> pl.DataType:
    if isinstance(dtype, pl.List):
        return pl.List(with_floats(dtype.inner))  # type: ignore[arg-type]
    if isinstance(dtype, pl.Struct):
        return pl.Struct({name: with_floats(field) for name, field in pl.Schema(dtype.to_schema()).items()})
    return FLOAT if dtype.is_decimal() else dtype
