"""Records a run's writes, calls and inputs as they happen, and answers from that when it is resumed or tries again."""

import os
from collections import ChainMap
from collections.abc import Callable, Iterator
from copy import copy
from itertools import dropwhile
from typing import Any

from pipecfg.bind.pipeline import BoundStep, CompiledPipeline, retried_steps
from pipecfg.bind.values import tables_in
from pipecfg.errors import CannotResume, PipelineError
from pipecfg.protocols import CommitToken
from pipecfg.run.events import Event
from pipecfg.run.state import Run, RunningStep, StepCall
from pipecfg.security.redaction import Secrets
from pipecfg.spec.model import Config
from pipecfg.spec.templates import ResourceReference
from pipecfg.state.journal.definitions import CodeDigests, Definition, Definitions, digest, place_of, plain
from pipecfg.state.journal.files import VERSION, JournalFile, NoFile, Record, has_credentials, serialized
from pipecfg.storage.locations import FileStamp, Location

REPEAT = "if it may be repeated, add --repeat"
RUN_AGAIN = "so finishing would mix two versions. Undo the change, or run without --resume"


class Journal:
    """Each record has a `kind`.

    begun    an effect is about to take place, with the `proof` by which its target can tell whether it did
    failed   it did not; or what a call returned is out of date
    done     it did, or a function has returned; with the `output`, if that can be kept
    read     the `version` of an input that a job has read
    changed  an input has changed without harm, so its earlier versions no longer count
    skipped  a step has failed under `on_failure`, with the `error`; in a flow, with the `next` job
    passed   such a step has succeeded, or a flow's job has
    job      a job has succeeded; with `stops` if it has ended the run
    start    digests of the run's input and of the values that it was given
    code     the `changes` that a failed run has made to its functions' globals and closures; see `CodeDigests`

    A record from within loops has `items`: the place of its item in each of them.
    """

    def __init__(
        self, file: JournalFile | NoFile, header: Record, records: list[Record], *, repeat: bool = False
    ) -> None:
        self.file, self.header, self.repeat = file, header, repeat
        self.records = records  # of the runs before this one, and then its own effects
        self._earlier = {record["key"]: record for record in records if record["kind"] in ("begun", "failed", "done")}
        self._tried: dict[str, Record] = {}  # the latest record of each of this run's writes, in order
        self._outputs: dict[str, object] = {}  # of those that hand on something other than their input
        self._retried: set[BoundStep] = set()
        self._sources: set[tuple[str, str]] = set()  # the `_table_at` each place that a retried step has read
        self._reads: dict[str, dict[str, list[int]]] = {}  # by place and job: where in `records` it was read
        for index, record in enumerate(records):
            if record["kind"] == "read":
                self._reads.setdefault(record["place"], {}).setdefault(record["job"], []).append(index)
            elif record["kind"] == "changed":
                self._reads.get(record["place"], {}).pop(record["job"], None)
        self._outcomes = {
            record["key"]: at for at, record in enumerate(records) if record["kind"] in ("skipped", "passed")
        }
        self.stopped_by: str | None = None  # the job that has ended the run early
        self.called_again: set[str] = set()  # the jobs that have repeated a call, which outdates what stems from it
        self._items: Record = {}  # what the records of this item get
        self._definitions: dict[tuple[object, ...], Definitions] = {}  # by the call that runs each config
        changes = (record["changes"] for record in records if record["kind"] == "code")
        self._code = CodeDigests(self.version, dict(ChainMap(*changes)))
        self._upstream: dict[str, set[str]] = {}
        self._restarts = False  # `max_retries` may start the run again

    @property
    def version(self) -> int:
        return int(self.header.get("version", VERSION))

    def attach(self, run: Run, pipeline: CompiledPipeline, outer: StepCall | None = None) -> None:
        """Start to follow a run, or a config that the `outer` call runs as a step of it."""
        run.journal = self
        around, salt = "", self.header["token"]
        if outer:
            around, salt = f"{self._definition(outer).digest} {self._item(outer)}", self._definition(outer).outside
        self._definitions[run.path] = Definitions(pipeline, run.environment.declared, around, salt, self._code)
        self._retried |= set(pipeline.steps() if outer and outer.step in self._retried else retried_steps(pipeline))
        if not run.path:
            run.listeners.append(self)
            self._jobs, self._restarts = pipeline.jobs, bool(pipeline.options.get("retry"))
            for job in pipeline.jobs.values():
                earlier = (self._upstream.get(name, ()) for name in job.depends_on)
                self._upstream[job.name] = set(pipeline.jobs) if pipeline.follows_flow else {job.name}.union(*earlier)

    def for_item(self, loop: StepCall, place: int) -> "Journal":
        """Return the journal for one item of a loop. It shares the file, but takes nothing over from other items."""
        journal = copy(self)
        journal.called_again = set(self.called_again)
        journal._items = {"items": {**self._items.get("items", {}), digest(self.key_of(loop)): place}}
        return journal

    def for_finally(self) -> "Journal | None":
        """Return one that knows only of the writes that are tried again from now on, if any may be."""
        if not self._retried:
            return None
        journal = Journal(NoFile(), self.header | {"token": os.urandom(8).hex()}, [])
        journal._definitions, journal._retried = self._definitions, self._retried
        return journal

    def _item(self, call: StepCall) -> str | None:
        """Return a digest of a loop's item. A call's key has only its place in the list, which may have changed."""
        return digest(repr([self.header["token"], plain(call.names["item"])])) if "item" in call.names else None

    def _definition(self, call: StepCall) -> Definition:
        return self._definitions[call.run.path].of(call.step)

    def key_of(self, call: StepCall) -> str:
        """Return the name of a call, which is the same in each attempt at the run."""
        name = self._definition(call).name
        return f"{name}{list(call.run.path + call.path)}" if call.path or call.run.path else name

    def add(self, record: Record) -> None:
        self.file.append(record)
        self.records.append(record)

    def add_write(self, record: Record) -> None:
        """Record how far a write has come, also for a later try within this run."""
        self.add(record)
        self._tried.pop(record["key"], None)
        self._tried[record["key"]] = record

    def note_failure(self) -> None:
        if self.file.is_kept and (changes := self._code.changes()):
            self.file.append({"kind": "code", "job": None, "changes": changes})

    def after_job(self, event: Event) -> None:
        if event.job in self._upstream:
            _, digest, outside = self._definitions[()].of(self._jobs[event.job])
            stops = event.job == self.stopped_by
            self.file.append({"kind": "job", "job": event.job, "digest": digest, "outside": outside, "stops": stops})

    def standing_error(self, context: RunningStep, *, in_flow: bool = False, skips: bool = False) -> str | None:
        """Return why a step failed in an earlier attempt, if later calls have built on that."""
        earlier = self._built_on(context.call, in_flow=in_flow)
        if not earlier or earlier["kind"] != "skipped" or (self.repeat and not skips):
            return None
        how = "is skipped, as it was in the failed run" if skips else "counts as failed, as in the failed run"
        advice = "" if skips else "; `--resume --repeat` tries it again"
        context.log.warning(f"'{context.call.spec.name}' {how}, since later steps have built on that{advice}")
        return str(earlier.get("error", ""))

    def note_outcome(self, call: StepCall, error: str | None, next: str | None = None) -> None:
        """Record whether a step has failed, and where a flow goes on. Raises if another path has had effects."""
        record = self._record_of(call) | {"kind": "passed" if error is None else "skipped"}
        record |= {"key": f"{record['key']} flow", "next": next} if next else {}
        earlier = self._built_on(call, in_flow=bool(next))
        if earlier and (earlier["kind"], earlier.get("next")) == (record["kind"], next):
            return
        if earlier and not self.repeat:
            then = f"went on with '{earlier['next']}'" if next else "got past this step"
            now = f"it would go on with '{next}'" if error is None else f"it fails ({error})"
            raise CannotResume(
                f"the failed run {then} and had effects, but now {now}; to take both paths, add --repeat"
            )
        if earlier:
            self.called_again.add(record["job"])
        self.file.append(record | ({} if error is None else {"error": error}))

    def _built_on(self, call: StepCall, *, in_flow: bool) -> Record | None:
        """Return the record of a step's outcome in an earlier attempt, if calls that stem from it have been made."""
        if not self._outcomes or (index := self._outcomes.get(self.key_of(call) + " flow" * in_flow)) is None:
            return None
        earlier = self.records[index]
        later = [record for record in self._stemming_from([index]) if record["kind"] in ("begun", "done")]
        if not _is_same(earlier, self._definition(call)) or earlier["item"] != self._item(call):
            later = list(_effects(later))  # the functions after a mended step are called again
        is_used = any(self._earlier.get(record["key"]) is record for record in later)
        return earlier if is_used else None

    def _stemming_from(self, indexes: list[int]) -> Iterator[Record]:
        """Yield the records that may follow from those at these places, which are of one job.

        They come later, are of that job or of one that depends on it, and are not of another item of the same loop.
        """
        job = self.records[indexes[0]]["job"]
        for position, record in enumerate(self.records[indexes[0] :], indexes[0]):
            causes = (self.records[index] for index in indexes if index <= position)
            if job in self._upstream.get(record["job"], [job]) and not all(
                _are_of_other_items(record, cause) for cause in causes
            ):
                yield record

    def _record_of(self, call: StepCall) -> Record:
        definition = self._definition(call)
        return {
            "key": self.key_of(call),
            "job": call.run.outer_job or call.spec.job,
            "digest": definition.digest,
            "outside": definition.outside,
            "item": self._item(call),
            **self._items,
        }

    def unfinished_jobs(self, pipeline: CompiledPipeline) -> list[str]:
        """Return the jobs that are left to do. Raises if a step that took effect has been changed."""
        definitions = self._definitions[()]
        current = {
            definition.name: definition
            for job in pipeline.jobs.values()
            for definition in map(definitions.of, job.steps)
        }
        for effect in _effects(self.records):
            if "step" in effect and not _is_same(effect, now := current.get(effect["step"])):
                what = "it or a job before it"
                if now and now.digest == effect["digest"]:
                    what = "an environment variable that led to it, or the flow's start,"
                raise CannotResume(f"job '{effect['job']}' took effect, and {what} has been changed, {RUN_AGAIN}")
        done = {record["job"]: record for record in self.records if record["kind"] == "job"}
        unfinished = []
        for name, job in pipeline.jobs.items():
            is_lost = any(_has_properties(step, pipeline.config) for step in job.steps)
            if is_lost or not _is_same(done.get(name, {}), definitions.of(job)):
                unfinished.append(name)
            elif done[name].get("stops"):
                break
        return unfinished

    def verify_files(self, pipeline: CompiledPipeline) -> None:
        """Compare the local files that these jobs read with what the run saw, before anything more takes effect."""
        reads = [
            location
            for step in pipeline.steps()
            for location in step.locations
            if not location.writes and location.is_local
        ]
        for place, jobs in list(self._reads.items()):
            is_local = any(self.records[indexes[0]]["local"] for indexes in jobs.values())
            if is_local and any(map((then := Location(place, pipeline.config.folder)).overlaps, reads)):
                self._compare(place, _file_version(then))

    def note_read(self, call: StepCall, location: Location, output: object) -> None:
        if call.step in self._retried:
            self._sources.add(_table_at(location))
        if call.step.strategy.traits.effects or not self.file.is_kept:
            return  # its rows are kept, or the run will not be resumed
        place = call.run.environment.secrets.mask_parts(place_of(_from_top(location, call.run)))
        place += "" if location.is_local else f" ({digest(self.key_of(call))[:6]})"
        version = _file_version(location) if location.is_local else _source_version(output)
        self._compare(place, version)
        record = {"kind": "read", "place": place, "local": location.is_local, "version": version}
        self.file.append(record | {"job": call.run.outer_job or call.spec.job} | self._items)

    def _compare(self, place: str, version: str | None) -> None:
        """If an input has changed, refuse where it led to an effect, and else forget the calls that it led to."""
        for job, indexes in self._reads.pop(place, {}).items():
            if version is not None and version == self.records[indexes[0]]["version"]:
                continue
            later = list(self._stemming_from(indexes))
            if effect := next(_effects(later), None):
                raise CannotResume(f"{place} has changed since job '{effect['job']}' took effect, {RUN_AGAIN}")
            for record in later:
                if record["kind"] == "done" and self._earlier.get(record["key"]) is record:
                    del self._earlier[record["key"]]
                    self.file.append({"kind": "failed", "key": record["key"], "job": record["job"]})
            self.file.append({"kind": "changed", "place": place, "job": job})

    def around(self, context: RunningStep, invoke: Callable[[], object]) -> object:
        """Call a step that has or may have effects, unless it has been called with success before."""
        call, strategy = context.call, context.call.step.strategy
        if not (self.file.is_kept or strategy.writes):
            return invoke()
        record, definition = self._record_of(call), self._definition(call)
        key = record["key"]
        earlier = self._earlier_try(key, context) or self._earlier.get(key, {"kind": None})
        is_same = _is_same(earlier, definition) and earlier.get("item") == record["item"]
        if not strategy.traits.declared:
            return self._call_function(context, invoke, record, earlier, is_same=is_same)
        if "fetched" in earlier and not is_same:
            earlier = {"kind": None}
        if earlier["kind"] in ("begun", "done") and not is_same:
            what = (
                "it or a step before it has been changed"
                if earlier.get("item") == record["item"]
                else "for another item"
            )
            raise CannotResume(f"it took effect, but {what}, {RUN_AGAIN}")

        targets = sorted(place_of(value) for value in context.arguments.values() if isinstance(value, Location))
        record |= {"effect": digest(repr(targets))} | ({} if call.run.path else {"step": definition.name})
        if earlier["kind"] in ("begun", "done") and earlier["effect"] != record["effect"]:
            raise CannotResume(f"it took effect in another place, {RUN_AGAIN}")
        repeatable = strategy.is_repeatable(context.arguments)
        if earlier["kind"] == "done" and (strategy.traits.passes_on or key in self._outputs):
            return self._outputs.get(key, context.input)
        add = self.add_write if strategy.writes else self.add
        record |= {"repeatable": True} if repeatable and strategy.writes and not self._has_read_target(context) else {}
        commit_token = _JournalToken(self, add, record, earlier.get("proof"), repeatable=repeatable)
        # The calls of a step with `per` would share the commit token.
        commit_token.must_prove = call.step in self._retried and "per" not in call.step.options
        proves = commit_token.must_prove and strategy.traits.gives_proof
        if earlier["kind"] == "done" and ("output" in earlier or not (self.repeat or proves)):
            return self.restore(earlier)
        context.receipt = commit_token
        if strategy.traits.lazy:  # its sink uses the commit token when it commits
            return invoke()
        if not (repeatable or proves):
            if commit_token.earlier_value is not None:
                commit_token.refuse_unless_repeated()
            commit_token.begin()
        try:
            output = invoke()
        except Exception as error:
            if not (proves or getattr(error, "may_have_acted", False) or "per" in call.step.options):
                commit_token.failed()
            raise
        # A call that only fetches is no effect, but is not made again while its answer is known.
        fetched = {"fetched": True} if repeatable and not strategy.writes else {}
        record |= {"proof": commit_token.value or commit_token.earlier_value} if proves else {}
        if not strategy.traits.passes_on:
            record |= self._keep(output, context)
            self._outputs |= {key: output} if strategy.writes and call.step in self._retried else {}
        add(record | {"kind": "done"} | fetched)
        return output

    def _has_read_target(self, context: RunningStep) -> bool:
        """Return whether a write's rows may stem from its own target, so that another try would build on the first."""
        targets = (_table_at(value) for value in context.arguments.values() if isinstance(value, Location))
        return any({(place, table), (place, "")} & self._sources for place, table in targets)

    def _earlier_try(self, key: str, context: RunningStep) -> Record | None:
        """Return what an earlier try in this run has recorded of a write, unless the write is to be done again.

        One that only replaces rows is, since they may differ now; but not if another write has built on it.
        """
        if not (tried := self._tried.get(key)) or "repeatable" not in tried:
            return tried
        mode, records = context.arguments.get("mode"), list(self._tried.values())
        later = dropwhile(lambda record: record is not tried, records)
        # Unless the whole run starts again, another job's write has only come beside this one.
        later_writes = (record for record in later if self._restarts or record["job"] == tried["job"])
        creates = mode == "create" or (mode is None and context.arguments.get("database") is not None)
        is_built_on = any(record["kind"] != "failed" and "repeatable" not in record for record in later_writes)
        return tried if creates or is_built_on else None

    def _call_function(
        self, context: RunningStep, invoke: Callable[[], object], record: Record, earlier: Record, *, is_same: bool
    ) -> object:
        if earlier["kind"] == "done" and is_same and not self._follows_repeated_call(context.call, record):
            if "output" in earlier or not self.repeat:
                return self.restore(earlier)
            if self.repeat:
                self.called_again.add(record["job"])
        if "per" in context.call.step.options:
            if earlier["kind"] == "begun" and not self.repeat:
                raise CannotResume(f"it has run for some of its records, and would start from the first; {REPEAT}")
            self.file.append(record | {"kind": "begun"})
        output = invoke()
        self.file.append(record | {"kind": "done"} | self._keep(output, context))
        return output

    def _follows_repeated_call(self, call: StepCall, record: Record) -> bool:
        if call.step.strategy.sees_store or record["job"] not in self._upstream:
            return bool(self.called_again)
        return not self.called_again.isdisjoint(self._upstream[record["job"]])

    def _keep(self, output: object, context: RunningStep) -> Record:
        if not self.file.is_kept or _has_properties(context.call.step, context.run.config):
            return {}  # what it has set in them goes with the run
        may_have_rejected = context.rejects and "per" in context.call.step.options
        return (
            {}
            if may_have_rejected and output is not None
            else self._serialized(output, context.run.environment.secrets)
        )

    def _serialized(self, output: object, secrets: Secrets) -> Record:
        """Return the fields of a record from which `restore` gives the value; none if it cannot be kept."""
        if output is None or type(output) is bool or (type(output) is int and _is_plain_number(output, secrets)):
            return {"output": output}  # the commonest outputs need no import
        kept = serialized(output, secrets)
        if kept is None or has_credentials(output):
            return {}
        return {"output": kept[0], "tables": list(map(self.file.save, kept[1]))}

    def restore(self, record: Record) -> object:
        if "output" not in record:
            raise CannotResume(f"it has run, but its output could not be kept; {REPEAT}")
        from pipecfg.state.cache.serialize import deserialize

        return deserialize(record["output"], list(map(self.file.load, record.get("tables", ()))))


class _JournalToken(CommitToken):
    def __init__(
        self,
        journal: Journal,
        add: Callable[[Record], None],
        record: Record,
        earlier_value: str | None,
        *,
        repeatable: bool,
    ) -> None:
        self._journal, self._add, self._record, self.value = journal, add, record, ""
        self.id = f"{journal.header['token']}-{digest(record['key'])}"
        self.earlier_value, self.repeatable = earlier_value, repeatable

    def begin(self, token_value: str = "") -> None:
        self.value = token_value
        self._add(self._record | {"kind": "begun", "proof": token_value})

    def failed(self) -> None:
        self._add(self._record | {"kind": "failed"})

    def done(self) -> None:
        self._add(self._record | {"kind": "done"})

    def refuse_unless_repeated(self) -> None:
        if not self._journal.repeat:
            advice = "look at its target, and if it may be repeated, run with --resume --repeat"
            raise CannotResume(
                f"an earlier run ended in the middle of this step, which may or may not have taken effect; {advice}"
            )


def _table_at(location: Location) -> tuple[str, str]:
    """Return a location's place and table. A file has no table, and nor has a query, which may read any."""
    return location.identity.rstrip("/"), (location.table or "").casefold()


def _is_plain_number(number: int, secrets: Secrets) -> bool:
    return abs(number) < 1000 or (number.bit_length() < 64 and secrets.mask(text := str(number)) == text)


def _are_of_other_items(record: Record, other: Record) -> bool:
    places = other.get("items", {})
    return any(places.get(loop, place) != place for loop, place in record.get("items", {}).items())


def _is_same(record: Record, definition: Definition | None) -> bool:
    """Return whether a record is of a step that has not changed. Not every record has an `outside`."""
    if definition is None:
        return False
    return record.get("digest") == definition.digest and record.get("outside") in (None, definition.outside)


def _effects(records: list[Record]) -> Iterator[Record]:
    """Yield the latest record of each declared effect that has or may have taken place."""
    latest = {record["key"]: record for record in records if "effect" in record}
    return (record for record in latest.values() if record["kind"] != "failed" and "fetched" not in record)


def _has_properties(step: BoundStep, config: Config) -> bool:
    """Return whether the step is given a resource of the type `properties`."""
    names = (reference.path for reference in step.spec.placeholders() if isinstance(reference, ResourceReference))
    return bool(config.resources) and any(
        name in config.resources and config.resources[name].name == "properties" for name in names
    )


def _from_top(location: Location, run: Run) -> Location:
    return (
        Location(location.identity, run.files[0].parent) if run.path and location.is_local and run.files else location
    )


def _file_version(location: Location) -> str | None:
    from pipecfg.formats.listing import list_files

    try:
        files = list_files(location.local_text, location.folder)
        stamps = {name: FileStamp.of(os.stat(path)) for name, path in files.items()}
    except (PipelineError, OSError):
        return None
    return digest(repr([(name, stamp.size, stamp.modified, stamp.changed) for name, stamp in stamps.items()]))


def _source_version(output: Any) -> str | None:
    from pipecfg.tables.plan import Scan, to_compute

    scans = [node for table in tables_in(output) for node in to_compute(table.plan) if isinstance(node, Scan)]  # type: ignore[attr-defined]
    versions = [scan.source.version() for scan in scans]
    return digest(repr(versions)) if versions and None not in versions else None
