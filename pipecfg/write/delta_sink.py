"""Writes a Delta Lake table, in one commit."""

import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import polars as pl

from pipecfg.column import TEXT, Columns, common_type, only, zone_of
from pipecfg.databases.column_types import ColumnType
from pipecfg.errors import DataError, UsageError
from pipecfg.formats.options import WriteOptions
from pipecfg.formats.parquet.delta import Place
from pipecfg.formats.registry import format_by_suffix
from pipecfg.formats.widening import parts_of, usual_type, without_empty_records
from pipecfg.protocols import CommitToken
from pipecfg.security.confinement import guard
from pipecfg.storage.files import Spool, scan_spooled
from pipecfg.storage.locations import Location, LoopItem
from pipecfg.storage.staging import StagingFolder, write_lock
from pipecfg.storage.workers import Executor
from pipecfg.write import parts
from pipecfg.write.change import (
    Effect,
    claim_rows,
    effect_of,
    exists_error,
    has_nothing_to_add,
    lost_partitions_error,
    plan_change,
)
from pipecfg.write.columns import ColumnChange, is_untyped, unnested
from pipecfg.write.delta_commits import SpooledRows, check_removable, is_overtaken
from pipecfg.write.delta_files import (
    DataFile,
    Layout,
    as_compared,
    can_partition,
    is_generated,
    merged_types,
    stored_types,
    type_by_values,
)
from pipecfg.write.delta_marks import MAX_ATTEMPTS, CommitRecord, DeltaMarks, application, overtaken_error
from pipecfg.write.delta_staged import StagedFiles, obstacle
from pipecfg.write.description import NoTable, Selection, TargetTable
from pipecfg.write.parts import BatchWriter, PartSink, SavedBatch
from pipecfg.write.targets import RemoteTarget
from pipecfg.write.tasks import PartFolder

MAX_MERGED_COLUMNS = 100  # the time that deltalake takes to plan a merge grows with the square of their number
_CELLS_PER_FILE = 20_000_000
_OWN_PART = re.compile(r"part-\d{5}-[0-9a-f-]{36}-c\d{3}\..*parquet(#\d+)?")


class NewRows(Protocol):
    """The rows of a write, and how they get into a table. `stored` has the table's columns after the commit."""

    def distinct(self, names: Sequence[str]) -> pl.DataFrame:
        """Return the values that the new rows have in these columns."""

    def old_partitions(self, table: Any, keys: Sequence[str]) -> pl.DataFrame: ...

    def widen(self, table: Any, stored: Columns, keys: Sequence[str]) -> None:
        """Rewrite the old rows with wider types."""

    def replace(self, table: Any, stored: Columns, keys: Sequence[str]) -> None:
        """Make the new rows all that the table has. If it is None, create it."""

    def add(self, table: Any, stored: Columns, keys: Sequence[str], effect: Effect) -> None:
        """Add the new rows, and remove the old ones that they replace."""


class _Described(TargetTable):
    """A Delta table, for rows with their `own` columns. `old_type` asks the workers for a `type_by_values`."""

    def __init__(self, place: Place, table: Any, own: Columns, old_type: Callable[[str], pl.DataType] | None) -> None:
        self.label, self._rows = place.label, place.scan(table)
        stored, new = self._rows.collect_schema(), {name.casefold(): dtype for name, dtype in own.items()}
        columns, records = {}, unnested(own)
        for field in table.schema().fields:
            dtype = stored[field.name]
            other = usual_type(without_empty_records(new.get(field.name.casefold(), dtype)))
            is_declared = field.metadata or not field.nullable
            is_unlike = common_type(usual_type(dtype), other) is None or field.name.casefold() in records
            if _has_text(dtype) and is_unlike and not is_declared:
                dtype = (old_type or self._old_type)(field.name)
            columns[field.name] = ColumnType(dtype=dtype, has_default=is_generated(field))
        self.columns = columns

    def old_rows(self, names: Sequence[str], selection: Selection) -> pl.DataFrame:
        rows = only(self._rows, names)
        found = (
            batch.filter(selection.mask(self.label, as_compared(self.label, batch.lazy(), selection)))
            for batch in rows.collect_batches()
        )
        return pl.concat([rows.clear().collect(), *found])

    def _old_type(self, name: str) -> pl.DataType:
        values = only(self._rows, [name])
        batches = chain([values.clear().collect()], values.collect_batches())
        return merged_types([type_by_values(batch.to_series()) for batch in batches])


def _has_text(dtype: pl.DataType) -> bool:
    return dtype == TEXT or any(map(_has_text, parts_of(dtype)))


class DeltaSink(PartSink):
    """Makes one commit of the rows. A commit that changes the table's columns may come before it."""

    uses_commit_token = True

    def __init__(self, location: Location, options: WriteOptions) -> None:
        if refused := [name for name in ("separator", "sheet", "formulas") if getattr(options, name)]:
            raise UsageError(f"`{refused[0]}` does not apply to Delta Lake", refused[0])
        self._place, self._options = Place(location, options.storage), options
        self.label, self._item, self._effect = self._place.label, LoopItem(), effect_of(options)
        self._staged = ExitStack()
        self._batches: Sequence[SavedBatch[DataFile]] | None = None  # if other processes have written the rows

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        self._prepare(rows.collect_schema())
        return rows.sink_ipc(self._spool.folder / "rows", lazy=True)

    def stage_parts(self, columns: Columns, executor: Executor) -> BatchWriter | None:
        if self._effect.needs_old_rows:
            self._warn("the rows pass through the driver, since they are compared with the old ones")
            return None
        self._prepare(columns)
        place, stored = self._place, stored_types(columns)
        try:
            folder = self._new_part_folder()
        except DataError as error:  # `storage` may have options that only deltalake knows
            if not place.remote:
                raise
            self._warn(f"the rows pass through the driver, since fsspec failed: {error}")
            return None
        with place.explaining("write"):
            keys = self._options.partition_by or _keys_of(place.open())  # the commit sees to it if they change
        self._layout = Layout(self.label, stored, keys if can_partition(stored, keys) else ())
        self._part_folder = replace(folder, executor=executor)
        return partial(parts.write_batch, folder, self._layout.write, self._options, self._item.is_in_loop)

    def _new_part_folder(self) -> PartFolder:
        if self._place.remote:
            return self._staged.enter_context(self._target().part_folder(self._spool.folder, shared=True))
        self._staged.callback((stage := StagingFolder(Path(self._place.uri), self.label)).remove)
        return PartFolder(self.label, stage.folder, None)

    def join(self, batches: Sequence[SavedBatch[DataFile]]) -> None:
        self._batches = batches

    def _prepare(self, columns: Columns) -> None:
        stored_types(columns)  # which refuses those that Delta cannot hold
        if not self._place.remote:
            guard().write(self._place.location.path)
        self._spool, self._columns, self._batches = Spool(), dict(columns), None
        self._staged.callback(self._spool.remove)

    def discard(self) -> None:
        self._staged.close()

    def was_committed(self, commit_token: CommitToken) -> bool:
        with self._place.explaining("write"):
            table = self._place.open()
            return table is not None and table.transaction_version(application(commit_token)) is not None

    def commit(self, staged: pl.DataFrame) -> None:
        place, options = self._place, self._options
        if self._batches is None:
            rows = scan_spooled(self._spool.folder / "rows")
        else:  # this process has only what a loop's items must compare
            rows = parts.claimed_by(self._batches, self._columns)
        if not self._batches and has_nothing_to_add(rows, options):
            if self.moves:
                DeltaMarks(place).move(self.moves)
            return
        if not self._columns:
            raise DataError(f"cannot write {self.label}: a Delta Lake table needs a column, and the table has none")
        for name, dtype in self._columns.items():
            if zone_of(dtype) not in (None, "UTC"):
                self._warn(f"Delta Lake keeps no zone, so '{name}' has the same instants in UTC")
        with place.explaining("write"), write_lock(Path(tempfile.gettempdir()), place.uri):
            if place.remote:
                self._target().clear_leftovers()
            self._record = CommitRecord(
                place, self.moves, self.commit_token, not (self._effect.appends or self._effect.must_be_new)
            )
            for attempt in range(MAX_ATTEMPTS):
                if self._attempt(rows, is_first=not attempt):
                    return
        raise overtaken_error(self.label)

    def _attempt(self, rows: pl.LazyFrame, is_first: bool) -> bool:
        """Change the table as it is now. Return False if another commit gets ahead."""
        from deltalake.exceptions import CommitFailedError

        table, options = self._place.open(), self._options
        if self._record.is_in(table):
            return True
        own = {name.casefold(): name for name in self._columns}
        keys = options.partition_by or tuple(
            key if key in self._columns else own.get(key.casefold(), key) for key in _keys_of(table)
        )
        self._check(table, keys)
        columns, new = self._plan(table, keys, rows)
        if is_first:
            self._claim(new, keys if isinstance(new, StagedFiles) else list(map(columns.name_of, keys)), rows)
        try:
            self._change(table, tuple(map(columns.name_of, keys)), columns, new)
            self._record.finish(table)
        except CommitFailedError:
            if is_overtaken(table, self._place.open()):
                return False
            raise
        return True

    def _check(self, table: Any, keys: Sequence[str]) -> None:
        """Refuse a write that does not suit the table, whatever its rows are."""
        effect = self._effect
        if effect.by_partition and not (keys and set(keys) <= set(self._columns)):
            lacking = f"the column '{min(set(keys) - set(self._columns))}'" if keys else "`partition_by`"
            raise UsageError(f"`mode: replace_partitions` needs {lacking}", self._options.mode)
        if table is None:
            self._prepare_folder()
            return
        if effect.must_be_new:
            raise exists_error(self.label)
        if not effect.appends:
            check_removable(self.label, table)
        if effect.keeps_rows and list(map(str.casefold, keys)) != list(map(str.casefold, _keys_of(table))):
            raise DataError(f"{self.label} was written with another `partition_by`; use the same, or `mode: replace`")

    def _plan(self, table: Any, keys: tuple[str, ...], rows: pl.LazyFrame) -> tuple[ColumnChange, NewRows]:
        place, own, effect = self._place, self._planned, self._effect
        options = replace(self._options, partition_by=keys)

        def described(old_type: Callable[[str], pl.DataType] | None) -> TargetTable:
            is_kept = table is not None and effect.keeps_rows
            return _Described(place, table, own, old_type) if is_kept else NoTable(self.label)

        if self._batches is None:
            change = plan_change(rows, described(None), options, own)
            new_rows = change.new_rows or [change.insert]
            return change.columns, SpooledRows(place, self._spool.folder, new_rows, change.delete, self._record)
        files = [file for batch in self._batches for file in batch.parts]
        remote = self._target() if place.remote else None
        new = StagedFiles(place, remote, self._part_folder, self._layout, files, self._record)
        reason = obstacle(
            place, table, self._layout.columns, _keys_of(table) if effect.keeps_rows and table else keys, options
        )
        target = described(None if reason else partial(new.old_type, table))
        columns, selection = parts.plan_batches(
            self._part_folder, self._batches, self._layout.scan, own, target, options
        )
        new = replace(new, selection=selection, columns=columns)
        if not reason:
            return columns, new
        self._warn(f"the rows pass through the driver, since {reason}")
        return columns, new.spooled(self._spool.folder, list(map(columns.name_of, keys)) if effect.by_partition else ())

    def _change(self, table: Any, keys: Sequence[str], columns: ColumnChange, new: NewRows) -> None:
        old = {} if table is None else dict(self._place.scan(table).collect_schema())
        if table is None or not self._effect.keeps_rows:
            if self._effect.spares_partitions and (old_keys := _keys_of(table)):
                self._refuse_losing_partitions(table, new, old_keys)
            kept = {name: old[name] for name, dtype in columns.added.items() if name in old and is_untyped(dtype)}
            new.replace(table, stored_types(columns.added) | kept, keys)
            return
        # Delta cannot change a type, so a wider one rewrites the table.
        if (stored := old | stored_types(columns.widened)) != old:
            check_removable(self.label, table)
            new.widen(table, stored, keys)
        computed = {name for name, column in columns.after.items() if column.has_default} - columns.sources.keys()
        stored = {name: dtype for name, dtype in stored.items() if name not in computed}
        if isinstance(new, SpooledRows) and len(stored) > MAX_MERGED_COLUMNS and not columns.added:
            new = self._without_merge(table, new, Layout(self.label, stored, keys))
        new.add(table, stored | stored_types(columns.added), keys, self._effect)

    def _without_merge(self, table: Any, new: SpooledRows, layout: Layout) -> NewRows:
        """Return rows that would be merged as finished files, if the table allows it."""
        place, selection = self._place, new.selection
        if (
            not selection
            or selection.is_everything
            or obstacle(place, table, layout.columns, layout.keys, self._options)
        ):
            return new
        place.check_mergeable(table)
        try:
            folder = self._new_part_folder()
        except DataError:  # `storage` may have options that only deltalake knows
            return new
        size = max(_CELLS_PER_FILE // len(layout.columns), 1)
        with folder.workspace() as space:
            batches = (batch for rows in new.rows for batch in rows.collect_batches(chunk_size=size))
            files = [file for batch in batches for file in layout.write(space, batch)]
        remote = self._target() if place.remote else None
        return StagedFiles(place, remote, folder, layout, files, self._record, parts.at_hand(selection))

    def _claim(self, new: NewRows, keys: Sequence[str], rows: pl.LazyFrame) -> None:
        places = list[object]()
        if self._effect.by_partition:
            places = list(new.distinct(keys).rows())
        elif self._options.where:
            claim_rows(self._item, self._place.uri, self.label, rows, self._options.where)
        elif not self._effect.keeps_rows:
            places = [None]
        for place in places:
            self._item.claim((self._place.uri, place), self.label, "use `mode: append`, or write once after the loop")

    def _target(self) -> RemoteTarget:
        return RemoteTarget(self._place.location.text, self._options.storage)

    def _prepare_folder(self) -> None:
        """Refuse a folder with other files than those of a first write that was killed, which the table would hide."""
        place = self._place
        if place.remote:
            target = self._target()
            is_file, names = target.exists(), [path for path, is_folder in target.entries() if not is_folder]
        else:
            top = Path(place.uri)
            is_file, names = top.is_file(), [path.relative_to(top) for path in top.rglob("*") if path.is_file()]
        if is_file:
            raise DataError(f"{self.label} is a file, but a Delta Lake table is a folder")
        for path in names:
            if path.name == "_SUCCESS" or (format_by_suffix(path.name) and not _OWN_PART.fullmatch(path.name)):
                raise DataError(f"{self.label} holds '{path.as_posix()}' and is no Delta Lake table; write elsewhere")

    def _refuse_losing_partitions(self, table: Any, new: NewRows, keys: Sequence[str]) -> None:
        kept = new.distinct(keys).rows() if set(keys) <= set(self._columns) else []
        old = set(new.old_partitions(table, keys).rows())
        lost = (zip(keys, values, strict=True) for values in old.difference(kept))
        if names := sorted("/".join(f"{key}={value}" for key, value in pairs) for pairs in lost):
            raise lost_partitions_error(self.label, names)


def _keys_of(table: Any) -> tuple[str, ...]:
    return () if table is None else tuple(table.metadata().partition_columns)
