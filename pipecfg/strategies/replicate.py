"""The strategy that keeps copies of a database's tables."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from threading import Lock
from typing import Annotated, Any

import polars as pl

from pipecfg.column import INTEGER, TEXT
from pipecfg.databases.catalogue import ask
from pipecfg.databases.database import Database, database_class, parse_url
from pipecfg.databases.snapshot import TableName, find_tables, snapshot
from pipecfg.databases.writable import Writable, require_writable, writable_transaction
from pipecfg.errors import DataError, NotFound, PipelineError, Refused, UsageError
from pipecfg.plugins import Access, Location, strategy
from pipecfg.protocols import StrategyContext, raise_if_late
from pipecfg.storage.locations import LoopItem
from pipecfg.strategies.arguments import Names, about
from pipecfg.strategies.databases import DatabaseUrl
from pipecfg.strategies.files import valid_url
from pipecfg.tables.table import LazyTable, refuse_if_forked, to_table, unknown_table
from pipecfg.text import counting
from pipecfg.write.replica import Origin, Outcome, replicate_table

SourceUrl = Annotated[Location, Access(writes=False, kind="database"), valid_url]
Copies = dict[TableName, Location]
_OUTPUT = {"table": TEXT, "added": INTEGER, "changed": INTEGER, "deleted": INTEGER}


class _Origins(dict[tuple[str, str], Origin]):
    """The source of each copy that a run has made."""


def _tables_used(arguments: Mapping[str, Any]) -> list[Location] | None:
    """Return each table that the step reads or writes, or None if the source does not tell."""
    source, to = arguments["from"], arguments["to"]
    copies = _foresee_copies(source, to, arguments.get("tables", "*"), arguments.get("schema"))
    return [*(replace(source, table=str(table)) for table in copies), *copies.values()] if copies else None


def _foresee_copies(source: Location, to: Location, tables: Names, schema: str | None) -> Copies | None:
    _require_kinds(source, to)
    patterns = _patterns(tables)

    def find(database: Database) -> Copies:
        assert isinstance(database, Writable)
        return _copies(database, find_tables(database, patterns, source.text), source, to, schema)

    return ask(source.text, source.folder, find)


def _check_replicate(
    context: StrategyContext,
    from_: Location,
    /,
    *,
    to: Location,
    tables: Names = "*",
    schema: str | None = None,
    cursor: str | None = None,
) -> LazyTable:
    try:
        _foresee_copies(from_, to, tables, schema)
    except NotFound:
        if not getattr(from_.resource, "models", None):  # whose tables are made when the run opens it
            raise
    return unknown_table(context.spec, _OUTPUT)


@strategy(check=_check_replicate, takes_input=False, repeatable=True, locations=_tables_used)
def replicate(
    context: StrategyContext,
    from_: SourceUrl,
    /,
    *,
    to: DatabaseUrl,
    tables: Names = "*",
    schema: str | None = None,
    cursor: str | None = None,
) -> LazyTable:
    """Make tables of one database equal to those of another, all as of one moment.

    `tables` takes names and globs, and leaves out those after a `!`. The copies go into `schema`, which is made if it
    is missing. Of a table with a primary key and the column `cursor`, only the keys and the changed rows are sent; any
    other is replaced. The output has each `table` with its rows `added`, `changed` and `deleted`. See
    [the warehouse](warehouse.md).

    - write: {database: "sqlite:///sales.db", table: orders, mode: upsert, key: id}
    - replicate: {from: "sqlite:///sales.db", to: "sqlite:///copy.db", tables: ["*", "!tmp_*"], cursor: ordered}
    """
    refuse_if_forked()
    _require_kinds(from_, to)
    one_writer = Lock() if _is_file(to) else nullcontext()

    def copy_table(step: StrategyContext, table: TableName) -> Outcome | str:
        raise_if_late()
        try:
            with one_writer:
                outcome = replicate_table(source, table, origins[table], copies[table], cursor)
        except Refused:
            raise
        except Exception as error:
            return f"{table}: {error if isinstance(error, PipelineError) else repr(error)}"
        step.wrote(f"table {copies[table]}", sum(outcome.counts))
        return outcome

    with snapshot(from_.text, from_.folder, _patterns(tables)) as source:
        with source.reading() as database:
            copies = _copies(database, source.tables, from_, to, schema)
            origins = {table: (from_.identity, database.schema_of(str(table)), table.name) for table in copies}
        for table, copy in copies.items():
            place = copy.identity, str(copy.table).casefold()
            LoopItem().claim(place, f"table {copy}", "put the item in `schema`")
            if context.shared(_Origins).setdefault(place, origins[table]) != origins[table]:
                raise UsageError(f"this run has copied another table to {copy}; give each source its own `schema`")
        with writable_transaction(to.text, to.folder):
            pass  # a target that cannot be reached is one error, and not one for each table
        results = dict(zip(copies, context.map(copy_table, list(copies)), strict=True))
    done = {str(table): outcome for table, outcome in results.items() if isinstance(outcome, Outcome)}
    if failures := [result for result in results.values() if isinstance(result, str)]:
        summary = f"{len(failures):,} of {counting(len(copies), 'table')} could not be replicated"
        raise DataError(f"{summary}: {failures[0]}" if len(failures) == 1 else "\n".join([summary, *failures]))
    if cursor and not any(outcome.has_cursor for outcome in done.values()):
        context.note(f"no table has both a primary key and the column '{cursor}', so all were fetched whole")
    return to_table(pl.DataFrame([(table, *outcome.counts) for table, outcome in done.items()], _OUTPUT, orient="row"))


def _is_file(database: Location) -> bool:
    return not database.identity.startswith("database:")


def _patterns(tables: Names) -> list[str]:
    patterns = [tables] if isinstance(tables, str) else list(tables)
    if not patterns:
        raise UsageError("'tables' is empty; leave it out to copy all tables", "tables")
    return patterns


def _require_kinds(source: Location, to: Location) -> None:
    with about("to"):
        require_writable(to.text, "to")
    if not issubclass(database_class(source.text), Writable):
        kind = parse_url(source.text).get_backend_name()
        raise UsageError(f"{kind} databases cannot be replicated without a plug-in; use `read` and `write`", "from")


def _copies(
    database: Writable, tables: Sequence[TableName], source: Location, to: Location, schema: str | None
) -> Copies:
    """Return where each table's copy lies. Raise if that is the place of another copy, or of a source."""
    copies = {table: replace(to, table=str(TableName(schema or table.schema, table.name))) for table in tables}
    taken: dict[str, TableName] = {}
    for table, copy in copies.items():
        if (other := taken.setdefault(str(copy.table).casefold(), table)) != table:
            raise UsageError(f"'{other}' and '{table}' would both be copied to {copy}; give each a `schema` of its own")
    if source.identity == to.identity:
        if _is_file(source):
            raise UsageError("'from' and 'to' are the same file", "to")
        own_schemas = {str(database.schema_of(str(table))).casefold() for table in tables}
        if not schema or schema.casefold() in own_schemas:
            raise UsageError("the tables would be copied onto themselves; set another `schema`, or another 'to'", "to")
    return copies
