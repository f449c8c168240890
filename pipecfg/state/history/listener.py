"""Follows a run's events. It keeps one note for each step of the config, however often that step is called."""

from collections import Counter
from collections.abc import Iterable
from itertools import count
from threading import RLock, get_ident
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

from pipecfg.bind.registry import Registry
from pipecfg.errors import Fault, StepError
from pipecfg.protocols import Table, Traits
from pipecfg.run.brief import brief
from pipecfg.run.events import Event, PlanEvent
from pipecfg.spec.model import JobSpec, StepSpec

MOST = {"steps": 1000, "plans": 200, "files": 200, "errors": 20}


class Note:
    """What became of a step or a job. A lazy step is `planned` until a plan has computed it."""

    def __init__(self, spec: StepSpec, index: int) -> None:
        self.spec, self.index, self.traits = spec, index, Traits()
        self.status, self.in_plan = "not run", False
        self.calls = self.retries = self.skips = self.order = 0
        self.start: float | None = None  # seconds into the run
        self.end: float | None = None
        self.seconds: float | None = None  # its own, without the plans that it waited for
        self.rows: int | None = None
        self.rejected: int | None = None
        self.input: str | None = None
        self.output: str | None = None
        self.cache: tuple[bool, str] | None = None

    def become(self, status: str, *was: str) -> None:
        if self.status in was:
            self.status = status

    def take_back(self) -> None:
        """It was only planned, after a step that then failed: without laziness, it would not have been reached."""
        self.become("unfinished", "planned", "" if self.traits.writes else "succeeded")
        if self.status == "unfinished" and self.calls == 1:
            self.status, self.in_plan, self.calls = "not run", False, 0
            self.start = self.end = self.rows = self.input = self.output = None


class Listener:
    def __init__(self, jobs: Iterable[JobSpec], registry: Registry) -> None:
        self.jobs = list(jobs)
        specs = [*(step for job in self.jobs for step in job.steps), *self.jobs]
        self.notes = {id(spec): Note(spec, index) for index, spec in enumerate(specs)}
        self.lists: dict[str, list[dict[str, Any]]] = {"plans": [], "files": [], "errors": []}
        self.left_out = Counter[str]()
        self.lock = RLock()  # against the threads of `parallel`, and the one that saves progress
        self._registry, self._zero, self._ticket = registry, perf_counter(), count(1).__next__
        self._open: dict[int, tuple[Note, float, object]] = {}  # by thread: the step, its start, and its input
        self._waited: dict[int, float] = {}  # by thread: for plans, since that start
        self._uncounted = WeakKeyDictionary[Table, list[Note]]()  # weak, so that history holds no rows in memory
        self._lazy: dict[int, Note] = {}
        self._last_error: StepError | None = None

    def now(self) -> float:
        return round(perf_counter() - self._zero, 6)

    def before_step(self, event: Event) -> None:
        if note := self.notes.get(id(event.spec)):
            with self.lock:
                if not note.calls:
                    note.traits, note.start = self._registry[event.step].traits, self.now()
                    note.input = self._brief(note, event.raw_input)
                note.calls, note.order = note.calls + 1, self._ticket()
                note.rows = None
                note.status = "failed" if note.status == "failed" else "running"
                self._open[get_ident()], self._waited[get_ident()] = (note, self.now(), event.raw_input), 0

    def after_step(self, event: Event) -> None:
        if note := self.notes.get(id(event.spec)):
            with self.lock:
                is_table = isinstance(event.raw, Table)
                self._close(get_ident(), lazy=note.traits.plans and (is_table or bool(note.traits.writes)))
                note.become("planned" if note.in_plan else "succeeded", "running")
                if note.calls == 1 and note.status not in ("skipped", "failed"):
                    note.output = self._brief(note, event.raw)
                    if isinstance(event.raw, Table):
                        self._uncounted.setdefault(event.raw, []).append(note)
                        self._count(event.raw)
                note.become("succeeded", "skipped" if note.skips < note.calls else "")

    def on_skip(self, event: Event) -> None:
        if note := self.notes.get(id(event.spec)):
            with self.lock:
                note.skips += 1
                self._passed_over(note, "skipped")

    def on_cache(self, event: Event) -> None:
        if note := self.notes.get(id(event.spec)):
            with self.lock:
                note.cache = bool(event.hit), event.reason or ""
                if event.hit:
                    self._passed_over(note, "cached")

    def on_retry(self, event: Event) -> None:
        assert event.error
        with self.lock:
            for key in {id(event.spec), id(event.error.spec)} & self.notes.keys():
                self.notes[key].retries += 1
            self._add_error(event.error, retried=True)

    def on_error(self, event: Event) -> None:
        assert event.error
        with self.lock:
            self._last_error = event.error
            self._add_error(event.error, retried=False)
            culprit = self.notes.get(id(event.spec))
            if opened := self._open.get(get_ident()):
                opened[0].become("unfinished", "running")  # unless it is the culprit, it only needed the rows
                self._close(get_ident(), lazy=opened[0].traits.plans)
            if culprit:
                for thread in [thread for thread, each in self._open.items() if each[0] is culprit]:
                    self._close(thread, lazy=culprit.traits.plans)
                culprit.status = "failed"
                for note in [*self._lazy.values(), opened[0] if opened else culprit] if culprit.in_plan else ():
                    if note.order > culprit.order:
                        note.take_back()

    def after_plan(self, event: PlanEvent) -> None:
        with self.lock:
            notes = [note for spec in event.computed() if (note := self.notes.get(id(spec)))]
            for note in notes if event.succeeded else ():
                note.become("succeeded", "" if note.traits.writes else "planned")
            self._waited[get_ident()] = self._waited.get(get_ident(), 0) + event.seconds
            steps = sorted({note.index for note in notes if note.traits.plans and note.index < MOST["steps"]})
            times = {"start": round(self.now() - event.seconds, 6), "seconds": round(event.seconds, 6)}
            self._add("plans", times | {"steps": steps[:100], "failed": not event.succeeded})

    def after_read(self, event: Event) -> None:
        self._add_file("read", event)

    def after_write(self, event: Event) -> None:
        with self.lock:
            if note := self._add_file("wrote", event):
                note.become("succeeded", "planned")
            self._count(*self._uncounted)

    def after_reject(self, event: Event) -> None:
        if note := self.notes.get(id(event.spec)):
            with self.lock:
                note.rejected = (note.rejected or 0) + (event.rows or 0)

    def after_job(self, event: Event) -> None:
        if note := self.notes.get(id(event.spec)):
            with self.lock:
                note.rows = event.raw.known_rows if isinstance(event.raw, Table) else event.rows
                note.become("succeeded", "not run")
                self._count(event.raw)
                for step in self.steps_of(note):
                    step.become("succeeded", "planned", "running")  # `stop` never returns

    def add_faults(self, faults: Iterable[Fault]) -> None:
        for fault in faults:
            self._add("errors", {"line": fault.line, "message": fault.message, "frames": "", "retried": False})

    def after_run(self, error: BaseException | None) -> None:
        with self.lock:
            if isinstance(error, StepError) and error is not self._last_error:
                self.on_error(Event(error.spec, error=error))
            stopped = "succeeded" if error is None else "unfinished" if isinstance(error, StepError) else "interrupted"
            for note in self.notes.values():
                note.become(stopped, "running")
                note.become("unfinished" if error or self._last_error else "succeeded", "planned")
            for thread, (note, *_) in list(self._open.items()):
                self._close(thread, lazy=note.traits.plans)
            self._count(*self._uncounted)

    def steps_of(self, note: Note) -> list[Note]:
        return [self.notes[id(step)] for step in note.spec.steps] if isinstance(note.spec, JobSpec) else []

    def _passed_over(self, note: Note, status: str) -> None:
        note.become(status, "running", "not run")
        for step in self.steps_of(note):
            step.become(status, "not run")

    def _close(self, thread: int, *, lazy: bool) -> None:
        if opened := self._open.pop(thread, None):
            note, start, input = opened
            note.end = self.now()
            if note.status in ("skipped", "cached"):
                return
            if lazy:
                note.in_plan, self._lazy[note.index] = True, note
            elif note.status != "unfinished":
                note.seconds = (note.seconds or 0) + max(note.end - start - self._waited[thread], 0)
            self._count(input)

    def _count(self, *values: object) -> None:
        for value in values:
            if isinstance(value, Table) and value.known_rows is not None:
                for note in self._uncounted.pop(value, ()):
                    note.rows = value.known_rows if note.calls == 1 else None

    def _brief(self, note: Note, value: object) -> str | None:
        return None if value is None or note.index >= MOST["steps"] else safe_brief(value)

    def _add_file(self, verb: str, event: Event) -> Note | None:
        with self.lock:
            opened = self._open.get(get_ident())  # a step of another config counts as the step that runs that config
            note = self.notes.get(id(event.spec)) or (opened[0] if opened else None)
            file = {"verb": verb, "target": event.target, "rows": event.rows, "step": note.index if note else None}
            if file not in self.lists["files"]:
                self._add("files", file)
            return note

    def _add_error(self, error: StepError, *, retried: bool) -> None:
        self._add("errors", {"line": error.line, "message": error.fault.message, "frames": error.frames})
        self.lists["errors"][-1]["retried"] = retried

    def _add(self, kind: str, entry: dict[str, Any]) -> None:
        """The first are kept, and the last, which may be what ended the run."""
        if len(entries := self.lists[kind]) >= MOST[kind]:
            self.left_out[kind] += 1
            entries.pop()
        entries.append(entry)


def safe_brief(value: object) -> str:
    try:
        return brief(value)
    except Exception:  # such as a number with too many digits to print, which is no reason for a run to fail
        return f"a {type(value).__name__}"
