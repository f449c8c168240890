"""Joins on any condition, made of joins on equal keys."""

from collections.abc import Iterable, Sequence

from pipecfg.sql.query.block import Workspace, parts_of
from pipecfg.sql.query.nesting import Nested, resolved
from pipecfg.tables.columns import EMPTY, INTEGER
from pipecfg.tables.expr.functions import call, row_number_over
from pipecfg.tables.expr.tree import Call, Expression, columns_in
from pipecfg.tables.plan import Filter, How, Join, Plan, Select
from pipecfg.tables.unions import shared_type, stacked, widen

Pair = tuple[Expression, Expression]


def conjuncts(condition: Expression) -> list[Expression]:
    """Conditions that hold together just when this one does. What all sides of an `or` share is among them."""
    match condition:
        case Call(function="and", arguments=arguments):
            return [part for each in arguments for part in conjuncts(each)]
        case Call(function="or", arguments=arguments):
            first, *others = map(conjuncts, arguments)
            return [*(part for part in first if all(part in other for other in others)), condition]
    return [condition]


def filtered(work: Workspace, plan: Plan, conditions: Sequence[Expression]) -> Plan:
    """Subqueries come last, so that they are asked about fewer rows."""
    nested = [each for each in conditions if parts_of([each], Nested)]
    for stage in ([each for each in conditions if each not in nested], nested):
        if stage:
            wider, tests = resolved(work, plan, stage)
            kept = Filter(wider, call("and", *tests) if len(tests) > 1 else tests[0])
            plan = kept if wider is plan else Select(kept, plan.kept())
    return plan


def combined(work: Workspace, sources: Sequence[Plan], conditions: Sequence[Expression]) -> Plan:
    """An inner join of them all. Next is always a table that an equality leads to, if there is one."""
    waiting = list(conditions)

    def narrowed(plan: Plan) -> Plan:
        ready = [each for each in waiting if _within(each, plan)]
        waiting[:] = [each for each in waiting if each not in ready]
        return filtered(work, plan, ready)

    plan, *others = map(narrowed, sources) if len(sources) > 1 else sources
    while others:
        other = next((each for each in others if _equalities(waiting, plan, each)), others[0])
        others.remove(other)
        keys = _equalities(waiting, plan, other)
        waiting[:] = [each for each in waiting if each not in keys]
        plan = on_keys(work, plan, other, keys.values(), "inner" if keys else "cross")
        plan = narrowed(plan) if others else plan
    return filtered(work, plan, waiting)


def outer_join(work: Workspace, left: Plan, right: Plan, conditions: Sequence[Expression], how: How) -> Plan:
    """Any join but an inner one."""
    if how in ("left", "semi", "anti"):
        own = [each for each in conditions if _within(each, right)]
        right, conditions = filtered(work, right, own), [each for each in conditions if each not in own]
    keys = _equalities(conditions, left, right)
    if keys and all(each in keys for each in conditions):
        return on_keys(work, left, right, keys.values(), how)

    # The pairs that match are found first; row numbers then tell which rows are in none.
    left, [ours] = work.add(left, [row_number_over(())])
    right, [theirs] = work.add(right, [row_number_over(())])
    pairs = combined(work, [left, right], conditions)
    partner = work.name("partner")
    plan = pairs
    if how != "right":
        matches = Select(pairs, {partner: ours, **right.kept()})
        plan = Join(left, matches, [(ours.name, partner)], "left" if how == "full" else how)
    if how in ("right", "full"):
        return stacked([plan, Join(right, Select(pairs, {partner: theirs}), [(theirs.name, partner)], "anti")])
    return plan


def on_keys(work: Workspace, left: Plan, right: Plan, pairs: Iterable[Pair], how: How) -> Plan:
    ours, theirs = [], []
    for one, other in pairs:
        dtype = shared_type([("one key", one.type), ("the other", other.type)], "cast one of them to join")
        ours.append(widen(one, INTEGER if dtype == EMPTY else dtype))
        theirs.append(widen(other, ours[-1].type))
    keys = [(work.name("key"), work.name("key")) for _ in ours]
    left = Select(left, left.kept() | {name: value for (name, _), value in zip(keys, ours, strict=True)})
    right = Select(right, right.kept() | {name: value for (_, name), value in zip(keys, theirs, strict=True)})
    return Join(left, right, keys, how)


def _within(value: Expression, plan: Plan) -> bool:
    return columns_in(value) <= plan.columns.keys() and not parts_of([value], Nested)


def _equalities(conditions: Iterable[Expression], left: Plan, right: Plan) -> dict[Expression, Pair]:
    found: dict[Expression, Pair] = {}
    for each in conditions:
        if isinstance(each, Call) and each.function == "=" and all(map(columns_in, each.arguments)):
            for one, other in (each.arguments, each.arguments[::-1]):
                if _within(one, left) and _within(other, right):
                    found[each] = one, other
    return found
