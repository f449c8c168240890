"""A server's response, read whole and within a size limit."""

import gzip
import io
import json
import re
import zlib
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
            return json.loads(self.body)
        except (ValueError, RecursionError):
            pass  # the cause holds the whole body
        raise DataError(f"the reply from {self.label} is not valid JSON (its type is {self.mime_type or 'not given'})")

    def retry_after(self) -> float | None:
        """Return the seconds that the Retry-After header asks for, if it is valid."""
        text = self.raw.headers.get("retry-after", "")
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
            return float(text)
        date = _parse_http_date(text)
        return None if date is None else max(0, (date - datetime.now(UTC)).total_seconds())

    def _file_name(self) -> str:
        """Return the body's file name, which is never a path or the name of a hidden file."""
        header = Message()
        header["content-disposition"] = self.raw.headers.get("content-disposition", "")
        name = re.split(r"[/\\]", header.get_filename() or self.url.path)[-1]
        return "".join(filter(str.isprintable, name)).lstrip(". ") or "download"


async def read_body(response: "Response") -> bytes:
    """Read and decompress the body, or raise `ValueError`. httpx would decompress it without a size limit."""
    buffer = io.BytesIO()
    if response.request.method != "HEAD":
        _check_size(int(response.headers.get("content-length", 0)))
    async for chunk in response.aiter_raw():
        _check_size(buffer.tell() + len(chunk))
        buffer.write(chunk)
    encoding = response.headers.get("content-encoding", "").lower()
    if encoding in ("", "identity") or not buffer.tell():
        return buffer.getvalue()
    buffer.seek(0)
    try:
        if encoding == "deflate":
            body = (decompressor := zlib.decompressobj()).decompress(buffer.getvalue(), MAX_BODY_BYTES + 1)
            is_complete = decompressor.eof
        else:
            body, is_complete = gzip.GzipFile(fileobj=buffer).read(MAX_BODY_BYTES + 1), True
    except (OSError, EOFError, zlib.error):
        body, is_complete = b"", False
    _check_size(len(body))
    if not is_complete:
        raise ValueError(f"the reply, packed as {encoding}, cannot be unpacked")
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
