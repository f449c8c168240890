"""What a step asks of a server, and which parts of that are for this server only."""

import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from datetime import date, time
from decimal import Decimal
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote_plus, urlencode

from pipecfg.content import Content
from pipecfg.errors import UsageError
from pipecfg.protocols import Table
from pipecfg.spec.scalars import as_text

if TYPE_CHECKING:
    from httpx import URL

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS")
Pair = tuple[str, str]


class Ask:
    def __init__(
        self, url: str, method: str | None, headers: Mapping[str, str], params: Mapping[str, Any], data: Any, body: Any
    ) -> None:
        typed = parsed_url(url)
        self.params = [pair for name, value in params.items() for pair in _pairs_of(name, value)]
        self.url = with_query(typed.copy_with(userinfo=b"", fragment=None), add=self.params)
        self.body = _body_of(data, body)
        self.method = (method or ("POST" if self.body else "GET")).upper()
        self.headers = {name.lower(): value.strip(" \t") for name, value in headers.items()}
        if typed.userinfo:
            login = b64encode(f"{typed.username}:{typed.password}".encode()).decode()
            self.headers.setdefault("authorization", f"Basic {login}")
        values = [*self.headers.values(), *(value for _, value in query_of(self.url))]
        words = [word for value in values for word in (value, *re.split("[ ;=]", value)) if len(word) >= 8]
        self._private = {each for word in (*words, typed.password or typed.username) for each in _spellings(word)}

    def is_home(self, url: "URL") -> bool:
        return (url.scheme, url.host, url.port) == (self.url.scheme, self.url.host, self.url.port)

    def masked(self, text: str) -> str:
        """A server's words without what may be a credential, since some repeat what they were sent."""
        for private in sorted(filter(None, self._private), key=len, reverse=True):
            text = text.replace(private, "***")
        return text


def parsed_url(text: str) -> "URL":
    import httpx

    try:
        if is_web(url := httpx.URL(text)):
            return url
    except (httpx.InvalidURL, ValueError):  # its message may show a password
        pass
    raise UsageError(
        "'url' must be a valid http:// or https:// URL; write /, ? and # in a password as %2F, %3F and %23"
    )


def is_web(url: "URL") -> bool:
    return url.scheme in ("http", "https") and bool(url.host) and 0 <= (url.port or 0) < 65536


def check_method(method: str) -> None:
    if method.upper() not in METHODS:
        raise UsageError(f"'method' must be one of {', '.join(METHODS)}", method, METHODS)


def check_headers(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise UsageError("a header's name may hold no space, colon, line break or letter outside ASCII")
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
            raise UsageError(f"the header '{name}' holds a line break or another control character", name)
        if name.lower() in ("content-length", "transfer-encoding"):
            raise UsageError(f"the header '{name}' follows from the body; leave it out", name)


def query_of(url: "URL") -> list[Pair]:
    return [_pair(piece) for piece in url.query.decode().split("&") if piece]


def with_query(url: "URL", add: Iterable[Pair] = (), drop: Callable[[Pair], bool] = lambda pair: False) -> "URL":
    """The rest of the query keeps its spelling, on which a signature may depend."""
    kept = [piece for piece in url.query.decode().split("&") if piece and not drop(_pair(piece))]
    pieces = [*kept, *(urlencode([pair], quote_via=quote) for pair in add)]
    return url.copy_with(query="&".join(pieces).encode() or None)


def _pair(piece: str) -> Pair:
    name, _, value = piece.partition("=")
    return unquote_plus(name), unquote_plus(value)


def _pairs_of(name: str, value: object) -> list[Pair]:
    values = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(each, Mapping | list | Table | Content | bytes) for each in values):
        raise UsageError(f"the parameter '{name}' must be a single value or a list of them", name)
    return [(name, as_text(each)) for each in values if each is not None]


def _spellings(word: str) -> set[str]:
    return {word, quote(word, safe=""), json.dumps(word)[1:-1]}


def _body_of(data: object, body: object) -> Content | None:
    if data is not None and body is not None:
        raise UsageError("'request' takes either 'json' or 'body'", "body")
    if data is not None:
        try:
            return Content("", json.dumps(data, default=_for_json, allow_nan=False), "application/json")
        except (TypeError, ValueError) as error:
            raise UsageError(f"'json' cannot be sent: {error}", "json") from None
    if isinstance(body, str | bytes):
        return Content("", body, "text/plain; charset=utf-8" if isinstance(body, str) else None)
    if body is not None and not isinstance(body, Content):
        raise UsageError("'body' must be one content object, text or bytes; send other values as 'json'", "body")
    if body:
        check_headers({"Content-Type": body.mime_type})
    return body


def _for_json(value: object) -> object:
    match value:
        case Table():
            return value.to("records")
        case date() | time():
            return value.isoformat()
        case Decimal() if value.is_finite() and value == int(value):
            return int(value)
        case Decimal() if Decimal(repr(float(value))) == value:
            return float(value)
        case Decimal():
            raise ValueError(f"{value} would lose digits; cast it to text")
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")
