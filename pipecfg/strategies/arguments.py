"""The kinds of argument that table strategies share."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Required, TypedDict

from pipecfg.column import Columns, find_column, parse_type
from pipecfg.errors import UsageError
from pipecfg.protocols import Sql, Validator
from pipecfg.tables.plan import Plan, ancestry, is_random
from pipecfg.tables.table import LazyTable


def _parse(sql: Sql) -> None:
    from pipecfg.sql.parse import parse  # only a pipeline with expressions pays for importing the parser

    with about(None, sql):
        if not sql.values and re.fullmatch(r"\d{4}-\d\d-\d\d|0\d+", text := str(sql)):
            raise UsageError(f"SQL would read {text} as a number", text)
        parse(sql)


Formula = Annotated[Sql, Validator(_parse)]
TypeName = Annotated[str, Validator(parse_type)]
Names = str | list[str]
Keys = str | list[str | dict[str, str]] | dict[str, str]


def is_column(name: str, columns: Columns) -> bool:
    return name in columns or name.casefold() in map(str.casefold, columns)


def listed(names: Names | None, columns: Columns) -> Sequence[str]:
    """Return the names: one, a list, or `a, b`, unless a column is really called that."""
    if isinstance(names, str):
        return [names] if is_column(names, columns) else [name.strip() for name in names.split(",")]
    return names or []


def find_columns(names: Names | None, columns: Columns) -> list[str]:
    return list(dict.fromkeys(find_column(name, columns) for name in listed(names, columns)))


def resolve_keys(mapping: dict[str, Any], plan: Plan) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in mapping.items():
        if (column := find_column(name, plan.columns)) in found:
            raise UsageError(f"column '{column}' is named twice", name)
        found[column] = value
    return found


def find_pairs(keys: Keys | None, left: Columns, right: Columns) -> list[tuple[str, str]]:
    """Return pairs of columns: names that two tables share, or `{left: right}` where they differ."""
    entries = [keys] if isinstance(keys, dict) else listed(keys, left) if isinstance(keys, str) else keys or []
    pairs = (pair for entry in entries for pair in (entry.items() if isinstance(entry, dict) else [(entry, entry)]))
    return [(find_column(ours, left), find_column(theirs, right)) for ours, theirs in pairs]


@contextmanager
def about(argument: str | None, formula: Sql | None = None) -> Iterator[None]:
    """Put any error of the block at that argument's line."""
    try:
        yield
    except UsageError as error:
        error.argument = error.argument or argument
        error.formula = error.formula if formula is None or formula.values else str(formula)
        raise


def computed_once(table: LazyTable) -> LazyTable:
    """Have the rows held if the step's SQL is random, so that everything that uses them gets the same."""
    before = {parent.plan for parent in table.parents}
    own = ancestry([table.plan], lambda plan: (parent for parent in plan.parents if parent not in before))
    if any(map(is_random, own)):
        table.schedule(keep=None)
    return table


ChartKind = Literal["line", "bar", "scatter", "hist"]


class ChartSpec(TypedDict, total=False):
    kind: ChartKind | None
    x: str | None
    y: Names | None
    color: str | None
    title: str
    stacked: bool
    horizontal: bool | None
    x_label: str | None
    y_label: str | None
    x_format: str | None
    y_format: str | None


Charts = ChartSpec | list[ChartSpec]


class SheetSpec(TypedDict, total=False):
    table: Required[LazyTable]
    title: str
    formats: dict[str, str]
    totals: Names
    chart: Charts
    subtotals: str
    highlight: dict[str, Formula]
    shared: bool
