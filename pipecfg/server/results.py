"""The results that are kept: a folder for each run, the oldest of which make room for new ones."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

from pipecfg.server.problems import Problem
from pipecfg.server.settings import KEPT_BYTES, KEPT_RESULTS
from pipecfg.server.tasks import ABOUT


class Results:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, Lock()
        self._sizes: dict[int, int] = {}
        folder.mkdir(exist_ok=True)
        for id in sorted(int(each.name) for each in folder.iterdir() if each.name.isdecimal()):
            self.keep(id)

    def place(self, id: int) -> Path:
        return self._folder / str(id)

    def keep(self, id: int) -> None:
        with self._lock, suppress(OSError):
            self._sizes[id] = sum(each.stat().st_size for each in self.place(id).iterdir())
            while len(self._sizes) > KEPT_RESULTS or (len(self._sizes) > 1 and sum(self._sizes.values()) > KEPT_BYTES):
                self._remove(next(iter(self._sizes)))

    def drop(self, id: int) -> None:
        with self._lock:
            self._remove(id)

    def about(self, id: int) -> dict[str, Any]:
        try:
            about: dict[str, Any] = json.loads((self.place(id) / ABOUT).read_text())
        except (OSError, ValueError):
            raise Problem(404, f"no result of run {id} is kept") from None
        return about

    def _remove(self, id: int) -> None:
        self._sizes.pop(id, None)
        shutil.rmtree(self.place(id), ignore_errors=True)
