"""The compiled pipeline: what the checker gives and the runner takes."""

import fnmatch
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

from pipecfg.bind.arguments import Binding, bind
from pipecfg.bind.registry import Registry
from pipecfg.bind.scope import Unknown
from pipecfg.bind.signature import Strategy, takes_sql
from pipecfg.errors import ConfigError, Fault, UsageError
from pipecfg.security.confinement import guard
from pipecfg.spec.document import Document, read_text
from pipecfg.spec.model import Config, JobSpec, StepSpec
from pipecfg.spec.templates import parse_placeholders
from pipecfg.storage.locations import Location


class Selection(NamedTuple):
    """Which jobs to run, by their names or by globs, with `+` for those downstream too; None for all."""

    jobs: tuple[str, ...] | None = None
    only: bool = False  # the jobs whose results they name then have no effects, and no others run


@dataclass(eq=False, repr=False)
class BoundStep:
    """A step with its strategy and its matched arguments."""

    spec: StepSpec  # with its id, file and line
    options: Mapping[str, object] = field(default_factory=dict)  # its own, and the defaults of `error_handling`
    binding: Binding | None = None  # None for a job, and for an unknown strategy
    follows: str | None = None  # the name of the step before it

    # What the checker learns.
    arguments: Mapping[str, object] = field(default_factory=dict)  # as the strategy gets them, or `Unknown`
    may_run: bool = False  # no `when` rules it out
    output: object = field(default_factory=Unknown)
    results: set[str] = field(default_factory=set)  # the stored results that it names
    locations: list[Location] = field(default_factory=list)
    touched: list[Location] = field(default_factory=list)  # those, table by table: from SQL, and behind views
    nested: list["CompiledPipeline"] = field(default_factory=list)  # the configs that it runs

    @property
    def strategy(self) -> Strategy:
        assert self.binding
        return self.binding.strategy

    @property
    def is_incremental(self) -> bool:
        return self.options.get("incremental") is not None


@dataclass(eq=False, repr=False)
class BoundJob(BoundStep):
    """A step that is made of steps."""

    steps: list[BoundStep] = field(default_factory=list)
    input_from: str | None = None  # the job whose result is its input, where a flow's job runs without the flow
    stores: dict[str, object] = field(default_factory=dict)  # by name: its own result, and those of its options
    uses: set[str] = field(default_factory=set)  # the jobs whose own results it names
    results_from: set[str] = field(default_factory=set)  # those, and all others whose stored results it needs
    depends_on: set[str] = field(default_factory=set)  # those, and all others that must run before it
    runs_after: set[str] = field(default_factory=set)  # the earlier jobs that touch what it does, if either writes
    missing: list[Fault] = field(default_factory=list)  # files and variables, which matter only if it is run

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def result_names(self) -> list[str]:
        """The job's own name, and those that its `store` and `rejects` options spell out for later jobs."""
        stored = (step.options.get(option) for step in (self, *self.steps) for option in ("store", "rejects"))
        of_items = self.item_names
        return [self.name, *(name for name in stored if isinstance(name, str) and name not in of_items)]

    @property
    def item_names(self) -> set[str]:
        """The names that its steps store for one item only, if the job is a loop."""
        if self.options.get("foreach") is None and self.options.get("per") is None:
            return set()
        names = (step.options.get("store") for step in self.steps)
        return {name for name in names if isinstance(name, str) and name != self.options.get("store")}

    @property
    def may_stop(self) -> bool:
        return any(step.may_run and step.strategy.traits.ends_run for step in self.steps)

    @property
    def sees_store(self) -> bool:
        return any(step.binding and step.strategy.sees_store for step in self.steps)


@dataclass(eq=False, repr=False)
class CompiledPipeline:
    config: Config
    faults: list[Fault]
    follows_flow: bool = False
    jobs: dict[str, BoundJob] = field(default_factory=dict)  # in the order in which they run
    finally_: BoundJob | None = None
    options: Mapping[str, object] = field(default_factory=dict)  # of the run as a whole
    keeps_going: bool = False  # a failure stops only the jobs that depend on it
    muted: set[str] = field(default_factory=set)  # the jobs that run only for their results, without their effects
    left_out: Mapping[str, str] = field(default_factory=dict)  # for each result, its job, if that was not selected
    whole: "CompiledPipeline | None" = None  # before jobs were selected

    @property
    def all_jobs(self) -> list[BoundJob]:
        return [*self.jobs.values(), *filter(None, [self.finally_])]

    @property
    def missing(self) -> list[Fault]:
        return [fault for job in self.all_jobs for fault in job.missing]

    @property
    def missing_for_run(self) -> list[Fault]:
        """What is missing and keeps a run from starting. If it keeps going, a job's own input fails only that job."""
        return [fault for job in self.all_jobs if job is self.finally_ or not self.keeps_going for fault in job.missing]

    def steps(self) -> Iterator[BoundStep]:
        return (step for job in self.all_jobs for step in job.steps)

    @property
    def incremental_steps(self) -> list[BoundStep]:
        return [step for job in self.jobs.values() for step in job.steps if step.is_incremental]

    def select(self, selection: Selection) -> "CompiledPipeline":
        """Return the pipeline with only the selected jobs and what they need."""
        if selection.jobs is None:
            return self
        wanted, faults = set[str](), []
        for pattern in selection.jobs:
            with_downstream = pattern.endswith("+") and pattern not in self.jobs
            pattern = pattern.removesuffix("+") if with_downstream else pattern
            found = [pattern] if pattern in self.jobs else fnmatch.filter(self.jobs, pattern)
            if not found and self.jobs:
                problem = f"no job matches '{pattern}'" if "*" in pattern else f"there is no job '{pattern}'"
                faults.append(self.config.document.fault(None, str(UsageError(problem, pattern, self.jobs))))
            wanted.update(self._with_downstream(found) if with_downstream else found)
        jobs = self._with_upstream(wanted, lambda job: job.results_from if selection.only else job.depends_on)
        left_out = {result: name for name, job in self.jobs.items() if name not in jobs for result in job.stores}
        muted = jobs.keys() - wanted if selection.only else set()
        faults += (fault for name in muted for fault in self._needed_effects(jobs[name]))
        return replace(self, faults=[*faults, *self.faults], jobs=jobs, left_out=left_out, muted=muted, whole=self)

    def remaining(self, names: Iterable[str]) -> "CompiledPipeline":
        """Return the pipeline with these jobs, and with those whose results they may look at."""
        if self.follows_flow:
            return self

        def looked_at(job: BoundJob) -> Iterable[str]:
            return takewhile(job.name.__ne__, self.jobs) if job.sees_store else job.results_from

        return replace(self, jobs=self._with_upstream(names, looked_at))

    def finishing(self, names: set[str]) -> "CompiledPipeline":
        """As `remaining`, but the other jobs have no effects, if they can give their results without."""
        if names >= self.jobs.keys():
            return self
        rest = self.remaining(names)
        done = {name for name, job in rest.jobs.items() if name not in names and not any(self._needed_effects(job))}
        return replace(rest, muted=self.muted | done)

    def _with_downstream(self, names: Iterable[str]) -> set[str]:
        found = set(names)
        for job in self.jobs.values():
            found.update([] if found.isdisjoint(job.depends_on) else [job.name])
        return found

    def _with_upstream(
        self, names: Iterable[str], upstream: Callable[[BoundJob], Iterable[str]]
    ) -> dict[str, BoundJob]:
        """Return these jobs, and all that they or `finally` reach through `upstream`, in running order."""
        found, waiting = set[str](), [*names, *(upstream(self.finally_) if self.finally_ else ())]
        while waiting:
            if (name := waiting.pop()) in self.jobs and name not in found:
                found.add(name)
                waiting += upstream(self.jobs[name])
        return {name: job for name, job in self.jobs.items() if name in found}

    def _needed_effects(self, job: BoundJob) -> Iterator[Fault]:
        """Yield a fault for each step that cannot give its output while its job is muted."""
        for step in job.steps:
            if step.binding and step.strategy.output_needs_effect(step.arguments):
                yield self.config.fault(step.spec, needs_effect(step.spec))

    def raise_faults(self, *others: Fault) -> None:
        if faults := [*self.faults, *others]:
            raise ConfigError(faults)


def retried_steps(pipeline: CompiledPipeline) -> Iterator[BoundStep]:
    """Yield the steps that `retry` or `max_retries` may run again, also those of the configs that it runs."""
    for job in pipeline.all_jobs:
        for step in job.steps:
            if any(options.get("retry") for options in (pipeline.options, job.options, step.options)):
                yield step
            yield from (inner for nested in step.nested for inner in retried_steps(nested))


def needs_effect(step: StepSpec) -> UsageError:
    return UsageError(
        f"the result of job '{step.job}' cannot be had without the effect of '{step.name}'; select that job too"
    )


def bind_job(job: JobSpec, registry: Registry, defaults: Mapping[str, object], config: Config) -> BoundJob:
    names = [None, *(step.name for step in job.steps)]
    pairs = zip(job.steps, names, strict=False)
    return BoundJob(
        job, job.options, steps=[bind_step(step, registry, defaults, follows, config) for step, follows in pairs]
    )


def bind_step(
    spec: StepSpec, registry: Registry, defaults: Mapping[str, object], follows: str | None, config: Config
) -> BoundStep:
    try:
        strategy = registry[spec.name]
    except UsageError:  # the checker reports it
        return BoundStep(spec, spec.options, follows=follows)
    # Only a plain function gets the defaults: a skipped `filter` would let rows through.
    options = {**defaults, **spec.options} if defaults and not strategy.traits.declared else spec.options
    if "file" in spec.arguments or any(
        isinstance(value, dict) and "file" in value for value in spec.arguments.values()
    ):
        try:
            spec = _with_sql_files(spec, strategy, config)
        except UsageError as error:
            return BoundStep(spec, options, Binding(strategy, None, {}, [error]), follows)
    return BoundStep(spec, options, bind(strategy, spec, opens_job=follows is None), follows)


def with_nested(steps: Iterable[BoundStep]) -> Iterator[BoundStep]:
    """Yield each step, and then those of the configs that it runs."""
    for step in steps:
        yield step
        for pipeline in step.nested:
            yield from with_nested(pipeline.steps())


def _with_sql_files(spec: StepSpec, strategy: Strategy, config: Config) -> StepSpec:
    """Return the step with the text of each file in its place. Raises `UsageError` if one cannot be read."""
    arguments = dict(spec.arguments)
    first = next(iter(strategy.argument_parameters), None)
    if first and takes_sql(first) and "file" in arguments and "file" not in strategy.parameters and not strategy.rest:
        arguments[first.name] = {"file": arguments.pop("file")}
    for name, parameter in strategy.parameters.items():
        if isinstance(value := arguments.get(name), dict) and value.keys() == {"file"} and takes_sql(parameter):
            document = _read(value["file"], config)
            spec = replace(spec, arguments=arguments, sql_file=(name, document))
            arguments[name] = parse_placeholders("\n".join(document.lines), spec.line, _raise)
    return spec


def _read(name: object, config: Config) -> Document:
    if not isinstance(name, str) or not name.lower().endswith(".sql"):
        raise UsageError("'file' must name a file that ends in .sql, with no ${…} in its name", "file")
    path = guard().path(name, config.modules_folder or config.folder) / name
    if not path.is_file():
        others = (
            os.path.join(os.path.dirname(name), other.name)
            for other in path.parent.glob("*.sql")
            if guard().may_reveal(other)
        )
        raise UsageError(f"there is no file '{name}'", name, others)
    try:
        text = read_text(path)
    except ConfigError as error:
        raise UsageError(f"{name} {error.faults[0].message}", name) from None
    return Document(config.label_of(name), text.replace("\r\n", "\n").split("\n"))


def _raise(error: UsageError) -> None:
    raise error
