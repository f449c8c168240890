"""Takes columns and slices of rows by position, since Polars takes a name such as `*` for a pattern."""

from collections.abc import Container, Iterator

import polars as pl

from pipecfg.io.spool import batch_rows


def only_columns(rows: pl.LazyFrame, names: Container[str]) -> pl.LazyFrame:
    return rows.select(pl.nth(index) for index, name in enumerate(rows.collect_schema()) if name in names)


def column_batches(rows: pl.LazyFrame) -> Iterator[list[pl.Series]]:
    """Yield the columns of each slice of the rows, named by their position."""
    size = batch_rows(len(rows.collect_schema()))
    for start in range(0, rows.select(pl.len()).collect().item(), size):
        yield [values.alias(str(index)) for index, values in enumerate(rows.slice(start, size).collect())]
