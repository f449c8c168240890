"""Number formats: which cells they make dates or codes, which one a written column gets, and how a value shows."""

import math
import re
from collections.abc import Callable
from datetime import date, timedelta
from functools import partial

import polars as pl

from pipecfg.column import EMPTY, FLOAT, type_name
from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.formats.excel.cells import DAY, epoch, format_number

Formatter = Callable[[float], str]

# The number formats that have only an id. Those from 27 on differ by country, but not in kind.
BUILT_IN = {
    **dict.fromkeys([*range(14, 18), *range(27, 32), *range(34, 37), *range(50, 59)], "y"),
    **dict.fromkeys([*range(18, 22), 32, 33, 45, 47], "h"),
    22: "y h",
    46: "[h]",
}
_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]|e[-+]|(?<=[s\]])[.,]0+')

GENERAL = "General"

_MAX_EXACT_DECIMALS = 4
IDENTIFIER = re.compile(
    r"(?i)(?:^|[\W_])(?:id|key|no|nr|num|number|code|ref|sku|ean|isbn|year|yr|fy|period|account|invoice|order)\W*\d*$"
    r"|^(?:id|year)[\W_]|zip|postal|postcode|phone|(?-i:[a-z](?:Id|ID|No|Code|Key|Year)$)|(?:order|cust|part|supp)key$"
)
_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|(?i:general)|[0#?.][0#?,.]*(?:[eE][-+]0+)?|[^"\[\\]')
_PYTHON_FORMAT = re.compile(r"\{|\.\df|\.[1-9]%|%[A-Za-z]")
_DATE_PART = re.compile(r'(?i)"[^"]*"|\\.|\[[^\]]*\]|(?<=h:)mm?|mm?(?=:s)|am/pm|y+|m+|d+|h+|s+')
_STRFTIME = {"yy": "%y", "yyyy": "%Y", "m": "%-m", "mm": "%m", "mmm": "%b", "mmmm": "%B", "am/pm": "%p"}
_STRFTIME |= {"d": "%-d", "dd": "%d", "ddd": "%a", "dddd": "%A", "h": "%-H", "hh": "%H", "s": "%-S", "ss": "%S"}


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
        return partial(_format_datetime, from_1904=from_1904, with_time=has_time)
    if not has_time:
        return None
    return lambda days: format_time(days) if "[" in code or days < 366 else _format_datetime(days, from_1904, True)


def format_time(days: float) -> str:
    """Format a number of days as hours, minutes and seconds.

    >>> format_time(0.5), format_time(-1.25)
    ('12:00:00', '-30:00:00')
    """
    seconds, fraction = divmod(round(abs(days) * DAY), 1000)
    clock = f"{'-' * (days < 0)}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{clock}.{fraction:03}" if fraction else clock


def _format_datetime(days: float, from_1904: bool, with_time: bool) -> str:
    """Format a serial number as a date or timestamp. One that is no day of the calendar stays a number.

    >>> _format_datetime(59, False, False), _format_datetime(-1.25, False, False), _format_datetime(0, True, False)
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


def default_format(name: str, values: pl.Series) -> str:
    """Return a format without noise, and with thousands marks unless the numbers are years or ids.

    >>> [default_format("n", pl.Series([value])) for value in (12000, 2024, 1 / 3)]
    ['#,##0', '0', '#,##0.000']
    """
    if values.dtype.is_temporal():
        if isinstance(values.dtype, pl.Date | pl.Datetime):
            return "yyyy-mm-dd" if values.dtype == pl.Date else "yyyy-mm-dd hh:mm:ss"
        return "[hh]:mm:ss"
    if not values.dtype.is_numeric():
        return GENERAL
    sizes = values.cast(FLOAT).abs().drop_nulls()
    sizes = sizes.filter(sizes.is_finite() & (sizes > 0))
    decimals = _decimals(sizes)
    if isinstance(values.dtype, pl.Decimal) and values.dtype.scale <= _MAX_EXACT_DECIMALS:
        decimals = values.dtype.scale
    if decimals > 8 or (values.dtype.is_float() and (sizes >= 1e15).any()):
        return "0.00E+00"
    if decimals:
        return f"#,##0.{'0' * decimals}"
    are_years = len(sizes) and sizes.is_between(1800, 2200).all()
    return "0" if are_years or IDENTIFIER.search(name) else "#,##0"


def _decimals(sizes: pl.Series) -> int:
    """Return as many decimals as the numbers have, or if they run on, enough for three digits of the small ones."""
    for decimals in range(_MAX_EXACT_DECIMALS + 1):
        if ((sizes.round(decimals) - sizes).abs() <= sizes * 1e-13).all():
            return decimals
    small = sizes.sort()[len(sizes) // 4]
    return max(2, 2 - math.floor(math.log10(small)))


def suits(format: str, dtype: pl.DataType) -> bool:
    """Return whether the format shows such values as what they are: dates as dates, and numbers as numbers."""
    shows_time = formatter_of(format, False) is not None and not re.fullmatch("0+", format)
    if dtype.is_temporal():
        return shows_time
    if dtype.is_numeric():
        return not shows_time and format != "@"
    return dtype == EMPTY or "@" in format or format.lower() == "general"


def check_format(format: str, column: str, dtype: pl.DataType) -> None:
    tokens = _TOKEN.findall(format)
    is_whole = "".join(tokens) == format and 0 < len(format) < 256 and tokens.count(";") < 4
    if not is_whole or min(format) < " " or _PYTHON_FORMAT.search(re.sub('"[^"]*"', "", format)):
        raise UsageError(f'{format!r} is not a number format, such as "#,##0.00", "0.0%" or "d mmm yyyy"', format)
    if not suits(format, dtype):
        advice = "" if dtype.is_numeric() or dtype.is_temporal() else "; `cast` it first"
        raise ColumnTypeError(
            f"the format '{format}' does not suit '{column}', which is {type_name(dtype)}{advice}", column
        )


def show_number(value: float, format: str) -> str:
    """Return the number as a spreadsheet shows it. Colours and conditions are ignored.

    >>> show_number(-1200.5, "$#,##0.00"), show_number(0.125, "0.0%"), show_number(-52_000, '0,"k";(0,"k")')
    ('-$1,200.50', '12.5%', '(52k)')
    """
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    size = abs(value) * 100 ** sections[index].count("%")
    parts, shown = ["-" if value < 0 and not index else ""], False
    for token in sections[index]:
        if re.match(r"\.?[0#?]|(?i:general)", token):
            parts.append("" if shown else _digits(size, token))
            shown = True
        elif token[0] == "[":
            parts.append(token[2:-1].partition("-")[0] if token[1] == "$" else "")  # as in [$€-407]
        elif token[0] not in "_*":
            parts.append(token.strip('"').removeprefix("\\"))
    return "".join(parts)


def _digits(size: float, pattern: str) -> str:
    if pattern.lower() == "general":
        return f"{size:.10g}"
    mantissa, exponent, _ = pattern.upper().partition("E")
    digits = mantissa.rstrip(",")
    whole, _, fraction = digits.partition(".")
    if exponent:
        return f"{size:.{len(fraction)}E}"
    text = format(size / 1000 ** (len(mantissa) - len(digits)), f"{',' * (',' in whole)}.{len(fraction)}f")
    optional = len(fraction) - fraction.count("0")
    return re.sub(rf"\.?0{{0,{optional}}}$", "", text, count=1) if optional else text


def show_date(value: date, format: str) -> str:
    """Return the date or timestamp as a spreadsheet in English shows it.

    >>> show_date(date(2025, 3, 4), "d mmm yyyy hh:mm")
    '4 Mar 2025 00:00'
    """

    def part(match: re.Match[str]) -> str:
        code = match[0].lower()
        if code[0] in '"\\[':
            return "" if code[0] == "[" else match[0].strip('"').removeprefix("\\")
        is_minute = code[0] == "m" and ":" in (format[: match.start()][-1:], format[match.end() :][:1])
        directive = "%M" if is_minute else _STRFTIME.get(code, "%Y" if code[0] == "y" else "%b")
        return value.strftime(directive.replace("H", "I") if "am/pm" in format.lower() else directive)

    return _DATE_PART.sub(part, format.partition(";")[0])
