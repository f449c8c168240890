"""Gives each target of a load what it lacks.

The run goes through its jobs with the batch of the oldest mark. When it comes to a target that has another mark, it
takes a detour: it runs the steps that lead there again, with that target's own batch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from pipecfg.bind.pipeline import BoundJob, BoundStep
from pipecfg.bind.values import as_table
from pipecfg.errors import CannotResume, DataError, StepError
from pipecfg.protocols import Stop, Table
from pipecfg.run.events import Event, Listeners
from pipecfg.run.failures import LimitedRejects
from pipecfg.run.loops import ITEMS, Item, items_in
from pipecfg.run.options import replayable, with_options
from pipecfg.run.state import Action, LoadSettings, RunningStep, StepCall
from pipecfg.run.steps import run_step, run_steps
from pipecfg.run.store import Store
from pipecfg.state.marks.claims import Claim
from pipecfg.state.marks.effects import act, act_within, refuse_in_doubt
from pipecfg.state.marks.feeds import Feed, Fetched
from pipecfg.state.marks.loads import Load, Remembered
from pipecfg.state.marks.routes import effects_in, has_effect, is_call
from pipecfg.state.marks.targets import is_switched_off, items_of

Batches = tuple[tuple[Feed, Fetched], ...]  # one for each feed of a target
ByItems = dict[tuple[str, ...], list[Claim]]  # the claims of each call of a target, by the keys of its loop items


@dataclass(frozen=True)
class Pass:
    """One way through the steps: the run's own, or a detour."""

    load: Load
    batches: Batches | None = None  # of a detour
    goal: BoundStep | None = None  # the target that a detour leads to, or that is running
    job: StepCall | None = None  # whose steps are running
    claims: Mapping[tuple[str, ...], list[Claim]] | None = None  # while the goal is running
    skipped: list[StepCall] = field(default_factory=list)  # by `when`, while the goal is running

    @property
    def is_within_target(self) -> bool:
        return self.claims is not None and self.goal in self.load.routes.wholes

    def dependencies(self) -> Mapping[str, set[str]]:
        return self.load.dependencies()

    def next_batch(self, action: Action, call: StepCall, settings: LoadSettings) -> Table:
        if self.batches is None:
            batch = self.load.open_feed(action, call, settings).oldest
        else:
            batch = next((batch for feed, batch in self.batches if feed is self.load.feed_at(call)), None)
        if batch is None:
            with RunningStep(call):
                return as_table([])
        call.run.store.rejected += batch.rejected
        return batch.table

    def run_job(self, call: StepCall) -> object:
        job = call.step
        assert isinstance(job, BoundJob)
        if self.is_within_target:
            return run_steps(call, job.steps, call.previous)
        if "per" in job.options:
            call = replace(call, names={**call.names, ITEMS: (*items_in(call), Item(call.previous, 0, None))})
        return run_steps(_through(replace(self, job=call), call), job.steps, call.previous)

    def run_step(self, action: Action, call: StepCall) -> object:
        if self.is_within_target:
            return action(call)
        with self.load.watching(call) as outcome:
            if self.batches is not None:
                outcome.output = self._run_on_detour(action, call)
            else:
                outcome.output = self._run_in_order(action, call)
        return outcome.output

    def _run_in_order(self, action: Action, call: StepCall) -> object:
        load, step, rejected = self.load, call.step, len(call.run.store.rejected)
        load.enter(call)
        is_staging, is_idle = load.routes.is_staging(step), self._is_idle(call)
        if is_staging:
            load.note_staged(call, is_current=not (call.muted or is_idle))
        if step in load.routes.leads and not call.muted:
            output = self._serve(action, call)
        elif is_idle:
            output = _leave_out(call)
        else:
            output = action(replace(call, run=replace(call.run, journal=None)) if is_staging else call)
        return load.leave(call, output, call.run.store.rejected[rejected:], was_left_out=is_idle)

    def _is_idle(self, call: StepCall) -> bool:
        """Return whether a step comes after sources of which none has given a row."""
        sources = self.load.routes.sources.get(call.step)
        if not sources or self.load.is_bypassed(call):
            return False
        batches = {feed: feed.oldest for feed in self.load.feeds_of(call)} | dict(self.batches or ())
        return not any(batch and batch.has_rows for feed, batch in batches.items() if feed.source in sources)

    def _serve(self, action: Action, call: StepCall) -> object:
        """Give each call of a target its own batch, and return the target's output."""
        load, step = self.load, call.step
        call = replace(call, previous=replayable(call.previous, call))
        feeds = load.feeds_of(call)
        is_off = is_switched_off(call.run, load.routes, step) and not load.routes.end_of(step)
        if not feeds or is_off:
            return _leave_out(call) if self._is_idle(call) else action(call)
        if load.is_cut_off(call):
            return self._hand_on(action, call, None)
        with RunningStep(call) as context:
            calls = [items_in(call)] if step in load.routes.wholes else items_of(call)
            if calls is None:  # its `when` is false, or else its `foreach` will say what is wrong
                return action(_through(replace(self, goal=step, claims={}), call))
            claims = {load.keys(items): [load.claim(feed, call, items) for feed in feeds] for items in calls}
            if not load.repeats:
                refuse_in_doubt([claim for own in claims.values() for claim in own if claim.target.step is step])
        self._give_saved_batches(action, call, claims)
        output, oldest = None, None
        for batches, by_items in _by_batches(claims, partial(self._batch_of, context)).items():
            if not any(batch.has_rows for _, batch in batches) and not load.is_bypassed(call):
                with context:
                    for claim in _own(step, by_items):
                        claim.advance()
            elif load.is_staged(call) and all(_is_oldest(feed, batch) for feed, batch in batches):
                oldest = (oldest or {}) | by_items
            else:
                output = self._take_detour(action, call, batches, by_items)
        return self._hand_on(action, call, output) if oldest is None else self._run_goal(action, call, oldest)

    def _batch_of(self, context: RunningStep, claim: Claim) -> Fetched:
        if claim.batch is None:
            claim.batch = claim.feed.batch(claim.mark.progress, claim.target.uses, context.run)
            if claim.mark.progress is None and claim.batch.has_rows:
                is_odd = any(other.mark.progress for other in self.load.claims.of(claim.feed))
                say = context.log.warning if is_odd else context.log.info
                say(f"{claim.target.label} has no mark for {claim.mark.owner.source}, so it gets everything")
        return claim.batch

    def _give_saved_batches(self, action: Action, call: StepCall, claims: ByItems) -> None:
        """Give a target what an unfinished load of version 1 has saved for it, since the source may have lost that."""
        owing = {key: own for key, own in claims.items() if any(claim.owed for claim in own)}
        if not owing:
            return
        with RunningStep(call) as context:
            nothing = as_table([])
        for claim in _own(call.step, owing):
            claim.batch = claim.owed or Fetched(nothing, claim.mark.progress, 0)
        try:
            for batches, by_items in _by_batches(owing, partial(self._batch_of, context)).items():
                self._take_detour(action, replace(call, run=replace(call.run, journal=None)), batches, by_items)
                call.run.pending.flush()
        except StepError as error:
            if isinstance(error.__cause__, CannotResume):
                raise
            context.log.warning(f"{error.headline}; the rows that an unfinished load had saved are fetched anew")
        with context:
            for claim in _own(call.step, owing):
                claim.read_again()

    def _hand_on(self, action: Action, call: StepCall, output: object) -> object:
        """Return what a target hands on if it does not get the oldest batch. `output` is that of a detour, if any."""
        passes_on = call.step.binding and call.step.strategy.traits.passes_on
        if passes_on and not self._is_idle(call):
            return action(replace(call, muted=True))
        return _leave_out(call) if passes_on or output is None else _reuse(call, Remembered(output, ()))

    def _run_goal(self, action: Action, call: StepCall, by_items: ByItems) -> object:
        """Run a target with the batch that has come to it."""
        load, step, claims = self.load, call.step, _own(call.step, by_items)
        own = {key: [claim for claim in found if claim in claims] for key, found in by_items.items()}
        goal, errors = replace(self, goal=step, claims=own, skipped=[]), len(load.errors)
        call = _through(goal, call)
        if any(claim.target.own_keeper for claim in claims):  # its marks see to it that a second try adds nothing
            call = replace(call, run=replace(call.run, journal=None))
        output = action(call)
        if goal.skipped and not is_call(step):
            return output
        if goal.skipped or (step in load.routes.wholes and not _has_failed(load, call, output, errors)):
            call.run.pending.flush()
            with RunningStep(call):
                load.complete(claims)
        return output

    def around(self, context: RunningStep, invoke: Callable[[], object]) -> object:
        if self.claims is None:
            return invoke()
        if self.is_within_target:
            return act_within([claim for own in self.claims.values() for claim in own], context, invoke)
        if (claims := self.claims.get(self.load.keys(items_in(context.call)))) is not None:
            is_last = self.load.routes.end_of(context.bound) is None
            takes_rows = self.load.routes.takes_rows(context.bound)
            return act(claims, context, invoke, is_last=is_last, takes_rows=takes_rows)
        if not self.claims:
            raise DataError("the items of its `foreach` cannot be told beforehand, so its marks cannot be found")
        return context.input if context.bound.strategy.traits.passes_on else None  # this item has another mark

    def note_skip(self, call: StepCall) -> None:
        if self.claims is not None:
            self.skipped.extend([call] if call.step is self.goal else [])
        elif self.batches is None and not call.muted:
            with RunningStep(call):
                self.load.pass_over(call)

    def _take_detour(self, action: Action, call: StepCall, batches: Batches, by_items: ByItems) -> object:
        """Run the steps that lead to a target with these batches, and then the target."""
        load, goal, run = self.load, call.step, call.run
        run.pending.flush()
        with_rows = {step for step in load.routes.leads[goal] if load.routes.batches[step]}
        replaced = {name for name, steps in load.routes.stored.items() if not steps.isdisjoint(with_rows)}
        store = Store({name: value for name, value in run.store.results.items() if name not in replaced})
        store.next_number = run.store.next_number
        listeners = Listeners([load])
        listeners.wait = run.listeners.wait
        detour = replace(self, batches=batches, goal=goal)
        # A job is cached by all of its steps, and here only some of them run.
        aside = replace(
            run, store=store, listeners=listeners, journal=None, loads=detour, shared=run.shared | {"cache": None}
        )
        outputs: dict[int, object] = {}  # by the id of what the job gave in the run itself
        try:
            for job, (earlier, output) in list(load.jobs.items()):
                if job is not load.routes.job_of(goal) and not with_rows.isdisjoint(job.steps):
                    previous = outputs.get(id(earlier.previous), earlier.previous)
                    outputs[id(output)] = run_step(StepCall(aside, job, previous, path=earlier.path))
                    store.put(job.name, outputs[id(output)])
            start = self.job or call
            previous, rejects = outputs.get(id(start.previous), start.previous), start.rejects
            rejects = rejects.anew() if isinstance(rejects, LimitedRejects) else rejects
            start = replace(start, run=aside, rejects=rejects, number=0)
            if self.job:
                steps = load.routes.job_of(goal).steps
                previous = run_steps(start, steps[: steps.index(goal)], previous)
        except Stop:
            return None
        call = replace(start.of(goal, previous), run=replace(aside, listeners=run.listeners, journal=run.journal))
        if load.is_cut_off(call):
            return None
        output = detour._run_goal(action, call, by_items)
        run.pending.flush()
        return output

    def _run_on_detour(self, action: Action, call: StepCall) -> object:
        assert self.goal
        load, routes, step = self.load, self.load.routes, call.step
        if (answer := load.remembered.get((step, call.path, None))) is not None:
            return _reuse(call, answer)
        if isinstance(step, BoundJob) or step.is_incremental:
            return action(call)
        if step not in routes.leads[self.goal]:
            return call.previous
        if step in routes.staging[self.goal]:
            load.note_staged(call, is_current=False)
            return action(call)
        if self._is_idle(call):
            return _leave_out(call)
        traits = step.strategy.traits
        if traits.declared and traits.passes_on:
            return action(replace(call, muted=True))
        if not has_effect(step):
            return action(call)
        if step in routes.leads or routes.job_of(step) in routes.wholes:  # a call whose job was left without effects
            return action(replace(call, muted=True))
        batches = tuple(pair for pair in self.batches or () if pair[0].source in routes.batches[step])
        if (key := (step, call.path, batches or None)) in load.remembered:
            return _reuse(call, load.remembered[key])
        rejected = len(call.run.store.rejected)
        output = replayable(action(call), call)
        load.remembered[key] = Remembered(output, call.run.store.rejected[rejected:])
        return output

    def finish(self, *, stopped: bool) -> None:
        if not self.is_within_target:
            self.load.finish(stopped=stopped)


def _through(way: Pass, call: StepCall) -> StepCall:
    return replace(call, run=replace(call.run, loads=way))


def _own(step: BoundStep, by_items: ByItems) -> list[Claim]:
    """Return the claims without those of a call whose answer the step takes."""
    return [claim for claims in by_items.values() for claim in claims if claim.target.step is step]


def _by_batches(claims: ByItems, batch_of: Callable[[Claim], Fetched]) -> dict[Batches, ByItems]:
    grouped: dict[Batches, ByItems] = {}
    for key, own in claims.items():
        grouped.setdefault(tuple((claim.feed, batch_of(claim)) for claim in own), {})[key] = own
    return grouped


def _is_oldest(feed: Feed, batch: Fetched) -> bool:
    return batch is feed.oldest or not (batch.has_rows or (feed.oldest and feed.oldest.has_rows))


def _has_failed(load: Load, call: StepCall, output: object, errors: int) -> bool:
    """Return whether `on_failure` has forgiven the failure of a target with several effects, or of a write in it."""
    writes = [step.spec for step in effects_in(call.step) if step.strategy.writes]
    return load.was_forgiven(call, output, errors) or any(
        error.spec is spec for error in load.errors[errors:] for spec in writes
    )


def _leave_out(call: StepCall) -> object:
    """Skip a step. What it hands on and stores is a table without rows or columns."""
    call.run.listeners.emit("on_skip", Event(call.spec))
    with RunningStep(call):
        empty = as_table([])
    if isinstance(call.step, BoundJob):
        for name in call.step.stores.keys() - call.step.item_names - {call.step.name}:
            call.run.store.put_default(name, empty)
    return _reuse(call, Remembered(empty, ()))


def _reuse(call: StepCall, remembered: Remembered) -> object:
    """Hand on an output as a step's, and store it as the step would."""

    def give(call: StepCall) -> object:
        call.run.store.rejected += remembered.rejected
        return remembered.output

    return with_options(give, {name: call.step.options.get(name) for name in ("store", "rejects")})(call)
