"""Tables as the Spark DataFrames that users' functions take and return."""

from collections import Counter
from collections.abc import Iterable, Iterator

import polars as pl
import pyarrow as pa
from pyspark.sql import DataFrame, functions, types
from pyspark.sql.pandas.types import to_arrow_schema

from pipecfg.engines.spark import errors
from pipecfg.engines.spark.frames import Frame, Layout, fresh
from pipecfg.engines.spark.kept import KeptRows, frame_of, keep
from pipecfg.engines.spark.types import spark_type, stored
from pipecfg.errors import DataError
from pipecfg.io.formats.parquet import usual_type
from pipecfg.tables.columns import EMPTY, INTEGER, type_name
from pipecfg.tables.table import LazyTable


def to_dataframe(table: LazyTable) -> DataFrame:
    frame = frame_of(table)
    columns = (
        functions.lit(None) if dtype == EMPTY else frame.data[frame.names[name]].cast(_users_type(name, dtype))
        for name, dtype in frame.columns.items()
    )
    return frame.data.select(*columns).toDF(*frame.columns)


def _users_type(name: str, dtype: pl.DataType) -> types.DataType:
    if isinstance(dtype, pl.List | pl.Array):
        return types.ArrayType(_users_type(name, dtype.inner))  # type: ignore[arg-type]
    if isinstance(dtype, pl.Struct) and dtype.fields:
        fields = pl.Schema(dtype.to_schema()).items()
        return types.StructType([types.StructField(key, _users_type(name, each)) for key, each in fields])
    if dtype.is_temporal() and stored(dtype) == INTEGER:
        raise DataError(f"a Spark DataFrame cannot hold '{name}' ({type_name(dtype)}) exactly; cast or drop it first")
    return spark_type(dtype)


def from_dataframe(data: DataFrame) -> LazyTable:
    if repeated := [name for name, count in Counter(data.columns).items() if count > 1]:
        raise DataError(f"the Spark DataFrame has several columns named '{repeated[0]}'; rename or drop one")
    names, place = {name: fresh() for name in data.columns}, fresh()
    with errors.translated():
        data = data.toDF(*names.values()).withColumn(place, functions.monotonically_increasing_id())
        found = pl.DataFrame(to_arrow_schema(data.schema, timezone="UTC").empty_table()).schema
    columns = {name: usual_type(found[safe]) for name, safe in names.items()}
    layout = Layout.of(names, [place], columns)

    def convert(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for rows in map(pl.DataFrame, batches):
            ours = pl.DataFrame([rows[safe].cast(dtype).alias(name) for name, safe, dtype in layout.fields])
            yield from layout.to_arrow(ours).to_batches()

    if [each.dataType for each in data.schema] != [each.dataType for each in layout.schema]:
        data = data.mapInArrow(convert, layout.schema)
    return KeptRows(keep(Frame(data, names, (place,), columns, arranged=True))).table()
