"""List, read and save the configs in the served folder."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from secrets import token_hex
from threading import RLock

from pipecfg.errors import ConfigError, UsageError
from pipecfg.server.errors import ApiError
from pipecfg.server.trust import SavedConfigs
from pipecfg.spec.document import Document, read_text
from pipecfg.spec.load import load_text
from pipecfg.spec.model import Config

_NEW_NAME = re.compile(r"\w([\w .-]{0,58}\w)?")


@dataclass(frozen=True)
class Pipeline:
    name: str
    path: Path
    config: Config
    text: str
    trusted: bool  # the operator put it there

    @property
    def version(self) -> str:
        return sha256(self.text.encode()).hexdigest()[:20]


class PipelineStore:
    def __init__(self, folder: Path, saved: SavedConfigs) -> None:
        self._folder, self._saved = folder, saved
        self._loaded: dict[Path, Pipeline] = {}
        self._saving = RLock()

    def all(self) -> list[Pipeline]:
        found = [self._read(path) for path in self._paths().values()]
        self._loaded = {each.path: each for each in found}
        included = {file for each in found for file in each.config.included}
        return [each for each in found if each.path.name not in included or each.config.includes]

    def path(self, name: str) -> Path:
        if name not in (paths := self._paths()):
            raise ApiError(404, str(UsageError(f"there is no pipeline '{name[:100]}'", name[:100], paths)))
        return paths[name]

    def get(self, name: str) -> Pipeline:
        return self._read(self.path(name))

    def save(self, name: str, text: str, version: str | None, *, only_new: bool) -> tuple[Pipeline, bool]:
        """Save a config, and return it with whether it is new. With a `version`, only that version is replaced."""
        with self._saving:
            existing = {each.name: each for each in self.all()}
            if old := existing.get(name):
                if only_new:
                    raise ApiError(412, f"'{name}' exists: choose another name")
                if version not in (None, "*", old.version):
                    raise ApiError(412, f"'{name}' has changed since it was read: read it again")
            elif not _NEW_NAME.fullmatch(name) or len(name.encode()) > 200:
                raise ApiError(422, "a pipeline's name is up to 60 letters and digits, with _ . - or spaces within")
            elif version is not None:
                raise ApiError(412, f"'{name}' is no longer there: leave If-Match out to create it")
            path = old.path if old else self._folder / f"{name}.yaml"
            if path.is_symlink() or (path.exists() and not (old and os.access(path, os.W_OK))):
                raise ApiError(403, f"{path.name} is a link, is read-only or is no file, so it cannot be saved")
            with _atomic_write(path, text) as temporary:
                config = self._read(temporary).config  # as a run will read it, which may differ from the text as sent
                # A copy of the operator's own text must not take the trust from its original.
                trusted = (each.config.document.lines for each in existing.values() if each.trusted)
                if config.document.lines and config.document.lines not in trusted:
                    self._saved.add(config)
            return self._read(path), not old

    def _paths(self) -> dict[str, Path]:
        files = (path for suffix in ("yml", "yaml") for path in self._folder.glob(f"[!.]*.{suffix}"))
        return dict(sorted({path.stem: path for path in files if path.is_file() and path.name.isprintable()}.items()))

    def _read(self, path: Path) -> Pipeline:
        """Return the pipeline, parsing it again only if its text changed. An edit may keep a file's size and time."""
        try:
            text = read_text(path)
        except ConfigError as error:
            document = Document(path.name)
            faults = tuple(document.fault(None, each.message) for each in error.faults)
            return Pipeline(path.stem, path, Config(document, self._folder, faults), "", trusted=False)
        cached = self._loaded.get(path)
        if not cached or cached.text != text or cached.config.includes:
            config = load_text(text, path.name, self._folder)
            cached = self._loaded[path] = Pipeline(path.stem, path, config, text, config not in self._saved)
        return cached


@contextmanager
def _atomic_write(path: Path, text: str) -> Iterator[Path]:
    """Yield a temporary file with the text, which replaces `path` if the block succeeds."""
    temporary = path.with_name(f".pipecfg-saving-{token_hex(8)}")
    try:
        with temporary.open("xb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, temporary)
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
