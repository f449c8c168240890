"""Has `deltalake` write rows that are on this machine into a table."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from pipecfg.io.atomic import changes
from pipecfg.io.formats.delta.commits import begin, enable_types
from pipecfg.io.formats.delta.place import Place
from pipecfg.io.formats.delta.types import as_compared, as_stored, delta_schema
from pipecfg.io.spool import scan_spooled
from pipecfg.protocols import Receipt
from pipecfg.tables.columns import BOOLEAN, Columns
from pipecfg.tables.plan import spare_name


@dataclass(frozen=True)
class SpooledRows:
    place: Place
    scratch: Path
    rows: pl.LazyFrame
    removal: changes.Removal | None
    receipt: Receipt | None

    def distinct(self, names: Sequence[str]) -> pl.DataFrame:
        return changes.only(self.rows, names).unique().collect()

    def old_partitions(self, table: Any, keys: Sequence[str]) -> pl.DataFrame:
        return changes.only(self.place.scan(table), keys).unique().collect()

    def has_old_values(self, table: Any, name: str) -> bool:
        return not changes.is_empty(changes.only(self.place.scan(table), [name]).drop_nulls())

    def widen(self, table: Any, stored: Columns, keys: Sequence[str]) -> None:
        rows = self._saved(self.place.scan(table), stored, keys)
        self._write(table, rows, "overwrite", keys, begin(None, must_be_next=True))

    def replace(self, table: Any, stored: Columns, keys: Sequence[str]) -> None:
        rows, mode = self._saved(self.rows, stored, keys), "error" if table is None else "overwrite"
        self._write(table, rows, mode, keys, begin(self.receipt, must_be_next=True))

    def add(self, table: Any, stored: Columns, keys: Sequence[str], replaces_partitions: bool) -> None:
        new, removal = self._saved(self.rows, stored, keys), self.removal
        if removal and removal.keys is not None:
            doomed = removal.keys
        elif removal:
            own = (old := self.place.scan(table)).collect_schema().names()
            values = changes.only(old, [name for name in removal.columns if name in own] or own[:1]).unique().collect()
            doomed = values.filter(removal.mask(self.place.label, as_compared(values.lazy(), removal)))
        else:
            doomed = changes.only(new, keys).unique().collect() if replaces_partitions else pl.DataFrame()
        if doomed.height:
            self._merge(table, new, self._saved(doomed.lazy(), {name: stored[name] for name in doomed.columns}))
        elif not changes.is_empty(new):
            self._write(
                table, new, "append", keys, begin(self.receipt, must_be_next=bool(removal) or replaces_partitions)
            )

    def _saved(self, rows: pl.LazyFrame, columns: Columns, keys: Sequence[str] = ()) -> pl.LazyFrame:
        """Compute the rows with the types that are stored, so that any error comes before the table is touched."""
        path = Path(tempfile.mkdtemp(dir=self.scratch), "rows")
        as_stored(self.place.label, rows, columns, keys).sink_ipc(path, compat_level=pl.CompatLevel.oldest())
        return scan_spooled(path)

    def _write(self, table: Any, rows: pl.LazyFrame, mode: Any, keys: Sequence[str], properties: Any) -> None:
        from deltalake import write_deltalake

        if table is None:
            self.place.mark_as_table()
        schema_mode: Any = {"overwrite": "overwrite", "append": "merge"}.get(mode)
        write_deltalake(
            self.place.uri if table is None else table,
            _stream(rows),
            mode=mode,
            partition_by=list(keys) or None,
            schema_mode=schema_mode,
            storage_options=self.place.storage,
            commit_properties=properties,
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
        enable_types(table, delta_schema(new.collect_schema()))
        merge = table.merge(
            _stream(self._saved(pl.concat(parts, how="diagonal"), parts[0].collect_schema())),
            " and ".join([f"s.{goes}", *equal]),
            source_alias="s",
            target_alias="t",
            merge_schema=len(names) > len(table.schema().fields),
            streamed_exec=False,  # so that it can tell from the values which files to leave unread
            commit_properties=begin(self.receipt, must_be_next=False),  # a merge finds its own conflicts
        )
        inserts = {_quoted(name): f"s.{_quoted(name)}" for name in names}
        merge.when_matched_delete().when_not_matched_insert(inserts, predicate=f"not s.{goes}").execute()


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _stream(rows: pl.LazyFrame) -> Any:
    import pyarrow as pa

    def arrow(frame: pl.DataFrame) -> Any:
        return frame.to_arrow(compat_level=pl.CompatLevel.oldest())

    batches = (batch for frame in rows.collect_batches() for batch in arrow(frame).to_batches())
    return pa.RecordBatchReader.from_batches(arrow(rows.clear().collect()).schema, batches)
