"""Where a value does not fit, `cast` fails and `try_cast` gives null; `exact_cast` also does where it rounds.

`widen` is a cast that the user did not ask for, so it fails where it would round.
"""

import polars as pl

from pipecfg.engines.polars.expressions.failures import or_fail
from pipecfg.engines.polars.expressions.numbers import from_units
from pipecfg.engines.polars.expressions.spelling import read, write
from pipecfg.engines.polars.expressions.stages import Implementation, Share
from pipecfg.tables.columns import BOOLEAN, DATE, EMPTY, FLOAT, MAX_DIGITS, TEXT, type_name


def is_safe(source: pl.DataType, target: pl.DataType) -> bool:
    """Whether `cast` succeeds for every value."""
    if source in (target, EMPTY) or target in (TEXT, FLOAT, BOOLEAN, DATE):
        return source == target or not _is_text(source) or target == TEXT
    if isinstance(target, pl.Decimal) and (source.is_integer() or isinstance(source, pl.Decimal)):
        whole, scale = (source.precision - source.scale, source.scale) if isinstance(source, pl.Decimal) else (20, 0)
        return target.scale >= scale and target.precision - target.scale >= whole
    if target == pl.Int64:
        return source in (pl.Int8, pl.Int16, pl.Int32, pl.UInt8, pl.UInt16, pl.UInt32, BOOLEAN)
    return source.is_temporal() and getattr(target, "time_unit", None) == "us"


def convert(value: pl.Expr, source: pl.DataType, target: pl.DataType, function: str, share: Share) -> pl.Expr:
    if source == target:
        return value
    if source == EMPTY:
        return value.cast(target)
    if target.is_nested():
        return _nested(value, source, target, function, share)
    if target == TEXT:
        return write(value, source, share)
    if _is_text(source):
        text = share(value.cast(TEXT))
        result = read(text, target, share, exact=function == "exact_cast")
        return or_fail(share(result), text, type_name(target)) if function == "cast" else result
    if function == "exact_cast":
        return _exact(share(value), source, target, share)
    if function == "widen" and target.is_float() and not source.is_float():
        exact = share(_exact(value := share(value), source, target, share))
        return or_fail(exact, value, "float without rounding it; cast the columns to one type first, such as text")
    return _nearest(value, source, target, strict=function != "try_cast")


def _is_text(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.String | pl.Categorical | pl.Enum)


def _nearest(value: pl.Expr, source: pl.DataType, target: pl.DataType, strict: bool) -> pl.Expr:
    """Rounds as DuckDB does: half away from zero, except from float to integer, which is to even."""
    scale = getattr(target, "scale", 0)
    if target == BOOLEAN:
        return value != 0
    if source == BOOLEAN:
        value = value.cast(pl.Int64)
    elif source.is_float() and target.is_integer():
        value = value.round()
    elif source.is_float() and target.is_decimal():
        value = from_units((value.cast(FLOAT) * 10.0**scale).round(0, "half_away_from_zero"), scale, strict)
    elif isinstance(source, pl.Decimal) and not target.is_float() and scale < source.scale:
        value = value.round(scale, "half_away_from_zero")
    elif isinstance(source, pl.Datetime) and source.time_zone:
        value = value.dt.convert_time_zone("UTC")
    return value.cast(target, strict=strict)


def _exact(value: pl.Expr, source: pl.DataType, target: pl.DataType, share: Share) -> pl.Expr:
    # A float stands for its shortest spelling, so that 0.1 is the same number as a float and as a decimal.
    if source.is_float() and target.is_decimal():
        return read(share(value.cast(TEXT)), target, share, exact=True)
    result = share(_nearest(value, source, target, strict=False))
    if source.is_decimal() and target.is_float():
        back = read(share(result.cast(TEXT)), pl.Decimal(MAX_DIGITS, getattr(source, "scale", 0)), share, exact=True)
    else:
        back = _nearest(result, target, source, strict=False)
    return pl.when(back == value).then(result)


def _nested(value: pl.Expr, source: pl.DataType, target: pl.DataType, function: str, share: Share) -> pl.Expr:
    value = share(value)
    if isinstance(source, pl.Struct) and isinstance(target, pl.Struct):
        ours = {field.name: (value.struct[place], field.dtype) for place, field in enumerate(source.fields)}
        fields = [
            convert(*ours.get(field.name, (pl.lit(None), EMPTY)), field.dtype, function, share).alias(field.name)  # type: ignore[arg-type]
            for field in target.fields
        ]
        return pl.when(value.is_not_null()).then(pl.struct(fields))
    assert isinstance(source, pl.List | pl.Array) and isinstance(target, pl.List)
    items = convert(pl.element(), source.inner, target.inner, function, lambda item: item)  # type: ignore[arg-type]
    result = share((value.arr.to_list() if isinstance(source, pl.Array) else value).list.eval(items))
    if function != "exact_cast":
        return result
    return pl.when(
        result.list.drop_nulls().list.len() == value.cast(pl.List(source.inner)).list.drop_nulls().list.len()
    ).then(result)


def _cast(function: str) -> Implementation:
    return lambda site, value: convert(value, site.source, site.type, function, site.share)


FUNCTIONS = {function: _cast(function) for function in ("cast", "try_cast", "exact_cast", "widen")}
