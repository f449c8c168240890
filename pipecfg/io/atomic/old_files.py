"""Reads the files that a target has, and takes out the rows that a write replaces."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import polars as pl

from pipecfg.io.atomic.changes import (
    Removal,
    conform,
    has_match,
    is_empty,
    only,
)
from pipecfg.io.atomic.parts import GetRemoval
from pipecfg.io.atomic.workers import StoredFile, Workspace
from pipecfg.io.files import DiskFile
from pipecfg.io.formats.base import Format
from pipecfg.io.formats.partition_keys import METADATA_KEY, from_text
from pipecfg.io.formats.registry import PARQUET
from pipecfg.io.read import ReadOptions
from pipecfg.io.scan_cancellation import stop_readers_on_exit
from pipecfg.io.write_options import WriteOptions
from pipecfg.tables.columns import DATE, EMPTY, FLOAT, TEXT, TIMESTAMP, Columns
from pipecfg.tables.source_sink import SchemaChanged

Partition = tuple[tuple[str, str | None], ...]  # its keys and values; the top folder has none


@dataclass(frozen=True)
class RowRemover:
    """The task that takes rows out of a folder's old file."""

    label: str
    format: Format
    options: WriteOptions
    removal: GetRemoval
    verdicts: dict[Partition, bool | None] = field(default_factory=dict)

    def rest_of(self, space: Workspace, old: tuple[Partition, StoredFile]) -> StoredFile | None:
        """Return the file if it loses no rows, None if it loses all, and else a new one with the others."""
        (partition, file), removal = old, self.removal(space)
        texts = {key: text for key, text in partition if key in removal.columns}
        values = pl.DataFrame([_value(key, text, removal.columns[key]) for key, text in texts.items()])
        if partition not in self.verdicts:
            self.verdicts[partition] = partition_goes(self.label, removal, values)
        if (verdict := self.verdicts[partition]) is not None:
            return None if verdict else file
        rest = space.new_path()
        goes = remove_rows(self.label, self.format, space.fetch(file), rest, self.options, removal, values)
        return file if not goes.any() else None if goes.all() else space.keep(rest)


def partition_goes(label: str, removal: Removal, values: pl.DataFrame) -> bool | None:
    """Return whether all rows of a partition go, or none; None if only its files can tell.

    `values` has those of its keys that the removal uses.
    """
    if values.width and values.width == len(removal.columns):
        return bool(removal.mask(label, values).item())
    if values.width and removal.keys is not None:
        return None if has_match(label, values, only(removal.keys.lazy(), values.columns).collect()).item() else False
    return None


def remove_rows(
    label: str,
    format: Format,
    old: Path,
    rest: Path,
    options: WriteOptions,
    removal: Removal,
    partition: pl.DataFrame | None = None,
) -> pl.Series:
    """Return which rows of a file go. If any does, write the others to `rest`. `partition` has its folders' values."""
    if not old.stat().st_size:
        return pl.Series(dtype=pl.Boolean)
    rows = scan(old) if format.name == PARQUET.name else _scan_text(label, format, old, options, removal.columns)
    if is_empty(rows):
        return pl.Series(dtype=pl.Boolean)
    rows_with_keys = rows.with_columns(pl.lit(each).first() for each in (() if partition is None else partition))
    own = rows_with_keys.collect_schema()
    names = [name for name in removal.columns if name in own or removal.where] or own.names()[:1]
    telling = conform(rows_with_keys, {name: own.get(name) or removal.columns[name] for name in names})
    if (goes := removal.mask(label, telling.collect())).any():
        if format.drop_rows:
            format.drop_rows(old, rest, goes, options)
        else:
            save_like(old, rows.filter(pl.lit(~goes)), rest)
    return goes


def text_columns(label: str, format: Format, file: Path, options: WriteOptions, wanted: Columns) -> list[str]:
    """Return those of the wanted columns that a text file has, or else its first."""
    return _scan_text(label, format, file, options, wanted).collect_schema().names()


def columns_among(
    label: str, format: Format, files: Sequence[StoredFile], options: WriteOptions, wanted: Columns, space: Workspace
) -> list[str]:
    """As `text_columns`, for a folder's files. It reads no more of them than it must."""
    found = set[str]()
    for file in files:
        if (path := space.find(file)) and path.stat().st_size:
            found.update(text_columns(label, format, path, options, wanted))
        if found.issuperset(wanted):
            break
    return list(found)


def _scan_text(label: str, format: Format, file: Path, options: WriteOptions, wanted: Columns) -> pl.LazyFrame:
    """Return these columns of a text file, with a row for each record. What is text in the new rows is text here."""
    assert format.open
    layout: dict[str, Any] = {"separator": options.separator, "skip": 0, "header": True, "header_rows": 1, "footer": 0}
    settings = ReadOptions(**layout) if "header" in format.read_options else ReadOptions()
    files = [DiskFile(label, file, keep_open=False)]
    source = format.open(label, files, settings)
    if texts := tuple((name, "text") for name, dtype in wanted.items() if dtype == TEXT and name in source.columns):
        source = format.open(label, files, replace(settings, types=texts))
    while True:
        names = [name for name in source.columns if name in wanted] or list(source.columns)[:1]
        try:
            with stop_readers_on_exit():
                rows = only(source.scan_of(names), names).collect(engine="streaming")
            source.finish()
            return rows.lazy()
        except SchemaChanged:
            source.abandon()


def _value(key: str, text: str | None, dtype: pl.DataType) -> pl.Series:
    """Return a folder's value in the key's type, or in one that it can be compared with if it has been widened."""
    texts = pl.Series(key, [text], TEXT)
    kinds = (dtype, *([FLOAT] if dtype.is_numeric() else [DATE, TIMESTAMP] if dtype.is_temporal() else []))
    values = (from_text(texts, kind) for kind in kinds if kind != EMPTY)
    return next((each for each in values if each.null_count() == texts.null_count()), texts)


def save_like(like: Path, rows: pl.LazyFrame, path: Path) -> Path:
    metadata = {key: value for key, value in pl.read_parquet_metadata(like).items() if key == METADATA_KEY}
    rows.sink_parquet(path, metadata=metadata)
    return path


def scan(file: Path) -> pl.LazyFrame:
    """Return a Parquet file's own columns, as `read` gives them."""
    assert PARQUET.open
    return PARQUET.open(file.name, [DiskFile(file.name, file, keep_open=False)], ReadOptions()).scan()
