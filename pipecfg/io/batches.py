"""Iterates over a table in batches without holding all its rows."""

from collections.abc import Iterator

import polars as pl

from pipecfg.io.spool import Spool, batch_rows
from pipecfg.protocols import Table
from pipecfg.tables.actions import PendingAction, QueryResult, flush_with
from pipecfg.tables.source_sink import Sink
from pipecfg.tables.table import LazyTable, to_table


def batches_of(value: Table, at_least: int) -> Iterator[pl.DataFrame]:
    """Return the table's rows in batches.

    The whole table is computed first, with the pending work, so its checks and types are final before any batch.
    """
    table = to_table(value)
    if (held := table.plan.materialized) is not None:
        return held.iter_slices(max(at_least, batch_rows(held.width)))
    flush_with(spooled := _SpoolTable(table))
    return spooled.slices(max(at_least, batch_rows(len(table.columns))))


class _SpoolSink(Sink):
    def __init__(self) -> None:
        self.spool = Spool()
        self.path = self.spool.folder / "rows.arrow"

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows.sink_ipc(self.path, lazy=True, record_batch_size=batch_rows(rows.collect_schema().len()))

    def commit(self, staged: pl.DataFrame) -> None:
        pass

    def discard(self) -> None:
        """The rows are read afterwards, and go with the spool."""


class _SpoolTable(PendingAction):
    """Computes a table into a temporary file."""

    sink: _SpoolSink

    def __init__(self, table: LazyTable) -> None:
        super().__init__(table)
        self.sink, self._rows = _SpoolSink(), 0

    def complete(self, result: QueryResult) -> None:
        self.table.counted_rows = self._rows = result.rows

    def slices(self, size: int) -> Iterator[pl.DataFrame]:
        try:
            for start in range(0, self._rows, size):
                yield pl.scan_ipc(self.sink.path, glob=False, hive_partitioning=False).slice(start, size).collect()
        finally:
            self.sink.spool.remove()
