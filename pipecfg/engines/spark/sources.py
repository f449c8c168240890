"""Reads sources as distributed tables. The workers read large files in pieces; the driver reads and sends the rest.

The workers only report whether a piece could be read. If one could not, the driver scans the source: it corrects a type
or raises the exact error, and if it finds nothing wrong, the next slower read mode is used.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from weakref import WeakKeyDictionary

import polars as pl
from pyspark import Accumulator, AccumulatorParam

from pipecfg.engines.spark import session
from pipecfg.engines.spark.checkpoints import CheckpointSource
from pipecfg.engines.spark.frames import SparkFrame, from_polars, internal_name, map_partitions, unique_name
from pipecfg.engines.spark.partition_results import collect_results
from pipecfg.errors import DataError
from pipecfg.io import files
from pipecfg.io.locations import is_url
from pipecfg.io.scan_cancellation import stop_readers_on_exit
from pipecfg.tables.columns import INTEGER
from pipecfg.tables.source_sink import Piece, SchemaChanged, Source

PIECE_BYTES = 128 << 20  # at most
_ROW_BITS = 40  # a row's position is its piece's number, followed by its own


class _ReadMode(IntEnum):
    SPANS = 0
    FILES = 1  # for line breaks within quotes, or an encoding that shows late
    DRIVER = 2  # for files that the workers do not see as we do


class _SetAccumulator(AccumulatorParam[set[int]]):
    def zero(self, value: set[int]) -> set[int]:
        return set()

    def addInPlace(self, value1: set[int], value2: set[int]) -> set[int]:
        value1 |= value2
        return value1


@dataclass(frozen=True)
class _WorkerScan:
    names: Sequence[str]
    pieces: Sequence[Piece]
    tasks: int
    done: Accumulator[set[int]]  # the pieces that have been read to their end


_read_modes: WeakKeyDictionary[Source, _ReadMode] = WeakKeyDictionary()
_unfinished: WeakKeyDictionary[Source, list[_WorkerScan]] = WeakKeyDictionary()


def scan(source: Source, used: set[str]) -> SparkFrame:
    names = [name for name in source.columns if name in used]
    if isinstance(source, CheckpointSource):
        return source.frame.select_columns(names)
    size = sum(file.size for file in source.made_of[0]) if source.made_of and not is_url(source.label) else 0
    mode, context = _read_modes.get(source, _ReadMode.SPANS), session.spark().sparkContext
    if size > files.MAX_HELD_BYTES and mode < _ReadMode.DRIVER:
        tasks = max(context.defaultParallelism, size // PIECE_BYTES + 1)
        if pieces := source.pieces(names, size // tasks + 1 if mode is _ReadMode.SPANS else None):
            worker_scan = _WorkerScan(names, pieces, tasks, context.accumulator(set(), _SetAccumulator()))
            _unfinished.setdefault(source, []).append(worker_scan)
            return _read_on_workers(source, worker_scan)
    with stop_readers_on_exit():
        wanted = pl.selectors.by_name(names or list(source.columns)[:1])
        return from_polars(source.scan_of(used).select(wanted).collect(engine="streaming"), names)


def finish(source: Source) -> None:
    """Verify the source after a query. Call it after a failure too, since a wrongly guessed type may be the cause."""
    for worker_scan in _unfinished.pop(source, ()):
        if not _all_pieces_readable(worker_scan):
            _read_on_driver(source, worker_scan.names)
            _read_modes[source] = mode = _ReadMode(_read_modes.get(source, _ReadMode.SPANS) + 1)
            if mode is _ReadMode.DRIVER:
                logging.getLogger("pipecfg").warning(f"Spark's workers cannot read {source.label}, so it is sent")
            raise SchemaChanged
    source.finish()


def abandon(source: Source) -> None:
    _unfinished.pop(source, None)
    source.abandon()


def _piece_numbers(numbers: Sequence[int], tasks: int) -> SparkFrame:
    """Return a frame of the numbers. Spark cannot size an RDD; any other start would look tiny and be broadcast."""
    spark, order_column = session.spark(), unique_name()
    rows = spark.sparkContext.parallelize([(number,) for number in numbers], min(tasks, len(numbers)))
    return SparkFrame(
        spark.createDataFrame(rows, f"{order_column} long", verifySchema=False), {}, (order_column,), {}, is_sorted=True
    )


def _read_on_workers(source: Source, worker_scan: _WorkerScan) -> SparkFrame:
    start = _piece_numbers(range(len(worker_scan.pieces)), worker_scan.tasks)
    order_column = internal_name(start.order[0])

    def read(batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        for number in (number for batch in batches for number in batch[order_column]):
            first = number << _ROW_BITS
            for rows in _read_piece(worker_scan.pieces[number]):
                positions = pl.int_range(first, first + rows.height, dtype=INTEGER, eager=True)
                yield pl.DataFrame([*(rows[name] for name in worker_scan.names), positions.alias(order_column)])
                first += rows.height
            worker_scan.done.add({number})

    return map_partitions(start, read, {name: source.columns[name] for name in worker_scan.names})


def _read_piece(piece: Piece) -> Iterator[pl.DataFrame]:
    try:
        yield from piece()
    except Exception as error:  # its own line numbers and types mean nothing, and `finish` finds the true cause
        raise DataError(f"Spark's workers could not read a part of the input ({type(error).__name__})") from None


def _all_pieces_readable(worker_scan: _WorkerScan) -> bool:
    """Read the pieces that the query skipped, so that a `limit` hides no error. Return whether all can be read."""
    pieces = worker_scan.pieces
    if not (unread := sorted(set(range(len(pieces))) - worker_scan.done.value)):
        return True
    start = _piece_numbers(unread, worker_scan.tasks)
    order_column = internal_name(start.order[0])

    def inspect(batches: Iterator[pl.DataFrame]) -> Iterator[bool]:
        try:
            for _ in (rows for batch in batches for number in batch[order_column] for rows in pieces[number]()):
                pass
        except Exception:
            yield False

    return all(collect_results(start, inspect))


def _read_on_driver(source: Source, names: Sequence[str]) -> None:
    with stop_readers_on_exit():
        counts = pl.selectors.by_name(names).null_count().name.prefix("_")
        source.scan_of(names).select(pl.len(), counts).collect(engine="streaming")
    source.finish()
