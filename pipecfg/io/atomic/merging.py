"""Works out what each `mode` keeps of a folder, and of the files that lose rows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from uuid import uuid4

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.atomic.changes import (
    Removal,
    conform,
    has_match,
    is_empty,
    markers,
    merged_columns,
    only,
    without_markers,
)
from pipecfg.io.atomic.targets import WriteTarget
from pipecfg.io.discovery import values_in
from pipecfg.io.files import DiskFile
from pipecfg.io.formats.base import Format
from pipecfg.io.formats.partition_keys import METADATA_KEY, from_text, to_text
from pipecfg.io.formats.registry import PARQUET, format_by_suffix
from pipecfg.io.read import ReadOptions, open_files
from pipecfg.io.scan_cancellation import stop_readers_on_exit
from pipecfg.io.write_options import WriteOptions
from pipecfg.tables.columns import DATE, EMPTY, FLOAT, TEXT, TIMESTAMP, Columns
from pipecfg.tables.source_sink import SchemaChanged

Partition = tuple[tuple[str, str | None], ...]  # its keys and values; the top folder has none


class FolderChange(NamedTuple):
    new: dict[str, Path]  # local files, by their relative names in the folder
    kept: set[str]  # the files that stay as they are; all others go


class FolderMerge:
    """Fits the partitions that were written into `made` to those that the target has."""

    def __init__(
        self, target: WriteTarget, made: Path, format: Format, options: WriteOptions, columns: Columns
    ) -> None:
        self._target, self._scratch, self._format, self._options = target, made.parent, format, options
        self._columns = columns
        self._new: dict[Partition, list[Path]] = {}
        self._old: dict[Partition, list[PurePath]] = {}
        for file in sorted(path for path in made.rglob("*") if path.is_file()):
            self._new.setdefault(tuple(values_in(file.relative_to(made).parent.parts).items()), []).append(file)
        self._made = made

    def change(self, existing: Sequence[PurePath], removal: Removal | None, tag: str = "") -> FolderChange:
        """Return the change to a folder that has these files. `tag` goes into the names of the new ones."""
        label, mode, keys = self._target.label, self._options.mode, self._options.partition_by
        for path in existing:
            if format_by_suffix(path.name):
                self._old.setdefault(self._partition_of(path), []).append(path)
        if mode == "create" and self._old:
            raise exists_error(label)
        if mode is None and (lost := [each for each in self._old if each and each not in self._new]):
            raise lost_partitions_error(label, [self._old[each][0].parent.as_posix() for each in lost])
        if (mode in (None, "create", "replace") and not removal) or not (self._old or tag):
            return FolderChange({self._name(file): file for files in self._new.values() for file in files}, set())
        unchanged = FolderChange({}, {path.as_posix() for path in existing})
        has_rows = not (() in self._new and (keys or all(map(_is_empty, self._new[()]))))
        if self._old and not (has_rows or removal):
            return unchanged
        if keys and () in self._old and all(_is_empty(self._fetch(path)) for path in self._old[()]):
            del self._old[()]
        self._check_layout()
        replaced = self._new if mode == "replace_partitions" else {}
        kept = {partition: paths for partition, paths in self._old.items() if partition not in replaced}
        change = FolderChange({}, {path.as_posix() for paths in kept.values() for path in paths})
        if removal and not self._remove(change, removal) and not has_rows and self._old:
            return unchanged
        if not has_rows and (change.new or change.kept):
            return change
        if self._format is PARQUET and kept and has_rows:
            self._conform(change, next(reversed(kept.values()))[-1])
        for partition, files in self._new.items():
            folder = self._old[partition][0].parent if partition in self._old else PurePath(self._name(files[0])).parent
            for name, file in zip(_next_names(kept.get(partition, []), len(files), tag), files, strict=True):
                change.new[(folder / f"{name}{file.suffix}").as_posix()] = file
        return change

    def replaced(self) -> dict[Partition, str]:
        """Return the partitions that have rows, each with its folder."""
        return {each: PurePath(self._name(files[0])).parent.as_posix() for each, files in self._new.items() if each}

    def _name(self, file: Path) -> str:
        return file.relative_to(self._made).as_posix()

    def _partition_of(self, path: PurePath) -> Partition:
        """Return a file's partition as this table spells it, so that `n=1` is found for the float 1.0."""
        found = values_in(path.parent.parts)
        if tuple(found.items()) in self._new:
            return tuple(found.items())
        for key, text in found.items():
            dtype = self._columns.get(key, TEXT)
            if text and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", text) and dtype.is_numeric():
                spelled = [dict(each).get(key) for each in self._new]
                found[key] = next((each for each in spelled if each and Decimal(each) == Decimal(text)), text)
            elif text and isinstance(dtype, pl.Datetime):
                moment = from_text(pl.Series([text]), dtype)
                found[key] = pl.select(to_text(pl.lit(moment), dtype)).item() or text
        return tuple(found.items())

    def _check_layout(self) -> None:
        for partition, paths in self._old.items():
            other_format = next((path for path in paths if format_by_suffix(path.name) != self._format), None)
            if other_format or tuple(key for key, _ in partition) != self._options.partition_by:
                raise DataError(
                    f"{self._target.label} holds '{(other_format or paths[0]).as_posix()}', which was written with "
                    f"another `{'format' if other_format else 'partition_by'}`; use the same, or `mode: replace`"
                )

    def _fetch(self, path: PurePath) -> Path:
        file = self._target.existing_file(self._scratch, path.as_posix())
        if file is None:
            raise DataError(f"{self._target.label} has changed while it was being written; run the pipeline again")
        return file

    def _conform(self, change: FolderChange, sample: PurePath) -> None:
        """Give all files the same columns, since other readers take them to be alike."""
        keys, old = self._options.partition_by, scan(self._fetch(sample)).collect_schema()
        before = {name: dtype for name, dtype in old.items() if name not in keys}
        new_files = [file for files in self._new.values() for file in files]
        own = without_markers(scan(new_files[0]), list(old), self._options).collect_schema()
        values = {name: dtype for name, dtype in own.items() if name not in keys}
        after = merged_columns(self._target.label, values, before, self._options)

        def fitted(file: Path) -> Path:
            stored = (rows := scan(file)).collect_schema()
            wanted = after | {name: dtype for name, dtype in stored.items() if name in keys}
            is_alike = after == before and list(wanted.items()) == list(stored.items())
            return file if is_alike else self._rewrite(file, conform(rows, wanted))

        for file in new_files:
            fitted(file).replace(file)
        if after != before and self._options.new_columns == "add":
            for name in [*change.new, *sorted(change.kept)]:
                file = change.new.get(name) or self._fetch(PurePath(name))
                own_columns = {name: dtype for name, dtype in scan(file).collect_schema().items() if name not in keys}
                if merged_columns(name, own_columns, after, replace(self._options, mode="append")) != after:
                    raise DataError(f"the files of {self._target.label} differ in their columns; use `mode: replace`")
                change.new[name] = fitted(file)
                change.kept.discard(name)

    def _remove(self, change: FolderChange, removal: Removal) -> bool:
        """Replace each old file that loses rows by one with its other rows. Return whether there is any."""
        label, count = self._target.label, len(change.kept)
        in_folders = [key for key in self._options.partition_by if key in removal.columns]
        for partition, paths in self._old.items():
            values = pl.DataFrame([_value(key, dict(partition)[key], removal.columns[key]) for key in in_folders])
            if in_folders and len(in_folders) == len(removal.columns):  # so no file has to be read
                if removal.mask(label, values).item():
                    change.kept.difference_update(path.as_posix() for path in paths)
                continue
            if in_folders and removal.keys is not None:
                wanted = only(removal.keys.lazy(), in_folders).collect()
                if not has_match(label, values, wanted).item():
                    continue
            for path in paths:
                rest = self._scratch / f"{uuid4().hex}{path.suffix}"
                goes = remove_rows(label, self._format, self._fetch(path), rest, self._options, removal, values)
                if goes.any():
                    change.kept.remove(path.as_posix())
                    if not goes.all():
                        change.new[path.as_posix()] = rest
        return len(change.kept) < count

    def _rewrite(self, like: Path, rows: pl.LazyFrame) -> Path:
        return _save_like(like, rows, self._scratch / f"{uuid4().hex}.parquet")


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
    rows = scan(old) if format is PARQUET else _scan_text(label, format, old, options, removal.columns)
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
            _save_like(old, rows.filter(pl.lit(~goes)), rest)
    return goes


def without_text_markers(
    label: str, format: Format, files: Iterable[Path], rows: pl.LazyFrame, options: WriteOptions
) -> pl.LazyFrame:
    """As `without_markers`, for a target that has these text files. One without any takes all columns."""
    wanted, found = markers(rows.collect_schema(), options), set[str]()
    for file in files if wanted else ():
        found.update(_scan_text(label, format, file, options, wanted).collect_schema())
        if found.issuperset(wanted):
            break
    return without_markers(rows, list(found), options) if found else rows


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


def _save_like(like: Path, rows: pl.LazyFrame, path: Path) -> Path:
    metadata = {key: value for key, value in pl.read_parquet_metadata(like).items() if key == METADATA_KEY}
    rows.sink_parquet(path, metadata=metadata)
    return path


def lost_partitions_error(label: str, lost: Sequence[str]) -> DataError:
    more = f" and {len(lost) - 3:,} more" if len(lost) > 3 else ""
    return DataError(
        f"{label} has partitions for which the table has no rows: {', '.join(lost[:3])}{more}. "
        "Set `mode: replace_partitions` to keep them, or `mode: replace` to delete them"
    )


def exists_error(label: str) -> DataError:
    return DataError(f"{label} exists already, and `mode` is create; set another `mode` to change it")


def scan(file: Path) -> pl.LazyFrame:
    """Return a Parquet file's own columns, as `read` gives them."""
    assert PARQUET.open
    return PARQUET.open(file.name, [DiskFile(file.name, file, keep_open=False)], ReadOptions()).scan()


def _is_empty(file: Path) -> bool:
    if not file.stat().st_size:
        return True
    return open_files(file.name, file.parent, ReadOptions()).scan().head(1).collect().is_empty()


def _next_names(taken: Sequence[PurePath], count: int, tag: str = "") -> list[str]:
    """Return names for more parts, which sort after those of earlier writes.

    >>> _next_names([], 1), _next_names([PurePath("part-0.csv")], 1), _next_names([PurePath("part-a00000001.csv")], 1)
    (['part-0'], ['part-a00000001'], ['part-a00000002'])
    """
    if not (taken or tag):
        return [f"part-{number:0{len(str(count))}}" for number in range(count)]
    last = max((int(found[1]) for path in taken if (found := re.match(r"part-a(\d+)[.-]", path.name))), default=0)
    return [f"part-a{last + number:08}{tag and '-'}{tag}" for number in range(1, count + 1)]
