"""Columns of different types brought to one, and tables put one below the other."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import polars as pl

from pipecfg.errors import ColumnTypeError
from pipecfg.tables.columns import EMPTY, common_type, type_name
from pipecfg.tables.expr.tree import Call, Expression, Literal
from pipecfg.tables.plan import Plan, Select, Union
from pipecfg.tables.table import LazyTable


def widen(expression: Expression, dtype: pl.DataType) -> Expression:
    """Cast to a common type. The user did not ask for it, so it fails rather than round a number."""
    return expression if expression.type == dtype else Call(dtype, "widen", (expression,))


def shared_type(columns: Iterable[tuple[str, pl.DataType]], advice: str) -> pl.DataType:
    shared: pl.DataType = EMPTY
    first = ""
    for name, dtype in columns:
        if (both := common_type(shared, dtype)) is None:
            types = type_name(shared), type_name(dtype)
            clash = f"is {types[0]} in one table and" if name == first else f"is {types[0]} but '{name}' is"
            raise ColumnTypeError(f"'{first}' {clash} {types[1]}{' in the other' * (name == first)}; {advice}", first)
        first, shared = name if shared == EMPTY else first, both
    return shared


def _by_folded_name(names: Collection[str]) -> dict[str, str]:
    """Map casefolded names to names, without those that differ only in case and so must be spelled exactly."""
    spellings = Counter(map(str.casefold, names))
    return {name.casefold(): name for name in names if spellings[name.casefold()] == 1}


def stacked(plans: Sequence[Plan]) -> Plan:
    """Return the union of the plans by column name, with nulls where a table lacks one."""
    order: dict[str, None] = {}
    renamed = []
    for plan in plans:
        known = _by_folded_name(order)
        spelling = {name: known.get(folded, name) for folded, name in _by_folded_name(plan.columns).items()}
        renamed.append({spelling.get(name, name): column for name, column in plan.kept().items()})
        order |= dict.fromkeys(renamed[-1])
    types = {
        name: shared_type(((name, each[name].type) for each in renamed if name in each), "cast one of them")
        for name in order
    }
    first, *others = (
        Select(plan, {name: widen(own[name], t) if name in own else Literal(t, None) for name, t in types.items()})
        for plan, own in zip(plans, renamed, strict=True)
    )
    return Union(first, others) if others else first


def stack(tables: Sequence[Any]) -> LazyTable:
    unknown = all(each.open for each in tables) or any(each.open and not each.types_known for each in tables)
    first: LazyTable = tables[0]
    return first.then(lambda *plans: stacked(plans), *tables[1:]).closed(unless=unknown)
