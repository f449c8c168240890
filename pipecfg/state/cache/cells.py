"""Paths in the cells of a table, which a function that gets the table may open."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import polars as pl

from pipecfg.state.cache.digests import Uncacheable
from pipecfg.state.cache.places import MAX_FILES
from pipecfg.tables.table import PandasTable

SAMPLE = 200  # cells at the top of a column, one of which must name a file


def paths_in(table: Any, folders: Collection[Path]) -> set[str]:
    paths: set[str] = set()
    for column in _text_columns(table):
        first = _texts(column.head(SAMPLE))
        if any(os.path.isfile(folder / os.path.expanduser(text)) for text in first for folder in folders):
            paths |= _texts(column)
    if len(paths) > MAX_FILES:
        raise Uncacheable(f"a table names more than {MAX_FILES:,} files")
    return paths


def _texts(column: Any) -> set[str]:
    cells = (str(cell) for cell in column.to_list() if isinstance(cell, str | Path))
    return {text for text in cells if text.isprintable() and any(map(str.isalnum, text))}


def _text_columns(table: Any) -> Iterator[Any]:
    if isinstance(table, PandasTable):
        yield from (column.dropna() for _, column in table.frame.items() if column.dtype.kind in "OU")
    elif table.open or pl.String in table.plan.columns.values():
        yield from (column.drop_nulls() for column in table.collect() if column.dtype == pl.String)
