"""Binds subqueries in expressions: scalar, EXISTS, IN, ANY and ALL. Each becomes joins that keep the outer rows."""

from collections.abc import Callable, Sequence
from functools import partial

from sqlglot import exp

from pipecfg.column import BOOLEAN
from pipecfg.errors import UsageError
from pipecfg.expressions.coercion import coerce, unify
from pipecfg.expressions.functions import aggregate_by_name, call, case, count_rows
from pipecfg.expressions.literals import NULL, literal
from pipecfg.expressions.tree import Column, Expression, UnknownSyntax, referenced_columns
from pipecfg.sql.bind import bind_node
from pipecfg.sql.query.builder import build_plan
from pipecfg.sql.query.joins import (
    BoundSelect,
    Domain,
    QueryState,
    SubqueryCall,
    equi_join,
    find_all,
    inner_join,
    is_inequality,
    range_join,
)
from pipecfg.sql.query.scope import OuterQuery, QueryScope
from pipecfg.tables.plan import Aggregate, Distinct, Filter, Join, Plan, Select, to_compute
from pipecfg.text import counting

PlanAndValue = tuple[Plan, Expression]

# Each comparison, and its opposite: `x > all (…)` is `not x <= any (…)`.
_COMPARISONS: dict[type[exp.Expr], tuple[str, str]] = {
    exp.EQ: ("=", "<>"),
    exp.NEQ: ("<>", "="),
    exp.LT: ("<", ">="),
    exp.LTE: ("<=", ">"),
    exp.GT: (">", "<="),
    exp.GTE: (">=", "<"),
}


def bind_subquery(
    state: QueryState, bind_query: Callable[[exp.Expr, OuterQuery], BoundSelect], node: exp.Expr, scope: QueryScope
) -> Expression | None:
    operator, is_all, subjects = None, False, []
    if isinstance(node, exp.In) and node.args.get("query"):
        query, operator = node.args["query"], "="
    elif type(node) in _COMPARISONS and isinstance(node.expression, exp.Any | exp.All):
        query, is_all = node.expression.this, isinstance(node.expression, exp.All)
        operator = _COMPARISONS[type(node)][is_all]
    else:
        query = node.this if isinstance(node, exp.Exists) else node
    if not isinstance(query, exp.Query):
        return None
    if operator:
        subjects = node.this.expressions if isinstance(node.this, exp.Tuple) else [node.this]
    if len(subjects) > 1 and not (isinstance(node, exp.In) and _is_top_level_predicate(node)):
        raise UnknownSyntax(
            "several values can be compared with a subquery only by IN, right in WHERE; use EXISTS", "in"
        )

    select = bind_query(query, outer := OuterQuery(scope, state))
    correlated = tuple(column.name for column in outer.used.values())
    if isinstance(node, exp.Exists):
        return SubqueryCall(BOOLEAN, "a subquery", tuple(outer.used), correlated, partial(_exists, state, select))
    width = len(subjects) or 1
    if len(select.outputs) != width:
        if not (scope.lenient and query.is_star):
            raise UsageError(f"this subquery must give {counting(width, 'column')}, not {len(select.outputs)}", "(")
        select.outputs = [*select.outputs, *[("", NULL)] * width][:width]
    if not operator:
        dtype = select.outputs[0][1].type
        return SubqueryCall(dtype, "a subquery", tuple(outer.used), correlated, partial(_scalar, state, select))
    pairs = zip(subjects, select.outputs, strict=True)
    compared = [unify([bind_node(item, scope), Column(value.type, name)], "in")[0] for item, (name, value) in pairs]
    is_lookup = operator == "=" and not correlated and not find_all(compared, SubqueryCall)
    join, semi_join = partial(_any, state, select, operator), partial(_among, state, select) if is_lookup else None
    test = SubqueryCall(BOOLEAN, "a subquery", (*outer.used, *compared), correlated, join, semi_join)
    return call("not", test) if is_all else test


def _is_top_level_predicate(node: exp.Expr) -> bool:
    """Return whether only AND and OR separate the node from WHERE, so null acts as false."""
    parent = node.parent
    while isinstance(parent, exp.And | exp.Or | exp.Paren):
        parent = parent.parent
    return isinstance(parent, exp.Where)


def _join_aggregates(
    state: QueryState, plan: Plan, rows: Plan, domain: Domain | None, *aggregates: Expression
) -> tuple[Plan, list[Column]]:
    """Join aggregates of the subquery's rows to the plan. With a domain, they are null where it has no rows."""
    results = {state.unique_name("total"): aggregate for aggregate in aggregates}
    return _join_columns(state, plan, Aggregate(rows, domain.names if domain else [], results), domain, list(results))


def _join_columns(
    state: QueryState, plan: Plan, rows: Plan, domain: Domain | None, names: Sequence[str]
) -> tuple[Plan, list[Column]]:
    """Add these columns of `rows`, which has one row, or at most one for each of the domain's."""
    keys = list(zip(domain.outer_keys, domain.keys, strict=True)) if domain else []
    joined = equi_join(state, plan, rows, keys, "left" if keys else "cross", nulls_match=True)
    return Select(joined, joined.kept([*plan.columns, *names])), list(map(joined.column, names))


def _exists(
    state: QueryState, select: BoundSelect, plan: Plan, domain: Domain | None, _: Sequence[Column]
) -> PlanAndValue:
    rows = (domain and _range_matches(state, select, domain)) or build_plan(state, select, domain)[0]
    plan, [count] = _join_aggregates(state, plan, rows, domain, count_rows())
    return plan, call(">", call("coalesce", count, literal(0)), literal(0))


def _range_matches(state: QueryState, select: BoundSelect, domain: Domain) -> Plan | None:
    """Return the domain's rows for which the subquery has any, if a range join finds them without making the pairs."""
    if select.keys is not None or select.qualify or select.limit == 0 or select.offset:
        return None
    correlated = [test for test in select.conditions if referenced_columns(test) & domain.plan.columns.keys()]
    if not any(map(is_inequality, correlated)):
        return None
    rows = inner_join(state, select.sources, [test for test in select.conditions if test not in correlated])
    is_joined = not any(isinstance(part, Join) and part.how == "cross" for part in to_compute(rows))
    return range_join(state, domain.plan, rows, correlated, "semi") if is_joined else None


def _scalar(
    state: QueryState, select: BoundSelect, plan: Plan, domain: Domain | None, _: Sequence[Column]
) -> PlanAndValue:
    rows, [value] = build_plan(state, select, domain)
    if domain and select.keys == []:
        rows = Select(rows, rows.kept(domain.names) | {(name := state.unique_name("total")): value})
        plan, [only] = _join_columns(state, plan, rows, domain, [name])
        return plan, only
    plan, [first, count] = _join_aggregates(state, plan, rows, domain, aggregate_by_name("first", value), count_rows())
    if select.keys != [] and select.limit not in (0, 1):
        state.scalar_subquery_checks.append(Select(Filter(plan, call(">", count, literal(1))), {"rows": count}))
    return plan, first if first.type == value.type else coerce(first, value.type)


def _among(state: QueryState, select: BoundSelect, plan: Plan, compared: Sequence[Expression]) -> Plan:
    """Return the rows for which `x IN (…)` is true."""
    rows, outputs = build_plan(state, select)
    pairs = ((value, coerce(output, value.type)) for value, output in zip(compared, outputs, strict=True))
    return equi_join(state, plan, rows, pairs, "semi")


def _any(
    state: QueryState, select: BoundSelect, operator: str, plan: Plan, domain: Domain | None, compared: Sequence[Column]
) -> PlanAndValue:
    """Plan `x op ANY (…)`: true if it holds for some row, else null if a comparison was null, else false."""
    rows, outputs = build_plan(state, select, domain)
    values = [coerce(output, expression.type) for output, expression in zip(outputs, compared, strict=True)]
    ends = [aggregate_by_name(end, values[0]) for end in ("min", "max") if operator != "="]
    counts = count_rows(), aggregate_by_name("count", values[0])
    plan, [count, non_null, *bounds] = _join_aggregates(state, plan, rows, domain, *counts, *ends)
    if operator == "=":
        outer_keys = [*compared, *(domain.outer_keys if domain else ())]
        inner_keys = {state.unique_name("value"): value for value in [*values, *(domain.keys if domain else ())]}
        options: Plan = Distinct(Select(rows, inner_keys), list(inner_keys))
        for name in list(inner_keys)[: len(values)]:
            options = Filter(options, call("not", call("is_null", options.column(name))))
        keys = zip(outer_keys, options.kept().values(), strict=True)
        plan = equi_join(state, plan, options, keys, "left", nulls_match=True)
        found = call("not", call("is_null", plan.column(next(iter(inner_keys)))))
    else:
        found = call("or", *(call(operator, compared[0], bound) for bound in bounds))
    is_empty = call("=", call("coalesce", count, literal(0)), literal(0))
    is_unknown = call("or", call("is_null", compared[0]), call("<", non_null, count))
    return plan, case([found, is_empty, is_unknown], [literal(True), literal(False), NULL, literal(False)])
