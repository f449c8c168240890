"""Columns of different types brought to one, and tables put one below the other."""

from collections.abc import Iterable, Sequence

import polars as pl

from pipecfg.errors import TypeMistake
from pipecfg.tables.columns import EMPTY, common_type, type_name
from pipecfg.tables.plan import Plan, Select, Union
from pipecfg.tables.sql.tree import Call, Expression, Literal


def widen(expression: Expression, dtype: pl.DataType) -> Expression:
    """A cast that the user did not ask for, so it fails rather than round an integer that a float cannot hold."""
    if expression.type == dtype:
        return expression
    return Call(dtype, "widen" if expression.type.is_integer() and dtype.is_float() else "cast", (expression,))


def shared_type(columns: Iterable[tuple[str, pl.DataType]], cure: str) -> pl.DataType:
    shared: pl.DataType = EMPTY
    first = ""
    for name, dtype in columns:
        if (both := common_type(shared, dtype)) is None:
            types = type_name(shared), type_name(dtype)
            clash = f"is {types[0]} in one table and" if name == first else f"is {types[0]} but '{name}' is"
            raise TypeMistake(f"'{first}' {clash} {types[1]}{' in the other' * (name == first)}; {cure}", first)
        first, shared = name if shared == EMPTY else first, both
    return shared


def stacked(plans: Sequence[Plan]) -> Plan:
    """By column name, with nulls where a table lacks one."""
    names: dict[str, str] = {}  # by their folded form
    renamed = []
    for plan in plans:
        folded = [name.casefold() for name in plan.columns]
        taken = set(names.values())
        loose = (name for name in plan.columns if name not in taken and folded.count(name.casefold()) == 1)
        spelling = {name: names.get(name.casefold(), name) for name in loose}
        renamed.append({spelling.get(name, name): column for name, column in plan.kept().items()})
        names = {name.casefold(): name for name in renamed[-1]} | names
    order = dict.fromkeys(name for columns in renamed for name in columns)
    types = {
        name: shared_type(((name, each[name].type) for each in renamed if name in each), "cast one of them")
        for name in order
    }
    first, *others = (
        Select(plan, {name: widen(own[name], t) if name in own else Literal(t, None) for name, t in types.items()})
        for plan, own in zip(plans, renamed, strict=True)
    )
    return Union(first, others) if others else first
