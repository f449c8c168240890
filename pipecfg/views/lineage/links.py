"""What each kind of plan node does with its parents' columns."""

from collections.abc import Iterable
from typing import NamedTuple

from pipecfg.tables import plan as nodes
from pipecfg.tables.expr import tree
from pipecfg.tables.plan import Plan, ancestry


class Field(NamedTuple):
    """A column at one point of a plan."""

    plan: Plan
    name: str


def expression_of(field: Field) -> tree.Expression | None:
    """None if the node hands the column on as it is."""
    expression = field.plan.outputs.get(field.name) if isinstance(field.plan, nodes.Select | nodes.Aggregate) else None
    return None if isinstance(expression, tree.Column) and expression.name == field.name else expression


def made_from(field: Field) -> list[Field]:
    expression = expression_of(field)
    if expression is None:
        parents = field.plan.parents
        return [Field(parent, field.name) for parent in parents if field.name in parent.columns]
    return _fields(field.plan.parents[0], ancestry([expression], _operands))


def keys_of(field: Field) -> list[Field]:
    """What picks the rows for this column alone: a window's partition and order, an aggregate's FILTER."""
    if (expression := expression_of(field)) is None:
        return []
    values = made_from(field)
    return [each for each in _fields(field.plan.parents[0], tree.walk(expression)) if each not in values]


def deciding(plan: Plan, *, order_counts: bool) -> list[Field]:
    """The columns by which a node picks, pairs or groups rows."""
    match plan:
        case nodes.Filter():
            return _fields(plan.parent, tree.walk(plan.condition))
        case nodes.Aggregate(keys=names) | nodes.Distinct(keys=names) | nodes.Explode(lists=names):
            return [Field(plan.parent, name) for name in names]
        case nodes.Sort() if order_counts:
            return [Field(plan.parent, key.column) for key in plan.keys]
        case nodes.Join():
            pairs = [*plan.keys, *([plan.asof] if plan.asof else [])]
            return [Field(*side) for pair in pairs for side in zip(plan.parents, pair, strict=True)]
    return []


def _operands(expression: tree.Expression) -> tuple[tree.Expression, ...]:
    match expression:
        case tree.Window(function=function, order=order):
            return function.arguments or tuple(key.expression for key in order if isinstance(function, tree.Call))
        case tree.Aggregate(arguments=arguments):
            return arguments
    return tree.children(expression)


def _fields(plan: Plan, parts: Iterable[tree.Expression]) -> list[Field]:
    return list(dict.fromkeys(Field(plan, part.name) for part in parts if isinstance(part, tree.Column)))
