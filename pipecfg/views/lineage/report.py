"""Format a column's lineage as flat lists, so that shared parts appear once."""

import os
from collections.abc import Iterable, Iterator, Sequence

from toolz import concat, groupby

from pipecfg.bind.pipeline import BoundJob, CompiledPipeline
from pipecfg.bind.scope import Unknown
from pipecfg.bind.values import is_tabular
from pipecfg.errors import UsageError
from pipecfg.protocols import Sql
from pipecfg.spec.model import StepSpec
from pipecfg.tables.columns import find_column
from pipecfg.tables.plan import Assumed, Query
from pipecfg.tables.table import LazyTable, to_table
from pipecfg.text import aligned
from pipecfg.views.labels import Mask, as_written, one_line
from pipecfg.views.lineage.tracer import UNREAD, PlanColumn, SourceColumn, Tracer, expression_of

Line = tuple[str, ...]


def render_lineage(pipeline: CompiledPipeline, target: str, mask: Mask) -> str:
    """Return the lineage of `target`, which is JOB.COLUMN. Raise `UsageError` if there is no such column."""
    jobs = pipeline.all_jobs
    table, column = _find_target(jobs, target)
    tracer, field = Tracer(jobs, table, pipeline.config.document.file, mask), PlanColumn(table.plan, column)
    sources = tracer.sources_of(field)
    selectors: dict[Line, set[SourceColumn]] = {}
    for plan, keys in tracer.row_selectors(field):
        if bound := tracer.step_of(plan):
            selectors.setdefault(_position(bound.spec, tracer.file), set()).update(concat(map(tracer.sources_of, keys)))
    sections: dict[str, list[Line]] = {
        f"{target} is made from": [(text,) for text in _by_table(sources) or ["no column's values"]],
        "through": list(dict.fromkeys(_step_lines(tracer, field))),
        "These only decide which rows count": [
            (*position, "; ".join(_by_table(only))) for position, keys in selectors.items() if (only := keys - sources)
        ],
    }
    text = list(concat([title, *_indented_table(lines, mask)] for title, lines in sections.items() if lines))
    if any(each.caveat == UNREAD for each in sources.union(*selectors.values())):
        text.append(f"({UNREAD}): its columns are not known before the run, so these are the ones that it may have.")
    return "\n".join(text)


def _find_target(jobs: Sequence[BoundJob], target: str) -> tuple[LazyTable, str]:
    results = {name: value for job in jobs for name, value in job.stores.items()}
    name = max((each for each in results if target.startswith(f"{each}.")), key=len, default=None)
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
        part for each in ancestors for part in tracer.inputs_of(each) if part.plan.origin is not each.plan.origin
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
            yield *_position(step, tracer.file), ", ".join(sorted(each.name for each in by_plan[column.plan]))
        elif expression and isinstance(bound.arguments.get(name), Sql) and name in step.arguments:
            named.add(column)
            yield *_position(step, tracer.file, name), f"{name} = {as_written(step.arguments[name])}"
        elif column in changed and column in passed_on:
            yield (
                *_position(step, tracer.file, name),
                f"{name} from {', '.join(inputs[column])}" if inputs[column] else name,
            )


def _position(step: StepSpec, top: str, argument: str = "") -> Line:
    line = step.lines.get(argument) or step.line
    place = f"line {line}" if step.file == top else f"{os.path.relpath(step.file, os.path.dirname(top) or '.')}:{line}"
    return place if line else "", step.job, step.name


def _by_table(sources: Iterable[SourceColumn]) -> list[str]:
    groups = groupby(lambda source: (source.table, source.caveat), sorted(sources))
    return [
        f"{table}: {', '.join(each.column for each in group)}" + (f" ({caveat})" if caveat else "")
        for (table, caveat), group in groups.items()
    ]


def _indented_table(lines: Sequence[Line], mask: Mask) -> list[str]:
    return [f"  {line}" for line in aligned([[one_line(mask(cell)) for cell in line] for line in lines])]
