"""Python values that the workers make of their partitions, brought to the driver."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import polars as pl
from pyspark.sql import DataFrame

from pipecfg.engines.spark import errors
from pipecfg.engines.spark.frames import Frame, hidden, map_partitions
from pipecfg.engines.spark.jobs import watched
from pipecfg.tables.columns import INTEGER

Report = TypeVar("Report")
Work = Callable[[Iterator[pl.DataFrame]], Iterable[Report]]


def packed(frame: Frame, work: Work[tuple[bytes, ...]], *names: str) -> Frame:
    """A row for each tuple that `work` gives, in the order of the partitions."""
    order = list(map(hidden, frame.order))

    def rows(batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        for values in work(batches):
            columns = [pl.Series(name, [value], pl.Binary) for name, value in zip(names, values, strict=True)]
            yield pl.DataFrame([*columns, *(pl.Series(name, [0], INTEGER) for name in order)])

    return map_partitions(frame, rows, dict.fromkeys(names, pl.Binary()))


def reports(frame: Frame, work: Work[Report]) -> list[Report]:
    return [pickle.loads(row[0]) for row in watched(_pickled(frame, work).collect)]


def reports_in_turn(frame: Frame, work: Work[Report]) -> Iterator[Report]:
    """The driver holds only one partition's at a time."""
    with errors.translated():
        yield from (pickle.loads(row[0]) for row in _pickled(frame, work).toLocalIterator())


def _pickled(frame: Frame, work: Work[Report]) -> DataFrame:
    made = packed(frame, lambda batches: ((pickle.dumps(each),) for each in work(batches)), "report")
    return made.data.select(made.names["report"])
