"""Polars leaves a source's reader running when a query ends early, and one that runs at exit aborts the process."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ParamSpec

import polars as pl

Request = ParamSpec("Request")


@dataclass
class _Query:
    is_over: bool = False
    readers: list[threading.Lock] = field(default_factory=list)  # each is locked while it makes a batch


_query: ContextVar[_Query] = ContextVar("query")


@contextmanager
def readers_awaited() -> Iterator[None]:
    """On leaving, stop the readers of the scans that were planned within, and wait for the batches that they are at."""
    query = _Query()
    token = _query.set(query)
    try:
        yield
    finally:
        _query.reset(token)
        query.is_over = True
        for busy in query.readers:
            with busy:
                pass


def stoppable(produce: Callable[Request, Iterator[pl.DataFrame]]) -> Callable[Request, Iterator[pl.DataFrame]]:
    query = _query.get(_Query())

    def read(*args: Request.args, **kwargs: Request.kwargs) -> Iterator[pl.DataFrame]:
        batches, busy = produce(*args, **kwargs), threading.Lock()
        query.readers.append(busy)
        while True:
            with busy:
                if query.is_over:
                    raise CancelledError  # just to end would pass for the last row
                if (rows := next(batches, None)) is None:
                    return
            yield rows

    return read
