"""What sources that are written in Python share: their scans for Polars, their threads, and their rejected rows."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import ParamSpec, TypeVar

import polars as pl
from polars.io.plugins import register_io_source

from pipecfg.column import EMPTY, TEXT, Columns
from pipecfg.protocols import stop_requests, waited_for
from pipecfg.tables.source_sink import Piece, PieceRows, Predicate, Source, Work

Parameters = ParamSpec("Parameters")
Item = TypeVar("Item")
Output = TypeVar("Output")
TextRows = list[list[str | None]]
Batches = Callable[[], Iterator[TextRows]]

MAX_THREADS = 4  # Polars spreads each piece over its own threads, so a few pieces keep them all busy


def apply_pushdown(batches: Iterable[pl.DataFrame], keep: pl.Expr | None, limit: int | None) -> Iterator[pl.DataFrame]:
    """Apply the limit and the filter that Polars leaves to a source."""
    for rows in batches:
        if limit is not None:
            rows = rows.head(limit)
            limit -= rows.height
        yield rows if keep is None else rows.filter(keep)
        if limit == 0:
            return


def make_frame(columns: Sequence[pl.Series], height: int) -> pl.DataFrame:
    """Return a frame that keeps its height even without columns."""
    return pl.DataFrame(columns) if columns else pl.DataFrame(height=height)


def asked_columns(asked: Sequence[str], rows: pl.DataFrame, planned: Columns) -> pl.DataFrame:
    columns = {column.name: column for column in rows}
    for name in (name for name in asked if name not in columns):
        columns[name] = pl.Series(name, [None], planned.get(name, EMPTY)).new_from_index(0, rows.height)
    return make_frame([columns[name] for name in asked], rows.height)


@dataclass
class _Query:
    """What the scans of one query leave to its end. A source keeps none of it, so queries can share sources."""

    has_ended: bool = False
    stop_requests: tuple[threading.Event, ...] = field(default_factory=stop_requests.get)
    readers: list[threading.Lock] = field(default_factory=list)  # each is locked while it makes a batch
    checks: list[tuple[Callable[[], None], bool]] = field(default_factory=list)  # with `even_if_failed`


_query: ContextVar[_Query] = ContextVar("query")


@contextmanager
def running_query(*, verify: bool = True) -> Iterator[None]:
    """Plan and run one Polars query in this block. On exit, stop the readers of its scans and run their checks.

    Polars leaves a source's reader running when a query ends early, and one that runs at exit aborts the process.
    """
    query, has_failed = _Query(), False
    token = _query.set(query)
    try:
        with waited_for(object()):
            yield
    except (Exception, pl.exceptions.PanicException):
        has_failed = True
        raise
    except BaseException:
        verify = False
        raise
    finally:
        _query.reset(token)
        query.has_ended = True
        for lock in query.readers:
            with lock:
                pass
        for check, even_if_failed in query.checks if verify else ():
            if even_if_failed or not has_failed:
                check()


def after_query(check: Callable[[], None], *, even_if_failed: bool = False) -> None:
    """Have the query that is being planned call `check` when it ends. `SchemaChanged` makes it run again."""
    _query.get(_Query()).checks.append((check, even_if_failed))


def stoppable(produce: Callable[Parameters, Iterator[pl.DataFrame]]) -> Callable[Parameters, Iterator[pl.DataFrame]]:
    """Wrap a Polars IO source so that it stops when the current query ends."""
    query = _query.get(_Query())

    def read(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Iterator[pl.DataFrame]:
        batches, lock = produce(*args, **kwargs), threading.Lock()
        query.readers.append(lock)
        while True:
            with lock:
                if query.has_ended or any(request.is_set() for request in query.stop_requests):
                    raise CancelledError  # just to end would pass for the last row
                if (rows := next(batches, None)) is None:
                    return
            yield rows

    return read


def map_ahead(function: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
    """Work like `map`, but compute a few results ahead of the caller. A single item starts no thread."""
    items = iter(items)
    first = list(islice(items, 2))
    if len(first) < 2:
        yield from map(function, first)
        return
    items = chain(iter(first), items)
    del first
    threads = min(MAX_THREADS, pl.thread_pool_size())
    pool = ThreadPoolExecutor(threads)
    running: deque[Future[Output]] = deque()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        # Polars may drop this generator on one of the very threads that the pool is waiting for.
        pool.shutdown(wait=False, cancel_futures=True)


class RejectedSource(Source):
    """The rows that a source leaves out. In `batches`, each is followed by what is wrong with it."""

    def __init__(self, source: Source, batches: Batches, by_file: Callable[[], list[Work[Iterator[TextRows]]]]) -> None:
        self._by_file, self.corrections = by_file, source.corrections
        self.label, self._names, self._batches = source.label, [*source.columns, "_error"], batches
        self.columns = dict.fromkeys([*source.columns, "_error"], TEXT)

    def scan(self) -> pl.LazyFrame:
        return register_io_source(stoppable(self._produce), schema=dict(self.columns), is_pure=True)

    def pieces(self, names: Sequence[str], size: int | None, wanted: Predicate = lambda: None) -> list[Piece] | None:
        """A file each, since a problem names its line."""
        return [Work(partial(_rejected_tables, self._names, work), work.size) for work in self._by_file()] or None

    def _produce(
        self, asked: list[str] | None, keep: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        for rows in apply_pushdown(_rejected_tables(self._names, self._batches), keep, limit):
            yield rows if asked is None else asked_columns(asked, rows, {})


def _rejected_tables(names: Sequence[str], batches: Batches) -> PieceRows:
    for batch in batches():
        cells = pl.DataFrame(batch, {str(position): TEXT for position in range(len(names))}, orient="row")
        # Rejects that are read again have an `_error` already, which the new one replaces.
        yield pl.DataFrame(dict(zip(names, cells, strict=True)))
    return None
