"""A config's values in few words. Templates stay as they were typed, so what they stand for cannot leak."""

import re
import textwrap
from collections.abc import Callable

from pipecfg.errors import CREDENTIAL
from pipecfg.spec.scalars import as_text
from pipecfg.spec.templates import Reference, Resource, Template

Mask = Callable[[str], str]
WIDTH = 46

_CREDENTIAL = re.compile(CREDENTIAL, re.IGNORECASE)


def typed(value: object) -> str:
    match value:
        case Resource(path=path):
            return f"resource:{path}"
        case Reference(path=path):
            return path
        case Template(pieces=pieces, expressions=expressions):
            filled = (f"${{{each.text}}}{piece}" for each, piece in zip(expressions, pieces[1:], strict=True))
            return typed(pieces[0] + "".join(filled))
        case list() | tuple():
            return f"[{', '.join(map(typed, value))}]"
        case dict():
            return "{" + ", ".join(entry(key, item) for key, item in value.items()) + "}"
        case str() if "://" in value:
            from pipecfg.io.locations import public_url

            return public_url(value)
    return as_text(value)


def entry(key: object, value: object) -> str:
    """
    >>> entry("login", {"user": "ann", "password": "sesame"})
    'login: {user: ann, password: ***}'
    """
    return f"{typed(key)}: {'***' if _CREDENTIAL.search(typed(key)) else typed(value)}"


def one_line(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in " ".join(text.split()))


def wrapped(text: str, mask: Mask, lines: int = 2) -> list[str]:
    """Masked before it is cut, since half a secret would not be recognised."""
    parts = textwrap.wrap(one_line(mask(text))[: WIDTH * (lines + 1)], WIDTH, break_on_hyphens=False)
    return parts if len(parts) <= lines else [*parts[: lines - 1], f"{parts[lines - 1]} …"]
