"""Distributed tables into sinks. The workers write files in parts; all else passes through the driver."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from pipecfg.engines.polars.engine import Result
from pipecfg.engines.spark import errors
from pipecfg.engines.spark.frames import Frame
from pipecfg.engines.spark.kept import Keeper, arranged, keep
from pipecfg.engines.spark.reports import reports, reports_in_turn
from pipecfg.errors import DataError
from pipecfg.io.atomic.files import FileSink
from pipecfg.io.atomic.parts import Part, Parts
from pipecfg.io.spool import Spool
from pipecfg.tables.columns import Columns
from pipecfg.tables.source_sink import Sink

PART_BYTES = 128 << 20  # in a worker's memory


def stage(sink: Sink, frame: Frame, columns: Columns) -> Result:
    frame = frame.only(columns)
    if not sink.takes_rows:  # Spark would skip the columns if it did the counting itself
        return Result(pl.DataFrame(), sum(reports(frame, lambda batches: [sum(map(len, batches))])))
    frame = arranged(frame)
    if isinstance(sink, Keeper):
        sink.frame = keep(frame)
        with errors.translated():
            return Result(pl.DataFrame(), sink.frame.data.count())
    if isinstance(sink, FileSink) and columns and (writer := sink.stage_parts(columns)):
        written = reports(frame, partial(_write, writer, sink.label))
        sink.join(writer, [part for parts, _ in written for part in parts])
        return Result(pl.DataFrame(), sum(rows for _, rows in written))
    return _through_driver(sink, frame, columns)


def _write(writer: Parts, label: str, batches: Iterator[pl.DataFrame]) -> Iterator[tuple[list[Part], int]]:
    if not writer.folder.is_dir():
        raise DataError(f"cannot write {label}: Spark's workers do not see its folder; write to one that they share")
    for rows in _joined(writer.columns, batches):
        yield list(writer.write(rows)), rows.height


def _joined(columns: Columns, batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    waiting, size = [], 0.0
    for rows in filter(len, batches):
        waiting.append(rows.select(pl.selectors.by_name(list(columns))))
        if (size := size + rows.estimated_size()) >= PART_BYTES:
            yield pl.concat(waiting)
            waiting, size = [], 0
    if waiting:
        yield pl.concat(waiting)


def _through_driver(sink: Sink, frame: Frame, columns: Columns) -> Result:
    spool, count = Spool(), 0
    tables = [pl.LazyFrame(schema=dict(columns))]
    try:
        for number, rows in enumerate(reports_in_turn(frame, partial(_joined, dict(columns)))):
            rows.write_ipc(path := spool.folder / str(number))
            tables.append(pl.scan_ipc(path, glob=False, hive_partitioning=False))
            count += rows.height
        return Result(sink.stage(pl.concat(tables)).collect(engine="streaming"), count)
    finally:
        spool.remove()
