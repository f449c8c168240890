"""What a number cell stands for, by its format: a date, a time, a code with leading zeros, or just the number."""

import re
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from pipecfg.io.formats.excel.cells import DAY, epoch, format_number

Formatter = Callable[[float], str]

# The number formats that have only an id. Those from 27 on differ by country, but not in kind.
BUILT_IN = {
    **dict.fromkeys([*range(14, 18), *range(27, 32), *range(34, 37), *range(50, 59)], "y"),
    **dict.fromkeys([*range(18, 22), 32, 33, 45, 47], "h"),
    22: "y h",
    46: "[h]",
}
_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]|e[-+]|(?<=[s\]])[.,]0+')


def formatter_of(format: str, from_1904: bool) -> Formatter | None:
    """Return a formatter for a number format that shows dates, times or codes with leading zeros; else None.

    >>> formatter_of("0.00 USD", False), formatter_of("mm:ss.0", False)(0.5)
    (None, '12:00:00')
    """
    if re.fullmatch("000+", format):
        return lambda number: format_number(number).zfill(len(format) if number.is_integer() and number >= 0 else 0)
    code = _LITERALS.sub("", format.lower()).split(";")[0]
    if re.search("[0#?@]|general", code):  # it shows the number, so any letters are a unit
        return None
    has_time = bool(re.search(r"[hs\[]", code))
    if re.search("[dy]", code) or ("m" in code and not has_time):
        return partial(format_datetime, from_1904=from_1904, with_time=has_time)
    if not has_time:
        return None
    return lambda days: format_time(days) if "[" in code or days < 366 else format_datetime(days, from_1904, True)


def format_time(days: float) -> str:
    """Format a number of days as hours, minutes and seconds.

    >>> format_time(0.5), format_time(-1.25)
    ('12:00:00', '-30:00:00')
    """
    seconds, fraction = divmod(round(abs(days) * DAY), 1000)
    clock = f"{'-' * (days < 0)}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{clock}.{fraction:03}" if fraction else clock


def format_datetime(days: float, from_1904: bool, with_time: bool) -> str:
    """Format a serial number as a date or timestamp. One that is no day of the calendar stays a number.

    >>> format_datetime(59, False, False), format_datetime(-1.25, False, False), format_datetime(0, True, False)
    ('1900-02-28', '1899-12-28 18:00:00', '1904-01-01')
    """
    if not from_1904 and 60 <= days < 61:  # Excel counts a 29 February 1900
        return format_number(days)
    if not from_1904 and 0 <= days < 1:
        return format_time(days)
    try:
        ticks = round(days * DAY)
        moment = epoch(from_1904) + timedelta(days=not from_1904 and 0 < days < 60, milliseconds=ticks)
    except (OverflowError, ValueError):
        return format_number(days)
    if ticks % DAY or with_time:
        return moment.isoformat(" ", "milliseconds" if ticks % 1000 else "seconds")
    return moment.date().isoformat()
