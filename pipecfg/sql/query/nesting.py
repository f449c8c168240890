"""How a subquery's value gets into the plan of the query around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipecfg.sql.query.block import Workspace, parts_of, rewritten
from pipecfg.tables.columns import INTEGER
from pipecfg.tables.expr.functions import aggregate_call, call, row_number_over
from pipecfg.tables.expr.tree import Call, Column, Expression, Window
from pipecfg.tables.plan import Filter, Plan, Select


@dataclass(frozen=True)
class Domain:
    """Each combination of outer values that a subquery is asked about, once. It answers for all of them together.

    `key` numbers them, which lets nulls be matched too. The outer rows have that number as `outer_key`.
    """

    plan: Plan
    key: str
    outer_key: str


@dataclass(frozen=True)
class Nested(Call):
    """A subquery. Its arguments are the outer values that it knows as `borrowed`, then those that it is compared with.

    `join` gives the plan with whatever the value needs, and the value.
    """

    borrowed: tuple[str, ...]
    join: Callable[[Plan, Domain | None, Sequence[Column]], tuple[Plan, Expression]]


def resolved(work: Workspace, plan: Plan, values: Sequence[Expression]) -> tuple[Plan, list[Expression]]:
    """The same rows, and the values without subqueries."""
    while ready := [
        each for each in parts_of(values, Nested) if isinstance(each, Nested) and not parts_of(each.arguments, Nested)
    ]:
        prepared = []
        for each in ready:  # all domains come first, so that none stands on another subquery's join
            plan, arguments = work.add(plan, each.arguments)
            plan, domain = _domain(work, plan, dict(zip(each.borrowed, arguments, strict=False)))
            prepared.append((each, domain, arguments[len(each.borrowed) :]))
        answers: dict[Expression, Expression] = {}
        for each, domain, compared in prepared:
            plan, answers[each] = each.join(plan, domain, compared)
        values = [rewritten(value, answers.get) for value in values]
    return plan, list(values)


def _domain(work: Workspace, plan: Plan, borrowed: dict[str, Column]) -> tuple[Plan, Domain | None]:
    if not borrowed:
        return plan, None
    plan, [row] = work.add(plan, [row_number_over(())])
    plan, [first] = work.add(plan, [Window(INTEGER, aggregate_call("min", [row], "min"), tuple(borrowed.values()))])
    key = work.name("combination")
    return plan, Domain(Select(Filter(plan, call("=", row, first)), {key: first, **borrowed}), key, first.name)
