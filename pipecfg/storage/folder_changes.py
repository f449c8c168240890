"""Changes several files of a folder that cannot be swapped whole: one at a URL, or one that `save` adds to.

The new files first go into a hidden folder. A manifest then lists what is to be moved and deleted. While it exists,
readers refuse the folder, and the next writer carries it out.

In a manifest of version 1, the files to move are numbered from 0 in that hidden folder. One of version 2 has their
paths under `from`, since Spark's workers have put them into a folder of parts.
"""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path, PurePosixPath
from stat import S_IMODE
from typing import Any, TypeVar

from pipecfg.errors import DataError
from pipecfg.storage.lookups import files_below, kind_of

Item = TypeVar("Item")

MANIFEST = ".pipecfg-half-written"
WAITING = ".pipecfg-new"
PARTS = ".pipecfg-parts"
MARKS = ".pipecfg-marks"  # the folder of entries, and the start of the name of a folder's tag
REQUESTS_AT_ONCE = 16
_SOURCE = re.compile(rf"{re.escape(WAITING)}/\d+|(\.\./)?{re.escape(PARTS)}/[\w-]+/[\w-]+")


def half_written_error(label: str) -> DataError:
    return DataError(
        f"{label} is half written: a write to it is under way or was cut off. The next write to that folder finishes it"
    )


class ManifestFolder:
    """A folder in an fsspec file system. The caller must hold its lock."""

    def __init__(self, file_system: Any, path: str) -> None:
        self._file_system, self._path = file_system, path
        self._manifest, self._waiting = f"{path}/{MANIFEST}", f"{path}/{WAITING}"

    def change(self, new: Mapping[str, Path | str], stale: Collection[str]) -> None:
        """Put the `new` files under their relative names, and delete the `stale` ones.

        A new file is on the disk, or else in a folder of parts.
        """
        system, files = self._file_system, list(new.values())
        sources = [
            f"{WAITING}/{number}" if isinstance(file, Path) else self._relative(file)
            for number, file in enumerate(files)
        ]
        uploads = {source: file for source, file in zip(sources, files, strict=True) if isinstance(file, Path)}
        for_each(system, lambda source: upload(system, uploads[source], self._absolute(source)), uploads)
        if (parts := set(sources).difference(uploads)) - self._existing(parts):
            raise DataError("some of the parts that Spark's workers wrote have been deleted; run the pipeline again")
        self.commit(list(new), stale, sources if parts else ())

    def commit(self, new: list[str], stale: Collection[str], sources: Sequence[str] = ()) -> None:
        """Move the waiting files to these relative names, and delete the `stale` ones."""
        manifest = {"version": 1, "move": new, "delete": sorted(stale)}
        make_parent(self._file_system, draft := f"{self._waiting}/journal")
        with self._file_system.open(draft, "w") as stream:
            json.dump(manifest | {"version": 2, "from": sources} if sources else manifest, stream)
        self._move(draft, self._manifest)
        self.recover()

    def recover(self) -> None:
        """Finish a change that has its manifest, and clear away one that has not got so far."""
        system = self._file_system
        if manifest := self._read():
            moves, stale = manifest
            waiting = self._existing(moves)
            for source in moves.keys() - waiting:  # an object store only copies, so it still has every part
                if PARTS in source and (system.async_impl or not kind_of(system, f"{self._path}/{moves[source]}")):
                    raise DataError(
                        f"a write to {self._path} was cut off, and its files in {PARTS} have been deleted since; "
                        f"delete {MANIFEST} there, and write the folder anew with `mode: replace`"
                    )
            for_each(
                system,
                lambda source: self._move(self._absolute(source), f"{self._path}/{moves[source]}"),
                filter(waiting.__contains__, moves),
            )
            for_each(system, self._delete, stale)
            system.rm_file(self._manifest)
        if kind_of(system, self._waiting):
            system.rm(self._waiting, recursive=True)

    def needs(self, parts: str) -> bool:
        """Return whether an unfinished change takes files from the folder of parts that has this name."""
        moves, _ = self._read() or ({}, [])
        return any(parts in source.split("/") for source in moves)

    def _read(self) -> tuple[dict[str, str], list[str]] | None:
        """Return the manifest, if there is one: the name of each waiting file, and the files to delete."""
        self._file_system.invalidate_cache()
        if not kind_of(self._file_system, self._manifest):
            return None
        manifest = json.loads(self._file_system.cat_file(self._manifest))
        sources = manifest.get("from") or [f"{WAITING}/{number}" for number in range(len(manifest["move"]))]
        names = map(PurePosixPath, [*manifest["move"], *manifest["delete"]])
        stays_inside = not any(name.is_absolute() or ".." in name.parts for name in names)
        if not (manifest["version"] in (1, 2) and stays_inside and all(map(_SOURCE.fullmatch, sources))):
            raise DataError(f"{MANIFEST} is not a manifest that this version of pipecfg can carry out")
        return dict(zip(sources, manifest["move"], strict=True)), manifest["delete"]

    def _existing(self, sources: Iterable[str]) -> set[str]:
        """Return the files that are in the folders of these."""
        self._file_system.invalidate_cache()
        return {
            f"{folder}/{posixpath.basename(path)}"
            for folder in set(map(posixpath.dirname, sources))
            for path in files_below(self._file_system, self._absolute(folder))
        }

    def _relative(self, part: str) -> str:
        return "../" * (not part.startswith(f"{self._path}/{PARTS}/")) + part[part.rindex(PARTS) :]

    def _absolute(self, source: str) -> str:
        top = posixpath.dirname(self._path) if source.startswith("../") else self._path
        return posixpath.join(top, source.removeprefix("../"))

    def _move(self, source: str, target: str) -> None:
        move(self._file_system, source, target)

    def _delete(self, name: str) -> None:
        if kind_of(self._file_system, f"{self._path}/{name}"):
            self._file_system.rm_file(f"{self._path}/{name}")


def for_each(file_system: Any, request: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Make a request for each item, several at once in an object store. None is under way when this ends."""
    if not file_system.async_impl:  # it has one connection
        for item in items:
            request(item)
        return
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        list(pool.map(request, items))


def move(file_system: Any, source: str, target: str) -> None:
    make_parent(file_system, target)
    # An object store only copies. What it leaves is cleared away at the end.
    (file_system.cp_file if file_system.async_impl else file_system.mv)(source, target)


def move_whole(file_system: Any, part: str, target: str) -> bool:
    """Put a part in the place of a file, with its permissions. Return False if the server refuses that."""
    if file_system.async_impl:
        move(file_system, part, target)
        return True
    if kind_of(file_system, target) and not _copy_mode(file_system, target, part):
        return False
    try:
        move(file_system, part, target)
    except Exception:  # some servers rename nothing, or not onto a file
        return False
    return True


def upload(file_system: Any, file: Path, target: str) -> None:
    make_parent(file_system, target)
    file_system.put_file(str(file), target)


def upload_whole(file_system: Any, file: Path, target: str) -> None:
    """Upload a file so that the old one stays if that is cut off. An object store sees to this itself.

    On FTP and SFTP the new file gets a hidden name and the old one's permissions first. Its owner is the account
    that writes.
    """
    if file_system.async_impl:
        return upload(file_system, file, target)
    folder, slash, name = target.rpartition("/")
    draft = f"{folder}{slash}{WAITING}-{sha256(name.encode()).hexdigest()[:16]}"  # the next upload takes its place
    make_parent(file_system, target)
    if kind_of(file_system, target) and not _copy_mode(file_system, target, draft, create=True):
        return _upload_in_place(file_system, file, target, draft)
    file_system.put_file(str(file), draft)
    try:
        file_system.mv(draft, target)
    except Exception:  # some servers rename nothing, or not onto a file
        _upload_in_place(file_system, file, target, draft)


def _upload_in_place(file_system: Any, file: Path, target: str, draft: str) -> None:
    file_system.put_file(str(file), target)
    with suppress(Exception):
        file_system.rm_file(draft)


def _copy_mode(file_system: Any, old: str, new: str, *, create: bool = False) -> bool:
    """Give `new` the permissions of `old`, which fsspec has no call for. Return False if refused."""
    client: Any = getattr(file_system, "ftp", None)
    try:
        if create:
            file_system.touch(new)
        if hasattr(client, "chmod"):  # SFTP
            client.chmod(new, S_IMODE(client.stat(old).st_mode))
        elif hasattr(client, "voidcmd"):
            lines: list[str] = []
            client.dir(old, lines.append)
            client.dir(new, lines.append)
            if lines[0].startswith("-") and lines[0][:10] != lines[-1][:10]:
                mode = sum(0o400 >> place for place, letter in enumerate(lines[0][1:10]) if letter in "rwxst")
                client.voidcmd(f"SITE CHMOD {mode:03o} {new}")
    except (ConnectionError, TimeoutError, EOFError):
        raise
    except Exception:  # each back end has its own kinds
        return False
    return True


def make_parent(file_system: Any, path: str) -> None:
    # Object stores, which are the asynchronous file systems, have no folders, and would make a mistyped bucket.
    if not file_system.async_impl and (folder := path.rpartition("/")[0]):
        file_system.makedirs(folder, exist_ok=True)
