"""Reads MySQL and MariaDB, with their declared types."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import polars as pl
from sqlalchemy import URL, Connection, CursorResult
from sqlalchemy.exc import DBAPIError

from pipecfg.column import BOOLEAN, INTEGER
from pipecfg.databases.column_types import ColumnType, day_near
from pipecfg.databases.database import Batches, Database, Description
from pipecfg.databases.lexer import lexemes
from pipecfg.databases.mysql_types import result_type
from pipecfg.databases.parameters import bind_parameters, from_markers, split_statements
from pipecfg.errors import UsageError
from pipecfg.protocols import Sql
from pipecfg.storage.files import batch_rows

NO_LIMIT = f"limit {2**64 - 1}"  # without a limit, a subquery's `order by` is ignored
_FIRST_ROWS = 5000  # which the driver reads in the time that NumPy and Arrow take to load
_SAMPLE_ROWS = 100_000  # so that a load does not scan a large table on each run


class MySqlReader(Database):
    @classmethod
    @contextmanager
    def connect(cls, url: URL, folder: Path, *, writes: bool) -> Iterator[Connection]:
        with super().connect(url.update_query_dict({"charset": "utf8mb4"}), folder, writes=writes) as connection:
            connection.info["own zone"] = connection.exec_driver_sql("select @@time_zone").scalar()
            # A TIMESTAMP is sent without its offset, so in any other zone the hour in which the clocks go back is lost.
            connection.exec_driver_sql("set time_zone = '+00:00'")
            # A writer must see what was committed while it waited for its lock. A reader's `drop table` would commit.
            access = "isolation level read committed" if writes else "read only"
            connection.exec_driver_sql(f"set session transaction {access}")
            connection.rollback()  # the setting holds from the next transaction on
            yield connection

    @cached_property
    def modes(self) -> list[str]:
        """The session's `sql_mode`, which says what quotes and backslashes mean."""
        return str(self.execute("select @@sql_mode").scalar()).split(",")

    @staticmethod
    def parameter(value: object) -> object:
        """Return a time with a zone in the session's zone, since the drivers just leave its offset out."""
        return value.astimezone(UTC).replace(tzinfo=None) if isinstance(value, datetime) and value.tzinfo else value

    def bind(self, query: Sql) -> tuple[str, list[object]]:
        statement, values = bind_parameters(query, "mysql", self.connection.dialect.paramstyle, self.modes)
        return statement, list(map(self.parameter, values))

    def split_name(self, table: str) -> tuple[str | None, str]:
        """Find the table by its exact name, or else by the only one that differs in letter case."""
        schema, name = super().split_name(table)
        names = self._names_in(schema)
        alike = [other for other in names if other.casefold() == name.casefold()]
        return schema, alike[0] if len(alike) == 1 else name

    def has_table(self, schema: str | None, name: str) -> bool:
        return name in self._names_in(schema)

    def _names_in(self, schema: str | None) -> Sequence[str]:
        query = "select table_name from information_schema.tables where table_schema = "
        return (self.execute(query + "%s", schema) if schema else self.execute(query + "database()")).scalars().all()

    def select(self, query: Sql) -> tuple[CursorResult[Any], list[ColumnType]]:
        result, types = self._start(query)
        if any(kind.dtype == pl.Float32 for kind in types):
            result.close()
            raise UsageError("the server would round a FLOAT of this query to six digits; cast it to double", "query")
        return result, types

    def _start(self, query: Sql) -> tuple[CursorResult[Any], list[ColumnType]]:
        statement, values = self.bind(query)
        result = self.execute(statement, *values, stream=True)
        if not result.returns_rows:
            return result, []
        columns = result.cursor.description
        fields = getattr(getattr(result.cursor, "_result", None), "fields", None) or [None] * len(columns)  # PyMySQL's
        return result, list(map(result_type, columns, fields))

    def limited(self, query: Sql, limit: str, *, keeps_own: bool) -> Sql | None:
        """Return a SELECT with a limit, which is its own if it has one and keeps it. None is for any other SQL."""
        if len(statements := split_statements(query, ["mysql"], self.modes)) != 1:
            return None
        try:
            found, depth = lexemes(statements[0].with_markers(), "mysql", self.modes), 0
        except UsageError:
            return None
        if found[0].word not in ("select", "with", "("):
            return None
        for place, lexeme in enumerate(found):
            depth += (lexeme.word == "(") - (lexeme.word == ")")
            if lexeme.word == "limit" and not depth:
                found, limit = (found, "") if keeps_own else (found[:place], limit)
                break
        return from_markers("".join(lexeme.sql for lexeme in found) + f"\n{limit}", statements[0].values)

    def bulk_types(self, query: Sql) -> list[tuple[str, ColumnType]] | None:
        if empty := self.limited(query, "limit 0", keeps_own=False):
            try:
                result, types = self._start(empty)
            except DBAPIError as error:
                if error.connection_invalidated:
                    raise
                return None  # the query itself will say what is wrong, if anything is
            with result:
                return list(zip(result.keys(), types, strict=True)) if types else None
        return None

    def bulk_select(self, query: Sql, types: Sequence[ColumnType]) -> Batches:
        """Fetch each FLOAT as a double, since the server would send only six of its digits."""
        floats = [kind.dtype == pl.Float32 for kind in types]
        if any(floats):
            is_sorted = any(lexeme.word == "order" for lexeme in lexemes(query.with_markers(), "mysql", self.modes))
            inner = self.limited(query, NO_LIMIT * is_sorted, keeps_own=True) or query
            names = [f"c{place}" for place in range(len(types))]
            values = ", ".join(name + " + 0e0" * is_float for name, is_float in zip(names, floats, strict=True))
            text = f"with pipecfg_wanted ({', '.join(names)}) as ({inner.with_markers()}\n)"
            query = from_markers(f"{text} select {values} from pipecfg_wanted", inner.values)
        with self._start(query)[0] as result, closing(self._batches(result, types)) as batches:
            for batch in batches:
                columns = zip(batch, floats, strict=True)
                yield [pl.Series(values, dtype=pl.Float32) if is_float else values for values, is_float in columns]

    def _batches(self, result: CursorResult[Any], types: Sequence[ColumnType]) -> Batches:
        """Yield the first rows and the last as the driver reads them, and those between in bulk."""
        unbuffered: Any = result.cursor._result if self.connection.dialect.driver == "pymysql" else None
        try:
            if first := result.fetchmany(_FIRST_ROWS):
                yield list(zip(*first, strict=True))
            if unbuffered and len(first) == _FIRST_ROWS:
                from pipecfg.databases.mysql_packets import read_ahead

                yield from read_ahead(result.cursor, types)
            for rows in result.partitions(batch_rows(len(types))):
                yield list(zip(*rows, strict=True))
        except BaseException as error:
            if not isinstance(error, DBAPIError):  # the server is still sending rows
                self.connection.invalidate()
            if unbuffered:
                unbuffered.unbuffered_active = False  # or PyMySQL would try to read them all when it is closed
            raise

    def describe_query(self, query: Sql) -> Description | None:
        return [(name, kind.certain_dtype) for name, kind in self.bulk_types(query) or ()] or None

    def table_types(self, table: str) -> dict[str, ColumnType] | None:
        """Take a `tinyint(1)` for an integer if the first rows show it to be one, though the fetched ones may not."""
        types = super().table_types(table) or {}
        if flags := [name for name, kind in types.items() if kind.dtype == BOOLEAN]:
            tests = ", ".join(f"max({self.quote(name)} not in (0, 1))" for name in flags)
            first = f"select {self.quote_all(flags)} from {table} limit {_SAMPLE_ROWS}"
            are_integers = self.execute(f"select {tests} from ({first}) as pipecfg_first").one()
            types |= dict.fromkeys(compress(flags, are_integers), ColumnType("integer", INTEGER))
        return types or None

    def at_least_where(self, column: str, declared: ColumnType, operator: str, value: object) -> Sql | None:
        sample, test = value[0] if isinstance(value, list) else value, "in" if operator == "=" else operator
        if "" in (value if isinstance(value, list) else [value]) and "EMPTY_STRING_IS_NULL" in self.modes:
            return None
        if declared.name == "text":
            exact = f"cast(convert({column} using utf8mb4) as binary)"
            if isinstance(value, date) and operator == ">=":
                return Sql((f"{exact} >= ", f" or substring({exact}, 5, 1) <> '-'"), (day_near(value, -2),))
            # Any collation finds equal text, and can use an index, but not each character set has all letters.
            left = column if operator == "=" and str(value).isascii() else exact
            return Sql((f"{left} {test} ", ""), (value,)) if isinstance(sample, str) else None
        if declared.name == "decimal" and isinstance(sample, int | Decimal):
            return Sql((f"{column} {test} ", ""), (value,))
        if declared.name in ("year", "float", "time") or declared.dtype == BOOLEAN:
            return None  # the server takes the year 24 for 2024, and finds a FLOAT's 0.7 below 0.7
        return self.compared_exactly(column, declared, operator, value)

    def row_order(self, table: str, *, filtered: bool) -> str | None:
        schema, name = self.unquote(table)
        query = "select column_name from information_schema.statistics where index_name = 'PRIMARY' and table_name = %s"
        query += " and table_schema = coalesce(%s, database()) order by seq_in_index"
        return self.quote_all(self.execute(query, name, schema).scalars()) or None

    def begin_snapshot(self, tables: Sequence[str]) -> None:
        self.connection.rollback()
        self.execute("set session transaction isolation level repeatable read")
        self.execute("start transaction with consistent snapshot")

    def instants(self, local_times: Iterable[datetime]) -> dict[datetime, list[datetime]]:
        """Return when the server's clocks showed each time, which is twice in the hour in which they go back."""
        zone, found = self.connection.info["own zone"], {}

        def converted(moment: datetime, source: str, target: str) -> datetime:
            query = Sql(("select cast(convert_tz(", ", ", ", ", ") as datetime(6))"), (moment, source, target))
            statement, values = bind_parameters(query, "mysql", self.connection.dialect.paramstyle)
            result: datetime = self.execute(statement, *values).scalar_one()
            return result

        offsets: dict[datetime, set[timedelta]] = {}  # of the days around a day
        for local in local_times:
            if (day := local.replace(hour=12, minute=0, second=0, microsecond=0)) not in offsets:
                around = (day + timedelta(days) for days in (-2, 0, 2))
                offsets[day] = {converted(moment, "+00:00", zone) - moment for moment in around}
            moments = sorted(local - offset for offset in offsets[day])
            if len(moments) > 1:
                shown = [moment for moment in moments if converted(moment, "+00:00", zone) == local]
                moments = shown or [converted(local, zone, "+00:00")]  # the clocks have skipped it
            found[local] = [moment.replace(tzinfo=UTC) for moment in moments]
        return found
