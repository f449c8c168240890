"""The guard of a confined run."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from importlib.machinery import PathFinder
from importlib.util import find_spec
from numbers import Number
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pipecfg.errors import Refused
from pipecfg.security.confinement import Confinement, Entry, Guard
from pipecfg.security.confinement.addresses import address_of, restrict_sqlite
from pipecfg.security.confinement.paths import CODE, HIDDEN, MAX_PATH, OUTSIDE, Bounds, against_names, real

_URL = re.compile(r"\s*([\w+.-]+::)*[a-zA-Z][\w+.-]+://")
_SEPARATOR = re.compile(r"/+|~+")
_PLACE = re.compile(r"path|file|dir|folder|root|base|top|location|source|src|target|dest", re.IGNORECASE)
_DATA = (str, bytes, Number, date, time, timedelta, list, tuple, set, range, Mapping, type(None))
_ASK = "the server's operator has not allowed it"


class Rules(Guard):
    confines = True

    def __init__(self, confinement: Confinement) -> None:
        self.allowed, self.bounds, self.granted = confinement, Bounds(confinement), set(confinement.granted)

    def refuse(self, kind: str, used: object, message: str) -> None:
        if (kind, str(used)) not in self.granted:
            raise Refused(message)

    def path(self, typed: str | Path, folder: Path) -> Path:
        if self.bounds.uploads and self.bounds.is_upload(typed):
            return self.bounds.uploads
        if problem := OUTSIDE if str(typed).startswith("~") else self.bounds.against_using(folder / typed):
            self.refuse("path", real(folder) / typed, f"'{typed}' {problem}")
        return folder

    def read(self, location: str, folder: Path) -> Path:
        folder = self.path(Path(location), folder)
        if problem := self.bounds.against_reading(Path(location), folder):
            self.refuse("read", real(folder) / location, f"'{location}' {problem}")
        return folder

    def write(self, target: Path) -> None:
        if problem := self.bounds.against_writing(target):
            end = target if "\0" in str(target) else real(target)
            granted = (above for above in end.parents if ("write", str(above)) in self.granted)
            if problem != OUTSIDE or all(against_names(end.relative_to(above).parts) for above in granted):
                self.refuse("write", end, f"'{target.name}' {problem}")

    def shows(self, path: Path) -> bool:
        return not self.bounds.against_using(path)

    def url(self, url: str) -> None:
        address = address_of(url)
        prefixes = [*self.allowed.urls, *(used for kind, used in list(self.granted) if kind == "origin")]
        if not (address and any(map(address.is_under, filter(None, map(address_of, prefixes))))):
            scheme, _, rest = url.partition("://")
            shown = re.split("[?#]", rest.rpartition("@")[2])[0]
            self.refuse("url", url, f"{scheme}://{shown} cannot be used: {_ASK}")

    def database(self, url: str, folder: Path) -> Path:
        from sqlalchemy import make_url
        from sqlalchemy.exc import ArgumentError

        def identity(text: str, start: Path) -> tuple[Any, str]:
            address = whole = make_url(text.strip())
            if address.get_backend_name() == "sqlite" and address.database:
                whole = address.set(database=os.path.join(real(start), address.database))
            return address, whole.render_as_string(hide_password=False)

        try:
            address, used = identity(url, folder)
        except (ArgumentError, ValueError):
            raise Refused("'database' must be a URL, such as sqlite:///shop.db") from None
        if used in (identity(each, self.bounds.root)[1] for each in self.allowed.databases):
            return folder
        name = address.database or ":memory:"
        if address.get_backend_name() != "sqlite":
            self.refuse("database", used, f"this {address.get_backend_name()} database cannot be used: {_ASK}")
        elif address.query.keys() - {"timeout"} or name.startswith("file:"):
            self.refuse("database", used, "over HTTP, a SQLite URL is a plain file name, with no option but timeout")
        elif self.bounds.uploads and self.bounds.is_upload(name):
            return self.bounds.uploads
        elif ("scratch", str(Path(name).parent)) in self.granted:
            return folder
        elif problem := OUTSIDE if name.startswith("~") else self.bounds.against_writing(folder / name):
            self.refuse("database", used, f"the database '{name}' {problem}")
        return folder

    def engine(self, engine: Entry) -> Entry:
        if engine.dialect.name == "sqlite":  # type: ignore[attr-defined]
            restrict_sqlite(engine)
        return engine

    def scratch(self, folder: Path) -> None:
        self.granted.add(("scratch", str(folder)))

    def variable(self, name: str) -> None:
        if name not in self.allowed.variables:
            self.refuse("variable", name, f"the environment variable {name} cannot be read: {_ASK}")

    def module(self, name: str, folder: Path) -> None:
        if not self.allowed.code:
            self.refuse("module", real(folder) / name, f"'{name}' cannot be imported: {_ASK}")
        elif not all(place and self._is_own(folder / place) for place in _places_of(name)):
            self.refuse("module", real(folder) / name, f"'{name}' is not one of the served folder's own modules")

    def imports_from(self, root: Path) -> bool:
        return ("imports", str(root)) in self.granted or (self.allowed.code and self._is_own(root))

    def _is_own(self, path: Path) -> bool:
        """Inside, and neither posted nor installed; and if it is a file, one that no step could have written."""
        if self.bounds.against_using(path):
            return False
        end, uploads = real(path), self.bounds.uploads
        if (uploads and end.is_relative_to(uploads)) or {"site-packages", "dist-packages"} & set(end.parts):
            return False
        return not os.path.isfile(end) or against_names([end.name]) == CODE

    def plugin(self, name: str) -> None:
        self.refuse("plugin", name, f"'{name}' comes from an installed package, not from the served folder")

    def attribute(self, owner: object, name: str, value: object) -> None:
        """An object's methods could do anything: those of a path, or of a database's engine."""
        is_property = name == "get" and type(owner).__module__ == "pipecfg.strategies.resources"
        is_record = is_dataclass(value) and not callable(value)
        if not (isinstance(owner, _DATA) or isinstance(value, _DATA) or is_property or is_record):
            self.refuse("objects", "", f"over HTTP, a ${{…}} takes only plain values from an object, not '{name}'")

    def argument(self, strategy: Any, name: str, value: object, folder: Path, *, handed_on: bool) -> None:
        if not strategy.standard:
            for text in _texts(value, deep=not handed_on):
                if _PLACE.search(name) or not _SEPARATOR.fullmatch(text):
                    self._text(text, folder)
        elif isinstance(value, str | Path):
            self._standard(strategy, name, str(value), folder)

    def _standard(self, strategy: Any, name: str, text: str, folder: Path) -> None:
        writes = name == strategy.traits.writes
        if name == "database" or (strategy.name, name) == ("database", "url"):
            self.database(text, folder)
        elif writes and text.lower().startswith("file://"):
            self.write(folder / unquote(text[len("file://") :].removeprefix("localhost")))
        elif name in ("path", "url") and _URL.match(text):
            self.url(text)
        elif writes:
            self.path(text, folder)
            self.write(folder / os.path.expanduser(text))
        elif name == strategy.traits.reads:
            self.read(text, folder)

    def _text(self, text: str, folder: Path) -> None:
        """What a user's function does with it cannot be known, so it must be fit to be read and written."""
        if _URL.match(text):
            is_database = re.match(r"(sqlite|postgres|mysql|mariadb|mssql|oracle)[\w+]*://", text)
            self.database(text, folder) if is_database else self.url(text)
            return
        typed = Path(text if len(text) <= MAX_PATH else os.path.normpath(text))
        if "\0" in text or len(str(typed)) > MAX_PATH or self.bounds.is_upload(typed):
            return
        # `open` starts at the working directory.
        starts = [folder, *[Path.cwd()] * (self.shows(Path.cwd()) or os.path.lexists(text))]
        for path in (start / typed for start in starts):
            problem = OUTSIDE if re.match(r"~[\w.-]*(/|$)|file:/", text) else self.bounds.against_writing(path)
            is_a_word = problem == HIDDEN and "/" not in text and not os.path.lexists(path)  # such as .csv
            if problem and (not is_a_word or against_names([f"_{text}"])):
                self.refuse("text", real(folder) / text, f"'{text[:200]}' {problem}")


def _texts(value: object, *, deep: bool) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, deep=deep)
    elif deep and isinstance(value, Mapping):
        yield from _texts(list(value.items()), deep=deep)


def _places_of(name: str) -> Iterator[str | None]:
    """The files and folders that importing it would use, found without importing. None is for one that has none."""
    if name.endswith(".py"):
        yield name
        return
    top, *inner = name.split(".")
    try:
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name) or not (spec := find_spec(top)):
            raise ValueError(name)
    except ValueError:
        yield None
        return
    while spec:
        folders = list(spec.submodule_search_locations or [])
        yield from folders
        if spec.has_location or not folders:
            yield spec.origin if spec.has_location else None
        spec = PathFinder.find_spec(inner.pop(0), folders) if inner else None
