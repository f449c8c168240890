"""Writes a query's rows to a table of its own database, without fetching them.

The planner is given one row that stands for all, and the target takes its rows from the query. The database tests each
value on the way. Whatever goes wrong before the commit, the transaction is rolled back, and the rows are fetched and
written in the ordinary way, so that both routes have the same answers and the same errors.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import polars as pl

from pipecfg.column import EMPTY, Columns, find_column
from pipecfg.databases.column_types import ColumnType, canonical_type
from pipecfg.databases.database import database_class, transaction
from pipecfg.databases.mysql_reader import NO_LIMIT, MySqlReader
from pipecfg.databases.parameters import split_statements
from pipecfg.databases.reach import Tables
from pipecfg.databases.read import joined
from pipecfg.databases.same_values import Copy, copy_of, probed_type, type_probe
from pipecfg.databases.statements import StagedRows
from pipecfg.databases.writable import Writable
from pipecfg.errors import DataError, UsageError
from pipecfg.formats.options import WriteOptions
from pipecfg.protocols import Sql
from pipecfg.storage.files import Spool
from pipecfg.storage.locations import Location, LoopItem
from pipecfg.tables.actions import Write
from pipecfg.tables.plan import Scan
from pipecfg.tables.source_sink import Source
from pipecfg.tables.table import LazyTable
from pipecfg.write.change import Effect, effect_of
from pipecfg.write.database_sink import DatabaseSink
from pipecfg.write.database_table import DatabaseTable

# What a transaction that only reads would refuse.
_WRITES = re.compile(r"(?i)\b(nextval|setval|next\s+value|for\s+(update|share|(no\s+)?key)|lo_\w+\s*\()")
# What ends the subquery. PostgreSQL would otherwise compute each value twice: for the test and for the table.
_FENCES = {"sqlite": "", "postgresql": "offset 0", "duckdb": ""}
_HELD = "pipecfg_query_rows"


class _NeedsRows(DataError):
    """The write cannot be made without fetching the rows."""

    def __init__(self) -> None:
        super().__init__("the rows must be fetched")


class _Unfetched(Source):
    def __init__(self, label: str, types: dict[str, ColumnType]) -> None:
        self.label = label
        self.columns = {name: canonical_type(kind.dtype) if kind.dtype else EMPTY for name, kind in types.items()}

    def scan(self) -> pl.LazyFrame:
        raise AssertionError("only the `write` after it may use this query")

    def version(self) -> str:
        return "not fetched"


class UnfetchedQuery(LazyTable):
    """What a `read` hands to the `write` after it, if nothing else can see the rows."""

    def __init__(self, source: Location, query: Sql, types: dict[str, ColumnType], read: Callable[[], Source]) -> None:
        rows = _Unfetched(str(source), types)
        super().__init__(lambda: Scan(rows))
        self.source, self.query, self.types, self._read, self.computed = source, query, types, read, True

    @classmethod
    def of(cls, source: Location, query: Sql, read: Callable[[], Source]) -> "UnfetchedQuery | None":
        """Return None unless the query can be part of another statement. `read` fetches its rows."""
        if _WRITES.search("".join(query.pieces)) or not issubclass(database_class(source.text), Writable):
            return None
        with suppress(DataError, UsageError), transaction(source.text, source.folder, writes=False) as database:
            dialect = database.connection.dialect.name
            statement, *others = split_statements(query, [dialect]) or [query]
            if others or not (dialect in _FENCES or isinstance(database, MySqlReader)):
                return None
            types = database.result_types(statement)
            # SQLite tells the types of a view, which may rename a column.
            names = dict(database.describe_query(statement) or ()) if dialect == "sqlite" else types
            if types and list(types) == list(names or ()) and _are_distinct(types):
                return cls(source, statement, types, read)
        return None

    def schedule(self, keep: int | None) -> None:
        pass

    def fetched(self) -> LazyTable:
        assert self.origin
        try:
            rows = self._read()
        except (DataError, UsageError) as error:
            raise self.origin.failure(error) from error
        table = LazyTable(lambda: Scan(rows))
        table.origin = self.origin
        return table

    def suits(self, target: Location, options: WriteOptions) -> bool:
        """Return whether a write goes to the query's database, and pipecfg itself need not look at its values."""
        effect = effect_of(options)
        has_rivals = LoopItem().is_in_loop and (effect.by_partition or options.delete_missing)
        needs_values = options.where or options.delete_when or effect.keeps_versions or has_rivals
        return not needs_values and target.text == self.source.text

    def write_in_place(self, target: Location, table: str, options: WriteOptions) -> bool:
        """Return whether the rows have been written. If not, nothing has been changed."""
        tables = Tables(may_ask=True)
        read, written = tables.reach([self.source]), tables.reach([replace(target, table=table)])
        if read.unseen or any(place.kind == "database" and not place.table for place in read.touched):
            return False  # a function may do anything
        # A trigger or a view may change what the query reads, and so does a write to one of its tables.
        is_apart = not (written.unseen or written.touched[1:] or any(map(written.touched[0].overlaps, read.touched)))
        sink = _QuerySink(target, table, options, self, is_apart=is_apart)
        write = Write(self, sink)
        assert write.origin
        write.origin.pending.flush()
        try:
            write.commit(pl.DataFrame())
        except (DataError, UsageError):
            if sink.count is None:
                return False
            raise
        finally:
            sink.discard()
        self.counted_rows = sink.count
        write.origin.wrote(sink.label, sink.count)
        return True


class _QueryRows:
    """A query within the transaction that writes its rows. Its columns are called c0, c1 and so on."""

    def __init__(self, database: Writable, query: Sql, types: dict[str, ColumnType]) -> None:
        self.database, self.types, self.dialect = database, types, database.connection.dialect.name
        self.aliases = {name: f"c{place}" for place, name in enumerate(types)}
        self.count, self._is_held = 0, False
        if isinstance(database, MySqlReader):
            query = database.limited(query, NO_LIMIT, keeps_own=True) or query
        else:
            query = joined("select * from (", query, f"\n) as pipecfg_query {_FENCES[self.dialect]}")
        self._with = joined(f"with pipecfg_rows ({', '.join(self.aliases.values())}) as (", query, "\n) ")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Run the query now, and keep its rows in a temporary table."""
        plus = "+" * (self.dialect == "sqlite")  # or the table would convert values to their column's type
        columns = ", ".join(f"{plus}{alias} as {alias}" for alias in self.aliases.values())
        create = joined(f"create temporary table {_HELD} as ", self._with, f"select {columns} from pipecfg_rows")
        statement, values = self.database.bind(create)
        self.database.execute(statement, *values)
        self.count, self._is_held = self.database.execute(f"select count(*) from {_HELD}").scalar_one(), True
        yield
        self.database.execute(f"drop {'temporary ' * (self.dialect not in _FENCES)}table {_HELD}")

    def types_by_value(self, names: Sequence[str]) -> dict[str, pl.DataType | None]:
        """Return the types that the values of held columns would have if they were fetched."""
        probes = (type_probe(self.dialect, self.aliases[name], self.types[name]) for name in names)
        answers = self.database.execute(f"select {', '.join(map(str, probes))} from {_HELD}").one()
        return dict(zip(names, map(probed_type, answers), strict=True))

    def copy(self, name: str, target: ColumnType) -> Copy:
        if (found := copy_of(self.dialect, self.aliases[name], self.types[name], target)) is None:
            raise _NeedsRows
        return found

    def insert(self, table: str, columns: dict[str, ColumnType], key: Sequence[str]) -> None:
        """Add the rows to these columns of a table, with nulls in those that the query lacks."""
        own = {name.casefold(): name for name in self.types}
        values, tests = [], [f"{self.aliases[name]} is not null" for name in key]
        for column, kind in columns.items():
            copy = self.copy(name, kind) if (name := own.get(column.casefold())) else Copy("null")
            values.append(copy.value)
            tests += [f"({copy.condition} or {self.aliases[name]} is null)"] if name and copy.condition else []
        select = f"select {', '.join(values)} from {_HELD if self._is_held else 'pipecfg_rows'}"
        if tests:  # an overflow is the one error that each database can be made to raise
            select += f" where abs(-9223372036854775807 - case when {' and '.join(tests)} then 0 else 1 end) > 0"
        insert = f"insert {' '.join(self.database.write_prefixes(table))} into {table}"
        insert += f" ({self.database.quote_all(columns)}) " + "overriding system value " * (
            self.dialect == "postgresql"
        )
        statement, parameters = self.database.bind(joined(insert, "" if self._is_held else self._with, select))
        result = self.database.execute(statement, *parameters)
        if not self._is_held:
            self.count = result.scalar_one() if result.returns_rows else result.rowcount


class _QueryTarget(DatabaseTable):
    """A table that is given the query's rows wherever a change has the row that stands for them."""

    rows: _QueryRows
    key: Sequence[str]  # as the query spells it

    def _add(self, table: str, rows: pl.LazyFrame) -> None:
        self.rows.insert(table, {name: self._declared[name] for name in rows.collect_schema()}, self.key)

    def _insert(self, rows: pl.LazyFrame, key: Sequence[str]) -> None:
        if key:
            super()._insert(rows, key)
        elif self.columns is not None and self._database.keys_unique_by_spelling(self._quoted):
            raise _NeedsRows
        else:
            self._add(self._quoted, rows)

    def _batches(self, rows: pl.LazyFrame) -> Iterator[list[pl.Series]]:
        return iter(())

    @contextmanager
    def _staged(self, rows: pl.LazyFrame, key: Sequence[str] = ()) -> Iterator[StagedRows]:
        with super()._staged(rows, key) as staged:
            self._add(staged.rows.name, rows)
            if self.rows.dialect == "postgresql":
                self._database.execute(f"analyze {staged.rows.name}")
            if key and staged.repeated_key(key):
                raise _NeedsRows
            yield staged


class _QuerySink(DatabaseSink):
    rows: UnfetchedQuery

    def __init__(self, target: Location, table: str, options: WriteOptions, rows: UnfetchedQuery, *, is_apart: bool):
        """Unless the query `is_apart` from the table, its rows are put aside before the table changes."""
        super().__init__(target.text, target.folder, table, options, rows)
        self.count: int | None = None  # once only the commit is left
        self._is_apart = is_apart
        self._query: _QueryRows

    def _write(self, database: Writable) -> None:
        effect, types, self._spool = effect_of(self.options), self.rows.types, Spool()
        database.lock_table(quoted := database.find_table(self.table)[0])
        with nullcontext() if effect.must_be_new or effect.appends or effect.by_key else database.replacing(quoted):
            if database.result_types(self.rows.query) != types:
                raise _NeedsRows
            query = self._query = _QueryRows(database, self.rows.query, types)
            dtypes = self._known_types(database, effect)
            unknown = [name for name, dtype in dtypes.items() if dtype is None]
            is_used_twice = effect.by_partition or self.options.delete_missing
            # PostgreSQL computes an `insert` on one core, but a new table on several.
            is_grouped = query.dialect == "postgresql" and re.search(r"(?i)\bgroup\s+by\b", str(self.rows.query))
            with query.held() if unknown or is_used_twice or is_grouped or not self._is_apart else nullcontext():
                dtypes |= query.types_by_value(unknown) if unknown else {}
                if None in dtypes.values() or (self.options.delete_missing and not query.count):
                    raise _NeedsRows
                self._change(database, _stand_in(dtypes))
        self.count = query.count

    def _known_types(self, database: Writable, effect: Effect) -> dict[str, pl.DataType | None]:
        """Return the type of each column, or None where only its values can tell. The table must not need a change."""
        query, (quoted, exists) = self._query, database.find_table(self.table)
        if not exists:
            for name, kind in query.types.items():
                if not _has_plain_type(kind) and not type_probe(query.dialect, name, kind):
                    raise _NeedsRows
            return {name: kind.dtype and canonical_type(kind.dtype) for name, kind in query.types.items()}
        old, dtypes = database.column_types(quoted), dict[str, pl.DataType | None]()
        if not _are_distinct(old):
            raise _NeedsRows
        for name, kind in query.types.items():
            query.copy(name, column := old.pop(find_column(name, old)))
            dtypes[name] = canonical_type(kind.dtype or column.dtype or pl.Decimal(1, 0))
        if not effect.keeps_rows and not all(column.has_default or column.generated for column in old.values()):
            raise _NeedsRows
        return dtypes

    def _target(self, database: Writable, effect: Effect, own: Columns) -> DatabaseTable:
        table = _QueryTarget(database, self.table, self.label, effect, own)
        table.rows, table.key = self._query, self.options.key
        return table


def _are_distinct(names: Collection[str]) -> bool:
    return len({name.casefold() for name in names}) == len(names)


def _has_plain_type(kind: ColumnType) -> bool:
    return kind.dtype is not None and not (kind.dtype.is_nested() or kind.dtype in (pl.Time, pl.Duration, EMPTY))


def _stand_in(dtypes: dict[str, pl.DataType | None]) -> pl.LazyFrame:
    """Return one row that any column of these types holds."""
    return pl.LazyFrame({name: pl.Series([0]).cast(dtype or EMPTY) for name, dtype in dtypes.items()})
