"""Walks a config as the runner will, but calls only the strategies that merely plan.

So the columns at each step come from the very code that will compute them. Whatever depends on
rows or on the user's functions is `UNKNOWN`, and nothing unknown is ever a fault.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from pipecfg.check.files import Files
from pipecfg.check.outline import JobOutline, Outline
from pipecfg.errors import Missing, Mistake
from pipecfg.protocols import Backlog, NotYet, current_step
from pipecfg.run.binding import Binding, bind
from pipecfg.run.scope import UNKNOWN, Names
from pipecfg.run.session import RunningStep, Session
from pipecfg.run.values import taken
from pipecfg.spec.model import Job, Step
from pipecfg.spec.templates import Placeholder, placeholders, referent


def check(session: Session, input: object = UNKNOWN) -> Outline:
    checker = _Checker(replace(session, backlog=Backlog(dry=True), results={}))
    checker.environment()
    for job in session.config.jobs:
        checker.job(job, input)
    return checker.outline


class _Checker:
    def __init__(self, session: Session) -> None:
        self.session, self.config = session, session.config
        self.outline = Outline(list(session.config.faults))
        self.files = Files()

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
        output = input
        for index, step in enumerate(job.steps):
            context = RunningStep(self.session, step)
            token = current_step.set(context)
            try:
                output = self.step(context, output, opens_job=index == 0)
            finally:
                current_step.reset(token)
        outline.output = self.session.results[job.name] = output

    def step(self, context: RunningStep, previous: object, *, opens_job: bool) -> object:
        step, scope = context.spec, self.session.environment.scope(self.session.results, previous=previous)
        sound = self.references(step, scope)
        try:
            strategy = self.session.registry[step.name]
        except Mistake as mistake:
            self.report(step, mistake)
            return UNKNOWN
        binding = bind(strategy, step, opens_job=opens_job)
        for each in binding.mistakes:
            self.report(step, each)
        input, arguments = self.values(binding, previous, scope, context, quiet=not sound)
        if strategy.sees_store:
            self.outline.jobs[step.job].follows |= self.session.results.keys()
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
        outline, results = self.outline.jobs[step.job], self.session.results
        mistakes = []
        for placeholder in step.placeholders():
            mistakes += _undefined(placeholder, scope)
            if placeholder.references is None:
                outline.uses |= results.keys()
            for path in placeholder.references or ():
                try:
                    outline.uses |= {referent(path, scope["context"])} & results.keys()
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
