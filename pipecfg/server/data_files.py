"""List, find and store the served folder's data files: those that a confined step could write."""

import os
from collections.abc import AsyncIterator, Iterator
from fnmatch import fnmatchcase
from glob import has_magic
from itertools import takewhile
from pathlib import Path
from secrets import token_hex

from pipecfg.errors import Refused
from pipecfg.security.confinement import Confinement
from pipecfg.security.confinement.paths import PathPolicy, name_refusal, real_path, upload_path
from pipecfg.server.errors import ApiError


class DataFiles:
    def __init__(self, confinement: Confinement) -> None:
        self._policy = PathPolicy(confinement)
        self.root = self._policy.root

    def allows(self, path: Path) -> bool:
        """Return whether the path is inside the folder, and is neither hidden nor named like code."""
        return not (self._policy.use_refusal(path) or name_refusal(real_path(path).relative_to(self.root).parts))

    def walk(self, top: Path) -> Iterator[Path]:
        """Yield the data files within a folder: its own in name order, and then those of its subfolders."""
        for parent, folders, names in os.walk(top):
            folders[:] = sorted(name for name in folders if self._is_listed(Path(parent, name)))
            paths = (Path(parent, name) for name in sorted(names))
            yield from (path for path in paths if self._is_listed(path) and path.is_file())

    def matching(self, location: str) -> Iterator[Path]:
        """Yield the data files that a file's name, a folder or a glob stands for."""
        whole = Path(os.path.normpath(self.root / location))
        top = whole if os.path.exists(whole) else Path(*takewhile(lambda part: not has_magic(part), whole.parts))
        if os.path.exists(top) and top.is_relative_to(self.root) and self.allows(top):
            pattern = f"{whole.relative_to(top)}*".replace("**/", "*")
            found = [top] if top.is_file() else self.walk(top)
            yield from (path for path in found if top == whole or fnmatchcase(str(path.relative_to(top)), pattern))

    def find(self, name: str) -> Path:
        if not (self.allows(path := self._path(name)) and path.is_file()):
            raise ApiError(404, f"there is no data file '{name[:200]}'")
        return path

    async def store(self, name: str, chunks: AsyncIterator[bytes], *, replace: bool) -> bool:
        """Store a file, all or nothing, and return whether it is new."""
        try:
            path, is_new = self._target(name, replace=replace)
        except ApiError:
            async for _ in chunks:  # a browser reports an answer that comes before the end as a broken connection
                pass
            raise
        temporary = path.with_name(f".pipecfg-uploading-{token_hex(8)}")
        try:
            with temporary.open("xb") as file:
                async for chunk in chunks:
                    file.write(chunk)
            if replace and not is_new:
                temporary.chmod(path.stat().st_mode)
            temporary.replace(path) if replace else os.link(temporary, path)  # a link never replaces a file
        except FileExistsError:
            raise ApiError(409, f"'{name}' exists already") from None
        finally:
            temporary.unlink(missing_ok=True)
        return is_new

    def _target(self, name: str, *, replace: bool) -> tuple[Path, bool]:
        """Return where to store a file, in a folder that then exists, and whether the file is new."""
        path = self._path(name)
        if reason := self._policy.write_refusal(path):
            raise ApiError(403, f"'{name}' {reason}")
        is_new = not os.path.lexists(path)
        if not is_new and not replace:
            raise ApiError(409, f"'{name}' exists already")
        if path.is_symlink() or not (is_new or (path.is_file() and os.access(path, os.W_OK))):
            raise ApiError(403, f"'{name}' is a link, is read-only or is no file, so it cannot be replaced")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise ApiError(422, f"'{name}' takes a file for a folder") from None
        return path, is_new

    def _is_listed(self, path: Path) -> bool:
        return path.name.isprintable() and not name_refusal([path.name]) and self.allows(path)

    def _path(self, name: str) -> Path:
        try:
            return upload_path(Confinement(self.root, self.root), name)
        except Refused as error:
            raise ApiError(403, str(error)) from None
