"""Distributed tables into sinks."""

from pipecfg.tables.columns import Columns
from pipecfg.tables.ends import Sink
from pipecfg.tables.engines.polars.engine import Result
from pipecfg.tables.engines.spark.frames import Frame, to_polars


def stage(sink: Sink, frame: Frame, columns: Columns) -> Result:
    rows = to_polars(frame, columns)
    return Result(sink.stage(rows.lazy()).collect(engine="streaming"), rows.height)
