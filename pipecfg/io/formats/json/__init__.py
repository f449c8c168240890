"""JSON: an array of rows, one object, or a value on each line."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from pipecfg.io.atomic.options import WriteOptions
from pipecfg.io.files import File
from pipecfg.io.formats.json.printing import printed_rows
from pipecfg.io.formats.json.source import JsonSource
from pipecfg.io.read_options import ReadOptions
from pipecfg.tables.source_sink import Source


def read(label: str, files: Sequence[File], options: ReadOptions) -> Source:
    options.refuse("JSON", "sheet", "separator", "skip", "header")
    return JsonSource(label, files, options)


def write(rows: pl.LazyFrame, path: Path, options: WriteOptions, old: Path | None) -> None:
    with path.open("wb") as file:
        file.write(b"[")
        for number, text in enumerate(printed_rows(rows, ",\n")):
            file.writelines((b",\n" if number else b"\n", text))
        file.write(b"\n]\n")
