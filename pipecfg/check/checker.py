"""Walks a config as the runner will, but calls only the strategies that merely plan.

So the columns at each step come from the very code that will compute them. Whatever depends on
rows or on the user's functions is `UNKNOWN`, and nothing unknown is ever a fault.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from pipecfg.check.files import Files
from pipecfg.check.outline import JobOutline, Outline
from pipecfg.errors import Missing, Mistake
from pipecfg.protocols import Backlog, NotYet, Rejects, StepContext, Table
from pipecfg.run.binding import Binding, bind
from pipecfg.run.call import Action, Call
from pipecfg.run.options import WRAPPERS, setting, settings_of
from pipecfg.run.running import RunningStep
from pipecfg.run.scope import UNKNOWN, Names
from pipecfg.run.session import Session
from pipecfg.run.values import taken
from pipecfg.spec.model import Job, Step
from pipecfg.spec.templates import Placeholder, placeholders, referent


def check(session: Session, input: object = UNKNOWN) -> Outline:
    checker = _Checker(replace(session, backlog=Backlog(dry=True), results={}, stored_at={}))
    checker.environment()
    for job in session.config.jobs:
        checker.job(job, input)
    return checker.outline


class _Checker:
    def __init__(self, session: Session) -> None:
        self.session, self.config = session, session.config
        self.outline = Outline(list(session.config.faults))
        self.files = Files()
        self.producers: dict[str, str] = {}  # the job that stores each result

    def environment(self) -> None:
        environment = self.session.environment
        for name, value in environment.declared.items():
            mistakes = [m for each in placeholders(value) for m in _undefined(each, environment.scope({}))]
            try:
                environment[name]
            except Mistake as mistake:
                mistakes = mistakes or ([] if isinstance(mistake, Missing) else [mistake])
            except NotYet:
                pass
            for each in mistakes:
                self.outline.faults.append(self.config.document.fault(each.line, environment.secrets.mask(str(each))))

    def job(self, job: Job, input: object) -> None:
        outline = self.outline.jobs[job.name] = JobOutline(job)
        outline.output = self.perform(Call(self.session, job, input))
        self.store(job, job.name, outline.output)

    def store(self, step: Step, name: str, value: object) -> None:
        self.session.results[name], self.producers[name] = value, step.job

    def perform(self, call: Call) -> object:
        with RunningStep(call).blamed():
            sound = self.references(call.step, call.scope)
            settings = self.settings(call, quiet=not sound)
        action: Action = self.steps if isinstance(call.step, Job) else partial(self.step, quiet=not sound)
        name = settings.get("rejects")
        if name is None:
            return action(call)
        if isinstance(name, str) and (name in self.producers or any(job.name == name for job in self.config.jobs)):
            self.report(call.step, Mistake(f"there is already a result named '{name}'", name))
        output = action(replace(call, rejects=_NoCount()))
        self.store(call.step, str(name), UNKNOWN)
        return output

    def settings(self, call: Call, *, quiet: bool) -> dict[str, object]:
        settings: dict[str, object] = {}
        for wrapper in WRAPPERS:
            for name in settings_of(wrapper).keys() & call.step.options.keys():
                if wrapper.__name__ not in call.step.options:
                    self.report(call.step, Mistake(f"'{name}' goes with '{wrapper.__name__}'", name))
                settings[name] = UNKNOWN
                with self.reporting(call.step, quiet=quiet):
                    settings[name] = setting(name, call.step.options[name], call)
        return settings

    def steps(self, call: Call) -> object:
        assert isinstance(call.step, Job)
        output, before = call.previous, None
        for step in call.step.steps:
            output, before = self.perform(replace(call, step=step, previous=output, before=before)), step
        return output

    def step(self, call: Call, *, quiet: bool) -> object:
        with (context := RunningStep(call)).blamed():
            return self.strategy(call, context, quiet=quiet)

    def strategy(self, call: Call, context: RunningStep, *, quiet: bool) -> object:
        step, scope, previous = call.step, call.scope, call.previous
        try:
            strategy = self.session.registry[step.name]
        except Mistake as mistake:
            self.report(step, mistake)
            return UNKNOWN
        binding = bind(strategy, step, opens_job=call.before is None)
        if "rejects" in step.options and not strategy.traits.rejects:
            self.report(step, Mistake(f"'{step.name}' has no rows to reject; read, cast and check have", "rejects"))
        for each in binding.mistakes:
            self.report(step, each)
        input, arguments = self.values(binding, previous, scope, context, quiet=quiet)
        if strategy.sees_store:
            self.outline.jobs[step.job].follows |= set(self.producers.values())
        settled = False
        with self.reporting(step):
            settled = self.files.visit(strategy, arguments, context, self.outline.jobs[step.job])
        known = input is not UNKNOWN and all(value is not UNKNOWN for value in arguments.values())
        if strategy.traits.plans and known and settled and not binding.mistakes:
            with self.reporting(step, may_appear=self.files.anything_may_appear):
                return taken(strategy.call(input, arguments, context))
        return input if strategy.traits.passes_on else UNKNOWN

    def values(
        self, binding: Binding, previous: object, scope: Names, context: RunningStep, *, quiet: bool
    ) -> tuple[object, dict[str, object]]:
        input: object = UNKNOWN if binding.strategy.input else None
        if binding.strategy.input and (previous is not UNKNOWN or binding.input is not None):
            with self.reporting(context.spec, quiet=quiet):
                input = binding.prepared_input(binding.input_value(previous, scope), context)
        arguments: dict[str, object] = {}
        for key in binding.arguments:
            entry = {str(key): UNKNOWN}
            with self.reporting(context.spec, quiet=quiet):
                entry = binding.prepared_entry(key, scope, context)
            arguments |= entry
        return input, arguments

    def references(self, step: Step, scope: Names) -> bool:
        """Report undefined names, also in branches that this run will not take, and note the jobs that are used."""
        outline = self.outline.jobs[step.job]
        mistakes = []
        for placeholder in step.placeholders():
            mistakes += _undefined(placeholder, scope)
            if placeholder.references is None:
                outline.uses |= set(self.producers.values())
            for path in placeholder.references or ():
                try:
                    if (name := referent(path, scope["context"])) in self.producers:
                        (outline.uses if name == self.producers[name] else outline.follows).add(self.producers[name])
                except Mistake:
                    if any(job.name == path.partition(".")[0] for job in self.config.jobs):
                        mistakes[-1].args = (f"job '{path.partition('.')[0]}' has not finished when this step runs",)
        for mistake in mistakes:
            self.report(step, mistake)
        return not mistakes

    @contextmanager
    def reporting(self, step: Step, *, quiet: bool = False, may_appear: bool = False) -> Iterator[None]:
        try:
            yield
        except Mistake as mistake:
            if not quiet and not (may_appear and isinstance(mistake, Missing) and not mistake.suggestion):
                self.report(step, mistake)
        except Exception:  # not known yet, or bad data, which fails the run at its step, where its options apply
            pass

    def report(self, step: Step, mistake: Mistake) -> None:
        fault = self.config.fault(step, mistake, self.session.environment.secrets.mask(str(mistake)))
        (self.outline.jobs[step.job].lacks if isinstance(mistake, Missing) else self.outline.faults).append(fault)


class _NoCount(Rejects):
    def add(self, table: Table) -> None:
        pass

    def count(self, step: StepContext, table: Table, rejected: int, kept: int) -> None:
        pass


def _undefined(placeholder: Placeholder, scope: Names) -> list[Mistake]:
    mistakes = [Mistake(f"undefined name '{name}'", name, scope) for name in placeholder.names if name not in scope]
    for path in placeholder.references or ():
        try:
            referent(path, scope["context"])
        except Mistake as mistake:
            mistakes.append(mistake)
    for each in mistakes:
        each.line = placeholder.line
    return mistakes
