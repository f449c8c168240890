"""PostgreSQL, through psycopg."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar

import polars as pl
import psycopg
import sqlalchemy as sa
from psycopg.pq import TransactionStatus
from sqlalchemy import URL, ColumnElement, Connection, CursorResult, NullPool, Row, TableClause, create_engine
from sqlalchemy.dialects.postgresql import REGCLASS
from sqlalchemy.exc import DBAPIError

from pipecfg.column import TEXT
from pipecfg.databases import postgres_catalog as catalog
from pipecfg.databases.column_types import UNTYPED_COMMENT, ColumnType, day_near
from pipecfg.databases.database import DESCRIBE_TIMEOUT, Batches, Description, FetchedColumn
from pipecfg.databases.parameters import bind_parameters, split_statements
from pipecfg.databases.postgres_pages import can_join, fetch_pages
from pipecfg.databases.postgres_types import column_type, copy_lines, copy_out, for_copy, register_loaders
from pipecfg.databases.writable import MARKS, Writable
from pipecfg.errors import DataError
from pipecfg.protocols import Sql, current_step, report

_MAX_NAME_BYTES = 63
_MAX_COLUMNS = 1600  # dropped ones count too
# How values are spelled. They end with the transaction, since a pooler hands the session on to its next client.
_SETTINGS = "set local datestyle = 'ISO'; set local intervalstyle = 'postgres'; set local extra_float_digits = 3"


class Postgres(Writable):
    type_names: ClassVar = {
        pl.Int64: "bigint",
        pl.Float64: "double precision",
        pl.String: "text",
        pl.Decimal: "decimal",
        pl.Datetime: "timestamp",
        pl.Boolean: "boolean",
        pl.Date: "date",
        pl.Time: "time",
        pl.Duration: "interval",
        pl.Binary: "bytea",
    }
    adds_keys = True
    driver_options: ClassVar = {"prepare_threshold": None}  # a prepared statement would outlive the transaction
    no_rows = "with no data"  # which needs no right to read the table
    table_id_type = REGCLASS()  # which a dump spells as a name, so that it is right again when restored

    @classmethod
    @contextmanager
    def connect(cls, url: URL, folder: Path, *, writes: bool) -> Iterator[Connection]:
        url = url.set(query={"connect_timeout": "10", **url.query, "client_encoding": "utf8"})
        engine = create_engine(url, poolclass=NullPool, use_native_hstore=False, connect_args=dict(cls.driver_options))
        with engine.connect() as connection:
            # A writer must see what was committed while it waited for its lock.
            access = "isolation level read committed" if writes else "read only"
            connection.exec_driver_sql(f"set transaction {access}; {_SETTINGS}")
            yield connection

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        # The server's locale decides how `money` is spelled.
        money = self.execute("select scale(0::money::numeric), 1.5::money::text as sample").one()
        self._money_scale: int = money.scale
        self._money_point = point[1] if (point := re.search("1(.)5", money.sample)) else "."
        register_loaders(_driver_connection(connection).adapters, money.scale)

    @staticmethod
    def error_message(error: BaseException) -> str:
        if not isinstance(error, psycopg.Error) or not error.diag.message_primary:
            return Writable.error_message(error)
        message = "; ".join(filter(None, [error.diag.message_primary, error.diag.message_detail]))
        if re.search(r'syntax error at or near "\$\d', message):
            return f'{message}; a ${{}} is a value, and cannot stand for a name or for SQL; put a table\'s in "…"'
        if isinstance(error, psycopg.errors.ForeignKeyViolation) and message.startswith("update or delete"):
            return f"{message} Use `mode: upsert`, which removes no rows"
        if isinstance(error, psycopg.errors.TooManyColumns):
            return f"{message}, and dropped ones count; create the table anew"
        column = re.match(r"COPY .*?, column (.+?): ", error.diag.context or "")
        return f"column '{column[1]}': {message}" if column else message

    def quote(self, name: str) -> str:
        if len(name.encode()) > _MAX_NAME_BYTES:
            raise DataError(f"PostgreSQL would cut the name '{name}' to {_MAX_NAME_BYTES} bytes; use a shorter one")
        return super().quote(name)

    def split_name(self, table: str) -> tuple[str | None, str]:
        """Find the table by its exact name, or else by that name in another letter case."""
        schema, name = super().split_name(table)
        found = [(schema and row.nspname, row.relname) for row in self.execute(catalog.NAMESAKES, name, schema)]
        if not found or (schema, name) in found:
            return schema, name
        if len(found) > 1:
            choices = " or ".join(f"'{'.'.join(filter(None, match))}'" for match in found)
            raise DataError(f"the table '{table}' may be {choices}; spell it as one of them")
        return found[0]

    def select(self, query: Sql) -> tuple[CursorResult[Any], list[ColumnType]]:
        statement, values = bind_parameters(query, "postgresql", "format")
        result = self.execute(statement, *values, stream=True)
        columns = result.cursor.description
        return result, list(map(self._result_type, columns))

    def bulk_types(self, query: Sql) -> list[tuple[str, ColumnType]] | None:
        columns = self._planned_columns(query)  # which fails unless the query is one SELECT
        if len(columns) > _MAX_COLUMNS:
            return None
        # With workers, the order of the rows and the last digits of a sum would differ from run to run.
        self.execute("set local max_parallel_workers_per_gather = 0")
        return columns

    def bulk_select(self, query: Sql, types: Sequence[ColumnType]) -> Batches | None:
        if len(statements := split_statements(query, ["postgresql"])) != 1:
            return None
        statement, values = bind_parameters(statements[0], "postgresql", "format")
        if re.search(r";\s*(--|/\*|\Z)", statement):  # its end was missed, as after a column named `case`
            return None
        if (step := current_step.get()) and any(step.mask(text) != text for text in map(str, values)):
            return None  # as a constant, a secret would show in the server's log and its list of running queries
        return self._streamed(copy_out(_driver_connection(self.connection), statement, values, types))

    def bulk_table(self, table: str, columns: Sequence[str], types: Sequence[ColumnType]) -> Batches | None:
        pages = self.execute(catalog.PAGES, table).first()
        if not pages or len(columns) > _MAX_COLUMNS // 2:  # each takes two of the result's
            return None
        if not all(can_join(kind, has_long_values=pages.has_long_values) for kind in types):
            return None
        self.execute("set local jit = off")  # compiling so many aggregates takes longer than it saves
        return self._streamed(fetch_pages(_driver_connection(self.connection), table, pages.pages, columns, types))

    def _streamed(self, batches: Iterator[Sequence[FetchedColumn]]) -> Batches:
        try:
            yield from batches
        except BaseException:
            if _driver_connection(self.connection).info.transaction_status != TransactionStatus.INERROR:
                self.connection.invalidate()  # in the middle of a COPY it cannot roll back
            raise

    def tables_and_views(self, schema: str | None) -> tuple[list[str], list[str]]:
        found = self.execute(catalog.TABLES, schema, schema).all()
        return [row.name for row in found if row.is_table], [row.name for row in found if not row.is_table]

    def begin_snapshot(self, tables: Sequence[str]) -> None:
        """Lock the tables before the snapshot is taken, since it would show one that is truncated later as empty."""
        self.connection.rollback()
        self.execute(f"set transaction isolation level repeatable read, read only; {_SETTINGS}")
        self.execute("set local idle_in_transaction_session_timeout = 0")
        for table in tables:
            with suppress(DBAPIError), self.recoverable():  # reading it will say what is wrong
                self.execute(f"lock table {table} in access share mode")
        self.execute("select 1")

    def recoverable(self) -> AbstractContextManager[object]:
        return self.connection.begin_nested()

    def describe_query(self, query: Sql) -> Description | None:
        self.execute(f"set local statement_timeout = '{DESCRIBE_TIMEOUT}s'")
        return [(name, declared.certain_dtype) for name, declared in self._planned_columns(query)]

    def result_types(self, query: Sql) -> dict[str, ColumnType] | None:
        columns = self._planned_columns(query)
        return dict(columns) if len(dict(columns)) == len(columns) else None

    def _planned_columns(self, query: Sql) -> list[tuple[str, ColumnType]]:
        """Declare a cursor, as `select` does, but fetch nothing: the server plans the query and does not run it."""
        statement, values = bind_parameters(query, "postgresql", "format")
        with _driver_connection(self.connection).cursor("pipecfg_describe") as cursor:
            cursor.execute(statement.encode(), values or None)
            return [(column.name, self._result_type(column)) for column in cursor.description or ()]

    def at_least_where(self, column: str, declared: ColumnType, operator: str, value: object) -> Sql | None:
        base, test = declared.name.partition("(")[0], "in" if operator == "=" else operator
        sample = value[0] if isinstance(value, list) else value
        if base in ("text", "varchar", "character varying"):
            if isinstance(value, date) and operator == ">=":
                return Sql((f'{column} collate "C" >= ', f" or {column} !~ '^[0-9]{{4}}-'"), (day_near(value, -2),))
            if not isinstance(sample, str) or "\\x00" in repr(value):
                return None
            if operator != "=" and self.execute("show server_encoding").scalar() != "UTF8":
                return None
            return Sql((f"""{column} {'collate "C" ' * (operator != "=")}{test} """, ""), (value,))
        if base == "numeric" and isinstance(sample, int | Decimal):
            return Sql((f"{column} {test} ", f" or {column} = 'NaN'"), (value,))
        return None if base in ("money", "oid") else self.compared_exactly(column, declared, operator, value)

    def row_order(self, table: str, *, filtered: bool) -> str | None:
        relation = self._relation(table)
        return "ctid" if filtered and relation.kind in ("r", "m") and not relation.has_heirs else None

    def _result_type(self, column: Any) -> ColumnType:
        name = column.type_display
        return column_type(name.partition("(")[0], name, self._money_scale)

    def column_types(self, table: str) -> dict[str, ColumnType]:
        return {
            row.name: replace(
                column_type(row.base, row.type, self._money_scale),
                has_default=row.has_default,
                generated=row.generated,
                untyped=row.untyped,
            )
            for row in self.execute(catalog.COLUMNS, table)
        }

    def _relation(self, table: str) -> Row[Any]:
        return self.execute(catalog.RELATION, table).one()

    def lock_table(self, table: str) -> None:
        name = table.rpartition('"."')[2].strip('"')  # the same with and without its schema
        self.execute("select pg_advisory_xact_lock(hashtext(%s))", f'pipecfg "{name}"')

    def schema_of(self, table: str | None) -> str | None:
        """Return the schema by name, since the search path may lead to another one's table of marks."""
        schema, name = self.split_name(table) if table else (None, None)
        query = "select nspname from pg_class join pg_namespace on pg_namespace.oid = relnamespace"
        query = f"select coalesce(({query} where pg_class.oid = to_regclass(%s)), current_schema())"
        return schema or self.execute(query, name and self.quote(name)).scalar()

    def table_id(self, table: str, *, create: bool) -> str:
        return str(self.execute(catalog.REAL_TABLE, table, table).scalar())

    def is_dropped_id(self, column: str) -> str:
        return f"{column} <> 0 and not exists (select from pg_class where oid = {column})"

    def missing_grant(self, schema: str | None, *, exists: bool) -> str | None:
        marks = self.qualified(schema, MARKS)
        if (
            self.execute(catalog.MAY_USE, marks) if exists else self.execute(catalog.MAY_CREATE, schema)
        ).scalar() is not False:
            return None
        role = self.execute("select quote_ident(current_user)").scalar()
        return f"GRANT SELECT, INSERT, UPDATE, DELETE ON {marks} TO {role}"

    def transaction_id(self) -> str:
        return str(self.execute(f"select concat(txid_current(), ' ', {catalog.EPOCH})").scalar())

    def was_committed(self, transaction_id: str) -> bool | None:
        number, epoch = transaction_id.split()
        status = f"case when {int(number)} < txid_current() then txid_status({int(number)}) else 'aborted' end"
        now = self.execute(f"select {status} as status, {catalog.EPOCH} as epoch").one()
        return False if now.status == "aborted" else (now.status == "committed" and now.epoch == epoch) or None

    def bulk_insert(self, table: str, names: Sequence[str], batches: Iterable[Sequence[pl.Series]]) -> None:
        relation = self._relation(table)
        if relation.kind == "v" or relation.hides_rows or relation.has_rules:  # COPY refuses them, or skips the rules
            with self.staging(table, names, batches) as staging:
                self.insert_from(table, names, f"select * from {staging}")
            return
        money = {name for name, kind in self.column_types(table).items() if kind.name == "money"}
        statement = f"copy {table} ({self.quote_all(names)}) from stdin"
        with _driver_connection(self.connection).cursor().copy(statement.encode()) as copy:
            for batch in batches:
                columns = [
                    values.cast(TEXT).str.replace(".", self._money_point, literal=True)
                    if name in money
                    else for_copy(name, values)
                    for name, values in zip(names, batch, strict=True)
                ]
                copy.write(copy_lines(columns))

    @contextmanager
    def staging(
        self,
        table: str,
        names: Sequence[str],
        batches: Iterable[Sequence[pl.Series]],
        counter: str | None = None,
        key: Sequence[str] = (),
    ) -> Iterator[str]:
        with super().staging(table, names, batches, counter) as staging:
            self.execute(f"analyze {staging}")  # nothing else tells the planner a temporary table's size
            # By the default, which is for spinning disks, a table is scanned whole to match 1% of its rows.
            self.execute("set local random_page_cost = 1.1")
            yield staging

    def sql_type(self, name: str, dtype: pl.DataType) -> str:
        if isinstance(dtype, pl.List | pl.Array) and not (dtype.inner.is_nested() or dtype.inner == pl.Null):
            return f"{super().sql_type(name, dtype.inner)}[]"  # type: ignore[arg-type]
        return "jsonb" if dtype.is_nested() else super().sql_type(name, dtype)

    def insert_from(self, table: str, names: Sequence[str], select: str) -> CursorResult[Any]:
        return super().insert_from(table, names, f"overriding system value {select}")

    def update_from(
        self, target: TableClause, rows: TableClause, names: Sequence[str], condition: ColumnElement[bool]
    ) -> int:
        if not self._relation(table := target.name).hides_rows:
            return super().update_from(target, rows, names, condition)
        expected = self.run(sa.select(sa.func.count()).select_from(target).join(rows, condition)).scalar_one()
        if (updated := super().update_from(target, rows, names, condition)) < expected:
            raise DataError(f"row-level security lets only {updated:,} of {expected:,} rows of {table} be updated")
        return updated

    @contextmanager
    def replacing(self, table: str) -> Iterator[None]:
        self.execute("set constraints all deferred")
        yield

    def delete_rows(self, target: TableClause, *conditions: ColumnElement[bool]) -> None:
        """Delete, since `truncate` would block readers, show some an empty table, and ignore row-level security."""
        relation = self._relation(table := target.name)
        all_rows = not conditions and relation.kind != "v" and not relation.hides_rows
        for cascade in self.execute(catalog.CASCADES, table).all():
            if not (cascade.is_own and all_rows):
                raise DataError(
                    f"deleting rows of {table} would change those of {cascade.child}, through a foreign key; "
                    "use `mode: upsert`, which removes no rows"
                )
        deletion, left = (
            sa.delete(target).where(*conditions),
            sa.select(sa.true()).select_from(target).where(*conditions),
        )
        if relation.has_heirs:
            deletion, left = deletion.with_hint("ONLY"), left.with_hint(target, "ONLY")
        self.run(deletion)
        if relation.hides_rows and self.run(left.limit(1)).first():
            raise DataError(f"row-level security keeps some of the old rows of {table} from being deleted")

    def can_alter(self, table: str) -> bool:
        """Return false also where that would reach rows which were not deleted: hidden ones, or a child table's."""
        relation = self._relation(table)
        return relation.kind in ("r", "p") and not (relation.hides_rows or relation.has_heirs)

    def alter_columns(self, table: str, types: Mapping[str, str], unchanged: Sequence[str]) -> None:
        old = {row.name: row for row in self.execute(catalog.COLUMNS, table)}
        added = [name for name in types if name not in old]
        self.execute("set constraints all immediate")  # a table with checks pending cannot be altered
        if dropped := [f"drop column {self.quote(name)}" for name in old if name not in types]:
            self.execute(f"alter table {table} {', '.join(dropped)}")
        if (
            self._relation(table).used_columns + len(added) > _MAX_COLUMNS
            and self.execute(catalog.IS_BARE, table).scalar()
        ):
            self._forget_dropped_columns(table)
        changes = [f"add column {self.quote(name)} {types[name]}" for name in added]
        for name, row in old.items():
            if name in types and name not in unchanged:
                collation = f"collate {row.collation}" if row.collation and types[name] == "text" else ""
                changes.append(f"alter {self.quote(name)} type {types[name]} {collation} using null")
        if changes:
            self.execute(f"alter table {table} {', '.join(changes)}")

    def note_untyped(self, table: str, names: Sequence[str]) -> None:
        for name in names:
            self.execute(f"comment on column {table}.{self.quote(name)} is '{UNTYPED_COMMENT}'")

    def create_index(self, table: str, names: Sequence[str]) -> None:
        self.execute(f"create index on {table} ({self.quote_all(names)})")

    def widen_columns(self, table: str, types: Mapping[str, str]) -> None:
        old = {row.name: row for row in self.execute(catalog.COLUMNS, table)}
        changes = []
        for name, sql_type in types.items():
            column = old[name]
            collation = f"collate {column.collation}" if column.collation and sql_type == "text" else ""
            by_text = f"using {self.quote(name)}::text::{sql_type}" if column.base in ("float4", "text") else ""
            if column.untyped:
                self.execute(f"comment on column {table}.{self.quote(name)} is null")
            if column.type != sql_type:
                changes.append(f"alter {self.quote(name)} type {sql_type} {collation} {by_text}")
        if changes:
            self.execute("set constraints all immediate")  # a table with checks pending cannot be altered
            self.execute(f"alter table {table} {', '.join(changes)}")
            self.execute("set constraints all deferred")

    def _forget_dropped_columns(self, table: str) -> None:
        """Put a copy in the place of an empty table."""
        query = "select quote_ident(nspname) as schema, nspname, relname from pg_class, pg_namespace"
        query += " where pg_class.oid = %s::regclass and pg_namespace.oid = relnamespace"
        old = self.execute(query, table).one()
        self.execute(f"create table {old.schema}.pipecfg_copy (like {table} including all)")
        marks = self.qualified(old.nspname, MARKS)
        if self.has_table(old.nspname, MARKS) and self.execute(catalog.MAY_USE, marks).scalar():
            copy, original = (self.table_id(name, create=False) for name in (f"{old.schema}.pipecfg_copy", table))
            self.execute(f"update {marks} set target = {copy} where target = {original}")
        self.execute(f"drop table {table}")
        self.execute(f"alter table {old.schema}.pipecfg_copy rename to {self.quote(old.relname)}")

    def advance_sequences(self, table: str, names: Sequence[str]) -> None:
        for row in self.execute(catalog.SEQUENCES, table).all():
            if row.attname in names and not row.may_move:
                report(
                    f"this role may not move the sequence {row.sequence}, so it may later hand out a value of "
                    f"'{row.attname}' that was written now; that takes the rights `select` and `update`"
                )
            elif row.attname in names:
                highest = f"(select max({self.quote(row.attname)}) as id from {table}) as highest"
                self.execute(
                    f"select setval(counter.tableoid::regclass, id) from {row.sequence} as counter, {highest} "
                    f"where id between last_value + is_called::int and {row.seqmax}"
                )


def _driver_connection(connection: Connection) -> psycopg.Connection[Any]:
    driver = connection.connection.driver_connection
    assert isinstance(driver, psycopg.Connection)
    return driver
