"""Collects the records of an API that returns them a page at a time."""

import json
import re
from hashlib import sha256
from typing import TYPE_CHECKING, Any, TypedDict

from pipecfg.errors import DataError, UsageError
from pipecfg.io.http.client import HttpClient
from pipecfg.io.http.request import query_pairs, with_query
from pipecfg.io.http.response import HttpResponse

if TYPE_CHECKING:
    from httpx import URL

Pagination = TypedDict("Pagination", {"param": str, "from": str}, total=False)
_MISSING = object()


async def fetch_all_records(client: HttpClient, path: str, pagination: Pagination, max_pages: int) -> list[Any]:
    """Fetch every page, and return the records found at `path` in each."""
    page_param = None if pagination.get("from") else pagination.get("param")
    url: URL | None = _advance_page(client.spec.url, page_param, 0) if page_param else client.spec.url
    rows: list[Any] = []
    visited: set[URL] = set()
    pages: dict[bytes, int] = {}  # the number of each, by the digest of its rows
    while url is not None:
        visited.add(url)
        response = await client.fetch(url)
        if response.raw.status_code == 204 or not (page_rows := _page_rows(page := response.json(), path, response)):
            break
        number, digest = len(pages) + 1, sha256(json.dumps(page_rows, sort_keys=True).encode()).digest()
        if earlier := pages.get(digest):
            if page_param and earlier == number - 1 > 1:  # the numbers work, and past the end it gives its last page
                break
            raise DataError(f"page {number} of {response.label} repeats page {earlier}; check 'next' against the API")
        if number > max_pages:
            raise DataError(f"{response.label} has more than {max_pages:,} pages; 'max_pages' allows more")
        pages[digest] = number
        rows += page_rows
        if number == 1 and (cursor_path := pagination.get("from")) and _get_path(page, cursor_path) is _MISSING:
            client.context.log.warning(f"the first page has no '{cursor_path}', so it is taken to be the only one")
        url = _advance_page(url, page_param, 1) if page_param else _next_url(client, response, page, pagination)
        if url in visited:
            raise DataError(
                f"page {number} of {response.label} repeats an earlier link or cursor, so it would never end"
            )
    return rows


def _page_rows(page: Any, path: str, response: HttpResponse) -> list[Any]:
    """Return the list at `path` in a page, or raise `DataError`."""
    rows = _get_path(page, path)
    if rows is None or isinstance(rows, list):
        return rows or []
    problem = "has no" if rows is _MISSING else "has no list at"
    hint = f"its keys are: {', '.join(list(page)[:20])}" if isinstance(page, dict) else "'.' means the page itself"
    raise DataError(f"the reply from {response.label} {problem} '{path}' to take 'records' from ({hint})")


def _get_path(value: Any, path: str) -> Any:
    """Return the value at a dotted path, or `_MISSING`."""
    if isinstance(value, dict) and path in value:  # a key may hold dots, as @odata.nextLink does
        return value[path]
    if not path.strip("."):
        return value
    key, _, rest = path.lstrip(".").partition(".")
    if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
        return _get_path(value[int(key)], rest)
    return _get_path(value[key], rest) if isinstance(value, dict) and key in value else _MISSING


def _next_url(client: HttpClient, response: HttpResponse, page: Any, pagination: Pagination) -> "URL | None":
    """Return the next page's URL from a cursor or a link, or None after the last page."""
    cursor_path, param = pagination.get("from"), pagination.get("param")
    cursor = _get_path(page, cursor_path) if cursor_path else _next_link(response)
    if cursor is _MISSING or cursor is None or cursor is False or cursor == "":
        return None
    if type(cursor) not in (str, int, float):
        raise DataError(f"'{cursor_path}' in the reply from {response.label} is neither a cursor nor a URL")
    if param and not str(cursor).startswith(("http://", "https://")):
        return _set_param(client.spec.url, param, str(cursor))
    url = client.resolve_link(response, str(cursor))
    if not (client.spec.is_same_origin(url) and client.spec.is_same_origin(response.url)):
        return url
    present = dict(query_pairs(url))  # links often leave out a key that the API needs
    return with_query(url, add=[pair for pair in client.spec.params if pair[0] not in present])


def _next_link(response: HttpResponse) -> str | None:
    """Return the Link header's next URL. httpx's `links` cuts a URL at a semicolon, and misses rel="next last"."""
    for url, attributes in re.findall(r"<([^<>]*)>([^<]*)", response.raw.headers.get("link", "")):
        if re.search(r"""\brel\s*=\s*(["'][^"']*)?(?<![\w/-])next(?![\w-])""", attributes, re.IGNORECASE):
            return str(url)
    return None


def _advance_page(url: "URL", param: str, step: int) -> "URL":
    """Return the URL with `step` added to its page number, which starts at 1."""
    number = dict(query_pairs(url)).get(param, "1")
    if not number.isdecimal():
        raise UsageError(f"'{param}' must be a page number; for a cursor, 'next' also takes 'from'", param)
    return _set_param(url, param, str(int(number) + step))


def _set_param(url: "URL", param: str, value: str) -> "URL":
    return with_query(url, add=[(param, value)], drop=lambda pair: pair[0] == param)
