"""Checks the quotes and separators of a large block at several GB/s, with one bit for each of its bytes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint64]  # the lowest bit of the first word stands for the first byte

_STRIDE = 256 << 10  # bytes that are compared at a time, so that they stay in the processor's cache


class Outline(NamedTuple):
    end: int  # of the last row; beyond it, a quote is still open
    lines: int  # up to there
    widest: int  # the most cells in a row; counted only if two separators meet somewhere
    has_pairs: bool  # of quotes, side by side


def outline(block: bytes, separator: str) -> Outline | None:
    r"""None unless every quote is in its place and every CR is before an LF. The block ends with an LF.

    >>> outline(b'a,"b\n""c"\n,,,d\n"e\n', ","), outline(b'a,"b"c\n', ",")
    (Outline(end=15, lines=3, widest=4, has_pairs=True), None)
    """
    rare = [mark for mark in b'"\r' if mark in block]
    found = _positions(block, [ord(separator), ord("\n"), *rare])
    separators, feeds = found[ord(separator)], found[ord("\n")]
    end, row_ends, edges, has_pairs = len(block), feeds, separators | feeds, False
    if (returns := found.get(ord("\r"))) is not None:
        if (_following(returns) & ~feeds).any():
            return None
        edges |= returns
    if (quotes := found.get(ord('"'))) is not None:
        outside, after_quotes = ~_odd_so_far(quotes), _following(quotes)
        bare = outside & ~(edges | quotes)  # the text of unquoted cells, which no quote may touch
        if (_following(bare) & quotes).any() or (after_quotes & bare).any():
            return None
        separators, row_ends, has_pairs = separators & outside, feeds & outside, bool((after_quotes & quotes).any())
        if not outside[-1] >> 63:
            end = _end_of_last(row_ends)
    lines = int(np.bitwise_count(feeds).sum()) - block.count(b"\n", end)
    has_gaps = (_following(separators) & separators).any()
    return Outline(end, lines, _most_between(separators, row_ends) + 1 if has_gaps else 0, has_pairs)


def _positions(block: bytes, marks: list[int]) -> dict[int, Bits]:
    content = np.frombuffer(block, np.uint8)
    found = np.zeros((len(marks), len(block) // 64 + 1), "<u8")
    wanted = np.array(marks, np.uint8)[:, None]
    for start in range(0, len(block), _STRIDE):
        bits = np.packbits(content[start : start + _STRIDE] == wanted, axis=1, bitorder="little")
        found.view(np.uint8)[:, start // 8 : start // 8 + bits.shape[1]] = bits
    return dict(zip(marks, found, strict=True))


def _following(bits: Bits) -> Bits:
    """The bytes just after these."""
    moved: Bits = bits << np.uint64(1)
    moved[1:] |= bits[:-1] >> 63
    return moved


def _odd_so_far(bits: Bits) -> Bits:
    """The bytes from the first of these to just before the second, from the third to the fourth, and so on."""
    odd = bits.copy()
    for distance in (1, 2, 4, 8, 16, 32):
        odd ^= odd << distance
    odd[1:] ^= np.bitwise_xor.accumulate(odd.view(np.int64) >> 63)[:-1].view(np.uint64)
    return odd


def _end_of_last(bits: Bits) -> int:
    words = np.flatnonzero(bits)
    return int(words[-1]) * 64 + int(bits[words[-1]]).bit_length() if len(words) else 0


def _most_between(bits: Bits, bounds: Bits) -> int:
    """The most `bits` from one of the `bounds` to the next."""
    totals = np.bitwise_count(bits).cumsum(dtype=np.int32)
    words = np.flatnonzero(bounds != 0)
    left, before = bounds[words], [np.zeros(1, np.int32)]
    while len(words):  # takes the first bound that is left in each word
        before.append(totals[words] - np.bitwise_count(bits[words] & (left | -left)))
        left &= left - 1
        more = np.flatnonzero(left != 0)
        words, left = words[more], left[more]
    return int(np.diff(np.sort(np.concatenate(before))).max(initial=0))
