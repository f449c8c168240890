"""History's SQLite file, which holds the runs of a folder's configs."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pipecfg.errors import PipelineError
from pipecfg.security.redaction import without_passwords
from pipecfg.storage.state_folder import create_home, home_of

BUSY_TIMEOUT = 5  # seconds, for another process to finish writing

# A change to the tables, or to the meaning of `details`, takes a new version and a new fixture.
VERSION = 1

SCHEMA = (
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        folder TEXT NOT NULL,  -- of the config, from this file's
        file TEXT NOT NULL,
        status TEXT NOT NULL,
        trigger TEXT,
        started TEXT NOT NULL,  -- ISO, in UTC; until it starts, when it was queued
        seconds REAL,
        error TEXT,
        details TEXT NOT NULL DEFAULT '{}'  -- JSON
    )""",
    "CREATE INDEX by_config ON runs (folder, file)",
    "CREATE INDEX by_status ON runs (status)",
    f"PRAGMA user_version = {VERSION}",
)
MAX_RUNS = 500  # of each config
MAX_BYTES = 50_000_000  # of all runs together
RunRecord = dict[str, Any]
_SUMMARY = "id, file, status, trigger, started, seconds, error"
_ENDED = "status NOT IN ('queued', 'running')"
Status = Literal["queued", "running", "succeeded", "failed", "missed", "cancelled", "interrupted"]


class Age(NamedTuple):
    """How far back a run lies among those of its config."""

    id: int
    place: int  # 1 for the newest
    is_spared: bool  # it is the newest with its status, such as the last failure


class HistoryError(PipelineError):
    """History cannot be read or written."""


@contextmanager
def transaction(home: Path, *, writing: bool = False) -> Iterator[sqlite3.Connection]:
    """Open history in a transaction. Reading creates no file: where there is none, it sees an empty history."""
    path = home / "history.db"
    try:
        if writing and not path.exists():
            (create_home(home) / path.name).touch(0o600)
        database = path if writing or (path.exists() and path.stat().st_size) else ":memory:"
        with closing(sqlite3.connect(database, timeout=BUSY_TIMEOUT, isolation_level=None)) as db, db:
            db.row_factory = sqlite3.Row
            # Not waiting for the disk is safe against any end of the process, though not against a power cut.
            db.executescript("PRAGMA synchronous = OFF; PRAGMA secure_delete = ON")
            db.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version > VERSION:
                raise HistoryError(f"{path} was written by a newer pipecfg: upgrade, or set PIPECFG_HOME elsewhere")
            for statement in () if version else SCHEMA:
                db.execute(statement)
            yield db
    except (OSError, UnicodeError, sqlite3.OperationalError) as error:
        raise HistoryError(f"{path} cannot be used: {getattr(error, 'strerror', None) or error}") from error
    except sqlite3.Error as error:
        raise HistoryError(f"{path} is damaged ({error}): delete it to start anew") from error


class RunLock:
    """A lock held while a run lasts.

    It is SQLite's lock on an empty file, so it dies with its process and no child inherits it.
    """

    def __init__(self, home: Path, run: int) -> None:
        self._path = home / f"run-{run}.lock"
        self._connection: sqlite3.Connection | None = None

    def acquire(self) -> None:
        self._connection = sqlite3.connect(self._path, timeout=BUSY_TIMEOUT, isolation_level=None)
        self._connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")

    def is_held(self) -> bool:
        try:
            with closing(sqlite3.connect(f"{self._path.as_uri()}?mode=ro", timeout=0, uri=True)) as probe:
                probe.execute("PRAGMA user_version")
        except sqlite3.Error as error:
            return error.sqlite_errorcode == sqlite3.SQLITE_BUSY
        return False

    def remove(self) -> None:
        if self._connection:
            self._connection.close()
        self._path.unlink(missing_ok=True)


class History:
    """The runs of the configs in a folder.

    `file` is always a config's name within the folder. Every method may raise `HistoryError`.
    """

    def __init__(self, folder: Path) -> None:
        self.home = home_of(folder)
        # Relative, so that a project keeps its history when it is moved.
        self._folder = Path(os.path.relpath(os.path.realpath(folder), os.path.realpath(self.home))).as_posix()

    def runs(
        self, file: str | None = None, *, limit: int = 20, before: int | None = None, status: Status | None = None
    ) -> list[RunRecord]:
        """Return summaries of runs, newest first. For the next page, pass the last id of this one as `before`."""
        query = f"SELECT {_SUMMARY} FROM runs WHERE folder = ? AND file = ifnull(?, file) AND id < ifnull(?, id + 1)"
        stored = status, "running" if status == "interrupted" else status  # as a run whose process died still is
        with transaction(self.home) as db:
            query += " AND status IN (ifnull(?, status), ?) ORDER BY id DESC LIMIT ?"
            most = -1 if "running" in stored else limit  # since any of those may prove to have the other status
            rows = db.execute(query, (self._folder, file, before, *stored, most)).fetchall()
            runs = [run for run in map(self._with_live_status, rows) if status in (None, run["status"])]
        return runs if limit < 0 else runs[:limit]

    def writing_runs(self, file: str, limit: int) -> list[int]:
        """Return the ids of the newest runs that wrote anything."""
        files = "json_each(CASE WHEN json_valid(details) THEN details END, '$.files')"
        wrote = "json_extract(value, '$.verb') = 'wrote' AND json_extract(value, '$.rows') IS NOT 0"
        query = f"SELECT id FROM runs WHERE folder = ? AND file = ? AND EXISTS (SELECT 1 FROM {files} WHERE {wrote})"
        with transaction(self.home) as db:
            return [id for (id,) in db.execute(f"{query} ORDER BY id DESC LIMIT ?", (self._folder, file, limit))]

    def setbacks(self, id: int) -> dict[str, int]:
        """Return how many steps of a run failed, and how many rows it rejected. It may have succeeded all the same."""
        steps = "json_each(CASE WHEN json_valid(details) THEN details END, '$.steps')"
        sums = "total(json_extract(value, '$.status') = 'failed'), total(json_extract(value, '$.rejected'))"
        with transaction(self.home) as db:
            failed, rejected = db.execute(f"SELECT {sums} FROM runs, {steps} WHERE runs.id = ?", (id,)).fetchone()
        return {"failed_steps": int(failed), "rejected": int(rejected)}

    def ages(self, ids: Iterable[int]) -> list[Age]:
        """Return the ages of these runs among themselves, in the order in which they are to make room."""
        with transaction(self.home) as db:
            return _ages(db, "id IN (SELECT value FROM json_each(?))", json.dumps(list(ids)))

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
        run |= {"config": "", "overrides": {}, "input": None, "left_out": {}, "partial": False, "expired": False}
        run |= {key: [] for key in ("jobs", "steps", "plans", "files", "errors")} | details
        for entry in (*run["jobs"], *run["steps"]) if run["status"] != "running" else ():
            entry["status"] = {"running": "interrupted", "planned": "unfinished"}.get(entry["status"], entry["status"])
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

    def add_unstarted(self, file: str, trigger: str, status: Status, error: str, due: float | None = None) -> None:
        """Add a run that could not start. `due` is when it should have, if that is not now."""
        with transaction(self.home, writing=True) as db:
            id = self._add(db, file, without_passwords(trigger)[:200])
            started = _iso(datetime.fromtimestamp(due, UTC)) if due else _now()
            query = "UPDATE runs SET status = ?, error = ?, started = ? WHERE id = ?"
            db.execute(query, (status, without_passwords(error)[:500], started, id))

    def note_expired(self, ids: Iterable[int]) -> None:
        """Note in these runs that what a server kept of them has made room for newer runs."""
        query = "UPDATE runs SET details = json_set(details, '$.expired', json('true')) WHERE id = ?"
        with transaction(self.home, writing=True) as db:
            db.executemany(f"{query} AND json_valid(details)", [(id,) for id in ids])

    def rename(self, file: str, new_file: str) -> None:
        """List a config's runs under another name."""
        with transaction(self.home, writing=True) as db:
            db.execute("UPDATE runs SET file = ? WHERE folder = ? AND file = ?", (new_file, self._folder, file))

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
        for age in _ages(db, "folder = ? AND file = ?", self._folder, file):
            if age.place > MAX_RUNS and not age.is_spared:
                db.execute(f"DELETE FROM runs WHERE id = ? AND {_ENDED}", (age.id,))
        self._prune(db)
        assert added
        return added

    def _prune(self, db: sqlite3.Connection) -> None:
        """Delete ended runs until history fits in `MAX_BYTES`."""

        def used_bytes() -> int:
            pages, free, size = (db.execute(f"PRAGMA {pragma}").fetchone()[0] for pragma in pragmas)
            return int((pages - free) * size)

        pragmas = "page_count", "freelist_count", "page_size"
        for age in _ages(db, _ENDED) if used_bytes() > MAX_BYTES else ():
            if used_bytes() <= MAX_BYTES:
                break
            db.execute("DELETE FROM runs WHERE id = ?", (age.id,))


def _ages(db: sqlite3.Connection, condition: str, *values: object) -> list[Age]:
    """Return the runs that meet the condition: those furthest back in their configs first, and the spared ones last."""
    query = f"""
        SELECT id, row_number() OVER (PARTITION BY folder, file ORDER BY id DESC) AS place,
            id = max(id) OVER (PARTITION BY folder, file, status) AS is_spared
        FROM runs WHERE {condition} ORDER BY is_spared, place DESC, id"""
    return [Age(*row) for row in db.execute(query, values)]


def _now() -> str:
    return _iso(datetime.now(UTC))


def _iso(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds")
