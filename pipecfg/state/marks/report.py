"""Shows and clears the marks of a pipeline's targets, without running any step."""

from collections.abc import Iterator
from typing import NamedTuple

from pipecfg.bind.pipeline import BoundStep, CompiledPipeline
from pipecfg.bind.scope import Unknown
from pipecfg.errors import UsageError
from pipecfg.protocols import MarkMove
from pipecfg.run.incremental import settings_of
from pipecfg.run.loops import Items, names_of
from pipecfg.run.options import resolve_setting
from pipecfg.run.state import Run, StepCall
from pipecfg.state.marks.claims import Claims
from pipecfg.state.marks.feeds import Feed
from pipecfg.state.marks.identity import has_same_settings, is_orphan, likeness
from pipecfg.state.marks.increments import describe, is_older
from pipecfg.state.marks.routes import Routes, is_execute
from pipecfg.state.marks.store import DamagedMark, Mark, Owner
from pipecfg.state.marks.targets import Target, foresee_items
from pipecfg.text import aligned, counting


class _Place(NamedTuple):
    """Where one mark would lie."""

    feed: Feed
    target: Target
    items: Items
    owner: Owner
    is_foreseen: bool  # its loop items are known

    def is_called(self, name: str) -> bool:
        """Return whether this is the name of the job of the source or the target, or of the target itself."""
        location, step = self.target.location, self.target.step
        names = {self.feed.source.spec.job, step and step.spec.job, self.target.label}
        return name in names or bool(location and name in (location.table, location.text))


class TargetProgress(NamedTuple):
    """What one target has had of a source."""

    target: str
    progress: str  # such as `id = 7` or `3 files`
    rows: int | None
    moved: str  # when, in UTC; empty if it has had nothing
    state: str  # `behind`, `in doubt`, or empty

    def cells(self) -> list[str]:
        had = f"has had {counting(self.rows, 'row')}" if self.rows else ""
        return [self.target, self.progress, had, self.moved and f"{self.moved[:19].replace('T', ' ')} UTC", self.state]


class Report:
    def __init__(self, run: Run, pipeline: CompiledPipeline, name: str | None) -> None:
        """`name` limits it to a job or a target."""
        self._run, self._routes = run, Routes(pipeline)
        self._claims = Claims(run, self._routes)
        self._all = [place for source in pipeline.incremental_steps for place in self._places_of(source)]
        self._chosen = [place for place in self._all if name is None or place.is_called(name)]
        if name is not None and not self._chosen:
            names = {word for place in self._all for word in (place.feed.source.spec.job, place.target.label)}
            raise UsageError(f"no job or target of a load is called '{name}'", name, names)

    def _places_of(self, source: BoundStep) -> Iterator[_Place]:
        run, routes = self._run, self._routes
        for own in (of_source := foresee_items(run, routes, source, None)) or [()]:
            call = StepCall(run, source, Unknown(), names_of(own))
            settings = settings_of(resolve_setting("incremental", "incremental", source.options["incremental"], call))
            feed = Feed(lambda call: None, call, settings)
            for step in [*routes.targets_of(source), None]:
                around = feed.job_items if step and step.spec.job == source.spec.job else None
                calls = foresee_items(run, routes, step, around) if step else [()]
                for items in [()] if calls is None else calls:
                    target, owner = self._claims.target(step, items), self._claims.owner(feed, step, items)
                    yield _Place(feed, target, items, owner, of_source is not None and calls is not None)

    def _marks_at(self, place: _Place) -> dict[str, Mark]:
        """Return the marks that a step has at its target, for any source and item, and those that it may have had."""
        stored = self._claims.read(place.target)
        marks = self._claims.open_to(place.feed, place.target, place.owner, stored)
        return {
            id: mark
            for id, mark in marks
            if likeness(place.owner, mark.owner) or (place.target.holds_rows and is_orphan(place.owner, mark.owner))
        }

    def lines(self) -> list[str]:
        """Return, under each source, a line for each of its targets."""
        return [
            line
            for source, targets in self.sources()
            for line in (source, *(f"  {row}" for row in aligned([target.cells() for target in targets])))
        ]

    def sources(self) -> Iterator[tuple[str, list[TargetProgress]]]:
        """Yield each source of which any target has had anything, with its targets."""
        found: dict[tuple[str, str], dict[object, tuple[Mark, str, bool]]] = {}
        for place in self._all:
            owner, marks = place.owner, self._marks_at(place)
            if place.is_foreseen and not any(_is_for(owner, mark.owner) for mark in marks.values()):
                old = self._claims.old.find(place.feed, place.target, place.items, owner)
                if place.target.step or (old and not self._routes.targets_of(place.feed.source)):
                    marks[repr(owner)] = Mark(owner, (old and old.progress) or None, 0, old.moved if old else "")
            for id, mark in marks.items():
                heading = f"{place.feed.source.spec.job}: {mark.owner.source}"
                is_same = mark.owner.source != owner.source or has_same_settings(owner, mark.owner)
                entries = found.setdefault((heading, "" if is_same else repr(mark.owner.settings)), {})
                if (key := (place.target.state.target, id)) not in entries or _is_for(owner, mark.owner):
                    entries[key] = mark, self._label(place, mark.owner), place in self._chosen
        for (heading, settings), entries in found.items():
            marks_beside = [mark for mark, *_ in entries.values()]
            rows = [_progress(label, mark, marks_beside) for mark, label, is_chosen in entries.values() if is_chosen]
            if rows and any(mark.progress or mark.in_doubt for mark in marks_beside):
                yield heading + ", with other settings" * bool(settings), rows

    def _label(self, place: _Place, other: Owner) -> str:
        """Return the name of a mark's target, with what tells it from the target's other marks."""
        step, label = place.target.step, place.target.label
        if not likeness(place.owner, other):
            return f"{label}, by job '{other.job}' of {other.config} as it was"
        if step and is_execute(step):
            label += f" in line {step.spec.line}"
        items = place.items[len(place.items) + len(place.feed.items) - len(place.owner.items) :]
        if other.items != place.owner.items:
            return label + " for another item" * bool(items)
        return label + "".join(
            f" for {item}" for item in map(self._claims.identities.shown, items) if item not in label
        )

    def reset(self) -> int:
        """Remove the marks, and any that cannot be read. Return how many there were."""
        count = 0
        for place in self._chosen:
            target = place.target
            texts = self._claims.texts(target)
            damaged = [id for id, text in texts.items() if _is_damaged(text)]
            if damaged:
                target.keeper.move([MarkMove(id, texts[id], None) for id in damaged])
            self._claims.forget_reads()
            if own := self._marks_at(place):
                target.keeper.move([MarkMove(id, texts[id], None) for id in own])
            old = self._claims.old.find(place.feed, target, place.items, place.owner)
            self._claims.old.note_carried(target)
            count += len(damaged) + (len(own) or bool(old and old.progress and target.step))
        return count


def _is_for(owner: Owner, other: Owner) -> bool:
    is_source = owner.items == other.items and owner.source == other.source and has_same_settings(owner, other)
    return is_source and bool(likeness(owner, other))


def _is_damaged(text: str) -> bool:
    try:
        Mark.load(text, "")
    except DamagedMark:
        return True
    return False


def _progress(label: str, mark: Mark, others: list[Mark]) -> TargetProgress:
    is_behind = any(is_older(mark.progress, other.progress) for other in others)
    rows = mark.count if "column" in (mark.progress or {}) else None
    state = "in doubt" if mark.in_doubt else "behind" if is_behind else ""
    return TargetProgress(label, describe(mark.progress), rows, mark.moved, state)
