"""Strategies that load and save files as they are."""

import glob
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pipecfg.content import Content, Contents
from pipecfg.errors import DataError, UsageError
from pipecfg.io.atomic.places import OnDisk
from pipecfg.io.discovery import _missing
from pipecfg.io.locations import is_url
from pipecfg.protocols import StepContext, Table, UnknownUntilRun, Validator, traits
from pipecfg.security.confinement import guard

MAX_LOADED_BYTES = 2 << 30


def _check_path(path: str) -> None:
    if is_url(path):
        raise UsageError("'path' must be a local path; `request` fetches from a URL and sends to one")
    if not path or "\0" in path:
        raise UsageError("'path' must name a file or a folder")


LocalPath = Annotated[str, Validator(_check_path)]


@traits(plans=True, takes_input=False, reads="path")
def load(context: StepContext, *, path: LocalPath) -> Content | Contents:
    """Load a file of any kind as a content object; or a folder or glob as a collection of them, in name order.

    Each has `name`, `size`, `mime_type`, `created`, `modified` and `data`.

    - load: orders.csv
    - load: "exports/*.csv"
    """
    if not context.pending.dry:
        context.flush()  # this may be what an earlier step writes
    with _explained(f"{path} cannot be read"):
        guard().read(path, context.folder)
        is_one = context.path(path).is_file()
        files = {Path(path).name: context.path(path)} if is_one else _files_at(Path(path), context)
        if not files:
            raise _missing(path, context.folder)
        if context.pending.dry:
            raise UnknownUntilRun
        if sum(file.stat().st_size for file in files.values()) > MAX_LOADED_BYTES:
            raise DataError(f"{path} is too large: one `load` holds at most {MAX_LOADED_BYTES >> 30} GB")
        loaded = [_content_of(name, files[name]) for name in sorted(files)]
    return loaded[0] if is_one else Contents(loaded, path)


def _files_at(typed: Path, context: StepContext) -> dict[str, Path]:
    """By their names below the folder, or below the part of the glob that has no wildcard."""
    if (top := context.path(typed)).is_dir():
        found = list(_below(top))
    else:
        root = Path(*takewhile(lambda part: glob.escape(part) == part, typed.parts))
        top, pattern = context.path(root), typed.relative_to(root)
        found = [top / each for each in glob.glob(str(pattern), root_dir=top, recursive=True) if pattern.parts]
        if "**" not in pattern.parts:  # which finds the files below by itself
            found += [file for match in found if context.path(match.absolute()).is_dir() for file in _below(match)]
    files = {file.relative_to(top).as_posix(): context.path(file.absolute()) for file in found}
    return {name: file for name, file in files.items() if file.is_file()}


def _below(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if not entry.name.startswith("."):
            yield from _below(entry) if entry.is_dir() and not entry.is_symlink() else [entry]


def _content_of(name: str, file: Path) -> Content:
    status = file.stat()
    born = getattr(status, "st_birthtime", min(status.st_ctime, status.st_mtime))  # Linux does not tell
    created, modified = (datetime.fromtimestamp(moment, UTC) for moment in (born, status.st_mtime))
    return Content(name, file.read_bytes(), created=created, modified=modified)


@traits(passes_on=True, writes="path")
def save(context: StepContext, *, input: Any = None, path: LocalPath) -> Any:
    """Save a content object, text or bytes as a file, or a collection into a folder, and hand it on.

    One object goes into a folder, under its own name, if the path is a folder or ends in `/`.

    - save: {input: Done, path: out/status.txt}
    """
    target = context.path(path)
    with _explained(f"cannot write {path}"):
        is_folder = path.endswith(("/", os.sep)) or target.is_dir()
        if isinstance(input, list | tuple) and all(isinstance(each, Content) for each in input):
            _save_into(path, input, context)
        elif not isinstance(input, Content | str | bytes | bytearray):
            kind = "a table, which `write` takes" if isinstance(input, Table) else type(input).__name__
            raise UsageError(f"the input must be a content object, a list of them, text or bytes, not {kind}")
        elif not is_folder:
            with _staged(path, target) as staged:
                staged.write_bytes((input if isinstance(input, Content) else Content(path, input)).data)
            context.wrote(path)
        elif isinstance(input, Content):
            _save_into(path, [input], context)
        else:
            raise UsageError(f"{path} is a folder, and text or bytes have no name; name a file in it")
    return input


def _save_into(label: str, contents: Sequence[Content], context: StepContext) -> None:
    if not contents:
        return
    folder = Path(os.path.realpath(context.path(label)))
    files = _targets(label, folder, contents, context)
    if folder.exists():
        _add_to_folder(files)
    else:
        with _staged(label, folder, as_folder=True) as staged:
            for target, content in files.items():
                (file := staged / target.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content.data)
    context.wrote(Path(label, contents[0].name).as_posix() if len(contents) == 1 else label)


def _targets(label: str, folder: Path, contents: Sequence[Content], context: StepContext) -> dict[Path, Content]:
    """Where each goes. Whatever could stop one of them is found here, before any is written."""
    files: dict[Path, Content] = {}
    for content in contents:
        name = PureWindowsPath(content.name)  # which splits at both kinds of slash
        is_plain = name.parts and not name.root and ".." not in name.parts and "\0" not in content.name
        target = Path(os.path.realpath(folder / content.name)) if is_plain else folder
        if folder not in target.parents:
            raise DataError(f"the name {content.name!r} does not lead to a file inside {label}")
        guard().write(folder / content.name)
        if target in files:
            raise DataError(f"two files are named {content.name!r}; give each its own name")
        files[target] = content
    for target, content in files.items():
        nearest = next(each for each in (target, *target.parents) if each.exists())
        if target.is_dir() or (nearest != target and not nearest.is_dir()) or files.keys() & set(target.parents):
            raise DataError(f"cannot write {content.name!r} into {label}: a file and a folder would have one name")
        if not all(os.access(each, os.W_OK) for each in (nearest, *[target.parent] * (nearest == target))):
            raise DataError(f"cannot write {content.name!r} into {label}: it is read-only")
    return files


def _add_to_folder(files: dict[Path, Content]) -> None:
    """All are on the disk before the first is moved into place. They share a stage, as each holds a descriptor."""
    first = next(iter(files))
    waiting = OnDisk(files[first].name, first).stage(as_folder=False)
    try:
        for number, content in enumerate(files.values()):
            (waiting.folder / str(number)).write_bytes(content.data)
        for number, (target, content) in enumerate(files.items()):
            with _staged(content.name, target) as staged:
                shutil.move(waiting.folder / str(number), staged)
    finally:
        waiting.remove()


@contextmanager
def _staged(label: str, target: Path, as_folder: bool = False) -> Iterator[Path]:
    place = OnDisk(label, target)
    stage = place.stage(as_folder)
    try:
        yield stage.path
        place.commit(stage)
    finally:
        stage.remove()


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{what}: {error.strerror}") from error
