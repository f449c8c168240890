"""Strategies that read and write tables."""

from typing import Literal

from pipecfg.protocols import StepContext, traits
from pipecfg.strategies.arguments import TypeName
from pipecfg.tables.duties import Write, defer
from pipecfg.tables.formats.reading import ReadOptions, open_files
from pipecfg.tables.formats.writing.files import FileSink
from pipecfg.tables.plan import Scan
from pipecfg.tables.table import LazyTable


@traits(plans=True, takes_input=False, reads="path")
def read(
    context: StepContext,
    *,
    path: str,
    source: str | None = None,
    format: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    skip: int | None = None,
    header: bool | list[str] | None = None,
    types: dict[str, TypeName] | None = None,
    nulls: str | list[str | None] | None = None,
    decimal: Literal[".", ","] | None = None,
    dates: str | None = None,
) -> LazyTable:
    """Read a table from a file, a folder or a glob. Several files are stacked by column name, in name order.

    - read: orders.csv
    - read: {path: "orders*.csv", source: file, types: {id: text}}
    """
    given = {
        **{"source": source, "format": format, "separator": separator, "encoding": encoding, "skip": skip},
        **{"header": tuple(header) if isinstance(header, list) else header, "decimal": decimal, "dates": dates},
        "types": types and tuple(types.items()),
        "nulls": (nulls,) if isinstance(nulls, str) else nulls and _null_words(nulls),
    }
    options = ReadOptions(**{name: value for name, value in given.items() if value not in (None, {}, [])})  # type: ignore[arg-type]
    if any(isinstance(duty, Write) for duty in context.backlog):
        context.settle()  # this may be the file that it writes
    key = path, context.folder, options
    if key not in context.sources:
        context.sources[key] = open_files(path, context.folder, options)
    opened = context.sources[key]
    return LazyTable(lambda: Scan(opened))


def _null_words(words: list[str | None]) -> tuple[str, ...]:
    """YAML has made None of an unquoted NULL."""
    return tuple(each for word in words for each in (("NULL", "null", "Null") if word is None else (word,)))


@traits(plans=True, passes_on=True, writes="path")
def write(
    context: StepContext, input: LazyTable, path: str, format: str | None = None, separator: str | None = None
) -> LazyTable:
    """Write the table, all or nothing, and hand it on. Missing folders are made.

    - write: out/orders.parquet
    """
    defer(Write(input, FileSink(path, context.path(path), format, separator)))
    return input
