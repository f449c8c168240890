"""Finds an output that a later run would read as input. A `read` leaves out only this run's name for it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from pipecfg.bind.pipeline import BoundStep
from pipecfg.bind.scope import Unknown
from pipecfg.errors import UsageError
from pipecfg.run.state import RunningStep, StepCall
from pipecfg.spec.templates import Template


def read_back_errors(call: StepCall, step: BoundStep) -> Iterator[UsageError]:
    """Yield an error if a `write` whose path changes lies within a folder or glob that an earlier step reads."""
    binding, run = step.binding, call.run
    if not (binding and step.spec.name == "write"):
        return
    if not (isinstance(binding.arguments.get("path"), Template) or "split_by" in binding.arguments):
        return
    scope = run.environment.timeless().scope({}, run.resources, item=Unknown(), previous=Unknown())
    patterns = [location for location in binding.foresee_locations(scope, RunningStep(call)) if not location.known]
    samples = (replace(path, text=path.text.replace("*", "0"), known=True) for path in patterns if path.text[0] != "*")
    outputs = [*samples, *(location for location in step.locations if patterns and location.known)]
    earlier = (other for other in takewhile(lambda other: other is not step, run.steps()) if other.spec.name == "read")
    for source in (source for other in earlier for source in other.locations if any(map(source.takes_in, outputs))):
        yield UsageError(
            f"this output's name changes, and it is within {source}, so a later run would read it back and count its "
            "rows twice. Write it elsewhere, or read a glob that leaves it out"
        )
        return
