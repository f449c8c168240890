"""Walks a query from the top, and finds the rows that each FROM stands for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from sqlglot import exp

from pipecfg.errors import UsageError
from pipecfg.sql.query.assembly import assemble
from pipecfg.sql.query.block import Block, Workspace, plain
from pipecfg.sql.query.clauses import bind_ending, bind_select, conditions_of
from pipecfg.sql.query.joins import combined, outer_join
from pipecfg.sql.query.names import Field, Names, Outer, distinct_names, unknown
from pipecfg.sql.query.sets import one_row, set_operation, values_table
from pipecfg.sql.query.subqueries import bind_subquery
from pipecfg.sql.query.syntax import definition_of, has_star
from pipecfg.tables.expr.functions import call
from pipecfg.tables.expr.literals import NULL
from pipecfg.tables.expr.tree import Column, Expression, columns_in
from pipecfg.tables.plan import How, Plan, Select


@dataclass
class Relation:
    """Tables of a FROM. Inner joins are left undone, since WHERE may have more to say about them."""

    sources: list[Plan] = field(default_factory=list)
    conditions: list[Expression] = field(default_factory=list)
    fields: list[Field] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)

    def beside(self, other: "Relation") -> "Relation":
        for name in filter(None, other.tables):
            if name.casefold() in map(str.casefold, self.tables):
                raise UsageError(f"two tables are called '{name}'; give one an alias", name)
        return Relation(**{part: [*ours, *vars(other)[part]] for part, ours in vars(self).items()})


class Planner:
    def __init__(self, tables: Mapping[str, Plan], *, lenient: bool) -> None:
        """`lenient` says that one of the tables is open."""
        self.tables, self.lenient, self.work = tables, lenient, Workspace(lenient=lenient)
        self._defined: dict[int, Plan] = {}  # by the id of a CTE

    def plan(self, query: exp.Expr) -> Plan:
        try:
            return self._table(query, None)
        except RecursionError:
            raise UsageError("the query is nested too deeply; split it into several steps") from None
        except UsageError as mistake:
            mistake.args, mistake.near = (plain(str(mistake)),), mistake.near and plain(mistake.near)
            raise

    def _table(self, query: exp.Expr, outer: Outer | None) -> Plan:
        """A query that stands on its own, with the column names that users see."""
        # An open table has any column that is asked for, so no name is then looked for further out.
        outer = Outer(outer.scope, self.work) if outer and not self.lenient else None
        block = self._block(query, outer)
        if outer:
            _refuse_borrowing({column.name for column in outer.used.values()}, "a derived table or set operation")
        plan, columns = assemble(self.work, block)
        return Select(plan, dict(zip(distinct_names([name for name, _ in block.outputs]), columns, strict=True)))

    def _block(self, query: exp.Expr, outer: Outer | None) -> Block:
        if isinstance(query, exp.Select):
            first = query.args.get("from_")
            rows = self._from(first.this, query.args.get("joins") or [], outer) if first else Relation([one_row()])
            bind_select(query, block := Block(rows.sources, rows.conditions), self._scope(rows, outer))
            return block
        if isinstance(query, exp.Subquery):
            if not any(query.args.get(part) for part in ("order", "limit", "offset")):
                return self._block(query.this, outer)
            plan = self._table(query.this, outer)
        elif isinstance(query, exp.SetOperation):
            sides = self._table(query.this, outer), self._table(query.expression, outer)
            plan = set_operation(query, *sides, lenient=self.lenient and has_star(query))
        elif isinstance(query, exp.Values):
            plan = values_table(query)
        else:
            raise UsageError(f"expected a SELECT, but found: {query.sql('duckdb')}")
        rows = self._relation(plan, "", [])
        block = Block(rows.sources, outputs=[(each.name, each.value) for each in rows.fields])
        bind_ending(query, block, self._scope(rows, outer))
        return block

    def _scope(self, rows: Relation, outer: Outer | None) -> Names:
        nested = partial(bind_subquery, self.work, self._block)
        return Names({}, (), fields=rows.fields, tables=rows.tables, outer=outer, lenient=self.lenient, nested=nested)

    def _from(self, first: exp.Expr, joins: list[exp.Join], outer: Outer | None) -> Relation:
        """A comma binds less tightly than JOIN."""
        before, current = Relation(), self._item(first, outer)
        for join in [*(first.args.get("joins") or ()), *joins]:
            right = self._from(join.this, [], outer)
            if any(value for part, value in join.args.items() if part != "this"):
                current = self._join(current, right, join, outer)
            else:
                before, current = before.beside(current), right
        return before.beside(current)

    def _item(self, node: exp.Expr, outer: Outer | None) -> Relation:
        if isinstance(node, exp.Table):
            return self._relation(self._named(node), node.alias_or_name, node.alias_column_names)
        if isinstance(node, exp.Subquery) and (isinstance(node.this, exp.Table) or _is_joined(node.this)):
            if node.alias:
                raise UsageError("a join in brackets takes no alias; write (select * from …) instead", node.alias)
            return self._from(node.this, [], outer)
        return self._relation(self._table(node, outer), node.alias, node.alias_column_names)

    def _named(self, table: exp.Table) -> Plan:
        if (definition := definition_of(table)) is None:
            return self.tables[table.name]
        if id(definition) not in self._defined:
            plan = self._table(definition.this, None)
            self._defined[id(definition)] = Select(plan, self._renamed(plan, definition.alias_column_names))
        return self._defined[id(definition)]

    def _renamed(self, plan: Plan, names: list[str]) -> dict[str, Expression]:
        if (extra := len(names) - len(plan.columns)) > 0 and not self.lenient:
            raise UsageError(
                f"{len(names)} names are given to a table with only {len(plan.columns)} columns", names[-1]
            )
        values = [*plan.kept().values(), *[NULL] * extra]
        return dict(zip(distinct_names([*names, *list(plan.columns)[len(names) :]]), values, strict=True))

    def _relation(self, plan: Plan, table: str, names: list[str]) -> Relation:
        fields, outputs = [], {}
        for name, value in self._renamed(plan, names).items():
            outputs[working := self.work.name(name)] = value
            fields.append(Field(table, name, Column(value.type, working)))
        return Relation([Select(plan, outputs or {self.work.name("nothing"): NULL})], [], fields, [table])

    def _join(self, left: Relation, right: Relation, join: exp.Join, outer: Outer | None) -> Relation:
        how = cast(How, (join.kind if join.kind in ("SEMI", "ANTI") else join.side or "inner").lower())
        if join.kind in ("SEMI", "ANTI") and join.side not in ("", "LEFT"):
            raise UsageError(f"{join.side} {join.kind} JOIN is not supported; swap the tables", join.kind.lower())
        both = left.beside(right)
        scope = self._scope(both, outer)
        shared = [each.name for each in join.args.get("using") or ()]
        if join.method:
            theirs = {each.name.casefold() for each in right.fields}
            shared = [each.name for each in left.fields if not each.merged and each.name.casefold() in theirs]
        tests = conditions_of(join.args["on"], scope, "ON") if join.args.get("on") else []
        tests += [_merge(name, left, right, both.fields, how, scope) for name in dict.fromkeys(shared)]
        if not tests and join.kind != "CROSS" and not (join.method and self.lenient):
            raise UsageError("this join needs ON, USING, or with NATURAL a column that both tables have", "join")
        if how == "inner":
            return replace(both, conditions=[*both.conditions, *tests])
        used = {name for each in [*both.conditions, *tests] for name in columns_in(each)}
        _refuse_borrowing(used.difference(*(each.columns for each in both.sources)), "an outer join")
        one, other = (combined(self.work, side.sources, side.conditions) for side in (left, right))
        seen = left if how in ("semi", "anti") else both
        return Relation([outer_join(self.work, one, other, tests, how)], [], seen.fields, seen.tables)


def _is_joined(node: exp.Expr) -> bool:
    return not isinstance(node, exp.Select) and bool(node.args.get("joins"))


def _merge(name: str, left: Relation, right: Relation, fields: list[Field], how: How, scope: Names) -> Expression:
    """Makes one of `fields` of the column that both sides have, and gives the condition."""
    pair = []
    for side, label in ((left, "left"), (right, "right")):
        if (found := scope.pick(name, (each for each in side.fields if not each.merged))) is None:
            raise unknown(name, (each.name for each in side.fields), f" on the {label} of the join")
        pair.append(found)
    ours, theirs = (each.value for each in pair)
    test = call("=", ours, theirs, typed="USING")
    value = call("coalesce", ours, theirs) if how == "full" else theirs if how == "right" else ours
    place = fields.index(pair[0])
    fields[:] = [replace(each, merged=True) if each in pair else each for each in fields]
    fields.insert(place, Field("", pair[0].name, value))
    return test


def _refuse_borrowing(names: set[str], place: str) -> None:
    if names:
        name = plain(min(names))
        raise UsageError(f"'{name}' belongs to the outer query, so {place} cannot use it; move it to WHERE", name)
