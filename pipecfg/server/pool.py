"""Worker processes, as the server sees them. A task goes out as a pickle; all that comes back is JSON."""

import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from threading import Condition, Event, Thread
from time import monotonic
from typing import Any, NamedTuple

import psutil

from pipecfg.server.settings import MAX_VALUE, TOKEN_VARIABLE, Settings

Reply = dict[str, Any]
_TICK = 0.02  # seconds between looks at a busy worker
_WARM_UP = 120  # seconds


class Stop(NamedTuple):
    status: str
    error: str | None = None


CANCELLED, INTERRUPTED = Stop("cancelled"), Stop("interrupted", "the server was stopped")


@dataclass(eq=False)
class Order:
    task: object
    timeout: float
    record: Callable[[Reply], Reply]  # called while the order still holds its key
    deliver: Callable[[Reply], None]
    key: str | None = None  # orders with the same one take turns
    stop: Stop | None = None


class Worker:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._settings, self._ready = settings, False
        environment = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
        if home := environment.get("PIPECFG_HOME"):
            environment["PIPECFG_HOME"] = str(Path(home).expanduser().absolute())
        (self._line, theirs), (their_lifeline, self._lifeline) = Pipe(), Pipe(duplex=False)
        with theirs, their_lifeline:
            ends = theirs.fileno(), their_lifeline.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "pipecfg.server.worker", *map(str, ends)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd=folder,
                env=environment,
                pass_fds=ends,
                start_new_session=True,  # so that whatever a run starts can be ended with it
            )
        self._usage = psutil.Process(self._process.pid)

    def warm_up(self, is_wanted: Callable[[], bool]) -> None:
        deadline = monotonic() + _WARM_UP
        with suppress(EOFError, OSError):
            while not self._ready and is_wanted() and monotonic() < deadline:
                self._ready = self._line.poll(_TICK) and self._line.recv_bytes() == b"ready"

    @property
    def is_fit(self) -> bool:
        """An idle worker says nothing, so anything to read is its end."""
        return self._ready and not self._line.poll() and self._memory() < self._settings.memory * 0.75

    def carry_out(self, order: Order) -> Reply:
        reply = None
        if self._ready and not order.stop:
            with suppress(EOFError, OSError, ValueError, RecursionError):
                self._line.send(order.task)
                reply = self._watch(order)
        self._ready = bool(reply and not reply.pop("spent") and not order.stop)
        if reply and (reply["status"] == "succeeded" or not order.stop):
            return reply
        self.end()
        code = self._process.returncode
        cause = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"
        return (order.stop or Stop("failed", f"the worker process ended unexpectedly ({cause})"))._asdict()

    def _watch(self, order: Order) -> Reply | None:
        deadline, stopping = monotonic() + order.timeout, False
        while not self._line.poll(_TICK):
            if self._memory() > self._settings.memory:
                order.stop = Stop("failed", f"it went over the memory limit of {self._settings.memory / 1e6:,.0f} MB")
                return None
            if monotonic() > deadline:
                if stopping:
                    return None
                order.stop = order.stop or Stop("failed", f"it went over the time limit of {order.timeout:g} seconds")
            if order.stop and not stopping:
                os.kill(self._process.pid, signal.SIGINT)
                deadline, stopping = monotonic() + self._settings.grace, True
            if self._has_died() and not self._line.poll():  # a child of its own may hold the line open
                return None
        reply: Reply = json.loads(self._line.recv_bytes(8 * MAX_VALUE))
        return reply

    def _has_died(self) -> bool:
        """Without reaping it, so that its id stays its own until `end`."""
        return bool(self._usage.status() == psutil.STATUS_ZOMBIE)

    def _memory(self) -> int:
        try:
            return int(self._usage.memory_info().rss)
        except psutil.NoSuchProcess:
            return 0

    def end(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._ready = False
        self._line.close()
        self._lifeline.close()


class Pool:
    """Each worker has a thread, which takes the oldest order whose turn it is."""

    def __init__(self, size: int, folder: Path, settings: Settings, after: "Pool | None" = None) -> None:
        """Its workers start once one of `after` is warm, so that they do not hold up the first run."""
        self._folder, self._settings, self._after, self._warm = folder, settings, after, Event()
        self._waiting: list[Order] = []
        self._busy: list[Order] = []
        self._changed, self._open = Condition(), True
        self._threads = [Thread(target=self._serve, daemon=True) for _ in range(size)]
        for thread in self._threads:
            thread.start()

    @property
    def has_room(self) -> bool:
        return self._open and len(self._waiting) < self._settings.queue

    def add(self, order: Order) -> None:
        with self._changed:
            if self._open:
                self._waiting.append(order)
                self._changed.notify_all()
                return
        self._conclude(order, INTERRUPTED._asdict())

    def holds(self, key: str) -> bool:
        with self._changed:
            return any(order.key == key for order in (*self._waiting, *self._busy))

    def stop(self, order: Order, why: Stop) -> None:
        with self._changed:
            order.stop = order.stop or why
            if order not in self._waiting:
                return
            self._waiting.remove(order)
        self._conclude(order, why._asdict())

    def close(self) -> None:
        with self._changed:
            self._open, orders = False, [*self._busy, *self._waiting]
            self._changed.notify_all()
        for order in orders:
            self.stop(order, INTERRUPTED)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        if self._after:
            self._after._warm.wait()
        worker = self._fit(None)
        self._warm.set()
        while order := self._next():
            worker = self._fit(worker)
            reply = worker.carry_out(order) if worker else Stop("failed", "no worker could be started")._asdict()
            self._conclude(order, reply)
            worker = self._fit(worker)
        if worker:
            worker.end()

    def _fit(self, worker: Worker | None) -> Worker | None:
        """This worker, or a new one in its place."""
        if worker and (worker.is_fit or not self._open):
            return worker
        if worker:
            worker.end()
        try:
            worker = Worker(self._folder, self._settings)
        except OSError as error:
            logging.getLogger("pipecfg").error(f"a worker cannot be started: {error}")
            return None
        worker.warm_up(lambda: self._open)
        return worker

    def _next(self) -> Order | None:
        with self._changed:
            while self._open:
                taken = {order.key for order in self._busy} - {None}
                if order := next((each for each in self._waiting if each.key not in taken), None):
                    self._waiting.remove(order)
                    self._busy.append(order)
                    return order
                self._changed.wait()
        return None

    def _conclude(self, order: Order, reply: Reply) -> None:
        reply = order.record(reply)
        with self._changed:
            self._busy = [each for each in self._busy if each is not order]
            self._changed.notify_all()
        order.deliver(reply)
