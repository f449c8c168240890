"""LIKE and regular expressions."""

import re

import polars as pl

from pipecfg.engines.polars.expressions.base import CallSite, Implementation

# In DuckDB these classes are ASCII; in Polars they would take in every script. The last four are plain characters.
_REGEX_REPLACEMENTS = {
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


def _regex(site: CallSite, options_index: int, template: str = "{}") -> str:
    pattern = re.sub(r"\\.|[&~]", lambda found: _REGEX_REPLACEMENTS.get(found[0], found[0]), site.constant(1))
    options = site.constant(options_index, "")
    flags = ("i" if options.rfind("i") > options.rfind("c") else "") + ("s" if "s" in options else "")
    return template.format(f"(?{flags}:{pattern})")


def _like(ignore_case: bool) -> Implementation:
    def like(site: CallSite, text: pl.Expr, pattern: pl.Expr, *_: pl.Expr) -> pl.Expr:
        start, constant, escape = "(?si)^" if ignore_case else "(?s)^", site.constant(1), site.constant(2, "")
        escapes = {escape + char: pl.escape_regex(char) for char in ("%", "_", escape)} if escape else {}
        if constant is None:
            replacements = {pl.escape_regex(old): new for old, new in (escapes | _WILDCARDS).items()}
            return text.str.contains(
                start + pattern.str.escape_regex().str.replace_many(replacements, leftmost=True) + "$"
            )
        core = constant.strip("%")
        if not (ignore_case or escape or "%" in core or "_" in core):
            return _literal_like(text, core, constant.startswith("%"), constant.endswith("%"))
        parts = re.findall(f"{re.escape(escape)}.|." if escape else ".", constant, re.DOTALL)
        return text.str.contains(
            start + "".join(_WILDCARDS.get(part) or pl.escape_regex(part[-1]) for part in parts) + "$"
        )

    return like


def _literal_like(text: pl.Expr, core: str, open_start: bool, open_end: bool) -> pl.Expr:
    if open_start and open_end:
        return text.str.contains(core, literal=True)
    return text.str.ends_with(core) if open_start else text.str.starts_with(core) if open_end else text == core


def _extract(site: CallSite, text: pl.Expr, *_: pl.Expr) -> pl.Expr:
    return pl.when(text.is_not_null()).then(text.str.extract(_regex(site, 3), site.constant(2, 0)).fill_null(""))


def _replace(site: CallSite, text: pl.Expr, *_: pl.Expr) -> pl.Expr:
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
    "regexp_replace": _replace,
}
