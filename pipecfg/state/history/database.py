"""The SQLite file that holds history, and the locks that show which runs are alive."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pipecfg.errors import PipelineError
from pipecfg.state.home import create_home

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
