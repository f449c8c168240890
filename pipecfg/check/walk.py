"""Walks a job as the runner will, through each step's options."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from functools import reduce

from pipecfg.bind.scope import Unknown
from pipecfg.check.dependencies import Files
from pipecfg.check.dry_run import rehearse
from pipecfg.check.names import referents, undefined
from pipecfg.check.outline import JobOutline, Outline, StepOutline
from pipecfg.check.recovery import with_placeholders_replaced
from pipecfg.errors import ColumnTypeError, Fault, NotFound, UnknownColumn, UsageError
from pipecfg.protocols import Rejects, StepContext, Table, UnknownUntilRun
from pipecfg.run.call import Call
from pipecfg.run.options import NESTING, setting, settings_of
from pipecfg.run.state import Run
from pipecfg.run.step_context import RunningStep
from pipecfg.spec.model import JobSpec, StepSpec
from pipecfg.spec.templates import Broken, Placeholder

MAX_ITEMS = 50  # of a `foreach` that are each checked


class Doubt(IntEnum):
    """How far a step's circumstances may be excused."""

    NONE = 0
    MAY_FAIL = 1  # its failure is provided for
    MAY_NOT_RUN = 2
    WILL_NOT_RUN = 3

    def excuses(self, mistake: UsageError) -> bool:
        if isinstance(mistake, UnknownColumn | ColumnTypeError):
            return self >= (Doubt.WILL_NOT_RUN if mistake.suggestion else Doubt.MAY_NOT_RUN)
        return isinstance(mistake, NotFound) and self >= Doubt.MAY_FAIL


class Walk:
    def __init__(self, session: Run, outline: Outline) -> None:
        self.session, self.config, self.outline = session, session.config, outline
        self.producers: dict[str, str] = {}  # the job that stores each result
        self._job_names = {job.name for job in self.config.jobs}
        self._since_stop = Doubt.NONE
        self._seen: set[int] = set()  # the steps that have an outline

    def job(self, job: JobSpec, input: object, doubt: Doubt = Doubt.NONE) -> None:
        outline = self.outline.jobs[job.name] = JobOutline(job)
        outline.output = self.perform(Call(self.session, job, input), doubt)
        if job is not self.config.finally_:
            self.store(job, job.name, outline.output)

    def store(self, step: StepSpec, name: str, value: object) -> None:
        self.session.results[name], self.producers[name] = value, step.job
        self.outline.jobs[step.job].stores[name] = value

    def perform(self, call: Call, doubt: Doubt) -> object:
        outline, options, doubt = StepOutline(call.step), call.step.options, max(doubt, self._since_stop)
        if id(call.step) not in self._seen and not isinstance(call.step, JobSpec):
            self._seen.add(id(call.step))
            self.outline.jobs[call.step.job].steps.append(outline)
        call = self.with_sound_names(call, outline)
        if not options and not self.session.defaults:
            return self.body(call, outline, doubt)
        runs = self.runs(call, doubt)
        doubt = max(doubt, {True: Doubt.NONE, None: Doubt.MAY_NOT_RUN, False: Doubt.WILL_NOT_RUN}[runs])
        settings = self.settings(call, doubt)
        policy = settings.get("on_failure", "stop")
        doubt = max(doubt, Doubt.MAY_FAIL) if policy != "stop" or "retry" in settings else doubt
        if "rejects" in settings:
            call = replace(call, rejects=(rejects := _Uncounted()))
        output = outline.output = self.each_item(call, settings, outline, doubt)
        if outline.strategy and not outline.strategy.standard:
            policy = settings.get("on_failure", self.session.defaults.get("on_failure", "stop"))
        if policy != "stop":
            output = _either(output, call.previous if policy == "skip" else Unknown(), call.step)
        for option in ("store", "rejects"):
            if isinstance(name := settings.get(option), str):
                if name in self._job_names:
                    self.report(call.step, UsageError(f"there is already a result named '{name}': a job's", name))
                self.store(call.step, name, output if option == "store" else rejects.table(call, name))
        return output if runs else call.previous if runs is False else _either(output, call.previous, call.step)

    def runs(self, call: Call, doubt: Doubt) -> bool | None:
        """None if only the run can tell."""
        if call.step.options.get("when") is None:
            return True
        from pipecfg.run.options.when import truth

        condition = self.setting("when", "when", call, doubt)
        return None if isinstance(condition, Unknown) else truth(condition)

    def settings(self, call: Call, doubt: Doubt) -> dict[str, object]:
        given = {name for name, value in call.step.options.items() if value is not None} - {"when", "description"}
        inside = replace(call, names={**call.names, "item": Unknown()}) if "foreach" in given else call
        settings = {
            name: self.setting(option, name, call if option == "foreach" else inside, doubt)
            for option in NESTING
            if option in given
            for name in given & settings_of(option).keys()
        }
        for name in given - settings.keys():
            owners = " or ".join(f"'{option}'" for option in NESTING if name in settings_of(option))
            self.report(call.step, UsageError(f"'{name}' goes with {owners}", name))
        return settings

    def setting(self, option: str, name: str, call: Call, doubt: Doubt) -> object:
        value = call.step.options[name]
        if doubt < Doubt.WILL_NOT_RUN or not isinstance(value, Placeholder):
            try:
                with RunningStep(call).attribute_errors(), suppress(UnknownUntilRun):
                    return setting(option, name, value, call)
            except UsageError as mistake:
                self.report(call.step, *([] if doubt.excuses(mistake) else [mistake]))
        return Unknown()

    def each_item(self, call: Call, settings: dict[str, object], outline: StepOutline, doubt: Doubt) -> object:
        if "foreach" not in settings:
            return self.body(call, outline, doubt)
        from pipecfg.run.options.foreach import combined

        given = settings["foreach"]
        known = isinstance(given, list) and 0 < len(given) <= MAX_ITEMS
        items = given if isinstance(given, list) and known else [Unknown(call.step)]
        doubt = Doubt.WILL_NOT_RUN if given == [] else doubt
        outputs = [self.body(replace(call, names={**call.names, "item": item}), outline, doubt) for item in items]
        with suppress(UsageError, UnknownUntilRun), RunningStep(call).attribute_errors():
            if known and all(isinstance(each, Table) for each in outputs):
                return combined(outputs)
        return Unknown(call.step)

    def body(self, call: Call, outline: StepOutline, doubt: Doubt) -> object:
        per_record = call.step.options.get("per") is not None
        if per_record or doubt is Doubt.WILL_NOT_RUN:
            call = replace(call, previous=Unknown(call.step))
        if not isinstance(call.step, JobSpec):
            self.step(call, outline, doubt)
            return (
                outline.output if not per_record or (outline.strategy and outline.strategy.columns) else call.previous
            )
        if per_record:
            from pipecfg.check.workers import misplaced

            self.report(call.step, *misplaced(call, None))
        output, before = call.previous, None
        for step in call.step.steps:
            output, before = self.perform(call.of(step, output, before), doubt), step
        return call.previous if per_record else output

    def step(self, call: Call, outline: StepOutline, doubt: Doubt) -> None:
        job, files = self.outline.jobs[call.step.job], self.session.files
        if doubt is Doubt.WILL_NOT_RUN:
            blind = with_placeholders_replaced(call.step, lambda each: Broken(each.line, "", each))
            call, files = replace(call, step=blind), Files()
        self.report(call.step, *(each for each in rehearse(call, files, job, outline) if not doubt.excuses(each)))
        if outline.strategy and outline.strategy.traits.ends_run and doubt is not Doubt.WILL_NOT_RUN:
            self._since_stop = Doubt.MAY_NOT_RUN
        if outline.strategy and outline.strategy.sees_store:
            job.follows |= set(self.producers.values())
        if outline.strategy and (named := outline.strategy.traits.names_results):
            with suppress(Exception):  # its arguments have a fault
                self.note_use(outline, map(self.session.result_named, named(outline.arguments)))

    def with_sound_names(self, call: Call, outline: StepOutline) -> Call:
        """Report undefined names, and note the results that are used."""
        step, broken = call.step, []
        for placeholder in step.placeholders():
            has_item = "foreach" in step.options and placeholder not in map(step.options.get, ("when", "foreach"))
            scope = (replace(call, names={**call.names, "item": None}) if has_item else call).scope
            if mistakes := undefined(placeholder, scope, self.config):
                broken.append(placeholder)
                self.report(step, *mistakes)
            else:
                self.note_use(outline, referents(placeholder, scope))

        def unless_broken(placeholder: Placeholder) -> Placeholder:
            return Broken(placeholder.line, "", placeholder) if placeholder in broken else placeholder

        return replace(call, step=with_placeholders_replaced(step, unless_broken)) if broken else call

    def note_use(self, outline: StepOutline, names: Iterable[str | None]) -> None:
        job = self.outline.jobs[outline.step.job]
        for name in self.producers.keys() & names:
            outline.uses.add(name)
            (job.uses if name == self.producers[name] else job.follows).add(self.producers[name])

    def fault(self, step: StepSpec, mistake: UsageError) -> Fault:
        return self.config.fault(step, mistake, self.session.environment.secrets.mask(str(mistake)))

    def report(self, step: StepSpec, *mistakes: UsageError) -> None:
        for mistake in mistakes:
            faults = self.outline.jobs[step.job].lacks if isinstance(mistake, NotFound) else self.outline.faults
            faults.append(self.fault(step, mistake))


def _either(one: object, other: object, step: StepSpec) -> object:
    """What is known of an output that may be either."""
    if not (isinstance(one, Table) and isinstance(other, Table)) or one.open or other.open:
        return Unknown(step)
    if one.type_names() == other.type_names() and other.certain:
        return one
    return reduce(lambda table, name: table.assuming(name), other.names, one).doubted()


class _Uncounted(Rejects):
    def __init__(self) -> None:
        self._last: Table | None = None

    def add(self, step: StepContext, table: Table) -> None:
        self._last = table

    def count(self, step: StepContext, table: Table, rejected: int, kept: int) -> None:
        pass

    def table(self, call: Call, name: str) -> object:
        """Its columns are known if one call of one step fills it."""
        many = isinstance(call.step, JobSpec) or call.names or name in call.session.results
        return (
            Unknown(call.step)
            if self._last is None or many or {"foreach", "when"} & {*call.step.options}
            else self._last
        )
