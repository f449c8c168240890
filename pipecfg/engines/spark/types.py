"""Maps column types to Spark's. A type that Spark lacks is stored as another that sorts and compares the same."""

import polars as pl
from pyspark.sql import types as spark

from pipecfg.errors import DataError
from pipecfg.tables.columns import BOOLEAN, EMPTY, INTEGER, MAX_DIGITS, TEXT

_SPARK_TYPES: dict[object, spark.DataType] = {
    pl.Boolean: spark.BooleanType(),
    pl.Int8: spark.ByteType(),
    pl.Int16: spark.ShortType(),
    pl.Int32: spark.IntegerType(),
    pl.Int64: spark.LongType(),
    pl.Float32: spark.FloatType(),
    pl.Float64: spark.DoubleType(),
    pl.String: spark.StringType(),
    pl.Binary: spark.BinaryType(),
    pl.Date: spark.DateType(),
}
_SUBSTITUTE_TYPES: dict[object, pl.DataType] = {
    pl.Null: BOOLEAN,
    pl.Float16: pl.Float32(),
    **dict.fromkeys([pl.UInt8, pl.UInt16, pl.UInt32, pl.Duration, pl.Time, pl.Enum], INTEGER),
    **dict.fromkeys([pl.UInt64, pl.Int128, pl.UInt128], pl.Decimal(MAX_DIGITS, 0)),
    pl.Categorical: TEXT,
}


def storage_type(dtype: pl.DataType) -> pl.DataType:
    """Return the type that values of `dtype` have inside Spark. A record's fields are named by position."""
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(storage_type(_inner(dtype)))
    if isinstance(dtype, pl.Struct):
        return (
            pl.Struct({f"f{index}": storage_type(field) for index, field in enumerate(_fields(dtype))})
            if dtype.fields
            else BOOLEAN
        )
    if isinstance(dtype, pl.Datetime):
        return INTEGER if dtype.time_unit == "ns" else pl.Datetime("us", dtype.time_zone and "UTC")
    return _SUBSTITUTE_TYPES.get(dtype.base_type(), dtype)


def spark_type(dtype: pl.DataType) -> spark.DataType:
    match dtype := storage_type(dtype):
        case pl.List():
            return spark.ArrayType(spark_type(_inner(dtype)))
        case pl.Struct():
            kinds = enumerate(_fields(dtype))
            return spark.StructType(
                [spark.StructField(f"f{index}", spark_type(column_types)) for index, column_types in kinds]
            )
        case pl.Datetime():
            return spark.TimestampType() if dtype.time_zone else spark.TimestampNTZType()
        case pl.Decimal():
            return spark.DecimalType(dtype.precision, dtype.scale)
    if dtype.base_type() not in _SPARK_TYPES:
        raise DataError(f"a table cannot hold a column of the type {dtype}; convert it to a list or a record")
    return _SPARK_TYPES[dtype.base_type()]


def convert_storage(value: pl.Expr, source: pl.DataType, target: pl.DataType) -> pl.Expr:
    """Convert a value to its `storage_type`, or back."""
    if source == target:
        return value
    if target == EMPTY:
        return pl.repeat(None, value.len(), dtype=EMPTY)
    if isinstance(source, pl.List | pl.Array) and isinstance(target, pl.List | pl.Array):
        items = value.arr.to_list() if isinstance(source, pl.Array) else value
        return items.list.eval(convert_storage(pl.element(), _inner(source), _inner(target))).cast(target)
    if isinstance(source, pl.Struct) and isinstance(target, pl.Struct):
        value = value.struct.rename_fields([f"f{index}" for index in range(len(source.fields))])
        pairs = enumerate(zip(_fields(source), _fields(target), strict=True))
        fields = [convert_storage(value.struct.field(f"f{index}"), *pair) for index, pair in pairs]
        record = pl.struct(field.alias(f"f{index}") for index, field in enumerate(fields))
        return pl.when(value.is_not_null()).then(record.struct.rename_fields([field.name for field in target.fields]))
    if isinstance(source, pl.Struct) or isinstance(target, pl.Struct):  # a record without fields
        return pl.when(value.is_not_null()).then(pl.lit(True if target == BOOLEAN else {}, target))
    if isinstance(source, pl.Enum) and target == INTEGER:
        return value.to_physical().cast(target)
    if isinstance(target, pl.Enum) and source == INTEGER:
        return pl.lit(target.categories.cast(target)).gather(value)
    return value.cast(target)


def _inner(dtype: pl.List | pl.Array) -> pl.DataType:
    return pl.Schema({"item": dtype.inner})["item"]


def _fields(dtype: pl.Struct) -> list[pl.DataType]:
    return pl.Schema(dtype.to_schema()).dtypes()
