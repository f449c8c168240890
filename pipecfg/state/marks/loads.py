"""What a load has come to so far in a run: its feeds, its marks, and what a detour (see `passes`) may need again."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from threading import get_ident
from typing import NamedTuple

from pipecfg.bind.pipeline import BoundJob, BoundStep, CompiledPipeline
from pipecfg.errors import DataError, StepError
from pipecfg.run.events import Event
from pipecfg.run.loops import Items, items_in
from pipecfg.run.options import replayable
from pipecfg.run.state import Action, LoadSettings, Run, RunningStep, StepCall, call_outside_steps
from pipecfg.run.store import Rejected
from pipecfg.run.waits import rewrites
from pipecfg.state.marks.claims import Claim, Claims
from pipecfg.state.marks.feeds import Feed
from pipecfg.state.marks.increments import Uses, is_older, position_of
from pipecfg.state.marks.routes import Routes, has_effect, is_call, steps_of
from pipecfg.state.marks.targets import foresee_items, is_switched_off, uses_of
from pipecfg.text import counting

Path = tuple[int, ...]  # of a job's call: a flow's visit, and a loop's item


class Remembered(NamedTuple):
    output: object
    rejected: Sequence[Rejected]


@dataclass
class Outcome:
    output: object = None


class Load:
    def __init__(self, run: Run, routes: Routes, selected: CompiledPipeline, *, repeats: bool) -> None:
        """`repeats` allows a step whose outcome is in doubt to be done again."""
        self._run, self.routes, self._selected, self.repeats = run, routes, selected, repeats
        self.claims = Claims(run, routes)
        self.errors: list[StepError] = []  # those that have been forgiven, since the run goes on
        self._forgiven: dict[int, StepError] = {}  # the latest on each thread
        self.jobs: dict[BoundJob, tuple[StepCall, object]] = {}  # the latest call and output of each, in order
        self.remembered: dict[tuple[BoundStep, Path, object], Remembered] = {}  # with the batches that a step has had
        self._feeds: dict[tuple[object, ...], Feed] = {}
        self._current: dict[BoundStep, dict[Path, list[Feed]]] = {}  # the feeds of each source's latest calls
        self._failed: set[tuple[BoundStep, Path | None]] = set()
        self._unstaged: set[tuple[BoundStep, Path]] = set()  # the staging writes that do not hold the oldest batch
        self._ends = {call: end for call in routes.leads if (end := routes.end_of(call))}
        run.listeners.append(self)

    def on_error(self, event: Event) -> None:
        assert event.error
        self.errors.append(event.error)
        self._forgiven[get_ident()] = event.error

    def dependencies(self) -> dict[str, set[str]]:
        routes, found = self.routes, defaultdict[str, set[str]](set)
        takers: dict[BoundStep, set[str]] = {}
        for target, leads in routes.leads.items():
            job = routes.job_of(target)
            found[job.name] |= {step.spec.job for step in leads}
            resets = {name for name in job.runs_after if rewrites(routes.pipeline.jobs[name], steps_of(target))}
            for source in routes.sources[target]:  # which asks the target for its mark
                found[source.spec.job] |= resets
            if call := routes.answered_by.get(target):  # whose marks move after the last of those that take its answer
                found[job.name] |= takers.setdefault(call, set())
                takers[call].add(job.name)
            for loop in (loop for loop in (job, target) if "foreach" in loop.options):
                for source in routes.sources[target]:  # which asks for the mark of each item
                    found[source.spec.job] |= {
                        step.spec.job for name in loop.results for step in routes.stored.get(name, ())
                    }
        return found

    def keys(self, items: Items) -> tuple[str, ...]:
        return tuple(map(self.claims.identities.key_of, items))

    def _key(self, call: StepCall) -> tuple[object, ...]:
        return call.step, call.path[: self.routes.pipeline.follows_flow], self.keys(items_in(call))

    def feed_at(self, call: StepCall) -> Feed | None:
        return self._feeds.get(self._key(call))

    def open_feed(self, action: Action, call: StepCall, settings: LoadSettings) -> Feed:
        """Ask a source's targets for their marks, and fetch the batch of the oldest. A second try gets the same."""
        feeds = self._current[call.step][call.path[:-1] if "foreach" in call.step.options else call.path]
        try:
            if (feed := self.feed_at(call)) is None:
                feed = self._new_feed(action, call, settings)
        except BaseException:
            feeds.clear()  # if that is forgiven, the step hands on no batch of any item
            raise
        self._feeds[self._key(call)] = feed
        feeds += [] if feed in feeds else [feed]
        return feed

    def _new_feed(self, action: Action, call: StepCall, settings: LoadSettings) -> Feed:
        uses = [uses_of(self.routes, target) for target in self.routes.targets_of(call.step)]
        feed = Feed(action, call, settings, Uses(any(use.appends for use in uses), any(use.updates for use in uses)))
        with RunningStep(call) as context:
            claims = self._foresee(feed)
            self._refuse_emptied_staging(claims)
            oldest = reduce(
                lambda one, other: other if is_older(other.mark.progress, one.mark.progress) else one, claims
            )
        feed.oldest = feed.batch(oldest.mark.progress, oldest.target.uses, call.run)
        context.log.info(counting(len(feed.oldest.table), "new row") if feed.oldest.has_rows else "nothing new")
        return feed

    def _foresee(self, feed: Feed) -> list[Claim]:
        """Return the marks that count for the oldest: those of the targets that may run, or else of the others."""
        run, routes, source = feed.call.run, self.routes, feed.source
        active, resting = list[tuple[BoundStep | None, Items]](), list[tuple[BoundStep | None, Items]]()
        for target in routes.targets_of(source):
            calls = foresee_items(run, routes, target, feed.job_items if target.spec.job == source.spec.job else None)
            is_off = is_switched_off(run, routes, target) and target not in self._ends
            found = active if self._is_selected(target) and not is_off else resting
            # The result's mark stands in for those that can be found only when their loop begins.
            found += [(None, ())] if calls is None else [(target, items) for items in calls]
            for items in calls or () if is_off and is_call(target) and self._is_selected(target) else ():
                self.claims.claim(feed, target, items, run.pending.flush)
        for step in routes.unmarked:
            if source in routes.sources[step]:
                (active if self._is_selected(step) else resting).append((None, ()))
        claims = [self.claims.claim(feed, *call, run.pending.flush) for call in active or resting or [(None, ())]]
        for claim in claims if active or not resting else ():
            claim.has_acted |= claim.target.step is None
        return claims

    def _refuse_emptied_staging(self, claims: Sequence[Claim]) -> None:
        """Refuse to go on if a table that is appended to and emptied does not hold what its `execute` lacks."""
        for write, label in {claim.target.step: claim.target.label for claim in claims}.items():
            steps = self.routes.in_step_with(write) if write else []
            if len({position_of(claim.mark.progress) for claim in claims if claim.target.step in steps}) > 1:
                raise DataError(
                    f"{label} is emptied by an `execute`, and does not hold just the rows that the statements after it "
                    "lack. Write it with `mode: replace`, so that it is filled anew for them"
                )

    def _is_selected(self, step: BoundStep) -> bool:
        return step.spec.job in self._selected.jobs and step.spec.job not in self._selected.muted

    def claim(self, feed: Feed, call: StepCall, items: Items) -> Claim:
        """Return the claim that a target goes by: its own, or that of the call whose answer it takes."""
        if answerer := self.routes.answered_by.get(call.step):
            shared = self.keys(items_in(call)) if answerer.spec.job == call.spec.job else ()
            if claim := next(self._claims_of([feed], answerer, shared), None):
                return claim
        return self.claims.claim(feed, call.step, items, call.run.pending.flush)

    def _claims_of(self, feeds: Sequence[Feed], target: BoundStep, keys: tuple[str, ...]) -> Iterator[Claim]:
        """Yield a target's claims within the loop items that have these keys."""
        for claim in (claim for feed in feeds for claim in self.claims.of(feed)):
            if claim.target.step is target and self.keys(claim.items)[: len(keys)] == keys:
                yield claim

    def _calls_before(self, call: StepCall, step: BoundStep) -> Iterator[list[Feed]]:
        """Yield the feeds of each call of a step's sources, as seen from this call."""
        sources = self.routes.sources.get(step, ())
        for source, calls in list(self._current.items()):
            if source in sources:
                is_beside = source.spec.job == call.spec.job and call.step.binding
                yield from (feeds for path, feeds in list(calls.items()) if not is_beside or path == call.path)

    def feeds_of(self, call: StepCall, step: BoundStep | None = None) -> list[Feed]:
        return [feed for feeds in self._calls_before(call, step or call.step) for feed in feeds]

    def is_bypassed(self, call: StepCall) -> bool:
        """Return whether `when` or `on_failure` has had a source of the same job hand on something else."""
        sources = (source for source in self.routes.sources[call.step] if source.spec.job == call.spec.job)
        return any(self._current.get(source, {}).get(call.path) == [] for source in sources)

    def enter(self, call: StepCall) -> None:
        """Note that the run itself begins a step or a job."""
        if isinstance(call.step, BoundJob):
            self.claims.forget_reads()
            self._current |= {step: {} for step in call.step.steps if step.is_incremental}
        elif call.step.is_incremental:
            self._current[call.step][call.path] = []

    def leave(self, call: StepCall, output: object, rejected: Sequence[Rejected], *, was_left_out: bool) -> object:
        """Note that the run itself has ended a step or a job, and return its output."""
        step, routes = call.step, self.routes
        is_constant = step.binding and not routes.batches[step] and not step.strategy.traits.passes_on
        if step in self._ends or (is_constant and not was_left_out and has_effect(step) and routes.is_leading(step)):
            output = replayable(output, call)
            self.remembered[step, call.path, None] = Remembered(output, rejected)
        if isinstance(step, BoundJob):
            self.jobs.pop(step, None)
            self.jobs[step] = call, output
        for answerer in (answerer for answerer, end in self._ends.items() if end is step):
            call.run.pending.flush()
            with RunningStep(call):
                for claim in self._claims_of(self.feeds_of(call, answerer), answerer, self.keys(items_in(call))):
                    if claim.has_acted:
                        claim.advance()
        return output

    def complete(self, claims: Sequence[Claim]) -> None:
        """Note that a target has had its rows. Its marks move now, unless later targets are to get its answer."""
        for claim in claims:
            claim.has_acted = True
            if claim.target.step not in self._ends:
                claim.advance()

    def pass_over(self, call: StepCall) -> None:
        """Note that the calls in a step or a job that `when` has skipped have had their rows."""
        for target in filter(is_call, self.routes.leads):
            if target is call.step or self.routes.job_of(target) is call.step:
                for claim in self._claims_of(self.feeds_of(call, target), target, self.keys(items_in(call))):
                    _catch_up(claim)

    @contextmanager
    def watching(self, call: StepCall) -> Iterator[Outcome]:
        """Note if a step or a job fails in such a way that what it hands on or stages is not its batch."""
        step, outcome, errors = call.step, Outcome(), len(self.errors)
        steps, path = (step.steps, None) if isinstance(step, BoundJob) else ([step], call.path)
        self._failed -= {(inner, path) for inner in steps} if self._failed else set()
        failure = None
        try:
            yield outcome
        except StepError as error:  # which a flow may forgive
            failure = error
            raise
        finally:
            hands_on = step.binding and outcome.output is call.previous and not self.routes.is_staging(step)
            if not failure and not hands_on and self.was_forgiven(call, outcome.output, errors):
                failure = self._forgiven[get_ident()]
            if failure:
                first = next((place for place, inner in enumerate(steps) if inner.spec is failure.spec), 0)
                self._failed |= {(inner, path) for inner in steps[first:]}

    def was_forgiven(self, call: StepCall, output: object, errors: int) -> bool:
        """Return whether a step's own `on_failure` has handled an error that came after so many others."""
        is_failure = output is call.previous or (isinstance(output, dict) and output.get("success") is False)
        return (
            "on_failure" in call.step.options and is_failure and self._forgiven.get(get_ident()) in self.errors[errors:]
        )

    def is_cut_off(self, call: StepCall) -> bool:
        """Return whether a write would get a failure in place of its batch. One with a `when` sees to that itself."""
        if not self._failed or is_call(call.step):
            return False
        leads = self.routes.staging[call.step] if "when" in call.step.options else self.routes.leads[call.step]
        return any(step in leads and _reaches(step, path, call) for step, path in list(self._failed))

    def note_staged(self, call: StepCall, *, is_current: bool) -> None:
        (self._unstaged.discard if is_current else self._unstaged.add)((call.step, call.path))

    def is_staged(self, call: StepCall) -> bool:
        """Return whether each staging table of a target holds the oldest batch."""
        staging = self.routes.staging[call.step]
        return not any(step in staging and _reaches(step, path, call) for step, path in list(self._unstaged))

    def finish(self, *, stopped: bool) -> None:
        """Move the marks that have waited for the run to succeed."""
        claims = [claim for feed in self._feeds.values() for claim in self.claims.of(feed)]
        is_complete = not (stopped or self.errors)
        with RunningStep(call_outside_steps(self._run, "marks", "marks")):
            for claim in claims:
                if (step := claim.target.step) is None:
                    if claim.has_acted and not (stopped and self.routes.targets_of(claim.feed.source)):
                        _catch_up(claim)
                elif claim.has_acted and step in self._ends:
                    claim.advance()
                elif is_complete and self.routes.pipeline.follows_flow and is_call(step) and claim.batch is None:
                    _catch_up(claim)  # the flow has passed it by, as a `when` would
            if is_complete and self._selected is self.routes.pipeline and not any(claim.owed for claim in claims):
                self.claims.old.remove_unfinished()


def _catch_up(claim: Claim) -> None:
    """Move a mark past all that the run has fetched, unless its step is in doubt."""
    if not claim.mark.in_doubt:
        claim.batch = claim.feed.oldest
        if claim.batch and not is_older(claim.batch.progress, claim.mark.progress):
            claim.advance()


def _reaches(step: BoundStep, path: Path | None, call: StepCall) -> bool:
    """Return whether a step's call comes before this one, and is not for another item of the same job."""
    return path is None or step.spec.job != call.spec.job or path == call.path
