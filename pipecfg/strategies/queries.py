"""The strategy that takes a whole query."""

from collections.abc import Mapping
from typing import Annotated, Any

from pipecfg.engines import has_workers
from pipecfg.errors import DataError, UsageError
from pipecfg.plugins import strategy
from pipecfg.protocols import Sql, StrategyContext, Validator
from pipecfg.strategies.arguments import about, computed_once
from pipecfg.tables.actions import Count
from pipecfg.tables.plan import Plan, Query
from pipecfg.tables.table import LazyTable, to_table
from pipecfg.tables.unions import stacked


def _stored_tables(query: Sql) -> set[str]:
    from pipecfg.sql.statement import Statement

    return {name for name in Statement(query).tables if name.casefold() != "input"}


def _results_named(arguments: Mapping[str, Any]) -> set[str]:
    return _stored_tables(arguments["query"])


def _refuse_surplus(rows: int) -> None:
    if rows:
        raise DataError("a subquery that stands for one value gave more than one row; use an aggregate, IN or LIMIT 1")


@strategy(lazy=True, results=_results_named)
def sql(
    input: LazyTable | object, query: Annotated[Sql, Validator(_stored_tables)], context: StrategyContext
) -> LazyTable:
    """Run one SELECT over `input` and stored tables, by name. It reaches no file.

    [Queries](expressions.md#queries) says more.

    - sql: |
        select name, sum(amount) as total
        from input join customers on customers.id = customer_id
        group by name
    """
    from pipecfg.sql.query.set_operations import one_row
    from pipecfg.sql.statement import Statement

    statement = Statement(query)
    tables = {}
    for name in statement.tables:
        with about("query"):
            if not isinstance(table := input if name.casefold() == "input" else context.table(name), LazyTable):
                raise UsageError(
                    "this step has no input that is a table; name a stored table, or put a step before it", name
                )
        tables[name] = to_table(table)
    is_open = any(table.open for table in tables.values())
    surplus: list[Plan] = []

    def build(_: Plan, *plans: Plan) -> Plan:
        with about("query"):
            plan, surplus[:] = statement.plan(dict(zip(tables, plans, strict=True)), lenient=is_open)
        return plan

    result = LazyTable(one_row).then(build, *tables.values())  # a query need not have a table
    if isinstance(result.plan, Query) and tables and has_workers(context.pending.engine):
        raise UsageError(
            "only DuckDB computes this query, in one process, so it cannot run on Spark; "
            "use the Polars engine, or steps such as derive, explode and join"
        )
    if surplus:
        Count(result.then(lambda _: stacked(surplus)), _refuse_surplus).defer()
    return computed_once(result).closed(unless=is_open and statement.has_star)
