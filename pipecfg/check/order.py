"""The order in which jobs run and are checked: by what they need, or along a flow, whose faults are found here too."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from pipecfg.bind.pipeline import BoundJob, BoundStep
from pipecfg.bind.scope import Unknown
from pipecfg.databases.reach import Tables
from pipecfg.errors import Fault, UsageError
from pipecfg.protocols import Sql, UnknownUntilRun
from pipecfg.run.loops import MAX_CHECKED_ITEMS
from pipecfg.run.state import Run, RunningStep, StepCall
from pipecfg.spec.flow import FAILURE, SUCCESS, Flow
from pipecfg.spec.model import Config
from pipecfg.spec.scalars import as_text
from pipecfg.spec.templates import Scope, Template, path_prefixes, resolve
from pipecfg.storage.locations import Location

Edges = dict[str, set[str]]  # for each job, those that must run before it


class _Touch(NamedTuple):
    job: str
    location: Location
    is_guess: bool  # the job does not name it


class Cycle(UsageError):
    def __init__(self, jobs: list[str]) -> None:
        super().__init__(f"this is a cycle: {' needs '.join(map(repr, [*jobs, jobs[0]]))}", jobs[1 % len(jobs)])
        self.job = jobs[0]


def in_running_order(jobs: Mapping[str, BoundJob], run: Run, tables: Tables) -> dict[str, BoundJob]:
    """Return the jobs, each after those that it needs. Raises `Cycle` if there is no such order."""
    places, producers = {name: place for place, name in enumerate(jobs)}, _producers(jobs)
    before = {name: set(_named_jobs(job, producers, places, run)) for name, job in jobs.items()}
    is_one_file = len({job.spec.file for job in jobs.values()}) == 1
    if is_one_file and all(places[earlier_job] < places[name] for name in jobs for earlier_job in before[name]):
        return dict(jobs)
    _order_at_locations(jobs, before, places, _touched(jobs, run, tables))
    return {name: jobs[name] for name in _sorted(before, places)}


def _producers(jobs: Mapping[str, BoundJob]) -> dict[str, list[str]]:
    """Return the jobs that store each result."""
    producers: dict[str, list[str]] = {}
    for job in jobs.values():
        for name in job.result_names:
            producers.setdefault(name, []).append(job.name)
    return producers


def _named_jobs(
    job: BoundJob, producers: Mapping[str, list[str]], places: Mapping[str, int], run: Run
) -> Iterator[str]:
    """Yield the jobs that this one names under `needs`, or whose results it uses."""
    needs = job.options.get("needs")
    yield from (
        name
        for entry in (needs if isinstance(needs, list) else [needs])
        if (name := as_text(entry)) in places and name != job.name
    )
    for step in (job, *job.steps):
        paths = [path for placeholder in step.spec.placeholders() for path in placeholder.references or ()]
        names = [next((name for name in path_prefixes(path) if name in producers), "") for path in paths]
        for name in producers.keys() & {*names, *_queried(step, producers)}:
            earlier = [producer for producer in producers[name] if places[producer] <= places[job.name]]
            if earlier or (name not in run.environment and name not in job.item_names):  # else it has its own
                yield from (producer for producer in earlier or producers[name][:1] if producer != job.name)


def _queried(step: BoundStep, producers: Mapping[str, list[str]]) -> Iterator[str]:
    """Yield the results that a step names in words, as an SQL query does."""
    if not (step.binding and step.strategy.traits.results) or step.binding.errors:
        return
    arguments = {str(name): _as_sql(value) for name, value in step.binding.arguments.items()}
    with suppress(UsageError):  # which the checker reports
        for name in step.strategy.traits.results(arguments) if None not in arguments.values() else ():
            alike = (producer for producer in producers if producer.casefold() == name.casefold())
            yield name if name in producers else next(alike, name)


def _as_sql(value: object) -> Sql | None:
    if isinstance(value, Template):
        return value.with_nulls()
    return Sql((value,)) if isinstance(value, str) else None


def _order_at_locations(
    jobs: Mapping[str, BoundJob], before: Edges, places: Mapping[str, int], touched: list[_Touch]
) -> None:
    """Order the jobs that touch one location, one of them writing, as far as that makes no cycle.

    Within a file they keep their order, since a job may be meant to read what the last run left. The order of files
    says no such thing, so a reader waits for another file's writer. What is named counts before what is guessed.
    """
    writes = [touch for touch in touched if touch.location.writes]
    candidates = set[tuple[int, int, int]]()  # priority, the place of the job that waits, and that of the other
    for name, location, is_guess in touched:
        for writer, target, is_target_guess in writes:
            if writer == name or not target.overlaps(location):
                continue
            is_sure = jobs[name].spec.file != jobs[writer].spec.file and "*" not in (location.identity, target.identity)
            earlier, later = sorted((places[name], places[writer]))
            candidates.add((4, later, earlier))
            if not location.writes and (is_sure or places[writer] == earlier):
                priority = 2 * (is_guess or is_target_guess) + (places[writer] == later)
                candidates.add((priority, places[name], places[writer]))
    names = list(jobs)
    for _, waits, other in sorted(candidates):
        if names[other] not in before[names[waits]] and not _needs(names[other], names[waits], before):
            before[names[waits]].add(names[other])


def _touched(jobs: Mapping[str, BoundJob], run: Run, tables: Tables) -> list[_Touch]:
    locations = {
        name: [location for step in job.steps for location in _locations(job, step, run)] for name, job in jobs.items()
    }
    tables.note_views(location for found in locations.values() for location in found)
    touched = []
    for name, reach in zip(locations, map(tables.reach, locations.values()), strict=True):
        touched += [_Touch(name, place, place.kind == "database" and not place.table) for place in reach.touched]
        touched += [_Touch(name, place, True) for place in reach.unseen]
    return touched


def _locations(job: BoundJob, step: BoundStep, run: Run) -> list[Location]:
    if not (step.binding and step.strategy.locations):
        return []
    if step.strategy.runs_config:
        return [Location("*", run.config.folder, True, kind, known=False) for kind in ("path", "database")]

    def scope(item: object) -> Scope:
        return run.environment.scope({}, run.resources, item=item, previous=Unknown())

    items: list[object] = [Unknown()]
    for setting in (loop.options["foreach"] for loop in (job, step) if loop.options.get("foreach") is not None):
        items = [inner for item in items for inner in _items(setting, scope(item))]
    context = RunningStep(StepCall(run, step, None))
    return [location for item in items for location in step.binding.foresee_locations(scope(item), context)]


def _items(foreach: object, scope: Scope) -> list[object]:
    """Return a loop's items, as far as the checker goes through them."""
    with suppress(UsageError, UnknownUntilRun):
        if isinstance(items := resolve(foreach, scope), list) and 0 < len(items) <= MAX_CHECKED_ITEMS:
            return items
    return [Unknown()]


def _needs(job: str, other: str, before: Edges) -> bool:
    """Return whether the job runs after the other, directly or through further jobs."""
    seen, waiting = {job}, [job]
    while waiting and other not in seen:
        waiting += (new := before[waiting.pop()] - seen)
        seen |= new
    return other in seen


def _sorted(before: Edges, places: Mapping[str, int]) -> list[str]:
    """Take the first job in file order that is ready, again and again."""
    sorter, ready, order = TopologicalSorter(before), list[tuple[int, str]](), list[str]()
    with suppress(CycleError):  # which is found again below, starting at the first job
        sorter.prepare()
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (places[name], name))
        order.append(name := heapq.heappop(ready)[1])
        sorter.done(name)
    if stuck := before.keys() - order:
        path = [min(stuck, key=places.__getitem__)]
        while (name := min(before[path[-1]] & stuck, key=places.__getitem__)) not in path:
            path.append(name)
        raise Cycle(path[path.index(name) :])
    return order


class Routes:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self._onwards, self._back = dict[str, list[str]](), dict[str, list[str]]()
        for path in flow.paths:
            self._onwards.setdefault(path.start, []).append(path.end)
            self._back.setdefault(path.end, []).append(path.start)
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
        found += [linked for linked in dict.fromkeys(links.get(job, ())) if linked not in found]
    return found
