"""Reaches the values inside columns of lists and records."""

from collections.abc import Callable

import polars as pl


def with_items(lists: pl.Series, change: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Return the lists with `change` applied to all their items at once."""
    import pyarrow as pa

    items = change(items_of(lists)).rechunk().to_arrow()
    ends = lists.list.len().fill_null(0).cast(pl.Int64).cum_sum()
    offsets = pl.concat([pl.Series([0]), ends]).rechunk().to_arrow()
    return pl.Series(pa.LargeListArray.from_arrays(offsets, items, mask=lists.is_null().rechunk().to_arrow()))


def items_of(lists: pl.Series) -> pl.Series:
    return lists.alias("").explode(empty_as_null=False, keep_nulls=False)


def fields_of(records: pl.Series) -> dict[str, pl.Series]:
    """Return the fields as unnamed series, since Polars would take a name such as * or ^x$ for a pattern."""
    return {field.name: field.alias("") for field in records.alias("").to_frame().unnest("")}


def with_fields(records: pl.Series, fields: dict[str, pl.Series]) -> pl.Series:
    """Return records of these fields, null where `records` is."""
    return pl.select(pl.when(records.is_not_null()).then(pl.DataFrame(fields).to_struct())).to_series()
