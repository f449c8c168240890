"""Plans a query from the top down: the tables of each FROM clause, VALUES, UNION, INTERSECT and EXCEPT."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import polars as pl
from sqlglot import exp

from pipecfg.column import EMPTY, deduplicate_names, unknown_column
from pipecfg.errors import UsageError
from pipecfg.expressions import coercion
from pipecfg.expressions.coercion import unify
from pipecfg.expressions.functions import aggregate_by_name, call, row_number_over
from pipecfg.expressions.literals import NULL, literal
from pipecfg.expressions.tree import Column, Expression, Literal, UnknownSyntax, referenced_columns
from pipecfg.sql.bind import bind_parsed
from pipecfg.sql.query.builder import build_plan
from pipecfg.sql.query.clauses import bind_order_and_limit, bind_predicates, bind_select
from pipecfg.sql.query.joins import BoundSelect, QueryState, inner_join, outer_join, strip_suffixes
from pipecfg.sql.query.scope import OuterQuery, QueryColumn, QueryScope
from pipecfg.sql.query.subqueries import bind_subquery
from pipecfg.sql.query.syntax import find_cte, has_star
from pipecfg.sql.scope import Scope, with_floats
from pipecfg.tables.combining import stacked
from pipecfg.tables.plan import Aggregate, Distinct, Filter, How, InMemory, Plan, Select, spare_name


@dataclass
class Relation:
    """The tables of a FROM clause. Inner joins are deferred, since WHERE may add conditions to them."""

    sources: list[Plan] = field(default_factory=list)
    conditions: list[Expression] = field(default_factory=list)
    fields: list[QueryColumn] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)

    def cross_join(self, other: "Relation") -> "Relation":
        for name in filter(None, other.tables):
            if name.casefold() in map(str.casefold, self.tables):
                raise UsageError(f"two tables are called '{name}'; give one an alias", name)
        return Relation(**{part: [*items, *vars(other)[part]] for part, items in vars(self).items()})


class Planner:
    def __init__(self, tables: Mapping[str, Plan], *, lenient: bool) -> None:
        """`lenient` means that a table is open: it may have columns that are not known yet."""
        self.tables, self.lenient, self.state = tables, lenient, QueryState(lenient=lenient)
        self._cte_plans: dict[int, Plan] = {}  # by the id of a CTE

    def plan(self, query: exp.Expr) -> Plan:
        """Plan the query. Literals such as `0.1` stay exact throughout, and become floats only in its results."""
        try:
            plan = self._plan_query(query, None)
            types = self._result_types(query, plan)
        except RecursionError:
            raise UsageError("the query is nested too deeply; split it into several steps") from None
        except UsageError as error:
            error.args, error.near = (strip_suffixes(str(error)),), error.near and strip_suffixes(error.near)
            raise
        if types == dict(plan.columns):
            return plan
        return Select(plan, {name: coercion.cast(plan.column(name), dtype) for name, dtype in types.items()})

    def _result_types(self, query: exp.Expr, plan: Plan) -> dict[str, pl.DataType]:
        """Return the plan's types, with floats for the decimals that only literals have made."""
        floats = {name: with_floats(dtype) for name, dtype in plan.columns.items()}
        if floats == dict(plan.columns):
            return floats
        if not any(map(_has_fraction, query.walk())):
            return dict(plan.columns)
        # With whole numbers in place of those literals, a result is a decimal only if something else makes it one.
        whole = query.transform(
            lambda node: exp.Literal(this="1", is_string=node.is_string) if _has_fraction(node) else node
        )
        try:
            others = Planner(self.tables, lenient=self.lenient)._plan_query(whole, None).columns.values()
        except UsageError:
            return dict(plan.columns)
        pairs = zip(plan.columns.items(), others, strict=True)
        return {name: floats[name] if with_floats(other) == other else dtype for (name, dtype), other in pairs}

    def _plan_query(self, query: exp.Expr, outer: OuterQuery | None) -> Plan:
        """Plan a self-contained query, with the column names that users see."""
        # An open table has any column that is asked for, so no name is then looked for further out.
        outer = OuterQuery(outer.scope, self.state) if outer and not self.lenient else None
        select = self._bind_query(query, outer)
        if outer:
            _reject_correlation({column.name for column in outer.used.values()}, "a derived table or set operation")
        plan, columns = build_plan(self.state, select)
        return Select(plan, dict(zip(deduplicate_names([name for name, _ in select.outputs]), columns, strict=True)))

    def _bind_query(self, query: exp.Expr, outer: OuterQuery | None) -> BoundSelect:
        if isinstance(query, exp.Select):
            first = query.args.get("from_")
            rows = self._from(first.this, query.args.get("joins") or [], outer) if first else Relation([one_row()])
            bind_select(
                query, select := BoundSelect(rows.sources, rows.conditions), self._scope(rows, outer), self.state
            )
            return select
        if isinstance(query, exp.Subquery):
            if not any(query.args.get(part) for part in ("order", "limit", "offset")):
                return self._bind_query(query.this, outer)
            plan = self._plan_query(query.this, outer)
        elif isinstance(query, exp.SetOperation):
            sides = self._plan_query(query.this, outer), self._plan_query(query.expression, outer)
            plan = set_operation(query, *sides, lenient=self.lenient and has_star(query))
        elif isinstance(query, exp.Values):
            plan = values_table(query)
        else:
            raise UnknownSyntax(f"expected a SELECT, but found: {query.sql('duckdb')}")
        rows = self._relation(plan, "", [])
        select = BoundSelect(rows.sources, outputs=[(field.name, field.value) for field in rows.fields])
        bind_order_and_limit(query, select, self._scope(rows, outer))
        return select

    def _scope(self, rows: Relation, outer: OuterQuery | None) -> QueryScope:
        nested = partial(bind_subquery, self.state, self._bind_query)
        by_name: dict[str, list[QueryColumn]] = {}
        for column in rows.fields:
            by_name.setdefault(column.name.casefold(), []).append(column)
        return QueryScope(
            {},
            (),
            fields=rows.fields,
            by_name=by_name,
            tables=rows.tables,
            outer=outer,
            lenient=self.lenient,
            nested=nested,
            keeps_decimals=True,
        )

    def _from(self, first: exp.Expr, joins: list[exp.Join], outer: OuterQuery | None) -> Relation:
        """Resolve a FROM clause. A comma binds less tightly than JOIN."""
        before, current = Relation(), self._from_item(first, outer)
        for join in [*(first.args.get("joins") or ()), *joins]:
            right = self._from(join.this, [], outer)
            if any(value for part, value in join.args.items() if part != "this"):
                current = self._join(current, right, join, outer)
            else:
                before, current = before.cross_join(current), right
        return before.cross_join(current)

    def _from_item(self, node: exp.Expr, outer: OuterQuery | None) -> Relation:
        if isinstance(node, exp.Table):
            return self._relation(self._table_plan(node), node.alias_or_name, node.alias_column_names)
        if isinstance(node, exp.Subquery) and (isinstance(node.this, exp.Table) or _has_joins(node.this)):
            if node.alias:
                raise UnknownSyntax("a join in brackets takes no alias; write (select * from …) instead", node.alias)
            return self._from(node.this, [], outer)
        return self._relation(self._plan_query(node, outer), node.alias, node.alias_column_names)

    def _table_plan(self, table: exp.Table) -> Plan:
        if (definition := find_cte(table)) is None:
            return self.tables[table.name]
        if id(definition) not in self._cte_plans:
            plan = self._plan_query(definition.this, None)
            self._cte_plans[id(definition)] = Select(plan, self._rename_columns(plan, definition.alias_column_names))
        return self._cte_plans[id(definition)]

    def _rename_columns(self, plan: Plan, names: list[str]) -> dict[str, Expression]:
        if (extra := len(names) - len(plan.columns)) > 0 and not self.lenient:
            raise UsageError(
                f"{len(names)} names are given to a table with only {len(plan.columns)} columns", names[-1]
            )
        values = [*plan.kept().values(), *[NULL] * extra]
        return dict(zip(deduplicate_names([*names, *list(plan.columns)[len(names) :]]), values, strict=True))

    def _relation(self, plan: Plan, table: str, names: list[str]) -> Relation:
        fields, outputs = [], {}
        for name, value in self._rename_columns(plan, names).items():
            outputs[working := self.state.unique_name(name)] = value
            fields.append(QueryColumn(table, name, Column(value.type, working)))
        return Relation([Select(plan, outputs or {self.state.unique_name("nothing"): NULL})], [], fields, [table])

    def _join(self, left: Relation, right: Relation, join: exp.Join, outer: OuterQuery | None) -> Relation:
        how = cast(How, (join.kind if join.kind in ("SEMI", "ANTI") else join.side or "inner").lower())
        if join.kind in ("SEMI", "ANTI") and join.side not in ("", "LEFT"):
            raise UnknownSyntax(f"{join.side} {join.kind} JOIN is not supported; swap the tables", join.kind.lower())
        both = left.cross_join(right)
        scope = self._scope(both, outer)
        shared = [column.name for column in join.args.get("using") or ()]
        if join.method:
            right_names = {field.name.casefold() for field in right.fields}
            shared = [field.name for field in left.fields if not field.merged and field.name.casefold() in right_names]
        tests = bind_predicates(join.args["on"], scope, "ON") if join.args.get("on") else []
        tests += [_merge_using_column(name, left, right, both.fields, how, scope) for name in dict.fromkeys(shared)]
        if not tests and join.kind != "CROSS" and not (join.method and self.lenient):
            raise UsageError("this join needs ON, USING, or with NATURAL a column that both tables have", "join")
        if how == "inner":
            return replace(both, conditions=[*both.conditions, *tests])
        used = {name for predicate in [*both.conditions, *tests] for name in referenced_columns(predicate)}
        _reject_correlation(used.difference(*(source.columns for source in both.sources)), "an outer join")
        left_plan, right_plan = (inner_join(self.state, side.sources, side.conditions) for side in (left, right))
        visible = left if how in ("semi", "anti") else both
        return Relation([outer_join(self.state, left_plan, right_plan, tests, how)], [], visible.fields, visible.tables)


def _has_fraction(node: exp.Expr) -> bool:
    """Return whether the node is a number such as 0.1, in quotes or not."""
    return isinstance(node, exp.Literal) and bool(re.fullmatch(r"-?(\d+\.\d*|\.\d+)", node.name))


def _has_joins(node: exp.Expr) -> bool:
    return not isinstance(node, exp.Select) and bool(node.args.get("joins"))


def _merge_using_column(
    name: str, left: Relation, right: Relation, fields: list[QueryColumn], how: How, scope: QueryScope
) -> Expression:
    """Merge a USING column of both sides into one entry of `fields`, and return the join condition."""
    pair = []
    for side, label in ((left, "left"), (right, "right")):
        if (found := scope.pick(name, (field for field in side.fields if not field.merged))) is None:
            raise unknown_column(name, (field.name for field in side.fields), f" on the {label} of the join")
        pair.append(found)
    left_value, right_value = (column.value for column in pair)
    test = call("=", left_value, right_value, display_name="USING")
    value = (
        call("coalesce", left_value, right_value) if how == "full" else right_value if how == "right" else left_value
    )
    index = fields.index(pair[0])
    fields[:] = [replace(field, merged=True) if field in pair else field for field in fields]
    fields.insert(index, QueryColumn("", pair[0].name, value))
    return test


def _reject_correlation(names: set[str], part: str) -> None:
    if names:
        name = strip_suffixes(min(names))
        raise UnknownSyntax(f"'{name}' belongs to the outer query, so {part} cannot use it; move it to WHERE", name)


def one_row() -> Plan:
    """Return the one-row table that a SELECT without FROM reads."""
    return InMemory(pl.DataFrame({"one": [1]}))


def values_table(node: exp.Values) -> Plan:
    rows = [[bind_parsed(cell, Scope({}, keeps_decimals=True)) for cell in row.expressions] for row in node.expressions]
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
