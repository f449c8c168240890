"""What a call reads. Python's audit events show the files that it opens, lists or matches with a glob.

Nothing shows what native code reads, or what `os.stat` finds. So a function whose code names such a way always runs.
"""

import glob
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from functools import cache
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any, Self

from pipecfg.bind.user_modules import is_own_code
from pipecfg.state.cache.digests import Uncacheable, digest, path_digest

READ, WRITTEN, LISTED, MATCHED = "read", "written", "listed", "matched"
Use = tuple[str, str]  # one of those, and the path or the glob

MAX_FILES = 20_000  # in one folder or glob
_IGNORED_FOLDERS = {".git", ".pipecfg", ".venv", "__pycache__", ".ipynb_checkpoints"}

# Of pandas too, since a function gets its tables without importing it.
_UNSEEN_NAMES = r"ProcessPoolExecutor|(read|to)_(parquet|hdf|iceberg|spss|sql\w*)|read_(html)?|HDFStore"
# These names ask about a file only in code that has one of the libraries below. Elsewhere they are columns or methods.
_FILE_TESTS = (
    r"l?exists|is_?(file|dir)|islink|is_symlink|[lf]?stat|get(size|[acm]time)|access|readlink|samefile|which"
    r"|resolve|realpath|touch"
)
_LIBRARIES_OF_PATHS = r"os|posix|nt|\w+path|pathlib|shutil|importlib|pickle|pipecfg|pydantic"
_UNSEEN_MODULES = {"ctypes", "dbm", "filecmp", "linecache", "multiprocessing", "shelve", "sqlite3"}
# These libraries leave it to Python to open files, apart from the names that each one's pattern matches.
_KNOWN_LIBRARIES = {
    "pandas": "",
    "polars": r"(read|scan|write|sink)_(?!text|bytes)\w*|sql|SQLContext|(de)?serialize|Catalog|plugins|getattr",
    "pyarrow": r"parquet|csv|json|feather|orc|ipc|dataset|\w*fs|flight|memory_map|OSFile|\w+put_stream|getattr",
    "numpy": "ctypeslib|DataSource",
    "scipy": "mmread",
    "pipecfg": "PipelineContext",
    **dict.fromkeys(["sklearn", "pydantic", "pydantic_core", "annotated_types", "typing_extensions"], ""),
    **dict.fromkeys(["dateutil", "pytz", "toolz", "tqdm", "yaml", "openpyxl", "xlsxwriter", "httpx", "requests"], ""),
}

_PROCESS_EVENTS = {"subprocess.Popen", "os.system", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn"}
_GLOB_EVENTS = {"glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob"}
_MOVE_EVENTS = {"os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "shutil.rmtree"}
_EVENTS = {"open", "os.mkdir", "os.listdir", "os.scandir", *_GLOB_EVENTS, *_MOVE_EVENTS, *_PROCESS_EVENTS}
_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_CALLERS_OF_STEPS = f"{_PACKAGE}run{os.sep}", f"{_PACKAGE}bind{os.sep}signature.py"
_IMPORTERS = "<frozen importlib", f"{_PACKAGE}bind{os.sep}user_modules.py"

_enclosing: ContextVar[tuple["Recording", ...]] = ContextVar("recordings", default=())
_is_noting: ContextVar[bool] = ContextVar("is_noting", default=False)
# A thread that a function starts has no context. Nothing tells whose it is, so its files count for all of these.
_under_way: list["Recording"] = []


def is_known_library(name: str) -> bool:
    return name in _KNOWN_LIBRARIES or name in sys.stdlib_module_names or f"_{name}" in sys.stdlib_module_names


def require_seen(libraries: Collection[str], names: Collection[str]) -> None:
    """Raise `Uncacheable` if code that uses these libraries and names could read a file without an audit event."""
    unseen = [library for library in libraries if library in _UNSEEN_MODULES or not is_known_library(library)]
    patterns = [_UNSEEN_NAMES, *filter(None, map(_KNOWN_LIBRARIES.get, libraries))]
    if any(re.fullmatch(_LIBRARIES_OF_PATHS, library) for library in libraries):
        patterns.append(_FILE_TESTS)
    if "except" in names or "suppress" in names:  # these report a missing file without trying to open it
        patterns.append("loadtxt|genfromtxt|read_json|read_xml")
    unseen = unseen or [name for name in names if re.fullmatch("|".join(patterns), name)]
    if unseen:
        raise Uncacheable(f"its code uses '{min(unseen)}', whose use of files pipecfg cannot see")


class Recording:
    """Records the files that the code in its `with` block uses, except for imports and pipecfg's own files."""

    def __init__(self, home: Path, *, with_states: bool = True) -> None:
        self.uses: dict[Use, str] = {}  # with the state that the path had at first, if `with_states`
        self._doubt = ""  # why the call may have read more than is recorded
        self._home, self._with_states = home, with_states

    def __enter__(self) -> Self:
        _listen()
        self._token = _enclosing.set((*_enclosing.get(), self))
        _under_way.append(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        _under_way.remove(self)
        _enclosing.reset(self._token)

    def states(self) -> dict[Use, str]:
        """Return the state of each path as the call left it. Raise `Uncacheable` unless a hit would be the same."""
        if self._doubt:
            raise Uncacheable(self._doubt)
        states = {}
        for (kind, path), before in list(self.uses.items()):
            now = state_of(kind, path)
            if kind != WRITTEN and now != before:
                raise Uncacheable(f"{os.path.basename(path)} changed while it ran")
            if kind != WRITTEN or now != "missing":  # else it was a temporary file
                states[kind, path] = now
        return states

    def note(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Take note of an audit event. An error must not reach the code that raised the event."""
        try:
            if event in _MOVE_EVENTS:
                self._note_move(*(os.path.abspath(os.fsdecode(path)) for path in arguments[:2] if _is_path(path)))
            elif use := _use_of(event, arguments):
                self.add(*use)
        except (Uncacheable, OSError, ValueError) as error:
            self._doubt = str(error)

    def _note_move(self, source: str, target: str | None = None) -> None:
        """A call may move or remove a file that it has written, as it does with a temporary one."""
        if target:
            self.add(WRITTEN, target)
        if (WRITTEN, source) not in self.uses or os.path.isdir(source):
            raise Uncacheable(f"it moves, links or removes {os.path.basename(source)}")

    def add(self, kind: str, path: str) -> None:
        is_own_output = kind == READ and (WRITTEN, path) in self.uses
        if (kind, path) not in self.uses and not is_own_output and not Path(path).is_relative_to(self._home):
            self.uses[kind, path] = state_of(kind, path) if self._with_states and kind != WRITTEN else ""


def replay(kind: str, path: str) -> None:
    """Tell the recordings around a cache hit of a use that it has saved."""
    for recording in _enclosing.get():
        recording.add(kind, path)


@cache
def _listen() -> None:
    """Add the audit hook. Python cannot take one away, so it does nothing between recordings."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _under_way and event in _EVENTS and not _is_noting.get():
        token = _is_noting.set(True)  # a digest opens the file too
        try:
            for recording in _recordings_for(sys._getframe().f_back):
                recording.note(event, arguments)
        finally:
            _is_noting.reset(token)


def _recordings_for(frame: FrameType | None) -> Iterable[Recording]:
    """Return the recordings in which an event in this frame counts: none for an import or for pipecfg's own work."""
    by_user = by_pipecfg = False
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(_CALLERS_OF_STEPS):
            return _enclosing.get() if by_user or not by_pipecfg else ()
        if file.startswith(_IMPORTERS) and not by_user:
            return ()
        by_user = by_user or is_own_code(file)
        by_pipecfg = by_pipecfg or file.startswith(_PACKAGE)
        frame = frame.f_back
    return () if by_pipecfg and (_enclosing.get() or not by_user) else list(_under_way)


def _is_path(argument: object) -> bool:
    return isinstance(argument, str | bytes | os.PathLike)


def _use_of(event: str, arguments: tuple[Any, ...]) -> Use | None:
    if event in _PROCESS_EVENTS:
        raise Uncacheable("it starts a process, whose use of files pipecfg cannot see")
    if not _is_path(target := arguments[0] or "."):
        return None  # a descriptor, which was opened by its path before
    if event in _GLOB_EVENTS:
        folder, pattern = (arguments[2] or ".", target) if event == "glob.glob/2" else arguments
        deep = ["**"] if event.endswith("rglob") else []
        target = os.path.join(glob.escape(os.path.abspath(os.fsdecode(folder))), *deep, os.fsdecode(pattern))
    path = os.path.abspath(os.fsdecode(target))
    if not is_own_code(path) or path.startswith(("/proc/", "/sys/")) or path in (os.devnull, "/dev/urandom"):
        return None
    if event == "os.mkdir":
        return WRITTEN, path
    if event != "open":
        return MATCHED if event in _GLOB_EVENTS else LISTED, path
    flags = arguments[2]
    if flags & os.O_APPEND and flags & os.O_WRONLY:
        return None  # a log
    return WRITTEN if flags & (os.O_TRUNC | os.O_EXCL) else READ, path


def state_of(kind: str, path: str) -> str:
    """Return a digest of what a use of the path would find."""
    try:
        if kind == LISTED:
            with os.scandir(path) as entries:
                names = [entry.name + "/" * entry.is_dir() for entry in entries if entry.name not in _IGNORED_FOLDERS]
            return digest(*sorted(names))
        if kind == MATCHED:
            ignored = _IGNORED_FOLDERS.difference(Path(path).parts)
            matches = glob.glob(path, recursive=True, include_hidden=True)
            return digest(*sorted(match for match in matches if ignored.isdisjoint(Path(match).parts)))
        if os.path.isdir(path):
            return "a folder"
        if os.path.exists(path) and not os.path.isfile(path):
            raise Uncacheable(f"{os.path.basename(path)} is not an ordinary file")
        return path_digest(Path(path))
    except OSError:
        return "missing"


def expand_path(text: str, folder: Path, home: Path) -> list[Path]:
    """Return the files that a path, a folder or a glob stands for, and the folders that hold them."""
    location = os.path.expanduser(text)
    if os.path.exists(folder / location):
        # SQLite and DuckDB keep their latest rows beside the database.
        matches: Iterable[str] = [location, f"{location}-wal", f"{location}.wal"]
    else:
        matches = glob.iglob(location, root_dir=folder, recursive=True)
    paths = list(islice((path for match in matches for path in _walk(folder / match, home)), MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        raise Uncacheable(f"'{text}' names more than {MAX_FILES:,} files")
    return paths


def _walk(top: Path, home: Path) -> Iterator[Path]:
    if os.path.exists(top) and not os.path.isdir(top):
        yield top
    for parent, folders, names in os.walk(top, followlinks=True):
        if Path(parent) == home or Path(parent).name in _IGNORED_FOLDERS:
            folders.clear()
        else:
            yield Path(parent)
            yield from (Path(parent, name) for name in names if os.path.exists(Path(parent, name)))
