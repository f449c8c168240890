"""How our types travel through Spark. One that Spark lacks goes as another that sorts and compares alike."""

import polars as pl
from pyspark.sql import types as spark

from pipecfg.errors import DataError
from pipecfg.tables.columns import BOOLEAN, EMPTY, INTEGER, MAX_DIGITS, TEXT

_SPARKS: dict[object, spark.DataType] = {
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
_STAND_INS: dict[object, pl.DataType] = {
    pl.Null: BOOLEAN,
    pl.Float16: pl.Float32(),
    **dict.fromkeys([pl.UInt8, pl.UInt16, pl.UInt32, pl.Duration, pl.Time], INTEGER),
    **dict.fromkeys([pl.UInt64, pl.Int128, pl.UInt128], pl.Decimal(MAX_DIGITS, 0)),
    **dict.fromkeys([pl.Categorical, pl.Enum], TEXT),
}


def stored(dtype: pl.DataType) -> pl.DataType:
    """The type that values of this one have inside Spark. A record's fields go by their place."""
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(stored(_inner(dtype)))
    if isinstance(dtype, pl.Struct):
        return (
            pl.Struct({f"f{place}": stored(each) for place, each in enumerate(_fields(dtype))})
            if dtype.fields
            else BOOLEAN
        )
    if isinstance(dtype, pl.Datetime):
        return INTEGER if dtype.time_unit == "ns" else pl.Datetime("us", dtype.time_zone and "UTC")
    return _STAND_INS.get(dtype.base_type(), dtype)


def spark_type(dtype: pl.DataType) -> spark.DataType:
    match dtype := stored(dtype):
        case pl.List():
            return spark.ArrayType(spark_type(_inner(dtype)))
        case pl.Struct():
            kinds = enumerate(_fields(dtype))
            return spark.StructType([spark.StructField(f"f{place}", spark_type(each)) for place, each in kinds])
        case pl.Datetime():
            return spark.TimestampType() if dtype.time_zone else spark.TimestampNTZType()
        case pl.Decimal():
            return spark.DecimalType(dtype.precision, dtype.scale)
    if dtype.base_type() not in _SPARKS:
        raise DataError(f"a table cannot hold a column of the type {dtype}; convert it to a list or a record")
    return _SPARKS[dtype.base_type()]


def converted(value: pl.Expr, source: pl.DataType, target: pl.DataType) -> pl.Expr:
    """From a type to the one that it is `stored` as, or back."""
    if source == target:
        return value
    if target == EMPTY:
        return pl.repeat(None, value.len(), dtype=EMPTY)
    if isinstance(source, pl.List | pl.Array) and isinstance(target, pl.List | pl.Array):
        items = value.arr.to_list() if isinstance(source, pl.Array) else value
        return items.list.eval(converted(pl.element(), _inner(source), _inner(target))).cast(target)
    if isinstance(source, pl.Struct) and isinstance(target, pl.Struct):
        value = value.struct.rename_fields([f"f{place}" for place in range(len(source.fields))])
        pairs = enumerate(zip(_fields(source), _fields(target), strict=True))
        fields = [converted(value.struct.field(f"f{place}"), *pair) for place, pair in pairs]
        record = pl.struct(field.alias(f"f{place}") for place, field in enumerate(fields))
        return pl.when(value.is_not_null()).then(record.struct.rename_fields([each.name for each in target.fields]))
    if isinstance(source, pl.Struct) or isinstance(target, pl.Struct):  # a record without fields
        return pl.when(value.is_not_null()).then(pl.lit(True if target == BOOLEAN else {}, target))
    return value.cast(target)


def _inner(dtype: pl.List | pl.Array) -> pl.DataType:
    return pl.Schema({"item": dtype.inner})["item"]


def _fields(dtype: pl.Struct) -> list[pl.DataType]:
    return pl.Schema(dtype.to_schema()).dtypes()
