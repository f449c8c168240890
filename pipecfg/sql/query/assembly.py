"""Builds the plan of a bound SELECT, in SQL's order of work."""

from collections.abc import Sequence
from dataclasses import replace

from pipecfg.errors import UsageError
from pipecfg.sql.query.block import Block, Workspace, parts_of, plain, rewritten
from pipecfg.sql.query.joins import combined, filtered
from pipecfg.sql.query.nesting import Domain, resolved
from pipecfg.tables import plan as plans
from pipecfg.tables.columns import EMPTY
from pipecfg.tables.expr.functions import call, count_rows, row_number_over
from pipecfg.tables.expr.literals import NULL, literal
from pipecfg.tables.expr.tree import Aggregate, Column, Expression, Literal, Window
from pipecfg.tables.plan import Distinct, Filter, Join, Limit, Order, Plan, Select, Sort


def assemble(work: Workspace, block: Block, domain: Domain | None = None) -> tuple[Plan, list[Column]]:
    """The plan, and its column for each output. With a domain, each of its rows gets an answer of its own."""
    plan = combined(work, [domain.plan, *block.sources] if domain else block.sources, block.conditions)
    apart = [plan.column(domain.key)] if domain else []
    values = [_partitioned(value, apart) for value in block.late_expressions()]
    if block.keys is not None:
        plan, values = _grouped(work, plan, block.keys, values, domain)
    qualify = values.pop() if block.qualify else None
    if block.having:
        plan = filtered(work, plan, [values.pop()])
    if qualify:
        windows = parts_of([*values, qualify], Window)
        plan, columns = _computed(work, plan, windows)
        known: dict[Expression, Expression] = dict(zip(windows, columns, strict=True))
        plan = filtered(work, plan, [rewritten(qualify, known.get)])
        values = [rewritten(value, known.get) for value in values]

    plan, columns = _computed(work, plan, values)
    outputs, rest = columns[: len(block.outputs)], columns[len(block.outputs) :]
    if block.distinct and outputs:
        plan = Distinct(plan, _names([*apart, *outputs]))
    order: dict[str, Order] = {}
    for key, column in zip(block.order, rest, strict=False):
        if column.type != EMPTY:
            order.setdefault(column.name, Order(column.name, key.descending, key.nulls_last))
    if order:
        plan = Sort(plan, list(order.values()))
    if block.distinct_on:
        plan = Distinct(plan, _names([*apart, *rest[len(block.order) :]]))
    return _limited(work, plan, block, apart), outputs


def _names(columns: Sequence[Column]) -> list[str]:
    return list(dict.fromkeys(column.name for column in columns))


def _computed(work: Workspace, plan: Plan, values: Sequence[Expression]) -> tuple[Plan, list[Column]]:
    return work.add(*resolved(work, plan, values))


def _partitioned(value: Expression, apart: Sequence[Column]) -> Expression:
    def change(part: Expression) -> Expression | None:
        return replace(part, partition=(*apart, *part.partition)) if isinstance(part, Window) else None

    return rewritten(value, change) if apart else value


def _grouped(
    work: Workspace, plan: Plan, keys: Sequence[Expression], values: Sequence[Expression], domain: Domain | None
) -> tuple[Plan, list[Expression]]:
    """The groups, and the values in terms of their columns."""
    aggregates = parts_of(values, Aggregate) or [count_rows()]
    plan, key_columns = _computed(work, plan, keys)
    plan, reductions = resolved(work, plan, aggregates)
    results = {work.name("total"): each for each in reductions}
    outer = list(domain.plan.columns) if domain else []
    known: dict[Expression, Expression] = {plan.column(name): plan.column(name) for name in outer}
    known |= {key: column for key, column in zip(keys, key_columns, strict=True) if not isinstance(key, Literal)}
    known |= {each: Column(each.type, name) for each, name in zip(aggregates, results, strict=True)}
    if domain and not keys:  # an aggregate over no rows still gives a row
        plan, key = plans.Aggregate(plan, [domain.key], results), work.name("combination")
        totals = Select(plan, {key: plan.column(domain.key), **plan.kept(results)})
        plan = Join(domain.plan, totals, [(domain.key, key)], "left")
        counts = [each for each in aggregates if isinstance(each, Aggregate) and each.function == "count"]
        known |= {each: call("coalesce", known[each], literal(0)) for each in counts}
    else:
        plan = plans.Aggregate(plan, list(dict.fromkeys([*outer, *_names(key_columns)])), results)

    def change(part: Expression) -> Expression | None:
        if isinstance(part, Column) and part not in known:
            if work.lenient and part.type == EMPTY:  # it may have been assumed of the wrong table
                return NULL
            name = plain(part.name)
            cure = f"add it to GROUP BY, or use an aggregate such as max({name})"
            raise UsageError(f"'{name}' has many values in a group; {cure}", name)
        return known.get(part)

    return plan, [rewritten(value, change) for value in values]


def _limited(work: Workspace, plan: Plan, block: Block, apart: Sequence[Column]) -> Plan:
    if block.limit is None and not block.offset:
        return plan
    if not apart:
        return Limit(plan, block.limit, block.offset)
    plan, [place] = work.add(plan, [row_number_over(apart)])
    plan = Filter(plan, call(">", place, literal(block.offset)))
    return plan if block.limit is None else Filter(plan, call("<=", place, literal(block.offset + block.limit)))
