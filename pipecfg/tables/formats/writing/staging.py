"""A hidden folder beside an output, in which the output is made before it is moved into place."""

import os
import shutil
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from pipecfg.errors import DataError

PREFIX = ".pipecfg-writing-"


class Stage:
    """The folder is locked while it is in use, so one that is not locked is what a killed run left behind."""

    def __init__(self, target: Path) -> None:
        self.target = Path(os.path.realpath(target))  # so that a link stays a link
        self._is_device = target.exists() and not (target.is_file() or target.is_dir())
        if self._is_device:
            self.target = target
        elif self.target.exists() and not os.access(self.target, os.W_OK):
            raise DataError(f"{target.name} is read-only")
        beside = Path(tempfile.gettempdir()) if self._is_device else next(filter(Path.exists, self.target.parents))
        for leftover in beside.glob(f"{PREFIX}*"):
            if (lock := _lock(leftover)) is not None:
                shutil.rmtree(leftover, ignore_errors=True)
                os.close(lock)
        while True:  # another run may clear the folder away before it is locked
            try:
                self.folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=beside))
            except OSError as error:
                raise DataError(f"cannot write in {beside}: {error.strerror}") from None
            self._lock = _lock(self.folder, wait=True)
            if self.folder.exists():
                break
        self.path = self.folder / self.target.name

    def commit(self) -> None:
        if self._is_device:
            with self.path.open("rb") as staged, self.target.open("wb") as device:
                shutil.copyfileobj(staged, device)
            return
        with self.path.open("rb+") as staged:
            os.fsync(staged.fileno())
        with suppress(FileNotFoundError):
            _copy_permissions(self.target.stat(), self.path)
        self.target.parent.mkdir(parents=True, exist_ok=True)
        self.path.replace(self.target)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        if self._lock is not None:
            os.close(self._lock)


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
