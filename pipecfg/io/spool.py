"""A private temporary folder for rows that need not stay in memory."""

import tempfile
import weakref
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from pipecfg.io.atomic.staging import StagingFolder

if TYPE_CHECKING:
    import polars as pl

_BATCH_CELLS = 200_000


class Spool:
    """A temporary folder that is removed on garbage collection at the latest. The next one clears a killed run's."""

    def __init__(self) -> None:
        stage = StagingFolder(Path(tempfile.gettempdir(), uuid4().hex))
        self.folder, self.remove = stage.folder, weakref.finalize(self, stage.remove)


def batch_rows(columns: int) -> int:
    """Return how many rows to put in a batch of a table with this many columns."""
    return max(100, min(50_000, _BATCH_CELLS // max(columns, 1)))


def scan_spooled(paths: Path | list[Path]) -> "pl.LazyFrame":
    """Scan Arrow files of our own. Their paths are no patterns, and their folders no partitions."""
    import polars as pl

    return pl.scan_ipc(paths, glob=False, hive_partitioning=False)
