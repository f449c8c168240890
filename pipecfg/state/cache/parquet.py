"""Tables to Parquet and back. One that would come back otherwise, or that holds a secret, is refused."""

import io
from collections.abc import Collection
from typing import Any

import polars as pl

from pipecfg.state.cache.digests import Uncacheable
from pipecfg.state.cache.fingerprint import Fingerprint
from pipecfg.state.cache.frames import as_parquet
from pipecfg.tables.table import LazyTable, PandasTable, to_table

CHANGED = "a table would not come back from Parquet exactly as it is"


def packed_table(table: LazyTable, secrets: Collection[str]) -> tuple[dict[str, Any], bytes]:
    """The Parquet file, and what it does not say."""
    if not isinstance(table, PandasTable):
        return {"open": table.open}, packed_frame(table.collect(), secrets)
    about, content = packed_pandas(table.frame, secrets)
    return about | {"open": table.open}, content


def packed_pandas(frame: Any, secrets: Collection[str]) -> tuple[dict[str, Any], bytes]:
    about = {"dtypes": list(map(str, frame.dtypes))}
    try:
        content = _pandas_as_parquet(frame)
        is_exact = Fingerprint()(unpacked_pandas(content, about["dtypes"])) == Fingerprint()(frame)
        if secrets:
            _refuse_secrets(pl.read_parquet(content), secrets, repr(frame.attrs))
    except Uncacheable:
        raise
    except Exception as error:  # Arrow refuses in many ways
        raise Uncacheable(CHANGED) from error
    if not is_exact:
        raise Uncacheable(CHANGED)
    return about, content


def unpacked_table(about: dict[str, Any], content: bytes) -> LazyTable:
    table = to_table(unpacked_pandas(content, about["dtypes"]) if "dtypes" in about else pl.read_parquet(content))
    table.open = about["open"]
    return table


def packed_frame(frame: pl.DataFrame, secrets: Collection[str]) -> bytes:
    if secrets:
        _refuse_secrets(frame, secrets)
    back = pl.read_parquet(content := as_parquet(frame))
    if back.schema != frame.schema or back.shape != frame.shape or not back.equals(frame):
        raise Uncacheable(CHANGED)
    return content


def _pandas_as_parquet(frame: Any) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not frame.columns.is_unique or not all(type(name) is str for name in frame.columns):
        raise Uncacheable(f"{CHANGED}: its column names are repeated, or are not text")
    arrays = pa.Table.from_pandas(frame)
    for place, dtype in enumerate(frame.dtypes):
        if str(dtype) == "category" and set(dtype.categories) != set(frame.iloc[:, place].dropna()):
            raise Uncacheable(f"{CHANGED}: '{frame.columns[place]}' has unused categories")
    pq.write_table(arrays, content := io.BytesIO())
    return content.getvalue()


def unpacked_pandas(content: bytes, dtypes: list[str]) -> Any:
    import pandas as pd
    import pyarrow.parquet as pq

    arrays = pq.ParquetFile(io.BytesIO(content)).read()
    frame = arrays.to_pandas()
    for place, dtype in enumerate(dtypes):
        if dtype == "object":  # Arrow would give arrays for lists, and floats for integers beside None
            frame.isetitem(place, pd.Series(arrays[place].to_pylist(), frame.index, dtype=object))
        elif dtype.endswith("[pyarrow]"):
            frame.isetitem(place, pd.arrays.ArrowExtensionArray(arrays[place]))
        elif dtype.startswith("datetime64[s"):  # Parquet has no seconds
            frame.isetitem(place, frame.iloc[:, place].dt.as_unit("s"))
    return frame


def _refuse_secrets(frame: pl.DataFrame, secrets: Collection[str], beside: str = "") -> None:
    words = " ".join([*frame.columns, repr(frame.schema), beside])
    if any(secret in words for secret in secrets) or any(_holds(column, secrets) for column in frame):
        raise Uncacheable("a table holds a secret")


def _holds(column: pl.Series, secrets: Collection[str]) -> bool:
    if column.dtype == pl.Struct:
        return any(_holds(field, secrets) for field in column.struct.unnest())
    if column.dtype.is_nested():
        return _holds(column.explode(empty_as_null=True), secrets)
    if column.dtype == pl.Binary:
        return any(column.bin.contains(secret.encode(errors="replace")).any() for secret in secrets)
    return column.dtype != pl.Duration and bool(column.cast(pl.String).str.contains_any(list(secrets)).any())
