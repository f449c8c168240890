"""Parse unquoted YAML scalars. Only the everyday spellings become numbers, dates, booleans or null."""

import re
from datetime import date, datetime, timedelta

_KEYWORDS = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
BOOLEAN_WORDS = {"yes": True, "true": True, "no": False, "false": False}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_FLOAT = re.compile(r"-?((0|[1-9][0-9]{0,99})(\.[0-9]+)?|\.[0-9]+)([eE]([-+][0-3]?)?[0-9]{1,2})?")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?(second|minute|hour|day|week)s?")


class FloatLiteral(float):
    """A float that keeps its original spelling, such as `1.10`, when it is put into text."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


class ComparableDate(date):
    """A date that compares with its ISO text, since `${}` has no other way to spell one."""

    __hash__ = date.__hash__

    def __eq__(self, other: object) -> bool:
        return self.isoformat() == other if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: date | str) -> bool:
        return super().__lt__(_to_date(other))

    def __le__(self, other: date | str) -> bool:
        return super().__le__(_to_date(other))

    def __gt__(self, other: date | str) -> bool:
        return super().__gt__(_to_date(other))

    def __ge__(self, other: date | str) -> bool:
        return super().__ge__(_to_date(other))


def _to_date(value: date | str) -> date:
    return date.fromisoformat(value) if isinstance(value, str) else value


class DateLiteral(ComparableDate):
    """A date in a config. A function that does not ask for a date gets the original text instead."""


def parse_scalar(text: str) -> object:
    """Return the value of an unquoted scalar.

    >>> [parse_scalar(text) for text in ("00420", "12:30", "no", "true", "-3", "1.10", "~")]
    ['00420', '12:30', 'no', True, -3, 1.1, None]
    """
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        number = FloatLiteral(text)
        number.spelling = text
        return number
    if _DATE.fullmatch(text):
        try:
            return DateLiteral.fromisoformat(text)
        except ValueError:
            return text
    return text


def to_builtin(value: object) -> object:
    """Convert a parsed scalar to the built-in type that Python code gets."""
    if type(value) is FloatLiteral:
        return float(value)
    if isinstance(value, ComparableDate):
        return value.isoformat() if isinstance(value, DateLiteral) else date(value.year, value.month, value.day)
    return value


def as_text(value: object) -> str:
    """Format a value as it appears inside text.

    >>> as_text([True, None, "a", {"b": parse_scalar("1.10")}])
    '[true, null, a, {b: 1.10}]'
    """
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case datetime():
            return value.isoformat()
        case list() | tuple():
            return f"[{', '.join(map(as_text, value))}]"
        case dict():
            return "{" + ", ".join(f"{as_text(key)}: {as_text(item)}" for key, item in value.items()) + "}"
    return str(value)


def parse_duration(text: str) -> timedelta | None:
    """Return a length of time such as `2 hours`; None for any other text, and for more than 100 years."""
    if not (found := _DURATION.fullmatch(text.strip())):
        return None
    unit = timedelta(**{f"{found[2]}s": 1})
    return unit * float(found[1]) if float(found[1]) <= timedelta(days=36_525) / unit else None
