"""Which files a run changes as it goes, since those cannot be judged by what is on the disk now."""

import inspect
import os
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path

from pipecfg.check.outline import JobOutline
from pipecfg.protocols import StepContext
from pipecfg.run.scope import UNKNOWN
from pipecfg.run.strategy import Strategy


class Files:
    def __init__(self) -> None:
        self._written: list[tuple[Path | None, str]] = []  # with the job that writes it; None may be any file
        self._code: list[tuple[Strategy, Mapping[str, object], str]] = []

    @property
    def anything_may_appear(self) -> bool:
        """A user's function can make any file."""
        return bool(self._code)

    def visit(self, strategy: Strategy, arguments: Mapping[str, object], step: StepContext, job: JobOutline) -> bool:
        """Note what a step writes. Says whether what it reads is already as the run will find it."""
        if not strategy.standard:
            self._code.append((strategy, arguments, step.job))
        if (target := arguments.get(strategy.traits.writes or "")) is not None:
            self._written.append((None if target is UNKNOWN else _real(step.path(str(target))), step.job))
        location = arguments.get(strategy.traits.reads or "")
        if not isinstance(location, str):
            return True
        path = _real(step.path(location))
        writers = {name for written, name in self._written if written is None or _overlap(written, path)}
        writers |= {name for code, given, name in self._code if _mentions(code, given, Path(location).name)}
        job.follows |= writers
        return not writers


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _overlap(written: Path, read: Path) -> bool:
    if written.is_relative_to(read) or read.is_relative_to(written):
        return True
    return any(fnmatch(str(each), str(read).replace("**/", "*")) for each in (written, *written.parents))


def _mentions(strategy: Strategy, arguments: Mapping[str, object], name: str) -> bool:
    """Whether a user's step names the file, in its arguments, its code or a constant of its module."""
    function = inspect.unwrap(strategy.function)
    code = getattr(function, "__code__", None)
    constants = [*code.co_consts, *map(function.__globals__.get, code.co_names)] if code else []
    texts = (*arguments.values(), *constants, *(getattr(function, "__defaults__", None) or ()))
    return any(name in str(text) for text in texts if isinstance(text, str | Path))
