"""The folder of entries. Each is a JSON file, with a Parquet file for each of its tables.

There are no locks. Files appear whole, by renaming, and the JSON file comes last and has the checksums of all. So
whatever a killed or concurrent run leaves is either a sound entry or a miss.
"""

import json
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pipecfg.state.cache.digests import Uncacheable, digest, of_bytes
from pipecfg.state.home import made

DEFAULT_MB = 2048
LEAST_BYTES = 4096  # that a file takes on a disk; this bounds their number too
ABANDONED_AFTER = 3600  # seconds
_OURS = re.compile(r"([0-9a-f]{32})\.(json|note|\d+\.parquet|[0-9a-f]{16}\.tmp)")


class Entry(NamedTuple):
    body: Any
    tables: Sequence[bytes] = ()


class Stored(NamedTuple):
    """The files of one key."""

    paths: list[Path]
    size: int
    used: float


class Entries:
    def __init__(self, home: Path) -> None:
        self.home, self.folder = home, home / "cache"
        self._size: int | None = None

    @property
    def limit(self) -> int:
        """In bytes."""
        megabytes = os.environ.get("PIPECFG_CACHE_MB") or str(DEFAULT_MB)
        if not megabytes.isdecimal():
            raise Uncacheable(f"PIPECFG_CACHE_MB must be a whole number of megabytes, not '{megabytes}'")
        return int(megabytes) << 20

    def get(self, key: str, kind: str = "json") -> Entry | None:
        path = self.folder / f"{key}.{kind}"
        try:
            checksum, body, checksums = json.loads(path.read_bytes())
            tables = [(self.folder / f"{key}.{place}.parquet").read_bytes() for place in range(len(checksums))]
            if checksum != digest(key, json.dumps(body)) or checksums != list(map(of_bytes, tables)):
                return None
            if isinstance(body, dict) and body.get("tables", len(tables)) != len(tables):
                return None
        except (OSError, ValueError, TypeError, RecursionError):
            return None
        with suppress(OSError):
            os.utime(path)
        return Entry(body, tables)

    def peek(self, key: str) -> Any:
        """The body alone. This does not count as a use."""
        with suppress(OSError, ValueError, TypeError):
            checksum, body, _ = json.loads((self.folder / f"{key}.json").read_bytes())
            return body if checksum == digest(key, json.dumps(body)) else None
        return None

    def put(self, key: str, entry: Entry, kind: str = "json") -> None:
        files = {f"{key}.{place}.parquet": table for place, table in enumerate(entry.tables)}
        checksums = list(map(of_bytes, entry.tables))
        files[f"{key}.{kind}"] = json.dumps([digest(key, json.dumps(entry.body)), entry.body, checksums]).encode()
        size = sum(max(len(content), LEAST_BYTES) for content in files.values())
        if size > self.limit:
            raise Uncacheable(f"it is larger than the cache, which holds {self.limit >> 20:,} MB (PIPECFG_CACHE_MB)")
        try:
            made(self.home)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            self._make_room(size)
            for name, content in files.items():
                staged = self.folder / f"{key}.{os.urandom(8).hex()}.tmp"
                try:
                    staged.write_bytes(content)
                    staged.replace(self.folder / name)
                finally:
                    staged.unlink(missing_ok=True)
        except OSError as error:
            raise Uncacheable(f"{self.folder} cannot be written: {error.strerror}") from error

    def stored(self) -> dict[str, Stored]:
        """By key, the least recently used first. Files that are not ours are never listed, so never removed."""
        found: dict[str, Stored] = {}
        for path in self.folder.glob("*"):
            with suppress(FileNotFoundError):
                if (name := _OURS.fullmatch(path.name)) and path.is_file():
                    status, (paths, size, used) = path.stat(), found.get(name[1], ([], 0, 0.0))
                    size += max(status.st_size, LEAST_BYTES)
                    found[name[1]] = Stored([*paths, path], size, max(used, status.st_mtime))
        return dict(sorted(found.items(), key=lambda each: each[1].used))

    def clear(self) -> None:
        for each in self.stored().values():
            _remove(each)

    def _make_room(self, size: int) -> None:
        if self._size is None or self._size + size > self.limit:
            stored = self.stored().values()
            self._size = sum(each.size for each in stored)
            for each in stored:
                unfinished = not any(path.suffix in (".json", ".note") for path in each.paths)
                if self._size + size > self.limit or (unfinished and each.used < time.time() - ABANDONED_AFTER):
                    _remove(each)
                    self._size -= each.size
        self._size += size


def _remove(stored: Stored) -> None:
    for path in stored.paths:
        path.unlink(missing_ok=True)
