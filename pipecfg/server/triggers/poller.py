"""Polls the folder's configs for their schedules and file triggers, and delivers events to those that await them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event, Thread
from typing import cast

from pipecfg.errors import PipelineError
from pipecfg.server.accepted import AcceptedRun
from pipecfg.server.errors import ApiError
from pipecfg.server.pipelines import Pipeline
from pipecfg.server.service import Service
from pipecfg.server.triggers.files import FileTrigger, HandledFiles, file_states
from pipecfg.server.triggers.launcher import (
    ChainDepth,
    Launcher,
    cycle_message,
    log,
    pipelines_triggered_by,
    record_faulty,
    record_missed,
)
from pipecfg.server.triggers.schedules import DueTimes, ScheduleTrigger
from pipecfg.server.triggers.webhooks import webhook_secret
from pipecfg.spec.triggers import Trigger

POLL_INTERVAL = 0.5  # seconds


class Poller:
    def __init__(self, launcher: Launcher, since: float) -> None:
        """A pipeline's first file trigger counts the files that arrived after `since`, and after it was written."""
        self._launcher, self._since = launcher, since
        self._watches: dict[str, dict[Trigger, ScheduleTrigger | FileTrigger]] = {}
        self._handled: dict[str, HandledFiles] = {}  # by pipeline
        self._problems: set[str] = set()
        self._due_times = DueTimes(launcher.service.state_folder)
        try:
            for name, value, timezone, due in self._due_times.load():
                trigger = Trigger("schedule", value, timezone=timezone)
                self._watches.setdefault(name, {})[trigger] = ScheduleTrigger(launcher, trigger, since, due)
        except (PipelineError, OSError) as error:
            log.warning("the runs that were missed while the server was down are not known: %s", error)

    def poll(self, now: float) -> None:
        """Check every trigger once. This never raises: a problem is logged once, for as long as it lasts."""
        problems: set[str] = set()
        with _collect_errors(problems, "the folder could not be read"):
            pipelines = self._launcher.service.pipelines()
            self._watches = {pipeline.name: self._watches.get(pipeline.name, {}) for pipeline in pipelines}
            for pipeline in pipelines:
                self._poll_pipeline(pipeline, now, problems)
        with _collect_errors(problems, "the schedules' next times are not stored"):
            self._due_times.save(
                [
                    (name, trigger.value, trigger.timezone, watch.due)
                    for name, watches in self._watches.items()
                    for trigger, watch in watches.items()
                    if isinstance(watch, ScheduleTrigger)
                ]
            )
        for problem in sorted(problems - self._problems):
            log.warning("%s", problem)
        self._problems = problems

    def _poll_pipeline(self, pipeline: Pipeline, now: float, problems: set[str]) -> None:
        config, watches = pipeline.config, self._watches[pipeline.name]
        if not config.faults:  # else the watches stay, so that no file is lost to a slip in an edit
            for trigger in watches.keys() - config.triggers:
                del watches[trigger]
        elif watches or config.triggers or any("triggers" in line for line in config.document.lines):
            fault = config.faults[0]  # without the text of its line, which may be a misplaced secret
            problems.add(f"no trigger starts {pipeline.name} while it has faults: line {fault.line}: {fault.message}")
        for trigger in dict.fromkeys((*watches, *config.triggers)):
            if trigger.kind == "webhook":
                with _collect_errors(problems, f"the webhook '{trigger.value}' of {pipeline.name} is shut"):
                    webhook_secret(self._launcher.service, pipeline, trigger)
            elif trigger.kind in ("schedule", "file"):
                with _collect_errors(problems, f"{pipeline.name} was not started by '{trigger}'"):
                    watches[trigger] = watches.get(trigger) or self._create_watch(pipeline, trigger, now)
                    watches[trigger].poll(pipeline, now)

    def _create_watch(self, pipeline: Pipeline, trigger: Trigger, now: float) -> ScheduleTrigger | FileTrigger:
        if trigger.kind == "schedule":
            return ScheduleTrigger(self._launcher, trigger, now)
        return FileTrigger(self._launcher, trigger, pipeline, self._handled_by(pipeline))

    def note_queued(self, runs: list[AcceptedRun]) -> None:
        """Count the files of the runs that the last server left queued as handled, in case it died before that."""
        pipelines = {pipeline.name: pipeline for pipeline in self._launcher.service.pipelines()}
        for run in runs:
            kind, _, pattern = run.trigger.partition(" ")
            if kind == "file" and run.key in pipelines:
                found = file_states(self._launcher.service.folder, pattern)
                states = {name: found[name] for name in cast(list[str], run.task.input) if name in found}
                with suppress(PipelineError, OSError):  # the first poll reports it
                    self._handled_by(pipelines[run.key]).add(states)

    def _handled_by(self, pipeline: Pipeline) -> HandledFiles:
        if pipeline.name not in self._handled:
            since = max(self._since, pipeline.path.stat().st_ctime)
            self._handled[pipeline.name] = HandledFiles(self._launcher.service.state_folder, pipeline, since)
        return self._handled[pipeline.name]


@contextmanager
def _collect_errors(problems: set[str], what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # one trigger must not stop the others
        problems.add(f"{what}: {error}")


@contextmanager
def run_triggers(service: Service) -> Iterator[None]:
    """Poll the triggers in a thread, and dispatch events, within the block."""
    launcher, stopped = Launcher(service), Event()
    poller, previous_handler = Poller(launcher, service.started), service.on_event
    service.on_event = partial(dispatch_event, launcher)
    poller.note_queued(service.left_queued)
    service.resume()
    poller.poll(time.time())

    def poll_until_stopped() -> None:
        while not stopped.wait(POLL_INTERVAL):
            poller.poll(time.time())

    (thread := Thread(target=poll_until_stopped, name="triggers", daemon=True)).start()
    try:
        yield
    finally:
        service.on_event = previous_handler
        stopped.set()
        thread.join()


def dispatch_event(launcher: Launcher, name: str, data: object, depth: int) -> None:
    """Start each pipeline that listens for the event."""
    parent_depth = ChainDepth.of(depth)
    for pipeline, trigger in pipelines_triggered_by(launcher.service, "event", name):
        if pipeline.config.faults:
            record_faulty(pipeline, trigger)
        elif (child_depth := parent_depth.child()) is None:
            record_missed(pipeline, trigger, cycle_message())
        else:
            try:
                launcher.start(pipeline, trigger, child_depth, data)
            except (ApiError, PipelineError) as error:
                record_missed(pipeline, trigger, str(error))
