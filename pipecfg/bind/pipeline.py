"""The compiled pipeline: what the checker gives and the runner takes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from pipecfg.bind.arguments import Binding, bind
from pipecfg.bind.registry import Registry
from pipecfg.bind.scope import Unknown
from pipecfg.bind.signature import Strategy
from pipecfg.errors import ConfigError, Fault, UsageError
from pipecfg.io.locations import Location
from pipecfg.spec.model import Config, JobSpec, StepSpec


@dataclass(eq=False)
class BoundStep:
    spec: StepSpec  # with its id, file and line
    options: Mapping[str, object] = field(default_factory=dict)  # its own, and the defaults of `error_handling`
    binding: Binding | None = None  # None for a job, and for an unknown strategy
    follows: str | None = None  # the name of the step before it

    # What the checker learns.
    arguments: Mapping[str, object] = field(default_factory=dict)  # as the strategy gets them, or `Unknown`
    output: object = field(default_factory=Unknown)
    results: set[str] = field(default_factory=set)  # the stored results that it names
    locations: list[Location] = field(default_factory=list)
    nested: list["CompiledPipeline"] = field(default_factory=list)  # the configs that it runs

    @property
    def strategy(self) -> Strategy:
        assert self.binding
        return self.binding.strategy


@dataclass(eq=False)
class BoundJob(BoundStep):
    """A step that is made of steps."""

    steps: list[BoundStep] = field(default_factory=list)
    input_from: str | None = None  # the job whose result is its input, where a flow's job runs without the flow
    stores: dict[str, object] = field(default_factory=dict)  # by name: its own result, and those of its options
    uses: set[str] = field(default_factory=set)  # the jobs whose own results it names
    depends_on: set[str] = field(default_factory=set)  # those, and all others that must run before it
    missing: list[Fault] = field(default_factory=list)  # files and variables, which matter only if it is run

    @property
    def name(self) -> str:
        return self.spec.name


@dataclass(eq=False)
class CompiledPipeline:
    config: Config
    faults: list[Fault]
    follows_flow: bool = False
    jobs: dict[str, BoundJob] = field(default_factory=dict)  # in the order in which they run
    finally_: BoundJob | None = None
    options: Mapping[str, object] = field(default_factory=dict)  # of the run as a whole
    left_out: Mapping[str, str] = field(
        default_factory=dict
    )  # the results of jobs that were not selected, with each job

    @property
    def all_jobs(self) -> list[BoundJob]:
        return [*self.jobs.values(), *filter(None, [self.finally_])]

    @property
    def missing(self) -> list[Fault]:
        return [fault for job in self.all_jobs for fault in job.missing]

    def steps(self) -> Iterator[BoundStep]:
        return (step for job in self.all_jobs for step in job.steps)

    def select(self, wanted: Iterable[str]) -> "CompiledPipeline":
        """Return the pipeline with only these jobs and those that they depend on."""
        wanted = list(wanted)
        unknown = (UsageError(f"there is no job '{name}'", name, self.jobs) for name in wanted if name not in self.jobs)
        faults = [self.config.document.fault(None, str(error)) for error in unknown if self.jobs]
        names, waiting = set[str](), [*wanted, *(self.finally_.depends_on if self.finally_ else ())]
        while waiting:
            if (name := waiting.pop()) in self.jobs and name not in names:
                names.add(name)
                waiting += self.jobs[name].depends_on
        jobs = {name: job for name, job in self.jobs.items() if name in names}
        left_out = {result: name for name, job in self.jobs.items() if name not in names for result in job.stores}
        return replace(self, faults=[*faults, *self.faults], jobs=jobs, left_out=left_out)

    def raise_faults(self, *others: Fault) -> None:
        if faults := [*self.faults, *others]:
            raise ConfigError(faults)


def bind_job(job: JobSpec, registry: Registry, defaults: Mapping[str, object]) -> BoundJob:
    names = [None, *(step.name for step in job.steps)]
    steps = [bind_step(step, registry, defaults, follows) for step, follows in zip(job.steps, names, strict=False)]
    return BoundJob(job, job.options, steps=steps)


def bind_step(spec: StepSpec, registry: Registry, defaults: Mapping[str, object], follows: str | None) -> BoundStep:
    try:
        strategy = registry[spec.name]
    except UsageError:  # the checker reports it
        return BoundStep(spec, spec.options, follows=follows)
    # Only a plain function gets the defaults: a skipped `filter` would let rows through.
    options = {**defaults, **spec.options} if defaults and not strategy.traits.declared else spec.options
    return BoundStep(spec, options, bind(strategy, spec, opens_job=follows is None), follows)
