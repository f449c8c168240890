"""The top-level sections that hold settings. Each is validated as an argument is, by an annotation."""

import re
from typing import Annotated, Any, TypedDict

from pipecfg.errors import Mistake
from pipecfg.protocols import Verified
from pipecfg.run.conform import Misfit, conform
from pipecfg.run.session import Session
from pipecfg.run.values import taken
from pipecfg.spec.templates import resolve


def size_in_bytes(text: str) -> int:
    """
    >>> size_in_bytes("1.5 GB"), size_in_bytes("512MiB")
    (1500000000, 536870912)
    """
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(i?)B?", text, re.IGNORECASE)):
        raise Mistake(f"'{text}' is not a size such as 500MB or 2GB", text)
    return int(float(found[1]) * (1024 if found[3] else 1000) ** (2 + "MGT".index(found[2].upper())))


class Execution(TypedDict, total=False):
    memory: Annotated[str, Verified(size_in_bytes)]


SECTIONS: dict[str, Any] = {"execution": Execution}


def section(session: Session, name: str) -> Any:
    """Its settings; empty if the config has none."""
    if name not in session.config.sections:
        return {}
    value = resolve(session.config.sections[name].shorthand, session.environment.scope({}))
    try:
        return conform(value, SECTIONS[name], session.config.folder.joinpath, taken)
    except Misfit as misfit:
        misfit.args = (f"'{name}' {misfit}",)
        raise
