"""The files that a text may name: a file, a folder or a glob."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from pipecfg.state.cache.digests import Uncacheable, of_path

MAX_FILES = 20_000  # for one text
_NO_DATA = {".git", ".pipecfg", ".venv", "__pycache__", ".ipynb_checkpoints"}
_LOCAL_URL = re.compile(r"^(file://|(sqlite|duckdb)(\+\w+)?:///)")
_URL = re.compile(r"[A-Za-z][\w+:.-]*://\S+")


def is_remote(text: str) -> bool:
    return bool(_URL.fullmatch(text)) and not _LOCAL_URL.match(text)


def digests_of_files(texts: Iterable[str], folders: Iterable[Path], home: Path) -> dict[str, str]:
    """A relative path may start at any of the folders."""
    paths = {path for folder in set(folders) for text in texts for path in files_at(text, folder, home)}
    found = {}
    for path in sorted(paths):
        try:
            if not (path.is_file() or path.is_dir()):
                raise Uncacheable(f"{path.name} is not an ordinary file")
            found[str(path)] = of_path(path) if path.is_file() else "a folder"
        except OSError as error:
            raise Uncacheable(f"{path.name} cannot be read: {error.strerror}") from error
    return found


def files_at(text: str, folder: Path, home: Path) -> list[Path]:
    """With the folders that hold them."""
    if not text.strip("/") or len(text) > 1024 or not text.isprintable():
        return []
    if _LOCAL_URL.match(text):
        text = unquote(_LOCAL_URL.sub("", text).partition("?")[0])
    location = os.path.expanduser(text)
    if os.path.exists(folder / location):
        matches: Iterable[str] = [location, f"{location}-wal"]  # SQLite keeps its latest rows beside the database
    else:
        matches = glob.iglob(location, root_dir=folder, recursive=True) if glob.escape(location) != location else []
    found = (path for match in matches for path in _within(folder / match, home))
    paths = list(islice(found, MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        raise Uncacheable(f"'{text}' names more than {MAX_FILES:,} files")
    return paths


def _within(top: Path, home: Path) -> Iterator[Path]:
    if os.path.exists(top) and not os.path.isdir(top):
        yield top
    for parent, folders, names in os.walk(top, followlinks=True):
        if Path(parent) == home or Path(parent).name in _NO_DATA:
            folders.clear()
        else:
            yield Path(parent)
            yield from (Path(parent, name) for name in names if os.path.exists(Path(parent, name)))
