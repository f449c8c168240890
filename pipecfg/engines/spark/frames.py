"""A distributed table, and how its rows cross between Spark and Polars."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, count

import polars as pl
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.functions import expr, lit
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import StructField, StructType

from pipecfg.engines.spark import errors, session
from pipecfg.engines.spark.types import converted, spark_type, stored
from pipecfg.tables.columns import INTEGER, Columns

__all__ = ["Frame", "fresh", "from_polars", "map_batches", "map_partitions", "spark_type", "to_polars"]

_PLACE_BITS = 33  # of `monotonically_increasing_id`; the others number the partition
_numbers = count()


def fresh() -> str:
    """A name that no column in Spark has yet. Users' names never get there, since it reads meaning into them."""
    return f"_{next(_numbers)}"


@dataclass(frozen=True)
class Frame:
    data: DataFrame
    names: Mapping[str, str]  # for each of our columns, its name in `data`
    order: tuple[str, ...]  # further columns of `data`, one at least: longs, which tell the rows' order, nulls first
    columns: Columns  # our types; `data` has the `spark_type` of each
    arranged: bool = False  # whether the rows already stand in their order, partition after partition

    def in_order(self) -> DataFrame:
        return self.data if self.arranged else self.data.orderBy(*self.order)

    def only(self, wanted: Iterable[str]) -> "Frame":
        names = {name: self.names[name] for name in wanted}
        if names == self.names:
            return self
        data = self.data.selectExpr(*names.values(), *self.order)
        return replace(self, data=data, names=names, columns={name: self.columns[name] for name in names})

    def numbered(self, rows: DataFrame) -> "Frame":
        """Our columns of `rows`, in the order that they stand in."""
        place = fresh()
        data = rows.selectExpr(*self.names.values(), f"monotonically_increasing_id() as {place}")
        return replace(self, data=data, order=(place,), arranged=True)

    def counted(self) -> "Frame":
        """With each row's position, from 0, as its order. The rows are computed now, to learn the partitions' sizes."""
        frame, position = self.numbered(self.in_order()), fresh()
        data, (place,) = frame.data.localCheckpoint(), frame.order
        part = f"cast(shiftright({place}, {_PLACE_BITS}) as int)"
        sizes = {row[0]: row[1] for row in data.groupBy(expr(part)).count().collect()}
        starts = accumulate((sizes.get(number, 0) for number in range(max(sizes, default=0))), initial=0)
        sql = f"array({', '.join(f'{start}L' for start in starts)})[{part}] + {place} % {2**_PLACE_BITS} as {position}"
        return replace(frame, data=data.selectExpr(*frame.names.values(), sql), order=(position,))

    def unordered(self) -> "Frame":
        """For rows whose order nobody can see."""
        place = fresh()
        data = self.data.selectExpr(*self.names.values(), f"0L as {place}")
        return replace(self, data=data, order=(place,), arranged=True)

    @property
    def layout(self) -> "Layout":
        return Layout.of(self.names, self.order, self.columns)


@dataclass(frozen=True)
class Layout:
    """What a worker must know of a frame. In Polars, the order's columns follow ours, under their names in Spark."""

    fields: tuple[tuple[str, str, pl.DataType], ...]  # our name, Spark's, and our type

    @classmethod
    def of(cls, names: Mapping[str, str], order: Iterable[str], columns: Columns) -> "Layout":
        own = ((name, names[name], dtype) for name, dtype in columns.items())
        return cls((*own, *((hidden(name), name, INTEGER) for name in order)))

    @property
    def schema(self) -> StructType:
        return StructType([StructField(safe, spark_type(dtype)) for _, safe, dtype in self.fields])

    def to_polars(self, rows: pa.Table | pa.RecordBatch) -> pl.DataFrame:
        given = pl.DataFrame(rows)
        return given.select(
            converted(pl.col(safe).cast(stored(dtype)), stored(dtype), dtype).alias(name)
            for name, safe, dtype in self.fields
        )

    def to_arrow(self, rows: pl.DataFrame) -> pa.Table:
        given = pl.DataFrame([rows.get_column(name).alias(safe) for name, safe, _ in self.fields])
        given = given.select(
            converted(pl.col(safe), dtype, stored(dtype)).alias(safe) for _, safe, dtype in self.fields
        )
        return given.to_arrow(compat_level=pl.CompatLevel.oldest()).cast(to_arrow_schema(self.schema, timezone="UTC"))


def hidden(name: str) -> str:
    """What one of Spark's columns is called where it stands beside the user's."""
    return f"__pipecfg_spark{name}"


def from_polars(rows: pl.DataFrame, wanted: Iterable[str] | None = None) -> Frame:
    columns = {name: rows.schema[name] for name in (rows.columns if wanted is None else wanted)}
    names, place = {name: fresh() for name in columns}, fresh()
    layout, places = Layout.of(names, [place], columns), pl.int_range(rows.height, eager=True).alias(hidden(place))
    numbered = pl.DataFrame([*map(rows.get_column, columns), places])
    if rows.height:
        data = session.spark().createDataFrame(layout.to_arrow(numbered), layout.schema)
    else:  # PySpark stumbles over an empty Arrow table
        data = (
            session.spark().range(0).select(*(lit(None).cast(each.dataType).alias(each.name) for each in layout.schema))
        )
    return Frame(data, names, (place,), columns, arranged=True)


def to_polars(frame: Frame, columns: Columns) -> pl.DataFrame:
    """In order. Spark stops at `spark.driver.maxResultSize`, before the driver's memory is full."""
    frame = frame.only(columns)
    with errors.translated():
        rows = frame.layout.to_polars(frame.data.toArrow())
    order = list(map(hidden, frame.order))
    return rows.sort(order).drop(order)


def map_partitions(
    frame: Frame, function: Callable[[Iterator[pl.DataFrame]], Iterable[pl.DataFrame]], columns: Columns
) -> Frame:
    """On the workers, from the batches of a partition to others. Both have the `hidden` columns of the order."""
    names = {name: fresh() for name in columns}
    given, made = frame.layout, Layout.of(names, frame.order, columns)

    def work(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        try:
            for rows in function(map(given.to_polars, batches)):
                yield from made.to_arrow(rows).to_batches()
        except (Exception, pl.exceptions.PanicException) as error:
            raise errors.remote(error) from None

    return Frame(frame.data.mapInArrow(work, made.schema), names, frame.order, columns, frame.arranged)


def map_batches(frame: Frame, function: Callable[[pl.DataFrame], pl.DataFrame], columns: Columns) -> Frame:
    """On the workers, from some rows to any number of others with these `columns`, which take their place."""
    frame = frame if frame.arranged else frame.numbered(frame.in_order())
    order = list(map(hidden, frame.order))

    def work(batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        for rows in batches:
            yield function(rows.drop(order)).with_columns(pl.lit(0, INTEGER).alias(name) for name in order)

    made = map_partitions(frame, work, columns)
    return made.numbered(made.data)
