"""The locations of a step, as pictures and lineage name them."""

from dataclasses import dataclass, field

from toolz import groupby

from pipecfg.bind.pipeline import BoundStep
from pipecfg.io.locations import Location, is_url, public_url
from pipecfg.views.graph.model import NodeKind
from pipecfg.views.labels import Mask, as_written


@dataclass(frozen=True)
class Dataset:
    """Two are equal if they stand for the same data."""

    kind: NodeKind
    identity: tuple[str, ...] = field(repr=False)  # may hold a secret
    name: str = field(compare=False)
    database: str = field(default="", compare=False)  # of a table


def datasets_of(step: BoundStep, mask: Mask, *, written: bool) -> list[Dataset]:
    """Return one dataset for each argument that names what the step reads, or writes."""
    locations = groupby(lambda each: each.argument, (each for each in step.locations if each.writes == written))
    return [_dataset(step, each[0], len(each) == 1, mask) for each in locations.values()]


def _dataset(step: BoundStep, location: Location, is_only: bool, mask: Mask) -> Dataset:
    """A location that only the run can tell, or one of a loop's many, is named by its template."""
    assert step.binding
    arguments, is_known = step.binding.arguments, location.known and is_only
    text = location.text if is_known else as_written(arguments[location.argument])
    identity = location.identity if is_known else text
    if location.kind != "database":
        return Dataset("url" if is_url(text) else "file", (identity,), public_url(mask(text)))
    parameter = step.strategy.locations[location.argument].table
    table = location.table if location.table and is_only else as_written(arguments.get(parameter) or "")
    database = Location(mask(text), location.folder, kind="database").database
    return Dataset(
        "database", (identity, table), mask(table or ("any table" if location.writes else "a query")), database
    )
