"""The folder's faults and its own strategies. A worker finds them, since that takes importing users' code."""

import glob
import json
from dataclasses import asdict
from threading import Lock
from typing import Any

from pipecfg.bind.user_modules import UserModules
from pipecfg.server.pipelines import Pipeline
from pipecfg.server.service import Service
from pipecfg.server.tasks import POSTED, Task


class Catalogue:
    def __init__(self, service: Service) -> None:
        self._service, self._lock = service, Lock()
        self._code_version: object = None
        self._strategies: dict[str, dict[str, Any]] = {}

    def faults(self, pipelines: list[Pipeline]) -> list[list[dict[str, Any]]]:
        """Return each pipeline's faults. A missing input file is not one, since it may arrive before the run."""
        tasks = [self._service.outline_task(each) for each in pipelines]
        found = (reply.get("faults") for reply in self._service.inspect_all(tasks) or [{}] * len(tasks))
        return [
            faults
            if faults and each.text
            else [asdict(fault.seen_from(each.config.document.file)) for fault in each.config.faults]
            for each, faults in zip(pipelines, found, strict=True)
        ]

    def strategies(self) -> dict[str, dict[str, Any]]:
        """Return the strategies of the modules that the configs list, by name.

        They are cached until the code changes.
        """
        folder, confinement = self._service.folder, self._service.confinement
        modules = sorted({module for each in self._service.pipelines() for module in each.config.modules})
        local_modules = [
            each for each in modules if each.isprintable() and not each.startswith("/") and ".." not in each
        ]
        files = (folder / file for pattern in UserModules(folder, local_modules).files() for file in glob.glob(pattern))
        code_version = local_modules, {file: file.stat().st_ctime_ns for file in files if file.is_file()}
        with self._lock:
            if code_version != self._code_version:
                texts = (json.dumps({"strategies": [each], "pipeline": ["now"]}) for each in local_modules)
                replies = self._service.inspect_all([Task("strategies", POSTED, confinement, text) for text in texts])
                self._code_version = None if replies is None else code_version
                found = [each for reply in replies or () for each in reply.get("strategies", ())]
                self._strategies = {each["name"]: each for each in reversed(found)}
            return self._strategies
