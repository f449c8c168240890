"""Traces a column back through the plans of a checked pipeline, and lists the sources and steps behind it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from toolz import concat, groupby

from pipecfg.bind.pipeline import BoundJob, BoundStep, CompiledPipeline
from pipecfg.bind.scope import Unknown
from pipecfg.bind.values import is_tabular
from pipecfg.column import EMPTY, find_column
from pipecfg.errors import UsageError
from pipecfg.expressions import tree
from pipecfg.expressions.tree import Literal, depends_on_order
from pipecfg.protocols import Sql
from pipecfg.run.state import RunningStep
from pipecfg.spec.model import StepSpec
from pipecfg.tables.plan import (
    Aggregate,
    Assumed,
    Distinct,
    Explode,
    Filter,
    Join,
    Limit,
    Plan,
    Query,
    RangeJoin,
    Scan,
    Select,
    Sort,
    UnknownRows,
    ancestry,
)
from pipecfg.tables.table import LazyTable, to_table
from pipecfg.text import aligned
from pipecfg.views.graph import Dataset, datasets_of
from pipecfg.views.labels import Mask, as_written, one_line

UNREAD = "unread"


class PlanColumn(NamedTuple):
    """A column of one plan node."""

    plan: Plan
    name: str


@dataclass(frozen=True, order=True)
class SourceColumn:
    """A column at which tracing ends."""

    table: str
    column: str
    caveat: str = ""  # why it can be followed no further, unless it is a source


class Tracer:
    """Finds what columns are made from. Each column of each node is visited once."""

    def __init__(self, jobs: Sequence[BoundJob], table: LazyTable, file: str, mask: Mask) -> None:
        self.file, self._mask = file, mask
        self._steps = {step.spec.id: step for job in jobs for step in job.steps}
        self._written_before: dict[str, LazyTable] = {}  # by the step that reads it back from a file
        files: dict[tuple[Dataset, ...], object] = {}
        for step in self._steps.values():
            is_plain = step.arguments.keys() <= {"path", "format", "separator", "partition_by"}
            if isinstance(rows := files.get(self._datasets(step, written=False)), LazyTable) and is_plain:
                self._written_before[step.spec.id] = rows
            if datasets := self._datasets(step, written=True):
                files[datasets] = step.output if is_plain else None
        tables = ancestry([table, *self._written_before.values()], lambda table: table.parents)
        self._tables = {table.plan: table for table in tables}
        self._interned: dict[PlanColumn, PlanColumn] = {}
        self._sources: dict[PlanColumn, frozenset[SourceColumn]] = {}

    def step_of(self, plan: Plan) -> BoundStep | None:
        step = (
            plan.by
            if isinstance(plan, UnknownRows)
            else plan.origin.spec
            if isinstance(plan.origin, RunningStep)
            else None
        )
        return self._steps.get(step.id) if step else None

    def ancestors(self, columns: Iterable[PlanColumn]) -> list[PlanColumn]:
        """Return these columns and all that they are computed from, sources first."""
        return list(ancestry(self._intern(columns), lambda column: self._intern(self.inputs_of(column))))

    def inputs_of(self, column: PlanColumn) -> list[PlanColumn]:
        """Return the columns that this one is computed from, following it through files that the run writes."""
        plan, name = column
        if (written := self._written(plan)) is not None:
            matching = [column for column in written.columns if column.casefold() == name.casefold()]
            if matching or not written.open:
                return [PlanColumn(written.plan, column) for column in ([name] if name in matching else matching)]
            return [PlanColumn(root, name) for root in self._open_roots(written)]
        expression = expression_of(column)
        if isinstance(expression, Assumed):
            return [
                PlanColumn(root, name) for root in self._open_roots(self._tables.get(plan)) or _unknown_sources(plan)
            ]
        if isinstance(expression, Literal) and plan.parents[0].columns.get(name) == EMPTY:
            # An untyped column looks all null, so what fills it looks constant.
            return [PlanColumn(plan.parents[0], name)]
        if isinstance(expression, Literal) and expression.value is None:  # as a union pads a table, which may be open
            roots = self._open_roots(self._tables.get(plan.parents[0]))
            return [PlanColumn(root, name) for root in roots if self.step_of(root)]
        return _direct_inputs(column)

    def sources_of(self, column: PlanColumn) -> frozenset[SourceColumn]:
        """Return the source columns that this one is computed from."""

        def untraced(each: PlanColumn) -> list[PlanColumn]:
            return [] if each in self._sources else self._intern(self.inputs_of(each))

        for ancestor in ancestry(self._intern([column]), untraced):
            if ancestor not in self._sources:
                parts = [self._sources[part] for part in self.inputs_of(ancestor)]
                self._sources[ancestor] = frozenset(
                    concat(parts) if parts or ancestor.plan.parents else [self._source(ancestor)]
                )
        return self._sources[column]

    def row_selectors(self, column: PlanColumn) -> list[tuple[Plan, list[PlanColumn]]]:
        """Return the nodes that decide which rows count, each with the columns that it uses for that."""
        plans = list(ancestry([column.plan], self._parents))
        keys = [key for plan in plans for key in _node_keys(plan, include_order=False)]
        computed = [source for source in self.ancestors([column, *keys]) if expression_of(source)]
        by_order = [
            source.plan for source in computed if (expression := expression_of(source)) and depends_on_order(expression)
        ]
        by_order += [plan for plan in plans if isinstance(plan, Limit | Distinct)]
        by_order += [plan for plan in plans if isinstance(plan, Filter) and depends_on_order(plan.condition)]
        ordered = set(ancestry(by_order, self._parents))
        found = {plan: _node_keys(plan, include_order=plan in ordered) for plan in plans}
        for source in computed:
            found[source.plan] += _column_keys(source)
        return [(plan, columns) for plan, columns in found.items() if columns]

    def _source(self, column: PlanColumn) -> SourceColumn:
        bound = self.step_of(column.plan)
        if bound is None:
            if isinstance(column.plan, UnknownRows):
                return SourceColumn("the run's input", column.name)
            return SourceColumn("rows in the config", column.name)
        if datasets := self._datasets(bound, written=False):
            caveat = UNREAD if isinstance(column.plan, UnknownRows) else ""
            places = (
                ", ".join(dataset.name for dataset in group) + (f" in {database}" if database else "")
                for database, group in groupby(lambda dataset: dataset.database, datasets).items()
            )
            return SourceColumn(", ".join(places), column.name, caveat)
        if isinstance(column.plan, Scan):
            return SourceColumn(column.plan.source.label, column.name)
        step = bound.spec
        caveat = "only the run can tell" if bound.strategy.traits.declared else "your function hides"
        return SourceColumn(step.name + (f" (line {step.line})" if step.line else ""), column.name, f"{caveat} the way")

    def _datasets(self, bound: BoundStep, *, written: bool) -> tuple[Dataset, ...]:
        return () if bound.strategy.runs_config else tuple(datasets_of(bound, self._mask, written=written))

    def _written(self, plan: Plan) -> LazyTable | None:
        return self._written_before.get(plan.by.id) if isinstance(plan, UnknownRows) and plan.by else None

    def _parents(self, plan: Plan) -> Sequence[Plan]:
        return plan.parents if (written := self._written(plan)) is None else [written.plan]

    def _open_roots(self, table: LazyTable | None) -> list[Plan]:
        tables = ancestry(
            [table] if table is not None and table.open else [],
            lambda child: [one for one in child.parents if one.open],
        )
        return [table.plan for table in tables if isinstance(table.plan, UnknownRows)]

    def _intern(self, columns: Iterable[PlanColumn]) -> list[PlanColumn]:
        """Return one shared object for each column, since `ancestry` compares by identity."""
        return [self._interned.setdefault(column, column) for column in columns]


def _unknown_sources(plan: Plan) -> list[Plan]:
    return [node for node in ancestry([plan], lambda child: child.parents) if isinstance(node, UnknownRows)]


def expression_of(column: PlanColumn) -> tree.Expression | None:
    """Return the expression that computes the column, or None if the node passes it on unchanged."""
    expression = column.plan.outputs.get(column.name) if isinstance(column.plan, Select | Aggregate) else None
    return None if isinstance(expression, tree.Column) and expression.name == column.name else expression


def _direct_inputs(column: PlanColumn) -> list[PlanColumn]:
    """Return the columns of the node's parents that this column is computed from."""
    if isinstance(column.plan, Query):
        return [PlanColumn(column.plan.tables[table], name) for table, name in column.plan.sources[column.name]]
    expression = expression_of(column)
    if expression is None:
        parents = column.plan.parents
        return [PlanColumn(parent, column.name) for parent in parents if column.name in parent.columns]
    return _columns_in(column.plan.parents[0], ancestry([expression], _operands))


def _column_keys(column: PlanColumn) -> list[PlanColumn]:
    """Return the columns that pick rows for this column alone: a window's keys, or an aggregate's FILTER."""
    if (expression := expression_of(column)) is None:
        return []
    values = _direct_inputs(column)
    return [used for used in _columns_in(column.plan.parents[0], tree.walk(expression)) if used not in values]


def _node_keys(plan: Plan, *, include_order: bool) -> list[PlanColumn]:
    """Return the columns by which a node filters, joins or groups rows."""
    match plan:
        case Filter():
            return _columns_in(plan.parent, tree.walk(plan.condition))
        case Aggregate(keys=names) | Distinct(keys=names) | Explode(lists=names):
            return [PlanColumn(plan.parent, name) for name in names]
        case Sort() if include_order:
            return [PlanColumn(plan.parent, key.column) for key in plan.keys]
        case Join():
            pairs = [*plan.keys, *([plan.asof] if plan.asof else [])]
            return [PlanColumn(*side) for pair in pairs for side in zip(plan.parents, pair, strict=True)]
        case RangeJoin():
            return [PlanColumn(*side) for test in plan.tests for side in zip(plan.parents, test[::2], strict=True)]
        case Query():
            return [PlanColumn(plan.tables[table], name) for table, name in plan.selectors]
    return []


def _operands(expression: tree.Expression) -> tuple[tree.Expression, ...]:
    match expression:
        case tree.Window(function=function, order=order):
            return function.arguments or tuple(key.expression for key in order if isinstance(function, tree.Call))
        case tree.AggregateCall(arguments=arguments):
            return arguments
    return tree.children(expression)


def _columns_in(plan: Plan, parts: Iterable[tree.Expression]) -> list[PlanColumn]:
    return list(dict.fromkeys(PlanColumn(plan, part.name) for part in parts if isinstance(part, tree.Column)))


Line = tuple[str, ...]


def render_lineage(pipeline: CompiledPipeline, target: str, mask: Mask) -> str:
    """Return the lineage of `target`, which is JOB.COLUMN. Raise `UsageError` if there is no such column."""
    jobs = pipeline.all_jobs
    table, column = _find_target(jobs, target)
    tracer, field = Tracer(jobs, table, pipeline.config.document.file, mask), PlanColumn(table.plan, column)
    sources = tracer.sources_of(field)
    selectors: dict[tuple[Line, str], set[SourceColumn]] = {}
    for plan, keys in tracer.row_selectors(field):
        if bound := tracer.step_of(plan):
            used = set(concat(map(tracer.sources_of, keys)))
            # A list that is turned into rows gives them their values, and picks none.
            used -= sources if isinstance(plan, Explode) else set()
            selectors.setdefault((_position(bound.spec, tracer.file), _condition(bound)), set()).update(used)
    sections: dict[str, list[Line]] = {
        f"{target} is made from": [(text,) for text in _by_table(sources) or ["no column's values"]],
        "through": list(dict.fromkeys(_step_lines(tracer, field))),
        "These only decide which rows count": [
            (*position, "; ".join(_by_table(used)), condition)
            for (position, condition), used in selectors.items()
            if used
        ],
    }
    text = list(concat([title, *_indented_table(lines, mask)] for title, lines in sections.items() if lines))
    if any(source.caveat == UNREAD for source in sources.union(*selectors.values())):
        text.append(f"({UNREAD}): its columns are not known before the run, so these are the ones that it may have.")
    return "\n".join(text)


def _find_target(jobs: Sequence[BoundJob], target: str) -> tuple[LazyTable, str]:
    results = {name: value for job in jobs for name, value in job.stores.items()}
    name = max((job for job in results if target.startswith(f"{job}.")), key=len, default=None)
    if name is None and (target in results or "." not in target):
        raise UsageError(f"'{target}' is not JOB.COLUMN (the jobs are: {', '.join(results)})")
    if name is None:
        name = target.partition(".")[0]
        raise UsageError(f"there is no job '{name}' (there are: {', '.join(results)})", name, results)
    result, column = results[name], target[len(name) + 1 :]
    if not isinstance(result, Unknown) and not is_tabular(result):
        raise UsageError(f"the result of '{name}' is not a table, so it has no columns")
    table = to_table(result.as_table() if isinstance(result, Unknown) else result)
    table = table.select([column])
    return table, find_column(column, table.columns)


def _step_lines(tracer: Tracer, target: PlanColumn) -> Iterator[Line]:
    """Yield a line for each step that changes the column.

    A step is many nodes, so only the columns that it names or passes to another step are shown.
    """
    ancestors = tracer.ancestors([target])
    passed_on = {
        part
        for ancestor in ancestors
        for part in tracer.inputs_of(ancestor)
        if part.plan.origin is not ancestor.plan.origin
    }
    by_plan = groupby(lambda column: column.plan, ancestors)
    inputs: dict[PlanColumn, dict[str, None]] = {}  # the columns, as they reached the step
    changed: set[PlanColumn] = set()
    named: set[PlanColumn] = set()
    for column in ancestors:
        expression, inputs[column] = expression_of(column), {}
        if isinstance(expression, Assumed):
            inputs[column] = {column.name: None}
            continue
        for part in tracer.inputs_of(column):
            is_inner = part.plan.origin is column.plan.origin and part.plan.parents and part not in named
            inputs[column] |= inputs[part] if is_inner else {part.name: None}
            changed |= {column} if is_inner and part in changed else set()
        changed |= {column} if expression or isinstance(column.plan, Query) else set()
        if not (bound := tracer.step_of(column.plan)):
            continue
        step, name = bound.spec, column.name
        if not column.plan.parents:
            yield *_position(step, tracer.file), ", ".join(sorted(output.name for output in by_plan[column.plan]))
        elif expression and isinstance(bound.arguments.get(name), Sql) and name in step.arguments:
            named.add(column)
            yield *_position(step, tracer.file, name), f"{name} = {as_written(step.arguments[name])}"
        elif column in changed and column in passed_on:
            yield (
                *_position(step, tracer.file, name),
                f"{name} from {', '.join(inputs[column])}" if inputs[column] else name,
            )


def _condition(step: BoundStep) -> str:
    """Return a filter's condition as the config has it, or nothing for any other step."""
    where = step.spec.arguments.get("where", step.spec.shorthand) if "where" in step.arguments else None
    return f"where {as_written(where)}" if where else ""


def _position(step: StepSpec, top: str, argument: str = "") -> Line:
    line = step.lines.get(argument) or step.line
    place = f"line {line}" if step.file == top else f"{os.path.relpath(step.file, os.path.dirname(top) or '.')}:{line}"
    return place if line else "", step.job, step.name


def _by_table(sources: Iterable[SourceColumn]) -> list[str]:
    groups = groupby(lambda source: (source.table, source.caveat), sorted(sources))
    return [
        f"{table}: {', '.join(source.column for source in group)}" + (f" ({caveat})" if caveat else "")
        for (table, caveat), group in groups.items()
    ]


def _indented_table(lines: Sequence[Line], mask: Mask) -> list[str]:
    return [f"  {line}" for line in aligned([[one_line(mask(cell)) for cell in line] for line in lines])]
