"""Plans a query from the top down, and resolves each FROM clause to its tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from sqlglot import exp

from pipecfg.errors import UsageError
from pipecfg.sql.decimals import asks_for_decimals, with_floats
from pipecfg.sql.query.bound_select import BoundSelect, QueryState, strip_suffixes
from pipecfg.sql.query.builder import build_plan
from pipecfg.sql.query.clauses import bind_order_and_limit, bind_predicates, bind_select
from pipecfg.sql.query.joins import inner_join, outer_join
from pipecfg.sql.query.scope import OuterQuery, QueryColumn, QueryScope
from pipecfg.sql.query.set_operations import one_row, set_operation, values_table
from pipecfg.sql.query.subqueries import bind_subquery
from pipecfg.sql.query.syntax import find_cte, has_star
from pipecfg.tables.columns import deduplicate_names, unknown_column
from pipecfg.tables.expr import coercion
from pipecfg.tables.expr.functions import call
from pipecfg.tables.expr.literals import NULL
from pipecfg.tables.expr.tree import Column, Expression, referenced_columns
from pipecfg.tables.expr.unsupported import UnknownSyntax
from pipecfg.tables.plan import How, Plan, Select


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
        self._keeps_decimals = False

    def plan(self, query: exp.Expr) -> Plan:
        dtypes = (dtype for table in self.tables.values() for dtype in table.columns.values())
        self._keeps_decimals = not asks_for_decimals(query, dtypes)
        try:
            plan = self._plan_query(query, None)
        except RecursionError:
            raise UsageError("the query is nested too deeply; split it into several steps") from None
        except UsageError as error:
            error.args, error.near = (strip_suffixes(str(error)),), error.near and strip_suffixes(error.near)
            raise
        floats = {name: with_floats(dtype) for name, dtype in plan.columns.items()}
        if not self._keeps_decimals or floats == dict(plan.columns):
            return plan
        return Select(plan, {name: coercion.cast(plan.column(name), dtype) for name, dtype in floats.items()})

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
        return QueryScope(
            {},
            (),
            fields=rows.fields,
            tables=rows.tables,
            outer=outer,
            lenient=self.lenient,
            nested=nested,
            keeps_decimals=self._keeps_decimals,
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
