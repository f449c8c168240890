"""What a server answered."""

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
class Reply:
    url: "URL"
    head: "Response"
    body: bytes

    @property
    def label(self) -> str:
        return public_url(str(self.url))

    @property
    def mime_type(self) -> str:
        return str(self.head.headers.get("content-type", "")).partition(";")[0].strip().lower()

    def value(self) -> Any:
        is_json = self.mime_type.endswith(("/json", "+json"))
        if not self.body and (is_json or not self.mime_type or self.head.status_code == 204):
            return None
        if is_json:
            return self.json()
        modified = _moment(self.head.headers.get("last-modified", ""))
        return Content(self._name(), self.body, self.mime_type, modified=modified)

    def json(self) -> Any:
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError):
            pass  # the cause holds the whole body
        raise DataError(f"the reply from {self.label} is not valid JSON (its type is {self.mime_type or 'not given'})")

    def retry_after(self) -> float | None:
        """In seconds."""
        text = self.head.headers.get("retry-after", "")
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
            return float(text)
        moment = _moment(text)
        return None if moment is None else max(0, (moment - datetime.now(UTC)).total_seconds())

    def _name(self) -> str:
        """Never a path, nor the name of a hidden file."""
        header = Message()
        header["content-disposition"] = self.head.headers.get("content-disposition", "")
        name = re.split(r"[/\\]", header.get_filename() or self.url.path)[-1]
        return "".join(filter(str.isprintable, name)).lstrip(". ") or "download"


async def body_of(response: "Response") -> bytes:
    """httpx would unpack it without a limit. Raises `ValueError` with what is wrong."""
    stored = io.BytesIO()
    if response.request.method != "HEAD":
        _check_size(int(response.headers.get("content-length", 0)))
    async for chunk in response.aiter_raw():
        _check_size(stored.tell() + len(chunk))
        stored.write(chunk)
    encoding = response.headers.get("content-encoding", "").lower()
    if encoding in ("", "identity") or not stored.tell():
        return stored.getvalue()
    stored.seek(0)
    try:
        if encoding == "deflate":
            body = (unpacker := zlib.decompressobj()).decompress(stored.getvalue(), MAX_BODY_BYTES + 1)
            is_whole = unpacker.eof
        else:
            body, is_whole = gzip.GzipFile(fileobj=stored).read(MAX_BODY_BYTES + 1), True
    except (OSError, EOFError, zlib.error):
        body, is_whole = b"", False
    _check_size(len(body))
    if not is_whole:
        raise ValueError(f"the reply, packed as {encoding}, cannot be unpacked")
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ValueError(f"the reply is larger than the limit of {MAX_BODY_BYTES >> 20} MB")


def _moment(text: str) -> datetime | None:
    try:
        moment = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
