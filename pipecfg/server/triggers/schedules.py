"""The trigger `schedule`, and the record of when each is due, from which the next server knows what was missed."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from pipecfg.server.accepted import read_record, write_record
from pipecfg.server.errors import QueueFull
from pipecfg.server.pipelines import Pipeline
from pipecfg.server.triggers.launcher import ChainDepth, Launcher, log_not_started, record_faulty, record_missed
from pipecfg.spec.triggers import Trigger

MAX_COUNTED = 1000  # times that have passed while the server was down


class ScheduleTrigger:
    def __init__(self, launcher: Launcher, trigger: Trigger, now: float, stored: float | None = None) -> None:
        """`stored` is the time for which the last server was waiting."""
        self._launcher, self._trigger = launcher, trigger
        self.due, self._is_stored = self._next(now) if stored is None else stored, stored is not None

    def poll(self, pipeline: Pipeline, now: float) -> None:
        due, was_down, self._is_stored = self.due, self._is_stored, False
        if now < due:
            return
        self.due = self._next(now)  # from now, so that times which have passed make one run
        if was_down:
            times = list(islice(self._times(due, now), MAX_COUNTED))
            how_often = f" at {len(times):,}{' or more' * (len(times) == MAX_COUNTED)} of its times" * (len(times) > 1)
            record_missed(pipeline, self._trigger, f"the server was down{how_often}", times[-1])
        elif self._launcher.service.is_active(pipeline.name):
            log_not_started(pipeline, self._trigger, "an earlier run has not ended")
        elif pipeline.config.faults:
            record_faulty(pipeline, self._trigger)
        else:
            try:
                self._launcher.start(pipeline, self._trigger, ChainDepth())
            except QueueFull:
                record_missed(pipeline, self._trigger, "the queue was full")

    def _times(self, time: float, until: float) -> Iterator[float]:
        while time <= until:
            yield time
            time = self._next(time)

    def _next(self, now: float) -> float:
        return self._trigger.next_after(datetime.fromtimestamp(now, UTC)).timestamp()


Due = tuple[str, str, str, float]  # a pipeline's name, a schedule, its time zone, and its next time


class DueTimes:
    """When each schedule is next due, as a record that outlasts the server."""

    def __init__(self, state_folder: Path) -> None:
        self._path = state_folder / "schedules.json"
        self._saved: list[Due] | None = None

    def load(self) -> list[Due]:
        return [tuple(entry) for entry in read_record(self._path)["due"]] if self._path.exists() else []

    def save(self, times: list[Due]) -> None:
        if times != self._saved and (times or self._path.exists()):
            write_record(self._path, {"due": times})
        self._saved = times
