"""Does what Polars leaves to a source that is written in Python."""

from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from pipecfg.io.inference.sheets import make_frame
from pipecfg.tables.columns import EMPTY, Columns


def apply_pushdown(batches: Iterable[pl.DataFrame], keep: pl.Expr | None, limit: int | None) -> Iterator[pl.DataFrame]:
    """Apply the limit and the filter that Polars leaves to a source."""
    for rows in batches:
        if limit is not None:
            rows = rows.head(limit)
            limit -= rows.height
        yield rows if keep is None else rows.filter(keep)
        if limit == 0:
            return


def asked_columns(asked: Sequence[str], rows: pl.DataFrame, planned: Columns) -> pl.DataFrame:
    columns = {column.name: column for column in rows}
    for name in (name for name in asked if name not in columns):
        columns[name] = pl.Series(name, [None], planned.get(name, EMPTY)).new_from_index(0, rows.height)
    return make_frame([columns[name] for name in asked], rows.height)
