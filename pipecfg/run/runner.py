"""A whole run: its jobs in order or along a flow, their results, and what follows whatever happened."""

import logging
from collections import deque
from collections.abc import Container, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from toolz import groupby

from pipecfg.bind.values import tables_in
from pipecfg.errors import StepError
from pipecfg.protocols import Stop, Table
from pipecfg.run.call import Action, Call
from pipecfg.run.events import Event
from pipecfg.run.options import wrapped
from pipecfg.run.signals import ending_in_order
from pipecfg.run.state import Run
from pipecfg.run.step_context import RunningStep, replayable
from pipecfg.run.steps import perform
from pipecfg.spec.flow import Flow
from pipecfg.spec.model import JobSpec, StepSpec


class Keep(NamedTuple):
    """A program may look at any result afterwards. A command shows only the last, so the others can go."""

    every_result: bool = True
    rows_of_last: int | None = None


@dataclass(frozen=True)
class Programme:
    """What checking has worked out for the run."""

    jobs: Sequence[JobSpec]
    flow: Flow | None
    in_use: Container[str]  # jobs whose results later ones use, which are computed only as far as those need
    last_uses: Mapping[str, str]  # for each result, the last job that may look at it


class Runner:
    def __init__(self, session: Run, programme: Programme, keep: Keep) -> None:
        self.session, self.programme, self.keep = session, programme, keep
        self._ended_at: dict[str, int] = {}
        self._unconfirmed: deque[Event] = deque()  # jobs that have ended, but whose tables may yet fail

    def run(self, input: object) -> None:
        config, resources = self.session.config, self.session.resources
        with ending_in_order() if config.finally_ or resources else nullcontext():
            try:
                self._run(input)
            except BaseException as error:
                resources.close(error)
                raise
            with RunningStep(Call(self.session, StepSpec("close", "resources", None, None), None)).attribute_errors():
                resources.close(None)

    def _run(self, input: object) -> None:
        session, options = self.session, self._apply_settings()
        whole = session.config.sections.get("execution") or StepSpec("execution", "execution", None, None)
        try:
            wrapped(self._attempt, options)(Call(session, whole, input))
        except BaseException as error:
            session.pending.clear()
            if isinstance(error, StepError):
                session.listeners.emit_error(error)
            try:
                self._finally(input)
            except StepError as second:
                session.listeners.emit_error(second)
                logging.getLogger("pipecfg").error(second.headline, extra={"job": second.job, "step": second.step})
            raise
        self._finally(input)

    def _apply_settings(self) -> dict[str, object]:
        """Gives the options of the run as a whole."""
        if not self.session.config.sections:
            return {}
        from pipecfg.run.settings import defaults, section, size_in_bytes

        execution, self.session.defaults = section(self.session, "execution"), defaults(self.session)
        self.session.pending.memory = size_in_bytes(execution["memory"]) if "memory" in execution else None
        retries = execution.get("max_retries")
        return {"timeout": execution.get("timeout"), "retry": retries + 1 if retries else None}

    def _attempt(self, call: Call) -> None:
        self.session.forget_since(0)
        self._unconfirmed.clear()
        try:
            try:
                if self.programme.flow:
                    from pipecfg.run.flow import follow

                    follow(self.programme.flow, self.session, call.previous, self._job)
                else:
                    self._in_file_order(call.previous)
            except Stop:
                pass
            self._compute_the_rest()
        except BaseException as error:
            if isinstance(error, StepError):
                self.session.forget_since(error.number)
            for event in self._unconfirmed:
                if _computed(event.raw) and self._stands(event, error):
                    self.session.listeners.emit("after_job", event)
            raise

    def _stands(self, event: Event, error: BaseException) -> bool:
        return not isinstance(error, StepError) or self._ended_at[event.job] < error.number

    def _in_file_order(self, input: object) -> None:
        jobs, last_uses = self.programme.jobs, self.programme.last_uses
        spent = {} if self.keep.every_result else groupby(last_uses.get, last_uses)
        for job in jobs:
            self._job(Call(self.session, job, input), perform)
            for name in spent.get(job.name, ()) if job is not jobs[-1] else ():
                self.session.forget(name)

    def _job(self, call: Call, action: Action) -> object:
        try:
            output = replayable(action(call), call)
        except Stop as stop:
            self._finish(call.step, stop.output, last=True)
            raise
        self._finish(call.step, output, last=not self.programme.flow and call.step is self.programme.jobs[-1])
        return output

    def _finish(self, job: StepSpec, output: object, *, last: bool) -> None:
        self.session.store(job.name, output)
        self.session.last_job, self._ended_at[job.name] = job.name, self.session.stored_at[job.name]
        if last or not (self.programme.flow or job.name in self.programme.in_use):
            self._demand(job, output, last=last)
        rows = output.known_rows if isinstance(output, Table) else None
        self._unconfirmed.append(Event(job, None if _computed(output) else output, rows=rows))
        self._confirm()

    def _demand(self, job: StepSpec, output: object, *, last: bool) -> None:
        if tables := tables_in(output):
            with RunningStep(Call(self.session, job, None)).attribute_errors():
                for table in tables:
                    table.schedule(None if self.keep.every_result else self.keep.rows_of_last if last else 0)

    def _compute_the_rest(self) -> None:
        """Results that a later job might have needed, but did not."""
        for event in reversed(self._unconfirmed):
            if not _computed(event.raw):
                self._demand(event.spec, event.raw, last=event.job == self.session.last_job)
            self.session.flush()
        self.session.flush()
        self._confirm()

    def _confirm(self) -> None:
        while self._unconfirmed and not self.session.pending and _computed(self._unconfirmed[0].raw):
            self.session.listeners.emit("after_job", self._unconfirmed.popleft())

    def _finally(self, input: object) -> None:
        if job := self.session.config.finally_:
            from pipecfg.run.eager import run_eagerly

            try:
                run_eagerly(perform, Call(replace(self.session, defaults={}), job, input))
            except Stop:
                self.session.flush()


def _computed(value: object) -> bool:
    return all(table.computed for table in tables_in(value))
