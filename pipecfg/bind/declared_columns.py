"""The output columns that a function declares. `check` relies on them, so the run holds the function to them."""

from collections.abc import Callable, Iterable, Mapping

from pipecfg.bind.coerce import describe_value
from pipecfg.bind.values import as_table, is_tabular
from pipecfg.errors import DataError, UsageError
from pipecfg.protocols import Function, Table

Declared = Mapping[str, str | None]


def parse_declared(columns: Iterable[str] | Mapping[str, str]) -> Declared:
    if not isinstance(columns, Mapping):
        return dict.fromkeys([columns] if isinstance(columns, str) else columns)
    from pipecfg.tables.columns import parse_type, type_name

    try:
        return {name: type_name(parse_type(kind)) for name, kind in columns.items()}
    except UsageError as error:
        raise ValueError(str(error)) from None


def columns(*names: str | Mapping[str, str], **types: str) -> Callable[[Function], Function]:
    """Declare the table that a function returns, by its columns' names or by names with types.

    The steps after it are checked against them, and the run holds the function to them.
    """

    def declare(function: Function) -> Function:
        parts = [parse_declared(each) for each in (*names, types) if each]
        function.declared_columns = {name: kind for part in parts for name, kind in part.items()}  # type: ignore[attr-defined]
        return function

    return declare


def as_declared(output: object, columns: Declared) -> Table:
    """Return the output as a table, or raise if its columns are not the declared ones."""
    if not is_tabular(output):
        raise DataError(f"it declares columns, but returned {describe_value(output)}")
    table = as_table(output)
    found = table.type_names()
    if not table.open and found.keys() != columns.keys():
        raise DataError(f"it declares the columns {', '.join(columns)}, but returned {', '.join(found)}")
    for name, kind in found.items():
        if columns[name] not in (None, kind) and kind != "empty":
            raise DataError(f"it declares '{name}' as {columns[name]}, but returned {kind}")
    return table
