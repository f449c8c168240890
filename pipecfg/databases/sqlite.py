"""SQLite, which keeps any value in any column, and has no types for dates, booleans and decimals."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar
from uuid import uuid4

import polars as pl
import sqlalchemy as sa
from sqlalchemy import URL, ColumnElement, Connection, CursorResult, NullPool, TableClause, create_engine, func
from sqlalchemy.exc import OperationalError

from pipecfg.column import EMPTY, TEXT, Columns
from pipecfg.databases.column_types import ColumnType, day_near
from pipecfg.databases.database import Description, database_file
from pipecfg.databases.parameters import bind_parameters
from pipecfg.databases.sqlite_schema import (
    UNTYPED,
    allowed_types,
    column_type,
    edit_table,
    mentions,
    normal_moment,
    normal_time,
    to_parameter,
    to_stored_values,
)
from pipecfg.databases.writable import MARKS, Writable
from pipecfg.errors import DataError
from pipecfg.protocols import Sql
from pipecfg.security.confinement import guard

_BUSY_TIMEOUT = "30"  # seconds to wait for another writer
_MAX_DESCRIBE_INSTRUCTIONS = 100_000
_SELECT = re.compile(r"(?>\s|--[^\n]*|/\*.*?\*/)*(select|with)\b", re.IGNORECASE | re.DOTALL)
_TRAILING_LIMIT = re.compile(r"(\blimit\s[\w\s,?+*-]+)?(;\s*)?\Z", re.IGNORECASE)
_NO_ACTION = "begin select 1; end"
_NO_ROW_ID = re.compile(r"\bwithout\s+rowid\b|\b_rowid_\b", re.IGNORECASE)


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

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._old_orphans: Counter[tuple[Any, ...]] = Counter()  # those that a replace found, and is not to blame for

    @classmethod
    @contextmanager
    def connect(cls, url: URL, folder: Path, *, writes: bool) -> Iterator[Connection]:
        name = (url.database or "").removeprefix("file:") if "uri" in url.query else url.database
        path = database_file(name, folder, writes=writes)
        # A reader too needs "rw", to roll back what a killed writer left.
        options = {"mode": "rwc" if writes else "rw", "timeout": _BUSY_TIMEOUT, **url.query, "uri": "true"}
        url = url.set(database=path.as_uri() if path else "file::memory:", query=options)
        with guard().engine(create_engine(url, poolclass=NullPool)).connect() as connection:
            connection.info["writes"] = writes
            if writes:
                _begin_write(connection, foreign_keys=True)
            else:
                connection.exec_driver_sql("begin")
            yield connection

    def split_name(self, table: str) -> tuple[str | None, str]:
        return super().split_name(table) if table.startswith("main.") else (None, table)

    @staticmethod
    def parameter(value: object) -> object:
        return to_parameter(value)

    def select(self, query: Sql) -> tuple[CursorResult[Any], list[ColumnType]]:
        statement, values = bind_parameters(query, "sqlite", "qmark")
        types = list(self._query_types(query).values())
        if not self.connection.info.get("writes"):
            self.execute("pragma query_only = on")
        result = self.execute(statement, *map(to_parameter, values))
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
        with self.execute(f"{statement[: ending.start()]}\nlimit 0", *map(to_parameter, values)) as result:
            return [(name, None) for name in list(result.keys())]

    def column_types(self, table: str) -> dict[str, ColumnType]:
        columns = [row for row in self._pragma("table_xinfo", table) if row.hidden != 1]  # a virtual table's own
        row_id = [row.type.lower() for row in columns if row.pk] == ["integer"]
        return {
            row.name: replace(
                column_type(row.type),
                has_default=row.dflt_value is not None or bool(row.pk and row_id),
                generated=bool(row.hidden),
            )
            for row in columns
        }

    def result_types(self, query: Sql) -> dict[str, ColumnType] | None:
        types = self._query_types(query)
        return types if types and not any(re.search(r":\d+$", name) for name in types) else None

    def at_least_where(self, column: str, declared: ColumnType, operator: str, value: object) -> Sql | None:
        """Return a condition that also keeps values of another kind than the column's, which decide its type."""
        values: list[Any] = value if isinstance(value, list) else [value]
        if isinstance(values[0], date):
            bounds = {">=": day_near(min(values), -2), "<": day_near(max(values), 2)}
            bounds = {test: day for test, day in bounds.items() if operator[0] in (test[0], "=")}
            is_iso = f"{column} glob '[0-9][0-9][0-9][0-9]-[0-9][0-9]-*'"
            return Sql(
                (" and ".join(f"{column} {test} '{day}'" for test, day in bounds.items()) + f" or not {is_iso}",)
            )
        test = "in" if operator == "=" else f"{operator[0]}="  # a decimal is rounded to a float
        if isinstance(values[0], str):
            is_comparable = declared.dtype == TEXT and self.execute("select hex('a')").scalar() == "61"  # UTF-8
            pieces = (f"{column} {'collate binary ' * (operator != '=')}{test} ", f" or {column} < ''")
            return Sql(pieces, (value,)) if is_comparable else None
        is_number = all(isinstance(value, int | float | Decimal) and abs(float(value)) < 2**63 for value in values)
        if is_number and (declared.dtype is None or declared.dtype.is_numeric()):
            return Sql((f"{column} {test} ", f" or {column} >= ''"), (value,))
        return None

    def row_order(self, table: str, *, filtered: bool) -> str | None:
        has_row_id = self.can_alter(table) and not _NO_ROW_ID.search(self._definition(table))
        return f"{'+' * filtered}_rowid_" if has_row_id else None  # `+` leaves the choice of index to the filter

    def _query_types(self, query: Sql) -> dict[str, ColumnType]:
        """Return a valid SELECT's declared types, or else none. The driver does not tell them, but a view does."""
        statement, _ = bind_parameters(query, "sqlite", "null")  # a view takes no parameters
        with suppress(OperationalError):  # then the query itself will say what is wrong
            self.execute(f"create temp view pipecfg_query as {statement}")
            try:
                return self.column_types("pipecfg_query")
            finally:
                self.execute("drop view temp.pipecfg_query")
        return {}

    def _pragma(self, name: str, table: str) -> Sequence[Any]:
        return self.execute(f"""pragma {name}({table.removeprefix('"main".')})""").all()

    def lock_table(self, table: str) -> None:
        """Do nothing: `begin immediate` has locked the whole file."""

    def create_schema(self, schema: str | None) -> None:
        """Do nothing: a dot is part of a table's name."""

    def schema_of(self, table: str | None) -> None:
        return None

    def table_id(self, table: str, *, create: bool) -> str | None:
        """Return the name of a trigger that never fires. It follows a table that is renamed, and is dropped with it."""
        if not self.can_alter(table):  # a view or a virtual table
            return table.removeprefix('"main".').lower()
        query = "select name from sqlite_master where type = 'trigger' and tbl_name = ? collate nocase and name glob ?"
        name: str | None = self.execute(query, _unquote(table), f"{MARKS}_*").scalar()
        if create and not name:
            name = f"{MARKS}_{uuid4().hex}"
            self.execute(f"create trigger {name} after update of {MARKS} on {self.quote(_unquote(table))} {_NO_ACTION}")
        return name

    def is_dropped_id(self, column: str) -> str:
        return f"{column} glob '{MARKS}_*' and {column} not in (select name from sqlite_master)"

    def bulk_insert(self, table: str, names: Sequence[str], batches: Iterable[Sequence[pl.Series]]) -> None:
        columns = f"({self.quote_all(names)}) values ({', '.join('?' * len(names))})"
        insert = f"insert {' '.join(self.write_prefixes(table))} into {table} {columns}"
        for batch in batches:
            stored = map(to_stored_values, names, batch)
            self.connection.connection.cursor().executemany(insert, zip(*stored, strict=True))  # type: ignore[arg-type]

    def sql_type(self, name: str, dtype: pl.DataType) -> str:
        return UNTYPED if dtype == EMPTY else super().sql_type(name, dtype)

    def create_index(self, table: str, names: Sequence[str]) -> None:
        self.execute(f"create index pipecfg_{uuid4().hex} on {self.quote(_unquote(table))} ({self.quote_all(names)})")

    def write_prefixes(self, table: str) -> list[str]:
        """Return the words that overrule a table's own `on conflict`, which would drop rows.

        Other tables get none, since the words would overrule their triggers' `insert or ignore` too.
        """
        return ["or abort"] if re.search(r"\bconflict\b", self._definition(table), re.IGNORECASE) else []

    def _definition(self, table: str) -> str:
        query = "select sql from sqlite_master where name = ? collate nocase and type in ('table', 'view')"
        return self.execute(query, _unquote(table)).scalar() or ""

    def has_same_key(self, target: TableClause, rows: TableClause, key: Columns) -> ColumnElement[bool]:
        """Return the condition. With times in the key, it looks up each of the target's nearby rows in `rows`."""
        if not any(dtype.is_temporal() for dtype in key.values()):
            return super().has_same_key(target, rows, key)
        indexed = [_by_value(sa.column(sa.quoted_name(name, True)), dtype) for name, dtype in key.items()]
        self.execute(f"drop index if exists temp.{rows.name}_key")
        self.execute(f"create index temp.{rows.name}_key on {rows.name} ({', '.join(map(self.spell, indexed))})")
        same = (
            # `+` keeps the target's index for the nearby rows.
            sa.UnaryExpression(_by_value(target.c[name], dtype), operator=sa.custom_op("+"))
            == _by_value(rows.c[name], dtype)
            for name, dtype in key.items()
        )
        return sa.and_(*self._nearby(target, rows, key), *same)

    def is_among(self, target: TableClause, rows: sa.FromClause, key: Columns) -> ColumnElement[bool]:
        if not any(dtype.is_temporal() for dtype in key.values()):
            return super().is_among(target, rows, key)
        old, new = ([_by_value(table.c[name], dtype) for name, dtype in key.items()] for table in (target, rows))
        return sa.and_(*self._nearby(target, rows, key), sa.tuple_(*old).in_(sa.select(*new).correlate(None)))

    def _nearby(self, target: TableClause, rows: sa.FromClause, key: Columns) -> list[ColumnElement[bool]]:
        """Return conditions that an index can test, for the rows that may have a staged key in any spelling."""
        others = {name: dtype for name, dtype in key.items() if not dtype.is_temporal()}
        alike = [super().is_among(target, rows, others)] if others else []
        days = []
        for name in (name for name in key if name not in others):
            old, new = target.c[name], rows.c[name]
            if number := self.run(sa.select(old).where(*alike, old < "").limit(1)).first():
                raise DataError(
                    f"column '{name}' has numbers such as {number[0]} in the database, which cannot be compared with "
                    "dates and times; store them as ISO text"
                )
            if key[name] != pl.Time:
                ends = func.date(func.min(new), "-1 day"), func.coalesce(func.date(func.max(new), "+2 day"), "z")
                first, last = (sa.select(end).correlate(None).scalar_subquery() for end in ends)
                days.append(old.between(first, last))
        return [*alike, *days]

    def keys_unique_by_spelling(self, table: str) -> list[list[str]]:
        times = {name for name, kind in self.column_types(table).items() if kind.dtype and kind.dtype.is_temporal()}
        indexes = [index.name for index in self._pragma("index_list", table) if index.unique and not index.partial]
        keys = [[column.name for column in self._pragma("index_info", self.quote(index))] for index in indexes]
        return [key for key in keys if times.intersection(key)]

    @contextmanager
    def replacing(self, table: str) -> Iterator[None]:
        """Check foreign keys only at the end, so that a row which is deleted and added again cascades nowhere."""
        self.execute("rollback")  # the setting cannot change within a transaction
        _begin_write(self.connection, foreign_keys=False)
        self._old_orphans = self._orphans(table)
        yield
        if orphans := self._orphans(table) - self._old_orphans:
            child, _, parent = next(iter(orphans))
            raise DataError(f"a foreign key would break: a row of '{child}' would refer to no row of '{parent}'")

    def _orphans(self, table: str) -> Counter[tuple[Any, ...]]:
        """Return the table, id and parent table of each row with a broken foreign key that a write may bear on."""
        name = _unquote(table).lower()
        triggered = {row.tbl_name.lower() for row in self._schema("trigger") if not row.name.startswith(MARKS)}
        orphans: Counter[tuple[Any, ...]] = Counter()
        for child in self._schema("table"):
            parents = {row.table.lower() for row in self._pragma("foreign_key_list", self.quote(child.name))}
            if parents and name in {child.name.lower(), *parents, *triggered}:
                orphans.update(tuple(row[:3]) for row in self._pragma("foreign_key_check", self.quote(child.name)))
        return orphans

    def _schema(self, kind: str) -> Sequence[Any]:
        return self.execute("select name, tbl_name, sql from sqlite_master where type = ?", kind).all()

    def delete_rows(self, target: TableClause, *conditions: ColumnElement[bool]) -> None:
        super().delete_rows(target, *conditions)
        if self._old_orphans:  # a new row may get a deleted one's id
            self._old_orphans &= self._orphans(target.name)

    def can_alter(self, table: str) -> bool:
        return self._definition(table).upper().startswith("CREATE TABLE")

    def add_columns(self, table: str, types: Mapping[str, str]) -> None:
        super().add_columns(table, allowed_types(self._definition(table), types) if self.can_alter(table) else types)

    def widen_columns(self, table: str, types: Mapping[str, str]) -> None:
        old = self.column_types(table)
        names = ["_rowid_"] if self.row_order(table, filtered=False) else []
        columns = ", ".join([*names, *(self.quote(name) for name, kind in old.items() if not kind.generated)])
        self.execute(f"create temp table pipecfg_old_rows as select {columns} from {table}")
        refill = f"insert into {table} ({columns}) select * from pipecfg_old_rows"
        unchanged = [name for name in old if name not in types]
        self._create_anew(table, {name: types.get(name, kind.name) for name, kind in old.items()}, unchanged, refill)
        self.execute("drop table pipecfg_old_rows")

    def alter_columns(self, table: str, types: Mapping[str, str], unchanged: Sequence[str]) -> None:
        self._create_anew(table, types, unchanged)

    def _create_anew(self, table: str, types: Mapping[str, str], unchanged: Sequence[str], *refill: str) -> None:
        """Create the table from its edited definition, since SQLite cannot change a column's type."""
        name, old = _unquote(table), list(self.column_types(table))
        dropped = [column for column in old if column not in types]
        changed = {column: sql_type for column, sql_type in types.items() if column not in unchanged}
        definition = edit_table(self._definition(table), old, changed, dropped)
        indexes, triggers = (
            [row.sql for row in self._schema(kind) if row.sql and row.tbl_name.lower() == name.lower()]
            for kind in ("index", "trigger")
        )
        counter = None
        if re.search(r"\bautoincrement\b", definition, re.IGNORECASE) and self._definition('"sqlite_sequence"'):
            counter = self.execute("select * from sqlite_sequence where name = ? collate nocase", name).first()
        working = self._working_dependents()
        self.execute(f"drop table {table}")
        for statement in (
            definition,
            *refill,
            *(index for index in indexes if not mentions(index, dropped)),
            *triggers,
        ):
            self.execute(statement)
        if counter:
            self.execute("delete from sqlite_sequence where name = ? collate nocase", name)
            self.execute("insert into sqlite_sequence values (?, ?)", *counter)
        if broken := working - self._working_dependents():
            raise DataError(f"{min(broken)} needs a column of '{name}' that the new rows lack")

    def _working_dependents(self) -> set[str]:
        """Describe each view, and each kind of trigger on a table, that SQLite can compile."""
        uses = {f"the view '{row.name}'": f"select * from {self.quote(row.name)}" for row in self._schema("view")}
        for name in {row.tbl_name for row in self._schema("trigger")}:
            table = self.quote(name)
            uses[f"an insert trigger on '{name}'"] = f"insert into {table} default values"
            uses[f"a delete trigger on '{name}'"] = f"delete from {table}"
            with suppress(OperationalError):
                columns = [column for column, kind in self.column_types(table).items() if not kind.generated]
                changes = ", ".join(f"{self.quote(column)} = null" for column in columns)
                uses[f"an update trigger on '{name}'"] = f"update {table} set {changes}"
        working = set()
        for description, statement in uses.items():
            with suppress(OperationalError):
                self.execute(f"explain {statement} -- {uuid4()}").close()  # new text, so that it is compiled anew
                working.add(description)
        return working


def _begin_write(connection: Connection, *, foreign_keys: bool) -> None:
    """Begin a transaction, which the driver would not do for DDL. Its rows may refer to each other in any order."""
    connection.connection.create_function("pipecfg_moment", 1, normal_moment, deterministic=True)
    connection.connection.create_function("pipecfg_time", 1, normal_time, deterministic=True)
    for statement in (f"pragma foreign_keys = {foreign_keys:d}", "begin immediate", "pragma defer_foreign_keys = 1"):
        connection.exec_driver_sql(statement)


def _by_value(column: ColumnElement[Any], dtype: pl.DataType) -> ColumnElement[Any]:
    """Return a column so that all spellings of one date or time are equal."""
    if not dtype.is_temporal():
        return column
    return func.pipecfg_time(column) if dtype == pl.Time else func.pipecfg_moment(column)


def _unquote(table: str) -> str:
    return table.removeprefix('"main".')[1:-1].replace('""', '"')
