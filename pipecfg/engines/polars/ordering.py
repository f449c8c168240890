"""Where the order of rows can be seen. Keeping it costs time, so everywhere else it is dropped.

An aggregate lists its groups in order of first appearance, but does not need its rows in order for that. Joins
beneath it number their inputs' rows instead, and are then free to hold the smaller side in memory.
"""

from collections import Counter
from collections.abc import Sequence
from enum import IntEnum

from pipecfg.tables.expr.tree import Column, depends_on_order
from pipecfg.tables.plan import Aggregate, Distinct, Explode, Filter, Join, Plan, Select, Sort, Union

MAX_NUMBERED = 4  # row numbers have 32 bits, and are compared as one of 128


class Need(IntEnum):
    NOTHING = 0
    NUMBERS = 1  # rows in order, or else with columns that tell their order
    ORDER = 2


def needs(plans: Sequence[Plan], roots: Sequence[Plan], readers: Counter[Plan]) -> dict[Plan, Need]:
    """What each plan must deliver. `plans` has parents first."""
    tables: dict[Plan, int] = {}  # how many numbered inputs it would have
    for plan in plans:
        carried = plan.parents[:1] if isinstance(plan, Select | Filter | Join) and plan.held is None else ()
        carried = plan.parents if carried and isinstance(plan, Join) and plan.how in ("inner", "left") else carried
        tables[plan] = sum(tables[parent] for parent in carried) or 1
    found = dict.fromkeys(plans, Need.NOTHING) | dict.fromkeys(roots, Need.ORDER)
    for plan in reversed(plans):
        if found[plan] == Need.NUMBERS and (readers[plan] > 1 or tables[plan] > MAX_NUMBERED or not _can_number(plan)):
            found[plan] = Need.ORDER
        if plan.held is None:
            for parent, need in zip(plan.parents, _of_parents(plan, found[plan]), strict=True):
                found[parent] = max(found[parent], need)
    return found


def _can_number(plan: Plan) -> bool:
    if isinstance(plan, Join):
        return plan.how in ("inner", "left", "semi", "anti") and not plan.asof
    return isinstance(plan, Select | Filter) and not _sees_order(plan)


def _sees_order(plan: Plan) -> bool:
    if isinstance(plan, Filter):
        return depends_on_order(plan.condition)
    outputs = plan.outputs.values() if isinstance(plan, Select | Aggregate) else ()
    return any(depends_on_order(each) for each in outputs if not isinstance(each, Column))


def _of_parents(plan: Plan, need: Need) -> list[Need]:
    match plan:
        case _ if _sees_order(plan):
            return [Need.ORDER]
        case Aggregate():
            return [Need.NUMBERS if need and plan.keys else Need.NOTHING]
        case Sort():
            return [Need.ORDER if need and not _has_no_ties(plan) else Need.NOTHING]
        case Join(asof=None, how="semi" | "anti"):
            return [need, Need.NOTHING]
        case Select() | Filter() | Join(asof=None) | Union() | Explode():
            return [need] * len(plan.parents)
        case Distinct() if set(plan.keys) == set(plan.columns):
            return [need]
    return [Need.ORDER] * len(plan.parents)


def _has_no_ties(sort: Sort) -> bool:
    """Whether it sorts by all the keys of an aggregate beneath it."""
    names, plan = {key.column for key in sort.keys}, sort.parent
    while isinstance(plan, Select | Filter):
        if isinstance(plan, Select):
            names = {each.name for name, each in plan.outputs.items() if name in names and isinstance(each, Column)}
        plan = plan.parent
    return isinstance(plan, Aggregate | Distinct) and names >= set(plan.keys)
