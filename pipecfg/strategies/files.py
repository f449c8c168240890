"""Strategies that read and write tables."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from typing import Annotated, Any, Literal, cast

from pipecfg.column import EMPTY, TEXT, type_name
from pipecfg.errors import DataError, NotFound, UsageError
from pipecfg.expressions.functions import call
from pipecfg.formats.new_files import without_old_rows
from pipecfg.formats.options import Condition, Mode, WriteOptions
from pipecfg.formats.read import OpenSources, ReadOptions, open_new_files
from pipecfg.formats.registry import EXCEL, format_of
from pipecfg.plugins import Access, Location, ReadPath, WritePath, strategy
from pipecfg.protocols import Sql, StrategyContext, UnknownUntilRun, Validator, loaded_class
from pipecfg.security.confinement import guard
from pipecfg.storage.locations import LoopItem, is_web
from pipecfg.storage.workers import has_workers
from pipecfg.strategies.arguments import Charts, Formula, Names, SheetSpec, TypeName, about, find_columns
from pipecfg.tables.actions import Count, Write
from pipecfg.tables.plan import Filter, Plan, Scan, Select
from pipecfg.tables.rules import set_aside
from pipecfg.tables.table import LazyTable, refuse_if_forked, unknown_table


def _check_url(url: str) -> None:
    from pipecfg.databases.database import check_url

    check_url(url)


valid_url = Validator(_check_url)
ReadTable = Annotated[Location, Access(writes=False, kind="database", table="table", query="query"), valid_url]
Storage = Annotated[dict[str, Any], Validator(lambda options: guard().storage(options))]
WriteTable = Annotated[Location, Access(writes=True, kind="database", table="table"), valid_url]


@strategy(lazy=True, takes_input=False, rejects=True)
def read(
    context: StrategyContext,
    *,
    path: ReadPath | None = None,
    source: str | None = None,
    format: str | None = None,
    sheet: str | list[str] | None = None,
    range: str | None = None,
    records: str | None = None,
    separator: str | None = None,
    widths: list[int] | None = None,
    multiline: bool | None = None,
    encoding: str | None = None,
    skip: int | None = None,
    header: bool | list[str] | None = None,
    header_rows: int | None = None,
    footer: int | None = None,
    odd_rows: Literal["keep", "drop"] | None = None,
    rename: dict[str, str] | Literal[False] | None = None,
    types: dict[str, TypeName] | None = None,
    nulls: str | list[str | None] | None = None,
    decimal: Literal[".", ","] | None = None,
    dates: str | None = None,
    version: int | None = None,
    storage: Storage | None = None,
    database: ReadTable | None = None,
    table: str | None = None,
    query: Sql | None = None,
) -> LazyTable:
    """Read a table from a file, a folder, a glob or a URL; or from a `database`, by `table` or `query`.

    Several files are stacked by column name, in name order, and `source` names a column for each row's file or
    sheet. The layout and the types are found in the file; the other options settle what is ambiguous.
    `sheet` takes a name, a glob or a list, and `range` cells such as `B3:F40` or an Excel table's name. `records` is
    the dotted path to the rows in JSON or XML, and `widths` has the characters of each column of fixed width.
    `version` is that of a Delta Lake table, and `storage` has an object store's options.
    In a `query`, each `${}` is a bound value.

    - read: orders.csv
    - read: {path: "orders*.csv", source: file, types: {id: text}}
    """
    for_files = _without_unset(
        **{
            "source": source,
            "format": format,
            "range": range,
            "records": records,
            "separator": separator,
            "encoding": encoding,
        },
        **{"skip": skip, "header_rows": header_rows, "footer": footer, "decimal": decimal, "dates": dates},
        multiline=multiline,
        odd_rows=odd_rows,
        sheet=tuple(sheet) if isinstance(sheet, list) else sheet,
        widths=None if widths is None else tuple(widths),
        **{"version": version, "storage": _store_options(path, storage)},
        header=tuple(header) if isinstance(header, list) else header,
        rename=tuple(rename.items()) if isinstance(rename, dict) else rename,
        types=tuple((types or {}).items()),
        nulls=(nulls,) if isinstance(nulls, str) else _null_words(nulls or []),
    )
    _require_one_location("read", path, for_files, database, _without_unset(table=table, query=query))
    if database and (table is None) == (query is None):
        raise UsageError("reading a database takes either 'table' or 'query'", "database")
    refuse_if_forked()
    if database and context.checking:
        return _describe(context, database, table, query)
    if database:
        from pipecfg.databases.read import read_database
        from pipecfg.strategies.look_ahead import needs_of_next_steps

        narrowing = partial(needs_of_next_steps, context)
        fetch = partial(read_database, database.text, database.folder, table, query, context.increment, narrowing)
        if query and any(place.text == database.text for place in context.only_written_to()):
            from pipecfg.write.in_place import UnfetchedQuery

            if (unfetched := UnfetchedQuery.of(database, query, fetch)) is not None:
                return unfetched
        opened = fetch()
    else:
        assert path
        options = ReadOptions(**for_files, rejects=context.rejects is not None)
        location = path.local_text if path.is_local else path.text
        if context.increment and context.increment.files is not None:
            opened = open_new_files(location, path.folder, options, context.increment, context.later_outputs)
        else:
            opened = context.shared(OpenSources).open(
                location, path.folder, options, head_only=context.checking, outputs=context.later_outputs
            )
    if note := opened.note():
        context.note(note)
    rows = LazyTable(lambda: Scan(opened))
    if path and context.increment and has_workers():  # or all the old rows would be brought to the driver
        rows = rows.then(partial(without_old_rows, context.increment))
    if context.rejects:
        rejected = opened.rejected()
        rejected.made_of = opened.made_of and (opened.made_of[0], (opened.made_of[1], "rejected"))
        return set_aside(context, LazyTable(lambda: Scan(rejected)), rows)
    return rows


def _store_options(path: Location | None, storage: dict[str, Any] | None) -> dict[str, Any] | None:
    if storage is not None and (path is None or is_web(path.text)):
        raise UsageError("'storage' goes with a 'path' in a store, such as s3://", "storage")
    if storage:
        guard().storage(storage)
    return storage  # which a local path, standing in for the store's, does not use


def _null_words(words: list[str | None]) -> tuple[str, ...]:
    """Return the spellings of null. YAML has made None of an unquoted NULL."""
    return tuple(spelling for word in words for spelling in (("NULL", "null", "Null") if word is None else (word,)))


def _describe(context: StrategyContext, database: Location, table: str | None, query: Sql | None) -> LazyTable:
    from pipecfg.databases.read import describe

    try:
        columns = describe(database.text, database.folder, table, query)
    except NotFound:
        if not getattr(database.resource, "models", None):  # whose tables are made when the run opens it
            raise
        columns = None
    if columns is None:
        raise UnknownUntilRun
    return unknown_table(context.spec, columns)


def _is_repeatable(arguments: Mapping[str, Any]) -> bool:
    from pipecfg.write.change import effect_of

    return not effect_of(arguments).appends


@strategy(lazy=True, passes_on=True, repeatable=_is_repeatable)
def write(
    context: StrategyContext,
    input: LazyTable | None,
    path: WritePath | None = None,
    format: str | None = None,
    sheet: str | None = None,
    sheets: dict[str, LazyTable | SheetSpec] | None = None,
    title: str | None = None,
    formats: dict[str, str] | None = None,
    totals: Names | None = None,
    chart: Charts | None = None,
    separator: str | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
    partition_by: Names | None = None,
    database: WriteTable | None = None,
    table: str | None = None,
    mode: Mode | None = None,
    key: Names | None = None,
    formulas: Literal["mark", "keep"] | None = None,
    new_columns: Literal["add", "fail"] | None = None,
    delete_when: Formula | None = None,
    where: Formula | None = None,
    storage: Storage | None = None,
    missing_columns: Literal["keep", "clear", "fail"] | None = None,
    delete_missing: bool = False,
    at: str | None = None,
    subtotals: str | None = None,
    highlight: dict[str, Formula] | None = None,
    split_by: Names | None = None,
) -> LazyTable | None:
    """Write the table to a file or a `database`, all or nothing, and hand it on. Missing folders are made.

    `sheet` replaces one sheet of a workbook and keeps the others; `sheets` writes a whole workbook, from a table
    for each name. `partition_by` writes a folder for each value. Unless `mode` is set, a file is replaced and a
    database table is created. `upsert` replaces the rows that have the same `key`, and `replace_partitions` the
    partitions that have rows. With `where`, `replace` replaces only the rows for which that is true. `history` keeps
    every version of each `key`, with `valid_from` and `valid_to`; `at` names the column that dates a version.

    With a `key`, `delete_when` deletes the rows for which it is true, and `delete_missing` the keys that the new rows
    lack. A column that they lack is then an error, unless `missing_columns` is `keep` or `clear`.
    `new_columns: add` adds the columns that the target lacks, and widens its types. See [modes](writing.md#modes).
    `formulas: keep` writes text such as `=1+1` into CSV without a `'` before it. `storage` has an object store's
    options.

    A sheet takes a `title`, number `formats`, `totals`, `subtotals` for each value of a column, a condition to
    `highlight` a column's cells by, and a `chart` in the words of `plot`: beside `path`, or beside its `table` under
    `sheets`. See [reports](workbooks.md#reports).

    `split_by` writes [a file for each value](writing.md#a-file-for-each-value) of a column that the path has in braces.
    Each sheet gets only that value's rows, unless it says `shared: true`.

    - write: out/orders.parquet
    - write: {path: out/orders.xlsx, title: Orders, formats: {amount: "$#,##0.00"}, totals: amount}
    - write: {path: "out/{country}.xlsx", split_by: country, subtotals: status, highlight: {amount: amount > 100}}
    - write: {database: "sqlite:///shop.db", table: orders, mode: upsert, key: id}
    """
    for_files = _without_unset(format=format, sheet=sheet, sheets=sheets, separator=separator, formulas=formulas)
    for_files |= _without_unset(decimal=decimal, encoding=encoding, split_by=split_by)
    layout = _without_unset(title=title, formats=formats, totals=totals, chart=chart)
    layout |= _without_unset(subtotals=subtotals, highlight=highlight)
    _require_one_location("write", path, for_files | layout, database, _without_unset(table=table))
    from pipecfg.write.change import check_options, effect_of

    options = WriteOptions(format, separator, sheet, decimal, encoding, mode=mode, formulas=formulas)
    options = replace(options, started=context.started)
    options = replace(options, new_columns=new_columns, delete_when=_condition(delete_when), where=_condition(where))
    options = replace(options, missing_columns=missing_columns, delete_missing=delete_missing, at=at)
    options = replace(options, storage=_store_options(path, storage))
    check_options(options, has_key=bool(key))
    if database and effect_of(options).by_partition != bool(partition_by):
        message = "for a database table, `mode: replace_partitions` and `partition_by` go together"
        raise UsageError(message, "partition_by" if partition_by else mode)
    if isinstance(query := cast(Any, input), loaded_class("pipecfg.write.in_place", "UnfetchedQuery")):
        if database and table and query.suits(database, options):
            _, named = _with_columns(query, options, None, partition_by=partition_by, key=key, at=None)
            if query.write_in_place(database, table, _claim_table(database, table, named)):
                return input
        input = query.fetched()
    if options.where and input is not None:
        _require_within(input, options.where)
    if input is None and not sheets:
        raise UsageError("the input must be a table, not None")
    if sheets or layout:  # only then are workbooks and charts imported
        from pipecfg.strategies.sheets import lay_out, sheet_specs
    specs = sheet_specs(sheets, layout) if sheets else {"": cast(SheetSpec, {"table": input, **layout})}
    if path and layout and format_of(path.text, format) is not EXCEL:
        word = next(iter(layout))
        raise UsageError(f"`{word}` needs a workbook, such as an .xlsx file", word)
    if path and split_by:
        from pipecfg.strategies.splitting import write_split

        write_split(context, path, split_by, specs, replace(options, partition_by=tuple(partition_by or ())))
    elif path and sheets:
        from pipecfg.write.single_file import write_sheets

        write_sheets(context, path.text, {name: lay_out(spec) for name, spec in specs.items()}, options)
    else:
        assert input is not None
        rows, options = _with_columns(input, options, delete_when, partition_by=partition_by, key=key, at=at)
        if delete_missing:
            _guard_deletions(input, cast(Location, path or database), table)
        if database:
            _write_to_database(rows, database, table, options)
            return input
        from pipecfg.write.file_sink import TableFormats, sink_for

        assert path
        if layout:
            rows, resolved = lay_out(specs[""] | {"table": rows})
            options = replace(options, layout=resolved)
        if sink := sink_for(path, options, context.shared(TableFormats), rows, checking=context.checking):
            Write(rows, sink).defer()
    return input


def _with_columns(
    input: LazyTable, options: WriteOptions, delete_when: Sql | None, **named: Names | None
) -> tuple[LazyTable, WriteOptions]:
    """Return the rows with every column that the write names, and the options with the rows' own spellings."""
    found = {}
    for argument, names in named.items():
        with about(argument):
            found[argument] = _find_columns(input, names)
    options = replace(options, partition_by=found["partition_by"], key=found["key"], at=next(iter(found["at"]), None))
    needed = chain(*found.values(), options.where.names if options.where and not input.columns else ())
    rows = reduce(LazyTable.assuming, needed, input)  # a table without rows may lack them
    if (deletions := options.delete_when) and (input.columns or not input.open):
        with about("delete_when", delete_when):
            rows.then(lambda plan: Filter(plan, deletions.is_true(plan.columns)))  # for its faults
    if options.at and rows.types_known:
        from pipecfg.formats.charts import is_continuous

        dtype = rows.columns[options.at]
        if options.at in options.key or not (dtype in (TEXT, EMPTY) or is_continuous(dtype)):
            problem = "is part of the key" if options.at in options.key else f"is {type_name(dtype)}"
            raise UsageError(f"`at` names a column of dates, times or numbers, but '{options.at}' {problem}", "at")
    return rows, options


def _guard_deletions(rows: LazyTable, target: Location, table: str | None) -> None:
    """Fail before a write with `delete_missing` if it would delete every row, or those of another item of a loop."""

    def refuse(count: int) -> None:
        if not count:
            raise DataError("there are no rows, so `delete_missing` would delete all; `mode: replace` empties a target")

    advice = "leave out `delete_missing`, or write once after the loop"
    LoopItem().claim((target.identity, table and table.casefold(), "keys"), f"the rows of {target}", advice)
    Count(rows, refuse).defer()


def _condition(sql: Sql | None) -> Condition | None:
    if sql is None:
        return None
    from pipecfg.expressions.functions import StoppedClock
    from pipecfg.sql.bind import bind_condition
    from pipecfg.sql.parse import column_names

    return Condition(str(sql), column_names(sql), StoppedClock(partial(bind_condition, sql)))


def _require_within(rows: LazyTable, where: Condition) -> None:
    """Fail before the write if a new row is outside `where`, since the next such write would not replace it."""

    def refuse(count: int) -> None:
        if count:
            raise DataError(f"'where' is not true for {count:,} of the new rows; filter them out, or widen it")

    with about("where"):
        Count(rows.then(lambda plan: Filter(plan, call("not", where.is_true(plan.columns)))), refuse).defer()


def _write_to_database(rows: LazyTable, database: Location, table: str | None, options: WriteOptions) -> None:
    from pipecfg.write.database_sink import DatabaseSink

    if table is None:
        raise UsageError("writing to a database takes a 'table'", "database")
    options = _claim_table(database, table, options)
    Write(rows, DatabaseSink(database.text, database.folder, table, options, rows)).defer()


def _claim_table(database: Location, table: str, options: WriteOptions) -> WriteOptions:
    """Return the options with their mode. Raise if another item of a loop replaces the same rows."""
    from pipecfg.write.change import effect_of

    options = replace(options, mode=options.mode or "create")
    if (effect := effect_of(options)).by_condition or not (effect.keeps_rows or effect.must_be_new):
        advice = "use `mode: append` or `mode: upsert`, or write once after the loop"
        place = (database.identity, table.casefold(), *([options.where.text] if options.where else []))
        LoopItem().claim(place, f"table {database}", advice)
    return options


def _find_columns(table: LazyTable, names: Names | None) -> tuple[str, ...]:
    """Return the columns as the table spells them. A table whose columns are not known yet has any."""
    if not names:
        return ()

    def keys(plan: Plan) -> Plan:
        plan.require_keys(found := find_columns(names, plan.columns))
        return Select(plan, plan.kept(found))

    return tuple(table.then(keys).columns)


def _without_unset(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None and value != ()}


def _require_one_location(
    verb: str,
    path: Location | None,
    for_files: dict[str, Any],
    database: Location | None,
    for_databases: dict[str, Any],
) -> None:
    if (path is None) == (database is None):
        raise UsageError(f"'{verb}' takes either a 'path' or a 'database'")
    if name := next(iter(for_files if database else for_databases), None):
        raise UsageError(f"'{name}' goes with '{'path' if database else 'database'}'", name)
