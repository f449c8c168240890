"""Which job depends on which through a location, and whether a location will still be as it is now."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

from pipecfg.bind.pipeline import BoundJob
from pipecfg.bind.signature import Strategy
from pipecfg.io.locations import Location


class InputState(Enum):
    """How a step will find what it reads."""

    UNCHANGED = auto()
    MAY_CHANGE = auto()  # it follows something that may write it unseen, such as a plain function
    UNKNOWN = auto()  # an earlier step writes it, or it is at a URL, and checking downloads nothing


class Dependencies:
    def __init__(self) -> None:
        self._written: dict[Location, set[BoundJob]] = {}
        self._after_function: set[BoundJob] = set()
        self._in_loop: set[BoundJob] = set()  # a job that is checked later may run before these
        self._outer_job: BoundJob | None = None  # the job that runs the config being checked as one of its steps
        self.job: BoundJob | None = None  # of the step being checked

    @property
    def any_file_may_appear(self) -> bool:
        """Whether a plain function comes earlier, which can make any file."""
        return bool(self._after_function)

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Within this block, all steps count as the current job's."""
        outer, job, self._outer_job = self._outer_job, self.job, self.job
        try:
            yield
        finally:
            self._outer_job, self.job = outer, job

    def runs_after(self, job: BoundJob, earlier: Iterable[BoundJob]) -> None:
        if not self._after_function.isdisjoint(earlier):
            self._after_function.add(self._outer_job or job)

    def runs_in_loop(self, job: BoundJob) -> None:
        self._in_loop.add(self._outer_job or job)

    def may_write_anything(self) -> None:
        """Record that the current step runs a config which only the run can tell."""
        assert self.job
        for kind in ("path", "database"):
            self._written.setdefault(Location("*", Path(), True, kind, known=False), set()).add(self.job)

    def visit(self, job: BoundJob, strategy: Strategy, locations: list[Location]) -> InputState:
        """Record what a step of this job reads and writes."""
        job = self.job = self._outer_job or job
        reads = [each for each in locations if not each.writes]
        writers = {
            each for read in reads for place, jobs in self._written.items() if place.overlaps(read) for each in jobs
        }
        job.depends_on |= {each.name for each in writers - {job}}
        if writers or any(not each.known or not (each.is_local or each.kind == "database") for each in reads):
            state = InputState.UNKNOWN
        else:
            unseen = job in self._after_function or job in self._in_loop or any(map(self._may_be_a_view, reads))
            state = InputState.MAY_CHANGE if reads and unseen else InputState.UNCHANGED
        for each in locations:
            if each.writes:
                self._written.setdefault(each, set()).add(job)
        if not strategy.traits.declared:
            self._after_function.add(job)
        return state

    def _may_be_a_view(self, read: Location) -> bool:
        """Return whether it is in a database that an earlier step writes to, perhaps to a table behind it."""
        whole = replace(read, table=None, query=None)
        return read.kind == "database" and any(each.overlaps(whole) for each in self._written)
