"""The table that steps hand to one another."""

import sys
from collections.abc import Callable
from typing import Any, ClassVar

import polars as pl

from pipecfg.errors import ColumnTypeError, StepError, UnknownColumn, UsageError
from pipecfg.protocols import Engine, Frame, Table, UnknownUntilRun, current_step
from pipecfg.tables.columns import EMPTY, Columns, find_column, type_name
from pipecfg.tables.convert.records import frame_of_records, without_categories
from pipecfg.tables.plan import Assumed, InMemory, Limit, Plan, Scan, Select, ancestry, to_compute
from pipecfg.tables.source_sink import Source, SourceError


class LazyTable(Table):
    """A recipe for a plan, not the plan itself: when a source corrects a guessed type, plans are built again."""

    revision: ClassVar[int] = 0  # how often any source has done so

    def __init__(self, build: Callable[..., Plan], *parents: "LazyTable") -> None:
        """`build` gets the plan of each parent."""
        self.build, self.parents, self.origin = build, parents, current_step.get()
        self.computed = False
        self.counted_rows: int | None = None
        self.is_pending = False  # with all its rows and columns
        self.open: bool = any(parent.open for parent in parents)
        self.certain: bool = all(parent.certain for parent in parents)
        self._plan: Plan | None = None
        self._built_at = -1
        self._firsts: dict[int, LazyTable] = {}

    def then(self, build: Callable[..., Plan], *others: "LazyTable") -> "LazyTable":
        """The table that `build` makes of this one's plan and the others'. A mistake in it is raised at once."""
        table = LazyTable(build, self, *others)
        try:
            table.plan  # noqa: B018
        except UnknownColumn as mistake:
            name = str(mistake.near)
            parents = [each.assuming(name) if each.open else each for each in table.parents]
            if tuple(parents) == table.parents:
                raise
            return parents[0].then(build, *parents[1:])
        except UsageError as mistake:
            if not table.certain:
                raise UnknownUntilRun from None
            if not isinstance(mistake, ColumnTypeError) or not any([source.confirm() for source in table.sources()]):  # noqa: C419 - each must confirm
                raise
            LazyTable.revision += 1
            table.plan  # noqa: B018
        return table

    def assuming(self, column: str) -> "LazyTable":
        if column in self.columns:
            return self
        return self.then(lambda plan: Select(plan, plan.kept() | {column: Assumed(EMPTY, None, column)}))

    def doubted(self) -> "LazyTable":
        table = self.then(lambda plan: plan)
        table.certain = False
        return table

    def closed(self, *, unless: bool = False) -> "LazyTable":
        """For the output of a step that says what all its columns are."""
        self.open = unless
        return self

    def sources(self) -> list[Source]:
        return [each.source for each in to_compute(*(p.plan for p in self.parents)) if isinstance(each, Scan)]

    @property
    def plan(self) -> Plan:
        if not self._fresh():
            for table in ancestry([self], lambda table: () if table._fresh() else table.parents):
                if not table._fresh():
                    table._rebuild()
        assert self._plan
        return self._plan

    def _fresh(self) -> bool:
        return self._plan is not None and (self._built_at == LazyTable.revision or self._plan.held is not None)

    def _rebuild(self) -> None:
        token = current_step.set(self.origin)
        try:
            self._plan, self._built_at = self.build(*(parent.plan for parent in self.parents)), LazyTable.revision
        except UsageError as mistake:
            if isinstance(mistake, ColumnTypeError) and mistake.near:
                reasons = filter(None, (source.why(mistake.near) for source in self.sources()))
                mistake.args = ("\n".join([str(mistake), *reasons]),)
            if self.origin and self._plan:  # it was sound with the guessed types, and its step is long past
                raise self.origin.failure(mistake) from mistake
            raise
        finally:
            current_step.reset(token)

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
        return self._plan.held.height if self._plan and self._plan.held is not None else self.counted_rows

    def collect(self) -> pl.DataFrame:
        """The rows, computed together with the pending, and kept for whoever asks next."""
        from pipecfg.tables.pending import Materialize, flush_with

        if self.plan.held is None:
            flush_with(Materialize(self))
        assert self.plan.held is not None
        return self.plan.held

    def schedule(self, keep: int | None) -> None:
        from pipecfg.tables.pending import Evaluate, Materialize, defer

        if self.plan.held is None and not self.is_pending:
            defer(Materialize(self) if keep is None else Evaluate(self))
            if keep:
                defer(Materialize(self.first(keep)))
        self.computed |= self.plan.held is not None

    def force(self) -> None:
        step = current_step.get()
        if self.computed and self.known_rows is not None:
            return
        try:
            if not isinstance(self.plan, Scan):  # whose columns are typed only if something uses them
                self.collect()
        except StepError as error:
            if not (step and error.number < step.number and isinstance(error.__cause__, SourceError)):
                raise
        self.counted_rows = len(self)

    def to(self, frame: Frame) -> Any:
        if frame == "spark":
            from pipecfg.engines.workers import workers_of

            step = current_step.get()
            return workers_of(step.pending.engine if step else Engine()).to_dataframe(self)
        rows = self.collect().clone()
        match frame:
            case "pandas":
                from pipecfg.tables.convert.pandas_frames import to_pandas

                return to_pandas(rows)
            case "lazy":
                return rows.lazy()
            case "arrow":
                return rows.to_arrow(compat_level=pl.CompatLevel.oldest())
            case "records":
                return rows.to_dicts()
        return rows

    def first(self, rows: int) -> "LazyTable":
        if rows not in self._firsts:
            self._firsts[rows] = self.then(lambda plan: Limit(plan, rows))
        return self._firsts[rows]

    def narrowed(self, names: list[str]) -> "LazyTable":
        return self.then(
            lambda plan: Select(plan, plan.kept(find_column(name, plan.columns) for name in names))
        ).closed()

    def column(self, name: str) -> list[Any]:
        return self.narrowed([name]).collect().to_series().to_list()

    def __len__(self) -> int:
        from pipecfg.tables.pending import counted

        return int(counted(self).collect().item()) if self.known_rows is None else self.known_rows

    def preview(self, rows: int) -> str:
        from pipecfg.tables.preview import preview

        return preview(self, rows)


class PandasTable(LazyTable):
    """A function's pandas table. Only a table strategy has it converted, so the next function gets it whole."""

    def __init__(self, frame: Any) -> None:
        from pipecfg.tables.convert.pandas_frames import from_pandas, own_copy, with_index_as_columns

        self.frame = frame = with_index_as_columns(own_copy(frame, deep=False))
        super().__init__(lambda: InMemory(from_pandas(frame)))
        self.computed, self.origin, self.open, self.counted_rows = True, None, frame.shape == (0, 0), len(frame)

    def to(self, frame: Frame) -> Any:
        from pipecfg.tables.convert.pandas_frames import own_copy

        return own_copy(self.frame, deep=True) if frame == "pandas" else super().to(frame)

    @property
    def names(self) -> list[str]:
        return list(map(str, self.frame.columns))

    def schedule(self, keep: int | None) -> None:
        pass


def to_table(value: Any) -> LazyTable:
    """Any kind of table that users have, as ours."""
    if isinstance(value, LazyTable):
        return value
    pandas, pyarrow = sys.modules.get("pandas"), sys.modules.get("pyarrow")
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        named = value if value.ndim == 2 else value.to_frame("value" if value.name is None else value.name)
        return PandasTable(named)
    if (spark := sys.modules.get("pyspark.sql")) and isinstance(value, spark.DataFrame):
        from pipecfg.engines.spark.dataframes import from_dataframe

        return from_dataframe(value)
    if isinstance(value, pl.DataFrame | pl.LazyFrame):
        frame = value.lazy().collect()
    elif isinstance(value, pl.Series):
        frame = value.to_frame(value.name or "value")
    elif pyarrow and isinstance(value, pyarrow.Table):
        frame = pl.DataFrame(value)
    else:
        frame = frame_of_records(value)
    rows = InMemory(without_categories(frame))
    table = LazyTable(lambda: rows)
    table.computed, table.origin, table.open = True, None, frame.shape == (0, 0)
    return table
