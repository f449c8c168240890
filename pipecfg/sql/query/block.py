"""A SELECT whose names and types are known, and the working columns that its plan is made of."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from pipecfg.tables.expr.tree import Column, Expression, SortKey, walk, with_children
from pipecfg.tables.plan import Plan, Select


@dataclass
class Block:
    """Its rows are the combinations of rows of the `sources` that meet the `conditions`."""

    sources: list[Plan]
    conditions: list[Expression] = field(default_factory=list)
    outputs: list[tuple[str, Expression]] = field(default_factory=list)
    keys: list[Expression] | None = None  # None unless it makes groups
    having: Expression | None = None
    qualify: Expression | None = None
    distinct: bool = False
    distinct_on: list[Expression] = field(default_factory=list)
    order: list[SortKey] = field(default_factory=list)
    limit: int | None = None
    offset: int = 0

    def late_expressions(self) -> list[Expression]:
        """Those that are computed after grouping."""
        outputs, order = (value for _, value in self.outputs), (key.expression for key in self.order)
        return [*outputs, *order, *self.distinct_on, *filter(None, [self.having, self.qualify])]


class Workspace:
    """What the parts of one query share. No two of its working columns have one name, so any tables can be joined."""

    def __init__(self, *, lenient: bool) -> None:
        self.lenient = lenient
        self._uses: Counter[str] = Counter()
        self.surplus: list[Plan] = []  # each has a row where a subquery gave several rows for one value

    def name(self, like: str) -> str:
        like = plain(like)
        self._uses[like.casefold()] += 1
        return f"{like} #{self._uses[like.casefold()]}"

    def add(self, plan: Plan, values: Iterable[Expression]) -> tuple[Plan, list[Column]]:
        """The plan with a column for each value, and those columns."""
        values = list(values)
        new = {value: self.name("value") for value in values if not isinstance(value, Column)}
        columns = [value if isinstance(value, Column) else Column(value.type, new[value]) for value in values]
        return Select(plan, plan.kept() | {name: value for value, name in new.items()}) if new else plan, columns


def plain(text: str) -> str:
    """With working columns called what the user calls them.

    >>> plain("'amount #2' is text")
    "'amount' is text"
    """
    return re.sub(r" #\d+(?='|$)", "", text)


def rewritten(expression: Expression, change: Callable[[Expression], Expression | None]) -> Expression:
    """From the top down; where `change` gives None, the parts are tried."""
    done: dict[int, Expression] = {}  # an alias that is used twice stays one node

    def visit(part: Expression) -> Expression:
        if id(part) not in done:
            done[id(part)] = change(part) or with_children(part, visit)
        return done[id(part)]

    return visit(expression)


def parts_of(expressions: Sequence[Expression], kind: type[Expression]) -> list[Expression]:
    return list(dict.fromkeys(part for each in expressions for part in walk(each) if isinstance(part, kind)))
