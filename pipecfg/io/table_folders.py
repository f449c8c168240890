"""Recognises the folders of Delta Lake and Iceberg tables, whose files also hold deleted rows."""

import os
import re
from collections.abc import Callable, Iterable
from copy import copy
from pathlib import PurePath, PurePosixPath

from pipecfg.errors import DataError, UsageError
from pipecfg.io.formats.base import Format
from pipecfg.io.formats.registry import DELTA
from pipecfg.io.locations import Location
from pipecfg.io.urls import RemotePath
from pipecfg.security.confinement import guard

NamesIn = Callable[[PurePath], Iterable[str]]  # lists the files of a folder

# The subfolder that marks each kind of table, and what a file in it is called.
_MARKERS = {
    "a Delta Lake table": (DELTA.marker, re.compile("")),
    "an Iceberg table": ("metadata", re.compile(r"v?\d+\b.*\.metadata\.json|version-hint\.text")),
}


class InDeltaTable(UsageError):
    """A location takes in files of a Delta table. That is an error unless it has nothing but whole tables."""


def is_table_folder(location: Location, format: Format, remote: RemotePath | None) -> bool:
    """Return whether the location is a table of this format. A store is asked only if there is a `remote`."""
    if location.is_local:
        folder = guard().path(location.local_text, location.folder)
        return os.path.isdir(folder / os.path.expanduser(location.local_text) / format.marker)
    return remote is not None and remote.has_folder(f"{remote.path.rstrip('/')}/{format.marker}")


def refuse_reading(label: str, folders: Iterable[PurePath], names_in: NamesIn) -> None:
    """Raise if any of the folders is in a table."""
    if found := _table_around(folders, names_in):
        kind, marker = found
        start = f"'{label}' takes in files of {kind} ({marker}), which also hold deleted and replaced rows"
        if marker.name == DELTA.marker:
            raise InDeltaTable(f"{start}. Name the table's own folder, unpacked and without other files", label)
        raise UsageError(f"{start}. Export the table to Parquet first", label)


def refuse_writing(label: str, path: PurePath, names_in: NamesIn) -> None:
    """Raise if a plain file or folder at this path would be in a table, or take its place."""
    if found := _table_around([path], names_in):
        advice = "name its own folder, with no other `format`" if found[1].name == DELTA.marker else "write elsewhere"
        raise DataError(f"cannot write {label}: that would damage {found[0]} ({found[1]}); {advice}")


def _table_around(folders: Iterable[PurePath], names_in: NamesIn) -> tuple[str, PurePath] | None:
    for folder in sorted({each for inner in folders for each in (inner, *inner.parents)}):
        for kind, (marker, pattern) in _MARKERS.items():
            if any(map(pattern.match, names_in(folder / marker))):
                return kind, PurePosixPath(folder.name, marker)
    return None


def local_names(folder: PurePath) -> list[str]:
    """Return the names in a folder. One that exists has at least ".", so that an empty marker counts too."""
    try:
        return [".", *os.listdir(folder)]
    except OSError:
        return ["."] if os.path.isdir(folder) else []


def remote_names(remote: RemotePath, folder: PurePath) -> list[str]:
    if not folder.parent.name or "=" in folder.parent.name:  # no table starts there, and each look is a request
        return []
    probe = copy(remote)
    probe.path = folder.as_posix()
    try:
        listing = probe.list_files()
    except DataError:  # credentials may not reach above the location
        return []
    return list(listing[1]) if listing else []
