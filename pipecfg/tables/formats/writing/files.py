"""A table written to a file, by the module that has its format's name.

That module offers either `sink(rows, path, options)`, a lazy query that streams the rows into the file, or
`write(rows, path, options, old)`, which is called once all rows are known; `old` is the file to be replaced, if any.
"""

from importlib import import_module
from pathlib import Path

import polars as pl

from pipecfg.errors import DataError
from pipecfg.tables import formats
from pipecfg.tables.ends import Sink
from pipecfg.tables.formats.reading import format_of, protect
from pipecfg.tables.formats.writing.options import WriteOptions
from pipecfg.tables.formats.writing.staging import Stage


class FileSink(Sink):
    def __init__(self, location: str, folder: Path, options: WriteOptions) -> None:
        self.label, self.path, self.options = location, folder / Path(location).expanduser(), options
        self.format = format_of(location, options.format)
        options.check(self.format)
        self._module = import_module(f"{formats.__name__}.{self.format}")
        self._stage: Stage | None = None

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        if self.path.is_dir():
            raise DataError(f"{self.label} is a folder")
        self._stage = Stage(self.path)
        if hasattr(self._module, "sink"):
            query: pl.LazyFrame = self._module.sink(rows, self._stage.path, self.options)
            return query
        return rows.sink_ipc(f"{self._stage.path}.spool", lazy=True)

    def commit(self, staged: pl.DataFrame) -> None:
        assert self._stage
        if not hasattr(self._module, "sink"):
            rows = pl.scan_ipc(f"{self._stage.path}.spool", glob=False)
            self._module.write(rows, self._stage.path, self.options, self.path if self.path.is_file() else None)
        protect(self._stage.target)
        self._stage.commit()

    def discard(self) -> None:
        if self._stage:
            self._stage.remove()
        self._stage = None
