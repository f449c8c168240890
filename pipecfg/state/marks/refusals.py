"""Refuses a batch, before any step gets it, that would repeat a target's rows or take the place of earlier ones."""

import os
from contextlib import suppress
from dataclasses import replace

import polars as pl

from pipecfg.bind.pipeline import CompiledPipeline
from pipecfg.bind.scope import Unknown
from pipecfg.errors import DataError, PipelineError
from pipecfg.io.discovery import list_files
from pipecfg.io.locations import Location
from pipecfg.io.urls import RemotePath
from pipecfg.protocols import UnknownUntilRun
from pipecfg.run.call import StepCall
from pipecfg.run.options.incremental import Settings
from pipecfg.run.step_context import RunningStep
from pipecfg.security.confinement import guard
from pipecfg.spec.templates import Scope, resolve
from pipecfg.state.marks.identity import is_table_and_query, steps_fed_by
from pipecfg.state.marks.new_rows import Progress, new_rows
from pipecfg.state.marks.store import Mark

_COMPARED_MARKS = 5  # the latest; a source that is new each day leaves a mark each day


def refuse_repeating(
    rows: pl.LazyFrame, settings: Settings, mark: Mark, others: list[Mark], context: RunningStep
) -> None:
    """Refuse rows that the step has appended under another mark, and warn of those that it may have.

    A mark remembers only its highest rows. Lower ones may be another day's or another account's, unless a query has
    taken the place of a table, or the other way round.
    """
    warning = None
    for other in [each for each in others if each.moved > mark.moved][-_COMPARED_MARKS:]:
        may_repeat, repeats = True, False
        if settings.column and other.state.get("column") == settings.column:
            had = Progress.load(other.state, other.seen)
            is_new, is_from_mark = (
                new_rows(rows, settings.column, each, None, settings.overlap, appends=False)[0]
                for each in (had, replace(had, seen=None))
            )
            may_repeat, repeats = not is_new.all(), (is_from_mark & ~is_new).any()
        message = (
            f"{min({*mark.appends} & {*other.appends})} has had rows of {other.source}, which {mark.source} "
            f"may repeat. Set `incremental: {{column: {settings.column}, new_source: continue}}` to go on from that "
            "mark, or `new_source: separate` if these are other rows"
        )
        if repeats or (may_repeat and is_table_and_query(mark, other)):
            raise DataError(message)
        warning = message if may_repeat else warning
    if warning:
        context.log.warning(warning)


def refuse_moved_files(copies: dict[str, str], count: int, context: RunningStep) -> None:
    """Refuse a batch of `count` files if most have only been moved. `copies` gives the earlier path of each such file.

    Any other copy is warned of, since each day's folder may have a file that is the same as the day before.
    """
    moved = [name for name, earlier in copies.items() if os.path.isabs(earlier) and not os.path.exists(earlier)]
    for name in (moved or [*copies])[:1]:
        message = f"{name} is the same as {copies[name]}, whose rows have been appended"
        if len(moved) * 2 > count:
            raise DataError(f"{message}. Move it away, or give it another name if its rows are new")
        context.log.warning(f"{message}; they are appended again")


def refuse_replacing(pipeline: CompiledPipeline, call: StepCall, context: RunningStep) -> None:
    """Refuse a later batch if no write has a `mode`, and one would put it in place of what its file or folder holds.

    Beside a write with a `mode`, one without is taken for a report on the batch.
    """
    writes = [each for each in steps_fed_by(pipeline, call.step) if each.strategy.writes]
    if any("mode" in each.arguments for each in writes):
        return
    for step in writes:
        if not step.binding or step.spec.job in pipeline.muted or not step.strategy.traits.declared:
            continue
        if "mode" in step.strategy.parameters:
            names = call.names if step.spec.job == call.spec.job and "foreach" not in step.options else {}
            scope = call.run.environment.scope({}, call.run.resources, **{"item": Unknown(), **names})
            storage = step.binding.arguments.get("storage")
            for target in step.binding.foresee_locations(scope, context):
                if target.writes and target.kind == "path" and _has_files(target, storage, scope):
                    raise DataError(
                        f"the `{step.spec.name}` in job '{step.spec.job}' would replace {target} with only the new "
                        "rows. Give it `mode: append` or `mode: upsert`, or `mode: replace` if that is meant"
                    )


def _has_files(target: Location, storage: object, scope: Scope) -> bool:
    with suppress(PipelineError, UnknownUntilRun):  # it is not there, or the write reports why it cannot be reached
        if target.is_local:
            return bool(list_files(target.local_text, target.folder))
        if options := resolve(storage, scope):
            guard().storage(options)
        listed = RemotePath(target.text, options).list_files()
        return listed is None or bool(listed[1])
    return False
