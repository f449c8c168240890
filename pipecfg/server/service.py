"""A served folder: its pipelines, and their runs from the queue to history. Any thread may use it."""

import fcntl
import json
import logging
import os
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from threading import Lock
from typing import Any, Literal

from pipecfg.errors import PipelineError
from pipecfg.security.confinement import Confinement
from pipecfg.server.pipelines import Pipeline, Pipelines
from pipecfg.server.pool import CANCELLED, INTERRUPTED, Order, Pool, Reply
from pipecfg.server.problems import Full, Problem
from pipecfg.server.results import Results
from pipecfg.server.settings import INSPECTION_SECONDS, Settings
from pipecfg.server.tasks import POSTED, Task
from pipecfg.server.trust import Saved
from pipecfg.state.history.database import HistoryError
from pipecfg.state.history.runs import History
from pipecfg.state.home import create_home

__all__ = ["Full", "Pipeline", "Run", "Service"]
_log = logging.getLogger("pipecfg")


@dataclass(frozen=True)
class Run:
    id: int
    done: Future[Reply]  # with `status`, and perhaps `error`, `faults`, and `result` as JSON text


class Service:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder, self.settings = folder.resolve(), settings
        self.on_event: Callable[[str, object, int], None] = lambda name, payload, depth: None
        self.history = History(self.folder)
        home = create_home(self.history.home)
        own = home / f"server-{sha256(os.fsencode(os.path.relpath(self.folder, home.resolve()))).hexdigest()[:8]}"
        own.mkdir(mode=0o700, exist_ok=True)
        self._claim = _claimed(own / "lock", folder)
        self.uploads = own / "uploads"
        shutil.rmtree(self.uploads, ignore_errors=True)
        self.uploads.mkdir()
        self.configs, self.results = Pipelines(self.folder, Saved(home)), Results(own / "results")
        self.confinement = Confinement(
            self.folder, None, settings.variables, settings.urls, settings.databases, settings.code
        )
        for run in self.history.runs(limit=-1):
            if run["status"] == "queued":
                self.history.end(run["id"], "interrupted", INTERRUPTED.error)
        self._active: dict[int, tuple[Run, Order]] = {}
        self._admitting = Lock()
        self._runners = Pool(settings.workers, self.folder, settings)
        self._inspectors = Pool(settings.inspectors, self.folder, settings, after=self._runners)

    def close(self) -> None:
        """Unfinished runs end as interrupted."""
        self._runners.close()
        self._inspectors.close()
        self._claim.close()

    def pipelines(self) -> list[Pipeline]:
        return self.configs.all()

    def is_active(self, name: str) -> bool:
        return self._runners.holds(name)

    def submit(
        self,
        name: str,
        *,
        input: object = None,
        environment: Mapping[str, object] | None = None,
        trigger: str,
        depth: int = 0,
        from_http: bool,
    ) -> Run:
        """Raises `Full`, or another `Problem` if there is no such pipeline."""
        task = Task("run", self.configs.path(name).name, self.confinement, from_http=from_http)
        return self.start(replace(task, input=input, environment=environment or {}), trigger, name, depth)

    def start(self, task: Task, trigger: str, key: str | None = None, depth: int = 0) -> Run:
        """The task's uploads are removed when it ends."""

        def record(reply: Reply) -> Reply:
            if task.confinement.uploads:
                shutil.rmtree(task.confinement.uploads, ignore_errors=True)
            return self._recorded(run.id, reply)

        def deliver(reply: Reply) -> None:
            del self._active[run.id]
            run.done.set_result(reply)
            for name, payload in reply.get("events", ()):
                try:
                    self.on_event(name, json.loads(payload), depth)
                except Exception as error:  # or the worker would lose its thread
                    _log.error(f"the event '{name}' of run {run.id} is lost: {error}")

        with self._admitting:
            if not self._runners.has_room:
                raise Full
            run = Run(self.history.queue(task.file, trigger), _uncancellable())
            self.results.drop(run.id)  # numbers start again when history is deleted
            task = replace(task, id=run.id, result=self.results.place(run.id))
            order = Order(task, self.settings.timeout, record, deliver, key)
            self._active[run.id] = run, order
            self._runners.add(order)
        return run

    def inspect(
        self, action: Literal["check", "graph", "preview"], text: str, name: str | None, line: int = 0
    ) -> Future[Reply]:
        known = next((each for each in self.pipelines() if each.name == name), None) if name else None
        trusted = bool(known and known.trusted and _same(known, text))
        task = Task(action, known.path.name if known else POSTED, self.confinement, text, trusted, line=line)
        return self._inspected(task)

    def inspect_all(self, tasks: list[Task]) -> list[Reply] | None:
        """In one worker, since each that meets code is replaced. None if it crashed or took too long."""
        return self._inspected(tasks).result().get("replies") if tasks else []

    def _inspected(self, task: Task | list[Task]) -> Future[Reply]:
        if not self._inspectors.has_room:
            raise Full
        done = _uncancellable()
        self._inspectors.add(Order(task, INSPECTION_SECONDS, lambda reply: reply, done.set_result))
        return done

    def cancel(self, id: int) -> Run | None:
        """None if it is not queued or running here."""
        if not (active := self._active.get(id)):
            return None
        self._runners.stop(active[1], CANCELLED)
        return active[0]

    def runs(self, file: str | None, limit: int, before: int | None = None) -> list[dict[str, Any]]:
        active = set(self._active)
        return [_as_it_stands(run, active) for run in self.history.runs(file, limit=limit, before=before)]

    def run(self, id: int) -> dict[str, Any]:
        active = set(self._active)
        if not (run := self.history.run(id)):
            raise Problem(404, f"there is no run {id}")
        return _as_it_stands(run, active)

    def _recorded(self, id: int, reply: Reply) -> Reply:
        if reply["status"] == "succeeded":
            self.results.keep(id)
            return reply
        self.results.drop(id)
        try:
            ended_here = self.history.end(id, reply["status"], reply["error"] and reply["error"].partition("\n")[0])
            if not ended_here and (run := self.history.run(id)) and run["status"] != reply["status"]:
                return {"status": run["status"], "error": run["error"] or f"the result is lost: {reply['error']}"}
        except HistoryError as error:
            _log.error(f"the end of run {id} is not kept in history: {error}")
        return reply


def _same(pipeline: Pipeline, text: str) -> bool:
    """But for the kind of line ends, which an editor may change."""
    return pipeline.text.replace("\r\n", "\n") == text.replace("\r\n", "\n")


def _as_it_stands(run: dict[str, Any], active: set[int]) -> dict[str, Any]:
    """A run has not ended until its result is kept, or the reason that it was stopped for."""
    return run | {"status": "running"} if run["id"] in active and run["status"] != "queued" else run


def _uncancellable() -> Future[Reply]:
    """A client that hangs up does not end its run."""
    future = Future[Reply]()
    future.set_running_or_notify_cancel()
    return future


def _claimed(path: Path, folder: Path) -> Any:
    file = path.open("w")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise PipelineError(f"{folder} is already being served: stop that server first") from None
    return file
