"""Parquet, read by Polars itself so that filters and projections reach into the file."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.files import DiskFile, File, head_only
from pipecfg.io.formats.frames import WIDE_INTEGERS, StackedSchema, usual_schema
from pipecfg.io.read_options import ReadOptions
from pipecfg.io.write_options import WriteOptions
from pipecfg.protocols import UnknownUntilRun
from pipecfg.tables.source_sink import Piece, Source, SourceError


def sink(rows: pl.LazyFrame, path: Path, options: WriteOptions) -> pl.LazyFrame:
    return rows.sink_parquet(path, lazy=True)


def merge(parts: Sequence[Path], path: Path) -> None:
    pl.scan_parquet(list(parts), glob=False, hive_partitioning=False).sink_parquet(path)


class ParquetSource(Source):
    def __init__(self, label: str, files: Sequence[File], options: ReadOptions) -> None:
        self.label, self._files = label, files
        self._stacked = StackedSchema(label, files, [self._schema(file) for file in files], options.source)
        self.columns = self._stacked.columns

    def scan(self) -> pl.LazyFrame:
        self.finish()
        return pl.concat(self._rows(index) for index in range(len(self._files)))

    def pieces(self, names: Sequence[str], size: int | None) -> list[Piece] | None:
        self.finish()
        pieces: list[Piece] = []
        for index, file in enumerate(self._files):
            rows = _scan(file).select(pl.len()).collect().item()
            step = rows * (size or file.size) // file.size + 1
            pieces += [partial(self._piece, index, names, start, step) for start in range(0, rows, step)]
        return pieces or None

    def _piece(self, index: int, names: Sequence[str], start: int, count: int) -> Iterator[pl.DataFrame]:
        self._files[index].check()
        wanted = pl.selectors.by_name(names or list(self.columns)[:1])
        yield from self._rows(index).select(wanted).slice(start, count).collect_batches()
        self._files[index].check()

    def finish(self) -> None:
        try:
            for file in self._files:
                file.check()
        except DataError as error:
            raise SourceError(self, str(error)) from error

    def _rows(self, index: int) -> pl.LazyFrame:
        return self._stacked.conform(index, _scan(self._files[index]))

    def _schema(self, file: File) -> dict[str, pl.DataType]:
        if not isinstance(file.stored, DiskFile) and head_only([file]):
            raise UnknownUntilRun  # the footer of a compressed file lies behind all its rows
        try:
            rows = _scan(file)
            stored = rows.collect_schema()
            if any(dtype in WIDE_INTEGERS for dtype in stored.values()) and head_only([file]):
                self.partial, rows = True, pl.LazyFrame(schema=stored)  # only the values tell whether they fit
            return usual_schema(rows)
        except (pl.exceptions.PolarsError, OSError) as error:
            problem = "is empty" if file.size == 0 else f"is not a readable Parquet file: {str(error).splitlines()[0]}"
            raise DataError(f"{file.label} {problem}") from error


def _scan(file: File) -> pl.LazyFrame:
    if not isinstance(stored := file.stored, DiskFile):
        return pl.scan_parquet(stored.content())
    if stored.descriptor is None:
        return pl.scan_parquet(stored.path, glob=False, hive_partitioning=False)
    with open(stored.descriptor, "rb", closefd=False) as stream:
        return pl.scan_parquet(stream)
