"""Subqueries within expressions: one value, EXISTS, IN, ANY and ALL. Each becomes joins that keep the outer rows."""

from collections.abc import Callable, Sequence
from functools import partial

from sqlglot import exp

from pipecfg.errors import UsageError
from pipecfg.sql.nodes import bind_node
from pipecfg.sql.query.assembly import assemble
from pipecfg.sql.query.block import Block, Workspace
from pipecfg.sql.query.joins import on_keys
from pipecfg.sql.query.names import Names, Outer
from pipecfg.sql.query.nesting import Domain, Nested
from pipecfg.tables.columns import BOOLEAN
from pipecfg.tables.expr.coercion import coerce, unify
from pipecfg.tables.expr.functions import aggregate_of, call, case, count_rows
from pipecfg.tables.expr.literals import NULL, literal
from pipecfg.tables.expr.tree import Column, Expression
from pipecfg.tables.plan import Aggregate, Distinct, Filter, Plan, Select

Answer = tuple[Plan, Expression]

# Each comparison, and its opposite: `x > all (…)` is `not x <= any (…)`.
_SIGNS: dict[type[exp.Expr], tuple[str, str]] = {
    exp.EQ: ("=", "<>"),
    exp.NEQ: ("<>", "="),
    exp.LT: ("<", ">="),
    exp.LTE: ("<=", ">"),
    exp.GT: (">", "<="),
    exp.GTE: (">=", "<"),
}


def bind_subquery(
    work: Workspace, block_of: Callable[[exp.Expr, Outer], Block], node: exp.Expr, scope: Names
) -> Expression | None:
    sign, is_all, subjects = None, False, []
    if isinstance(node, exp.In) and node.args.get("query"):
        query, sign = node.args["query"], "="
    elif type(node) in _SIGNS and isinstance(node.expression, exp.Any | exp.All):
        query, is_all = node.expression.this, isinstance(node.expression, exp.All)
        sign = _SIGNS[type(node)][is_all]
    else:
        query = node.this if isinstance(node, exp.Exists) else node
    if not isinstance(query, exp.Query):
        return None
    if sign:
        subjects = node.this.expressions if isinstance(node.this, exp.Tuple) else [node.this]
    if len(subjects) > 1 and not (isinstance(node, exp.In) and _is_plain_condition(node)):
        raise UsageError("several values can be compared with a subquery only by IN, right in WHERE; use EXISTS", "in")

    block = block_of(query, outer := Outer(scope, work))
    borrowed = tuple(column.name for column in outer.used.values())
    if isinstance(node, exp.Exists):
        return Nested(BOOLEAN, "a subquery", tuple(outer.used), borrowed, partial(_exists, work, block))
    width = len(subjects) or 1
    if len(block.outputs) != width:
        if not (scope.lenient and query.is_star):
            raise UsageError(
                f"this subquery must give {width} column{'s' * (width > 1)}, not {len(block.outputs)}", "("
            )
        block.outputs = [*block.outputs, *[("", NULL)] * width][:width]
    if not sign:
        dtype = block.outputs[0][1].type
        return Nested(dtype, "a subquery", tuple(outer.used), borrowed, partial(_only_value, work, block))
    pairs = zip(subjects, block.outputs, strict=True)
    compared = [unify([bind_node(each, scope), Column(value.type, name)], "in")[0] for each, (name, value) in pairs]
    test = Nested(BOOLEAN, "a subquery", (*outer.used, *compared), borrowed, partial(_any, work, block, sign))
    return call("not", test) if is_all else test


def _is_plain_condition(node: exp.Expr) -> bool:
    """Whether null and false come to the same."""
    parent = node.parent
    while isinstance(parent, exp.And | exp.Or | exp.Paren):
        parent = parent.parent
    return isinstance(parent, exp.Where)


def _summary(
    work: Workspace, plan: Plan, rows: Plan, domain: Domain | None, *aggregates: Expression
) -> tuple[Plan, list[Column]]:
    """The plan, with aggregates of the subquery's rows. With a domain, they are null where it has none."""
    results = {work.name("total"): each for each in aggregates}
    totals = Aggregate(rows, [domain.key] if domain else [], results)
    keys = [(plan.column(domain.outer_key), totals.column(domain.key))] if domain else []
    joined = on_keys(work, plan, totals, keys, "left" if keys else "cross")
    return Select(joined, joined.kept([*plan.columns, *results])), list(map(joined.column, results))


def _exists(work: Workspace, block: Block, plan: Plan, domain: Domain | None, _: Sequence[Column]) -> Answer:
    plan, [count] = _summary(work, plan, assemble(work, block, domain)[0], domain, count_rows())
    return plan, call(">", call("coalesce", count, literal(0)), literal(0))


def _only_value(work: Workspace, block: Block, plan: Plan, domain: Domain | None, _: Sequence[Column]) -> Answer:
    rows, [value] = assemble(work, block, domain)
    plan, [first, count] = _summary(work, plan, rows, domain, aggregate_of("first", value), count_rows())
    if block.keys != [] and block.limit not in (0, 1):
        work.surplus.append(Select(Filter(plan, call(">", count, literal(1))), {"rows": count}))
    return plan, first if first.type == value.type else coerce(first, value.type)


def _any(
    work: Workspace, block: Block, sign: str, plan: Plan, domain: Domain | None, compared: Sequence[Column]
) -> Answer:
    """True if the comparison holds for some row; otherwise null if a null kept one from being judged."""
    rows, outputs = assemble(work, block, domain)
    values = [coerce(output, each.type) for output, each in zip(outputs, compared, strict=True)]
    ends = [aggregate_of(end, values[0]) for end in ("min", "max") if sign != "="]
    counts = count_rows(), aggregate_of("count", values[0])
    plan, [count, known, *bounds] = _summary(work, plan, rows, domain, *counts, *ends)
    if sign == "=":
        ours = [*compared, *([plan.column(domain.outer_key)] if domain else [])]
        theirs = {work.name("value"): each for each in [*values, *([rows.column(domain.key)] if domain else [])]}
        options = Distinct(Select(rows, theirs), list(theirs))
        plan = on_keys(work, plan, options, zip(ours, options.kept().values(), strict=True), "left")
        found = call("not", call("is_null", plan.column(next(iter(theirs)))))
    else:
        found = call("or", *(call(sign, compared[0], bound) for bound in bounds))
    is_empty = call("=", call("coalesce", count, literal(0)), literal(0))
    is_unsure = call("or", call("is_null", compared[0]), call("<", known, count))
    return plan, case([found, is_empty, is_unsure], [literal(True), literal(False), NULL, literal(False)])
