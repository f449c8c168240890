"""`pipecfg trace`: counts the rows after each step, in the passes that the run makes anyway."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import polars as pl

from pipecfg.bind.values import as_table, is_tabular
from pipecfg.errors import ConfigError, PipelineError, UnknownColumn, UsageError
from pipecfg.expressions.functions import aggregate_by_name, count_rows
from pipecfg.preview.rehearsal import Rehearsal
from pipecfg.preview.report import Block, Grid, Heading, Report, Row, cell, is_number, masked, plain_rows
from pipecfg.protocols import Sql, Table
from pipecfg.run.events import Event, summarize
from pipecfg.run.state import RunningStep, StepCall
from pipecfg.security.redaction import Secrets
from pipecfg.spec.model import Config, StepSpec
from pipecfg.tables.actions import PendingAction, QueryResult
from pipecfg.tables.combining import LazyStack
from pipecfg.tables.plan import Aggregate, Filter, Plan, Select, Sort
from pipecfg.tables.printing import grid
from pipecfg.tables.table import LazyTable, to_table
from pipecfg.text import counting, truncate
from pipecfg.views.labels import WIDTH, as_written, format_entry, one_line

# The first of these that a step has stands beside its name.
_MAIN_ARGUMENTS = ("path", "table", "model", "url", "query", "sql", "by", "value")


@dataclass(frozen=True)
class TracedStep:
    """A step with the rows of its output, in all items of a loop. `rows` is None if that is no table."""

    job: str
    step: str
    line: int | None
    rows: int | None
    matching: int | None  # None without a condition, or where the rows lack its columns
    note: str
    label: str  # the step in a few words
    change: int | None  # in the number of rows, if it works on those of the step before it


@dataclass(repr=False)
class Trace(Report):
    """Each step that ran, in order. With a line, `rows` has the first of those after that step that match."""

    steps: list[TracedStep]
    where: str | None = None
    shown: TracedStep | None = None  # the step at the line
    rows: list[Row] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    value: object = None  # that step's output, if it is no table

    def __iter__(self) -> Iterator[TracedStep]:
        return iter(self.steps)

    def data(self) -> object:
        if self.shown:
            return self.rows if self.columns or self.value is None else self.value
        names = ("job", "step", "line", "rows", *["matching"] * bool(self.where), "note")
        return [{name: getattr(step, name) for name in names} for step in self.steps]

    def blocks(self) -> Iterator[Block]:
        if self.shown:
            yield from self._rows_after(self.shown)
            return
        rows = [
            [
                step.job * (before is None or before.job != step.job),
                str(step.line or ""),
                step.label,
                _count(step.rows),
                f"{step.change:+,}" if step.change else "",
                _count(step.matching),
                step.note,
            ]
            for before, step in zip([None, *self.steps], self.steps, strict=False)
        ]
        header = ["job", "line", "step", "rows", "change", "matching", ""]
        yield Grid(header, rows, (1, 3, 4, 5)).without_blank_columns() if rows else "No step ran."
        if self.where and not any(step.matching for step in self.steps):
            yield f"No step has a row with {self.where}."

    def _rows_after(self, step: TracedStep) -> Iterator[Block]:
        title = f"After line {step.line} ({step.label})"
        if step.rows is None:
            yield Heading(f"{title}: {step.note or summarize(self.value)}")
            return
        total = step.rows if step.matching is None else step.matching
        count = counting(step.rows, "row") + f", {total:,} with {self.where}" * (step.matching is not None)
        yield Heading(f"{title}: {count}" + f"; the first {len(self.rows):,}" * (len(self.rows) < total))
        if self.columns:
            yield _RowGrid.of(self.columns, self.rows)


class _RowGrid(Grid):
    """A table's rows. In a terminal they look as those of a run, whose columns go on below if they do not fit."""

    @classmethod
    def of(cls, names: list[str], rows: list[Row]) -> Grid:
        numbers = [place for place, name in enumerate(names) if any(is_number(row[name]) for row in rows)]
        return cls(names, [[cell(row[name]) for name in names] for row in rows], numbers)

    def as_text(self) -> str:
        columns = []
        for place, name in enumerate(self.header):
            cells = [row[place] for row in self.rows]
            width = max(map(len, [name, *cells])) * (place in self.numbers)
            columns.append(pl.Series(name.rjust(width), [text.rjust(width) for text in cells], pl.String))
        return grid(pl.DataFrame(columns))


def _count(number: int | None) -> str:
    return "" if number is None else f"{number:,}"


class _Keep(PendingAction):
    """Keeps a small table's rows for the trace."""

    rows: pl.DataFrame | None = None

    def complete(self, result: QueryResult) -> None:
        self.rows = result.frame


@dataclass
class _Call:
    """What one call of a step has given. A count is a number, or what will have it once the pending work is done."""

    rows: int | _Keep | None = None
    matching: int | _Keep | None = None
    shown: _Keep | None = None
    value: object = None
    is_skipped: bool = False
    takes_previous: bool = False
    counted: Plan | None = None  # a plan with as many rows, so that the next step may share the count


class Tracer:
    """Listens to a run, and adds a count of each step's rows to its pending work."""

    def __init__(self, config: Config, where: str | None, line: int | None, limit: int | None) -> None:
        self._config, self._where, self._limit = config, where, limit
        self.step = None if line is None else step_at(config, line)
        self._calls: dict[str, tuple[StepSpec, dict[tuple[int, ...], _Call]]] = {}
        self._skipped: set[str] = set()
        self._problems: dict[str, UsageError | None] = {}  # with the condition, by step
        self._order: list[str] = []
        if where is not None:
            from pipecfg.sql.parse import parse

            try:
                parse(Sql((where,)))
            except UsageError as error:
                raise self._fault(error) from None

    def before_step(self, event: Event) -> None:
        self._calls.setdefault(event.spec.id, (event.spec, {}))

    def on_skip(self, event: Event) -> None:
        self._calls.setdefault(event.spec.id, (event.spec, {}))
        self._skipped.add(event.spec.id)

    def after_step(self, event: Event) -> None:
        if (call := event.call) is None:
            return
        spec, binding, self._order = event.spec, call.step.binding, call.run.job_order
        found = _Call(is_skipped=spec.id in self._skipped)
        found.takes_previous = bool(binding and binding.strategy.input and binding.input is None and spec.index)
        found.takes_previous |= found.is_skipped and bool(spec.index)
        self._skipped.discard(spec.id)
        with RunningStep(call):
            is_shown = bool(self.step and spec.id == self.step.id)
            if isinstance(event.raw, Table) and event.raw.known_rows is not None and not (self._where or is_shown):
                found.rows = event.raw.known_rows
            elif (table := _table_of(event.raw, call)) is not None:
                self._count(table, found, call, is_shown)
            elif is_shown:
                found.value = event.raw
        self._calls[spec.id][1][call.path] = found  # in the place of an attempt that failed

    def _count(self, table: LazyTable, found: _Call, call: StepCall, is_shown: bool) -> None:
        earlier = self._calls.get(f"{call.spec.id.rpartition('/')[0]}/{call.spec.index - 1}")
        before = earlier[1].get(call.path) if earlier else None
        found.counted = _same_rows_as(table.plan) if table.known_rows is None else None
        if table.known_rows is not None:
            found.rows = table.known_rows
        elif before and before.counted is found.counted:
            found.rows = before.rows
        else:
            found.rows = _kept(table.then(lambda plan: Aggregate(plan, (), {"rows": count_rows()})))
        if self._where is not None and table.open and table.known_rows == 0:
            found.matching = 0
        elif self._where is not None:
            try:
                found.matching = _kept(table.then(partial(self._matching, count=True)))
                table, self._problems[call.spec.id] = table.then(self._matching), None
            except UsageError as error:
                self._problems[call.spec.id] = error
        found.shown = _kept(table.first(self._limit) if self._limit else table) if is_shown else None

    def _matching(self, plan: Plan, *, count: bool = False) -> Plan:
        from pipecfg.sql.bind import bind_condition

        condition = bind_condition(Sql((str(self._where),)), plan.columns)
        if not count:
            return Filter(plan, condition)
        flags = Select(plan, {"matches": condition})
        return Aggregate(flags, (), {"rows": aggregate_by_name("count_if", flags.column("matches"))})

    def _fault(self, error: UsageError) -> ConfigError:
        return ConfigError([self._config.document.fault(None, f"--where: {error}")])

    def result(self, rehearsal: Rehearsal, secrets: Secrets, failed: StepSpec | None = None) -> Trace:
        """Return the trace so far. Raise if the condition suits no step, or not the one whose rows are shown."""
        problems = [self._problems.get(self.step.id)] if self.step else list(self._problems.values())
        if problems and all(problems) and not failed:
            errors = sorted(
                filter(None, problems), key=lambda error: (isinstance(error, UnknownColumn), not error.suggestion)
            )
            raise self._fault(UsageError(secrets.mask(str(errors[0]))))
        places = {job: place for place, job in enumerate(self._order)}
        ran = sorted(self._calls.values(), key=lambda entry: places.get(entry[0].job, len(places)))
        steps: dict[str, TracedStep] = {}
        for spec, calls in ran:
            before = next(reversed(steps.values()), None)
            step = self._summed(spec, list(calls.values()), before, secrets, spec is failed)
            # A step after the failure may have been planned, but its rows were not computed.
            if not (failed and failed.id in steps and (step.rows is None or spec.job == failed.job)):
                steps[spec.id] = step
        trace = Trace(list(steps.values()), self._where and secrets.mask(self._where), left_out=rehearsal.left_out)
        trace.functions, trace.notes = list(rehearsal.functions), list(rehearsal.notes)
        if self.step:
            spec, calls = self._calls.get(self.step.id, (self.step, {}))
            trace.shown = steps.get(spec.id) or self._summed(spec, [], None, secrets, False)
            self._show([call for _, call in sorted(calls.items())], trace, secrets)
        return trace

    def _show(self, calls: list[_Call], trace: Trace, secrets: Secrets) -> None:
        frames = [call.shown.rows for call in calls if call.shown and call.shown.rows is not None]
        trace.columns = masked(list(dict.fromkeys(name for frame in frames for name in frame.columns)), secrets)
        rows = [row for frame in frames for row in plain_rows(frame, secrets)][: self._limit]
        trace.rows = [dict.fromkeys(trace.columns) | row for row in rows]
        trace.value = masked(calls[-1].value, secrets) if calls else None

    def _summed(
        self, spec: StepSpec, calls: list[_Call], before: TracedStep | None, secrets: Secrets, has_failed: bool
    ) -> TracedStep:
        rows, matching = (_total([getattr(call, name) for call in calls]) for name in ("rows", "matching"))
        before = before if before and before.job == spec.job and any(call.takes_previous for call in calls) else None
        skipped, notes = sum(call.is_skipped for call in calls), list[str]()
        if has_failed:
            rows, matching, notes = None, None, ["the run fails here"]
        elif not calls or skipped == len(calls):
            is_skipped = calls or spec.id in self._skipped
            notes.append("skipped" if is_skipped else "the run stops here" if spec.name == "stop" else "gave nothing")
        elif len(calls) > 1:
            notes.append(counting(len(calls) - skipped, "time"))
        elif "foreach" in spec.options:
            notes.append("for all items")
        if before and before.matching is not None and rows is not None:
            notes.append(_fate(before.matching, matching, self._problems.get(spec.id)))
        change = None if rows is None or before is None or before.rows is None else rows - before.rows
        note, label = (
            secrets.mask("; ".join(filter(None, notes))),
            truncate(one_line(secrets.mask(_label(spec))), WIDTH),
        )
        return TracedStep(spec.job, spec.name, spec.line, rows, matching, note, label, change)


def _table_of(output: object, call: StepCall) -> LazyTable | None:
    """Return a step's output as a table, if it is one or can be taken for one."""
    value = [output] if call.one_record and isinstance(output, dict) else output
    try:
        if not is_tabular(value) or (isinstance(value, LazyStack) and not value.fits()):
            return None
        table = to_table(as_table(value))
        table.plan  # noqa: B018 - which converts a function's pandas table
        return table
    except PipelineError:  # the run needs no table of it
        return None


def _same_rows_as(plan: Plan) -> Plan:
    """Return the earliest plan that is sure to have as many rows."""
    while isinstance(plan, Select | Sort):
        plan = plan.parent
    return plan


def _kept(table: LazyTable) -> _Keep:
    (action := _Keep(table)).defer()
    return action


def _total(counts: list[int | _Keep | None]) -> int | None:
    known = [count for count in counts if isinstance(count, int)]
    known += [count.rows.item() or 0 for count in counts if isinstance(count, _Keep) and count.rows is not None]
    return sum(known) if known else None


def _fate(before: int, after: int | None, problem: UsageError | None) -> str:
    """Say what a step has done to the rows that match.

    >>> _fate(2, 0, None), _fate(5, 3, None), _fate(1, 4, None)
    ('2 matching rows went here', '2 of 5 matching rows went here', '1 matching row multiplied into 4 here')
    """
    if after is None:
        is_gone = isinstance(problem, UnknownColumn)
        return (
            "" if not (before and problem) else f"'{problem.near}' ends here" if is_gone else "the condition ends here"
        )
    if after < before:
        return f"{f'{before - after:,} of ' * bool(after)}{counting(before, 'matching row')} went here"
    if after > before:
        grown = f"{counting(before, 'matching row')} multiplied into {after:,} here"
        return grown if before else f"{counting(after, 'matching row')} came here"
    return ""


def _label(spec: StepSpec) -> str:
    """Return a step's name with its shorthand, or with the argument that says most."""
    if spec.shorthand is not None:
        return f"{spec.name} {as_written(spec.shorthand)}"
    if name := next((name for name in _MAIN_ARGUMENTS if name in spec.arguments), None):
        return f"{spec.name} {'by ' * (name == 'by')}{as_written(spec.arguments[name])}"
    return f"{spec.name} {', '.join(format_entry(*entry) for entry in spec.arguments.items())}"


def step_at(config: Config, line: int) -> StepSpec:
    """Return the last step of a job that starts at or above a line; at the job's own line, its last step."""
    for job in filter(None, [*config.jobs, config.finally_]):
        is_in_job = job.file == config.document.file and (job.line or 0) <= line <= (job.last_line or job.line or 0)
        if is_in_job and job.steps:
            return ([step for step in job.steps if (step.line or 0) <= line] or job.steps)[-1]
    raise ConfigError(config.faults or [config.document.fault(None, f"no step of the pipeline is at line {line}")])
