"""Which job depends on which through a location, and whether a location will still be as it is now."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto

from pipecfg.bind.pipeline import BoundJob
from pipecfg.bind.signature import Strategy
from pipecfg.io.locations import Location


class InputState(Enum):
    """How a step will find what it reads."""

    UNCHANGED = auto()
    MAY_CHANGE = auto()  # it follows a plain function, which may be there to write it
    UNKNOWN = auto()  # an earlier step writes it, or it is at a URL, and checking downloads nothing


class Dependencies:
    def __init__(self) -> None:
        self._written: dict[Location, set[BoundJob]] = {}
        self._after_function: set[BoundJob] = set()
        self._host: BoundJob | None = None  # the job that runs the config being checked as one of its steps
        self.job: BoundJob | None = None  # of the step being checked

    @property
    def any_file_may_appear(self) -> bool:
        """Whether a plain function comes earlier, which can make any file."""
        return bool(self._after_function)

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Within this block, all steps count as the current job's."""
        host, job, self._host = self._host, self.job, self.job
        try:
            yield
        finally:
            self._host, self.job = host, job

    def runs_after(self, job: BoundJob, earlier: Iterable[BoundJob]) -> None:
        if not self._after_function.isdisjoint(earlier):
            self._after_function.add(self._host or job)

    def visit(self, job: BoundJob, strategy: Strategy, locations: list[Location]) -> InputState:
        """Record what a step of this job reads and writes."""
        job = self.job = self._host or job
        reads = [each for each in locations if not each.writes]
        writers = {
            each for read in reads for place, jobs in self._written.items() if place.overlaps(read) for each in jobs
        }
        job.depends_on |= {each.name for each in writers - {job}}
        if writers or any(map(self._is_unknown, reads)):
            state = InputState.UNKNOWN
        else:
            state = InputState.MAY_CHANGE if reads and job in self._after_function else InputState.UNCHANGED
        for each in locations:
            if each.writes:
                self._written.setdefault(each, set()).add(job)
        if not strategy.traits.declared:
            self._after_function.add(job)
        return state

    def _is_unknown(self, read: Location) -> bool:
        if read.kind != "database":
            return not (read.known and read.is_local)
        whole = replace(read, query=None)  # a query may reach a table without naming it
        return not read.known or any(each.overlaps(whole) for each in self._written)
