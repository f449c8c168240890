"""Writes a table to a file or to a folder of partitions, all or nothing."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from urllib.parse import unquote

import polars as pl

from pipecfg.errors import DataError, UsageError
from pipecfg.io.archives import compress
from pipecfg.io.atomic import partitions
from pipecfg.io.atomic.parts import Part, PartWriter
from pipecfg.io.atomic.staging import StagingFolder
from pipecfg.io.atomic.targets import LocalTarget, RemoteTarget, WriteTarget
from pipecfg.io.formats.base import Format
from pipecfg.io.formats.registry import (
    COMPRESSIONS,
    DEFAULT_FOLDER_FORMAT,
    STANDARD_FORMATS,
    format_by_suffix,
    format_of,
)
from pipecfg.io.locations import is_url
from pipecfg.io.write_options import WriteOptions
from pipecfg.tables.columns import Columns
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
        self._format = format
        self._options = format.check_write(self._uncompressed_name, options) if format.check_write else options
        self._stream = None if self._is_folder else format.sink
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
        if not (self._target.is_shared and (self._is_folder or self._format.merge)):
            return None
        with self._explain_errors():
            self._prepare(pl.Schema(columns))
        return PartWriter(self._scratch, self._format, self._options, dict(columns))

    def join(self, writer: PartWriter, parts: Sequence[Part]) -> None:
        """Put together the parts that the `stage_parts` writer has made."""
        with self._explain_errors():
            (writer.into_folder if self._is_folder else writer.into_file)(parts, self._output)
        self._joined = True

    def _prepare(self, schema: pl.Schema) -> None:
        self._stage, self._joined = self._target.stage(as_folder=self._is_folder), False
        self._scratch = Path(tempfile.mkdtemp(dir=self._stage.folder))
        self._spool = self._scratch / "spool"
        # A link's name, not its target's, tells the format.
        self._output = self._scratch / "made" / self._uncompressed_name
        self._output.parent.mkdir()
        if self._is_folder:
            partitions.check_keys(schema, self._keys)
            partitions.check_replaceable(self.label, self._target.entries())

    def commit(self, staged: pl.DataFrame) -> None:
        assert self._stage
        with self._explain_errors():
            if self._is_folder:
                if not self._joined:
                    self._write_partitions()
                partitions.check_replaceable(self.label, self._target.entries())  # it may have changed meanwhile
            elif not (self._stream or self._joined):
                self._format.write_file(
                    self._spooled(), self._output, self._options, self._target.existing_file(self._scratch)
                )
            if self._compression:
                compress(self._output, self._stage.path, self._compression)
            else:
                self._output.rename(self._stage.path)
            self._target.commit(self._stage)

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
            writer.save(rows, path)


def _check_options(format: Format, options: WriteOptions) -> None:
    """Refuse the options that mean nothing for this format."""

    def takes(format: Format, option: str) -> bool:
        return format.partitions if option == "partition_by" else option in format.write_options

    for name in ("separator", "sheet", "partition_by"):
        if getattr(options, name) not in (None, ()) and not takes(format, name):
            others = ", ".join(each.name for each in STANDARD_FORMATS if takes(each, name))
            raise UsageError(f"`{name}` does not apply to {format.name}, only to {others}", name)


def _target(location: str, folder: Path) -> WriteTarget:
    if location.lower().startswith("file://"):
        return LocalTarget(location, folder / unquote(location[len("file://") :].removeprefix("localhost")))
    if is_url(location):
        return RemoteTarget(location)
    return LocalTarget(location, folder / os.path.expanduser(location))
