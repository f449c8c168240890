"""Puts jobs in the order in which they run: that of the files, as far as what they need allows."""

import heapq
from collections.abc import Iterator, Mapping
from contextlib import suppress

from pipecfg.bind.pipeline import BoundJob, BoundStep
from pipecfg.bind.scope import Unknown
from pipecfg.errors import UsageError
from pipecfg.io.locations import Location
from pipecfg.protocols import Sql
from pipecfg.run.call import StepCall
from pipecfg.run.state import Run
from pipecfg.run.step_context import RunningStep
from pipecfg.spec.scalars import as_text
from pipecfg.spec.templates import Template

Edges = dict[str, set[str]]  # for each job, those that must run before it


class Cycle(UsageError):
    def __init__(self, jobs: list[str]) -> None:
        super().__init__(f"this is a cycle: {' needs '.join(map(repr, [*jobs, jobs[0]]))}", jobs[1 % len(jobs)])
        self.job = jobs[0]


def in_running_order(jobs: Mapping[str, BoundJob], run: Run) -> dict[str, BoundJob]:
    """Raises `Cycle` if there is no such order."""
    places, producers = {name: place for place, name in enumerate(jobs)}, _producers(jobs)
    before = {name: set(_named_jobs(job, producers, places, run)) for name, job in jobs.items()}
    is_one_file = len({job.spec.file for job in jobs.values()}) == 1
    if is_one_file and all(places[each] < places[name] for name in jobs for each in before[name]):
        return dict(jobs)
    _order_at_locations(jobs, before, places, run)
    return {name: jobs[name] for name in _sorted(before, places)}


def _producers(jobs: Mapping[str, BoundJob]) -> dict[str, list[str]]:
    """Return the jobs that store each result."""
    producers: dict[str, list[str]] = {}
    for job in jobs.values():
        stored = (step.options.get(option) for step in (job, *job.steps) for option in ("store", "rejects"))
        for name in (job.name, *stored):
            if isinstance(name, str):
                producers.setdefault(name, []).append(job.name)
    return producers


def _named_jobs(
    job: BoundJob, producers: Mapping[str, list[str]], places: Mapping[str, int], run: Run
) -> Iterator[str]:
    needs = job.options.get("needs")
    yield from (
        name
        for each in (needs if isinstance(needs, list) else [needs])
        if (name := as_text(each)) in places and name != job.name
    )
    for step in (job, *job.steps):
        paths = [path for each in step.spec.placeholders() for path in each.references or ()]
        names = [next((name for name in _prefixes(path) if name in producers), "") for path in paths]
        for name in producers.keys() & {*names, *_queried(step, producers)}:
            earlier = [each for each in producers[name] if places[each] <= places[job.name]]
            if earlier or name not in run.environment:  # a value of that name is not waited for
                yield from (each for each in earlier or producers[name][:1] if each != job.name)


def _prefixes(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(".")[0]


def _queried(step: BoundStep, producers: Mapping[str, list[str]]) -> Iterator[str]:
    """Yield the results that a step names in words, as an SQL query does."""
    if not (step.binding and step.strategy.traits.results) or step.binding.errors:
        return
    arguments = {
        str(name): value.with_nulls()
        if isinstance(value, Template)
        else Sql((value,))
        if isinstance(value, str)
        else None
        for name, value in step.binding.arguments.items()
    }
    with suppress(UsageError):  # which the checker reports
        for name in step.strategy.traits.results(arguments) if None not in arguments.values() else ():
            yield (
                name
                if name in producers
                else next((each for each in producers if each.casefold() == name.casefold()), name)
            )


def _order_at_locations(jobs: Mapping[str, BoundJob], before: Edges, places: Mapping[str, int], run: Run) -> None:
    """Order the jobs that touch one location, one of them writing, as far as that makes no cycle.

    Within a file they keep their order, since a job may be meant to read what the last run left. The order of files
    says no such thing, so a reader waits for another file's writer.
    """
    touched = [(name, each) for name, job in jobs.items() for step in job.steps for each in _locations(step, run)]
    writes = [(name, each) for name, each in touched if each.writes]
    wishes = set[tuple[int, int, int]]()  # how weak each is, and the places of the job that waits and of the other
    for name, location in touched:
        for writer, target in writes:
            if writer == name or not target.overlaps(location):
                continue
            is_sure = jobs[name].spec.file != jobs[writer].spec.file and "*" not in (location.identity, target.identity)
            earlier, later = sorted((places[name], places[writer]))
            wishes.add((2, later, earlier))
            if not location.writes and (is_sure or places[writer] == earlier):
                wishes.add((places[writer] == later, places[name], places[writer]))
    names = list(jobs)
    for _, waits, other in sorted(wishes):
        if names[other] not in before[names[waits]] and not _needs(names[other], names[waits], before):
            before[names[waits]].add(names[other])


def _locations(step: BoundStep, run: Run) -> list[Location]:
    if not (step.binding and step.strategy.locations):
        return []
    if step.strategy.runs_config:
        return [Location("*", run.config.folder, True, kind, known=False) for kind in ("path", "database")]
    scope = run.environment.scope({}, run.resources, item=Unknown(), previous=Unknown())
    return step.binding.foresee_locations(scope, RunningStep(StepCall(run, step, None)))


def _needs(job: str, other: str, before: Edges) -> bool:
    seen, waiting = {job}, [job]
    while waiting and other not in seen:
        waiting += (new := before[waiting.pop()] - seen)
        seen |= new
    return other in seen


def _sorted(before: Edges, places: Mapping[str, int]) -> list[str]:
    """Take the first job in file order that is ready, again and again."""
    waiting, after = {name: set(each) for name, each in before.items()}, dict[str, list[str]]()
    for name, earlier in before.items():
        for each in earlier:
            after.setdefault(each, []).append(name)
    ready, order = sorted((places[name], name) for name in before if not before[name]), []
    while ready:
        order.append(name := heapq.heappop(ready)[1])
        for each in after.get(name, ()):
            waiting[each].remove(name)
            if not waiting[each]:
                heapq.heappush(ready, (places[each], each))
    if len(order) < len(before):
        path = [next(name for name in before if waiting[name])]
        while (name := min(waiting[path[-1]], key=places.__getitem__)) not in path:
            path.append(name)
        raise Cycle(path[path.index(name) :])
    return order
