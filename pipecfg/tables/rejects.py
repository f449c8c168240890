"""Bad rows that are set aside, where a step has the option `rejects`."""

from collections.abc import Sequence

from pipecfg.protocols import StrategyContext, Table
from pipecfg.tables.actions import Count
from pipecfg.tables.columns import TEXT, common_type
from pipecfg.tables.expr.coercion import cast
from pipecfg.tables.expr.tree import Literal
from pipecfg.tables.plan import Plan, Select
from pipecfg.tables.table import LazyTable, to_table
from pipecfg.tables.unions import stacked

ERROR = "_error"


def set_aside(step: StrategyContext, bad: LazyTable, good: LazyTable) -> LazyTable:
    rejects, rejected = step.rejects, list[int]()
    assert rejects
    rejects.add(step, bad)
    Count(bad, rejected.append).defer()
    Count(good, lambda kept: rejects.count(step, bad, rejected[-1], kept)).defer()
    return good


def all_rejects(tables: Sequence[Table]) -> LazyTable:
    """Return the rejects of several steps as one table. A column whose type differs between the steps is text."""

    def build(*plans: Plan) -> Plan:
        kinds = [(name, dtype) for plan in plans for name, dtype in plan.columns.items()]
        first = dict(reversed(kinds))
        mixed = {name for name, dtype in kinds if common_type(first[name], dtype) is None}
        rows = stacked(
            [Select(p, p.kept() | {n: cast(p.column(n), TEXT) for n in mixed & {*p.columns}}) for p in plans]
        )
        error = rows.column(ERROR) if ERROR in rows.columns else Literal(TEXT, None)
        return Select(rows, rows.kept(name for name in rows.columns if name != ERROR) | {ERROR: error})

    first, *others = list(map(to_table, tables)) or [to_table([])]
    return first.then(build, *others)
