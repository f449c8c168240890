"""Picks the files that an incremental `read` has not had yet."""

from collections.abc import Callable, Sequence
from functools import partial

from xxhash import xxh3_128

from pipecfg.errors import DataError
from pipecfg.io.files import File
from pipecfg.protocols import NothingNew

IsNewFile = Callable[[str, str, Callable[[], str]], bool]  # as in `Increment`


class NewFiles:
    """Asks the run about each file, and makes sure that it is then read with the bytes that the run has noted."""

    def __init__(self, is_new_file: IsNewFile) -> None:
        self._is_new_file = is_new_file
        self._digests: dict[str, str] = {}

    def wants(self, label: str, stamp: str, fetch: Callable[[], File]) -> bool:
        """Return whether a file is new. `stamp` must have been taken before `fetch` is called."""
        return self._is_new_file(label, stamp, partial(self._note, label, fetch))

    def verified(self, files: Sequence[File]) -> list[File]:
        """Return the wanted files as they will be read. An empty one is left until it has been filled."""
        for file in files:
            if file.label in self._digests and _digest(file) != self._digests[file.label]:
                raise DataError(f"{file.label} has changed while it was being read; run the pipeline again")
        if not (filled := [file for file in files if file.size]):
            raise NothingNew
        return filled

    def _note(self, label: str, fetch: Callable[[], File]) -> str:
        self._digests[label] = _digest(fetch())
        return self._digests[label]


def _digest(file: File) -> str:
    digest = xxh3_128()
    for chunk in file.chunks(8 << 20):
        digest.update(chunk)
    return digest.hexdigest()
