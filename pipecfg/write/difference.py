"""Compares two versions of a table, which may be larger than memory."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from operator import and_
from pathlib import Path

import polars as pl

from pipecfg.column import EMPTY
from pipecfg.databases.column_types import cast_lossless
from pipecfg.storage.files import Spool, scan_spooled

_PART_BYTES = 128 << 20  # of each version, as much as is compared at once
_ROW_OVERHEAD = 32  # bytes in a join's hash table
_SAMPLE_ROWS = 1000


class Difference:
    """What turns the `old` rows into the `new` ones. Their columns pair by position, and the first are the key.

    Without a key, whole rows are paired, so none is `changed`. An old row that is `doubted` equals no new one.
    """

    def __init__(self, new: pl.LazyFrame, old: pl.LazyFrame, key_size: int, doubted: pl.Expr | None = None) -> None:
        self.added = self.changed = self.deleted = 0
        self._spool = Spool()
        names, old_names = new.collect_schema().names(), old.collect_schema().names()
        places = [str(place) for place in range(len(names))]  # Polars takes a name such as `*` for a pattern
        key, old_key = places[:key_size], [f"old {place}" for place in places[:key_size]]
        new = new.select(*(pl.nth(int(place)).alias(place) for place in places)).with_columns(unlike=False)
        old, is_cast = _comparable(old, new.collect_schema().dtypes()[:-1], key_size, doubted)
        old_key = [own if place in is_cast else place for place, own in zip(key, old_key, strict=True)]
        count, folder = max(map(_parts_needed, (new, old))), self._spool.folder
        parts = (_parts(rows, key or places, count, folder / name) for name, rows in (("new", new), ("old", old)))
        for number, (ours, theirs) in enumerate(zip(*parts, strict=True)):
            fresh, stale = _unpaired(ours, theirs, [*places, "unlike"], has_repeats=not key)
            gone = stale.join(fresh, on=key, how="anti", nulls_equal=True) if key else stale
            changed = stale.height - gone.height
            self.added += fresh.height - changed
            self.changed += changed
            self.deleted += gone.height
            fresh.select(places).write_ipc(folder / f"rows-{number}")
            gone.select(old_key or "unlike").write_ipc(folder / f"gone-{number}")
        rows, gone_keys = (scan_spooled([folder / f"{name}-{n}" for n in range(count)]) for name in ("rows", "gone"))
        # Both are read from files that last as long as this object.
        self.rows = rows.rename(dict(zip(places, names, strict=True)))  # the added and the changed ones
        self.deleted_keys = gone_keys.rename(dict(zip(old_key, old_names, strict=False)))

    def __bool__(self) -> bool:
        return bool(self.added or self.changed or self.deleted)


def _comparable(
    old: pl.LazyFrame, dtypes: Sequence[pl.DataType], key_size: int, doubted: pl.Expr | None
) -> tuple[pl.LazyFrame, set[str]]:
    """Return the old rows in the new ones' types, and the columns that were cast.

    A row is `unlike` if a cast would change it. The key's own values are kept, as the row is found by them.
    """
    columns, unlike, is_cast = [], [pl.lit(False) if doubted is None else doubted], set()
    for place, (own, dtype) in enumerate(zip(old.collect_schema().dtypes(), dtypes, strict=True)):
        values = cast = pl.nth(place)
        if own != dtype:
            is_cast.add(str(place))
            cast = values.map_batches(partial(cast_lossless, dtype=dtype), dtype, is_elementwise=True)
            cast = pl.lit(None, dtype) if EMPTY in (own, dtype) else cast
            unlike.append(values.is_not_null() & cast.is_null())
            columns += [values.alias(f"old {place}")] if place < key_size else []
        columns.append(cast.alias(str(place)))
    return old.select(*columns, pl.any_horizontal(unlike).alias("unlike")), is_cast


def _parts_needed(rows: pl.LazyFrame) -> int:
    sample = rows.head(_SAMPLE_ROWS).collect()
    row_bytes = sample.estimated_size() / max(sample.height, 1) + _ROW_OVERHEAD
    return 1 + int(rows.select(pl.len()).collect().item() * row_bytes // _PART_BYTES)


def _parts(rows: pl.LazyFrame, key: Sequence[str], count: int, folder: Path) -> Iterator[pl.DataFrame]:
    """Yield the rows in so many parts. Which one a row is in follows from its key."""
    if count == 1:
        yield rows.collect()
        return
    rows = rows.with_columns(part=pl.struct(key).hash() % count)
    rows.sink_ipc(pl.PartitionBy(folder, key="part", include_key=False), mkdir=True, maintain_order=False)
    for number in range(count):
        files = list(folder.glob(f"part={number}/*"))
        yield (scan_spooled(files) if files else rows.drop("part").clear()).collect()


def _unpaired(
    new: pl.DataFrame, old: pl.DataFrame, names: list[str], *, has_repeats: bool
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the rows of each side that are left when equal ones are paired."""
    ours, theirs = new.select(names), old.select(names)
    if has_repeats:
        ours, theirs = (rows.with_columns(repeat=pl.int_range(pl.len()).over(names)) for rows in (ours, theirs))
    # Merging sorted hashes takes half the time of a join on the columns, which then only confirm each pair.
    left, right = (
        rows.hash_rows().to_frame("hash").lazy().with_row_index(side).sort("hash")
        for side, rows in (("new", ours), ("old", theirs))
    )
    pairs = left.join(right, on="hash").select("new", "old").collect().rechunk()
    are_equal = (
        ours[name].rechunk()[pairs["new"]].eq_missing(theirs[name].rechunk()[pairs["old"]]) for name in ours.columns
    )
    pairs = pairs.filter(reduce(and_, are_equal))
    fresh, stale = (
        rows.filter(pl.repeat(True, rows.height, eager=True).scatter(pairs[side], False))
        for side, rows in (("new", new), ("old", old))
    )
    return fresh, stale
