"""The table that steps hand to one another."""

import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from pipecfg.column import (
    EMPTY,
    TEXT,
    Columns,
    String,
    find_column,
    reading_of,
    saved_readings,
    type_name,
    with_readings,
)
from pipecfg.errors import ColumnTypeError, StepError, UnknownColumn, UsageError
from pipecfg.protocols import Frame, Table, UnknownUntilRun, current_step, loaded_class
from pipecfg.spec.model import StepSpec
from pipecfg.tables.actions import Count, Evaluate, Hold, Materialize, Recipe, flush_with, replan, row_count
from pipecfg.tables.plan import Assumed, InMemory, Limit, Plan, Scan, Select, UnknownRows
from pipecfg.tables.records import frame_from_records, without_categories
from pipecfg.tables.source_sink import SourceError

if TYPE_CHECKING:
    from pipecfg.tables.pandas_frames import Inputs

PATIENCE = 2.0  # seconds for a query that takes a few milliseconds


class LazyTable(Recipe, Table):
    parents: tuple["LazyTable", ...]

    def __init__(self, build: Callable[..., Plan], *parents: "LazyTable") -> None:
        super().__init__(build, *parents)
        self.open = any(parent.open for parent in parents)
        self.types_known = all(parent.types_known for parent in parents)
        self._is_provisional: bool = self.open and all(parent._is_provisional for parent in parents if parent.open)
        self._firsts: dict[int, LazyTable] = {}

    def then(self, build: Callable[..., Plan], *others: "LazyTable") -> "LazyTable":
        """Return the table that `build` makes of this one's plan and the others'. Its errors are raised at once."""
        table = LazyTable(build, self, *others)
        try:
            table.plan  # noqa: B018
        except UsageError as error:
            if isinstance(error, UnknownColumn):
                parents = [parent.assuming(str(error.near)) if parent.open else parent for parent in table.parents]
                if tuple(parents) != table.parents and not (table._is_provisional and error.is_typo):
                    return parents[0].then(build, *parents[1:])
            elif not table.types_known:
                raise UnknownUntilRun from None
            guessed = [source for source in table.sources() if source.partial or isinstance(error, ColumnTypeError)]
            if not any([source.confirm() for source in guessed]):  # noqa: C419 - a list, so that each one confirms
                raise
            replan([table])
            return self.then(build, *others)
        return table

    def assuming(self, column: str) -> "LazyTable":
        if column in self.columns:
            return self
        return self.then(lambda plan: Select(plan, plan.kept() | {column: Assumed(EMPTY, None, column)}))

    def with_unknown_types(self) -> "LazyTable":
        table = self.then(lambda plan: plan)
        table.types_known = False
        return table

    def with_readings_of(self, input: Table) -> "LazyTable":
        assert isinstance(input, LazyTable)
        kept = {}
        for name, dtype in input._written_texts().items():
            if reading_of(dtype) and (cells := self._texts(name)) is not None:
                given = input._texts(name)
                if given is not None and (cells.equals(given) or cells.is_in(given.implode()).all()):
                    kept[name] = dtype
        return self._with_readings(saved_readings(kept)) if kept else self

    def _written_texts(self) -> Columns:
        """Return the text columns that may have a reading, if the rows are in memory."""
        columns = {} if self.plan.materialized is None else self.columns
        return {name: dtype for name, dtype in columns.items() if isinstance(dtype, String)}

    def _texts(self, name: str) -> pl.Series | None:
        """Return the cells of a column, if it is text and in memory."""
        if (rows := self.plan.materialized) is None or self.columns.get(name) != TEXT:
            return None
        return rows.to_series(rows.columns.index(name)).alias("")

    def _with_readings(self, readings: str) -> "LazyTable":
        return to_table(self.collect(), readings) if self.origin is None and not self.parents else self

    def provisional(self) -> "LazyTable":
        table = self.with_unknown_types()
        table.open, table._is_provisional = True, not self.open
        return table

    def closed(self, *, unless: bool = False) -> "LazyTable":
        """Mark the table as the output of a step that says what all its columns are."""
        self.open = unless
        return self

    @property
    def columns(self) -> Columns:
        return self.plan.columns

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    def type_names(self) -> dict[str, str]:
        return {name: type_name(dtype) for name, dtype in self.columns.items()}

    @property
    def known_rows(self) -> int | None:
        return (
            self._plan.materialized.height if self._plan and self._plan.materialized is not None else self.counted_rows
        )

    @property
    def is_lazy(self) -> bool:
        return self.origin is not None and (self._plan is None or self._plan.materialized is None)

    def collect(self) -> pl.DataFrame:
        """Return the rows. They are computed together with the pending work, and kept for whoever asks next."""
        if self.plan.materialized is None:
            flush_with(Materialize(self))
        assert self.plan.materialized is not None
        return self.plan.materialized

    def schedule(self, keep: int | None) -> None:
        if self.plan.materialized is None and not self.is_pending:
            (Hold(self) if keep is None else Evaluate(self)).defer()
            if keep:
                Materialize(self.first(keep)).defer()
        self.computed |= self.plan.materialized is not None

    def force(self) -> None:
        step = current_step.get()
        if self.computed and self.known_rows is not None:
            return
        try:
            # A scan's columns are typed only if something uses them.
            if self.plan.materialized is None and not isinstance(self.plan, Scan):
                flush_with(Hold(self))
        except StepError as error:
            if not (step and error.number < step.number and isinstance(error.__cause__, SourceError)):
                raise
        self.counted_rows = len(self)

    def to(self, frame: Frame) -> Any:
        if frame == "pandas":
            from pipecfg.tables.pandas_frames import to_pandas

            self.collect()
            return to_pandas(self.plan)
        rows = self.collect().clone()
        match frame:
            case "lazy":
                return rows.lazy()
            case "arrow":
                return rows.to_arrow(compat_level=pl.CompatLevel.oldest())
            case "records":
                return rows.to_dicts()
        return rows

    def for_store(self) -> Any:
        return self.to("pandas")

    def first(self, rows: int) -> "LazyTable":
        if rows not in self._firsts:
            self._firsts[rows] = self.then(lambda plan: Limit(plan, rows))
        return self._firsts[rows]

    def select(self, names: list[str]) -> "LazyTable":
        return self.then(
            lambda plan: Select(plan, plan.kept(find_column(name, plan.columns) for name in names))
        ).closed()

    def column(self, name: str) -> list[Any]:
        return self.select([name]).collect().to_series().to_list()

    def __len__(self) -> int:
        return int(self.then(row_count).collect().item()) if self.known_rows is None else self.known_rows

    def preview(self, rows: int) -> str:
        from pipecfg.tables.printing import preview

        first, total = self.first(rows), [] if self.known_rows is None else [self.known_rows]
        if not total:
            flush_with(Materialize(first), Count(self, total.append))
        return preview(first.collect(), total[0])


class PandasTable(LazyTable):
    """A function's pandas table. Only a table strategy has it converted, so the next function gets it whole."""

    def __init__(self, frame: Any, inputs: "Inputs", readings: str = "") -> None:
        from pipecfg.tables.pandas_frames import copy_with_cells, flattened, from_pandas

        self.frame, self.readings = copy_with_cells(frame), readings
        self.inputs = inputs = inputs.about([*frame.index.names, *frame.columns])
        self.flat = flat = cache(partial(flattened, self.frame, inputs))  # gives it with its index as columns
        super().__init__(lambda: InMemory(rows := from_pandas(flat(), inputs), with_readings(rows.schema, readings)))
        self.computed, self.origin, self.open, self.counted_rows = True, None, frame.shape == (0, 0), len(frame)

    def to(self, frame: Frame) -> Any:
        from pipecfg.tables.pandas_frames import copy_with_cells, hand_on

        if frame != "pandas":
            return super().to(frame)
        hand_on(self.frame, self.inputs)
        return copy_with_cells(self.frame)

    def _written_texts(self) -> Columns:
        return with_readings(dict.fromkeys(json.loads(self.readings or "{}"), TEXT), self.readings)

    def _texts(self, name: str) -> pl.Series | None:
        from pipecfg.tables.pandas_frames import text_column

        return text_column(self.frame, name)

    def _with_readings(self, readings: str) -> "LazyTable":
        return PandasTable(self.frame, self.inputs, readings)

    def for_store(self) -> Any:
        from pipecfg.tables.pandas_frames import for_store, hand_on

        hand_on(self.flat(), self.inputs)
        return for_store(self.flat(), self.inputs)

    @property
    def names(self) -> list[str]:
        return list(map(str, self.flat().columns))

    def schedule(self, keep: int | None) -> None:
        pass


def to_table(value: Any, readings: str = "") -> LazyTable:
    """Return a pandas, Polars or Arrow table, a Series or a list of records as a `LazyTable`.

    `readings` are those that were saved with the rows of a Polars table.
    """
    if isinstance(value, LazyTable):
        return value
    refuse_if_forked()
    if isinstance(value, (loaded_class("pandas", "DataFrame"), loaded_class("pandas", "Series"))):
        from pipecfg.tables.pandas_frames import inputs_of, series_to_frame

        return PandasTable(value if value.ndim == 2 else series_to_frame(value), inputs_of(value))
    if isinstance(value, pl.DataFrame | pl.LazyFrame):
        frame = value.lazy().collect()
    elif isinstance(value, pl.Series):
        frame = value.to_frame(value.name or "value")
    elif isinstance(value, loaded_class("pyarrow", "Table")):
        frame = pl.DataFrame(value)
    else:
        frame = frame_from_records(value)
    frame = without_categories(frame)
    rows = InMemory(frame, with_readings(frame.schema, readings))
    table = LazyTable(lambda: rows)
    table.computed, table.origin, table.open, table.counted_rows = True, None, frame.shape == (0, 0), len(frame)
    return table


def unknown_table(step: StepSpec | None, declared: Mapping[str, pl.DataType | None] | None = None) -> LazyTable:
    """Return the checker's stand-in for a step's rows. Unless its columns are declared, it has any column."""
    plan = UnknownRows(step, {name: EMPTY if dtype is None else dtype for name, dtype in (declared or {}).items()})
    table = LazyTable(lambda: plan)
    table.open = declared is None
    table.types_known = declared is not None and all(dtype is not None for dtype in declared.values())
    return table


def refuse_if_forked() -> None:
    if not _polars_answers(os.getpid()):
        raise UsageError(
            "this process was forked from one that had used Polars, so it cannot compute tables. "
            'Start it with spawn, as multiprocessing.get_context("spawn") does'
        )


@cache
def _polars_answers(_process: int) -> bool:
    with suppress(OSError):  # Linux names the threads, and Polars starts one when it is imported
        if any((task / "comm").read_text().startswith("polars") for task in Path("/proc/self/task").iterdir()):
            return True
    probe = threading.Thread(target=_use_every_thread_pool, daemon=True)
    probe.start()
    probe.join(PATIENCE)
    return not probe.is_alive()


def _use_every_thread_pool() -> None:
    rows = pl.DataFrame({"n": range(1000)}).sort("n", descending=True)
    rows.lazy().group_by("n").len().collect(engine="streaming")
