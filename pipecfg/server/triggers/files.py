"""The trigger `file`. It compares looks at the folder, which works on any file system and loses no change."""

from pipecfg.server.service import Pipeline
from pipecfg.server.triggers.arrivals import State, is_being_written, states
from pipecfg.server.triggers.authors import Authors
from pipecfg.server.triggers.starting import Depth, Starter, not_started, runaway
from pipecfg.spec.triggers import Trigger

PATIENCE = 30  # times `quiet`: how long finished files wait for others that are still being written


class Files:
    def __init__(self, starter: Starter, trigger: Trigger, pipeline: Pipeline, since: float) -> None:
        """Files that arrived before `since` are not new."""
        self._starter, self._trigger, self._folder = starter, trigger, pipeline.config.folder
        found = states(self._folder, trigger.value)
        self._done = {name: state for name, state in found.items() if state.arrived < since}
        self._waiting: dict[str, tuple[State, float]] = {}  # with the time since when it has been so
        self._held: dict[str, State] = {}  # those at which a cycle was ended

    def look(self, pipeline: Pipeline, now: float) -> None:
        # Asked before the look, so that a run cannot write and end in between.
        busy = pipeline.config.faults or self._starter.service.is_active(pipeline.name)
        self._notice(now)
        if busy or not (finished := self._finished(now)) or finished == self._held:
            return
        authors = Authors(self._starter, pipeline)
        new = {name: state for name, state in finished.items() if not authors.is_own_output(name, state.arrived)}
        self._done |= {name: state for name, state in finished.items() if name not in new}
        if not new:
            return
        causes = [authors.cause(name, state.arrived) for name, state in new.items()]
        depth = Depth() if None in causes else min(each for each in causes if each is not None).deeper()
        if depth is None:
            self._held = new
            not_started(pipeline, self._trigger, f"{runaway()}. Its files will join the next that arrives")
            return
        self._starter.start(pipeline, self._trigger, depth, sorted(new))  # if the queue is full, they stay waiting
        self._done |= new

    def _notice(self, now: float) -> None:
        found, before = states(self._folder, self._trigger.value), self._waiting
        self._done = {name: state for name, state in self._done.items() if found.get(name) == state}
        self._waiting = {
            name: before[name] if name in before and before[name][0] == state else (state, now)
            for name, state in found.items()
            if name not in self._done
        }

    def _finished(self, now: float) -> dict[str, State]:
        quiet = self._trigger.quiet
        finished = {
            name: state
            for name, (state, since) in self._waiting.items()
            if now - since >= quiet and not is_being_written(self._folder / name)
        }
        overdue = any(now - self._waiting[name][1] >= quiet * PATIENCE for name in finished)
        return finished if overdue or len(finished) == len(self._waiting) else {}
