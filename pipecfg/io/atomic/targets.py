"""The targets of a write: a local path or a URL."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath, PurePosixPath
from typing import Protocol

from pipecfg.errors import DataError, PipelineError, UsageError
from pipecfg.io.atomic.staging import StagingFolder
from pipecfg.io.files import protect
from pipecfg.io.locations import Location, public_url
from pipecfg.io.urls import RemotePath
from pipecfg.protocols import current_step
from pipecfg.security.confinement import guard


class WriteTarget(Protocol):
    label: str  # as the user wrote it, without any password
    name: str  # its suffix tells the format
    is_shared: bool  # other machines may be able to reach its stage

    def stage(self, as_folder: bool) -> StagingFolder:
        """Return a new staging folder in which to write the output."""

    def entries(self) -> Iterable[tuple[PurePath, bool]]:
        """Return the paths in the existing folder, each with whether it is a folder itself."""

    def existing_file(self, scratch: Path) -> Path | None:
        """Return the existing file, if any, as a local path. A download goes into `scratch`."""

    def commit(self, stage: StagingFolder) -> None: ...


class LocalTarget:
    """An output at a local path."""

    def __init__(self, label: str, path: Path) -> None:
        self.label, self.name, self._path = label, path.name, path
        self.is_shared = path.is_file() or path.is_dir() or not path.exists()  # no device

    def stage(self, as_folder: bool) -> StagingFolder:
        guard().write(self._path)
        stage = StagingFolder(self._path, self.label)
        if stage.target.exists() and stage.target.is_dir() != as_folder:
            stage.remove()
            raise _wrong_kind_error(self.label, as_folder)
        return stage

    def entries(self) -> Iterable[tuple[PurePath, bool]]:
        unvisited = [self._path] if self._path.is_dir() else []
        while unvisited:
            for path in sorted(unvisited.pop().iterdir()):
                is_folder = path.is_dir() and not path.is_symlink()
                yield path.relative_to(self._path), is_folder
                unvisited += [path] * is_folder

    def existing_file(self, scratch: Path) -> Path | None:
        return self._path if self._path.is_file() else None

    def commit(self, stage: StagingFolder) -> None:
        protect(stage.target)
        stage.commit()


@contextmanager
def staged(label: str, path: Path, as_folder: bool = False) -> Iterator[Path]:
    """Give a path to write to, which takes the place of `path` if the block ends without an error."""
    target = LocalTarget(label, path)
    stage = target.stage(as_folder)
    try:
        yield stage.path
        target.commit(stage)
    finally:
        stage.remove()


@contextmanager
def atomic_path(location: Location) -> Iterator[Path]:
    """Give a path for a step to write a file to. If no error is raised, the file is moved into place and reported."""
    with staged(str(location), location.path) as path:
        yield path
    if step := current_step.get():
        step.wrote(str(location))


def _wrong_kind_error(label: str, as_folder: bool) -> DataError:
    """Return the error for a file where a folder is to be written, or the reverse."""
    problem = "is a file, but `partition_by` writes a folder" if as_folder else "is a folder; name a file in it"
    return DataError(f"{label} {problem}")


class RemoteTarget(RemotePath):
    """An output at a URL. It is written to the local disk, and uploaded once it is complete."""

    is_shared = False

    def __init__(self, url: str) -> None:
        if url.lower().startswith(("http://", "https://")):
            raise UsageError(
                f"cannot write {public_url(url)}: HTTP is only for reading; use a file or a store such as s3://"
            )
        super().__init__(url)
        self.name, self.path = PurePosixPath(self.label).name, self.path.rstrip("/")

    def stage(self, as_folder: bool) -> StagingFolder:
        with self._wrap_errors():
            if self._file_system.isfile(self.path) if as_folder else self._file_system.isdir(self.path):
                raise _wrong_kind_error(self.label, as_folder)
        return StagingFolder(Path(tempfile.gettempdir(), "pipecfg-upload"), self.label)

    def entries(self) -> list[tuple[PurePath, bool]]:
        with self._wrap_errors():
            self._file_system.invalidate_cache()
            found = self._file_system.find(self.path)
        # Some stores mark a folder with an empty file of its name.
        return [(PurePosixPath(path).relative_to(self.path), path.endswith("/")) for path in found]

    def existing_file(self, scratch: Path) -> Path | None:
        with self._wrap_errors():
            if not self._file_system.isfile(self.path):
                return None
            self._file_system.get_file(self.path, str(scratch / "old"))
        return scratch / "old"

    def commit(self, stage: StagingFolder) -> None:
        if stage.path.is_dir():
            files = {path.relative_to(stage.path).as_posix(): path for path in stage.path.rglob("*") if path.is_file()}
            stale = {path.as_posix() for path, is_folder in self.entries() if not is_folder} - files.keys()
            uploads = {f"{self.path}/{inner}": path for inner, path in files.items()}
        else:
            stale, uploads = set(), {self.path: stage.path}
        with self._wrap_errors():
            for target, path in uploads.items():
                if folder := target.rpartition("/")[0]:
                    self._file_system.makedirs(folder, exist_ok=True)
                self._file_system.put_file(str(path), target)
            for inner in stale:
                self._file_system.rm_file(f"{self.path}/{inner}")

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except PipelineError:
            raise
        except Exception as error:  # each back end has its own kinds, which may show the whole URL
            raise DataError(f"cannot write {self.label}: {self._error_message(error)}") from None
