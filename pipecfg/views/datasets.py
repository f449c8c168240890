"""The file, URL or database table that a step reads or writes."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from pipecfg.check.outline import StepOutline
from pipecfg.views.graph.model import NodeKind
from pipecfg.views.labels import Mask, as_written


@dataclass(frozen=True)
class Dataset:
    """What a step reads or writes. Two are equal if they refer to the same data."""

    kind: NodeKind
    identity: tuple[str, ...] = field(repr=False)  # may hold a secret
    name: str = field(compare=False)
    database: str = field(default="", compare=False)  # of a table


def dataset_of(outline: StepOutline, parameter: str | None, folder: Path, mask: Mask) -> Dataset | None:
    """Return the dataset that a step's `parameter` names, which is the one that its strategy `reads` or `writes`."""
    if parameter is None:
        return None
    from pipecfg.io.locations import is_url, public_url

    def argument(name: str) -> str | None:
        if (value := outline.arguments.get(name)) is None:
            return None
        written = outline.step.arguments.get(name, outline.step.shorthand)
        return str(value) if isinstance(value, str | Path) else as_written(written)

    if database := argument("database"):
        table = argument("table")
        public_name = public_url(mask(database)).partition("?")[0].partition(";")[0].removeprefix("sqlite:///")
        return Dataset("database", (database, table or ""), mask(table or "a query"), public_name)
    if (location := argument(parameter)) is None:
        return None
    if is_url(location):
        return Dataset("url", (location,), public_url(mask(location)))
    return Dataset("file", (os.path.realpath(folder / os.path.expanduser(location)),), mask(location))
