"""Digests of text and of files. A file counts by its bytes, never by its size or time."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from xxhash import xxh3_128, xxh3_128_hexdigest

PIECE, BLOCK = 32 << 20, 256 << 10  # a thread's share of a file; and one read, which fits the processor's cache


class Uncacheable(Exception):
    """Says why, in words that can follow "not cached: "."""


def digest(*parts: str) -> str:
    """One-way, since a part may be a secret."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def of_bytes(content: bytes | bytearray) -> str:
    return xxh3_128_hexdigest(content)


def of_chunks(chunks: Iterable[bytes]) -> str:
    state = xxh3_128()
    for chunk in chunks:
        state.update(chunk)
    return state.hexdigest()


def of_path(path: Path) -> str:
    with path.open("rb") as file:
        return of_descriptor(file.fileno()) if hasattr(os, "pread") else of_chunks(iter(partial(file.read, BLOCK), b""))


def of_descriptor(descriptor: int) -> str:
    size = os.fstat(descriptor).st_size

    def piece(start: int) -> str:
        return of_chunks(os.pread(descriptor, BLOCK, at) for at in range(start, min(start + PIECE, size), BLOCK))

    if size <= PIECE:
        return piece(0)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return digest(*pool.map(piece, range(0, size, PIECE)))
