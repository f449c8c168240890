"""Writes a Delta Lake table, in one commit."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from pipecfg.errors import DataError, UsageError
from pipecfg.io.atomic import changes
from pipecfg.io.atomic.merging import exists_error, lost_partitions_error
from pipecfg.io.atomic.staging import take_turn
from pipecfg.io.atomic.targets import RemoteTarget
from pipecfg.io.formats.delta.place import Place
from pipecfg.io.formats.registry import DELTA, format_by_suffix
from pipecfg.io.formats.widening import parts_of, usual_schema, usual_type, widen
from pipecfg.io.locations import Location
from pipecfg.io.loop_writes import LoopItem
from pipecfg.io.spool import Spool
from pipecfg.io.write_options import WriteOptions
from pipecfg.protocols import Receipt, current_step
from pipecfg.security.confinement import guard
from pipecfg.tables.columns import BOOLEAN, EMPTY, TEXT, Columns, type_name, zone_of
from pipecfg.tables.plan import spare_name
from pipecfg.tables.source_sink import Sink

_OWN_PART = re.compile(r"part-\d{5}-[0-9a-f-]{36}-c\d{3}\..*parquet(#\d+)?")


class DeltaSink(Sink):
    """Makes one commit of the rows. A commit that widens the table's types may come before it."""

    gives_proof = True

    def __init__(self, location: Location, options: WriteOptions) -> None:
        for name in (name for name in ("separator", "sheet", "formulas") if getattr(options, name)):
            raise UsageError(f"`{name}` does not apply to Delta Lake", name)
        self._place, self._options = Place(location, options.storage), options
        self.label, self._item = self._place.label, LoopItem()
        self._spool: Spool | None = None

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        for name, dtype in rows.collect_schema().items():
            _stored_type(name, dtype)
        if not self._place.remote:
            guard().write(self._place.location.path)
        self._spool = Spool()
        return rows.sink_ipc(self._spool.folder / "rows", lazy=True)

    def discard(self) -> None:
        if self._spool:
            self._spool.remove()
        self._spool = None

    def was_committed(self, receipt: Receipt) -> bool:
        with self._place.explaining("write"):
            table = self._place.open()
            return table is not None and table.transaction_version(_application(receipt)) is not None

    def commit(self, staged: pl.DataFrame) -> None:
        assert self._spool
        place, rows = self._place, _scan(self._spool.folder / "rows")
        if changes.says_nothing(rows, self._options):
            return
        if not rows.collect_schema():
            raise DataError(f"cannot write {self.label}: a Delta Lake table needs a column, and the table has none")
        for name, dtype in rows.collect_schema().items():
            if zone_of(dtype) not in (None, "UTC") and (step := current_step.get()):
                step.log.warning(f"{self.label}: Delta Lake keeps no zone, so '{name}' has the same instants in UTC")
        with place.explaining("write"), take_turn(Path(tempfile.gettempdir()), place.uri):
            self._change(place.open(), *changes.split_change(rows, self._options))

    def _change(self, table: Any, rows: pl.LazyFrame, removal: changes.Removal | None) -> None:
        options, mode = self._options, self._options.mode
        old_keys = tuple(table.metadata().partition_columns) if table is not None else ()
        keys = options.partition_by or old_keys
        if mode == "replace_partitions" and not keys:
            raise UsageError("`mode: replace_partitions` needs `partition_by`", mode)
        self._claim(rows, keys)
        if table is None:
            self._prepare_folder()
        elif mode == "create":
            raise exists_error(self.label)
        if table is None or (mode in (None, "replace") and not removal):
            if table is not None and mode is None and old_keys:
                self._refuse_losing_partitions(table, rows, old_keys)
            stored = {name: _stored_type(name, dtype) for name, dtype in rows.collect_schema().items()}
            self._write(table, self._saved(rows, stored, keys), "error" if table is None else "overwrite", keys)
            return
        if keys != old_keys:
            raise DataError(f"{self.label} was written with another `partition_by`; use the same, or `mode: replace`")
        rows = changes.without_markers(rows, self._place.scan(table).collect_schema().names(), options)
        stored = self._fit(table, rows.collect_schema(), keys)
        new = self._saved(rows, stored, keys)
        if removal and removal.keys is not None:
            doomed = removal.keys
        elif removal:
            names = [name for name in removal.columns if name in stored] or list(stored)[:1]
            values = changes.only(self._place.scan(table), names).unique().collect()
            usual = {name: usual_type(dtype) for name, dtype in values.schema.items()}
            doomed = values.filter(
                removal.mask(self.label, changes.conform(values.lazy(), {**removal.columns, **usual}).collect())
            )
        else:
            doomed = changes.only(new, keys).unique().collect() if mode == "replace_partitions" else pl.DataFrame()
        if doomed.height:
            self._merge(table, new, self._saved(doomed.lazy(), {name: stored[name] for name in doomed.columns}))
        elif not changes.is_empty(new):
            self._write(table, new, "append", keys)

    def _claim(self, rows: pl.LazyFrame, keys: Sequence[str]) -> None:
        options, places = self._options, list[object]()
        if options.mode == "replace_partitions":
            places = list(changes.only(rows, keys).unique().collect().rows())
        elif options.where:
            changes.claim_rows(self._item, self._place.uri, self.label, rows, options.where)
        elif options.mode not in ("append", "upsert"):
            places = [None]
        for each in places:
            self._item.claim((self._place.uri, each), self.label, "use `mode: append`, or write once after the loop")

    def _prepare_folder(self) -> None:
        """Refuse a folder with other files than those of a first write that was killed, which the table would hide."""
        place = self._place
        if place.remote:
            target = RemoteTarget(place.location.text, self._options.storage)
            is_file, names = target.exists(), [path for path, is_folder in target.entries() if not is_folder]
        else:
            top = Path(place.uri)
            is_file, names = top.is_file(), [path.relative_to(top) for path in top.rglob("*") if path.is_file()]
        if is_file:
            raise DataError(f"{self.label} is a file, but a Delta Lake table is a folder")
        for path in names:
            if path.name == "_SUCCESS" or (format_by_suffix(path.name) and not _OWN_PART.fullmatch(path.name)):
                raise DataError(f"{self.label} holds '{path.as_posix()}' and is no Delta Lake table; write elsewhere")

    def _refuse_losing_partitions(self, table: Any, rows: pl.LazyFrame, keys: Sequence[str]) -> None:
        old = changes.only(self._place.scan(table), keys).unique().collect()
        new = changes.only(rows, keys).unique().collect().rows() if set(keys) <= set(rows.collect_schema()) else []
        lost = (zip(keys, values, strict=True) for values in set(old.rows()).difference(new))
        if names := sorted("/".join(f"{key}={value}" for key, value in each) for each in lost):
            raise lost_partitions_error(self.label, names)

    def _fit(self, table: Any, own: Columns, keys: Sequence[str]) -> dict[str, pl.DataType]:
        """Return the stored types for the new rows. Delta cannot change a type, so a wider one rewrites the table."""
        rows = self._place.scan(table)
        stored, old = dict(rows.collect_schema()), usual_schema(rows)
        own = {name: EMPTY if dtype == EMPTY else _stored_type(name, usual_type(dtype)) for name, dtype in own.items()}
        unsure = [name for name in own if old.get(name) == TEXT and own[name] not in (TEXT, EMPTY)]
        for name in unsure:  # a column is stored as text while it has no value
            if changes.is_empty(changes.only(rows, [name]).drop_nulls()):
                old[name] = EMPTY
        merged = changes.merged_columns(self.label, own, old, self._options)
        wider = {name: dtype for name, dtype in merged.items() if name in old and dtype != old[name]}
        if wider:
            stored |= wider
            self._write(table, self._saved(rows, stored, keys), "overwrite", keys, is_last=False)
        return stored | {name: dtype for name, dtype in merged.items() if name not in stored}

    def _saved(self, rows: pl.LazyFrame, columns: Columns, keys: Sequence[str] = ()) -> pl.LazyFrame:
        """Compute the rows with the types that are stored, so that any error comes before the table is touched."""
        assert self._spool
        own = rows.collect_schema()
        for key in (key for key in keys if own.get(key) == TEXT):
            if not changes.is_empty(changes.only(rows, [key]).filter(pl.first() == "")):
                raise DataError(f"'{key}' holds empty text, which would be null as a partition of {self.label}")
        values = [
            _exactly(pl.nth(own.names().index(name)), own[name], dtype, name)
            if name in own
            else pl.repeat(None, pl.len(), dtype=dtype).alias(name)
            for name, dtype in columns.items()
        ]
        path = Path(tempfile.mkdtemp(dir=self._spool.folder), "rows")
        rows.select(values).sink_ipc(path, compat_level=pl.CompatLevel.oldest())
        return _scan(path)

    def _write(self, table: Any, rows: pl.LazyFrame, mode: Any, keys: Sequence[str], is_last: bool = True) -> None:
        from deltalake import write_deltalake

        if table is None and not self._place.remote:  # or the files of a killed write would be read as plain Parquet
            Path(self._place.uri, DELTA.marker).mkdir(parents=True, exist_ok=True)
        schema_mode: Any = {"overwrite": "overwrite", "append": "merge"}.get(mode)
        write_deltalake(
            self._place.uri if table is None else table,
            _stream(rows),
            mode=mode,
            partition_by=list(keys) or None,
            schema_mode=schema_mode,
            storage_options=self._place.storage,
            commit_properties=self._begin() if is_last else None,
        )

    def _merge(self, table: Any, new: pl.LazyFrame, doomed: pl.LazyFrame) -> None:
        """Delete the rows that have the values of a `doomed` row, and insert the new ones, in one commit."""
        names, values = new.collect_schema().names(), doomed.collect()
        goes = spare_name("goes", names)
        parts = [each.with_columns(pl.lit(flag, BOOLEAN).alias(goes)) for each, flag in ((new, False), (doomed, True))]
        equal = (
            f"(t.{_quoted(each.name)} {'is not distinct from' if each.has_nulls() else '='} s.{_quoted(each.name)})"
            for each in values
        )
        merge = table.merge(
            _stream(self._saved(pl.concat(parts, how="diagonal"), parts[0].collect_schema())),
            " and ".join([f"s.{goes}", *equal]),
            source_alias="s",
            target_alias="t",
            merge_schema=len(names) > len(table.schema().fields),
            streamed_exec=False,  # so that it can tell from the values which files to leave unread
            commit_properties=self._begin(),
        )
        inserts = {_quoted(name): f"s.{_quoted(name)}" for name in names}
        merge.when_matched_delete().when_not_matched_insert(inserts, predicate=f"not s.{goes}").execute()

    def _begin(self) -> Any:
        """Return what records the batch in the commit that follows."""
        from deltalake import CommitProperties, Transaction

        if self.receipt is None:
            return None
        self.receipt.begin(_application(self.receipt))
        return CommitProperties(app_transactions=[Transaction(_application(self.receipt), 1)])


def _application(receipt: Receipt) -> str:
    return f"pipecfg-{receipt.id}"


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _scan(path: Path) -> pl.LazyFrame:
    return pl.scan_ipc(path, glob=False, hive_partitioning=False)


def _stream(rows: pl.LazyFrame) -> Any:
    import pyarrow as pa

    def arrow(frame: pl.DataFrame) -> Any:
        return frame.to_arrow(compat_level=pl.CompatLevel.oldest())

    batches = (batch for frame in rows.collect_batches() for batch in arrow(frame).to_batches())
    return pa.RecordBatchReader.from_batches(arrow(rows.clear().collect()).schema, batches)


def _stored_type(name: str, dtype: pl.DataType) -> pl.DataType:
    """Return the type in which Delta holds such values, or some of them."""
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(_stored_type(name, parts_of(dtype)[0]))
    if isinstance(dtype, pl.Struct):
        return pl.Struct({key: _stored_type(name, each) for key, each in pl.Schema(dtype.to_schema()).items()})
    if isinstance(dtype, pl.Datetime):
        return pl.Datetime("us", "UTC" if dtype.time_zone else None)
    if dtype in (pl.Time, pl.Duration, pl.Object):
        raise DataError(f"Delta Lake cannot hold '{name}', which is {type_name(dtype)}; cast it to text or a number")
    return TEXT if dtype in (EMPTY, pl.Enum) else usual_type(dtype)


def _exactly(value: pl.Expr, source: pl.DataType, target: pl.DataType, name: str) -> pl.Expr:
    """Return the value as `target`, which may be narrower. Computing it fails if that would change one."""

    def convert(values: pl.Series) -> pl.Series:
        if values.null_count() == len(values):
            return pl.repeat(None, len(values), dtype=target, eager=True)
        try:
            result = widen(values, usual_type(target), name).cast(target)
            back = widen(result, usual_type(source), name) if source.is_nested() or target == pl.Float32 else None
            if _in_microseconds(source) and (back is None or back.equals(widen(values, usual_type(source), name))):
                return result
            if result.cast(source).equals(values):
                return result
        except (DataError, pl.exceptions.InvalidOperationError):
            pass
        what = "microseconds, the finest times of Delta Lake" if source.is_temporal() else f"Delta's {target}"
        raise DataError(f"'{name}' has a value that would change as {what}; round it, or cast it to text")

    return (value if source == target else value.map_batches(convert, target, is_elementwise=True)).alias(name)


def _in_microseconds(dtype: pl.DataType) -> bool:
    return getattr(dtype, "time_unit", None) != "ns" and all(map(_in_microseconds, parts_of(dtype)))
