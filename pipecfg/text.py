"""Formats counts, long texts and rows for messages."""

from collections.abc import Sequence


def counting(number: int, noun: str) -> str:
    """Return the number with the noun, which is plural unless there is one.

    >>> counting(1, "row"), counting(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def truncate(text: str, limit: int) -> str:
    """Return the first `limit` characters, and an ellipsis if there were more."""
    return text if len(text) <= limit else f"{text[:limit]}…"


def escape_unprintable(line: str) -> str:
    """Escape the characters that a terminal would not print as text."""
    return "".join(each if each.isprintable() or each == "\t" else repr(each)[1:-1] for each in line)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each row, with the cells padded into columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
