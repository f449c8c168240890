"""Read and write the runs of a folder's configs."""

import json
import os
import sqlite3
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pipecfg.errors import PipelineError
from pipecfg.security.redaction import without_passwords
from pipecfg.state.history.database import HistoryError, RunLock, transaction
from pipecfg.state.home import home_of

MAX_RUNS = 500  # of each config
MAX_BYTES = 50_000_000  # of all runs together

RunRecord = dict[str, Any]
_SUMMARY = "id, file, status, trigger, started, seconds, error"
_ENDED = "status NOT IN ('queued', 'running')"


class History:
    """The runs of the configs in a folder.

    `file` is always a config's name within the folder. Every method may raise `HistoryError`.
    """

    def __init__(self, folder: Path) -> None:
        self.home = home_of(folder)
        # Relative, so that a project keeps its history when it is moved.
        self._folder = Path(os.path.relpath(os.path.realpath(folder), os.path.realpath(self.home))).as_posix()

    def runs(self, file: str | None = None, *, limit: int = 20, before: int | None = None) -> list[RunRecord]:
        """Return summaries of runs, newest first. For the next page, pass the last id of this one as `before`."""
        query = f"SELECT {_SUMMARY} FROM runs WHERE folder = ? AND file = ifnull(?, file) AND id < ifnull(?, id + 1)"
        with transaction(self.home) as db:
            rows = db.execute(f"{query} ORDER BY id DESC LIMIT ?", (self._folder, file, before, limit))
            return [self._with_live_status(row) for row in rows.fetchall()]

    def run(self, id: int) -> RunRecord | None:
        """Return a run with its config, steps, files and errors, or None if there is no such run."""
        with transaction(self.home) as db:
            query = f"SELECT {_SUMMARY}, details FROM runs WHERE folder = ? AND id = ?"
            if not 0 < id < 2**63 or not (row := db.execute(query, (self._folder, id)).fetchone()):
                return None
            run = self._with_live_status(row)
        try:
            details = json.loads(run.pop("details"))
        except ValueError:
            raise HistoryError(f"the record of run {id} is damaged") from None
        run |= {"config": "", "overrides": {}, "input": None, "left_out": {}, "partial": False}
        run |= {key: [] for key in ("jobs", "steps", "plans", "files", "errors")} | details
        for each in (*run["jobs"], *run["steps"]) if run["status"] != "running" else ():
            each["status"] = {"running": "interrupted", "planned": "unfinished"}.get(each["status"], each["status"])
        return run

    def queue(self, file: str, trigger: str | None = None) -> int:
        """Add a queued run and return its id. Any process may start it, as `PipelineContext(…, history=id)`."""
        with transaction(self.home, writing=True) as db:
            return self._add(db, file, trigger and without_passwords(trigger)[:200])

    def end(self, id: int, status: Literal["cancelled", "failed", "interrupted"], error: str | None = None) -> bool:
        """Mark a run as ended, without stopping its process. Return False if it had already ended by itself."""
        query = "UPDATE runs SET status = ?, error = ? WHERE folder = ? AND id = ?"
        with transaction(self.home, writing=True) as db:
            values = status, error and without_passwords(error)[:500], self._folder, id
            return bool(db.execute(f"{query} AND status IN ('queued', 'running', 'interrupted')", values).rowcount)

    def start(self, file: str, details: RunRecord, queued: int | None = None) -> tuple[int, RunLock]:
        with transaction(self.home, writing=True) as db:
            id = queued or self._add(db, file, None)
            query = "UPDATE runs SET status = 'running', started = ?, details = ? WHERE status = 'queued' AND id = ?"
            values = _now(), json.dumps(details), id, self._folder, file
            if not db.execute(f"{query} AND folder = ? AND file = ?", values).rowcount:
                raise PipelineError(f"run {id} of {file} is not queued, so it was not started")
            (lock := RunLock(self.home, id)).acquire()
        return id, lock

    def save(self, id: int, details: RunRecord) -> None:
        with transaction(self.home, writing=True) as db:
            db.execute("UPDATE runs SET details = ? WHERE id = ?", (json.dumps(details), id))

    def finish(self, id: int, details: RunRecord, status: str, seconds: float, error: str | None) -> None:
        with transaction(self.home, writing=True) as db:
            db.execute("UPDATE runs SET details = ?, seconds = ? WHERE id = ?", (json.dumps(details), seconds, id))
            query = "UPDATE runs SET status = ?, error = ? WHERE id = ? AND status IN ('running', 'interrupted')"
            db.execute(query, (status, error, id))
            self._prune(db)

    def _with_live_status(self, row: sqlite3.Row) -> RunRecord:
        """Return the row as a record, which is `interrupted` if the run's process died.

        Call it in a transaction, so that the run cannot finish between the reads of its row and its lock.
        """
        died = row["status"] == "running" and not RunLock(self.home, row["id"]).is_held()
        return dict(row) | ({"status": "interrupted"} if died else {})

    def _add(self, db: sqlite3.Connection, file: str, trigger: str | None) -> int:
        for (id,) in db.execute("SELECT id FROM runs WHERE status = 'running'").fetchall():
            if not RunLock(self.home, id).is_held():
                db.execute("UPDATE runs SET status = 'interrupted' WHERE id = ?", (id,))
        for path in self.home.glob("run-*.lock"):
            if (number := path.stem[4:]).isdecimal() and not (lock := RunLock(self.home, int(number))).is_held():
                lock.remove()
        query = "INSERT INTO runs (folder, file, status, trigger, started) VALUES (?, ?, 'queued', ?, ?)"
        added = db.execute(query, (self._folder, file, trigger, _now())).lastrowid
        older = "SELECT id FROM runs WHERE folder = ? AND file = ? ORDER BY id DESC LIMIT -1 OFFSET ?"
        db.execute(f"DELETE FROM runs WHERE id IN ({older}) AND {_ENDED}", (self._folder, file, MAX_RUNS))
        self._prune(db)
        assert added
        return added

    def _prune(self, db: sqlite3.Connection) -> None:
        """Delete the oldest ended runs until history fits in `MAX_BYTES`."""

        def used_bytes() -> int:
            pages, free, size = (db.execute(f"PRAGMA {each}").fetchone()[0] for each in pragmas)
            return int((pages - free) * size)

        pragmas = "page_count", "freelist_count", "page_size"
        oldest = f"DELETE FROM runs WHERE id = (SELECT id FROM runs WHERE {_ENDED} ORDER BY id LIMIT 1)"
        while used_bytes() > MAX_BYTES and db.execute(oldest).rowcount:
            pass


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")
