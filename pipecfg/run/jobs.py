"""Runs jobs side by side, and lets a failure stop only the jobs that depend on it.

Each job has a store and pending work of its own. What is still pending when its steps have been called is *parked*.
A job that waits for it carries that out with its own first flush, just as it would in order. Otherwise it is carried
out once all jobs that share a lazy table with it have been called, so that they are computed as one plan.
"""

import heapq
import threading
from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Protocol
from weakref import WeakKeyDictionary

from pipecfg.bind.pipeline import BoundJob, BoundStep, CompiledPipeline
from pipecfg.bind.values import is_computed, tables_in
from pipecfg.errors import Outcome, StepError
from pipecfg.protocols import Stop, Table, TimedOut
from pipecfg.run.events import Event, JobsEvent
from pipecfg.run.options import replayable
from pipecfg.run.state import Run, RunningStep, StepCall, call_outside_steps
from pipecfg.run.steps import run_step
from pipecfg.run.threads import POLL, Task, Unstoppable, run_tasks
from pipecfg.run.waits import Waits, find_waits
from pipecfg.tables.pending import PendingWork

if TYPE_CHECKING:
    from pipecfg.tables.actions import PendingAction

_in_order = partial(sorted, key=attrgetter("place"))


class Schedule(Protocol):
    def __call__(self, run: Run, job: BoundStep, output: object, *, last: bool) -> None:
        """Add a job's result to the run's pending work."""


class _State(Enum):
    WAITING = auto()
    STARTED = auto()
    CALLED = auto()  # all its steps have been, but its tables and its parked work may yet fail
    SUCCEEDED = auto()
    FAILED = auto()
    NOT_RUN = auto()


class _CutOff(BaseException):
    """Unwinds a job because of another's failure. It is no `Exception`, so that no option of a step handles it."""


@dataclass(eq=False, repr=False)
class _Job:
    bound: BoundJob
    place: int
    waits: Waits
    state: _State = _State.WAITING
    blockers: set[tuple["_Job", _State]] = field(default_factory=set)  # the states that other jobs have yet to reach
    followers: list["_Job"] = field(default_factory=list)  # the jobs that wait for it
    users: list["_Job"] = field(default_factory=list)  # those of them that name its results
    viewers: int = 0  # how many jobs may yet look at its results
    before: set["_Job"] = field(default_factory=set)  # those whose parked work comes before its own
    run: Run | None = None
    is_calling: bool = False  # its steps
    is_lazy: bool = False  # it has stored a table whose rows are not at hand
    output: object = None
    parked: list["PendingAction"] = field(default_factory=list)
    computing: int | None = None  # the thread that has taken its parked work
    is_settled: bool = False  # its parked work is done, and all that comes before it
    reason: str = ""  # why it has failed, or was not run

    @property
    def has_ended_badly(self) -> bool:
        return self.state in (_State.FAILED, _State.NOT_RUN)


@dataclass(eq=False, repr=False, kw_only=True)
class _JobWork(PendingWork):
    """A job's pending work, which follows the parked work of the jobs before it."""

    scheduler: "Scheduler"
    job: _Job

    @property
    def has_writes(self) -> bool:
        return super().has_writes or (self.job.is_calling and self.scheduler.has_writes_before(self.job))

    def flush(self, *more: "PendingAction") -> None:
        if self.job.is_calling and (self.job.before or self.job.has_ended_badly):
            own, self.actions = [*self.actions, *more], []
            self.scheduler.compute(self.job.before, self.job, own)
        elif len(more) == 1 and more[0].keeps_rows and not self.actions:  # which another job may be computing too
            with self.scheduler.table_locks.setdefault(table := more[0].table, threading.RLock()):
                if table.plan.materialized is None:
                    super().flush(*more)
        else:
            super().flush(*more)


class Scheduler:
    """One attempt at a run's jobs."""

    def __init__(self, run: Run, pipeline: CompiledPipeline, schedule: Schedule, *, muted: bool, frees: bool) -> None:
        """If it `frees`, a result is dropped once no job may look at it any more."""
        self._run, self._pipeline, self._schedule, self._muted, self._frees = run, pipeline, schedule, muted, frees
        waits = find_waits(pipeline, run)
        self._jobs = {name: _Job(job, place, waits[name]) for place, (name, job) in enumerate(pipeline.jobs.items())}
        self._by_step = {step.spec.id: job for job in self._jobs.values() for step in (job.bound, *job.bound.steps)}
        self._used = {name for job in pipeline.jobs.values() for name in job.uses}  # computed only as far as needed
        for job in self._jobs.values():
            self._link(job)
        if last := pipeline.finally_:
            for job in self._named(self._jobs if last.sees_store else last.results_from & self._jobs.keys()):
                job.viewers += 1
        self._all = list(self._jobs.values())
        self._ready = [job.place for job in self._all if not job.blockers]  # a heap
        self._last = self._all[-1]  # whose result is the run's
        self._unconfirmed: list[_Job] = []
        self._failures: dict[_Job, list[StepError]] = {}
        self._is_halted = self.has_stopped = False
        self._lock = threading.RLock()
        self._changed, self._more_is_ready = threading.Condition(self._lock), threading.Event()
        self.table_locks = WeakKeyDictionary[object, threading.RLock]()

    def _link(self, job: _Job) -> None:
        waits = job.waits
        job.before = set(self._named(waits.needs | waits.after))
        # A job holds its place while it waits for its turn, so those before it must have theirs.
        in_turn = set(self._named(set().union(*waits.turns.values()))) - job.before
        job.blockers = {(other, _State.CALLED) for other in job.before} | {(other, _State.STARTED) for other in in_turn}
        for other in job.before | in_turn:
            other.followers.append(job)
        for other in self._named(waits.uses):
            other.users.append(job)
        for other in self._named(waits.sees):
            other.viewers += 1

    def _named(self, names: Iterable[str]) -> list[_Job]:
        return [self._jobs[name] for name in names]

    def execute(self, input: object) -> None:
        """Run the jobs and store their results. Raise the failure of the first job that has one."""
        run, number = self._run, self._run.store.next_number()
        run.listeners.emit("before_jobs", JobsEvent(list(self._jobs)))
        run.listeners.insert(0, turns := SimpleNamespace(before_step=self._await_turn))
        try:
            run_tasks(partial(self._next_task, input), run.limit.size or 1, run.limit, self._more_is_ready)
            self._compute_the_rest(self._unconfirmed, results=not self._is_halted)
        except TimedOut:  # this may be a thread that the run has left behind
            raise
        except BaseException:
            self._store_results(number)
            raise
        finally:
            run.listeners.remove(turns)
        self._store_results(number)
        if failures := self.failures():
            raise failures[0]

    def failures(self) -> list[StepError]:
        return list(dict.fromkeys(error for job in self._all for error in self._failures.get(job, ())))

    def outcomes(self) -> dict[str, Outcome]:
        statuses = {_State.SUCCEEDED: "succeeded", _State.FAILED: "failed", _State.STARTED: "unfinished"}
        return {name: Outcome(statuses.get(job.state, "not run"), job.reason) for name, job in self._jobs.items()}

    def _store_results(self, number: int) -> None:
        """Give the run the results in the order of their jobs, as if all had been stored at that number."""
        ended = (job for job in self._all if not job.is_calling and job.state is not _State.NOT_RUN)
        with RunningStep(call_outside_steps(self._run, "execution", "execution")):
            self._run.store.take_over([job.run.store for job in ended if job.run], number)

    def _next_task(self, input: object) -> Task | None:
        with self._lock:
            while self._ready and not self._is_halted:
                if (job := self._all[heapq.heappop(self._ready)]).state is _State.WAITING:
                    job.state, job.is_calling = _State.STARTED, True
                    self._unblock(job, _State.STARTED)
                    return partial(self._run_job, job, input)
        return None

    def _unblock(self, job: _Job, *reached: _State) -> None:
        for follower in job.followers:
            if follower.blockers:
                follower.blockers.difference_update((job, state) for state in reached)
                if not follower.blockers:
                    heapq.heappush(self._ready, follower.place)
                    self._more_is_ready.set()
        self._changed.notify_all()

    def _run_job(self, job: _Job, input: object) -> None:
        try:
            if group := self._call(job, input):
                self._compute_the_rest(group)
        except Exception:  # such as a hook's
            with self._lock:
                self._is_halted, job.is_calling = True, False
                if job.state is _State.STARTED:
                    self._cut_off(job, "")
            raise

    def _call(self, job: _Job, input: object) -> list[_Job]:
        """Call a job's steps, and park what they leave. Return the jobs that are to be computed now."""
        stops = False
        try:
            run = job.run = self._run_of(job)
            call = StepCall(run, job.bound, input, muted=self._muted or job.bound.name in self._pipeline.muted)
            try:
                output = replayable(run_step(call), call)
            except Stop as stop:
                output, stops = stop.output, True
            self._store(job, run, output, stops=stops)
        except StepError as error:
            with self._lock:
                self._fail(self._by_step.get(error.spec.id, job), error)
                self._cut_off(job, "")
        except _CutOff:
            pass
        with self._lock:
            job.is_calling = False
            self._free_after(job)
            if job.has_ended_badly:
                self._announce_end(job)
                return []
            job.state, job.parked, run.pending.actions = _State.CALLED, run.pending.actions, []
            self._unconfirmed.append(job)
            self._unblock(job, *([] if stops else [_State.CALLED]))
            self._confirm([*self._named(job.waits.uses), job])
            return self._complete_group(job)

    def _run_of(self, job: _Job) -> Run:
        run, seen = self._run, _in_order(self._named(job.waits.sees))
        pending = _JobWork(run.pending.engine, run.pending.memory, run.pending.cache, scheduler=self, job=job)
        lost = {name: other.bound.name for other in seen if other.has_ended_badly for name in other.bound.stores}
        own = replace(run, pending=pending, left_out={**run.left_out, **lost} if lost else run.left_out)
        with RunningStep(StepCall(own, job.bound, None)), self._lock:
            own.store = run.store.after([other.run.store for other in seen if other.run and not other.has_ended_badly])
        return own

    def _await_turn(self, event: Event) -> None:
        job = self._by_step[event.spec.id]
        if not (earlier := self._named(job.waits.turns.get(event.spec.id, ()))):
            return
        with self._lock:
            while any(other.state is _State.STARTED or other.is_calling for other in earlier):
                self._changed.wait(POLL)
            job.before.update(earlier)

    def _store(self, job: _Job, run: Run, output: object, *, stops: bool) -> None:
        name = job.bound.name
        if stops:
            self.has_stopped, self._last = True, job
            if run.journal and not run.path:
                run.journal.stopped_by = name
        run.store.put(name, output)
        job.output, run.store.last_job = output, name
        if job.users:
            job.is_lazy = any(table.is_lazy for table in tables_in([run.store.results[n] for n in run.store.stored_at]))
        if job is self._last or name not in self._used:
            self._schedule(run, job.bound, output, last=job is self._last)

    def _free_after(self, job: _Job) -> None:
        if not self._frees:
            return
        if job.run and isinstance(results := job.run.store.results, ChainMap):
            del results.maps[1:]
        seen = self._named(job.waits.sees)
        for other in seen:
            other.viewers -= 1
        for other in (job, *seen):
            if other.run and not (other.viewers or other.is_calling or other is self._last):
                other.run.store.roll_back(0)

    def _complete_group(self, job: _Job) -> list[_Job]:
        """Return the jobs that share lazy tables with this one, unless one of them has yet to be called."""
        group = [job]
        known = {job}
        for member in group:
            lazy = (other for other in self._named(member.waits.uses) if other.is_lazy)
            for other in (*(reversed(member.users) if member.is_lazy else ()), *lazy):
                if other.state in (_State.WAITING, _State.STARTED):
                    return []
                if other not in known:
                    known.add(other)
                    group.append(other)
        return [member for member in group if member.state is _State.CALLED]

    def _compute_the_rest(self, jobs: Iterable[_Job], *, results: bool = True) -> None:
        """Carry out these jobs' parked work, and compute the `results` that a later job might have needed."""
        jobs = _in_order(jobs)
        if results and jobs:
            self._park_result(jobs[-1])  # so that it shares the pass
        self.compute(jobs)
        for job in reversed(jobs) if results else ():
            for table in tables_in(job.output):
                table.is_pending = False  # with a job that has failed, if at all
            if self._park_result(job):
                self.compute([job])

    def _park_result(self, job: _Job) -> bool:
        with self._lock:
            if job.state is not _State.CALLED or is_computed(job.output) or not job.run:
                return False
            try:
                self._schedule(job.run, job.bound, job.output, last=job is self._last)
            except StepError as error:
                self._fail(self._by_step.get(error.spec.id, job), error)
            job.parked, job.run.pending.actions = job.parked + job.run.pending.actions, []
            job.is_settled &= not job.parked
            return True

    def has_writes_before(self, job: _Job) -> bool:
        with self._lock:
            earlier = _unsettled(job.before)
            return any(other.computing or any(action.writes for action in other.parked) for other in earlier)

    def compute(self, jobs: Iterable[_Job], caller: _Job | None = None, own: Sequence["PendingAction"] = ()) -> None:
        """Carry out, in one pass, the work that these jobs and those before them have parked, and the caller's own."""
        thread = threading.get_ident()
        with self._lock:
            while any(job.computing not in (None, thread) for job in _unsettled(jobs)):
                self._changed.wait(POLL)
            taken = _in_order(job for job in _unsettled(jobs) if job.parked and not job.computing)
            actions = [(job, action) for job in taken for action in job.parked]
            for job in taken:
                job.computing, job.parked = thread, []
        failure = None
        if taken:
            try:
                failure = self._carry_out([*actions, *((caller, action) for action in own if caller)], caller)
            finally:
                with self._lock:
                    for job, action in actions:
                        job.computing = None
                        if not action.is_done:
                            self._cut_off(job, "")
                    self._changed.notify_all()
        with self._lock:
            if caller:
                self._confirm(_unsettled(jobs))
                caller.before -= {job for job in caller.before if job.is_settled or job.has_ended_badly}
        if caller and caller.has_ended_badly:
            raise _CutOff
        try:
            if failure:
                raise failure
            if caller and caller.run and not taken:
                self._plain_work([caller]).flush(*own)
        finally:
            if taken or not caller:
                with self._lock:
                    self._confirm(self._unconfirmed)

    def _carry_out(self, actions: list[tuple[_Job, "PendingAction"]], caller: _Job | None) -> StepError | None:
        """Carry out the actions of all jobs that no failure stops. Return the caller's own failure, if any."""
        failure, work = None, self._plain_work(job for job, _ in actions)
        while actions := [
            (job, action)
            for job, action in actions
            if not (action.is_done or job.has_ended_badly or (failure and job is caller))
        ]:
            try:
                work.flush(*(action for _, action in actions))
            except StepError as error:
                left = [job for job, action in actions if not action.is_done]
                with self._lock:
                    culprit = self._by_step.get(error.spec.id)
                    culprit = left[0] if culprit is None or culprit.has_ended_badly else culprit
                    if culprit is caller and not failure:
                        failure = error
                        continue
                    self._fail(culprit, error)
                    for job in () if self._run.keeps_going else left:
                        if job.place > culprit.place:
                            self._cut_off(job, "")
        return failure

    def _plain_work(self, jobs: Iterable[_Job]) -> PendingWork:
        cache = next(filter(None, (job.run.pending.cache for job in jobs if job.run)), None)
        return PendingWork(self._run.pending.engine, self._run.pending.memory, cache)

    def _confirm(self, jobs: Iterable[_Job]) -> None:
        """Announce those of these jobs that can no longer fail."""
        for job in _in_order(job for job in jobs if job.state is _State.CALLED):
            is_next = all(other.is_settled or other.has_ended_badly for other in job.before)
            job.is_settled = is_next and not (job.parked or job.computing)
            if job.is_settled and is_computed(output := job.output):
                job.state, job.output = _State.SUCCEEDED, None
                self._unconfirmed.remove(job)
                rows = output.known_rows if isinstance(output, Table) else None
                self._run.listeners.emit("after_job", Event(job.bound.spec, rows=rows))

    def _fail(self, job: _Job, error: StepError) -> None:
        """Record a job's failure, and cut off those that depend on it."""
        if job.has_ended_badly:
            return
        self._failures[job], error.others = error.failures, []  # a config that runs as a step may have several
        self._is_halted |= not self._run.keeps_going or isinstance(error.__cause__, Unstoppable)
        if job.run:
            job.run.store.roll_back(error.number)
            job.run.store.rejected = [
                entry for entry in job.run.store.rejected if entry.name in job.run.store.stored_at
            ]
        self._end(job, _State.FAILED, error.reason.partition("\n")[0])
        self._cut_off_followers(job, f"needs '{job.bound.name}'")

    def _cut_off(self, job: _Job, reason: str) -> None:
        if not job.has_ended_badly:
            self._end(job, _State.NOT_RUN, reason)
            self._cut_off_followers(job, reason or f"needs '{job.bound.name}'")

    def _cut_off_followers(self, job: _Job, reason: str) -> None:
        stopped = [job]
        known = {job}
        for earlier in stopped:
            for follower in earlier.followers:
                if follower not in known and (earlier.bound.name in follower.waits.needs or not self._run.keeps_going):
                    known.add(follower)
                    stopped.append(follower)
        for follower in stopped:
            if not follower.has_ended_badly and follower.state is not _State.SUCCEEDED:
                self._end(follower, _State.NOT_RUN, reason)

    def _end(self, job: _Job, state: _State, reason: str) -> None:
        if job.state is _State.CALLED:
            self._unconfirmed.remove(job)
        job.state, job.reason, job.parked, job.output = state, reason, [], None
        self._unblock(job, _State.STARTED, _State.CALLED)
        if not job.is_calling:
            self._announce_end(job)

    def _announce_end(self, job: _Job) -> None:
        error = next(iter(self._failures.get(job, ())), None)
        self._run.listeners.emit("after_failed_job", Event(job.bound.spec, error=error))


def _unsettled(jobs: Iterable[_Job]) -> list[_Job]:
    """Return those of these jobs, and of the jobs before them, whose parked work may not be done."""
    found = [job for job in jobs if job.state is _State.CALLED and not job.is_settled]
    known = set(found)
    for job in found:
        new = [other for other in job.before - known if other.state is _State.CALLED and not other.is_settled]
        found += new
        known.update(new)
    return found
