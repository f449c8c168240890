"""Text functions. Positions count characters, from 1."""

import polars as pl

from pipecfg.engines.polars.expressions.base import CallSite, Implementation, method
from pipecfg.engines.polars.expressions.lists import item_at
from pipecfg.tables.columns import INTEGER, TEXT

_MAX_LENGTH = 2**32  # beyond the end of any text, and safe to add to
_SPACES = " \u00a0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


def _length(text: pl.Expr) -> pl.Expr:
    return text.str.len_chars().cast(INTEGER)


def _text_or_list_length(site: CallSite, value: pl.Expr) -> pl.Expr:
    return _length(value) if site.source == TEXT else value.list.len()


def _strip_accents(_: CallSite, text: pl.Expr) -> pl.Expr:
    return text.str.normalize("NFD").str.replace_all(r"\p{M}", "").str.normalize("NFC")


def _contains(_: CallSite, text: pl.Expr, part: pl.Expr) -> pl.Expr:
    return text.str.contains(part, literal=True)


def _substr(site: CallSite, text: pl.Expr, start: pl.Expr, count: pl.Expr | None = None) -> pl.Expr:
    first, size = site.constant(1), site.constant(2, _MAX_LENGTH if count is None else None)
    if first is not None and size is not None and first > 0 and size >= 0:
        return text.str.slice(first - 1, size)
    start = start.clip(-_MAX_LENGTH, _MAX_LENGTH)
    edge = site.share(pl.when(start < 0).then(_length(text) + start).otherwise(start - 1))
    other = edge + (4 * _MAX_LENGTH if count is None else count.clip(-_MAX_LENGTH, _MAX_LENGTH))
    low = pl.min_horizontal(edge, other).clip(0)
    return pl.when(other.is_not_null()).then(text.str.slice(low, pl.max_horizontal(edge, other).clip(0) - low))


def _change_case(name: str, special: str, replacements: dict[str, str]) -> Implementation:
    """Map one letter to one, as DuckDB does. Polars turns ß into SS and treats a final sigma apart."""

    def recase(site: CallSite, text: pl.Expr) -> pl.Expr:
        letter = method(name)(site, pl.element().replace(replacements))
        letter = pl.when(letter.str.len_chars() == 1).then(letter).otherwise(pl.element())
        is_special = site.share(text.str.contains(special))
        by_letter = pl.when(is_special).then(text).str.split("").list.eval(letter).list.join("")
        return pl.when(is_special).then(by_letter).otherwise(method(name)(site, text))

    return recase


def _trim(name: str) -> Implementation:
    def trim(site: CallSite, text: pl.Expr, characters: pl.Expr | None = None) -> pl.Expr:
        if characters is None:
            return method(name)(site, text, _SPACES)
        return pl.when(characters == "").then(text).when(characters != "").then(method(name)(site, text, characters))

    return trim


def _repeat(_: CallSite, text: pl.Expr, times: pl.Expr) -> pl.Expr:
    return pl.when(text.is_not_null()).then(text.repeat_by(times.clip(0)).list.join(""))


def _pad(on_left: bool) -> Implementation:
    def pad(site: CallSite, text: pl.Expr, width: pl.Expr, _: pl.Expr) -> pl.Expr:
        width, filler = width.clip(0), site.constant(2)
        kept = text.str.head(width)
        if len(filler) == 1:
            return kept.str.pad_start(width, filler) if on_left else kept.str.pad_end(width, filler)
        missing = site.share((width - _length(text)).clip(0))
        padding = _repeat(site, site.share(pl.lit(filler)), missing).str.head(missing)
        return padding + kept if on_left else kept + padding

    return pad


def _replace(site: CallSite, text: pl.Expr, old: pl.Expr, new: pl.Expr) -> pl.Expr:
    if site.constant(1) and site.constant(2) is not None:
        return text.str.replace_all(old, new, literal=True)
    replaced = text.str.split(old).list.join(site.share(new))
    return pl.when((old == "") & new.is_not_null()).then(text).otherwise(replaced)


def _split(_: CallSite, text: pl.Expr, separator: pl.Expr) -> pl.Expr:
    whole = pl.when(text.is_not_null()).then(pl.list(text))
    return pl.when((text == "") | separator.is_null()).then(whole).otherwise(text.str.split(separator))


def _split_part(_: CallSite, text: pl.Expr, separator: pl.Expr, index: pl.Expr) -> pl.Expr:
    is_known = text.is_not_null() & separator.is_not_null() & index.is_not_null()
    return pl.when(is_known).then(item_at(text.str.split(separator), index).fill_null(""))


def _strpos(_: CallSite, text: pl.Expr, part: pl.Expr) -> pl.Expr:
    before = text.str.splitn(part, 2).struct[0]  # str.find counts bytes
    found = text.str.contains(part, literal=True)
    return pl.when(found & (part == "")).then(1).when(found).then(_length(before) + 1).when(~found).then(0)


def _concat_ws(site: CallSite, separator: pl.Expr, *texts: pl.Expr) -> pl.Expr:
    return pl.concat_str([text.cast(TEXT) for text in texts], separator=site.constant(0), ignore_nulls=True)


def _concat(site: CallSite, *values: pl.Expr) -> pl.Expr:
    return pl.concat_str(values) if site.type == TEXT else pl.concat_list(values)


FUNCTIONS: dict[str, Implementation] = {
    "||": _concat,
    "concat": lambda _, *texts: pl.concat_str(texts, ignore_nulls=True),
    "concat_ws": _concat_ws,
    "lower": _change_case("str.to_lowercase", "[İΣ]", {"İ": "i"}),
    "upper": _change_case("str.to_uppercase", "[ßŉǰΐΰևẖ-ẚὐ-ῼﬀ-ﬗ]", {"ß": "ẞ"}),
    "strip_accents": _strip_accents,
    "length": _text_or_list_length,
    "trim": _trim("str.strip_chars"),
    "ltrim": _trim("str.strip_chars_start"),
    "rtrim": _trim("str.strip_chars_end"),
    "substr": _substr,
    "left": method("str.head"),
    "right": method("str.tail"),
    "lpad": _pad(on_left=True),
    "rpad": _pad(on_left=False),
    "replace": _replace,
    "contains": _contains,
    "starts_with": method("str.starts_with"),
    "ends_with": method("str.ends_with"),
    "strpos": _strpos,
    "split_part": _split_part,
    "string_split": _split,
}
