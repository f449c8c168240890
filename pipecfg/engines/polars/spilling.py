"""Computes the operations that hold more than the budget allows, a part at a time.

The rows are numbered and saved. DuckDB sorts them on disk by a hash of their keys, the usual Polars code computes each
part, and DuckDB sorts the results back by their numbers. So both routes have one definition of every value.
"""

import math
import shutil
import tempfile
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import polars as pl

from pipecfg.engines.column_usage import input_columns
from pipecfg.engines.duckdb import database, sorting
from pipecfg.engines.polars.budget import Budget, Scale, held_sides, size_of, windows_in
from pipecfg.engines.polars.expressions import compiler
from pipecfg.engines.polars.expressions.base import column
from pipecfg.engines.polars.operations import PolarsFrame, RowOrder, translate
from pipecfg.errors import DataError
from pipecfg.expressions.tree import (
    AggregateCall,
    Column,
    Expression,
    Window,
    children,
    walk,
    with_children,
)
from pipecfg.protocols import raise_if_late, stop_requests
from pipecfg.storage.files import Spool, batch_rows, scan_spooled
from pipecfg.tables.memory import return_freed_memory
from pipecfg.tables.plan import Aggregate, Distinct, Filter, Join, Order, Plan, Query, Select, Sort

ROW, RIGHT_ROW, _PART = "__pipecfg_spilled_row", "__pipecfg_spilled_right_row", "__pipecfg_spilled_part"
_NUMBER = Column(pl.UInt32(), ROW)
_MIN_PART_BYTES = 8_000_000
_PART_SHARE, _DUCKDB_SHARE = 0.05, 0.4  # of the budget
_BATCH_BYTES = 4_000_000
_MERGED_ROWS = 300_000  # that each thread of DuckDB's sort holds, with their copies
_TRIM_EVERY = 8  # files


@contextmanager
def _writing() -> Iterator[None]:
    """Say that it is the temporary folder that failed, or the step's own output would get the blame."""
    try:
        yield
    except OSError as error:
        raise DataError(
            f"cannot write temporary files in {tempfile.gettempdir()}: {error.strerror or error}; "
            "make room there, point TMPDIR at another disk, or raise `memory` under `execution`"
        ) from None


class Saved:
    """Rows in Arrow files. Each is small, since Polars maps a whole file into memory to read it."""

    def __init__(self, folder: Path, schema: pl.Schema) -> None:
        self.height = self.size = self._waiting_size = 0
        self._waiting: list[pl.DataFrame] = []
        self._folder, self._schema, self._starts = folder, schema, list[int]()
        self._requests = stop_requests.get()
        with _writing():
            folder.mkdir()

    def add(self, rows: pl.DataFrame) -> None:
        if any(request.is_set() for request in self._requests):
            raise CancelledError
        self._waiting.append(rows)
        self._waiting_size += size_of(rows)
        if self._waiting_size >= _BATCH_BYTES:
            self.flush()

    def flush(self) -> "Saved":
        """Write the rows that `add` has gathered."""
        rows = pl.concat(self._waiting, rechunk=False) if self._waiting else pl.DataFrame()
        for part in rows.iter_slices(rows.height // max(self._waiting_size // _BATCH_BYTES, 1) + 1):
            with _writing():
                part.write_ipc(self._folder / str(len(self._starts)))
            if len(self._starts) % _TRIM_EVERY == 0:
                return_freed_memory()
            self._starts.append(self.height)
            self.height += part.height
        self.size, self._waiting, self._waiting_size = self.size + self._waiting_size, [], 0
        return self

    def rows(self, start: int = 0, height: int | None = None) -> pl.LazyFrame:
        end = self.height if height is None else min(start + height, self.height)
        if start >= end:
            return pl.LazyFrame(schema=self._schema)
        files = range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, end))
        rows = scan_spooled([self._folder / str(number) for number in files])
        return rows if end - start == self.height else rows.slice(start - self._starts[files[0]], end - start)

    @property
    def batch(self) -> int:
        """How many of the rows to move at a time."""
        return max(min(_BATCH_BYTES * self.height // max(self.size, 1), 100_000), 1)

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class Disk:
    """The temporary files of one query."""

    def __init__(self, budget: Budget) -> None:
        self._spool, self._names, self._room = Spool(), count(), budget.room
        self._memory = int(budget.size * _DUCKDB_SHARE)
        self._part_bytes = max(budget.size * _PART_SHARE, _MIN_PART_BYTES)
        self.remove = self._spool.remove

    def compute(self, plan: Plan, need: RowOrder, used: set[str], frames: Sequence[pl.LazyFrame]) -> pl.LazyFrame:
        """Return the operation's rows. Only the `used` columns have values."""
        if isinstance(plan, Query):
            return self._query(plan, frames)
        names, frames, saved = input_columns(plan, used), list(frames), dict[int, Saved]()

        def save(side: int, scale: Scale | None = None) -> None:
            saved[side] = self.numbered(frames[side], plan.parents[side], names, (ROW, RIGHT_ROW)[side], scale)
            frames[side] = padded(saved[side].rows(), plan.parents[side])

        for side in reversed(held_sides(plan, need, used)):
            save(side, scale := Scale(self._room, plan, used))
            if scale.bytes <= self._room:  # it was another operation that held too much
                self._room -= scale.bytes
                parents = (PolarsFrame(frame, size=int(place != side)) for place, frame in enumerate(frames))
                return translate(plan, need, *parents).frame
        if 0 not in saved:
            save(0)
        match plan:
            case Filter():
                frame, values = self._windows(saved[0], {"test": plan.condition})
                return padded(compiler.filter_rows(frame, values["test"]), plan)
            case Select():
                frame, values = self._windows(saved[0], _used_outputs(plan, used))
                return padded(compiler.select(frame, values), plan)
            case Sort():
                result = self._sorted(saved[0], [*plan.keys, Order(ROW)])
            case Aggregate():
                result = self._aggregate(plan, need, used, saved[0])
            case Distinct():
                result = self._distinct(plan, saved[0])
            case Join():
                result = self._join(plan, saved[0], saved[1])
        for table in saved.values():
            table.remove()
        return padded(result.rows(), plan)

    def numbered(
        self, frame: pl.LazyFrame, plan: Plan, names: Collection[str], row: str = ROW, scale: Scale | None = None
    ) -> Saved:
        """Save these columns with the rows' numbers. Numbering within the query would let far more rows queue up."""
        columns = [column(name) for name in plan.columns if name in names]
        frame = frame.select(columns) if columns else frame.with_row_index(_PART).select(_PART)  # for its height
        saved, height = self._new(frame.with_row_index(row).collect_schema()), 0

        def add(rows: pl.DataFrame) -> None:
            nonlocal height
            saved.add(rows.with_row_index(row, height))
            height += rows.height
            if scale:
                scale.add(rows)

        frame.sink_batches(add, engine="streaming")
        return saved.flush()

    def save(self, frames: Iterable[pl.LazyFrame]) -> Saved:
        """Compute the frames, one after the other. There must be one at least."""
        first = next(frames := iter(frames))
        saved = self._new(first.collect_schema())
        for frame in chain([first], frames):
            raise_if_late()
            frame.sink_batches(saved.add, engine="streaming")
        return saved.flush()

    def _new(self, schema: pl.Schema) -> Saved:
        return Saved(self._spool.folder / str(next(self._names)), schema)

    def _from_duckdb(
        self, schema: pl.Schema, read: Callable[[Any], Iterable[pl.DataFrame]], threads: int, zone: str = "UTC"
    ) -> Saved:
        def work(connection: Any) -> Saved:
            saved = self._new(schema)
            for rows in read(connection):
                saved.add(rows)
            return saved.flush()

        with _writing():
            return database.within(database.Limit(self._memory, self._spool.folder, threads), work, zone)

    def _sorted(self, table: Saved, keys: Sequence[Order], rows: pl.LazyFrame | None = None) -> Saved:
        """Sort the table, or else these `rows` of it."""
        rows = table.rows() if rows is None else rows
        read = partial(sorting.sort, rows=rows, keys=keys, batch=table.batch)
        room = int(self._memory * table.height / max(table.size, 1) / _MERGED_ROWS)
        return self._from_duckdb(rows.collect_schema(), read, max(min(pl.thread_pool_size(), room), 1))

    def _count(self, *tables: Saved) -> int:
        """Return how many parts the tables need."""
        return max(math.ceil(sum(table.size for table in tables) / self._part_bytes), 1)

    def _split(self, table: Saved, part: pl.Expr, parts: int, order: Sequence[str]) -> Iterator[pl.LazyFrame]:
        """Yield the rows of each part, sorted by the columns `order`. This uses the table up."""
        marked = table.rows().with_columns(part.cast(pl.UInt32).alias(_PART))
        heights = Counter(dict(marked.group_by(_PART).len().collect(engine="streaming").iter_rows()))
        in_order, start = self._sorted(table, [*map(Order, [_PART, *order])], marked), 0
        table.remove()
        for index in range(parts):
            yield in_order.rows(start, heights[index]).drop(_PART)
            start += heights[index]
        in_order.remove()

    def _by_keys(self, table: Saved, keys: Iterable[str], parts: int, row: str = ROW) -> Iterable[pl.LazyFrame]:
        """Split the rows so that those with equal keys are in one part, in their order."""
        return self._split(table, _hash(keys) % parts, parts, [row]) if parts > 1 else [table.rows()]

    def _narrow(self, table: Saved, names: Collection[str]) -> Saved:
        """Copy these columns and the rows' numbers."""
        rows = table.rows()
        return self.save([rows.select(column(name) for name in rows.collect_schema() if name in names or name == ROW)])

    def _aggregate(self, plan: Aggregate, need: RowOrder, used: set[str], table: Saved) -> Saved:
        outputs = {**_used_outputs(plan, used), ROW: AggregateCall(_NUMBER.type, "min", (_NUMBER,))}
        parts = self._by_keys(table, plan.keys, self._count(table))
        groups = self.save(compiler.aggregate(part, plan.keys, outputs, ordered=False) for part in parts)
        return self._sorted(groups, [Order(ROW)]) if need else groups

    def _distinct(self, plan: Distinct, table: Saved) -> Saved:
        keys = self._narrow(table, set(plan.keys))
        parts = self._by_keys(keys, plan.keys, self._count(keys))
        firsts = (part.group_by(map(column, plan.keys)).agg(pl.col(ROW).min()).select(ROW) for part in parts)
        return self._with_rows(self.save(firsts), table, [ROW])

    def _join(self, plan: Join, left: Saved, right: Saved) -> Saved:
        """Of the left table, only the keys go through the sorts."""
        ours, theirs = zip(*plan.keys, strict=True)
        keys = self._narrow(left, [*ours, *(plan.asof or ())[:1]])
        parts = self._count(keys, right)
        numbers = [ROW] if plan.how in ("semi", "anti") else [ROW, RIGHT_ROW]
        kept = [ROW, *right.rows().collect_schema()] if RIGHT_ROW in numbers else numbers
        pairs = zip(self._by_keys(keys, ours, parts), self._by_keys(right, theirs, parts, RIGHT_ROW), strict=True)
        joined = (translate(plan, RowOrder.NONE, PolarsFrame(a, size=1), PolarsFrame(b, size=0)) for a, b in pairs)
        return self._with_rows(self.save(part.frame.select(map(column, kept)) for part in joined), left, numbers)

    def _with_rows(self, found: Saved, table: Saved, order: Sequence[str]) -> Saved:
        """Sort what was found, and add the table's rows of those numbers. A null number comes last, and gets nulls."""
        parts = self._count(table)
        step = table.height // parts + 1
        split = self._split(found, (pl.col(ROW) // step).fill_null(parts - 1), parts, order)
        return self.save(
            part.join(table.rows(index * step, step), on=ROW, how="left", maintain_order="left")
            for index, part in enumerate(split)
        )

    def _windows(self, table: Saved, values: Mapping[str, Expression]) -> tuple[pl.LazyFrame, Mapping[str, Expression]]:
        """Return the rows with a column for each window, and the values in terms of those columns."""
        rows = table.rows()
        while windows := [node for node in windows_in(values.values()) if not windows_in(children(node))]:
            partition = windows[0].partition
            names = {node: f"{_PART}_{next(self._names)}" for node in windows if node.partition == partition}
            keys = {f"{_PART}_key_{index}": key for index, key in enumerate(partition)}
            read = {node.name: node for window in names for node in walk(window) if isinstance(node, Column)}
            inputs = self.save([compiler.select(rows, {ROW: _NUMBER, **read, **keys})])
            parts = self._count(inputs) if keys else 1
            outputs = {ROW: _NUMBER, **{name: node for node, name in names.items()}}
            results = self.save(compiler.select(part, outputs) for part in self._by_keys(inputs, keys, parts))
            results = self._sorted(results, [Order(ROW)]) if parts > 1 else results
            rows, values = pl.concat([rows, results.rows().drop(ROW)], how="horizontal"), _replaced(values, names)
        return rows, values

    def _query(self, plan: Query, frames: Sequence[pl.LazyFrame]) -> pl.LazyFrame:
        streams = {}
        for name, frame in zip(plan.tables, frames, strict=True):
            saved = self.save([frame.map_batches(_in_microseconds, streamable=True)])
            streams[name] = database.ArrowStream(saved.rows(), saved.batch)

        def read(connection: Any) -> Iterable[pl.DataFrame]:
            result, typed = database.prepare(connection, plan.sql, streams, plan.columns, plan.zone)
            return map(typed, database.batches(result, batch_rows(len(plan.columns))))

        return self._from_duckdb(pl.Schema(plan.columns), read, 1, plan.zone).rows()


def padded(rows: pl.LazyFrame, plan: Plan) -> pl.LazyFrame:
    """Add nulls for the plan's columns that nothing uses."""
    present = rows.collect_schema()
    nulls = (pl.lit(None, dtype).alias(name) for name, dtype in plan.columns.items() if name not in present)
    return rows.with_columns(nulls).select(map(column, plan.columns))


def _in_microseconds(rows: pl.DataFrame) -> pl.DataFrame:
    database.require_microseconds(rows)
    return rows


def _used_outputs(plan: Select | Aggregate, used: set[str]) -> dict[str, Expression]:
    return {name: value for name, value in plan.outputs.items() if name in used}


def _hash(keys: Iterable[str]) -> pl.Expr:
    """Return a number that is equal for keys that Polars takes for equal, such as 0.0 and -0.0."""
    return pl.struct(column(name).alias(str(index)) for index, name in enumerate(keys)).hash()


def _replaced(values: Mapping[str, Expression], names: Mapping[Window, str]) -> dict[str, Expression]:
    done: dict[int, Expression] = {}  # so that a shared node stays shared

    def change(node: Expression) -> Expression:
        if id(node) not in done:
            is_known = isinstance(node, Window) and node in names
            done[id(node)] = Column(node.type, names[node]) if is_known else with_children(node, change)  # type: ignore[index]
        return done[id(node)]

    return {name: change(value) for name, value in values.items()}
