"""Tells from the blocks that are read anyway whether a CSV file has to be searched for unlike rows."""

import re
from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from pipecfg.formats.csv.layout import CsvLayout, Splitter
from pipecfg.formats.inference.header import ROWS_AHEAD
from pipecfg.formats.inference.signs import SUMMARY_ROWS, labels_in, may_have_label, texts_in
from pipecfg.formats.inference.sums import sure_sums
from pipecfg.formats.inference.unlike import find_unlike, row_at
from pipecfg.formats.options import ReadOptions

SMALL_BYTES = 32 << 20  # up to which a `read` looks at all cells; beyond, that would slow down plain files
_ENOUGH_ROWS = 1000  # to judge a block by itself


class Lookout:
    def __init__(self, layout: CsvLayout, options: ReadOptions, is_small: bool) -> None:
        self._layout, self._options, self._is_small = layout, options, is_small
        self._watched = layout.watch.columns

    def sees(self, block: bytes, columns: Sequence[int], cells: pl.DataFrame, is_sample: bool = False) -> bool:
        """Return whether a block, of which these columns have been split, may have an unlike row."""
        if self._layout.starts_oddly or self._options.odd_rows == "drop":  # as in each of many files, sampled or not
            return True
        known = dict(zip(columns, cells, strict=True))
        wanted = self._watched if self._is_small else self._watched & known.keys()
        if all(column.null_count() for column in cells):  # as in a row that only has a section's label
            wanted |= self._watched & {0}
        if missing := sorted(wanted - known.keys()):
            known |= zip(missing, self._split(block, missing), strict=True)
        spoiled = {place for place in wanted if texts_in(known[place])}
        is_thorough = self._is_small or is_sample
        lacks_lead = is_thorough and 0 in wanted and known[0].has_nulls()  # as a subtotal without a label does
        if not (spoiled or lacks_lead or (is_thorough and may_have_label(block))):
            return False
        names = self._layout.names[: self._layout.width]
        cells = cells if is_sample else self._split(block, range(len(names)))
        if not (spoiled or lacks_lead or any(map(labels_in, cells))):  # the hint was part of another word
            return False
        if self._is_small or cells.height < _ENOUGH_ROWS:
            return True
        if find_unlike([cells], names, self._options, is_whole=False)[0]:
            return True
        self._watched -= spoiled  # text is usual there
        return False

    def sees_sums(self, cells: pl.DataFrame) -> bool:
        """Return whether a whole table begins or ends with the sums of its other rows."""
        ends = cells.head(SUMMARY_ROWS), cells.tail(SUMMARY_ROWS)
        first, last = ([row_at(end, index) for index in range(end.height)] for end in ends)
        return bool(sure_sums(cells, self._layout.watch.may_sum(first, last)))

    def _split(self, block: bytes, columns: Sequence[int]) -> pl.DataFrame:
        return Splitter(self._layout, columns).split(block).cells


def cut_above_gaps(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Move a blank line near a block's end to the next block, where it shows whether a second table follows."""
    held = b""
    for block in blocks:
        if cut := last_gap(held):
            yield held[:cut]
        held = held[cut:] + block
    if held:
        yield held


def last_gap(block: bytes) -> int:
    r"""Return where the first blank one of the block's last lines begins, or else the block's length.

    >>> last_gap(b"a,1\n,\nk,n\n"), last_gap(b"a,1\n")
    (4, 4)
    """
    start = len(block)
    for _ in range(ROWS_AHEAD + 1):
        start = max(block.rfind(b"\n", 0, start), 0)
    found = re.compile(rb'(?m)^[ \t\r",;|]*\n').search(block, start)
    return found.start() if found else len(block)
