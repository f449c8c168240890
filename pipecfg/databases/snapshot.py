"""Finds a database's tables by patterns, and reads them all as they were at one moment."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from sqlalchemy import inspect

from pipecfg.databases.database import Database, database_label, driver_errors
from pipecfg.databases.writable import MARKS, Writable, writable_transaction
from pipecfg.errors import NotFound

_OWN_PREFIX = "pipecfg_"
_SYSTEM_SCHEMAS = re.compile("information_schema|pg_.*|mysql|performance_schema|sys")


class TableName(NamedTuple):
    schema: str | None  # None is the default one
    name: str

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name


def find_tables(database: Database, patterns: Sequence[str], url: str) -> list[TableName]:
    """Return the tables that match one of the globs, and none of those that start with `!`.

    A glob without a dot looks in the default schema. Views, partitions and pipecfg's own tables match no wildcard.
    """
    unwanted = [pattern[1:] for pattern in patterns if pattern.startswith("!")]
    wanted = [pattern for pattern in patterns if not pattern.startswith("!")] or ["*"]
    inspector = inspect(database.connection)
    default = inspector.default_schema_name
    prefixes = [pattern.partition(".")[0] for pattern in wanted if "." in pattern]
    schemas = [
        schema
        for schema in (inspector.get_schema_names() if prefixes else ())
        if schema != default and not _SYSTEM_SCHEMAS.fullmatch(schema)
        if any(_matches(schema, prefix) for prefix in prefixes)
    ]
    tables, nameable = [], []
    for schema in (None, *schemas):
        own, others = database.tables_and_views(schema)
        tables += [TableName(schema, name) for name in sorted(own) if not name.startswith(_OWN_PREFIX)]
        nameable += [TableName(schema, name) for name in (*own, *others) if name != MARKS]

    def spellings(table: TableName, pattern: str) -> list[str]:
        in_full = [f"{table.schema or default}.{table.name}"] if "." in pattern else []
        return in_full if table.schema else [table.name, *in_full]

    found = []
    for pattern in wanted:
        named = [table for table in nameable if pattern in spellings(table, pattern)]
        named = named or [
            table for table in nameable if pattern.casefold() in map(str.casefold, spellings(table, pattern))
        ]
        if not named and not re.search(r"[*?\[]", pattern):
            raise NotFound(f"there is no table '{pattern}' in {database_label(url)}", pattern, map(str, nameable))
        found += named or [table for table in tables if _any_matches(spellings(table, pattern), pattern)]
    found = [
        table
        for table in dict.fromkeys(found)
        if not any(_any_matches([table.name, *spellings(table, pattern)], pattern) for pattern in unwanted)
    ]
    if not found:
        raise NotFound(f"no table of {database_label(url)} matches {', '.join(patterns)}")
    return found


def _any_matches(names: Sequence[str], pattern: str) -> bool:
    return any(_matches(name, pattern) for name in names)


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name.casefold(), pattern.casefold())


class Snapshot:
    """One transaction, in which each of the `tables` stays as it was when that began. Threads take turns at it."""

    def __init__(self, database: Writable, url: str, patterns: Sequence[str]) -> None:
        self.url, self.dialect = url, database.connection.dialect.name
        self._database, self._lock = database, Lock()
        self.tables = find_tables(database, patterns, url)
        database.begin_snapshot([database.qualified(*table) for table in self.tables])

    @contextmanager
    def reading(self) -> Iterator[Writable]:
        """Lend the transaction. An error within the block does not end it."""
        database = self._database
        with self._lock, driver_errors(self.url), database.recoverable():
            yield database


@contextmanager
def snapshot(url: str, folder: Path, patterns: Sequence[str]) -> Iterator[Snapshot]:
    with writable_transaction(url, folder, writes=False) as database:
        yield Snapshot(database, url, patterns)
