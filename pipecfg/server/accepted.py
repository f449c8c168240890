"""What the server keeps of each run: the record that it was accepted, its input and its result."""

import json
import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from secrets import token_hex
from threading import Lock
from typing import Any

from pipecfg.errors import PipelineError
from pipecfg.security.confinement import Confinement
from pipecfg.server.errors import ApiError
from pipecfg.server.settings import ARTIFACTS_FILE, MAX_RESULT_BYTES, MAX_RESULTS, METADATA_FILE, OVERRIDES_FILE, Task
from pipecfg.spec.scalars import DateLiteral, FloatLiteral, as_text, parse_scalar
from pipecfg.state.history.runs import History, HistoryError
from pipecfg.storage.state_folder import sync

_PLAIN_FIELDS = ("id", "file", "text", "strategy", "module", "environment", "input_files", "as_table", "from_http")


@dataclass(frozen=True)
class AcceptedRun:
    task: Task
    trigger: str
    key: str | None  # runs with the same one take turns
    depth: int
    resumes: bool  # whether the next server starts it, if this one does not
    name: str = field(default_factory=lambda: token_hex(16))  # of its record; ids start again when history is deleted


class AcceptedRuns:
    """A record for each run that is queued, running or interrupted, or whose events are not yet delivered."""

    def __init__(self, folder: Path, uploads: Path, confinement: Confinement) -> None:
        self._folder, self._uploads, self._confinement = folder, uploads, confinement

    def save(self, run: AcceptedRun) -> None:
        task, uploads = run.task, run.task.confinement.uploads
        if uploads and run.resumes:
            for path in (*uploads.rglob("*"), uploads, self._uploads):
                sync(path)
        fields = {
            "task": {name: getattr(task, name) for name in _PLAIN_FIELDS},
            "input": _encode(task.input),
            "arguments": {name: _encode(value) for name, value in task.arguments.items()},
            "uploads": uploads and uploads.name,
            "trigger": run.trigger,
            "key": run.key,
            "depth": run.depth,
            "resumes": run.resumes,
        }
        write_record(self._folder / f"{run.name}.json", fields, durable=run.resumes)

    def events_file(self, run: AcceptedRun) -> Path:
        return self._folder / f"{run.name}.events"

    def events(self, run: AcceptedRun) -> list[list[str]]:
        """Return the name and the JSON data of each event that the run has emitted."""
        with suppress(FileNotFoundError, ValueError):
            return list(map(json.loads, self.events_file(run).read_text().splitlines()))
        return []

    def remove(self, run: AcceptedRun) -> None:
        (self._folder / f"{run.name}.json").unlink(missing_ok=True)
        self.events_file(run).unlink(missing_ok=True)
        if run.task.confinement.uploads:
            shutil.rmtree(run.task.confinement.uploads, ignore_errors=True)

    def load(self) -> list[AcceptedRun]:
        """Return the stored runs, oldest first, and delete what belongs to none. Call it before any run is accepted."""
        runs, paths = [], list(self._folder.glob("*.json"))
        for path in paths:
            try:
                runs.append(self._read(path))
            except PipelineError as error:
                logging.getLogger("pipecfg").error(f"a run cannot be started: {error}")
        for path in self._folder.glob("*.tmp"):
            path.unlink()
        if len(runs) == len(paths):
            for folder in set(self._uploads.iterdir()) - {run.task.confinement.uploads for run in runs}:
                shutil.rmtree(folder, ignore_errors=True)
        return sorted(runs, key=lambda run: run.task.id)

    def _read(self, path: Path) -> AcceptedRun:
        """Return the run, confined by this server's settings and not by those under which it was accepted."""
        fields = read_record(path)
        task = Task(
            "run",
            confinement=replace(self._confinement, uploads=fields["uploads"] and self._uploads / fields["uploads"]),
            input=_decode(fields["input"]),
            arguments={name: _decode(value) for name, value in fields["arguments"].items()},
            **fields["task"],
        )
        return AcceptedRun(task, fields["trigger"], fields["key"], fields["depth"], fields["resumes"], path.stem)


def _encode(value: object) -> dict[str, object]:
    """Return a value as JSON. A date or a float from a query or a form keeps its spelling."""
    return {"scalar": as_text(value)} if isinstance(value, DateLiteral | FloatLiteral) else {"value": value}


def _decode(stored: dict[str, object]) -> object:
    return parse_scalar(str(stored["scalar"])) if "scalar" in stored else stored["value"]


# A change to the fields of a record, here or in `triggers/`, takes a new version and a new fixture.
VERSION = 1


def write_record(path: Path, fields: dict[str, Any], *, durable: bool = True) -> None:
    """Replace the record as a whole. If `durable`, it is on the disk when this returns."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    (temporary := path.with_suffix(".tmp")).touch(mode=0o600)
    temporary.write_text(json.dumps({"version": VERSION} | fields))
    if durable:
        sync(temporary)
    temporary.replace(path)
    if durable:
        sync(path.parent)


def read_record(path: Path) -> dict[str, Any]:
    """Return the record's fields. Raise `PipelineError` if it is damaged or too new."""
    try:
        fields: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = fields.pop("version") > VERSION
    except (ValueError, LookupError, TypeError, AttributeError):
        raise PipelineError(f"{path} is damaged: delete it") from None
    if is_newer:
        raise PipelineError(f"{path} was written by a newer pipecfg: upgrade, or delete it")
    return fields


class ResultStore:
    """The results of runs, in a folder for each. They make room in the order that history gives."""

    def __init__(self, folder: Path, history: History) -> None:
        self._folder, self._history, self._lock = folder, history, Lock()
        self._sizes: dict[int, int] = {}
        folder.mkdir(exist_ok=True)
        self.add(*(int(entry.name) for entry in folder.iterdir() if entry.name.isdecimal()))

    def path(self, id: int) -> Path:
        return self._folder / str(id)

    def add(self, *ids: int) -> None:
        """Count the runs' folders towards the limits, and remove the results that no longer fit."""
        with self._lock, suppress(OSError, HistoryError):
            sizes = {id: sum(file.stat().st_size for file in self.path(id).rglob("*")) for id in ids}
            self._sizes |= {id: size for id, size in sizes.items() if size}
            if len(self._sizes) > MAX_RESULTS or self._is_too_large():
                self._make_room()

    def _is_too_large(self) -> bool:
        return len(self._sizes) > 1 and sum(self._sizes.values()) > MAX_RESULT_BYTES

    def _make_room(self) -> None:
        ages, expired = self._history.ages(self._sizes), []
        for id in self._sizes.keys() - {age.id for age in ages}:  # history has dropped them
            self._remove(id)
        for age in ages:
            if (age.place <= MAX_RESULTS or age.is_spared) and not self._is_too_large():
                break
            self._remove(age.id)
            expired.append(age.id)
        if expired:
            self._history.note_expired(expired)

    def remove(self, id: int) -> None:
        with self._lock:
            self._remove(id)

    def metadata(self, id: int) -> dict[str, Any]:
        try:
            metadata: dict[str, Any] = json.loads((self.path(id) / METADATA_FILE).read_text())
        except (OSError, ValueError):
            raise ApiError(404, f"no result of run {id} is kept") from None
        return metadata

    def artifacts(self, id: int) -> dict[str, Any]:
        """Return the lists of the run's messages, bad rows and outputs, which are empty if none are kept."""
        with suppress(OSError, ValueError):
            return dict(json.loads((self.path(id) / ARTIFACTS_FILE).read_text()))
        return {"messages": [], "bad_rows": [], "outputs": []}

    def overrides(self, id: int) -> dict[str, str]:
        """Return the values that were set for a run whose record in history lacks them."""
        with suppress(OSError, ValueError):
            return dict(json.loads((self.path(id) / OVERRIDES_FILE).read_text()))
        return {}

    def keep_overrides(self, id: int, values: dict[str, str]) -> None:
        with suppress(OSError):
            self.path(id).mkdir(exist_ok=True)
            (self.path(id) / OVERRIDES_FILE).write_text(json.dumps(values))

    def forget_overrides(self, id: int) -> None:
        (self.path(id) / OVERRIDES_FILE).unlink(missing_ok=True)

    def _remove(self, id: int) -> None:
        self._sizes.pop(id, None)
        shutil.rmtree(self.path(id), ignore_errors=True)
