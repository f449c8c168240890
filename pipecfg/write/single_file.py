"""Makes the new content of a single file or a workbook, and the commit token that shows if an append took place."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import polars as pl
from xxhash import xxh3_128

from pipecfg.column import TEXT, Columns
from pipecfg.errors import DataError, UsageError
from pipecfg.formats.archives import compress, unpack
from pipecfg.formats.options import Layout, WriteOptions
from pipecfg.formats.registry import EXCEL, Format, format_of
from pipecfg.protocols import StrategyContext
from pipecfg.storage.files import DiskFile
from pipecfg.storage.locations import LoopItem
from pipecfg.tables.table import LazyTable
from pipecfg.write.change import Change, effect_of, exists_error, plan_change
from pipecfg.write.description import NoTable, TargetTable, conform
from pipecfg.write.parts import scan_spools
from pipecfg.write.stored_files import FileReader, FileTable, scan_parquet
from pipecfg.write.targets import LocalTarget
from pipecfg.write.tasks import StoredFile, Workspace

LaidOut = tuple[LazyTable, Callable[[Columns], Layout]]  # a sheet's table, and its layout once the columns are certain


class NewFile(NamedTuple):
    file: StoredFile
    token_value: str
    marked: int  # formulas


@dataclass(frozen=True)
class SingleFile:
    """The tasks that write one file. Each is given the file's rows in another form."""

    label: str
    name: str  # without the suffix of its compression
    compression: str | None
    format: Format
    options: WriteOptions
    columns: Columns
    old: StoredFile  # which need not exist
    uses_commit_token: bool
    has_readings: bool = True  # in `columns`; they do not reach a worker

    def from_plain(self, plain: Path, space: Workspace, old: Path | None = None, marked: int = 0) -> NewFile:
        """Compress and keep the finished file."""
        token_value = _file_token_value(old, plain) if self.uses_commit_token else ""
        if self.compression:
            compress(plain, stored := space.new_path(), self.compression)
        return NewFile(space.keep(stored if self.compression else plain), token_value, marked)

    def from_parts(self, parts: Sequence[StoredFile], space: Workspace) -> NewFile:
        """Join files of the same format."""
        assert self.format.merge
        plain, options = space.new_path(self.name), replace(self.options, marked=[])
        self.format.write_file(pl.LazyFrame(schema=dict(self.columns)), plain, options)
        if parts:
            self.format.merge(list(map(space.fetch, parts)), plain)
        return self.from_plain(plain, space, marked=sum(options.marked))

    def from_spools(self, spools: Sequence[StoredFile], space: Workspace) -> NewFile | None:
        """Write the rows, with the old ones that stay. Return None if that would change nothing."""
        plain, options = space.new_path(self.name), replace(self.options, marked=[])
        rows = scan_spools(space, spools) if spools else pl.LazyFrame(schema=dict(self.columns))
        if not effect_of(options).keeps_rows:
            self.format.write_file(rows, plain, options, old := space.find(self.old))
        elif not ((old := self.existing(space)) and old.stat().st_size):
            self.format.write_file(plan_change(rows, NoTable(self.label), options).insert, plain, options, old)
        elif not self._apply(self._plan(rows, old, space), old, plain, options):
            return None
        return self.from_plain(plain, space, old, sum(options.marked))

    def shows(self, token_value: str, space: Workspace) -> bool | None:
        return _file_shows(token_value, self.existing(space))

    def existing(self, space: Workspace) -> Path | None:
        """Return the file that is there, unpacked."""
        if (old := space.find(self.old)) is None or not (self.compression and old.stat().st_size):
            return old
        members = unpack(DiskFile(self.label, old, keep_open=False))
        if len(members) != 1:
            raise DataError(f"cannot append to {self.label}, which holds {len(members)} files")
        plain = space.new_path(self.name)
        with members[0].open() as source, plain.open("wb") as copy:
            shutil.copyfileobj(source, copy, 8 << 20)
        return plain

    @property
    def _reader(self) -> FileReader:
        return FileReader(self.label, self.format, self.options, in_folder=False)

    def _plan(self, rows: pl.LazyFrame, old: Path, space: Workspace) -> Change:
        table = FileTable(self._reader, [((), old)], lambda task, files: [task(space, files[0])], self.columns)
        self._check_header(table)
        change = plan_change(rows, table, self.options, self.columns)
        for name, source in () if self.has_readings else change.columns.sources.items():
            if source and self.columns.get(source, TEXT).is_float() and change.columns.after[name].dtype == TEXT:
                raise DataError(f"'{name}' is float, but text in {self.label}; cast it, as it may be a respelt code")
        return change

    def _check_header(self, table: TargetTable) -> None:
        """Refuse a CSV file that has none of the rows' columns. It has another separator, or is another table."""
        header, own = list(table.columns or ()), {name.casefold() for name in self.columns}
        if own and not (table.has_types or table.takes_any_column) and own.isdisjoint(map(str.casefold, header)):
            raise DataError(
                f"cannot add rows to {self.label}: its first line has no column '{next(iter(self.columns))}' "
                f"(it has: {', '.join(map(repr, header))}); rename the columns, or set `separator`"
            )

    def _apply(self, change: Change, old: Path, output: Path, options: WriteOptions) -> bool:
        """Write the old rows that stay, and then the new ones. Return False if that would change nothing."""
        rest, new_rows = output.with_name(f"{self.name}.rest"), change.new_rows
        if change.delete and self._reader.remove(old, rest, change.delete).any():
            old = rest
        elif not new_rows:
            return False
        if self.format.append:
            shutil.copyfile(old, output)
            for rows in new_rows:
                self.format.append(rows, output, options)
        else:
            all_rows = (conform(self.label, rows, change.columns.types) for rows in (scan_parquet(old), *new_rows))
            self.format.write_file(pl.concat(all_rows), output, options)
        return True


def check_sheets(location: str, sheets: Mapping[str, LaidOut], options: WriteOptions) -> None:
    """Refuse what does not go with a whole workbook."""
    from pipecfg.formats.excel.sheet import check_columns
    from pipecfg.formats.excel.writer import check_target

    if format_of(location, options.format) is not EXCEL:
        raise UsageError(f"`sheets` needs a workbook, such as an .xlsx file, not '{location}'", location)
    if "://" in location:
        raise UsageError("`sheets` writes a local file, not a URL", "sheets")
    for name in ("sheet", "separator", "decimal", "encoding", "partition_by", "formulas"):
        if getattr(options, name):
            raise UsageError(f"`{name}` does not go with `sheets`", name)
    if (effect := effect_of(options)).keeps_rows and not effect.by_condition:
        raise UsageError("`sheets` writes a whole workbook, so `mode` is create or replace", options.mode)
    check_target(location, sheets)
    for table, _ in sheets.values():
        check_columns(table.columns)


def write_sheets(context: StrategyContext, location: str, sheets: Mapping[str, LaidOut], options: WriteOptions) -> None:
    """Write a whole workbook now, from a table and a layout for each sheet's name."""
    from pipecfg.formats.excel.sheet import Sheet
    from pipecfg.formats.excel.writer import save_sheets

    check_sheets(location, sheets, options)
    if context.checking:
        return
    for table, _ in sheets.values():
        table.schedule(None)
    context.pending.flush()
    frames = {name: table.collect() for name, (table, _) in sheets.items()}
    laid_out = [Sheet(name, frames[name], layout(frames[name].schema)) for name, (_, layout) in sheets.items()]
    place = LocalTarget(location, context.path(location))
    stage = place.stage(as_folder=False)
    try:
        save_sheets(laid_out, stage.path)
        LoopItem().claim((place.identity, None), location)
        with place.lock(stage):
            if effect_of(options).must_be_new and place.exists():
                raise exists_error(location)
            place.put_file(stage)
    except OSError as error:
        raise DataError(f"cannot write {location}: {error.strerror or error}") from error
    finally:
        stage.remove()
    context.wrote(location, sum(frame.height for frame in frames.values()))


def _file_token_value(old: Path | None, new: Path) -> str:
    """Return a commit token's value, which shows that a file's text has gone from `old` to `new`."""
    return json.dumps({"old": old and _head(old), "new": _head(new)})


def _file_shows(token_value: str, now: Path | None) -> bool | None:
    """Return whether the file has had the append, whatever was appended after it; None if it has been replaced."""
    old, new = json.loads(token_value)["old"], json.loads(token_value)["new"]
    if now and _head(now, new[0]) == new:
        return True
    return False if old is None or (now and _head(now, old[0]) == old) else None


def folder_token_value(name: str, part: Path) -> str:
    """Return a commit token's value, which shows that a folder has gained this part, and so any others."""
    return json.dumps({"part": name, "new": _head(part)})


def part_named(token_value: str) -> str:
    return str(json.loads(token_value)["part"])


def folder_shows(token_value: str, part: Path | None) -> bool | None:
    """Return whether the folder, which has this under the part's name, has had the append; None if it is another."""
    if part is None:
        return False
    return True if _head(part) == json.loads(token_value)["new"] else None


def _head(path: Path, size: int | None = None) -> list[object]:
    """Return the number and the digest of a file's first bytes, or of all."""
    digest, count = xxh3_128(), 0
    with path.open("rb") as stream:
        while chunk := stream.read(8 << 20 if size is None else min(8 << 20, size - count)):
            digest.update(chunk)
            count += len(chunk)
    return [count, digest.hexdigest()]
