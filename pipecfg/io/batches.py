"""Iterates over a table in batches without holding all its rows."""

from collections.abc import Iterator
from pathlib import Path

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
    spool = Spool()
    count = save_rows(table, spool.folder / "rows.arrow")
    return _slices(spool, count, max(at_least, batch_rows(len(table.columns))))


def save_rows(table: Table, path: Path) -> int:
    """Compute the table into an Arrow file, with the pending work, and return its number of rows."""
    flush_with(action := _SaveRows(to_table(table), path))
    return action.table.counted_rows or 0


def _slices(spool: Spool, count: int, size: int) -> Iterator[pl.DataFrame]:
    try:
        for start in range(0, count, size):
            rows = pl.scan_ipc(spool.folder / "rows.arrow", glob=False, hive_partitioning=False)
            yield rows.slice(start, size).collect()
    finally:
        spool.remove()


class _ArrowSink(Sink):
    def __init__(self, path: Path) -> None:
        self.path = path

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows.sink_ipc(self.path, lazy=True, record_batch_size=batch_rows(rows.collect_schema().len()))

    def commit(self, staged: pl.DataFrame) -> None:
        pass

    def discard(self) -> None:
        """The rows are read afterwards, by whoever asked for the file."""


class _SaveRows(PendingAction):
    def __init__(self, table: LazyTable, path: Path) -> None:
        super().__init__(table)
        self.sink = _ArrowSink(path)

    def complete(self, result: QueryResult) -> None:
        self.table.counted_rows = result.rows
