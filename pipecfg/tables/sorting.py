"""A sort as users mean it: text that spells numbers or dates is ordered by its value."""

from collections.abc import Sequence
from dataclasses import replace

from pipecfg.tables.expr.by_value import for_ordering
from pipecfg.tables.expr.tree import Column
from pipecfg.tables.plan import Order, Plan, Select, Sort, spare_name


def sorted_by(plan: Plan, keys: Sequence[Order]) -> Plan:
    outputs, order = plan.kept(), []
    for key in keys:
        if not isinstance(value := for_ordering(plan.column(key.column)), Column):
            key = replace(key, column=spare_name(key.column, outputs))
            outputs[key.column] = value
        order.append(key)
    if len(outputs) == len(plan.columns):
        return Sort(plan, keys)
    return Select(Sort(Select(plan, outputs), order), plan.kept())
