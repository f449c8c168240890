"""Work on other threads, which can be asked to stop, and the one limit on how much of it goes on at once."""

import contextvars
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from pipecfg.errors import PipelineError
from pipecfg.protocols import TimedOut, awaited_work, current_step, stop_requests

MAX_PARALLEL = 1_000
GRACE = 1.0  # seconds that a step has to end in, once it is told to
POLL = 0.02  # a waiting thread wakes this often, since only running Python code can be stopped

Task = Callable[[], object]


class Unstoppable(PipelineError):
    """An async step is still running though it was cancelled. It blocks the event loop, so no option helps."""

    def __init__(self) -> None:
        super().__init__("it timed out, and is blocked where it cannot be stopped")


class StoppableThread(threading.Thread):
    def __init__(self, work: Task, on_end: Task = tuple) -> None:
        super().__init__(daemon=True)
        self._work, self._on_end, self._variables = work, on_end, contextvars.copy_context()
        self._stop_request = threading.Event()
        self._variables.run(stop_requests.set, (*stop_requests.get(), self._stop_request))
        self._result: Any = None
        self.error: BaseException | None = None
        self.ended = threading.Event()
        self.start()

    def run(self) -> None:
        try:
            self._result = self._variables.run(self._work)
        except BaseException as error:
            self.error = error
        finally:
            self.ended.set()
            self._on_end()

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self._result

    def interrupt(self, kind: type[BaseException]) -> None:
        """Make the thread raise this at its next Python instruction, and cancel the query that it waits for."""
        import ctypes

        if not self.ended.is_set():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(kind))
            self._stop_request.set()


def wait_for(threads: Sequence[StoppableThread], until: float | None = None) -> None:
    """Wait for the threads. If the time is up, or this thread is itself stopped, they are stopped first."""
    try:
        for thread in threads:
            while not thread.ended.wait(POLL):
                if until is not None and time.monotonic() >= until:
                    raise TimedOut
    except BaseException as reason:
        _stop(threads, reason)
        raise


def _stop(threads: Sequence[StoppableThread], reason: BaseException) -> None:
    for thread in threads:
        thread.interrupt(type(reason))
    have_ended = _give_time_to_end(threads, ({}, *awaited_work.get())[-1])
    if isinstance(reason, TimedOut):
        _leave_behind(threads, have_ended=have_ended)


def _give_time_to_end(threads: Sequence[StoppableThread], awaited: dict[object, threading.Thread | None]) -> bool:
    """Return whether the threads end within the grace period, which starts once no awaited work goes on."""

    def goes_on() -> bool:
        # An interruption can skip the end of a `with` block, so work is also over when its thread is.
        return any(worker and worker.is_alive() for worker in [*awaited.values()])

    end = time.monotonic() + GRACE
    for thread in threads:
        while not thread.ended.is_set() and (goes_on() or time.monotonic() < end):
            end = time.monotonic() + GRACE if goes_on() else end
            with suppress(TimedOut):  # which this thread may be told again
                thread.ended.wait(POLL)
    return all(thread.ended.is_set() for thread in threads)


def _leave_behind(threads: Sequence[StoppableThread], *, have_ended: bool) -> None:
    """Go on without the threads that stay blocked after a timeout.

    Such a thread raises `TimedOut` when it wakes. That only unwinds it: it stores nothing, and begins no write.
    """
    for error in (thread.error for thread in threads):
        if error and isinstance(error.__cause__, Unstoppable):
            raise error
    if not have_ended and (step := current_step.get()):
        step.log.warning("the call that timed out is still blocked, so it is left behind; it ends when it wakes")


class Limit:
    """How many jobs, loop items and tables may be under way at once, however they are nested.

    Whoever starts threads waits for them, and so lends its own place to the first. Nested work can therefore always
    go on, and only a further thread takes a place.
    """

    def __init__(self, size: int | None = None, outer: "Limit | None" = None) -> None:
        """Without a size, each loop is bound only by its own `parallel`."""
        self.size: int | None = min(filter(None, [size, outer.size if outer else None]), default=None)
        self._outer, self._free = outer, None if size is None else [None] * (size - 1)

    def take(self) -> bool:
        """Take a place for one more thread, if there is one."""
        if self._outer and not self._outer.take():
            return False
        try:
            return self._free is None or self._free.pop() is None
        except IndexError:
            if self._outer:
                self._outer.give_back()
            return False

    def give_back(self) -> None:
        if self._free is not None:
            self._free.append(None)
        if self._outer:
            self._outer.give_back()


class _WorkUnderWay(dict[object, threading.Thread | None]):
    """An entry of `awaited_work` that forgets what has ended, so that it holds no step's rows in memory."""

    def __setitem__(self, work: object, thread: threading.Thread | None) -> None:
        self.update({work: thread}) if thread else self.pop(work, None)


def run_tasks(
    next_task: Callable[[], Task | None], most: int, limit: Limit, changed: threading.Event | None = None
) -> None:
    """Run tasks, up to `most` at once, until there is none to start and none under way. Then raise any error of theirs.

    `next_task` is called from any thread. A task sets `changed` if it makes others ready before it has ended.
    """
    if 1 in (most, limit.size):
        while task := next_task():
            task()
        return
    changed, running, errors = changed or threading.Event(), list[StoppableThread](), list[Exception]()
    places, is_stopped = 0, False

    def work(task: Task | None) -> None:
        while task and not is_stopped:
            task()
            task = next_task()

    token = awaited_work.set((*awaited_work.get(), _WorkUnderWay()))
    try:
        while True:
            changed.clear()
            for thread in [thread for thread in running if thread.ended.is_set()]:
                thread.join()
                running.remove(thread)
                try:
                    thread.result()
                except Exception as error:
                    errors.append(error)
            while len(running) < most and (len(running) <= places or limit.take()):
                places = max(places, len(running))
                if not (task := next_task()):
                    break
                running.append(StoppableThread(partial(work, task), changed.set))
            if not running:
                break
            while places >= len(running):
                places -= 1
                limit.give_back()
            changed.wait(POLL)
    except BaseException as reason:
        is_stopped = True
        _stop(running, reason)
        raise
    finally:
        awaited_work.reset(token)
        for _ in range(places):
            limit.give_back()
    if errors:
        raise errors[0]


def in_parallel(function: Callable[[Any], Any], items: Iterable[Any], most: int, limit: Limit) -> list[Any]:
    """Return the results in order. After a failure no more items start, and the earliest one's error is raised."""
    items = list(items)
    waiting = iter(range(len(items)))
    results: list[Any] = [None] * len(items)
    errors: dict[int, Exception] = {}

    def run_item(index: int) -> None:
        try:
            results[index] = function(items[index])
        except Exception as error:
            errors[index] = error
            raise

    def next_task() -> Task | None:
        return None if errors or (index := next(waiting, None)) is None else partial(run_item, index)

    try:
        run_tasks(next_task, most, limit)
    except Exception:
        if not errors:
            raise
    if errors:
        raise errors[min(errors)]
    return results
