"""`--log-format json`: standard error as one JSON object on each line."""

import io
import json
from datetime import UTC, datetime
from threading import Lock
from typing import TextIO


class JsonLog(io.TextIOBase):
    """Takes the place of standard error. Each line of plain text becomes a record of its own."""

    encoding = "utf-8"

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._unfinished, self._lock = stream, "", Lock()

    def write(self, text: str) -> int:
        with self._lock:
            *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in filter(None, lines):
            self.write_record("info", line)
        return len(text)

    def write_record(self, level: str, message: str, **fields: object) -> None:
        record = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "level": level, "message": message}
        self._stream.write(f"{json.dumps(record | fields)}\n")
        self._stream.flush()

    def close(self) -> None:
        self.write("\n")
