"""The operations that a table is made of. They say what is meant; an engine decides how.

Every operation keeps its rows' order, or defines a new one.
"""

import typing
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import polars as pl

from pipecfg.column import Columns, mixed_type, require_one_spelling
from pipecfg.expressions.tree import Column, Expression, Literal, Volatile, is_volatile
from pipecfg.protocols import StrategyContext, current_step
from pipecfg.spec.model import StepSpec
from pipecfg.tables.source_sink import Source

Node = TypeVar("Node")
How = typing.Literal["inner", "left", "right", "full", "semi", "anti", "cross"]


@dataclass(eq=False, repr=False)
class Plan:
    origin: StrategyContext | None = field(default_factory=current_step.get, init=False)  # the step its errors name
    materialized: pl.DataFrame | None = field(default=None, init=False)  # its rows, once they are computed in full
    held: "Scan | None" = field(default=None, init=False)  # or their scan, if an engine's workers keep them

    @property
    def parents(self) -> Sequence["Plan"]:
        return ()

    @cached_property
    def columns(self) -> Columns:
        return self.parents[0].columns

    def column(self, name: str) -> Column:
        return Column(self.columns[name], name)

    def require_keys(self, names: Iterable[str]) -> None:
        """Refuse these columns as keys if reading has made one value of two codes."""
        for name in names:
            require_one_spelling(name, self.columns[name])

    def kept(self, names: Iterable[str] | None = None) -> dict[str, Expression]:
        """Return these columns unchanged, as the outputs of a `Select`."""
        return {name: self.column(name) for name in (self.columns if names is None else names)}


@dataclass(eq=False, repr=False)
class InMemory(Plan):
    frame: pl.DataFrame
    types: Columns | None = None  # its columns with their readings, which a frame does not hold

    def __post_init__(self) -> None:
        self.materialized, self.columns, self.origin = self.frame, self.types or self.frame.schema, None


@dataclass(eq=False, repr=False)
class Scan(Plan):
    source: Source

    def __post_init__(self) -> None:
        self.columns = dict(self.source.columns)


@dataclass(eq=False, repr=False)
class UnknownRows(Plan):
    """While a config is being checked: rows that only the run will have. No engine sees it."""

    by: StepSpec | None  # None for the run's input
    declared: Columns

    def __post_init__(self) -> None:
        self.columns = self.declared


@dataclass(frozen=True)
class Assumed(Literal):
    """A column that an open table was asked for."""

    name: str


@dataclass(eq=False, repr=False)
class Derived(Plan):
    parent: Plan

    def __post_init__(self) -> None:
        self.columns  # noqa: B018 - known at once, so that asking for them never recurses down a long chain

    @property
    def parents(self) -> Sequence[Plan]:
        return (self.parent,)


@dataclass(eq=False, repr=False)
class Select(Derived):
    outputs: Mapping[str, Expression]

    @cached_property
    def columns(self) -> Columns:
        return {name: expression.type for name, expression in self.outputs.items()}


@dataclass(eq=False, repr=False)
class Filter(Derived):
    condition: Expression


@dataclass(eq=False, repr=False)
class Aggregate(Derived):
    """One row for each group, in order of first appearance."""

    keys: Sequence[str]
    outputs: Mapping[str, Expression]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parent.require_keys(self.keys)

    @cached_property
    def columns(self) -> Columns:
        keys = {name: self.parent.columns[name] for name in self.keys}
        return keys | {name: expression.type for name, expression in self.outputs.items()}


@dataclass(frozen=True)
class Order:
    column: str
    descending: bool = False
    nulls_last: bool = True


@dataclass(eq=False, repr=False)
class Sort(Derived):
    """A stable sort."""

    keys: Sequence[Order]


@dataclass(eq=False, repr=False)
class Limit(Derived):
    rows: int | None
    offset: int = 0


@dataclass(eq=False, repr=False)
class Distinct(Derived):
    """The first row of each key."""

    keys: Sequence[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parent.require_keys(self.keys)


@dataclass(eq=False, repr=False)
class Join(Derived):
    """Rows follow the left table, then the right. The two share no column name, and paired keys have one type.

    With `asof`, a left row meets only the last right row whose value is at or before its own. With `nulls_match`,
    a null key is a value like any other.
    """

    right: Plan
    keys: Sequence[tuple[str, str]]
    how: How
    asof: tuple[str, str] | None = None
    nulls_match: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for ours, theirs in self.keys:
            require_one_spelling(ours, self.parent.columns[ours], self.right.columns[theirs])

    @property
    def parents(self) -> Sequence[Plan]:
        return self.parent, self.right

    @cached_property
    def columns(self) -> Columns:
        return self.parent.columns if self.how in ("semi", "anti") else {**self.parent.columns, **self.right.columns}


@dataclass(eq=False, repr=False)
class RangeJoin(Derived):
    """A join on comparisons such as `<=`, each of a left and a right column. It is otherwise like `Join`."""

    right: Plan
    tests: Sequence[tuple[str, str, str]]  # left column, operator, right column
    how: typing.Literal["inner", "semi", "anti"]

    @property
    def parents(self) -> Sequence[Plan]:
        return self.parent, self.right

    @cached_property
    def columns(self) -> Columns:
        return {**self.parent.columns, **self.right.columns} if self.how == "inner" else self.parent.columns


@dataclass(eq=False, repr=False)
class Query(Plan):
    """A whole query that DuckDB computes. `sources` has, for each result, the tables' columns that it is made from."""

    sql: str
    tables: dict[str, Plan]
    results: Columns
    sources: dict[str, tuple[tuple[str, str], ...]]
    selectors: tuple[tuple[str, str], ...]  # the columns by which it filters, joins or groups
    zone: str
    volatile: Volatile | None

    def __post_init__(self) -> None:
        self.columns = self.results

    @property
    def parents(self) -> Sequence[Plan]:
        return list(self.tables.values())


@dataclass(eq=False, repr=False)
class Union(Derived):
    """Tables with the same columns, one below the other."""

    others: Sequence[Plan]

    @property
    def parents(self) -> Sequence[Plan]:
        return self.parent, *self.others

    @cached_property
    def columns(self) -> Columns:
        return {name: mixed_type([parent.columns[name] for parent in self.parents]) for name in self.parent.columns}


@dataclass(eq=False, repr=False)
class Explode(Derived):
    """A row for each item of lists of one length; a row of nulls where the lists are empty."""

    lists: Sequence[str]

    @cached_property
    def columns(self) -> Columns:
        inner = {name: self.parent.columns[name].inner for name in self.lists}  # type: ignore[attr-defined]
        return {**self.parent.columns, **inner}


@dataclass(eq=False, repr=False)
class Barrier(Derived):
    """The same rows. The columns `names` are computed for each of them, whatever later operations drop."""

    names: Sequence[str]


def ancestry(roots: Iterable[Node], parents: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Yield each root and its ancestors once, parents first. It does not recurse, since chains can be very long."""
    seen: set[int] = set()
    waiting = [(root, False) for root in reversed(list(roots))]
    while waiting:
        node, expanded = waiting.pop()
        if expanded:
            yield node
        elif id(node) not in seen:
            seen.add(id(node))
            waiting += [(node, True), *((parent, False) for parent in reversed(list(parents(node))))]


def to_compute(*plans: Plan) -> list[Plan]:
    """Return the operations that have to run for these plans."""
    return list(ancestry(plans, lambda plan: plan.parents if plan.materialized is None and not plan.held else ()))


def is_random(plan: Plan) -> bool:
    """Return whether the operation may give other values each time, as with `random()`."""
    if isinstance(plan, Select | Aggregate):
        return any(is_volatile(value) for value in plan.outputs.values() if not isinstance(value, Column))
    return is_volatile(plan.condition) if isinstance(plan, Filter) else isinstance(plan, Query) and bool(plan.volatile)


def spare_name(name: str, *tables: Container[str]) -> str:
    """Return a name for a working column that none of these tables has."""
    while any(name in columns for columns in tables):
        name += "_"
    return name
