"""Resolves the column names in an expression, and decides whether its result stays a decimal.

A literal such as `0.1` is a decimal, so that arithmetic with it is exact, but it makes no decimal column.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import polars as pl
from sqlglot import exp

from pipecfg.column import EMPTY, FLOAT, Columns, find_column
from pipecfg.errors import UsageError
from pipecfg.expressions.coercion import cast, describe, describe_types, search_word
from pipecfg.expressions.literals import Parameter, literal
from pipecfg.expressions.tree import AggregateCall, Call, Column, Expression, Literal, NoOverload, Window


@dataclass(frozen=True)
class Scope:
    """The names that an expression can use.

    With `keys`, the expression has one value for each group. `inside` names the enclosing aggregate or window.
    """

    columns: Columns
    keys: tuple[str, ...] | None = None
    aliases: Mapping[str, Expression] = field(default_factory=dict)
    inside: str | None = None
    keeps_decimals: bool = False  # as in a query, which decides on floats only at its end
    # By the id of each node that has been bound: the node, which keeps that id taken, and its value or error.
    bound: dict[int, tuple[exp.Expr, Expression | UsageError]] = field(default_factory=dict, init=False, compare=False)

    def for_aggregate(self, name: str) -> "Scope":
        """Return the scope for an aggregate's arguments, if one can stand here."""
        if self.keys is None and self.inside:
            raise UsageError(f"{name} cannot stand inside {self.inside}; work it out in an earlier step", name)
        if self.keys is None:
            hint = "use it in an aggregate step, or add `over ()` to get its value on every row"
            raise UsageError(f"{name} makes one value from many rows; {hint}", name)
        return self.for_arguments(name)

    def for_window(self, name: str) -> "Scope":
        if self.inside:
            raise UsageError(f"a window cannot stand inside {self.inside}; derive it as a column first", name)
        return replace(self, inside=name)

    def for_arguments(self, inside: str) -> "Scope":
        """Return the scope for the arguments of the aggregate `inside`."""
        return replace(self, keys=None, aliases={}, inside=inside)

    def subquery(self, node: exp.Expr) -> Expression | None:
        """Bind the node if it is a subquery or a comparison with one, else return None. Only a query has those."""
        return None

    def find(self, path: Sequence[str], quoted: bool = False) -> Expression:
        """Resolve a dotted name: `a.b` is the column of that name, or else the field `b` of `a`."""
        if len(path) == 1 and self.keys is None and path[0] in self.columns:  # without a look at every column
            return self._resolve_column(path[0])
        if len(path) == 1 and self.keys is not None and path[0] in self.aliases:
            return self.aliases[path[0]]
        known = {name.casefold() for name in (*self.columns, *self.aliases)}
        length = next((n for n in range(len(path), 0, -1) if ".".join(path[:n]).casefold() in known), len(path))
        name = ".".join(path[:length])
        try:
            found = self._resolve_column(name)
        except UsageError as error:
            if name.casefold() in known or not quoted:
                raise
            hint = f"Double quotes name a column; text takes single quotes: '{name}'"
            error.reword(f"{error}{'' if error.suggestion else '.'} {hint}")
            raise
        for part in path[length:]:
            found = struct_field(found, part)
        return found

    def _resolve_column(self, name: str) -> Expression:
        if self.keys is None:
            name = find_column(name, self.columns)
            return Column(self.columns[name], name)
        usable = dict.fromkeys([*self.keys, *self.aliases])
        is_usable = name.casefold() in map(str.casefold, usable)
        found = find_column(name, usable if is_usable else {**self.columns, **usable})
        if found in self.aliases:
            return self.aliases[found]
        if found not in self.keys:
            message = f"'{name}' has many values in a group; add it to `by`, or use an aggregate such as max({name})"
            raise UsageError(message, name)
        return Column(self.columns[found], found)


def struct_field(record: Expression, name: str) -> Expression:
    """Return the expression for a field of a record column."""
    if record.type == EMPTY:
        return record
    if not isinstance(record.type, pl.Struct):
        raise NoOverload(f"only a record has a field '{name}', but {describe_types(record)}", search_word(record))
    fields = pl.Schema(record.type.to_schema())
    if name.casefold() not in map(str.casefold, fields):
        raise UsageError(f"{describe(record)} has no field '{name}' (there are: {', '.join(fields)})", name, fields)
    name = find_column(name, fields)
    return Call(fields[name], "field", (record, literal(name)))


def float_unless_asked(expression: Expression, node: exp.Expr, aliases: Iterable[Expression]) -> Expression:
    """Cast a decimal result to float, unless a decimal column, a decimal value or a cast in `node` has made it one."""
    target = with_floats(expression.type)
    if target == expression.type or any(target_type.is_type("decimal") for target_type in node.find_all(exp.DataType)):
        return expression
    known, seen, waiting = {id(alias) for alias in aliases}, set(), [expression]
    while waiting:
        if id(part := waiting.pop()) in seen or with_floats(part.type) == part.type:
            continue
        seen.add(id(part))
        is_huge = isinstance(part, Literal) and getattr(part.type, "scale", 1) == 0 and abs(part.value or 0) >= 2**63  # type: ignore[arg-type]
        if isinstance(part, Column | Parameter) or id(part) in known or is_huge:
            return expression
        if isinstance(part, Window):
            waiting.append(part.function)
        elif isinstance(part, Call | AggregateCall):
            waiting += part.arguments
    return cast(expression, target)


def with_floats(dtype: pl.DataType) -> pl.DataType:
    if isinstance(dtype, pl.List):
        return pl.List(with_floats(dtype.inner))  # type: ignore[arg-type]
    if isinstance(dtype, pl.Struct):
        return pl.Struct({name: with_floats(field) for name, field in pl.Schema(dtype.to_schema()).items()})
    return FLOAT if dtype.is_decimal() else dtype
