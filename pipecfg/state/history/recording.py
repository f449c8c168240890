"""One run, on its way into history."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Event, Thread
from typing import Any, Self

from pipecfg.check.outline import JobOutline
from pipecfg.errors import ConfigError
from pipecfg.run.state import Run
from pipecfg.state.history.database import HistoryError
from pipecfg.state.history.listener import MOST, Listener, Note, safe_brief
from pipecfg.state.history.masking import Mask
from pipecfg.state.history.runs import History, RunRecord

MAX_CONFIG = 200_000  # characters
MAX_OVERRIDES = 100
SAVE_EVERY = 0.5  # seconds


class Recording:
    """Values are saved only at the end, when all the secrets among them are known. Until then, only progress is."""

    def __init__(self, session: Run, overrides: Mapping[str, object], input: object, queued: int | None) -> None:
        config = self._config = session.config
        self._secrets, self._overrides, self._queued = session.environment.secrets, overrides, queued
        self._text, self._input = "\n".join(config.document.lines), None if input is None else safe_brief(input)
        self._history, self._after = History(config.folder), dict[str, set[str]]()
        self._listener = Listener(filter(None, [*config.jobs, config.finally_]), session.registry)
        self._ended, self._saver = Event(), Thread(target=self._save_progress, daemon=True)
        self._listeners = session.listeners
        self.id: int | None = None

    def __enter__(self) -> Self:
        with _harmless():
            file = Path(self._config.document.file).name
            self.id, self._lock = self._history.start(file, self._details(partial=True), self._queued)
            self._listeners.insert(0, self._listener)
            self._saver.start()
        return self

    def checked(self, jobs: Iterable[JobOutline]) -> None:
        """Learn which job leads to which."""
        after, makers = dict[str, set[str]](), dict[str, str]()
        for each in jobs:
            after[each.job.name] = {makers.get(name, name) for name in each.uses | each.follows}
            makers |= dict.fromkeys(each.stores, each.job.name)
        for path in self._config.flow.paths if self._config.flow else ():
            after.setdefault(path.end, set()).add(path.start)
        self._after = after

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self.id is None:
            return
        self._ended.set()
        self._saver.join()
        with _harmless():
            try:
                self._finish(self.id, error)
            finally:
                self._lock.remove()

    def _finish(self, id: int, error: BaseException | None) -> None:
        self._listener.after_run(error)
        if isinstance(error, ConfigError):
            self._listener.add_faults(error.faults)
        status = "succeeded" if error is None else "failed" if isinstance(error, Exception) else "interrupted"
        mask = Mask(self._secrets, self._text, self._overrides)
        headline = mask(str(error), 500).partition("\n")[0] if status == "failed" else None
        if headline:
            headline = headline.removeprefix(f"{Path(self._config.document.file).parent}/")
        self._history.finish(id, self._details(partial=False), status, self._listener.now(), headline)

    def _save_progress(self) -> None:
        saved = None
        while self.id and not self._ended.wait(SAVE_EVERY):
            if (details := self._details(partial=True)) != saved:
                try:
                    self._history.save(self.id, saved := details)
                except HistoryError:  # the end of the run tries again, and says so
                    return

    def _details(self, *, partial: bool) -> RunRecord:
        listener, mask = self._listener, Mask(self._secrets, self._text, self._overrides)
        with listener.lock:
            jobs = [listener.notes[id(job)] for job in listener.jobs]
            every = [step for job in jobs for step in listener.steps_of(job)]
            failed = [step for step in every[MOST["steps"] :] if step.status == "failed"]
            steps = every[: MOST["steps"]] + failed[-MOST["errors"] :]
            shown = {step.spec.job for step in steps}
            details: RunRecord = {
                "partial": partial,
                "config": mask.entries(self._text, MAX_CONFIG),
                "jobs": [self._job(job, mask) for job in jobs if job.spec.name in shown],
                "steps": [_step(step, mask, partial) for step in steps],
                "plans": list(listener.lists["plans"]),
                "left_out": dict(+listener.left_out) | ({"steps": n} if (n := len(every) - len(steps)) else {}),
            }
        if partial:
            return details
        overrides = list(self._overrides.items())[:MAX_OVERRIDES]
        return details | {
            "overrides": {mask(str(key)): mask.entries(safe_brief(value)) for key, value in overrides},
            "input": self._input and mask.entries(self._input),
            "files": [each | {"target": mask(each["target"], 300)} for each in listener.lists["files"]],
            "errors": [
                each | {key: mask(each[key], 4000) for key in ("message", "frames")}
                for each in listener.lists["errors"]
            ],
        }

    def _job(self, note: Note, mask: Mask) -> dict[str, Any]:
        statuses = {step.status for step in self._listener.steps_of(note)} | {note.status}
        if statuses == {"succeeded", "not run"} or statuses == {"skipped", "not run"}:
            statuses = {"unfinished" if note.status == "not run" and note.spec.name != "finally" else "succeeded"}
        order = "failed", "interrupted", "running", "planned", "unfinished", "succeeded", "cached", "skipped", "not run"
        return {
            "name": mask(note.spec.name),
            "line": note.spec.line,
            "status": min(statuses, key=order.index),
            "after": [mask(name) for name in sorted(self._after.get(note.spec.name, set()) - {note.spec.name})[:10]],
            "attempts": note.retries + 1,
            "rows": note.rows,
            "rejected": note.rejected,
        }


def _step(note: Note, mask: Mask, partial: bool) -> dict[str, Any]:
    return {
        "index": note.index,
        "job": mask(note.spec.job),
        "step": mask(note.spec.name),
        "line": note.spec.line,
        "status": note.status,
        "in_plan": note.in_plan,
        "start": note.start,
        "end": note.end,
        "seconds": None if note.seconds is None else round(note.seconds, 6),
        "calls": note.calls,
        "attempts": note.retries + bool(note.calls > note.skips and note.status != "cached"),
        "skips": note.skips,
        "rows": note.rows,
        "rejected": note.rejected,
        "cache": note.cache and {"hit": note.cache[0], "reason": "" if partial else mask(note.cache[1] or "")},
        "input": None if partial or note.input is None else mask.entries(note.input),
        "output": None if partial or note.output is None else mask.entries(note.output),
    }


@contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except (HistoryError, OSError) as error:
        logging.getLogger("pipecfg").warning(f"this run is not kept in history: {error}")
