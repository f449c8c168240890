"""Applies expressions to a lazy frame."""

from collections.abc import Mapping, Sequence

import polars as pl

from pipecfg.engines.polars.expressions.compiler import Compiler
from pipecfg.engines.polars.expressions.stages import Stages, column
from pipecfg.tables.expr.tree import Expression


def select(frame: pl.LazyFrame, columns: Mapping[str, Expression]) -> pl.LazyFrame:
    """Exactly these columns, for the same rows in the same order."""
    compiler = Compiler(Stages("row"))
    values = [compiler.compile(expression).alias(name) for name, expression in columns.items()]
    # with_columns stretches a constant over the rows, where select would give one row.
    return compiler.stages.add_to(frame).with_columns(values).select(map(column, columns))


def keep(frame: pl.LazyFrame, condition: Expression) -> pl.LazyFrame:
    """The rows for which the condition is true."""
    compiler = Compiler(Stages("row"))
    wanted = compiler.condition(condition)
    kept = compiler.stages.add_to(frame).filter(wanted)
    return kept.drop(compiler.stages.names) if compiler.stages.names else kept


def aggregate(
    frame: pl.LazyFrame, keys: Sequence[str], columns: Mapping[str, Expression], *, ordered: bool
) -> pl.LazyFrame:
    """The keys, then the columns, for each group; without keys, for one group. `ordered` is by first appearance."""
    rows = Compiler(Stages("row"))
    groups = Compiler(Stages("group"), rows)
    values = [groups.compile(expression).alias(name) for name, expression in columns.items()]
    reductions = [reduction.alias(name) for name, reduction in groups.reductions.items()]
    frame = rows.stages.add_to(frame)
    if keys:
        frame = frame.group_by(map(column, keys), maintain_order=ordered).agg(reductions)
    else:
        frame = frame.select(reductions or pl.len())
    return groups.stages.add_to(frame).with_columns(values).select(map(column, dict.fromkeys([*keys, *columns])))
