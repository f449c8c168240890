"""What a run tells its listeners: hooks, progress, history and the cache."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any, NamedTuple

from pipecfg.bind.signature import Strategy
from pipecfg.bind.values import to_user
from pipecfg.errors import StepError
from pipecfg.spec.model import StepSpec

NOT_CACHED = "not cached: "  # starts the reason, where the next run will have no hit either


@dataclass(slots=True)
class Event:
    spec: StepSpec
    raw: object = None  # the output as the run keeps it: reading `output` computes a lazy table
    raw_input: object = None
    strategy: Strategy | None = None  # of a step that is about to run
    error: StepError | None = None
    target: str | None = None  # of a read or a write
    rows: int | None = None
    hit: bool = False  # whether the cache had the result
    reason: str = ""  # why, or why not

    @property
    def job(self) -> str:
        return self.spec.job

    @property
    def step(self) -> str:
        return self.spec.name

    @property
    def output(self) -> Any:
        return to_user(self.raw)


class PlanEvent(NamedTuple):
    """One pass of the engine, which does the work of several steps at once."""

    seconds: float
    succeeded: bool
    computed: Callable[[], Iterable[StepSpec]]  # those steps


class Listeners(list[object]):
    wait: Callable[[Awaitable[Any]], Any]  # for those that are async

    def emit_error(self, error: StepError) -> None:
        self.emit("on_error", Event(error.spec, error=error))

    def emit(self, name: str, event: Event | PlanEvent) -> None:
        for listener in self:
            method = getattr(listener, name, None)
            if method and (answer := method(event)) is not None and isawaitable(answer):
                self.wait(answer)
