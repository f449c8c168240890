"""The resource type `database`, saving rows by its models, and running statements."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import dropwhile
from types import GeneratorType
from typing import Annotated, Any, NotRequired, TypedDict

import polars as pl

from pipecfg.databases.commit_tokens import Destination
from pipecfg.databases.database import parse_url
from pipecfg.databases.parameters import split_statements
from pipecfg.databases.resource import DatabaseResource, ModelField
from pipecfg.databases.writable import Writable, require_writable
from pipecfg.errors import DataError, UsageError
from pipecfg.plugins import Access, Location, strategy
from pipecfg.protocols import Sql, StrategyContext, Table, UnknownUntilRun, Validator
from pipecfg.strategies.arguments import about
from pipecfg.strategies.files import valid_url
from pipecfg.tables.table import to_table

_ENDS_TRANSACTION = re.compile(r"(begin|start|commit|end|abort|rollback(?!.*\bto\b)|prepare\s+transaction)\b", re.I)
_CHANGES_ROWS = re.compile(r"(insert|update|delete|replace|load|call|with)\b", re.I)
_DEFINES = re.compile(r"(create|alter|drop|rename|truncate|grant|revoke|analyze|optimize|lock)\b(?!\s+temporary)", re.I)
FieldType = Annotated[str, Validator(lambda name: ModelField(name).dtype)]


class FieldSpec(TypedDict):
    type: FieldType
    required: NotRequired[bool]


def _check_models(models: dict[str, dict[str, object]]) -> None:
    for model, fields in models.items():
        if not fields:
            raise UsageError(f"the model '{model}' has no fields", model)
        for name in fields:
            if name.casefold() in ("id", "created_at"):
                raise UsageError(
                    f"every model has '{name}' already; leave it out, or give the field another name", name
                )


DatabaseUrl = Annotated[Location, Access(writes=True, kind="database"), valid_url]
Statements = Annotated[Location, Access(writes=True, kind="database", query="sql"), valid_url]
ModelTable = Annotated[Location, Access(writes=True, kind="database", table="model")]
Models = Annotated[dict[str, dict[str, FieldType | FieldSpec]], Validator(_check_models)]


@strategy(lazy=True, takes_input=False)
def database(context: StrategyContext, *, url: DatabaseUrl, models: Models | None = None) -> DatabaseResource:
    """A database. Each of its `models` is a table, created at first use, with `id` and `created_at`."""
    fields = {
        model: {
            name: ModelField(field) if isinstance(field, str) else ModelField(**field)
            for name, field in columns.items()
        }
        for model, columns in (models or {}).items()
    }
    resource = DatabaseResource(url.text, context.folder, fields)
    if not context.checking:
        resource.create_tables()
    return resource


def _check_insert(context: StrategyContext, *, input: Any, database: Location, model: str) -> None:
    _resource(database).model(model)
    raise UnknownUntilRun


@strategy(check=_check_insert, gives_proof=True)
def insert(context: StrategyContext, *, input: Any = None, database: ModelTable, model: str) -> Any:
    """Validate and save a record or rows by a database resource's model, and hand them on with their `id`.

    Only the model's fields are saved, all in one transaction. A value that would be rounded or cut is an error.

    - drop: id
    - insert: {database: "resource:shop", model: payments}
    """
    resource = _resource(database)
    resource.model(model)
    rows = _rows(input)
    names = rows.columns if isinstance(rows, pl.DataFrame) else {name for row in rows for name in row}
    if "id" in names:
        raise DataError("the input has an 'id' of its own, which the new one would replace; rename or drop it first")
    ids = resource.insert(model, rows, context.receipt, context.mark_moves)
    if not isinstance(input, Mapping):  # under `per: record` that would be a report for each row
        context.wrote(f"table {model} in {resource.label}", len(ids))
    if isinstance(rows, pl.DataFrame):
        return to_table(rows.with_columns(pl.Series("id", ids, pl.Int64))) if rows.width else input
    saved = [{**row, "id": id} for row, id in zip(rows, ids, strict=True)]
    return saved[0] if isinstance(input, Mapping) else saved


def _check_execute(context: StrategyContext, *, input: Any = None, database: Location, sql: Sql) -> Any:
    require_writable(database.text, "database")
    with about("sql"):
        _statements_of(sql, database.text)
    return input


@strategy(check=_check_execute, passes_on=True, gives_proof=True)
def execute(context: StrategyContext, *, input: Any = None, database: Statements, sql: Sql) -> Any:
    """Run statements in the database's own SQL, all in one transaction, and hand the input on.

    Each `${}` is a bound value, or a table's or a schema's name where it stands in double quotes in place of one.

    - execute:
        database: sqlite:///shop.db
        sql: |
          create table if not exists visits (day date, page text);
          delete from visits where day < ${since}
    """
    require_writable(database.text, "database")
    with about("sql"):
        once = bool(context.mark_moves or (context.receipt and context.receipt.must_prove))
        change = partial(_run_statements, _statements_of(sql, database.text), once=once)
        destination = Destination(database.text, database.folder, None, context.filled_tables)
        destination.commit_once(change, context.mark_moves, context.receipt)
    context.wrote(f"statements in {database.database}")
    return input


def _statements_of(sql: Sql, url: str) -> list[Sql]:
    if not (statements := split_statements(sql, [parse_url(url).get_backend_name(), "postgresql"])):
        raise UsageError("'sql' holds no statement")
    words = (_ENDS_TRANSACTION.match(statement.pieces[0]) for statement in statements)
    if word := next(filter(None, words), None):
        raise UsageError(f"the statements are one transaction already; leave out '{word[0]}'", word[0])
    return statements


def _run_statements(statements: Sequence[Sql], database: Writable, *, once: bool) -> None:
    """Run statements. With `once`, a later try must not find some of their rows committed."""
    if once and database.commits_definitions:
        later = dropwhile(lambda statement: not _CHANGES_ROWS.match(statement.pieces[0]), statements)
        if word := next(filter(None, (_DEFINES.match(statement.pieces[0]) for statement in later)), None):
            raise UsageError(
                f"this database commits at '{word[0]}', so after a failure the statements before it would run twice; "
                "put it first, or in an `execute` of its own",
                word[0],
            )
    for statement in statements:
        text, values = database.bind(statement)
        with database.execute(text, *values) as result:
            for _ in result if result.returns_rows else ():  # SQLite does the work as the rows are fetched
                pass


def _resource(location: Location) -> DatabaseResource:
    if not isinstance(location.resource, DatabaseResource):
        raise UsageError("'database' must be resource:NAME, a resource of type database that has the model", "database")
    return location.resource


def _rows(input: Any) -> Any:
    if isinstance(input, Table):
        return input.to("polars")
    rows = list(input) if isinstance(input, list | tuple | GeneratorType) else [input]
    if not all(isinstance(row, Mapping) for row in rows):
        raise UsageError("the input must be a record, a list of records or a table")
    return rows
