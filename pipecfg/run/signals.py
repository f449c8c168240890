"""SIGTERM, for a run that has something to do before it ends."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Terminated(BaseException):
    pass


class _Handler:
    def __init__(self) -> None:
        self.received = 0
        self.deferring = 0  # how many blocks ask for it

    def __call__(self, *_: object) -> None:
        self.received += 1
        if not self.deferring or self.received > 1:
            raise _Terminated


@contextmanager
def sigterm_unwinds() -> Iterator[None]:
    """Let SIGTERM unwind the block, as Ctrl-C does, unless the program handles the signal itself."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _Handler())
    try:
        yield
    except _Terminated:
        raise SystemExit(128 + signal.SIGTERM) from None
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def sigterm_deferred() -> Iterator[None]:
    """Let the block finish before a first SIGTERM takes effect. A second one ends it at once."""
    handler = signal.getsignal(signal.SIGTERM)
    if not isinstance(handler, _Handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = handler.received
    handler.deferring += 1
    try:
        yield
    finally:
        handler.deferring -= 1
        if handler.received > before and not handler.deferring:
            raise _Terminated
