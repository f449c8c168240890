"""Waits for Spark in a way that a timeout or Ctrl-C can end, and then cancels its jobs."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TypeVar
from uuid import uuid4

from pyspark.sql import SparkSession

from pipecfg.engines.spark import errors, session
from pipecfg.protocols import TimedOut, deadline

Value = TypeVar("Value")

_POLL_INTERVAL, _CANCEL_TIMEOUT = 0.1, 10  # seconds
_is_cancellable = ContextVar("watched", default=False)


def run_cancellable(work: Callable[[], Value]) -> Value:
    """Run `work`, and cancel its Spark jobs on a timeout or Ctrl-C.

    It runs in its own thread, since a signal in the midst of a call to the JVM breaks the connection.
    """
    if _is_cancellable.get():
        return work()
    cancellers, cancelled = [], False

    def tagged() -> Value:
        _is_cancellable.set(True)
        with errors.translate_errors():
            cancellers.append(_tag_jobs(session.spark()))
            if cancelled:
                raise TimedOut
            return work()

    threads = ThreadPoolExecutor(1)
    future = threads.submit(copy_context().run, tagged)
    threads.shutdown(wait=False)
    try:
        while not wait([future], _POLL_INTERVAL).done:
            if time.monotonic() >= deadline.get():
                raise TimedOut
    except BaseException:
        cancelled, end = True, time.monotonic() + _CANCEL_TIMEOUT
        while cancellers and not future.done() and time.monotonic() < end:  # it may yet start another job
            with suppress(Exception, TimedOut):
                cancellers[0]()
                wait([future], _POLL_INTERVAL)
        raise
    return future.result()


def _tag_jobs(spark: SparkSession) -> Callable[[], object]:
    """Tag the jobs that this thread starts from now on, and return what cancels them."""
    tag = f"pipecfg-{uuid4()}"
    if not isinstance(spark, SparkSession):  # but Spark Connect's
        spark.addTag(tag)
        return partial(spark.interruptTag, tag)
    spark.sparkContext.setInterruptOnCancel(True)  # a classic session's own tags are unknown to other threads
    spark.sparkContext.addJobTag(tag)
    return partial(spark.sparkContext.cancelJobsWithTag, tag)
