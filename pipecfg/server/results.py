"""Store the results of runs, in a folder for each. The oldest are removed to make room."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

from pipecfg.server.errors import ApiError
from pipecfg.server.settings import MAX_RESULT_BYTES, MAX_RESULTS
from pipecfg.server.tasks import ARTIFACTS_FILE, METADATA_FILE


class ResultStore:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, Lock()
        self._sizes: dict[int, int] = {}
        folder.mkdir(exist_ok=True)
        for id in sorted(int(each.name) for each in folder.iterdir() if each.name.isdecimal()):
            self.add(id)

    def path(self, id: int) -> Path:
        return self._folder / str(id)

    def add(self, id: int) -> None:
        """Count a run's folder towards the limits, and remove the oldest results that no longer fit."""
        with self._lock, suppress(OSError):
            self._sizes[id] = sum(each.stat().st_size for each in self.path(id).rglob("*"))
            if not self._sizes[id]:
                del self._sizes[id]
            while len(self._sizes) > MAX_RESULTS or (
                len(self._sizes) > 1 and sum(self._sizes.values()) > MAX_RESULT_BYTES
            ):
                self._remove(next(iter(self._sizes)))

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

    def _remove(self, id: int) -> None:
        self._sizes.pop(id, None)
        shutil.rmtree(self.path(id), ignore_errors=True)
