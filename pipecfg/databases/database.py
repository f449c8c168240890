"""The base class for a kind of database, and connecting to the one that a URL names."""

import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import date
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar
from urllib.parse import quote

import polars as pl
from sqlalchemy import (
    URL,
    Connection,
    CursorResult,
    NullPool,
    create_engine,
    inspect,
    make_url,
)
from sqlalchemy.dialects import registry
from sqlalchemy.exc import ArgumentError, NoSuchModuleError, SQLAlchemyError

from pipecfg.column import BOOLEAN, DATE, FLOAT, INTEGER, TIMESTAMP, TIMESTAMPTZ
from pipecfg.databases.column_types import ColumnType, canonical_type, cast_lossless, day_near
from pipecfg.databases.parameters import bind_parameters
from pipecfg.errors import DataError, NotFound, UsageError
from pipecfg.protocols import Sql
from pipecfg.security.confinement import guard
from pipecfg.security.redaction import credentials_in, is_credential

DESCRIBE_TIMEOUT = 3  # seconds

# Each column's name, which may repeat, and its type if no value can change that.
Description = list[tuple[str, pl.DataType | None]]
FetchedColumn = pl.Series | Sequence[Any]
Batches = Generator[Sequence[FetchedColumn], None, None]
_STANDARD_CLASSES = {
    "sqlite": "pipecfg.databases.sqlite:Sqlite",
    "postgresql": "pipecfg.databases.postgres:Postgres",
    "duckdb": "pipecfg.databases.duckdb:DuckDb",
    **dict.fromkeys(["mysql", "mariadb"], "pipecfg.databases.mysql:MySql"),
}
FILE_KINDS = {"sqlite": "SQLite", "duckdb": "DuckDB"}
_EXACT_TYPES = (pl.Int16, pl.Int32, INTEGER, FLOAT, BOOLEAN, DATE, TIMESTAMP, TIMESTAMPTZ)  # ordered as in pipecfg
_EXAMPLES = "such as duckdb:///shop.duckdb, sqlite:///shop.db or postgresql://user@host/shop"
_DRIVER_PACKAGES = {
    "psycopg": "'path/to/pipecfg[postgres]'",
    "pymysql": "'path/to/pipecfg[mysql]'",
    "MySQLdb": "mysqlclient",
    "mysql": "mysql-connector-python",
}
registry.register("duckdb.pipecfg", "pipecfg.databases.duckdb_driver", "Dialect")


class Database:
    """An open transaction for reading. The defaults suit any database that SQLAlchemy can reach."""

    driver_options: ClassVar[Mapping[str, object]] = {}

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @classmethod
    @contextmanager
    def connect(cls, url: URL, folder: Path, *, writes: bool) -> Iterator[Connection]:
        """Open a connection. A file's name starts at `folder`. Unless `writes` is set, nothing should be created."""
        with create_engine(url, poolclass=NullPool, connect_args=dict(cls.driver_options)).connect() as connection:
            yield connection

    def commit(self) -> None:
        self.connection.commit()

    @staticmethod
    def error_message(error: BaseException) -> str:
        """Return a driver's error as one line for the user."""
        return " ".join(str(error).split())

    def execute(self, statement: str, *values: object, stream: bool = False) -> CursorResult[Any]:
        """Run a statement in the driver's own SQL. Without `values`, the driver looks for no placeholders."""
        options = {"no_parameters": not values, "stream_results": stream}
        return self.connection.exec_driver_sql(statement, values or None, execution_options=options)

    @staticmethod
    def parameter(value: object) -> object:
        """Return the value of a `${}` as the driver is to bind it."""
        return value

    def bind(self, query: Sql) -> tuple[str, list[object]]:
        """Return a user's statement with the driver's placeholders, and the values for them."""
        statement, values = bind_parameters(query, self.connection.dialect.name, self.connection.dialect.paramstyle)
        return statement, list(map(self.parameter, values))

    def select(self, query: Sql) -> tuple[CursorResult[Any], list[ColumnType]]:
        """Start a query. Return its rows, yet to be fetched, and each column's type."""
        statement, values = self.bind(query)
        result = self.execute(statement, *values, stream=True)
        return result, [ColumnType()] * len(result.keys()) if result.returns_rows else []

    def bulk_table(self, table: str, columns: Sequence[str], types: Sequence[ColumnType]) -> Batches | None:
        """As `bulk_select`, for these expressions of all rows of a table in a snapshot, in any order."""
        return None

    def bulk_select(self, query: Sql, types: Sequence[ColumnType]) -> Batches | None:
        """Return the columns of each batch of a table's SELECT, if there is a quicker way than `select`."""
        return None

    def bulk_types(self, query: Sql) -> list[tuple[str, ColumnType]] | None:
        """Return the columns of a user's query without running it, if `bulk_select` is to fetch its rows."""
        return None

    def describe_query(self, query: Sql) -> Description | None:
        """Return a user's query's columns without running it, or None if the database has no way to."""
        return None

    def result_types(self, query: Sql) -> dict[str, ColumnType] | None:
        """Return the declared types of a SELECT that can be a subquery, without running it; None if unknown."""
        columns = self.bulk_types(query) or []
        return dict(columns) if 0 < len(columns) == len({name.casefold() for name, _ in columns}) else None

    def table_types(self, table: str) -> dict[str, ColumnType] | None:
        """As `result_types`, for a table of which only some rows may be fetched."""
        return self.result_types(Sql((f"select * from {table}",)))

    def at_least_where(self, column: str, declared: ColumnType, operator: str, value: object) -> Sql | None:
        """Return a condition that is true at least where pipecfg finds `column operator value` true; None if none is.

        The column is quoted, and the operator is =, <, <=, > or >=. For = the value is a list, of which one must match.
        A date or a time may be compared with text, which is then taken to be in ISO format.
        """
        if operator != ">=" or isinstance(value, str):
            return None
        if isinstance(value, date):  # the column's time zone is not known
            value = date.fromisoformat(day_near(value, -2))
        return Sql((f"{column} >= ", ""), (value,))

    def compared_exactly(self, column: str, declared: ColumnType, operator: str, value: object) -> Sql | None:
        """As `at_least_where`, for a database that compares integers, doubles, booleans and times as pipecfg does."""
        if declared.dtype is None or declared.dtype not in _EXACT_TYPES:
            return None
        # In the column's own type, so that neither the session's time zone nor rounding has a say.
        values = cast_lossless(pl.Series(value if isinstance(value, list) else [value]), canonical_type(declared.dtype))
        if values.has_nulls() or (values.dtype == FLOAT and not values.is_finite().all()):
            return Database.at_least_where(self, column, declared, operator, value) if isinstance(value, date) else None
        test, bound = ("in", values.to_list()) if operator == "=" else (operator, values[0])
        return Sql((f"{column} {test} ", ""), (bound,))

    def row_order(self, table: str, *, filtered: bool) -> str | None:
        """Return what to order by, to get rows as a scan of the whole table gives them, whichever index is used."""
        return None

    def describe_table(self, table: str) -> Description | None:
        """Return the columns of a table, whose name is from `find_table`, without fetching a row."""
        query = Sql((f"select * from {table} where 1 = 0",))
        if description := self.describe_query(query):
            return description
        with self.select(query)[0] as result:
            return [(name, None) for name in list(result.keys())]

    def quote(self, name: str) -> str:
        """Return a name as a quoted identifier."""
        marks = self.connection.dialect.identifier_preparer
        return marks.initial_quote + name.replace(marks.final_quote, marks.final_quote * 2) + marks.final_quote

    def quote_all(self, names: Iterable[str]) -> str:
        return ", ".join(map(self.quote, names))

    def find_table(self, table: str) -> tuple[str, bool]:
        """Return the table's quoted name, and whether it exists."""
        schema, name = self.split_name(table)
        return self.qualified(schema, name), self.has_table(schema, name)

    def qualified(self, schema: str | None, name: str) -> str:
        return self.quote(name) if schema is None else f"{self.quote_schema(schema)}.{self.quote(name)}"

    def quote_schema(self, schema: str) -> str:
        return self.quote(schema)

    def unquote(self, table: str) -> tuple[str | None, str]:
        """Return the schema and the name that `qualified` has joined."""
        start, end = map(re.escape, self.quote(""))
        parts = re.findall(f"{start}((?:[^{end}]|{end}{end})*){end}", table)
        *schema, name = (part.replace(table[-1] * 2, table[-1]) for part in parts)
        return schema[-1] if schema else None, name

    def has_table(self, schema: str | None, name: str) -> bool:
        return inspect(self.connection).has_table(name, schema)

    def split_name(self, table: str) -> tuple[str | None, str]:
        """Split `schema.table`, unless a table has that whole name."""
        schema, _, name = table.partition(".")
        is_one_name = not (schema and name) or self.has_table(None, table)
        return (None, table) if is_one_name else (schema, name)

    def tables_and_views(self, schema: str | None) -> tuple[list[str], list[str]]:
        """Return the names of a schema's tables, and of whatever else in it shows rows of tables."""
        inspector = inspect(self.connection)
        return inspector.get_table_names(schema), inspector.get_view_names(schema)

    def begin_snapshot(self, tables: Sequence[str]) -> None:
        """See to it that all later reads of these tables find them as they were at one moment."""

    def recoverable(self) -> AbstractContextManager[object]:
        """Surround reads whose failure is not to end the transaction."""
        return nullcontext()

    def table_names(self, table: str) -> list[str]:
        """Return the tables and views in the same schema as `table`, for a suggestion."""
        inspector, (schema, _) = inspect(self.connection), self.split_name(table)
        schema = schema if schema in inspector.get_schema_names() else None
        names = [*inspector.get_table_names(schema), *inspector.get_view_names(schema)]
        return [f"{schema}.{name}" if schema else name for name in names]


def check_url(url: str) -> None:
    """Raise `UsageError` if the URL is malformed or its driver is missing. No connection is opened."""
    parsed = parse_url(url)
    try:
        parsed.get_dialect().import_dbapi()
        return
    except (NoSuchModuleError, ValueError):
        problem = f"unknown kind of database '{parsed.drivername}'; install its SQLAlchemy dialect, or use a URL"
        problem += f" {_EXAMPLES}"
    except ImportError as error:
        module = (error.name or parsed.get_driver_name()).partition(".")[0]
        package = _DRIVER_PACKAGES.get(module, module)
        problem = f"the driver for {parsed.get_backend_name()} is missing: pip install {package}"
    raise UsageError(problem)


def parse_url(url: str) -> URL:
    """Parse a URL, and choose the driver for the standard kinds of database."""
    try:
        parsed = make_url(url.strip())
    except (ArgumentError, ValueError):
        parsed = None  # raised below, so that the error has no cause that quotes the URL
    if parsed is None:
        raise UsageError(f"'database' must be a URL, {_EXAMPLES}")
    if parsed.password is not None and "@" in url.partition("://")[2].partition(":")[2].partition("@")[2]:
        raise UsageError("in a database URL, write an @ that is part of the password or of another value as %40")
    if parsed.get_backend_name() in ("postgres", "postgresql"):
        return parsed.set(drivername="postgresql+psycopg")
    if (kind := parsed.get_backend_name()) in FILE_KINDS:
        if parsed.host or parsed.username:
            slashes = f"three slashes, as in {kind}:///shop.db, or four before an absolute path"
            raise UsageError(f"a {FILE_KINDS[kind]} URL has {slashes}")
        return parsed.set(drivername="duckdb+pipecfg" if kind == "duckdb" else kind)
    return parsed.set(drivername=f"{kind}+pymysql") if parsed.drivername in ("mysql", "mariadb") else parsed


def database_file(name: str | None, folder: Path, *, writes: bool) -> Path | None:
    """Return the file that a URL names, or None for a database in memory. Only a writer may find it missing."""
    if not name or name == ":memory:":
        if writes:
            raise UsageError("a database in memory would lose the rows at once; name a file, as in sqlite:///shop.db")
        return None
    path = (folder / Path(name).expanduser()).absolute()
    if writes:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(f"there is no database file {name} in {folder}", name) from None
    except OSError:
        pass  # the driver will say why it cannot be opened
    return path


def database_label(url: str) -> str:
    """Return the database's name for messages, without its password and options.

    >>> database_label("postgres://ann:sesame@db/shop?password=sesame"), database_label("sqlite:///my shop.db")
    ('postgresql://ann@db/shop', 'my shop.db')
    """
    parsed = parse_url(url)
    if parsed.get_backend_name() in FILE_KINDS:
        return parsed.database or ":memory:"
    return str(URL.create(parsed.get_backend_name(), parsed.username, None, *parsed[3:6]))


def database_class(url: str) -> type[Database]:
    """Return the class for the URL's backend: a standard one, an installed package's, or else the one that reads."""
    backend = parse_url(url).get_backend_name()
    if backend in _STANDARD_CLASSES:
        cls = resolve_name(_STANDARD_CLASSES[backend])
    elif entry := next(iter(entry_points(group="pipecfg.databases", name=backend)), None):
        cls = entry.load()
    else:
        return Database
    if not (isinstance(cls, type) and issubclass(cls, Database)):
        raise UsageError(f"the plug-in for {backend} databases is not a subclass of Database")
    return cls


@contextmanager
def transaction(url: str, folder: Path, *, writes: bool) -> Iterator[Database]:
    """Open a transaction, which is committed only if `writes` is set and nothing is raised.

    A driver's error becomes a `DataError`.
    """
    folder = guard().database(url, folder)
    check_url(url)
    parsed, cls = parse_url(url), database_class(url)
    with driver_errors(url), cls.connect(parsed, folder, writes=writes) as connection:
        yield (database := cls(connection))
        if writes:
            database.commit()


@contextmanager
def driver_errors(url: str) -> Iterator[None]:
    """Turn a driver's error into a `DataError` that names the database, and holds no password."""
    parsed, cls = parse_url(url), database_class(url)
    try:
        yield
    except (SQLAlchemyError, parsed.get_dialect().import_dbapi().Error) as error:
        message = cls.error_message(getattr(error, "orig", None) or error)
        failure = DataError(f"{database_label(url)}: {_redact(message, parsed)}")
        try:
            raise failure from None
        finally:
            failure.__context__ = None  # the driver's own error may quote the password


def _redact(message: str, parsed: URL) -> str:
    """Replace the URL's password and the credentials among its options in a message."""
    in_query = [
        secret
        for name, values in parsed.normalized_query.items()
        for value in values
        for secret in ([value] if is_credential(name, is_option=True) else credentials_in(value))
    ]
    for secret in sorted(filter(None, [parsed.password, *in_query]), key=len, reverse=True):
        spellings = f"{re.escape(secret)}|{re.escape(quote(secret, safe=''))}"
        message = re.sub(rf"(?<!\w)(?:{spellings})(?!\w)", "***", message)
    return message
