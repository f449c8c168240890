"""Opens a location as a source of rows, in three calls: `list_location`, `_pick_format` and `_open_as`."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from stat import S_ISREG
from weakref import WeakValueDictionary

import polars as pl
from xxhash import xxh3_64_hexdigest

from pipecfg.column import TEXT
from pipecfg.errors import DataError, UnknownColumn, UsageError
from pipecfg.formats.listing import (
    Listing,
    LocalFile,
    MissingFile,
    Outputs,
    download_files,
    find_local_files,
    hold_files,
    list_location,
    unpack_files,
)
from pipecfg.formats.new_files import NewFiles
from pipecfg.formats.options import ReadOptions
from pipecfg.formats.registry import Format, InDeltaTable, format_of, format_of_file, open_frames
from pipecfg.protocols import Increment, NothingNew, UnknownUntilRun
from pipecfg.storage.files import File, MemoryFile, PreviewFile
from pipecfg.storage.locations import FileStamp, is_url, public_url
from pipecfg.storage.urls import RemoteFile, RemotePath
from pipecfg.tables.source_sink import Source

__all__ = ["OpenSources", "ReadOptions", "open_files", "open_new_files"]

# Two changes within one tick of a file system's clock get the same timestamp. These are safely above the usual ticks.
FINE_TICK_NS = 50_000_000
COARSE_TICK_NS = 2_100_000_000  # where timestamps are whole seconds


class OpenSources:
    """Opens the files of one run, for the checker and for the steps, and parses unchanged local files only once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # What the checker has worked out. The first step that reads the same files takes it over.
        self._previews: dict[Hashable, tuple[Source, list[PreviewFile]]] = {}
        # These may hold their files' bytes, so they last only as long as a table uses them.
        self._in_use: WeakValueDictionary[Hashable, Source] = WeakValueDictionary()
        self._devices: dict[Path, list[File]] = {}  # such as /dev/stdin, which gives its bytes only once

    def open(
        self, location: str, folder: Path, options: ReadOptions, *, head_only: bool, outputs: Outputs = tuple
    ) -> Source:
        """Return the rows at a location. With `head_only`, read just enough to tell the columns, and hold no bytes.

        Raise `UnknownUntilRun` if the head cannot be read alone, as with a URL or a pipe.
        """
        options.check()
        if head_only and is_url(location):
            raise UnknownUntilRun
        listing = list_location(location, folder, options, outputs)
        if not listing.local:
            return _open(listing, options)
        return self._preview(listing, options) if head_only else self._snapshot(listing, options)

    def _preview(self, listing: Listing, options: ReadOptions) -> Source:
        """Open local files for the checker."""
        statuses = _statuses(listing.local)
        if not all(map(_is_regular, statuses)):
            raise UnknownUntilRun
        key = _key(listing, options, statuses)
        with self._lock:
            if key in self._previews:
                return self._previews[key][0]
        files = [PreviewFile(*found) for found in listing.local]
        source = _open(Listing(listing.label, files), options)
        if source.partial:
            whole = Listing(listing.label, [file.stored for file in files])
            return _PartialSource(source, partial(_open, whole, options))
        if key is not None:
            with self._lock:
                self._previews[key] = source, files
        return source

    def _snapshot(self, listing: Listing, options: ReadOptions) -> Source:
        """Open local files for a step, so that their rows stay as they are now."""
        statuses = _statuses(listing.local)
        key = _key(listing, options, statuses)
        with self._lock:
            if (source := self._in_use.get(key)) is not None:
                return source
            source, previews = self._previews.pop(key, (None, []))
        files = self._hold(listing.local, statuses)
        is_unchanged = key is not None and key == _key(listing, options, _statuses(listing.local))
        if source and source.made_of and is_unchanged:
            for preview, file in zip(previews, files, strict=True):
                preview.replace_with(file)
            source.made_of = [file.stored for file in source.made_of[0]], source.made_of[1]
        else:
            source = _open(Listing(listing.label, files), options)
        if len(files) > 1 and _inodes(statuses) != _inodes(_statuses(listing.local)):
            # The folder was swapped, so old and new files may be mixed.
            raise DataError(f"{listing.label} has changed while it was being read; run the pipeline again")
        if is_unchanged:
            with self._lock:
                self._in_use[key] = source
        return source

    def _hold(self, found: Sequence[LocalFile], statuses: Sequence[os.stat_result | None]) -> list[File]:
        if len(found) > 1 or _is_regular(statuses[0]) or not found[0].path.is_relative_to("/dev"):
            return hold_files(found)
        with self._lock:
            if found[0].path not in self._devices:
                self._devices[found[0].path] = hold_files(found)
            return self._devices[found[0].path]


def open_files(location: str, folder: Path, options: ReadOptions) -> Source:
    """Return the rows of a file, folder, glob or URL as they are now. A relative path starts at `folder`."""
    return OpenSources().open(location, folder, options, head_only=False)


def open_in_memory(name: str, content: bytes, options: ReadOptions) -> Source:
    """Return the rows that a file with this name and content would have."""
    return _open(Listing(name, [MemoryFile(name, content)]), options)


def _open(listing: Listing, options: ReadOptions) -> Source:
    listing = replace(listing, files=unpack_files(listing.label, listing.files, options.format))
    return _open_as(_pick_format(listing, options), listing, options)


def _pick_format(listing: Listing, options: ReadOptions) -> Format:
    """Return the one format of the listed files or tables. Refuse the options that it does not take."""
    found = [listing.table_format] if listing.table_format else []
    found += (format_of(file.name, options.format) for file in listing.files)
    if len(names := sorted({format.name for format in found})) > 1:
        message = f"'{listing.label}' holds {' and '.join(names)} files; pick one kind with a glob such as *.{names[0]}"
        raise UsageError(message, listing.label)
    format = listing.table_format or format_of_file(listing.files[0], options)
    options.check_format(format.title or format.name, format.read_options)
    return format


def _open_as(format: Format, listing: Listing, options: ReadOptions) -> Source:
    label, files = listing.label, listing.files
    if format.open_tables and listing.tables:
        return format.open_tables(label, listing.tables, options)
    if format.open_in_store and (in_store := [file for file in files if isinstance(file, RemoteFile)]):
        return format.open_in_store(label, in_store, options)
    if format.open:
        source = format.open(label, files, options)
    elif format.read:
        source = open_frames(format.read, label, files, options)
    else:
        raise UsageError(f"the format '{format.name}' can only be written, not read", label)
    source.made_of = files, (options, format.name, format.version)
    if not format.native_scan:
        source.size = sum(file.size for file in files)
    return source


class _PartialSource(Source):
    """The columns that the head of some files shows. The rest is read only to confirm a fault."""

    def __init__(self, head: Source, open_whole: Callable[[], Source]) -> None:
        self.label, self.columns, self.size, self.partial = head.label, head.columns, head.size, True
        self._open_whole = open_whole

    def scan(self) -> pl.LazyFrame:
        raise UnknownUntilRun

    def confirm(self) -> bool:
        before = self.columns
        if self.partial:
            self.columns, self.partial = self._open_whole().columns, False
        return self.columns != before


def open_new_files(location: str, folder: Path, options: ReadOptions, increment: Increment, outputs: Outputs) -> Source:
    """Return the rows of the files that the increment's mark has not had. Raise `NothingNew` if there is none."""
    options.check()
    new = NewFiles(increment, folder, options)
    try:
        if is_url(location):
            files = download_files(RemotePath(location, options.storage), options.format, outputs, new)
        else:
            found = find_local_files(location, folder, options.format, outputs)
            files = hold_files([file for file in found if not new.is_known(file.label, _stamp(file))])
    except MissingFile:
        files = []
    except InDeltaTable:
        raise UsageError("a Delta Lake table is no inbox of files; give `incremental` a column", location) from None
    if not (files := new.pick(files)):
        raise NothingNew
    options = replace(options, conventions=tuple(increment.conventions.items()), loaded=tuple(new.loaded))
    try:
        source = _open(listing := Listing(public_url(location), files), options)
    except UnknownColumn as error:  # the config does not show which files are new
        more = f" and {len(files) - 1:,} more" * (len(files) > 1)
        raise DataError(f"{files[0].label}{more}: {error}") from None
    # What an earlier batch had as text stays text, though these files may show no reason: 123 after 007.
    declared = {name.casefold() for name, _ in options.types}
    texts = [name for name in increment.texts if source.columns.get(name, TEXT) != TEXT]
    if not (types := tuple((name, "text") for name in texts if name.casefold() not in declared)):
        return source
    try:
        return _open(listing, replace(options, types=options.types + types, codes=tuple(dict(types))))
    except UsageError:  # the format has its own types
        return source


def _stamp(file: LocalFile) -> str:
    """Return a text that any change to the file alters. It is empty if the file was changed just now."""
    state = _state_of([file], _statuses([file]))
    return "" if state is None else xxh3_64_hexdigest(ascii(state).encode())


def _key(listing: Listing, options: ReadOptions, statuses: Sequence[os.stat_result | None]) -> Hashable:
    """Return what two reads that give the same rows have in common, or None if that cannot be told."""
    state = _state_of(listing.local, statuses)
    return None if state is None else (listing.label, options, state)


def _statuses(found: Sequence[LocalFile]) -> list[os.stat_result | None]:
    statuses: list[os.stat_result | None] = []
    for file in found:
        try:
            statuses.append(os.stat(file.path))
        except OSError:  # reading the file reports it
            statuses.append(None)
    return statuses


def _inodes(statuses: Sequence[os.stat_result | None]) -> list[int | None]:
    return [status.st_ino if status else None for status in statuses]


def _is_regular(status: os.stat_result | None) -> bool:
    """Return whether this is a file with a name, unlike a pipe or the temporary file of a shell's here-document."""
    return status is not None and S_ISREG(status.st_mode) and status.st_nlink > 0


def _state_of(found: Sequence[LocalFile], statuses: Sequence[os.stat_result | None]) -> Hashable:
    """Return a value that any change to the files would alter, or None if there is no such value yet."""
    now, states = time.time_ns(), []
    for file, status in zip(found, statuses, strict=True):
        if status is None or not _is_regular(status):
            return None
        stamp = FileStamp.of(status)
        changed = max(stamp.modified, stamp.changed)
        if now - changed < (FINE_TICK_NS if changed % 10**9 else COARSE_TICK_NS):
            return None
        states.append((file.label, tuple(stamp)))  # marks hold a digest of its text
    return tuple(states)
