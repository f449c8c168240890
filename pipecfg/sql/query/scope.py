"""Resolves the names in a query: columns of its tables, its own aliases, and columns of the outer query."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from sqlglot import exp

from pipecfg.column import EMPTY, find_column, unknown_column
from pipecfg.expressions.tree import Column, Expression, Unsupported
from pipecfg.sql.query.joins import QueryState
from pipecfg.sql.scope import Scope, struct_field


@dataclass(frozen=True)
class QueryColumn:
    """A column of a table in FROM."""

    table: str
    name: str
    value: Expression
    merged: bool = False  # by USING, so that only `table.name` reaches it


@dataclass
class OuterQuery:
    """The query around a subquery. `used` maps each correlated value to the column that stands for it."""

    scope: "QueryScope"
    state: QueryState
    used: dict[Expression, Column] = field(default_factory=dict)

    def lookup(self, path: Sequence[str]) -> Expression | None:
        if (value := self.scope.lookup(path)) is None:
            return None
        return self.used.setdefault(value, Column(value.type, self.state.unique_name(path[-1])))


@dataclass(frozen=True, kw_only=True)
class QueryScope(Scope):
    """The names that a query can use. Aggregates bind anywhere, and are checked once the groups are known."""

    fields: Sequence[QueryColumn]
    by_name: Mapping[str, Sequence[QueryColumn]]  # the same, by their names in lower case
    tables: Sequence[str]
    outer: OuterQuery | None
    lenient: bool  # a table is open, so a column without values may only have been assumed
    nested: Callable[[exp.Expr, "QueryScope"], Expression | None]
    grouped_by: Sequence[Expression] | None = None

    def for_arguments(self, inside: str) -> "QueryScope":
        return replace(self, keys=None, inside=inside, grouped_by=None)

    def subquery(self, node: exp.Expr) -> Expression | None:
        return self.nested(node, self)

    def find(self, path: Sequence[str], quoted: bool = False) -> Expression:
        if found := self.lookup(path):
            return found
        if len(path) > 1 and (scope := self._scope_with_table(path[0])):
            raise unknown_column(
                ".".join(path[1:]), (field.name for field in scope.table_fields(path[0])), f" in '{path[0]}'"
            )
        names = [
            f"{field.table}.{field.name}" if len(path) > 1 and field.table else field.name for field in self.fields
        ]
        error = unknown_column(".".join(path), [*names, *self.aliases])
        if quoted and not error.suggestion:
            error.reword(f"{error}. Double quotes name a column; text takes single quotes: '{path[0]}'")
        raise error

    def lookup(self, path: Sequence[str]) -> Expression | None:
        """Resolve `a.b` as the column `b` of the table `a`, the column of that name, or the field `b` of `a`."""
        for start in (1, 0):
            for end in range(len(path), start, -1):
                name = ".".join(path[start:end])
                own = (field for field in self.named(name) if field.table.casefold() == path[0].casefold())
                found = self.pick(name, own) if start else None
                if value := (found and found.value) if start else self._lookup_unqualified(name):
                    return reduce(struct_field, path[end:], value)
        return self.outer.lookup(path) if self.outer else None

    def named(self, name: str) -> Sequence[QueryColumn]:
        return self.by_name.get(name.casefold(), ())

    def table_fields(self, table: str) -> list[QueryColumn]:
        return [field for field in self.fields if field.table.casefold() == table.casefold()]

    def pick(self, name: str, fields: Iterable[QueryColumn]) -> QueryColumn | None:
        """Return the one field of that name, or None. Raise UsageError if the name is ambiguous."""
        matches = [field for field in fields if field.name.casefold() == name.casefold()]
        if self.lenient:
            matches = [field for field in matches if field.value.type != EMPTY] or matches[:1]
        if len({field.table for field in matches}) == 1:
            spelling = find_column(name, [field.name for field in matches])
            matches = [field for field in matches if field.name == spelling]
        if len(matches) > 1:
            options = " or ".join(f"{field.table or '(unnamed)'}.{field.name}" for field in matches)
            raise Unsupported(f"column '{name}' could be {options}; say which", name)
        return matches[0] if matches else None

    def _lookup_unqualified(self, name: str) -> Expression | None:
        fields = [field for field in self.named(name) if not field.merged]
        if self.grouped_by is None and (found := self.pick(name, fields)):  # without a look at every alias
            return found.value
        is_alias = name.casefold() in map(str.casefold, self.aliases)
        alias = self.aliases[find_column(name, self.aliases)] if is_alias else None
        if alias and self.grouped_by is not None:
            fields = [field for field in fields if field.value in self.grouped_by]
        return found.value if (found := self.pick(name, fields)) else alias

    def _scope_with_table(self, table: str) -> "QueryScope | None":
        if table.casefold() in map(str.casefold, self.tables):
            return self
        return self.outer.scope._scope_with_table(table) if self.outer else None
