"""Keeps a config that arrived over HTTP inside the served folder.

Whatever uses a path, a URL, a database, a module or a variable asks `guard()` first. Outside `confined` that is a
`Guard`, which allows everything; the rules are in this package's modules, which are loaded only inside.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

Grant = tuple[str, str]  # a kind of use, and what is used
Entry = TypeVar("Entry")


@dataclass(frozen=True)
class Confinement:
    folder: Path
    uploads: Path | None = None  # a relative path that names a file there reads that file
    variables: frozenset[str] = frozenset()  # for `getenv` and `secret`
    urls: tuple[str, ...] = ()  # prefixes
    databases: tuple[str, ...] = ()
    code: bool = True  # whether the folder's own modules may be imported
    granted: frozenset[Grant] = frozenset()  # see `for_config`

    def for_config(self, pc: Any) -> "Confinement":
        """A copy that also allows what the config of this `PipelineContext` uses when it is given no values.

        The config is checked as a trusted one, so call this within `distrusting`.
        """
        from pipecfg.security.confinement.granting import with_grants

        return with_grants(self, pc)

    def upload(self, name: str) -> Path:
        """Where to put a posted file. Raises `Refused` for a name that is hidden, is code, or leads elsewhere."""
        from pipecfg.security.confinement.paths import check_upload

        assert self.uploads
        check_upload(name)
        return self.uploads / name


class Guard:
    """Each method raises `Refused` if the use is not allowed. A relative path starts at `folder`."""

    confines = False

    def path(self, typed: str | Path, folder: Path) -> Path:
        """One path, for any use. Gives the folder at which it starts, which differs for an upload."""
        return folder

    def read(self, location: str, folder: Path) -> Path:
        """As `path`, with every file that a folder or a glob leads to."""
        return folder

    def write(self, target: Path) -> None:
        """A file or a folder that is about to be made or replaced."""

    def shows(self, path: Path) -> bool:
        """Whether a suggestion may name it."""
        return True

    def url(self, url: str) -> None: ...

    def database(self, url: str, folder: Path) -> Path:
        """Gives the folder at which a SQLite file's name starts."""
        return folder

    def engine(self, engine: Entry) -> Entry:
        """A SQLAlchemy engine whose statements reach no other file."""
        return engine

    def variable(self, name: str) -> None: ...

    def module(self, name: str, folder: Path) -> None:
        """An entry of `strategies`."""

    def imports_from(self, root: Path) -> bool:
        return True

    def plugin(self, name: str) -> None:
        """A strategy of an installed package."""

    def attribute(self, owner: object, name: str, value: object) -> None:
        """In a `${}`."""

    def argument(self, strategy: Any, name: str, value: object, folder: Path, *, handed_on: bool) -> None:
        """Before its step starts, so that checking finds the refusal. `handed_on` is for the previous output."""

    def scratch(self, folder: Path) -> None:
        """Allow the databases in a temporary folder of pipecfg's own."""


_guards = [Guard()]
_distrusted: list[tuple[Callable[[Path], bool], Confinement]] = []


def guard() -> Guard:
    return _guards[-1]


def confined(confinement: Confinement) -> AbstractContextManager[None]:
    """For the whole process, since steps use threads."""
    from pipecfg.security.confinement.rules import Rules

    return guarded_by(Rules(confinement))


def guarded_by(rules: Guard) -> AbstractContextManager[None]:
    return _among(_guards, rules)


def distrusting(is_saved: Callable[[Path], bool], confinement: Confinement) -> AbstractContextManager[None]:
    """Around any run, trusted or not: a config that `run_pipeline` starts is held to `confinement` if `is_saved`."""
    return _among(_distrusted, (is_saved, confinement))


def nested(config: Path) -> AbstractContextManager[None]:
    """Around a config that another one loads, checks and runs."""
    for is_saved, confinement in _distrusted:
        from pipecfg.security.confinement.paths import Bounds

        if is_saved(config) or not Bounds(confinement).against_writing(config.resolve()):  # a step may have written it
            return confined(confinement)
    return nullcontext()


@contextmanager
def _among(entries: list[Entry], entry: Entry) -> Iterator[None]:
    """Each block takes its own entry away, so one thread's leaving frees no other."""
    entries.append(entry)
    try:
        yield
    finally:
        entries.remove(entry)
