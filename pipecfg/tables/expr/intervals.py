"""Intervals. A month has no fixed length, so months exist only until they are added to a date."""

import re
from calendar import monthrange
from datetime import datetime, timedelta
from functools import reduce

from pipecfg.errors import UsageError
from pipecfg.tables.columns import INTEGER, TIMESTAMP
from pipecfg.tables.expr.constants import UNITS, date_part
from pipecfg.tables.expr.literals import INTERVAL, literal
from pipecfg.tables.expr.tree import Call, Expression, Literal, walk

_MONTHS = {"year": 12, "quarter": 3, "month": 1}
_TERM = r"\s*([+-]?\d{1,15}(?:\.\d+)?)\s*([a-zA-Z]+)\s*"


def interval_of(count: Expression, unit: str) -> Expression:
    if unit in _MONTHS:
        return Call(INTERVAL, "months", (_times(count, literal(_MONTHS[unit])),))
    if isinstance(count, Literal) and isinstance(count.value, int):
        return _length(count.value, unit)
    return Call(INTERVAL, "*", (_length(1, unit), count))


def read_interval(text: str) -> Expression:
    """
    >>> read_interval("1.5 days").value
    datetime.timedelta(days=1, seconds=43200)
    """
    if not re.fullmatch(f"(?:{_TERM})+", text):
        raise UsageError(f"cannot read the interval '{text}'; write it like '3 days' or '1 hour 30 minutes'", text)
    terms = []
    for count, word in re.findall(_TERM, text):
        unit = date_part(word, UNITS)
        if "." in count and unit in _MONTHS:
            raise UsageError(f"an interval needs a whole number of {unit}s, not {count}", text)
        terms.append(_length(float(count), unit) if "." in count else interval_of(literal(int(count)), unit))
    return reduce(lambda left, right: Call(INTERVAL, "+", (left, right)), terms)


def shift(moment: Expression, sign: str, interval: Expression) -> Expression:
    """`moment + interval` or `moment - interval`: first the months, then the rest."""
    months, rest = _split(interval)
    if months is not None:
        moment = _step(moment, "add_months", months if sign == "+" else _times(months, literal(-1)))
    return moment if rest is None else _step(moment, sign, rest)


def has_months(expression: Expression) -> bool:
    return any(isinstance(part, Call) and part.function == "months" for part in walk(expression))


def _length(count: float, unit: str) -> Literal:
    try:
        length = timedelta(**{f"{unit}s": count})
        if abs(length) < timedelta(microseconds=2**63):
            return literal(length)
    except OverflowError:
        pass
    raise UsageError(f"an interval of {count} {unit}s is too long", str(count))


def _times(count: Expression, factor: Expression) -> Expression:
    match count, factor:
        case Literal(value=int(left)), Literal(value=int(right)) if abs(left * right) < 2**63:
            return literal(left * right)
    return Call(INTEGER, "*", (count, factor))


def _split(interval: Expression) -> tuple[Expression | None, Expression | None]:
    """The number of months, and what is left."""
    match interval:
        case Call(function="months", arguments=(count,)):
            return count, None
        case Call(function="negate", arguments=(inner,)):
            return _split(Call(INTERVAL, "*", (inner, literal(-1))))
        case Call(function="*", arguments=(left, right)):
            inner, factor = (left, right) if left.type == INTERVAL else (right, left)
            months, rest = _split(inner)
            return months and _times(months, factor), rest and Call(INTERVAL, "*", (rest, factor))
        case Call(function="+" | "-" as sign, arguments=(left, right)) if left.type == INTERVAL:
            ours, theirs = _split(left), _split(right if sign == "+" else Call(INTERVAL, "negate", (right,)))
            return _plus(ours[0], theirs[0]), _plus(ours[1], theirs[1])
    return None, interval


def _plus(left: Expression | None, right: Expression | None) -> Expression | None:
    return Call(left.type, "+", (left, right)) if left and right else left or right


def _step(moment: Expression, function: str, amount: Expression) -> Expression:
    """Constants are worked out here, so that a date column can be compared with the result as it is."""
    try:
        match moment, amount:
            case Literal(value=datetime() as start), Literal(value=timedelta() as length):
                return literal(start + length if function == "+" else start - length)
            case Literal(value=datetime() as start), Literal(value=int(months)):
                year, month = divmod(start.year * 12 + start.month - 1 + months, 12)
                return literal(start.replace(year, month + 1, min(start.day, monthrange(year, month + 1)[1])))
    except (OverflowError, ValueError):  # beyond the years that Python has
        pass
    return Call(TIMESTAMP, function, (moment, amount))
