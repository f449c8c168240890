"""Tells from history what each pipeline has written, and which of that is out of date."""

import glob
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from toolz import groupby

from pipecfg.server.pipelines import Pipeline
from pipecfg.server.settings import MAX_LISTED_FILES
from pipecfg.state.history.runs import History, RunRecord
from pipecfg.storage.locations import Location, may_be_equal

LATEST_RUNS, WRITING_RUNS = 5, 20  # how many of each are looked at
_DONE = ("succeeded", "cached", "skipped")
_ENDINGS = {"failed": "failed", "missed": "was missed", "cancelled": "was cancelled", "interrupted": "was interrupted"}

Entry = dict[str, Any]  # a step or a file of a run's record
Table = Sequence[str]  # its database, schema and name


@dataclass(frozen=True)
class Origin:
    """What an output is made from, and when. The outputs of one job mostly share it."""

    file: str  # of the config
    run: RunRecord = field(hash=False)  # the last that left it up to date, if only by loading nothing new
    failure: str | None  # of a later run that should have
    sources: tuple[Location, ...]
    tables: tuple[Table, ...]

    def reads_table_of(self, output: "Output") -> bool:
        pairs = product(self.tables, output.tables)
        return any(ours[0] == theirs[0] and all(map(may_be_equal, ours[1:], theirs[1:])) for ours, theirs in pairs)

    def reads(self, output: "Output") -> bool:
        return self.reads_table_of(output) or any(map(output.place.overlaps, self.sources))


@dataclass(frozen=True)
class Output:
    """A target of one step. Several steps may write the same."""

    place: Location  # its text is what history calls it
    tables: tuple[Table, ...]  # that its step writes
    written: RunRecord  # the last run that wrote it
    filled: float  # when its rows last changed
    origin: Origin
    is_file: bool  # or a folder, on this machine


class Outputs:
    """The outputs of a folder's pipelines. Those of each are worked out again once another of its runs has ended."""

    def __init__(self, history: History, folder: Path) -> None:
        self._history, self._folder = history, folder
        self._known: dict[str, tuple[list[RunRecord], list[Output]]] = {}

    def describe(self, pipelines: list[Pipeline]) -> list[dict[str, Any]]:
        """Return each output, with the reason that it is out of date, if it is."""
        owners = {pipeline.path.name: pipeline for pipeline in pipelines}
        outputs = [output for file in owners for output in self._outputs_of(file)]
        origins = dict.fromkeys(output.origin for output in outputs)
        reasons = {origin: self._own_reason(origin, outputs, owners) for origin in origins}
        for upstream in (stale := [output for output in outputs if reasons[output.origin]]):  # which grows
            for origin in [origin for origin, reason in reasons.items() if not reason and origin.reads(upstream)]:
                name = owners[upstream.origin.file].name
                reasons[origin] = f"it is made from {upstream.place.text}, which {name} has left out of date"
                stale += [output for output in outputs if output.origin == origin]
        by_target = groupby(lambda output: (output.origin.file, output.place.text), outputs)
        described = []
        for (file, target), writes in by_target.items():
            last = writes[0]
            entry = {
                "pipeline": owners[file].name,
                "target": target,
                "run": last.written["id"],
                "written": datetime.fromtimestamp(_end(last.written), UTC).isoformat(timespec="milliseconds"),
                "outdated": next(filter(None, (reasons[write.origin] for write in writes)), None),
                "is_removed": last.is_file and not os.path.exists(last.place),
            }
            described.append(entry)
        return described

    def change_since(self, run: RunRecord, pipeline: Pipeline | None) -> str | None:
        """Say which of a run's input files has changed since, if any has."""
        folder, steps = self._folder, run["steps"]
        parts = [Location(name, folder) for name in pipeline.config.included] if pipeline and steps else []
        sources, written = (*parts, *_sources(run, steps, folder)), _places(run["files"], "wrote", folder)
        changed = _changed_file(sources, written, run, has_code=bool(pipeline and pipeline.config.modules))
        return changed or _changed_database(_tables(steps, "reads"), _tables(steps, "writes"), run, folder)

    def _outputs_of(self, file: str) -> list[Output]:
        history = self._history
        latest = [run for run in history.runs(file, limit=LATEST_RUNS) if run["status"] not in ("queued", "running")]
        if file not in self._known or self._known[file][0] != latest:
            ids = {run["id"] for run in (*latest, *history.runs(file, limit=1, status="succeeded"))}
            ids |= set(history.writing_runs(file, WRITING_RUNS))
            runs = [run for id in sorted(ids, reverse=True) if (run := history.run(id))]
            self._known[file] = latest, list(_outputs_in(runs, self._folder))
        return self._known[file][1]

    def _own_reason(self, origin: Origin, outputs: list[Output], owners: dict[str, Pipeline]) -> str | None:
        if origin.failure:
            return origin.failure
        config, start = owners[origin.file].config, _start(origin.run)
        for name in (origin.file, *config.included):
            with suppress(OSError):
                if (self._folder / name).stat().st_mtime > start:
                    return f"{name} changed"
        for other in outputs:
            if other.origin.file != origin.file and other.filled > start and origin.reads_table_of(other):
                return f"{owners[other.origin.file].name} has since written {other.place.text}"
        own = [other.place for other in outputs if other.origin.file == origin.file]
        changed = _changed_file(origin.sources, own, origin.run, has_code=bool(config.modules))
        known = (table for other in outputs for table in other.tables)
        return changed or _changed_database(origin.tables, known, origin.run, self._folder)


def _outputs_in(runs: list[RunRecord], folder: Path) -> Iterator[Output]:
    """Yield what each writing step wrote when its job last got through, and since. The newest run comes first."""
    success = next((run for run in runs if run["status"] == "succeeded"), None)
    existing = {key for key, _ in _steps(success).values()} if success else set()
    seen, settled = set[object](), set[object]()
    for run in runs:
        steps = _steps(run)
        writes = [(file, *steps[file["step"]]) for file in _files(run["files"], "wrote") if file["step"] in steps]
        for file, key, _ in writes:
            is_deleted = success and run["id"] < success["id"] and key not in existing
            if not (is_deleted or key in settled or (key, _name(file)) in seen):
                seen.add((key, _name(file)))
                yield _output(_name(file), key, run, runs, folder)
        settled |= {key for _, key, step in writes if _is_done(run, step["job"])}


def _output(target: str, key: object, written: RunRecord, runs: list[RunRecord], folder: Path) -> Output:
    step = dict(_steps(written).values())[key]
    job, jobs = step["job"], _with_upstream(written, step["job"])

    def writes_in(run: RunRecord) -> list[Entry]:
        return [file for file in _files(run["files"], "wrote") if _name(file) == target]

    def got_through(run: RunRecord) -> bool:
        """A later step may have failed, unless that has kept other items of a loop from being written."""
        own = dict(_steps(run).values()).get(key, {})
        wrote = own.get("status") == "succeeded" and writes_in(run) and not own.get("in_loop")
        return bool(wrote) or _is_done(run, job)

    def is_current_after(run: RunRecord) -> bool:
        """That is not so if `when` or `stop` has kept the step from its work."""
        is_load = any(other.get("is_load") for other in run["steps"] if other["job"] in jobs)
        status = dict(_steps(run).values()).get(key, {}).get("status")
        return got_through(run) and (is_load or status in ("succeeded", "cached"))

    def failure_of(run: RunRecord) -> str | None:
        if run["status"] in _ENDINGS:
            return f"run {run['id']} {_ENDINGS[run['status']]}"
        failed = (entry["name"] for entry in run["jobs"] if entry["name"] in jobs and entry["status"] == "failed")
        return next((f"job '{name}' failed in run {run['id']}" for name in failed), None)

    through = next(filter(got_through, runs), None)
    later = (run for run in runs if not through or _start(run) > _start(through))
    failure = next(filter(None, map(failure_of, later)), None)
    # No rows may have replaced a table's, but to `replicate` they mean that nothing has changed.
    fills = (run for run in runs for file in writes_in(run) if file["rows"] != 0 or step["step"] != "replicate")
    steps = [other for other in written["steps"] if other["job"] in jobs]
    current = next(filter(is_current_after, runs), written)
    origin = Origin(written["file"], current, failure, _sources(written, steps, folder), _tables(steps, "reads"))
    filled, is_file = next(map(_end, fills), 0), any("path" in file for file in writes_in(written))
    return Output(Location(target, folder), _tables([step], "writes"), written, filled, origin, is_file)


def _steps(run: RunRecord) -> dict[int, tuple[object, Entry]]:
    """Return the steps by their index, each with a key that most edits of the config leave as it is."""
    counts, found = Counter[tuple[str, str]](), dict[int, tuple[object, Entry]]()
    for step in run["steps"]:
        counts[name := (step["job"], step["step"])] += 1
        found[step["index"]] = (name, counts[name]), step
    return found


def _is_done(run: RunRecord, job: str) -> bool:
    return any(entry["name"] == job and entry["status"] in _DONE for entry in run["jobs"])


def _with_upstream(run: RunRecord, job: str) -> set[str]:
    after, found = {entry["name"]: entry["after"] for entry in run["jobs"]}, [job]
    for name in found:  # which grows
        found += (other for other in after.get(name, ()) if other not in found)
    return set(found)


def _files(files: Iterable[Entry], verb: str) -> list[Entry]:
    return [file for file in files if file["verb"] == verb]


def _name(file: Entry) -> str:
    return str(file.get("path", file["target"]))


def _places(files: Iterable[Entry], verb: str, folder: Path) -> tuple[Location, ...]:
    return tuple(dict.fromkeys(Location(_name(file), folder) for file in _files(files, verb)))


def _sources(run: RunRecord, steps: list[Entry], folder: Path) -> tuple[Location, ...]:
    """Return what the steps were seen to read, and what they were known to."""
    indexes = {step["index"] for step in steps}
    seen = _places((file for file in run["files"] if file["step"] in indexes), "read", folder)
    known = (Location(name, folder) for step in steps for name in step.get("reads_files", ()))
    return tuple(dict.fromkeys((*seen, *known)))


def _tables(steps: list[Entry], verb: str) -> tuple[Table, ...]:
    return tuple(tuple(table) for step in steps for table in step.get(f"{verb}_tables", ()))


def _changed_database(read: Iterable[Table], written: Iterable[Table], run: RunRecord, folder: Path) -> str | None:
    """Name a database's file that has changed since the run. One with `written` tables changes whenever they do."""
    for name in sorted({table[0] for table in read} - {table[0] for table in written}):
        for suffix in ("", "-wal", ".wal"):  # a reader may leave an empty log
            with suppress(OSError):
                if (status := os.stat(folder / f"{name}{suffix}")).st_size and status.st_mtime > _end(run):
                    return f"{name} changed"
    return None


def _changed_file(
    sources: Iterable[Location], own: Sequence[Location], run: RunRecord, *, has_code: bool
) -> str | None:
    """Name a file of the sources that the run cannot have read as it is now, other than the pipeline's own outputs.

    A user's function may fetch an input while the run goes on. A file that is moved here may keep an old time.
    """
    end = _end(run)
    since = end if has_code else _start(run)
    for source in (source for source in sources if source.is_local):
        text = os.path.expanduser(source.local_text)
        patterns = glob.escape(text), text, f"{text}/**"
        names = chain.from_iterable(glob.iglob(pattern, root_dir=source.folder, recursive=True) for pattern in patterns)
        for name in islice(names, MAX_LISTED_FILES):
            with suppress(OSError):
                status = os.stat(path := source.folder / name)
                is_newer = status.st_mtime > since or status.st_ctime > end
                if is_newer and path.is_file() and not any(map(Location(name, source.folder).overlaps, own)):
                    return f"{name if path.resolve().is_relative_to(source.folder) else source} changed"
    return None


def _start(run: RunRecord) -> float:
    return datetime.fromisoformat(run["started"]).timestamp()


def _end(run: RunRecord) -> float:
    return _start(run) + float(run["seconds"] or 0)
