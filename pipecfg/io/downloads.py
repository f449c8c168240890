"""Decides which files are read in their store, and which are downloaded."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from pipecfg.io.files import File
from pipecfg.io.formats.registry import (
    COMPRESSIONS,
    CSV,
    JSON,
    JSON_LINES,
    PARQUET,
    format_by_suffix,
    format_of,
)
from pipecfg.io.locations import Location
from pipecfg.io.notices import report
from pipecfg.io.urls import RemoteFile, RemotePath
from pipecfg.io.workers import has_workers, is_large

if TYPE_CHECKING:
    from pipecfg.io.new_files import NewFiles

Outputs = Callable[[], Collection[str]]  # gives the identities of the files and folders that the run is yet to write


def left_in_store(
    files: list[RemoteFile], format: str | None, outputs: Outputs, new: "NewFiles | None"
) -> list[File] | None:
    """Return the files to read, or the `new` ones, if they are to stay in their store.

    Parquet files do, since a query may need little of them. Text does if it is for the workers to read.
    """
    is_parquet = all(is_plain_parquet(file.name, format) for file in files)
    if is_parquet and files[0].remote.has_ranges and not new and not _will_change(files, outputs):
        return [*files]
    if not has_workers():
        return None
    stamps: dict[File, str] = {file: str(file.version) if file.stamp else uuid4().hex for file in files}
    stamps = {file: stamp for file, stamp in stamps.items() if not (new and new.is_known(file.label, stamp))}
    if not stamps:
        return []
    if not is_large(size := sum(file.size for file in stamps), in_store=True):
        return None
    if not (is_parquet or all(_is_text(file.name, format) for file in files)):
        reason = "the workers read only CSV, JSON and Parquet files"
    elif _will_change(files, outputs):
        reason = "this pipeline also writes there"
    else:
        return new.in_store(stamps) if new else [*files]
    if is_large(size, in_store=False):
        report(f"{files[0].remote.label} goes through the driver, since {reason}")
    return None


def _will_change(files: Sequence[RemoteFile], outputs: Outputs) -> bool:
    place = Location(files[0].remote.label, Path())
    near = [output for each in outputs() if place.overlaps(output := Location(each, Path()))]
    return any(output.overlaps(Location(file.label, Path())) for output in near for file in files)


def _is_text(name: str, format: str | None) -> bool:
    return (format_of(name, format) if format else format_by_suffix(name)) in (CSV, JSON, JSON_LINES)


def is_plain_parquet(name: str, format: str | None) -> bool:
    found = format_of(name, format) if format else format_by_suffix(name)
    return found is PARQUET and not name.lower().endswith(COMPRESSIONS)


def download_new(remote: RemotePath, root: str, versions: Mapping[str, object], new: "NewFiles") -> list[File]:
    """Return copies of the new files. One whose version the run knows is not downloaded."""

    @cache
    def fetch(name: str) -> File:
        return remote.download(root, [name], held_bytes=1 << 16)[0]

    return [
        fetch(name)
        for name, version in versions.items()
        if new.wants(remote.label_of(name), str(version), partial(fetch, name))
    ]
