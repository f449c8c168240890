"""Polars' threads do not survive a fork, and a query in the child would wait for them for ever."""

import os
import re
import sys
from pathlib import Path

from pipecfg.errors import UsageError

_POLARS_THREAD = re.compile(r"polars-\d|rayon|async-executor|tokio")
_had_threads = _lost_threads = False


def refuse_if_forked() -> None:
    if _lost_threads:
        raise UsageError(
            "this process was forked from one that had used Polars, so it cannot compute tables. "
            'Start it with spawn, as multiprocessing.get_context("spawn") does'
        )


def _before_fork() -> None:
    global _had_threads
    if "polars" in sys.modules:
        try:
            names = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
            _had_threads = any(map(_POLARS_THREAD.match, names))
        except OSError:  # only Linux tells
            _had_threads = True


def _in_child() -> None:
    global _lost_threads
    _lost_threads |= _had_threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
