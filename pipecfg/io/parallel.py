"""Works on the pieces of a file side by side."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

import polars as pl

Piece = TypeVar("Piece")
Result = TypeVar("Result")

MAX_WORKERS = 4  # Polars spreads each piece over its own threads, so a few pieces keep them all busy


def map_ahead(work: Callable[[Piece], Result], pieces: Iterable[Piece]) -> Iterator[Result]:
    """Like `map`, but a few results ahead of the caller. A single piece starts no thread."""
    pieces = iter(pieces)
    first = list(islice(pieces, 2))
    if len(first) < 2:
        yield from map(work, first)
        return
    pieces = chain(iter(first), pieces)
    del first
    workers = min(MAX_WORKERS, pl.thread_pool_size())
    pool = ThreadPoolExecutor(workers)
    running: deque[Future[Result]] = deque()
    try:
        for piece in pieces:
            running.append(pool.submit(work, piece))
            if len(running) > workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        # Polars may drop this generator on one of the very threads that the workers are waiting for.
        pool.shutdown(wait=False, cancel_futures=True)
