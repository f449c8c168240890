"""Goes through a config as the runner will, but calls only the strategies that merely plan.

So the columns at each step come from the very code that will compute them. Whatever depends on
rows or on the user's functions is `Unknown`, and nothing unknown is ever a fault.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pipecfg.bind.scope import Names, Unknown
from pipecfg.check.dependencies import Files
from pipecfg.check.names import undefined
from pipecfg.check.outline import Outline
from pipecfg.check.walk import Doubt, Walk
from pipecfg.errors import NotFound, UsageError
from pipecfg.protocols import PendingWork, UnknownUntilRun
from pipecfg.run.call import Call
from pipecfg.run.resources import Resources
from pipecfg.run.state import Run
from pipecfg.spec.flow import Flow
from pipecfg.spec.model import StepSpec
from pipecfg.spec.templates import placeholders


def check(session: Run, input: object) -> Outline:
    resources = Resources({})
    dry = replace(
        session,
        pending=PendingWork(dry=True, engine=session.engine),
        results={},
        resources=resources,
        files=session.files or Files(),
    )
    resources.factories = {name: partial(_planned, dry, name) for name in session.resources}
    checker = _Checker(dry)
    if not checker.opens_with_list_shorthand():
        checker.settings()
        checker.jobs(input)
    return checker.outline


def _planned(session: Run, name: str) -> object:
    """A resource whose type merely plans, so that steps can be checked against it. Any other is not known yet."""
    from pipecfg.run.settings import open_resource

    try:
        spec = None if name in session.provided else session.config.resources.get(name)
        if spec and session.registry.resource_type(spec.name).traits.plans:
            return open_resource(session, spec)
    except NotFound:
        raise
    except UsageError:  # reported once, where it is declared
        pass
    raise UnknownUntilRun


class _Checker:
    def __init__(self, session: Run) -> None:
        self.session, self.config = session, session.config
        self.outline = Outline(list(session.config.faults))
        self.walk = Walk(session, self.outline)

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

    def settings(self) -> None:
        session, scope = self.session, self.session.environment.scope({})
        anywhere = StepSpec("environment", "environment", None, None)
        for name, value in session.environment.declared.items():
            self.value(anywhere, value, scope, lambda name=name: session.environment[name])  # type: ignore[misc]
        if self.config.sections or self.config.resources:
            from pipecfg.run.settings import choose_engine, defaults, resource_arguments, section

            def validate(name: str) -> None:
                section(session, name)
                if name == "execution":
                    choose_engine(session)

            for name, spec in self.config.sections.items():
                self.value(spec, spec.shorthand, scope, lambda name=name: validate(name))  # type: ignore[misc]
            for spec in self.config.resources.values():
                self.value(spec, dict(spec.arguments), scope, lambda spec=spec: resource_arguments(session, spec))  # type: ignore[misc]
            with suppress(UsageError, UnknownUntilRun):
                session.defaults = defaults(session)

    def value(self, spec: StepSpec, value: object, scope: Names, work_out: Callable[[], object]) -> None:
        mistakes = [mistake for each in placeholders(value) for mistake in undefined(each, scope, self.config)]
        try:
            work_out()
        except UnknownUntilRun:
            pass
        except UsageError as mistake:
            needed_only_if_used = isinstance(mistake, NotFound) and spec.name not in self.config.sections
            mistakes = mistakes or ([] if needed_only_if_used else [mistake])
        self.outline.faults += (self.walk.fault(spec, mistake) for mistake in mistakes)

    def jobs(self, input: object) -> None:
        if self.config.flow:
            self.along(self.config.flow, input)
        for job in self.config.jobs:
            if self.config.has_flow and job.name not in self.outline.jobs:  # its place in the flow is at fault
                self.may_have_run(each.name for each in self.config.jobs)
                self.walk.job(job, Unknown(), Doubt.MAY_FAIL)
            elif not self.config.has_flow:
                self.walk.job(job, input)
        if self.config.finally_:
            self.walk.job(self.config.finally_, input, Doubt.MAY_FAIL)

    def along(self, flow: Flow, input: object) -> None:
        from pipecfg.check.flow import Routes

        routes, jobs = Routes(flow), {job.name: job for job in self.config.jobs}
        self.outline.faults += routes.faults(self.config)
        certain = routes.certain()
        for name in routes.order():
            self.may_have_run(before := routes.before(name))
            source = routes.only_source(name)
            previous = self.session.results[source] if source else Unknown() if before else input
            self.walk.job(jobs[name], previous, Doubt.NONE if name in certain else Doubt.MAY_FAIL)
            result = self.session.results[name]
            if name in before:  # in a loop, each round may give another value
                self.session.results[name] = result = Unknown(jobs[name])
            scope = Call(self.session, jobs[name], result).scope
            for path in flow.leaving(name):
                self.value(StepSpec("flow", name, path.line, path.line), path.value, scope, lambda: None)

    def may_have_run(self, names: Iterable[str]) -> None:
        """Their results can be named, even those of jobs that a loop reaches later."""
        wanted = set(names)
        for job in (job for job in self.config.jobs if job.name in wanted):
            stored = (step.options.get(option) for step in (job, *job.steps) for option in ("store", "rejects"))
            for name in (job.name, *stored):
                if isinstance(name, str):
                    self.session.results.setdefault(name, Unknown(job))
