"""Has a server answer a query as it would after a rehearsal's writes, whose rows it gets as temporary tables."""

import re
from collections.abc import Sequence

from sqlalchemy import inspect
from sqlglot import exp, parse_one
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers
from sqlglot.optimizer.scope import traverse_scope

from pipecfg.databases.database import database_label
from pipecfg.databases.lexer import sqlglot_name
from pipecfg.databases.parameters import split_statements
from pipecfg.databases.read import fetch
from pipecfg.databases.writable import Writable, writable_transaction
from pipecfg.errors import DataError
from pipecfg.preview.server_tables import ServerTable
from pipecfg.protocols import Sql
from pipecfg.storage.locations import Location
from pipecfg.tables.source_sink import Source
from pipecfg.write.database_table import column_batches

_VALUE = re.compile(r"pipecfg_value_(\d+)_")  # stands for a `${}`, and can be parsed wherever that may be
_CREATE_VIEW = re.compile(r"(?is)^create\b.*?\bview\s.*?\sas\s")


def run_query(source: Location, query: Sql | None, tables: Sequence[ServerTable]) -> Source | None:
    """Return the rows of a query, or else of the source's table. Return None if they stem from none of the `tables`."""
    with writable_transaction(source.text, source.folder, writes=False) as database:
        query = query or Sql((f"select * from {database.qualified(*database.split_name(str(source.table)))}",))
        query = (split_statements(query, [database.connection.dialect.name]) or [query])[0]
        rewriter = _Rewriter(database, tables, query.values)
        text = "".join(f"pipecfg_value_{index}_{piece}" for index, piece in enumerate(query.pieces[1:]))
        parts = _VALUE.split(rewriter.rewritten(query.pieces[0] + text))
    if not rewriter.used:
        return None
    query = Sql(tuple(parts[::2]), tuple(query.values[int(index)] for index in parts[1::2]))
    with writable_transaction(source.text, source.folder) as database:
        for table, temporary in rewriter.used.items():
            declared, own = table.columns or {}, table.rows.schema
            types = (f"{database.quote(n)} {declared[n].name or database.sql_type(n, own[n])}" for n in own)
            database.execute(f"create temporary table {temporary} ({', '.join(types)})")
            database.bulk_insert(temporary, table.rows.columns, column_batches(table.rows.lazy()))
        # As for any `read`. A rollback would not undo a `nextval`, nor spare others the wait for a lock.
        database.execute(f"{'start' if database.commits_definitions else 'set'} transaction read only")
        rows = fetch(database, database_label(source.text), query)
        database.connection.rollback()
    return rows


class _Rewriter:
    """Puts a temporary table in the place of each written one, and a view's query in the place of a view of one."""

    def __init__(self, database: Writable, tables: Sequence[ServerTable], values: Sequence[object]) -> None:
        self._database, self._values, self._inspector = database, values, inspect(database.connection)
        self._dialect = sqlglot_name(database.connection.dialect.name) or "postgres"
        self._tables = {self._place(*database.split_name(str(table.location.table))): table for table in tables}
        self.used: dict[ServerTable, str] = {}  # with the name of each one's temporary table

    def rewritten(self, sql: str) -> str:
        try:
            tree = normalize_identifiers(parse_one(sql, self._dialect), self._dialect)
            scopes = traverse_scope(tree)
        except SqlglotError:
            if name := next((name for _, name in self._tables if name in self._filled(sql).casefold()), None):
                raise DataError(f"this SQL cannot be parsed, so it cannot be given the new rows of '{name}'") from None
            return sql
        edits, replaced = set[tuple[int, int, str]](), set[tuple[str, str]]()
        named = [table for scope in scopes for table in scope.tables if table.db or table.name not in scope.cte_sources]
        for table in named:
            if isinstance(table.this, exp.Identifier) and (
                stand_in := self._stand_in(place := self._place(table.db, table.name))
            ):
                alias = "" if table.alias else f" as {self._database.quote(self._filled(table.name))}"
                edits.add((table.parts[0].meta["start"], table.this.meta["end"] + 1, stand_in + alias))
                replaced.add(place)
        for column in tree.find_all(exp.Column):
            if column.db and self._place(column.db, column.table) in replaced:
                edits.add((column.parts[0].meta["start"], column.args["table"].meta["start"], ""))
        for start, end, text in sorted(edits, reverse=True):
            sql = sql[:start] + text + sql[end:]
        return sql

    def _stand_in(self, place: tuple[str, str]) -> str | None:
        if table := self._tables.get(place):
            return self.used.setdefault(table, f"pipecfg_preview_{len(self.used)}")
        for schema in (schema for schema in self._inspector.get_schema_names() if schema.casefold() == place[0]):
            for view in (view for view in self._inspector.get_view_names(schema) if view.casefold() == place[1]):
                sql = _CREATE_VIEW.sub("", self._inspector.get_view_definition(view, schema)).rstrip("; \n")
                return f"({new}\n)" if (new := self.rewritten(sql)) != sql else None
        return None

    def _place(self, schema: str | None, name: str) -> tuple[str, str]:
        schema = schema or self._inspector.default_schema_name or ""
        return self._filled(schema).casefold(), self._filled(name).casefold()

    def _filled(self, text: str) -> str:
        return _VALUE.sub(lambda marker: str(self._values[int(marker[1])]), text)
