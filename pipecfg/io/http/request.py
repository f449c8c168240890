"""A step's HTTP request: its validated URL, headers, parameters and body."""

import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote_plus, urlencode

from pipecfg.content import Content
from pipecfg.errors import UsageError
from pipecfg.io.json_values import json_default
from pipecfg.protocols import Table
from pipecfg.spec.scalars import as_text

if TYPE_CHECKING:
    from httpx import URL

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS")
QueryPair = tuple[str, str]


class RequestSpec:
    """The request that a step describes. Its headers and parameters are meant for its own server only."""

    def __init__(
        self, url: str, method: str | None, headers: Mapping[str, str], params: Mapping[str, Any], data: Any, body: Any
    ) -> None:
        parsed = parse_http_url(url)
        self.params = [pair for name, value in params.items() for pair in _param_pairs(name, value)]
        self.url = with_query(parsed.copy_with(userinfo=b"", fragment=None), add=self.params)
        self.body = _encode_body(data, body)
        self.method = (method or ("POST" if self.body else "GET")).upper()
        self.headers = {name.lower(): value.strip(" \t") for name, value in headers.items()}
        if parsed.userinfo:
            login = b64encode(f"{parsed.username}:{parsed.password}".encode()).decode()
            self.headers.setdefault("authorization", f"Basic {login}")
        values = [*self.headers.values(), *(value for _, value in query_pairs(self.url))]
        words = [word for value in values for word in (value, *re.split("[ ;=]", value)) if len(word) >= 8]
        self._secrets = {item for word in (*words, parsed.password or parsed.username) for item in _encodings(word)}

    def is_same_origin(self, url: "URL") -> bool:
        return (url.scheme, url.host, url.port) == (self.url.scheme, self.url.host, self.url.port)

    def redact(self, text: str) -> str:
        """Hide what may be a credential in a server's text, since some servers repeat what they were sent."""
        for secret in sorted(filter(None, self._secrets), key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


def parse_http_url(text: str) -> "URL":
    """Parse an http:// or https:// URL, or raise a `UsageError` that does not show it."""
    import httpx

    try:
        if is_http_url(url := httpx.URL(text)):
            return url
    except (httpx.InvalidURL, ValueError):  # its message may show a password
        pass
    raise UsageError(
        "'url' must be a valid http:// or https:// URL; write /, ? and # in a password as %2F, %3F and %23"
    )


def is_http_url(url: "URL") -> bool:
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


def query_pairs(url: "URL") -> list[QueryPair]:
    """Return the decoded names and values of a URL's query."""
    return [_parse_pair(piece) for piece in url.query.decode().split("&") if piece]


def with_query(
    url: "URL", add: Iterable[QueryPair] = (), drop: Callable[[QueryPair], bool] = lambda pair: False
) -> "URL":
    """Add and drop query parameters. The others keep their spelling, on which a signature may depend."""
    kept = [piece for piece in url.query.decode().split("&") if piece and not drop(_parse_pair(piece))]
    pieces = [*kept, *(urlencode([pair], quote_via=quote) for pair in add)]
    return url.copy_with(query="&".join(pieces).encode() or None)


def _parse_pair(piece: str) -> QueryPair:
    name, _, value = piece.partition("=")
    return unquote_plus(name), unquote_plus(value)


def _param_pairs(name: str, value: object) -> list[QueryPair]:
    """Return a pair for each value of a parameter, leaving out nulls."""
    values = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Mapping | list | Table | Content | bytes) for item in values):
        raise UsageError(f"the parameter '{name}' must be a single value or a list of them", name)
    return [(name, as_text(item)) for item in values if item is not None]


def _encodings(word: str) -> set[str]:
    """Return a word as it is, percent-encoded, and escaped for JSON."""
    return {word, quote(word, safe=""), json.dumps(word)[1:-1]}


def _encode_body(data: object, body: object) -> Content | None:
    """Return the content to send for a step's `json` or `body`, if it has one."""
    if data is not None and body is not None:
        raise UsageError("'request' takes either 'json' or 'body'", "body")
    if data is not None:
        try:
            return Content("", json.dumps(data, default=json_default, allow_nan=False), "application/json")
        except (TypeError, ValueError) as error:
            raise UsageError(f"'json' cannot be sent: {error}", "json") from None
    if isinstance(body, str | bytes):
        return Content("", body, "text/plain; charset=utf-8" if isinstance(body, str) else None)
    if body is not None and not isinstance(body, Content):
        raise UsageError("'body' must be one content object, text or bytes; send other values as 'json'", "body")
    if body:
        check_headers({"Content-Type": body.mime_type})
    return body
