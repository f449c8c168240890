"""Sources as distributed tables."""

import polars as pl

from pipecfg.tables.ends import Source
from pipecfg.tables.engines.spark.frames import Frame, from_polars
from pipecfg.tables.readers import readers_awaited


def scan(source: Source, used: set[str]) -> Frame:
    names = [name for name in source.columns if name in used] or list(source.columns)[:1]
    with readers_awaited():
        return from_polars(source.scan_of(used).select(pl.selectors.by_name(names)).collect(engine="streaming"))


def finish(source: Source) -> None:
    """Call it after a query that failed, too: the cause may be a wrong guess, which this raises as `Retyped`."""
    source.finish()
