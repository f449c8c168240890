"""Record one run in history."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Event, Thread
from typing import Any, Self

from pipecfg.bind.pipeline import BoundStep, CompiledPipeline, with_nested
from pipecfg.errors import ConfigError, headlines
from pipecfg.run.state import Run
from pipecfg.state.history.listener import MAX_ENTRIES, StatsListener, StepStats, safe_brief
from pipecfg.state.history.masking import HistoryMask
from pipecfg.state.history.runs import History, HistoryError, RunRecord
from pipecfg.storage.locations import Location

MAX_CONFIG = 200_000  # characters
MAX_OVERRIDES = 100
MAX_PLACES = 50  # of each kind, for a step
SAVE_INTERVAL = 0.5  # seconds


class RunRecorder:
    """Saves a run's progress as it goes, and its values only at the end, when all the secrets are known."""

    def __init__(
        self,
        run: Run,
        overrides: Mapping[str, object],
        input: object,
        queued: int | None,
        on_start: Callable[[int | None], None],
    ) -> None:
        config = self._config = run.config
        self._secrets, self._overrides, self._queued = run.environment.secrets, overrides, queued
        self._text, self._input = "\n".join(config.document.lines), None if input is None else safe_brief(input)
        self._history, self._upstream = History(config.folder), dict[str, set[str]]()
        self._bound: dict[str, tuple[BoundStep, BoundStep]] = {}  # each step and its job, by its id
        self._modules = run.modules
        self._listener = StatsListener(filter(None, [*config.jobs, config.finally_]), config.document.file)
        self._ended, self._saver = Event(), Thread(target=self._save_progress, daemon=True)
        self._listeners, self._on_start = run.listeners, on_start
        self.id: int | None = None

    def __enter__(self) -> Self:
        with _warn_on_failure():
            file = Path(self._config.document.file).name
            self.id, self._lock = self._history.start(file, self._details(partial=True), self._queued)
            self._listeners.insert(0, self._listener)
            self._saver.start()
        self._on_start(self.id)
        return self

    def add_dependencies(self, pipeline: CompiledPipeline) -> None:
        upstream = {job.name: set(job.depends_on) for job in pipeline.all_jobs}
        for path in self._config.flow.paths if self._config.flow else ():
            upstream.setdefault(path.end, set()).add(path.start)
        self._upstream = upstream
        self._bound = {step.spec.id: (step, job) for job in pipeline.all_jobs for step in job.steps}

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self.id is None:
            return
        self._ended.set()
        self._saver.join()
        with _warn_on_failure():
            try:
                self._finish(self.id, error)
            finally:
                self._lock.remove()

    def _finish(self, id: int, error: BaseException | None) -> None:
        self._listener.after_run(error)
        if isinstance(error, ConfigError):
            self._listener.add_faults(error.faults)
        status = "succeeded" if error is None else "failed" if isinstance(error, Exception) else "interrupted"
        mask = HistoryMask(self._secrets, self._text, self._overrides)
        folder = f"{Path(self._config.document.file).parent}/"
        lines = headlines(error) if isinstance(error, Exception) else None
        headline = lines and "; ".join(mask(line, 500).removeprefix(folder) for line in lines)
        self._history.finish(id, self._details(partial=False), status, self._listener.now(), headline or None)

    def _save_progress(self) -> None:
        saved = None
        while self.id and not self._ended.wait(SAVE_INTERVAL):
            if (details := self._details(partial=True)) != saved:
                try:
                    self._history.save(self.id, saved := details)
                except HistoryError:  # the end of the run tries again, and says so
                    return

    def _details(self, *, partial: bool) -> RunRecord:
        listener, mask = self._listener, HistoryMask(self._secrets, self._text, self._overrides)
        with listener.lock:
            jobs = [listener.stats[job.id] for job in listener.jobs]
            all_steps = [step for job in jobs for step in listener.steps_of(job)]
            failed = [step for step in all_steps[MAX_ENTRIES["steps"] :] if step.status == "failed"]
            steps = all_steps[: MAX_ENTRIES["steps"]] + failed[-MAX_ENTRIES["errors"] :]
            kept_jobs = {step.spec.job for step in steps}
            details: RunRecord = {
                "partial": partial,
                "config": mask.with_credentials(self._text, MAX_CONFIG),
                "jobs": [self._job_record(job, mask) for job in jobs if job.spec.name in kept_jobs],
                "steps": [_step_record(step, mask, partial, listener.file) for step in steps],
                "plans": list(listener.lists["plans"]),
                "left_out": dict(+listener.omitted) | ({"steps": n} if (n := len(all_steps) - len(steps)) else {}),
            }
        if partial:
            return details
        overrides = list(self._overrides.items())[:MAX_OVERRIDES]
        for step, record in zip(steps, details["steps"], strict=True):
            record |= self._lineage(step, mask) if step.spec.id in self._bound else {}
        return details | {
            "overrides": {mask(str(key)): mask.with_credentials(safe_brief(value)) for key, value in overrides},
            "input": self._input and mask.with_credentials(self._input),
            "files": [self._file_record(file, all_steps, mask) for file in listener.lists["files"]],
            "errors": [
                error | {key: mask(error[key], 4000) for key in ("message", "frames")}
                for error in listener.lists["errors"]
            ],
        }

    def _file_record(self, file: dict[str, Any], steps: list[StepStats], mask: HistoryMask) -> dict[str, Any]:
        """A file that was written gets its `path` from this config's folder, since a nested config has its own."""
        record, folder = file | {"target": mask(file["target"], 300)}, self._config.folder
        if file["verb"] == "wrote" and file["step"] is not None and file["step"] < len(steps):
            bound = self._bound.get(steps[file["step"]].spec.id, ())[:1]
            for start in [nested.config.folder for step in with_nested(bound) for nested in step.nested] or [folder]:
                path = file["target"] if start == folder else os.path.relpath(start / file["target"], folder)
                if os.path.exists(folder / path) and mask(path, 300) == path:
                    return record | {"path": path}
        return record

    def _lineage(self, stats: StepStats, mask: HistoryMask) -> dict[str, object]:
        """Return what tells later whether a step's outputs are out of date, also if it was cached.

        A table is its database, schema and name. What is empty or false is omitted.
        """
        step, job = self._bound[stats.spec.id]
        may_be_refused = stats.status in ("not run", "failed")  # then nobody may learn when its inputs change
        steps, root = list(with_nested([step])), f"{self._config.folder.resolve()}/"
        places = [place for inner in steps for place in inner.touched if place.known]
        places = [place for place in places if place.writes or not may_be_refused]
        files = [place.path for place in places if place.is_local and not place.writes]
        files += (Path(inner.spec.sql_file[1].file) for inner in steps if inner.spec.sql_file)
        for config in (pipeline.config for inner in steps for pipeline in inner.nested):
            files += (config.folder / name for name in (*config.included, *config.modules) if Path(name).suffix)
        if step.binding and not str(getattr(step.strategy.function, "__module__", "")).startswith("pipecfg."):
            files += map(Path, self._modules.sources)

        def tables(*, writes: bool) -> list[list[str]]:
            found = (place for place in places if place.kind == "database" and place.table and place.writes == writes)
            return [list(map(mask, (place.identity.removeprefix(root), *place.schema_and_name))) for place in found]

        paths = dict.fromkeys(mask(Location(str(file), Path()).identity.removeprefix(root), 300) for file in files)
        fields = {
            "reads_files": list(paths)[:MAX_PLACES],
            "reads_tables": tables(writes=False)[:MAX_PLACES],
            "writes_tables": tables(writes=True)[:MAX_PLACES],
            "is_load": any(inner.is_incremental for inner in steps),
            "in_loop": any({"foreach", "per"} & part.options.keys() for part in (step, job)),
        }
        return {name: value for name, value in fields.items() if value}

    def _job_record(self, stats: StepStats, mask: HistoryMask) -> dict[str, Any]:
        statuses = {step.status for step in self._listener.steps_of(stats)} | {stats.status}
        if statuses == {"succeeded", "not run"} or statuses == {"skipped", "not run"}:
            statuses = {"unfinished" if stats.status == "not run" and stats.spec.name != "finally" else "succeeded"}
        order = "failed", "interrupted", "running", "planned", "unfinished", "succeeded", "cached", "skipped", "not run"
        return {
            "name": mask(stats.spec.name),
            "line": stats.spec.line if stats.spec.file == self._listener.file else None,
            "status": min(statuses, key=order.index),
            "after": [
                mask(name) for name in sorted(self._upstream.get(stats.spec.name, set()) - {stats.spec.name})[:10]
            ],
            "attempts": stats.retries + 1,
            "rows": stats.rows,
            "rejected": stats.rejected,
        }


def _step_record(stats: StepStats, mask: HistoryMask, partial: bool, file: str) -> dict[str, Any]:
    return {
        "index": stats.index,
        "job": mask(stats.spec.job),
        "step": mask(stats.spec.name),
        "line": stats.spec.line if stats.spec.file == file else None,
        "status": stats.status,
        "in_plan": stats.in_plan,
        "start": stats.start,
        "end": stats.end,
        "seconds": None if stats.seconds is None else round(stats.seconds, 6),
        "calls": stats.calls,
        "attempts": stats.retries + bool(stats.calls > stats.skips and stats.status != "cached"),
        "skips": stats.skips,
        "rows": stats.rows,
        "rejected": stats.rejected,
        "cache": stats.cache and {"hit": stats.cache[0], "reason": "" if partial else mask(stats.cache[1] or "")},
        "input": None if partial or stats.input is None else mask.with_credentials(stats.input),
        "output": None if partial or stats.output is None else mask.with_credentials(stats.output),
    } | ({"note": mask(stats.note, 1000)} if stats.note and not partial else {})


@contextmanager
def _warn_on_failure() -> Iterator[None]:
    """Log a failure to write history as a warning, so that the run goes on."""
    try:
        yield
    except (HistoryError, OSError) as error:
        logging.getLogger("pipecfg").warning(f"this run is not kept in history: {error}")
