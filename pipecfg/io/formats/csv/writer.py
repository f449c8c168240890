"""Writes a table as CSV."""

from dataclasses import replace
from pathlib import Path
from typing import IO, Literal

import polars as pl

from pipecfg.errors import DataError, UsageError
from pipecfg.io.formats.registry import suffix_of
from pipecfg.io.read_options import SUFFIX_SEPARATORS, parse_separator
from pipecfg.io.write_options import WriteOptions
from pipecfg.tables.columns import type_name

_USUAL_SEPARATORS = set(",;|\t")
_TIME = "%H:%M:%S%.f"
_TIMESTAMP = f"%Y-%m-%d {_TIME}"


def check_write(name: str, options: WriteOptions) -> WriteOptions:
    """Return the options with the separator as one character, by default the one that the suffix stands for."""
    default = SUFFIX_SEPARATORS.get((options.format or suffix_of(name)).lower(), ",")
    separator = parse_separator(default if options.separator is None else options.separator)
    if not separator.isascii():
        raise UsageError(f"`separator` is an ASCII character when writing, not {separator!r}", separator)
    return replace(options, separator=separator)


def sink(rows: pl.LazyFrame, path: Path | IO[bytes], options: WriteOptions) -> pl.LazyFrame:
    schema, separator = rows.collect_schema(), options.separator or ","
    for name, dtype in schema.items():
        if dtype.is_nested() or dtype in (pl.Duration, pl.Binary, pl.Object):
            advice = "drop or convert the column, or write Parquet"
            raise DataError(f"CSV cannot hold '{name}', which is {type_name(dtype)}; {advice}")
    quoting = _quoting(schema.names(), separator)
    zoned = pl.selectors.datetime(time_zone="*").dt.to_string(f"{_TIMESTAMP}%:z")
    return rows.with_columns(zoned).sink_csv(
        path,
        separator=separator,
        quote_style=quoting,
        null_value='""' if quoting != "always" and len(schema) == 1 else "",  # readers skip a blank line
        datetime_format=_TIMESTAMP,
        time_format=_TIME,
        check_extension=False,
        lazy=True,
    )


def _quoting(names: list[str], separator: str) -> Literal["always", "non_numeric", "necessary"]:
    if separator not in _USUAL_SEPARATORS:  # it may stand in a number or a date, which Polars would leave bare
        return "always"
    # Quotes keep a reader from taking another mark for the separator.
    other_separators = _USUAL_SEPARATORS.difference(separator).intersection("".join(names))
    return "non_numeric" if other_separators or (len(names) == 1 and separator != ",") else "necessary"
