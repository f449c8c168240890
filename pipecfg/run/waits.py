"""What each job has to wait for, so that jobs side by side give the results that they give in order."""

import dis
import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise, product
from os.path import basename
from pathlib import Path, PurePath

from pipecfg.bind.pipeline import BoundJob, BoundStep, CompiledPipeline, with_nested
from pipecfg.bind.scope import Unknown
from pipecfg.bind.signature import Strategy, takes_context
from pipecfg.protocols import StepContext
from pipecfg.run.state import Run
from pipecfg.spec.templates import ResourceReference, Template
from pipecfg.storage.locations import Location, is_web

_ADDING_MODES = ("append", "upsert", "history", "replace_partitions")
_LONGEST_PATH = 1024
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
    in_use = _InUse(pipeline)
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
            _take_turn(job, step, in_use.add(step) - {job.name}, own)
        for name in job.stores:
            producers.setdefault(name, []).append(job)
        if job.may_stop:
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
    """Yield the jobs that may have given the names which a job uses. Rejects add up, and a `store` may be skipped."""
    for place, step in enumerate((job, *job.steps)):
        for name in step.results:
            if place and _always_stores(job.steps[: place - 1], name):
                continue
            for other in reversed(producers.get(name, [])):
                yield other.name
                if other.options.keys().isdisjoint({"when", "on_failure"}) and _always_stores(
                    [other, *other.steps], name
                ):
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


def rewrites(job: BoundJob, steps: Iterable[BoundStep]) -> bool:
    """Return whether a job does more than add rows to a place that these steps touch."""
    pairs = product(_touched(job.steps), _touched(steps))
    return any(ours.writes and not _only_adds(step) and ours.overlaps(theirs) for (step, ours), (_, theirs) in pairs)


def _touched(steps: Iterable[BoundStep]) -> Iterator[tuple[BoundStep, Location]]:
    return ((step, location) for step in with_nested(steps) for location in step.touched)


def _only_adds(step: BoundStep) -> bool:
    mode, deletes = step.arguments.get("mode"), step.arguments.get("delete_missing")
    return step.strategy.name == "insert" or (
        isinstance(mode, str) and mode in _ADDING_MODES and deletes in (None, False)
    )


class _InUse:
    """What steps take turns at, though no job depends on another for it.

    That is a database file, a declared resource that a function may change, and any place that a function names.
    """

    def __init__(self, pipeline: CompiledPipeline) -> None:
        self._folder, self._resources = pipeline.config.folder, pipeline.config.resources
        self._users: dict[str, dict[str, bool]] = {}  # of each file and resource: whether each job may change it
        self._places: dict[Location, set[str]] = {}  # the jobs that surely use each
        self._mentions: dict[Location, set[str]] = {}  # those whose functions have a text that may be its name

    def add(self, step: BoundStep) -> set[str]:
        """Note what a step uses, and return the jobs that have to have had their turn before it."""
        job, earlier = step.spec.job, set[str]()
        given = [value for inner in with_nested([step]) for value in _given_to_function(inner)]
        for thing, changes in self._things(step, {value for value in given if isinstance(value, str)}):
            users = self._users.setdefault(thing, {})
            earlier.update(name for name, changed in users.items() if changes or changed)
            users[job] = changes or users.get(job, False)
        places = [place for _, place in _touched([step])]
        paths = [Location(str(value), self._folder) for value in given if isinstance(value, Path)]
        mentions = [Location(text, self._folder) for text in map(str, given) if _may_be_path(text)]
        for ours, theirs in ((places, self._mentions), (mentions, self._places)):
            earlier.update(*(theirs[other] for one in ours for other in theirs if _may_be_same(one, other)))
        for ours, theirs in (([*places, *paths], self._places), (mentions, self._mentions)):
            for place in ours:
                theirs.setdefault(place, set()).add(job)
        return earlier

    def _things(self, step: BoundStep, texts: set[str]) -> Iterator[tuple[str, bool]]:
        yield from ((place.identity, place.writes) for _, place in _touched([step]) if is_database_file(place))
        if not self._resources:
            return
        names = {found.path for found in step.spec.placeholders() if isinstance(found, ResourceReference)}
        if step.strategy.sees_store:
            names |= texts if _leaves_store_alone(step.strategy) else self._resources.keys()
        for name in names & self._resources.keys():
            kind = self._resources[name].name
            yield name, kind == "properties" or (kind == "database" and not step.strategy.traits.declared)


def _given_to_function(step: BoundStep) -> Iterator[str | Path]:
    """Yield a plain function's `Path` arguments, and the texts among its other arguments, constants and globals."""
    if not step.may_run or step.strategy.traits.declared:
        return
    function = inspect.unwrap(step.strategy.function)
    values = list(step.arguments.values())
    for value in values:
        if isinstance(value, str | Path):
            yield value
        elif isinstance(value, list | dict):
            values += value.values() if isinstance(value, dict) else value
    for found in step.spec.placeholders():  # what only the run can tell is a wildcard, but not for a first folder
        if isinstance(found, Template) and not {"item", "previous", "context"}.isdisjoint(found.names):
            yield "*".join(found.pieces).removeprefix("*/")
    constants: list[object] = [getattr(function, "__code__", None)]
    for constant in constants:
        if isinstance(constant, str | PurePath):
            yield str(constant)
        elif inspect.iscode(constant):
            constants += constant.co_consts
            named = map(getattr(function, "__globals__", {}).get, constant.co_names)
            constants += (value for value in named if not inspect.iscode(value))


def _may_be_path(text: str) -> bool:
    return len(text) < _LONGEST_PATH and text.isprintable() and any(map(str.isalnum, text)) and not is_web(text)


def _may_be_same(one: Location, other: Location) -> bool:
    """A function may put any folder before a name."""
    name = basename(one.identity)
    return one.overlaps(other) or (name == basename(other.identity) and not name.startswith("*"))


def is_database_file(location: Location) -> bool:
    return location.kind == "database" and location.known and not location.identity.startswith("database:")
