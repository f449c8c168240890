"""SQLite, which keeps any value in any column, and has no types for dates, booleans and decimals."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar

import polars as pl
from sqlalchemy import URL, Connection, CursorResult, NullPool, create_engine
from sqlalchemy.exc import OperationalError

from pipecfg.errors import DataError, NotFound, UsageError
from pipecfg.io.databases.column_types import UTC_TIMESTAMP, ColumnType, decimal_type, to_sql_text
from pipecfg.io.databases.database import Description, Writable
from pipecfg.io.databases.parameters import bind_parameters
from pipecfg.protocols import Sql
from pipecfg.security.confinement import guard
from pipecfg.tables.columns import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, TIMESTAMP

_BUSY_TIMEOUT = "30"  # seconds to wait for another writer
_MAX_DESCRIBE_INSTRUCTIONS = 100_000
_SELECT = re.compile(r"(?>\s|--[^\n]*|/\*.*?\*/)*(select|with)\b", re.IGNORECASE | re.DOTALL)
_TRAILING_LIMIT = re.compile(r"(\blimit\s[\w\s,?+*-]+)?(;\s*)?\Z", re.IGNORECASE)
_DTYPES: dict[str, pl.DataType] = {  # the first four are SQLite's own rules, in its order
    "int": INTEGER,
    "char|clob|text": TEXT,
    "blob": pl.Binary(),
    "real|floa|doub": FLOAT,
    "^bool": BOOLEAN,
    "^timestamptz|with time zone": UTC_TIMESTAMP,
    "^timestamp|^datetime": TIMESTAMP,
    "^date": DATE,
    "^time": pl.Time(),
}


class Sqlite(Writable):
    type_names: ClassVar = {
        pl.Int64: "BIGINT",  # an INTEGER key would become the row's id, and reorder the rows
        pl.Float64: "REAL",
        pl.String: "TEXT",
        pl.Decimal: "decimal",
        pl.Datetime: "timestamp",
        pl.Boolean: "BOOLEAN",
        pl.Date: "DATE",
        pl.Time: "TIME",
        pl.Binary: "BLOB",
    }
    uuid_type = "TEXT"
    id_definition = "integer primary key autoincrement"

    @classmethod
    @contextmanager
    def connect(cls, url: URL, folder: Path, *, writes: bool) -> Iterator[Connection]:
        name = url.database or ":memory:"
        name = name.removeprefix("file:") if "uri" in url.query else name
        path = (folder / Path(name).expanduser()).absolute()
        if name == ":memory:":
            if writes:
                raise UsageError(
                    "a database in memory would lose the rows at once; name a file, as in sqlite:///shop.db"
                )
        elif writes:
            path.parent.mkdir(parents=True, exist_ok=True)
        elif not path.is_file():
            raise NotFound(f"there is no database file {name} in {folder}", name)
        # A reader too needs "rw", to roll back what a killed writer left.
        options = {"mode": "rwc" if writes else "rw", "timeout": _BUSY_TIMEOUT, **url.query, "uri": "true"}
        url = url.set(database="file::memory:" if name == ":memory:" else path.as_uri(), query=options)
        with guard().engine(create_engine(url, poolclass=NullPool)).connect() as connection:
            connection.exec_driver_sql("begin immediate" if writes else "begin")  # the driver would leave DDL out
            yield connection

    def split_name(self, table: str) -> tuple[str | None, str]:
        return super().split_name(table) if table.startswith("main.") else (None, table)

    def select(self, query: Sql) -> tuple[CursorResult[Any], list[ColumnType]]:
        statement, values = bind_parameters(query, "sqlite", "qmark")
        types = self._query_types(query)
        self.execute("pragma query_only = on")
        result = self.execute(statement, *map(_to_parameter, values))
        return result, types or [ColumnType()] * (len(result.keys()) if result.returns_rows else 0)

    def describe_query(self, query: Sql) -> Description | None:
        """Run the query with `limit 0` in place of its own limit. A view or a subquery would rename some columns."""
        statement, values = bind_parameters(query, "sqlite", "qmark")
        if not _SELECT.match(statement):  # `query_only` would still let an ATTACH create a file
            return None
        ending = _TRAILING_LIMIT.search(statement)
        assert ending
        values = values[: len(values) - ending[0].count("?")]
        self.execute("pragma query_only = on")
        # SQLite may fill a subquery's temporary table before it looks at the limit; then it is stopped.
        self.connection.connection.set_progress_handler(lambda: True, _MAX_DESCRIBE_INSTRUCTIONS)
        with self.execute(f"{statement[: ending.start()]}\nlimit 0", *map(_to_parameter, values)) as result:
            return [(name, None) for name in list(result.keys())]

    def column_types(self, table: str) -> dict[str, ColumnType]:
        return {row.name: _column_type(row.type) for row in self._pragma("table_info", table)}

    def _query_types(self, query: Sql) -> list[ColumnType]:
        """Return a valid SELECT's declared types, or else none. The driver does not tell them, but a view does."""
        statement, _ = bind_parameters(Sql(query.pieces, (None,) * len(query.values)), "sqlite", "qmark")
        with suppress(OperationalError):  # then the query itself will say what is wrong
            self.execute(f"create temp view pipecfg_query as {statement}")
            return list(self.column_types("pipecfg_query").values())
        return []

    def _pragma(self, name: str, table: str) -> Sequence[Any]:
        return self.execute(f"""pragma {name}({table.removeprefix('"main".')})""").all()

    def lock_table(self, table: str) -> None:
        """Do nothing: `begin immediate` has locked the whole file."""

    def bulk_insert(self, table: str, names: Sequence[str], batches: Iterable[Sequence[pl.Series]]) -> None:
        # "or abort" overrules a table's own "on conflict ignore", which would drop rows.
        insert = f"insert or abort into {table} ({self.quote_all(names)}) values ({', '.join('?' * len(names))})"
        for batch in batches:
            stored = map(_to_stored_values, names, batch)
            self.connection.connection.cursor().executemany(insert, zip(*stored, strict=True))  # type: ignore[arg-type]

    def truncate(self, table: str) -> None:
        self.execute(f"delete from {table}")

    def alter_columns(self, table: str, types: Mapping[str, str], unchanged: Sequence[str]) -> None:
        """Create the table anew with its indexes and triggers, since SQLite cannot change a column's type."""
        name = table.removeprefix('"main".')[1:-1].replace('""', '"')
        query = "select type, name, sql from sqlite_master where tbl_name = ? collate nocase and type <> 'table'"
        dependents = self.execute(query, name).all()
        indexed = {
            dependent.name: [row.name for row in self._pragma("index_info", self.quote(dependent.name)) if row.name]
            for dependent in dependents
        }
        old = self._pragma("table_info", table)
        key = [row.name for row in sorted(old, key=lambda row: row.pk) if row.pk]
        types = {
            **types,
            **{row.name: _column_definition(row, types[row.name]) for row in old if row.name in unchanged},
        }
        views = self._working_views()
        self.execute(f"drop table {table}")
        self.create_table(table, types, key if set(key) <= set(types) else ())
        for dependent in dependents:
            names = indexed[dependent.name]
            if not set(names) <= set(types):
                continue
            if dependent.sql:
                self.execute(dependent.sql)
            elif names != key:  # from a `unique` in the table's definition
                index = self.quote("_".join([name, *names, "key"]))
                self.execute(f"create unique index {index} on {self.quote(name)} ({self.quote_all(names)})")
        for view in sorted(views - self._working_views()):
            raise DataError(f"the view '{view}' needs a column of '{name}' that the new rows lack")

    def _working_views(self) -> set[str]:
        """Return the names of the views that can be queried."""
        working = set()
        for view in self.execute("select name from sqlite_master where type = 'view'").scalars().all():
            with suppress(OperationalError):
                self.execute(f"select * from {self.quote(view)} limit 0").close()
                working.add(view)
        return working


def _column_definition(column: Any, sql_type: str) -> str:
    """Return a column's type with the `not null` and the default that it has in `pragma table_info`."""
    default = "" if column.dflt_value is None else f" default ({column.dflt_value})"
    return sql_type + (" not null" if column.notnull else "") + default


def _column_type(name: str) -> ColumnType:
    """Infer a column's type from the words in its declared name."""
    dtype = next((dtype for pattern, dtype in _DTYPES.items() if re.search(pattern, name.lower())), None)
    return ColumnType(
        "" if name.lower() == "any" else name,
        dtype or (decimal_type(name) if re.match("dec|num", name.lower()) else None),
    )


def _to_parameter(value: object) -> object:
    """Convert a query's value to one that the driver binds and that compares with stored values."""
    if isinstance(value, datetime | time):
        return to_sql_text(pl.Series([value])).item()
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise UsageError(f"SQLite cannot hold {value}, which has more than 64 bits")
    return str(value) if isinstance(value, date) else float(value) if isinstance(value, Decimal) else value


def _to_stored_values(name: str, values: pl.Series) -> list[Any]:
    """Convert a column to values that the driver binds. Raise `DataError` for one that SQLite would change."""
    if values.dtype.is_float() and values.is_nan().any():
        raise DataError(f"SQLite cannot hold the NaN in column '{name}'; make it null first")
    if values.dtype.is_decimal():
        return [None if value is None else _decimal_to_number(value, name) for value in values]
    return (to_sql_text(values) if values.dtype.is_temporal() else values).to_list()


def _decimal_to_number(value: Decimal, column: str) -> int | float:
    """Return the integer or float that equals a decimal, or raise `DataError`."""
    if value == int(value) and -(2**63) <= value < 2**63:
        return int(value)
    if Decimal(repr(float(value))) != value:
        raise DataError(f"SQLite keeps 15 digits, so it would round {value} in column '{column}'; cast it to text")
    return float(value)
