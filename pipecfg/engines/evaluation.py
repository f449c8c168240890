"""Decides for which rows an expression that can fail is computed, so that no engine's optimiser does.

Its value waits, with the columns that it is made from, until an operation or a result needs it. It is then computed for
all the rows that have come that far. A `Barrier` keeps the optimiser from skipping any of them.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import polars as pl

from pipecfg.column import BOOLEAN
from pipecfg.engines.column_usage import always_read, certain_columns, input_columns, is_ready, used_columns
from pipecfg.engines.polars.expressions.compiler import can_fail
from pipecfg.errors import DataError
from pipecfg.expressions.tree import (
    AggregateCall,
    Call,
    Column,
    DuckAggregate,
    DuckWindow,
    Expression,
    Literal,
    Window,
    and_parts,
    is_rowwise,
    is_volatile,
    referenced_columns,
    walk,
    with_renamed_columns,
)
from pipecfg.protocols import StrategyContext
from pipecfg.tables.actions import QueryResult, row_count
from pipecfg.tables.plan import (
    Aggregate,
    Barrier,
    Filter,
    Join,
    Limit,
    Plan,
    Query,
    RangeJoin,
    Select,
    Sort,
    Union,
    to_compute,
)
from pipecfg.tables.source_sink import Sink, SourceError

Targets = Sequence[tuple[Plan, Sink | None]]
Outputs = Mapping[str, Expression]
Origin = StrategyContext | None

_TRUE = Literal(BOOLEAN, True)
_numbers = count()


def compute_as_needed(targets: Targets, run: Callable[[Targets], list[QueryResult]]) -> list[QueryResult]:
    """Have `run` compute the targets, so that just the values that they need can fail.

    A join may repeat each row of its right table many times, so that table's values are first tried before the join.
    """
    roots, sinks = [plan for plan, _ in targets], [sink for _, sink in targets]

    def attempt(plans: Sequence[Plan]) -> list[QueryResult]:
        return run([*zip(plans, sinks, strict=False), *((plan, None) for plan in plans[len(sinks) :])])[: len(sinks)]

    quick = _Rewrite(roots, before_joins=True)
    try:
        return attempt(quick.roots)
    except (DataError, pl.exceptions.PolarsError) as error:
        if not quick.computes_more or isinstance(error, SourceError):
            raise
    for sink in filter(None, sinks):
        sink.discard()
    return attempt(as_needed(roots))


def as_needed(roots: Sequence[Plan]) -> list[Plan]:
    """Return a plan for each root, and then the further plans that have to be computed with them."""
    return _Rewrite(roots, before_joins=False).roots


class _Stage(NamedTuple):
    """The values of one step that wait. They have hidden names, and so have the columns that they are made from."""

    origin: Origin
    outputs: Outputs


@dataclass(frozen=True)
class _Rows:
    plan: Plan  # with nulls in the columns that wait, and with the hidden columns
    waiting: Mapping[str, str] = field(default_factory=dict)  # for each column that waits, its hidden name
    stages: tuple[_Stage, ...] = ()
    hidden: tuple[str, ...] = ()
    copied: Mapping[str, str] = field(default_factory=dict)  # the columns that a hidden one is known to equal

    def on(self, plan: Plan) -> "_Rows":
        """Return the same waiting values for the rows of another plan, which may have changed the other columns."""
        return _Rows(plan, self.waiting, self.stages, self.hidden)


class _Rewrite:
    def __init__(self, roots: Sequence[Plan], *, before_joins: bool) -> None:
        self._before_joins, self.computes_more = before_joins, False
        plans = to_compute(*roots)
        self._used, self._certain = used_columns(plans, roots), certain_columns(plans, roots)
        self._readers = Counter([*roots, *(parent for plan in plans if not is_ready(plan) for parent in plan.parents)])
        rows: dict[Plan, _Rows] = {}
        for plan in plans:
            if is_ready(plan):
                rows[plan] = _Rows(plan.held if plan.held and plan.materialized is None else plan)
                continue
            result = self._operation(plan, *(rows[parent] for parent in plan.parents))
            result = _computed(result, self._certain[plan], barrier=False)
            if result.plan is not plan and self._used[plan].isdisjoint(result.waiting):
                result = _Rows(_only(result.plan, plan))
            rows[plan] = result
        self.roots = [rows[root].plan for root in roots]
        self.roots += map(row_count, _cut_short(self.roots))

    def _operation(self, plan: Plan, *parents: _Rows) -> _Rows:
        match plan:
            case Select():
                return self._select(plan, *parents)
            case Filter():
                (rows,) = parents
                if isinstance(plan.parent, Aggregate) and self._readers[plan.parent] == 1:
                    rows = rows.on(_with_wanted_keys(plan, rows.plan))
                return _filter(plan, rows)
            case Union():
                return _union(plan, parents)
        needed = input_columns(plan, self._used[plan] if isinstance(plan, Aggregate) else set())
        parents = tuple(_computed(parent, needed) for parent in parents)
        match plan:
            case Aggregate():
                outputs, risky = self._outputs(plan)
                groups = _with_parents(plan, [parents[0].plan], outputs=outputs)
                return _Rows(self._with_barrier(groups, plan, risky))
            case Query():
                return _Rows(
                    _with_parents(plan, [_only(a.plan, b) for a, b in zip(parents, plan.parents, strict=True)])
                )
            case Join() | RangeJoin():
                return self._join(plan, *parents)
        return parents[0].on(_with_parents(plan, [parents[0].plan]))

    def _outputs(self, plan: Select | Aggregate) -> tuple[Outputs, set[str]]:
        """Return the outputs, with nulls for the unused ones that can fail; and the names of the used ones that can."""
        risky = {name for name, value in plan.outputs.items() if _may_fail(value)}
        unused = {name: Literal(plan.columns[name], None) for name in risky - self._used[plan]}
        return {**plan.outputs, **unused} if unused else plan.outputs, risky - unused.keys()

    def _with_barrier(self, new: Plan, plan: Plan, risky: set[str]) -> Plan:
        names = sorted(risky - self._certain[plan])
        return Barrier(new, names) if names else new

    def _select(self, plan: Select, rows: _Rows) -> _Rows:
        outputs, risky = self._outputs(plan)
        if not rows.waiting and risky <= self._certain[plan]:
            return _Rows(_with_parents(plan, [rows.plan], outputs=outputs))
        values = {name: value for name, value in outputs.items() if name in self._used[plan]}
        fixed = {name for name, value in values.items() if not _can_move(value)}
        rows = _computed(rows, set[str]().union(*(referenced_columns(values[name]) for name in fixed)))
        waiting, later, inputs = dict[str, str](), dict[str, Expression](), {**rows.copied, **rows.waiting}
        for name, value in values.items():
            if isinstance(value, Column):
                waiting |= {name: rows.waiting[value.name]} if value.name in rows.waiting else {}
            elif name not in fixed and (name in risky or referenced_columns(value) & rows.waiting.keys()):
                waiting[name] = _hidden_name()
                later[waiting[name]] = value
                inputs |= {read: _hidden_name() for read in sorted(referenced_columns(value)) if read not in inputs}
        ready = {name: new for name, new in inputs.items() if name not in rows.waiting}
        copies = {new: rows.plan.column(name) for name, new in ready.items() if name not in rows.copied}
        copied = {name: new for name, new in ready.items() if outputs.get(name) == rows.plan.column(name)}
        nulls = {name: Literal(plan.columns[name], None) for name in waiting}
        new = _with_parents(plan, [rows.plan], outputs={**outputs, **nulls, **rows.plan.kept(rows.hidden), **copies})
        stages = (*rows.stages, _Stage(plan.origin, with_renamed_columns(later, inputs))) if later else rows.stages
        return _Rows(self._with_barrier(new, plan, risky & fixed), waiting, stages, (*rows.hidden, *copies), copied)

    def _join(self, plan: Join | RangeJoin, left: _Rows, right: _Rows) -> _Rows:
        if plan.how in ("semi", "anti"):
            return left.on(_with_parents(plan, [left.plan, _only(right.plan, plan.right)]))
        if self._before_joins and self._used[plan] & right.waiting.keys():
            right, self.computes_more = _computed(right, self._used[plan]), True
        left, right = _set_apart(left)[0] if plan.how in ("right", "full") else left, _set_apart(right)[0]
        return _Rows(
            _with_parents(plan, [left.plan, right.plan]),
            {**left.waiting, **right.waiting},
            left.stages + right.stages,
            left.hidden + right.hidden,
        )


def _filter(plan: Filter, rows: _Rows) -> _Rows:
    """Apply the parts of an `and` that cannot fail, and then each of the others to the rows that are left."""

    def is_risky(test: Expression) -> bool:
        return _may_fail(test) or not referenced_columns(test).isdisjoint(rows.waiting)

    if not is_risky(plan.condition):
        return rows.on(_with_parents(plan, [rows.plan]))
    for test in sorted(and_parts(plan.condition), key=is_risky) if _can_move(plan.condition) else [plan.condition]:
        rows = _computed(rows, referenced_columns(test))
        if _may_fail(test):
            marked = _select(rows.plan, {(mask := _hidden_name()): test}, plan.origin)
            rows = rows.on(_only(Filter(Barrier(marked, [mask]), marked.column(mask)), rows.plan))
        else:
            rows = rows.on(_with_parents(plan, [rows.plan], condition=test))
    return rows


def _with_wanted_keys(plan: Filter, groups: Plan) -> Plan:
    """Apply a filter's tests of keys before the aggregate too, from where they can reach a file's statistics."""
    if not isinstance(groups, Aggregate) or is_ready(groups) or not _can_move(plan.condition):
        return groups
    if not groups.keys or any(isinstance(node, Window) for value in groups.outputs.values() for node in walk(value)):
        return groups
    types = {key: groups.columns[key] for key in groups.keys}
    keys = {key for key, dtype in types.items() if not (dtype.is_float() or dtype.is_nested())}  # -0.0 groups with 0.0
    rows = groups.parent
    for test in and_parts(plan.condition):
        if referenced_columns(test) <= keys and not _may_fail(test):
            rows = _with_parents(plan, [rows], condition=test)
    return _with_parents(groups, [rows])


def _union(plan: Union, parents: Sequence[_Rows]) -> _Rows:
    parts = [_set_apart(parent) for parent in parents]
    hidden = {name: rows.plan.columns[name] for rows, _ in parts for name in rows.hidden}
    if not hidden:
        return _Rows(_with_parents(plan, [parent.plan for parent in parents]))
    waiting = {name: _hidden_name() for rows, _ in parts for name in rows.waiting}
    ready = {name: _hidden_name() for name in waiting}

    def padded(rows: Plan) -> Plan:
        others = {name: rows.column(name) if name in rows.columns else Literal(t, None) for name, t in hidden.items()}
        return Select(rows, rows.kept(plan.columns) | others | {new: rows.column(name) for name, new in ready.items()})

    def chosen(name: str, dtype: pl.DataType) -> Expression:
        late = ((rows, mark) for rows, mark in parts if name in rows.waiting)
        branches = (branch for rows, mark in late for branch in (mark, Column(dtype, rows.waiting[name])))
        return Call(dtype, "case", (*branches, Column(dtype, ready[name])))

    last = _Stage(plan.origin, {new: chosen(name, plan.columns[name]) for name, new in waiting.items()})
    stages = (*(stage for rows, _ in parts for stage in rows.stages), last)
    return _Rows(
        _with_parents(plan, [padded(rows.plan) for rows, _ in parts]), waiting, stages, (*hidden, *ready.values())
    )


def _set_apart(rows: _Rows) -> tuple[_Rows, Column]:
    """Prepare rows to meet those of another table, which may be the same one.

    They get new hidden names, and a mark. The values that wait are null in a row without it.
    """
    mark = Column(BOOLEAN, _hidden_name())
    if not rows.waiting:
        return rows, mark
    new = {name: _hidden_name() for name in (*rows.hidden, *(name for stage in rows.stages for name in stage.outputs))}
    columns = {new.get(name, name): column for name, column in rows.plan.kept().items()}

    def marked(stage: _Stage) -> _Stage:
        values = with_renamed_columns(stage.outputs, new).items()
        return _Stage(stage.origin, {new[n]: Call(v.type, "case", (mark, v, Literal(v.type, None))) for n, v in values})

    waiting = {name: new[hidden] for name, hidden in rows.waiting.items()}
    plan = Select(rows.plan, columns | {mark.name: _TRUE})
    return _Rows(plan, waiting, tuple(map(marked, rows.stages)), (*map(new.__getitem__, rows.hidden), mark.name)), mark


def _computed(rows: _Rows, names: Iterable[str], *, barrier: bool = True) -> _Rows:
    """Return the rows with these columns computed."""
    if not rows.waiting or not (due := {name: rows.waiting[name] for name in sorted(rows.waiting.keys() & names)}):
        return rows
    waiting = {name: hidden for name, hidden in rows.waiting.items() if name not in due}
    now, _ = _stages_for(rows.stages, due.values())
    done = {name for stage in now for name in stage.outputs}
    rest = [_Stage(origin, {n: v for n, v in outputs.items() if n not in done}) for origin, outputs in rows.stages]
    rest, wanted = _stages_for(rest, waiting.values())
    # Going backwards: the hidden columns that each stage must hand on, and those that are then read in every row.
    needed, certain, chain = {*wanted, *due.values()}, set(due.values()), []
    for stage in reversed(now):
        risky = [name for name, value in stage.outputs.items() if name not in certain and _may_fail(value)]
        read = set[str]().union(*map(referenced_columns, stage.outputs.values()))
        chain.append((stage, read - needed, risky))
        needed |= read
        certain |= always_read(value for name, value in stage.outputs.items() if name in certain or name in risky)
    plan = rows.plan
    for (origin, outputs), spent, risky in reversed(chain):
        plan = _select(plan, outputs, origin, without=spent)
        plan = Barrier(plan, risky) if risky else plan
    plan = Barrier(plan, sorted(set(due.values()))) if barrier else plan
    hidden = [name for name in (*rows.hidden, *sorted(done)) if name in wanted]
    shown = {name: plan.column(hidden_name) for name, hidden_name in due.items()}
    return _Rows(
        _select(plan, shown, None, without={*rows.hidden, *done} - wanted), waiting, tuple(rest), tuple(hidden)
    )


def _stages_for(stages: Sequence[_Stage], names: Iterable[str]) -> tuple[list[_Stage], set[str]]:
    """Return the parts of the stages that lead to these hidden columns, and all the columns on the way."""
    wanted, found = set(names), []
    for origin, outputs in reversed(stages):
        if outputs := {name: value for name, value in outputs.items() if name in wanted}:
            wanted.update(*map(referenced_columns, outputs.values()))
            found.append(_Stage(origin, outputs))
    return found[::-1], wanted


def _cut_short(roots: Sequence[Plan]) -> Iterator[Plan]:
    """Yield the inputs of limits that would stop a barrier before its last row."""
    behind, streaming = set[Plan](), set[Plan]()
    for plan in to_compute(*roots):
        if isinstance(plan, Limit) and plan.parent in (streaming if plan.rows else behind):
            yield from () if plan.parent in roots else [plan.parent]
        elif isinstance(plan, Barrier) or not behind.isdisjoint(plan.parents):
            behind.add(plan)
            is_streaming = isinstance(plan, Barrier) or not streaming.isdisjoint(plan.parents)
            streaming.update([plan] if is_streaming and not isinstance(plan, Sort | Aggregate) else ())


def _may_fail(value: Expression) -> bool:
    return not isinstance(value, Column) and any(map(_fails_for_some_rows, walk(value)))


def _fails_for_some_rows(node: Expression) -> bool:
    if isinstance(node, DuckAggregate | DuckWindow):
        return True
    # A sum's overflow does not count: looking for it in the groups that a filter drops would take computing them all.
    return can_fail(node) and any(isinstance(part, Column | AggregateCall | Window) for part in walk(node))


def _can_move(value: Expression) -> bool:
    """Return whether a row gets the same value whenever it is computed, and whatever other rows there are."""
    return isinstance(value, Column) or (is_rowwise(value) and not is_volatile(value))


def _hidden_name() -> str:
    return f"__pipecfg_waiting_{next(_numbers)}"


def _select(plan: Plan, outputs: Outputs, origin: Origin, without: Iterable[str] = ()) -> Plan:
    dropped = set(without)
    new = Select(plan, {**plan.kept(name for name in plan.columns if name not in dropped), **outputs})
    new.origin = origin
    return new


def _only(plan: Plan, like: Plan) -> Plan:
    """Return the plan with just the columns of the other, in their order."""
    return plan if list(plan.columns) == list(like.columns) else Select(plan, plan.kept(like.columns))


def _with_parents(plan: Plan, parents: Sequence[Plan], **changes: Any) -> Plan:
    """Return the same operation of the same step on other rows; the plan itself if nothing differs."""
    if list(parents) == list(plan.parents) and all(getattr(plan, name) is value for name, value in changes.items()):
        return plan
    new = copy(plan)
    if isinstance(new, Query):
        new.tables = dict(zip(new.tables, parents, strict=True))
        return new
    others = {"others": parents[1:]} if isinstance(plan, Union) else dict(zip(["right"], parents[1:], strict=False))
    vars(new).update(changes, parent=parents[0], **others)
    del new.columns
    new.columns  # noqa: B018 - known at once, as for any derived plan
    return new
