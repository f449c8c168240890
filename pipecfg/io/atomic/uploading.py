"""An output at a URL: made on the local disk, and uploaded once it is whole."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath, PurePosixPath

from pipecfg.errors import DataError, PipelineError, UsageError
from pipecfg.io.atomic.places import wrong_kind
from pipecfg.io.atomic.staging import Stage
from pipecfg.io.locations import public_url
from pipecfg.io.urls import Remote


class AtUrl(Remote):
    is_shared = False

    def __init__(self, url: str) -> None:
        if url.lower().startswith(("http://", "https://")):
            raise UsageError(
                f"cannot write {public_url(url)}: HTTP is only for reading; use a file or a store such as s3://"
            )
        super().__init__(url)
        self.name, self.path = PurePosixPath(self.label).name, self.path.rstrip("/")

    def stage(self, as_folder: bool) -> Stage:
        with self._explained():
            if self._system.isfile(self.path) if as_folder else self._system.isdir(self.path):
                raise wrong_kind(self.label, as_folder)
        return Stage(Path(tempfile.gettempdir(), "pipecfg-upload"), self.label)

    def entries(self) -> list[tuple[PurePath, bool]]:
        with self._explained():
            self._system.invalidate_cache()
            found = self._system.find(self.path)
        # Some stores mark a folder with an empty file of its name.
        return [(PurePosixPath(path).relative_to(self.path), path.endswith("/")) for path in found]

    def old(self, scratch: Path) -> Path | None:
        with self._explained():
            if not self._system.isfile(self.path):
                return None
            self._system.get_file(self.path, str(scratch / "old"))
        return scratch / "old"

    def commit(self, stage: Stage) -> None:
        if stage.path.is_dir():
            files = {path.relative_to(stage.path).as_posix(): path for path in stage.path.rglob("*") if path.is_file()}
            stale = {path.as_posix() for path, is_folder in self.entries() if not is_folder} - files.keys()
            uploads = {f"{self.path}/{inner}": path for inner, path in files.items()}
        else:
            stale, uploads = set(), {self.path: stage.path}
        with self._explained():
            for target, path in uploads.items():
                if folder := target.rpartition("/")[0]:
                    self._system.makedirs(folder, exist_ok=True)
                self._system.put_file(str(path), target)
            for inner in stale:
                self._system.rm_file(f"{self.path}/{inner}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except PipelineError:
            raise
        except Exception as error:  # each back end has its own kinds, which may show the whole URL
            raise DataError(f"cannot write {self.label}: {self._problem(error)}") from None
