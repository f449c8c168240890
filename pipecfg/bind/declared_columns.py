"""The output columns that a function declares. `check` relies on them, so the run holds the function to them."""

from collections.abc import Iterable, Mapping

from pipecfg.bind.coerce import describe_value
from pipecfg.bind.values import as_table, is_tabular
from pipecfg.errors import DataError, UsageError
from pipecfg.protocols import Table

Declared = Mapping[str, str | None]


def parse_declared(columns: Iterable[str] | Mapping[str, str]) -> Declared:
    if not isinstance(columns, Mapping):
        return dict.fromkeys([columns] if isinstance(columns, str) else columns)
    from pipecfg.tables.columns import parse_type, type_name

    try:
        return {name: type_name(parse_type(kind)) for name, kind in columns.items()}
    except UsageError as error:
        raise ValueError(str(error)) from None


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
