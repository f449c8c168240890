"""Collect statistics from a run's events: one record for each step, however often the step is called."""

from collections import Counter
from collections.abc import Iterable
from itertools import count
from math import inf
from threading import RLock, get_ident
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

from pipecfg.errors import Fault, StepError
from pipecfg.protocols import Table
from pipecfg.run.events import Event, JobsEvent, PlanEvent, summarize
from pipecfg.spec.model import JobSpec, StepSpec

MAX_ENTRIES = {"steps": 1000, "plans": 200, "files": 200, "errors": 20}


class StepStats:
    """The status, times and counts of a step or a job. A lazy step is `planned` until a plan has computed it."""

    def __init__(self, spec: StepSpec, index: int) -> None:
        self.spec, self.index, self.lazy, self.writes = spec, index, False, False
        self.status, self.in_plan = "not run", False
        self.calls = self.retries = self.skips = self.order = 0
        self.start: float | None = None  # seconds into the run
        self.end: float | None = None
        self.seconds: float | None = None  # its own, without the plans that it waited for
        self.rows: int | None = None
        self.rejected: int | None = None
        self.note: str | None = None
        self.input: str | None = None
        self.output: str | None = None
        self.cache: tuple[bool, str] | None = None

    def transition(self, status: str, *allowed_from: str) -> None:
        """Set the status, but only if the current one is among `allowed_from`."""
        if self.status in allowed_from:
            self.status = status

    def undo_planned(self) -> None:
        """Reset a step that was planned after one that failed, since an eager run would not have reached it."""
        self.transition("unfinished", "planned", "" if self.writes else "succeeded")
        if self.status == "unfinished" and self.calls == 1:
            self.status, self.in_plan, self.calls = "not run", False, 0
            self.start = self.end = self.rows = self.input = self.output = None


class StatsListener:
    """A run listener that keeps the statistics of each step, and the run's plans, files and errors."""

    reads_no_rows = True  # so a read may leave out what the next steps have no use for

    def __init__(self, jobs: Iterable[JobSpec], file: str) -> None:
        self.file = file  # of the config, the only one whose text is kept
        self.jobs = list(jobs)
        specs = [*(step for job in self.jobs for step in job.steps), *self.jobs]
        self.stats = {spec.id: StepStats(spec, index) for index, spec in enumerate(specs)}
        self.lists: dict[str, list[dict[str, Any]]] = {"plans": [], "files": [], "errors": []}
        self.omitted = Counter[str]()
        self.lock = RLock()  # against the threads of `parallel`, and the one that saves progress
        self._started, self._next_order = perf_counter(), count(1).__next__
        self._running: dict[int, tuple[StepStats, float, object]] = {}  # by thread: the step, its start, and its input
        self._waited: dict[int, float] = {}  # by thread: for plans, since that start
        self._uncounted = WeakKeyDictionary[Table, list[StepStats]]()  # weak, so that history holds no rows in memory
        self._lazy: dict[int, StepStats] = {}
        self._last_error: StepError | None = None
        self._failures: set[StepError] = set()  # of jobs side by side, which are kept however many they are
        self._places: dict[str, int] = {}  # of the jobs, if they run side by side

    def now(self) -> float:
        return round(perf_counter() - self._started, 6)

    def before_jobs(self, event: JobsEvent) -> None:
        self._places = {name: place for place, name in enumerate(event.jobs)}

    def before_step(self, event: Event) -> None:
        if stats := self.stats.get(event.spec.id):
            now, thread = self.now(), get_ident()
            with self.lock:
                if not stats.calls:
                    assert event.strategy
                    stats.lazy, stats.writes, stats.start = event.strategy.traits.lazy, event.strategy.writes, now
                    stats.input = self._brief(stats, event.raw_input)
                stats.calls, stats.order = stats.calls + 1, self._next_order()
                stats.rows = None
                stats.status = "failed" if stats.status == "failed" else "running"
                self._running[thread], self._waited[thread] = (stats, now, event.raw_input), 0

    def after_step(self, event: Event) -> None:
        if stats := self.stats.get(event.spec.id):
            with self.lock:
                is_table = isinstance(event.raw, Table)
                self._end_call(get_ident(), lazy=stats.lazy and (is_table or stats.writes))
                stats.transition("planned" if stats.in_plan else "succeeded", "running")
                if stats.calls == 1 and stats.status not in ("skipped", "failed"):
                    stats.output = self._brief(stats, event.raw)
                    if isinstance(event.raw, Table):
                        self._uncounted.setdefault(event.raw, []).append(stats)
                        self._record_row_counts(event.raw)
                stats.transition("succeeded", "skipped" if stats.skips < stats.calls else "")

    def on_skip(self, event: Event) -> None:
        if stats := self.stats.get(event.spec.id):
            with self.lock:
                stats.skips += 1
                self._mark_not_executed(stats, "skipped")

    def on_cache(self, event: Event) -> None:
        if stats := self.stats.get(event.spec.id):
            with self.lock:
                stats.cache = bool(event.hit), event.reason or ""
                if event.hit:
                    self._mark_not_executed(stats, "cached")

    def on_retry(self, event: Event) -> None:
        assert event.error
        with self.lock:
            for key in {event.spec.id, event.error.spec.id} & self.stats.keys():
                self.stats[key].retries += 1
            self._add_error(event.error, retried=True)

    def on_error(self, event: Event) -> None:
        assert event.error
        with self.lock:
            self._last_error = event.error
            self._add_error(event.error, retried=False)
            failed_step = self.stats.get(event.spec.id)
            if running := self._running.get(get_ident()):
                running[0].transition("unfinished", "running")  # it may only have needed the failed step's rows
                self._end_call(get_ident(), lazy=running[0].lazy)
            if failed_step:
                for thread in [thread for thread, running in self._running.items() if running[0] is failed_step]:
                    self._end_call(thread, lazy=failed_step.lazy)
                failed_step.status = "failed"
                begun = [*self._lazy.values(), running[0] if running else failed_step]
                if self._places:  # other jobs have their own ends
                    begun = [stats for stats in begun if stats.spec.job == event.job]
                    begun += (stats for stats in self._steps_in(event.job) if stats.status == "unfinished")
                for stats in begun if failed_step.in_plan else ():
                    if stats.order > failed_step.order:
                        stats.undo_planned()

    def after_failed_job(self, event: Event) -> None:
        """End the calls of a job beside others. Without an error, another job's failure has cut it off."""
        with self.lock:
            for thread, (stats, *_) in list(self._running.items()):
                if stats.spec.job == event.job:
                    stats.transition("unfinished", "running")
                    self._end_call(thread, lazy=stats.lazy)
            if event.error:
                self._failures.add(event.error)
                self.stats[event.spec.id].transition("not run", "succeeded")
            for stats in () if event.error else self._steps_in(event.job):
                if stats.lazy or stats.status == "unfinished":
                    stats.undo_planned()

    def _steps_in(self, job: str) -> list[StepStats]:
        return [stats for spec in self.jobs if spec.name == job for stats in self.steps_of(self.stats[spec.id])]

    def after_plan(self, event: PlanEvent) -> None:
        with self.lock:
            computed = [stats for spec in event.computed() if (stats := self.stats.get(spec.id))]
            for stats in computed if event.succeeded else ():
                stats.transition("succeeded", "" if stats.writes else "planned")
            self._waited[get_ident()] = self._waited.get(get_ident(), 0) + event.seconds
            steps = sorted({stats.index for stats in computed if stats.lazy and stats.index < MAX_ENTRIES["steps"]})
            times = {"start": round(self.now() - event.seconds, 6), "seconds": round(event.seconds, 6)}
            self._add("plans", times | {"steps": steps[:100], "failed": not event.succeeded})

    def on_note(self, event: Event) -> None:
        if stats := self.stats.get(event.spec.id):
            with self.lock:
                stats.note = event.target

    def after_read(self, event: Event) -> None:
        self._add_file("read", event)

    def after_write(self, event: Event) -> None:
        with self.lock:
            if stats := self._add_file("wrote", event):
                stats.transition("succeeded", "planned")
            self._record_row_counts(*self._uncounted)

    def after_reject(self, event: Event) -> None:
        if stats := self.stats.get(event.spec.id):
            with self.lock:
                stats.rejected = (stats.rejected or 0) + (event.rows or 0)

    def after_job(self, event: Event) -> None:
        if stats := self.stats.get(event.spec.id):
            with self.lock:
                stats.rows = event.raw.known_rows if isinstance(event.raw, Table) else event.rows
                stats.transition("succeeded", "not run")
                self._record_row_counts(event.raw)
                for step in self.steps_of(stats):
                    step.transition("succeeded", "planned", "running")  # `stop` never returns

    def add_faults(self, faults: Iterable[Fault]) -> None:
        for fault in (found.seen_from(self.file) for found in faults):
            self._add("errors", {"line": fault.line, "message": fault.message, "frames": "", "retried": False})

    def after_run(self, error: BaseException | None) -> None:
        with self.lock:
            if isinstance(error, StepError) and self._last_error not in error.failures:
                self.on_error(Event(error.spec, error=error))
            final_status = (
                "succeeded" if error is None else "unfinished" if isinstance(error, StepError) else "interrupted"
            )
            for stats in self.stats.values():
                stats.transition(final_status, "running")
                stats.transition("unfinished" if error or self._last_error else "succeeded", "planned")
            for thread, (stats, *_) in list(self._running.items()):
                self._end_call(thread, lazy=stats.lazy)
            self._record_row_counts(*self._uncounted)
            if self._places:  # so that timing does not change the record
                places = {stats.index: self._places.get(stats.spec.job) for stats in self.stats.values()}
                self.lists["files"].sort(key=lambda file: inf if (place := places.get(file["step"])) is None else place)

    def steps_of(self, stats: StepStats) -> list[StepStats]:
        return [self.stats[step.id] for step in stats.spec.steps] if isinstance(stats.spec, JobSpec) else []

    def _mark_not_executed(self, stats: StepStats, status: str) -> None:
        stats.transition(status, "running", "not run")
        for step in self.steps_of(stats):
            step.transition(status, "not run")

    def _end_call(self, thread: int, *, lazy: bool) -> None:
        if running := self._running.pop(thread, None):
            stats, start, input = running
            stats.end = self.now()
            if stats.status in ("skipped", "cached"):
                return
            if lazy:
                stats.in_plan, self._lazy[stats.index] = True, stats
            elif stats.status != "unfinished":
                stats.seconds = (stats.seconds or 0) + max(stats.end - start - self._waited[thread], 0)
            self._record_row_counts(input)

    def _record_row_counts(self, *values: object) -> None:
        for value in values:
            if isinstance(value, Table) and value.known_rows is not None:
                for stats in self._uncounted.pop(value, ()):
                    stats.rows = value.known_rows if stats.calls == 1 else None

    def _brief(self, stats: StepStats, value: object) -> str | None:
        return None if value is None or stats.index >= MAX_ENTRIES["steps"] else safe_brief(value)

    def _add_file(self, verb: str, event: Event) -> StepStats | None:
        with self.lock:
            # A step of another config counts as the step that runs that config.
            running = self._running.get(get_ident())
            stats = self.stats.get(event.spec.id) or (running[0] if running else None)
            file = {"verb": verb, "target": event.target, "rows": event.rows, "step": stats.index if stats else None}
            if file not in self.lists["files"]:
                self._add("files", file)
            return stats

    def _add_error(self, error: StepError, *, retried: bool) -> None:
        fault = error.fault.seen_from(self.file)
        entry = {"line": fault.line, "message": fault.message, "frames": error.frames, "retried": retried}
        self.lists["errors"].append(entry) if error in self._failures and not retried else self._add("errors", entry)

    def _add(self, kind: str, entry: dict[str, Any]) -> None:
        """Append an entry. At the limit, keep the first ones and the last, which may be what ended the run."""
        if len(entries := self.lists[kind]) >= MAX_ENTRIES[kind]:
            self.omitted[kind] += 1
            entries.pop()
        entries.append(entry)


def safe_brief(value: object) -> str:
    """Return `brief(value)`, or the name of the value's type if that fails."""
    try:
        return summarize(value)
    except Exception:  # such as a number with too many digits to print, which is no reason for a run to fail
        return f"a {type(value).__name__}"
