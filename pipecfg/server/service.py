"""The service behind the API: a folder's pipelines, and their runs from the queue to history. It is thread-safe."""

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
from pipecfg.server.errors import ApiError, QueueFull
from pipecfg.server.pipelines import Pipeline, PipelineStore
from pipecfg.server.pool import CANCELLED, INTERRUPTED, Reply, WorkerPool, WorkItem
from pipecfg.server.results import ResultStore
from pipecfg.server.settings import INSPECTION_TIMEOUT, Settings
from pipecfg.server.tasks import POSTED, Task
from pipecfg.server.trust import SavedConfigs
from pipecfg.state.history.database import HistoryError
from pipecfg.state.history.runs import History
from pipecfg.state.home import create_home

_log = logging.getLogger("pipecfg")


@dataclass(frozen=True)
class SubmittedRun:
    """A run's id in history, and the future of its reply."""

    id: int
    done: Future[Reply]  # with `status`, and perhaps `error`, `faults`, and `result` as JSON text


class Service:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder, self.settings = folder.resolve(), settings
        self.on_event: Callable[[str, object, int], None] = lambda name, payload, depth: None
        self.history = History(self.folder)
        home = create_home(self.history.home)
        server_folder = (
            home / f"server-{sha256(os.fsencode(os.path.relpath(self.folder, home.resolve()))).hexdigest()[:8]}"
        )
        server_folder.mkdir(mode=0o700, exist_ok=True)
        self._lock_file = _lock_folder(server_folder / "lock", folder)
        self.uploads = server_folder / "uploads"
        shutil.rmtree(self.uploads, ignore_errors=True)
        self.uploads.mkdir()
        self.configs = PipelineStore(self.folder, SavedConfigs(home))
        self.results = ResultStore(server_folder / "results")
        self.confinement = Confinement(
            self.folder, None, settings.variables, settings.urls, settings.databases, settings.code
        )
        for run in self.history.runs(limit=-1):
            if run["status"] == "queued":
                self.history.end(run["id"], "interrupted", INTERRUPTED.error)
        self._active: dict[int, tuple[SubmittedRun, WorkItem]] = {}
        self._queue_lock = Lock()
        self._runners = WorkerPool(settings.workers, self.folder, settings)
        self._inspectors = WorkerPool(settings.inspectors, self.folder, settings, after=self._runners)

    def close(self) -> None:
        """Stop the workers. Unfinished runs end as interrupted."""
        self._runners.close()
        self._inspectors.close()
        self._lock_file.close()

    def pipelines(self) -> list[Pipeline]:
        return self.configs.all()

    def is_active(self, name: str) -> bool:
        return self._runners.has_key(name)

    def submit(
        self,
        name: str,
        *,
        input: object = None,
        environment: Mapping[str, object] | None = None,
        trigger: str,
        depth: int = 0,
        from_http: bool,
    ) -> SubmittedRun:
        """Queue a run of a pipeline. Raise `QueueFull`, or another `ApiError` if there is no such pipeline."""
        task = Task("run", self.configs.path(name).name, self.confinement, from_http=from_http)
        return self.start(replace(task, input=input, environment=environment or {}), trigger, name, depth)

    def start(self, task: Task, trigger: str, key: str | None = None, depth: int = 0) -> SubmittedRun:
        """Queue a task as a run. Its uploads are removed when it ends."""

        def record(reply: Reply) -> Reply:
            if task.confinement.uploads:
                shutil.rmtree(task.confinement.uploads, ignore_errors=True)
            return self._record_end(run.id, reply)

        def deliver(reply: Reply) -> None:
            del self._active[run.id]
            run.done.set_result(reply)
            for name, payload in reply.get("events", ()):
                try:
                    self.on_event(name, json.loads(payload), depth)
                except Exception as error:  # or the worker would lose its thread
                    _log.error(f"the event '{name}' of run {run.id} is lost: {error}")

        with self._queue_lock:
            if not self._runners.has_room:
                raise QueueFull
            run = SubmittedRun(self.history.queue(task.file, trigger), _uncancellable_future())
            self.results.remove(run.id)  # numbers start again when history is deleted
            task = replace(task, id=run.id, result=self.results.path(run.id))
            item = WorkItem(task, self.settings.timeout, record, deliver, key)
            self._active[run.id] = run, item
            self._runners.add(item)
        return run

    def inspect(
        self, action: Literal["check", "graph", "preview"], text: str, name: str | None, line: int = 0
    ) -> Future[Reply]:
        known = next((each for each in self.pipelines() if each.name == name), None) if name else None
        trusted = bool(known and known.trusted and _has_text(known, text))
        task = Task(action, known.path.name if known else POSTED, self.confinement, text, trusted, line=line)
        return self._queue_inspection(task)

    def inspect_all(self, tasks: list[Task]) -> list[Reply] | None:
        """Return the tasks' replies, or None if the worker crashed or timed out.

        They share one worker, since a worker that imports users' code is replaced.
        """
        return self._queue_inspection(tasks).result().get("replies") if tasks else []

    def _queue_inspection(self, task: Task | list[Task]) -> Future[Reply]:
        if not self._inspectors.has_room:
            raise QueueFull
        done = _uncancellable_future()
        self._inspectors.add(WorkItem(task, INSPECTION_TIMEOUT, lambda reply: reply, done.set_result))
        return done

    def cancel(self, id: int) -> SubmittedRun | None:
        """Stop a run and return it, or return None if it is not queued or running in this server."""
        if not (active := self._active.get(id)):
            return None
        self._runners.stop(active[1], CANCELLED)
        return active[0]

    def runs(self, file: str | None, limit: int, before: int | None = None) -> list[dict[str, Any]]:
        active = set(self._active)
        return [_with_live_status(run, active) for run in self.history.runs(file, limit=limit, before=before)]

    def run(self, id: int) -> dict[str, Any]:
        active = set(self._active)
        if not (run := self.history.run(id)):
            raise ApiError(404, f"there is no run {id}")
        return _with_live_status(run, active)

    def _record_end(self, id: int, reply: Reply) -> Reply:
        if reply["status"] == "succeeded":
            self.results.add(id)
            return reply
        self.results.remove(id)
        try:
            ended_here = self.history.end(id, reply["status"], reply["error"] and reply["error"].partition("\n")[0])
            if not ended_here and (run := self.history.run(id)) and run["status"] != reply["status"]:
                return {"status": run["status"], "error": run["error"] or f"the result is lost: {reply['error']}"}
        except HistoryError as error:
            _log.error(f"the end of run {id} is not kept in history: {error}")
        return reply


def _has_text(pipeline: Pipeline, text: str) -> bool:
    """Return whether the pipeline has this text, ignoring the kind of line ends, which an editor may change."""
    return pipeline.text.replace("\r\n", "\n") == text.replace("\r\n", "\n")


def _with_live_status(run: dict[str, Any], active: set[int]) -> dict[str, Any]:
    """Show a run as running until the server has stored its result, or the reason that it was stopped."""
    return run | {"status": "running"} if run["id"] in active and run["status"] != "queued" else run


def _uncancellable_future() -> Future[Reply]:
    """Return a future that cannot be cancelled, so that a client that hangs up does not end its run."""
    future = Future[Reply]()
    future.set_running_or_notify_cancel()
    return future


def _lock_folder(path: Path, folder: Path) -> Any:
    """Lock the folder against a second server, and return the open lock file."""
    file = path.open("w")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise PipelineError(f"{folder} is already being served: stop that server first") from None
    return file
