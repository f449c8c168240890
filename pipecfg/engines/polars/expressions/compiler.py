"""Turns the typed tree into Polars expressions."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import polars as pl

from pipecfg.engines.polars.expressions import casts, dates, lists, logic, numbers, patterns, text
from pipecfg.engines.polars.expressions.aggregates import Inputs, Key, reduce_with
from pipecfg.engines.polars.expressions.stages import Site, Stages, column
from pipecfg.engines.polars.expressions.windows import window
from pipecfg.tables.columns import BOOLEAN, EMPTY
from pipecfg.tables.expr.tree import Aggregate, Call, Column, Expression, Literal, SortKey, Window, walk

FUNCTIONS = {
    name: implementation
    for subject in (logic, numbers, casts, text, patterns, dates, lists)
    for name, implementation in subject.FUNCTIONS.items()
}
# These mention each argument once, so it needs no working column.
_LINEAR = {"=", "<>", "<", "<=", ">", ">=", "is_null", "in", "+", "-", "*", "negate", "||", "year", "field"}
_CHECKED = {"+", "-", "*", "//", "negate", "abs", "round", "trunc", "list_sum"}
_FALLIBLE = {"%", "strptime", "make_date", "make_timestamp", "add_months", "to_timestamp"}


def can_fail(node: Expression) -> bool:
    """Whether the node itself raises an error for some values."""
    if not isinstance(node, Call):
        return False
    if node.function == "cast":
        return not casts.is_safe(node.arguments[0].type, node.type)
    return node.function in _FALLIBLE or (node.function in _CHECKED and not node.type.is_float())


def constant(node: Literal) -> pl.Expr:
    if isinstance(node.value, tuple | list):
        return pl.lit(pl.Series([node.value], dtype=node.type)).first()
    return pl.lit(node.value, dtype=node.type)


class _Done(NamedTuple):
    node: Expression  # kept, so that its id is not given to another
    value: pl.Expr


class Compiler:
    """Compiles the expressions of one query. With `rows` they are about groups, and `rows` compiles what is in those.

    Polars computes every branch for every row. So a `guard` says which rows a value is wanted for, and whatever can
    fail sees null in the others.
    """

    def __init__(self, stages: Stages, rows: "Compiler | None" = None) -> None:
        self.stages, self._rows = stages, rows
        self.reductions: dict[str, pl.Expr] = {}
        self._done: dict[tuple[int, int], _Done] = {}  # by the ids of a node and a guard
        self._guards: dict[int, tuple[pl.Expr, pl.Expr | None]] = {}  # by id: each, and the one it narrows
        self._by_value: dict[Expression, pl.Expr] = {}

    def compile(self, node: Expression, guard: pl.Expr | None = None) -> pl.Expr:
        if isinstance(node, Column):
            return column(node.name)
        if isinstance(node, Literal):
            return constant(node)
        if node.type == EMPTY:
            return pl.lit(None)
        if isinstance(node, Aggregate | Window):
            if node not in self._by_value:
                self._by_value[node] = self._window(node) if isinstance(node, Window) else self._aggregate(node)
            return self._by_value[node]
        assert isinstance(node, Call)
        # A second use makes it a column, provided that the first covered all the rows that are wanted now.
        keys = ((id(node), id(wider)) for wider in self._widening(guard))
        key = next((key for key in keys if key in self._done), None)
        value = self._call(node, guard) if key is None else self.stages.share(self._done[key].value)
        self._done[key or (id(node), id(guard))] = _Done(node, value)
        return value

    def condition(self, node: Expression, guard: pl.Expr | None = None) -> pl.Expr:
        value = self.compile(node, guard)
        return value if node.type == BOOLEAN else value.cast(BOOLEAN)

    def _call(self, node: Call, guard: pl.Expr | None) -> pl.Expr:
        match node.function:
            case "not":
                return ~self.condition(node.arguments[0], guard)
            case "and" | "or" | "coalesce":
                return self._until_decided(node, guard)
            case "case":
                return self._case(node, guard)
        values = [self.compile(argument, guard) for argument in node.arguments]
        varying = [place for place, argument in enumerate(node.arguments) if not isinstance(argument, Literal)]
        if guard is not None and can_fail(node):
            varying = list(range(len(values))) if len(values) > 2 else varying or [0]
            values = [pl.when(guard).then(value) if place in varying else value for place, value in enumerate(values)]
        is_cast = node.function in casts.FUNCTIONS  # which share what they repeat
        if node.function not in _LINEAR and not is_cast:
            # Some Polars functions do not stretch a constant first argument to the length of the others.
            values = [self.stages.share(each) if place in (0, *varying) else each for place, each in enumerate(values)]
        result: pl.Expr = FUNCTIONS[node.function](Site(node.type, node.arguments, self.stages.share), *values)
        return result if is_cast or node.type == BOOLEAN else result.cast(node.type)

    def _until_decided(self, node: Call, guard: pl.Expr | None) -> pl.Expr:
        """`and`, `or` and `coalesce`: an argument is wanted only where those before it leave the answer open."""
        last_risk, values = _last_that_can_fail(node.arguments), []
        for place, argument in enumerate(node.arguments):
            value = self.compile(argument, guard)
            value = value if argument.type == node.type else value.cast(node.type)
            if place < last_risk:
                value = self.stages.share(value)
                is_open = value.is_null() if node.function == "coalesce" else value.ne_missing(node.function == "or")
                guard = self._narrowed(guard, is_open)
            values.append(value)
        if node.function == "coalesce":
            return pl.coalesce(values)
        return logic.balanced(pl.Expr.and_ if node.function == "and" else pl.Expr.or_, values)

    def _case(self, node: Call, guard: pl.Expr | None) -> pl.Expr:
        last_risk, branches = _last_that_can_fail(node.arguments), []
        for place in range(0, len(node.arguments) - 1, 2):
            test, taken = self.condition(node.arguments[place], guard), None
            if place < last_risk:
                test = self.stages.share(test)
                taken, guard = self._narrowed(guard, test), self._narrowed(guard, test.ne_missing(True))
            branches.append((test, self.compile(node.arguments[place + 1], taken).cast(node.type)))
        otherwise = self.compile(node.arguments[-1], guard).cast(node.type)
        return reduce(
            lambda rest, branch: pl.when(branch[0]).then(branch[1]).otherwise(rest), branches[::-1], otherwise
        )

    def _narrowed(self, guard: pl.Expr | None, test: pl.Expr) -> pl.Expr:
        narrow = self.stages.share(test if guard is None else guard & test)
        self._guards[id(narrow)] = (narrow, guard)
        return narrow

    def _widening(self, guard: pl.Expr | None) -> Iterator[pl.Expr | None]:
        while guard is not None:
            yield guard
            _, guard = self._guards[id(guard)]
        yield None

    def _aggregate(self, node: Aggregate) -> pl.Expr:
        assert self._rows is not None, "an aggregate needs groups"
        return reduce_with(self._reduction, node, self._rows._inputs(node))

    def _reduction(self, value: pl.Expr) -> pl.Expr:
        name = next((name for name, known in self.reductions.items() if known.meta.eq(value)), None)
        name = name or f"__pipecfg_reduced_{len(self.reductions)}"
        self.reductions[name] = value
        return pl.col(name)

    def _inputs(self, node: Aggregate | Call) -> Inputs:
        where = node.where if isinstance(node, Aggregate) else None
        guard = None if where is None else self._narrowed(None, self.condition(where))
        values = [self._column(argument, guard) for argument in node.arguments]
        return Inputs(values, guard, self._keys(node.order, guard) if isinstance(node, Aggregate) else [])

    def _column(self, node: Expression, guard: pl.Expr | None = None) -> pl.Expr:
        if guard is not None:
            return self.stages.share(self.compile(node, guard))
        if node not in self._by_value or not self._by_value[node].meta.is_column():
            self._by_value[node] = self.stages.share(self.compile(node))
        return self._by_value[node]

    def _keys(self, order: Sequence[SortKey], guard: pl.Expr | None = None) -> list[Key]:
        known = (key for key in order if key.expression.type != EMPTY)
        return [Key(self._column(key.expression, guard), key.descending, key.nulls_last) for key in known]

    def _window(self, node: Window) -> pl.Expr:
        partition = [self._column(key) for key in node.partition if key.type != EMPTY]
        value = window(node, self._inputs(node.function), partition, self._keys(node.order), self.stages.share)
        return self.stages.share(value.cast(node.type))


def _last_that_can_fail(arguments: Sequence[Expression]) -> int:
    return max((place for place, argument in enumerate(arguments) if any(map(can_fail, walk(argument)))), default=-1)
