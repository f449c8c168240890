"""Carries over what pipecfg 0.2.0 stored: its marks, each for a job with all of its targets, and its unfinished loads.

Nothing of that is changed, but an unfinished load is removed once every target has had its batch. The names and
digests here must be made exactly as that version made them.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_128

from pipecfg.bind.pipeline import BoundStep
from pipecfg.errors import DataError, UsageError
from pipecfg.formats.registry import COMPRESSIONS
from pipecfg.protocols import MarkMove, UnknownUntilRun
from pipecfg.run.loops import Items
from pipecfg.run.state import Run
from pipecfg.security.redaction import is_credential
from pipecfg.spec.scalars import as_text
from pipecfg.spec.templates import Template, placeholders
from pipecfg.state.journal.definitions import CodeDigests, Definitions, digest, masked_in_version_1, place_of, plain
from pipecfg.state.journal.files import Record
from pipecfg.state.marks.feeds import Feed, Fetched
from pipecfg.state.marks.identity import Identities
from pipecfg.state.marks.increments import Progress, Uses, carried_over, is_older, position_of
from pipecfg.state.marks.local_times import in_utc
from pipecfg.state.marks.routes import Routes, steps_of
from pipecfg.state.marks.store import Owner, StateKeeper, select
from pipecfg.state.marks.targets import Target, exists
from pipecfg.storage.files import DiskFile, File
from pipecfg.storage.locations import Location
from pipecfg.storage.rows import saved_rows
from pipecfg.storage.state_folder import home_of
from pipecfg.storage.urls import RemotePath


@dataclass(eq=False)
class _Unfinished:
    folder: Path
    token: str
    records: list[Record]
    used: set[str] = field(default_factory=set)  # the keys of the batches that this run has looked at


class _Entry(NamedTuple):
    """A stored mark, or the one that an unfinished load would have stored."""

    job: str
    source: str
    targets: list[str]
    appends: list[str]
    state: dict[str, Any]
    seen: bytes | None
    moved: str = ""
    load: _Unfinished | None = None
    batch: Record = {}  # noqa: RUF012

    @property
    def progress(self) -> Progress | None:
        return carried_over(self.state, self.seen)


class Carried(NamedTuple):
    key: str
    entry: _Entry | None = None
    in_doubt: bool = False

    @property
    def progress(self) -> Progress | None:
        return self.entry.progress if self.entry else None

    @property
    def moved(self) -> str:
        return self.entry.moved if self.entry else ""


class OldMarks:
    def __init__(self, run: Run, routes: Routes, identities: Identities) -> None:
        self._run, self._routes, self._identities = run, routes, identities
        self._home = home_of(run.config.folder)
        self._carried = StateKeeper(self._home, "carried over", run.host.moves_marks)
        self._saved: dict[Path, Fetched] = {}

    def find(self, feed: Feed, target: Target, items: Items, owner: Owner) -> Carried | None:
        """Return how far a target had come with a source; None if version 1 has not loaded it, or that is used up."""
        stored, batch = self._entries_for(feed, target, items)
        if not (entry := batch or stored):
            return None
        key = digest(repr([entry.source, target.state.target, owner.job, owner.ordinal, owner.items]))
        if self._carried.read().keys() & {key, self._key_for_all(target)}:
            return None
        if target.own_keeper and target.location and not exists(target.location, target.options.storage):
            return Carried(key)
        has_had = self._has_had(batch, feed, target, items) if batch else False
        return Carried(key, batch if has_had else stored, in_doubt=has_had is None)

    def in_utc(self, feed: Feed, carried: Carried) -> Carried:
        """Return a mark with the times of MySQL, which version 1 read in the server's zone, as they are read now."""
        for location in self._identities.locations(feed.source, feed.items):
            is_mysql = location.kind == "database" and location.known and location.text.startswith(("mysql", "mariadb"))
            if is_mysql and (entry := carried.entry) and entry.seen:
                state, seen = in_utc(feed, location, entry.state, entry.seen)
                return carried._replace(entry=entry._replace(state=state, seen=seen))
        return carried

    def verify(self, feed: Feed, carried: Carried) -> None:
        """Refuse a mark that may be of other settings, unless the source still gives a row that it remembers."""
        entry, settings = carried.entry, feed.settings
        is_query = ": a query" in self._name(feed)
        if not (entry and entry.seen and settings.column and (is_query or settings.new_source == "separate")):
            return
        named, counted = self._named_settings(feed), self._identities.settings(feed.source, ())
        if settings.new_source == "continue" or len(list(counted)) <= len(list(named)):
            return
        progresses = (entry.progress, carried_over(entry.state, None))
        new, with_old = (len(feed.fetch(progress, Uses(), feed.call.run).table) for progress in progresses)
        if new == with_old:
            raise DataError(
                "its mark is from a version of pipecfg that did not record all of its settings, and with these it does "
                "not give the rows at that mark. Run it first with the settings that it had then. If it had these, run "
                f"it once with `incremental: {{column: {settings.column}, new_source: continue}}`"
            )

    def note_carried(self, target: Target, key: str | None = None) -> None:
        """Record that a target has taken a mark over, or without a `key` that it is to take none."""
        if self._stored or self._batches:
            self._carried.move([MarkMove(key or self._key_for_all(target), None, "")])

    def _key_for_all(self, target: Target) -> str:
        return f"{self._run.config.key} {target.state.target} {target.step and target.step.spec.job}"

    def owed(self, feed: Feed, target: Target, items: Items, progress: Progress | None) -> Fetched | None:
        """Return the batch that an unfinished load has saved, if a target with this progress is next to get it."""
        stored, batch = self._entries_for(feed, target, items)
        if not (batch and batch.load and batch.batch["rows"] and target.step) or self._routes.end_of(target.step):
            return None
        is_next = position_of(progress) == position_of(stored.progress if stored else None)
        if not is_next or self._key_for_all(target) in self._carried.read():
            return None
        if not self._has_acted(batch.load) or self._has_had(batch, feed, target, items):
            return None
        if (path := batch.load.folder / batch.batch["rows"]) not in self._saved:
            rows = saved_rows(path, "the saved batch", "")
            files = len(batch.state.get("files", ())) - len(stored.state.get("files", ()) if stored else ())
            self._saved[path] = Fetched(rows, batch.progress, len(rows) if feed.settings.column else files)
        return self._saved[path]

    def other_sources(self, feed: Feed, target: Target, items: Items) -> list[str]:
        """Return the sources from which the same step has appended to a target."""
        if not (self._stored and target.location) or self._key_for_all(target) in self._carried.read():
            return []
        places, own = self._places(feed, target.step, items), self._name(feed)
        sources = [
            entry.source
            for entry in self._stored
            if entry.source != own and self._is_of_step(entry, feed) and places & {*entry.appends}
        ]
        return sources if sources and (not target.own_keeper or exists(target.location, target.options.storage)) else []

    def remove_unfinished(self) -> None:
        """Remove the unfinished loads of which this run has seen to every batch."""
        for load in {entry.load for entry in self._batches if entry.load}:
            wanted = {
                f"{entry.batch['key']} {place}"
                for entry in self._batches
                if entry.load is load
                for place in ["", *entry.appends]
            }
            if wanted <= load.used and self._carried.may_move:
                (load.folder / "journal").unlink(missing_ok=True)
                shutil.rmtree(load.folder, ignore_errors=True)

    def _is_ours(self, config: str) -> bool:
        """Return whether a config is this one, or is gone and so may have been renamed."""
        is_gone = not config.startswith("<") and not (self._run.config.folder / config).exists()
        return config == self._run.config.key or (is_gone and not os.environ.get("PIPECFG_HOME"))

    @cached_property
    def _stored(self) -> list[_Entry]:
        """The marks, the latest last."""
        query = "select config, job, source, targets, appends, state, seen, moved from marks order by moved"
        try:
            return [
                _Entry(job, source, json.loads(targets), json.loads(appends), json.loads(state), seen, moved)
                for config, job, source, targets, appends, state, seen, moved in select(self._home, "marks", query)
                if self._is_ours(config)
            ]
        except ValueError:
            raise DataError(f"a mark in {self._home / 'marks.db'} cannot be read, so nothing is loaded") from None

    @cached_property
    def _batches(self) -> list[_Entry]:
        """The batches of the unfinished loads, the latest last."""
        entries = []
        for path in sorted(self._home.glob("unfinished/[!.]*/journal")):
            lines, header = list[bytes](), Record()
            with suppress(OSError, ValueError):  # it is another user's, or its run never began
                lines = path.read_bytes().split(b"\n")[:-1]  # a crash may have cut the last one short
                header = json.loads(lines[0]) if lines else {}
            if not (header.get("loads") and self._is_ours(header["config"])):
                continue
            try:
                load = _Unfinished(path.parent, header["token"], list(map(json.loads, lines[1:])))
                for record in (record for record in load.records if record["kind"] == "batch"):
                    seen = record["seen"] and (path.parent / record["seen"]).read_bytes()
                    entries.append(_Entry(**record["mark"], seen=seen, load=load, batch=record))
            except (OSError, ValueError, KeyError):
                raise DataError(f"the unfinished load in {path.parent} cannot be read, so nothing is loaded") from None
        return entries

    def _entries_for(self, feed: Feed, target: Target, items: Items) -> tuple[_Entry | None, _Entry | None]:
        """Return the stored mark that covers a target, and the batch that was to move it."""
        if not (self._stored or self._batches):
            return None, None
        name, goes_on = self._name(feed), feed.settings.new_source == "continue"
        # What writes nowhere went by the mark of the writes beside it.
        places = own = self._places(feed, target.step, items)
        for other in () if own else self._routes.targets_of(feed.source):
            places = places | self._places(feed, other, feed.job_items)

        def covers(entry: _Entry) -> bool:
            is_source = self._is_of_step(entry, feed) and (entry.source == name or goes_on)
            return is_source and bool(places & {*entry.targets} or not (own or entry.targets))

        stored, batch = (next(filter(covers, found[::-1]), None) for found in (self._stored, self._batches))
        if batch and batch.load:
            batch.load.used |= {f"{batch.batch['key']} {place}" for place in ["", *own]}
        if batch and stored:  # the mark may have moved since
            is_past = position_of(batch.progress) == position_of(stored.progress)
            batch = None if is_past or is_older(batch.progress, stored.progress) else batch
        return stored, batch

    def _is_of_step(self, entry: _Entry, feed: Feed) -> bool:
        ordinal, item = self._endings(feed)
        if entry.job != feed.source.spec.job and entry.job in self._routes.pipeline.jobs:
            return False
        if entry.source == self._name(feed):
            return True
        is_of_item = not item or " for " not in entry.source or entry.source.endswith(item)
        return is_of_item and "".join(re.findall(r"( #\d+)(?: for .*)?$", entry.source)) == ordinal

    def _masked(self, text: str) -> str:
        return self._run.environment.secrets.mask_parts(masked_in_version_1(text))

    def _name(self, feed: Feed) -> str:
        """Return the name by which version 1 knew a source."""
        name = ", ".join(map(place_of, self._identities.locations(feed.source, feed.items))) or feed.source.spec.name
        name += f" with {', '.join(values)}" if (values := list(self._named_settings(feed))) else ""
        return self._masked(name + "".join(self._endings(feed)))

    def _endings(self, feed: Feed) -> tuple[str, str]:
        ordinal = [step for step in self._routes.job_of(feed.source).steps if step.is_incremental].index(feed.source)
        item = f" for {as_text(feed.call.names['item'])}" if "item" in feed.call.names else ""
        return f" #{ordinal + 1}" if ordinal else "", item

    def _named_settings(self, feed: Feed) -> Iterator[str]:
        """Yield the settings in a source's name: those of a query, `params` or a function, but no credential."""
        assert feed.source.binding
        arguments, locations = feed.source.binding.arguments, feed.source.strategy.locations
        wanted = {"params", *(access.query for access in locations.values())} if locations else arguments.keys()
        scope = self._identities.scope(())
        for template in placeholders(_without_credentials({key: arguments[key] for key in arguments if key in wanted})):
            for expression in template.expressions if isinstance(template, Template) else ():
                with suppress(UsageError, UnknownUntilRun):
                    text = as_text(expression(scope))
                    if self._masked(text) == text and not is_credential(expression.text):
                        yield text if len(text) <= 60 and "://" not in text else digest(text)

    def _places(self, feed: Feed, target: BoundStep | None, items: Items) -> set[str]:
        """Return the names under which version 1 listed what a target, or its staging tables, are written to."""
        places = set()
        for step in [*steps_of(target), *self._routes.staging[target]] if target else ():
            has_item = step.spec.job == feed.source.spec.job and "foreach" not in step.options
            locations = self._identities.locations(step, feed.items if has_item else ())
            places |= {self._masked(place_of(location)) for location in locations if location.writes}
        return places

    def _has_acted(self, load: _Unfinished) -> bool:
        """Return whether a load took effect. Otherwise version 1 too would have fetched its batches anew."""
        latest = {record["key"]: record for record in load.records if "effect" in record}
        return any(record["kind"] != "failed" and "fetched" not in record for record in latest.values())

    @cached_property
    def _step_names(self) -> dict[BoundStep, str]:
        definitions = Definitions(self._routes.pipeline, {}, "", "", CodeDigests(1, {}))
        return {step: definitions.of(step).name for job in self._routes.pipeline.jobs.values() for step in job.steps}

    def _has_had(self, batch: _Entry, feed: Feed, target: Target, items: Items) -> bool | None:
        """Return whether an unfinished load has given its batch to a target; None if that cannot be told."""
        load, step = batch.load, target.step
        if not (load and step and self._has_acted(load)):
            return False
        records = [record for inner in steps_of(step) for record in self._records(batch, feed, inner, target, items)]
        is_over = any(record["kind"] == "job" and record["job"] == step.spec.job for record in load.records)
        if step in self._routes.wholes or self._routes.end_of(step):
            is_begun = any(record["kind"] != "failed" and "effect" in record for record in records)
            return True if is_over and records else None if is_begun and target.uses.appends else False
        if not records or records[-1]["kind"] != "begun":
            return records[-1]["kind"] == "done" if records else is_over and not step.strategy.writes
        if not step.strategy.traits.declared or step.strategy.is_repeatable(step.arguments):
            return False
        proof, token = records[-1].get("proof"), f"{load.token}-{digest(records[-1]['key'])}"
        if not (proof and target.location and target.location.known):
            return None
        return _was_committed(target.location, target.options.storage, token, proof)

    def _records(self, batch: _Entry, feed: Feed, step: BoundStep, target: Target, items: Items) -> Iterator[Record]:
        """Yield what a load has recorded of a step's call. A step that has been renamed is known by its target."""
        assert batch.load
        item = digest(repr([batch.load.token, plain(items[-1].value)])) if items else None
        effect = target.location and digest(repr([place_of(target.location)]))
        in_job = self._routes.pipeline.follows_flow + len(feed.job_items) if step.spec.job == batch.job else 0
        for record in (record for record in batch.load.records if record["kind"] in ("begun", "failed", "done")):
            name, path = _split_key(record["key"])
            is_renamed = effect and record.get("effect") == effect and name not in self._step_names.values()
            is_of_item = item is None or record.get("item") in (None, item)
            is_of_batch = path[:in_job] == _split_key(batch.batch["key"])[1][:in_job]
            if (name == self._step_names[step] or is_renamed) and is_of_item and is_of_batch:
                yield record


def _split_key(key: str) -> tuple[str, list[str]]:
    """Return the name of a call's step, and the call's place in each loop."""
    found = re.fullmatch(r"(?s)(.*#\d+)\[(.*)\]", key)
    return (found[1], found[2].split(", ")) if found else (key, [])


def _without_credentials(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {name: _without_credentials(item) for name, item in value.items() if not is_credential(name)}


def _was_committed(location: Location, storage: Any, token: str, proof: str) -> bool | None:
    """Return whether the append that a killed run had begun took place; None if that cannot be told."""
    if location.kind == "database":
        from pipecfg.databases.commit_tokens import Destination

        return Destination(location.text, location.folder, location.table).was_committed(token, proof)
    if not proof.startswith("{"):
        from pipecfg.formats.parquet.delta import Place

        table = Place(location, storage).open()
        return table is not None and table.transaction_version(proof) is not None
    heads = json.loads(proof)
    if part := heads.get("part"):
        return exists(Location(f"{location.text.rstrip('/')}/{part}", location.folder), storage)
    if not exists(location, storage):
        return False if heads["old"] is None else None
    from pipecfg.formats.archives import unpack

    if location.is_local:
        file: File = DiskFile(str(location), location.path, keep_open=False)
    else:
        [file] = RemotePath(location.text, storage).download()
    if file.size and Path(str(location)).suffix.lower() in COMPRESSIONS:
        [file] = unpack(file)
    if _starts_with(file, *heads["new"]):
        return True
    return False if heads["old"] is None or _starts_with(file, *heads["old"]) else None


def _starts_with(file: File, size: int, expected: str) -> bool:
    found = xxh3_128()
    for chunk in file.chunks(8 << 20):
        found.update(chunk[:size])
        if (size := size - len(chunk)) <= 0:
            break
    return size <= 0 and found.hexdigest() == expected
