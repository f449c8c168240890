"""A hidden folder beside an output, in which the output is made before it is moved into place."""

import os
import shutil
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from pipecfg.errors import DataError
from pipecfg.io.atomic.exchange import exchange

PREFIX = ".pipecfg-writing-"
_SET_ASIDE = f"{PREFIX}old"  # in a stage: holds the old folder while the new one is not yet in its place


class Stage:
    """The folder is locked while it is in use, so one that is not locked is what a killed run left behind."""

    def __init__(self, target: Path, label: str | None = None) -> None:
        label = label or target.name
        self.target = Path(os.path.realpath(target))  # so that a link stays a link
        self._is_device = target.exists() and not (target.is_file() or target.is_dir())
        if self._is_device:
            self.target = target
        elif self.target.exists() and not os.access(self.target, os.W_OK):
            raise DataError(f"cannot write {label}: it is read-only")
        beside = Path(tempfile.gettempdir()) if self._is_device else next(filter(Path.exists, self.target.parents))
        for folder in (beside, *beside.parents):  # `beside` may not have existed when a run was killed
            _clear_leftovers(folder)
        while True:  # another run may clear the folder away before it is locked
            try:
                self.folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=beside))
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
            aside = self.folder / _SET_ASIDE
            aside.mkdir()
            self.target.rename(aside / self.target.name)
            self.path.rename(self.target)
            aside.rename(self.path)  # a half-deleted folder must never be put back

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
    with suppress(OSError):  # what cannot be put back is kept
        for old in (stage / _SET_ASIDE).glob("*"):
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
    """A descriptor that holds the folder's lock; None if another has it, or the system has no such locks."""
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
