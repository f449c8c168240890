"""Tells the user what a `read` has left out, through the log of the current step."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pipecfg.protocols import current_step

_reported: ContextVar[set[str]] = ContextVar("reported")


def report(message: str, *, warn: bool = True) -> None:
    """Log a warning, or else a debug message."""
    reported = _reported.get(set())
    if (step := current_step.get()) and message not in reported:
        reported.add(message)
        (step.log.warning if warn else step.log.debug)(message)


@contextmanager
def without_repeats(reported: set[str]) -> Iterator[None]:
    """Skip the messages that are in `reported`, and add the new ones. The checker and the run open the same files."""
    token = _reported.set(reported)
    try:
        yield
    finally:
        _reported.reset(token)
