"""Stops a query's readers when it ends.

Polars leaves a source's reader running when a query ends early, and one that runs at exit aborts the process.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ParamSpec

import polars as pl

Parameters = ParamSpec("Parameters")


@dataclass
class _QueryReaders:
    has_ended: bool = False
    readers: list[threading.Lock] = field(default_factory=list)  # each is locked while it makes a batch


_query: ContextVar[_QueryReaders] = ContextVar("query")


@contextmanager
def stop_readers_on_exit() -> Iterator[None]:
    """On exit, stop the readers of the scans that were planned inside, and wait for their current batches."""
    query = _QueryReaders()
    token = _query.set(query)
    try:
        yield
    finally:
        _query.reset(token)
        query.has_ended = True
        for lock in query.readers:
            with lock:
                pass


def stoppable(produce: Callable[Parameters, Iterator[pl.DataFrame]]) -> Callable[Parameters, Iterator[pl.DataFrame]]:
    """Wrap a Polars IO source so that it stops when the current query ends."""
    query = _query.get(_QueryReaders())

    def read(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Iterator[pl.DataFrame]:
        batches, lock = produce(*args, **kwargs), threading.Lock()
        query.readers.append(lock)
        while True:
            with lock:
                if query.has_ended:
                    raise CancelledError  # just to end would pass for the last row
                if (rows := next(batches, None)) is None:
                    return
            yield rows

    return read
