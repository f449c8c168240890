"""Parquet. Polars scans a file itself where it reads it rightly, so that filters reach into it; else pyarrow reads."""

import base64
import io
import json
import re
from collections.abc import Container, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from pipecfg.column import MAX_DIGITS, TEXT, Categories, written_type
from pipecfg.errors import DataError
from pipecfg.formats.inference.frames import StackedSchema
from pipecfg.formats.options import ReadOptions, WriteOptions
from pipecfg.formats.parquet.pandas_metadata import drops_index, restore
from pipecfg.formats.partitions import with_keys
from pipecfg.formats.scans import after_query
from pipecfg.formats.widening import has_wide_integers, parts_of, usual_schema, usual_type, with_null_records
from pipecfg.protocols import UnknownUntilRun
from pipecfg.storage.files import DiskFile, File, head_only
from pipecfg.storage.urls import RemoteFile
from pipecfg.tables.source_sink import Piece, PieceRows, Predicate, SchemaChanged, Source, SourceError, Work

if TYPE_CHECKING:
    from pipecfg.formats.parquet.arrow_reader import ArrowReader

# Zones in a stored Arrow schema at which Polars would panic, and say so on standard error.
_ODD_ZONE = re.compile(rb"\0(?:(?!\+00:00)(?:UTC|GMT)?[-+][0-9:]{1,8}\0|Z\0|dateutil/|tz\w+\(|pytz\.)")
_NO_ROWS = b"\x16\x00\x19"  # in a footer: a count of 0, before the list of row groups
_POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)


def sink(rows: pl.LazyFrame, path: Path, options: WriteOptions) -> pl.LazyFrame:
    return with_null_records(rows).sink_parquet(path, lazy=True)


def merge(parts: Sequence[Path], path: Path) -> None:
    pl.scan_parquet(list(parts), glob=False, hive_partitioning=False).sink_parquet(path)


class ParquetSource(Source):
    def __init__(self, label: str, files: Sequence[File], options: ReadOptions) -> None:
        self.label, self._files = label, [ParquetFile(file) for file in files]
        self._stacked = StackedSchema(label, files, [self._schema(file) for file in self._files], options)
        self.columns = dict(self._stacked.columns)
        self.is_columnar = not any(part.arrow for part in self._files)
        for name in set.intersection(*(part.categorical for part in self._files)):
            if self.columns.get(name) == TEXT:
                labels = [partial(part.categories, name) for part in self._files]
                self.columns[name] = written_type(TEXT, Categories(labels))

    def scan(self) -> pl.LazyFrame:
        self.check_unchanged()
        after_query(self.check_unchanged)
        return pl.concat(self._rows(index) for index in range(len(self._files)))

    def scan_of(self, used: Container[str]) -> pl.LazyFrame:
        self._stacked.refuse_renamed(self, used)
        return self.scan()

    def stated_height(self) -> int:
        return sum(part.height for part in self._files)

    def pieces(self, names: Sequence[str], size: int | None, wanted: Predicate = lambda: None) -> list[Piece] | None:
        self._stacked.refuse_renamed(self, names)
        self.check_unchanged()
        pieces: list[Piece] = []
        for index, part in enumerate(self._files):
            step = part.height * (size or part.file.size) // part.file.size + 1
            read = partial(_piece, part, self._stacked.only(index), names or list(self.columns)[:1])
            starts = range(0, part.height, step)
            pieces += [Work(partial(read, start, step), part.file.size // len(starts)) for start in starts]
        return pieces or None

    def check_unchanged(self) -> None:
        try:
            for part in self._files:
                part.file.check()
        except DataError as error:
            raise SourceError(self, str(error)) from error

    def note(self) -> str | None:
        if any(part.drops_index for part in self._files):
            return f"{self.label}: left out pandas' index, which has no name and holds integers"
        return None

    def recover(self, error: BaseException) -> bool:
        scanned = [part for part in self._files if part.arrow is None]
        if not isinstance(error, pl.exceptions.PanicException) and "parquet:" not in str(error):
            return False
        for part in scanned:
            part.arrow = _arrow_reader(part.file)
        return bool(scanned)

    def _rows(self, index: int) -> pl.LazyFrame:
        return self._stacked.conform(index, self._files[index].scan())

    def _schema(self, each: "ParquetFile") -> dict[str, pl.DataType]:
        rows = each.scan()
        stored = rows.collect_schema()
        only_values_tell = any(map(has_wide_integers, stored.values())) or (each.arrow and each.arrow.has_int96)
        if only_values_tell and head_only([each.file]):
            self.partial, rows = True, pl.LazyFrame(schema=stored)
        try:
            return usual_schema(rows)
        except _POLARS_ERRORS:
            each.arrow = _arrow_reader(each.file)
            return usual_schema(each.scan())


class ParquetFile:
    """One file, and which library reads it. Importing pyarrow takes longer than many runs, so it waits for a doubt."""

    def __init__(self, file: File) -> None:
        if not isinstance(file.stored, DiskFile) and head_only([file]):
            raise UnknownUntilRun  # the footer of a compressed file lies behind all its rows
        self.file = file
        self.arrow: ArrowReader | None = None
        self._metadata: dict[str, str] = {}
        self._known_categories: dict[str, list[str]] = {}
        schema, may_be_empty = (None, False) if isinstance(file, RemoteFile) else self._polars_footer()
        self.categorical = {name for name, dtype in (schema or {}).items() if dtype == pl.Categorical}
        is_doubtful = schema is None or "" in schema or any(map(_is_doubtful, schema.values()))
        if is_doubtful or (may_be_empty and not self.height):
            arrow = _arrow_reader(file)
            if (
                schema is None
                or arrow.has_int96
                or (_usual(schema), self.height) != (_usual(arrow.schema), arrow.height)
            ):
                self.arrow, self.height, self._metadata = arrow, arrow.height, arrow.metadata

    @cached_property
    def height(self) -> int:
        """The number of rows. Counting them takes longer than all else in opening a file."""
        try:
            return int(_polars_scan(self.file).select(pl.len()).collect().item())
        except (*_POLARS_ERRORS, OSError, ValueError):
            return _arrow_reader(self.file).height

    def scan(self) -> pl.LazyFrame:
        return self.completed(self.arrow.scan() if self.arrow else _polars_scan(self.file))

    def completed(self, stored: pl.LazyFrame) -> pl.LazyFrame:
        """Return stored rows with what only the file's metadata and folders hold."""
        rows = with_keys(stored, self.file, self._metadata)
        try:
            return restore(rows, json.loads(self._metadata["pandas"]), self.height, self.categories)
        except (LookupError, TypeError, ValueError):  # there is none, or not as pandas writes it
            return rows

    @cached_property
    def drops_index(self) -> bool:
        try:
            return drops_index(json.loads(self._metadata["pandas"]))
        except (LookupError, TypeError, ValueError):
            return False

    def categories(self, name: str) -> list[str]:
        if name not in self._known_categories:
            self._known_categories[name] = (self.arrow or _arrow_reader(self.file)).categories(name)
        return self._known_categories[name]

    def _polars_footer(self) -> tuple[pl.Schema | None, bool]:
        """Return the columns, if Polars can read them, and whether the footer may claim that there are no rows."""
        try:
            self._metadata = pl.read_parquet_metadata(footer := _footer(self.file))
            if _ODD_ZONE.search(base64.b64decode(self._metadata.get("ARROW:schema", ""))):
                return None, False
            schema = _polars_scan(self.file).collect_schema()
            return schema if all(map(_is_valid, schema.values())) else None, _NO_ROWS in footer.getvalue()
        except (*_POLARS_ERRORS, OSError, ValueError):
            return None, False


def _piece(each: ParquetFile, stacked: StackedSchema, names: Sequence[str], start: int, count: int) -> PieceRows:
    each.file.check()
    yield from stacked.conform(0, each.scan()).select(pl.selectors.by_name(names)).slice(start, count).collect_batches()
    each.file.check()
    return None


def _is_valid(dtype: pl.DataType) -> bool:
    """Return whether Polars can hold values of a type that it has found in a file."""
    if isinstance(dtype, pl.Struct) and len(dtype.to_schema()) < len(dtype.fields):
        return False
    return getattr(dtype, "precision", 0) <= MAX_DIGITS and all(map(_is_valid, parts_of(dtype)))


def _is_doubtful(dtype: pl.DataType) -> bool:
    """Return whether Polars may give this type for another: for INT96, a date, a UUID, a map or an old kind of list."""
    if isinstance(dtype, pl.Datetime):
        return dtype.time_unit != "us"
    return isinstance(dtype, pl.Binary | pl.Map | pl.BaseExtension | pl.List) or any(map(_is_doubtful, parts_of(dtype)))


def _usual(schema: pl.Schema) -> list[tuple[str, pl.DataType]]:
    """Return the types to compare between the libraries. Only Polars knows the order of its own categories."""
    return [(name, pl.String() if dtype == pl.Enum else usual_type(dtype)) for name, dtype in schema.items()]


def _arrow_reader(file: File) -> "ArrowReader":
    from pipecfg.formats.parquet.arrow_reader import ArrowReader

    return ArrowReader(file)


def _footer(file: File) -> io.BytesIO:
    """Return a file of just the footer, since Polars reads all of a stream to find it."""
    stored = file.stored
    with stored.open() if isinstance(stored, DiskFile) else io.BytesIO(stored.content()) as stream:
        end = stream.seek(-8, io.SEEK_END)
        stream.seek(end - int.from_bytes(stream.read(4), "little"))
        return io.BytesIO(b"PAR1" + stream.read())


def _polars_scan(file: File) -> pl.LazyFrame:
    if not isinstance(stored := file.stored, DiskFile):
        return pl.scan_parquet(stored.content())
    if stored.descriptor is None:
        after_query(partial(_require_path, stored, path := stored.path), even_if_failed=True)
        return pl.scan_parquet(path, glob=False, hive_partitioning=False)
    with open(stored.descriptor, "rb", closefd=False) as stream:
        return pl.scan_parquet(stream)


def _require_path(file: DiskFile, scanned: Path) -> None:
    """Have the query run again if a write has moved the file aside, since Polars may have read the new one."""
    if file.path != scanned:
        raise SchemaChanged
