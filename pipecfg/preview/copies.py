"""Temporary copies of files, folders and database files, which a rehearsal changes in place of the real ones."""

import errno
import glob
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import RLock
from typing import Any

from pipecfg.errors import DataError
from pipecfg.security.confinement import guard
from pipecfg.storage.locations import Location
from pipecfg.write.targets import RemoteTarget

Storage = Mapping[str, Any] | None
_DATABASE_FILE = re.compile(r"\s*(sqlite|duckdb)[+\w]*:///(?:file:(?=.*\buri=))?([^?]*)")
_BESIDE_DATABASE = ("-wal", "-journal", ".wal")  # these may hold its latest commits


def database_file(location: Location) -> Location | None:
    """Return the file of a database, unless that is on a server."""
    found = _DATABASE_FILE.match(location.text)
    return Location(found[2], location.folder) if found else None


class Copies:
    """A folder in which each copy lies under the whole path or URL of its original.

    A Parquet file is only a link, until a step may write to that very file. A write to its folder never does.
    """

    def __init__(self, root: Path) -> None:
        self._root, self._lock = root, RLock()
        self._written: dict[str, Location] = {}
        self._whole: set[str] = set()  # nothing more is copied into these, since a write may have deleted it

    def overlap(self, location: Location) -> bool:
        """Return whether a step that reads here would meet what has been written."""
        place = database_file(location) if location.kind == "database" else location
        return place is not None and any(map(place.overlaps, list(self._written.values())))

    def for_writing(self, target: Location, storage: Storage = None, step: str = "") -> None:
        """Copy the target of a step, which may be a glob. To `save` into a folder takes none of its files."""
        file = database_file(target) if target.kind == "database" else target
        assert file
        with self._lock:
            if step == "save" and file.path.is_dir():
                self.path_of(file.identity).mkdir(parents=True, exist_ok=True)
            elif file.identity not in self._whole:
                if target.kind == "database":
                    with _explained(target):
                        for suffix in ("", *_BESIDE_DATABASE):
                            self._copy(file.identity + suffix)
                else:
                    self.for_reading(file, storage)
                self._whole.add(file.identity)
            self._written[file.identity] = file
            if not (step == "write" and self.path_of(file.identity).is_dir()):
                with _explained(target):
                    self._replace_links(file.identity)

    def for_reading(self, source: Location, storage: Storage = None) -> None:
        """Copy what a location takes in, beside what has been written there."""
        with self._lock, _explained(source):
            if self._is_whole(source.identity):
                return
            if source.is_local:
                guard().read(source.local_text, source.folder)
                self._copy_local(source)
            else:
                self._download(source, storage)

    def moved(self, location: Location) -> Location:
        """Return the location of the copy. If it was spelled by a plain relative path, it still is."""
        if file := database_file(location) if location.kind == "database" else None:
            copy = self.moved(file)
            return replace(
                location, text=f"{location.text.strip().partition(':')[0]}:///{copy.text}", folder=copy.folder
            )
        folder = self.path_of(os.path.realpath(location.folder)) if location.is_local else self._root / "stores"
        folder.mkdir(parents=True, exist_ok=True)
        text = re.sub("^~", "./~", os.path.relpath(self.path_of(location.identity), folder))
        return replace(location, text=text + "/" * location.text.endswith("/"), folder=folder)

    def path_of(self, identity: str) -> Path:
        """Return where the copy of a file or a URL lies."""
        path = os.path.normpath("/" + identity.replace("://", "/", 1).lstrip("/"))  # so no `..` leads out
        return self._root / ("disk" if identity.startswith("/") else "stores") / path[1:]

    def files_at(self, location: Location) -> Iterator[Location]:
        """Yield the original's location for each copy that lies in a folder, or that matches a glob."""
        if self.path_of(location.identity).is_dir():
            top, pattern = location.text, "**"
        else:
            top = os.path.dirname(location.text.partition("*")[0])
            pattern = location.text.removeprefix(top).lstrip("/")
        root = self.path_of(replace(location, text=top).identity)
        for name in sorted(glob.glob(pattern, root_dir=root, recursive=True)):
            if pattern != "**" or (root / name).is_file():
                yield replace(location, text=os.path.join(top, name))

    def _replace_links(self, identity: str) -> None:
        """Put copies in place of the links that a write to a file, a folder or a glob could go through."""
        top = self.path_of(os.path.dirname(identity.partition("*")[0]) if "*" in identity else identity)
        for link in filter(Path.is_symlink, [top, *top.rglob("*")]):
            original = link.readlink()
            link.unlink()
            _copy_file(original, link)

    def _is_whole(self, identity: str) -> bool:
        parts = identity.split("/")
        return any("/".join(parts[:count]) in self._whole for count in range(1, len(parts) + 1))

    def _copy_local(self, source: Location) -> None:
        if os.path.exists(source.identity):
            self._copy(source.identity)
            return
        for name in glob.glob(os.path.expanduser(source.local_text), root_dir=source.folder, recursive=True):
            self._copy(os.path.normpath(os.path.join(os.path.realpath(source.folder), name)))
            self._copy(os.path.realpath(source.folder / name))

    def _copy(self, path: str) -> None:
        """Copy a file or a folder. One of its own links is copied as what it leads to."""
        copy = self.path_of(path)
        if self._is_whole(path) or path == str(self._root):
            return
        if os.path.isdir(path):
            copy.mkdir(parents=True, exist_ok=True)
            is_served = guard().may_reveal(Path(path))
            for inner in Path(path).iterdir():
                if guard().may_reveal(inner) or not is_served:  # a confined run may read any copy
                    self._copy(str(inner))
        elif os.path.isfile(path) and not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path.endswith(".parquet") and guard().may_reveal(Path(path)):
                copy.symlink_to(path)
            else:
                _copy_file(Path(path), copy)

    def _download(self, source: Location, storage: Storage) -> None:
        remote = RemoteTarget(source.text, storage)
        files = {source.identity: remote.path}
        if listing := remote.list_files():
            files = {Location(remote.label_of(name), Path()).identity: f"{listing[0]}/{name}" for name in listing[1]}
        for identity, path in files.items():
            if not (self._is_whole(identity) or (copy := self.path_of(identity)).exists()):
                copy.parent.mkdir(parents=True, exist_ok=True)
                remote.download_file(path, copy)


def _copy_file(original: Path, copy: Path) -> None:
    if original.stat().st_size > shutil.disk_usage(copy.parent).free / 2:  # other programs need that disk too
        raise OSError(errno.ENOSPC, "it would take over half of the room there; set TMPDIR to a larger disk")
    shutil.copy2(original, copy)


@contextmanager
def _explained(original: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{original} cannot be copied to a temporary folder: {error.strerror}") from None
