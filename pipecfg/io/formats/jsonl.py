"""JSON Lines. It is read as JSON is, since the content tells the two apart better than a name does."""

from pathlib import Path

import polars as pl

from pipecfg.io.atomic.options import WriteOptions
from pipecfg.io.formats.json import read
from pipecfg.io.formats.json.printing import printed_rows

__all__ = ["read", "write"]


def write(rows: pl.LazyFrame, path: Path, options: WriteOptions, old: Path | None) -> None:
    with path.open("wb") as file:
        for text in printed_rows(rows, "\n"):
            file.writelines((text, b"\n"))
