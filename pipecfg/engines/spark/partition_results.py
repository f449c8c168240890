"""Runs a function on each partition, and brings the Python values that it yields to the driver."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import polars as pl
from pyspark import StorageLevel
from pyspark.sql import DataFrame

from pipecfg.engines.spark import errors
from pipecfg.engines.spark.cancellation import run_cancellable
from pipecfg.engines.spark.frames import SparkFrame, internal_name, map_partitions
from pipecfg.tables.columns import INTEGER

Value = TypeVar("Value")
PartitionFunction = Callable[[Iterator[pl.DataFrame]], Iterable[Value]]


def map_to_binary(frame: SparkFrame, work: PartitionFunction[tuple[bytes, ...]], *names: str) -> SparkFrame:
    """Return a frame with a row for each tuple of bytes that `work` yields, in partition order."""
    order = list(map(internal_name, frame.order))

    def rows(batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        for values in work(batches):
            columns = [pl.Series(name, [value], pl.Binary) for name, value in zip(names, values, strict=True)]
            yield pl.DataFrame([*columns, *(pl.Series(name, [0], INTEGER) for name in order)])

    return map_partitions(frame, rows, dict.fromkeys(names, pl.Binary()))


def collect_results(frame: SparkFrame, work: PartitionFunction[Value]) -> list[Value]:
    """Return all the values that `work` yields."""
    return [pickle.loads(row[0]) for row in run_cancellable(_pickled_results(frame, work).collect)]


def iter_results(frame: SparkFrame, work: PartitionFunction[Value]) -> Iterator[Value]:
    """Yield the values that `work` yields. The driver holds only one partition's at a time."""
    with errors.translate_errors():
        results = _pickled_results(frame, work).persist(StorageLevel.DISK_ONLY)
        try:
            results.count()  # the iterator alone would run one task at a time, and bring no source's reports
            yield from (pickle.loads(row[0]) for row in results.toLocalIterator())
        finally:
            results.unpersist()


def _pickled_results(frame: SparkFrame, work: PartitionFunction[Value]) -> DataFrame:
    mapped = map_to_binary(frame, lambda batches: ((pickle.dumps(value),) for value in work(batches)), "report")
    return mapped.data.select(mapped.names["report"])
