"""Changes several files of a folder that cannot be swapped whole: one at a URL, or one that `save` adds to.

The new files first go into a hidden folder. A journal then lists what is to be moved and deleted. While it exists,
readers refuse the folder, and the next writer carries it out.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path, PurePosixPath
from stat import S_IMODE
from typing import Any

from pipecfg.errors import DataError

JOURNAL = ".pipecfg-half-written"
WAITING = ".pipecfg-new"


def half_written_error(label: str) -> DataError:
    return DataError(
        f"{label} is half written: a write to it is under way or was cut off. The next write to that folder mends it"
    )


class JournaledFolder:
    """A folder in an fsspec file system. The caller must hold its lock."""

    def __init__(self, file_system: Any, path: str) -> None:
        self._file_system, self._path = file_system, path
        self._journal, self._waiting = f"{path}/{JOURNAL}", f"{path}/{WAITING}"

    def change(self, new: Mapping[str, Path], stale: Collection[str]) -> None:
        """Upload the `new` files under their relative names, and delete the `stale` ones."""
        for number, file in enumerate(new.values()):
            upload(self._file_system, file, f"{self._waiting}/{number}")
        self.commit(list(new), stale)

    def commit(self, new: list[str], stale: Collection[str]) -> None:
        """Move the waiting files, which are numbered from 0, to these relative names, and delete the `stale` ones."""
        _make_parent(self._file_system, draft := f"{self._waiting}/journal")
        with self._file_system.open(draft, "w") as stream:
            json.dump({"version": 1, "move": new, "delete": sorted(stale)}, stream)
        self._move(draft, self._journal)
        self.mend()

    def mend(self) -> None:
        """Finish a change that has its journal, and clear away one that has not got so far."""
        system = self._file_system
        system.invalidate_cache()
        waiting = {PurePosixPath(path).name: path for path in system.find(self._waiting)}
        if system.exists(self._journal):
            journal = json.loads(system.cat_file(self._journal))
            names = map(PurePosixPath, [*journal["move"], *journal["delete"]])
            if journal["version"] != 1 or any(name.is_absolute() or ".." in name.parts for name in names):
                raise DataError(f"{JOURNAL} is not a journal that this version of pipecfg can carry out")
            for number, name in enumerate(journal["move"]):
                if str(number) in waiting:
                    self._move(waiting[str(number)], f"{self._path}/{name}")
            for name in journal["delete"]:
                if system.exists(f"{self._path}/{name}"):
                    system.rm_file(f"{self._path}/{name}")
            system.rm_file(self._journal)
        if system.exists(self._waiting):
            system.rm(self._waiting, recursive=True)

    def _move(self, source: str, target: str) -> None:
        _make_parent(self._file_system, target)
        # An object store only copies. What it leaves is cleared away at the end.
        (self._file_system.cp_file if self._file_system.async_impl else self._file_system.mv)(source, target)


def upload(file_system: Any, file: Path, target: str) -> None:
    _make_parent(file_system, target)
    file_system.put_file(str(file), target)


def upload_whole(file_system: Any, file: Path, target: str) -> None:
    """Upload a file so that the old one stays if that is cut off. An object store sees to this itself."""
    if file_system.async_impl:
        return upload(file_system, file, target)
    folder, slash, name = target.rpartition("/")
    draft = f"{folder}{slash}{WAITING}-{sha256(name.encode()).hexdigest()[:16]}"  # the next upload takes its place
    _make_parent(file_system, target)
    if file_system.exists(target) and not _copy_mode(file_system, target, draft):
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


def _copy_mode(file_system: Any, old: str, new: str) -> bool:
    """Create `new`, empty, with the permissions of `old`, which fsspec has no call for. Return False if refused."""
    client: Any = getattr(file_system, "ftp", None)
    try:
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


def _make_parent(file_system: Any, path: str) -> None:
    # Object stores, which are the asynchronous file systems, have no folders, and would make a mistyped bucket.
    if not file_system.async_impl and (folder := path.rpartition("/")[0]):
        file_system.makedirs(folder, exist_ok=True)
