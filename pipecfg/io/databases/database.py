"""An open transaction. What differs between kinds of database is a method here."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import polars as pl
from sqlalchemy import URL, Connection, CursorResult, NullPool, create_engine, inspect

from pipecfg.io.databases.declared import Declared
from pipecfg.io.databases.queries import bind
from pipecfg.protocols import Sql


class Database:
    """Any database that SQLAlchemy can reach, for reading."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @classmethod
    @contextmanager
    def connect(cls, address: URL, folder: Path, *, writes: bool) -> Iterator[Connection]:
        with create_engine(address, poolclass=NullPool).connect() as connection:
            yield connection

    @staticmethod
    def explain(error: BaseException) -> str:
        return " ".join(str(error).split())

    def run(self, statement: str, *values: object, stream: bool = False) -> CursorResult[Any]:
        """Without `values`, the driver looks for no placeholders."""
        options = {"no_parameters": not values, "stream_results": stream}
        return self.connection.exec_driver_sql(statement, values or None, execution_options=options)

    def select(self, query: Sql) -> tuple[CursorResult[Any], list[Declared]]:
        """The rows, yet to be fetched, and each column's type."""
        statement, values = bind(query, self.connection.dialect.name, self.connection.dialect.paramstyle)
        result = self.run(statement, *values, stream=True)
        return result, [Declared()] * len(result.keys()) if result.returns_rows else []

    def quote(self, name: str) -> str:
        marks = self.connection.dialect.identifier_preparer
        return marks.initial_quote + name.replace(marks.final_quote, marks.final_quote * 2) + marks.final_quote

    def listed(self, names: Iterable[str]) -> str:
        return ", ".join(map(self.quote, names))

    def locate(self, table: str) -> tuple[str, bool]:
        """The table's name in SQL, and whether it exists."""
        schema, name = self.split(table)
        quoted = ".".join(self.quote(part) for part in (schema, name) if part is not None)
        return quoted, inspect(self.connection).has_table(name, schema)

    def split(self, table: str) -> tuple[str | None, str]:
        schema, _, name = table.partition(".")
        whole = not (schema and name) or inspect(self.connection).has_table(table)
        return (None, table) if whole else (schema, name)

    def neighbours(self, table: str) -> list[str]:
        """The tables and views that might have been meant."""
        inspector, (schema, _) = inspect(self.connection), self.split(table)
        schema = schema if schema in inspector.get_schema_names() else None
        names = [*inspector.get_table_names(schema), *inspector.get_view_names(schema)]
        return [f"{schema}.{name}" if schema else name for name in names]


class Writable(Database, ABC):
    """A database in which a whole write, with its changes to the table, can be one transaction.

    Each `table` is a name in SQL, from `locate`.
    """

    type_names: ClassVar[Mapping[type[pl.DataType], str]]

    @abstractmethod
    def lock(self, table: str) -> None:
        """Keep other writers out until the transaction ends. The table need not exist."""

    @abstractmethod
    def load(self, table: str, names: Sequence[str], batches: Iterable[Sequence[pl.Series]]) -> None:
        """Add rows whose values are known to fit."""

    @abstractmethod
    def clear(self, table: str) -> None: ...

    @abstractmethod
    def reshape(self, table: str, types: Mapping[str, str], unchanged: Sequence[str]) -> None:
        """Give an empty table these columns, keeping what is attached to it. The `unchanged` ones are fit already."""

    def create(self, table: str, types: Mapping[str, str], key: Sequence[str] = ()) -> None:
        parts = [f"{self.quote(name)} {kind}" for name, kind in types.items()]
        self.run(f"create table {table} ({', '.join(parts + [f'primary key ({self.listed(key)})'] * bool(key))})")

    def columns(self, table: str) -> dict[str, Declared]:
        result, types = self.select(Sql((f"select * from {table} limit 0",)))
        with result:
            return dict(zip(result.keys(), types, strict=True))
