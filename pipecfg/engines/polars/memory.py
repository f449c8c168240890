"""`execution: {memory: …}`, which Polars takes from its environment."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

_VARIABLE = "POLARS_OOC_MEMORY_BUDGET_MB"
_SHARE = 0.5  # Polars counts only what it could spill; the rest is for the interpreter and for rows on their way


@contextmanager
def budget(size: int | None) -> Iterator[None]:
    if size is None or _VARIABLE in os.environ:
        yield
        return
    os.environ[_VARIABLE] = str(max(int(size * _SHARE / 1e6), 1))
    pl.Config.reload_env_vars()
    try:
        yield
    finally:
        del os.environ[_VARIABLE]
        pl.Config.reload_env_vars()
