"""Works out what each `mode` keeps of a folder, and which rows of a Parquet file an upsert keeps."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path, PurePath
from typing import NamedTuple
from uuid import uuid4

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.atomic.targets import WriteTarget
from pipecfg.io.discovery import values_in
from pipecfg.io.files import DiskFile
from pipecfg.io.formats.base import Format
from pipecfg.io.formats.partition_keys import METADATA_KEY, from_text, to_text
from pipecfg.io.formats.registry import PARQUET, format_by_suffix
from pipecfg.io.formats.widening import usual_type, widened
from pipecfg.io.read import ReadOptions, open_files
from pipecfg.io.write_options import WriteOptions
from pipecfg.tables.columns import EMPTY, TEXT, Columns, common_type, type_name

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

    def change(self, existing: Sequence[PurePath], new_keys: pl.DataFrame | None) -> FolderChange:
        """Return the change to a folder that has these files. `new_keys` are those of an upsert."""
        label, mode = self._target.label, self._options.mode
        for path in existing:
            if format_by_suffix(path.name):
                self._old.setdefault(self._partition_of(path), []).append(path)
        if mode == "create" and self._old:
            raise exists_error(label)
        if mode is None:
            self._refuse_deleting()
        if mode in (None, "create", "replace") or not self._old:
            return FolderChange({self._name(file): file for files in self._new.values() for file in files}, set())
        if () in self._new and (self._options.partition_by or all(map(_is_empty, self._new[()]))):  # no rows
            return FolderChange({}, {path.as_posix() for path in existing})
        if (
            self._options.partition_by
            and () in self._old
            and all(_is_empty(self._fetch(path)) for path in self._old[()])
        ):
            del self._old[()]
        self._check_layout()
        replaced = self._new if mode == "replace_partitions" else {}
        kept = {partition: paths for partition, paths in self._old.items() if partition not in replaced}
        if self._format is PARQUET and kept:
            self._conform(next(reversed(kept.values()))[-1])
        change = FolderChange({}, {path.as_posix() for paths in kept.values() for path in paths})
        if new_keys is not None:
            self._remove_matches(change, new_keys)
        for partition, files in self._new.items():
            folder = self._old[partition][0].parent if partition in self._old else PurePath(self._name(files[0])).parent
            for name, file in zip(_next_names(kept.get(partition, []), len(files)), files, strict=True):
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

    def _refuse_deleting(self) -> None:
        if lost := [paths[0].parent.as_posix() for each, paths in self._old.items() if each and each not in self._new]:
            more = f" and {len(lost) - 3:,} more" if len(lost) > 3 else ""
            raise DataError(
                f"{self._target.label} has partitions for which the table has no rows: {', '.join(lost[:3])}{more}. "
                "Set `mode: replace_partitions` to keep them, or `mode: replace` to delete them"
            )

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

    def _conform(self, sample: PurePath) -> None:
        """Give the new files the columns of an old one, since other readers take all files to be alike."""
        keys, old = self._options.partition_by, scan(self._fetch(sample)).collect_schema()
        for file in (file for files in self._new.values() for file in files):
            rows = scan(file)
            own = rows.collect_schema()
            wanted = {name: dtype for name, dtype in old.items() if name not in keys}
            wanted |= {name: dtype for name, dtype in own.items() if name in keys}
            if list(wanted.items()) == list(own.items()):
                return
            self._rewrite(file, conform(self._target.label, rows, wanted, self._options)).replace(file)

    def _remove_matches(self, change: FolderChange, new_keys: pl.DataFrame) -> None:
        """Replace each old file that has one of these keys by one with its other rows."""
        in_folders = [key for key in self._options.partition_by if key in self._options.key]
        wanted = {tuple(dict(partition)[key] for key in in_folders) for partition in self._new}
        for partition, paths in self._old.items():
            if tuple(dict(partition)[key] for key in in_folders) not in wanted:
                continue
            keys = new_keys
            for key in in_folders:
                keys = keys.filter(to_text(pl.nth(keys.columns.index(key)), keys.schema[key]) == dict(partition)[key])
            keys = keys.select(pl.nth(place) for place, name in enumerate(keys.columns) if name not in in_folders)
            for path in paths:
                rows = scan(file := self._fetch(path))
                others = without_matches(self._target.label, rows, keys) if keys.width else rows.clear()
                if (left := _height(others)) < _height(rows):
                    change.kept.remove(path.as_posix())
                    if left:
                        change.new[path.as_posix()] = self._rewrite(file, others)

    def _rewrite(self, like: Path, rows: pl.LazyFrame) -> Path:
        path = self._scratch / f"{uuid4().hex}.parquet"
        metadata = {key: value for key, value in pl.read_parquet_metadata(like).items() if key == METADATA_KEY}
        rows.sink_parquet(path, metadata=metadata)
        return path


def exists_error(label: str) -> DataError:
    return DataError(f"{label} exists already, and `mode` is create; set another `mode` to change it")


def scan(file: Path) -> pl.LazyFrame:
    """Return a Parquet file's own columns, as `read` gives them."""
    assert PARQUET.open
    return PARQUET.open(file.name, [DiskFile(file.name, file, keep_open=False)], ReadOptions()).scan()


def conform(label: str, rows: pl.LazyFrame, old: Mapping[str, pl.DataType], options: WriteOptions) -> pl.LazyFrame:
    """Return the rows with the target's columns and types, if no value changes by that."""
    own = rows.collect_schema()
    for name in (name for name in own if name not in old):
        raise DataError(f"{label} has no column '{name}'; drop it, or write all rows anew with `mode: replace`")
    columns = []
    for name, dtype in old.items():
        if name not in own and options.mode == "upsert":
            raise DataError(f"{label} has a column '{name}' that the table lacks; an upsert replaces whole rows")
        new = own.get(name, EMPTY)
        if dtype != EMPTY and common_type(dtype, usual_type(new)) != dtype:
            raise DataError(
                f"'{name}' is {type_name(new)}, but {type_name(dtype)} in {label}; "
                "cast it, or write all rows anew with `mode: replace`"
            )
        values = pl.nth(own.names().index(name)) if name in own else pl.lit(None)
        columns.append(widened(values, new, new if dtype == EMPTY else dtype, f"column '{name}'").alias(name))
    return rows.select(columns)


def keys_of(rows: pl.LazyFrame, key: Sequence[str]) -> pl.DataFrame:
    """Return the keys of an upsert's rows. Raise unless each row has one of its own."""
    names = rows.collect_schema().names()
    keys = rows.select(pl.nth(names.index(name)) for name in key).collect()
    for column in keys:
        if column.has_nulls():
            raise DataError(f"the key '{column.name}' is null in some rows, so an upsert cannot match them")
    if (repeated := keys.filter(keys.is_duplicated())).height:
        shown = ", ".join(f"{name} = {value}" for name, value in repeated.row(0, named=True).items())
        raise DataError(f"the key is repeated ({shown}), so an upsert cannot tell which row to keep")
    return keys


def without_matches(label: str, old: pl.LazyFrame, keys: pl.DataFrame) -> pl.LazyFrame:
    """Return the old rows that have none of these keys."""
    schema, left, right = old.collect_schema(), [], []
    for place, (name, dtype) in enumerate(keys.schema.items()):
        if name not in schema or (common := common_type(schema[name], usual_type(dtype))) is None:
            raise DataError(f"{label} has no column '{name}' that is {type_name(dtype)}, as the key is")
        left.append(widened(pl.nth(schema.names().index(name)), schema[name], common, f"{label}: the key '{name}'"))
        right.append(widened(pl.nth(place), dtype, common, f"the key '{name}'"))
    return old.join(keys.lazy(), left_on=left, right_on=right, how="anti", maintain_order="left")


def _is_empty(file: Path) -> bool:
    if not file.stat().st_size:
        return True
    return open_files(file.name, file.parent, ReadOptions()).scan().head(1).collect().is_empty()


def _height(rows: pl.LazyFrame) -> int:
    return int(rows.select(pl.len()).collect().item())


def _next_names(taken: Sequence[PurePath], count: int) -> list[str]:
    """Return names for more parts, which sort after those of earlier writes.

    >>> _next_names([], 1), _next_names([PurePath("part-0.csv")], 1), _next_names([PurePath("part-a00000001.csv")], 1)
    (['part-0'], ['part-a00000001'], ['part-a00000002'])
    """
    if not taken:
        return [f"part-{number:0{len(str(count))}}" for number in range(count)]
    last = max((int(found[1]) for path in taken if (found := re.match(r"part-a(\d+)\.", path.name))), default=0)
    return [f"part-a{last + number:08}" for number in range(1, count + 1)]
