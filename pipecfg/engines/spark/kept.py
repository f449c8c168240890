"""Rows that stay on the workers between two queries."""

from dataclasses import replace

import polars as pl

from pipecfg.engines.polars.engine import Result
from pipecfg.engines.spark.frames import Frame, from_polars, to_polars
from pipecfg.engines.spark.jobs import watched
from pipecfg.tables.pending import PendingAction, flush_with
from pipecfg.tables.plan import Scan
from pipecfg.tables.source_sink import Sink, Source
from pipecfg.tables.table import LazyTable


def keep(frame: Frame) -> Frame:
    """Computed now, and never again: Spark would otherwise repeat the work for each query, and the user's code too."""
    return replace(frame, data=watched(frame.data.localCheckpoint))


def arranged(frame: Frame) -> Frame:
    return frame if frame.arranged else frame.numbered(frame.in_order())


class KeptRows(Source):
    label = "a table on Spark"

    def __init__(self, frame: Frame) -> None:
        self.frame, self.columns = frame, frame.columns

    def scan(self) -> pl.LazyFrame:
        return to_polars(self.frame, self.columns).lazy()

    def table(self, rows: int | None = None) -> LazyTable:
        table = LazyTable(lambda: Scan(self))
        table.computed, table.counted_rows = True, rows
        return table


class Keeper(Sink):
    label = KeptRows.label
    frame: Frame

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        self.frame = from_polars(collected := rows.collect())
        return collected.lazy().select(pl.len())

    def commit(self, staged: pl.DataFrame) -> None:
        pass

    def discard(self) -> None:
        """Spark drops the rows when the frame is collected."""


class _Keep(PendingAction):
    sink: Keeper

    def __init__(self, table: LazyTable) -> None:
        super().__init__(table)
        self.sink = Keeper()

    def conclude(self, result: Result) -> None:
        self.table.counted_rows = result.rows


def frame_of(table: LazyTable) -> Frame:
    """Arranged, and computed with the pending, so its checks and types are settled before the user's code sees it."""
    flush_with(duty := _Keep(table))
    return duty.sink.frame
