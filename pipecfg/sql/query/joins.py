"""A bound SELECT, and the joins that its conditions and subqueries become, built from equi-joins and filters."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pipecfg.column import EMPTY, INTEGER, TEXT
from pipecfg.expressions.functions import aggregate_call, call, row_number_over
from pipecfg.expressions.signatures import MIRRORED
from pipecfg.expressions.tree import Call, Column, Expression, SortKey, Window, referenced_columns, walk, with_children
from pipecfg.tables.combining import shared_type, stacked, widen
from pipecfg.tables.plan import Aggregate, Distinct, Filter, How, Join, Plan, RangeJoin, Select


@dataclass
class BoundSelect:
    """A SELECT with resolved names and types. Its input is the inner join of `sources` on `conditions`."""

    sources: list[Plan]
    conditions: list[Expression] = field(default_factory=list)
    outputs: list[tuple[str, Expression]] = field(default_factory=list)
    stages: dict[str, Expression] = field(default_factory=dict)  # columns for large aliases, computed in this order
    keys: list[Expression] | None = None  # None unless it makes groups
    having: Expression | None = None
    qualify: Expression | None = None
    distinct: bool = False
    distinct_on: list[Expression] = field(default_factory=list)
    order: list[SortKey] = field(default_factory=list)
    limit: int | None = None
    offset: int = 0

    def post_group_expressions(self) -> list[Expression]:
        """Return the expressions that are computed after grouping."""
        outputs, order = (value for _, value in self.outputs), (key.expression for key in self.order)
        return [*self.stages.values(), *outputs, *order, *self.distinct_on, *filter(None, [self.having, self.qualify])]


class QueryState:
    """State shared by the parts of one query. Internal column names are unique, so any tables can be joined."""

    def __init__(self, *, lenient: bool) -> None:
        self.lenient = lenient
        self._uses: Counter[str] = Counter()
        self.scalar_subquery_checks: list[Plan] = []  # each has a row where a subquery gave several rows for one value

    def unique_name(self, like: str) -> str:
        """Return a new internal column name, based on `like`."""
        like = strip_suffixes(like)
        self._uses[like.casefold()] += 1
        return f"{like} #{self._uses[like.casefold()]}"

    def add_columns(self, plan: Plan, values: Iterable[Expression]) -> tuple[Plan, list[Column]]:
        """Return the plan with a column for each value, and those columns."""
        values = list(values)
        new = {value: self.unique_name("value") for value in values if not isinstance(value, Column)}
        columns = [value if isinstance(value, Column) else Column(value.type, new[value]) for value in values]
        return Select(plan, plan.kept() | {name: value for value, name in new.items()}) if new else plan, columns


def strip_suffixes(text: str) -> str:
    """Return the text with internal column names replaced by the user's names.

    >>> strip_suffixes("'amount #2' is text")
    "'amount' is text"
    """
    return re.sub(r" #\d+(?='|$)", "", text)


def transform(expression: Expression, change: Callable[[Expression], Expression | None]) -> Expression:
    """Rewrite the expression from the top down. Where `change` returns None, rewrite the children."""
    done: dict[int, Expression] = {}  # an alias that is used twice stays one node

    def visit(part: Expression) -> Expression:
        if id(part) not in done:
            done[id(part)] = change(part) or with_children(part, visit)
        return done[id(part)]

    return visit(expression)


def find_all(expressions: Sequence[Expression], kind: type[Expression]) -> list[Expression]:
    """Return the distinct nodes of one class in the expressions."""
    return list(
        dict.fromkeys(part for expression in expressions for part in walk(expression) if isinstance(part, kind))
    )


KeyPair = tuple[Expression, Expression]


def conjuncts(condition: Expression) -> list[Expression]:
    """Split a condition at its ANDs. A term that all sides of an OR share is returned too."""
    match condition:
        case Call(function="and", arguments=arguments):
            return [part for argument in arguments for part in conjuncts(argument)]
        case Call(function="or", arguments=arguments):
            first, *others = map(conjuncts, arguments)
            return [*(part for part in first if all(part in other for other in others)), condition]
    return [condition]


def apply_filters(state: QueryState, plan: Plan, conditions: Sequence[Expression]) -> Plan:
    """Filter the plan by the conditions. Those with subqueries come last, so that they see fewer rows."""
    nested = [predicate for predicate in conditions if find_all([predicate], SubqueryCall)]
    plan = _filter(state, plan, [predicate for predicate in conditions if predicate not in nested])
    for predicate in nested:
        if isinstance(predicate, SubqueryCall) and predicate.semi_join:
            plan = predicate.semi_join(plan, predicate.arguments)
    return _filter(state, plan, [predicate for predicate in nested if not _is_semi_join(predicate)])


def _filter(state: QueryState, plan: Plan, conditions: Sequence[Expression]) -> Plan:
    if not conditions:
        return plan
    wider, tests = decorrelate(state, plan, conditions)
    kept = Filter(wider, call("and", *tests) if len(tests) > 1 else tests[0])
    return kept if wider is plan else Select(kept, plan.kept())


def _is_semi_join(condition: Expression) -> bool:
    return isinstance(condition, SubqueryCall) and condition.semi_join is not None


def _looks_up_columns(test: Expression, plan: Plan) -> bool:
    """Return whether this is an IN of the plan's own columns. A formula could fail in rows that a join drops."""
    return isinstance(test, SubqueryCall) and _is_semi_join(test) and set(test.arguments) <= set(plan.kept().values())


def inner_join(state: QueryState, sources: Sequence[Plan], conditions: Sequence[Expression]) -> Plan:
    """Join all the sources. A table that an equality connects is always joined before one that none does."""
    remaining = list(conditions)

    def push_filters(plan: Plan) -> Plan:
        ready = [test for test in remaining if _can_evaluate(test, plan) or _looks_up_columns(test, plan)]
        remaining[:] = [predicate for predicate in remaining if predicate not in ready]
        return apply_filters(state, plan, ready)

    plan, *others = map(push_filters, sources) if len(sources) > 1 else sources
    while others:
        other = next((source for source in others if _equi_keys(remaining, plan, source)), others[0])
        others.remove(other)
        keys = _equi_keys(remaining, plan, other)
        remaining[:] = [predicate for predicate in remaining if predicate not in keys]
        ranges = [] if keys else [test for test in remaining if _comparison(test, plan, other)]
        # One inequality alone keeps about half of all pairs, which are better streamed than held.
        if len(ranges) > 1 and (joined := range_join(state, plan, other, ranges, "inner")):
            plan, remaining[:] = joined, [test for test in remaining if test not in ranges]
        else:
            plan = equi_join(state, plan, other, keys.values(), "inner" if keys else "cross")
        plan = push_filters(plan) if others else plan
    return apply_filters(state, plan, remaining)


def outer_join(state: QueryState, left: Plan, right: Plan, conditions: Sequence[Expression], how: How) -> Plan:
    """Build any join but an inner one: left, right, full, semi or anti."""
    if how in ("left", "semi", "anti"):
        right_only = [predicate for predicate in conditions if _can_evaluate(predicate, right)]
        right, conditions = (
            apply_filters(state, right, right_only),
            [predicate for predicate in conditions if predicate not in right_only],
        )
    keys = _equi_keys(conditions, left, right)
    if keys and all(predicate in keys for predicate in conditions):
        return equi_join(state, left, right, keys.values(), how)
    if (how == "semi" or how == "anti") and (joined := range_join(state, left, right, conditions, how)):
        return joined

    # The pairs that match are found first; row numbers then tell which rows are in none.
    left, [left_row] = state.add_columns(left, [row_number_over(())])
    right, [right_row] = state.add_columns(right, [row_number_over(())])
    pairs = inner_join(state, [left, right], conditions)
    partner = state.unique_name("partner")
    plan = pairs
    if how != "right":
        matches = Select(pairs, {partner: left_row, **right.kept()})
        plan = Join(left, matches, [(left_row.name, partner)], "left" if how == "full" else how)
    if how in ("right", "full"):
        return stacked([plan, Join(right, Select(pairs, {partner: right_row}), [(right_row.name, partner)], "anti")])
    return plan


def equi_join(
    state: QueryState, left: Plan, right: Plan, pairs: Iterable[KeyPair], how: How, nulls_match: bool = False
) -> Plan:
    """Join on pairs of equal expressions, each widened to a common type."""
    left_keys, right_keys = [], []
    for left_key, right_key in pairs:
        dtype = shared_type([("one key", left_key.type), ("the other", right_key.type)], "cast one of them to join")
        left_keys.append(widen(left_key, INTEGER if dtype == EMPTY else dtype))
        right_keys.append(widen(right_key, left_keys[-1].type))
    (left, ours), (right, theirs) = state.add_columns(left, left_keys), state.add_columns(right, right_keys)
    keys = dict.fromkeys((one.name, other.name) for one, other in zip(ours, theirs, strict=True))
    return Join(left, right, list(keys), how, nulls_match=nulls_match)


def range_join(
    state: QueryState, left: Plan, right: Plan, conditions: Sequence[Expression], how: Literal["inner", "semi", "anti"]
) -> Plan | None:
    """Join on the conditions if each compares the two sides. Return None if not, or if there are few pairs to try."""
    found = [comparison for test in conditions if (comparison := _comparison(test, left, right))]
    if not found or len(found) < len(conditions) or _has_one_row(left) or _has_one_row(right):
        return None
    left, ours = state.add_columns(left, [value for value, _, _ in found])
    right, theirs = state.add_columns(right, [value for _, _, value in found])
    tests = [(one.name, sign, other.name) for one, (_, sign, _), other in zip(ours, found, theirs, strict=True)]
    return RangeJoin(left, right, tests, how)


def is_inequality(condition: Expression) -> bool:
    return isinstance(condition, Call) and condition.function in MIRRORED and condition.function != "="


def _comparison(condition: Expression, left: Plan, right: Plan) -> tuple[Expression, str, Expression] | None:
    """Return the left value, the operator and the right value, if the condition compares plain values of both."""
    if not isinstance(condition, Call) or condition.function not in MIRRORED:
        return None
    one, other = condition.arguments
    is_plain = one.type == other.type and (one.type.is_numeric() or one.type.is_temporal() or one.type == TEXT)
    if is_plain and referenced_columns(one) and referenced_columns(other):
        for ours, sign, theirs in ((one, condition.function, other), (other, MIRRORED[condition.function], one)):
            if _can_evaluate(ours, left) and _can_evaluate(theirs, right):
                return ours, sign, theirs
    return None


def _has_one_row(plan: Plan) -> bool:
    while isinstance(plan, Select | Filter):
        plan = plan.parent
    return isinstance(plan, Aggregate) and not plan.keys


def _can_evaluate(value: Expression, plan: Plan) -> bool:
    """Return whether the value needs only the plan's columns, and no subquery."""
    return referenced_columns(value) <= plan.columns.keys() and not find_all([value], SubqueryCall)


def _equi_keys(conditions: Iterable[Expression], left: Plan, right: Plan) -> dict[Expression, KeyPair]:
    found: dict[Expression, KeyPair] = {}
    for predicate in conditions:
        if (
            isinstance(predicate, Call)
            and predicate.function == "="
            and all(map(referenced_columns, predicate.arguments))
        ):
            for one, other in (predicate.arguments, predicate.arguments[::-1]):
                if _can_evaluate(one, left) and _can_evaluate(other, right):
                    found[predicate] = one, other
    return found


@dataclass(frozen=True)
class Domain:
    """The distinct combinations of outer values that a correlated subquery is evaluated for, all at once.

    Its `keys` tell them apart, and the outer rows have the same values as `outer_keys`. Nulls match there.
    """

    plan: Plan
    keys: Sequence[Column]
    outer_keys: Sequence[Column]

    @property
    def names(self) -> list[str]:
        return [key.name for key in self.keys]


@dataclass(frozen=True)
class SubqueryCall(Call):
    """A subquery in an expression.

    Its arguments are the outer values that it knows as `correlated`, then the values that it is compared with. `join`
    returns the plan with the joins that the subquery needs, and the subquery's value. `semi_join` returns the rows for
    which it is true, where one join does that.
    """

    correlated: tuple[str, ...]
    join: Callable[[Plan, Domain | None, Sequence[Column]], tuple[Plan, Expression]]
    semi_join: Callable[[Plan, Sequence[Expression]], Plan] | None = None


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
    if not any(column.type.is_float() for column in correlated.values()):
        rows = Distinct(Select(plan, correlated), list(correlated))
        return plan, Domain(rows, list(map(rows.column, correlated)), list(correlated.values()))
    # A sum's last digits may differ each time that it is computed, so floats go by the number of their first row.
    plan, [row] = state.add_columns(plan, [row_number_over(())])
    plan, [first] = state.add_columns(
        plan, [Window(INTEGER, aggregate_call("min", [row], "min"), tuple(correlated.values()))]
    )
    key = state.unique_name("combination")
    firsts = Select(Filter(plan, call("=", row, first)), {key: first, **correlated})
    return plan, Domain(firsts, [firsts.column(key)], [first])
