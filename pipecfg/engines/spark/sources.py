"""Reads sources as distributed tables. The workers read large files in pieces; the driver reads and sends the rest.

The workers only report whether a piece could be read. If one could not, the driver scans the source: it corrects a type
or raises the exact error, and if it finds nothing wrong, the next slower read mode is used.
"""

import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from weakref import WeakKeyDictionary

import polars as pl
from pyspark.sql import Observation
from pyspark.sql.functions import collect_set

from pipecfg.engines.spark.checkpoints import CheckpointSource
from pipecfg.engines.spark.frames import SparkFrame, from_polars, internal_name, map_partitions
from pipecfg.engines.spark.tasks import Tasks, task_bytes
from pipecfg.errors import DataError
from pipecfg.io import files
from pipecfg.io.locations import is_url
from pipecfg.io.scan_cancellation import stop_readers_on_exit
from pipecfg.tables.columns import INTEGER, Columns
from pipecfg.tables.source_sink import SchemaChanged, Source

_ROW_BITS = 40  # a row's position is its task's number, followed by its own
_REPORT = internal_name("_report")
_REPORT_TIMEOUT = 10  # seconds; Spark may drop the event that brings the reports


class _ReadMode(IntEnum):
    SPANS = 0
    FILES = 1  # for line breaks within quotes, or an encoding that shows late
    DRIVER = 2  # for files that the workers do not see as we do


@dataclass(frozen=True)
class _WorkerScan:
    names: Sequence[str]
    tasks: Tasks[Iterator[pl.DataFrame]]
    reports: Observation  # from the tasks that have been read to their end


_read_modes: WeakKeyDictionary[Source, _ReadMode] = WeakKeyDictionary()
_unfinished: WeakKeyDictionary[Source, list[_WorkerScan]] = WeakKeyDictionary()


def scan(source: Source, used: set[str]) -> SparkFrame:
    names = [name for name in source.columns if name in used]
    if isinstance(source, CheckpointSource):
        return source.frame.select_columns(names)
    size = sum(file.size for file in source.made_of[0]) if source.made_of and not is_url(source.label) else 0
    mode = _read_modes.get(source, _ReadMode.SPANS)
    if size > files.MAX_HELD_BYTES and mode < _ReadMode.DRIVER:
        pieces = source.pieces(names, task_bytes(size) if mode is _ReadMode.SPANS else None)
        if pieces:
            worker_scan = _WorkerScan(names, Tasks(pieces, [size // len(pieces)] * len(pieces)), Observation())
            _unfinished.setdefault(source, []).append(worker_scan)
            rows = size // (4 * len(source.columns) + 4)
            return _read_on_workers(worker_scan, {name: source.columns[name] for name in names}, rows)
    with stop_readers_on_exit():
        wanted = pl.selectors.by_name(names or list(source.columns)[:1])
        return from_polars(source.scan_of(used).select(wanted).collect(engine="streaming"), names)


def finish(source: Source, failed: bool = False) -> None:
    """Verify the source after a query. Call it after a failure too, since a wrongly guessed type may be the cause."""
    for worker_scan in _unfinished.pop(source, ()):
        if not _all_pieces_readable(worker_scan, failed):
            _read_on_driver(source, worker_scan.names)
            _read_modes[source] = mode = _ReadMode(_read_modes.get(source, _ReadMode.SPANS) + 1)
            if mode is _ReadMode.DRIVER:
                logging.getLogger("pipecfg").warning(f"Spark's workers cannot read {source.label}, so it is sent")
            raise SchemaChanged
    source.finish()


def abandon(source: Source) -> None:
    _unfinished.pop(source, None)
    source.abandon()


def _read_on_workers(worker_scan: _WorkerScan, columns: Columns, estimated_rows: int) -> SparkFrame:
    """Return the rows. Each task ends with one more, its report, which Spark observes and then drops."""
    start, tasks_of = worker_scan.tasks.start(range(len(worker_scan.tasks.groups)), estimated_rows)
    order_column, names = internal_name(start.order[0]), list(columns)
    with_report = {**columns, _REPORT: INTEGER}
    blank = pl.DataFrame(schema={**with_report, order_column: INTEGER}).clear(1)

    def read(batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        try:
            for number, pieces in tasks_of(batches):
                first = number << _ROW_BITS
                for rows in (rows for piece in pieces for rows in piece()):
                    positions = pl.int_range(first, first + rows.height, dtype=INTEGER, eager=True).alias(order_column)
                    yield pl.DataFrame([*map(rows.get_column, names), positions, blank[_REPORT].clear(rows.height)])
                    first += rows.height
                yield blank.with_columns(pl.Series(_REPORT, [number]))
        except Exception as error:  # its own line numbers and types mean nothing, and `finish` finds the true cause
            raise DataError(f"Spark's workers could not read a part of the input ({type(error).__name__})") from None

    frame = map_partitions(start, read, with_report)
    report = frame.names[_REPORT]
    data = frame.data.observe(worker_scan.reports, collect_set(report).alias(report)).where(f"{report} is null")
    return replace(frame, data=data).select_columns(names)


def _reports(observation: Observation) -> list[int]:
    """Return what the tasks of a successful query have reported."""
    reports: list[int] = []

    def wait() -> None:
        with suppress(Exception):  # Spark had no need of the source
            reports.extend(*observation.get.values())

    (thread := threading.Thread(target=wait, daemon=True)).start()
    thread.join(_REPORT_TIMEOUT)
    return reports


def _all_pieces_readable(worker_scan: _WorkerScan, failed: bool) -> bool:
    """Read the pieces that the query skipped, so that a `limit` hides no error. Return whether all can be read."""
    tasks, done = worker_scan.tasks, set(() if failed else _reports(worker_scan.reports))
    if not (unread := [number for number in range(len(tasks.groups)) if number not in done]):
        return True
    return len(tasks.run(unread, partial(deque, maxlen=0))) == sum(len(tasks.groups[number]) for number in unread)


def _read_on_driver(source: Source, names: Sequence[str]) -> None:
    with stop_readers_on_exit():
        counts = pl.selectors.by_name(names).null_count().name.prefix("_")
        source.scan_of(names).select(pl.len(), counts).collect(engine="streaming")
    source.finish()
