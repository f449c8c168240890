"""Finds, among a target's marks, the one that a step goes on from, and moves it."""

import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from threading import RLock

from pipecfg.bind.pipeline import BoundStep
from pipecfg.errors import CannotKeepMarks, DataError
from pipecfg.protocols import MarkMove
from pipecfg.run.loops import Items
from pipecfg.run.state import Run
from pipecfg.state.journal.definitions import digest
from pipecfg.state.marks.feeds import Feed, Fetched
from pipecfg.state.marks.identity import (
    Identities,
    has_same_settings,
    is_orphan,
    is_other_project,
    is_same_place,
    likeness,
)
from pipecfg.state.marks.routes import Routes
from pipecfg.state.marks.store import Mark, Owner
from pipecfg.state.marks.targets import Target, exists, find_target
from pipecfg.state.marks.version_1 import OldMarks
from pipecfg.storage.state_folder import create_home

Stored = dict[str, tuple[str, Mark]]  # by id: a mark's text, and what that says


@dataclass(eq=False)
class Claim:
    """The mark that one target has for one feed, as the run has found it."""

    feed: Feed
    target: Target
    items: Items  # of the loops around the target
    id: str
    mark: Mark
    text: str | None  # as it is stored now
    owed: Fetched | None = None  # a batch that version 1 has saved, and that the target has yet to get
    batch: Fetched | None = None  # what the target is given
    path: tuple[int, ...] | None = None  # of the call that has first tried to give it
    has_acted: bool = False
    outputs: dict[tuple[int, ...], object] = field(default_factory=dict)  # of the calls that are not to be repeated

    @property
    def after(self) -> str | None:
        """The mark's text once the target has its batch."""
        mark, batch = self.mark, self.batch
        if batch is None or not (batch.has_rows or mark.in_doubt or batch.progress != mark.progress):
            return self.text
        return Mark(mark.owner, batch.progress or mark.progress, mark.count + batch.count, batch.time).dump()

    @property
    def doubted(self) -> str:
        """The mark's text while a step is under way that cannot say later whether it took effect."""
        return replace(self.mark, in_doubt=True).dump()

    def moves_to(self, text: str | None) -> tuple[MarkMove, ...]:
        return () if text == self.text else (MarkMove(self.id, self.text, text),)

    def move_to(self, text: str | None) -> None:
        """Move the mark without writing any row."""
        if self.target.state.may_move and (moves := self.moves_to(text)):
            self.target.keeper.move(moves)
            self.text = text

    def advance(self) -> None:
        if self.text or not self.target.own_keeper:  # or the target may not be there
            self.move_to(self.after)

    def read_again(self) -> None:
        self.text = self.target.keeper.read().get(self.id)
        self.mark = Mark.load(self.text, self.target.label) if self.text else self.mark
        self.owed = self.batch = self.path = None
        self.has_acted, self.outputs = False, {}


class Claims:
    """The marks that a run's steps have claimed."""

    def __init__(self, run: Run, routes: Routes) -> None:
        self._run, self._routes, self.identities = run, routes, Identities(run, routes)
        self.old = OldMarks(run, routes, self.identities)
        self._claims: dict[Feed, dict[tuple[object, ...], Claim]] = {}
        self._stored: dict[Hashable, Stored] = {}
        self._taken: dict[tuple[str, str], Owner] = {}  # by the target and the id
        self._lock = RLock()

    def of(self, feed: Feed) -> list[Claim]:
        return list(self._claims.get(feed, {}).values())

    def forget_reads(self) -> None:
        self._stored = {}  # not cleared, since another job may be looking at it

    def target(self, step: BoundStep | None, items: Items) -> Target:
        target = find_target(self._run, self._routes, self.identities, step, items)
        target.state = replace(target.state, may_move=self._run.host.moves_marks)
        return target

    def owner(self, feed: Feed, step: BoundStep | None, items: Items) -> Owner:
        """Return the owner of the mark that a target, within these loops, has for a feed."""
        shared = len(feed.job_items) if step and step.spec.job == feed.source.spec.job else 0
        return self.identities.owner(feed.source, feed.items, step, items[shared:])

    def claim(self, feed: Feed, step: BoundStep | None, items: Items, flush: Callable[[], None]) -> Claim:
        """`flush` carries out the writes that have been put off, before a target is asked."""
        key = (step, *map(self.identities.key_of, items))
        with self._lock:
            claims = self._claims.setdefault(feed, {})
            if key not in claims:
                target = self.target(step, items)
                if target.own_keeper and target.key not in self._stored:
                    flush()
                claims[key] = claim = self._find(feed, target, items)
                self._follow_alternatives(claim)
                claim.owed = self.old.owed(feed, target, items, claim.mark.progress)
                self._taken[target.state.target, claim.id] = claim.mark.owner
            return claims[key]

    def read(self, target: Target) -> Stored:
        """Return a target's marks, as they were when the job began."""
        if (stored := self._stored.get(target.key)) is None:
            stored = _parsed(self.texts(target), target)
            self._stored[target.key] = stored
        return stored

    def texts(self, target: Target) -> dict[str, str]:
        """Ask for a target's marks. An upsert whose database has no place for them gets one in the state folder."""
        try:
            return target.keeper.read()
        except CannotKeepMarks:
            if target.uses.appends or not target.location:
                raise
        target.own_keeper = None
        if (texts := target.state.read()) and not exists(target.location, target.options.storage):
            target.state.move([MarkMove(id, text, None) for id, text in texts.items()])
            return {}
        return texts

    def _find(self, feed: Feed, target: Target, items: Items) -> Claim:
        owner, stored = self.owner(feed, target.step, items), self.read(target)
        if not target.own_keeper and target.state.may_move:
            _require_state_folder(target)
        if id := self._choose(feed, target, items, owner, stored):
            text, mark = stored[id]
            claim = Claim(feed, target, items, id, replace(mark, owner=owner), text)
            if mark.owner != owner:  # so that it is found after the next rename or edit too
                claim.move_to(claim.mark.dump())
                stored[id] = claim.mark.dump(), claim.mark
            self._follow_replace(claim)
            return claim
        id = digest(repr(replace(owner, source="", absolute_place="", folder="")))  # the same in a run elsewhere
        while id in stored:
            id = digest(id)
        claim = Claim(feed, target, items, id, Mark(owner), None)
        is_known = self._follow_replace(claim) or self._carry_over(claim)
        if not is_known and not feed.settings.new_source:
            (self._refuse_other_source if target.uses.appends else self._refuse_other_arguments)(claim, stored)
        return claim

    def _follow_replace(self, claim: Claim) -> bool:
        """Have an append go on from the mark that its step left in the state folder while it replaced the target."""
        target, owner = claim.target, claim.mark.owner
        if not (target.own_keeper and target.location):
            return False
        stored = _parsed(target.state.read(), target)
        if not (id := self._choose(claim.feed, target, claim.items, owner, stored)):
            return False
        text, mark = stored[id]
        if target.uses.appends and mark.moved > claim.mark.moved and exists(target.location, target.options.storage):
            claim.mark = replace(mark, owner=owner)
            claim.move_to(claim.mark.dump())
        target.state.move([MarkMove(id, text, None)])
        return True

    def _follow_alternatives(self, claim: Claim) -> None:
        """Have a step go on from a later mark of another that has given its target the same rows in its stead."""
        feed, target = claim.feed, claim.target
        if not (target.own_keeper and target.step and target.location):
            return
        for source, step in self.identities.alternatives(feed.source, target.step):
            other = self.target(step, claim.items)
            if other.state.target != target.state.target:
                continue
            owner = replace(self.identities.owner(source, feed.items, step, ()), items=claim.mark.owner.items)
            if not (id := self._choose(feed, other, claim.items, owner, stored := self.read(other))):
                continue
            mark = stored[id][1]
            is_later = mark.progress and mark.moved > claim.mark.moved
            if is_later and (other.own_keeper or exists(target.location, target.options.storage)):
                claim.mark = replace(claim.mark, progress=mark.progress, moved=mark.moved)

    def _carry_over(self, claim: Claim) -> bool:
        """Give a target that has no mark the one that version 1 has left for it, if any."""
        feed, target, owner = claim.feed, claim.target, claim.mark.owner
        if (old := self.old.find(feed, target, claim.items, owner)) is None:
            return False
        self.old.verify(feed, old := self.old.in_utc(feed, old))
        if old.progress or old.in_doubt:
            claim.mark = Mark(owner, old.progress, 0, old.moved or datetime.now(UTC).isoformat(), old.in_doubt)
            claim.move_to(claim.mark.dump())
        self.old.note_carried(target, old.key)
        return True

    def _choose(self, feed: Feed, target: Target, items: Items, owner: Owner, stored: Stored) -> str | None:
        """Return the id of the mark that the step goes on from."""
        found = []
        for id, mark in self.open_to(feed, target, owner, stored):
            other, like = mark.owner, likeness(owner, mark.owner)
            is_here = is_same_place(owner, other, is_shared=target.is_shared)
            is_source = is_here and has_same_settings(owner, other)
            is_exact = sorted(owner.settings.values()) == sorted(other.settings.values())
            is_own = bool(like) and is_source and owner.items == other.items
            may_go_on = (
                feed.settings.new_source == "continue"
                and (like or is_here or is_orphan(owner, other))
                and (owner.items == other.items or (is_source and not self._is_current(other, feed, items, owner)))
            )
            if is_own or may_go_on:
                found.append(((is_own, is_own and is_exact, bool(like), is_own and like, mark.moved), id))
        own = [rank for rank, _ in found if rank[0]]
        if len(own) > 1 and not max(own)[1] and feed.settings.new_source != "continue":
            return None  # an edit has taken away the setting that told them apart
        return max(found)[1] if found else None

    def open_to(self, feed: Feed, target: Target, owner: Owner, stored: Stored) -> Iterator[tuple[str, Mark]]:
        """Yield the marks at a target that no other step of this pipeline has a better claim to."""
        rivals = list(self.identities.rival_owners(feed.source, target.step)) if stored else []
        for id, (_, mark) in stored.items():
            other, like = mark.owner, likeness(owner, mark.owner)
            is_elsewhere = target.is_shared and target.is_in_project and is_other_project(owner, other)
            is_other_result = target.step is None and not is_orphan(owner, other) and other.config != owner.config
            if (
                other.part != owner.part
                or is_elsewhere
                or is_other_result
                or self._taken.get((target.state.target, id), owner) != owner
            ):
                continue
            like *= is_same_place(owner, other, is_shared=False) or like > 1  # a name alone may be another source's
            if not any(
                likeness(rival, other) > like and (in_loop or is_same_place(rival, other, is_shared=False))
                for rival, in_loop in rivals
            ):
                yield id, mark

    def _is_current(self, other: Owner, feed: Feed, items: Items, owner: Owner) -> bool:
        """Return whether a mark is this step's for other items that its loops still have."""
        loops = (*feed.items, *items[len(feed.items) + len(items) - len(owner.items) :])
        return (
            bool(likeness(owner, other))
            and other.items != owner.items
            and len(other.items) == len(loops)
            and all(
                loop.among is None or key in self.identities.keys_of(loop.among)
                for loop, key in zip(loops, other.items, strict=True)
            )
        )

    def _refuse_other_source(self, claim: Claim, stored: Stored) -> None:
        feed, target, owner = claim.feed, claim.target, claim.mark.owner
        sources = [
            mark.owner.source
            for _, mark in self.open_to(feed, target, owner, stored)
            if not self._is_current(mark.owner, feed, claim.items, owner)
            # A database's statements share one place for their marks, whatever tables they change.
            and (target.holds_rows or likeness(owner, mark.owner) or is_same_place(owner, mark.owner, is_shared=False))
        ]
        if source := next(iter(sources or self.old.other_sources(feed, target, claim.items)), None):
            how = " with other settings or by other steps" if source == owner.source else ""
            raise DataError(
                f"{target.label} has had rows of {source}{how}, and has no mark for this step, which may repeat them. "
                "Under `incremental`, set `new_source: continue` to go on from that mark, or `new_source: separate` "
                "if these are other rows"
            )

    def _refuse_other_arguments(self, claim: Claim, stored: Stored) -> None:
        """Raise if a function has had these rows with other arguments, which may or may not send them elsewhere."""
        target, owner = claim.target, claim.mark.owner
        arguments = self.identities.arguments(target.step) if target.step else {}
        plain = replace(owner, settings={key: value for key, value in owner.settings.items() if key not in arguments})
        if arguments and self._choose(claim.feed, target, claim.items, plain, stored):
            raise DataError(
                f"{target.label} has had rows of {owner.source} with other arguments. Under `incremental`, set "
                "`new_source: continue` to give it only new rows, or `new_source: separate` to give it all rows once "
                "for each set of arguments"
            )


def _parsed(texts: dict[str, str], target: Target) -> Stored:
    return {id: (text, Mark.load(text, target.label)) for id, text in texts.items()}


def _require_state_folder(target: Target) -> None:
    """Fail before a target gets rows that its mark could not record."""
    try:
        if os.access(create_home(target.state.home), os.W_OK):
            return
    except OSError:
        pass
    raise DataError(f"{target.state.home} cannot hold the marks, which {target.label} cannot keep; set PIPECFG_HOME")
