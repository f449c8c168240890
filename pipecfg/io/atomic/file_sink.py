"""Writes a table to a file or to a folder of partitions, all or nothing."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from urllib.parse import unquote

import polars as pl

from pipecfg.errors import DataError, UsageError
from pipecfg.io.archives import compress, unpack
from pipecfg.io.atomic import changes, merging, partitions, proofs
from pipecfg.io.atomic.parts import Part, PartWriter
from pipecfg.io.atomic.staging import StagingFolder, copy_permissions
from pipecfg.io.atomic.targets import LocalTarget, RemoteTarget, WriteTarget
from pipecfg.io.files import DiskFile
from pipecfg.io.formats.base import Format
from pipecfg.io.formats.registry import (
    COMPRESSIONS,
    DEFAULT_FOLDER_FORMAT,
    DELTA,
    PARQUET,
    STANDARD_FORMATS,
    format_by_suffix,
    format_of,
)
from pipecfg.io.locations import Location, is_url, is_web
from pipecfg.io.loop_writes import LoopItem
from pipecfg.io.table_folders import is_table_folder
from pipecfg.io.urls import RemotePath
from pipecfg.io.write_options import WriteOptions
from pipecfg.protocols import Receipt, current_step
from pipecfg.tables.columns import Columns
from pipecfg.tables.source_sink import Sink
from pipecfg.text import counting


class TableFormats(dict[str, Format]):
    """The formats of the tables that a run writes, by their locations. Such a table may not exist yet."""


def sink_for(location: Location, options: WriteOptions, tables: TableFormats, *, checking: bool) -> Sink | None:
    """Return the sink for a file, a folder, or a table of a format such as Delta Lake.

    A check asks no store, so it gets None for a URL that can only be such a table.
    """
    place = location.identity.rstrip("/")
    format = format_of(str(location), options.format) if options.format else tables.get(place)
    if format is None and location.is_local:
        format = DELTA if is_table_folder(location, DELTA, None) else None
    elif format is None and not is_web(location.text):
        remote = RemotePath(location.text, options.storage)
        if not checking:
            format = DELTA if is_table_folder(location, DELTA, remote) else None
        elif not (format_by_suffix(str(location)) or options.partition_by or location.text.endswith("/")):
            return None
    if format and format.table_sink:
        tables[place] = format
        return format.table_sink(location, options)
    return FileSink(location.text, location.folder, options)


class FileSink(Sink):
    def __init__(self, location: str, folder: Path, options: WriteOptions) -> None:
        self._target = _target(location, folder, options)
        self.label, self._keys = self._target.label, options.partition_by
        self._is_folder = bool(self._keys) or location.endswith("/")
        name = PurePath(self._target.name)
        self._compression = name.suffix.lower() if name.suffix.lower() in COMPRESSIONS else None
        self._uncompressed_name = name.stem if self._compression else name.name
        if options.format:
            format = format_of(self.label, options.format)
        else:
            by_suffix = format_by_suffix(name.name)
            format = by_suffix or (DEFAULT_FOLDER_FORMAT if self._is_folder else format_of(self.label))
        if not (format.sink or format.save or format.write):
            raise UsageError(f"the format '{format.name}' can only be read, not written", self.label)
        _check_options(format, options)
        if self._compression and (self._is_folder or not format.compression):
            what = "a partitioned folder" if self._is_folder else format.name
            raise UsageError(f"{what} cannot be written as {self._compression}; leave that suffix out", self.label)
        if self._is_folder and not format.partitions:
            others = ", ".join(sorted(each.name for each in STANDARD_FORMATS if each.partitions))
            raise UsageError(f"a folder is written as {others}, not as {format.name}; name a file", self.label)
        _check_mode(format, options, self._is_folder)
        self._format, self._item = format, LoopItem()
        self._options = format.check_write(self._uncompressed_name, options) if format.check_write else options
        self._adds_rows = options.mode in ("append", "upsert") or bool(options.where)  # so they wait for their turn
        self.gives_proof = options.mode == "append"
        self._stream = None if self._is_folder or self._adds_rows else format.sink
        self._joined = False  # from parts
        self._stage: StagingFolder | None = None

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        with self._explain_errors():
            self._prepare(rows.collect_schema())
            if self._stream:
                return self._stream(rows, self._output, self._options)
            return rows.sink_ipc(self._spool, lazy=True)

    def stage_parts(self, columns: Columns) -> PartWriter | None:
        """Return a writer for other processes, if they can write this output. Call `join` with their parts."""
        can_merge = self._is_folder or (self._format.merge and not self._adds_rows)
        if not (self._target.is_shared and can_merge) or self._options.key or self._options.where:
            return None
        with self._explain_errors():
            self._prepare(pl.Schema(columns))
        return PartWriter(self._scratch, self._format, self._options, dict(columns))

    def join(self, writer: PartWriter, parts: Sequence[Part]) -> None:
        """Put together the parts that the `stage_parts` writer has made."""
        with self._explain_errors():
            (writer.into_folder if self._is_folder else writer.into_file)(parts, self._output)
        self._options.marked[:] = [part.marked for part in parts]
        self._joined = True

    def _prepare(self, schema: pl.Schema) -> None:
        self._stage, self._joined = self._target.stage(as_folder=self._is_folder), False
        self._scratch = Path(tempfile.mkdtemp(dir=self._stage.folder))
        self._spool, self._columns = self._scratch / "spool", dict(schema)
        self._options.marked.clear()
        if self._is_folder and self._target.is_shared:  # so that new files inherit what they would in the folder
            copy_permissions(self._stage.target, self._scratch)
        # A link's name, not its target's, tells the format.
        self._output = self._scratch / "made" / self._uncompressed_name
        self._output.parent.mkdir()
        if self._is_folder:
            partitions.check_keys(schema, self._keys)
            partitions.check_replaceable(self.label, self._target.entries())

    def commit(self, staged: pl.DataFrame) -> None:
        assert self._stage
        with self._explain_errors():
            rows, removal = self._spooled(), None
            if not self._joined and changes.says_nothing(rows, self._options):
                return
            if self._options.key or self._options.where:
                rows, removal = changes.split_change(rows, self._options)
            if self._options.delete_when and self._format is not PARQUET:
                with self._target.turn(self._stage):
                    rows = merging.without_text_markers(
                        self.label, self._format, self._old_files(), rows, self._options
                    )
            if self._is_folder and not self._joined:
                self._write_partitions(rows)
            with self._target.turn(self._stage):
                if self._options.where:
                    changes.claim_rows(self._item, self._target.identity, self.label, rows, self._options.where)
                if self._is_folder:
                    self._commit_folder(self._stage, removal)
                else:
                    self._commit_file(self._stage, rows, removal)
        if (marked := sum(self._options.marked)) and (step := current_step.get()):
            step.log.warning(
                f"{self.label}: put a ' before {counting(marked, 'cell')} that a spreadsheet would run as a formula; "
                "`formulas: keep` writes them bare"
            )

    def was_committed(self, receipt: Receipt) -> bool | None:
        assert self._stage
        if not receipt.earlier_proof or self._stage.is_device:
            return None
        with self._explain_errors(), self._target.turn(self._stage):
            if self._is_folder:
                return proofs.folder_shows(receipt.earlier_proof, self._target, self._scratch, receipt.id)
            return proofs.file_shows(receipt.earlier_proof, self._existing())

    def _commit_folder(self, stage: StagingFolder, removal: changes.Removal | None) -> None:
        entries = list(self._target.entries())
        partitions.check_replaceable(self.label, entries)  # it may have changed meanwhile
        merge = merging.FolderMerge(self._target, self._output, self._format, self._options, self._columns)
        if self._options.mode == "replace_partitions":
            for partition, name in merge.replaced().items():
                advice = "use `mode: append`, or write once after the loop"
                self._item.claim((self._target.identity, partition), f"{name} in {self.label}", advice)
        elif not self._adds_rows:
            advice = "use `mode: replace_partitions` or `mode: append`, or write once after the loop"
            self._item.claim((self._target.identity, None), self.label, advice)
        existing = [path for path, is_folder in entries if not is_folder]
        change = merge.change(existing, removal, self.receipt.id if self.receipt and self.receipt.must_prove else "")
        if change.new or len(change.kept) < len(existing):
            if self.receipt:
                self.receipt.begin(proofs.folder_proof(*next(reversed(change.new.items()))))
            self._target.put_folder(stage, *change)

    def _commit_file(self, stage: StagingFolder, rows: pl.LazyFrame, removal: changes.Removal | None) -> None:
        sheet, old = self._options.sheet, None
        if not (self._adds_rows or stage.is_device):
            label = self.label if sheet is None else f"sheet '{sheet}' of {self.label}"
            advice = "put the item in its name, or write once after the loop"
            advice += ", or use `mode: append`" if self._format.append else ""
            self._item.claim((self._target.identity, sheet and sheet.lower()), label, advice)
        if self._options.mode == "create":
            self._refuse_existing()
        if not (self._stream or self._joined):
            old = self._existing() if self._adds_rows else self._target.existing_file(self._scratch)
            if not (old and self._adds_rows and old.stat().st_size):
                self._format.write_file(rows, self._output, self._options, old)
            elif not self._merge(old, rows, removal):
                return
        if self.receipt:
            self.receipt.begin(proofs.file_proof(old, self._output))
        if self._compression:
            compress(self._output, stage.path, self._compression)
        else:
            self._output.rename(stage.path)
        self._target.put_file(stage)

    def _refuse_existing(self) -> None:
        if (sheet := self._options.sheet) is None:
            if self._target.exists():
                raise merging.exists_error(self.label)
        elif old := self._target.existing_file(self._scratch):
            import fastexcel

            if sheet.lower() in map(str.lower, fastexcel.read_excel(old).sheet_names):
                raise merging.exists_error(f"sheet '{sheet}' of {self.label}")

    def _existing(self) -> Path | None:
        """Return the file that is there, unpacked."""
        if (old := self._target.existing_file(self._scratch)) is None or not old.stat().st_size:
            return old
        members = unpack(stored := DiskFile(self.label, old, keep_open=False))
        if len(members) != 1:
            raise DataError(f"cannot append to {self.label}, which holds {len(members)} files")
        if members[0] is stored:
            return old
        plain = Path(tempfile.mkdtemp(dir=self._scratch), self._uncompressed_name)
        with members[0].open() as source, plain.open("wb") as copy:
            shutil.copyfileobj(source, copy, 8 << 20)
        return plain

    def _old_files(self) -> Iterator[Path]:
        """Yield the target's files that are not empty, each fetched only when it is asked for."""
        if self._is_folder:
            names = [
                path.as_posix() for path, _ in self._target.entries() if format_by_suffix(path.name) == self._format
            ]
            files = (self._target.existing_file(self._scratch, name) for name in names)
        yield from (file for file in (files if self._is_folder else [self._existing()]) if file and file.stat().st_size)

    def _merge(self, old: Path, rows: pl.LazyFrame, removal: changes.Removal | None) -> bool:
        """Write the old rows that stay, and then the new ones. Return False if that would change nothing."""
        rest, options = self._scratch / "rest", self._options
        if removal and merging.remove_rows(self.label, self._format, old, rest, options, removal).any():
            old = rest
        elif changes.is_empty(rows):
            return False
        if self._format.append:
            shutil.copyfile(old, self._output)
            if not changes.is_empty(rows):
                self._format.append(rows, self._output, options)
            return True
        kept = merging.scan(old)
        if not changes.is_empty(rows):
            rows = changes.without_markers(rows, kept.collect_schema().names(), options)
            columns = changes.merged_columns(self.label, rows.collect_schema(), kept.collect_schema(), options)
            kept = pl.concat([changes.conform(kept, columns), changes.conform(rows, columns)])
        self._format.write_file(kept, self._output, options)
        return True

    def discard(self) -> None:
        if self._stage:
            self._stage.remove()
        self._stage = None

    def explain(self, error: Exception) -> Exception:
        """Return a disk failure as an error about this output. Polars gives its number only in the message."""
        if isinstance(error, OSError | pl.exceptions.PolarsError):
            if number := re.search(r"\(os error (\d+)\)", str(error)):
                return DataError(f"cannot write {self.label}: {os.strerror(int(number[1]))}")
            if isinstance(error, OSError):
                return DataError(f"cannot write {self.label}: {error.strerror or error}")
        return error

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self.explain(error) from None

    def _spooled(self) -> pl.LazyFrame:
        return pl.scan_ipc(self._spool, glob=False, hive_partitioning=False)

    def _write_partitions(self, table: pl.LazyFrame) -> None:
        writer = PartWriter(self._scratch, self._format, self._options, {})
        for folder, rows in partitions.split(table, self._keys, self._spool.stat().st_size):
            path = self._output / folder / f"{partitions.FIRST_PART}.{self._format.suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            writer.save(rows, path, in_partition=bool(folder.parts))


def _check_options(format: Format, options: WriteOptions) -> None:
    """Refuse the options that mean nothing for this format."""

    def takes(format: Format, option: str) -> bool:
        return format.partitions if option == "partition_by" else option in format.write_options

    for name in ("separator", "sheet", "partition_by", "formulas"):
        if getattr(options, name) not in (None, ()) and not takes(format, name):
            others = ", ".join(each.name for each in STANDARD_FORMATS if takes(each, name))
            raise UsageError(f"`{name}` does not apply to {format.name}, only to {others}", name)


def _check_mode(format: Format, options: WriteOptions, is_folder: bool) -> None:
    """Refuse a mode that this kind of target cannot have."""
    title = format.title or format.name
    if options.mode == "replace_partitions" and not options.partition_by:
        raise UsageError("`mode: replace_partitions` needs `partition_by`", options.mode)
    if options.mode == "append" and not (is_folder or format.append):
        message = f"`mode: append` takes a CSV file, a JSON Lines file or a folder (a path that ends in /), not {title}"
        raise UsageError(message, options.mode)
    if (options.key or options.where) and not (format is PARQUET or format.drop_rows):
        what, near = ("`where`", "where") if options.where else ("`mode: upsert`", "upsert")
        raise UsageError(f"{what} takes Parquet, CSV, JSON Lines, Delta Lake or a database, not {format.name}", near)


def _target(location: str, folder: Path, options: WriteOptions) -> WriteTarget:
    if location.lower().startswith("file://"):
        return LocalTarget(location, folder / unquote(location[len("file://") :].removeprefix("localhost")))
    if is_url(location):
        return RemoteTarget(location, options.storage)
    return LocalTarget(location, folder / os.path.expanduser(location))
