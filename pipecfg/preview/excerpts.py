"""What `diff` holds of a table before and after: all its rows, or of a large one only those that may differ."""

from typing import Any, NamedTuple

import polars as pl
import polars.selectors as cs

from pipecfg.formats.scans import running_query
from pipecfg.tables.source_sink import Source

Rows = pl.DataFrame | Source  # a source, if they are too many to hold
_BUCKETS = 1 << 22


class Excerpt(NamedTuple):
    rows: pl.DataFrame
    height: int | None  # of the whole table; None if there is none
    sums: pl.DataFrame  # one row, with the totals of the whole table's number columns

    def total(self, name: str) -> Any:
        total = self.sums[name][0] if name in self.sums.columns else None
        return float(f"{total:.12g}") if isinstance(total, float) else total


def excerpts(old: Rows | None, new: Rows | None) -> tuple[Excerpt, Excerpt]:
    """Return the old table and the new one, which may lack rows that both have."""
    sides = old, new
    if isinstance(old, pl.DataFrame) and isinstance(new, pl.DataFrame):  # a file without rows may not tell its columns
        sides = (old if old.width else new.clear()), (new if new.width else old.clear())
    may_differ = _may_differ(*sides) if any(isinstance(rows, Source) for rows in sides) else None

    def excerpt(rows: Rows | None) -> Excerpt:
        if rows is None:
            return Excerpt(pl.DataFrame(), None, pl.DataFrame())
        numbers = cs.float().cast(pl.Float64).drop_nans(), cs.integer().cast(pl.Int128), cs.decimal()
        with running_query():
            sums = _scan(rows).select(values.sum() for values in numbers).collect(engine="streaming")
            if may_differ is not None:
                kept = _scan(rows).filter(may_differ).collect(engine="streaming")
            else:
                kept = rows.collect() if isinstance(rows, Source) else rows
        return Excerpt(kept, height_of(rows), sums)

    return excerpt(sides[0]), excerpt(sides[1])


def height_of(rows: Rows) -> int:
    with running_query():
        return int(_scan(rows).select(pl.len()).collect(engine="streaming").item())


def _scan(rows: Rows) -> pl.LazyFrame:
    return rows.scan() if isinstance(rows, Source) else rows.lazy()


def _may_differ(old: Rows | None, new: Rows | None) -> pl.Expr | None:
    """Sort the rows into buckets by their hashes, and return the condition for those whose checksums differ."""
    if old is None or new is None:
        return None
    with running_query():
        ours, theirs = _scan(new).collect_schema(), _scan(old).collect_schema()
        shared = [name for name in ours if name in theirs]
        if not shared or any(ours[name] != theirs[name] for name in shared):
            return None
        digest = pl.struct(cs.by_name(shared)).hash()
        bucket, weight = digest % _BUCKETS, (digest // (1 << 32)).cast(pl.Int64) + 1
        both = pl.concat(
            _scan(rows).select(bucket=bucket, weight=weight * sign) for rows, sign in ((new, 1), (old, -1))
        )
        uneven = both.group_by("bucket").sum().filter(pl.col("weight") != 0).collect(engine="streaming")
    return bucket.is_in(uneven["bucket"].implode())
