"""The trigger `file`. It polls the folder, which works on any file system and loses no change."""

import glob
import os
import signal
import stat
import sys
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from datetime import datetime
from functools import cache, partial
from hashlib import sha256
from pathlib import Path

from pipecfg.server.accepted import read_record, write_record
from pipecfg.server.pipelines import Pipeline
from pipecfg.server.triggers.launcher import (
    ChainDepth,
    Launcher,
    TriggeredRun,
    cycle_message,
    record_faulty,
    record_missed,
)
from pipecfg.spec.triggers import Trigger
from pipecfg.state.history.runs import History
from pipecfg.storage.locations import FileStamp
from pipecfg.storage.state_folder import home_of

TEMPORARY_SUFFIXES = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".swp", "~")
CLOCK_TOLERANCE = 0.02  # seconds: files are stamped by a coarser clock
MAX_WAIT_FACTOR = 30  # times `quiet`: how long finished files wait for others that are still being written


@dataclass(frozen=True)
class FileState:
    """A file as the server's records hold it: `FileStamp.of_content`, and the time at which it arrived."""

    size: int
    modified: int
    inode: int
    arrived: float = field(compare=False)  # a move or a copy may keep `modified`, but not this


def file_states(folder: Path, pattern: str) -> dict[str, FileState]:
    """Return the state of each file that matches the glob, by its path relative to the folder."""
    found, root, home = {}, folder.resolve(), home_of(folder).resolve()
    for name in glob.iglob(pattern, root_dir=folder, recursive=True):
        with suppress(OSError):  # it has just gone
            real = Path(os.path.realpath(folder / name))
            if not real.is_relative_to(root) or real.is_relative_to(home):
                continue
            if not any(map(_is_ignored, (*Path(name).parts, *real.relative_to(root).parts))):
                status = real.stat()
                if stat.S_ISREG(status.st_mode):
                    found[name] = FileState(*FileStamp.of(status).of_content, status.st_ctime)
    return found


def _is_ignored(name: str) -> bool:
    return (
        name.startswith((".", "~"))
        or name.lower().endswith(TEMPORARY_SUFFIXES)
        or name in ("__pycache__", "_temporary")
    )


def is_being_written(path: Path) -> bool:
    """Return whether the file is open for writing.

    Linux then refuses a read lease, though it tells only the file's owner.
    """
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease's usual signal would end the server
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        finally:
            os.close(descriptor)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class RecentWrites:
    """Finds in history which run wrote a file. One object serves one poll of a pipeline's files."""

    def __init__(self, launcher: Launcher, pipeline: Pipeline) -> None:
        self._folder, self._recent = pipeline.config.folder, list(launcher.recent)
        self._history = History(self._folder)
        self._own_runs = [
            (run["id"], datetime.fromisoformat(run["started"]).timestamp(), run["seconds"] or 0)
            for run in self._history.runs(pipeline.path.name, limit=100)
        ]
        self._outputs = cache(self._read_outputs)

    def is_own_output(self, name: str, arrived: float) -> bool:
        return any(
            self._wrote(id, name) for id, start, seconds in self._own_runs if _within(arrived, start, start + seconds)
        )

    def writer_depth(self, name: str, arrived: float) -> ChainDepth | None:
        """Return the depth of the deepest triggered run that may have written the file, or None."""
        concurrent = (run for run in self._recent if _within(arrived, run.start, run.end))
        return max(
            (run.depth for run in concurrent if self._wrote(run.id, name) or self._may_have_unrecorded_writes(run)),
            default=None,
        )

    def _wrote(self, id: int, name: str) -> bool:
        path = Path(os.path.realpath(self._folder / name))
        return not (self._outputs(id) or set()).isdisjoint((path, *path.parents))

    def _may_have_unrecorded_writes(self, run: TriggeredRun) -> bool:
        """Return whether the run may have written files that its record does not name."""
        config, outputs = run.pipeline.config, self._outputs(run.id)
        steps = (step for job in (*config.jobs, config.finally_) if job for step in job.steps)
        if config.modules or config.resources or any(step.name == "run_pipeline" for step in steps):
            return True
        return outputs is None or not all(map(os.path.exists, outputs))  # such as a table in a database

    def _read_outputs(self, id: int) -> set[Path] | None:
        run = self._history.run(id)
        if not run or run["seconds"] is None:
            return None
        targets = [file["target"] for file in run["files"] if file["verb"] == "wrote"]
        outputs = {Path(os.path.realpath(self._folder / os.path.expanduser(target))) for target in targets}
        return None if run["left_out"].get("files") else outputs


def _within(moment: float, start: float, end: float) -> bool:
    return start - CLOCK_TOLERANCE <= moment <= end + CLOCK_TOLERANCE


class HandledFiles:
    """The files that need not start a pipeline. They are stored by pipeline, so they outlast restarts and edits."""

    def __init__(self, state_folder: Path, pipeline: Pipeline, since: float) -> None:
        """`since` is when the pipeline began to be watched, unless an earlier server has stored that."""
        self._path = state_folder / "files" / f"{sha256(pipeline.name.encode()).hexdigest()[:16]}.json"
        self._folder = pipeline.config.folder
        fields = read_record(self._path) if self._path.exists() else {}
        self._since, self._globs = fields.get("since", since), fields.get("globs", [])
        self.states = {name: FileState(*state) for name, state in fields.get("files", {}).items()}

    def watch(self, pattern: str) -> None:
        """Count the files that a new glob finds as handled, if they were there before the pipeline was watched."""
        if pattern not in self._globs:
            found = file_states(self._folder, pattern)
            self._globs.append(pattern)
            self.states |= {name: state for name, state in found.items() if state.arrived < self._since}
            self._save()

    def add(self, states: dict[str, FileState]) -> None:
        if states:
            self.states |= states
            self._save()

    def forget_removed(self, found: dict[str, FileState]) -> None:
        """Forget the files that have gone, so that they count if they come back. Others than `found` may be there."""
        if removed := [name for name in self.states.keys() - found.keys() if not os.path.exists(self._folder / name)]:
            for name in removed:
                del self.states[name]
            self._save()

    def _save(self) -> None:
        files = {name: astuple(state) for name, state in self.states.items()}
        write_record(self._path, {"since": self._since, "globs": self._globs, "files": files})


class FileTrigger:
    def __init__(self, launcher: Launcher, trigger: Trigger, pipeline: Pipeline, handled: HandledFiles) -> None:
        self._launcher, self._trigger, self._folder = launcher, trigger, pipeline.config.folder
        self._handled = handled
        handled.watch(trigger.value)
        self._waiting: dict[str, tuple[FileState, float]] = {}  # with the time since when it has been so
        self._blocked: dict[str, FileState] = {}  # those at which a cycle was ended
        self._refused: dict[str, FileState] = {}  # those that wait for the pipeline's faults to be fixed

    def poll(self, pipeline: Pipeline, now: float) -> None:
        # Asked before the scan, so that a run cannot write and end in between.
        busy = self._launcher.service.is_active(pipeline.name)
        self._scan(now)
        if busy or not (finished := self._finished(now)) or finished == self._blocked:
            return
        if pipeline.config.faults and finished == self._refused:
            return
        writes = RecentWrites(self._launcher, pipeline)
        new = {name: state for name, state in finished.items() if not writes.is_own_output(name, state.arrived)}
        self._handled.add({name: state for name, state in finished.items() if name not in new})
        if not new:
            return
        if pipeline.config.faults:
            self._refused = new
            record_faulty(pipeline, self._trigger)
            return
        depths = [writes.writer_depth(name, state.arrived) for name, state in new.items()]
        depth = ChainDepth() if None in depths else min(depth for depth in depths if depth is not None).child()
        if depth is None:
            self._blocked = new
            record_missed(pipeline, self._trigger, f"{cycle_message()}. Its files will join the next that arrives")
            return
        # If the queue is full, they stay waiting.
        self._launcher.start(pipeline, self._trigger, depth, sorted(new), on_stored=partial(self._handled.add, new))

    def _scan(self, now: float) -> None:
        found, before = file_states(self._folder, self._trigger.value), self._waiting
        self._handled.forget_removed(found)
        self._waiting = {
            name: before[name] if name in before and before[name][0] == state else (state, now)
            for name, state in found.items()
            if self._handled.states.get(name) != state
        }

    def _finished(self, now: float) -> dict[str, FileState]:
        quiet = self._trigger.quiet
        finished = {
            name: state
            for name, (state, since) in self._waiting.items()
            if now - since >= quiet and not is_being_written(self._folder / name)
        }
        overdue = any(now - self._waiting[name][1] >= quiet * MAX_WAIT_FACTOR for name in finished)
        return finished if overdue or len(finished) == len(self._waiting) else {}
