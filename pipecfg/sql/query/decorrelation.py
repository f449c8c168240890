"""Decorrelates subqueries: replaces each with joins in the plan of the outer query."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipecfg.sql.query.bound_select import QueryState, find_all, transform
from pipecfg.tables.columns import INTEGER
from pipecfg.tables.expr.functions import aggregate_call, call, row_number_over
from pipecfg.tables.expr.tree import Call, Column, Expression, Window
from pipecfg.tables.plan import Filter, Plan, Select


@dataclass(frozen=True)
class Domain:
    """The distinct combinations of outer values that a correlated subquery is evaluated for, all at once.

    `key` numbers them, which lets nulls be matched too. The outer rows have that number as `outer_key`.
    """

    plan: Plan
    key: str
    outer_key: str


@dataclass(frozen=True)
class SubqueryCall(Call):
    """A subquery in an expression.

    Its arguments are the outer values that it knows as `correlated`, then the values that it is compared with. `join`
    returns the plan with the joins that the subquery needs, and the subquery's value.
    """

    correlated: tuple[str, ...]
    join: Callable[[Plan, Domain | None, Sequence[Column]], tuple[Plan, Expression]]


def decorrelate(state: QueryState, plan: Plan, values: Sequence[Expression]) -> tuple[Plan, list[Expression]]:
    """Join the subqueries in `values` to the plan. Return a plan of the same rows, and the rewritten values."""
    while ready := [
        subquery
        for subquery in find_all(values, SubqueryCall)
        if isinstance(subquery, SubqueryCall) and not find_all(subquery.arguments, SubqueryCall)
    ]:
        prepared = []
        for subquery in ready:  # all domains come first, so that none stands on another subquery's join
            plan, arguments = state.add_columns(plan, subquery.arguments)
            plan, domain = _domain(state, plan, dict(zip(subquery.correlated, arguments, strict=False)))
            prepared.append((subquery, domain, arguments[len(subquery.correlated) :]))
        answers: dict[Expression, Expression] = {}
        for subquery, domain, compared in prepared:
            plan, answers[subquery] = subquery.join(plan, domain, compared)
        values = [transform(value, answers.get) for value in values]
    return plan, list(values)


def _domain(state: QueryState, plan: Plan, correlated: dict[str, Column]) -> tuple[Plan, Domain | None]:
    if not correlated:
        return plan, None
    plan, [row] = state.add_columns(plan, [row_number_over(())])
    plan, [first] = state.add_columns(
        plan, [Window(INTEGER, aggregate_call("min", [row], "min"), tuple(correlated.values()))]
    )
    key = state.unique_name("combination")
    return plan, Domain(Select(Filter(plan, call("=", row, first)), {key: first, **correlated}), key, first.name)
