"""One call of a step or a job, as it passes through the wrappers of its options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipecfg.protocols import Rejects
from pipecfg.run.scope import Names
from pipecfg.run.session import Session
from pipecfg.spec.model import Step


@dataclass(frozen=True)
class Call:
    session: Session
    step: Step
    previous: object
    before: Step | None = None  # the step that gave `previous`; None if this one opens its job
    names: Mapping[str, object] = field(default_factory=dict)  # for `${}`, such as `item`
    rejects: Rejects | None = None

    @property
    def scope(self) -> Names:
        return self.session.environment.scope(self.session.results, previous=self.previous, **self.names)


Action = Callable[[Call], Any]
