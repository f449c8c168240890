"""Pairs the rows of two tables one to one: as many pairs as there can be, and of those the closest.

A join finds the candidates. SciPy's assignment algorithm chooses among them, for a few connected groups at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from heapq import heappop, heappush
from typing import Any

import numpy as np
import polars as pl

from pipecfg.column import DATE, EMPTY, FLOAT, INTEGER, MAX_DIGITS
from pipecfg.errors import DataError
from pipecfg.protocols import raise_if_late

MAX_CANDIDATES = 10_000_000
MAX_GROUP = 200_000  # rows of both tables that compete for one another
_BATCH_ROWS = 500  # the algorithm's time grows with the square of the rows that it gets at once
_BATCH_TEXTS = 500_000
_FLOAT_DIGITS = 15
_TIE = 1e-12
_UNPAIRED = -1
_ADVICE = "Add a column that must be equal to `on`, or narrow `within`"

Array = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Tolerance:
    """How far apart the values of a column may be."""

    column: str
    amount: Decimal  # in seconds, for dates and timestamps

    def reach(self, dtype: pl.DataType) -> float:
        """Return the amount in the units in which the type holds its values."""
        if dtype.is_float():
            return float(self.amount)
        if dtype == DATE:
            return int(self.amount / 86_400)
        places = {"ms": 3, "us": 6, "ns": 9}[dtype.time_unit] if isinstance(dtype, pl.Datetime) else 0
        return min(int(self.amount.scaleb(getattr(dtype, "scale", places))), 10 ** (MAX_DIGITS - 1))

    def gaps(self, ours: pl.Series, theirs: pl.Series) -> pl.Series:
        """Return the differences in those units. Floats are taken at the digits that they were written with."""
        gaps = _units(ours) - _units(theirs)
        if not ours.dtype.is_float():
            return gaps
        whole_digits = pl.max_horizontal(pl.lit(ours).abs(), pl.lit(theirs).abs()).log10().floor() + 1
        places = (_FLOAT_DIGITS - whole_digits).clip(min(max(-int(self.amount.as_tuple().exponent), 0), 300), 300)
        return pl.select((pl.lit(gaps) * 10.0**places).round() / 10.0**places + 0.0).to_series()

    def difference(self, ours: pl.Series, theirs: pl.Series) -> pl.Series:
        """Return the differences as the output shows them."""
        if ours.dtype == EMPTY:
            return ours
        if isinstance(ours.dtype, pl.Datetime) or ours.dtype.is_decimal():
            return ours - theirs
        return self.gaps(ours, theirs).cast(FLOAT if ours.dtype.is_float() else INTEGER)

    def cells(self, ours: pl.Series, theirs: pl.Series) -> tuple[pl.Series, pl.Series]:
        """Cut the values into cells as wide as the reach. Return the cells that our rows reach, and that of theirs."""
        reach, values = self.reach(ours.dtype), _units(theirs).unique().sort()
        width = pl.Series([reach], dtype=values.dtype)
        cells = (values // width if reach else values).rle_id().cast(INTEGER)
        slack = (ours.abs() + reach) * 10.0 ** (1 - _FLOAT_DIGITS) + reach if ours.dtype.is_float() else width
        first = values.search_sorted(_units(ours) - slack, "left").cast(INTEGER)
        last = values.search_sorted(_units(ours) + slack, "right").cast(INTEGER) - 1
        ends = cells.gather(first.clip(0, len(values) - 1)), cells.gather(last.clip(0)) + 1
        return pl.int_ranges(*ends, eager=True), cells.gather(values.search_sorted(_units(theirs)))


def _units(values: pl.Series) -> pl.Series:
    return values if values.dtype.is_float() else values.to_physical().cast(pl.Int128)


@dataclass(frozen=True)
class Likeness:
    """How similar the texts of a column must be, from 0 to 1."""

    column: str
    least: float

    def scores(self, ours: pl.Series, theirs: pl.Series, our_rows: Array, their_rows: Array) -> Array:
        """Return the Jaro-Winkler similarity of these rows' words: as they stand, or sorted if that is higher."""
        scores = np.zeros(len(our_rows))
        if not len(scores):
            return scores
        from rapidfuzz.distance import JaroWinkler
        from rapidfuzz.process import cpdist

        for sort in (False, True):
            words = (texts.str.split(" ").list.sort().list.join(" ") if sort else texts for texts in (ours, theirs))
            one, other = (texts.to_numpy() for texts in words)
            for start in range(0, len(scores), _BATCH_TEXTS):
                raise_if_late()
                part = slice(start, start + _BATCH_TEXTS)
                texts = one[our_rows[part]], other[their_rows[part]]
                found = cpdist(*texts, scorer=JaroWinkler.normalized_similarity, dtype=np.float64, workers=-1)
                scores[part] = np.maximum(scores[part], found)
        return scores.round(9)


def _words(column: str) -> pl.Expr:
    """Return the text without case, accents and punctuation, or null if it has no word."""
    plain = pl.col(column).cast(pl.String).str.normalize("NFKD").str.to_uppercase()
    plain = plain.str.replace_all("[\u0300-\u036f'\u2019]", "").str.replace_all(r"[^\p{L}\p{M}\p{N}]+", " ")
    return plain.str.strip_chars().replace("", None)


def pair_rows(
    left: pl.DataFrame,
    right: pl.DataFrame,
    keys: Sequence[str],
    within: Sequence[Tolerance],
    similar: Sequence[Likeness],
) -> pl.DataFrame:
    """Return the pairs: the numbers of their `left` and `right` rows, and each column's difference or similarity."""
    left, right = (_comparable(rows, within, similar) for rows in (left, right))
    ours = theirs = np.zeros(0, int)
    if left.height and right.height:
        ours, theirs = _candidates(left, right, keys, within, only_keys=not (within or similar))
        costs = np.zeros(len(ours))
        for tolerance in within:
            name = tolerance.column
            gaps, reach = tolerance.gaps(left[name][ours], right[name][theirs]).abs(), tolerance.reach(left[name].dtype)
            costs += gaps.cast(FLOAT).to_numpy() / (float(reach) or 1)
            fits = (gaps <= pl.Series([reach], dtype=gaps.dtype)).to_numpy()
            ours, theirs, costs = ours[fits], theirs[fits], costs[fits]
        for likeness in similar:
            scores = likeness.scores(left[likeness.column], right[likeness.column], ours, theirs)
            costs += (1 - scores) / (1 - likeness.least or 1)
            fits = scores >= likeness.least
            ours, theirs, costs = ours[fits], theirs[fits], costs[fits]
        if len(ours) and (within or similar):
            partners = _assign(ours, theirs, costs, left.height, right.height)
            _settle_ties(partners, ours, theirs, costs, right.height)
            theirs = partners[ours := np.flatnonzero(partners != _UNPAIRED)]
    return pl.DataFrame(
        {"left": left["row"][ours], "right": right["row"][theirs]}
        | {test.column: test.difference(left[test.column][ours], right[test.column][theirs]) for test in within}
        | {test.column: test.scores(left[test.column], right[test.column], ours, theirs).round(3) for test in similar}
    )


def _comparable(rows: pl.DataFrame, within: Sequence[Tolerance], similar: Sequence[Likeness]) -> pl.DataFrame:
    """Return the rows that have a value in each column, with their numbers from 1."""
    rows = rows.with_columns(*(_words(test.column) for test in similar), row=pl.int_range(1, pl.len() + 1))
    finite = (pl.col(test.column).is_finite() for test in within if rows[test.column].dtype.is_float())
    return rows.drop_nulls().drop_nans().filter(True, *finite)


def _candidates(
    left: pl.DataFrame, right: pl.DataFrame, keys: Sequence[str], within: Sequence[Tolerance], *, only_keys: bool
) -> tuple[Array, Array]:
    """Return the positions of the rows that have equal keys and lie in neighbouring cells, in order."""
    # Where only keys count, the first row of a key goes with the first, and so on.
    turn = pl.int_range(pl.len()).over(keys) if only_keys else pl.lit(0)
    ours, theirs = (rows.select(*keys, turn=turn, at=pl.int_range(pl.len())) for rows in (left, right))
    on = [*keys, "turn"]
    for tolerance in within:
        on.append(name := tolerance.column)
        reached, cells = tolerance.cells(left[name], right[name])
        theirs = theirs.with_columns(cells.alias(name))
        ours = ours.with_columns(reached.gather(ours["at"]).alias(name)).explode(name).join(theirs, on, "semi")
    count = ours.join(theirs.group_by(on).len(), on)["len"].cast(INTEGER).sum()
    if count > MAX_CANDIDATES:
        raise DataError(f"this would compare {count:,} pairs of rows: the limit is {MAX_CANDIDATES:,}. {_ADVICE}")
    pairs = ours.lazy().join(theirs.lazy(), on).select("at", "at_right").sort(pl.all()).collect()
    return pairs["at"].to_numpy(), pairs["at_right"].to_numpy()


def _assign(ours: Array, theirs: Array, costs: Array, height: int, width: int) -> Array:
    """Return each left row's partner among these candidates."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components, min_weight_full_bipartite_matching

    links = coo_array((np.ones(len(ours), bool), (ours, height + theirs)), shape=(height + width,) * 2)
    groups = connected_components(links, directed=False)[1]
    sizes = np.bincount(groups)
    if sizes.max() > MAX_GROUP:
        raise DataError(f"{sizes.max():,} rows compete for one another: the limit is {MAX_GROUP:,}. {_ADVICE}")
    batches = (np.cumsum(sizes) // _BATCH_ROWS)[groups[ours]]
    order = np.argsort(batches, kind="stable")
    partners = np.full(height, _UNPAIRED)
    for batch in np.split(order, np.flatnonzero(np.diff(batches[order])) + 1):
        raise_if_late()
        sides = [np.unique(side[batch], return_inverse=True) for side in (ours, theirs)]
        is_turned = len(sides[0][0]) > len(sides[1][0])  # it is quicker with the fewer rows down the side
        (rows, row), (columns, column) = sides[::-1] if is_turned else sides
        # Each row has a column of its own for staying unpaired, which costs more than all pairs together.
        own, weights = np.arange(len(rows)), costs[batch] + 1  # a weight of 0 would be no link
        weights = np.concatenate([weights, np.full(len(rows), weights.max() * len(rows) + 1)])
        places = np.concatenate([row, own]), np.concatenate([column, len(columns) + own])
        row, column = min_weight_full_bipartite_matching(coo_array((weights, places)).tocsr())
        chosen = rows[row[column < len(columns)]], columns[column[column < len(columns)]]
        partners[chosen[is_turned]] = chosen[not is_turned]
    return partners


def _settle_ties(partners: Array, ours: Array, theirs: Array, costs: Array, width: int) -> None:
    """Let each left row take an earlier partner, which is free or a later row's, wherever that costs nothing."""
    links, starts = ours * width + theirs, np.searchsorted(ours, np.arange(len(partners) + 1))
    owners = np.full(width, _UNPAIRED)
    owners[partners[partners != _UNPAIRED]] = np.flatnonzero(partners != _UNPAIRED)

    def cost(rows: Any, columns: Any) -> Any:
        """Return the cost of each pair: nothing if a side is missing, and infinity if it is no candidate."""
        found = links[:-1].searchsorted(wanted := rows * width + columns)
        known = np.where(links[found] == wanted, costs[found], np.inf)
        return np.where((rows == _UNPAIRED) | (columns == _UNPAIRED), 0, known)

    def free_trades(span: Any) -> Array:
        """Return those of these candidates that their left rows would rather have, and can at no cost."""
        row, wanted = ours[span], theirs[span]
        own, rival = partners[row], owners[wanted]
        span = span[((own == _UNPAIRED) | (wanted < own)) & ((rival == _UNPAIRED) | (rival > row))]
        row, wanted = ours[span], theirs[span]
        own, rival = partners[row], owners[wanted]
        return span[costs[span] + cost(rival, own) <= cost(row, own) + cost(rival, wanted) + _TIE]  # type: ignore[no-any-return]

    while len(waiting := np.unique(ours[free_trades(np.arange(len(ours)))])):
        raise_if_late()
        queue = waiting.tolist()
        while queue:
            row = heappop(queue)
            for trade in free_trades(np.arange(starts[row], starts[row + 1]))[:1]:
                wanted = theirs[trade]
                own, rival = partners[row], owners[wanted]
                partners[row], owners[wanted] = wanted, row
                if own != _UNPAIRED:
                    owners[own] = rival
                if rival != _UNPAIRED:
                    partners[rival] = own
                    heappush(queue, int(rival))
