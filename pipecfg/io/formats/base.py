"""What a file format declares. The standard formats and those of other packages declare the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from pathlib import Path

    import polars as pl

    from pipecfg.io.files import File
    from pipecfg.io.locations import Location
    from pipecfg.io.read_options import ReadOptions
    from pipecfg.io.write_options import WriteOptions
    from pipecfg.tables.source_sink import Sink, Source


@dataclass(frozen=True)
class Format:
    """A file format. `read` and `write` are all that a simple one needs, and either may be left out.

    To stream, or to take options, a format sets `open` in place of `read`, and `sink` or `save` in place of `write`.
    """

    name: str
    suffixes: tuple[str, ...] = ()  # in lower case, without the dot; the name counts as one too
    read: Callable[[BinaryIO], pl.DataFrame] | None = None  # parses one file
    write: Callable[[pl.DataFrame, Path], object] | None = None  # writes one file

    # Returns the rows of all the files as one source. The first argument is the location, for messages.
    open: Callable[[str, Sequence[File], ReadOptions], Source] | None = None
    # Returns a lazy query that streams the rows into the file.
    sink: Callable[[pl.LazyFrame, Path, WriteOptions], pl.LazyFrame] | None = None
    # Writes the file once all rows are known. The last argument is the file that is being replaced, if any.
    save: Callable[[pl.LazyFrame, Path, WriteOptions, Path | None], object] | None = None
    # Adds rows to the end of a file, which is a copy of the target. Without it, only a folder has `mode: append`.
    append: Callable[[pl.LazyFrame, Path, WriteOptions], object] | None = None
    # Copies a file of text without the rows for which the series is true, and leaves the others' text as it is.
    drop_rows: Callable[[Path, Path, pl.Series, WriteOptions], object] | None = None
    # Checks a file's name and options before the run, and returns the options with their defaults filled in.
    check_write: Callable[[str, WriteOptions], WriteOptions] | None = None
    # Merges files that Spark's workers wrote into the given file, which so far holds the table without rows.
    merge: Callable[[Sequence[Path], Path], object] | None = None

    # A format whose table is a folder with its own commits sets these in place of all the functions above.
    open_tables: Callable[[str, Sequence[Location], ReadOptions], Source] | None = None
    table_sink: Callable[[Location, WriteOptions], Sink] | None = None
    marker: str = ""  # the subfolder that such a table has

    read_options: tuple[str, ...] = ("types", "decimal", "dates")  # besides `format` and `source`
    write_options: tuple[str, ...] = ()  # besides `format` and `partition_by`
    compression: bool = True  # it can be written as .gz, .zst or .zip
    partitions: bool = True  # it can be written as a folder of partitions
    native_scan: bool = False  # Polars scans the files itself, and so can estimate the table's size
    generic_suffixes: tuple[str, ...] = ()  # those of `suffixes` that files which are not tables have too
    title: str = ""  # for messages; by default the name
    version: str = ""  # part of the cache's key; by default that of the package which adds the format

    @property
    def suffix(self) -> str:
        """Return the suffix for the files of a partitioned folder."""
        return self.suffixes[0] if self.suffixes else self.name

    def write_file(self, rows: pl.LazyFrame, path: Path, options: WriteOptions, old: Path | None = None) -> Path:
        """Write the rows now, by whichever function the format has, and return the path."""
        if self.sink:
            self.sink(rows, path, options).collect()
        elif self.save:
            self.save(rows, path, options, old)
        else:
            assert self.write
            self.write(rows.collect(), path)
        return path
