"""Files at a URL: listed and downloaded through fsspec, once, and named without their secrets."""

import os
import re
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from pipecfg.errors import DataError, Refused, UsageError
from pipecfg.io.files import DiskFile, File, hold
from pipecfg.io.locations import URL, is_web, public_url
from pipecfg.security.confinement import guard

TIMEOUT = 60  # seconds without an answer


class Remote:
    """What a URL points to. `path` is its part within the file system."""

    def __init__(self, url: str) -> None:
        import fsspec

        guard().url(url)
        self.label, self._url, self._scheme = public_url(url), url, url.partition(":")[0].lower()
        try:
            fsspec.get_filesystem_class(self._scheme)
        except ValueError:
            raise UsageError(
                f"unknown kind of URL '{self._scheme}://'", self._scheme, ("https", "s3", "file")
            ) from None
        except ImportError as error:
            raise UsageError(f"{self._scheme}:// URLs need another package: {error}", self._scheme) from None
        with self._explained():
            if is_web(url):
                # As a browser would: what is quoted already stays so, or a signature would not match.
                self.path = quote(url.partition("#")[0], safe="%/:?&=@+,;$!*'()[]~")
                self._system = fsspec.filesystem("http", skip_instance_cache=True, **_web_options())
            else:
                self._system, self.path = fsspec.url_to_fs(url, **_timeouts().get(self._scheme, {}))

    def listing(self) -> tuple[str, list[str]] | None:
        """For a folder or a glob: the folder, and the paths within it of its files. None for one file."""
        with self._explained():
            if is_web(self._url) or self._system.isfile(self.path):
                return None
            pattern = self.path if re.search(r"[*?\[]", self.path) else f"{self.path.rstrip('/')}/**"
            root = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
            found = self._system.glob(pattern, detail=True)
            if "**" not in pattern:
                for folder in [path for path, info in found.items() if info["type"] == "directory"]:
                    found |= self._system.find(folder, detail=True)
            return root, sorted(path[len(root) + 1 :] for path, info in found.items() if info["type"] != "directory")

    def download(self, root: str | None = None, inner: Sequence[str] = ()) -> list[File]:
        """The one file, or these of a `listing`."""
        top = re.sub(r"[^/]*[*?\[].*", "", self.label).rstrip("/")
        wanted = {self.label: self.path} if root is None else {f"{top}/{path}": f"{root}/{path}" for path in inner}
        folder = tempfile.TemporaryDirectory(prefix="pipecfg-")
        copies = [(label, Path(folder.name, str(number))) for number, label in enumerate(wanted)]
        try:
            with self._explained():
                for label, copy in copies:
                    self._system.get_file(wanted[label], os.fspath(copy))
            files = hold(copies)
        except BaseException:
            folder.cleanup()
            raise
        on_disk = [file for file in files if isinstance(file, DiskFile)]
        if on_disk:  # the files of one read live equally long
            weakref.finalize(on_disk[0], folder.cleanup)
        else:
            folder.cleanup()
        return files

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Refused:
            raise
        except Exception as error:  # each back end has its own kinds
            # The cause would show the whole URL.
            raise DataError(f"{self.label} cannot be read: {self._problem(error)}") from None

    def _problem(self, error: Exception) -> str:
        if isinstance(error, FileNotFoundError):
            return "it was not found"
        if isinstance(error, TimeoutError):
            return f"there was no answer for {TIMEOUT} seconds"
        if type(error).__name__ == "ClientPayloadError":
            return "the download was cut short"
        if type(error).__name__ == "ClientResponseError":
            return f"the server answered with status {getattr(error, 'status', '')}"
        if type(error).__name__.startswith("InvalidU"):
            return "it is not a valid URL; write /, ? and # in a password as %2F, %3F and %23"
        text = re.sub(r"\w+://\S+", "…", str(error)) or type(error).__name__
        parts = URL.fullmatch(self._url)
        assert parts
        for secret in re.split("[:@?&=]", f"{parts['user'] or ''}{parts['query'] or ''}"):
            text = text.replace(secret, "…").replace(unquote(secret), "…") if len(secret) > 3 else text
        return text


def _web_options() -> dict[str, Any]:
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(sock_connect=TIMEOUT, sock_read=TIMEOUT)
    return {"encoded": True, "client_kwargs": {"timeout": timeout, "trust_env": True, "middlewares": [_guarded]}}


async def _guarded(request: Any, send: Any) -> Any:
    """Each redirect passes here too."""
    guard().url(str(request.url))
    return await send(request)


def _timeouts() -> dict[str, dict[str, Any]]:
    """For the back ends that would otherwise wait for ever."""
    return {scheme: {"timeout": TIMEOUT} for scheme in ("ftp", "sftp", "ssh")} | {
        scheme: {"requests_timeout": TIMEOUT} for scheme in ("gs", "gcs")
    }
