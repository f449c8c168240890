"""Walks a config as the runner will, but calls only the strategies that merely plan.

So the columns at each step come from the very code that will compute them. Whatever depends on
rows or on the user's functions is `Unknown`, and nothing unknown is ever a fault.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from pipecfg.check.amending import with_placeholders_replaced
from pipecfg.check.files import Files
from pipecfg.check.names import referents, undefined
from pipecfg.check.outline import JobOutline, Outline, StepOutline
from pipecfg.check.rehearsal import rehearse
from pipecfg.errors import Fault, Missing, Mistake
from pipecfg.protocols import Backlog, NotYet, Rejects, StepContext, Table
from pipecfg.run.call import Call
from pipecfg.run.options import WRAPPERS, setting, settings_of
from pipecfg.run.running import RunningStep
from pipecfg.run.scope import Unknown
from pipecfg.run.sections import section
from pipecfg.run.session import Session
from pipecfg.spec.model import Job, Step
from pipecfg.spec.templates import Broken, Placeholder, placeholders


def check(session: Session, input: object) -> Outline:
    checker = _Checker(replace(session, backlog=Backlog(dry=True), results={}, stored_at={}))
    if not checker.opens_with_list_shorthand():
        checker.environment()
        checker.sections()
        for job in session.config.jobs:
            checker.job(job, input)
    return checker.outline


class _Checker:
    def __init__(self, session: Session) -> None:
        self.session, self.config = session, session.config
        self.outline = Outline(list(session.config.faults))
        self.files = Files()
        self.producers: dict[str, str] = {}  # the job that stores each result

    def opens_with_list_shorthand(self) -> bool:
        """`- select: [a, b]` as the pipeline's first entry reads as a job. All other faults would follow from that."""
        first, registry = self.config.jobs[0] if self.config.jobs else None, self.session.registry
        if not first or any(step.name in registry for step in first.steps) or first.name not in registry:
            return False
        strategy = registry[first.name]
        argument = next((name for name, each in strategy.parameters.items() if each is not strategy.input), "input")
        message = (
            f"a first entry with a list is a job, so this is a job named '{first.name}' with no known step. "
            f"If it is a step, write it as {first.name}: {{{argument}: […]}}, or put the steps under a job's name"
        )
        self.outline.faults = [self.config.document.fault(first.line, message)]
        return True

    def environment(self) -> None:
        environment = self.session.environment
        for name, value in environment.declared.items():
            mistakes = [m for each in placeholders(value) for m in undefined(each, environment.scope({}), self.config)]
            try:
                with suppress(NotYet, Missing):
                    environment[name]
            except Mistake as mistake:
                mistakes = mistakes or [mistake]
            for each in mistakes:
                self.outline.faults.append(self.config.document.fault(each.line, environment.secrets.mask(str(each))))

    def sections(self) -> None:
        scope = self.session.environment.scope({})
        for name, spec in self.config.sections.items():
            mistakes = [mistake for each in spec.placeholders() for mistake in undefined(each, scope, self.config)]
            try:
                with suppress(NotYet):
                    section(self.session, name)
            except Mistake as mistake:
                mistakes = mistakes or [mistake]
            self.outline.faults += (self.fault(spec, mistake) for mistake in mistakes)

    def job(self, job: Job, input: object) -> None:
        outline = self.outline.jobs[job.name] = JobOutline(job)
        outline.output = self.perform(Call(self.session, job, input))
        self.store(job, job.name, outline.output)

    def store(self, step: Step, name: str, value: object) -> None:
        self.session.results[name], self.producers[name] = value, step.job
        self.outline.jobs[step.job].stores[name] = value

    def perform(self, call: Call) -> object:
        outline = StepOutline(call.step)
        call = self.with_sound_names(call, outline)
        settings = self.settings(call)
        if "rejects" in settings:
            call = replace(call, rejects=(rejects := _Uncounted()))
        output = self.steps(call) if isinstance(call.step, Job) else self.step(call, outline)
        if isinstance(name := settings.get("rejects"), str):
            if name in self.producers or any(job.name == name for job in self.config.jobs):
                self.report(call.step, Mistake(f"there is already a result named '{name}'", name))
            self.store(call.step, name, rejects.table(call.step))
        return output

    def with_sound_names(self, call: Call, outline: StepOutline) -> Call:
        """Report undefined names, and note the results that are used."""
        scope, broken = call.scope, []
        for placeholder in call.step.placeholders():
            if mistakes := undefined(placeholder, scope, self.config):
                broken.append(placeholder)
                self.report(call.step, *mistakes)
                continue
            self.note_use(outline, referents(placeholder, scope))

        def unless_broken(placeholder: Placeholder) -> Placeholder:
            return Broken(placeholder.line, "") if placeholder in broken else placeholder

        return replace(call, step=with_placeholders_replaced(call.step, unless_broken)) if broken else call

    def note_use(self, outline: StepOutline, names: Iterable[str | None]) -> None:
        job = self.outline.jobs[outline.step.job]
        for name in self.producers.keys() & names:
            outline.uses.add(name)
            (job.uses if name == self.producers[name] else job.follows).add(self.producers[name])

    def settings(self, call: Call) -> dict[str, object]:
        settings: dict[str, object] = {}
        for wrapper in WRAPPERS if call.step.options else ():
            for name in settings_of(wrapper).keys() & call.step.options.keys():
                if wrapper.__name__ not in call.step.options:
                    self.report(call.step, Mistake(f"'{name}' goes with '{wrapper.__name__}'", name))
                settings[name] = Unknown()
                try:
                    with RunningStep(call).blamed(), suppress(NotYet):
                        settings[name] = setting(name, call.step.options[name], call)
                except Mistake as mistake:
                    self.report(call.step, mistake)
        return settings

    def steps(self, call: Call) -> object:
        assert isinstance(call.step, Job)
        output, before = call.previous, None
        for step in call.step.steps:
            output, before = self.perform(replace(call, step=step, previous=output, before=before)), step
        return output

    def step(self, call: Call, outline: StepOutline) -> object:
        job = self.outline.jobs[call.step.job]
        job.steps.append(outline)
        self.report(call.step, *rehearse(call, self.files, job, outline))
        if outline.strategy and outline.strategy.sees_store:
            job.follows |= set(self.producers.values())
        if outline.strategy and (named := outline.strategy.traits.names_results):
            with suppress(Exception):  # its arguments have a fault
                self.note_use(outline, map(self.session.result_named, named(outline.arguments)))
        return outline.output

    def fault(self, step: Step, mistake: Mistake) -> Fault:
        return self.config.fault(step, mistake, self.session.environment.secrets.mask(str(mistake)))

    def report(self, step: Step, *mistakes: Mistake) -> None:
        for mistake in mistakes:
            fault = self.fault(step, mistake)
            (self.outline.jobs[step.job].lacks if isinstance(mistake, Missing) else self.outline.faults).append(fault)


class _Uncounted(Rejects):
    def __init__(self) -> None:
        self._last: Table | None = None

    def add(self, table: Table) -> None:
        self._last = table

    def count(self, step: StepContext, table: Table, rejected: int, kept: int) -> None:
        pass

    def table(self, step: Step) -> object:
        return Unknown(step) if self._last is None or isinstance(step, Job) else self._last
