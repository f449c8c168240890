"""`cache: true`: a step or a job is skipped, and all that it left behind is put back."""

from dataclasses import replace
from typing import Any

from pipecfg.errors import StepError, UsageError
from pipecfg.protocols import Table
from pipecfg.run.call import Action, Call
from pipecfg.run.options.rejects import LimitedRejects
from pipecfg.run.step_context import RunningStep
from pipecfg.spec.model import JobSpec, StepSpec
from pipecfg.state.cache.digests import Uncacheable
from pipecfg.state.cache.keys import Key
from pipecfg.state.cache.paths import paths_in_cells
from pipecfg.state.cache.run_cache import RunCache
from pipecfg.state.cache.serialize import Serializer, deserialize
from pipecfg.state.cache.store import CacheEntry


def cached(cache: RunCache, action: Action, call: Call) -> Any:
    step, session = call.step, call.session
    session.flush()  # checks come first, and a write may change a file that counts
    session.sources.clear()
    try:
        with RunningStep(call).attribute_errors():
            key = _key(cache, call)
    except StepError:  # the step will meet it too, where its options apply
        key = Uncacheable("its input cannot be computed")
    if isinstance(key, Uncacheable):
        return _in_parts(cache, action, call, key)
    name = cache.key(str(session.config.folder), type(step).__name__, *(each for p in key.parts.items() for each in p))
    changes = cache.describe_changes(step, key.parts)
    if (entry := cache.get(name)) and not (changes := _changed_in_cells(entry, key)):
        cache.report(step, hit=True, reason="nothing has changed")
        with RunningStep(call).attribute_errors():
            return _restored(entry, key, call)
    cache.report(step, hit=False, reason=cache.stale_reasons.get(name, changes))
    rejected, failures, writes = len(session.rejected), cache.failures, cache.writes
    cache.table_arguments.append(given := list(key.table_arguments))
    try:
        output = action(call)
    finally:
        cache.table_arguments = [each for each in cache.table_arguments if each is not given]
    session.flush()
    try:
        if (cache.failures, cache.writes) != (failures, writes):
            raise Uncacheable("a step in it failed" if cache.failures > failures else "it wrote something")
        entry = _entry(output, key, call, rejected, given, Serializer(session.environment.secrets))
        _refuse_changes(key)
        cache.put(name, step, entry.body, entry.tables)
    except Uncacheable as why:
        cache.report_uncacheable(step, why)
        return output
    # Later steps get what a hit would give them, so that their keys are the same next time.
    for each, (*_, table) in zip(session.rejected[rejected:], entry.body["rejected"], strict=True):
        each.table = deserialize(table, entry.tables)
    return _handed_on(entry, call)


def _key(cache: RunCache, call: Call) -> Key | Uncacheable:
    try:
        return Key(call, cache.store.home)
    except (Uncacheable, UsageError) as why:
        return Uncacheable(str(why))


def _in_parts(cache: RunCache, action: Action, call: Call, why: Uncacheable) -> Any:
    if not isinstance(call.step, JobSpec) or "per" in call.step.options:
        cache.report_uncacheable(call.step, why)
        return action(call)
    cache.report(call.step, hit=False, reason=f"{why}, so its steps are cached one by one")
    cache.jobs.add(call.step.name)
    call.session.pending.cache = cache
    return action(replace(call, cached=True))


def _changed_in_cells(entry: CacheEntry, key: Key) -> str:
    """The entry lists the files that its tables named, so that a hit need not compute those tables."""
    try:
        before, now = deserialize(entry.body["files"], ()), key.files(entry.body["paths"])
    except Uncacheable as why:
        return str(why)
    return next((f"{name} changed" for name in now | before if now.get(name) != before.get(name)), "")


def _refuse_changes(key: Key) -> None:
    """A hit would not make them; and if someone else made them, the result may stem from either state."""
    now = key.surroundings()
    before = {name: part for name, part in key.parts.items() if name.startswith(("the file ", "the code "))}
    for name in (name for name in now | before if now.get(name) != before.get(name)):
        what = name.replace("the code of", "a global or closure of")
        raise Uncacheable(f"{what} changed while it ran")


def _entry(
    output: object, key: Key, call: Call, first_rejected: int, given: list[Table], pack: Serializer
) -> CacheEntry:
    session, steps = call.session, _steps(call.step)
    rejected = session.rejected[first_rejected:]
    if any(each.step not in steps for each in rejected):
        raise Uncacheable("it runs another config that rejects rows")
    of_rejects = {each.name for each in rejected} | {str(step.options.get("rejects")) for step in steps[1:]}
    stored = sorted((at, name) for name, at in session.stored_at.items() if at > call.number)
    try:
        paths = sorted({path for table in set(given) for path in paths_in_cells(table, key.folders)})
        body = {
            "paths": pack(paths),
            "files": pack(key.files(paths)),
            "output": pack(output),
            "stored": [
                [pack(name), *([] if name in of_rejects else [pack(session.results[name])])] for _, name in stored
            ],
            "rejected": [
                [pack(e.name), e.by is call.rejects, steps.index(e.step), e.rows, e.kept, pack(e.table)]
                for e in rejected
            ],
            "computed": [table.computed for table in key.tables],
        }
    except StepError as error:  # perhaps in a column that nothing uses; if not, it comes again
        raise Uncacheable(f"not all of its table can be computed: {error.reason}") from error
    return CacheEntry(body, pack.tables)


def _restored(entry: CacheEntry, key: Key, call: Call) -> Any:
    for table, computed in zip(key.tables, entry.body["computed"], strict=False):
        if computed:  # it was, from the same bytes, so the run need not see that it can be done
            from pipecfg.tables.pending import count_as_computed
            from pipecfg.tables.table import to_table

            count_as_computed(to_table(table))
    for name, is_outer, place, rows, kept, packed in entry.body["rejected"]:
        rejects = call.rejects if is_outer and call.rejects else LimitedRejects(name, None, 0)
        step, table = RunningStep(replace(call, step=_steps(call.step)[place])), deserialize(packed, entry.tables)
        with step.attribute_errors():
            rejects.add(step, table)
            rejects.count(step, table, rows, kept)
    return _handed_on(entry, call)


def _handed_on(entry: CacheEntry, call: Call) -> Any:
    for name, *value in entry.body["stored"]:
        if value:
            call.session.store(name, deserialize(value[0], entry.tables))
        else:  # which may have rows from other steps too
            with RunningStep(call).attribute_errors():
                call.session.store_rejects(name)
    return deserialize(entry.body["output"], entry.tables)


def _steps(step: StepSpec) -> list[StepSpec]:
    return [step, *(step.steps if isinstance(step, JobSpec) else ())]
