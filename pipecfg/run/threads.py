"""Work on other threads, which can be asked to stop."""

import contextvars
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pipecfg.errors import PipelineError
from pipecfg.protocols import TimedOut

GRACE = 1.0  # seconds that a step has to end in, once it is told to
POLL = 0.02  # a waiting thread wakes this often, since only running Python code can be stopped


class Unstoppable(PipelineError):
    """A step is still running though it was told to stop. Nothing may go on beside it, so no option helps."""

    def __init__(self) -> None:
        super().__init__("it timed out, and is blocked where it cannot be stopped")


class StoppableThread(threading.Thread):
    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self._work, self._variables = work, contextvars.copy_context()
        self._result: Any = None
        self._error: BaseException | None = None
        self.ended = threading.Event()
        self.start()

    def run(self) -> None:
        try:
            self._result = self._variables.run(self._work)
        except BaseException as error:
            self._error = error
        finally:
            self.ended.set()

    def result(self) -> Any:
        if self._error:
            raise self._error
        return self._result

    def interrupt(self, kind: type[BaseException]) -> None:
        """Make the thread raise this at its next Python instruction."""
        import ctypes

        if not self.ended.is_set():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(kind))


def wait_for(threads: Sequence[StoppableThread], until: float | None = None) -> None:
    """Wait for the threads. If the time is up, or this thread is itself stopped, they are stopped first."""
    try:
        for thread in threads:
            while not thread.ended.wait(POLL):
                if until is not None and time.monotonic() >= until:
                    raise TimedOut
    except BaseException as reason:
        for thread in threads:
            thread.interrupt(type(reason))
        end = time.monotonic() + GRACE
        stopped = all(each.ended.wait(max(end - time.monotonic(), 0)) for each in threads)
        if not stopped and isinstance(reason, TimedOut):
            raise Unstoppable from None
        raise


def in_parallel(function: Callable[[Any], Any], items: Iterable[Any], threads: int) -> list[Any]:
    """Return the results in order. After a failure no more items start, and the earliest one's error is raised."""
    items = list(items)
    waiting = iter(enumerate(items))
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}

    def work() -> None:
        for index, item in waiting:
            try:
                if not errors:
                    results[index] = function(item)
            except BaseException as error:
                errors[index] = error

    wait_for([StoppableThread(work) for _ in range(min(threads, len(items)))])
    if errors:
        raise errors[min(errors)]
    return results
