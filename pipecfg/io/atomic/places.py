"""Where an output goes."""

from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Protocol

from pipecfg.errors import DataError
from pipecfg.io.atomic.staging import Stage
from pipecfg.io.files import protect
from pipecfg.security.confinement import guard


class Place(Protocol):
    label: str  # as the user wrote it, without any password
    name: str  # its suffix tells the format
    is_shared: bool  # other machines may be able to reach its stage

    def stage(self, as_folder: bool) -> Stage:
        """Somewhere to make the output."""

    def entries(self) -> Iterable[tuple[PurePath, bool]]:
        """The paths in the folder that is there now, each with whether it is a folder itself."""

    def old(self, scratch: Path) -> Path | None:
        """The file that is there now."""

    def commit(self, stage: Stage) -> None: ...


class OnDisk:
    def __init__(self, label: str, path: Path) -> None:
        self.label, self.name, self._path = label, path.name, path
        self.is_shared = path.is_file() or path.is_dir() or not path.exists()  # no device

    def stage(self, as_folder: bool) -> Stage:
        guard().write(self._path)
        stage = Stage(self._path, self.label)
        if stage.target.exists() and stage.target.is_dir() != as_folder:
            stage.remove()
            raise wrong_kind(self.label, as_folder)
        return stage

    def entries(self) -> Iterable[tuple[PurePath, bool]]:
        waiting = [self._path] if self._path.is_dir() else []
        while waiting:
            for path in sorted(waiting.pop().iterdir()):
                is_folder = path.is_dir() and not path.is_symlink()
                yield path.relative_to(self._path), is_folder
                waiting += [path] * is_folder

    def old(self, scratch: Path) -> Path | None:
        return self._path if self._path.is_file() else None

    def commit(self, stage: Stage) -> None:
        protect(stage.target)
        stage.commit()


def wrong_kind(label: str, as_folder: bool) -> DataError:
    problem = "is a file, but `partition_by` writes a folder" if as_folder else "is a folder; name a file in it"
    return DataError(f"{label} {problem}")
