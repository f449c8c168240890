"""A database that a config declares, with the tables of its models."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import polars as pl
from sqlalchemy import Engine, create_engine

from pipecfg.errors import DataError, UsageError
from pipecfg.io.databases.column_types import ColumnType, cast_for_column
from pipecfg.io.databases.connecting import database_label, parse_url, require_writable, transaction
from pipecfg.io.databases.database import Writable
from pipecfg.io.databases.models import Field
from pipecfg.io.spool import batch_rows
from pipecfg.security.confinement import guard
from pipecfg.tables.columns import find_column
from pipecfg.tables.convert.records import series_of
from pipecfg.tables.table import to_table

_NEW, _PLACE = "pipecfg_new_rows", "pipecfg_place"

Rows = Sequence[Mapping[str, Any]] | pl.DataFrame


class DatabaseResource:
    """Each call has a connection of its own, so threads can share it."""

    def __init__(self, url: str, folder: Path, models: Mapping[str, Mapping[str, Field]]) -> None:
        if models:
            require_writable(url, "models")
        self.url, self.models, self._folder = url, models, folder
        self.label = database_label(url)
        self._engine: Engine | None = None
        self._starting = threading.Lock()

    def __repr__(self) -> str:
        return f"<database {self.label}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        if self._engine:
            self._engine.dispose()

    @property
    def engine(self) -> Engine:
        """For the user's own SQL."""
        with self._starting:
            if self._engine is None:
                address, folder = parse_url(self.url), guard().database(self.url, self._folder)
                if address.drivername == "sqlite" and address.database not in (None, "", ":memory:"):
                    address = address.set(database=str(folder / Path(str(address.database)).expanduser()))
                self._engine = guard().engine(create_engine(address))
            return self._engine

    def model(self, name: str) -> Mapping[str, Field]:
        if name not in self.models:
            raise UsageError(
                f"there is no model '{name}' (there are: {', '.join(self.models) or 'none'})", name, self.models
            )
        return self.models[name]

    def create_tables(self) -> None:
        if not self.models:
            return
        with transaction(self.url, self._folder, writes=True) as database:
            assert isinstance(database, Writable)
            for name in sorted(self.models):  # one order of locks for all
                database.lock_table(database.find_table(name)[0])
                target, exists = database.find_table(name)
                if not exists:
                    database.create_table(target, _definitions(database, self.models[name]))
                self._columns(database, target, name)

    def insert(self, model: str, rows: Any) -> list[int]:
        """Validate a record, a list of them or a table, and save all or none. Gives the ids, in order."""
        rows = [rows] if isinstance(rows, Mapping) else rows if isinstance(rows, list) else to_table(rows).collect()
        values = {name: field.validated(name, _column(rows, name)) for name, field in self.model(model).items()}
        if not len(rows):
            return []
        with transaction(self.url, self._folder, writes=True) as database:
            assert isinstance(database, Writable)
            target, _ = database.find_table(model)
            existing = self._columns(database, target, model)
            own = {find_column(name, existing): each for name, each in values.items()}
            columns = [cast_for_column(name, each, existing[name]) for name, each in own.items()]
            ids = _inserted(database, target, list(own), columns)
            if len(ids) != len(rows) or not all(isinstance(each, int) for each in ids):
                raise DataError(
                    f"the table '{model}' does not give each new row an integer 'id'; let the model create it"
                )
        return sorted(ids)

    def _columns(self, database: Writable, target: str, model: str) -> dict[str, ColumnType]:
        existing = database.column_types(target)
        known = {name.casefold() for name in existing}
        if lacking := [name for name in ("id", *self.models[model], "created_at") if name.casefold() not in known]:
            raise DataError(
                f"the table '{model}' in {self.label} lacks {', '.join(map(repr, lacking))}, which its model "
                "needs; add that to the table, or give the model another name"
            )
        return existing


def _definitions(database: Writable, model: Mapping[str, Field]) -> dict[str, str]:
    fields = {
        name: (database.uuid_type if field.is_uuid else database.sql_type(name, field.dtype))
        + " not null" * field.required
        for name, field in model.items()
    }
    created_at = f"{database.timestamptz_type} not null default current_timestamp"
    return {"id": database.id_definition, **fields, "created_at": created_at}


def _column(rows: Rows, name: str) -> pl.Series:
    """Nulls where the rows lack it."""
    if isinstance(rows, pl.DataFrame):
        key = _key(name, rows.columns)
        return (rows.get_column(key) if key in rows.columns else pl.Series().clear(len(rows))).alias("")
    return series_of(name, [row.get(name if name in row else _key(name, list(row))) for row in rows]).alias("")


def _key(name: str, keys: list[Any]) -> Any:
    alike = {str(key): key for key in keys if str(key).casefold() == name.casefold()}
    return alike[find_column(name, alike)] if alike else name


def _inserted(database: Writable, target: str, names: list[str], columns: list[pl.Series]) -> list[Any]:
    """Through a temporary table, since a bulk load tells no ids. They rise in the order of the rows."""
    listed, size, count = database.quote_all(names), batch_rows(len(names)), len(columns[0])
    columns = [each.alias(str(place)) for place, each in enumerate([*columns, pl.int_range(count, eager=True)])]
    database.execute(
        f"create temp table {_NEW} as select {listed}, cast(0 as bigint) as {_PLACE} from {target} limit 0"
    )
    database.bulk_insert(
        _NEW, [*names, _PLACE], ([each.slice(at, size) for each in columns] for at in range(0, count, size))
    )
    select = f"select {listed}, current_timestamp from {_NEW} order by {_PLACE}"
    return list(database.execute(f"insert into {target} ({listed}, created_at) {select} returning id").scalars())
