"""A short text for any value, which computes no table."""

from collections.abc import Iterable
from datetime import date
from itertools import islice

from pipecfg.bind.values import Shared
from pipecfg.protocols import Table
from pipecfg.spec.scalars import as_text
from pipecfg.text import truncate

WIDTH, ITEMS = 120, 5


def summarize(value: object, depth: int = 2) -> str:
    """Return a value in one line.

    >>> summarize({"ids": list(range(9)), "ok": True})
    '{ids: [0, 1, 2, 3, 4, … 4 more], ok: true}'
    """
    if isinstance(value, Table):
        rows = "" if value.known_rows is None else f" of {value.known_rows:,} rows"
        return f"a table{rows}: {_first_few(value.names, len(value.names), 12)}"
    if isinstance(value, dict | list | tuple) and depth:
        if isinstance(value, dict):
            return (
                "{"
                + _first_few((f"{as_text(k)}: {summarize(v, depth - 1)}" for k, v in value.items()), len(value))
                + "}"
            )
        return f"[{_first_few((summarize(each, depth - 1) for each in value), len(value))}]"
    if value is None or isinstance(value, str | int | float | date):
        text = as_text(value[: WIDTH + 1] if isinstance(value, str) else value)
        return truncate(text, WIDTH).replace("\n", "\\n")
    return f"a {type(value.resource if isinstance(value, Shared) else value).__name__}"


def _first_few(texts: Iterable[str], count: int, most: int = ITEMS) -> str:
    return ", ".join([*islice(texts, most), *([f"… {count - most:,} more"] if count > most else [])])
