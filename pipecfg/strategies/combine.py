"""Strategies that put tables together."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pipecfg.column import BOOLEAN, EMPTY, INTEGER, type_name
from pipecfg.engines import has_workers
from pipecfg.errors import ColumnTypeError, DataError, UsageError
from pipecfg.expressions.functions import count_rows
from pipecfg.expressions.tree import Call
from pipecfg.expressions.tree import Literal as Constant
from pipecfg.plugins import strategy
from pipecfg.protocols import Sql, StrategyContext, Validator
from pipecfg.strategies.arguments import Keys, about, computed_once, find_pairs
from pipecfg.tables.actions import Count
from pipecfg.tables.combining import Pair, joined, stack, stacked
from pipecfg.tables.plan import Aggregate, Distinct, Filter, How, Plan, Query, Scan, Select, spare_name, to_compute
from pipecfg.tables.printing import grid
from pipecfg.tables.rules import SHOWN_ROWS, enforce, quoted, unique
from pipecfg.tables.table import LazyTable, to_table
from pipecfg.text import counting


@strategy(lazy=True)
def join(
    input: LazyTable,
    table: LazyTable,
    on: Keys | None = None,
    how: How | None = None,
    expect: Literal["many-to-one", "one-to-one", "one-to-many", "many-to-many"] | None = None,
    asof: Keys | None = None,
    within: str | None = None,
) -> LazyTable:
    """Add the columns of another table's matching rows.

    Without `how`, a row that has no match is an error; `how: left` keeps such rows, and `how: inner` leaves them out.
    `on` is a name, a list, or `{left: right}`. Null keys match nothing. Rows follow the left table; keys
    appear once, under the left name, and other names that clash get `_right`. `expect` fails the step if a key
    is repeated on a "one" side; without it, a key that is repeated on both sides does. With `asof: {left: right}`,
    a row meets only the latest one at or before it. `within`, such as `2 hours` or a number, makes an older one no
    match.

    - join: {table: "context:customers", on: {customer_id: id}, how: left, expect: many-to-one}
    """
    if how == "cross" and (on or asof or expect):
        raise UsageError("a cross join pairs every row with every row, so it takes no 'on', 'asof' or 'expect'")
    if how != "cross" and not (on or asof):
        raise UsageError("'join' needs 'on': a column that both tables have, or {left: right}")
    if asof and how in ("right", "full"):
        raise UsageError(f"'asof' looks up a row for each left row, so it cannot be a {how} join", "asof")
    if within is not None and not asof:
        raise UsageError("'within' goes with 'asof'", "within")

    def pairs(left: Plan, right: Plan) -> tuple[list[Pair], list[Pair]]:
        with about("on"):
            keys = find_pairs(on, left.columns, right.columns)
        with about("asof"):
            asof_keys = find_pairs(asof, left.columns, right.columns)
        if len(asof_keys) > 1:
            raise UsageError("'asof' takes one pair of columns", "asof")
        for name, _ in asof_keys:
            if not ((dtype := left.columns[name]).is_numeric() or dtype.is_temporal() or dtype == EMPTY):
                raise ColumnTypeError(f"'asof' needs dates or numbers, but '{name}' is {type_name(dtype)}", name)
        return keys, asof_keys

    def build(left: Plan, right: Plan, how: How | None = how) -> Plan:
        keys, asof_keys = pairs(left, right)
        return joined(left, right, keys, how, next(iter(asof_keys), None), within)

    def refuse_unmatched() -> None:
        if count := len(unmatched := LazyTable(partial(build, how="anti"), *result.parents)):
            keys, asof_keys = pairs(*(parent.plan for parent in result.parents))
            names = list(dict.fromkeys(name for name, _ in (*keys, *asof_keys)))
            shown = unmatched.then(lambda plan: Distinct(Select(plan, plan.kept(names)), names)).first(SHOWN_ROWS)
            raise DataError(
                f"{quoted(names)} has no match in the other table in {counting(count, 'row')}. Set `how: left` to "
                f"keep such rows, or `how: inner` to leave them out\n{grid(shown.collect())}",
                unmatched,
            )

    result = input.then(build, table)
    result.diagnose = None if how else refuse_unmatched
    if expect:
        keys, asof_keys = pairs(*(parent.plan for parent in result.parents))
        for side, (label, count) in enumerate(zip(("left", "right"), expect.split("-to-"), strict=True)):
            if count == "one":
                names = [pair[side] for pair in (*keys, *asof_keys)]
                advice = f" of the {label} table, but the join expects {expect}"
                enforce(result.parents[side], lambda plan, names=names: (plan, [unique(plan, names)]), advice=advice)
    elif on and not asof and how not in ("semi", "anti"):
        left, right = result.parents
        _refuse_many_to_many(left, right, pairs(left.plan, right.plan)[0])
    return result.closed(unless=input.open) if how in ("semi", "anti") else result


def _refuse_many_to_many(left: LazyTable, right: LazyTable, keys: Sequence[Pair]) -> None:
    """Fail the step if a key is repeated in both tables.

    Mostly the smaller table repeats none, which the join's own pass shows. Only otherwise is the larger one counted.
    """
    names = [list(dict.fromkeys(pair[side] for pair in keys)) for side in (0, 1)]

    def repeated(side: int, plan: Plan) -> Plan:
        count = spare_name("rows", plan.columns)
        groups = Aggregate(plan, names[side], {count: count_rows()})
        whole = (Call(BOOLEAN, "not", (Call(BOOLEAN, "is_null", (groups.column(name),)),)) for name in names[side])
        is_repeated = Call(BOOLEAN, ">", (groups.column(count), Constant(INTEGER, 1)))
        return Select(Filter(groups, Call(BOOLEAN, "and", (is_repeated, *whole))), groups.kept(names[side]))

    def in_both(one: Plan, other: Plan) -> Plan:
        return joined(repeated(0, one), repeated(1, other), keys, "semi")

    def count_both(repeated_in_smaller: int) -> None:
        if repeated_in_smaller and (count := len(found := LazyTable(in_both, left, right))):
            raise DataError(
                f"{quoted(names[0])} is repeated in both tables, for {counting(count, 'key')}, so the join "
                "would multiply their rows. Add to 'on', make one side distinct, or set `expect: many-to-many`\n"
                + grid(found.first(SHOWN_ROWS).collect())
            )

    smaller = int(_input_bytes(right.plan) <= _input_bytes(left.plan))
    Count(LazyTable(partial(repeated, smaller), (left, right)[smaller]), count_both).defer()


def _input_bytes(plan: Plan) -> int:
    sources = (scan.source for scan in to_compute(plan) if isinstance(scan, Scan))
    return sum(source.size or sum(file.size for file in (source.made_of or [()])[0]) for source in sources)


@strategy(lazy=True)
def union(input: LazyTable | None, tables: list[LazyTable]) -> LazyTable:
    """Put other tables below this one, by column name. A column that one lacks is null there.

    As a job's first step, it stacks just the `tables`.

    - union: ["context:orders"]
    """
    if input is None and not tables:
        raise UsageError("'union' needs a table")
    return stack([*([] if input is None else [input]), *tables])


def _stored_tables(query: Sql) -> set[str]:
    from pipecfg.sql.query.statement import parse_statement

    return {name for name in parse_statement(query).tables if name.casefold() != "input"}


def _results_named(arguments: Mapping[str, Any]) -> set[str]:
    return _stored_tables(arguments["query"])


def _refuse_surplus(rows: int) -> None:
    if rows:
        raise DataError("a subquery that stands for one value gave more than one row; use an aggregate, IN or LIMIT 1")


@strategy(lazy=True, results=_results_named)
def sql(
    input: LazyTable | object, query: Annotated[Sql, Validator(_stored_tables)], context: StrategyContext
) -> LazyTable:
    """Run one SELECT over `input`, stored tables and the environment's, by name. It reaches no file.

    [Queries](expressions.md#queries) says more.

    - sql: |
        select name, sum(amount) as total
        from input join customers on customers.id = customer_id
        group by name
    """
    from pipecfg.sql.query.planner import one_row
    from pipecfg.sql.query.statement import parse_statement

    statement = parse_statement(query)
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
