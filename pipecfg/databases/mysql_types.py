"""MySQL's types: what each holds unchanged, and how values are spelled in an INSERT."""

import re
from typing import Any

import polars as pl

from pipecfg.column import BOOLEAN, DATE, FLOAT, INTEGER, MAX_DIGITS, TEXT, TIMESTAMP, TIMESTAMPTZ
from pipecfg.databases.column_types import ColumnType, decimal_type, to_sql_text, type_parameters
from pipecfg.errors import DataError

_BYTES, _INTERVAL = pl.Binary(), pl.Duration("us")
_ZERO_DATE = r"^(0000-\d\d-\d\d|\d{4}-00-\d\d|\d{4}-\d\d-00)( [\d:.]{8,15})?$"
# By the protocol's numbers for its types, which every driver passes on.
_RESULT_TYPES = {
    **dict.fromkeys((1, 2, 3, 8, 9), ColumnType("integer", INTEGER)),
    **dict.fromkeys((10, 14), ColumnType("date", DATE, literals=_ZERO_DATE)),
    **dict.fromkeys((15, 247, 248), ColumnType("text", TEXT)),  # VARCHAR, ENUM and SET
    **dict.fromkeys((16, 255), ColumnType("bit", _BYTES)),  # and GEOMETRY
    4: ColumnType("float", pl.Float32()),
    5: ColumnType("double", FLOAT),
    7: ColumnType("timestamp", TIMESTAMPTZ, literals=_ZERO_DATE),
    11: ColumnType("time", _INTERVAL),  # which may be negative or longer than a day
    12: ColumnType("datetime", TIMESTAMP, literals=_ZERO_DATE),
    13: ColumnType("year", INTEGER),
    245: ColumnType("json", TEXT),
}
_TINYINT, _BIGINT, _DECIMALS, _TEXT_OR_BYTES = 1, 8, (0, 246), range(249, 255)
_BINARY_CHARSET, _UNSIGNED_FLAG = 63, 32
_ANY_INTEGER = r"^-?\d+$"
_INTEGERS: dict[str, tuple[pl.DataType, pl.DataType]] = {  # signed and unsigned
    "tinyint": (pl.Int8(), pl.UInt8()),
    "smallint": (pl.Int16(), pl.UInt16()),
    **dict.fromkeys(["mediumint", "int"], (pl.Int32(), pl.UInt32())),
    "bigint": (INTEGER, pl.UInt64()),
}


def result_type(description: Any, field: Any) -> ColumnType:
    """Describe a query's column. `field` tells what the description does not, if the driver has it."""
    _, code, _, _, length, scale, *_ = description
    has_sign = not (field and field.flags & _UNSIGNED_FLAG)
    if code in _TEXT_OR_BYTES:
        return ColumnType("blob", _BYTES) if field and field.charsetnr == _BINARY_CHARSET else ColumnType("text", TEXT)
    if code in _DECIMALS and length and scale is not None and scale <= MAX_DIGITS:
        digits = max(length - bool(scale) - has_sign, scale, 1)
        too_long = r"\d" if digits > MAX_DIGITS else None
        return ColumnType("decimal", pl.Decimal(min(digits, MAX_DIGITS), scale), literals=too_long)
    if code == _TINYINT and length == 1 and has_sign:  # which is what BOOLEAN stands for
        return ColumnType("tinyint(1)", BOOLEAN, literals=_ANY_INTEGER)
    if code == _BIGINT and not has_sign:
        return ColumnType("integer", INTEGER, literals=_ANY_INTEGER)
    return _RESULT_TYPES.get(code, ColumnType())


def column_type(name: str) -> ColumnType:
    """Describe a table's column by its type in the catalog, such as `int(10) unsigned`."""
    base = re.split(r"\W", name)[0]
    if base in ("enum", "set"):  # the server would take another letter case, a member's number, or another order
        members = [pl.escape_regex(text.replace("''", "'")) for text in re.findall("'((?:[^']|'')*)'", name)]
        members = [member.replace("\\\\" * 2, "\\\\") for member in members]
        spelling = "|".join(members) if base == "enum" else "".join(f"({member}(,|$))?" for member in members)
        return ColumnType(name, TEXT, spelling=spelling)
    size, *scale = type_parameters(name) or [0]
    if base in _INTEGERS:
        return ColumnType(name, _INTEGERS[base]["unsigned" in name])
    if base == "decimal":
        dtype, too_long = decimal_type(name), rf"^-?(0|[1-9]\d*)(\.\d{{0,{scale[0]}}})?$"
        return ColumnType(name, dtype, scale=scale[0], literals=None if dtype else too_long)
    if base in ("float", "double"):  # with a scale, it rounds
        return (
            ColumnType(name, scale=scale[0]) if scale else ColumnType(name, FLOAT if base == "double" else pl.Float32())
        )
    if base in ("date", "datetime", "timestamp"):
        dtype = {"date": DATE, "datetime": TIMESTAMP, "timestamp": TIMESTAMPTZ}[base]
        return ColumnType(name, dtype, scale=None if base == "date" else size, literals=_ZERO_DATE)
    if base == "time":
        return ColumnType(name, _INTERVAL, step=10 ** (6 - size))
    if base == "year":  # 24 would become 2024
        return ColumnType(name, pl.Int16(), spelling=r"0|\d{4}")
    if base in ("binary", "bit"):  # a shorter value is padded
        return ColumnType(name, _BYTES, spelling=f".{{{2 * (size if base == 'binary' else (size + 7) // 8)}}}")
    if re.search("binary|blob|geom|point|linestring|polygon", base):
        return ColumnType(name, _BYTES)
    length = size if base in ("char", "varchar") else None
    return ColumnType(name, TEXT, length=length, spelling="(?s)(.*[^ ])?" if base == "char" else None)


def literals(name: str, values: pl.Series, *, has_escapes: bool) -> pl.Series:
    """Spell each value as SQL. `has_escapes` says whether a backslash is special in text."""
    dtype = values.dtype
    if dtype.is_float() and not values.is_finite().all():
        raise DataError(f"MySQL cannot hold the NaN or infinity in column '{name}'; make it null first")
    if dtype == BOOLEAN or dtype.is_integer() or dtype.is_decimal():
        return values.cast(TEXT).fill_null("null")
    if dtype == pl.Binary:
        return ("x'" + values.bin.encode("hex") + "'").fill_null("null")
    if isinstance(dtype, pl.Datetime):
        values = values.dt.replace_time_zone(None)  # it is in UTC, as the session is
    texts = _clock_times(values) if dtype == pl.Duration else to_sql_text(values)
    if dtype == TEXT:
        texts = texts.str.replace_many({"'": "''", **({"\\": "\\\\"} if has_escapes else {})})
    return ("'" + texts + "'").replace("''", "x''").fill_null("null")  # under EMPTY_STRING_IS_NULL, `''` is null


def _clock_times(intervals: pl.Series) -> pl.Series:
    """Spell intervals as a TIME does.

    >>> _clock_times(pl.Series([-109_800_000_001, None], dtype=_INTERVAL)).to_list()
    ['-30:30:00.000001', None]
    """
    signed, hour = intervals.dt.total_microseconds(), 3_600_000_000
    rest = (signed.abs() % hour * 1000).cast(pl.Time).dt.to_string(":%M:%S%.f")
    return signed.cast(TEXT).str.extract("^(-?)") + (signed.abs() // hour).cast(TEXT) + rest
