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
    end = lines = widest = stop = 0
    has_pairs = False
    while stop < len(block):  # a piece's bits fit in the cache; the next begins with any row that it left open
        stop = block.find(b"\n", stop + max(8 * _STRIDE, stop - end)) + 1 or len(block)
        if (piece := _piece(block, end, stop, separator)) is None:
            return None
        end, lines = end + piece.end, lines + piece.lines
        widest, has_pairs = max(widest, piece.widest), has_pairs or piece.has_pairs
    return Outline(end, lines, widest, has_pairs)


def _piece(block: bytes, start: int, stop: int, separator: str) -> Outline | None:
    rare = [mark for mark in b'"\r' if block.find(mark, start, stop) >= 0]
    found = _positions(memoryview(block)[start:stop], [ord(separator), ord("\n"), *rare])
    separators, feeds = found[ord(separator)], found[ord("\n")]
    # New arrays cost more than the operations themselves, so these work in place.
    edges, spare = separators | feeds, np.empty_like(feeds)
    end, lines, has_pairs = stop - start, int(np.bitwise_count(feeds).sum(dtype=np.uint32)), False
    if (returns := found.get(ord("\r"))) is not None:
        if _follows(returns, ~feeds, spare):
            return None
        edges |= returns
    if (quotes := found.get(ord('"'))) is not None:
        outside = _even_so_far(quotes, spare)
        edges |= quotes
        bare = np.invert(edges, out=edges)
        bare &= outside  # the text of unquoted cells, which no quote may touch
        if _follows(bare, quotes, spare) or _follows(quotes, bare, spare):
            return None
        has_pairs = _follows(quotes, quotes, spare)
        separators &= outside
        feeds &= outside
        if not outside[-1] >> 63:
            end = _end_of_last(feeds)
    widest = _most_between(separators, feeds) + 1 if _follows(separators, separators, spare) else 0
    return Outline(end, lines - block.count(b"\n", start + end, stop), widest, has_pairs)


def _positions(block: memoryview, marks: list[int]) -> dict[int, Bits]:
    content = np.frombuffer(block, np.uint8)
    found = np.empty((len(marks), len(block) // 64 + 1), "<u8")
    found[:, -1] = 0
    wanted = np.array(marks, np.uint8)[:, None]
    for start in range(0, len(block), _STRIDE):
        bits = np.packbits(content[start : start + _STRIDE] == wanted, axis=1, bitorder="little")
        found.view(np.uint8)[:, start // 8 : start // 8 + bits.shape[1]] = bits
    return dict(zip(marks, found, strict=True))


def _follows(first: Bits, second: Bits, spare: Bits) -> bool:
    """Whether any of the `second` bytes is just after one of the `first`. Overwrites `spare`."""
    np.left_shift(first, 1, out=spare)
    spare &= second
    if spare.max():
        return True
    np.right_shift(first, 63, out=spare)
    spare[:-1] &= second[1:]
    return bool(spare[:-1].max(initial=0))


def _even_so_far(bits: Bits, spare: Bits) -> Bits:
    """The bytes before the first of these, from the second to just before the third, and so on."""
    even = bits.copy()
    even[0] ^= 1
    for distance in (1, 2, 4, 8, 16, 32):
        even ^= np.left_shift(even, distance, out=spare)
    carries = np.right_shift(even.view(np.int64), 63, out=spare.view(np.int64))
    even[1:] ^= np.bitwise_xor.accumulate(carries, out=carries)[:-1].view(np.uint64)
    return even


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
