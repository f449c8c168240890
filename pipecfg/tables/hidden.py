"""While a config is being checked: the table that a user's function will give."""

from collections.abc import Mapping

from pipecfg.spec.model import StepSpec
from pipecfg.tables.columns import EMPTY, parse_type
from pipecfg.tables.plan import UnknownRows
from pipecfg.tables.table import LazyTable


def hidden_table(by: StepSpec | None, declared: Mapping[str, str | None] | None = None) -> LazyTable:
    """Unless its columns are declared, it has every column that is asked for."""
    columns = {name: EMPTY if kind is None else parse_type(kind) for name, kind in (declared or {}).items()}
    plan = UnknownRows(by, columns)
    table = LazyTable(lambda: plan)
    table.open, table.certain = declared is None, declared is not None and None not in declared.values()
    return table
