"""Finds a format by its name or by a file's suffix: a standard one, or else one that an installed package adds."""

import posixpath
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipecfg.errors import UsageError
from pipecfg.io.formats.base import Format

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

COMPRESSIONS = (".gz", ".zst", ".zip")


def _call(module: str, function: str, *arguments: object) -> Any:
    return getattr(import_module(f"pipecfg.io.formats.{module}"), function)(*arguments)


def _lazy(module: str, function: str) -> Callable[..., Any]:
    """Return a function that imports its module only when it is called."""
    return partial(_call, module, function)


_VALUE_OPTIONS = ("encoding", "types", "nulls", "decimal", "dates", "rename")
_CSV_OPTIONS = ("separator", "multiline", "skip", "header", "header_rows", "footer", *_VALUE_OPTIONS)

CSV = Format(
    "csv",
    ("csv", "tsv", "tab", "psv", "txt", "dat", "log"),
    generic_suffixes=("txt", "dat", "log"),
    title="CSV",
    open=_lazy("csv.sheet", "open_csv"),
    read_options=_CSV_OPTIONS,
    sink=_lazy("csv.writer", "sink"),
    check_write=_lazy("csv.writer", "check_write"),
    merge=_lazy("concatenate", "append_rows"),
    append=_lazy("csv.writer", "append"),
    drop_rows=_lazy("csv.writer", "drop_rows"),
    write_options=("separator", "formulas"),
)
PARQUET = Format(
    "parquet",
    ("parquet", "pq"),
    title="Parquet",
    open=_lazy("parquet", "ParquetSource"),
    read_options=("rename",),
    native_scan=True,
    sink=_lazy("parquet", "sink"),
    merge=_lazy("parquet", "merge"),
    compression=False,
)
EXCEL = Format(
    "excel",
    ("xlsx", "xlsm", "xlsb", "xls", "ods"),
    open=_lazy("excel.reader", "open_excel"),
    read_options=("sheet", *_CSV_OPTIONS),  # a file that is named like a workbook may hold CSV text
    save=_lazy("excel.writer", "save"),
    check_write=_lazy("excel.writer", "check_write"),
    write_options=("sheet",),
    compression=False,
    partitions=False,
)
JSON = Format(
    "json",
    ("json",),
    title="JSON",
    open=_lazy("json.source", "JsonSource"),
    read_options=_VALUE_OPTIONS,
    save=_lazy("json.writer", "save_array"),
    partitions=False,
)
JSON_LINES = Format(
    "jsonl",
    ("jsonl", "ndjson"),
    title="JSON",
    open=JSON.open,  # the content tells the two apart better than a name does
    read_options=_VALUE_OPTIONS,
    save=_lazy("json.writer", "save_lines"),
    append=_lazy("json.writer", "append_lines"),
    drop_rows=_lazy("json.writer", "drop_lines"),
    merge=_lazy("concatenate", "append_rows"),
)
DELTA = Format(
    "delta",
    title="Delta Lake",
    open_tables=_lazy("delta.source", "DeltaSource"),
    table_sink=_lazy("delta.sink", "DeltaSink"),
    marker="_delta_log",
    read_options=("version", "rename"),
)
STANDARD_FORMATS = (CSV, PARQUET, EXCEL, JSON, JSON_LINES, DELTA)
DEFAULT_FOLDER_FORMAT = PARQUET

_STANDARD = {word: format for format in STANDARD_FORMATS for word in (format.name, *format.suffixes)}


def suffix_of(name: str) -> str:
    """Return the suffix before that of any compression, in lower case and without its dot."""
    stem, suffix = posixpath.splitext(name.lower().rstrip("/"))
    return (posixpath.splitext(stem)[1] if suffix in COMPRESSIONS else suffix)[1:]


def format_by_suffix(name: str) -> Format | None:
    """Return the format that a file's suffix stands for, if any."""
    found = _lookup(suffix) if (suffix := suffix_of(name)) else None
    return None if found and found.marker else found


def format_of(location: str, format: str | None = None) -> Format:
    """Return the format that is named, or else the one that the location's suffix stands for.

    >>> format_of("Sales.TSV.gz").name, format_of("sales.bin", "parquet").name
    ('csv', 'parquet')
    """
    if found := format_by_suffix(location) if format is None else _lookup(format.lower()):
        return found
    names = list(dict.fromkeys([*(each.name for each in STANDARD_FORMATS), *_entry_points(*sys.path)]))
    known = ", ".join(names)
    if format is not None:
        raise UsageError(f"unknown format '{format}' (there are: {known})", format, names)
    if suffix_of(location):
        for entry in _entry_points(*sys.path).values():
            _load(entry)  # one that cannot be loaded may be the one with this suffix
    raise UsageError(f"the name '{location}' does not tell its format; set `format:` to one of {known}", location)


def _lookup(word: str) -> Format | None:
    if word in _STANDARD:
        return _STANDARD[word]
    installed = _entry_points(*sys.path)
    if word in installed:
        return _load(installed[word])
    # Only a loaded format tells its suffixes. A stray file must not fail a read because of an unrelated package.
    for entry in installed.values():
        with suppress(UsageError):
            if word in (format := _load(entry)).suffixes:
                return format
    return None


@lru_cache(maxsize=1)
def _entry_points(*search_path: str) -> dict[str, "EntryPoint"]:
    """Return the installed formats by name. The argument renews the cached answer when `sys.path` changes."""
    from importlib.metadata import entry_points

    return {entry.name.lower(): entry for entry in entry_points(group="pipecfg.formats")}


def _load(entry: "EntryPoint") -> Format:
    try:
        format = entry.load()
        if not isinstance(format, Format) or format.name != entry.name:
            raise TypeError(f"{entry.value} is not a Format named '{entry.name}'")
        if isinstance(format.suffixes, str) or any(each != each.lower().lstrip(".") for each in format.suffixes):
            raise ValueError("its suffixes must be a tuple of words in lower case, without dots")
    except Exception as error:  # the package's own code may raise anything
        raise UsageError(f"the format '{entry.name}' cannot be loaded: {error}", entry.name) from error
    return replace(format, version=format.version or (entry.dist.version if entry.dist else ""))
