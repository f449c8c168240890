"""A flow's faults, and the order in which to check its jobs."""

from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from toolz import groupby

from pipecfg.bind.pipeline import BoundJob
from pipecfg.errors import Fault
from pipecfg.spec.flow import FAILURE, SUCCESS, Flow
from pipecfg.spec.model import Config


class Routes:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self._onwards = {
            job: [path.end for path in paths] for job, paths in groupby(lambda p: p.start, flow.paths).items()
        }
        self._back = {
            job: [path.start for path in paths] for job, paths in groupby(lambda p: p.end, flow.paths).items()
        }
        self.reached = _closure([flow.start_at], self._onwards)

    def faults(self, config: Config) -> Iterator[Fault]:
        ending = _closure([SUCCESS, FAILURE], self._back)
        stuck = [job for job in config.jobs if job.name in self.reached and job.name not in ending]
        dead_ends = [job for job in stuck if job.name not in self._onwards]
        for job in config.jobs:
            paths = self.flow.paths_from(job.name)
            if job.name not in self.reached:
                yield config.document_of(job).fault(
                    job.line, f"no path from '{self.flow.start_at}' leads to job '{job.name}'"
                )
            elif all(path.type == "on_failure" for path in paths):
                yield config.document_of(job).fault(
                    job.line, f"no path leads on from job '{job.name}'; add one, such as to {SUCCESS}"
                )
            elif job in stuck and not dead_ends:
                yield config.document_of(job).fault(job.line, f"from job '{job.name}' the flow never reaches {SUCCESS}")

    def before(self, job: str) -> list[str]:
        """Return the jobs that may have run when this one starts."""
        return _closure(self._back.get(job, []), self._back)

    def only_source(self, job: str) -> str | None:
        """Return the job whose result is always this one's input."""
        ways = {(path.start, path.type == "on_failure") for path in self.flow.paths if path.end == job}
        return next(
            (start for start, failed in ways if len(ways) == 1 and not failed and job != self.flow.start_at), None
        )

    def certain(self) -> set[str]:
        """Return the jobs that run unless one fails, and whose own failure has no path."""
        found, job = set(), self.flow.start_at
        while job not in found and (paths := self.flow.paths_from(job)) and all(p.type != "on_failure" for p in paths):
            found.add(job)
            job = paths[0].end if paths[0].unconditional else job
        return found

    def order(self) -> list[str]:
        """Return each job after those that lead to it, as far as loops allow."""
        jobs = [job for job in self.reached if job not in (SUCCESS, FAILURE)]
        try:
            return list(TopologicalSorter({job: set(self._back.get(job, ())) & {*jobs} for job in jobs}).static_order())
        except CycleError:
            return jobs


def without_flow(jobs: Mapping[str, BoundJob], flow: Flow) -> dict[str, BoundJob]:
    """Put the jobs in the flow's order. One that always follows one other gets that one's result as its input."""
    routes = Routes(flow)
    for name, job in jobs.items():
        job.input_from = routes.only_source(name) if name in routes.reached else None
    return {name: jobs[name] for name in (*routes.order(), *jobs)}


def _closure(starts: Iterable[str], links: Mapping[str, list[str]]) -> list[str]:
    found = list(dict.fromkeys(starts))
    for job in found:
        found += [each for each in dict.fromkeys(links.get(job, ())) if each not in found]
    return found
