"""Polars' threads do not survive a fork, and a query in the child would wait for them for ever."""

import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import polars as pl

from pipecfg.errors import UsageError

PATIENCE = 2.0  # seconds for a query that takes a few milliseconds


def refuse_if_forked() -> None:
    if not _polars_answers(os.getpid()):
        raise UsageError(
            "this process was forked from one that had used Polars, so it cannot compute tables. "
            'Start it with spawn, as multiprocessing.get_context("spawn") does'
        )


@cache
def _polars_answers(_process: int) -> bool:
    with suppress(OSError):  # Linux names the threads, and Polars starts one when it is imported
        if any((task / "comm").read_text().startswith("polars") for task in Path("/proc/self/task").iterdir()):
            return True
    probe = threading.Thread(target=_use_every_thread_pool, daemon=True)
    probe.start()
    probe.join(PATIENCE)
    return not probe.is_alive()


def _use_every_thread_pool() -> None:
    rows = pl.DataFrame({"n": range(1000)}).sort("n", descending=True)
    rows.lazy().group_by("n").len().collect(engine="streaming")
