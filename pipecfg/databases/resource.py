"""The resource type `database`: creates its models' tables, and inserts validated rows."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby
from pathlib import Path
from typing import Any, Self
from uuid import UUID

import polars as pl
from sqlalchemy import Engine, create_engine

from pipecfg.column import BOOLEAN, TEXT, TIMESTAMP, TIMESTAMPTZ, find_column, parse_type
from pipecfg.databases.column_types import ColumnType, cast_for_column, cast_lossless
from pipecfg.databases.commit_tokens import Destination
from pipecfg.databases.database import FILE_KINDS, database_class, database_label, parse_url
from pipecfg.databases.marks import Marks
from pipecfg.databases.writable import Writable, require_writable, writable_transaction
from pipecfg.errors import DataError, UsageError
from pipecfg.protocols import CommitToken, MarkMove
from pipecfg.security.confinement import guard
from pipecfg.storage.files import batch_rows
from pipecfg.tables.records import series_from_values
from pipecfg.tables.table import to_table

_POSITION = "pipecfg_position"
Rows = Sequence[Mapping[str, Any]] | pl.DataFrame


@dataclass(frozen=True)
class ModelField:
    """A field of a model, with its type as the config names it."""

    type: str
    required: bool = False

    @property
    def is_uuid(self) -> bool:
        return self.type.strip().lower() == "uuid"

    @property
    def dtype(self) -> pl.DataType:
        try:
            return TEXT if self.is_uuid else parse_type(self.type)
        except UsageError as error:
            error.reword(str(error).replace("(there are: ", "(there are: uuid, "))
            raise

    def validate(self, name: str, values: pl.Series) -> pl.Series:
        """Return the values as the field's type. Raise `DataError` if one would change, or is required and null."""
        converted = self._convert(values)
        invalid = converted.is_null() & (values.is_not_null() | self.required)
        if not invalid.any():
            return converted
        row = invalid.arg_true()[0]
        others = f" (and {invalid.sum() - 1:,} more)" if invalid.sum() > 1 else ""
        if values[row] is None:
            raise DataError(f"row {row + 1:,}{others}: '{name}' is required")
        shown = str(cast_lossless(values[row : row + 1], TEXT).item() or values.to_list()[row])
        shown = shown if len(shown) <= 200 else f"{shown[:60]}…"
        raise DataError(f"row {row + 1:,}{others}: '{name}' is {self.type}, which cannot hold '{shown}' unchanged")

    def _convert(self, values: pl.Series) -> pl.Series:
        """Return the values as the field's type, with a null for each one that does not fit."""
        dtype = self.dtype
        if self.is_uuid:
            return pl.Series([_normalize_uuid(value) for value in values], dtype=TEXT)
        if values.dtype == BOOLEAN and dtype.is_numeric():
            return pl.Series(dtype=dtype).clear(len(values))
        converted = cast_lossless(values, dtype)
        if values.dtype != TEXT or not (dtype == TIMESTAMP or dtype.is_numeric()):
            return converted
        if dtype == TIMESTAMP:
            parsed = cast_lossless(cast_lossless(values, TIMESTAMPTZ), dtype)
        else:
            parsed = _parse_numbers(values, dtype)
        return converted.zip_with(converted.is_not_null(), parsed)


def _parse_numbers(texts: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Parse text as numbers of the same value: 1.5 is 1.50, but 00420 is not 420 and becomes null."""
    texts = texts.str.extract(r"^(-?(0|[1-9][0-9]*)(\.[0-9]+)?)$").str.replace(r"\.0+$", "")
    numbers = texts.cast(dtype, strict=False)
    same = [
        value is not None and Decimal(str(value)) == Decimal(text) for text, value in zip(texts, numbers, strict=True)
    ]
    return numbers.set(~pl.Series(same, dtype=BOOLEAN), None)


def _normalize_uuid(text: Any) -> str | None:
    """Return a UUID in lower case with hyphens, or None if the value is not a UUID."""
    try:
        normalized = str(UUID(text)) if isinstance(text, str) else None
    except ValueError:
        return None
    return normalized if normalized and text.lower() in (normalized, normalized.replace("-", "")) else None


class DatabaseResource:
    """A database that a config declares. Each call opens its own connection, so threads can share it."""

    def __init__(self, url: str, folder: Path, models: Mapping[str, Mapping[str, ModelField]]) -> None:
        if models:
            require_writable(url, "models")
        self.url, self.models, self._folder = url, models, folder
        self.label = database_label(url)
        self._engine: Engine | None = None
        self._engine_lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<database {self.label}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._engine:
            self._engine.dispose()

    @property
    def engine(self) -> Engine:
        """Return a SQLAlchemy engine for the user's own SQL."""
        with self._engine_lock:
            if self._engine is None:
                parsed, folder = parse_url(self.url), guard().database(self.url, self._folder)
                if parsed.get_backend_name() in FILE_KINDS and parsed.database not in (None, "", ":memory:"):
                    parsed = parsed.set(database=str(folder / Path(str(parsed.database)).expanduser()))
                options = database_class(self.url).driver_options
                self._engine = guard().engine(create_engine(parsed, connect_args=dict(options)))
            return self._engine

    def model(self, name: str) -> Mapping[str, ModelField]:
        if name not in self.models:
            raise UsageError(
                f"there is no model '{name}' (there are: {', '.join(self.models) or 'none'})", name, self.models
            )
        return self.models[name]

    def create_tables(self) -> None:
        """Create each model's table if it is missing, and check the columns of those that exist."""
        if not self.models:
            return
        with writable_transaction(self.url, self._folder) as database:
            for name in sorted(self.models):  # one order of locks for all
                database.lock_table(database.find_table(name)[0])
                target, exists = database.find_table(name)
                if not exists:
                    Marks(database, name).forget()
                    database.create_table(target, _column_definitions(database, self.models[name]))
                self._checked_columns(database, target, name)

    def insert(
        self, model: str, rows: Any, commit_token: CommitToken | None = None, moves: Sequence[MarkMove] = ()
    ) -> list[int]:
        """Validate a record, a list of them or a table, and save all or none. Return the ids, in order."""
        rows = [rows] if isinstance(rows, Mapping) else rows if isinstance(rows, list) else to_table(rows).collect()
        values = {name: field.validate(name, _field_values(rows, name)) for name, field in self.model(model).items()}
        destination = Destination(self.url, self._folder, model)
        if not len(rows):
            destination.move(moves)
            return []

        def change(database: Writable) -> list[tuple[int, int]]:
            target, _ = database.find_table(model)
            existing = self._checked_columns(database, target, model)
            by_column = {find_column(name, existing): series for name, series in values.items()}
            columns = [cast_for_column(name, series, existing[name]) for name, series in by_column.items()]
            ids = _insert_returning_ids(database, target, list(by_column), columns)
            if len(ids) != len(rows) or not all(isinstance(id, int) for id in ids):
                raise DataError(
                    f"the table '{model}' does not give each new row an integer 'id'; let the model create it"
                )
            return _ranges(sorted(ids))

        if (ranges := destination.commit_once(change, moves, commit_token)) is None:
            raise DataError(f"the table '{model}' has got these rows meanwhile, under ids that are unknown; run again")
        return [id for first, last in ranges for id in range(first, last + 1)]

    def _checked_columns(self, database: Writable, target: str, model: str) -> dict[str, ColumnType]:
        """Return the table's column types, or raise `DataError` if it lacks a column that the model needs."""
        existing = database.column_types(target)
        known = {name.casefold() for name in existing}
        if missing := [name for name in ("id", *self.models[model], "created_at") if name.casefold() not in known]:
            raise DataError(
                f"the table '{model}' in {self.label} lacks {', '.join(map(repr, missing))}, which its model "
                "needs; add that to the table, or give the model another name"
            )
        return existing


def _ranges(ids: list[int]) -> list[tuple[int, int]]:
    """Return the first and the last of each run of consecutive ids, which is short enough for a journal."""
    runs = ([id for _, id in run] for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0]))
    return [(run[0], run[-1]) for run in runs]


def _column_definitions(database: Writable, model: Mapping[str, ModelField]) -> dict[str, str]:
    """Return the SQL definition of each column of a model's table."""
    fields = {
        name: (database.uuid_type if field.is_uuid else database.sql_type(name, field.dtype))
        + " not null" * field.required
        for name, field in model.items()
    }
    created_at = f"{database.timestamptz_type} not null default {database.now}"
    return {"id": database.id_definition, **fields, "created_at": created_at}


def _field_values(rows: Rows, name: str) -> pl.Series:
    """Return a field's values, with nulls where the rows lack it."""
    if isinstance(rows, pl.DataFrame):
        key = _matching_key(name, rows.columns)
        return (rows.get_column(key) if key in rows.columns else pl.Series().clear(len(rows))).alias("")
    return series_from_values(
        name, [row.get(name if name in row else _matching_key(name, list(row))) for row in rows]
    ).alias("")


def _matching_key(name: str, keys: list[Any]) -> Any:
    """Return the key that equals `name` apart from letter case, or else `name`."""
    matches = {str(key): key for key in keys if str(key).casefold() == name.casefold()}
    return matches[find_column(name, matches)] if matches else name


def _insert_returning_ids(database: Writable, target: str, names: list[str], columns: list[pl.Series]) -> list[Any]:
    """Insert the rows and return their ids, which rise in the order of the rows.

    The rows pass through a temporary table, since a bulk insert returns no ids.
    """
    quoted, size, count = database.quote_all(names), batch_rows(len(names)), len(columns[0])
    columns = [series.alias(str(index)) for index, series in enumerate([*columns, pl.int_range(count, eager=True)])]
    batches = ([series.slice(start, size) for series in columns] for start in range(0, count, size))
    with database.staging(target, names, batches, _POSITION) as staging:
        select, names = f"select {quoted}, {database.now} from {staging}", [*names, "created_at"]
        if database.connection.dialect.insert_returning:
            return list(database.insert_from(target, names, f"{select} order by {_POSITION} returning id").scalars())
        selects = (f"{select} where {_POSITION} = {position}" for position in range(count))
        return [database.insert_from(target, names, row).lastrowid for row in selects]
