"""The rows that `rejects` keeps out of a read, as a source of their own."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import polars as pl
from polars.io.plugins import register_io_source

from pipecfg.io.scan_cancellation import stoppable
from pipecfg.io.scans import apply_pushdown, asked_columns
from pipecfg.tables.columns import TEXT
from pipecfg.tables.source_sink import Piece, PieceRows, Predicate, Source, Work

TextRows = list[list[str | None]]
Batches = Callable[[], Iterator[TextRows]]


class RejectedSource(Source):
    """The rows that a source leaves out. In `batches`, each is followed by what is wrong with it."""

    def __init__(self, source: Source, batches: Batches, by_file: Callable[[], list[Work[Iterator[TextRows]]]]) -> None:
        self._by_file = by_file
        self.label, self._names, self._batches = source.label, [*source.columns, "_error"], batches
        self.columns = dict.fromkeys([*source.columns, "_error"], TEXT)

    def scan(self) -> pl.LazyFrame:
        return register_io_source(stoppable(self._produce), schema=dict(self.columns), is_pure=True)

    def pieces(self, names: Sequence[str], size: int | None, wanted: Predicate = lambda: None) -> list[Piece] | None:
        """A file each, since a problem names its line."""
        return [Work(partial(_rejected_tables, self._names, each), each.size) for each in self._by_file()] or None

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
