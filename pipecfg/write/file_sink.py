"""Writes a table to a file or to a folder of partitions, all or nothing."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath

import polars as pl

from pipecfg.column import Columns
from pipecfg.errors import DataError, UsageError
from pipecfg.formats.options import WriteOptions
from pipecfg.formats.registry import (
    COMPRESSIONS,
    DEFAULT_FOLDER_FORMAT,
    DELTA,
    JSON,
    PARQUET,
    STANDARD_FORMATS,
    Format,
    format_by_suffix,
    format_of,
    is_table_folder,
)
from pipecfg.protocols import CommitToken
from pipecfg.storage.files import scan_spooled
from pipecfg.storage.locations import Location, LoopItem, is_web
from pipecfg.storage.staging import copy_permissions
from pipecfg.storage.urls import RemotePath
from pipecfg.storage.workers import Executor
from pipecfg.tables.actions import Recipe
from pipecfg.tables.source_sink import Sink
from pipecfg.text import counting
from pipecfg.write import parts
from pipecfg.write.change import claim_rows, effect_of, exists_error, has_nothing_to_add
from pipecfg.write.file_marks import FileMarks, FolderMarks
from pipecfg.write.merging import FolderMerge, spools_parts
from pipecfg.write.parts import BatchWriter, Part, PartSink, PartWriter, SavedBatch
from pipecfg.write.single_file import NewFile, SingleFile, folder_shows, folder_token_value, part_named
from pipecfg.write.targets import LocalTarget, target_at
from pipecfg.write.tasks import Workspace


class TableFormats(dict[str, Format]):
    """The formats of the tables that a run writes, by their locations. Such a table may not exist yet."""


def sink_for(
    location: Location, options: WriteOptions, tables: TableFormats, rows: Recipe, *, checking: bool
) -> Sink | None:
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
        sink = format.table_sink(location, options)
    else:
        sink = FileSink(location.text, location.folder, options)
    if isinstance(sink, PartSink):
        sink.table = rows
    return sink


class FileSink(PartSink):
    """Stages rows beside a file or a folder, and then fits them to what is there, under its lock."""

    def __init__(self, location: str, folder: Path, options: WriteOptions) -> None:
        self._target = target_at(location, folder, options.storage)
        self.label, self._keys = self._target.label, options.partition_by
        self._is_folder = bool(self._keys) or location.endswith("/")
        name = PurePath(self._target.name)
        self._compression = name.suffix.lower() if name.suffix.lower() in COMPRESSIONS else None
        self._uncompressed_name = name.stem if self._compression else name.name
        format = _output_format(self.label, name.name, self._compression, self._is_folder, options)
        self._format, self._item = format, LoopItem()
        self._options = format.check_write(self._uncompressed_name, options) if format.check_write else options
        self._effect = effect_of(options)
        self.uses_commit_token = self._effect.appends
        self._stream = None if self._is_folder or self._effect.keeps_rows else format.sink  # others wait for the lock
        self._staged = ExitStack()
        self._batches: Sequence[SavedBatch[Part]] | None = None  # if other processes have written the rows

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        with self._explain_errors():
            self._prepare(rows.collect_schema(), None)
            if self._stream:
                return self._stream(rows, self._output, self._options)
            return rows.sink_ipc(self._output, lazy=True)

    def stage_parts(self, columns: Columns, executor: Executor) -> BatchWriter | None:
        if not (self._target.is_shared and (self._is_folder or self._format.merge or self._format is JSON)):
            return None
        if self._is_folder and self._effect.needs_old_rows:
            self._warn("the rows pass through the driver, since they are compared with the old ones")
            return None
        with self._explain_errors():
            self._prepare(pl.Schema(columns), executor)
        save = parts.spool_part if self._spools_parts else PartWriter(self._format, self._options).write
        # The task that makes a single file has all the rows, and finds the keys itself.
        options = self._options if self._is_folder else replace(self._options, key=())
        return partial(parts.write_batch, self._part_folder.here(), save, options, self._item.is_in_loop)

    def join(self, batches: Sequence[SavedBatch[Part]]) -> None:
        self._batches = batches

    def _prepare(self, schema: pl.Schema, executor: Executor | None) -> None:
        self._stage, self._batches, self._columns = self._target.stage(as_folder=self._is_folder), None, dict(schema)
        self._staged.callback(self._stage.remove)
        scratch = Path(tempfile.mkdtemp(dir=self._stage.folder))
        self._options.marked.clear()
        # A link's name, not its target's, tells the format.
        self._output = scratch / "made" / self._uncompressed_name
        self._output.parent.mkdir()
        if self._is_folder:
            if isinstance(self._target, LocalTarget):  # so that new files inherit what they would in the folder
                copy_permissions(self._stage.target, scratch)
            parts.check_keys(schema, self._keys)
            parts.check_replaceable(self.label, self._target.entries())
        folder = self._staged.enter_context(self._target.part_folder(scratch, shared=bool(executor)))
        self._part_folder = replace(folder, executor=executor)

    @property
    def _spools_parts(self) -> bool:
        """Whether the text of the new rows depends on the old files, so that it is only written in the commit."""
        if self._is_folder:
            return spools_parts(self._format, self._options)
        return self._effect.keeps_rows or not self._format.merge

    def commit(self, staged: pl.DataFrame) -> None:
        with self._explain_errors():
            # Of the batches' rows, this process has only what a loop's items must compare.
            rows = self._spooled() if self._batches is None else parts.claimed_by(self._batches, self._columns)
            if not self._batches and has_nothing_to_add(rows, self._options):
                if self.moves:
                    (FolderMarks if self._is_folder else FileMarks)(self._target).move(self.moves)
                return
            marked = self._commit_folder(rows) if self._is_folder else self._commit_file(rows)
        self._warn_of_formulas(marked)

    def content(self, rows: pl.DataFrame) -> bytes:
        """Return the single file that these rows would make. The target stays as it is."""
        try:
            self.stage(rows.lazy()).collect()
            with self._explain_errors():
                if self._effect.must_be_new:
                    self._part_folder.run(self._refuse_existing)
                new = self._new_file()
                assert new
                self._warn_of_formulas(new.marked)
                return Path(new.file).read_bytes()
        finally:
            self.discard()

    def _warn_of_formulas(self, marked: int) -> None:
        if marked:
            self._warn(
                f"put a ' before {counting(marked, 'cell')} that a spreadsheet would run as a formula; "
                "`formulas: keep` writes them bare"
            )

    def was_committed(self, commit_token: CommitToken) -> bool | None:
        if not (token_value := commit_token.earlier_value) or self._stage.is_device:
            return None
        with self._explain_errors(), self._target.lock(self._stage):
            if not self._is_folder:
                return self._part_folder.run(partial(self._single_file().shows, token_value))
            part = self._target.file(part_named(token_value))
            return self._part_folder.run(lambda space: folder_shows(token_value, space.find(part)))

    @contextmanager
    def _locked(self, rows: pl.LazyFrame) -> Iterator[None]:
        """Hold the target's lock, and claim for the loop's item the rows that `where` replaces."""
        with self._target.lock(self._stage):
            if self._options.where:
                claim_rows(self._item, self._target.identity, self.label, rows, self._options.where)
            yield

    def _commit_folder(self, rows: pl.LazyFrame) -> int:
        """Commit the rows to a folder. Return the number of marked formulas."""
        with self._locked(rows):
            if not (marks := FolderMarks(self._target)).begin(self.moves):
                return 0
            entries = list(self._target.entries())
            parts.check_replaceable(self.label, entries)  # it may have changed meanwhile
            existing = [path for path, is_folder in entries if not is_folder]
            merge = FolderMerge(self._target, self._part_folder, self._format, self._options, self._planned, existing)
            if self._batches is None:
                merge.take_rows(rows, self._output.stat().st_size)
            else:
                merge.take_batches(self._batches)
            if self._effect.by_partition:
                for partition, name in merge.replaced().items():
                    advice = "use `mode: append`, or write once after the loop"
                    self._item.claim((self._target.identity, partition), f"{name} in {self.label}", advice)
            elif not self._effect.keeps_rows:
                advice = "use `mode: replace_partitions` or `mode: append`, or write once after the loop"
                self._item.claim((self._target.identity, None), self.label, advice)
            change = merge.change()
            if change.new or len(change.kept) < len(existing):
                if self.commit_token:
                    last, file = next(reversed(change.new.items()))
                    self.commit_token.begin(
                        self._part_folder.run(lambda space: folder_token_value(last, space.fetch(file)))
                    )
                marks.commit(self._stage, *change)
            else:
                marks.commit_alone()
        return merge.marked

    def _commit_file(self, rows: pl.LazyFrame) -> int:
        """Commit the rows to a single file. Return the number of marked formulas."""
        with self._locked(rows):
            if not (self._effect.keeps_rows or self._stage.is_device):
                sheet = self._options.sheet
                label = self.label if sheet is None else f"sheet '{sheet}' of {self.label}"
                advice = "put the item in its name, or write once after the loop"
                advice += ", or use `mode: append`" if self._format.append else ""
                self._item.claim((self._target.identity, sheet and sheet.lower()), label, advice)
            if self._effect.must_be_new:
                self._part_folder.here().run(self._refuse_existing)
            marks = FileMarks(self._target, self._part_folder)
            if not (self._stage.is_device or marks.begin(self.moves)):
                return 0
            if (new := self._new_file()) and self.commit_token:
                self.commit_token.begin(new.token_value)
            marks.commit(self._stage, new.file if new else None, appends=self._effect.appends)
        return new.marked if new else 0

    def _new_file(self) -> NewFile | None:
        single = self._single_file()
        if self._batches is None and self._stream:
            return self._part_folder.run(partial(single.from_plain, self._output, marked=sum(self._options.marked)))
        if self._batches is None:
            return self._part_folder.run(partial(single.from_spools, [self._output]))
        pieces = [part for batch in self._batches for part in batch.parts]
        if self._spools_parts:
            return self._part_folder.run(partial(single.from_spools, [part.file for part in pieces]))
        if len(pieces) == 1 and not self._compression:
            return NewFile(pieces[0].file, "", pieces[0].marked)
        # On a shared disk this process is the quickest, since a worker has one thread.
        folder = self._part_folder if self._part_folder.store else self._part_folder.here()
        new = folder.run(partial(single.from_parts, [part.file for part in pieces]))
        # Each piece has counted the marks in the header, as has the file.
        return new._replace(marked=new.marked + sum(part.marked - new.marked for part in pieces))

    def _single_file(self) -> SingleFile:
        name, old, proves = self._uncompressed_name, self._target.file(), bool(self.commit_token)
        fields = self.label, name, self._compression, self._format, self._options, self._planned, old, proves
        return SingleFile(*fields, has_readings=self._batches is None)

    def _refuse_existing(self, space: Workspace) -> None:
        if (sheet := self._options.sheet) is None:
            if self._target.exists():
                raise exists_error(self.label)
        elif old := space.find(self._target.file()):
            import fastexcel

            if sheet.lower() in map(str.lower, fastexcel.read_excel(old).sheet_names):
                raise exists_error(f"sheet '{sheet}' of {self.label}")

    def discard(self) -> None:
        self._staged.close()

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
        return scan_spooled(self._output)


def _output_format(label: str, name: str, compression: str | None, is_folder: bool, options: WriteOptions) -> Format:
    if options.format:
        format = format_of(label, options.format)
    else:
        by_suffix = format_by_suffix(name)
        format = by_suffix or (DEFAULT_FOLDER_FORMAT if is_folder else format_of(label))
    if not (format.sink or format.save or format.write):
        raise UsageError(f"the format '{format.name}' can only be read, not written", label)
    _check_options(format, options)
    if compression and (is_folder or not format.compression):
        what = "a partitioned folder" if is_folder else format.name
        raise UsageError(f"{what} cannot be written as {compression}; leave that suffix out", label)
    if is_folder and not format.partitions:
        others = ", ".join(sorted(other.name for other in STANDARD_FORMATS if other.partitions))
        raise UsageError(f"a folder is written as {others}, not as {format.name}; name a file", label)
    if format is PARQUET and (hidden := [key for key in options.partition_by if key.startswith("_")]):
        raise UsageError(f"pandas would pass over folders named {hidden[0]}=…; rename that column", hidden[0])
    _check_mode(format, options, is_folder)
    return format


def _check_options(format: Format, options: WriteOptions) -> None:
    """Refuse the options that mean nothing for this format."""

    def takes(format: Format, option: str) -> bool:
        return format.partitions if option == "partition_by" else option in format.write_options

    for name in ("separator", "decimal", "encoding", "sheet", "partition_by", "formulas"):
        if getattr(options, name) not in (None, ()) and not takes(format, name):
            others = ", ".join(other.name for other in STANDARD_FORMATS if takes(other, name))
            raise UsageError(f"`{name}` does not apply to {format.name}, only to {others}", name)


def _check_mode(format: Format, options: WriteOptions, is_folder: bool) -> None:
    """Refuse a mode that this kind of target cannot have."""
    title, effect = format.title or format.name, effect_of(options)
    if effect.by_partition and not options.partition_by:
        raise UsageError("`mode: replace_partitions` needs `partition_by`", options.mode)
    if effect.appends and not (is_folder or format.append):
        message = f"`mode: append` takes a CSV file, a JSON Lines file or a folder (a path that ends in /), not {title}"
        raise UsageError(message, options.mode)
    can_change = format is PARQUET or (format.drop_rows and (format.cells or not effect.needs_old_rows))
    if (effect.by_key or effect.by_condition) and not can_change:
        what, near = ("`where`", "where") if options.where else (f"`mode: {options.mode}`", options.mode)
        raise UsageError(f"{what} takes Parquet, CSV, JSON Lines, Delta Lake or a database, not {format.name}", near)
