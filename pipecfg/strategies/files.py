"""Strategies that read and write tables."""

from typing import Annotated, Any, Literal

from pipecfg.errors import UsageError
from pipecfg.io.atomic.files import FileSink
from pipecfg.io.atomic.options import WriteOptions
from pipecfg.io.read import ReadOptions, open_files
from pipecfg.protocols import Sql, StepContext, UnknownUntilRun, Validator, traits
from pipecfg.strategies.arguments import Names, TypeName, about, find_columns
from pipecfg.tables.pending import Write, defer
from pipecfg.tables.plan import Scan
from pipecfg.tables.rejects import set_aside
from pipecfg.tables.source_sink import Sink, Source
from pipecfg.tables.table import LazyTable


def _check_url(url: str) -> None:
    from pipecfg.io.databases.connecting import check_url

    check_url(url)


Database = Annotated[str, Validator(_check_url)]


def _url_of(database: object) -> str:
    if isinstance(database, str):
        return database
    from pipecfg.io.databases.resource import DatabaseResource

    if not isinstance(database, DatabaseResource):
        raise UsageError("'database' must be a URL, or a resource of type database", "database")
    return database.url


@traits(plans=True, takes_input=False, reads="path", rejects=True)
def read(
    context: StepContext,
    *,
    path: str | None = None,
    source: str | None = None,
    format: str | None = None,
    sheet: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    skip: int | None = None,
    header: bool | list[str] | None = None,
    types: dict[str, TypeName] | None = None,
    nulls: str | list[str | None] | None = None,
    decimal: Literal[".", ","] | None = None,
    dates: str | None = None,
    database: Database | None = None,
    table: str | None = None,
    query: Sql | None = None,
) -> LazyTable:
    """Read a table from a file, a folder, a glob or a URL; or from a `database`, by `table` or `query`.

    Several files are stacked by column name, in name order, and `source` names a column for each row's file or
    sheet. The layout and the types are found in the file; the other options settle what is ambiguous.
    In a `query`, each `${}` is a bound value.

    - read: orders.csv
    - read: {path: "orders*.csv", source: file, types: {id: text}}
    """
    for_files = _given(
        **{"source": source, "format": format, "sheet": sheet, "separator": separator, "encoding": encoding},
        **{"skip": skip, "decimal": decimal, "dates": dates},
        header=tuple(header) if isinstance(header, list) else header,
        types=tuple((types or {}).items()),
        nulls=(nulls,) if isinstance(nulls, str) else _null_words(nulls or []),
    )
    _one_place("read", path, for_files, database, _given(table=table, query=query))
    if database and (table is None) == (query is None):
        raise UsageError("reading a database takes either 'table' or 'query'", "database")
    if any(isinstance(duty, Write) for duty in context.pending):
        context.flush()  # this may be what it writes
    if database:
        opened = _from_database(context, _url_of(database), table, query)
    else:
        options = ReadOptions(**for_files, rejects=context.rejects is not None)
        if (key := (path, context.folder, options)) not in context.sources:
            context.sources[key] = open_files(str(path), context.folder, options)
        opened = context.sources[key]
    rows = LazyTable(lambda: Scan(opened))
    if context.rejects:
        rejected = opened.rejected()
        rejected.made_of = opened.made_of and (opened.made_of[0], (opened.made_of[1], "rejected"))
        return set_aside(context, LazyTable(lambda: Scan(rejected)), rows)
    return rows


def _null_words(words: list[str | None]) -> tuple[str, ...]:
    """YAML has made None of an unquoted NULL."""
    return tuple(each for word in words for each in (("NULL", "null", "Null") if word is None else (word,)))


def _from_database(context: StepContext, url: str, table: str | None, query: Sql | None) -> Source:
    from pipecfg.io.databases.reading import read_database

    if context.pending.dry:
        raise UnknownUntilRun
    return read_database(url, context.folder, table, query)


@traits(plans=True, passes_on=True, writes="path")
def write(
    context: StepContext,
    input: LazyTable | None,
    path: str | None = None,
    format: str | None = None,
    sheet: str | None = None,
    sheets: dict[str, LazyTable] | None = None,
    separator: str | None = None,
    partition_by: Names | None = None,
    database: Database | None = None,
    table: str | None = None,
    mode: Literal["create", "append", "replace", "upsert"] | None = None,
    key: Names | None = None,
) -> LazyTable | None:
    """Write the table to a file or a `database`, all or nothing, and hand it on. Missing folders are made.

    `sheet` replaces one sheet of a workbook and keeps the others; `sheets` writes a whole workbook, from a table
    for each name. `partition_by` writes a folder for each value. `mode` is `create` unless it is set; `upsert`
    replaces the rows that have the same `key`.

    - write: out/orders.parquet
    - write: {database: "sqlite:///shop.db", table: orders, mode: upsert, key: id}
    """
    for_files = _given(format=format, sheet=sheet, sheets=sheets, separator=separator, partition_by=partition_by)
    _one_place("write", path, for_files, database, _given(table=table, mode=mode, key=key))
    if sheets:
        from pipecfg.io.atomic.workbooks import write_sheets

        write_sheets(context, str(path), sheets, WriteOptions(format, separator, sheet))
    elif input is None:
        raise UsageError("the input must be a table, not None")
    elif database:
        defer(Write(input, _to_database(context, input, _url_of(database), table, mode or "create", key)))
    else:
        with about("partition_by"):
            options = WriteOptions(format, separator, sheet, _columns(input, partition_by))
        defer(Write(input, FileSink(str(path), context.folder, options)))
    return input


def _to_database(
    context: StepContext, rows: LazyTable, url: str, table: str | None, mode: Any, key: Names | None
) -> Sink:
    from pipecfg.io.databases.writing import DatabaseSink

    if table is None:
        raise UsageError("writing to a database takes a 'table'", "database")
    if (mode == "upsert") != bool(key):
        raise UsageError(
            "`mode: upsert` and `key`, the columns that identify a row, go together", "key" if key else mode
        )
    with about("key"):
        return DatabaseSink(url, context.folder, table, mode, _columns(rows, key))


def _columns(table: LazyTable, names: Names | None) -> tuple[str, ...]:
    return tuple(find_columns(names, table.columns)) if table.columns else ()


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None and value != ()}


def _one_place(
    verb: str, path: str | None, for_files: dict[str, Any], database: str | None, for_databases: dict[str, Any]
) -> None:
    if (path is None) == (database is None):
        raise UsageError(f"'{verb}' takes either a 'path' or a 'database'")
    for name in for_files if database else for_databases:
        raise UsageError(f"'{name}' goes with '{'path' if database else 'database'}'", name)
