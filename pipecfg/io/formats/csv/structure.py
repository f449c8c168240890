"""Checks the quotes and separators of a large block at several GB/s, with one bit for each of its bytes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint64]  # the lowest bit of the first word stands for the first byte

_STRIDE = 256 << 10  # bytes that are compared at a time, so that they stay in the processor's cache


class BlockStructure(NamedTuple):
    end: int  # of the last row; beyond it, a quote is still open
    lines: int  # up to there
    widest: int  # the most cells in a row; counted only if two separators meet somewhere
    has_pairs: bool  # of quotes, side by side


def scan_block(block: bytes, separator: str) -> BlockStructure | None:
    r"""Describe a block that ends with an LF. Return None if a quote is misplaced or a CR has no LF after it.

    >>> scan_block(b'a,"b\n""c"\n,,,d\n"e\n', ","), scan_block(b'a,"b"c\n', ",")
    (BlockStructure(end=15, lines=3, widest=4, has_pairs=True), None)
    """
    end = lines = widest = stop = 0
    has_pairs = False
    while stop < len(block):  # a piece's bits fit in the cache; the next begins with any row that it left open
        stop = block.find(b"\n", stop + max(8 * _STRIDE, stop - end)) + 1 or len(block)
        if (piece := _scan_range(block, end, stop, separator)) is None:
            return None
        end, lines = end + piece.end, lines + piece.lines
        widest, has_pairs = max(widest, piece.widest), has_pairs or piece.has_pairs
    return BlockStructure(end, lines, widest, has_pairs)


def _scan_range(block: bytes, start: int, stop: int, separator: str) -> BlockStructure | None:
    rare = [mark for mark in b'"\r' if block.find(mark, start, stop) >= 0]
    found = _positions(memoryview(block)[start:stop], [ord(separator), ord("\n"), *rare])
    separators, feeds = found[ord(separator)], found[ord("\n")]
    # New arrays cost more than the operations themselves, so these work in place.
    edges, scratch = separators | feeds, np.empty_like(feeds)
    end, lines, has_pairs = stop - start, int(np.bitwise_count(feeds).sum(dtype=np.uint32)), False
    if (returns := found.get(ord("\r"))) is not None:
        if _follows(returns, ~feeds, scratch):
            return None
        edges |= returns
    if (quotes := found.get(ord('"'))) is not None:
        outside = _outside_pairs(quotes, scratch)
        edges |= quotes
        bare = np.invert(edges, out=edges)
        bare &= outside  # the text of unquoted cells, which no quote may touch
        if _follows(bare, quotes, scratch) or _follows(quotes, bare, scratch):
            return None
        has_pairs = _follows(quotes, quotes, scratch)
        separators &= outside
        feeds &= outside
        if not outside[-1] >> 63:
            end = _end_of_last(feeds)
    widest = _most_between(separators, feeds) + 1 if _follows(separators, separators, scratch) else 0
    return BlockStructure(end, lines - block.count(b"\n", start + end, stop), widest, has_pairs)


def _positions(block: memoryview, marks: list[int]) -> dict[int, Bits]:
    """Return a bit mask of the positions of each of these bytes."""
    content = np.frombuffer(block, np.uint8)
    found = np.empty((len(marks), len(block) // 64 + 1), "<u8")
    found[:, -1] = 0
    wanted = np.array(marks, np.uint8)[:, None]
    for start in range(0, len(block), _STRIDE):
        bits = np.packbits(content[start : start + _STRIDE] == wanted, axis=1, bitorder="little")
        found.view(np.uint8)[:, start // 8 : start // 8 + bits.shape[1]] = bits
    return dict(zip(marks, found, strict=True))


def _follows(first: Bits, second: Bits, scratch: Bits) -> bool:
    """Return whether any of the `second` bytes is just after one of the `first`. This overwrites `scratch`."""
    np.left_shift(first, 1, out=scratch)
    scratch &= second
    if scratch.max():
        return True
    np.right_shift(first, 63, out=scratch)
    scratch[:-1] &= second[1:]
    return bool(scratch[:-1].max(initial=0))


def _outside_pairs(bits: Bits, scratch: Bits) -> Bits:
    """Return a mask of the bytes before the first set bit, from the second to just before the third, and so on."""
    even = bits.copy()
    even[0] ^= 1
    for distance in (1, 2, 4, 8, 16, 32):
        even ^= np.left_shift(even, distance, out=scratch)
    carries = np.right_shift(even.view(np.int64), 63, out=scratch.view(np.int64))
    even[1:] ^= np.bitwise_xor.accumulate(carries, out=carries)[:-1].view(np.uint64)
    return even


def _end_of_last(bits: Bits) -> int:
    words = np.flatnonzero(bits)
    return int(words[-1]) * 64 + int(bits[words[-1]]).bit_length() if len(words) else 0


def _most_between(bits: Bits, bounds: Bits) -> int:
    """Return the largest number of `bits` between two consecutive `bounds`."""
    totals = np.bitwise_count(bits).cumsum(dtype=np.int32)
    words = np.flatnonzero(bounds != 0)
    left, before = bounds[words], [np.zeros(1, np.int32)]
    while len(words):  # takes the first bound that is left in each word
        before.append(totals[words] - np.bitwise_count(bits[words] & (left | -left)))
        left &= left - 1
        more = np.flatnonzero(left != 0)
        words, left = words[more], left[more]
    return int(np.diff(np.sort(np.concatenate(before))).max(initial=0))
