"""A table written to a file."""

from pathlib import Path
from typing import IO

import polars as pl

from pipecfg.errors import DataError, Mistake
from pipecfg.tables.columns import type_name
from pipecfg.tables.ends import Sink
from pipecfg.tables.formats.reading import format_of, protect
from pipecfg.tables.formats.writing.options import WriteOptions
from pipecfg.tables.formats.writing.staging import Stage


class FileSink(Sink):
    def __init__(self, location: str, folder: Path, options: WriteOptions) -> None:
        path = folder / Path(location).expanduser()
        self.label, self.path, self.format = location, path, format_of(location, options.format)
        self.separator = options.separator or ("\t" if path.suffix.lower() == ".tsv" else ",")
        self._stage: Stage | None = None
        if len(self.separator.encode()) != 1:
            raise Mistake("the separator is one character", "separator")

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        if self.path.is_dir():
            raise DataError(f"{self.label} is a folder")
        self._stage = Stage(self.path)
        if self.format == "parquet":
            return rows.sink_parquet(self._stage.path, lazy=True)
        return _as_csv(rows, self._stage.path, self.separator)

    def commit(self, staged: pl.DataFrame) -> None:
        assert self._stage
        protect(self._stage.target)
        self._stage.commit()

    def discard(self) -> None:
        if self._stage:
            self._stage.remove()
        self._stage = None


def write_csv(rows: pl.DataFrame, file: IO[bytes]) -> None:
    _as_csv(rows.lazy(), file, ",").collect()


def _as_csv(rows: pl.LazyFrame, target: Path | IO[bytes], separator: str) -> pl.LazyFrame:
    for name, dtype in rows.collect_schema().items():
        if dtype.is_nested() or dtype in (pl.Duration, pl.Binary):
            raise DataError(f"CSV cannot hold '{name}', which is {type_name(dtype)}")
    return rows.sink_csv(target, separator=separator, lazy=True)
