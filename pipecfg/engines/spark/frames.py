"""A distributed table, and the conversion of its rows between Spark and Polars."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, count

import polars as pl
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.functions import expr
from pyspark.sql.types import StructField, StructType

from pipecfg.engines.spark import arrow, errors, session
from pipecfg.engines.spark.types import convert_storage, spark_type, storage_type
from pipecfg.errors import DataError
from pipecfg.tables.columns import INTEGER, Columns
from pipecfg.version import __version__

__all__ = ["SparkFrame", "from_polars", "map_batches", "map_partitions", "spark_type", "to_polars", "unique_name"]

_ROW_BITS = 33  # of `monotonically_increasing_id`; the others number the partition
_name_counter = count()


def unique_name() -> str:
    """Return an unused Spark column name. Users' names never reach Spark, since it interprets them."""
    return f"_{next(_name_counter)}"


def computed_now(data: DataFrame) -> DataFrame:
    """Compute the rows, and keep them on the workers."""
    spark, view = data.sparkSession, f"pipecfg{unique_name()}"
    if isinstance(spark, SparkSession):
        return data.localCheckpoint()
    # Spark Connect cannot ask for the checkpoint of a deep plan, and reports nothing that a checkpoint has observed.
    rows = data.where("true")  # another plan than `data`, since dropping the view unpersists it
    rows.createTempView(view)
    try:
        rows.persist().count()
        return spark.table(view).localCheckpoint()
    finally:
        spark.catalog.dropTempView(view)


@dataclass(frozen=True)
class SparkFrame:
    """A Spark DataFrame with the table's column names, types and row order."""

    data: DataFrame
    names: Mapping[str, str]  # for each of our columns, its name in `data`
    order: tuple[str, ...]  # further columns of `data`, one at least: longs, which tell the rows' order, nulls first
    columns: Columns  # our types; `data` has the `spark_type` of each
    is_sorted: bool = False  # whether the rows already stand in their order, partition after partition

    def sorted_data(self) -> DataFrame:
        return self.data if self.is_sorted else self.data.orderBy(*self.order)

    def select_columns(self, wanted: Iterable[str]) -> "SparkFrame":
        names = {name: self.names[name] for name in wanted}
        if names == self.names:
            return self
        data = self.data.selectExpr(*names.values(), *self.order)
        return replace(self, data=data, names=names, columns={name: self.columns[name] for name in names})

    def with_order_of(self, rows: DataFrame) -> "SparkFrame":
        """Return the frame with `rows` as its data, ordered as those rows are now."""
        order_column = unique_name()
        data = rows.selectExpr(*self.names.values(), f"monotonically_increasing_id() as {order_column}")
        return replace(self, data=data, order=(order_column,), is_sorted=True)

    def with_positions(self) -> "SparkFrame":
        """Return the frame ordered by row position, from 0. This computes the rows, to learn the partitions' sizes."""
        frame, position = self.with_order_of(self.sorted_data()), unique_name()
        data, (order_column,) = computed_now(frame.data), frame.order
        part = f"cast(shiftright({order_column}, {_ROW_BITS}) as int)"
        sizes = {row[0]: row[1] for row in data.groupBy(expr(part)).count().collect()}
        starts = accumulate((sizes.get(number, 0) for number in range(max(sizes, default=0))), initial=0)
        offsets = ", ".join(f"{start}L" for start in starts)
        sql = f"array({offsets})[{part}] + {order_column} % {2**_ROW_BITS} as {position}"
        return replace(frame, data=data.selectExpr(*frame.names.values(), sql), order=(position,))

    def without_order(self) -> "SparkFrame":
        """Drop the row order, for rows whose order is not observable."""
        order_column = unique_name()
        data = self.data.selectExpr(*self.names.values(), f"0L as {order_column}")
        return replace(self, data=data, order=(order_column,), is_sorted=True)

    @property
    def layout(self) -> "FrameLayout":
        return FrameLayout.of(self.names, self.order, self.columns)


@dataclass(frozen=True)
class FrameLayout:
    """What a worker must know of a frame. In Polars, the order columns follow the table's own."""

    fields: tuple[tuple[str, str, pl.DataType], ...]  # our name, Spark's, and our type

    @classmethod
    def of(cls, names: Mapping[str, str], order: Iterable[str], columns: Columns) -> "FrameLayout":
        own = ((name, names[name], dtype) for name, dtype in columns.items())
        return cls((*own, *((internal_name(name), name, INTEGER) for name in order)))

    @property
    def schema(self) -> StructType:
        return StructType([StructField(spark_name, spark_type(dtype)) for _, spark_name, dtype in self.fields])

    def to_polars(self, rows: pa.Table | pa.RecordBatch) -> pl.DataFrame:
        frame = arrow.received(rows)
        return frame.select(
            convert_storage(pl.col(spark_name).cast(storage_type(dtype)), storage_type(dtype), dtype).alias(name)
            for name, spark_name, dtype in self.fields
        )

    def to_arrow(self, rows: pl.DataFrame) -> pa.Table:
        frame = pl.DataFrame([rows.get_column(name).alias(spark_name) for name, spark_name, _ in self.fields])
        frame = frame.select(
            convert_storage(pl.col(spark_name), dtype, storage_type(dtype)).alias(spark_name)
            for _, spark_name, dtype in self.fields
        )
        return frame.to_arrow(compat_level=pl.CompatLevel.oldest()).cast(arrow.arrow_schema(self.schema))


def internal_name(name: str) -> str:
    """Return the name that an internal Spark column has beside the user's columns."""
    return f"__pipecfg_spark{name}"


def from_polars(rows: pl.DataFrame, wanted: Iterable[str] | None = None) -> SparkFrame:
    columns = {name: rows.schema[name] for name in (rows.columns if wanted is None else wanted)}
    names, order_column = {name: unique_name() for name in columns}, unique_name()
    layout, positions = (
        FrameLayout.of(names, [order_column], columns),
        pl.int_range(rows.height, eager=True).alias(internal_name(order_column)),
    )
    numbered = pl.DataFrame([*map(rows.get_column, columns), positions])
    data = arrow.send(session.spark(), layout.to_arrow(numbered), layout.schema)
    return SparkFrame(data, names, (order_column,), columns, is_sorted=True)


def to_polars(frame: SparkFrame, columns: Columns) -> pl.DataFrame:
    """Collect the rows in order. Spark stops at `spark.driver.maxResultSize`, before the driver's memory is full."""
    frame = frame.select_columns(columns)
    with errors.translate_errors():
        rows = frame.layout.to_polars(arrow.collect(frame.data))
    order = list(map(internal_name, frame.order))
    return rows.sort(order).drop(order)


def map_partitions(
    frame: SparkFrame, function: Callable[[Iterator[pl.DataFrame]], Iterable[pl.DataFrame]], columns: Columns
) -> SparkFrame:
    """Map each partition's batches on the workers. Input and output both have the order columns."""
    names = {name: unique_name() for name in columns}
    input_layout, output_layout = frame.layout, FrameLayout.of(names, frame.order, columns)
    mark, versions = errors.MARK, _versions()

    def work(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        try:
            if _versions() != versions:
                raise DataError(f"Spark's workers have {_versions()}, but the driver has {versions}; install the same")
            for rows in function(map(input_layout.to_polars, batches)):
                yield from output_layout.to_arrow(rows).to_batches()
        except (Exception, pl.exceptions.PanicException) as error:
            raise errors.wrap_for_driver(error, mark) from None

    return SparkFrame(frame.data.mapInArrow(work, output_layout.schema), names, frame.order, columns, frame.is_sorted)


def _versions() -> str:
    return f"pipecfg {__version__} and Polars {pl.__version__.rpartition('.')[0]}"


def map_batches(frame: SparkFrame, function: Callable[[pl.DataFrame], pl.DataFrame], columns: Columns) -> SparkFrame:
    """Replace each batch, on the workers, with any number of rows that have these `columns`."""
    frame = frame if frame.is_sorted else frame.with_order_of(frame.sorted_data())
    order = list(map(internal_name, frame.order))

    def work(batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        for rows in batches:
            yield function(rows.drop(order)).with_columns(pl.lit(0, INTEGER).alias(name) for name in order)

    mapped = map_partitions(frame, work, columns)
    return mapped.with_order_of(mapped.data)
