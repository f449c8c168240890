"""The step loop."""

from collections import deque
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from toolz import groupby

from pipecfg.errors import StepError
from pipecfg.protocols import Stop, Table
from pipecfg.run.binding import bind
from pipecfg.run.call import Call
from pipecfg.run.declared import as_declared
from pipecfg.run.events import Event
from pipecfg.run.options import wrapped
from pipecfg.run.running import RunningStep
from pipecfg.run.sections import section, size_in_bytes
from pipecfg.run.session import Session
from pipecfg.run.values import mapped, taken
from pipecfg.spec.model import Job, Step


class Keep(NamedTuple):
    """A program may look at any result afterwards. A command shows only the last, so the others can go."""

    every_result: bool = True
    rows_of_last: int | None = None


class Runner:
    def __init__(self, session: Session, keep: Keep) -> None:
        self.session, self._keep = session, keep
        self._unconfirmed: deque[Event] = deque()  # jobs that have ended, but whose tables may yet fail

    def run(self, jobs: Sequence[Job], input: object, last_uses: Mapping[str, str], in_use: Container[str]) -> None:
        """A job whose result is `in_use` by a later one is computed only as far as that one needs.

        `last_uses` has, for each result, the last job that may look at it.
        """
        if memory := section(self.session, "execution").get("memory"):
            self.session.backlog.memory = size_in_bytes(memory)
        spent = groupby(last_uses.get, last_uses) if not self._keep.every_result else {}
        try:
            try:
                for job in jobs:
                    output = self.perform(Call(self.session, job, input))
                    self._finish(job, output, in_use=job.name in in_use, last=job is jobs[-1])
                    del output
                    for name in spent.get(job.name, ()) if job is not jobs[-1] else ():
                        self.session.forget(name)
            except Stop as stop:
                self._finish(job, stop.output, in_use=False, last=True)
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

    def _finish(self, job: Job, output: object, *, in_use: bool, last: bool) -> None:
        self.session.store(job.name, output)
        if not in_use:
            self._demand(job, output, last=last)
        rows = output.known_rows if isinstance(output, Table) else None
        waiting = None if _computed(output) else output
        self._unconfirmed.append(Event(job, waiting, rows=rows, number=self.session.steps_started))
        self._confirm()

    def _demand(self, job: Step, output: object, *, last: bool) -> None:
        keep = None if self._keep.every_result else self._keep.rows_of_last if last else 0
        with RunningStep(Call(self.session, job, None)).blamed():
            for table in _tables_in(output):
                table.demand(keep)

    def _compute_the_rest(self) -> None:
        self.session.settle()
        for event in reversed(self._unconfirmed):  # named by a later job, which then did not need it
            if not _computed(event.raw):
                self._demand(event.spec, event.raw, last=False)
                self.session.settle()
        self._confirm()

    def _confirm(self) -> None:
        while self._unconfirmed and not self.session.backlog and _computed(self._unconfirmed[0].raw):
            self.session.listeners.tell("after_job", self._unconfirmed.popleft())

    def _forget_since(self, error: StepError) -> None:
        """A lazy step fails late, but the store must look as if nothing had run after it."""
        for name, number in list(self.session.stored_at.items()):
            if number >= error.number:
                self.session.forget(name)
        for event in self._unconfirmed:
            if event.number < error.number and _computed(event.raw):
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
