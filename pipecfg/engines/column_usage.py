"""Finds the columns that a query uses. A file's other columns are not parsed, so they cannot cause an error."""

from collections.abc import Iterable, Sequence

from pipecfg.tables.expr.tree import Column, Expression, referenced_columns
from pipecfg.tables.plan import (
    Aggregate,
    Barrier,
    Distinct,
    Explode,
    Filter,
    Join,
    Plan,
    Query,
    RangeJoin,
    Select,
    Sort,
)


def used_columns(plans: Sequence[Plan], roots: Iterable[Plan]) -> dict[Plan, set[str]]:
    """Return the columns of each plan that the roots need. `plans` must list parents first."""
    used = {plan: set[str]() for plan in plans} | {root: set(root.columns) for root in roots}
    for plan in reversed(plans):
        if plan.materialized is None and plan.held is None and plan.parents:
            names = input_columns(plan, used[plan])
            for parent in plan.parents:
                used[parent] |= names & parent.columns.keys()
    return used


def input_columns(plan: Plan, wanted: set[str]) -> set[str]:
    """Return the columns of its parents that the plan needs, to give the `wanted` ones."""
    match plan:
        case Select():
            return _referenced_columns(plan.outputs[name] for name in wanted)
        case Aggregate():
            return {*plan.keys, *_referenced_columns(plan.outputs[name] for name in wanted & plan.outputs.keys())}
        case Filter():
            return wanted | referenced_columns(plan.condition)
        case Sort():
            return wanted | {key.column for key in plan.keys}
        case Distinct():
            return wanted | set(plan.keys)
        case Barrier():
            return wanted | set(plan.names)
        case Explode():
            return wanted | set(plan.lists)
        case Join():
            return wanted.union(*plan.keys, plan.asof or ())
        case RangeJoin():
            return wanted.union(*((ours, theirs) for ours, _, theirs in plan.tests))
        case Query():
            return set().union(*(table.columns for table in plan.parents))
    return wanted


def _referenced_columns(expressions: Iterable[Expression]) -> set[str]:
    return set().union(
        *(
            {expression.name} if isinstance(expression, Column) else referenced_columns(expression)
            for expression in expressions
        )
    )
