"""What each job has to wait for, so that jobs side by side give the results that they give in order."""

import dis
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise, product

from pipecfg.bind.pipeline import BoundJob, BoundStep, CompiledPipeline
from pipecfg.bind.scope import Unknown
from pipecfg.bind.signature import Strategy, takes_context
from pipecfg.protocols import StepContext
from pipecfg.run.state import Run
from pipecfg.spec.templates import ResourceReference
from pipecfg.storage.locations import Location

_ADDING_MODES = ("append", "upsert", "history", "replace_partitions")
_BESIDES_STORE = {*vars(StepContext), *StepContext.__annotations__} - {"store"}


@dataclass
class Waits:
    """The earlier jobs that one job waits for, by their names."""

    needs: set[str] = field(default_factory=set)  # before it starts. It is not run if one of them fails
    after: set[str] = field(default_factory=set)  # before it starts, whether they fail or not
    turns: dict[str, set[str]] = field(default_factory=dict)  # before the step that has this id, likewise
    uses: set[str] = field(default_factory=set)  # those whose results it names
    sees: set[str] = field(default_factory=set)  # those, and all others whose results are in its store


def find_waits(pipeline: CompiledPipeline, run: Run) -> dict[str, Waits]:
    waits: dict[str, Waits] = {}
    of_loads = run.loads.dependencies() if run.loads else {}
    producers: dict[str, list[BoundJob]] = {}
    users: dict[str, dict[str, bool]] = {}  # of each thing that takes one writer: whether each job writes to it
    stopper: list[str] = []
    for job in pipeline.jobs.values():
        own = Waits(uses={*job.results_from, *_producers_used(job, producers)} & waits.keys())
        own.needs = {*own.uses, *_selected(job.depends_on, pipeline), *of_loads.get(job.name, ()), *stopper}
        own.needs &= waits.keys()
        own.sees = set(own.uses)
        if run.loads:  # which may run the steps that lead to a target once more
            own.sees = own.needs.union(*(waits[name].sees for name in own.needs))
        if any(map(_may_use_any_result, job.steps)):
            own.after, own.sees = set(waits), set(waits)
        for name in job.runs_after & waits.keys() - own.needs:
            _follow(job, pipeline.jobs[name], own)
        for step in job.steps:
            for thing, writes in _one_writer_things(step, pipeline):
                earlier = users.setdefault(thing, {})
                _take_turn(job, step, {name for name, wrote in earlier.items() if writes or wrote} - {job.name}, own)
                earlier[job.name] = writes or earlier.get(job.name, False)
        for name in job.stores:
            producers.setdefault(name, []).append(job)
        if any(step.may_run and step.strategy.traits.ends_run for step in job.steps):
            stopper = [job.name]
        waits[job.name] = own
    return waits


def _selected(names: Iterable[str], pipeline: CompiledPipeline) -> set[str]:
    """Return these jobs, with those that each depends on in the place of one that is not selected."""
    found, jobs = list(names), (pipeline.whole or pipeline).jobs
    for name in found:
        if name not in pipeline.jobs and name in jobs:
            found += jobs[name].depends_on.difference(found)
    return set(found)


def _producers_used(job: BoundJob, producers: Mapping[str, list[BoundJob]]) -> Iterator[str]:
    """Yield the jobs that may have given the names which a job uses. Rejects add up, and `when` may skip a `store`."""
    for place, step in enumerate((job, *job.steps)):
        for name in step.results:
            if place and _always_stores(job.steps[: place - 1], name):
                continue
            for other in reversed(producers.get(name, [])):
                yield other.name
                if "when" not in other.options and _always_stores([other, *other.steps], name):
                    break


def _always_stores(steps: Iterable[BoundStep], name: str) -> bool:
    return any(step.options.get("store") == name and "when" not in step.options for step in steps)


def _may_use_any_result(step: BoundStep) -> bool:
    if step.strategy.traits.results:
        return any(isinstance(argument, Unknown) for argument in step.arguments.values())
    return step.strategy.sees_store and not _leaves_store_alone(step.strategy)


def _leaves_store_alone(strategy: Strategy) -> bool:
    """Return whether a function only takes other attributes than `store` from its context, such as `log`."""
    code = getattr(strategy.function, "__code__", None)
    names = {parameter.name for parameter in strategy.signature if takes_context(parameter)}
    if code is None or not names <= {*code.co_varnames} - {*code.co_cellvars}:
        return False
    for load, then in pairwise(dis.get_instructions(code)):
        if "FAST" in load.opname:
            *others, last = load.argval if isinstance(load.argval, tuple) else [load.argval]
            is_harmless = then.opname in ("LOAD_ATTR", "LOAD_METHOD") and then.argval in _BESIDES_STORE
            if not names.isdisjoint(others) or (last in names and not is_harmless):
                return False
    return True


def _follow(job: BoundJob, earlier: BoundJob, waits: Waits) -> None:
    """Have a job follow one that touches the same place.

    If both only add rows, they take turns. Otherwise the earlier one could not be resumed once the later has run.
    """
    for (step, ours), (other, theirs) in product(_touched(job.steps), _touched(earlier.steps)):
        is_shared = (ours.writes or theirs.writes) and ours.known and theirs.known and ours.overlaps(theirs)
        if is_shared and not (ours.writes and theirs.writes and _only_adds(step) and _only_adds(other)):
            waits.needs.add(earlier.name)
            return
    places = [place for _, place in _touched(earlier.steps)]
    near = (
        step
        for step in job.steps
        if step.strategy.runs_config
        or any(ours.identity == theirs.identity or ours.overlaps(theirs) for ours in step.touched for theirs in places)
    )
    _take_turn(job, next(near, None), {earlier.name}, waits)


def _take_turn(job: BoundJob, step: BoundStep | None, earlier: set[str], waits: Waits) -> None:
    if step is None or job.options.get("timeout") is not None:  # the wait must not use up the job's time
        waits.after |= earlier
    elif earlier:
        waits.turns.setdefault(step.spec.id, set()).update(earlier)


def _touched(steps: Iterable[BoundStep]) -> Iterator[tuple[BoundStep, Location]]:
    for step in steps:
        yield from ((step, location) for location in step.touched)
        for pipeline in step.nested:
            yield from _touched(pipeline.steps())


def _only_adds(step: BoundStep) -> bool:
    mode, deletes = step.arguments.get("mode"), step.arguments.get("delete_missing")
    return step.strategy.name == "insert" or (
        isinstance(mode, str) and mode in _ADDING_MODES and deletes in (None, False)
    )


def _one_writer_things(step: BoundStep, pipeline: CompiledPipeline) -> Iterator[tuple[str, bool]]:
    """Yield the database files and the `properties` that a step uses, each with whether it may change them."""
    yield from ((place.identity, place.writes) for _, place in _touched([step]) if is_database_file(place))
    if resources := pipeline.config.resources:
        names = (found.path for found in step.spec.placeholders() if isinstance(found, ResourceReference))
        yield from ((name, True) for name in names if name in resources and resources[name].name == "properties")


def is_database_file(location: Location) -> bool:
    return location.kind == "database" and location.known and not location.identity.startswith("database:")
