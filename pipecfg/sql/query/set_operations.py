"""VALUES, UNION, INTERSECT and EXCEPT. Their plans have the column names that users see."""

import polars as pl
from sqlglot import exp

from pipecfg.errors import UsageError
from pipecfg.sql.bind import bind_parsed
from pipecfg.sql.scope import Scope
from pipecfg.tables.columns import EMPTY
from pipecfg.tables.expr.coercion import unify
from pipecfg.tables.expr.functions import aggregate_by_name, call, row_number_over
from pipecfg.tables.expr.literals import literal
from pipecfg.tables.expr.tree import Literal
from pipecfg.tables.plan import Aggregate, Distinct, Filter, InMemory, Plan, Select, spare_name
from pipecfg.tables.unions import stacked


def one_row() -> Plan:
    """Return the one-row table that a SELECT without FROM reads."""
    return InMemory(pl.DataFrame({"one": [1]}))


def values_table(node: exp.Values) -> Plan:
    rows = [[bind_parsed(cell, Scope({})) for cell in row.expressions] for row in node.expressions]
    if len({len(row) for row in rows}) != 1 or not rows[0]:
        raise UsageError("the rows of VALUES must have the same number of values", "values")
    columns = {f"col{index}": unify(cells, "VALUES") for index, cells in enumerate(zip(*rows, strict=True))}
    constants = {name: [cell.value for cell in cells if isinstance(cell, Literal)] for name, cells in columns.items()}
    if all(len(value) == len(rows) for value in constants.values()):
        return InMemory(pl.DataFrame(constants, {name: cells[0].type for name, cells in columns.items()}))
    return stacked(
        [Select(one_row(), dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
    )


def set_operation(node: exp.Expr, left: Plan, right: Plan, *, lenient: bool) -> Plan:
    """Plan a UNION, INTERSECT or EXCEPT. With `lenient`, a side may have columns that are not known."""
    if not node.args.get("by_name"):
        if len(left.columns) != len(right.columns) and not lenient:
            detail = f"{len(left.columns)} and {len(right.columns)}"
            raise UsageError(
                f"both sides of {node.key.upper()} need the same number of columns, not {detail}", node.key
            )
        names = list(left.columns or right.columns)
        right = Select(right, dict(zip(names, right.kept().values(), strict=False)))
    names = list((both := stacked([left, right])).columns)
    if not names:
        return left
    if isinstance(node, exp.Union):
        return Distinct(both, names) if node.args.get("distinct") else both

    # Grouping, unlike a join, takes nulls to be alike. With ALL, the copies of a row are paired one to one.
    side, copy, first, last = (spare_name(name, names) for name in ("side", "copy", "first side", "last side"))
    both = stacked([Select(plan, plan.kept() | {side: literal(number)}) for number, plan in enumerate([left, right])])
    alike = [column for column in both.kept().values() if column.type != EMPTY]
    both = Select(both, both.kept() | {copy: literal(1) if node.args.get("distinct") else row_number_over(alike)})
    sides = {first: aggregate_by_name("min", both.column(side)), last: aggregate_by_name("max", both.column(side))}
    groups = Aggregate(both, [*names, copy], sides)
    in_both, only_left = (
        call("<", groups.column(first), groups.column(last)),
        call("=", groups.column(last), literal(0)),
    )
    return Select(Filter(groups, in_both if isinstance(node, exp.Intersect) else only_left), groups.kept(names))
