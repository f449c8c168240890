"""The rows of an API that gives them a page at a time."""

import json
import re
from hashlib import sha256
from typing import TYPE_CHECKING, Any, TypedDict

from pipecfg.errors import DataError, UsageError
from pipecfg.io.http.client import Sender
from pipecfg.io.http.request import query_of, with_query
from pipecfg.io.http.response import Reply

if TYPE_CHECKING:
    from httpx import URL

Next = TypedDict("Next", {"param": str, "from": str}, total=False)
_ABSENT = object()


async def all_records(sender: Sender, path: str, way: Next, max_pages: int) -> list[Any]:
    counter = None if way.get("from") else way.get("param")
    url: URL | None = _numbered(sender.ask.url, counter, 0) if counter else sender.ask.url
    rows: list[Any] = []
    called: set[URL] = set()
    pages: dict[bytes, int] = {}  # the number of each, by the digest of its rows
    while url is not None:
        called.add(url)
        reply = await sender.fetch(url)
        if reply.head.status_code == 204 or not (found := _rows_of(page := reply.json(), path, reply)):
            break
        number, digest = len(pages) + 1, sha256(json.dumps(found, sort_keys=True).encode()).digest()
        if earlier := pages.get(digest):
            if counter and earlier == number - 1 > 1:  # the numbers work, and past the end it gives its last page
                break
            raise DataError(f"page {number} of {reply.label} repeats page {earlier}; check 'next' against the API")
        if number > max_pages:
            raise DataError(f"{reply.label} has more than {max_pages:,} pages; 'max_pages' allows more")
        pages[digest] = number
        rows += found
        if number == 1 and (source := way.get("from")) and _at(page, source) is _ABSENT:
            sender.context.log.warning(f"the first page has no '{source}', so it is taken to be the only one")
        url = _numbered(url, counter, 1) if counter else _following(sender, reply, page, way)
        if url in called:
            raise DataError(f"page {number} of {reply.label} repeats an earlier link or cursor, so it would never end")
    return rows


def _rows_of(page: Any, path: str, reply: Reply) -> list[Any]:
    rows = _at(page, path)
    if rows is None or isinstance(rows, list):
        return rows or []
    problem = "has no" if rows is _ABSENT else "has no list at"
    has = f"its keys are: {', '.join(list(page)[:20])}" if isinstance(page, dict) else "'.' means the page itself"
    raise DataError(f"the reply from {reply.label} {problem} '{path}' to take 'records' from ({has})")


def _at(value: Any, path: str) -> Any:
    if isinstance(value, dict) and path in value:  # a key may hold dots, as @odata.nextLink does
        return value[path]
    if not path.strip("."):
        return value
    key, _, rest = path.lstrip(".").partition(".")
    if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
        return _at(value[int(key)], rest)
    return _at(value[key], rest) if isinstance(value, dict) and key in value else _ABSENT


def _following(sender: Sender, reply: Reply, page: Any, way: Next) -> "URL | None":
    source, param = way.get("from"), way.get("param")
    pointer = _at(page, source) if source else _next_link(reply)
    if pointer is _ABSENT or pointer is None or pointer is False or pointer == "":
        return None
    if type(pointer) not in (str, int, float):
        raise DataError(f"'{source}' in the reply from {reply.label} is neither a cursor nor a URL")
    if param and not str(pointer).startswith(("http://", "https://")):
        return _with(sender.ask.url, param, str(pointer))
    url = sender.linked(reply, str(pointer))
    if not (sender.ask.is_home(url) and sender.ask.is_home(reply.url)):
        return url
    present = dict(query_of(url))  # links often leave out a key that the API needs
    return with_query(url, add=[pair for pair in sender.ask.params if pair[0] not in present])


def _next_link(reply: Reply) -> str | None:
    """httpx's own `links` cuts a URL at a semicolon, and misses rel="next last"."""
    for url, about in re.findall(r"<([^<>]*)>([^<]*)", reply.head.headers.get("link", "")):
        if re.search(r"""\brel\s*=\s*(["'][^"']*)?(?<![\w/-])next(?![\w-])""", about, re.IGNORECASE):
            return str(url)
    return None


def _numbered(url: "URL", param: str, step: int) -> "URL":
    number = dict(query_of(url)).get(param, "1")
    if not number.isdecimal():
        raise UsageError(f"'{param}' must be a page number; for a cursor, 'next' also takes 'from'", param)
    return _with(url, param, str(int(number) + step))


def _with(url: "URL", param: str, value: str) -> "URL":
    return with_query(url, add=[(param, value)], drop=lambda pair: pair[0] == param)
