"""Parses a database URL, finds the class for it, and opens a transaction whose errors show no password."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from urllib.parse import quote

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError, NoSuchModuleError, SQLAlchemyError

from pipecfg.errors import DataError, UsageError
from pipecfg.io.databases.database import Database, Writable
from pipecfg.security.confinement import guard

_STANDARD_CLASSES = {
    "sqlite": "pipecfg.io.databases.sqlite:Sqlite",
    "postgresql": "pipecfg.io.databases.postgres:Postgres",
}
_EXAMPLES = "such as sqlite:///shop.db or postgresql://user@host/shop"
_SECRET_OPTION = re.compile("pass|pwd|secret|token|key|odbc_connect", re.IGNORECASE)
_DRIVER_PACKAGES = {
    "psycopg": "'path/to/pipecfg[postgres]'",
    "MySQLdb": "mysqlclient",
    "mysql": "mysql-connector-python",
}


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
    """Parse a URL, and choose the driver for SQLite and PostgreSQL."""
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
    if parsed.get_backend_name() == "sqlite":
        if parsed.host or parsed.username:
            raise UsageError("a SQLite URL has three slashes, as in sqlite:///shop.db, or four before an absolute path")
        return parsed.set(drivername="sqlite")
    return parsed


def database_label(url: str) -> str:
    """Return the database's name for messages, without its password and options.

    >>> database_label("postgres://ann:sesame@db/shop?password=sesame"), database_label("sqlite:///my shop.db")
    ('postgresql://ann@db/shop', 'my shop.db')
    """
    parsed = parse_url(url)
    if parsed.drivername == "sqlite":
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


def require_writable(url: str, argument: str) -> None:
    """Raise an error at `argument` unless this kind of database can be written to."""
    if not issubclass(database_class(url), Writable):
        backend = parse_url(url).get_backend_name()
        raise UsageError(f"{backend} databases can only be read; writing to them needs a plug-in", argument)


@contextmanager
def transaction(url: str, folder: Path, *, writes: bool) -> Iterator[Database]:
    """Open a transaction, which is committed only if `writes` is set and nothing is raised.

    A driver's error becomes a `DataError`.
    """
    folder = guard().database(url, folder)
    check_url(url)
    parsed, cls = parse_url(url), database_class(url)
    try:
        with cls.connect(parsed, folder, writes=writes) as connection:
            yield cls(connection)
            if writes:
                connection.commit()
    except (SQLAlchemyError, parsed.get_dialect().import_dbapi().Error) as error:
        message = cls.error_message(getattr(error, "orig", None) or error)
        failure = DataError(f"{database_label(url)}: {_redact(message, parsed)}")
        try:
            raise failure from None
        finally:
            failure.__context__ = None  # the driver's own error may quote the password


def _redact(message: str, parsed: URL) -> str:
    """Replace the URL's password and secret options in a message."""
    in_query = [
        value for name, values in parsed.normalized_query.items() if _SECRET_OPTION.search(name) for value in values
    ]
    for secret in sorted(filter(None, [parsed.password, *in_query]), key=len, reverse=True):
        spellings = f"{re.escape(secret)}|{re.escape(quote(secret, safe=''))}"
        message = re.sub(rf"(?<!\w)(?:{spellings})(?!\w)", "***", message)
    return message
