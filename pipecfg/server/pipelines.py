"""List, read, save, rename and delete the configs in the served folder."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from hashlib import sha256
from pathlib import Path
from secrets import token_hex
from threading import RLock

from pipecfg.errors import ConfigError, UsageError
from pipecfg.server.errors import ApiError
from pipecfg.spec.document import Document, read_text
from pipecfg.spec.load import load_text
from pipecfg.spec.model import Config
from pipecfg.state.journal.files import dead_journals
from pipecfg.storage.state_folder import home_of


class SavedConfigs:
    """The set of configs that were saved over HTTP, as one marker file for each."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "saved"

    def add(self, config: Config) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._marker(config.document).touch()

    def __contains__(self, config: Config) -> bool:
        """A config that includes a saved file is no more trusted than that file."""
        return any(self._marker(document).exists() for document in (config.document, *config.included.values()))

    def _marker(self, document: Document) -> Path:
        return self._folder / sha256("\n".join(document.lines).encode()).hexdigest()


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
    def __init__(self, folder: Path, saved: SavedConfigs, move_runs: Callable[[str, str], None]) -> None:
        self._folder, self._saved, self._move_runs = folder, saved, move_runs
        self._loaded: dict[Path, Pipeline] = {}
        self._saving = RLock()

    def all(self) -> list[Pipeline]:
        found = [self._read(path, name) for name, path in self._paths().items()]
        self._loaded = {pipeline.path: pipeline for pipeline in found}
        included = {file for pipeline in found for file in pipeline.config.included}
        return [pipeline for pipeline in found if pipeline.path.name not in included or pipeline.config.includes]

    def names(self) -> dict[str, str]:
        """Return each pipeline's name by that of its file."""
        return {path.name: name for name, path in self._paths().items()}

    def path(self, name: str) -> Path:
        if name not in (paths := self._paths()):
            raise ApiError(404, str(UsageError(f"there is no pipeline '{name[:100]}'", name[:100], paths)))
        return paths[name]

    def get(self, name: str) -> Pipeline:
        return self._read(self.path(name), name)

    def save(self, name: str, text: str, version: str | None, *, only_new: bool) -> tuple[Pipeline, bool]:
        """Save a config, and return it with whether it is new. With a `version`, only that version is replaced."""
        with self._saving:
            existing = {other.name: other for other in self.all()}
            name = name if name in existing else _without_suffix(name)
            if old := existing.get(name):
                if only_new:
                    raise ApiError(412, f"'{name}' exists: choose another name")
                if version not in (None, "*", old.version):
                    raise ApiError(412, f"'{name}' has changed since it was read: read it again")
            elif version is not None:
                raise ApiError(412, f"'{name}' is no longer there: leave If-Match out to create it")
            path = old.path if old else self._new_path(name, ".yaml")
            if path.is_symlink() or (path.exists() and not (old and os.access(path, os.W_OK))):
                raise ApiError(403, f"{path.name} is a link, is read-only or is no file, so it cannot be saved")
            with _atomic_write(path, text) as temporary:
                config = self._read(
                    temporary, name
                ).config  # as a run will read it, which may differ from the text as sent
                # A copy of the operator's own text must not take the trust from its original.
                trusted = (other.config.document.lines for other in existing.values() if other.trusted)
                if config.document.lines and config.document.lines not in trusted:
                    self._saved.add(config)
            return self._read(path, name), not old

    def rename(self, name: str, new_name: str) -> Pipeline:
        """Rename its file, which keeps its text and so its trust. Its runs go with it."""
        with self._saving:
            old, new_name = self._movable(name), _without_suffix(new_name)
            if any(trigger.kind == "file" for trigger in old.config.triggers):
                message = "the files that it has handled are kept under its name, so some could be missed or repeated"
                raise ApiError(409, f"'{name}' cannot be renamed here: {message}")
            if new_name in self._paths() or os.path.lexists(path := self._new_path(new_name, old.path.suffix)):
                raise ApiError(412, f"'{new_name}' exists: choose another name")
            old.path.rename(path)
            self._move_runs(old.path.name, path.name)
            return self._read(path, new_name)

    def delete(self, name: str, version: str | None) -> None:
        with self._saving:
            old = self._movable(name)
            if version not in (None, "*", old.version):
                raise ApiError(412, f"'{name}' has changed since it was read: read it again")
            shared = {file for other in self.all() if other.name != name for file in other.config.included}
            if parts := sorted({path.name for path in self._paths().values()} & old.config.included.keys() - shared):
                raise ApiError(409, f"'{name}' includes {parts[0]}, which would become a pipeline of its own")
            old.path.unlink()

    def _movable(self, name: str) -> Pipeline:
        pipeline = self.get(name)
        self._refuse_if_included(pipeline.path, but=pipeline.path)
        if pipeline.path.is_symlink() or not os.access(pipeline.path, os.W_OK):
            raise ApiError(403, f"{pipeline.path.name} is a link or is read-only")
        return pipeline

    def _new_path(self, name: str, suffix: str) -> Path:
        if not _NEW_NAME.fullmatch(name) or len(name.encode()) > 200:
            raise ApiError(422, "a pipeline's name is up to 60 letters and digits, with _ . - or spaces within")
        self._refuse_if_included(path := self._folder / f"{name}{suffix}")
        if not os.path.lexists(path):
            self._clear_state(path.name)
        return path

    def _clear_state(self, file: str) -> None:
        """Keep a new pipeline from inheriting the runs of a deleted one. Marks belong to their targets, and stay."""
        self._move_runs(file, Path(file).with_stem(f"{Path(file).stem} (deleted)").name)
        for journal, (header, *_) in dead_journals(home_of(self._folder), file):
            with closing(journal):
                if header["folder"] in (None, str(self._folder)):
                    journal.remove()

    def _refuse_if_included(self, path: Path, but: Path | None = None) -> None:
        """Refuse a file that another config includes, or would include if it were there."""
        for other in self.all():
            patterns = (Path(pattern).as_posix().removeprefix("**/").casefold() for pattern in other.config.includes)
            file = path.name.casefold()
            if other.path != but and any(file == pattern or fnmatchcase(file, pattern) for pattern in patterns):
                raise ApiError(403, f"{path.name} would be or is a part of '{other.name}', by its `include`")

    def _paths(self) -> dict[str, Path]:
        """Return the files by their stems. One whose stem is taken goes by its whole name."""
        found: dict[str, Path] = {}
        for path in (path for suffix in ("yaml", "yml") for path in self._folder.glob(f"[!.]*.{suffix}")):
            if path.is_file() and path.name.isprintable():
                found[path.name if path.stem in found else path.stem] = path
        return dict(sorted(found.items()))

    def _read(self, path: Path, name: str) -> Pipeline:
        """Return the pipeline, parsing it again only if its text changed. An edit may keep a file's size and time."""
        try:
            text = read_text(path)
        except ConfigError as error:
            document = Document(path.name)
            faults = tuple(document.fault(None, fault.message) for fault in error.faults)
            return Pipeline(name, path, Config(document, self._folder, faults), "", trusted=False)
        cached = self._loaded.get(path)
        if not cached or (cached.name, cached.text) != (name, text) or cached.config.includes:
            config = load_text(text, path.name, self._folder)
            cached = self._loaded[path] = Pipeline(name, path, config, text, config not in self._saved)
        return cached


def _without_suffix(name: str) -> str:
    return re.sub(r"\.ya?ml$", "", name)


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
