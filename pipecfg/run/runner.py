"""The step loop."""

from collections import deque
from collections.abc import Container, Sequence
from dataclasses import replace

from pipecfg.errors import StepError
from pipecfg.protocols import Stop, Table
from pipecfg.run.binding import bind
from pipecfg.run.call import Call
from pipecfg.run.declared import as_declared
from pipecfg.run.events import Event
from pipecfg.run.options import wrapped
from pipecfg.run.running import RunningStep
from pipecfg.run.session import Session
from pipecfg.run.values import mapped, taken
from pipecfg.spec.model import Job, Step


class Runner:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._unconfirmed: deque[Event] = deque()  # jobs that have ended, but whose tables may yet fail

    def run(self, jobs: Sequence[Job], input: object, in_use: Container[str]) -> None:
        """A job whose result is `in_use` by a later one is computed only as far as that one needs."""
        try:
            try:
                for job in jobs:
                    self._finish(job, self.perform(Call(self.session, job, input)), in_use=job.name in in_use)
            except Stop as stop:
                self._finish(job, stop.output, in_use=False)
            self._compute_the_rest()
        except StepError as error:
            self._forget_since(error)
            self.session.listeners.tell("on_error", Event(job, error=error))
            raise

    def perform(self, call: Call) -> object:
        """A step or a job, inside its options."""
        self.session.steps_started += 1
        action = self._steps if isinstance(call.step, Job) else _strategy
        return wrapped(action, call.step.options)(call) if call.step.options else action(call)

    def _steps(self, call: Call) -> object:
        assert isinstance(call.step, Job)
        output, before = call.previous, None
        for step in call.step.steps:
            self.session.listeners.tell("before_step", Event(step))
            output, before = self.perform(replace(call, step=step, previous=output, before=before)), step
            self.session.listeners.tell("after_step", Event(step, output))
            self._confirm()
        return output

    def _finish(self, job: Job, output: object, *, in_use: bool) -> None:
        self.session.store(job.name, output)
        if not in_use:
            self._demand(job, output)
        self._unconfirmed.append(Event(job, output))
        self._confirm()

    def _demand(self, job: Step, output: object) -> None:
        with RunningStep(Call(self.session, job, None)).blamed():
            for table in _tables_in(output):
                table.demand()

    def _compute_the_rest(self) -> None:
        self.session.settle()
        for event in reversed(self._unconfirmed):  # named by a later job, which then did not need it
            if not _computed(event.raw):
                self._demand(event.spec, event.raw)
                self.session.settle()
        self._confirm()

    def _confirm(self) -> None:
        while self._unconfirmed and not self.session.backlog and _computed(self._unconfirmed[0].raw):
            self.session.listeners.tell("after_job", self._unconfirmed.popleft())

    def _forget_since(self, error: StepError) -> None:
        """A lazy step fails late, but the store must look as if nothing had run after it."""
        for name, number in self.session.stored_at.items():
            if number >= error.number:
                del self.session.results[name]
        for event in self._unconfirmed:
            if event.job in self.session.results and _computed(event.raw):
                self.session.listeners.tell("after_job", event)


def _strategy(call: Call) -> object:
    """Bind the step's arguments, and call its function."""
    session, scope, context = call.session, call.scope, RunningStep(call)
    with context.blamed():
        strategy = session.registry[call.step.name]
        binding = bind(strategy, call.step, opens_job=call.before is None)
        context.input = binding.input_value(call.previous, scope)
        if call.before and call.previous is None and strategy.input and binding.input is None:
            context.hint = f" (the step before it, '{call.before.name}', returned nothing)"
        context.arguments = arguments = binding.prepared_arguments(scope, context)
        input = binding.prepared_input(context.input, context)
        if not strategy.traits.plans:
            session.settle()  # what it does may be seen, so all before it must have happened
            session.sources.clear()
        output = taken(strategy.call(input, arguments, context))
        return output if strategy.columns is None else as_declared(output, strategy.columns)


def _tables_in(value: object) -> list[Table]:
    found: list[Table] = []
    mapped(value, lambda leaf: found.append(leaf) if isinstance(leaf, Table) else None)
    return found


def _computed(value: object) -> bool:
    return all(table.computed for table in _tables_in(value))
