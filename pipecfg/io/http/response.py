"""A server's response, read whole and within a size limit."""

import codecs
import gzip
import io
import json
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.message import Message
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any

from pipecfg.content import Content
from pipecfg.errors import DataError
from pipecfg.io.locations import public_url

if TYPE_CHECKING:
    from httpx import URL, Response

MAX_BODY_BYTES = 256 << 20


@dataclass(frozen=True, repr=False)
class HttpResponse:
    """A response with its decoded `body`. `raw` has the status and the headers."""

    url: "URL"
    raw: "Response"
    body: bytes

    @property
    def label(self) -> str:
        return public_url(str(self.url))

    @property
    def mime_type(self) -> str:
        return str(self.raw.headers.get("content-type", "")).partition(";")[0].strip().lower()

    def value(self) -> Any:
        """Return the parsed JSON, None for no content, or else a content object."""
        is_json = self.mime_type.endswith(("/json", "+json"))
        if not self.body and (is_json or not self.mime_type or self.raw.status_code == 204):
            return None
        if is_json:
            return self.json()
        modified = _parse_http_date(self.raw.headers.get("last-modified", ""))
        return Content(self._file_name(), self.body, self.mime_type, modified=modified)

    def json(self) -> Any:
        try:
            with suppress(UnicodeDecodeError):  # many servers label UTF-8 with a default charset of their own
                return json.loads(self.body)
            return json.loads(self.body.decode(charset(self.raw) or "utf-8"))
        except (ValueError, RecursionError):
            pass  # the cause holds the whole body
        raise DataError(f"the reply from {self.label} is not valid JSON (its type is {self.mime_type or 'not given'})")

    def _file_name(self) -> str:
        """Return the body's file name, which is never a path or the name of a hidden file."""
        header = Message()
        header["content-disposition"] = self.raw.headers.get("content-disposition", "")
        name = re.split(r"[/\\]", header.get_filename() or self.url.path)[-1]
        return "".join(filter(str.isprintable, name)).lstrip(". ") or "download"


def retry_after(response: "Response") -> float | None:
    """Return the seconds that a busy server asks to wait, or None if it does not ask."""
    text = response.headers.get("retry-after", "") if response.status_code in (429, 503) else ""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    date = _parse_http_date(text)
    return None if date is None else max(0, (date - datetime.now(UTC)).total_seconds())


def charset(response: "Response") -> str | None:
    """Return the encoding that the Content-Type header names, if Python knows it."""
    try:
        name = codecs.lookup(response.charset_encoding or "").name
        "".encode(name)  # refuses codecs that are not for text
    except LookupError:
        return None
    return "cp1252" if name == "iso8859-1" else name  # which is what that label means on the web


def is_gzipped(response: "Response") -> bool:
    """Return whether the body is encoded as gzip, the one encoding that is not left to httpx.

    Its decoder would lose rows: it ends after the first member, and does not notice a missing end.
    """
    return response.headers.get("content-encoding", "").lower() in ("gzip", "x-gzip")


async def read_body(response: "Response") -> bytes:
    """Return the body without its content encoding, or raise `ValueError`."""
    buffer = io.BytesIO()
    if response.request.method != "HEAD":
        _check_size(int(response.headers.get("content-length", 0)))
    async for chunk in response.aiter_raw() if is_gzipped(response) else response.aiter_bytes():
        _check_size(buffer.tell() + len(chunk))
        buffer.write(chunk)
    if not is_gzipped(response):
        return buffer.getvalue()
    buffer.seek(0)
    try:
        body = gzip.GzipFile(fileobj=buffer).read(MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise ValueError("the reply, packed as gzip, cannot be unpacked") from None
    _check_size(len(body))
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ValueError(f"the reply is larger than the limit of {MAX_BODY_BYTES >> 20} MB")


def _parse_http_date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
