"""The trigger `schedule`."""

from datetime import UTC, datetime

from pipecfg.server.service import Pipeline
from pipecfg.server.triggers.starting import Depth, Starter, not_started
from pipecfg.spec.triggers import Trigger


class Schedule:
    def __init__(self, starter: Starter, trigger: Trigger, now: float) -> None:
        self._starter, self._trigger = starter, trigger
        self._due = self._next(now)

    def look(self, pipeline: Pipeline, now: float) -> None:
        if now < self._due:
            return
        self._due = self._next(now)  # from now, so that missed times make one run
        if pipeline.config.faults:
            not_started(pipeline, self._trigger, "it has faults")
        elif self._starter.service.is_active(pipeline.name):
            not_started(pipeline, self._trigger, "an earlier run has not ended")
        else:
            self._starter.start(pipeline, self._trigger, Depth())

    def _next(self, now: float) -> float:
        return self._trigger.next_after(datetime.fromtimestamp(now, UTC)).timestamp()
