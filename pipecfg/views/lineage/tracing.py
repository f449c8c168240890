"""Follows a column back through the plans of a checked pipeline. Each column of each node is visited once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from toolz import concat

from pipecfg.check.outline import JobOutline, StepOutline
from pipecfg.run.step_context import RunningStep
from pipecfg.tables.columns import EMPTY
from pipecfg.tables.expr.tree import Literal, depends_on_order
from pipecfg.tables.plan import Assumed, Distinct, Filter, Limit, Plan, Scan, UnknownRows, ancestry
from pipecfg.tables.table import LazyTable
from pipecfg.views.graph.places import Place, place_of
from pipecfg.views.graph.wording import Mask
from pipecfg.views.lineage.links import Field, deciding, expression_of, keys_of, made_from

UNREAD = "unread"


@dataclass(frozen=True, order=True)
class Origin:
    """Where the way back ends."""

    table: str
    column: str
    caveat: str = ""  # why it can be followed no further, unless it is a source


class Tracer:
    def __init__(self, jobs: Sequence[JobOutline], table: LazyTable, folder: Path, mask: Mask) -> None:
        self._folder, self._mask = folder, mask
        self._steps = {id(each.step): each for job in jobs for each in job.steps}
        self._written_before: dict[int, LazyTable] = {}  # by the step that reads it back from a file
        files: dict[Place | None, object] = {}
        for each in self._steps.values():
            assert each.strategy
            is_plain = each.arguments.keys() <= {"path", "format", "separator", "partition_by"}
            if isinstance(rows := files.get(self._place(each, each.strategy.traits.reads)), LazyTable) and is_plain:
                self._written_before[id(each.step)] = rows
            if place := self._place(each, each.strategy.traits.writes):
                files[place] = each.output if is_plain else None
        tables = ancestry([table, *self._written_before.values()], lambda each: each.parents)
        self._tables = {each.plan: each for each in tables}
        self._fields: dict[Field, Field] = {}
        self._origins: dict[Field, frozenset[Origin]] = {}

    def step_of(self, plan: Plan) -> StepOutline | None:
        step = (
            plan.by
            if isinstance(plan, UnknownRows)
            else plan.origin.spec
            if isinstance(plan.origin, RunningStep)
            else None
        )
        return self._steps.get(id(step))

    def way_to(self, fields: Iterable[Field]) -> list[Field]:
        """These and all that they are made from, sources first."""
        return list(ancestry(self._unique(fields), lambda field: self._unique(self.made_from(field))))

    def made_from(self, field: Field) -> list[Field]:
        plan, name = field
        if (written := self._written(plan)) is not None:
            spelled = [each for each in written.columns if each.casefold() == name.casefold()]
            if spelled or not written.open:
                return [Field(written.plan, each) for each in ([name] if name in spelled else spelled)]
            return [Field(root, name) for root in self._open_roots(written)]
        expression = expression_of(field)
        if isinstance(expression, Assumed):
            return [Field(root, name) for root in self._open_roots(self._tables.get(plan)) or _hidden_in(plan)]
        if isinstance(expression, Literal) and plan.parents[0].columns.get(name) == EMPTY:
            return [Field(plan.parents[0], name)]  # an untyped column looks all null, so what fills it looks constant
        if isinstance(expression, Literal) and expression.value is None:  # as a union pads a table, which may be open
            roots = self._open_roots(self._tables.get(plan.parents[0]))
            return [Field(root, name) for root in roots if self.step_of(root)]
        return made_from(field)

    def origins(self, field: Field) -> frozenset[Origin]:
        def waiting(each: Field) -> list[Field]:
            return [] if each in self._origins else self._unique(self.made_from(each))

        for each in ancestry(self._unique([field]), waiting):
            if each not in self._origins:
                parts = [self._origins[part] for part in self.made_from(each)]
                self._origins[each] = frozenset(concat(parts) if parts or each.plan.parents else [self._origin(each)])
        return self._origins[field]

    def deciders(self, field: Field) -> list[tuple[Plan, list[Field]]]:
        """The nodes that decide which rows count, each with the columns that it goes by."""
        plans = list(ancestry([field.plan], self._parents))
        keys = [each for plan in plans for each in deciding(plan, order_counts=False)]
        picked = [each for each in self.way_to([field, *keys]) if expression_of(each)]
        by_order = [each.plan for each in picked if (made := expression_of(each)) and depends_on_order(made)]
        by_order += [plan for plan in plans if isinstance(plan, Limit | Distinct)]
        by_order += [plan for plan in plans if isinstance(plan, Filter) and depends_on_order(plan.condition)]
        ordered = set(ancestry(by_order, self._parents))
        found = {plan: deciding(plan, order_counts=plan in ordered) for plan in plans}
        for each in picked:
            found[each.plan] += keys_of(each)
        return [(plan, fields) for plan, fields in found.items() if fields]

    def _origin(self, field: Field) -> Origin:
        outline = self.step_of(field.plan)
        if outline is None or outline.strategy is None:
            if isinstance(field.plan, UnknownRows):
                return Origin("the run's input", field.name)
            return Origin("rows in the config", field.name)
        if place := self._place(outline, outline.strategy.traits.reads):
            caveat = UNREAD if isinstance(field.plan, UnknownRows) else ""
            return Origin(" in ".join(filter(None, [place.name, place.within])), field.name, caveat)
        if isinstance(field.plan, Scan):
            return Origin(field.plan.source.label, field.name)
        step = outline.step
        caveat = "only the run can tell" if outline.strategy.standard else "your function hides"
        return Origin(step.name + (f" (line {step.line})" if step.line else ""), field.name, f"{caveat} the way")

    def _place(self, outline: StepOutline, parameter: str | None) -> Place | None:
        return place_of(outline, parameter, self._folder, self._mask)

    def _written(self, plan: Plan) -> LazyTable | None:
        return self._written_before.get(id(plan.by)) if isinstance(plan, UnknownRows) else None

    def _parents(self, plan: Plan) -> Sequence[Plan]:
        return plan.parents if (written := self._written(plan)) is None else [written.plan]

    def _open_roots(self, table: LazyTable | None) -> list[Plan]:
        tables = ancestry(
            [table] if table is not None and table.open else [], lambda each: [one for one in each.parents if one.open]
        )
        return [each.plan for each in tables if isinstance(each.plan, UnknownRows)]

    def _unique(self, fields: Iterable[Field]) -> list[Field]:
        """`ancestry` tells nodes apart by identity."""
        return [self._fields.setdefault(field, field) for field in fields]


def _hidden_in(plan: Plan) -> list[Plan]:
    return [each for each in ancestry([plan], lambda each: each.parents) if isinstance(each, UnknownRows)]
