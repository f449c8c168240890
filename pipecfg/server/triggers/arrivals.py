"""Which files match a glob, and whether they are still being written."""

import glob
import os
import signal
import stat
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pipecfg.state.home import home_of

STAGING = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".swp", "~")


@dataclass(frozen=True)
class State:
    size: int
    modified: int
    inode: int
    arrived: float = field(compare=False)  # a move or a copy may keep `modified`, but not this


def states(folder: Path, pattern: str) -> dict[str, State]:
    """By path from the folder."""
    found, root, home = {}, folder.resolve(), home_of(folder).resolve()
    for name in glob.iglob(pattern, root_dir=folder, recursive=True):
        with suppress(OSError):  # it has just gone
            real = Path(os.path.realpath(folder / name))
            if not real.is_relative_to(root) or real.is_relative_to(home):
                continue
            if not any(map(_is_ignored, (*Path(name).parts, *real.relative_to(root).parts))):
                status = real.stat()
                if stat.S_ISREG(status.st_mode):
                    found[name] = State(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime)
    return found


def _is_ignored(name: str) -> bool:
    return name.startswith((".", "~")) or name.lower().endswith(STAGING) or name in ("__pycache__", "_temporary")


def is_being_written(path: Path) -> bool:
    """Linux refuses a read lease on a file that is open for writing. It tells only the file's owner."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease's usual signal would end the server
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        finally:
            os.close(descriptor)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
