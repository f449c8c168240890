"""Carries out a target's effect, and moves its marks with it or right after it."""

from collections.abc import Callable, Sequence

from pipecfg.errors import CannotResume, DataError
from pipecfg.run.state import RunningStep
from pipecfg.state.marks.claims import Claim
from pipecfg.state.marks.routes import is_standard
from pipecfg.state.marks.targets import exists
from pipecfg.storage.locations import Location


def act(
    claims: Sequence[Claim], context: RunningStep, invoke: Callable[[], object], *, is_last: bool, takes_rows: bool
) -> object:
    """Invoke a target. Unless it `is_last`, later targets take its answer, and its marks move when they have that."""
    if not claims:
        return invoke()
    path, strategy = context.call.path, context.bound.strategy
    if path in claims[0].outputs:  # an earlier try has succeeded, and a later step has failed
        return context.input if strategy.traits.passes_on else claims[0].outputs[path]
    if claims[0].target.own_keeper:
        output = _act_with_marks(claims, context, invoke, is_last=is_last)
    else:
        if takes_rows:
            _refuse_replacing(claims, context)
        output = act_within(claims, context, invoke)
        context.pending.flush()
        for claim in claims if is_last else ():
            claim.advance()
    if strategy.traits.declared and not (strategy.traits.lazy and claims[0].target.own_keeper):
        claims[0].outputs |= {path: output} if strategy.writes or not strategy.is_repeatable(context.arguments) else {}
    for claim in claims:
        claim.has_acted = True
    return output


def _act_with_marks(
    claims: Sequence[Claim], context: RunningStep, invoke: Callable[[], object], *, is_last: bool
) -> object:
    path = context.call.path
    if claims[0].path not in (None, path):  # a flow has come here again with the same batch
        context.pending.flush()
        stored = claims[0].target.keeper.read()
        for claim in claims:
            claim.text = stored.get(claim.id)
    claims[0].path = path
    texts = [claim.after if is_last else claim.doubted for claim in claims]
    context.mark_moves = tuple(move for claim, text in zip(claims, texts, strict=True) for move in claim.moves_to(text))
    context.filled_tables = claims[0].target.filled
    output = invoke()
    if not context.bound.strategy.traits.lazy:
        for claim, text in zip(claims, texts, strict=True):
            claim.text = text
    return output


def act_within(claims: Sequence[Claim], context: RunningStep, invoke: Callable[[], object]) -> object:
    """Invoke a step of a target that cannot remember. While it might take effect unseen, the marks say so."""
    strategy = context.bound.strategy
    if not strategy.traits.declared or strategy.is_repeatable(context.arguments):
        return invoke()
    context.pending.flush()
    before = [claim.text for claim in claims]
    for claim in claims:
        claim.move_to(claim.doubted)
    try:
        output = invoke()
        context.pending.flush()
    except Exception as error:
        may_have_acted = any(getattr(cause, "may_have_acted", False) for cause in (error, error.__cause__))
        if not (may_have_acted or "per" in context.bound.options or any(claim.has_acted for claim in claims)):
            for claim, text in zip(claims, before, strict=True):
                claim.move_to(text)
        raise
    for claim in claims:
        claim.has_acted = True
        claim.move_to(claim.doubted)  # another thread's failure may have taken that back
    return output


def refuse_in_doubt(claims: Sequence[Claim]) -> None:
    if any(claim.mark.in_doubt for claim in claims):
        raise CannotResume(
            "an earlier run ended in the middle of this step, or before later steps had its answer, so it may or may "
            "not have taken effect; look at its target, and if it may be repeated, for all the rows and loop items "
            "of that run, run with --repeat"
        )


def _refuse_replacing(claims: Sequence[Claim], context: RunningStep) -> None:
    """Refuse to put a batch in the place of an earlier one, unless the write says that this is meant."""
    path = context.arguments.get("path")
    if not (is_standard(context.bound, "write") and isinstance(path, Location)) or context.arguments.get("mode"):
        return
    is_part = any(claim.mark.progress and claim.batch and not claim.batch.is_whole for claim in claims)
    if is_part and exists(path, context.arguments.get("storage")):
        raise DataError(
            f"this would replace {path} with only the new rows. Give it `mode: append` or `mode: upsert`, or "
            "`mode: replace` if that is meant. For a file of all rows, load them first and work on that target"
        )
