"""Sorts more rows than memory holds. DuckDB compares only integers and bytes here, and computes no value."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import polars as pl

from pipecfg.engines.duckdb import database
from pipecfg.tables.plan import Order

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_PLAIN = (pl.Boolean, pl.String, pl.Binary, pl.Float32, pl.Float64, pl.Decimal)
_AS_TEXT = (pl.Categorical, pl.Enum, pl.Int128, pl.UInt128, pl.Null)


def can_sort(dtype: pl.DataType) -> bool:
    """Return whether a column of this type comes through `sort` unchanged."""
    if isinstance(dtype, pl.Struct):
        return all(map(can_sort, pl.Schema(dtype.to_schema()).values()))
    if isinstance(dtype, pl.List | pl.Array):
        return can_sort(dtype.inner)  # type: ignore[arg-type]
    return isinstance(dtype, _PLAIN + _AS_TEXT) or dtype.is_integer() or dtype.is_temporal()


def sort(
    connection: "DuckDBPyConnection", rows: pl.LazyFrame, keys: Sequence[Order], batch: int
) -> Iterator[pl.DataFrame]:
    """Yield the rows in Polars' own order, so many at a time. Ties come in any order."""
    schema = rows.collect_schema()
    places = {name: index for index, name in enumerate(schema)}
    values = {f"c{index}": _packed(pl.nth(index), dtype) for index, dtype in enumerate(schema.dtypes())}
    added, order = {}, []
    for key in keys:
        index, dtype = places[key.column], schema[key.column]
        if dtype.is_temporal() or (dtype.is_integer() and not isinstance(dtype, _AS_TEXT)):
            order.append(f"c{index} {'desc' * key.descending} nulls {'last' if key.nulls_last else 'first'}")
        else:  # the bytes by which Polars itself sorts
            order.append(name := f"k{len(order)}")
            added[name] = (
                pl.nth(index)._row_encode(descending=key.descending, nulls_last=key.nulls_last).cast(pl.Binary)
            )
    connection.register("rows", database.ArrowStream(rows.select(**values, **added), batch))
    result = connection.sql(f"select {', '.join(values)} from rows order by {', '.join(order)}")
    columns = [_unpacked(pl.nth(index), schema[name]).alias(name) for name, index in places.items()]
    return (part.select(columns) for part in database.batches(result, batch))


def _packed(value: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return the value in a type that means the same to DuckDB and Polars."""
    if isinstance(dtype, pl.Struct):
        types = {f"f{index}": inner for index, inner in enumerate(pl.Schema(dtype.to_schema()).values())}
        record = value.struct.rename_fields(list(types))  # Polars would read a field called `*` as a pattern
        fields = (_packed(record.struct[name], inner).alias(name) for name, inner in types.items())
        return pl.struct(*fields, known=value.is_not_null())
    if isinstance(dtype, pl.List | pl.Array):
        items = value.arr.to_list() if isinstance(dtype, pl.Array) else value
        return items.list.eval(_packed(pl.element(), dtype.inner))  # type: ignore[arg-type]
    return (
        value.cast(pl.String) if isinstance(dtype, _AS_TEXT) else value.to_physical() if dtype.is_temporal() else value
    )


def _unpacked(value: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if isinstance(dtype, pl.Struct):
        types = pl.Schema(dtype.to_schema())
        fields = [_unpacked(value.struct[n], inner).alias(f"f{n}") for n, inner in enumerate(types.values())]
        record = pl.struct(fields).struct.rename_fields(types.names()) if fields else pl.lit({}, dtype)
        return pl.when(value.struct["known"]).then(record)
    if isinstance(dtype, pl.List | pl.Array):
        value = value.list.eval(_unpacked(pl.element(), dtype.inner))  # type: ignore[arg-type]
    return value.cast(dtype)
