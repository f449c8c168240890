"""Finds the conditions that a source's rows must meet to be of any use, so that it can pass over the others."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce

import polars as pl
from polars.io.plugins import register_io_source

from pipecfg.engines.polars.expressions import filter_rows
from pipecfg.engines.polars.expressions.compiler import can_fail
from pipecfg.tables.columns import Columns
from pipecfg.tables.expr.tree import (
    Column,
    DuckCall,
    Expression,
    and_parts,
    is_rowwise,
    referenced_columns,
    walk,
    with_renamed_columns,
)
from pipecfg.tables.plan import Filter, Join, Plan, Select, Sort, Union

MAX_CONDITIONS, MAX_NODES = 32, 200  # for one plan; in one condition


def required_conditions(plans: Sequence[Plan], roots: Sequence[Plan]) -> dict[Plan, list[Expression]]:
    """Return for each plan some conditions without which its only consumer drops a row. `plans` lists parents first."""
    consumers = Counter([*roots, *(parent for plan in plans if plan.materialized is None for parent in plan.parents)])
    found: dict[Plan, list[Expression]] = {plan: [] for plan in plans}
    for plan in reversed(plans):
        for parent, conditions in _passed_down(plan, found[plan]) if plan.materialized is None else ():
            if consumers[parent] == 1:
                found[parent] = conditions[:MAX_CONDITIONS]
    return found


def _passed_down(plan: Plan, above: list[Expression]) -> list[tuple[Plan, list[Expression]]]:
    match plan:
        case Filter() if is_rowwise(plan.condition):
            return [(plan.parent, [*filter(_is_simple, and_parts(plan.condition)), *above])]
        case Select() if all(map(is_rowwise, plan.outputs.values())):
            names = {name: each.name for name, each in plan.outputs.items() if isinstance(each, Column)}
            kept = {str(place): each for place, each in enumerate(above) if referenced_columns(each) <= names.keys()}
            return [(plan.parent, list(with_renamed_columns(kept, names).values()))]
        case Sort() | Union():
            return [(parent, above) for parent in plan.parents]
        case Join(how="inner" | "left" | "semi" | "anti"):
            sides = plan.parents if plan.how == "inner" and not plan.asof else plan.parents[:1]
            return [(side, [each for each in above if referenced_columns(each) <= {*side.columns}]) for side in sides]
    return []


def _is_simple(condition: Expression) -> bool:
    nodes = list(walk(condition))
    is_small = len(nodes) <= MAX_NODES and not any(isinstance(node, DuckCall) for node in nodes)
    return is_small and bool(referenced_columns(condition))


def infallible(conditions: Sequence[Expression]) -> list[Expression]:
    """Return the conditions that may be tested early, since they raise no error that belongs to a later step."""
    return [each for each in conditions if not any(map(can_fail, walk(each)))]


def filter_all(rows: pl.LazyFrame, conditions: Sequence[Expression]) -> pl.LazyFrame:
    return reduce(filter_rows, conditions, rows)


def as_predicate(conditions: Sequence[Expression], columns: Columns) -> pl.Expr | None:
    """Return the part of the conditions that Polars would hand to a source, so that both engines prune alike."""
    handed: list[pl.Expr | None] = [None]

    def probe(_: list[str] | None, predicate: pl.Expr | None, *__: int | None) -> Iterator[pl.DataFrame]:
        handed.append(predicate)
        yield pl.DataFrame(schema=dict(columns))

    if conditions:
        with suppress(pl.exceptions.PolarsError):  # the query itself tells whether that is an error
            filter_all(register_io_source(probe, schema=dict(columns)), conditions).collect()
    return handed[-1]
