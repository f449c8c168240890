"""From a file name, folder, glob or URL to the files that it means."""

import glob
import os
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from pipecfg.errors import DataError, NotFound
from pipecfg.io.archives import unpack
from pipecfg.io.files import File, hold
from pipecfg.io.formats.suffixes import format_by_suffix, format_of
from pipecfg.io.locations import is_url
from pipecfg.io.urls import Remote
from pipecfg.security.confinement import guard

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class MissingFile(NotFound):
    """Nothing is found at a location."""


def find_files(location: str, folder: Path, format: str | None) -> list[File]:
    """The files to read, unpacked and in name order. `format` picks among those of a folder or an archive."""
    files = _download(Remote(location), format) if is_url(location) else _local(location, folder, format)
    return [member for file in files for member in _tables_in(file, format)]


def _download(remote: Remote, format: str | None) -> list[File]:
    if (listing := remote.listing()) is None:
        return remote.download()
    root, paths = listing[0], [path for path in map(Path, listing[1]) if not _is_in_bookkeeping(path)]
    if not (paths := _tables_among(paths, format)):
        raise DataError(f"no file to read was found at {remote.label}")
    files = remote.download(root, [path.as_posix() for path in paths])
    for file, path in zip(files, paths, strict=True):
        file.partition = _partition(path.parts[:-1])
    return files


def _local(location: str, folder: Path, format: str | None) -> list[File]:
    folder, typed = guard().read(location, folder), Path(os.path.expanduser(location))
    if os.path.isdir(folder / typed):
        root, paths = typed, _below(typed, folder, format)
    elif os.path.exists(folder / typed):
        root, paths = typed.parent, [typed]
    else:
        root = Path(*takewhile(lambda part: glob.escape(part) == part, typed.parts))
        paths = sorted(set(_matches(typed, folder, format)))
    if not paths:
        raise _missing(location, folder)
    files = hold([(path.as_posix(), folder / path) for path in paths])
    for file, path in zip(files, paths, strict=True):
        file.partition = _partition(path.parts[len(root.parts) : -1])
    return files


def _matches(pattern: Path, folder: Path, format: str | None) -> Iterator[Path]:
    for match in map(Path, glob.glob(str(pattern), root_dir=folder, recursive=True)):
        if _is_bookkeeping(match.name, is_folder=(folder / match).is_dir()):
            continue
        if (folder / match).is_dir():
            if "**" not in pattern.parts:  # which finds the files below by itself
                yield from _below(match, folder, format)
        else:
            yield match


def _below(top: Path, folder: Path, format: str | None) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise DataError(f"{top} cannot be read: {error}") from error

    paths: list[Path] = []
    for parent, folders, names in os.walk(folder / top, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not _is_bookkeeping(name, is_folder=True)]
        inner = top / Path(parent).relative_to(folder / top)
        paths += [inner / name for name in names if not _is_bookkeeping(name, is_folder=False)]
    return _tables_among(paths, format)


def _tables_among(paths: list[Path], format: str | None) -> list[Path]:
    tables = [path for path in paths if _is_table(path.name, format) or path.suffix.lower() == ".zip"]
    return sorted(tables or [path for path in paths if format and not format_by_suffix(path.name)])


def _tables_in(file: File, format: str | None) -> list[File]:
    members = unpack(file)
    return [member for member in members if _is_table(member.name, format)] or members


def _is_table(name: str, format: str | None) -> bool:
    found = format_by_suffix(name)
    wanted = found is not None if format is None else found == format_of(name, format)
    return wanted and Path(name).stem.lower() not in ("readme", "license", "licence")


def _is_in_bookkeeping(path: Path) -> bool:
    return _is_bookkeeping(path.name, False) or any(_is_bookkeeping(name, True) for name in path.parts[:-1])


def _is_bookkeeping(name: str, is_folder: bool) -> bool:
    """Hidden files, Excel's lock files, and what Spark leaves beside its output."""
    if name.startswith("_") and "=" not in name:
        return is_folder or "." not in name
    return name.startswith((".", "~$"))


def _partition(folders: tuple[str, ...]) -> dict[str, str | None]:
    pairs = (name.split("=", 1) for name in folders if "=" in name[1:])
    return {unquote(key): None if value == NULL_PARTITION else unquote(value) for key, value in pairs}


def _missing(location: str, folder: Path) -> MissingFile:
    if os.path.isdir(folder / os.path.expanduser(location)):
        return MissingFile(f"the folder '{location}' holds no file to read", location)
    # Suggest a neighbour of the first part of the path that does not exist.
    parts = Path(location).parts
    found = 0
    while found < len(parts) - 1 and os.path.isdir(folder / os.path.expanduser(Path(*parts[: found + 1]))):
        found += 1
    try:
        names = os.listdir(folder / os.path.expanduser(Path(*parts[:found])))
    except OSError:
        names = []
    others = [Path(*parts[:found], name, *parts[found + 1 :]) for name in names if not name.startswith(".")]
    others = [other for other in others if guard().shows(folder / other)]
    among = [other.as_posix() for other in others if os.path.exists(folder / os.path.expanduser(other))]
    problem = f"no file matches '{location}'" if "*" in location else f"file '{location}' not found"
    return MissingFile(problem, location, among)
