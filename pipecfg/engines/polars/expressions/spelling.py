"""Values to text and back, as DuckDB spells them."""

import polars as pl

from pipecfg.engines.polars.expressions.numbers import from_units
from pipecfg.engines.polars.expressions.stages import Share
from pipecfg.tables.columns import BOOLEAN, DATE, FLOAT, INTEGER, MAX_DIGITS, TEXT, TIMESTAMP
from pipecfg.tables.expr.literals import TRUTHS

_MOMENT = (
    r"^(?<year>[0-9]{1,4})[-/ ](?<month>[0-9]{1,2})[-/ ](?<day>[0-9]{1,2})"
    r"(?:(?:T| +)(?<hour>[01]?[0-9]|2[0-3]):(?<minute>[0-5]?[0-9])"
    r"(?::(?<second>[0-5]?[0-9])(?:\.(?<fraction>[0-9]*))?)?"
    r"(?:Z| UTC|(?<sign>[+-])(?<hours>[0-9]{2})(?::?(?<minutes>[0-9]{2}))?)?)?$"
)


def write(value: pl.Expr, source: pl.DataType, share: Share) -> pl.Expr:
    if isinstance(source, pl.Datetime):
        text = (
            value.cast(TIMESTAMP).dt.to_string("%Y-%m-%d %H:%M:%S%.6f").str.strip_chars_end("0").str.strip_suffix(".")
        )
        return text + "+00" if source.time_zone else text
    if not source.is_float():
        return value.cast(TEXT)
    value = share(value)
    text = share(value.cast(TEXT))
    small = text.str.replace(r"^(-?)0\.0000([1-9])([0-9]*)$", "${1}${2}.${3}e-5").str.replace(".e", "e", literal=True)
    small = small.str.replace(r"e-([0-9])$", "e-0${1}")
    return pl.when(value.is_nan()).then(pl.lit("nan")).when(value.abs() < 1e-4).then(small).otherwise(text)


def read(text: pl.Expr, target: pl.DataType, share: Share, exact: bool) -> pl.Expr:
    """Null for text that spells no such value, and with `exact` also for one that would have to be rounded."""
    if target == BOOLEAN:
        word = (text.str.strip_chars() if exact else text).str.to_lowercase()
        return word.replace_strict(TRUTHS, default=None, return_dtype=BOOLEAN)
    if isinstance(target, pl.Decimal):
        return _decimal(share(_bare(text)), target.scale, share, exact).cast(target, strict=False)
    if target.is_float():
        return _float(text, share, exact).cast(target)
    # Polars reads the usual spelling fast; only what it leaves goes the long way.
    if target.is_integer():
        usual = share(text.cast(INTEGER, strict=False))
        rest = share(_bare(pl.when(usual.is_null()).then(text)))
        hexadecimal = rest.str.extract("^0[xX]([0-9a-fA-F]+)$").str.to_integer(base=16, strict=False)
        number = _decimal(rest, 0, share, exact).cast(INTEGER, strict=False)
        return pl.coalesce(usual, number, hexadecimal).cast(target, strict=False)
    layout = "%Y-%m-%d" if target == DATE else "%Y-%m-%d %H:%M:%S"
    usual = share(text.str.strptime(DATE if target == DATE else TIMESTAMP, layout, strict=False))
    rest = pl.when(usual.is_null()).then(text).str.strip_chars()
    return pl.coalesce(usual.cast(target), _moment(share(rest.str.extract_groups(_MOMENT)), target, share, exact))


def _bare(number: pl.Expr) -> pl.Expr:
    return number.str.strip_chars().str.replace_all("([0-9])_([0-9])", "${1}${2}")


def _float(text: pl.Expr, share: Share, exact: bool) -> pl.Expr:
    usual = share(text.cast(FLOAT, strict=False))
    number = pl.coalesce(usual, _bare(pl.when(usual.is_null()).then(text)).cast(FLOAT, strict=False))
    if not exact:
        return number
    number = share(number)
    large = share(_bare(pl.when(number.abs() >= 2.0**53).then(text)))
    is_rounded = large.cast(pl.Int128, strict=False) != number.cast(pl.Int128, strict=False)
    overflows = number.is_infinite() & large.str.contains("[0-9]")
    return pl.when((is_rounded | overflows).ne_missing(True)).then(number)


def _decimal(text: pl.Expr, scale: int, share: Share, exact: bool) -> pl.Expr:
    dtype = pl.Decimal(MAX_DIGITS, scale)
    scientific = share(pl.when(text.str.contains_any(["e", "E"])).then(text).cast(FLOAT, strict=False))
    if exact:
        number = share(text.cast(dtype, strict=False))
        has_more = text.str.contains(rf"\.[0-9]{{{scale}}}0*[1-9][0-9]*$")
        is_lost = has_more | (scientific != number.cast(TEXT).cast(FLOAT))
        return pl.when(is_lost.ne_missing(True)).then(number)
    # Polars rounds a tie to even. One more digit makes it no tie, so that it goes away from zero.
    plain = text.str.replace(rf"(\.[0-9]{{{scale}}}50*)$", "${1}1").cast(dtype, strict=False)
    is_tie = (scientific * 10.0**scale).abs() % 1 == 0.5
    away = from_units((scientific * 10.0**scale).round(0, "half_away_from_zero"), scale, strict=False)
    return pl.when(is_tie).then(away).otherwise(plain)


def _moment(parts: pl.Expr, target: pl.DataType, share: Share, exact: bool) -> pl.Expr:
    def number(name: str) -> pl.Expr:
        return parts.struct[name].cast(INTEGER).fill_null(0)

    spelled = pl.concat_str([parts.struct[name] for name in ("year", "month", "day")], separator="-")
    day = spelled.str.to_date("%Y-%m-%d", strict=False)
    if target == DATE and not exact:
        return day
    fraction = parts.struct["fraction"].fill_null("")
    minutes = number("hour") * 60 + number("minute")
    if exact or getattr(target, "time_zone", None):  # otherwise DuckDB takes no notice of an offset
        offset = number("hours") * 60 + number("minutes")
        minutes += pl.when(parts.struct["sign"] == "-").then(offset).otherwise(-offset)
    microseconds = (minutes * 60 + number("second")) * 10**6 + fraction.str.pad_end(6, "0").str.head(6).cast(INTEGER)
    moment = share(day.cast(TIMESTAMP) + microseconds.cast(pl.Duration("us")))
    if not exact:
        return moment.cast(target)
    is_whole = moment.cast(target).cast(TIMESTAMP) == moment
    return pl.when(is_whole & ~fraction.str.slice(6).str.contains("[1-9]")).then(moment.cast(target))
