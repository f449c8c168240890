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
from pipecfg.state.marks.identity import origin_of, steps_fed_by
from pipecfg.state.marks.new_rows import Progress, new_rows
from pipecfg.state.marks.store import Mark


def refuse_repeating(rows: pl.DataFrame, settings: Settings, mark: Mark, other: Mark) -> None:
    """Refuse rows that the step may have appended under another mark.

    From the same database or API, that is any row which is not new to that mark. Another one is taken for a copy only
    if it has a row that the mark remembers.
    """
    may_repeat = origin_of(mark) == origin_of(other)
    if settings.column and other.state.get("column") == settings.column:
        had = Progress.load(other.state, other.seen)
        is_new, is_from_mark = (
            new_rows(rows, settings.column, each, None, settings.overlap, appends=False)[0]
            for each in (had, replace(had, seen=None))
        )
        may_repeat = not is_new.all() if may_repeat else (is_from_mark & ~is_new).any()
    if may_repeat:
        raise DataError(
            f"{min({*mark.appends} & {*other.appends})} has had rows of {other.source}, which {mark.source} "
            f"may repeat. Set `incremental: {{column: {settings.column}, new_source: continue}}` to go on from that "
            "mark, or `new_source: separate` if these are other rows"
        )


def refuse_moved_file(name: str, same_bytes: str | None) -> None:
    if same_bytes and os.path.basename(same_bytes) == os.path.basename(name):
        raise DataError(
            f"{name} is the same as {same_bytes}, whose rows have been appended. "
            "Move it away, or give it another name if its rows are new"
        )


def refuse_replacing(pipeline: CompiledPipeline, call: StepCall, context: RunningStep) -> None:
    """Refuse a later batch if a write without a `mode` would put it in place of what its file or folder holds."""
    for step in steps_fed_by(pipeline, call.step):
        if not step.binding or step.spec.job in pipeline.muted or not step.strategy.traits.declared:
            continue
        if "mode" in step.strategy.parameters and "mode" not in step.binding.arguments:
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
