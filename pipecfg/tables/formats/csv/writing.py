"""A table as CSV text."""

from pathlib import Path
from typing import IO

import polars as pl

from pipecfg.errors import DataError
from pipecfg.tables.columns import type_name
from pipecfg.tables.formats.writing.options import WriteOptions


def sink(rows: pl.LazyFrame, path: Path | IO[bytes], options: WriteOptions) -> pl.LazyFrame:
    for name, dtype in rows.collect_schema().items():
        if dtype.is_nested() or dtype in (pl.Duration, pl.Binary):
            raise DataError(f"CSV cannot hold '{name}', which is {type_name(dtype)}")
    tabs = isinstance(path, Path) and path.suffix.lower() == ".tsv"
    return rows.sink_csv(path, separator=options.separator or ("\t" if tabs else ","), lazy=True)
