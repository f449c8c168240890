"""Keeps one item of a loop from replacing what another has written."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, TypeVar

from pipecfg.errors import UsageError

Call = TypeVar("Call")
Output = TypeVar("Output")
Value = TypeVar("Value")

# For each loop around the current step: which item has replaced each place, and the current item.
_loops: ContextVar[tuple[tuple[dict[Hashable, Any], object], ...]] = ContextVar("loops", default=())


def as_loop(action: Callable[[Call], Output]) -> Callable[[Call], Output]:
    """Return the action as the body of a loop, so that each call of it is one item."""
    outer = _loops.get()
    replaced: dict[Hashable, Any] = {}

    def run_item(call: Call) -> Output:
        token = _loops.set((*outer, (replaced, object())))
        try:
            return action(call)
        finally:
            _loops.reset(token)

    return run_item


class LoopItem:
    """The item whose step is running now. A write keeps it, since its rows may be computed after the loop."""

    def __init__(self) -> None:
        self._loops = _loops.get()

    @property
    def is_in_loop(self) -> bool:
        return bool(self._loops)

    def claim(self, place: Hashable, label: str, advice: str = "put the item in its name") -> None:
        """Record that the item replaces a place. Raise if another item has."""
        for replaced, item in self._loops:
            if replaced.setdefault(place, item) is not item:
                raise UsageError(f"two items of the loop would replace {label}, and only the last be kept; {advice}")

    def share(self, place: Hashable, value: Value) -> list[Value]:
        """Record a value for a place, and return those that other items have recorded for it."""
        others: list[Value] = []
        for replaced, item in self._loops:
            shared = replaced.setdefault(("shared", place), [])
            shared.append((item, value))
            others += (each for owner, each in shared if owner is not item)
        return others
