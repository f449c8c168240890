"""Decides which of a folder's files make its table, and refuses to leave out one that may hold rows of it."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Protocol, TypeVar

from pipecfg.errors import DataError
from pipecfg.formats.registry import format_by_suffix, format_of, suffix_of
from pipecfg.protocols import report
from pipecfg.security.confinement import guard
from pipecfg.storage.files import File

HEAD_BYTES = 4096
_COMPARED_TABLES = 20
_ROTATED = re.compile(r"(.*?\.\w+)[-._]\d[-._\d]*(?:\.(?:gz|zst|bz2|xz))?", re.IGNORECASE)
_UNFINISHED = ("tmp", "temp", "part", "partial", "filepart", "crdownload", "download")


class _HasName(Protocol):
    @property
    def name(self) -> str: ...


Named = TypeVar("Named", bound=_HasName)


def head_of_path(base: Path, path: Path) -> bytes:
    try:
        if (base / path).is_file() and guard().may_reveal(base / path):
            with open(base / path, "rb") as stream:
                return stream.read(HEAD_BYTES)
    except OSError:  # reading a table reports it
        pass
    return b""


def head_of_file(file: File) -> bytes:
    return next(file.chunks(HEAD_BYTES), b"")


def tables_among(
    label: str, paths: list[Path], format: str | None, head: Callable[[Path], bytes] | None = None
) -> list[Path]:
    tables = [path for path in paths if is_table(path.name, format) or path.suffix.lower() == ".zip"]
    others = sorted(path for path in {*paths} - {*tables} if not _is_readme(path.name))
    refuse_data(label, [path for path in others if not format_by_suffix(path.name)], tables, head)
    names = sorted(path.name for path in others)
    if tables and names and not format:
        report(f"{label}: left out {_listed(names)}, of no known format")
    return sorted(tables or [path for path in paths if format and not format_by_suffix(path.name)])


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _is_readme(name: str) -> bool:
    return Path(name).stem.lower() in ("readme", "license", "licence")


def is_table(name: str, format: str | None) -> bool:
    if _is_readme(name):
        return False
    found = format_by_suffix(name) or (format_by_suffix(name_before_number(name)) if format else None)
    return found is not None and (format is None or found.name == format_of(name, format).name)


def without_strays(
    label: str, files: list[Named], format: str | None, head: Callable[[Named], bytes] | None = None
) -> list[Named]:
    """Leave out, with a warning, files with a generic suffix such as .log, if others have a table's own suffix."""
    if len(files) < 2:
        return files
    strays, has_tables = [], False
    for file in files:
        if found := format_by_suffix(file.name):
            suffix = suffix_of(file.name)
            if suffix in found.generic_suffixes and suffix != (format or "").lower():
                strays.append(file)
            else:
                has_tables = True
    if not (strays and has_tables):
        return files
    left_out = set(strays)
    tables = [file for file in files if file not in left_out]
    refuse_data(label, strays, tables, head)
    names = [PurePath(file.name).name for file in strays]
    listed, suffix = _listed(names), suffix_of(names[0])
    report(f"{label}: left out {listed}, since a .{suffix} file may not be a table; `format: {suffix}` takes it in")
    return tables


def is_in_bookkeeping(path: Path) -> bool:
    return is_bookkeeping(path.name, False) or any(is_bookkeeping(name, True) for name in path.parts[:-1])


def is_bookkeeping(name: str, is_folder: bool) -> bool:
    """Return whether this is a hidden file, one of Excel's lock files, or what Spark leaves beside its output."""
    if name.startswith("_") and "=" not in name:
        return is_folder or "." not in name
    return name.startswith((".", "~$"))


def name_before_number(name: str) -> str:
    """Return the name that a rotated or repeated download had, if that tells a format.

    >>> name_before_number("a.csv.1"), name_before_number("a.csv-20240301.gz"), name_before_number("a.b.1")
    ('a.csv', 'a.csv', '')
    """
    found = _ROTATED.fullmatch(name)
    return found[1] if found and format_by_suffix(found[1]) else ""


def refuse_data(
    label: str, left_out: Sequence[Named], tables: Sequence[Named], head: Callable[[Named], bytes] | None
) -> None:
    """Raise if a file is named like one of the tables with a number after it, or begins as they do.

    An unfinished download, such as a `.part` or `.tmp` file, is left out all the same.
    """
    if not (left_out and tables):
        return
    suffixes = {suffix_of(table.name) for table in tables}
    starts = {_start(head(table)): suffix_of(table.name) for table in tables[:_COMPARED_TABLES]} if head else {}
    starts.pop(b"", None)
    for file in (file for file in left_out if suffix_of(file.name) not in _UNFINISHED):
        name = PurePath(file.name).name
        is_rotated = (suffix := suffix_of(name_before_number(name))) in suffixes
        if is_rotated or (head and (suffix := starts.get(_start(head(file)), ""))):
            own = suffix_of(name) if format_by_suffix(name) else ""
            how = f"`format: {own or suffix}`" + ("" if own or is_rotated else " with a glob that matches it")
            raise DataError(
                f"{label}: {name} may hold rows of the table. Set {how} to take it in, or read a glob "
                f"that leaves it out, such as *.{suffix}"
            )


def _start(head: bytes) -> bytes:
    """Return what the files of one table begin with: Parquet's mark, JSON's first key, or a header."""
    head = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if found := re.match(rb'PAR1|[\[\s]*\{\s*"[^"]*"', head):
        return re.sub(rb"[\[\s]", b"", found[0])
    line = re.split(rb"[\r\n]", head, maxsplit=1)[0].replace(b'"', b"").lower()
    cells = re.split(rb" *[,;|\t] *", line)
    if len(cells) > 1 and any(re.fullmatch(rb"[-\d.:/ ]+", cell) for cell in cells):  # no header, so only its width
        return b"%d values" % len(cells)
    return b",".join(sorted(cells))
