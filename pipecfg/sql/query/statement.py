"""The query of a `sql` step. pipecfg plans it where it can, and else leaves all of it to DuckDB."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from sqlglot import exp

from pipecfg.errors import UnknownColumn, UsageError
from pipecfg.expressions.tree import UnknownSyntax, Unsupported
from pipecfg.protocols import Sql
from pipecfg.sql.bind import refuse_unquoted_names
from pipecfg.sql.parse import for_duckdb
from pipecfg.sql.query import fallback
from pipecfg.sql.query.planner import Planner
from pipecfg.sql.query.syntax import BrokenSyntax, DuckQuery, has_star, parse_as_duckdb, parse_query, table_names
from pipecfg.tables.plan import Plan


class Planned(NamedTuple):
    plan: Plan
    surplus: list[Plan]  # each has a row where a subquery gave several rows for one value


class Statement:
    def __init__(self, sql: Sql) -> None:
        self._sql = sql
        self._query: exp.Expr | str  # or why the planner cannot take it
        try:
            self._query = parse_query(sql)
            self.tables, self.has_star = table_names(self._query), has_star(self._query)
        except Unsupported as cause:
            self._query, parsed = str(cause), self._parse_for_duckdb(cause)
            self.tables = parsed.tables
            self.has_star = any(node.get("class") == "STAR" for node in parsed.nodes())

    def plan(self, tables: Mapping[str, Plan], *, lenient: bool) -> Planned:
        """Plan the query. `lenient` means that a table is open: it may have columns that are not known yet."""
        cause: UsageError
        if isinstance(self._query, str):
            cause = UnknownSyntax(self._query)
        else:
            refuse_unquoted_names(self._query, {name for table in tables.values() for name in table.columns})
            planner = Planner(tables, lenient=lenient)
            try:
                return Planned(planner.plan(self._query), planner.state.scalar_subquery_checks)
            except (Unsupported, UnknownColumn) as error:  # DuckDB also knows whole rows, and tables to the left
                is_missing = not any(error.near in table.columns for table in tables.values())
                if lenient and isinstance(error, UnknownColumn) and is_missing:
                    raise
                cause = error
        try:
            return Planned(fallback.plan_query(self._parse_for_duckdb(cause), tables), [])
        except UsageError as error:
            got_further = isinstance(error, UnknownColumn) and not str(cause.near).endswith(str(error.near))
            if isinstance(cause, UnknownSyntax) or got_further:
                raise
            raise cause from None

    def _parse_for_duckdb(self, cause: UsageError) -> DuckQuery:
        try:
            return parse_as_duckdb(for_duckdb(self._sql))
        except BrokenSyntax as error:
            raise (error if isinstance(cause, UnknownSyntax) else UsageError(str(cause), cause.near)) from None


_remembered = lru_cache(maxsize=64)(Statement)


def parse_statement(sql: Sql) -> Statement:
    """Return the statement. A run asks for it several times, so one without `${}` values is parsed only once."""
    return Statement(sql) if sql.values else _remembered(sql)
