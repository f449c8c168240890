"""The resource type `database`, and saving rows by its models."""

from collections.abc import Mapping
from types import GeneratorType
from typing import Annotated, Any, NotRequired, TypedDict

import polars as pl

from pipecfg.errors import DataError, UsageError
from pipecfg.io.databases.models import Field
from pipecfg.io.databases.resource import DatabaseResource
from pipecfg.protocols import StepContext, Table, UnknownUntilRun, Validator, traits
from pipecfg.strategies.files import Database
from pipecfg.tables.table import to_table

FieldType = Annotated[str, Validator(lambda name: Field(name).dtype)]


class Column(TypedDict):
    type: FieldType
    required: NotRequired[bool]


def _sound(models: dict[str, dict[str, object]]) -> None:
    for model, fields in models.items():
        if not fields:
            raise UsageError(f"the model '{model}' has no fields", model)
        for name in fields:
            if name.casefold() in ("id", "created_at"):
                raise UsageError(
                    f"every model has '{name}' already; leave it out, or give the field another name", name
                )


Models = Annotated[dict[str, dict[str, FieldType | Column]], Validator(_sound)]


@traits(plans=True)
def database(context: StepContext, *, url: Database, models: Models | None = None) -> DatabaseResource:
    """A database. Each of its `models` is a table, created at first use, with `id` and `created_at`."""
    fields = {
        model: {name: Field(each) if isinstance(each, str) else Field(**each) for name, each in columns.items()}
        for model, columns in (models or {}).items()
    }
    resource = DatabaseResource(url, context.folder, fields)
    if not context.pending.dry:
        resource.create_tables()
    return resource


@traits(plans=True, takes_unknown=True)
def insert(context: StepContext, *, input: Any = None, database: str, model: str) -> Any:
    """Validate and save a record or rows by a database resource's model, and hand them on with their `id`.

    Only the model's fields are saved, all in one transaction. A value that would be rounded or cut is an error.

    - drop: id
    - insert: {database: "resource:shop", model: payments}
    """
    resource = _resource(database)
    resource.model(model)
    if context.pending.dry:
        raise UnknownUntilRun
    context.flush()
    rows = _rows(input)
    names = rows.columns if isinstance(rows, pl.DataFrame) else {name for row in rows for name in row}
    if "id" in names:
        raise DataError("the input has an 'id' of its own, which the new one would replace; rename or drop it first")
    ids = resource.insert(model, rows)
    if not isinstance(input, Mapping):  # under `per: record` that would be a report for each row
        context.wrote(f"table {model} in {resource.label}", len(ids))
    if isinstance(rows, pl.DataFrame):
        return to_table(rows.with_columns(pl.Series("id", ids, pl.Int64))) if rows.width else input
    saved = [{**row, "id": id} for row, id in zip(rows, ids, strict=True)]
    return saved[0] if isinstance(input, Mapping) else saved


def _resource(value: object) -> DatabaseResource:
    if not isinstance(value, DatabaseResource):
        raise UsageError("'database' must be resource:NAME, a resource of type database that has the model", "database")
    return value


def _rows(input: Any) -> Any:
    if isinstance(input, Table):
        return input.to("polars")
    rows = list(input) if isinstance(input, list | tuple | GeneratorType) else [input]
    if not all(isinstance(row, Mapping) for row in rows):
        raise UsageError("the input must be a record, a list of records or a table")
    return rows
