"""Finds out whether a query keeps to its memory budget: from its sources' sizes, or else by weighing its rows."""

import math
import os
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import polars as pl

from pipecfg.engines.column_usage import input_columns
from pipecfg.engines.duckdb.sorting import can_sort
from pipecfg.engines.polars.expressions.base import column
from pipecfg.engines.polars.operations import PolarsFrame, RowOrder
from pipecfg.expressions.tree import AggregateCall, Column, DuckAggregate, Expression, Window, is_rowwise, walk
from pipecfg.tables.plan import (
    Aggregate,
    Distinct,
    Explode,
    Filter,
    Join,
    Limit,
    Plan,
    Query,
    Scan,
    Select,
    Sort,
    Union,
    is_random,
)
from pipecfg.tables.source_sink import Source

_MACHINE_SHARE = 0.75  # of its memory, as the budget of a run that sets none
_ROWS_SHARE = 0.25  # of the budget, for the rows that a query holds. Their copies and its buffers take the rest
_MARGIN = 8  # by which an estimate may be too low
_CELL_BYTES = 4  # in a file, at the least
_COUNTED_FILES, _COMPRESSION = 100, 20
_LIST_ITEMS = 10
_GROUP_BYTES = 32  # in a hash table, besides the keys and results
_SAMPLED_GROUPS = 1_000  # when they fill the room
# These keep a few numbers for each group, where the others keep its rows.
_RUNNING = {"count", "count_if", "sum", "avg", "min", "max", "first", "last", "any_value", "bool_and", "bool_or"}
_RUNNING |= {"stddev_samp", "stddev_pop", "var_samp", "var_pop"}


class OverBudget(Exception):
    """The query holds too much, and must run again on disk."""


@cache
def machine_memory(root: Path = Path("/")) -> float:
    """Return the bytes of the machine, or the limit of the process's control groups if that is lower."""
    limits, groups = [math.inf], root / "sys/fs/cgroup"
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):  # of version 2, and of version 1
                for group in (own := Path(name.lstrip("/")), *own.parents):
                    file = groups / controllers / group / ("memory.limit_in_bytes" if controllers else "memory.max")
                    with suppress(OSError, ValueError):  # it may say "max"
                        limits.append(int(file.read_text()))
    return min(limits)


class Budget:
    """The memory of one query."""

    def __init__(self, memory: int | None) -> None:
        self.size = machine_memory() * _MACHINE_SHARE if memory is None else memory
        self.room = self.size * _ROWS_SHARE
        # Weighing costs some speed, so only a user's own budget is held against long texts and tables of unknown size.
        self._trusted = self.room if memory is None else self.room / _MARGIN
        self._unknown_height = 0.0 if memory is None else math.inf
        self._scales: list[Sequence[Scale]] = []

    def at_risk(
        self, plans: Sequence[Plan], shared: set[Plan], need: Mapping[Plan, RowOrder], used: Mapping[Plan, set[str]]
    ) -> tuple[set[Plan], set[Plan]]:
        """Return the operations that may hold too much and can work on disk, and the shared tables that may.

        `plans` must list parents first.
        """
        held = {plan: sides for plan in plans if (sides := held_sides(plan, need[plan], used[plan]))}
        if not (waiting := _waiting(plans, shared)) and not held:
            return set(), set()
        heights: dict[Plan, float] = {}
        for plan in plans:
            heights[plan] = self._height(plan, heights)
        for plan in plans:
            if isinstance(plan, Limit) and plan.rows is not None and (sort := _sort_before(plan, shared)) in held:
                heights[sort] = min(heights[sort], plan.rows + plan.offset)
        sizes: dict[Plan, float] = {}
        for plan, sides in held.items():
            names = input_columns(plan, used[plan])
            tables = [plan] if isinstance(plan, Sort) else [plan.parents[side] for side in sides]
            found = [heights[table] * _width(table, names) for table in tables]
            sizes[plan] = sum(found) if isinstance(plan, Query) else min(found)
        buffers = {plan: heights[plan] * _width(plan, used[plan]) for plan in waiting}
        if sum(sizes.values()) + sum(buffers.values()) <= self._trusted:
            return set(), set()
        share = self._trusted / (len(sizes) + len(buffers))
        return (
            {plan for plan, size in sizes.items() if size > share and _can_spill(plan, used[plan])},
            {plan for plan, size in buffers.items() if size > share and all(map(can_sort, plan.columns.values()))},
        )

    def _height(self, plan: Plan, heights: Mapping[Plan, float]) -> float:
        """Return about how many rows the plan has, or more. Long values count as further rows."""
        if plan.materialized is not None:
            return max(plan.materialized.height, plan.materialized.estimated_size() / _width(plan, plan.columns))
        if isinstance(plan, Scan):
            return _source_height(plan.source, self._trusted) or self._unknown_height
        found = [heights.get(parent, 0) for parent in plan.parents]
        match plan:
            case Aggregate() if not plan.keys:
                return 1
            case Limit() if plan.rows is not None:
                return min(plan.rows, *found)
            case Join(how="cross"):
                return all(found) and math.prod(found)
            case Explode():
                return found[0] * _LIST_ITEMS
        return sum(found) if isinstance(plan, Union) else max(found, default=0)

    def watch(self, plan: Plan, need: RowOrder, used: set[str], parents: Sequence[PolarsFrame]) -> list[PolarsFrame]:
        """Return the operation's inputs so that they raise `OverBudget` once the query holds too much."""

        scales = {side: Scale(self.room, plan, used) for side in held_sides(plan, need, used)}
        self._scales += [[scale] for scale in scales.values()] if isinstance(plan, Query) else [[*scales.values()]]
        return [
            rows._replace(frame=self._weighed(rows.frame, scales[side])) if side in scales else rows
            for side, rows in enumerate(parents)
        ]

    def watch_all(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        """As `watch`, for rows that are all held."""
        self._scales.append([scale := Scale(self.room)])
        return self._weighed(frame, scale)

    def _weighed(self, frame: pl.LazyFrame, scale: "Scale") -> pl.LazyFrame:
        def weigh(rows: pl.DataFrame) -> pl.DataFrame:
            scale.add(rows)
            if sum(min(side.bytes for side in sides) for sides in self._scales) > self.room:
                raise OverBudget
            return rows

        return frame.map_batches(
            weigh, streamable=True, predicate_pushdown=True, projection_pushdown=True, validate_output_schema=False
        )


class Scale:
    """Adds up what an operation would hold of the rows that pass: all of them, or one for each group."""

    def __init__(self, room: float, plan: Plan | None = None, used: Collection[str] = ()) -> None:
        self.bytes = self._height = self._size = 0
        self._lock, self._groups = threading.Lock(), set[int]()
        self._keys: Sequence[str] = ()
        if isinstance(plan, Distinct) or (isinstance(plan, Aggregate) and all(map(_is_running, _values(plan, used)))):
            self._keys, self._results = plan.keys, _GROUP_BYTES + 16 * len(_values(plan, used))
            self._one_in = max(int(room / _width(plan, plan.columns) / _SAMPLED_GROUPS), 1)

    def add(self, rows: pl.DataFrame) -> None:
        hashes = rows.select(map(column, self._keys)).hash_rows() if self._keys else None
        with self._lock:
            self._height, self._size = self._height + rows.height, self._size + size_of(rows)
            if hashes is None:
                self.bytes = self._size
            else:
                self._groups.update(hashes.filter(hashes <= (2**64 - 1) // self._one_in).unique().to_list())
                self.bytes = len(self._groups) * self._one_in * (self._results + self._size // max(self._height, 1))


def size_of(rows: pl.DataFrame) -> int:
    return int(rows.estimated_size()) + 16 * rows.height * rows.dtypes.count(pl.String())  # Polars omits the views


def held_sides(plan: Plan, need: RowOrder, used: Collection[str]) -> Sequence[int]:
    """Return the places of the parents whose rows the operation holds. A join with two holds the smaller."""
    match plan:
        case _ if plan.materialized is not None:
            return ()
        case Query():
            return range(len(plan.parents))
        case Join() if plan.keys:
            return (0, 1) if need != RowOrder.SORTED and plan.how in ("inner", "left") and not plan.asof else (1,)
        case Aggregate() | Distinct():
            return (0,) if plan.keys else ()
        case Sort():
            return (0,) if need else ()
    return (0,) if windows_in(_values(plan, used)) else ()


def windows_in(values: Collection[Expression]) -> list[Window]:
    """Return the windows that are computed for these values."""
    nodes = (node for value in values if not isinstance(value, Column) for node in walk(value))
    return list(dict.fromkeys(node for node in nodes if isinstance(node, Window) and node.type != pl.Null))


def _values(plan: Plan, used: Collection[str]) -> list[Expression]:
    if isinstance(plan, Select | Aggregate):
        return [value for name, value in plan.outputs.items() if name in used]
    return [plan.condition] if isinstance(plan, Filter) else []


def _source_height(source: Source, room: float) -> float:
    files = (source.made_of or [()])[0]
    size = source.size or sum(file.size for file in files)
    cells = size / max(len(source.columns), 1) / _CELL_BYTES
    if source.is_columnar and (len(files) > _COUNTED_FILES or 0 < size < room / 10_000):  # counting would take long
        return cells * _COMPRESSION
    return max(source.stated_height() or 0, cells)


def _waiting(plans: Sequence[Plan], shared: set[Plan]) -> set[Plan]:
    """Return the shared tables that reach an operation by two ways. Polars holds their rows for the later one."""
    above: dict[Plan, set[Plan]] = {}
    found = set[Plan]()
    for plan in plans if shared else ():
        parents = [above[parent] for parent in plan.parents] if plan.materialized is None else []
        above[plan] = parents[0] if parents else set()
        for other in parents[1:]:
            found |= above[plan] & other
            above[plan] = above[plan] | other
        if plan in shared and plan.materialized is None:
            above[plan] = above[plan] | {plan}
    return found


def _sort_before(limit: Limit, shared: set[Plan]) -> Plan:
    """Return the sort of which Polars keeps only the first rows, or else the limit itself."""
    plan = limit.parent
    while isinstance(plan, Select) and plan not in shared and all(map(is_rowwise, plan.outputs.values())):
        plan = plan.parent
    return plan if isinstance(plan, Sort) and plan not in shared else limit


def _can_spill(plan: Plan, used: set[str]) -> bool:
    if isinstance(plan, Query):
        return True
    if is_random(plan) or (isinstance(plan, Aggregate) and windows_in(_values(plan, used))):
        return False
    types = [dtype for table in (plan, *plan.parents) for dtype in table.columns.values()]
    return all(map(can_sort, [*types, *(window.type for window in windows_in(_values(plan, used)))]))


def _is_running(value: Expression) -> bool:
    calls = (node for node in walk(value) if isinstance(node, AggregateCall))
    return all(
        call.function in _RUNNING and not (call.distinct or call.order or isinstance(call, DuckAggregate))
        for call in calls
    )


def _width(plan: Plan, names: Collection[str]) -> int:
    """Return about how many bytes these columns of a row take."""
    types = (dtype for name, dtype in plan.columns.items() if name in names)
    return 8 + sum(128 if dtype.is_nested() else 32 if dtype in (pl.String, pl.Binary) else 8 for dtype in types)
