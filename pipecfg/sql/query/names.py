"""What the names in a query mean: columns of its tables, its own aliases, and columns of the query around it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from sqlglot import exp

from pipecfg.errors import UnknownColumn, UsageError
from pipecfg.sql.query.block import Workspace
from pipecfg.sql.scope import Scope, field_of
from pipecfg.tables.columns import EMPTY, find_column
from pipecfg.tables.expr.tree import Column, Expression


@dataclass(frozen=True)
class Field:
    table: str
    name: str
    value: Expression
    merged: bool = False  # by USING, so that only `table.name` reaches it


@dataclass
class Outer:
    """The query around a subquery. `used` has the column that stands for each value taken from it."""

    scope: "Names"
    work: Workspace
    used: dict[Expression, Column] = field(default_factory=dict)

    def lookup(self, path: Sequence[str]) -> Expression | None:
        if (value := self.scope.lookup(path)) is None:
            return None
        return self.used.setdefault(value, Column(value.type, self.work.name(path[-1])))


@dataclass(frozen=True, kw_only=True)
class Names(Scope):
    """`earlier` has the aliases. Aggregates bind anywhere, and are judged once the groups are known."""

    fields: Sequence[Field]
    tables: Sequence[str]
    outer: Outer | None
    lenient: bool  # a table is open, so a column without values may only have been assumed
    nested: Callable[[exp.Expr, "Names"], Expression | None]
    grouped_by: Sequence[Expression] | None = None

    def rows(self, inside: str) -> "Names":
        return replace(self, keys=None, inside=inside, grouped_by=None)

    def subquery(self, node: exp.Expr) -> Expression | None:
        return self.nested(node, self)

    def find(self, path: Sequence[str], quoted: bool = False) -> Expression:
        if found := self.lookup(path):
            return found
        if len(path) > 1 and (scope := self._with_table(path[0])):
            raise unknown(".".join(path[1:]), (each.name for each in scope.of_table(path[0])), f" in '{path[0]}'")
        names = [f"{each.table}.{each.name}" if len(path) > 1 and each.table else each.name for each in self.fields]
        mistake = unknown(".".join(path), [*names, *self.earlier])
        if quoted and not mistake.suggestion:
            mistake.args = (f"{mistake}. Double quotes name a column; text takes single quotes: '{path[0]}'",)
        raise mistake

    def lookup(self, path: Sequence[str]) -> Expression | None:
        """`a.b` is the column `b` of the table `a`, the column of that name, or the field `b` of `a`."""
        for start in (1, 0):
            for end in range(len(path), start, -1):
                name = ".".join(path[start:end])
                found = self.pick(name, self.of_table(path[0])) if start else None
                if value := (found and found.value) if start else self._bare(name):
                    return reduce(field_of, path[end:], value)
        return self.outer.lookup(path) if self.outer else None

    def of_table(self, table: str) -> list[Field]:
        return [each for each in self.fields if each.table.casefold() == table.casefold()]

    def pick(self, name: str, fields: Iterable[Field]) -> Field | None:
        alike = [each for each in fields if each.name.casefold() == name.casefold()]
        if self.lenient:
            alike = [each for each in alike if each.value.type != EMPTY] or alike[:1]
        if len({each.table for each in alike}) == 1:
            spelling = find_column(name, [each.name for each in alike])
            alike = [each for each in alike if each.name == spelling]
        if len(alike) > 1:
            options = " or ".join(f"{each.table or '(unnamed)'}.{each.name}" for each in alike)
            raise UsageError(f"column '{name}' could be {options}; say which", name)
        return alike[0] if alike else None

    def _bare(self, name: str) -> Expression | None:
        is_alias = name.casefold() in map(str.casefold, self.earlier)
        alias = self.earlier[find_column(name, self.earlier)] if is_alias else None
        fields = [each for each in self.fields if not each.merged]
        if alias and self.grouped_by is not None:
            fields = [each for each in fields if each.value in self.grouped_by]
        return found.value if (found := self.pick(name, fields)) else alias

    def _with_table(self, table: str) -> "Names | None":
        if table.casefold() in map(str.casefold, self.tables):
            return self
        return self.outer.scope._with_table(table) if self.outer else None


def unknown(name: str, names: Iterable[str], where: str = "") -> UnknownColumn:
    known = list(dict.fromkeys(names))
    listed = ", ".join(known[:12]) + (", …" if len(known) > 12 else "")
    return UnknownColumn(f"unknown column '{name}'{where} (there are: {listed or 'none'})", name, known)


def distinct_names(names: Sequence[str]) -> list[str]:
    """
    >>> distinct_names(["a", "a", "a_1", "a"])
    ['a', 'a_2', 'a_1', 'a_3']
    """
    given: dict[str, None] = {}
    for name in names:
        new, number = name, 0
        while new in given or (number and new in names):
            number += 1
            new = f"{name}_{number}"
        given[new] = None
    return list(given)
