"""From a URL to an open transaction, and from a driver's errors to messages that hold no password."""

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

_STANDARD = {"sqlite": "pipecfg.io.databases.sqlite:Sqlite", "postgresql": "pipecfg.io.databases.postgres:Postgres"}
_EXAMPLES = "such as sqlite:///shop.db or postgresql://user@host/shop"
_SECRET = re.compile("pass|pwd|secret|token|key|odbc_connect", re.IGNORECASE)
_PACKAGES = {"psycopg": "'path/to/pipecfg[postgres]'", "MySQLdb": "mysqlclient", "mysql": "mysql-connector-python"}


def check_url(url: str) -> None:
    """Refuse a URL that cannot work. Nothing is connected to."""
    address = parse_url(url)
    try:
        address.get_dialect().import_dbapi()
        return
    except (NoSuchModuleError, ValueError):
        problem = f"unknown kind of database '{address.drivername}'; install its SQLAlchemy dialect, or use a URL"
        problem += f" {_EXAMPLES}"
    except ImportError as error:
        module = (error.name or address.get_driver_name()).partition(".")[0]
        problem = f"the driver for {address.get_backend_name()} is missing: pip install {_PACKAGES.get(module, module)}"
    raise UsageError(problem)


def parse_url(url: str) -> URL:
    try:
        address = make_url(url.strip())
    except (ArgumentError, ValueError):
        address = None  # raised below, so that the error has no cause that quotes the URL
    if address is None:
        raise UsageError(f"'database' must be a URL, {_EXAMPLES}")
    if address.password is not None and "@" in url.partition("://")[2].partition(":")[2].partition("@")[2]:
        raise UsageError("in a database URL, write an @ that is part of the password or of another value as %40")
    if address.get_backend_name() in ("postgres", "postgresql"):
        return address.set(drivername="postgresql+psycopg")
    if address.get_backend_name() == "sqlite":
        if address.host or address.username:
            raise UsageError("a SQLite URL has three slashes, as in sqlite:///shop.db, or four before an absolute path")
        return address.set(drivername="sqlite")
    return address


def database_label(url: str) -> str:
    """
    >>> database_label("postgres://ann:sesame@db/shop?password=sesame"), database_label("sqlite:///my shop.db")
    ('postgresql://ann@db/shop', 'my shop.db')
    """
    address = parse_url(url)
    if address.drivername == "sqlite":
        return address.database or ":memory:"
    return str(URL.create(address.get_backend_name(), address.username, None, *address[3:6]))


def database_class(url: str) -> type[Database]:
    """Return the class for the URL's backend: a standard one, an installed package's, or else the one that reads."""
    backend = parse_url(url).get_backend_name()
    if backend in _STANDARD:
        found = resolve_name(_STANDARD[backend])
    elif entry := next(iter(entry_points(group="pipecfg.databases", name=backend)), None):
        guard().plugin(backend)
        found = entry.load()
    else:
        return Database
    if not (isinstance(found, type) and issubclass(found, Database)):
        raise UsageError(f"the plug-in for {backend} databases is not a subclass of Database")
    return found


def require_writable(url: str, argument: str) -> None:
    """Raise an error at `argument` unless this kind of database can be written to."""
    if not issubclass(database_class(url), Writable):
        backend = parse_url(url).get_backend_name()
        raise UsageError(f"{backend} databases can only be read; writing to them needs a plug-in", argument)


@contextmanager
def transaction(url: str, folder: Path, *, writes: bool) -> Iterator[Database]:
    """Committed if it `writes` and nothing is raised."""
    folder = guard().database(url, folder)
    check_url(url)
    address, kind = parse_url(url), database_class(url)
    try:
        with kind.connect(address, folder, writes=writes) as connection:
            yield kind(connection)
            if writes:
                connection.commit()
    except (SQLAlchemyError, address.get_dialect().import_dbapi().Error) as error:
        failure = DataError(
            f"{database_label(url)}: {_masked(kind.error_message(getattr(error, 'orig', None) or error), address)}"
        )
        try:
            raise failure from None
        finally:
            failure.__context__ = None  # the driver's own error may quote the password


def _masked(message: str, address: URL) -> str:
    in_query = [value for name, values in address.normalized_query.items() if _SECRET.search(name) for value in values]
    for secret in sorted(filter(None, [address.password, *in_query]), key=len, reverse=True):
        spellings = f"{re.escape(secret)}|{re.escape(quote(secret, safe=''))}"
        message = re.sub(rf"(?<!\w)(?:{spellings})(?!\w)", "***", message)
    return message
