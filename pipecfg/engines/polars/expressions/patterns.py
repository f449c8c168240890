"""LIKE and regular expressions."""

import re

import polars as pl

from pipecfg.engines.polars.expressions.stages import Implementation, Site

# In DuckDB these classes are ASCII; in Polars they would take in every script. The last four are plain characters.
_RESPELLED = {
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
    r"\w": "[0-9A-Za-z_]",
    r"\W": "[^0-9A-Za-z_]",
    r"\s": r"[\t\n\f\r ]",
    r"\S": r"[^\t\n\f\r ]",
    r"\b": r"(?-u:\b)",
    r"\B": r"(?-u:\B)",
    r"\<": "<",
    r"\>": ">",
    "&": r"\&",
    "~": r"\~",
}
_WILDCARDS = {"%": ".*", "_": "."}


def _regex(site: Site, options_place: int, around: str = "{}") -> str:
    pattern = re.sub(r"\\.|[&~]", lambda found: _RESPELLED.get(found[0], found[0]), site.constant(1))
    options = site.constant(options_place, "")
    flags = ("i" if options.rfind("i") > options.rfind("c") else "") + ("s" if "s" in options else "")
    return around.format(f"(?{flags}:{pattern})")


def _like(ignore_case: bool) -> Implementation:
    def like(site: Site, text: pl.Expr, pattern: pl.Expr, *_: pl.Expr) -> pl.Expr:
        start, typed, escape = "(?si)^" if ignore_case else "(?s)^", site.constant(1), site.constant(2, "")
        escapes = {escape + each: pl.escape_regex(each) for each in ("%", "_", escape)} if escape else {}
        if typed is None:
            swaps = {pl.escape_regex(old): new for old, new in (escapes | _WILDCARDS).items()}
            return text.str.contains(start + pattern.str.escape_regex().str.replace_many(swaps, leftmost=True) + "$")
        core = typed.strip("%")
        if not (ignore_case or escape or "%" in core or "_" in core):
            return _plain_like(text, core, typed.startswith("%"), typed.endswith("%"))
        parts = re.findall(f"{re.escape(escape)}.|." if escape else ".", typed, re.DOTALL)
        return text.str.contains(
            start + "".join(_WILDCARDS.get(part) or pl.escape_regex(part[-1]) for part in parts) + "$"
        )

    return like


def _plain_like(text: pl.Expr, core: str, open_start: bool, open_end: bool) -> pl.Expr:
    if open_start and open_end:
        return text.str.contains(core, literal=True)
    return text.str.ends_with(core) if open_start else text.str.starts_with(core) if open_end else text == core


def _extract(site: Site, text: pl.Expr, *_: pl.Expr) -> pl.Expr:
    return pl.when(text.is_not_null()).then(text.str.extract(_regex(site, 3), site.constant(2, 0)).fill_null(""))


def _extract_all(site: Site, text: pl.Expr, *_: pl.Expr) -> pl.Expr:
    matches, group = text.str.extract_all(_regex(site, 3)), site.constant(2, 0)
    return matches.list.eval(pl.element().str.extract(_regex(site, 3, "^{}$"), group)) if group else matches


def _replace(site: Site, text: pl.Expr, *_: pl.Expr) -> pl.Expr:
    def translated(found: re.Match[str]) -> str:
        return {"$": "$$", "\\\\": "\\"}.get(found[0]) or f"${{{found[0][1]}}}"

    replacement = re.sub(r"\$|\\.", translated, site.constant(2))
    replace = text.str.replace_all if "g" in site.constant(3, "") else text.str.replace
    return replace(_regex(site, 3), replacement)


FUNCTIONS: dict[str, Implementation] = {
    "like": _like(ignore_case=False),
    "ilike": _like(ignore_case=True),
    "regexp_matches": lambda site, text, *_: text.str.contains(_regex(site, 2)),
    "regexp_full_match": lambda site, text, *_: text.str.contains(_regex(site, 2, "^{}$")),
    "regexp_extract": _extract,
    "regexp_extract_all": _extract_all,
    "regexp_replace": _replace,
}
