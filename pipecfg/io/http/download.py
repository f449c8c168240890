"""Downloads a file over HTTP, for `read`."""

import gzip
import logging
import shutil
from contextvars import ContextVar
from pathlib import Path

import httpx

from pipecfg.io.http.client import DEFAULT_HEADERS, MAX_REDIRECTS, ssl_context
from pipecfg.io.locations import public_url
from pipecfg.security.confinement import guard

_GZIP_MAGIC = b"\x1f\x8b"

# httpx logs each URL whole, with its signature or token.
_downloading = ContextVar("downloading", default=False)
logging.getLogger("httpx").addFilter(lambda record: not _downloading.get())


def download(url: str, target: Path, timeout: float) -> None:
    """Save the file at `url` as `target`. `timeout` is the longest silence in seconds.

    Raises built-in errors, or httpx's own for a failed connection. Their messages may show the URL.
    """
    client = httpx.Client(
        headers=DEFAULT_HEADERS,
        timeout=timeout,
        verify=ssl_context(),
        follow_redirects=True,
        max_redirects=MAX_REDIRECTS,
        event_hooks={"request": [lambda request: guard().url(str(request.url))]},  # called for each redirect too
    )
    token, response = _downloading.set(True), None
    try:
        with client, client.stream("GET", url) as response:
            if response.status_code == 404:
                raise FileNotFoundError
            if not response.is_success:
                raise OSError(f"the server answered with status {response.status_code}")
            _save(response, target, is_gz_file=public_url(url).lower().endswith(".gz"))
    except httpx.InvalidURL:
        raise ValueError("it is not a valid URL; write /, ? and # in a password as %2F, %3F and %23") from None
    except httpx.TimeoutException:
        raise TimeoutError from None
    except (httpx.TransportError, EOFError):
        if response is None:
            raise
        raise OSError("the download was cut short") from None
    finally:
        _downloading.reset(token)


def _save(response: httpx.Response, target: Path, *, is_gz_file: bool) -> None:
    """Write the body without its content encoding.

    httpx's gzip decoder would lose rows: it ends after the first member, and does not notice a missing end.
    """
    is_gzipped = response.headers.get("content-encoding", "").lower() in ("gzip", "x-gzip")
    with target.open("wb") as file:
        file.writelines(response.iter_raw() if is_gzipped else response.iter_bytes())
    if not is_gzipped:
        return
    decoded = target.with_suffix(".decoded")
    with gzip.open(target) as body:
        if is_gz_file and body.read(2) != _GZIP_MAGIC:
            return  # the header names the file's own compression, as object stores often have it
        body.seek(0)
        with decoded.open("wb") as file:
            shutil.copyfileobj(body, file)
    decoded.replace(target)
