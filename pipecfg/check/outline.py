"""What checking learns about a pipeline. Pictures and lineage are drawn from it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pipecfg.bind.scope import Unknown
from pipecfg.bind.signature import Strategy
from pipecfg.errors import Fault
from pipecfg.spec.model import JobSpec, StepSpec


@dataclass
class StepOutline:
    step: StepSpec
    strategy: Strategy | None = None
    arguments: Mapping[str, object] = field(default_factory=dict)  # as the strategy gets them, or `Unknown`
    output: object = field(default_factory=Unknown)
    uses: set[str] = field(default_factory=set)  # the stored results that it refers to


@dataclass
class JobOutline:
    job: JobSpec
    steps: list[StepOutline] = field(default_factory=list)
    output: object = field(default_factory=Unknown)
    stores: dict[str, object] = field(default_factory=dict)  # by name: its own result, and those of its options
    uses: set[str] = field(default_factory=set)  # the jobs whose own results it refers to
    follows: set[str] = field(default_factory=set)  # the other jobs that it needs, such as those whose files it reads
    lacks: list[Fault] = field(default_factory=list)  # files and variables, which matter only if the job is run


@dataclass
class Outline:
    faults: list[Fault] = field(default_factory=list)
    jobs: dict[str, JobOutline] = field(default_factory=dict)

    def needed_for(self, wanted: Iterable[str]) -> list[JobOutline]:
        """These jobs and what they need, in file order."""
        names = set(wanted)
        waiting = list(names & self.jobs.keys())
        while waiting:
            each = self.jobs[waiting.pop()]
            waiting += (new := {name for name in each.uses | each.follows if name in self.jobs} - names)
            names |= new
        return [each for name, each in self.jobs.items() if name in names]


def last_uses(jobs: Iterable[JobOutline]) -> dict[str, str]:
    """For each stored result, the last of these jobs that may look at it."""
    stores: dict[str, JobOutline] = {}
    last: dict[str, str] = {}
    for each in jobs:
        stores[each.job.name] = each
        for name in {each.job.name, *each.uses, *each.follows} & stores.keys():
            last |= dict.fromkeys(stores[name].stores, each.job.name)
    return last
