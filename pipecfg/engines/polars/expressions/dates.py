"""Dates, timestamps and intervals. Timestamps arrive without a zone, in microseconds."""

import re

import polars as pl

from pipecfg.engines.polars.expressions.failures import or_fail
from pipecfg.engines.polars.expressions.numbers import quotient, whole_quotient
from pipecfg.engines.polars.expressions.stages import Implementation, Site, method
from pipecfg.tables.columns import DATE, FLOAT, INTEGER, TEXT, TIMESTAMP

_MICROSECONDS = {"microsecond": 1, "millisecond": 10**3, "second": 10**6, "minute": 60 * 10**6, "hour": 3600 * 10**6}
_MICROSECONDS["day"] = 24 * _MICROSECONDS["hour"]
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_CODES = {"%f": "%6f", "%g": "%3f", "%z": "%#z"}


def _small(part: pl.Expr) -> pl.Expr:
    """Fails for a number that is no part of any date, which Polars would turn into null."""
    return part.cast(pl.Int16).cast(pl.Int32)


def _clock_part(unit: str, within: str) -> Implementation:
    """How many of `unit` there are since the last whole `within`."""

    def part(site: Site, value: pl.Expr) -> pl.Expr:
        if isinstance(site.source, pl.Duration):
            count = value.to_physical()
            return count.abs() % _MICROSECONDS[within] // _MICROSECONDS[unit] * count.sign()
        return value.cast(TIMESTAMP).to_physical() % _MICROSECONDS[within] // _MICROSECONDS[unit]

    return part


def _day(site: Site, value: pl.Expr) -> pl.Expr:
    return value.dt.total_days() if isinstance(site.source, pl.Duration) else value.dt.day()


def _truncate(site: Site, _: pl.Expr, moment: pl.Expr) -> pl.Expr:
    unit = site.constant(0)
    every = f"{_MONTHS[unit]}mo" if unit in _MONTHS else "1w" if unit == "week" else f"{_MICROSECONDS[unit]}us"
    return moment.dt.truncate(every)


def _difference(site: Site, _: pl.Expr, start: pl.Expr, end: pl.Expr) -> pl.Expr:
    """The boundaries that lie between the two; but for weeks, DuckDB counts whole spans of seven days."""
    unit = site.constant(0)

    def count(moment: pl.Expr) -> pl.Expr:
        if unit in _MONTHS:
            return (moment.dt.year().cast(INTEGER) * 12 + moment.dt.month() - 1) // _MONTHS[unit]
        return moment.to_physical() // _MICROSECONDS["day" if unit == "week" else unit]

    crossed = count(end) - count(start)
    return whole_quotient(site.share(crossed), 7) if unit == "week" else crossed


def _layout(text: str) -> str:
    return re.sub("%.", lambda code: _CODES.get(code[0], code[0]), text)


def _try_strptime(site: Site, text: pl.Expr, _: pl.Expr) -> pl.Expr:
    """What the format leaves out is taken from 1900-01-01 00:00, as Polars wants all of it."""
    layout = site.constant(1)
    codes = set(re.findall("%-?(.)", layout))
    needed = {"Yy": "1900", "mbBj": "01", "dj": "01", "HI": "00", "M": "00"}
    missing = {f"%{any_of[0]}": default for any_of, default in needed.items() if not codes & set(any_of)}
    text = text.str.strip_chars() + "".join(f"|{default}" for default in missing.values())
    layout = _layout(layout.replace(".%f", "%.f").replace(".%g", "%.f")) + "".join(f"|{code}" for code in missing)
    moment = text.str.to_datetime(layout, time_unit="us", strict=False).cast(TIMESTAMP)
    if "y" not in codes:
        return moment
    moment = site.share(moment)  # DuckDB's two-digit years start at 1969, Polars' at 1970
    return pl.when(moment.dt.year() == 2069).then(moment.dt.offset_by("-100y")).otherwise(moment)


def _make_timestamp(_: Site, *parts: pl.Expr) -> pl.Expr:
    year, month, day, hour, minute = map(_small, parts[:5])
    microseconds = (parts[5] * 1e6).round(0, "half_away_from_zero").cast(INTEGER)
    return pl.datetime(year, month, day, hour, minute, microseconds // 10**6, microseconds % 10**6)


def _epoch_ms(site: Site, value: pl.Expr) -> pl.Expr:
    if site.type == INTEGER:
        count = value.to_physical()
        return (count.abs() + 500) // 1000 * count.sign()
    return (value.cast(pl.Int128) * 1000).cast(INTEGER)


FUNCTIONS: dict[str, Implementation] = {
    **{name: method(f"dt.{name}") for name in ("year", "quarter", "month", "week")},
    "day": _day,
    "hour": _clock_part("hour", "day"),
    "minute": _clock_part("minute", "hour"),
    **{unit: _clock_part(unit, "minute") for unit in ("second", "millisecond", "microsecond")},
    "decade": lambda _, moment: moment.dt.year() // 10,
    "dayofweek": lambda _, moment: moment.dt.weekday() % 7,
    "isodow": method("dt.weekday"),
    "dayofyear": method("dt.ordinal_day"),
    "isoyear": method("dt.iso_year"),
    "yearweek": lambda _, moment: moment.dt.iso_year() * 100 + moment.dt.week(),
    "epoch": lambda _, value: quotient(value.to_physical().cast(FLOAT), 1e6),
    "epoch_ms": _epoch_ms,
    "to_timestamp": lambda _, seconds: (seconds * 1e6).round().cast(INTEGER),
    "dayname": lambda _, moment: moment.dt.to_string("%A"),
    "monthname": lambda _, moment: moment.dt.to_string("%B"),
    "last_day": lambda _, moment: moment.cast(DATE).dt.month_end(),
    "add_months": lambda _, moment, months: moment.dt.offset_by(_small(months).cast(TEXT) + "mo"),
    "date_trunc": _truncate,
    "date_diff": _difference,
    "make_date": lambda _, year, month, day: pl.date(_small(year), _small(month), _small(day)),
    "make_timestamp": _make_timestamp,
    "strftime": lambda site, moment, _: moment.dt.to_string(_layout(site.constant(1))),
    "strptime": lambda site, text, layout: or_fail(site.share(_try_strptime(site, text, layout)), text, "format"),
    "try_strptime": _try_strptime,
}
