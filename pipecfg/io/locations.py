"""What a step reads or writes: a file, a folder, a glob, a URL or a database table."""

import os
import re
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from pipecfg.errors import UsageError
from pipecfg.security.confinement import guard

Kind = Literal["path", "database", "config"]

# A password may hold any character, so the last @ before the path ends it. A bare ? may be a glob's.
URL = re.compile(
    r"(?P<scheme>[a-zA-Z][a-zA-Z0-9+.-]+)://(?P<user>[^/?]*@|[^/:@?]*:(?![0-9]*/)[^@]*@)?"
    r"(?P<place>.*?)(?P<query>[?#][^/]*=.*|(?<=[^/*])\?[^/.?*]{8,})?",
    re.DOTALL,
)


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


@dataclass(frozen=True)
class Access:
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
        return re.split("[?;]", public_url(self.text))[0].removeprefix("sqlite:///")

    @cached_property
    def identity(self) -> str:
        """The same text for each way to spell one file, URL or database."""
        if not self.known and self.text.startswith("*"):
            return self.text
        if self.is_local:
            return _real(self.path)
        if self.kind != "database":
            return public_url(self.text).rstrip("/")
        scheme, _, rest = re.split("[?;]", public_url(self.text.strip()))[0].partition("://")
        if scheme.startswith("sqlite"):
            return _real(self.folder / os.path.expanduser(rest[1:]))
        return f"database:{rest.partition('/')[2]}"  # without the host, since one server has many names

    def overlaps(self, other: "Location") -> bool:
        """Return whether the two may have a file or a table in common."""
        if (self.kind == "database") != (other.kind == "database"):
            return self.known and other.known and self.identity == other.identity  # a SQLite file
        if self.kind == "database" and not (self._may_use(other.table) and other._may_use(self.table)):
            return False
        return self._covers(other) or other._covers(self)

    def _may_use(self, table: str | None) -> bool:
        if table is None:
            return True
        name = table.rpartition(".")[2].casefold()
        if self.table is not None:
            return self.table.rpartition(".")[2].casefold() == name
        return self.query is None or re.search(rf"(?<!\w){re.escape(name)}(?!\w)", self.query.casefold()) is not None

    def _covers(self, other: "Location") -> bool:
        """Return whether the other is this one, is inside it, or may match it as a glob."""
        ours, theirs = self.identity, other.identity
        if f"{theirs}/".startswith(f"{ours}/"):
            return True
        if not (wildcard := _WILDCARD.search(ours)):
            return False
        if _WILDCARD.search(theirs):  # two globs can meet only if they start and end alike
            end, their_end = (re.split(r"[*?\]]", each)[-1] for each in (ours, theirs))
            ends_alike = end.endswith(their_end) or their_end.endswith(end) or "." not in end or "." not in their_end
            return theirs.startswith(ours[: wildcard.start()]) and ends_alike
        pattern = ours.replace("**/", "*")
        if fnmatchcase(theirs, pattern) or fnmatchcase(theirs, f"{pattern}/*"):
            return True
        # A folder that matches the glob's first parts may come to hold a file that matches the rest.
        return fnmatchcase(theirs, "/".join(ours.split("/")[: theirs.count("/") + 1])) and not Path(theirs).suffix


_WILDCARD = re.compile(r"[*?\[]")


def _is_file_url(text: str) -> bool:
    return text.lower().startswith("file://")


def _real(path: Path) -> str:
    return str(path) if "\0" in str(path) else os.path.realpath(path)
