"""A DuckDB file, which is open only during a transaction, since it takes one writing process."""

import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from itertools import compress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import duckdb
import polars as pl
import sqlalchemy as sa
from sqlalchemy import URL, ColumnElement, Connection, CursorResult, Row, TableClause, create_engine

from pipecfg.column import TEXT, type_name
from pipecfg.databases.column_types import UNTYPED_COMMENT, ColumnType, canonical_type, day_near
from pipecfg.databases.database import Batches, Description, database_file
from pipecfg.databases.duckdb_driver import OF_TABLE
from pipecfg.databases.duckdb_types import column_type, fetch_batches, may_round, result_type, type_sql
from pipecfg.databases.parameters import split_statements
from pipecfg.databases.sqlite_schema import edit_table, mentions
from pipecfg.databases.table_ids import TaggedTables
from pipecfg.errors import DataError, Refused, UsageError
from pipecfg.protocols import Sql, raise_if_late
from pipecfg.security.confinement import guard

_INSTALLS = re.compile(r"(force\s+)?install\b|update\s+extensions\b", re.IGNORECASE)
_GROUP_ROWS, _GROUP_BYTES = 122_880, 64 << 20
_FILE_NAME = re.compile(r"\b(?:from|join|read_\w+\s*\(\s*\[?)\s*'([^']+)'", re.IGNORECASE)
_file_locks: dict[str, threading.RLock] = {}


class DuckDb(TaggedTables):
    id_definition = "bigint primary key default nextval('pipecfg_ids')"

    @classmethod
    @contextmanager
    def connect(cls, url: URL, folder: Path, *, writes: bool) -> Iterator[Connection]:
        """Open the file. Threads take turns at it, as DuckDB would fail the second of two writers."""
        path = database_file(url.database, folder, writes=writes)
        name = os.path.realpath(path) if path else ":memory:"
        lock = _file_locks.setdefault(name, threading.RLock())
        while not lock.acquire(timeout=0.05):
            raise_if_late()
        try:
            engine = create_engine(url.set(database=name), connect_args={"read_only": not writes})
            with engine.connect() as connection:
                if not guard().confines:
                    connection.exec_driver_sql("set file_search_path = ?", (str(folder.absolute()),))
                    connection.info["folder"] = folder
                yield connection
        except Exception as error:
            if str(error) == "Query interrupted":  # which DuckDB raises in place of what a signal's handler did
                raise KeyboardInterrupt from None
            if guard().confines and isinstance(getattr(error, "orig", error), duckdb.PermissionException):
                raise Refused("over HTTP, DuckDB may use no other file, no URL and no extension") from None
            raise
        finally:
            lock.release()

    @staticmethod
    def error_message(error: BaseException) -> str:
        """Return the message without DuckDB's name for its kind, and without the SQL that it quotes."""
        return " ".join(re.sub(r"^[A-Za-z ]+ Error: |\s+LINE \d+:.*", "", str(error), flags=re.DOTALL).split())

    @cached_property
    def _driver(self) -> duckdb.DuckDBPyConnection:
        session = self.connection.connection
        session.cursor()  # which begins the transaction
        driver: duckdb.DuckDBPyConnection = session.driver
        return driver

    @cached_property
    def _catalog(self) -> str:
        return str(self.execute("select current_database()").scalar())

    def quote_schema(self, schema: str) -> str:
        """Name the file too where DuckDB could take the schema for a file, as with `raw` in raw.duckdb."""
        is_ambiguous = schema.lower() in (self._catalog.lower(), "temp", "system")
        return f"{self.quote(self._catalog)}." * is_ambiguous + self.quote(schema)

    def bind(self, query: Sql) -> tuple[str, list[object]]:
        if _INSTALLS.match(query.pieces[0]):
            raise UsageError("a pipeline downloads no DuckDB extension; install it once with DuckDB itself")
        # DuckDB looks in the working directory first, whatever its search path is.
        for name in _FILE_NAME.findall("".join(query.pieces)) if (folder := self.connection.info.get("folder")) else ():
            if os.path.isfile(name) and os.path.realpath(name) != os.path.realpath(folder / name):
                raise UsageError(
                    f"DuckDB would read '{name}' from the working directory, not from the config's folder; "
                    "run from there, or give the whole path"
                )
        return super().bind(query)

    def _one_select(self, query: Sql) -> tuple[str, list[object]]:
        """Bind a query. DuckDB would run any number of statements, a `commit` or a `copy` among them."""
        statements = split_statements(query, ["duckdb"])
        if len(statements) != 1:
            raise UsageError("the query must be one statement", "query")
        statement, values = self.bind(statements[0])
        try:
            self._driver.extract_statements(f"select * from ({statement}\n)")
        except duckdb.ParserException:
            self._driver.extract_statements(statement)  # for its own error
            raise UsageError("the query must be one that gives rows, such as a SELECT", "query") from None
        return statement, values

    def bulk_types(self, query: Sql) -> list[tuple[str, ColumnType]]:
        statement, values = self._one_select(query)
        rows = self._driver.sql(statement, params=values)
        return list(zip(rows.columns, map(result_type, rows.types), strict=True))

    def bulk_select(self, query: Sql, types: Sequence[ColumnType]) -> Batches:
        yield from fetch_batches(self._driver, *self._one_select(query))

    def select(self, query: Sql) -> tuple[CursorResult[Any], list[ColumnType]]:
        statement, values = self._one_select(query)
        return self.execute(statement, *values), [kind for _, kind in self.bulk_types(query)]

    def describe_query(self, query: Sql) -> Description:
        return [(name, kind.certain_dtype) for name, kind in self.bulk_types(query)]

    def at_least_where(self, column: str, declared: ColumnType, operator: str, value: object) -> Sql | None:
        text = f'cast({column} as varchar) collate "binary"' if operator != "=" else f"cast({column} as varchar)"
        if declared.dtype == TEXT and isinstance(value, date) and operator == ">=":
            return Sql((f"{text} >= ", f" or {text} not like '____-%'"), (day_near(value, -2),))
        if declared.dtype == TEXT and isinstance(value[0] if isinstance(value, list) else value, str):
            return Sql((f"{text} {'in' if operator == '=' else operator} ", ""), (value,))
        return self.compared_exactly(column, declared, operator, value)

    def _entries(self, kind: str, table: str) -> Sequence[Row[Any]]:
        """Return what the catalog has on a table's columns, indexes and so on."""
        return self.execute(f"select * from duckdb_{kind}() where {OF_TABLE}", *self.unquote(table)).all()

    def definition(self, table: str) -> str:
        return next((str(row.sql) for row in self._entries("tables", table)), "")

    def column_types(self, table: str) -> dict[str, ColumnType]:
        rows = self._driver.sql(f"select * from {table}")
        columns = {row.column_name: row for row in self._entries("columns", table)}
        return {
            name: replace(
                column_type(kind),
                has_default=columns[name].column_default is not None,
                generated=columns[name].is_generated,
                untyped=columns[name].comment == UNTYPED_COMMENT and kind.id == "varchar",
            )
            for name, kind in zip(rows.columns, rows.types, strict=True)
        }

    def sql_type(self, name: str, dtype: pl.DataType) -> str:
        if spelt := type_sql(canonical_type(dtype)):
            return spelt
        raise DataError(f"the database cannot hold '{name}', which is {type_name(dtype)}; make text of it first")

    def lock_table(self, table: str) -> None:
        """Do nothing: `connect` has locked the whole file."""

    def create_table(self, table: str, types: Mapping[str, str], key: Sequence[str] = ()) -> None:
        if self.id_definition in types.values():
            self.execute("create sequence if not exists pipecfg_ids")
        super().create_table(table, types, key)

    def bulk_insert(self, table: str, names: Sequence[str], batches: Iterable[Sequence[pl.Series]]) -> None:
        kinds = self._driver.sql(f"select {self.quote_all(names)} from {table}").types
        selected = ", ".join(_unchanged(f"#{place}", kind) for place, kind in enumerate(kinds, start=1))
        for group in _row_groups(list(map(_sendable, batch, kinds)) for batch in batches):
            # The transaction holds on to all that is registered, so the rows are only lent.
            rows = group.to_arrow(compat_level=pl.CompatLevel.newest())
            self._driver.register("pipecfg_batch", lent := SimpleNamespace(__arrow_c_stream__=rows.__arrow_c_stream__))
            self.insert_from(table, names, f"select {selected} from pipecfg_batch")
            self._driver.unregister("pipecfg_batch")
            del lent.__arrow_c_stream__

    def update_from(
        self, target: TableClause, rows: TableClause, names: Sequence[str], condition: ColumnElement[bool]
    ) -> int:
        """Set only the columns that differ in some row, since DuckDB reads each part of a column that is set.

        It also refuses to set a list or an indexed column in a row that is referred to, even to the same value.
        """
        is_referred_to = self._is_referred_to(target.name)
        if is_referred_to or not self._entries("triggers", target.name):
            types = self.column_types(target.name)
            differs = {name: _differs(target.c[name], rows.c[name], types[name]) for name in names}
            found = self.run(sa.select(*map(sa.func.bool_or, differs.values())).where(condition)).one()
            names = list(compress(names, found))
            for old, new in ((target.c[name], rows.c[name]) for name in names if types[name].dtype == pl.Duration):
                # DuckDB skips a value that equals the old one, as 30 days do a month, so the old one is changed first.
                changed = {old: old + sa.literal_column("interval 1 microsecond")}
                self.run(sa.update(target).values(changed).where(condition, old == new, differs[old.name]))
            if is_referred_to:
                condition &= sa.or_(sa.false(), *(differs[name] for name in names))
        return super().update_from(target, rows, names, condition) if names else 0

    def _is_referred_to(self, table: str) -> bool:
        query = f"select 1 from duckdb_constraints() where {OF_TABLE.replace('table_name', 'referenced_table')}"
        return bool(self.execute(query, *self.unquote(table)).first())

    def advance_sequences(self, table: str, names: Sequence[str]) -> None:
        for row in self._entries("columns", table):
            if row.column_name in names and (call := re.fullmatch(r"nextval\(('.*')\)", row.column_default or "")):
                highest = self.execute(f"select max({self.quote(row.column_name)}) from {table}").scalar()
                if isinstance(highest, int) and highest > self.execute(f"select nextval({call[1]})").scalar_one():
                    self.execute(f"select setval({call[1]}, {highest})")

    def note_untyped(self, table: str, names: Sequence[str]) -> None:
        for name in names:
            self._comment(f"column {table}.{self.quote(name)}", UNTYPED_COMMENT)

    def _comment(self, subject: str, text: str | None) -> None:
        self.execute(f"comment on {subject} is " + ("null" if text is None else "'" + text.replace("'", "''") + "'"))

    def add_check(self, table: str, condition: str) -> None:
        if not self._is_referred_to(table):  # a table that a foreign key refers to cannot be dropped
            definition = f"{self.definition(table).rpartition(')')[0]}, check ({condition}))"
            self._create_anew(table, definition, keeps_rows=True)

    def widen_columns(self, table: str, types: Mapping[str, str]) -> None:
        old = self.column_types(table)
        # A float of 32 bits means the digits that it shows.
        values = {name: f"cast({self.quote(name)} as varchar)" for name in types if old[name].dtype == pl.Float32}
        for name in (name for name in types if old[name].untyped):
            self._comment(f"column {table}.{self.quote(name)}", None)
        if changed := {name: sql_type for name, sql_type in types.items() if sql_type != old[name].name.lower()}:
            definition = edit_table(self.definition(table), list(old), changed, ())
            self._create_anew(table, definition, values, keeps_rows=True)

    def alter_columns(self, table: str, types: Mapping[str, str], unchanged: Sequence[str]) -> None:
        old = list(self.column_types(table))
        changed = {name: sql_type for name, sql_type in types.items() if name not in unchanged}
        dropped = [name for name in old if name not in types]
        working = self._working_views() if dropped else set()
        self._create_anew(table, edit_table(self.definition(table), old, changed, dropped), keeps_rows=False)
        if working and (broken := working - self._working_views()):
            raise DataError(f"the view {min(broken)} needs a column of {table} that the new rows lack")

    def _working_views(self) -> set[str]:
        working = set()
        for row in self.execute("select * from duckdb_views() where not (internal or temporary)").all():
            with suppress(duckdb.BinderException, duckdb.CatalogException, duckdb.IOException):
                self._driver.sql(f"select * from {(view := self.qualified(row.schema_name, row.view_name))}")
                working.add(view)
        return working

    def _create_anew(
        self, table: str, definition: str, values: Mapping[str, str] | None = None, *, keeps_rows: bool
    ) -> None:
        """Give a table another definition. DuckDB alters no column of a key, and none of a table with an index."""
        old, [entry] = self._entries("columns", table), self._entries("tables", table)
        indexes, triggers = self._entries("indexes", table), self._entries("triggers", table)
        stored = [row.column_name for row in old if not row.is_generated]
        if keeps_rows:
            kept = ", ".join((values or {}).get(name) or self.quote(name) for name in stored)
            self.execute(f"create temp table pipecfg_old_rows as select {kept} from {table}")
        self.execute(f"drop table {table}")
        # Its own text may not tell the schema from the file.
        self.execute(re.sub(r'^CREATE TABLE (?:"[^"]*"|[^"(])+', lambda _: f"create table {table}", definition))
        if keeps_rows:
            self.insert_from(table, stored, "select * from pipecfg_old_rows")
            self.execute("drop table pipecfg_old_rows")
        names = self.column_types(table)
        dropped = [row.column_name for row in old if row.column_name not in names]
        comments = {f"column {table}.{self.quote(row.column_name)}": row for row in old if row.column_name in names}
        for subject, row in {f"table {table}": entry, **comments}.items():
            if row.comment is not None:
                self._comment(subject, row.comment)
        for row in (*(index for index in indexes if not mentions(index.sql, dropped)), *triggers):
            self.execute(row.sql)
            if row in indexes and row.comment is not None:
                self._comment(f"index {self.qualified(row.schema_name, row.index_name)}", row.comment)


def _sendable(values: pl.Series, kind: Any) -> pl.Series:
    """Return values as DuckDB takes them: without integers of 128 bits, and with no comma after an interval's days."""
    if values.dtype == TEXT and kind.id == "interval":
        return values.str.replace(", ", " ")
    return values.cast(TEXT) if values.dtype in (pl.Int128, pl.UInt128) else values


def _differs(old: ColumnElement[Any], new: ColumnElement[Any], kind: ColumnType) -> ColumnElement[bool]:
    """Return the condition that two values are not the same, even if they are equal, as `a` and `A` may be."""
    if kind.dtype and (kind.dtype.is_integer() or kind.dtype in (pl.Decimal, pl.Date, pl.Datetime, pl.Boolean)):
        return old.is_distinct_from(new)
    spelled_alike = sa.func.encode(old.cast(sa.Text)).is_not_distinct_from(sa.func.encode(new.cast(sa.Text)))
    return old.is_distinct_from(new) | ~spelled_alike


def _unchanged(value: str, kind: Any) -> str:
    """Return SQL for a value that fails if a column of this type would change it."""
    if not may_round(kind):
        return value
    problem = "' cannot go into " + str(kind).replace("'", "''") + " unchanged; convert it first, or change the table'"
    is_same = f"cast_to_type(cast({value} as {kind}), {value}) is not distinct from {value}"
    return f"if({is_same}, {value}, error(cast({value} as varchar) || {problem}))"


def _row_groups(batches: Iterable[Sequence[pl.Series]]) -> Iterator[pl.DataFrame]:
    """Yield the rows in DuckDB's own groups, which it writes to the file at once rather than keep until the commit."""
    rows = pl.DataFrame()
    for batch in batches:
        new = pl.DataFrame(batch)
        if rows.height and rows.schema != new.schema:  # a batch with `infinity` has its times as text
            yield rows
            rows = new
        else:
            rows = rows.vstack(new) if rows.height else new
        while rows.height >= _GROUP_ROWS or (rows.height and rows.estimated_size() > _GROUP_BYTES):
            yield rows[:_GROUP_ROWS].rechunk()  # or threads would share it out, and each make a smaller group
            rows = rows[_GROUP_ROWS:]
    if rows.height:
        yield rows
