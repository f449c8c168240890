"""CSV and its relatives."""

from collections.abc import Sequence

from pipecfg.io.files import File
from pipecfg.io.formats.csv.sheet import CsvSheet
from pipecfg.io.formats.csv.writing import sink
from pipecfg.io.inference.source import TextSource
from pipecfg.io.read_options import ReadOptions
from pipecfg.tables.source_sink import Source

__all__ = ["read", "sink"]


def read(label: str, files: Sequence[File], options: ReadOptions) -> Source:
    options.refuse("CSV", "sheet")
    return TextSource(label, [CsvSheet(file, options) for file in files], options)
