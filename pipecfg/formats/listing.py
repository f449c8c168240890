"""Lists the files or the tables that a file name, folder, glob or URL stands for."""

import glob
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePath, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from pipecfg.errors import DataError, NotFound, UsageError
from pipecfg.formats.archives import unpack
from pipecfg.formats.left_out import (
    head_of_file,
    head_of_path,
    is_bookkeeping,
    is_in_bookkeeping,
    is_table,
    refuse_data,
    tables_among,
    without_strays,
)
from pipecfg.formats.registry import (
    COMPRESSIONS,
    CSV,
    DELTA,
    JSON,
    JSON_LINES,
    PARQUET,
    Format,
    InDeltaTable,
    format_by_suffix,
    format_of,
    is_table_folder,
    local_names,
    refuse_reading,
    remote_names,
)
from pipecfg.protocols import report
from pipecfg.security.confinement import guard
from pipecfg.storage.files import File, snapshot
from pipecfg.storage.folder_changes import MANIFEST, half_written_error
from pipecfg.storage.locations import Location, is_url, public_url
from pipecfg.storage.lookups import local_kind
from pipecfg.storage.urls import RemoteFile, RemotePath
from pipecfg.storage.workers import has_workers, is_large, start_workers

if TYPE_CHECKING:
    from pipecfg.formats.new_files import NewFiles
    from pipecfg.formats.options import ReadOptions

Outputs = Callable[[], Collection[str]]  # gives the identities of the files and folders that the run is yet to write
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class MissingFile(NotFound):
    """Nothing is found at a location."""


class LocalFile(NamedTuple):
    """A file that has been found, but not opened."""

    label: str
    path: Path
    partition: dict[str, str | None]


@dataclass(frozen=True)
class Listing:
    """What a location has for `read`: files that are open, local ones that are not yet, or tables such as Delta's."""

    label: str  # the location, without any password
    files: Sequence[File] = ()
    local: Sequence[LocalFile] = ()
    tables: Sequence[Location] = ()
    table_format: Format | None = None


class _Expansion(NamedTuple):
    """What a location names directly. Its paths are spelled as the user would, so relative ones start at `base`."""

    base: Path
    root: Path  # the folder, or the part of the glob that has no wildcard
    files: list[Path]
    folders: list[Path]
    is_glob: bool = False


def list_location(location: str, folder: Path, options: "ReadOptions", outputs: Outputs) -> Listing:
    """Return what `read` takes in at a location. A URL's files are downloaded, unless they can be read in parts."""
    label, remote = public_url(location), None
    if is_url(location):
        start_workers()  # which takes seconds, as listing and sampling do
        remote = RemotePath(location, options.storage)
    named = format_of(location, options.format) if options.format else None
    if named and named.open_tables and named is not DELTA:
        return Listing(label, tables=[Location(location, folder)], table_format=named)
    if is_table_folder(Location(location, folder), DELTA, remote):
        tables = [location]
    elif named is DELTA:
        if not (tables := _find_delta_tables(location, folder, remote)):
            raise MissingFile(f"no Delta Lake table was found at {label}", location)
    else:
        try:
            if remote:
                return Listing(label, download_files(remote, options.format, outputs))
            return Listing(label, local=find_local_files(location, folder, options.format, outputs))
        except InDeltaTable:
            if not (tables := _find_delta_tables(location, folder, remote)):
                raise
    if named not in (None, DELTA):
        raise UsageError(f"{label} is a Delta Lake table; leave `format` out", "format")
    return Listing(label, tables=[Location(table, folder) for table in tables], table_format=DELTA)


def list_files(location: str, folder: Path, outputs: Outputs = tuple) -> dict[str, Path]:
    """Return the files of any kind at a local location, in name order, by their names below the folder or glob.

    Within a folder, hidden files and links to folders are left out. Raise `MissingFile` if there is no file.
    """
    base, root, files, folders, is_glob = _expand(location, folder)
    for top in folders:
        files += _walk(top, base, skip=lambda name, is_folder: name.startswith("."), follow_links=False)
    if is_glob or folders:
        files = _without_outputs(location, files, root, partial(_identity, base), outputs)
        _refuse_half_written(location, _real_folders(base, [*folders, *(path.parent for path in files)]), local_kind)
    regular = {path: whole for path in files if (whole := base / path).is_file()}
    if is_glob or folders:
        _refuse_broken_links(base, [path for path in files if path not in regular])
    found = {"/".join(path.parts[len(root.parts) :]): whole for path, whole in regular.items()}
    if not found:
        raise _missing(location, base)
    return dict(sorted(found.items()))


def find_local_files(location: str, folder: Path, format: str | None, outputs: Outputs = tuple) -> list[LocalFile]:
    """Return the files for `read`, in name order. `format` picks among those of a folder."""
    expansion = _expand(location, folder)
    base, depth = expansion.base, len(expansion.root.parts)
    paths = without_strays(
        location, _files_to_read(location, expansion, format, outputs), format, partial(head_of_path, base)
    )
    return [LocalFile(path.as_posix(), base / path, values_in(path.parts[depth:-1])) for path in paths]


def _find_delta_tables(location: str, folder: Path, remote: RemotePath | None) -> list[str]:
    """Return the tables that a folder or a glob takes in, if it takes in their logs, and no table's file besides."""
    if remote:
        names, label_of = list((remote.list_files() or ("", {}))[1]), remote.label_of
    else:
        names, root = list(list_files(location, folder)), _expand(location, folder).root
        label_of = lambda path: (root / path).as_posix()  # noqa: E731
    paths = list(map(Path, names))
    tables = {Path(*path.parts[: path.parts.index(DELTA.marker)]) for path in paths if DELTA.marker in path.parts}
    others = (path for path in paths if tables.isdisjoint(path.parents) and not is_in_bookkeeping(path))
    if any(is_table(path.name, None) for path in others):
        return []
    return [label_of("/".join(table.parts)) for table in sorted(tables)]


def hold_files(found: Sequence[LocalFile]) -> list[File]:
    """Open the files so that their bytes stay as they are now."""
    files = snapshot([(local.label, local.path) for local in found])
    for file, local in zip(files, found, strict=True):
        file.partition = local.partition
    return files


def unpack_files(label: str, files: Sequence[File], format: str | None) -> list[File]:
    """Replace each archive by the tables in it. `format` picks among an archive's members."""
    tables: list[File] = []
    for file in files:
        if os.path.splitext(file.name.lower())[1] not in COMPRESSIONS:
            tables.append(file)
            continue
        if len(members := unpack(file)) > 1:
            paths = [PurePosixPath(member.label.removeprefix(f"{file.label}/")) for member in members]
            refuse_reading(label, {path.parent for path in paths}, partial(_member_names, paths))
        taken = [member for member in members if is_table(member.name, format)]
        refuse_data(
            label,
            [member for member in members if member not in taken and not format_by_suffix(member.name)],
            taken,
            head_of_file,
        )
        tables += taken or members
    return without_strays(label, tables, format, head_of_file)


def values_in(folders: Iterable[str]) -> dict[str, str | None]:
    """Return the keys and values that these folder names hold."""
    pairs = (name.split("=", 1) for name in folders if "=" in name[1:])
    return {unquote(key): None if value == NULL_PARTITION else unquote(value) for key, value in pairs}


def _expand(location: str, folder: Path) -> _Expansion:
    base, path = guard().read(location, folder), Path(os.path.expanduser(location))
    if (kind := local_kind(base / path)) == "folder":
        return _Expansion(base, path, [], [path])
    if kind:
        return _Expansion(base, path.parent, [path], [])
    root = Path(*takewhile(lambda part: glob.escape(part) == part, path.parts))
    for depth in range(max(len(root.parts), 1), len(path.parts) + (path.name == "**")):  # glob hides such errors
        for inner in glob.glob(str(Path(*path.parts[:depth])), root_dir=base, recursive=True):
            if (base / inner).is_dir() and not os.access(base / inner, os.R_OK | os.X_OK):
                raise DataError(f"{Path(inner).as_posix()} cannot be read: Permission denied")
            _refuse_broken_links(base, [Path(inner)] * (not Path(inner).suffix))
    matches = {
        match: os.path.isdir(os.path.join(base, match)) for match in glob.glob(str(path), root_dir=base, recursive=True)
    }
    folders = {Path(match) for match, is_folder in matches.items() if is_folder}
    files = [Path(match) for match, is_folder in matches.items() if not is_folder]
    # ** finds the files below by itself.
    return _Expansion(base, root, files, [] if "**" in path.parts else sorted(folders), is_glob=True)


def _walk(top: Path, base: Path, *, skip: Callable[[str, bool], bool], follow_links: bool) -> list[Path]:
    """Return the files below a folder. `skip` is asked with each name and whether it is a folder's."""

    def refuse(error: OSError) -> None:
        raise DataError(f"{top} cannot be read: {error}") from error

    paths: list[Path] = []
    for parent, folders, names in os.walk(base / top, onerror=refuse, followlinks=follow_links):
        folders[:] = [name for name in folders if not skip(name, True)]
        inner = top / Path(parent).relative_to(base / top)
        paths += [inner / name for name in names if not skip(name, False)]
    return paths


def _files_to_read(location: str, expansion: _Expansion, format: str | None, outputs: Outputs) -> list[Path]:
    base, root, files, folders, is_glob = expansion
    if not (is_glob or folders):
        return files
    if is_glob:
        files = [path for path in files if not is_bookkeeping(path.name, False)]
        folders = [path for path in folders if not is_bookkeeping(path.name, True)]
    for top in folders:
        below = _walk(top, base, skip=is_bookkeeping, follow_links=True)
        _refuse_broken_links(base, [path for path in below if not path.suffix])  # it may have led to a folder
        files = files + tables_among(location, below, format, partial(head_of_path, base))
    files = _without_outputs(location, files, root, partial(_identity, base), outputs)
    parents = _real_folders(base, {*folders, *(path.parent for path in files)})
    refuse_reading(location, parents, local_names)
    _refuse_half_written(location, parents, local_kind)
    if not files:
        raise _missing(location, base)
    return sorted(set(files), key=lambda path: path.parts)


def _without_outputs(
    label: str, files: list[Path], root: Path, identity: Callable[[Path], str], outputs: Outputs
) -> list[Path]:
    """Leave out what the run is yet to write, unless that is the very folder being read, which it then rewrites."""
    top = f"{identity(root)}/"
    inside = tuple(f"{output}/" for output in outputs() if not top.startswith(f"{output}/"))
    own = {path for path in files if f"{identity(path)}/".startswith(inside)} if inside else set()
    if own:
        names = sorted(path.as_posix() for path in own)
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
        report(f"{label}: left out {listed}, which this pipeline writes")
    return [path for path in files if path not in own]


def _identity(base: Path, path: Path) -> str:
    return Path(os.path.realpath(base / path)).as_posix()


def _real_folders(base: Path, folders: Iterable[Path]) -> set[Path]:
    return {Path(os.path.realpath(base / folder)) for folder in set(folders)}


def _refuse_half_written(label: str, folders: Iterable[PurePath], exists: Callable[[PurePath], object]) -> None:
    if any(
        exists(folder / MANIFEST)
        for folder in {above for inner in folders for above in (inner, *inner.parents) if above.name}
    ):
        raise half_written_error(label)


def _refuse_broken_links(base: Path, paths: Iterable[Path]) -> None:
    for path in paths:
        try:
            (base / path).stat()
        except OSError as error:
            raise DataError(f"{path.as_posix()} cannot be read: {error.strerror}") from error


def _member_names(members: Sequence[PurePath], folder: PurePath) -> list[str]:
    prefix = f"{folder}/"
    return [member.name for member in members if str(member).startswith(prefix)]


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
    others = [other for other in others if guard().may_reveal(folder / other)]
    among = [other.as_posix() for other in others if os.path.exists(folder / os.path.expanduser(other))]
    problem = f"no file matches '{location}'" if "*" in location else f"file '{location}' not found"
    return MissingFile(problem, location, among)


def download_files(
    remote: RemotePath, format: str | None, outputs: Outputs = tuple, new: "NewFiles | None" = None
) -> list[File]:
    """Download the files for `read`, or those that may be `new`, in name order. `format` picks among a folder's.

    Files that can be read in parts are left in their store, unless the run is going to change them.
    """
    if (listing := remote.list_files()) is None:
        if remote.is_readable_anywhere and (has_workers() or _is_plain_parquet(remote.label, format)):
            stored = [RemoteFile(remote, remote.label, remote.path, remote.version_of(remote.path))]
            if (kept := _left_in_store(stored, format, outputs, new)) is not None:
                return kept
        return remote.download()
    (root, versions), listed = listing, dict[Path, list[str]]()
    for name in versions:
        listed.setdefault(Path(name.lstrip("/")), []).append(name)  # in a store, a//b and a/b are two files
    paths = [path for path in listed if not is_in_bookkeeping(path)]
    folders = {PurePosixPath(root), *(PurePosixPath(root, path.as_posix()).parent for path in paths)}
    refuse_reading(remote.label, folders, partial(remote_names, remote))
    # Each look is a request, so partitions are not asked: a manifest is above them, or else in the listing.
    tops = {PurePosixPath(root), *(_above_partitions(folder) for folder in folders)}
    _refuse_half_written(remote.label, tops, lambda path: remote.has_file(path.as_posix()))
    if any(PurePosixPath(path).name == MANIFEST for path in versions):
        raise half_written_error(remote.label)
    paths = _without_outputs(remote.label, paths, Path(), partial(_remote_identity, remote), outputs)
    if not (paths := without_strays(remote.label, tables_among(remote.label, paths, format), format)):
        if new:
            return []
        raise DataError(f"no file to read was found at {remote.label}")
    names = {remote.label_of(name): name for path in paths for name in listed[path]}
    stored = [RemoteFile(remote, label, f"{root}/{name}", versions[name]) for label, name in names.items()]
    if (files := _left_in_store(stored, format, outputs, new) if remote.is_readable_anywhere else None) is None:
        if new:  # one by one, since a download lasts only as long as its first file, which may prove old
            wanted = (name for label, name in names.items() if not new.is_known(label, str(versions[name])))
            files = [remote.download(root, [name], held_bytes=1 << 16)[0] for name in wanted]
        else:
            files = remote.download(root, list(names.values()))
    if len(files) > 1:
        _refuse_half_written(remote.label, tops, lambda path: remote.has_file(path.as_posix()))
        _, now = remote.list_files() or ("", {})
        if any(now.get(names[file.label]) != versions[names[file.label]] for file in files):
            raise DataError(f"{remote.label} has changed while it was being read; run the pipeline again")
    for file in files:
        file.partition = values_in(names[file.label].split("/")[:-1])
    return files


def _left_in_store(
    files: list[RemoteFile], format: str | None, outputs: Outputs, new: "NewFiles | None"
) -> list[File] | None:
    """Return the files to read, or those that may be `new`, if they are to stay in their store.

    Parquet files do, since a query may need little of them. Text does if it is for the workers to read.
    """
    is_parquet = all(_is_plain_parquet(file.name, format) for file in files)
    if is_parquet and files[0].remote.has_ranges and not new and not _will_change(files, outputs):
        return [*files]
    if not has_workers():
        return None
    wanted: list[File] = [
        file for file in files if not (new and new.is_known(file.label, str(file.version) if file.stamp else ""))
    ]
    if not wanted:
        return []
    if not is_large(size := sum(file.size for file in wanted), in_store=True):
        return None
    if not (is_parquet or all(_is_text(file.name, format) for file in files)):
        reason = "the workers read only CSV, JSON and Parquet files"
    elif _will_change(files, outputs):
        reason = "this pipeline also writes there"
    else:
        return wanted
    if is_large(size, in_store=False):
        report(f"{files[0].remote.label} goes through the driver, since {reason}")
    return None


def _will_change(files: Sequence[RemoteFile], outputs: Outputs) -> bool:
    place = Location(files[0].remote.label, Path())
    near = [output for identity in outputs() if place.overlaps(output := Location(identity, Path()))]
    return any(output.overlaps(Location(file.label, Path())) for output in near for file in files)


def _is_text(name: str, format: str | None) -> bool:
    return (format_of(name, format) if format else format_by_suffix(name)) in (CSV, JSON, JSON_LINES)


def _is_plain_parquet(name: str, format: str | None) -> bool:
    found = format_of(name, format) if format else format_by_suffix(name)
    return found is PARQUET and not name.lower().endswith(COMPRESSIONS)


def _remote_identity(remote: RemotePath, path: Path) -> str:
    return Location(remote.label_of("/".join(path.parts)), Path()).identity


def _above_partitions(folder: PurePosixPath) -> PurePosixPath:
    return next((above for above in (folder, *folder.parents) if "=" not in above.name), folder)
