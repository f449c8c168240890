"""Match URLs against allowed prefixes, and restrict what SQLite may do."""

import re
import sqlite3
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from pipecfg.errors import Refused

_DEFAULT_PORTS = {"http": 80, "https": 443}
_ALLOWED_PRAGMAS = {
    *("table_info", "table_xinfo", "table_list", "index_info", "index_xinfo", "index_list", "foreign_key_list"),
    *("database_list", "query_only", "read_uncommitted", "foreign_keys", "busy_timeout", "user_version"),
    *("defer_foreign_keys", "foreign_key_check"),
}
_DENIED_FUNCTIONS = {"load_extension", "fts3_tokenizer", "readfile", "writefile", "edit"}


class Address(NamedTuple):
    origin: str
    segments: list[str]

    def is_under(self, prefix: "Address") -> bool:
        return self.origin == prefix.origin and self.segments[: len(prefix.segments)] == prefix.segments


def parse_address(url: str) -> Address | None:
    """Split a URL into its origin and path. Return None if it is chained, holds `..`, or is ambiguous.

    >>> parse_address("HTTPS://ann@Example.org/a/b/?c"), parse_address("https://example.org/a/%2e%2e/b")
    (Address(origin='https://example.org:443', segments=['a', 'b']), None)
    """
    is_web = url.partition(":")[0].lower() in _DEFAULT_PORTS
    try:
        parts = urlsplit(url if is_web else url.replace("?", "%3F").replace("#", "%23"))  # elsewhere, part of the path
        host = (
            f"{parts.hostname}:{_DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port}" if is_web else None
        )
    except (ValueError, KeyError):
        return None
    has_parent_segment = any(
        each.partition(";")[0].strip() == ".." for each in re.split(r"[/\\]", unquote(unquote(parts.path)))
    )
    is_chained = "::" in (parts.path if is_web else url)
    if has_parent_segment or is_chained or not url.isprintable() or re.search(r"[\\ ]", parts.netloc):
        return None
    segments = [unquote(each) for each in parts.path.rstrip("/").split("/")[1:]]
    return Address(f"{parts.scheme}://{host or parts.netloc}", segments)


def restrict_sqlite(engine: Any) -> None:
    from sqlalchemy import event

    event.listen(engine, "connect", lambda connection, record: connection.set_authorizer(_authorize))
    event.listen(engine, "handle_error", _raise_refused)


def _authorize(action: int, first: str | None, second: str | None, *where: str | None) -> int:
    denied = (
        action == sqlite3.SQLITE_ATTACH  # VACUUM INTO attaches too
        or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() not in _ALLOWED_PRAGMAS)
        or (action == sqlite3.SQLITE_FUNCTION and str(second).lower() in _DENIED_FUNCTIONS)
    )
    return sqlite3.SQLITE_DENY if denied else sqlite3.SQLITE_OK


def _raise_refused(context: Any) -> None:
    if re.match("not authorized|authorization denied", str(context.original_exception)):
        raise Refused("over HTTP, SQLite may not ATTACH, VACUUM, load an extension or use that pragma")
