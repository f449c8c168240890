"""What a confined run may use, and how a thread finds the guard that is asked about each use."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary

Grant = tuple[str, str]  # a kind of use, and what is used
T = TypeVar("T")


@dataclass(frozen=True)
class Confinement:
    """What a confined run may use."""

    folder: Path
    uploads: Path | None = None  # a relative path that names a file there reads that file
    variables: frozenset[str] = frozenset()  # for `getenv` and `secret`
    urls: tuple[str, ...] = ()  # prefixes
    databases: tuple[str, ...] = ()
    code: bool = True  # whether the folder's own modules may be imported
    granted: frozenset[Grant] = frozenset()  # see `rules.with_grants`


class Guard:
    """Decides what a run may use. This base class allows everything.

    In a subclass, each method raises `Refused` if the use is not allowed. A relative path starts at `folder`.
    """

    confines = False

    def path(self, path: str | Path, folder: Path) -> Path:
        """Check one path, for any use. Return the folder at which it starts, which differs for an upload."""
        return folder

    def read(self, location: str, folder: Path) -> Path:
        """Check a location as `path` does, and also every file that a folder or a glob leads to."""
        return folder

    def write(self, target: Path) -> None:
        """Check a file or a folder that is about to be created or replaced."""

    def may_reveal(self, path: Path) -> bool:
        """Return whether a suggestion may name the path."""
        return True

    def url(self, url: str) -> None:
        """Check a URL."""

    def storage(self, options: Mapping[str, object]) -> None:
        """Check a store's options, which can name another server, a local file or the machine's own credentials."""

    def database(self, url: str, folder: Path) -> Path:
        """Check a database URL. Return the folder at which its file's name starts."""
        return folder

    def engine(self, engine: T) -> T:
        """Return the SQLAlchemy engine, restricted so that its statements reach no other file."""
        return engine

    def variable(self, name: str) -> None:
        """Check the name of an environment variable."""

    def module(self, name: str, folder: Path) -> None:
        """Check an entry of `strategies`."""

    def imports_from(self, root: Path) -> bool:
        """Return whether modules may be imported from this folder."""
        return True

    def plugin(self, name: str) -> None:
        """Check a strategy of an installed package."""

    def attribute(self, owner: object, name: str, value: object) -> None:
        """Check an attribute that a `${}` reads."""

    def argument(self, name: str, value: object, folder: Path, *, handed_on: bool) -> None:
        """Check a plain function's argument before its step starts, so that `check` reports a refusal.

        `handed_on` is true if the value is the previous step's output.
        """

    def scratch(self, folder: Path) -> None:
        """Allow the files and databases in a temporary folder of pipecfg's own."""


_ALLOW_ALL = Guard()
_own_guards: ContextVar[tuple[Guard, ...]] = ContextVar("guards", default=())  # of this run, the innermost last
_confining: list[Guard] = []  # of all the runs in the process
_left_behind: "WeakKeyDictionary[threading.Thread, Guard]" = WeakKeyDictionary()


def guard() -> Guard:
    """Return the guard of the run that is asking.

    A thread that a library or a user's function has started does not know its run. It is confined as long as any run
    of the process is, and for good if it began meanwhile.
    """
    if own := _own_guards.get():
        return own[-1]
    if latest := _confining[-1:]:
        return latest[0]
    return _left_behind.get(threading.current_thread(), _ALLOW_ALL) if _left_behind else _ALLOW_ALL


@contextmanager
def use_guard(new_guard: Guard) -> Iterator[None]:
    """Put a guard in force within the block, and on the threads that inherit its context."""
    earlier_threads = set(threading.enumerate())
    with pushed(_confining, new_guard) if new_guard.confines else nullcontext():
        _own_guards.set((*_own_guards.get(), new_guard))
        try:
            yield
        finally:
            others = list(_own_guards.get())
            others.remove(new_guard)
            _own_guards.set(tuple(others))
            for thread in set(threading.enumerate()) - earlier_threads if new_guard.confines else ():
                if not thread.name.startswith("Dummy-"):  # one of Polars' own, which serve every run
                    _left_behind.setdefault(thread, new_guard)


@contextmanager
def pushed(entries: list[T], entry: T) -> Iterator[None]:
    """Add an entry for the block. Each block removes its own, so a thread that leaves unconfines no other."""
    entries.append(entry)
    try:
        yield
    finally:
        entries.remove(entry)
