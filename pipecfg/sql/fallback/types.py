"""The time zone in which DuckDB works on timestamps."""

from collections.abc import Iterable, Iterator

import polars as pl

from pipecfg.errors import ColumnTypeError
from pipecfg.tables.columns import zone_of


def plain_types(dtype: pl.DataType) -> Iterator[pl.DataType]:
    """Yield the type, or those of the items and fields within it."""
    if isinstance(dtype, pl.List | pl.Array):
        yield from plain_types(pl.Schema({"item": dtype.inner})["item"])
    elif isinstance(dtype, pl.Struct):
        for field in pl.Schema(dtype.to_schema()).dtypes():
            yield from plain_types(field)
    else:
        yield dtype


def shared_zone(dtypes: Iterable[pl.DataType]) -> str:
    """Return the one zone of these types, or UTC. DuckDB's timestamps have none of their own."""
    zones = sorted({zone for dtype in dtypes for each in plain_types(dtype) if (zone := zone_of(each))})
    if len(zones) > 1:
        raise ColumnTypeError(
            f"this SQL can work in one time zone only, but its columns are in {' and '.join(zones)}; "
            f"in an earlier step, derive local times such as `t at time zone '{zones[0]}'`"
        )
    return zones[0] if zones else "UTC"
