"""The types in which Delta Lake stores values."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.atomic import changes
from pipecfg.io.discovery import NULL_PARTITION
from pipecfg.io.formats.widening import parts_of, usual_type, widen
from pipecfg.tables.columns import EMPTY, TEXT, Columns, type_name


def stored_types(columns: Columns) -> dict[str, pl.DataType]:
    return {name: stored_type(name, dtype) for name, dtype in columns.items()}


def delta_schema(stored: Columns) -> Any:
    from deltalake import Schema

    return Schema.from_arrow(pl.DataFrame(schema=dict(stored)).to_arrow(compat_level=pl.CompatLevel.oldest()).schema)


def as_stored(label: str, rows: pl.LazyFrame, columns: Columns, keys: Sequence[str] = ()) -> pl.LazyFrame:
    """Return the rows with these columns, for a table that has these partition `keys`."""
    own = rows.collect_schema()
    for key in (key for key in keys if own.get(key) == TEXT):
        for (text,) in (
            changes.only(rows, [key]).filter(pl.first().is_in(["", NULL_PARTITION])).head(1).collect().rows()
        ):
            raise DataError(f"'{key}' holds {text or 'empty text'}, which would be null as a partition of {label}")
    return rows.select(
        _exactly(pl.nth(own.names().index(name)), own[name], dtype, name)
        if name in own
        else pl.repeat(None, pl.len(), dtype=dtype).alias(name)
        for name, dtype in columns.items()
    )


def as_compared(rows: pl.LazyFrame, removal: changes.Removal) -> pl.DataFrame:
    """Return stored values in the usual types, with nulls for the columns that only the removal has."""
    usual = {name: usual_type(dtype) for name, dtype in rows.collect_schema().items()}
    return changes.conform(rows, {**removal.columns, **usual}).collect()


def stored_type(name: str, dtype: pl.DataType) -> pl.DataType:
    """Return the type in which Delta holds such values, or some of them."""
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(stored_type(name, parts_of(dtype)[0]))
    if isinstance(dtype, pl.Struct):
        return pl.Struct({key: stored_type(name, each) for key, each in pl.Schema(dtype.to_schema()).items()})
    if isinstance(dtype, pl.Datetime):
        return pl.Datetime("us", "UTC" if dtype.time_zone else None)
    if dtype in (pl.Time, pl.Duration, pl.Object):
        raise DataError(f"Delta Lake cannot hold '{name}', which is {type_name(dtype)}; cast it to text or a number")
    return TEXT if dtype in (EMPTY, pl.Enum) else usual_type(dtype)


def _exactly(value: pl.Expr, source: pl.DataType, target: pl.DataType, name: str) -> pl.Expr:
    """Return the value as `target`, which may be narrower. Computing it fails if that would change one."""

    def convert(values: pl.Series) -> pl.Series:
        if values.null_count() == len(values):
            return pl.repeat(None, len(values), dtype=target, eager=True)
        try:
            result = widen(values, usual_type(target), name).cast(target)
            back = widen(result, usual_type(source), name) if source.is_nested() or target == pl.Float32 else None
            if _in_microseconds(source) and (back is None or back.equals(widen(values, usual_type(source), name))):
                return result
            if result.cast(source).equals(values):
                return result
        except (DataError, pl.exceptions.InvalidOperationError):
            pass
        what = "microseconds, the finest times of Delta Lake" if source.is_temporal() else f"Delta's {target}"
        raise DataError(f"'{name}' has a value that would change as {what}; round it, or cast it to text")

    return (value if source == target else value.map_batches(convert, target, is_elementwise=True)).alias(name)


def _in_microseconds(dtype: pl.DataType) -> bool:
    return getattr(dtype, "time_unit", None) != "ns" and all(map(_in_microseconds, parts_of(dtype)))
