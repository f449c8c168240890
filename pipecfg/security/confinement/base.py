"""What a confined run may use, and the guard that is asked about each use."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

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
    granted: frozenset[Grant] = frozenset()  # see `grants.with_grants`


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
        """Check a database URL. Return the folder at which a SQLite file's name starts."""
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
        """Allow the databases in a temporary folder of pipecfg's own."""


_guards = [Guard()]


def guard() -> Guard:
    """Return the guard that is in force."""
    return _guards[-1]


def use_guard(new_guard: Guard) -> AbstractContextManager[None]:
    """Put a guard in force within the block."""
    return pushed(_guards, new_guard)


@contextmanager
def pushed(entries: list[T], entry: T) -> Iterator[None]:
    """Add an entry for the block. Each block removes its own, so a thread that leaves unconfines no other."""
    entries.append(entry)
    try:
        yield
    finally:
        entries.remove(entry)
