"""Works out what each `mode` keeps of a folder."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path, PurePath
from typing import NamedTuple

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.atomic.changes import (
    conform,
    merged_columns,
    without_markers,
)
from pipecfg.io.atomic.old_files import Partition, RowRemover, save_like, scan
from pipecfg.io.atomic.parts import GetRemoval
from pipecfg.io.atomic.targets import WriteTarget
from pipecfg.io.atomic.workers import StoredFile, Workers, Workspace
from pipecfg.io.discovery import values_in
from pipecfg.io.formats.base import Format
from pipecfg.io.formats.partition_keys import from_text, to_text
from pipecfg.io.formats.registry import PARQUET, format_by_suffix
from pipecfg.io.formats.widening import has_wide_integers
from pipecfg.io.read import ReadOptions, open_files
from pipecfg.io.write_options import WriteOptions
from pipecfg.tables.columns import TEXT, Columns


class FolderChange(NamedTuple):
    new: dict[str, StoredFile]  # by their relative names in the folder
    kept: set[str]  # the files that stay as they are; all others go


class FolderMerge:
    """Fits the files that were `made`, by their paths in a new folder, to those that the target has."""

    def __init__(
        self,
        target: WriteTarget,
        workers: Workers,
        made: Mapping[Path, StoredFile],
        format: Format,
        options: WriteOptions,
        columns: Columns,
    ) -> None:
        self._target, self._workers, self._format, self._options = target, workers, format, options
        self._made, self._columns = dict(made), columns
        self._new: dict[Partition, list[Path]] = {}
        self._old: dict[Partition, list[PurePath]] = {}
        for path in sorted(made):
            self._new.setdefault(tuple(values_in(path.parent.parts).items()), []).append(path)

    def change(
        self, existing: Sequence[PurePath], has_rows: bool, removal: GetRemoval | None, tag: str
    ) -> FolderChange:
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
            return FolderChange({path.as_posix(): file for path, file in sorted(self._made.items())}, set())
        unchanged = FolderChange({}, {path.as_posix() for path in existing})
        if self._old and not (has_rows or removal):
            return unchanged
        if keys and () in self._old and all(self._workers.map(_is_empty, list(map(self._file, self._old[()])))):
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
        for partition, paths in self._new.items():
            folder = self._old.get(partition, paths)[0].parent
            for name, path in zip(_next_names(kept.get(partition, []), len(paths), tag), paths, strict=True):
                change.new[(folder / f"{name}{path.suffix}").as_posix()] = self._made[path]
        return change

    def replaced(self) -> dict[Partition, str]:
        """Return the partitions that have rows, each with its folder."""
        return {each: paths[0].parent.as_posix() for each, paths in self._new.items() if each}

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

    def _file(self, path: PurePath) -> StoredFile:
        return self._target.file(path.as_posix())

    def _conform(self, change: FolderChange, sample: PurePath) -> None:
        """Give all files the same columns, since other readers take them to be alike."""
        keys, label, made = self._options.partition_by, self._target.label, self._made
        old, stored = self._workers.map(_columns_of, [self._file(sample), made[min(made)]])
        before = {name: dtype for name, dtype in old.items() if name not in keys}
        own = without_markers(pl.LazyFrame(schema=stored), list(old), self._options).collect_schema()
        values = {name: dtype for name, dtype in own.items() if name not in keys}
        fit = _Fit(label, before, merged_columns(label, values, before, self._options), self._options)
        if not fit.is_met_by(stored) or any(map(has_wide_integers, self._columns.values())):  # whose values tell a type
            self._made = dict(zip(made, self._workers.map(fit.new_file, list(made.values())), strict=True))
        if fit.after != before and self._options.new_columns == "add":
            files = change.new | {name: self._target.file(name) for name in sorted(change.kept)}
            change.new.update(zip(files, self._workers.map(fit.old_file, list(files.items())), strict=True))
            change.kept.clear()

    def _remove(self, change: FolderChange, removal: GetRemoval) -> bool:
        """Replace each old file that loses rows by one with its other rows. Return whether there is any."""
        count, remover = len(change.kept), RowRemover(self._target.label, self._format, self._options, removal)
        files = {path: (partition, self._file(path)) for partition, paths in self._old.items() for path in paths}
        for path, rest in zip(files, self._workers.map(remover.rest_of, list(files.values())), strict=True):
            if rest != self._file(path):
                change.kept.remove(path.as_posix())
                if rest:
                    change.new[path.as_posix()] = rest
        return len(change.kept) < count


@dataclass(frozen=True)
class _Fit:
    """The tasks that give a folder's Parquet files the same columns."""

    label: str
    before: dict[str, pl.DataType]  # the folder's columns, without its keys
    after: dict[str, pl.DataType]
    options: WriteOptions

    def is_met_by(self, stored: Columns) -> bool:
        return self.after == self.before and list(self._wanted(stored).items()) == list(stored.items())

    def new_file(self, space: Workspace, file: StoredFile) -> StoredFile:
        rows = scan(path := space.fetch(file))
        return file if self.is_met_by(rows.collect_schema()) else self._rewrite(space, path, rows)

    def old_file(self, space: Workspace, named: tuple[str, StoredFile]) -> StoredFile:
        rows = scan(path := space.fetch(named[1]))
        own = {name: dtype for name, dtype in rows.collect_schema().items() if name not in self.options.partition_by}
        if merged_columns(named[0], own, self.after, replace(self.options, mode="append")) != self.after:
            raise DataError(f"the files of {self.label} differ in their columns; use `mode: replace`")
        return self._rewrite(space, path, rows)

    def _wanted(self, stored: Columns) -> dict[str, pl.DataType]:
        return self.after | {name: dtype for name, dtype in stored.items() if name in self.options.partition_by}

    def _rewrite(self, space: Workspace, like: Path, rows: pl.LazyFrame) -> StoredFile:
        return space.keep(save_like(like, conform(rows, self._wanted(rows.collect_schema())), space.new_path()))


def lost_partitions_error(label: str, lost: Sequence[str]) -> DataError:
    more = f" and {len(lost) - 3:,} more" if len(lost) > 3 else ""
    return DataError(
        f"{label} has partitions for which the table has no rows: {', '.join(lost[:3])}{more}. "
        "Set `mode: replace_partitions` to keep them, or `mode: replace` to delete them"
    )


def exists_error(label: str) -> DataError:
    return DataError(f"{label} exists already, and `mode` is create; set another `mode` to change it")


def _columns_of(space: Workspace, file: StoredFile) -> dict[str, pl.DataType]:
    return dict(scan(space.fetch(file)).collect_schema())


def _is_empty(space: Workspace, stored: StoredFile) -> bool:
    file = space.fetch(stored)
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
