"""Which files a run changes as it goes, since those cannot be judged by what is on the disk now."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from pipecfg.bind.scope import Unknown
from pipecfg.bind.signature import Strategy
from pipecfg.bind.tracebacks import is_user_file
from pipecfg.check.outline import JobOutline
from pipecfg.protocols import StepContext


class Files:
    def __init__(self) -> None:
        self._written: list[tuple[Path | None, str]] = []  # with the job that writes it; None may be any file
        self._code: list[tuple[Strategy, Mapping[str, object], str]] = []  # the user's steps, not yet searched
        self._texts: dict[str, set[str]] = {}  # in those that are, with their jobs
        self.host: str | None = None  # the job that runs the config being checked as one of its steps
        self.anything_may_appear = False  # a user's function can make any file

    @contextmanager
    def on_behalf_of(self, job: str) -> Iterator["Files"]:
        host, self.host = self.host, self.host or job
        try:
            yield self
        finally:
            self.host = host

    def visit(self, strategy: Strategy, arguments: Mapping[str, object], step: StepContext, job: JobOutline) -> bool:
        """Note what a step writes. Says whether what it reads is already as the run will find it."""
        if not strategy.standard:
            self._code.append((strategy, arguments, self.host or step.job))
            self.anything_may_appear = True
        if (target := arguments.get(strategy.traits.writes or "")) is not None:
            self._written.append(
                (None if isinstance(target, Unknown) else _real(step.path(str(target))), self.host or step.job)
            )
        location = arguments.get(strategy.traits.reads or "")
        if not isinstance(location, str):
            return True
        if "://" in location and not location.startswith("file://"):
            return False  # checking downloads nothing
        path = _real(step.path(location))
        writers = {name for written, name in self._written if written is None or overlap(written, path)}
        while self._code:
            code, given, name = self._code.pop()
            for text in _texts_in(code, given):
                self._texts.setdefault(text, set()).add(name)
        writers = writers.union(*(jobs for text, jobs in self._texts.items() if _mentions(text, location)))
        job.follows |= writers
        return not writers


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def overlap(written: Path, read: Path) -> bool:
    if written.is_relative_to(read) or read.is_relative_to(written):
        return True
    return any(fnmatch(str(each), str(read).replace("**/", "*")) for each in (written, *written.parents))


def _mentions(text: str, location: str) -> bool:
    """Whether the text names the file, or is a piece from which its path may be made."""
    *folders, name = location.split("/")
    is_piece = text in folders or (text in location and bool({".", "/"} & set(text)))
    return len(text) > 2 and (is_piece or name in text or fnmatch(text.rpartition("/")[2], name))


def _texts_in(strategy: Strategy, arguments: Mapping[str, object]) -> set[str]:
    """In a user's step: its arguments, its code, and the constants and functions of the user's that the code uses."""
    texts, seen = set(), set()
    waiting = [*arguments.values(), inspect.unwrap(strategy.function)]
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, str | Path):
            texts.add(str(each))
        elif isinstance(each, FunctionType) and is_user_file(each.__code__.co_filename):
            waiting += *(each.__defaults__ or ()), *(each.__kwdefaults__ or {}).values()
            waiting += _used_by(each.__code__, each.__globals__)
        elif isinstance(each, list | tuple) and len(each) < 1000:
            waiting += each
    return texts


def _used_by(code: CodeType, names: Mapping[str, object]) -> Iterator[object]:
    for constant in code.co_consts:
        yield from _used_by(constant, names) if isinstance(constant, CodeType) else [constant]
    for value in map(names.get, code.co_names):
        yield from map(vars(value).get, code.co_names) if isinstance(value, ModuleType) else [value]
