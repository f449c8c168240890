"""A user's query as a statement and its bound values. The SQL is the database's own, so it is not parsed."""

import re
from collections.abc import Callable, Sequence
from datetime import date, time, timedelta
from decimal import Decimal

from pipecfg.errors import UsageError
from pipecfg.protocols import Sql
from pipecfg.spec.scalars import as_text

# Stands in for a `${}`. Unicode keeps these two characters out of all text.
_MARK = "\ufdd0(?P<place>\\d+)\ufdd1"
_VALUE = "\ufdd0\\d+\ufdd1"
_PART = rf"""
    (?P<comment> --[^\n]* | /\*.*?\*/ )
  | (?P<escaped> \be'(?:[^'\\]|\\.|'')*' )
  | (?:\b(?P<type> date|time|timestamp|timestamptz|interval ) \s*)? (?P<text> '(?:[^']|'')*' )
  | (?P<name> "(?:[^"]|"")*" | `[^`]*` )
  | (?<![\w$]) (?P<tag> \$(?:[a-z_]\w*)?\$ ) (?P<dollars> .*? ) (?P=tag)
  | (?P<negated> \bnot\s+ )? \bin \s* (?P<list> {_VALUE} | \(\s*{_VALUE}\s*\) )
  | (?P<bare> {_VALUE} ) (?P<tested> (?=\s+is\s) )?
"""
_PLACEHOLDERS = {"qmark": "?", "format": "%s", "pyformat": "%s", "numeric_dollar": "${}"}


def bind_parameters(query: Sql, dialect: str, style: str) -> tuple[str, list[object]]:
    """`style` is the driver's `paramstyle`.

    >>> bind_parameters(Sql(("select '?' where a like '%", "%' and b in ", ""), ("it's", [1, 2])), "sqlite", "qmark")
    ("select '?' where a like ? and b in (?, ?)", ["%it's%", 1, 2])
    """
    if any("\ufdd0" in piece for piece in query.pieces):
        raise UsageError("the SQL holds U+FDD0, which is not a character")
    bound: list[object] = []

    def hold(value: object) -> str:
        if value is None:
            return "null"
        bound.append(_plain(value, arrays=dialect == "postgresql"))
        return f"\ufdd0{len(bound)}\ufdd1"

    text = query.pieces[0] + "".join(f"\ufdd0{place}\ufdd1{piece}" for place, piece in enumerate(query.pieces[1:]))
    text = re.sub(_PART, lambda part: _bound(part, query.values, hold, dialect), text, flags=re.I | re.S | re.X)
    if bound and "format" in style:
        text = text.replace("%", "%%")
    return re.sub(_MARK, lambda mark: _PLACEHOLDERS.get(style, ":{}").format(mark["place"]), text), bound


def _bound(part: re.Match[str], values: Sequence[object], hold: Callable[[object], str], dialect: str) -> str:
    mark = re.search(_MARK, part[0])
    if not mark:
        return part[0]
    if part["comment"]:
        return " "
    if part["escaped"]:
        raise UsageError("a ${} cannot stand in E'…' text; join the two with ||")
    value = values[int(mark["place"])]
    if part["list"]:
        items = value if isinstance(value, list | tuple) else [value]
        if not items and dialect == "postgresql":
            return "<> all('{}')" if part["negated"] else "= any('{}')"
        return f"{part['negated'] or ''}in ({', '.join(map(hold, items))})"
    if part["bare"]:
        if re.search(r"[\w\ufdd1]", part.string[part.start() - 1]) or re.match(r"\w", part.string[part.end() :]):
            raise UsageError("a ${} is a value, so it cannot be part of a name; quote it to make text")
        untyped = part["tested"] is not None and isinstance(value, str) and dialect == "postgresql"
        return f"cast({hold(value)} as text)" if untyped else hold(value)
    quoted = part["text"] or part["name"]
    inner = quoted[1:-1].replace(quoted[0] * 2, quoted[0]) if quoted else part["dollars"]
    held = hold(re.sub(_MARK, lambda each: as_text(values[int(each["place"])]), inner))
    if not part["type"]:
        return f" {held}" if part.string[part.start() - 1].isalnum() else held
    return held if dialect == "sqlite" else f"cast({held} as {part['type']})"


def _plain(value: object, *, arrays: bool) -> object:
    """Drivers know a value by its exact class, and a config's numbers are of subclasses."""
    if isinstance(value, bool | date | time | timedelta | Decimal | bytes | None):
        return value
    for kind in (int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if arrays and isinstance(value, list | tuple):
        return [_plain(item, arrays=True) for item in value]
    raise UsageError(f"a ${{}} in a query is a single value, or a list after `in`, but not a {type(value).__name__}")
