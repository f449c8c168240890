"""Builds the plan of a bound SELECT, clause by clause in SQL's order of evaluation."""

from collections.abc import Container, Sequence
from dataclasses import replace

from pipecfg.column import EMPTY
from pipecfg.expressions.functions import call, count_rows, row_number_over
from pipecfg.expressions.literals import NULL, literal
from pipecfg.expressions.tree import AggregateCall, Column, Expression, Literal, Unsupported, Window
from pipecfg.sql.query.joins import (
    BoundSelect,
    Domain,
    QueryState,
    apply_filters,
    decorrelate,
    equi_join,
    find_all,
    inner_join,
    strip_suffixes,
    transform,
)
from pipecfg.tables import plan as plans
from pipecfg.tables.combining import sorted_by
from pipecfg.tables.plan import Distinct, Filter, Limit, Order, Plan, Select


def build_plan(state: QueryState, select: BoundSelect, domain: Domain | None = None) -> tuple[Plan, list[Column]]:
    """Return the plan and its column for each output. With a domain, evaluate the SELECT for each domain row."""
    plan = inner_join(state, [domain.plan, *select.sources] if domain else select.sources, select.conditions)
    domain_keys = list(domain.keys) if domain else []
    values = [_partition_windows(value, domain_keys) for value in select.post_group_expressions()]
    if select.keys is not None:
        plan, values = _group(state, plan, select.keys, values, domain, select.stages)
    qualify = values.pop() if select.qualify else None
    if select.having:
        plan = apply_filters(state, plan, [values.pop()])
    for name, value in zip(select.stages, values, strict=False):
        plan, [column] = _compute_columns(state, plan, [value])
        plan = Select(plan, plan.kept() | {name: column})
    values = values[len(select.stages) :]
    if qualify:
        windows = find_all([*values, qualify], Window)
        plan, columns = _compute_columns(state, plan, windows)
        replacements: dict[Expression, Expression] = dict(zip(windows, columns, strict=True))
        plan = apply_filters(state, plan, [transform(qualify, replacements.get)])
        values = [transform(value, replacements.get) for value in values]

    plan, columns = _compute_columns(state, plan, values)
    outputs, rest = columns[: len(select.outputs)], columns[len(select.outputs) :]
    if select.distinct and outputs:
        plan = Distinct(plan, _unique_names([*domain_keys, *outputs]))
    order: dict[str, Order] = {}
    for key, column in zip(select.order, rest, strict=False):
        if column.type != EMPTY:
            order.setdefault(column.name, Order(column.name, key.descending, key.nulls_last))
    if order:
        plan = sorted_by(plan, list(order.values()))
    if select.distinct_on:
        plan = Distinct(plan, _unique_names([*domain_keys, *rest[len(select.order) :]]))
    return _apply_limit(state, plan, select, domain_keys), outputs


def _unique_names(columns: Sequence[Column]) -> list[str]:
    return list(dict.fromkeys(column.name for column in columns))


def _compute_columns(state: QueryState, plan: Plan, values: Sequence[Expression]) -> tuple[Plan, list[Column]]:
    return state.add_columns(*decorrelate(state, plan, values))


def _partition_windows(value: Expression, domain_keys: Sequence[Column]) -> Expression:
    def change(part: Expression) -> Expression | None:
        return replace(part, partition=(*domain_keys, *part.partition)) if isinstance(part, Window) else None

    return transform(value, change) if domain_keys else value


def _group(
    state: QueryState,
    plan: Plan,
    keys: Sequence[Expression],
    values: Sequence[Expression],
    domain: Domain | None,
    stages: Container[str],
) -> tuple[Plan, list[Expression]]:
    """Return the grouped plan, and the values rewritten in terms of its columns."""
    aggregates = find_all(values, AggregateCall) or [count_rows()]
    plan, key_columns = _compute_columns(state, plan, keys)
    plan, reductions = decorrelate(state, plan, aggregates)
    results = {state.unique_name("total"): aggregate for aggregate in reductions}
    outer = list(domain.plan.columns) if domain else []
    replacements: dict[Expression, Expression] = {plan.column(name): plan.column(name) for name in outer}
    replacements |= {key: column for key, column in zip(keys, key_columns, strict=True) if not isinstance(key, Literal)}
    replacements |= {
        aggregate: Column(aggregate.type, name) for aggregate, name in zip(aggregates, results, strict=True)
    }
    if domain and not keys:  # an aggregate over no rows still gives a row
        plan, copies = (
            plans.Aggregate(plan, domain.names, results),
            {state.unique_name(key.name): key for key in domain.keys},
        )
        totals = Select(plan, {**copies, **plan.kept(results)})
        plan = equi_join(
            state,
            domain.plan,
            totals,
            zip(domain.keys, map(totals.column, copies), strict=True),
            "left",
            nulls_match=True,
        )
        counts = [
            aggregate
            for aggregate in aggregates
            if isinstance(aggregate, AggregateCall) and aggregate.function == "count"
        ]
        replacements |= {aggregate: call("coalesce", replacements[aggregate], literal(0)) for aggregate in counts}
    else:
        plan = plans.Aggregate(plan, list(dict.fromkeys([*outer, *_unique_names(key_columns)])), results)

    def change(part: Expression) -> Expression | None:
        if isinstance(part, Column) and part not in replacements and part.name not in stages:
            if state.lenient and part.type == EMPTY:  # it may have been assumed of the wrong table
                return NULL
            name = strip_suffixes(part.name)
            hint = f"add it to GROUP BY, or use an aggregate such as max({name})"
            raise Unsupported(f"'{name}' has many values in a group; {hint}", name)
        return replacements.get(part)

    return plan, [transform(value, change) for value in values]


def _apply_limit(state: QueryState, plan: Plan, select: BoundSelect, domain_keys: Sequence[Column]) -> Plan:
    if select.limit is None and not select.offset:
        return plan
    if not domain_keys:
        return Limit(plan, select.limit, select.offset)
    plan, [row_number] = state.add_columns(plan, [row_number_over(domain_keys)])
    plan = Filter(plan, call(">", row_number, literal(select.offset)))
    return plan if select.limit is None else Filter(plan, call("<=", row_number, literal(select.offset + select.limit)))
