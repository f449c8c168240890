"""A column's lineage in words: flat lists, so that what is shared appears once."""

from collections.abc import Iterable, Iterator, Sequence

from toolz import concat, groupby

from pipecfg.bind.scope import Unknown
from pipecfg.bind.values import is_tabular
from pipecfg.check.outline import JobOutline
from pipecfg.errors import UsageError
from pipecfg.protocols import Sql
from pipecfg.spec.model import Config, StepSpec
from pipecfg.tables.columns import find_column
from pipecfg.tables.hidden import hidden_table
from pipecfg.tables.plan import Assumed
from pipecfg.tables.table import LazyTable, to_table
from pipecfg.views.graph.wording import Mask, one_line, typed
from pipecfg.views.lineage.links import Field, expression_of
from pipecfg.views.lineage.tracing import UNREAD, Origin, Tracer

Line = tuple[str, ...]


def lineage(config: Config, jobs: Sequence[JobOutline], target: str, mask: Mask) -> str:
    """`target` is JOB.COLUMN. Raises `UsageError` if there is no such column."""
    table, column = _find(jobs, target)
    tracer, field = Tracer(jobs, table, config.folder, mask), Field(table.plan, column)
    origins = tracer.origins(field)
    deciders: dict[Line, set[Origin]] = {}
    for plan, keys in tracer.deciders(field):
        if outline := tracer.step_of(plan):
            deciders.setdefault(_position(outline.step), set()).update(concat(map(tracer.origins, keys)))
    sections: dict[str, list[Line]] = {
        f"{target} is made from": [(text,) for text in _by_table(origins) or ["no column's values"]],
        "through": list(dict.fromkeys(_steps(tracer, field))),
        "These only decide which rows count": [
            (*position, "; ".join(_by_table(only))) for position, keys in deciders.items() if (only := keys - origins)
        ],
    }
    text = list(concat([title, *_aligned(lines, mask)] for title, lines in sections.items() if lines))
    if any(each.caveat == UNREAD for each in origins.union(*deciders.values())):
        text.append(f"({UNREAD}): its columns are not known before the run, so these are the ones that it may have.")
    return "\n".join(text)


def _find(jobs: Sequence[JobOutline], target: str) -> tuple[LazyTable, str]:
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
    table = hidden_table(result.step) if isinstance(result, Unknown) else to_table(result)
    table = table.narrowed([column])
    return table, find_column(column, table.columns)


def _steps(tracer: Tracer, target: Field) -> Iterator[Line]:
    """A step is many nodes, so only the columns that it names, or hands to another step, are shown."""
    way = tracer.way_to([target])
    handed_on = {part for each in way for part in tracer.made_from(each) if part.plan.origin is not each.plan.origin}
    read = groupby(lambda field: field.plan, way)
    inputs: dict[Field, dict[str, None]] = {}  # the columns, as they reached the step
    changed: set[Field] = set()
    named: set[Field] = set()
    for field in way:
        expression, inputs[field] = expression_of(field), {}
        if isinstance(expression, Assumed):
            inputs[field] = {field.name: None}
            continue
        for part in tracer.made_from(field):
            is_inner = part.plan.origin is field.plan.origin and part.plan.parents and part not in named
            inputs[field] |= inputs[part] if is_inner else {part.name: None}
            changed |= {field} if is_inner and part in changed else set()
        changed |= {field} if expression else set()
        if not (outline := tracer.step_of(field.plan)):
            continue
        step, name = outline.step, field.name
        if not field.plan.parents:
            yield *_position(step), ", ".join(sorted(each.name for each in read[field.plan]))
        elif expression and isinstance(outline.arguments.get(name), Sql) and name in step.arguments:
            named.add(field)
            yield *_position(step, name), f"{name} = {typed(step.arguments[name])}"
        elif field in changed and field in handed_on:
            yield *_position(step, name), f"{name} from {', '.join(inputs[field])}" if inputs[field] else name


def _position(step: StepSpec, argument: str = "") -> Line:
    line = step.lines.get(argument) or step.line
    return f"line {line}" if line else "", step.job, step.name


def _by_table(origins: Iterable[Origin]) -> list[str]:
    groups = groupby(lambda origin: (origin.table, origin.caveat), sorted(origins))
    return [
        f"{table}: {', '.join(each.column for each in group)}" + (f" ({caveat})" if caveat else "")
        for (table, caveat), group in groups.items()
    ]


def _aligned(lines: Sequence[Line], mask: Mask) -> list[str]:
    cells = [[one_line(mask(cell)) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
