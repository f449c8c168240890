"""Gives freed memory back to the system."""

import ctypes
import sys


def return_freed_memory() -> None:
    """glibc keeps what was freed for its own later use, but Polars and Arrow have other allocators."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
