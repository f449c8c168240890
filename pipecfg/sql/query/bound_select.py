"""A bound SELECT, and the internal columns that its plan is built from."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from pipecfg.tables.expr.tree import Column, Expression, SortKey, walk, with_children
from pipecfg.tables.plan import Plan, Select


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
