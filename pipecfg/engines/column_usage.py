"""Which columns a query really uses. Only those of a file are typed, and so only those can be at fault."""

from collections.abc import Iterable, Sequence

from pipecfg.tables.expr.tree import Column, Expression, columns_in
from pipecfg.tables.plan import Aggregate, Distinct, Explode, Filter, Join, Plan, Select, Sort


def used_columns(plans: Sequence[Plan], roots: Iterable[Plan]) -> dict[Plan, set[str]]:
    """`plans` has parents first."""
    used = {plan: set[str]() for plan in plans} | {root: set(root.columns) for root in roots}
    for plan in reversed(plans):
        if plan.held is None and plan.parents:
            names = _inputs(plan, used[plan])
            for parent in plan.parents:
                used[parent] |= names & parent.columns.keys()
    return used


def _inputs(plan: Plan, wanted: set[str]) -> set[str]:
    match plan:
        case Select():
            return _within(plan.outputs[name] for name in wanted)
        case Aggregate():
            return {*plan.keys, *_within(plan.outputs[name] for name in wanted & plan.outputs.keys())}
        case Filter():
            return wanted | columns_in(plan.condition)
        case Sort():
            return wanted | {key.column for key in plan.keys}
        case Distinct():
            return wanted | set(plan.keys)
        case Explode():
            return wanted | set(plan.lists)
        case Join():
            return wanted.union(*plan.keys, plan.asof or ())
    return wanted


def _within(expressions: Iterable[Expression]) -> set[str]:
    return set().union(*({each.name} if isinstance(each, Column) else columns_in(each) for each in expressions))
