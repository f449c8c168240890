"""Assertions about a table."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, TypedDict

import polars as pl

from pipecfg.column import BOOLEAN, DATE, EMPTY, TEXT, find_column, type_name
from pipecfg.errors import ColumnTypeError, DataError, UsageError
from pipecfg.expressions.functions import aggregate_by_name, call
from pipecfg.expressions.tree import Literal, referenced_columns
from pipecfg.plugins import strategy
from pipecfg.protocols import Sql, Validator
from pipecfg.spec.scalars import parse_duration
from pipecfg.strategies.arguments import Formula, Keys, Names, about, find_columns, find_pairs
from pipecfg.tables.actions import Count
from pipecfg.tables.combining import joined
from pipecfg.tables.plan import Aggregate, Distinct, Filter, Plan, Select, spare_name
from pipecfg.tables.rules import Rule, enforce, quoted
from pipecfg.tables.rules import unique as uniqueness
from pipecfg.tables.table import LazyTable
from pipecfg.text import counting


class Reference(TypedDict):
    table: LazyTable
    on: Keys


def _age(within: str) -> timedelta:
    if (age := parse_duration(within)) is None:
        raise UsageError(f"'within' is a length of time such as '2 hours' or '1 day', not '{within}'", "within")
    return age


class Freshness(TypedDict):
    column: str
    within: Annotated[str, Validator(_age)]


@strategy(lazy=True, passes_on=True, rejects=True)
def check(
    input: LazyTable,
    rules: Formula | list[Formula] | None = None,
    not_null: Names | None = None,
    unique: Names | None = None,
    references: Reference | list[Reference] | None = None,
    min_rows: int | None = None,
    fresh: Freshness | None = None,
) -> LazyTable:
    """Fail unless every row keeps the rules. The error counts the bad rows and shows some.

    `rules` are expressions, which a null passes, as in SQL. A list under `unique` is one combined key.
    `references` asks that each key occurs in another table. `fresh` asks that a `column` has a date or a time
    `within` so long before now, so an empty table fails; a time without a zone is taken as UTC.

    - check: amount >= 0
    - check:
        not_null: [id, amount]
        unique: id
        references: {table: "context:customers", on: {customer_id: id}}
        min_rows: 1
    """
    if all(given is None for given in (rules, not_null, unique, references, min_rows, fresh)):
        raise UsageError("'check' needs one of rules, not_null, unique, references, min_rows and fresh")
    links = references if isinstance(references, list) else [references] if references else []

    def rules_for(plan: Plan, *others: Plan) -> tuple[Plan, list[Rule]]:
        with about("rules"):
            found = [_rule(plan, rule) for rule in (rules if isinstance(rules, list) else [rules] if rules else [])]
        with about("not_null"):
            for name in find_columns(not_null, plan.columns):
                found.append(Rule(call("is_null", plan.column(name)), f"'{name}' is null", [name]))
        with about("unique"):
            found += [uniqueness(plan, find_columns(unique, plan.columns))] if unique else []
        for link, other in zip(links, others, strict=True):
            with about("references"):
                plan, rule = _reference(plan, other, link["on"])
            found.append(rule)
        return plan, found

    def enough(rows: int) -> None:
        if min_rows and rows < min_rows:
            raise DataError(f"the table has {counting(rows, 'row')}, but min_rows is {min_rows:,}")

    table = enforce(input, rules_for, *(link["table"] for link in links), may_reject=True)
    if min_rows:
        Count(table, enough).defer()
    if fresh:
        with about("fresh"):
            _require_fresh(table, fresh["column"], fresh["within"])
    return table


def _require_fresh(table: LazyTable, column: str, within: str) -> None:
    """Fail unless a row is recent. A date is so if any part of its day is."""
    from pipecfg.sql.bind import bind_condition

    since = datetime.now(UTC) - _age(within)
    first_day = since.astimezone().date()

    def recent(plan: Plan) -> Plan:
        dtype = plan.columns[name := find_column(column, plan.columns)]
        if dtype not in (DATE, pl.Datetime, TEXT, EMPTY):
            message = f"'fresh' needs dates or times, but '{name}' is {type_name(dtype)}; `cast` it first"
            raise ColumnTypeError(message, name)
        if dtype == TEXT:  # as SQLite keeps them
            as_day, as_time = "case when length(at) = 10 then at::date >= ", " else at::timestamptz >= "
            test = Sql((as_day, as_time, " end"), (first_day, since))
        else:
            test = Sql(("at >= ", ""), (first_day if dtype == DATE else since,))
        times = Select(plan, {"at": plan.column(name)})
        return Filter(times, bind_condition(test, times.columns))

    def newest(plan: Plan) -> Plan:
        return Aggregate(plan, (), {"at": aggregate_by_name("max", plan.column(find_column(column, plan.columns)))})

    def refuse_if_none(rows: int) -> None:
        if rows:
            return
        if not len(table):
            raise DataError("the table has no rows, so it is not fresh")
        if (last := table.then(newest).collect().item()) is None:
            raise DataError(f"the table is not fresh: '{column}' has only nulls")
        raise DataError(f"the table is not fresh: its newest '{column}' is {last}, which is not within {within}")

    Count(table.then(recent), refuse_if_none).defer()


def _rule(plan: Plan, formula: Formula) -> Rule:
    from pipecfg.sql.bind import bind_condition

    condition = bind_condition(formula, plan.columns)
    names = referenced_columns(condition)
    used = list(names) if len(names) == 1 else [name for name in plan.columns if name in names]
    return Rule(call("not", condition), f"{' '.join(str(formula).split())} is false", used)


def _reference(plan: Plan, other: Plan, on: Keys) -> tuple[Plan, Rule]:
    pairs = find_pairs(on, plan.columns, other.columns)
    if not pairs:
        raise UsageError("'references' needs 'on': a column that both tables have, or {ours: theirs}")
    ours, theirs = [name for name, _ in pairs], list(dict.fromkeys(name for _, name in pairs))
    found = spare_name("found", plan.columns, other.columns)
    keys = Distinct(Select(other, other.kept(theirs) | {found: Literal(BOOLEAN, True)}), theirs)
    plan = joined(plan, keys, pairs, "left")
    whole = (call("not", call("is_null", plan.column(name))) for name in ours)
    broken = call("and", call("is_null", plan.column(found)), *whole)
    return plan, Rule(broken, f"{quoted(ours)} is not in the other table", ours)
