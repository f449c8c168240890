"""The option `timeout`."""

import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from pipecfg.errors import PipelineError, UsageError
from pipecfg.protocols import TimedOut, Validator, awaited_work, deadline
from pipecfg.run.options import run_eagerly
from pipecfg.run.state import Action, RunningStep, StepCall
from pipecfg.run.threads import GRACE, StoppableThread, wait_for


def _positive(seconds: float) -> None:
    if not 0 < seconds < 1e8:
        raise UsageError("'timeout' is a number of seconds, more than 0")


Seconds = Annotated[float, Validator(_positive)]


class Timeout(PipelineError, TimeoutError):
    pass


class _TimeoutInWrite(Timeout):
    final = True  # another attempt could write the rows twice


def run_timeout(action: Action, call: StepCall, *, timeout: Seconds) -> Any:
    """After so many seconds the step is stopped, and has failed."""
    call.run.pending.flush()  # the time of earlier steps' checks and writes is their own
    with RunningStep(call):
        return run_eagerly(partial(_within, timeout, action), call)


def _within(seconds: float, action: Action, call: StepCall) -> Any:
    outer, own = deadline.get(), time.monotonic() + seconds
    work, begun = partial(run_eagerly, action, call), dict[object, threading.Thread | None]()
    tokens = deadline.set(until := min(outer, own)), awaited_work.set((*awaited_work.get(), begun))
    try:
        # Only a signal ends a sleep or a wait, and only on the main thread. Elsewhere the work gets a thread to leave.
        if threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer"):
            return _until_alarm(until, work)
        wait_for([thread := StoppableThread(work)], until)
        return thread.result()
    except TimedOut:
        if time.monotonic() >= outer:
            raise
        writers = [step for step in [*begun] if isinstance(step, RunningStep) and step.bound is call.step]
        if all(step.bound.strategy.is_repeatable(step.arguments) for step in writers):
            raise Timeout(f"timed out after {seconds:g} s") from None
        raise _TimeoutInWrite(f"timed out after {seconds:g} s while it wrote, which may have taken effect") from None
    finally:
        deadline.reset(tokens[0])
        awaited_work.reset(tokens[1])


def _until_alarm(until: float, work: Callable[[], Any]) -> Any:
    rang = False

    def ring(*_: object) -> None:
        nonlocal rang
        rang = True
        raise TimedOut

    start, handler = time.monotonic(), signal.signal(signal.SIGALRM, ring)
    # It rings again, in case the step swallows the exception.
    left, interval = signal.setitimer(signal.ITIMER_REAL, max(until - start, 1e-3), 2 * GRACE)
    try:
        try:
            result = work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:  # apart, since the alarm may ring on the way out
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, left and max(left - (time.monotonic() - start), 1e-3), interval)
    if rang:
        raise TimedOut
    return result
