"""Start triggered runs, and stop chains of them that would go on for ever."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Self

from pipecfg.security.redaction import Secrets
from pipecfg.server.pipelines import Pipeline
from pipecfg.server.service import Service
from pipecfg.spec.triggers import Trigger
from pipecfg.state.history.masking import HistoryMask
from pipecfg.state.history.runs import History

MAX_DEPTH = 10  # runs in a row, each caused by the one before
MAX_CHAIN = 100  # runs that stem from one, however they fan out

log = logging.getLogger("pipecfg.triggers")


class ChainDepth(int):
    """How many runs led to this one. It also counts the runs of the whole chain, which depth alone does not bound."""

    started: Iterator[int]

    def __new__(cls, depth: int = 0, started: Iterator[int] | None = None) -> Self:
        self = super().__new__(cls, depth)
        self.started = started or count(1)
        return self

    @classmethod
    def of(cls, depth: int) -> "ChainDepth":
        return depth if isinstance(depth, ChainDepth) else cls(depth)

    def child(self) -> "ChainDepth | None":
        """Return the depth of a run that this one causes, or None if the chain has to end."""
        return ChainDepth(self + 1, self.started) if self < MAX_DEPTH and next(self.started) <= MAX_CHAIN else None


@dataclass
class TriggeredRun:
    id: int
    pipeline: Pipeline
    depth: ChainDepth
    start: float
    end: float = float("inf")


class Launcher:
    """Submits triggered runs, and remembers the recent ones."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.recent = deque[TriggeredRun](maxlen=1000)

    def start(
        self,
        pipeline: Pipeline,
        trigger: Trigger,
        depth: ChainDepth,
        input: object = None,
        on_stored: Callable[[], None] | None = None,
    ) -> None:
        """Submit a run for a trigger. Raise `QueueFull` if the queue has no room."""
        start = time.time()
        # A posted config may have emitted the event, so its data is trusted no more than a request's.
        from_http = trigger.kind == "event" and input is not None
        run = self.service.submit(
            pipeline.name, input=input, trigger=str(trigger), depth=depth, from_http=from_http, on_stored=on_stored
        )
        self.recent.append(started := TriggeredRun(run.id, pipeline, depth, start))
        run.done.add_done_callback(lambda _: setattr(started, "end", time.time()))


def log_not_started(pipeline: Pipeline, trigger: Trigger, reason: object) -> None:
    log.warning("%s was not started by '%s': %s", pipeline.name, trigger, reason)


def record_missed(pipeline: Pipeline, trigger: Trigger, reason: str, due: float | None = None) -> None:
    log_not_started(pipeline, trigger, reason)
    History(pipeline.config.folder).add_unstarted(pipeline.path.name, str(trigger), "missed", reason, due)


def record_faulty(pipeline: Pipeline, trigger: Trigger) -> None:
    """Add a failed run for a config whose text has faults."""
    config, file = pipeline.config, pipeline.path.name
    log_not_started(pipeline, trigger, "it has faults")
    mask = HistoryMask(Secrets(), "\n".join(config.document.lines), {})
    headline = str(replace(config.faults[0].seen_from(config.document.file), file=file)).partition("\n")[0]
    History(config.folder).add_unstarted(file, str(trigger), "failed", mask.with_credentials(headline, 500))


def cycle_message() -> str:
    return f"this looks like a cycle; one run may lead to {MAX_DEPTH} others in a row, and to {MAX_CHAIN} in all"


def pipelines_triggered_by(service: Service, kind: str, value: str) -> Iterator[tuple[Pipeline, Trigger]]:
    for pipeline in service.pipelines():
        if trigger := next(
            (known for known in pipeline.config.triggers if (known.kind, known.value) == (kind, value)), None
        ):
            yield pipeline, trigger
