"""One call of a step or a job, as it passes through the wrappers of its options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipecfg.bind.scope import Names
from pipecfg.protocols import Rejects
from pipecfg.run.state import Run, ticket
from pipecfg.spec.model import StepSpec


@dataclass(frozen=True)
class Call:
    session: Run
    step: StepSpec
    previous: object
    before: StepSpec | None = None  # the step that gave `previous`; None if this one opens its job
    names: Mapping[str, object] = field(default_factory=dict)  # for `${}`, such as `item`
    rejects: Rejects | None = None
    attempt: int = 1
    one_record: bool = False  # within a job that has `per: record`
    bound: "Action | None" = None  # the strategy with its arguments, where `per: record` has bound them once
    cached: bool = False  # within a job whose steps are cached one by one
    number: int = field(default_factory=ticket)

    def of(self, step: StepSpec, previous: object, before: StepSpec | None) -> "Call":
        """The call of one of this job's steps."""
        inherited = self.names, self.rejects, self.attempt, self.one_record
        return Call(self.session, step, previous, before, *inherited, cached=self.cached)

    @property
    def scope(self) -> Names:
        session = self.session
        return session.environment.scope(session.results, session.resources, previous=self.previous, **self.names)


Action = Callable[[Call], Any]
