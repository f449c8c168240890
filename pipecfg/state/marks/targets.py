"""A target of a load, once its loop items are known: where its marks lie, and what it does with a batch."""

import os
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pipecfg.bind.pipeline import BoundStep
from pipecfg.bind.scope import Unknown
from pipecfg.errors import NotFound, UsageError
from pipecfg.formats.options import Condition, WriteOptions
from pipecfg.protocols import FilledTable, UnknownUntilRun
from pipecfg.run.loops import Item, Items, items_in, names_of
from pipecfg.run.options import is_true, resolve_setting
from pipecfg.run.state import Run, RunningStep, StepCall
from pipecfg.security.redaction import without_url_passwords
from pipecfg.spec.templates import placeholders, resolve
from pipecfg.state.journal.definitions import digest
from pipecfg.state.marks.identity import Identities, kind_of
from pipecfg.state.marks.increments import Uses
from pipecfg.state.marks.routes import Routes, effects_in, is_execute, is_standard
from pipecfg.state.marks.store import StateKeeper
from pipecfg.storage.locations import Location
from pipecfg.storage.state_folder import home_of
from pipecfg.storage.urls import RemotePath
from pipecfg.write.marks import MarkKeeper, mark_keeper


@dataclass(eq=False)
class Target:
    step: BoundStep | None  # None for the run's result
    label: str
    state: StateKeeper  # its place in the state folder
    uses: Uses = field(default_factory=Uses)
    location: Location | None = None
    options: WriteOptions = field(default_factory=WriteOptions)
    own_keeper: MarkKeeper | None = None  # if it can remember
    is_in_project: bool = False
    filled: tuple[FilledTable, ...] = ()  # by an `execute`

    @property
    def keeper(self) -> MarkKeeper:
        return self.own_keeper or self.state

    @property
    def key(self) -> Hashable:
        """It is the same for targets that find the same marks."""
        return self.state.target, bool(self.own_keeper), self.filled

    @property
    def is_shared(self) -> bool:
        """Whether another project may keep marks in the same place."""
        return not self.is_in_project if self.own_keeper else bool(os.environ.get("PIPECFG_HOME"))

    @property
    def holds_rows(self) -> bool:
        """Whether it is a table, a file or a folder, so that each mark that it has tells of rows in it."""
        return bool(self.step and self.location and kind_of(self.step) == "write")


def find_target(run: Run, routes: Routes, identities: Identities, step: BoundStep | None, items: Items) -> Target:
    home = home_of(run.config.folder)
    if step is None:
        return Target(None, "the result", StateKeeper(home, "result"))
    writes = bool(step.binding and step.strategy.writes)
    locations = identities.locations(step, items, without_secrets=not writes)
    location = next((place for place in locations if place.writes == writes), None)
    label = identities.label(location) if location else step.spec.name if step.binding else f"job '{step.spec.job}'"
    key = [kind_of(step), location and _place(location, identities.folder)]
    target = Target(step, label, StateKeeper(home, digest(repr(key))), uses_of(routes, step), location)
    if not location:
        return target
    target.is_in_project = location.identity.startswith(f"{identities.folder}/")
    is_fixed = location.known and (location.kind != "database" or location.table is not None or is_execute(step))
    if not is_fixed or step in routes.wholes or "per" in step.options:
        return target
    if is_standard(step, "write"):
        with suppress(UsageError, UnknownUntilRun):  # a mode that depends on a result may differ from run to run
            target.options = _write_options(run, step, items)
            target.own_keeper = mark_keeper(location, target.options, may_recover=run.host.moves_marks)
    elif is_standard(step, "insert") or is_execute(step):
        target.filled = _filled_by(routes, step, location) if is_execute(step) else ()
        target.own_keeper = mark_keeper(location, WriteOptions(mode="append"), target.filled)
    return target


def _filled_by(routes: Routes, execute: BoundStep, location: Location) -> tuple[FilledTable, ...]:
    """Return the tables that an `execute` adds rows to, or else those that it builds.

    A table that the pipeline drops or empties in each run is only there to work in.
    """
    from pipecfg.databases.sql_tables import Action, tables_in

    own = tables_in(location.query or "?", location.text)
    if not own.is_complete or any("*" in name for _, name in own.changes):
        return ()
    renewed = [
        place.at(name)
        for step in routes.pipeline.steps()
        if step is not execute and is_execute(step) and routes.conditions(step) <= routes.conditions(execute)
        for place in step.locations
        for name in tables_in(place.query or "?", place.text).changed(Action.DROP, Action.BUILD, Action.EMPTY)
    ]

    def lasting(names: list[str]) -> list[str]:
        return [name for name in names if not any(map(location.at(name).overlaps, renewed))]

    renewed_here = list(map(location.at, own.changed(Action.DROP, Action.BUILD)))
    kept = [
        name for name in lasting(own.changed(Action.FILL)) if not any(map(location.at(name).overlaps, renewed_here))
    ]
    return tuple(FilledTable(name, bool(kept)) for name in kept or lasting(own.changed(Action.BUILD)))


def _place(location: Location, folder: str) -> str:
    """Return a target's place, which moves with the project. A server's user may have a table of their own."""
    place = location.identity.removeprefix(f"{folder}/")
    if place.startswith("database:"):
        place = without_url_passwords(location.text)
    return f"{place} {(location.table or '').casefold()}"


def _write_options(run: Run, step: BoundStep, items: Items) -> WriteOptions:
    """Return those of a write's options that tell where its marks lie."""
    assert step.binding
    call, given = _call_of(run, step, items), dict[str, Any]()
    for name in step.binding.arguments.keys() & {"mode", "format", "storage", "partition_by"}:
        given |= step.binding.resolve_entry(name, step.binding.arguments[name], call.scope, RunningStep(call))
    keys = given.pop("partition_by", None) or ()
    where: Any = step.binding.arguments.get("where") and Condition("", (), NotImplemented)
    return WriteOptions(**given, partition_by=(keys,) if isinstance(keys, str) else tuple(keys), where=where)


def uses_of(routes: Routes, target: BoundStep) -> Uses:
    effects = [step for step in effects_in(target) if step.strategy.traits.declared and routes.takes_rows(target)]
    again = [(step.strategy.is_repeatable(step.arguments), step.strategy.writes) for step in effects]
    return Uses(
        appends=any(not repeatable for repeatable, _ in again),
        updates=any(repeatable and writes for repeatable, writes in again),
    )


def exists(location: Location, storage: Any) -> bool:
    """Return whether a table, a file or a folder with files is there."""
    if location.kind == "database":
        from pipecfg.databases.database import transaction

        with suppress(NotFound), transaction(location.text, location.folder, writes=False) as database:
            return location.table is None or database.find_table(location.table)[1]
        return False
    if location.is_local:
        return any(location.path.iterdir()) if location.path.is_dir() else location.path.exists()
    listed = RemotePath(location.text, storage).list_files()
    return listed is None or bool(listed[1])


def is_switched_off(run: Run, routes: Routes, step: BoundStep) -> bool:
    """Return whether the `when` of a step or of its job is false whatever the rows are."""
    for condition in (part.options["when"] for part in (routes.job_of(step), step) if "when" in part.options):
        if all(placeholder.references == frozenset() for placeholder in placeholders(condition)):
            with suppress(UsageError, UnknownUntilRun):
                scope = run.environment.scope({}, item=Unknown(), previous=Unknown())
                if condition is not None and not is_true(resolve(condition, scope)):
                    return True
    return False


def items_of(call: StepCall) -> list[Items] | None:
    """Return the items of each call that a step's own `foreach` will make; None if that cannot be told yet."""
    if not call.step.binding and "per" in call.step.options:
        return None
    if call.step.options.get("foreach") is None:
        return [items_in(call)]
    try:
        values = list(resolve_setting("foreach", "foreach", call.step.options["foreach"], call))
    except (UsageError, UnknownUntilRun):
        return None
    return [(*items_in(call), Item(value, place, values)) for place, value in enumerate(values)]


def foresee_items(run: Run, routes: Routes, step: BoundStep, around: Items | None) -> list[Items] | None:
    """Return the items of each call of a step before it is reached. `around` are its job's, if that has begun."""
    job = routes.job_of(step)
    if around is not None:
        outer: list[Items] | None = [around]
    else:
        outer = [()] if step is job else items_of(_call_of(run, job, ()))
    if outer is None or step in routes.wholes:
        return outer
    inner = [items_of(_call_of(run, step, items)) for items in outer]
    return None if None in inner else [items for calls in inner for items in calls or ()]


def _call_of(run: Run, step: BoundStep, items: Items) -> StepCall:
    return StepCall(run, step, Unknown(), names_of(items))
