"""A table as CSV text."""

from pathlib import Path
from typing import IO

import polars as pl

from pipecfg.errors import DataError
from pipecfg.tables.columns import type_name
from pipecfg.tables.formats.writing.options import WriteOptions

_TIME = "%H:%M:%S%.f"
_TIMESTAMP = f"%Y-%m-%d {_TIME}"


def sink(rows: pl.LazyFrame, path: Path | IO[bytes], options: WriteOptions) -> pl.LazyFrame:
    schema, separator = rows.collect_schema(), options.separator or ","
    for name, dtype in schema.items():
        if dtype.is_nested() or dtype in (pl.Duration, pl.Binary, pl.Object):
            cure = "drop or convert the column, or write Parquet"
            raise DataError(f"CSV cannot hold '{name}', which is {type_name(dtype)}; {cure}")
    # Polars quotes only text, but an unusual separator can stand in a number or a date too.
    is_usual = separator in ",;|\t"
    values = pl.selectors.datetime(time_zone="*").dt.to_string(f"{_TIMESTAMP}%:z")
    return rows.with_columns(values).sink_csv(
        path,
        separator=separator,
        quote_style="necessary" if is_usual else "always",
        null_value='""' if is_usual and len(schema) == 1 else "",  # a blank line is no row to most readers
        datetime_format=_TIMESTAMP,
        time_format=_TIME,
        check_extension=False,
        lazy=True,
    )
