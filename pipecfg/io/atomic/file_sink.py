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
from pipecfg.io.atomic import merging, partitions
from pipecfg.io.atomic.parts import Part, PartWriter
from pipecfg.io.atomic.staging import StagingFolder, copy_permissions
from pipecfg.io.atomic.targets import LocalTarget, RemoteTarget, WriteTarget
from pipecfg.io.files import DiskFile
from pipecfg.io.formats.base import Format
from pipecfg.io.formats.registry import (
    COMPRESSIONS,
    DEFAULT_FOLDER_FORMAT,
    PARQUET,
    STANDARD_FORMATS,
    format_by_suffix,
    format_of,
)
from pipecfg.io.locations import is_url
from pipecfg.io.loop_writes import LoopItem
from pipecfg.io.write_options import WriteOptions
from pipecfg.protocols import current_step
from pipecfg.tables.columns import Columns
from pipecfg.tables.preview import counting
from pipecfg.tables.source_sink import Sink


class FileSink(Sink):
    def __init__(self, location: str, folder: Path, options: WriteOptions) -> None:
        self._target = _target(location, folder)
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
        self._adds_rows = options.mode in ("append", "upsert")  # to a file, so they wait until its writer's turn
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
        if not (self._target.is_shared and can_merge) or self._options.mode == "upsert":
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
            if self._is_folder and not self._joined:
                self._write_partitions()
            keys = merging.keys_of(self._spooled(), self._options.key) if self._options.key else None
            with self._target.turn(self._stage):
                (self._commit_folder if self._is_folder else self._commit_file)(self._stage, keys)
        if (marked := sum(self._options.marked)) and (step := current_step.get()):
            step.log.warning(
                f"{self.label}: put a ' before {counting(marked, 'cell')} that a spreadsheet would run as a formula; "
                "`formulas: keep` writes them bare"
            )

    def _commit_folder(self, stage: StagingFolder, keys: pl.DataFrame | None) -> None:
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
        change = merge.change([path for path, is_folder in entries if not is_folder], keys)
        if change.new or not change.kept:
            self._target.put_folder(stage, *change)

    def _commit_file(self, stage: StagingFolder, keys: pl.DataFrame | None) -> None:
        sheet = self._options.sheet
        if not (self._adds_rows or stage.is_device):
            label = self.label if sheet is None else f"sheet '{sheet}' of {self.label}"
            advice = "put the item in its name, or write once after the loop"
            advice += ", or use `mode: append`" if self._format.append else ""
            self._item.claim((self._target.identity, sheet and sheet.lower()), label, advice)
        if self._options.mode == "create":
            self._refuse_existing()
        if not (self._stream or self._joined):
            old = self._target.existing_file(self._scratch)
            if not (old and self._adds_rows and old.stat().st_size):
                self._format.write_file(self._spooled(), self._output, self._options, old)
            elif self._spooled().head(1).collect().is_empty():
                return
            elif keys is None:
                self._append(old)
            else:
                self._upsert(old, keys)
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

    def _append(self, old: Path) -> None:
        assert self._format.append
        members = unpack(DiskFile(self.label, old, keep_open=False))
        if len(members) != 1:
            raise DataError(f"cannot append to {self.label}, which holds {len(members)} files")
        with members[0].open() as source, self._output.open("wb") as copy:
            shutil.copyfileobj(source, copy, 8 << 20)
        self._format.append(self._spooled(), self._output, self._options)

    def _upsert(self, old: Path, keys: pl.DataFrame) -> None:
        rows = merging.scan(old)
        new = merging.conform(self.label, self._spooled(), rows.collect_schema(), self._options)
        merged = pl.concat([merging.without_matches(self.label, rows, keys), new], how="vertical_relaxed")
        self._format.write_file(merged, self._output, self._options)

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

    def _write_partitions(self) -> None:
        writer = PartWriter(self._scratch, self._format, self._options, {})
        for folder, rows in partitions.split(self._spooled(), self._keys, self._spool.stat().st_size):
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
    if options.mode == "upsert" and format is not PARQUET:
        raise UsageError(f"`mode: upsert` takes Parquet or a database, which keep types, not {title}", options.mode)


def _target(location: str, folder: Path) -> WriteTarget:
    if location.lower().startswith("file://"):
        return LocalTarget(location, folder / unquote(location[len("file://") :].removeprefix("localhost")))
    if is_url(location):
        return RemoteTarget(location)
    return LocalTarget(location, folder / os.path.expanduser(location))
