"""Runs a compiled pipeline: its jobs in order, side by side or along a flow, and then its `finally`."""

import logging
import signal
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from pipecfg.bind.pipeline import BoundStep, CompiledPipeline
from pipecfg.bind.registry import Registry
from pipecfg.bind.scope import Environment
from pipecfg.bind.user_modules import UserModules
from pipecfg.bind.values import is_computed, tables_in
from pipecfg.engines import to_install
from pipecfg.errors import ConfigError, StepError, headlines
from pipecfg.protocols import EngineSettings, Stop, Table, TimedOut, deadline, run_ends
from pipecfg.run.events import Event
from pipecfg.run.options import replayable, run_eagerly, with_options
from pipecfg.run.resources import Resources, Wait
from pipecfg.run.state import Action, Host, Run, RunningStep, StepCall, call_outside_steps
from pipecfg.run.steps import run_step
from pipecfg.spec.model import Config

if TYPE_CHECKING:
    from pipecfg.run.jobs import Scheduler


class Keep(NamedTuple):
    """Which results outlast the run. A program may look at any of them, but a command shows only the last."""

    every_result: bool = True
    rows_of_last: int | None = None
    after_write: bool = True  # whether the last result is wanted also if its job ends by writing it


class _Finished(NamedTuple):
    """A job whose steps have all been called, but whose tables may yet fail."""

    job: BoundStep
    event: Event
    number: int


def new_run(
    config: Config,
    host: Host,
    overrides: Mapping[str, object],
    wait: Wait | None = None,
    modules: UserModules | None = None,
) -> Run:
    """Return a run of the config. `wait` awaits on the caller's event loop; `modules` are imports not used yet."""

    def open_resource(name: str) -> object:
        from pipecfg.run.settings import bind_resource

        return bind_resource(run, config.resources[name])()

    run = Run(
        config,
        host,
        modules or UserModules(config.modules_folder or config.folder, list(config.modules)),
        Registry(host.strategies, host.substitute),
        Environment(config.environment, overrides, host.secrets),
        Resources({name: partial(open_resource, name) for name in config.resources} | host.resources, wait),
    )
    run.listeners.wait, run.pending.engine = run.resources.wait, host.engine or EngineSettings()
    return run


class Runner:
    def __init__(self, run: Run, pipeline: CompiledPipeline, keep: Keep, *, muted: bool = False) -> None:
        self.run, self.pipeline, self.keep, self.muted = run, pipeline, keep, muted
        self._used = {name for job in pipeline.jobs.values() for name in job.uses}  # computed only as far as needed
        self._stopped = False
        self._unconfirmed: deque[_Finished] = deque()
        self._scheduler: Scheduler | None = None  # of the latest attempt, unless the jobs simply run in order

    def execute(self, input: object) -> None:
        run = self.run
        if advice := to_install(run.pending.engine):
            raise ConfigError([run.config.document.fault(None, advice)])
        run.left_out = self.pipeline.left_out
        run.unseen_writes = {} if run.host.substitute else _unseen_writes(self.pipeline, self.keep)
        if run.host.cache_tables:
            run.pending.cache = run.cache
        with _under_way(), _sigterm_unwinds() if self.pipeline.finally_ or run.resources else nullcontext():
            try:
                self._run_attempts(input)
                if run.loads:
                    run.loads.finish(stopped=self._stopped)
            except BaseException as error:
                with _sigterm_deferred():
                    self._clean_up_after(error, input)
                raise
            with _sigterm_deferred():
                self._clean_up(input)

    def _run_attempts(self, input: object) -> None:
        settings = self.run.config.sections.get("execution")
        if settings:
            with_options(self._run_jobs, self.pipeline.options)(StepCall(self.run, BoundStep(settings), input))
        else:
            self._run_jobs(call_outside_steps(self.run, "execution", "execution", previous=input))

    def _run_jobs(self, call: StepCall) -> None:
        store = self.run.store
        store.roll_back(call.number)
        self._unconfirmed.clear()
        is_apart = (self.run.limit.size or 1) > 1 or self.run.keeps_going
        if is_apart and len(self.pipeline.jobs) > 1 and not self.pipeline.config.flow:
            self._run_apart(call.previous)
            return
        try:
            try:
                if self.pipeline.follows_flow:
                    from pipecfg.run.flow import follow_flow

                    follow_flow(self.pipeline, self.run, call.previous, self._run_job)
                else:
                    self._run_in_order(call.previous)
            except Stop:
                self._stopped = True
            self._compute_the_rest()
        except BaseException as error:
            if isinstance(error, StepError):
                store.roll_back(error.number)
                # Only then: an interrupt may have cut any of the pending writes short.
                for _, event, number in self._unconfirmed:
                    if is_computed(event.raw) and number < error.number:
                        self.run.listeners.emit("after_job", event)
            raise

    def _run_apart(self, input: object) -> None:
        from pipecfg.run.jobs import Scheduler

        frees = not (self.keep.every_result or self.run.loads)
        self._scheduler = Scheduler(self.run, self.pipeline, self._schedule, muted=self.muted, frees=frees)
        self._scheduler.execute(input)
        self._stopped = self._scheduler.has_stopped

    def _run_in_order(self, input: object) -> None:
        store, jobs = self.run.store, list(self.pipeline.jobs.values())
        # A load may run earlier jobs again, for a target that has another mark.
        spent = {} if self.keep.every_result or self.run.loads else _last_uses(self.pipeline)
        for job in jobs:
            previous = store.results[job.input_from] if job.input_from else input
            self._run_job(StepCall(self.run, job, previous), run_step, last=job is jobs[-1])
            for name in spent.get(job.name, ()) if job is not jobs[-1] else ():
                store.remove(name)

    def _run_job(self, call: StepCall, action: Action, *, last: bool = False) -> object:
        call.muted = self.muted or call.spec.name in self.pipeline.muted
        try:
            output = replayable(action(call), call)
        except Stop as stop:
            self._store(call.step, stop.output, last=True, stops=True)
            raise
        self._store(call.step, output, last=last)
        return output

    def _store(self, job: BoundStep, output: object, *, last: bool, stops: bool = False) -> None:
        store, name = self.run.store, job.spec.name
        if self.run.journal and not self.run.path:
            self.run.journal.stopped_by = name if stops else None
        store.put(name, output)
        store.last_job = name
        if last or not (self.pipeline.follows_flow or name in self._used):
            self._schedule(self.run, job, output, last=last)
        rows = output.known_rows if isinstance(output, Table) else None
        event = Event(job.spec, None if is_computed(output) else output, rows=rows)
        self._unconfirmed.append(_Finished(job, event, store.stored_at[name]))
        self._confirm()

    def _schedule(self, run: Run, job: BoundStep, output: object, *, last: bool) -> None:
        if tables := tables_in(output):
            with RunningStep(StepCall(run, job, None)):
                for table in tables:
                    table.schedule(None if self.keep.every_result else self.keep.rows_of_last if last else 0)

    def _compute_the_rest(self) -> None:
        """Compute the results that a later job might have needed, but did not."""
        for job, event, _ in reversed(self._unconfirmed):
            if not is_computed(event.raw):
                self._schedule(self.run, job, event.raw, last=event.job == self.run.store.last_job)
            self.run.pending.flush()
        self.run.pending.flush()
        self._confirm()

    def _confirm(self) -> None:
        """Announce the jobs that can no longer fail."""
        while self._unconfirmed and not self.run.pending.actions and is_computed(self._unconfirmed[0].event.raw):
            self.run.listeners.emit("after_job", self._unconfirmed.popleft().event)

    def _clean_up(self, input: object) -> None:
        try:
            self._run_finally(input, None)
        except BaseException as error:
            self.run.resources.close(error)
            raise
        with RunningStep(call_outside_steps(self.run, "close", "resources")):
            self.run.resources.close(None)

    def _clean_up_after(self, error: BaseException, input: object) -> None:
        run = self.run
        run.pending.discard()
        try:
            for failure in self._all_failures(error):
                run.listeners.emit_error(failure)
            self._run_finally(input, error)
        except StepError as second:
            run.listeners.emit_error(second)
            logging.getLogger("pipecfg").error(second.headline, extra={"job": second.job, "step": second.step})
        finally:
            run.resources.close(error)

    def _all_failures(self, error: BaseException) -> list[StepError]:
        """Return the failure of each job, and have the error that ends the run tell of them all."""
        failures = self._scheduler.failures() if self._scheduler else []
        if not isinstance(error, StepError):
            return failures
        if self._scheduler:
            error.others = [failure for failure in failures if failure is not error]
            error.outcomes = self._scheduler.outcomes()
        return error.failures

    def _run_finally(self, input: object, error: BaseException | None) -> None:
        if job := self.pipeline.finally_:
            environment = self.run.environment
            status = "succeeded" if error is None else "failed" if isinstance(error, Exception) else "interrupted"
            reason = environment.secrets.mask("; ".join(headlines(error))) if isinstance(error, Exception) else None
            try:
                # It runs again after a resumed run, unless it is part of a step that has succeeded.
                run = self.run
                if not (run.path and error is None):
                    run = replace(run, journal=run.journal and run.journal.for_finally(), loads=None)
                with environment.after_run(status, reason):
                    variables = copy_context()
                    if isinstance(error, TimedOut):  # by the time limit of the step that runs this config
                        variables.run(deadline.set, inf)
                    variables.run(run_eagerly, run_step, StepCall(run, job, input, muted=self.muted))
            except Stop:
                self.run.pending.flush()


@contextmanager
def _under_way() -> Iterator[None]:
    """Add this run to `run_ends` while the block lasts."""
    ended = threading.Event()
    token = run_ends.set((*run_ends.get(), ended))
    try:
        yield
    finally:
        ended.set()
        run_ends.reset(token)


def _unseen_writes(pipeline: CompiledPipeline, keep: Keep) -> dict[str, BoundStep]:
    """Return, by job, the `write` that ends it after another step, if nothing may look at the rows that it hands on."""
    if keep.every_result or pipeline.config.flow or any(job.sees_store for job in pipeline.all_jobs):
        return {}
    seen = {name for job in pipeline.all_jobs for name in job.results_from}
    seen |= set(list(pipeline.jobs)[-1:] if keep.after_write else ())
    return {
        name: last
        for name, job in pipeline.jobs.items()
        for last in job.steps[1:][-1:]
        if name not in seen and job.options.keys().isdisjoint({"store", "cache", "per", "rejects"})
        if last.strategy.name == "write" and last.strategy.traits.declared
        if not any("previous" in placeholder.names for placeholder in last.spec.placeholders())
    }


def _last_uses(pipeline: CompiledPipeline) -> dict[str, list[str]]:
    """Return, for each job, the results that no job after it may look at."""
    jobs = pipeline.all_jobs
    places = {job.name: place for place, job in enumerate(jobs)}
    last_to_see_all = max((places[step.spec.job] for step in pipeline.steps() if step.strategy.sees_store), default=0)
    last = {job.name: max(place, last_to_see_all) for place, job in enumerate(jobs)}
    for place, job in enumerate(jobs):
        last |= {name: max(last[name], place) for name in job.depends_on if name in last}
    by_result: dict[str, int] = {}
    for job in jobs:
        by_result |= {name: max(by_result.get(name, 0), last[job.name]) for name in job.stores}
    spent: dict[str, list[str]] = {}
    for name, place in by_result.items():
        spent.setdefault(jobs[place].name, []).append(name)
    return spent


class _Terminated(BaseException):
    pass


class _SigtermHandler:
    def __init__(self) -> None:
        self.received = 0
        self.deferring = 0  # how many blocks ask for it

    def __call__(self, *_: object) -> None:
        self.received += 1
        if not self.deferring or self.received > 1:
            raise _Terminated


@contextmanager
def _sigterm_unwinds() -> Iterator[None]:
    """Let SIGTERM unwind the block, as Ctrl-C does, unless the program handles the signal itself."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _SigtermHandler())
    try:
        yield
    except _Terminated:
        raise SystemExit(128 + signal.SIGTERM) from None
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def _sigterm_deferred() -> Iterator[None]:
    """Let the block finish before a first SIGTERM takes effect. A second one ends it at once."""
    handler = signal.getsignal(signal.SIGTERM)
    if not isinstance(handler, _SigtermHandler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = handler.received
    handler.deferring += 1
    try:
        yield
    finally:
        handler.deferring -= 1
        if handler.received > before and not handler.deferring:
            raise _Terminated
