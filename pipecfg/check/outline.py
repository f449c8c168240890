"""What checking learns about a pipeline."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from pipecfg.errors import Fault
from pipecfg.run.scope import UNKNOWN
from pipecfg.spec.model import Job


@dataclass
class JobOutline:
    job: Job
    output: object = UNKNOWN
    uses: set[str] = field(default_factory=set)  # the jobs whose results it refers to
    follows: set[str] = field(default_factory=set)  # the jobs whose files it reads, or whose results it might
    lacks: list[Fault] = field(default_factory=list)  # files and variables, which matter only if the job is run


@dataclass
class Outline:
    faults: list[Fault] = field(default_factory=list)
    jobs: dict[str, JobOutline] = field(default_factory=dict)

    def needed_for(self, wanted: Iterable[str]) -> list[JobOutline]:
        """These jobs and what they need, in file order."""
        names = set(wanted)
        for name, each in reversed(self.jobs.items()):
            if name in names:
                names |= each.uses | each.follows
        return [each for name, each in self.jobs.items() if name in names]
