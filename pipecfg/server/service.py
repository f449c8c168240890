"""The service behind the API: a folder's pipelines, and their runs from the queue to history. It is thread-safe."""

import fcntl
import glob
import json
import logging
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from threading import Lock
from typing import Any, Literal

from pipecfg.bind.user_modules import UserModules
from pipecfg.errors import PipelineError
from pipecfg.security.confinement import Confinement
from pipecfg.security.redaction import Secrets
from pipecfg.server.accepted import AcceptedRun, AcceptedRuns, ResultStore
from pipecfg.server.data_files import DataFiles
from pipecfg.server.errors import ApiError, QueueFull
from pipecfg.server.outputs import Outputs
from pipecfg.server.pipelines import Pipeline, PipelineStore, SavedConfigs
from pipecfg.server.pool import CANCELLED, INTERRUPTED, Reply, WorkerPool, WorkItem
from pipecfg.server.settings import INSPECTION_TIMEOUT, POSTED, Inspection, Settings, Task
from pipecfg.state.history.listener import safe_brief
from pipecfg.state.history.masking import HistoryMask
from pipecfg.state.history.runs import History, HistoryError, Status
from pipecfg.storage.locations import FileStamp
from pipecfg.storage.state_folder import create_home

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
        self.started = os.fstat(self._lock_file.fileno()).st_ctime  # by the clock that stamps files
        self.state_folder, self.uploads = server_folder, server_folder / "uploads"
        self.uploads.mkdir(exist_ok=True)
        self.configs = PipelineStore(self.folder, SavedConfigs(home), self._move_runs)
        self.results = ResultStore(server_folder / "results", self.history)
        self.outputs = Outputs(self.history, self.folder)
        self.confinement = Confinement(
            self.folder, None, settings.variables, settings.urls, settings.databases, settings.code
        )
        self.files = DataFiles(self.confinement)
        self._accepted = AcceptedRuns(server_folder / "accepted", self.uploads, self.confinement)
        self._interrupted: dict[int, AcceptedRun] = {}
        self._undelivered: list[AcceptedRun] = []
        self.left_queued = self._recover()
        self._active: dict[int, tuple[SubmittedRun, WorkItem]] = {}
        self._queue_lock = Lock()
        self._runners = WorkerPool(settings.workers, self.folder, settings)
        self._inspectors = WorkerPool(settings.inspectors, self.folder, settings, after=self._runners)

    def _recover(self) -> list[AcceptedRun]:
        """Sort out what the last server left, and return the runs that are still to start."""
        records = {run["id"]: run for run in self.history.runs(limit=-1)}
        queued = []
        for run in self._accepted.load():
            record = records.get(run.task.id)
            is_known = record is not None and (record["file"], record["trigger"]) == (run.task.file, run.trigger[:200])
            status = records.pop(run.task.id)["status"] if is_known else None
            if run.resumes and status is None:  # history was deleted
                self._accepted.save(run := self._with_new_id(run))
                queued.append(run)
            elif run.resumes and status == "queued":
                queued.append(run)
            elif status in ("queued", "interrupted"):
                if status == "queued":
                    self.history.end(run.task.id, "interrupted", INTERRUPTED.error)
                self._keep_interrupted(run)
            elif status == "succeeded" and self._accepted.events(run):
                self._undelivered.append(run)
            else:
                self._accepted.remove(run)
        for id in (id for id, record in records.items() if record["status"] == "queued"):
            self.history.end(id, "interrupted", INTERRUPTED.error)
        return queued

    def resume(self) -> None:
        """Take up the runs and the events that the last server left. Call it once `on_event` is set."""
        with self._queue_lock:
            while self.left_queued:
                self._enqueue(self.left_queued.pop(0))
        while self._undelivered:
            self._deliver_events(run := self._undelivered.pop(0), self._accepted.events(run))

    def close(self) -> None:
        """Stop the workers. Runs that are under way end as interrupted."""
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
        awaited: bool = False,
        on_stored: Callable[[], None] | None = None,
    ) -> SubmittedRun:
        """Queue a run of a pipeline. Raise `QueueFull`, or another `ApiError` if there is no such pipeline."""
        task = Task("run", self.configs.path(name).name, self.confinement, from_http=from_http)
        return self.start(
            replace(task, input=input, environment=environment or {}),
            trigger,
            name,
            depth,
            awaited=awaited,
            on_stored=on_stored,
        )

    def start(
        self,
        task: Task,
        trigger: str,
        key: str | None = None,
        depth: int = 0,
        *,
        awaited: bool = False,
        on_stored: Callable[[], None] | None = None,
    ) -> SubmittedRun:
        """Store a task and queue it as a run. Its input and uploads are removed when it ends.

        An `awaited` run does not start after a restart, since its client sees that it failed and may send it again.
        `on_stored` is called before the run can start, so if the server dies first, the run is in `left_queued`.
        """
        with self._queue_lock:
            if not depth and not self._runners.has_room:  # a run that another causes has no sender who could retry
                raise QueueFull
            return self._accept(AcceptedRun(task, trigger, key, depth, resumes=not awaited), on_stored)

    def restart(self, id: int) -> SubmittedRun:
        """Queue a new run with the input of an interrupted one, which gives that input up."""
        status = self.run(id)["status"]
        with self._queue_lock:
            if id not in self._interrupted:
                reason = "this server does not have its input" if status == "interrupted" else f"its status is {status}"
                raise ApiError(409, f"run {id} cannot be started again: {reason}")
            if not self._runners.has_room:
                raise QueueFull
            run = self._accept(replace(self._interrupted[id], resumes=True))
            del self._interrupted[id]
        return run

    def can_restart(self, id: int) -> bool:
        return id in self._interrupted

    def _move_runs(self, file: str, new_file: str) -> None:
        """Give the runs of one config's file to another, with those that can be started again."""
        try:
            self.history.rename(file, new_file)
        except HistoryError as error:
            _log.error(f"the runs of {file} keep that name: {error}")
            return
        for run in [run for run in self._interrupted.values() if run.task.file == file]:
            self._keep_interrupted(replace(run, task=replace(run.task, file=new_file), key=Path(new_file).stem))

    def _with_new_id(self, run: AcceptedRun) -> AcceptedRun:
        return replace(run, task=replace(run.task, id=self.history.queue(run.task.file, run.trigger)))

    def _accept(self, run: AcceptedRun, on_stored: Callable[[], None] | None = None) -> SubmittedRun:
        run = self._with_new_id(run)
        try:
            self._accepted.save(run)
        except OSError as error:
            self.history.end(run.task.id, "failed", f"it could not be stored: {error.strerror}")
            raise
        try:
            if on_stored:
                on_stored()
        finally:
            submitted = self._enqueue(run)
        return submitted

    def _enqueue(self, accepted: AcceptedRun) -> SubmittedRun:
        run = SubmittedRun(accepted.task.id, _uncancellable_future())

        def deliver(reply: Reply) -> None:
            del self._active[run.id]
            run.done.set_result(reply)
            if reply.get("events"):
                self._deliver_events(accepted, reply["events"])

        self.results.remove(run.id)  # numbers start again when history is deleted
        if accepted.task.environment:  # history gets them only from a run that reaches its end
            self.results.keep_overrides(run.id, self._masked_environment(accepted.task))
        (events := self._accepted.events_file(accepted)).unlink(missing_ok=True)  # those of an interrupted attempt
        task = replace(accepted.task, result=self.results.path(run.id), events=events)
        item = WorkItem(task, self.settings.timeout, partial(self._settle, accepted), deliver, accepted.key)
        self._active[run.id] = run, item
        self._runners.add(item)
        return run

    def _masked_environment(self, task: Task) -> dict[str, str]:
        text = next((pipeline.text for pipeline in self.pipelines() if pipeline.path.name == task.file), "")
        mask = HistoryMask(Secrets(), text, task.environment)
        return {mask(name): mask.with_credentials(safe_brief(value)) for name, value in task.environment.items()}

    def _deliver_events(self, run: AcceptedRun, events: list[list[str]]) -> None:
        """Accept the runs that the events start, and only then forget the run that emitted them."""
        for name, payload in events:
            try:
                self.on_event(name, json.loads(payload), run.depth)
            except Exception as error:  # or the worker would lose its thread
                _log.error(f"the event '{name}' of run {run.task.id} is lost: {error}")
        with suppress(OSError):
            self._accepted.remove(run)

    def _settle(self, run: AcceptedRun, reply: Reply) -> Reply:
        """Record how a run ended. One that the server's stop kept from starting stays queued."""
        try:
            is_stopped = reply["status"] == "interrupted"
            if is_stopped and run.resumes and (self.history.run(run.task.id) or {}).get("status") == "queued":
                return reply
            if run.task.environment and (self.history.run(run.task.id) or {}).get("overrides"):
                self.results.forget_overrides(run.task.id)
            reply = self._record_end(run.task.id, reply)
            if reply["status"] == "interrupted":
                self._keep_interrupted(run)
            elif reply["status"] == "succeeded" and (events := reply.get("events") or self._accepted.events(run)):
                return reply | {"events": events}  # its record stays until they are delivered
            else:
                self._accepted.remove(run)
        except (OSError, HistoryError) as error:  # the next server sorts it out
            _log.error(f"the end of run {run.task.id} is not stored: {error}")
        return reply

    def _keep_interrupted(self, run: AcceptedRun) -> None:
        self._accepted.save(replace(run, resumes=False))
        self._interrupted[run.task.id] = run

    def inspect(self, action: Inspection, text: str, name: str | None, **fields: Any) -> Future[Reply]:
        known = next((other for other in self.pipelines() if other.name == name), None) if name else None
        trusted = bool(known and known.trusted and _has_text(known, text))
        task = Task(action, known.path.name if known else POSTED, self.confinement, text, trusted, **fields)
        return self._queue_inspection(task)

    def open_file(
        self, action: Literal["parts", "sample"], name: str, arguments: Mapping[str, object], folder: Path | None = None
    ) -> Future[Reply]:
        """Look into a file in the served folder, or in a folder of the server's own."""
        confinement = replace(self.confinement, uploads=folder)
        return self._queue_inspection(Task(action, name, confinement, strategy="read", arguments=arguments))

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

    def runs(
        self, file: str | None, limit: int, before: int | None = None, status: Status | None = None
    ) -> list[dict[str, Any]]:
        active, runs = set(self._active), self.history.runs(file, limit=limit, before=before, status=status)
        return [_with_live_status(run, active) for run in runs]

    def run(self, id: int) -> dict[str, Any]:
        active = set(self._active)
        if not (run := self.history.run(id)):
            raise ApiError(404, f"there is no run {id}")
        return _with_live_status(run, active) | {"overrides": run["overrides"] or self.results.overrides(id)}

    def _record_end(self, id: int, reply: Reply) -> Reply:
        self.results.add(id)
        if reply["status"] == "succeeded":
            return reply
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


class Catalogue:
    def __init__(self, service: Service) -> None:
        self._service, self._lock = service, Lock()
        self._code_version: object = None
        self._strategies: dict[str, dict[str, Any]] = {}

    def faults(self, pipelines: list[Pipeline]) -> list[list[dict[str, Any]]]:
        """Return each pipeline's faults. A missing input file is not one, since it may arrive before the run."""
        confinement = self._service.confinement
        tasks = [Task("outline", known.path.name, confinement, known.text, known.trusted) for known in pipelines]
        found = (reply.get("faults") for reply in self._service.inspect_all(tasks) or [{}] * len(tasks))
        return [
            faults
            if faults and pipeline.text
            else [asdict(fault.seen_from(pipeline.config.document.file)) for fault in pipeline.config.faults]
            for pipeline, faults in zip(pipelines, found, strict=True)
        ]

    def strategies(self) -> dict[str, dict[str, Any]]:
        """Return the strategies of the modules that the configs list, by name.

        They are cached until the code changes.
        """
        folder, confinement = self._service.folder, self._service.confinement
        modules = sorted({module for pipeline in self._service.pipelines() for module in pipeline.config.modules})
        local_modules = [
            module for module in modules if module.isprintable() and not module.startswith("/") and ".." not in module
        ]
        files = (folder / file for pattern in UserModules(folder, local_modules).files() for file in glob.glob(pattern))
        code_version = local_modules, {file: FileStamp.of(file.stat()) for file in files if file.is_file()}
        with self._lock:
            if code_version != self._code_version:
                texts = (json.dumps({"strategies": [module], "pipeline": ["now"]}) for module in local_modules)
                replies = self._service.inspect_all([Task("strategies", POSTED, confinement, text) for text in texts])
                self._code_version = None if replies is None else code_version
                found = [strategy for reply in replies or () for strategy in reply.get("strategies", ())]
                self._strategies = {strategy["name"]: strategy for strategy in reversed(found)}
            return self._strategies
