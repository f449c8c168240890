"""Keeps schedules and file triggers in step with the folder's configs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from threading import Event, Thread

from pipecfg.server.service import Pipeline, Service
from pipecfg.server.triggers.events import deliver
from pipecfg.server.triggers.files import Files
from pipecfg.server.triggers.keys import secret_of
from pipecfg.server.triggers.schedules import Schedule
from pipecfg.server.triggers.starting import Starter, log
from pipecfg.spec.triggers import Trigger

PAUSE = 0.5  # seconds between looks


class Watcher:
    def __init__(self, starter: Starter, since: float) -> None:
        """A file is new if it arrived after `since`, and after its trigger was written."""
        self._starter, self._since = starter, since
        self._watches: dict[str, dict[Trigger, Schedule | Files]] = {}
        self._problems: set[str] = set()

    def look(self, now: float) -> None:
        """Never raises. A problem is logged once, for as long as it lasts."""
        problems: set[str] = set()
        with _noted(problems, "the folder could not be read"):
            pipelines = self._starter.service.pipelines()
            self._watches = {each.name: self._watches.get(each.name, {}) for each in pipelines}
            for pipeline in pipelines:
                self._look_at(pipeline, now, problems)
        for problem in sorted(problems - self._problems):
            log.warning("%s", problem)
        self._problems = problems

    def _look_at(self, pipeline: Pipeline, now: float, problems: set[str]) -> None:
        config, watches = pipeline.config, self._watches[pipeline.name]
        if not config.faults:  # else the watches stay, so that no file is lost to a slip in an edit
            for trigger in watches.keys() - config.triggers:
                del watches[trigger]
        elif watches or config.triggers or any("triggers" in line for line in config.document.lines):
            fault = config.faults[0]  # without the text of its line, which may be a misplaced secret
            problems.add(f"no trigger starts {pipeline.name} while it has faults: line {fault.line}: {fault.message}")
        for trigger in dict.fromkeys((*watches, *config.triggers)):
            if trigger.kind == "webhook":
                with _noted(problems, f"the webhook '{trigger.value}' of {pipeline.name} is shut"):
                    secret_of(self._starter.service, pipeline, trigger)
            elif trigger.kind in ("schedule", "file"):
                with _noted(problems, f"{pipeline.name} was not started by '{trigger}'"):
                    watches[trigger] = watches.get(trigger) or self._watch(pipeline, trigger, now)
                    watches[trigger].look(pipeline, now)

    def _watch(self, pipeline: Pipeline, trigger: Trigger, now: float) -> Schedule | Files:
        if trigger.kind == "schedule":
            return Schedule(self._starter, trigger, now)
        return Files(self._starter, trigger, pipeline, max(self._since, pipeline.path.stat().st_ctime))


@contextmanager
def _noted(problems: set[str], what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # one trigger must not stop the others
        problems.add(f"{what}: {error}")


@contextmanager
def running(service: Service) -> Iterator[None]:
    since = service.uploads.stat().st_ctime  # made as the service starts, which is before the port opens
    starter, stopped = Starter(service), Event()
    watcher, unheard = Watcher(starter, since), service.on_event
    watcher.look(time.time())

    def keep_looking() -> None:
        while not stopped.wait(PAUSE):
            watcher.look(time.time())

    service.on_event = partial(deliver, starter)
    (thread := Thread(target=keep_looking, name="triggers", daemon=True)).start()
    try:
        yield
    finally:
        service.on_event = unheard
        stopped.set()
        thread.join()
