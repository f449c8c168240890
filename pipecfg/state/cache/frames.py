"""Fingerprints of tables: a lazy one by its plan and its sources' bytes, any other by its rows."""

import io
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any
from weakref import WeakKeyDictionary

import polars as pl

from pipecfg.bind.values import frame_of
from pipecfg.io.files import DiskFile, File
from pipecfg.state.cache import digests
from pipecfg.state.cache.digests import Uncacheable, digest
from pipecfg.tables.plan import InMemory, Plan, Scan, ancestry
from pipecfg.tables.table import LazyTable, PandasTable, to_table

_PLANS: WeakKeyDictionary[Plan, str] = WeakKeyDictionary()
_FILES: WeakKeyDictionary[File, str] = WeakKeyDictionary()  # a file is opened anew by each run


def table_parts(table: Any, fingerprint: Callable[[object], str]) -> list[str]:
    if isinstance(table, PandasTable) or frame_of(type(table)) == "pandas":
        return _pandas_parts(table.frame if isinstance(table, PandasTable) else table, fingerprint)
    if not isinstance(table, LazyTable):
        schema = table.collect_schema() if isinstance(table, pl.LazyFrame) else table.schema
        return [str(schema), of_frame(to_table(table).collect())]
    try:
        return [of_plan(table.plan), str(table.open)]
    except Uncacheable:  # such as a database's rows
        return [of_frame(table.collect()), str(table.open)]


def of_plan(root: Plan) -> str:
    for plan in ancestry([root], lambda plan: () if plan in _PLANS else plan.parents):
        if plan not in _PLANS:
            _PLANS[plan] = digest(type(plan).__name__, repr(list(plan.columns.items())), *_plan_parts(plan))
    return _PLANS[root]


def _plan_parts(plan: Plan) -> list[str]:
    if isinstance(plan, InMemory):
        return [of_frame(plan.frame)]
    if isinstance(plan, Scan):
        if plan.source.made_of is None:
            raise Uncacheable("its rows do not come from files")
        files, settings = plan.source.made_of
        return [repr(settings), *(repr((file.label, file.name, file.partition, of_file(file))) for file in files)]
    known: dict[int, str] = {}
    return [_spelled(getattr(plan, each.name), known) for each in fields(plan) if each.init]


def _spelled(part: Any, known: dict[int, str]) -> str:
    """`known` has the expressions met so far, since one may be shared many times over."""
    if isinstance(part, Plan):
        return _PLANS[part]
    if is_dataclass(part):
        if id(part) not in known:
            known[id(part)] = digest(
                type(part).__name__, *(_spelled(getattr(part, f.name), known) for f in fields(part))
            )
        return known[id(part)]
    if isinstance(part, dict):
        return digest(*(_spelled(each, known) for pair in part.items() for each in pair))
    if isinstance(part, list | tuple):
        return digest(*(_spelled(each, known) for each in part))
    if type(part).__module__ in ("builtins", "datetime", "decimal", "pipecfg.spec.scalars") or isinstance(
        part, pl.DataType | type
    ):
        return f"{part!r} {part}"
    raise Uncacheable(f"its plan holds a {type(part).__name__}")


def of_file(file: File) -> str:
    if file not in _FILES:
        if not isinstance(file, DiskFile):
            _FILES[file] = digests.of_chunks(file.chunks(8 << 20))
        else:
            found = digests.of_path(file.path) if file.descriptor is None else digests.of_descriptor(file.descriptor)
            file.check()
            _FILES[file] = found
    return _FILES[file]


def of_frame(frame: pl.DataFrame) -> str:
    """Parquet spells equal rows alike, however they lie in memory."""
    return digest(repr(frame.schema), str(frame.height), digests.of_bytes(as_parquet(frame.rechunk(), "uncompressed")))


def as_parquet(frame: pl.DataFrame, compression: Any = "lz4") -> bytes:
    try:
        frame.write_parquet(content := io.BytesIO(), compression=compression, statistics=False)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise Uncacheable("a table has a column that Parquet cannot hold") from error
    return content.getvalue()


def _pandas_parts(frame: Any, fingerprint: Callable[[object], str]) -> list[str]:
    parts = [fingerprint(type(frame)), fingerprint(frame.attrs), fingerprint(frame.columns.tolist())]
    parts += repr(frame.columns.names), repr(frame.index.names), repr(getattr(frame.index, "freq", None))
    levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
    columns = (frame.iloc[:, place] for place in range(frame.shape[1]))
    return [*parts, *(_of_column(each, fingerprint) for each in (*levels, *columns))]


def _of_column(column: Any, fingerprint: Callable[[object], str]) -> str:
    import numpy as np
    import pandas as pd
    import pyarrow as pa

    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        codes = digests.of_bytes(column.array.codes.tobytes())
        return digest(str(dtype.ordered), _of_column(dtype.categories, fingerprint), codes)
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        values = column.to_numpy()
        values = np.where(np.isnan(values), np.nan, values) if dtype.kind == "f" else values  # NaN has many spellings
        return digest(str(dtype), digests.of_bytes(values.tobytes()))
    if isinstance(dtype, pd.StringDtype | pd.ArrowDtype | pd.DatetimeTZDtype) or dtype.kind in "iub":
        array = pa.array(column.array)
        rows = pl.Series("values", array.cast(pa.int64()) if pa.types.is_timestamp(array.type) else array)
        return digest(repr(dtype), of_frame(rows.to_frame()))
    return digest(repr(dtype), fingerprint(column.tolist()))
