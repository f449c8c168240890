"""Raises errors from inside a query, and puts them in the user's terms."""

import re

import polars as pl

# Polars has no expression that raises, but a strict cast does, and quotes the value. A prefix says what went wrong.
_PREFIXED = re.compile(r'\["¡([^¡]*)¡(.*?)"?(?:, "¡.*|, … .*)?\]$', re.MULTILINE | re.DOTALL)
_CONVERSION = re.compile(r"conversion from `(.+?)` to `(.+?)` failed.*? values: \[([^,\]]*)", re.DOTALL)
_MESSAGES = {
    "format": "cannot read '{}' with that date format; try_strptime gives null for such values",
    "days": "date overflow: {} days from 1970 is out of range",
    "remainder": "the remainder of these floats cannot be exact: one is {} times the other",
}


def fail_if_null(result: pl.Expr, source: pl.Expr, target: str) -> pl.Expr:
    """Return `result`, but fail where it is null and `source` is not. Both should be cheap to repeat.

    `target` names the type of a cast, or another of the known problems.
    """
    bad_value = pl.when(result.is_null()).then(source).cast(pl.String)
    failing_cast = (pl.lit(f"¡{target}¡") + bad_value).cast(pl.Int8)
    return pl.when(failing_cast.is_null()).then(result)


def explain(error: Exception) -> str:
    """Return the user's message for an error that these expressions raised, else the error's first paragraph."""
    message = str(error).split("\n\n")[0].strip()
    if found := _PREFIXED.search(message):
        target, value = found.groups()
        return _MESSAGES.get(target, f"cannot cast '{{}}' to {target}").format(value)
    if found := _CONVERSION.search(message):
        source, target, value = found.groups()
        if target.startswith("decimal"):
            return f"decimal overflow: {value} does not fit in {target.replace('[', '(').replace(']', ')')}"
        if source.startswith("f") and target == "i64":
            return f"cannot cast {value} to integer: it is out of range"
        if target == "i64":
            return f"integer overflow: {value} does not fit in 64 bits"
        return f"{value} is out of range for a date"
    if found := re.search(r"Invalid (date|time) components \((.*?)\)", message):
        return f"there is no {found[1]} ({found[2]})"
    if "overflow" in message and "decimal" in message:
        return f"decimal overflow: a result needs more than 38 digits ({message})"
    return message
