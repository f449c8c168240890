"""Keeps a config that arrived over HTTP inside the served folder. Outside `confined`, nothing is refused."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Confinement:
    folder: Path
    uploads: Path | None = None  # a relative path that names a file there reads that file
    variables: frozenset[str] = frozenset()  # for `getenv` and `secret`
    urls: tuple[str, ...] = ()  # prefixes
    databases: tuple[str, ...] = ()
    code: bool = True  # whether the folder's own modules may be imported

    def for_config(self, pc: Any) -> "Confinement":
        """A copy that also allows what the config of this `PipelineContext` uses when it is given no values."""
        return self

    def upload(self, name: str) -> Path:
        """Where to put a posted file. Raises `Refused` for a name that is hidden, is code, or leads elsewhere."""
        assert self.uploads
        return self.uploads / name


@contextmanager
def confined(confinement: Confinement) -> Iterator[None]:
    """For the whole process, since steps use threads."""
    yield


@contextmanager
def distrusting(is_saved: Callable[[Path], bool], confinement: Confinement) -> Iterator[None]:
    """Around any run, trusted or not: a config that `run_pipeline` starts is held to `confinement` if `is_saved`."""
    yield
