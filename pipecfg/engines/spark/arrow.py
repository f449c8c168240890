"""Moves Arrow tables to and from Spark, in the way of each version of PySpark."""

import inspect
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.functions import lit
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import StructType

_TAKES_ARROW = hasattr(DataFrame, "toArrow")  # from PySpark 4.0 on
_IN_UTC: dict[str, Any] = {"timezone": "UTC"} if "timezone" in inspect.signature(to_arrow_schema).parameters else {}


def arrow_schema(schema: StructType) -> pa.Schema:
    return to_arrow_schema(schema, **_IN_UTC)


def received(rows: pa.Table | pa.RecordBatch) -> pl.DataFrame:
    """Return Spark's rows. Older versions send an empty inner list without its offsets, which a copy puts in."""
    return pl.DataFrame(
        pa.table(
            [each.take(np.arange(len(each))) if pa.types.is_nested(each.type) else each for each in rows.columns],
            rows.schema.names,
        )
    )


def send(spark: SparkSession, rows: pa.Table, schema: StructType) -> DataFrame:
    if not rows.num_rows:  # PySpark stumbles over an empty Arrow table
        return spark.range(0).select(*(lit(None).cast(field.dataType).alias(field.name) for field in schema))
    return spark.createDataFrame(rows, schema) if _TAKES_ARROW else _send_to_spark_3(spark, rows, schema)


def collect(data: DataFrame) -> pa.Table:
    if _TAKES_ARROW:
        return data.toArrow()
    batches = data._collect_as_arrow()  # type: ignore[operator]
    return pa.Table.from_batches(batches) if batches else arrow_schema(data.schema).empty_table()


def _send_to_spark_3(spark: Any, rows: pa.Table, schema: StructType) -> DataFrame:
    """Its public way leads through pandas, which would change values."""
    from pyspark.sql.pandas.serializers import ArrowStreamSerializer

    jvm, serializer = spark._jvm, ArrowStreamSerializer()
    batches = spark._sc._serialize_to_jvm(
        rows.to_batches(65536), serializer, jvm.PythonSQLUtils.readArrowStreamFromFile, jvm.ArrowIteratorServer
    )
    return DataFrame(jvm.PythonSQLUtils.toDataFrame(batches, schema.json(), spark._jsparkSession), spark)
