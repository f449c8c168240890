"""Runs a config's `tests`: the same pipeline, with stand-ins for what is given and for what reaches outside."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from toolz import keyfilter

from pipecfg.bind.pipeline import Selection
from pipecfg.bind.signature import strategy_of
from pipecfg.check.flow import Routes
from pipecfg.check.given import given_faults, given_name, locations_read, unused_fault
from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError, StepError
from pipecfg.run.setup import load_modules
from pipecfg.run.state import Run
from pipecfg.spec.flow import SUCCESS, Flow
from pipecfg.spec.model import Config, JobSpec, StepSpec, TestSpec
from pipecfg.testing.differences import differences
from pipecfg.testing.stand_ins import StandIns, given_rows

_GIVEN = "given rows"


def load_tests(file: Path, *, may_have_none: bool = False) -> list["PipelineTest"]:
    pc = PipelineContext(file)
    config = pc.config
    with pc.inspection() as run:
        load_modules(run)
        faults = [*config.faults, *(Routes(config.flow).faults(config) if config.flow else ()), *given_faults(run)]
    if faults:
        raise ConfigError(faults)
    if not config.tests and not may_have_none:
        raise ConfigError([config.document.fault(None, "there is nothing to test: the config has no 'tests'")])
    return [PipelineTest(config, case) for case in config.tests]


class PipelineTest:
    """One test, in a context of its own."""

    def __init__(self, config: Config, case: TestSpec) -> None:
        self.config, self.case = config, case
        self.pc = PipelineContext(config, environment=case.environment)
        self.pc.host.new_cache, self.pc.host.keeps_state = None, False
        self._jobs: list[str] | None = None  # those to run; None along a flow

    def run(self) -> list[str]:
        """Return how the result differs from the expected one. Raises `ConfigError` if the test cannot be run."""
        case = self.case
        with self.prepared() as stand_ins:
            try:
                results = self.execute()
            except StepError as error:
                return f"{error}\n{error.frames}".rstrip().split("\n")
            if stand_ins.unused:
                raise ConfigError(unused_fault(name, self.config, case, stand_ins.read) for name in stand_ins.unused)
            if case.job not in results:
                return [f"the run stopped before job '{case.job}'"]
            return differences(case.expect, results[case.job])

    def execute(self) -> dict[str, object]:
        """Run the tested job and what it needs, within `prepared`, and return the results."""
        return dict(self.pc.execute(self.case.input, self._jobs).raw)

    @contextmanager
    def prepared(self) -> Iterator[StandIns]:
        """Put the stand-ins in place, and leave out the jobs that are not needed."""
        pc, case = self.pc, self.case
        with TemporaryDirectory() as scratch, pc:
            stand_ins = StandIns(self.config, case, Path(scratch))
            pc.host.substitute = stand_ins.substitute
            pc.host.strategies[_GIVEN] = strategy_of(given_rows, _GIVEN, input=False)
            with pc.inspection() as run:
                load_modules(run)
                jobs = list(self._with_given_rows(run, stand_ins))
            flow = self.config.flow and _up_to(case.job, self.config.flow)
            pc.config = replace(self.config, jobs=tuple(jobs), flow=flow, finally_=None)
            if flow:
                needed = {path.start for path in flow.paths}
                jobs = [job for job in jobs if job.name in needed]
            else:  # the other jobs lose their steps, which may want columns that the given rows lack
                given = (job.name for job in jobs if job.name in case.given)
                self._jobs = list(pc.compile(case.input).select(Selection((case.job, *given))).jobs)
                jobs = [job if job.name in self._jobs else replace(job, options={}, steps=()) for job in jobs]
            pc.config = replace(pc.config, jobs=tuple(jobs))
            yield stand_ins

    def _with_given_rows(self, run: Run, stand_ins: StandIns) -> Iterator[JobSpec]:
        """Yield the jobs. One that is given, and a read that is, lose their steps and so all that those need."""
        given, registry = self.case.given, run.registry
        reads = locations_read(run, self.case)
        names = {step.id: name for step, location in reads if (name := given_name(location, self.config, self.case))}
        stand_ins.unused -= set(names.values())

        def replace_read(step: StepSpec) -> StepSpec:
            if (name := names.get(step.id)) is None:
                return step
            kept = keyfilter(("types", "source", "records").__contains__, step.arguments)
            return replace(step, name=_GIVEN, shorthand=None, arguments={"rows": given[name], "name": name, **kept})

        for job in self.config.jobs:
            if job.name not in given:
                yield job.with_steps(map(replace_read, job.steps))
                continue
            writes: list[StepSpec] = []  # those at its end would write the given rows
            for step in reversed(job.steps):
                if step.name not in registry or not (
                    registry[step.name].writes and registry[step.name].traits.passes_on
                ):
                    break
                writes.insert(0, step)
            first = StepSpec(_GIVEN, job.name, job.line, None, arguments={"rows": given[job.name]})
            yield replace(job, options={}).with_steps([first, *writes])


def _up_to(job: str, flow: Flow) -> Flow:
    """Return the flow, ending as soon as it can no longer reach the job. A failure that would lead away fails it."""
    kept = {job, *Routes(flow).before(job)}
    paths = (path for path in flow.paths if path.start in kept and (path.end in kept or path.type != "on_failure"))
    return replace(flow, paths=tuple(path if path.end in kept else replace(path, end=SUCCESS) for path in paths))
