"""Processes the blocks of a file in threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

import polars as pl

Item = TypeVar("Item")
Output = TypeVar("Output")

MAX_WORKERS = 4  # Polars spreads each piece over its own threads, so a few pieces keep them all busy


def map_ahead(function: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
    """Work like `map`, but compute a few results ahead of the caller. A single item starts no thread."""
    items = iter(items)
    first = list(islice(items, 2))
    if len(first) < 2:
        yield from map(function, first)
        return
    items = chain(iter(first), items)
    del first
    workers = min(MAX_WORKERS, pl.thread_pool_size())
    pool = ThreadPoolExecutor(workers)
    running: deque[Future[Output]] = deque()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        # Polars may drop this generator on one of the very threads that the workers are waiting for.
        pool.shutdown(wait=False, cancel_futures=True)
