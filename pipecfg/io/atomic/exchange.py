"""Swaps two folders in one step, which Python has no call for."""

import ctypes
import os
import sys
from pathlib import Path

_WORKING_DIRECTORY, _SWAP = -100, 2


def exchange(one: Path, other: Path) -> bool:
    """Says whether it was done; not every system or file system can."""
    if sys.platform == "win32":
        return False
    system, first, second = ctypes.CDLL(None), os.fsencode(one), os.fsencode(other)
    if hasattr(system, "renameat2"):  # Linux
        return bool(system.renameat2(_WORKING_DIRECTORY, first, _WORKING_DIRECTORY, second, _SWAP) == 0)
    return hasattr(system, "renamex_np") and system.renamex_np(first, second, _SWAP) == 0  # macOS
