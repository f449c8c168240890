"""Sources as distributed tables. Large files are read by the workers, in pieces; all else here, and shipped.

The workers only say whether a piece could be read. If one could not, the source itself goes through its rows here: it
corrects a type or raises the exact error, and if it finds no fault, the next slower way of reading is taken.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from weakref import WeakKeyDictionary

import polars as pl
from pyspark import Accumulator, AccumulatorParam

from pipecfg.engines.spark import session
from pipecfg.engines.spark.frames import Frame, fresh, from_polars, hidden, map_partitions
from pipecfg.engines.spark.kept import KeptRows
from pipecfg.engines.spark.reports import reports
from pipecfg.errors import DataError
from pipecfg.io import files
from pipecfg.io.locations import is_url
from pipecfg.io.scan_cancellation import readers_awaited
from pipecfg.tables.columns import INTEGER
from pipecfg.tables.source_sink import Piece, SchemaChanged, Source

PIECE_BYTES = 128 << 20  # at most
_ROW_BITS = 40  # a row's place is its piece's number, followed by its own


class _Way(IntEnum):
    SPANS = 0
    FILES = 1  # for line breaks within quotes, or an encoding that shows late
    DRIVER = 2  # for files that the workers do not see as we do


class _Union(AccumulatorParam[set[int]]):
    def zero(self, value: set[int]) -> set[int]:
        return set()

    def addInPlace(self, value1: set[int], value2: set[int]) -> set[int]:
        value1 |= value2
        return value1


@dataclass(frozen=True)
class _Scan:
    names: Sequence[str]
    pieces: Sequence[Piece]
    tasks: int
    done: Accumulator[set[int]]  # the pieces that have been read to their end


_ways: WeakKeyDictionary[Source, _Way] = WeakKeyDictionary()
_unfinished: WeakKeyDictionary[Source, list[_Scan]] = WeakKeyDictionary()


def scan(source: Source, used: set[str]) -> Frame:
    names = [name for name in source.columns if name in used]
    if isinstance(source, KeptRows):
        return source.frame.only(names)
    size = sum(file.size for file in source.made_of[0]) if source.made_of and not is_url(source.label) else 0
    way, context = _ways.get(source, _Way.SPANS), session.spark().sparkContext
    if size > files.MAX_HELD_BYTES and way < _Way.DRIVER:
        tasks = max(context.defaultParallelism, size // PIECE_BYTES + 1)
        if pieces := source.pieces(names, size // tasks + 1 if way is _Way.SPANS else None):
            started = _Scan(names, pieces, tasks, context.accumulator(set(), _Union()))
            _unfinished.setdefault(source, []).append(started)
            return _on_workers(source, started)
    with readers_awaited():
        wanted = pl.selectors.by_name(names or list(source.columns)[:1])
        return from_polars(source.scan_of(used).select(wanted).collect(engine="streaming"), names)


def finish(source: Source) -> None:
    """After a query, even one that failed: its error may stem from a wrong bet, and is then not to be believed."""
    for started in _unfinished.pop(source, ()):
        if not _is_sound(started):
            _read_here(source, started.names)
            _ways[source] = way = _Way(_ways.get(source, _Way.SPANS) + 1)
            if way is _Way.DRIVER:
                logging.getLogger("pipecfg").warning(f"Spark's workers cannot read {source.label}, so it is sent")
            raise SchemaChanged
    source.finish()


def abandon(source: Source) -> None:
    _unfinished.pop(source, None)
    source.abandon()


def _numbers(numbers: Sequence[int], tasks: int) -> Frame:
    """Spark cannot tell the size of an RDD. With any other start it would take the table for tiny, and broadcast it."""
    spark, place = session.spark(), fresh()
    rows = spark.sparkContext.parallelize([(number,) for number in numbers], min(tasks, len(numbers)))
    return Frame(spark.createDataFrame(rows, f"{place} long", verifySchema=False), {}, (place,), {}, arranged=True)


def _on_workers(source: Source, started: _Scan) -> Frame:
    start = _numbers(range(len(started.pieces)), started.tasks)
    place = hidden(start.order[0])

    def read(batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        for number in (number for batch in batches for number in batch[place]):
            first = number << _ROW_BITS
            for rows in _rows(started.pieces[number]):
                places = pl.int_range(first, first + rows.height, dtype=INTEGER, eager=True)
                yield pl.DataFrame([*(rows[name] for name in started.names), places.alias(place)])
                first += rows.height
            started.done.add({number})

    return map_partitions(start, read, {name: source.columns[name] for name in started.names})


def _rows(piece: Piece) -> Iterator[pl.DataFrame]:
    try:
        yield from piece()
    except Exception as error:  # its own line numbers and types mean nothing, and `finish` finds the true cause
        raise DataError(f"Spark's workers could not read a part of the input ({type(error).__name__})") from None


def _is_sound(started: _Scan) -> bool:
    """Reads the pieces that the query did not wait for, so that a `limit` hides nothing."""
    pieces = started.pieces
    if not (unread := sorted(set(range(len(pieces))) - started.done.value)):
        return True
    start = _numbers(unread, started.tasks)
    place = hidden(start.order[0])

    def inspect(batches: Iterator[pl.DataFrame]) -> Iterator[bool]:
        try:
            for _ in (rows for batch in batches for number in batch[place] for rows in pieces[number]()):
                pass
        except Exception:
            yield False

    return all(reports(start, inspect))


def _read_here(source: Source, names: Sequence[str]) -> None:
    with readers_awaited():
        counts = pl.selectors.by_name(names).null_count().name.prefix("_")
        source.scan_of(names).select(pl.len(), counts).collect(engine="streaming")
    source.finish()
