"""Windows. Only the columns that a window needs are put in its order; the result is then put back in the rows' own."""

from collections.abc import Callable, Sequence
from functools import cached_property

import polars as pl

from pipecfg.engines.polars.expressions.aggregates import Inputs, Key, reduce_with, summable
from pipecfg.engines.polars.expressions.numbers import quotient
from pipecfg.engines.polars.expressions.stages import Share, Site
from pipecfg.tables.columns import FLOAT, INTEGER
from pipecfg.tables.expr.tree import Aggregate, Frame, Window, depends_on_order

_MAX_ROWS = 2**32


def window(node: Window, inputs: Inputs, partition: Sequence[pl.Expr], order: Sequence[Key], share: Share) -> pl.Expr:
    function, frame = node.function, node.frame
    if isinstance(function, Aggregate):
        sees_all = frame.start is frame.end is None or (frame.peers and not order)
        if sees_all and not (order and depends_on_order(function)):
            return reduce_with(lambda value: share(value.over(partition) if partition else value), function, inputs)
    elif function.function == "row_number" and not order:
        number = pl.int_range(1, pl.len() + 1)
        return number.over(partition) if partition else number
    rows = SortedRows(partition, order, frame, share)
    values = [rows.arranged(value) for value in inputs.values]
    if isinstance(function, Aggregate):
        where = None if inputs.where is None else rows.arranged(inputs.where)
        keys = [key._replace(value=rows.arranged(key.value)) for key in inputs.order]
        return rows.restored(_framed(rows, function, Inputs(values, where, keys)))
    if function.function in _RANKS:
        return rows.restored(_RANKS[function.function](rows, *values))
    site = Site(node.type, function.arguments, share)
    return rows.restored(_neighbour(rows, function.function, site, values, node.ignore_nulls))


class SortedRows:
    """The rows by partition, then by the window's order. Its columns hold positions in that arrangement."""

    def __init__(self, partition: Sequence[pl.Expr], order: Sequence[Key], frame: Frame, share: Share) -> None:
        self.frame, self.share = frame, share
        self._source = None
        if keys := [*map(Key, partition), *order]:
            values, descending, nulls_last = zip(*keys, strict=True)
            self._source = share(
                pl.arg_sort_by(values, descending=descending, nulls_last=nulls_last, maintain_order=True)
            )
        self.position = share(pl.int_range(pl.len(), dtype=INTEGER))
        self.opens_partition = self._changes(partition, self.position == 0)
        self.opens_peers = self._changes([key.value for key in order], self.opens_partition)
        self.start, self.end = self._run(self.opens_partition)
        self.first_peer, self.last_peer = self._run(self.opens_peers)
        self.size = self.end - self.start + 1

    def arranged(self, value: pl.Expr) -> pl.Expr:
        return value if self._source is None else self.share(value.gather(self._source))

    def restored(self, value: pl.Expr) -> pl.Expr:
        return value if self._source is None else self.share(value).gather(self._source.arg_sort())

    @cached_property
    def bounds(self) -> tuple[pl.Expr, pl.Expr]:
        """The first and last row of the frame; null where it is empty."""
        start, end, peers = self.frame.start, self.frame.end, self.frame.peers
        low = self.start if start is None else self.first_peer if peers else (self.position + start).clip(self.start)
        high = self.end if end is None else self.last_peer if peers else (self.position + end).clip(None, self.end)
        return self.share(pl.when(low <= high).then(low)), self.share(pl.when(low <= high).then(high))

    def _changes(self, keys: Sequence[pl.Expr], also: pl.Expr) -> pl.Expr:
        return self.share(pl.any_horizontal(also, *(key.ne_missing(key.shift()) for key in map(self.arranged, keys))))

    def _run(self, opens: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
        first = pl.when(opens).then(self.position).forward_fill()
        last = pl.when(opens.shift(-1, fill_value=True)).then(self.position).backward_fill()
        return self.share(first), self.share(last)


def _dense_rank(rows: SortedRows) -> pl.Expr:
    count = rows.share(rows.opens_peers.cum_sum().cast(INTEGER))
    return count - count.gather(rows.start) + 1


def _ntile(rows: SortedRows, groups: pl.Expr) -> pl.Expr:
    """The first groups take the rows that are left over, one each."""
    size, larger, place = rows.size // groups, rows.size % groups, rows.position - rows.start
    return 1 + pl.when(place < larger * (size + 1)).then(place // (size + 1)).otherwise((place - larger) // size)


_RANKS: dict[str, Callable[..., pl.Expr]] = {
    "row_number": lambda rows: rows.position - rows.start + 1,
    "rank": lambda rows: rows.first_peer - rows.start + 1,
    "dense_rank": _dense_rank,
    "percent_rank": lambda rows: quotient((rows.first_peer - rows.start).cast(FLOAT), (rows.size - 1).clip(1)),
    "cume_dist": lambda rows: quotient((rows.last_peer - rows.start + 1).cast(FLOAT), rows.size),
    "ntile": _ntile,
}


def _neighbour(rows: SortedRows, function: str, site: Site, values: Sequence[pl.Expr], ignore_nulls: bool) -> pl.Expr:
    """lag, lead and the `_value` functions: the value at some steps from a row, if that is within bounds."""
    value, steps = values[0], max(-_MAX_ROWS, min(site.constant(1, 1), _MAX_ROWS))
    if function in ("lag", "lead"):
        low, high, origin, steps = rows.start, rows.end, rows.position, -steps if function == "lag" else steps
    else:
        low, high = rows.bounds
        origin, steps = (high + 1, -1) if function == "last_value" else (low - 1, steps)
    place = origin + steps
    if ignore_nulls and steps:
        known = rows.share(value.is_not_null().cum_sum().cast(INTEGER))
        # Forwards, count from the known values up to the origin; backwards, from those before it.
        edge = rows.share(origin if steps > 0 else origin - 1)
        before = known.gather(pl.when(edge >= 0).then(edge)).fill_null(0)
        number = rows.share(before + (steps - 1 if steps > 0 else steps))
        place = rows.position.filter(value.is_not_null()).gather(pl.when(number >= 0).then(number), null_on_oob=True)
    place = rows.share(place)
    place = rows.share(pl.when(place.is_between(low, high)).then(place))
    return (
        pl.when(place.is_null()).then(values[2]).otherwise(value.gather(place)) if values[2:] else value.gather(place)
    )


def _framed(rows: SortedRows, node: Aggregate, inputs: Inputs) -> pl.Expr:
    frame = rows.frame
    if frame.start is frame.end is None:
        return reduce_with(lambda value: rows.share(value.over(rows.start)), node, inputs)
    if not node.distinct and (running := _running(rows, node, inputs)) is not None:
        return running
    # Any other aggregate is computed for each frame. A gap in the index keeps frames inside their partition.
    index = rows.share(rows.position + rows.opens_partition.cum_sum().cast(INTEGER) * 2 * _MAX_ROWS)
    start, end = -_MAX_ROWS if frame.start is None else frame.start, _MAX_ROWS if frame.end is None else frame.end
    if frame.peers:
        index = rows.share(index.gather(rows.first_peer))

    def in_frame(value: pl.Expr) -> pl.Expr:
        return rows.share(value.rolling(index, period=f"{end - start + 1}i", offset=f"{start - 1}i", closed="right"))

    return reduce_with(in_frame, node, inputs)


def _running(rows: SortedRows, node: Aggregate, inputs: Inputs) -> pl.Expr | None:
    """The aggregates that running totals give in one pass."""
    value = inputs.values[0] if inputs.values else rows.position
    value = value if inputs.where is None else rows.share(pl.when(inputs.where).then(value))
    source, (low, high) = node.arguments[0].type if node.arguments else INTEGER, rows.bounds

    def exact_total(terms: pl.Expr) -> pl.Expr:
        totals = rows.share(terms.cum_sum())
        return totals.gather(high) - totals.gather(low) + terms.gather(low)

    def so_far(running: Callable[[pl.Expr], pl.Expr], terms: pl.Expr) -> pl.Expr:
        """From the open edge of the partition to the other end of the frame."""
        if rows.frame.start is None:
            return rows.share(running(terms).forward_fill().over(rows.start)).gather(high)
        return rows.share(running(terms.reverse()).forward_fill().reverse().over(rows.start)).gather(low)

    count = rows.share(exact_total(value.is_not_null().cast(INTEGER)).fill_null(0))
    is_open = rows.frame.start is None or rows.frame.end is None
    if node.function == "count":
        return count
    if node.function in ("sum", "avg", "count_if") and not source.is_temporal():
        if source.is_float() and not is_open:  # the difference of two float totals would lose digits
            return None
        terms = value if source.is_float() or source.is_decimal() else summable(value.cast(INTEGER), INTEGER)
        total = so_far(pl.Expr.cum_sum, terms) if source.is_float() else exact_total(rows.share(terms.fill_null(0)))
        total = rows.share(pl.when(count > 0).then(total))
        return quotient(total.cast(FLOAT), count) if node.function == "avg" else total
    if node.function in ("min", "max") and is_open:
        extreme = so_far(pl.Expr.cum_min if node.function == "min" else pl.Expr.cum_max, value)
        if source.is_float():  # Polars skips NaN, which in SQL is above every number
            nans = exact_total(value.is_nan().fill_null(False).cast(INTEGER))
            return (
                pl.when(nans > (0 if node.function == "max" else (count - 1).clip(0)))
                .then(float("nan"))
                .otherwise(extreme)
            )
        return extreme
    return None
