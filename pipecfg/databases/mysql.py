"""Writes to MySQL and MariaDB, which commit a change of a table's definition by themselves.

Such a change therefore comes before the first change of rows.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar
from uuid import uuid4

import polars as pl
from sqlalchemy import URL, ColumnElement, Connection, TableClause
from sqlalchemy.dialects.mysql import LONGTEXT, VARCHAR
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from xxhash import xxh64_hexdigest

from pipecfg.column import EMPTY, TEXT
from pipecfg.databases.column_types import UNTYPED_COMMENT, ColumnType
from pipecfg.databases.mysql_reader import MySqlReader
from pipecfg.databases.mysql_types import column_type, literals
from pipecfg.databases.table_ids import TaggedTables
from pipecfg.databases.writable import MARKS, STAGING
from pipecfg.errors import DataError
from pipecfg.protocols import raise_if_late

# Nothing is cut or rounded to fit, and an id of 0 stays 0.
_MODES = "STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION"
_KEY_BYTES, _OTHER_KEY_BYTES = 3072, 32  # InnoDB's limit, and at most what a column takes that is no text
_STATEMENT_BYTES = 1 << 20
_DENIED = (1044, 1142)  # the server's error numbers
_COPY = "pipecfg_copy_"  # starts the name of a table that is to take another's place
_CHARSET = r"( CHARACTER SET \w+)?( COLLATE \w+)?"
_OWN_TABLE = "table_name = %s and table_schema = coalesce(%s, database())"


class MySql(MySqlReader, TaggedTables):
    type_names: ClassVar = {
        pl.Int64: "bigint",
        pl.Float64: "double",
        pl.String: "longtext",
        pl.Decimal: "decimal",
        pl.Datetime: "datetime(6)",
        pl.Boolean: "boolean",
        pl.Date: "date",
        pl.Time: "time(6)",
        pl.Duration: "time(6)",
        pl.Binary: "longblob",
    }
    timestamptz_type, uuid_type, now = "timestamp(6)", "char(36)", "current_timestamp(6)"
    id_definition = "bigint auto_increment primary key"
    table_id_type, mark_type = VARCHAR(255, collation="utf8mb4_bin"), LONGTEXT(charset="utf8mb4")
    commits_definitions = indexes_staging = True

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._stand_ins: dict[str, str] | None = None  # within `replacing`, the copy that is to take a table's place
        self._has_deleted, self._unalterable = False, set[str]()

    @classmethod
    @contextmanager
    def connect(cls, url: URL, folder: Path, *, writes: bool) -> Iterator[Connection]:
        """Connect. A transaction that fails before its commit drops the tables that it has made."""
        with super().connect(url, folder, writes=writes) as connection:
            made = connection.info["made"] = list[str]()
            if writes:
                modes = f"concat_ws(',', nullif(@@sql_mode, ''), '{_MODES}')"
                connection.exec_driver_sql(f"set sql_mode = {modes}, default_storage_engine = InnoDB")
                if not connection.exec_driver_sql("select @@explicit_defaults_for_timestamp").scalar():
                    connection.exec_driver_sql("set explicit_defaults_for_timestamp = on")  # or a null would be `now()`
            try:
                yield connection
            except BaseException:
                with suppress(SQLAlchemyError):
                    if made and not connection.invalidated:
                        connection.rollback()
                        cls(connection).execute(f"drop table if exists {', '.join(made)}")
                raise

    def commit(self) -> None:
        self.connection.info["made"].clear()
        super().commit()

    @staticmethod
    def error_message(error: BaseException) -> str:
        message = " ".join(str(error.args[-1] if len(error.args) == 2 else error).split())
        if message.startswith("Incorrect datetime value"):
            return (
                f"{message}; a TIMESTAMP holds only the years 1970 to 2037, so cast a time with a zone to `timestamp`"
            )
        return message

    @cached_property
    def _is_mariadb(self) -> bool:
        return bool(getattr(self.connection.dialect, "is_mariadb", False))

    def _catalog(self, query: str, table: str) -> Sequence[Any]:
        """Run a query whose two values are a table's name and its schema."""
        return self.execute(query, *reversed(self.unquote(table))).all()

    def find_table(self, table: str) -> tuple[str, bool]:
        quoted, exists = super().find_table(table)
        return (self._stand_ins or {}).get(quoted, quoted), exists

    def schema_of(self, table: str | None) -> str | None:
        """Return the schema by name, since a statement may `use` another."""
        return super().schema_of(table) or self.execute("select database()").scalar()

    def lock_table(self, table: str) -> None:
        """Take a lock that lasts as long as the connection. Refuse a table that could not roll a write back."""
        schema, name = self.unquote(table) if table[0] == self.quote("")[0] else (None, table)
        lock = xxh64_hexdigest(f"{schema or self.schema_of(None)}.{name}".casefold().encode())
        while not self.execute("select get_lock(%s, 1)", f"pipecfg {lock}").scalar():
            raise_if_late()
        query = "select engine from information_schema.tables join information_schema.engines using (engine)"
        if engine := self.execute(f"{query} where {_OWN_TABLE} and transactions <> 'YES'", name, schema).scalar():
            raise DataError(
                f"{table} is a {engine} table, in which a write that fails would stay half done; "
                f"have this run once: ALTER TABLE {table} ENGINE = InnoDB"
            )

    def missing_grant(self, schema: str | None, *, exists: bool) -> str | None:
        """Have the server check statements, since its catalog does not show what a role may do."""
        marks = self.qualified(schema, MARKS)
        uses = [f"replace into {marks} (id) values ('')", f"update {marks} set mark = id"]
        for statement in uses if exists else [f"create table {marks} (id int)", *uses]:
            try:
                self.execute("prepare pipecfg_check from %s", statement)
            except DBAPIError as error:
                if error.orig and error.orig.args[0] in _DENIED:
                    user, _, host = str(self.execute("select current_user()").scalar()).rpartition("@")
                    return f"GRANT SELECT, INSERT, UPDATE, DELETE ON {marks} TO '{user}'@'{host}'"
        return None

    def definition(self, table: str) -> str:
        query = f"select 1 from information_schema.tables where {_OWN_TABLE} and table_type <> 'VIEW'"
        return str(self.execute(f"show create table {table}").scalars(1).one()) if self._catalog(query, table) else ""

    def add_check(self, table: str, condition: str) -> None:
        """Add it without testing the rows, for which the server would copy the table.

        MariaDB drops a check without a column as soon as any column is dropped, so there two columns each get one.
        It takes no check on most foreign keys, so integers, which may yet become one, come last.
        """
        if table in self._unalterable:  # a second try, after the rows, would commit them although it is denied
            return
        statement = f"alter table {table} add check ({condition}) /*!80016 not enforced */"
        if self._is_mariadb:
            linked = "".join(re.findall("FOREIGN KEY (.*) REFERENCES", self.definition(table)))
            rows = sorted(self.execute(f"show columns from {table}").all(), key=lambda row: "int" in row.Type)
            names = (self.quote(row.Field) for row in rows if not re.search("auto_increment|GENERATED", row.Extra))
            uses = [f" or {name} is null" for name in names if name not in linked]
            checks = ", ".join(f"add check ({condition}{use})" for use in uses[:2] or [""])
            statement = f"set statement check_constraint_checks = 0 for alter table {table} {checks}"
        try:
            self._define(statement)
        except DBAPIError as error:
            if not (error.orig and error.orig.args[0] in _DENIED):
                raise
            self._unalterable.add(table)

    def tables_with(self, schema: str | None, text: str) -> Sequence[str]:
        query = "select table_name from information_schema.table_constraints"
        query += " natural join information_schema.check_constraints"
        query += " where constraint_schema = coalesce(%s, database()) and instr(check_clause, %s)"
        return [name for name in self.execute(query, schema, text).scalars() if not name.startswith(_COPY)]

    def column_types(self, table: str) -> dict[str, ColumnType]:
        checked = re.findall(r"json_valid\(.((?:[^`\"]|``)+).\)", self.definition(table))  # MariaDB's JSON is text
        return {
            row.Field: replace(
                column_type("json" if row.Field.replace("`", "``") in checked else row.Type),
                has_default=row.Default is not None or "auto_increment" in row.Extra,
                generated=bool(re.search("(VIRTUAL|STORED) GENERATED", row.Extra)),
                untyped=row.Comment == UNTYPED_COMMENT,
            )
            for row in self.execute(f"show full columns from {table}").all()
        }

    def sql_type(self, name: str, dtype: pl.DataType) -> str:
        """Return the type. Text is compared exactly, so that `a`, `A` and `a ` are three keys."""
        if (spelt := "json" if dtype.is_nested() else super().sql_type(name, dtype)) == "longtext":
            spelt += f" character set utf8mb4 collate utf8mb4_{'nopad' if self._is_mariadb else '0900'}_bin"
        return f"{spelt} comment '{UNTYPED_COMMENT}'" if dtype == EMPTY else spelt

    def _define(self, statement: str) -> None:
        if self._has_deleted:
            raise DataError("MySQL cannot change a table's columns in the middle of a write; change the table first")
        self.execute(statement)

    def create_table(self, table: str, types: Mapping[str, str], key: Sequence[str] = ()) -> None:
        super().create_table(table, _for_key(types, key), key)
        self.connection.info["made"].append(table)

    def create_index(self, table: str, names: Sequence[str]) -> None:
        if parts := self._index_parts(table, names):
            self._define(f"alter table {table} add index ({parts})")

    def _index_parts(self, table: str, names: Sequence[str]) -> str:
        """Return the columns of an index, with as much of each text as fits in."""
        types, names, parts = self.column_types(table), names[:16], []
        size = _KEY_BYTES // 4 // max(len(names), 1) - _OTHER_KEY_BYTES // 4
        for name in names:
            kind = types[name]
            if re.match(r"\w*(text|blob)", kind.name):
                parts.append(f"{self.quote(name)}({min(size, 63) if 'tiny' in kind.name else size})")
            elif length := re.match(r"(?:var)?(?:char|binary)\((\d+)", kind.name):
                parts.append(f"{self.quote(name)}({min(size, int(length[1]))})")
            elif not (kind.is_json or kind.dtype == pl.Binary):
                parts.append(self.quote(name))
        return ", ".join(parts)

    def add_columns(self, table: str, types: Mapping[str, str]) -> None:
        if types:
            self._define(f"alter table {table} {', '.join(self._additions(types))}")

    def _additions(self, types: Mapping[str, str]) -> list[str]:
        return [f"add column {self.quote(name)} {sql_type}" for name, sql_type in types.items()]

    def widen_columns(self, table: str, types: Mapping[str, str]) -> None:
        old = self.column_types(table)
        if floats := [name for name in types if old[name].dtype == pl.Float32]:
            raise DataError(f"as a double, a 0.1 in '{floats[0]}' would become 0.10000000149; change the table first")
        self._define(f"alter table {table} {', '.join(self._modifications(table, types))}")

    def _modifications(self, table: str, types: Mapping[str, str]) -> Iterator[str]:
        """Yield clauses that give columns other types. Each repeats the column's definition, which would be lost."""
        definition, old = self.definition(table), self.column_types(table)
        query = f"select distinct column_name from information_schema.statistics where {_OWN_TABLE}"
        indexed = [name for (name,) in self._catalog(query, table)]
        sized = _for_key({name: types.get(name, kind.name) for name, kind in old.items()}, indexed)
        for name in types:
            spelt = "longtext" if old[name].is_json and self._is_mariadb else old[name].name
            found = re.search(f"\n  {re.escape(f'{self.quote(name)} {spelt}')}({_CHARSET})(.*?),?\n", definition)
            if not found:
                raise DataError(f"the type of '{name}' in {table} cannot be changed; change the table first")
            rest = re.sub(rf" COMMENT '{UNTYPED_COMMENT}'| CHECK \(json_valid\(.*", "", found[4])
            sql_type = sized[name]
            if old[name].dtype == TEXT and not (old[name].untyped or old[name].is_json):  # it keeps its collation
                sql_type = re.sub(r" character set \w+ collate \w+", found[1], sql_type)
            yield f"modify {self.quote(name)} {sql_type}{rest}"

    @contextmanager
    def replacing(self, table: str) -> Iterator[None]:
        self._stand_ins = {}
        yield
        copy, self._stand_ins = self._stand_ins.get(table), None
        if copy:
            old = self._spare_name(table)
            self.execute(f"rename table {table} to {old}, {copy} to {table}")  # both at once, after a commit
            self.execute(f"drop table {old}")

    def alter_columns(self, table: str, types: Mapping[str, str], unchanged: Sequence[str]) -> None:
        """Alter an empty copy, which is written from now on, and takes the table's place once it has all rows."""
        assert self._stand_ins is not None, "the copy would never take the table's place"
        schema, name = self.unquote(table)
        triggers = "triggers where event_object_table = %s and event_object_schema = coalesce(%s, database())"
        if (
            self._referring(table)
            or re.search(r"\n  CONSTRAINT .* FOREIGN KEY ", self.definition(table))
            or self._catalog(f"select 1 from information_schema.{triggers}", table)
        ):
            raise DataError(
                f"the new rows need other columns than {table} has, which MySQL cannot give it in one step without "
                "losing its triggers or foreign keys; change the table first"
            )
        for left in self._names_in(schema):
            if left.startswith(_spare_prefix(name)):  # by a run that was killed
                self._define(f"drop table {self.qualified(schema, left)}")
        copy, old = self._spare_name(table), self.column_types(table)
        self._define(f"create table {copy} like {table}")
        self.connection.info["made"].append(copy)
        changed = {column: sql_type for column, sql_type in types.items() if column not in unchanged}
        changes = [
            *(f"drop column {self.quote(column)}" for column in old if column not in types),
            *self._modifications(copy, {column: changed[column] for column in changed if column in old}),
            *self._additions({column: changed[column] for column in changed if column not in old}),
        ]
        self._define(f"alter table {copy} {', '.join(changes)}")
        if (tag := self.tag(table)) and tag[0] not in self.definition(copy):
            self.add_check(copy, f"{tag[0]} <> ''")
        self._stand_ins[table] = copy

    def _spare_name(self, table: str) -> str:
        schema, name = self.unquote(table)
        return self.qualified(schema, _spare_prefix(name) + uuid4().hex[:8])

    def _referring(self, table: str) -> Sequence[Any]:
        """Return the table and the rule for deleting of each foreign key that refers to this table."""
        query = "select table_name, delete_rule from information_schema.referential_constraints"
        query += " where referenced_table_name = %s and unique_constraint_schema = coalesce(%s, database())"
        return self._catalog(query, table)

    def delete_rows(self, target: TableClause, *conditions: ColumnElement[bool]) -> None:
        for child, rule in self._referring(target.name):
            if rule not in ("RESTRICT", "NO ACTION") and (conditions or child != self.unquote(target.name)[1]):
                raise DataError(
                    f"deleting rows of {target.name} would change those of {child}, through a foreign key; "
                    "use `mode: upsert`, which removes no rows"
                )
        self._has_deleted = True
        super().delete_rows(target, *conditions)

    def bulk_insert(self, table: str, names: Sequence[str], batches: Iterable[Sequence[pl.Series]]) -> None:
        insert, has_escapes = f"insert into {table} ({self.quote_all(names)})", "NO_BACKSLASH_ESCAPES" not in self.modes
        for batch in batches:
            spelt = (literals(name, values, has_escapes=has_escapes) for name, values in zip(names, batch, strict=True))
            columns = pl.DataFrame({str(place): values for place, values in enumerate(spelt)})
            rows = columns.select(row=pl.concat_str(pl.all(), separator=","))
            statement = (pl.col("row").str.len_bytes().cast(pl.Int64) + 3).cum_sum() // _STATEMENT_BYTES
            for values in rows.group_by(part=statement, maintain_order=True).agg(pl.col("row").str.join("),("))["row"]:
                self.execute(f"{insert} values ({values})")

    @contextmanager
    def staging(
        self,
        table: str,
        names: Sequence[str],
        batches: Iterable[Sequence[pl.Series]],
        counter: str | None = None,
        key: Sequence[str] = (),
    ) -> Iterator[str]:
        """Make it with an index, since the server may have no other way than to compare each pair of rows."""
        staging = self.qualified(self.unquote(table)[0], STAGING)
        parts = counter or self._index_parts(table, key)
        own = ", ".join([f"{counter} bigint"] * bool(counter) + [f"index ({parts})"] * bool(parts))
        # The outer join lets each column be null.
        rows = f"select {self.quote_all(names)} from (select 1) as pipecfg_one left join {table} on false limit 0"
        self.execute(f"create temporary table {staging} {f'({own})' * bool(own)} {rows}")
        self.bulk_insert(staging, [*names, counter] if counter else names, batches)
        yield staging
        self.execute(f"drop temporary table {staging}")


def _spare_prefix(name: str) -> str:
    return f"{_COPY}{xxh64_hexdigest(name.encode())}_"


def _for_key(types: Mapping[str, str], key: Collection[str]) -> dict[str, str]:
    """Return the types with a length for each text in the key, which is as great as an index allows."""
    long = [name for name in key if re.match("longtext|longblob|varchar|varbinary", types.get(name, ""))]
    size = (_KEY_BYTES - _OTHER_KEY_BYTES * (len(key) - len(long))) // max(len(long), 1)
    sized = {"longtext": f"varchar({size // 4})", "longblob": f"varbinary({size})"}
    return {**types, **{name: re.sub(r"^long\w+", lambda word: sized[word[0]], types[name]) for name in long}}
