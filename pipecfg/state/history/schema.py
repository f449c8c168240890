"""The tables of history. A change to them, or to the meaning of `details`, takes a new version and a new fixture."""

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
