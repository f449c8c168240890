"""Waits for Spark in a way that a timeout or Ctrl-C can end, and then cancels its jobs."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import TypeVar
from uuid import uuid4

from pipecfg.engines.spark import errors, session
from pipecfg.protocols import TimedOut, deadline

Value = TypeVar("Value")

_LOOK_EVERY, _PATIENCE = 0.1, 10  # seconds
_watched = ContextVar("watched", default=False)


def watched(work: Callable[[], Value]) -> Value:
    """It runs in a thread of its own, since a signal in the midst of a call to the JVM breaks the connection."""
    if _watched.get():
        return work()
    tag, contexts, given_up = f"pipecfg-{uuid4()}", [], False

    def tagged() -> Value:
        _watched.set(True)
        with errors.translated():
            contexts.append(session.spark().sparkContext)
            if given_up:
                raise TimedOut
            contexts[0].setInterruptOnCancel(True)
            contexts[0].addJobTag(tag)
            return work()

    threads = ThreadPoolExecutor(1)
    future = threads.submit(copy_context().run, tagged)
    threads.shutdown(wait=False)
    try:
        while not wait([future], _LOOK_EVERY).done:
            if time.monotonic() >= deadline.get():
                raise TimedOut
    except BaseException:
        given_up, end = True, time.monotonic() + _PATIENCE
        while contexts and not future.done() and time.monotonic() < end:  # it may yet start another job
            with suppress(Exception, TimedOut):
                contexts[0].cancelJobsWithTag(tag)
                wait([future], _LOOK_EVERY)
        raise
    return future.result()
