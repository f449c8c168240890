"""Window functions. Only the columns that a window needs are sorted, and the result is put back in row order."""

from collections.abc import Callable, Sequence
from functools import cached_property

import polars as pl

from pipecfg.column import FLOAT, INTEGER
from pipecfg.engines.duckdb import expressions as duck
from pipecfg.engines.duckdb.database import literal_sql
from pipecfg.engines.polars.expressions.aggregates import AggregateInputs, SortColumn, compile_aggregate, widen_for_sum
from pipecfg.engines.polars.expressions.base import CallSite, Share
from pipecfg.engines.polars.expressions.numbers import float_divide
from pipecfg.expressions.tree import AggregateCall, Literal, Window, WindowFrame, depends_on_order

_MAX_ROWS = 2**32
_NARROW_FRAME = 64  # rows


def compile_window(
    node: Window,
    inputs: AggregateInputs,
    partition: Sequence[pl.Expr],
    order: Sequence[SortColumn],
    share: Share,
    sorted_rows: Callable[[], "SortedRows"],
) -> pl.Expr:
    function, frame = node.function, node.frame
    if isinstance(function, AggregateCall):
        sees_all = frame.start is frame.end is None or (frame.peers and not order)
        if sees_all and not (order and depends_on_order(function)):
            return compile_aggregate(
                lambda value: share(value.over(partition) if partition else value), function, inputs
            )
    elif function.function == "row_number" and not order:
        number = pl.int_range(1, pl.len() + 1)
        return number.over(partition) if partition else number
    rows = sorted_rows()
    values = [rows.sort(value) for value in inputs.values]
    if isinstance(function, AggregateCall):
        where = None if inputs.where is None else rows.sort(inputs.where)
        keys = [key._replace(value=rows.sort(key.value)) for key in inputs.order]
        return rows.unsort(_frame_aggregate(rows, function, AggregateInputs(values, where, keys)))
    if function.function in _RANKS:
        return rows.unsort(_RANKS[function.function](rows, *values))
    site = CallSite(node.type, function.arguments, share)
    return rows.unsort(_offset_value(rows, function.function, site, values, node.ignore_nulls))


class SortedRows:
    """The rows sorted by partition, then by the window's order. Its columns hold positions in that order."""

    def __init__(
        self, partition: Sequence[pl.Expr], order: Sequence[SortColumn], frame: WindowFrame, share: Share
    ) -> None:
        self.frame, self.share = frame, share
        self._permutation = self._places = None
        if keys := [*map(SortColumn, partition), *order]:
            values, descending, nulls_last = zip(*keys, strict=True)
            self._permutation = share(
                pl.arg_sort_by(values, descending=descending, nulls_last=nulls_last, maintain_order=True)
            )
            self._places = share(self._permutation.arg_sort())
        self.position = share(pl.int_range(pl.len(), dtype=INTEGER))
        self.starts_partition = self._changes(partition, self.position == 0)
        self.starts_peers = self._changes([key.value for key in order], self.starts_partition)
        self.start, self.end = self._run_bounds(self.starts_partition)
        self.first_peer, self.last_peer = self._run_bounds(self.starts_peers)
        self.size = self.end - self.start + 1

    def sort(self, value: pl.Expr) -> pl.Expr:
        return value if self._permutation is None else self.share(value.gather(self._permutation))

    def unsort(self, value: pl.Expr) -> pl.Expr:
        return value if self._places is None else self.share(value).gather(self._places)

    @cached_property
    def bounds(self) -> tuple[pl.Expr, pl.Expr]:
        """Return the positions of the frame's first and last row, or nulls where it is empty."""
        start, end, peers = self.frame.start, self.frame.end, self.frame.peers
        low = self.start if start is None else self.first_peer if peers else (self.position + start).clip(self.start)
        high = self.end if end is None else self.last_peer if peers else (self.position + end).clip(None, self.end)
        return self.share(pl.when(low <= high).then(low)), self.share(pl.when(low <= high).then(high))

    def _changes(self, keys: Sequence[pl.Expr], also: pl.Expr) -> pl.Expr:
        return self.share(pl.any_horizontal(also, *(key.ne_missing(key.shift()) for key in map(self.sort, keys))))

    def _run_bounds(self, starts: pl.Expr) -> tuple[pl.Expr, pl.Expr]:
        first = pl.when(starts).then(self.position).forward_fill()
        last = pl.when(starts.shift(-1, fill_value=True)).then(self.position).backward_fill()
        return self.share(first), self.share(last)


def _dense_rank(rows: SortedRows) -> pl.Expr:
    count = rows.share(rows.starts_peers.cum_sum().cast(INTEGER))
    return count - count.gather(rows.start) + 1


def _ntile(rows: SortedRows, groups: pl.Expr) -> pl.Expr:
    """Number the buckets. The first ones each take one of the rows that are left over."""
    size, larger, position = rows.size // groups, rows.size % groups, rows.position - rows.start
    return 1 + pl.when(position < larger * (size + 1)).then(position // (size + 1)).otherwise(
        (position - larger) // size
    )


_RANKS: dict[str, Callable[..., pl.Expr]] = {
    "row_number": lambda rows: rows.position - rows.start + 1,
    "rank": lambda rows: rows.first_peer - rows.start + 1,
    "dense_rank": _dense_rank,
    "percent_rank": lambda rows: float_divide((rows.first_peer - rows.start).cast(FLOAT), (rows.size - 1).clip(1)),
    "cume_dist": lambda rows: float_divide((rows.last_peer - rows.start + 1).cast(FLOAT), rows.size),
    "ntile": _ntile,
}


def _offset_value(
    rows: SortedRows, function: str, site: CallSite, values: Sequence[pl.Expr], ignore_nulls: bool
) -> pl.Expr:
    """Compute lag, lead or a `_value` function: the value at an offset from a row, if that is within bounds."""
    value, steps = values[0], max(-_MAX_ROWS, min(site.constant(1, 1), _MAX_ROWS))
    if function in ("lag", "lead"):
        low, high, origin, steps = rows.start, rows.end, rows.position, -steps if function == "lag" else steps
    else:
        low, high = rows.bounds
        origin, steps = (high + 1, -1) if function == "last_value" else (low - 1, steps)
    position = origin + steps
    if ignore_nulls and steps:
        non_null = rows.share(value.is_not_null().cum_sum().cast(INTEGER))
        # Forwards, count from the known values up to the origin; backwards, from those before it.
        edge = rows.share(origin if steps > 0 else origin - 1)
        before = non_null.gather(pl.when(edge >= 0).then(edge)).fill_null(0)
        number = rows.share(before + (steps - 1 if steps > 0 else steps))
        position = rows.position.filter(value.is_not_null()).gather(pl.when(number >= 0).then(number), null_on_oob=True)
    position = rows.share(position)
    position = rows.share(pl.when(position.is_between(low, high)).then(position))
    return (
        pl.when(position.is_null()).then(values[2]).otherwise(value.gather(position))
        if values[2:]
        else value.gather(position)
    )


def _frame_aggregate(rows: SortedRows, node: AggregateCall, inputs: AggregateInputs) -> pl.Expr:
    frame = rows.frame
    if frame.start is frame.end is None:
        return compile_aggregate(lambda value: rows.share(value.over(rows.start)), node, inputs)
    if not node.distinct and (running := _running_aggregate(rows, node, inputs)) is not None:
        return running
    if frame.start is None or frame.end is None or frame.peers or frame.end - frame.start > _NARROW_FRAME:
        return _wide_frame_aggregate(rows, node, inputs)
    # Any other aggregate is computed for each frame. A gap in the index keeps frames inside their partition.
    index = rows.share(rows.position + rows.starts_partition.cum_sum().cast(INTEGER) * 2 * _MAX_ROWS)
    start, end = frame.start, frame.end

    def in_frame(value: pl.Expr) -> pl.Expr:
        return rows.share(value.rolling(index, period=f"{end - start + 1}i", offset=f"{start - 1}i", closed="right"))

    return compile_aggregate(in_frame, node, inputs)


def _wide_frame_aggregate(rows: SortedRows, node: AggregateCall, inputs: AggregateInputs) -> pl.Expr:
    """Have DuckDB compute the aggregate, since it shares the work among frames that overlap."""
    columns: list[pl.Expr] = []

    def operand(value: pl.Expr) -> str:
        known = next((index for index, column in enumerate(columns) if column.meta.eq(value)), len(columns))
        columns[known : known + 1] = [value]
        return duck.operand_names(known + 1)[-1]

    def edge(offset: int | None, peer: pl.Expr, side: str) -> str:
        if offset is None:
            return f"unbounded {side}"
        if rows.frame.peers:
            return f"{operand(rows.share((peer - rows.position).abs()))} {side}"
        return f"{abs(offset)} {'preceding' if offset < 0 else 'following'}"

    arguments = [
        literal_sql(argument.value) if index and isinstance(argument, Literal) else operand(value)
        for index, (argument, value) in enumerate(zip(node.arguments, inputs.values, strict=True))
    ]
    keys = duck.order_sql([operand(key.value) for key in inputs.order], inputs.order) if depends_on_order(node) else []
    order = f" order by {', '.join([*keys, *([] if node.distinct else [duck.ROW])])}" if keys else ""
    where = "" if inputs.where is None else f" filter (where {operand(inputs.where)})"
    start, end = edge(rows.frame.start, rows.first_peer, "preceding"), edge(rows.frame.end, rows.last_peer, "following")
    over = f"partition by {operand(rows.start)} order by {duck.ROW} rows between {start} and {end}"
    sql = f"{node.function}({'distinct ' * node.distinct}{', '.join(arguments)}{order}){where} over ({over})"
    return duck.window(sql, columns, node.type)


def _running_aggregate(rows: SortedRows, node: AggregateCall, inputs: AggregateInputs) -> pl.Expr | None:
    """Compute the aggregate from running totals in one pass, or return None if that is not possible."""
    value = inputs.values[0] if inputs.values else rows.position
    value = value if inputs.where is None else rows.share(pl.when(inputs.where).then(value))
    source, (low, high) = node.arguments[0].type if node.arguments else INTEGER, rows.bounds

    def exact_total(terms: pl.Expr) -> pl.Expr:
        totals = rows.share(terms.cum_sum())
        return totals.gather(high) - totals.gather(low) + terms.gather(low)

    def accumulate(running: Callable[[pl.Expr], pl.Expr], terms: pl.Expr) -> pl.Expr:
        """Accumulate from the unbounded edge of the partition to the other end of the frame."""
        if rows.frame.start is None:
            return rows.share(running(terms).forward_fill().over(rows.start)).gather(high)
        return rows.share(running(terms.reverse()).forward_fill().reverse().over(rows.start)).gather(low)

    count = rows.share(exact_total(value.is_not_null().cast(INTEGER)).fill_null(0))
    is_unbounded = rows.frame.start is None or rows.frame.end is None
    if node.function == "count":
        return count
    if node.function in ("sum", "avg", "count_if") and not source.is_temporal():
        if source.is_float() and not is_unbounded:  # the difference of two float totals would lose digits
            return None
        terms = value if source.is_float() or source.is_decimal() else widen_for_sum(value.cast(INTEGER), INTEGER)
        total = accumulate(pl.Expr.cum_sum, terms) if source.is_float() else exact_total(rows.share(terms.fill_null(0)))
        total = rows.share(pl.when(count > 0).then(total))
        return float_divide(total.cast(FLOAT), count) if node.function == "avg" else total
    if node.function in ("min", "max") and is_unbounded:
        running = pl.Expr.cum_min if node.function == "min" else pl.Expr.cum_max
        if isinstance(source, pl.Enum):
            return accumulate(running, value.to_physical()).cat.to(source)
        extreme = accumulate(running, value)
        if source.is_float():  # Polars skips NaN, which in SQL is above every number
            nans = exact_total(value.is_nan().fill_null(False).cast(INTEGER))
            return (
                pl.when(nans > (0 if node.function == "max" else (count - 1).clip(0)))
                .then(float("nan"))
                .otherwise(extreme)
            )
        return extreme
    return None
