"""Works out where row order is observable. Keeping it costs time, so everywhere else it is dropped.

An aggregate lists its groups in order of first appearance, but does not need its rows in order for that. Joins
beneath it number their inputs' rows instead, and are then free to hold the smaller side in memory.
"""

from collections import Counter
from collections.abc import Sequence
from enum import IntEnum

from pipecfg.tables.expr.tree import Column, depends_on_order
from pipecfg.tables.plan import Aggregate, Barrier, Distinct, Explode, Filter, Join, Plan, Select, Sort, Union

MAX_NUMBERED = 4  # row numbers have 32 bits, and are compared as one of 128


class RowOrder(IntEnum):
    """How much of its row order a plan must deliver."""

    NONE = 0
    NUMBERED = 1  # rows in order, or else with columns that tell their order
    SORTED = 2


def required_order(plans: Sequence[Plan], roots: Sequence[Plan], consumers: Counter[Plan]) -> dict[Plan, RowOrder]:
    """Return the row order that each plan must deliver. `plans` must list parents first."""
    tables: dict[Plan, int] = {}  # how many numbered inputs it would have
    for plan in plans:
        carried = (
            plan.parents[:1] if isinstance(plan, Select | Filter | Barrier | Join) and plan.materialized is None else ()
        )
        carried = plan.parents if carried and isinstance(plan, Join) and plan.how in ("inner", "left") else carried
        tables[plan] = sum(tables[parent] for parent in carried) or 1
    required = dict.fromkeys(plans, RowOrder.NONE) | dict.fromkeys(roots, RowOrder.SORTED)
    for plan in reversed(plans):
        if required[plan] == RowOrder.NUMBERED and (
            consumers[plan] > 1 or tables[plan] > MAX_NUMBERED or not _can_number(plan)
        ):
            required[plan] = RowOrder.SORTED
        if plan.materialized is None:
            for parent, need in zip(plan.parents, _required_of_parents(plan, required[plan]), strict=True):
                required[parent] = max(required[parent], need)
    return required


def _can_number(plan: Plan) -> bool:
    if isinstance(plan, Join):
        return plan.how in ("inner", "left", "semi", "anti") and not plan.asof
    return isinstance(plan, Select | Filter | Barrier) and not _is_order_sensitive(plan)


def _is_order_sensitive(plan: Plan) -> bool:
    if isinstance(plan, Filter):
        return depends_on_order(plan.condition)
    outputs = plan.outputs.values() if isinstance(plan, Select | Aggregate) else ()
    return any(depends_on_order(expression) for expression in outputs if not isinstance(expression, Column))


def _required_of_parents(plan: Plan, need: RowOrder) -> list[RowOrder]:
    match plan:
        case _ if _is_order_sensitive(plan):
            return [RowOrder.SORTED]
        case Aggregate():
            return [RowOrder.NUMBERED if need and plan.keys else RowOrder.NONE]
        case Sort():
            return [RowOrder.SORTED if need and not _has_no_ties(plan) else RowOrder.NONE]
        case Join(asof=None, how="semi" | "anti"):
            return [need, RowOrder.NONE]
        case Select() | Filter() | Barrier() | Join(asof=None) | Union() | Explode():
            return [need] * len(plan.parents)
        case Distinct() if set(plan.keys) == set(plan.columns):
            return [need]
    return [RowOrder.SORTED] * len(plan.parents)


def _has_no_ties(sort: Sort) -> bool:
    """Return whether the sort keys include all the keys of an aggregate or distinct beneath it."""
    names, plan = {key.column for key in sort.keys}, sort.parent
    while isinstance(plan, Select | Filter | Barrier):
        if isinstance(plan, Select):
            names = {
                expression.name
                for name, expression in plan.outputs.items()
                if name in names and isinstance(expression, Column)
            }
        plan = plan.parent
    return isinstance(plan, Aggregate | Distinct) and names >= set(plan.keys)
