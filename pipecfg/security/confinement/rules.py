"""The guard of a confined run, its rules for URLs and SQLite, and the grants that an operator's config keeps."""

import os
import re
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass, replace
from datetime import date, time, timedelta
from hashlib import sha256
from importlib.machinery import PathFinder
from importlib.util import find_spec
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from toolz import dissoc

from pipecfg.errors import PipelineError, Refused
from pipecfg.security.confinement.base import Confinement, Grant, Guard, T, use_guard
from pipecfg.security.confinement.paths import CODE, HIDDEN, MAX_PATH, OUTSIDE, PathPolicy, name_refusal, real_path

_URL = re.compile(r"\s*([\w+.-]+::)*[a-zA-Z][\w+.-]+://")
_SEPARATOR = re.compile(r"/+|~+")
_PATH_PARAMETER = re.compile(r"path|file|dir|folder|root|base|top|location|source|src|target|dest", re.IGNORECASE)
_PLAIN_TYPES = (str, bytes, Number, date, time, timedelta, list, tuple, set, range, Mapping, type(None))
_NOT_ALLOWED = "the server's operator has not allowed it"
_FILE_DATABASES = {"sqlite": "SQLite", "duckdb": "DuckDB"}
_DEFAULT_PORTS = {"http": 80, "https": 443}
_ALLOWED_PRAGMAS = {
    *("table_info", "table_xinfo", "table_list", "index_info", "index_xinfo", "index_list", "foreign_key_list"),
    *("database_list", "query_only", "read_uncommitted", "foreign_keys", "busy_timeout", "user_version"),
    *("defer_foreign_keys", "foreign_key_check"),
}
_DENIED_FUNCTIONS = {"load_extension", "fts3_tokenizer", "readfile", "writefile", "edit"}


class ConfinedGuard(Guard):
    """Refuses whatever the confinement does not allow or grant."""

    confines = True

    def __init__(self, confinement: Confinement) -> None:
        self.confinement, self.paths, self.granted = confinement, PathPolicy(confinement), set(confinement.granted)

    def refuse(self, kind: str, used: object, message: str) -> None:
        """Raise `Refused`, unless this use has been granted."""
        if (kind, str(used)) not in self.granted and not (kind in ("path", "read", "write") and self._is_scratch(used)):
            raise Refused(message)

    def _is_scratch(self, path: Any) -> bool:
        return "\0" not in str(path) and any(("scratch", str(top)) in self.granted for top in real_path(path).parents)

    def path(self, path: str | Path, folder: Path) -> Path:
        if self.paths.uploads and self.paths.is_upload(path):
            return self.paths.uploads
        if reason := OUTSIDE if str(path).startswith("~") else self.paths.use_refusal(folder / path):
            self.refuse("path", real_path(folder) / path, f"'{path}' {reason}")
        return folder

    def read(self, location: str, folder: Path) -> Path:
        folder = self.path(Path(location), folder)
        if reason := self.paths.read_refusal(Path(location), folder):
            self.refuse("read", real_path(folder) / location, f"'{location}' {reason}")
        return folder

    def write(self, target: Path) -> None:
        if reason := self.paths.write_refusal(target):
            resolved = target if "\0" in str(target) else real_path(target)
            granted = (parent for parent in resolved.parents if ("write", str(parent)) in self.granted)
            if reason != OUTSIDE or all(name_refusal(resolved.relative_to(parent).parts) for parent in granted):
                self.refuse("write", resolved, f"'{target.name}' {reason}")

    def may_reveal(self, path: Path) -> bool:
        return not self.paths.use_refusal(path)

    def url(self, url: str) -> None:
        address = parse_address(url)
        prefixes = [*self.confinement.urls, *(used for kind, used in list(self.granted) if kind == "origin")]
        if not (address and any(map(address.is_under, filter(None, map(parse_address, prefixes))))):
            scheme, _, rest = url.partition("://")
            shown = re.split("[?#]", rest.rpartition("@")[2])[0]
            self.refuse("url", url, f"{scheme}://{shown} cannot be used: {_NOT_ALLOWED}")

    def storage(self, options: Mapping[str, object]) -> None:
        self.refuse("storage", sha256(ascii(options).encode()).hexdigest(), f"'storage' cannot be used: {_NOT_ALLOWED}")

    def database(self, url: str, folder: Path) -> Path:
        from sqlalchemy import make_url
        from sqlalchemy.exc import ArgumentError

        def identity(text: str, start: Path) -> tuple[Any, str]:
            address = whole = make_url(text.strip())
            if address.get_backend_name() in _FILE_DATABASES and address.database:
                whole = address.set(database=os.path.join(real_path(start), address.database))
            return address, whole.render_as_string(hide_password=False)

        try:
            address, used = identity(url, folder)
        except (ArgumentError, ValueError):
            raise Refused("'database' must be a URL, such as sqlite:///shop.db") from None
        if used in (identity(allowed, self.paths.root)[1] for allowed in self.confinement.databases):
            return folder
        name = address.database or ":memory:"
        if not (kind := _FILE_DATABASES.get(address.get_backend_name())):
            self.refuse("database", used, f"this {address.get_backend_name()} database cannot be used: {_NOT_ALLOWED}")
        elif address.query.keys() - {"timeout"} or name.startswith("file:"):
            self.refuse("database", used, f"over HTTP, a {kind} URL is a plain file name, with no option but timeout")
        elif self.paths.uploads and self.paths.is_upload(name):
            return self.paths.uploads
        elif not name.startswith("~") and self._is_scratch(folder / name):
            return folder
        elif reason := OUTSIDE if name.startswith("~") else self.paths.write_refusal(folder / name):
            self.refuse("database", used, f"the database '{name}' {reason}")
        return folder

    def engine(self, engine: T) -> T:
        if engine.dialect.name == "sqlite":  # type: ignore[attr-defined]
            restrict_sqlite(engine)
        return engine

    def scratch(self, folder: Path) -> None:
        self.granted.add(("scratch", str(real_path(folder))))

    def variable(self, name: str) -> None:
        if name not in self.confinement.variables:
            self.refuse("variable", name, f"the environment variable {name} cannot be read: {_NOT_ALLOWED}")

    def module(self, name: str, folder: Path) -> None:
        if not self.confinement.code:
            self.refuse("module", real_path(folder) / name, f"'{name}' cannot be imported: {_NOT_ALLOWED}")
        elif not all(location and self._is_served_code(folder / location) for location in _module_locations(name)):
            self.refuse("module", real_path(folder) / name, f"'{name}' is not one of the served folder's own modules")

    def imports_from(self, root: Path) -> bool:
        return ("imports", str(root)) in self.granted or (self.confinement.code and self._is_served_code(root))

    def _is_served_code(self, path: Path) -> bool:
        """Return whether the path is inside the folder, is neither uploaded nor installed, and is no file that a step
        could have written.
        """
        if self.paths.use_refusal(path):
            return False
        resolved, uploads = real_path(path), self.paths.uploads
        if (uploads and resolved.is_relative_to(uploads)) or {"site-packages", "dist-packages"} & set(resolved.parts):
            return False
        return not os.path.isfile(resolved) or name_refusal([resolved.name]) == CODE

    def plugin(self, name: str) -> None:
        self.refuse("plugin", name, f"'{name}' comes from an installed package, not from the served folder")

    def attribute(self, owner: object, name: str, value: object) -> None:
        """Allow only plain values, since a method of a path or of a database engine could do anything."""
        is_property = name == "get" and type(owner).__module__ == "pipecfg.strategies.basics"
        is_record = is_dataclass(value) and not callable(value)
        if not (isinstance(owner, _PLAIN_TYPES) or isinstance(value, _PLAIN_TYPES) or is_property or is_record):
            self.refuse("objects", "", f"over HTTP, a ${{…}} takes only plain values from an object, not '{name}'")

    def argument(self, name: str, value: object, folder: Path, *, handed_on: bool) -> None:
        for text in _strings_in(value, deep=not handed_on):
            if _PATH_PARAMETER.search(name) or not _SEPARATOR.fullmatch(text):
                self._check_function_text(text, folder)

    def _check_function_text(self, text: str, folder: Path) -> None:
        """Check text that is passed to a user's function, which may both read and write what it names."""
        if _URL.match(text):
            is_database = re.match(r"(sqlite|duckdb|postgres|mysql|mariadb|mssql|oracle)[\w+]*://", text)
            self.database(text, folder) if is_database else self.url(text)
            return
        requested = Path(text if len(text) <= MAX_PATH else os.path.normpath(text))
        if "\0" in text or len(str(requested)) > MAX_PATH or self.paths.is_upload(requested):
            return
        # `open` starts at the working directory.
        starts = [folder, *[Path.cwd()] * (self.may_reveal(Path.cwd()) or os.path.lexists(text))]
        for path in (start / requested for start in starts):
            reason = OUTSIDE if re.match(r"~[\w.-]*(/|$)|file:/", text) else self.paths.write_refusal(path)
            is_a_word = reason == HIDDEN and "/" not in text and not os.path.lexists(path)  # such as .csv
            if reason and (not is_a_word or name_refusal([f"_{text}"])):
                self.refuse("text", real_path(folder) / text, f"'{text[:200]}' {reason}")


def _strings_in(value: object, *, deep: bool) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings_in(item, deep=deep)
    elif deep and isinstance(value, Mapping):
        yield from _strings_in(list(value.items()), deep=deep)


def _module_locations(name: str) -> Iterator[str | None]:
    """Yield the files and folders that an import would use, without importing.

    Yield None for a module that has no file.
    """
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


class Address(NamedTuple):
    origin: str
    segments: list[str]

    def is_under(self, prefix: "Address") -> bool:
        return self.origin == prefix.origin and self.segments[: len(prefix.segments)] == prefix.segments


def parse_address(url: str) -> Address | None:
    """Split a URL into its origin and path. Return None if it is chained, holds `..`, or is ambiguous.

    >>> parse_address("HTTPS://ann@Example.org/a/b/?c"), parse_address("https://example.org/a/%2e%2e/b")
    (Address(origin='https://example.org:443', segments=['a', 'b']), None)
    """
    is_web = url.partition(":")[0].lower() in _DEFAULT_PORTS
    try:
        parts = urlsplit(url if is_web else url.replace("?", "%3F").replace("#", "%23"))  # elsewhere, part of the path
        host = (
            f"{parts.hostname}:{_DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port}" if is_web else None
        )
    except (ValueError, KeyError):
        return None
    has_parent_segment = any(
        segment.partition(";")[0].strip() == ".." for segment in re.split(r"[/\\]", unquote(unquote(parts.path)))
    )
    is_chained = "::" in (parts.path if is_web else url)
    if has_parent_segment or is_chained or not url.isprintable() or re.search(r"[\\ ]", parts.netloc):
        return None
    segments = [unquote(segment) for segment in parts.path.rstrip("/").split("/")[1:]]
    return Address(f"{parts.scheme}://{host or parts.netloc}", segments)


def restrict_sqlite(engine: Any) -> None:
    from sqlalchemy import event

    event.listen(engine, "connect", lambda connection, record: connection.set_authorizer(_authorize))
    event.listen(engine, "handle_error", _raise_refused)


def _authorize(action: int, first: str | None, second: str | None, *where: str | None) -> int:
    denied = (
        action == sqlite3.SQLITE_ATTACH  # VACUUM INTO attaches too
        or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() not in _ALLOWED_PRAGMAS)
        or (action == sqlite3.SQLITE_FUNCTION and str(second).lower() in _DENIED_FUNCTIONS)
    )
    return sqlite3.SQLITE_DENY if denied else sqlite3.SQLITE_OK


def _raise_refused(context: Any) -> None:
    if re.match("not authorized|authorization denied", str(context.original_exception)):
        raise Refused("over HTTP, SQLite may not ATTACH, VACUUM, load an extension or use that pragma")


class _RecordingGuard(ConfinedGuard):
    """Grants each use that `ConfinedGuard` would refuse."""

    def refuse(self, kind: str, used: object, message: str) -> None:
        self.granted.add((kind, str(used)))
        if kind == "url":
            self.granted.update(_origin_grant(str(used)))

    def imports_from(self, root: Path) -> bool:
        self.granted.add(("imports", str(root)))
        return True


def with_grants(confinement: Confinement, pc: Any) -> Confinement:
    """Return a copy that also allows what the config of this `PipelineContext` uses when it gets no values.

    The config is checked as a trusted one, so call this within `confine_saved_configs`.
    """
    config, recorder = pc.config, _RecordingGuard(replace(confinement, uploads=None))
    jobs = tuple(map(_without_when, config.jobs))
    with use_guard(recorder):
        probe = type(pc)(replace(config, jobs=jobs, finally_=config.finally_ and _without_when(config.finally_)))
        with suppress(PipelineError):  # the run reports its faults
            probe.outline()
        # The start of a URL whose rest only the run can tell.
        templates = [template for job in jobs for step in job.steps for template in step.placeholders()]
        starts = [re.sub("[^/]*$", "", template.pieces[0]) for template in templates if hasattr(template, "pieces")]
        for name in config.environment:
            with suppress(PipelineError):
                starts.append(probe.environment[name])
    origins = (grant for start in starts if isinstance(start, str) for grant in _origin_grant(start))
    text = "\n".join(line for document in (config.document, *config.included.values()) for line in document.lines)
    names = re.findall(r"""\b(?:getenv|secret)\(\s*\\?['"]+(\w+)\\?['"]+\s*[,)]""", text)
    granted = {*recorder.granted, *origins, *(("variable", name) for name in names), ("objects", "")}
    return replace(confinement, granted=frozenset(granted))


def _without_when(step: Any) -> Any:
    """Return the step or job without `when`, since a value from HTTP may switch it on."""
    inner = {"steps": tuple(map(_without_when, step.steps))} if hasattr(step, "steps") else {}
    return replace(step, options=dissoc(step.options, "when"), **inner)


def _origin_grant(url: str) -> Iterator[Grant]:
    """Yield the grant of a URL's origin. A file:// URL has none, since it would be the whole disk."""
    if re.match(r"(?!file:|local:)\w+://[^/]", url, re.IGNORECASE) and (address := parse_address(url)):
        yield "origin", address.origin
