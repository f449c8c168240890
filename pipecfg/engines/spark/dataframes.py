"""Converts between tables and the Spark DataFrames that users' functions take and return."""

from collections import Counter
from collections.abc import Iterable, Iterator

import polars as pl
import pyarrow as pa
from pyspark.sql import DataFrame, functions, types

from pipecfg.engines.spark import errors
from pipecfg.engines.spark.arrow import arrow_schema, received
from pipecfg.engines.spark.checkpoints import CheckpointSource, checkpoint, checkpoint_table
from pipecfg.engines.spark.frames import FrameLayout, SparkFrame, unique_name
from pipecfg.engines.spark.types import spark_type, storage_type
from pipecfg.errors import DataError
from pipecfg.io.formats.widening import usual_type, widen
from pipecfg.tables.columns import EMPTY, INTEGER, type_name
from pipecfg.tables.table import LazyTable


def to_dataframe(table: LazyTable) -> DataFrame:
    frame = checkpoint_table(table)
    columns = (
        functions.lit(None) if dtype == EMPTY else frame.data[frame.names[name]].cast(_user_facing_type(name, dtype))
        for name, dtype in frame.columns.items()
    )
    return frame.data.select(*columns).toDF(*frame.columns)


def _user_facing_type(name: str, dtype: pl.DataType) -> types.DataType:
    if isinstance(dtype, pl.List | pl.Array):
        return types.ArrayType(_user_facing_type(name, dtype.inner))  # type: ignore[arg-type]
    if isinstance(dtype, pl.Struct) and dtype.fields:
        fields = pl.Schema(dtype.to_schema()).items()
        return types.StructType([types.StructField(key, _user_facing_type(name, field)) for key, field in fields])
    if dtype.is_temporal() and storage_type(dtype) == INTEGER:
        raise DataError(f"a Spark DataFrame cannot hold '{name}' ({type_name(dtype)}) exactly; cast or drop it first")
    return spark_type(dtype)


@errors.translate_errors()  # Spark Connect finds a wrong plan only now
def from_dataframe(data: DataFrame) -> LazyTable:
    if repeated := [name for name, count in Counter(data.columns).items() if count > 1]:
        raise DataError(f"the Spark DataFrame has several columns named '{repeated[0]}'; rename or drop one")
    names, order_column = {name: unique_name() for name in data.columns}, unique_name()
    data = data.toDF(*names.values()).withColumn(order_column, functions.monotonically_increasing_id())
    schema = pl.DataFrame(arrow_schema(data.schema).empty_table()).schema
    columns = {name: usual_type(schema[spark_name]) for name, spark_name in names.items()}
    layout = FrameLayout.of(names, [order_column], columns)

    def convert(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for rows in map(received, batches):
            renamed = pl.DataFrame(
                [widen(rows[spark_name], dtype, name).alias(name) for name, spark_name, dtype in layout.fields]
            )
            yield from layout.to_arrow(renamed).to_batches()

    if [field.dataType for field in data.schema] != [field.dataType for field in layout.schema]:
        data = data.mapInArrow(convert, layout.schema)
    return CheckpointSource(checkpoint(SparkFrame(data, names, (order_column,), columns, is_sorted=True))).table()
