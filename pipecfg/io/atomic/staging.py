"""Writes an output in a hidden folder beside its target, and then moves it into place."""

import ctypes
import os
import shutil
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from pipecfg.errors import DataError

_WORKING_DIRECTORY, _SWAP = -100, 2

PREFIX = ".pipecfg-writing-"
_BACKUP = f"{PREFIX}old"  # in a stage: holds the old folder while the new one is not yet in its place


class StagingFolder:
    """A staging folder. It is locked while in use, so one that is not locked was left by a killed run."""

    def __init__(self, target: Path, label: str | None = None) -> None:
        label = label or target.name
        self.target = Path(os.path.realpath(target))  # so that a link stays a link
        self._is_device = target.exists() and not (target.is_file() or target.is_dir())
        if self._is_device:
            self.target = target
        elif self.target.exists() and not os.access(self.target, os.W_OK):
            raise DataError(f"cannot write {label}: it is read-only")
        parent = Path(tempfile.gettempdir()) if self._is_device else next(filter(Path.exists, self.target.parents))
        for folder in (parent, *parent.parents):  # `parent` may not have existed when a run was killed
            _clear_leftovers(folder)
        while True:  # another run may clear the folder away before it is locked
            try:
                self.folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
            except OSError as error:
                raise DataError(f"cannot write {label}: {error.strerror}") from None
            self._lock = _lock(self.folder, wait=True)
            if self.folder.exists():
                break
        self.path = self.folder / self.target.name

    def commit(self) -> None:
        """Put `path`, a file or a folder, in the target's place."""
        if self._is_device:
            with self.path.open("rb") as staged, self.target.open("wb") as device:
                shutil.copyfileobj(staged, device)
            return
        for path in (*self.path.rglob("*"), self.path):
            if path.is_file():
                with path.open("rb+") as staged:
                    os.fsync(staged.fileno())
            with suppress(FileNotFoundError):
                _copy_permissions((self.target / path.relative_to(self.path)).stat(), path)
        self.target.parent.mkdir(parents=True, exist_ok=True)
        if not (self.path.is_dir() and self.target.is_dir()):
            self.path.replace(self.target)
        elif not exchange(self.path, self.target):
            backup = self.folder / _BACKUP
            backup.mkdir()
            self.target.rename(backup / self.target.name)
            self.path.rename(self.target)
            backup.rename(self.path)  # a half-deleted folder must never be put back

    def remove(self) -> None:
        _clear(self.folder)
        if self._lock is not None:
            os.close(self._lock)


def _clear_leftovers(folder: Path) -> None:
    for leftover in folder.glob(f"{PREFIX}*"):
        if (lock := _lock(leftover)) is not None:
            _clear(leftover)
            os.close(lock)


def _clear(stage: Path) -> None:
    """Delete a staging folder, after restoring any old output that an interrupted swap left in it."""
    with suppress(OSError):  # what cannot be put back is kept
        for old in (stage / _BACKUP).glob("*"):
            if not os.path.lexists(stage.parent / old.name):
                old.rename(stage.parent / old.name)
        shutil.rmtree(stage, ignore_errors=True)


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    if sys.platform != "win32":
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(PermissionError):
                os.chown(path, *owner)
    path.chmod(stat.S_IMODE(old.st_mode))


def _lock(folder: Path, *, wait: bool = False) -> int | None:
    """Return a descriptor that holds the folder's lock; None if it is taken, or the system has no such locks."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, which Python has no call for. Return False if the system cannot."""
    if sys.platform == "win32":
        return False
    system, first, second = ctypes.CDLL(None), os.fsencode(one), os.fsencode(other)
    if hasattr(system, "renameat2"):  # Linux
        return bool(system.renameat2(_WORKING_DIRECTORY, first, _WORKING_DIRECTORY, second, _SWAP) == 0)
    return hasattr(system, "renamex_np") and system.renamex_np(first, second, _SWAP) == 0  # macOS
