"""Where a check loses sight of a job's columns."""

from pipecfg.bind.pipeline import BoundJob
from pipecfg.bind.scope import Unknown
from pipecfg.errors import Fault
from pipecfg.protocols import Table


def unchecked_columns(job: BoundJob) -> Fault | None:
    """Return a note on the step after which a job's table steps could not be checked against their columns."""
    source = None
    for step in job.steps:
        if source and step.binding and step.strategy.takes_table and not step.strategy.traits.passes_on:
            spec = source.spec
            message = f"from '{spec.name}' on, the columns of job '{job.name}' are not known before the run"
            return Fault(spec.file, spec.line, message)
        is_unknown = isinstance(step.output, Unknown) or (isinstance(step.output, Table) and step.output.open)
        source = (source or step) if is_unknown else None
    return None
