"""JSON: an array of rows, one object, or a value on each line."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from pipecfg.tables.ends import Source
from pipecfg.tables.formats.files import File
from pipecfg.tables.formats.json.printing import printed_rows
from pipecfg.tables.formats.json.source import JsonSource
from pipecfg.tables.formats.options import ReadOptions
from pipecfg.tables.formats.writing.options import WriteOptions


def read(label: str, files: Sequence[File], options: ReadOptions) -> Source:
    options.refuse("JSON", "sheet", "separator", "skip", "header")
    return JsonSource(label, files, options)


def write(rows: pl.LazyFrame, path: Path, options: WriteOptions, old: Path | None) -> None:
    with path.open("wb") as file:
        file.write(b"[")
        for number, text in enumerate(printed_rows(rows, ",\n")):
            file.writelines((b",\n" if number else b"\n", text))
        file.write(b"\n]\n")
