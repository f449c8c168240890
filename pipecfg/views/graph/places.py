"""The file, URL or database table that a step reads or writes."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from pipecfg.check.outline import StepOutline
from pipecfg.views.graph.model import Kind
from pipecfg.views.graph.wording import Mask, typed


@dataclass(frozen=True)
class Place:
    kind: Kind
    identity: tuple[str, ...] = field(repr=False)  # may hold a secret
    name: str = field(compare=False)
    within: str = field(default="", compare=False)  # a table's database


def place_of(outline: StepOutline, parameter: str | None, folder: Path, mask: Mask) -> Place | None:
    """`parameter` is the one that the strategy `reads` or `writes`."""
    if parameter is None:
        return None
    from pipecfg.io.locations import is_url, public_url

    def argument(name: str) -> str | None:
        if (value := outline.arguments.get(name)) is None:
            return None
        written = outline.step.arguments.get(name, outline.step.shorthand)
        return str(value) if isinstance(value, str | Path) else typed(written)

    if database := argument("database"):
        table = argument("table")
        within = public_url(mask(database)).partition("?")[0].partition(";")[0].removeprefix("sqlite:///")
        return Place("database", (database, table or ""), mask(table or "a query"), within)
    if (location := argument(parameter)) is None:
        return None
    if is_url(location):
        return Place("url", (location,), public_url(mask(location)))
    return Place("file", (os.path.realpath(folder / os.path.expanduser(location)),), mask(location))
