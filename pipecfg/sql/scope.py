"""What the names in an expression mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import polars as pl
from sqlglot import exp

from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.tables.columns import EMPTY, Columns, find_column, type_name
from pipecfg.tables.expr.coercion import name_of, word_in
from pipecfg.tables.expr.literals import literal
from pipecfg.tables.expr.tree import Call, Column, Expression


@dataclass(frozen=True)
class Scope:
    """With `keys`, the expression has a value for each group. `inside` names the aggregate or window around it."""

    columns: Columns
    keys: tuple[str, ...] | None = None
    earlier: Mapping[str, Expression] = field(default_factory=dict)
    inside: str | None = None

    def rows(self, inside: str) -> "Scope":
        """The scope of an aggregate's arguments."""
        return replace(self, keys=None, earlier={}, inside=inside)

    def subquery(self, node: exp.Expr) -> Expression | None:
        """The node's value, if it is a subquery or a test against one. Only a query has those."""
        return None

    def find(self, path: Sequence[str], quoted: bool = False) -> Expression:
        """`a.b` is the column of that name, or else the field `b` of `a`."""
        if len(path) == 1 and self.keys is None and path[0] in self.columns:  # without a look at every column
            return self._named(path[0])
        known = {name.casefold() for name in (*self.columns, *self.earlier)}
        length = next((n for n in range(len(path), 0, -1) if ".".join(path[:n]).casefold() in known), len(path))
        name = ".".join(path[:length])
        try:
            found = self._named(name)
        except UsageError as mistake:
            if name.casefold() in known or not quoted:
                raise
            hint = f"Double quotes name a column; text takes single quotes: '{name}'"
            mistake.args = (f"{mistake}{'' if mistake.suggestion else '.'} {hint}",)
            raise
        for part in path[length:]:
            found = field_of(found, part)
        return found

    def _named(self, name: str) -> Expression:
        if self.keys is None:
            name = find_column(name, self.columns)
            return Column(self.columns[name], name)
        usable = dict.fromkeys([*self.keys, *self.earlier])
        is_usable = name.casefold() in map(str.casefold, usable)
        found = find_column(name, usable if is_usable else {**self.columns, **usable})
        if found in self.earlier:
            return self.earlier[found]
        if found not in self.keys:
            message = f"'{name}' has many values in a group; add it to `by`, or use an aggregate such as max({name})"
            raise UsageError(message, name)
        return Column(self.columns[found], found)


def field_of(record: Expression, name: str) -> Expression:
    if record.type == EMPTY:
        return record
    if not isinstance(record.type, pl.Struct):
        told = f"{name_of(record)} is {type_name(record.type)}"
        raise ColumnTypeError(f"only a record has a field '{name}', but {told}", word_in(record))
    fields = pl.Schema(record.type.to_schema())
    if name.casefold() not in map(str.casefold, fields):
        raise UsageError(f"{name_of(record)} has no field '{name}' (there are: {', '.join(fields)})", name, fields)
    name = find_column(name, fields)
    return Call(fields[name], "field", (record, literal(name)))
