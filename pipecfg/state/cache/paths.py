"""Find the files that a text may name: a path, a folder, a glob, or the cells of a table."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pipecfg.state.cache.digests import Uncacheable, path_digest

MAX_FILES = 20_000  # for one text
SAMPLE_CELLS = 200  # at the top of a column; one of them must name a file
IGNORED_FOLDERS = {".git", ".pipecfg", ".venv", "__pycache__", ".ipynb_checkpoints"}
_LOCAL_URL = re.compile(r"^(file://|(sqlite|duckdb)(\+\w+)?:///)")
_URL = re.compile(r"[A-Za-z][\w+:.-]*://\S+")


def is_remote(text: str) -> bool:
    return bool(_URL.fullmatch(text)) and not _LOCAL_URL.match(text)


def file_digests(texts: Iterable[str], folders: Iterable[Path], home: Path) -> dict[str, str]:
    """Return a digest for each file that the texts name. A relative path may start at any of the folders."""
    paths = {path for folder in set(folders) for text in texts for path in expand_path(text, folder, home)}
    digests = {}
    for path in sorted(paths):
        try:
            if not (path.is_file() or path.is_dir()):
                raise Uncacheable(f"{path.name} is not an ordinary file")
            digests[str(path)] = path_digest(path) if path.is_file() else "a folder"
        except OSError as error:
            raise Uncacheable(f"{path.name} cannot be read: {error.strerror}") from error
    return digests


def expand_path(text: str, folder: Path, home: Path) -> list[Path]:
    """Return the files that the text names, and the folders that hold them."""
    if not text.strip("/") or len(text) > 1024 or not text.isprintable():
        return []
    if _LOCAL_URL.match(text):
        text = unquote(_LOCAL_URL.sub("", text).partition("?")[0])
    location = os.path.expanduser(text)
    if os.path.exists(folder / location):
        matches: Iterable[str] = [location, f"{location}-wal"]  # SQLite keeps its latest rows beside the database
    else:
        matches = glob.iglob(location, root_dir=folder, recursive=True) if glob.escape(location) != location else []
    found = (path for match in matches for path in _walk(folder / match, home))
    paths = list(islice(found, MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        raise Uncacheable(f"'{text}' names more than {MAX_FILES:,} files")
    return paths


def _walk(top: Path, home: Path) -> Iterator[Path]:
    if os.path.exists(top) and not os.path.isdir(top):
        yield top
    for parent, folders, names in os.walk(top, followlinks=True):
        if Path(parent) == home or Path(parent).name in IGNORED_FOLDERS:
            folders.clear()
        else:
            yield Path(parent)
            yield from (Path(parent, name) for name in names if os.path.exists(Path(parent, name)))


def paths_in_cells(table: Any, folders: Collection[Path]) -> set[str]:
    """Return the texts of each column whose first cells name an existing file."""
    paths: set[str] = set()
    for column in _text_columns(table):
        first = _candidate_paths(column.head(SAMPLE_CELLS))
        if any(os.path.isfile(folder / os.path.expanduser(text)) for text in first for folder in folders):
            paths |= _candidate_paths(column)
    if len(paths) > MAX_FILES:
        raise Uncacheable(f"a table names more than {MAX_FILES:,} files")
    return paths


def _candidate_paths(column: Any) -> set[str]:
    cells = (str(cell) for cell in column.to_list() if isinstance(cell, str | Path))
    return {text for text in cells if text.isprintable() and any(map(str.isalnum, text))}


def _text_columns(table: Any) -> Iterator[Any]:
    import polars as pl

    from pipecfg.tables.table import PandasTable

    if isinstance(table, PandasTable):
        yield from (column.dropna() for _, column in table.flat().items() if column.dtype.kind in "OU")
    elif table.open or pl.String in table.plan.columns.values():
        yield from (column.drop_nulls() for column in table.collect() if column.dtype == pl.String)
