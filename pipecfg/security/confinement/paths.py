"""Which paths are within bounds. Each `against_…` gives the reason to refuse, or None.

No answer depends on what exists outside the folder.
"""

import glob
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath

from pipecfg.errors import Refused
from pipecfg.security.confinement import Confinement

OUTSIDE = "leads outside the served folder"
HIDDEN = "is hidden or private to the server"
CODE = "is named like code or a config, which cannot be written over HTTP"
MAX_PATH = 4096

_CODE = re.compile(
    r"(.*\.(py[cdiowxz]?|pth|ipynb|so(\.\d+)*|dll|dylib|exe|sh|bat|cmd|ps1|ya?ml|toml|cfg|ini|pkl|pickle|joblib|whl"
    r"|egg|egg-link|egg-info|dist-info)"  # in a folder on Python's path, these declare entry points
    r"|egg-info|__pycache__|(site|dist)-packages|matplotlibrc)"
    r"[. ]*(:.*)?",  # which Windows ignores
    re.IGNORECASE | re.DOTALL,
)


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def check_upload(name: str) -> None:
    parts = name.split("/")
    is_plain = all(parts) and name.isprintable() and "\\" not in name and not PureWindowsPath(name).drive
    if not is_plain or ".." in parts or name.startswith("~") or max(len(part.encode()) for part in parts) > 255:
        raise Refused(f"a posted file needs a plain relative name, such as orders.csv, not {name[:80]!r}")
    if problem := against_names(parts):
        raise Refused(f"the posted file '{name}' {problem}")


def against_names(parts: Iterable[str]) -> str | None:
    """For a new file, by the names on the way to it."""
    found = (HIDDEN if part.startswith(".") else CODE if _CODE.fullmatch(part) else None for part in parts)
    return next(filter(None, found), None)


class Bounds:
    def __init__(self, confinement: Confinement) -> None:
        self.root = real(confinement.folder)
        self.uploads = real(confinement.uploads) if confinement.uploads else None
        home = os.path.expanduser(os.environ.get("PIPECFG_HOME") or self.root / ".pipecfg")
        installations = (real(each) for each in (sys.prefix, sys.base_prefix))
        self._private = [real(home), *(each for each in installations if self.root in each.parents)]

    def is_upload(self, typed: str | Path) -> bool:
        path = Path(typed)
        return bool(self.uploads and not path.anchor and ".." not in path.parts and os.path.isfile(self.uploads / path))

    def against_using(self, path: Path) -> str | None:
        if "\0" in str(path) or len(str(path)) > MAX_PATH:
            return "is not a valid path"
        # Whether a detour arrives would tell whether its folders exist.
        turns = (real(Path(*path.parts[:at])) for at, part in enumerate(path.parts) if part == "..")
        known = (self.root, Path.cwd())
        if any(self._against(turn) and not any(each.is_relative_to(turn) for each in known) for turn in turns):
            return OUTSIDE
        end = real(path)
        return OUTSIDE if real(end) != end else self._against(end)  # at a loop of links, `real` stops halfway

    def _against(self, end: Path) -> str | None:
        if self.uploads and end.is_relative_to(self.uploads):
            return None
        if not end.is_relative_to(self.root):
            return OUTSIDE
        is_hidden = any(part.startswith(".") for part in end.relative_to(self.root).parts)
        return HIDDEN if is_hidden or any(map(end.is_relative_to, self._private)) else None

    def against_writing(self, path: Path) -> str | None:
        if problem := self.against_using(path):
            return problem
        end = real(path)
        if (self.uploads and end.is_relative_to(self.uploads)) or self.is_upload(end.relative_to(self.root)):
            return "is the name of a posted file; write to another"
        if os.path.isfile(end) and os.name == "posix" and end.stat().st_mode & 0o111:
            return "is a program, which cannot be written over HTTP"
        return against_names([*end.relative_to(self.root).parts, *[path.name] * path.is_symlink()])

    def against_reading(self, typed: Path, folder: Path) -> str | None:
        if problem := self.against_using(folder / typed):
            return problem
        if os.path.exists(folder / typed):
            reached = _below(folder / typed, set())
        elif ".." in typed.parts[next((at for at, part in enumerate(typed.parts) if glob.has_magic(part)), MAX_PATH) :]:
            return "has .. after a wildcard"
        else:
            reached = _searched(folder / typed.anchor, typed.parts[bool(typed.anchor) :], set())
        for path in reached:  # each is judged before it is entered
            is_on_the_way = not path.is_symlink() and self.root.is_relative_to(real(path))
            if not is_on_the_way and (problem := self.against_using(path)):
                return f"takes in '{path.name}', which {problem}"
        return None


def _searched(top: Path, parts: tuple[str, ...], seen: set[tuple[Path, int]]) -> Iterator[Path]:
    """All that a glob passes through or finds."""
    while parts and not glob.has_magic(parts[0]):
        top, parts = top / parts[0], parts[1:]
    if not os.path.lexists(top) and not parts:
        return
    yield top
    if not parts:
        yield from _below(top, seen)
    elif (place := (real(top), len(parts))) not in seen:
        seen.add(place)
        if parts[0] == "**":
            yield from _searched(top, parts[1:], seen)
        for name in glob.glob(parts[0], root_dir=top):
            if os.path.isdir(top / name) or len(parts) == 1:
                yield top / name
                yield from _searched(top / name, parts if parts[0] == "**" else parts[1:], seen)


def _below(top: Path, seen: set[tuple[Path, int]]) -> Iterator[Path]:
    if os.path.isdir(top) and (place := (real(top), 0)) not in seen:
        seen.add(place)
        for name in glob.glob("*", root_dir=top):
            yield top / name
            yield from _below(top / name, seen)
