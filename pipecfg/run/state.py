"""What changes as a config runs: the `Run`, one `StepCall` in it, and the `RunningStep` that a strategy sees."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from enum import IntEnum
from functools import partial
from itertools import dropwhile, pairwise, takewhile
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from pipecfg.bind.pipeline import BoundJob, BoundStep, CompiledPipeline
from pipecfg.bind.registry import Registry, Substitute
from pipecfg.bind.scope import Environment, Names, Unknown
from pipecfg.bind.signature import Strategy
from pipecfg.bind.tracebacks import user_frames
from pipecfg.bind.user_modules import UserModules
from pipecfg.bind.values import View, as_table, is_tabular
from pipecfg.errors import DataError, PipelineError, StepError, UsageError
from pipecfg.protocols import (
    EngineSettings,
    Increment,
    NothingNew,
    Rejects,
    Sql,
    Stop,
    StrategyContext,
    Table,
    UnknownUntilRun,
    Value,
    current_step,
    deadline,
)
from pipecfg.run.events import Event, Listeners, PlanEvent, summarize
from pipecfg.run.resources import Factory, Resources
from pipecfg.run.step_views import StepLog, StoreView
from pipecfg.run.store import Store
from pipecfg.run.threads import Limit, in_parallel
from pipecfg.security.redaction import Secrets
from pipecfg.spec.model import Config, StepSpec
from pipecfg.spec.templates import Template
from pipecfg.storage.locations import Location
from pipecfg.tables.pending import DryWork, PassCache, PendingWork


class Journal(Protocol):
    """Records what takes effect in a run that can be resumed, and answers from the records of earlier attempts."""

    stopped_by: str | None  # the job that has ended the run early
    called_again: set[str]  # the jobs that have repeated a call of an earlier attempt

    def attach(self, run: "Run", pipeline: CompiledPipeline, outer: "StepCall | None" = None) -> None:
        """Start to follow a run, or a config that the `outer` call runs as a step."""

    def for_item(self, loop: "StepCall", place: int) -> "Journal":
        """Return the journal for one item of a loop."""

    def for_finally(self) -> "Journal | None":
        """Return one that knows only of the writes that are tried again from now on, if any may be."""

    def key_of(self, call: "StepCall") -> str:
        """Return the name of a call, which is the same in each attempt at the run."""

    def around(self, context: "RunningStep", invoke: Callable[[], object]) -> object:
        """Call a step that may have effects, unless it has been called with success before."""

    def note_read(self, call: "StepCall", location: Location, output: object) -> None:
        """Record the version of an input."""

    def standing_error(self, context: "RunningStep", *, in_flow: bool = False, skips: bool = False) -> str | None:
        """Return why a step failed in an earlier attempt, if later calls have built on that."""

    def note_outcome(self, call: "StepCall", error: str | None, next: str | None = None) -> None:
        """Record whether a step has failed, and where a flow goes on."""


class LoadSettings(NamedTuple):
    """The settings of `incremental`."""

    column: str | None  # None for new files
    start: object = None
    overlap: timedelta | float | None = None
    new_source: str | None = None
    appends_rewritten: bool = False  # a file that has been written over holds new rows


class Loads(Protocol):
    """Gives each target of a run's incremental steps what it lacks, and moves its marks."""

    @property
    def is_within_target(self) -> bool:
        """Whether all that runs now counts as one target, as a nested config does."""

    def dependencies(self) -> Mapping[str, set[str]]:
        """Return, for each job, the jobs that the marks need to have run before it, if they stand before it."""

    def run_step(self, action: "Action", call: "StepCall") -> object:
        """Run a step or a job with its options, unless there is nothing new for it."""

    def run_job(self, call: "StepCall") -> object:
        """Run a job's steps, for one item if it is a loop."""

    def next_batch(self, action: "Action", call: "StepCall", settings: LoadSettings) -> Table:
        """Return the rows of an incremental step that its targets lack."""

    def around(self, context: "RunningStep", invoke: Callable[[], object]) -> object:
        """Call a step that may have effects. If it is a target, move its marks."""

    def note_skip(self, call: "StepCall") -> None:
        """Note that `when` has skipped a step or a job."""

    def finish(self, *, stopped: bool) -> None:
        """Move the marks that have waited for all jobs to end."""


class Cache(PassCache, Protocol):
    """Keeps the results of steps, and of passes over the data, for later runs."""

    def around(self, action: "Action", call: "StepCall", wanted: bool) -> Any:
        """Run a step through the cache if that is `wanted`, and else keep its tables out of the cache."""


@dataclass(eq=False, repr=False)
class Host:
    """What the calling program adds to a config. A config that runs as a step gets the same."""

    strategies: dict[str, Strategy] = field(default_factory=dict)
    resources: dict[str, Factory] = field(default_factory=dict)
    secrets: Secrets = field(default_factory=Secrets)
    engine: EngineSettings | None = None  # it overrules the config
    substitute: Substitute | None = None  # see `Registry`
    run_pipeline: Callable[..., object] | None = None  # checks or runs another config as a step
    new_cache: Callable[["Run"], Cache | None] | None = None  # None if no cache may be used
    keeps_state: bool = True  # whether runs may move marks and be resumed
    parallel: int | None = None  # it overrules the config, as does `keep_going`
    keep_going: bool | None = None
    run_load: Callable[..., None] | None = None  # carries out a config that runs as a step and has incremental steps
    moves_marks: bool = True  # if not, a load goes by its marks, and leaves them and the state folder as they are
    load_config: Callable[[str], Config] | None = None  # gives a config that runs as a step, if not its file's
    cache_tables: bool = False  # whether the cache also covers steps that do not ask for it


@dataclass(eq=False, repr=False)
class Run:
    """One run of a config. A loop's item, or a job beside others, gets a copy with its own `store` and the like."""

    config: Config
    host: Host
    modules: UserModules
    registry: Registry
    environment: Environment
    resources: Resources
    listeners: Listeners = field(default_factory=Listeners)
    pending: PendingWork = field(default_factory=PendingWork)
    store: Store = field(default_factory=Store)
    limit: Limit = field(default_factory=Limit)  # which a config that runs as a step shares
    keeps_going: bool = False  # a failure stops only the jobs that depend on it
    shared: dict[object, Any] = field(default_factory=dict)  # see `StrategyContext.shared`
    left_out: Mapping[str, str] = field(default_factory=dict)  # the results of jobs that were not selected
    unseen_writes: Mapping[str, BoundStep] = field(default_factory=dict)  # by job: a last step whose output nobody sees
    job_order: list[str] = field(default_factory=list)  # of all jobs, selected or not
    journal: Journal | None = None  # if the run can be resumed
    loads: Loads | None = None  # if the run moves marks
    started: datetime = field(default_factory=partial(datetime.now, UTC))
    outer_job: str | None = None  # the top config's job that this run is a step of
    path: tuple[str, ...] = ()  # the calls that it is within
    files: tuple[Path, ...] = ()  # its config, after those that it is a step of
    steps: Callable[[], Iterable[BoundStep]] = tuple  # gives all of them in order, those of unselected jobs too

    @property
    def cache(self) -> Cache | None:
        """The run's cache, which is opened at first use; None if it may use none."""
        if "cache" not in self.shared:
            self.shared.setdefault("cache", self.host.new_cache(self) if self.host.new_cache else None)
        cache: Cache | None = self.shared["cache"]
        return cache


class Reachability(IntEnum):
    """How sure the checker is that a step runs and has to succeed."""

    CERTAIN = 0
    MAY_FAIL = 1  # its failure is provided for
    MAY_NOT_RUN = 2
    WILL_NOT_RUN = 3


@dataclass(slots=True, eq=False, repr=False)
class StepCall:
    """One call of a step or a job, as it passes through the wrappers of its options."""

    run: Run
    step: BoundStep
    previous: object
    names: Mapping[str, object] = field(default_factory=dict)  # for `${}`, such as `item`
    rejects: Rejects | None = None
    attempt: int = 1
    one_record: bool = False  # within a job that has `per: record`
    cached: bool = False  # within a job whose steps are cached one by one
    reachability: Reachability = Reachability.CERTAIN
    path: tuple[int, ...] = ()  # tells the calls of one step apart: by item, by record, and by a flow's visit
    muted: bool = False  # within a job that runs only for its result
    increment: Increment | None = None
    number: int = 0  # a call that starts later has a higher one

    def __post_init__(self) -> None:
        self.number = self.number or self.run.store.next_number()

    @property
    def spec(self) -> StepSpec:
        return self.step.spec

    @property
    def scope(self) -> Names:
        run = self.run
        return run.environment.scope(run.store.results, run.resources, previous=self.previous, **self.names)

    def of(self, step: BoundStep, previous: object) -> "StepCall":
        """Return the call of one of this job's steps."""
        inherited = self.names, self.rejects, self.attempt, self.one_record, self.cached, self.reachability
        return StepCall(self.run, step, previous, *inherited, self.path, self.muted)

    def doubted(self, reachability: Reachability) -> "StepCall":
        """Return the call as one that is no surer than this to run and succeed."""
        return replace(self, reachability=max(self.reachability, reachability))


Action = Callable[[StepCall], Any]


def call_outside_steps(run: Run, name: str, job: str, line: int | None = None, previous: object = None) -> StepCall:
    """Return a call for work of the run itself, so that its errors have a place."""
    return StepCall(run, BoundStep(StepSpec(name, job, line, line)), previous)


class RunningStep(StrategyContext):
    """A step's view of its run. Within `with`, this is the current step, and any error becomes its failure."""

    def __init__(self, call: StepCall) -> None:
        run, spec = call.run, call.step.spec
        self.run, self.bound, self.spec, self.number = run, call.step, spec, call.number
        self.call, self.increment, self.receipt = call, call.increment, None
        self.attempt, self.rejects, self._names = call.attempt, call.rejects, call.names
        self.job, self.step, self.folder, self.started = spec.job, spec.name, run.config.folder, run.started
        self.pending, self.checking = run.pending, isinstance(run.pending, DryWork)
        self.input: object = None
        self.arguments: Mapping[str, object] = {}
        self.hint = ""  # added to the message if the step fails

    def __enter__(self) -> Self:
        self._token = current_step.set(self)
        return self

    def __exit__(self, _kind: object, cause: BaseException | None, _traceback: object) -> None:
        current_step.reset(self._token)
        is_failure = isinstance(cause, Exception | SystemExit) and not self.checking
        if cause and is_failure and not isinstance(cause, StepError | Stop | NothingNew | UnknownUntilRun):
            error = self.failure(cause)
            self.pending.flush()  # the steps before it still take effect, and an earlier failure comes first
            raise error

    @property
    def environment(self) -> View:
        return View(self.run.environment)

    @property
    def store(self) -> View:
        jobs = self.run.job_order if self.run.left_out else []
        earlier = jobs[: jobs.index(self.job)] if self.job in jobs else []
        left_out = {name: job for name, job in self.run.left_out.items() if job in earlier}
        return StoreView(self.run.store.results, left_out, self.job)

    @property
    def log(self) -> "logging.LoggerAdapter[Any]":
        return StepLog(self)

    @property
    def resources(self) -> View:
        return View(self.run.resources)

    def mask(self, text: str) -> str:
        return self.run.environment.secrets.mask(text)

    def add_secret(self, text: str) -> None:
        self.run.environment.secrets.add(text)

    def table(self, name: str) -> Table:
        store = self.run.store
        kind, values = ("result", store.results) if store.find(name) else ("environment value", self.run.environment)
        alike = [name] if name in values else [known for known in values if known.casefold() == name.casefold()]
        if len(alike) != 1:
            raise UsageError(f"there is no stored table '{name}'", name, [*store.results, *values, "input"])
        if isinstance(result := values[found := alike[0]], Unknown):
            return result.as_table()
        if not is_tabular(result):
            raise UsageError(f"the {kind} '{found}' is not a table", name)
        return as_table(result)

    def shared(self, factory: Callable[[], Value]) -> Value:
        shared: dict[object, Value] = self.run.shared
        return shared[factory] if factory in shared else shared.setdefault(factory, factory())

    def run_pipeline(self, path: Path, environment: Mapping[str, object], input: object) -> object:
        assert self.run.host.run_pipeline
        return self.run.host.run_pipeline(self, path, environment, input)

    def map(self, function: Callable[[StrategyContext, Any], Value], items: Iterable[Any]) -> list[Value]:
        def run_item(item: object) -> Value:
            context = copy(self)
            context.pending = self.pending.fork()
            with context:
                output = function(context, item)
                context.pending.flush()
            return output

        self.pending.flush()
        return in_parallel(run_item, items, self.run.limit.size or 1, self.run.limit)

    def later_outputs(self) -> set[str]:
        earlier, later = set[str](), set[str]()
        found = earlier
        for step in self.run.steps():
            if step is self.bound:
                found = later
            elif step.binding and step.strategy.writes:
                # The checker may not have come to the step yet.
                locations = step.locations or step.binding.foresee_locations(self.run.environment.scope({}), self)
                found |= {
                    location.identity
                    for location in locations
                    if location.writes and location.known and location.kind == "path"
                }
        return later - earlier

    def next_calls(self) -> Iterator[tuple[Callable[..., Any], Callable[[Any], Any]]]:
        if any(
            hasattr(listener, "after_step") and not hasattr(listener, "reads_no_rows")
            for listener in self.run.listeners
        ):
            return
        steps = [step for step in self.run.steps() if step.spec.job == self.job]
        for before, step in dropwhile(lambda pair: pair[0] is not self.bound, pairwise(steps)):
            has_options = {*before.options, *step.options} - {"description"}
            if has_options or not step.binding or step.binding.input is not None:
                return
            yield step.strategy.function, partial(self._call_ahead, step)

    def only_written_to(self) -> list[Location]:
        if (write := self.run.unseen_writes.get(self.job)) is None or self.call.muted or deadline.get() < inf:
            return []
        *_, before, _ = (step for step in self.run.steps() if step.spec.job == self.job)
        return write.locations if before is self.bound and any(self.next_calls()) else []

    def _call_ahead(self, step: BoundStep, input: object) -> Any:
        assert step.binding
        arguments = step.binding.resolve_arguments(self.call.of(step, Unknown()).scope, self)
        return step.strategy.call(input, arguments, self)

    def wrote(self, target: str, rows: int | None = None) -> None:
        if self.receipt and self.bound.strategy.traits.lazy:
            self.receipt.done()
        self.run.listeners.emit("after_write", Event(self.spec, target=self.mask(target), rows=rows))
        for location in self.bound.locations:
            name = self.spec.arguments.get(location.argument, self.spec.shorthand)
            if location.writes and location.kind == "path" and isinstance(name, Template):
                self._warn_if_read_back(Location(target, self.folder))

    def _warn_if_read_back(self, output: Location) -> None:
        """A glob leaves out an output only by the name that it has in this run, and only if that is known."""
        for step in takewhile(lambda step: step is not self.bound, self.run.steps()):
            for source in (source for source in step.locations if not source.writes and source.takes_in(output)):
                self.note(f"this output is within {source}, so a later run may read it back and count its rows twice")

    def note(self, line: str) -> None:
        if line not in (logged := self.shared(_LoggedNotes)):
            logged.add(line)
            self.log.warning(line)
        if not self.checking:
            self.run.listeners.emit("on_note", Event(self.spec, target=self.mask(line)))

    def emit(self, name: str, data: object) -> None:
        self.run.listeners.emit("on_emit", Event(self.spec, data, target=name))

    def report_pass(
        self, seconds: float, succeeded: bool, steps: Callable[[], Iterable[StrategyContext | None]]
    ) -> None:
        event = PlanEvent(seconds, succeeded, lambda: (step.spec for step in steps() if isinstance(step, RunningStep)))
        self.run.listeners.emit("after_plan", event)

    def failure(self, cause: BaseException) -> StepError:
        if isinstance(cause, StepError):
            return cause
        what = str(cause) if isinstance(cause, PipelineError) else f"{type(cause).__name__}: {cause}".rstrip(": ")
        if isinstance(cause, DataError) and self.run.environment.secrets.in_sql:
            what = self.run.environment.secrets.mask_values(what, self.run.config.document.lines)
            cause.args, cause.__cause__ = (what,), None
        message = self.mask(f"{self._title()}: {what}{self.hint}")
        error = StepError(self.run.config.fault(self.spec, cause, message), self.job, self.step)
        rows = cause.rows if isinstance(cause, DataError) else None
        details = {"input": self._masked(self.input), "arguments": self._masked(self.arguments), "rows": rows}
        error.details = View(details, as_returned=True)
        error.number, error.frames = self.number, self.mask(user_frames(cause))
        error.reason, error.spec = self.mask(str(cause) or what), self.spec
        error.__cause__ = self.run.environment.secrets.scrubbed(cause)
        return error

    def _title(self) -> str:
        if self.spec is self.run.config.sections.get("execution"):
            return "the run"
        item = f", item {summarize(self._names['item'])}" if "item" in self._names else ""
        return f"job '{self.job}'" + ("" if isinstance(self.bound, BoundJob) else f", step '{self.step}'") + item

    def _masked(self, value: object, depth: int = 0) -> object:
        if type(value) is dict and depth < 20:
            return {key: self._masked(item, depth + 1) for key, item in value.items()}
        if type(value) is list and depth < 20:
            return [self._masked(item, depth + 1) for item in value]
        value = value.text if isinstance(value, Location) else value
        return self.mask(str(value)) if isinstance(value, str | Sql) else value


class _LoggedNotes(set[str]):
    """What a run has said already. The checker and the steps open the same files."""
