"""What a run tells its listeners: hooks, progress, history and the cache. `summarize` words a value for them."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import date
from inspect import isawaitable
from itertools import islice
from typing import Any, NamedTuple

from pipecfg.bind.signature import Strategy
from pipecfg.bind.values import Shared, to_user
from pipecfg.errors import StepError
from pipecfg.protocols import Table
from pipecfg.spec.model import StepSpec
from pipecfg.spec.scalars import as_text
from pipecfg.text import truncate

NOT_CACHED = "not cached: "  # starts the reason, where the next run will have no hit either
_MAX_WIDTH, _MAX_ITEMS = 120, 5  # of a summary


@dataclass(slots=True, eq=False)
class Event:
    """Something that has happened at a step or a job."""

    spec: StepSpec
    raw: object = None  # the output as the run keeps it: reading `output` computes a lazy table
    raw_input: object = None
    strategy: Strategy | None = None  # of a step that is about to run
    error: StepError | None = None
    target: str | None = None  # of a read or a write
    rows: int | None = None
    hit: bool = False  # whether the cache had the result
    reason: str = ""  # why, or why not
    call: Any = None  # the `StepCall` that has given the output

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


class JobsEvent(NamedTuple):
    """The start of jobs that may run side by side, or go on after a failure. Their events then come in any order."""

    jobs: list[str]  # in the order in which they would run alone


class Listeners(list[object]):
    wait: Callable[[Awaitable[Any]], Any]  # for those that are async

    def emit_error(self, error: StepError) -> None:
        self.emit("on_error", Event(error.spec, error=error))

    def emit(self, name: str, event: Event | PlanEvent | JobsEvent) -> None:
        for listener in self:
            method = getattr(listener, name, None)
            if method and (answer := method(event)) is not None and isawaitable(answer):
                self.wait(answer)


def summarize(value: object, depth: int = 2) -> str:
    """Return a value in one line, without computing any table.

    >>> summarize({"ids": list(range(9)), "ok": True})
    '{ids: [0, 1, 2, 3, 4, … 4 more], ok: true}'
    """
    if isinstance(value, Table):
        rows = "" if value.known_rows is None else f" of {value.known_rows:,} rows"
        return f"a table{rows}: {_first_few(value.names, len(value.names), 12)}"
    if isinstance(value, dict | list | tuple) and depth:
        if isinstance(value, dict):
            entries = (f"{as_text(key)}: {summarize(item, depth - 1)}" for key, item in value.items())
            return f"{{{_first_few(entries, len(value))}}}"
        return f"[{_first_few((summarize(item, depth - 1) for item in value), len(value))}]"
    if value is None or isinstance(value, str | int | float | date):
        text = as_text(value[: _MAX_WIDTH + 1] if isinstance(value, str) else value)
        return truncate(text, _MAX_WIDTH).replace("\n", "\\n")
    return f"a {type(value.resource if isinstance(value, Shared) else value).__name__}"


def _first_few(texts: Iterable[str], count: int, most: int = _MAX_ITEMS) -> str:
    return ", ".join([*islice(texts, most), *([f"… {count - most:,} more"] if count > most else [])])
