"""The trigger `schedule`."""

from concurrent.futures import Future
from datetime import UTC, datetime

from pipecfg.server.pipelines import Pipeline
from pipecfg.server.pool import Reply
from pipecfg.server.triggers.launcher import ChainDepth, Launcher, log_not_started
from pipecfg.spec.triggers import Trigger


class ScheduleTrigger:
    def __init__(self, launcher: Launcher, trigger: Trigger, now: float) -> None:
        self._launcher, self._trigger = launcher, trigger
        self._due = self._next(now)
        self._check: Future[Reply] | None = None  # of the run that is due, which does not hold up other triggers

    def poll(self, pipeline: Pipeline, now: float) -> None:
        if now >= self._due:
            self._due = self._next(now)  # from now, so that missed times make one run
            if pipeline.config.faults:
                log_not_started(pipeline, self._trigger, "it has faults")
            elif self._launcher.service.is_active(pipeline.name):
                log_not_started(pipeline, self._trigger, "an earlier run has not ended")
            else:
                self._check = self._check or self._launcher.service.outline(pipeline)
        if self._check and self._check.done():
            reply, self._check = self._check.result(), None
            if reply.get("faults"):
                log_not_started(pipeline, self._trigger, "it has faults")
            else:
                self._launcher.start(pipeline, self._trigger, ChainDepth())

    def _next(self, now: float) -> float:
        return self._trigger.next_after(datetime.fromtimestamp(now, UTC)).timestamp()
