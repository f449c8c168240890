"""What a step reads or writes: a file, a folder, a glob, a URL or a database table; and the stamp of a file."""

import os
import re
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import unquote

from pipecfg.errors import UsageError
from pipecfg.protocols import current_step
from pipecfg.security.confinement import guard

Kind = Literal["path", "database", "config"]
SOME_VALUE = "pipecfg_value"  # stands for each `${}` in a location's query

# A password may hold any character, so the last @ before the path ends it. A bare ? may be a glob's.
URL = re.compile(
    r"(?P<scheme>[a-zA-Z][a-zA-Z0-9+.-]+)://(?P<user>[^/?]*@|[^/:@?]*:(?![0-9]*/)[^@]*@)?"
    r"(?P<place>.*?)(?P<query>[?#][^/]*=.*|(?<=[^/*])\?[^/.?*]{8,})?",
    re.DOTALL,
)
_WILDCARD = re.compile(r"[*?\[]")
_LOOPBACK = re.compile(r"^(localhost|127\.0\.0\.1|\[::1\])")
_DEFAULT_PORT = re.compile(r":(5432|3306|1433)$")
Call = TypeVar("Call")
Output = TypeVar("Output")
Value = TypeVar("Value")


def is_url(text: str) -> bool:
    return bool(URL.fullmatch(text))


def is_web(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def public_url(text: str) -> str:
    """Return a URL without its user, password and query. Any other text is returned as it is.

    >>> public_url("https://ann:p@ss@example.org/a.csv?sig=abc"), public_url("s3://data/day-?.csv"), public_url("a?b=c")
    ('https://example.org/a.csv', 's3://data/day-?.csv', 'a?b=c')
    """
    if not (parts := URL.fullmatch(text)):
        return text
    place = re.split("[?#]", parts["place"])[0] if is_web(text) else parts["place"]
    return f"{parts['scheme']}://{place}"


class FileStamp(NamedTuple):
    """What the file system tells of a local file. Any change to the file gives it another stamp.

    Marks hold a digest of these fields, in this order.
    """

    size: int
    modified: int  # in nanoseconds
    changed: int  # in nanoseconds; a program can set `modified` back, but not this
    device: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileStamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_dev, status.st_ino)

    @property
    def of_content(self) -> tuple[int, int, int]:
        """The part that stays the same when the file is only linked, renamed or given other permissions."""
        return self.size, self.modified, self.inode


class Access(NamedTuple):
    """In `Annotated[Location, …]`: how a strategy uses the location that this parameter names.

    For a database, `table` and `query` are the parameters that say which part of it is used.
    """

    writes: bool
    kind: Kind = "path"
    table: str | None = None
    query: str | None = None


@dataclass(frozen=True)
class Location:
    text: str = field(repr=False)  # as the step has it, perhaps with a password
    folder: Path  # where a relative path starts
    writes: bool = False
    kind: Kind = "path"
    table: str | None = None
    query: str | None = None
    known: bool = True  # if not, only the run can tell, and `text` has a * for each unknown part
    argument: str = field(default="", compare=False)  # the one that names it
    resource: object = field(default=None, compare=False)  # the one that stands for the database
    default_schema: str = ""  # of the database, if it is known

    def authorized(self) -> "Location":
        """Return the location as the run may use it. Raises `Refused` if a confined run may not."""
        if self.kind == "database":
            return replace(self, folder=guard().database(self.text, self.folder))
        if "://" in self.text and not (self.writes and _is_file_url(self.text)):
            guard().url(self.text)
        elif not self.writes:
            return replace(self, folder=guard().read(self.text, self.folder))
        else:
            guard().path(self.local_text, self.folder)
            guard().write(self.path)
        return self

    @property
    def is_local(self) -> bool:
        """Whether it is a file, a folder or a glob on this machine."""
        return self.kind != "database" and (_is_file_url(self.text) or not is_url(self.text))

    @property
    def local_text(self) -> str:
        """The text, with a file:// URL as a path."""
        return unquote(self.text[len("file://") :].removeprefix("localhost")) if _is_file_url(self.text) else self.text

    @property
    def path(self) -> Path:
        if not self.is_local:
            raise UsageError(f"this step takes a local path, not {self}")
        return self.folder / os.path.expanduser(self.local_text)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        """Return its name for people, which holds no password."""
        if self.kind != "database":
            return public_url(self.text)
        return f"{self.table or 'a query'} in {self.database}"

    @property
    def database(self) -> str:
        """The database's name for people."""
        return re.sub("^(sqlite|duckdb):///", "", re.split("[?;]", public_url(self.text))[0])

    @cached_property
    def identity(self) -> str:
        """The same text for each way to spell one file, URL or database."""
        if not self.known and (self.text.startswith("*") or self.kind == "database"):
            return self.text if self.kind != "database" else "*"
        if self.is_local:
            return _real(self.path)
        if self.kind != "database":
            return re.sub("^s3a:", "s3:", public_url(self.text)).rstrip("/")
        scheme, _, rest = re.split("[?;]", public_url(self.text.strip()))[0].partition("://")
        if scheme.startswith(("sqlite", "duckdb")):
            return _real(self.folder / os.path.expanduser(rest[1:]))
        server, _, name = rest.partition("/")
        return f"database:{_DEFAULT_PORT.sub('', _LOOPBACK.sub('', server.lower()))}/{name}"

    def takes_in(self, other: "Location") -> bool:
        """Return whether reading this folder or glob would read the other too."""
        if not self.known or self.kind != "path" or self.identity == other.identity:
            return False
        if self._glob is None or "**" in self.text:
            return self._covers(other)
        return PurePosixPath(other.identity).match(self.identity)

    def overlaps(self, other: "Location") -> bool:
        """Return whether the two may have a file or a table in common."""
        if (self.kind == "database") != (other.kind == "database"):
            return self.known and other.known and self.identity == other.identity  # a database's file
        is_one_server = self.table and other.table and self._mysql[0] and self._mysql[0] == other._mysql[0]
        if not (is_one_server or self._covers(other) or other._covers(self)):
            return False
        if self.kind != "database" or self.table is None or other.table is None:
            return True
        return all(map(may_be_equal, self.schema_and_name, other.schema_and_name))

    @property
    def schema_and_name(self) -> tuple[str, str]:
        """Its table's, in lower case. A * stands for any text."""
        schema, _, name = str(self.table).casefold().rpartition(".")
        return schema or (self.default_schema or self._mysql[1]).casefold() or "*", name

    @cached_property
    def _mysql(self) -> tuple[str, str]:
        """The server and the database, if it is MySQL's, where any other database can be used as a schema."""
        server, _, name = self.identity.rpartition("/")
        return (server, name) if self.known and self.text.strip().startswith(("mysql", "mariadb")) else ("", "")

    def at(self, table: str) -> "Location":
        """Return a table of the same database, named without the default schema."""
        schema, _, name = table.partition(".")
        return replace(self, table=name if name and schema.casefold() == self.default_schema.casefold() else table)

    @cached_property
    def _glob(self) -> tuple[str, str] | None:
        """The identity as its fixed start and the pattern after that, if the text has a wildcard."""
        if self.kind == "database":
            return None if self.known else ("", "*")
        text = self.local_text if self.is_local else public_url(self.text)
        if not (wildcard := _WILDCARD.search(text)):
            return None
        pattern = text[wildcard.start() :].rstrip("/")
        return (self.identity.removesuffix(pattern), pattern) if self.identity.endswith(pattern) else ("", "*")

    def _covers(self, other: "Location") -> bool:
        """Return whether the other is this one, is inside it, or may match it as a glob."""
        theirs = other.identity
        if f"{theirs}/".startswith(f"{self.identity}/"):
            return True
        if self._glob is None or not theirs.startswith(self._glob[0]):
            return False
        start, pattern = self._glob
        if other._glob:  # two globs can meet only if they also end alike
            ours, theirs = (re.split(r"[*?\]]", glob)[-1] for glob in (pattern, other._glob[1]))
            return ours.endswith(theirs) or theirs.endswith(ours) or "." not in ours or "." not in theirs
        rest, loose = theirs.removeprefix(start), pattern.replace("**/", "*")
        if fnmatchcase(rest, loose) or fnmatchcase(rest, f"{loose}/*"):
            return True
        # A folder that matches the glob's first parts may come to hold a file that matches the others.
        parts = pattern.split("/")
        is_above = len(parts) > rest.count("/") + 1 and fnmatchcase(rest, "/".join(parts[: rest.count("/") + 1]))
        return is_above and not os.path.isfile(theirs)


def may_be_equal(one: str, other: str) -> bool:
    """Return whether two names may be the same. In each, a * stands for any text."""
    if "*" in one:
        return "*" in other or fnmatchcase(other, one)
    return fnmatchcase(one, other) if "*" in other else one == other


def _is_file_url(text: str) -> bool:
    return text.lower().startswith("file://")


def _real(path: Path) -> str:
    return str(path) if "\0" in str(path) else os.path.realpath(path)


# For each loop around the current step: which item has replaced each place, and the current item.
_loops: ContextVar[tuple[tuple[dict[Hashable, Any], object], ...]] = ContextVar("loops", default=())


def as_loop(action: Callable[[Call], Output]) -> Callable[[Call], Output]:
    """Return the action as the body of a loop, so that each call of it is one item."""
    outer = _loops.get()
    replaced: dict[Hashable, Any] = {}

    def run_item(call: Call) -> Output:
        token = _loops.set((*outer, (replaced, object())))
        try:
            return action(call)
        finally:
            _loops.reset(token)

    return run_item


class LoopItem:
    """The item whose step is running now. A write keeps it, since its rows may be computed after the loop."""

    def __init__(self) -> None:
        step = current_step.get()
        self._loops = () if step and step.checking else _loops.get()  # the checker also visits what `when` skips

    @property
    def is_in_loop(self) -> bool:
        return bool(self._loops)

    def claim(self, place: Hashable, label: str, advice: str = "put the item in its name") -> None:
        """Record that the item replaces a place. Raise if another item has."""
        for replaced, item in self._loops:
            if replaced.setdefault(place, item) is not item:
                raise UsageError(f"two items of the loop would replace {label}, and only the last be kept; {advice}")

    def share(self, place: Hashable, value: Value) -> list[Value]:
        """Record a value for a place, and return those that other items have recorded for it."""
        others: list[Value] = []
        for replaced, item in self._loops:
            shared = replaced.setdefault(("shared", place), [])
            shared.append((item, value))
            others += (theirs for owner, theirs in shared if owner is not item)
        return others
