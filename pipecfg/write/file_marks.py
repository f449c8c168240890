"""The marks of a single file, and of a folder of files.

A local file has its tag in an extended attribute. A file that has lost that, or never had it, is known by its content:
an entry describes the file after its commit and, until that is known to have taken place, the one before it too.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar

import polars as pl
from xxhash import xxh3_64_hexdigest, xxh3_128

from pipecfg.errors import DataError
from pipecfg.formats.archives import unpack
from pipecfg.formats.registry import COMPRESSIONS
from pipecfg.protocols import MarkMove
from pipecfg.security.confinement import guard
from pipecfg.storage.files import DiskFile, File, Spool
from pipecfg.storage.folder_changes import MANIFEST, MARKS, half_written_error
from pipecfg.storage.lookups import Denied
from pipecfg.storage.staging import StagingFolder, restore_swapped
from pipecfg.write.mark_entries import Entries, Marks, Tag, moved, place_of
from pipecfg.write.targets import RemoteTarget, WriteTarget
from pipecfg.write.tasks import PartFolder, StoredFile, Workspace

Value = TypeVar("Value")

SAMPLED_ROWS = 16  # at each end of a file
_ATTRIBUTE = "user.pipecfg.marks"
_CHUNK = 8 << 20


class Content(NamedTuple):
    """What a file is known by. A compressed one is described as if it were not."""

    size: int
    digest: str
    rows: list[str]  # the digests of its first and last lines


class Version(NamedTuple):
    marks: Marks
    content: Content


class FileMarks:
    """The marks of a file. Those who change them hold its lock."""

    def __init__(self, target: WriteTarget, part_folder: PartFolder | None = None) -> None:
        self._target, self._part_folder = target, part_folder
        files, path = place_of(target)
        self._entries = Entries(target.label, files, *_above_partitions(path))
        self._local = path if isinstance(path, Path) else None
        self._marks: Marks = {}  # after the commit
        self._before: Version | None = None
        self._latest: Tag | None = None

    def read(self) -> Marks:
        return self._look(is_load=True)[0]

    def move(self, moves: Sequence[MarkMove]) -> None:
        if self._target.stamp():
            with _locked(self._target, as_folder=False) as stage:
                if self.begin(moves):
                    self.commit(stage, None)

    def begin(self, moves: Sequence[MarkMove]) -> bool:
        """Work out the marks for a commit. Return False if it has taken place already."""
        try:
            marks, content = self._look(is_load=bool(moves))
        except Denied:
            if moves:
                raise
            return True  # credentials that reach only the file itself
        if (after := moved(self._target.label, marks, moves)) is None:
            return False
        if marks or after:
            content = content or self._describe(self._target.file())
            self._marks, self._before = after, content and Version(marks, content)
        return True

    def commit(self, stage: StagingFolder, new: StoredFile | None, appends: bool = False) -> None:
        """Put the new file, if there is one, in the target's place, with the marks."""
        before, marks, tag = self._before, self._marks, self._entries.new_tag(self._latest)
        if new is None:
            if before and before.marks != marks:
                self._settle(tag, Version(marks, before.content))
        elif marks or before:
            content = self._describe(new)
            assert content
            self._entries.write(tag, marks, content=content, before=before, appends=appends, stamp=None)
            _set_tag(new, tag)
            self._target.put_file(stage, new)
            with suppress(DataError):  # without this, the entry still shows which of the two files is there
                self._settle(tag, Version(marks, content))
        else:
            if self._latest:  # the entries are those of a file that is gone
                self._entries.clear()
            self._target.put_file(stage, new)

    def _settle(self, tag: Tag, version: Version) -> None:
        """Write the entry of the file that is in place."""
        self._entries.write(tag, version.marks, content=version.content, stamp=self._target.stamp())
        if _set_tag(self._local, tag):
            _set_tag(self._entries.path(tag), tag)  # a copy of the folder that loses the file's tag loses this too
        elif _tag_of(self._local) not in (None, tag):
            raise DataError(f"cannot move the marks of {self._target.label}: its attributes cannot be changed")
        self._entries.tidy(tag)

    def _look(self, *, is_load: bool) -> tuple[Marks, Content | None]:
        """Return the file's marks, and its content if that is known without reading it again."""
        self._latest = latest = max(self._entries.tags(), default=None)
        tag = _tag_of(self._local)
        if not (latest or tag) or not (stamp := self._target.stamp()):
            return {}, None
        if tag and (entry := self._entries.read(tag)):
            return entry["marks"], None
        if tag and is_load:  # as when it has been moved by itself
            raise self._entries.unreadable(tag, "is missing")
        if latest is None:
            return {}, None
        if (entry := self._entries.read(latest)) is None:
            raise self._entries.unreadable(latest, "is missing")
        if entry["stamp"] == stamp and not self._local:
            return entry["marks"], Content(*entry["content"])
        is_other_file = _tag_of(self._entries.path(latest)) is not None
        return self._run(partial(_recognize, self._target.name, self._target.file(), entry, is_other_file))

    def _describe(self, file: StoredFile) -> Content | None:
        return self._run(partial(_describe, self._target.name, file))

    def _run(self, task: Callable[[Workspace], Value]) -> Value:
        """Run a task that reads a file: on a worker, if it is in a store and there are any."""
        if folder := self._part_folder:
            return (folder if folder.store else folder.here()).run(task)
        spool, store = Spool(), self._target if isinstance(self._target, RemoteTarget) else None
        try:
            return PartFolder(self._target.label, spool.folder, store).run(task)
        finally:
            spool.remove()


def _describe(name: str, stored: StoredFile, space: Workspace) -> Content | None:
    path = space.find(stored)
    return _content_of(_unpacked(name, path)) if path else None


def _recognize(
    name: str, stored: StoredFile, entry: Mapping[str, Any], is_other_file: bool, space: Workspace
) -> tuple[Marks, Content | None]:
    """Return the marks of a file without a tag, and its content. It keeps them while it has a row that it had."""
    if (path := space.find(stored)) is None:
        return {}, None
    now = _content_of(file := _unpacked(name, path))
    after = Version(entry["marks"], Content(*entry["content"]))
    before = Version(entry["before"][0], Content(*entry["before"][1])) if entry.get("before") else None
    for version in filter(None, (before, after)):
        if now.digest == version.content.digest:
            return version.marks, now
    wanted = {*after.content.rows, *(before.content.rows if before else ())}
    found = wanted.intersection(_rows_in(file))
    if before and before.marks != after.marks:
        # Any other write may be done again, so only an append has to be sure.
        added = set(after.content.rows[-SAMPLED_ROWS:]).difference(before.content.rows)
        if entry["appends"] and (added & found or _content_of(file, after.content.size) == after.content):
            return after.marks, now
        after = before
    has_landed = bool(entry["stamp"] or before)
    may_be_emptied = has_landed and not is_other_file and not (now.rows and after.content.rows)
    return after.marks if found or may_be_emptied else {}, now


def _unpacked(name: str, path: Path) -> File:
    file = DiskFile(name, path, keep_open=False)
    members = unpack(file) if file.size and PurePath(name).suffix.lower() in COMPRESSIONS else ()
    return members[0] if members else file


def _content_of(file: File, limit: int | None = None) -> Content:
    """Describe a file, or as many of its first bytes as `limit` says."""
    digest, size, first, last = xxh3_128(), 0, b"", b""
    with file.open() as stream:
        while chunk := stream.read(_CHUNK if limit is None else min(_CHUNK, limit - size)):
            digest.update(chunk)
            size, first, last = size + len(chunk), first or chunk, (last + chunk[-_CHUNK // 8 :])[-_CHUNK // 8 :]
    if first.startswith(b"PAR1") and last.endswith(b"PAR1") and isinstance(file, DiskFile):
        rows = pl.scan_parquet(file.path, glob=False, hive_partitioning=False).select(pl.len()).collect().item()
        return Content(size, digest.hexdigest(), [digest.hexdigest()] * bool(rows))
    head = _row_digests(first.split(b"\n", SAMPLED_ROWS + 1)[_header_lines(first) : SAMPLED_ROWS + 1])
    lines = last.rstrip().rsplit(b"\n", SAMPLED_ROWS)
    is_whole = len(last) == size and len(lines) <= SAMPLED_ROWS
    tail = _row_digests(lines[_header_lines(first) if is_whole else 1 :])
    return Content(size, digest.hexdigest(), [*head, *tail])


def _rows_in(file: File) -> Iterator[str]:
    with file.open() as stream:
        lines = iter(stream.readline, b"")
        first = next(lines, b"")
        yield from _row_digests(islice(chain([first], lines), _header_lines(first), None))


def _header_lines(start: bytes) -> int:
    return 0 if start.lstrip().startswith(b"{") else 1


def _row_digests(lines: Iterable[bytes]) -> Iterator[str]:
    """Yield a digest of each line, without the quotes and spaces that another program may write otherwise."""
    return map(xxh3_64_hexdigest, filter(None, (line.translate(None, b'" \r\n') for line in lines)))


def _tag_of(file: PurePath | None) -> Tag | None:
    if isinstance(file, Path) and hasattr(os, "getxattr"):
        with suppress(OSError):  # the file's content tells instead
            return Tag.parse(os.getxattr(file, _ATTRIBUTE).decode(errors="replace"))
    return None


def _set_tag(file: PurePath | str | None, tag: Tag) -> bool:
    if isinstance(file, Path) and hasattr(os, "setxattr"):
        with suppress(OSError):  # the file system has no such attributes
            os.setxattr(file, _ATTRIBUTE, str(tag).encode())
            return True
    return False


class FolderMarks:
    """The marks of a folder. Those who change them hold its lock.

    Its tag is the name of an empty file. Its entries lie beside it, since Polars reads each other file of a folder.
    """

    def __init__(self, target: WriteTarget, *, may_recover: bool = True) -> None:
        self._target, self._may_recover = target, may_recover
        self._files, self._path = place_of(target)
        top, name = _above_partitions(self._path)
        self._places = [Entries(target.label, self._files, top, name)]
        if isinstance(target, RemoteTarget):  # whose credentials may not reach above it
            inside = Entries(target.label, self._files, self._path, name)
            self._places = [*self._places, inside] if top.parts else [inside]
        self._tags: list[Tag] = []
        self._marks: Marks | None = None  # after the commit, if it moves any

    def read(self) -> Marks:
        if isinstance(self._path, Path) and self._may_recover:
            restore_swapped(self._path)
        if MANIFEST in (names := self._files.names(self._path)):
            if not self._may_recover:
                raise half_written_error(self._target.label)
            with _locked(self._target, as_folder=True):  # which finishes a write that was cut off
                names = self._files.names(self._path)
        return self._marks_among(names)

    def move(self, moves: Sequence[MarkMove]) -> None:
        with _locked(self._target, as_folder=True):
            if self.begin(moves):
                self.commit_alone()

    def begin(self, moves: Sequence[MarkMove]) -> bool:
        """Work out the marks for a commit. Return False if it has taken place already."""
        if not moves:
            return True
        self._marks = moved(self._target.label, self._marks_among(self._files.names(self._path)), moves)
        return self._marks is not None

    def commit(self, stage: StagingFolder, new: Mapping[str, StoredFile], kept: Collection[str]) -> None:
        """As `WriteTarget.put_folder`, with the marks."""
        if self._marks is None:
            self._target.put_folder(stage, new, kept)
            return
        with self._new_entry(self._marks) as name:
            (empty := stage.folder / MARKS).touch()
            self._target.put_folder(stage, {**new, name: empty}, kept)

    def commit_alone(self) -> None:
        """Move the marks without any rows. A folder that is not there gets none."""
        if self._marks is not None and self._files.names(self._path):
            with self._new_entry(self._marks) as name:
                self._files.write(self._path / name, b"")

    @contextmanager
    def _new_entry(self, marks: Marks) -> Iterator[str]:
        """Write an entry, and give the name of the empty file that makes it count. The highest number does."""
        places = self._places[-1:] if guard().confines else self._places
        tag = places[0].new_tag(*self._tags)
        try:
            (entries := places[0]).write(tag, marks)
        except Denied:
            (entries := places[-1]).write(tag, marks)
        yield f"{MARKS}-{tag}"
        with suppress(DataError):
            for old in self._tags:
                self._files.delete(self._path / f"{MARKS}-{old}")
        entries.tidy(tag)

    def _marks_among(self, names: Iterable[str]) -> Marks:
        tags = (Tag.parse(name.removeprefix(f"{MARKS}-")) for name in names if name.startswith(f"{MARKS}-"))
        self._tags = sorted(filter(None, tags))
        if not self._tags:
            return {}
        for entries in reversed(self._places):
            if entry := entries.read(self._tags[-1]):
                return dict(entry["marks"])
        raise self._places[0].unreadable(self._tags[-1], "is missing")


def _above_partitions(path: PurePath) -> tuple[PurePath, str]:
    """Return the folder for a target's entries, which is no part of a partitioned table, and its name from there."""
    inner = path
    while "=" in inner.name[1:] or "=" in inner.parent.name[1:]:
        inner = inner.parent
    return inner.parent, path.relative_to(inner.parent).as_posix()


@contextmanager
def _locked(target: WriteTarget, as_folder: bool) -> Iterator[StagingFolder]:
    stage = target.stage(as_folder)
    try:
        with target.lock(stage):
            yield stage
    finally:
        stage.remove()
