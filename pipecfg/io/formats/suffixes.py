"""The formats, and how a file's name tells them apart."""

from pathlib import PurePosixPath

from pipecfg.errors import UsageError

# A format is read by the module of its name in this package, through its `read(label, files, options) -> Source`.
SUFFIXES = {
    "csv": ("csv", "tsv", "tab", "psv", "txt", "dat", "log"),
    "parquet": ("parquet", "pq"),
    "excel": ("xlsx", "xlsm", "xlsb", "xls", "ods"),
    "json": ("json",),
    "jsonl": ("jsonl", "ndjson"),
}
SEPARATORS = {"csv": ",", "tsv": "\t", "tab": "\t", "psv": "|"}  # that a suffix promises
COMPRESSIONS = (".gz", ".zst", ".zip")
_FORMATS = {word: format for format, suffixes in SUFFIXES.items() for word in (format, *suffixes)}


def suffix_of(name: str) -> str:
    """In lower case, without its dot, and before that of any compression."""
    path = PurePosixPath(name.lower())
    return (PurePosixPath(path.stem) if path.suffix in COMPRESSIONS else path).suffix[1:]


def format_by_suffix(name: str) -> str | None:
    return _FORMATS.get(suffix_of(name))


def format_of(location: str, format: str | None = None) -> str:
    """The format that is asked for, or else the one that the suffix stands for.

    >>> format_of("Sales.TSV.gz"), format_of("sales.bin", "parquet")
    ('csv', 'parquet')
    """
    known = ", ".join(SUFFIXES)
    if format is not None:
        if format.lower() not in _FORMATS:
            raise UsageError(f"unknown format '{format}' (there are: {known})", format, SUFFIXES)
        return _FORMATS[format.lower()]
    if found := format_by_suffix(location):
        return found
    raise UsageError(f"the name '{location}' does not tell its format; set `format:` to one of {known}", location)
