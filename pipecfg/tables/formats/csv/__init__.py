"""CSV and its relatives."""

from collections.abc import Sequence

from pipecfg.tables.ends import Source
from pipecfg.tables.formats.csv.sheet import CsvSheet
from pipecfg.tables.formats.csv.writing import sink
from pipecfg.tables.formats.files import File
from pipecfg.tables.formats.options import ReadOptions
from pipecfg.tables.formats.text.source import TextSource

__all__ = ["read", "sink"]


def read(label: str, files: Sequence[File], options: ReadOptions) -> Source:
    options.refuse("CSV", "sheet")
    return TextSource(label, [CsvSheet(file, options) for file in files], options)
