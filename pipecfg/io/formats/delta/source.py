"""Reads Delta Lake tables."""

from collections.abc import Sequence
from typing import Any

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.files import MemoryFile
from pipecfg.io.formats.delta.place import Place
from pipecfg.io.formats.frames import StackedSchema
from pipecfg.io.formats.widening import usual_schema
from pipecfg.io.locations import Location
from pipecfg.io.read_options import ReadOptions
from pipecfg.tables.source_sink import Source


class DeltaSource(Source):
    """Tables stacked by column name, each at the version that it had when it was opened."""

    def __init__(self, label: str, locations: Sequence[Location], options: ReadOptions) -> None:
        self.label, self._scans, self._versions = label, [], []
        for location in locations:
            with (place := Place(location, options.storage)).explaining("read"):
                if (table := place.open(options.version)) is None:
                    raise DataError(f"no Delta Lake table was found at {place.label}")
                self._scans.append(place.scan(table))
                self._scans[-1].explain()  # which refuses the features that Polars cannot read
                self._versions.append(f"{table.metadata().id}@{table.version()}")
        named = [MemoryFile(str(location), b"") for location in locations]
        self._stacked = StackedSchema(label, named, list(map(usual_schema, self._scans)), options)
        self.columns = self._stacked.columns

    def scan(self) -> pl.LazyFrame:
        return pl.concat(self._stacked.conform(index, rows) for index, rows in enumerate(self._scans))

    def scan_of(self, used: Any) -> pl.LazyFrame:
        self._stacked.refuse_renamed(self, used)
        return self.scan()

    def version(self) -> str:
        return " ".join(self._versions)
