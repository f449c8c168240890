"""Fetches what is new in a source, given how far a mark has come.

A progress is a value for JSON. It holds the names of columns and files, the rising column's bounds, and digests.
"""

import json
import os
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import polars as pl

from pipecfg.bind.values import as_table, is_tabular
from pipecfg.column import only
from pipecfg.errors import DataError
from pipecfg.formats.new_files import short_stamp
from pipecfg.formats.options import ReadOptions
from pipecfg.protocols import Increment, NothingNew, Table
from pipecfg.run.incremental import with_mark
from pipecfg.run.state import Action, LoadSettings, RunningStep, StepCall
from pipecfg.state.marks import new_rows
from pipecfg.storage.locations import is_url
from pipecfg.storage.rows import spooled
from pipecfg.storage.workers import has_workers, is_large
from pipecfg.tables.plan import Scan, ancestry
from pipecfg.tables.source_sink import Source
from pipecfg.tables.table import LazyTable, to_table
from pipecfg.text import counting

Progress = dict[str, Any]


class Uses(NamedTuple):
    """What the targets of one batch do with it."""

    appends: bool = False  # one would keep a row twice: an append, an `insert`, an `execute`, a call
    updates: bool = False  # one takes a changed row or file in place of the old: an upsert, a history, any replace


class TargetsDiffer(DataError):
    """The targets that append need other rows than those that update, so each kind must be given its own batch."""


@dataclass(frozen=True)
class Batch:
    table: Table  # without rows or columns if nothing is new. Its length is known
    progress: Progress | None  # once the targets have the batch; None while the source has shown nothing
    count: int = 0  # of new rows, or of new files
    is_whole: bool = False  # it leaves out nothing that an earlier batch had, so replacing that one loses no row


def fetch_batch(action: Action, call: StepCall, settings: LoadSettings, before: Progress | None, uses: Uses) -> Batch:
    """Run an incremental step, and return what a target with this progress lacks. Nothing is stored."""
    with RunningStep(call):
        if before and before.get("column") != settings.column:
            raise DataError(f"its mark is for {before.get('column') or 'files'}; clear it with `pipecfg marks --reset`")
        try:
            return (_fetch_rows if settings.column else _fetch_files)(action, call, settings, before or {}, uses)
        except TargetsDiffer as error:  # which is no failure of the step
            difference = error
    raise difference


def _fetch_rows(action: Action, call: StepCall, settings: LoadSettings, before: Progress, uses: Uses) -> Batch:
    increment = Increment(settings.column, new_rows.lower_bound(before, settings), appends=uses.appends)
    table = _as_table(action(with_mark(call, increment.since, increment)))
    if table.plan.materialized is None and not (isinstance(table.plan, Scan) and table.plan.source.is_fetched):
        table = spooled(table)
    plan = table.plan
    rows = plan.source.scan() if isinstance(plan, Scan) and plan.materialized is None else table.collect().lazy()
    new = new_rows.NewRows(pl.Series(dtype=pl.Boolean), 0, before)
    if not rows.head(1).collect().is_empty():
        new = new_rows.new_rows(rows, before, settings, increment, call.run.started)
    if new.edited and uses.updates:
        raise TargetsDiffer("a row has been edited, which one target needs and another has appended already")
    if new.edited:
        RunningStep(call).log.info(f"left out {counting(new.edited, 'edited row')}, appended before")
    if not (count := int(new.mask.sum())):
        new_rows.refuse_restart(rows, before, settings, increment)
        return Batch(as_table([]), before or None)
    if count < len(new.mask):
        table = spooled(table, new_rows.where(rows, new.mask))
    table.computed, table.counted_rows = True, count
    return Batch(table, new.progress, count, not before)


def _fetch_files(action: Action, call: StepCall, settings: LoadSettings, before: Progress, uses: Uses) -> Batch:
    had, texts, conventions = before.get("files", {}), before.get("texts", []), dict(before.get("conventions", {}))
    shown = {name: convention for name, convention in conventions.items() if convention}
    increment = Increment(files=had, texts=tuple(texts), conventions=shown, appends=uses.appends)
    try:
        table = _as_table(action(with_mark(call, None, increment)))
    except NothingNew:
        table = to_table([])
    if (found := increment.found) is None:
        raise DataError("`incremental: files` goes with a `read` of files")
    if found.rewritten and uses.appends and not settings.appends_rewritten:
        raise DataError(
            f"{found.rewritten[0]} has been rewritten since its rows were appended. If it is an export that is written "
            "over with new rows, set `incremental: {rewritten: append}`. If it has been corrected, give the `read` "
            "`source: file`, and write with `mode: replace_partitions` and `partition_by: file`"
        )
    if found.grown and uses.updates:
        raise TargetsDiffer(f"{found.grown[0]} has grown; one target needs only its new rows, and another all of them")
    if not found.count:
        return Batch(table, before | {"files": found.entries} if before else None)

    source = next(plan.source for plan in ancestry([table.plan], lambda plan: plan.parents) if isinstance(plan, Scan))
    if source.guesses and is_large(found.size, in_store=has_workers()):
        table.schedule(keep=0)
        call.run.pending.flush()
    elif source.guesses:
        table.collect()
    table.counted_rows = len(table)
    for label in _emptied(table, source, found.rewritten) if uses.updates else ():
        RunningStep(call).log.warning(f"{label} has come again without rows, but its earlier rows are not deleted")
    for name, (convention, is_text) in source.conventions().items():
        texts = sorted({*texts, name}) if is_text and name not in texts else texts
        if convention:  # files that contradict each other leave none
            conventions[name] = convention if conventions.get(name, convention) == convention else ""
    progress = {"files": found.entries, "texts": texts, "conventions": conventions}
    return Batch(table, progress, found.count, found.whole.issuperset(had))


def _emptied(table: LazyTable, source: Source, rewritten: list[str]) -> list[str]:
    """Return the rewritten files that now have no rows, as far as a `source` column shows. They replace nothing."""
    if not (rewritten and len(table) and source.made_of):
        return [] if len(table) else rewritten
    files, settings = source.made_of
    if not (column := cast(tuple[ReadOptions, ...], settings)[0].source):
        return []
    rows = source.scan() if table.plan.materialized is None else table.collect().lazy()
    labels = set(only(rows, [column]).unique().collect().to_series())
    names_files = labels <= {file.label for file in files}  # and not sheets
    return [label for label in rewritten if label not in labels] if names_files else []


def _as_table(output: Any) -> LazyTable:
    if not is_tabular(output):
        raise DataError("`incremental` takes a step that gives a table or a list of records; a request needs `records`")
    return to_table(as_table(output))


def carried_over(state: dict[str, Any], seen: bytes | None) -> Progress | None:
    """Return the progress of a mark of version 0.2."""
    if "files" not in state:
        return new_rows.from_version_2(state, pl.read_parquet(seen) if seen else pl.DataFrame()) if state else None
    files = {}
    for name, (stamp, content) in state["files"].items():
        digest, _, size = content.partition(":")
        if size != "0":
            files[name if is_url(name) else os.path.normpath(name)] = f"{size or 0}:{digest[:16]}:{short_stamp(stamp)}"
    return {"files": files, "texts": state.get("texts", []), "conventions": {}}


def position_of(progress: Progress | None) -> str:
    """Return a text that is the same for two progresses if any source would give them the same batch."""
    files = {name: entry.rpartition(":")[0] for name, entry in (progress or {}).get("files", {}).items()}
    return json.dumps(progress and progress | {"files": files}, sort_keys=True)


def is_older(one: Progress | None, other: Progress | None) -> bool:
    """Return whether the first progress is behind the second. Of two that differ, neither may be."""
    if one is None or other is None:
        return other is not None
    if one.get("column") != other.get("column"):
        return False
    try:
        return _extent(one) < _extent(other)
    except TypeError:  # the column has changed its kind
        return False


def _extent(progress: Progress) -> tuple[Any, ...]:
    if "files" in progress:
        return len(progress["files"]), sum(int(entry.partition(":")[0]) for entry in progress["files"].values())
    return progress["mark"] is not None, new_rows.mark_of(progress), len(progress["seen"])


def describe(progress: Progress | None) -> str:
    """Return a progress in a few words, such as `id = 7` or `3 files`."""
    if not progress:
        return "nothing yet"
    if "files" in progress:
        return counting(len(progress["files"]), "file")
    return f"{progress['column']} = {(progress['mark'] or ['', 'null'])[1]}"
