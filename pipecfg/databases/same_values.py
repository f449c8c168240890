"""Says in SQL which values go from a query into a column just as they would if pipecfg fetched and wrote them."""

import re
from typing import NamedTuple

import polars as pl

from pipecfg.column import BOOLEAN, DATE, FLOAT, INTEGER, MAX_DIGITS, TEXT, TIMESTAMP, TIMESTAMPTZ
from pipecfg.databases.column_types import ColumnType, canonical_type

_BYTES = pl.Binary()
_STORAGE_CLASSES = {"integer": INTEGER, "real": FLOAT, "text": TEXT, "blob": _BYTES}  # SQLite's
_PLAIN_TEXT = re.compile(r"(?i)(tiny|medium|long)?text$|varchar|character varying")
_ODD = re.compile("money|oid|year|bit")  # which the database converts by rules of its own


class Copy(NamedTuple):
    """How a query's column is copied."""

    value: str
    condition: str | None = None  # that each value but null must meet


def type_probe(dialect: str, column: str, source: ColumnType) -> str | None:
    """Return an aggregate for `probed_type`, for a column whose values decide its type; None if there is none."""
    if dialect == "sqlite":
        return f"max(nullif(typeof({column}), 'null'))"  # of integers and floats, that is `real`
    return f"max(scale({column}))" if (dialect, source.name) == ("postgresql", "numeric") else None


def probed_type(answer: object) -> pl.DataType | None:
    if isinstance(answer, int):
        return pl.Decimal(MAX_DIGITS, answer) if answer < MAX_DIGITS else None
    return _STORAGE_CLASSES.get(str(answer))


def copy_of(dialect: str, column: str, source: ColumnType, target: ColumnType) -> Copy | None:
    """Return None if the values must be fetched, since pipecfg converts them or the target may change them."""
    if target.untyped or target.spelling or any(_ODD.match(kind.name) for kind in (source, target)):
        return None
    if dialect == "sqlite":
        is_alike = source.dtype == target.dtype or (source.dtype is None and target.dtype != BOOLEAN)
        return Copy(column, test) if is_alike and (test := _stored_as(column, target.dtype)) else None
    if isinstance(source.dtype, pl.Decimal) or (dialect, source.name) == ("postgresql", "numeric"):
        return _of_decimals(dialect, column, source, target)
    if source.dtype == BOOLEAN and source.name == target.name == "tinyint(1)":
        return Copy(column, f"{column} in (0, 1)")
    if source.dtype is None or target.dtype is None:
        return None
    if source.dtype.is_integer() and target.dtype.is_integer():  # one that is too large is an error
        return Copy(column) if canonical_type(source.dtype) == canonical_type(target.dtype) == INTEGER else None
    if source.dtype != target.dtype:
        return None
    if source.dtype == TEXT:
        return _of_text(dialect, column, source, target)
    if source.dtype in (DATE, TIMESTAMP, TIMESTAMPTZ) and target.scale in (None, 6):
        if dialect in ("mysql", "mariadb"):  # whose dates may have zeros
            return Copy(column, f"{column} + interval 0 day >= '0002-01-01'")
        last = "9999-12-30" if source.dtype == TIMESTAMPTZ else "9999-12-31 23:59:59.999999"
        return Copy(column, f"{column} between '0002-01-01' and '{last}'")
    return Copy(column) if source.dtype in (FLOAT, BOOLEAN, _BYTES) else None


def _of_text(dialect: str, column: str, source: ColumnType, target: ColumnType) -> Copy | None:
    if not _PLAIN_TEXT.match(target.name):
        return Copy(column) if source.name == target.name and source.name.lower() in ("uuid", "jsonb") else None
    if dialect == "postgresql" and not _PLAIN_TEXT.match(source.name):  # a cast would drop the padding of a `char`
        column = f"case when {column} is distinct from null then concat({column}) end"
    elif dialect == "duckdb":
        column = f"cast({column} as varchar)"
    return Copy(column, None if target.length is None else f"char_length({column}) <= {target.length}")


def _of_decimals(dialect: str, column: str, source: ColumnType, target: ColumnType) -> Copy | None:
    if isinstance(target.dtype, pl.Decimal):
        scale = target.dtype.scale
    elif (dialect, target.name) == ("postgresql", "numeric"):
        scale = 20  # that of an average
    else:
        return None
    if dialect == "postgresql":  # NaN has no scale
        return Copy(column, f"scale({column}) <= {scale}" + f" and abs({column}) < 1e18" * (target.dtype is None))
    return Copy(column) if isinstance(source.dtype, pl.Decimal) and source.dtype.scale <= scale else None


def _stored_as(column: str, dtype: pl.DataType | None) -> str | None:
    """Return the condition that SQLite, which keeps any value in any column, has a value as pipecfg would store it."""
    kind = f"typeof({column})"
    if dtype == FLOAT:
        return f"{kind} = 'real' or {kind} = 'integer' and abs({column}) < 1e15"
    if name := next((name for name, own in _STORAGE_CLASSES.items() if own == dtype), None):
        return f"{kind} = '{name}'"
    if dtype == BOOLEAN:
        return f"{kind} = 'integer' and {column} in (0, 1)"
    if isinstance(dtype, pl.Decimal) and dtype.scale <= 4:
        fits = (
            f"round({column}, {dtype.scale}) = {column} and abs({column}) < 1e{min(dtype.precision, 15) - dtype.scale}"
        )
        return f"{kind} in ('integer', 'real') and {fits}"
    if dtype == DATE:
        return f"date({column}, '+0 days') = {column} and {column} > '0002-'"
    if dtype not in (TIMESTAMP, TIMESTAMPTZ):
        return None
    second, zone = f"substr({column}, 1, 19)", "+00:00" * (dtype == TIMESTAMPTZ)
    fractions = " or ".join(f"substr({column}, 20) glob '.{'[0-9]' * digits}{zone}'" for digits in (3, 6))
    ending = f"substr({column}, 20) = '{zone}' or ({fractions}) and {column} not glob '*000{zone}'"
    return f"datetime({second}, '+0 days') = {second} and {column} > '0002-' and ({ending})"
