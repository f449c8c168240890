"""The stand-ins of `trace` and `diff`: each write is made on a copy of its target, and later reads get that copy."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, Any, cast

from pipecfg.bind.signature import Strategy
from pipecfg.bind.values import as_table
from pipecfg.preview.copies import Copies, database_file
from pipecfg.preview.stand_ins import Arguments, StandIn, StandIns, locations_in
from pipecfg.protocols import StrategyContext, Table
from pipecfg.run.events import Event
from pipecfg.run.state import RunningStep
from pipecfg.run.to_json import to_json
from pipecfg.security.confinement import guard
from pipecfg.storage.locations import Location
from pipecfg.strategies import STANDARD
from pipecfg.tables.plan import Scan
from pipecfg.tables.table import LazyTable

if TYPE_CHECKING:
    from pipecfg.databases.resource import DatabaseResource
    from pipecfg.preview.server_tables import ServerTable

Place = tuple[str, str]  # a target's identity, and its table's name in lower case


def place_of(location: Location) -> Place:
    return location.identity, (location.table or "").casefold()


@dataclass(frozen=True)
class Write:
    """A step's write to one target. For a step that writes a file for each value, the target is a glob."""

    target: Location
    arguments: Arguments
    step: RunningStep = field(repr=False)


@dataclass(frozen=True)
class LeftOut:
    """An effect that was neither made nor foreseen."""

    job: str
    step: str
    line: int | None
    what: str
    times: int = 1

    def __str__(self) -> str:
        place = f"line {self.line}" if self.line else f"job '{self.job}'"
        return f"{self.step} at {place}{f' ({self.times:,} times)' * (self.times > 1)}: {self.what}."


class Rehearsal(StandIns):
    """The stand-ins for one run. Unless `makes_all` is set, a write that no step reads back is passed over."""

    reads_no_rows = True  # as a listener

    def __init__(self, scratch: Path, *, makes_all: bool, replies: dict[str, Any] | None = None) -> None:
        """`replies` holds what has been fetched, so that the run of another version gets the same."""
        self._scratch, self._makes_all, self._replies = scratch, makes_all, replies
        self.copies, self.writes = Copies(scratch), list[Write]()
        self.functions: dict[str, None] = {}  # the user's own that have run
        self.notes: dict[str, None] = {}
        self.calls_left_out: dict[str, str] = {}  # each step's name and line, by its arguments
        self._left_out: Counter[LeftOut] = Counter()
        self._fetched: Counter[str] = Counter()
        self._tables: dict[Place, ServerTable] = {}
        self._inserted: dict[Place, Location] = {}  # where a model's new rows wait for their server's table
        self._resources: dict[tuple[str, ...], DatabaseResource] = {}
        self._servers: dict[str, int] = {}
        self._lock = RLock()

    @property
    def left_out(self) -> list[LeftOut]:
        return [replace(effect, times=times) for effect, times in self._left_out.items()]

    def substitute(self, real: Strategy, is_resource: bool) -> Strategy:
        if _is_standard(real) and real.name in ("now", "emit"):
            return StandIn.of(real, self._fetch if real.name == "now" else self._leave_out)
        return super().substitute(real, is_resource)

    def before_step(self, event: Event) -> None:
        if event.strategy and not event.strategy.traits.declared:
            self.functions[event.step] = None

    def after_step(self, event: Event) -> None:
        if "incremental" in event.spec.options and isinstance(event.raw, Table) and event.raw.known_rows == 0:
            self.notes[f"The load in job '{event.spec.job}' has no new rows."] = None

    def table_at(self, location: Location) -> "ServerTable | None":
        """Return a server's table, if it has been written to."""
        with self._lock:
            table = self._tables.get(place_of(location))
            if table and (inserted := self._inserted.pop(place_of(location), None)):
                from pipecfg.preview.models import move_rows

                move_rows(inserted, table)
            return table

    def _open_database(self, real: Strategy, input: Any, arguments: Arguments, context: StrategyContext) -> Any:
        from pipecfg.preview.models import ResourceStandIn

        unchanging = copy(context)
        unchanging.checking = True
        resource = real.call(input, arguments, unchanging)
        return resource if context.checking else ResourceStandIn(resource, context.folder, self._on_copy)

    def _on_copy(self, database: Location, resource: "DatabaseResource") -> "DatabaseResource":
        """Return the resource for the copy of its database, with its models' tables. A server's copy is empty."""
        from pipecfg.databases.resource import DatabaseResource

        with self._lock:
            if (key := (database.identity, *resource.models)) not in self._resources:
                guard().scratch(self._scratch)
                if database_file(database):
                    self.copies.for_writing(database)
                place = self.copies.moved(database) if database_file(database) else self._empty_for(database)
                self._resources[key] = DatabaseResource(place.text, place.folder, resource.models)
                self._resources[key].create_tables()
            return self._resources[key]

    def _empty_for(self, server: Location, kind: str = "sqlite") -> Location:
        """Return a database file that stands for a server, so that no step is handed the means to change that."""
        with self._lock:
            number = self._servers.setdefault(server.identity, len(self._servers))
        return replace(server, text=f"{kind}:///server_{number}.{kind}", folder=self._scratch)

    def _act(self, real: Strategy, input: Any, arguments: Arguments, context: StrategyContext) -> Any:
        if context.checking:
            return real.call(input, arguments, context)
        step, targets = cast(RunningStep, context), [place for place in locations_in(arguments) if place.writes]
        step.mark_moves = ()
        if real.is_source and real.is_repeatable(arguments):
            return self._fetch(real, input, arguments, step)
        can_move = _is_standard(real) or (real.traits.lazy and all(target.kind == "path" for target in targets))
        if not (targets and can_move) or real.name == "execute" or any(map(_is_device, targets)):
            return self._leave_out(real, input, arguments, step)
        if "split_by" in arguments:
            written = [replace(target, text=re.sub(r"\{[^{}]*\}", "*", target.text)) for target in targets]
        else:
            written = targets
        if real.traits.passes_on and not (self._makes_all or _is_read_back(written, step)):
            return input
        guard().scratch(self._scratch)
        self.writes += [Write(target, arguments, step) for target in written if target.kind == "path" or target.table]
        for target in written:
            if target.kind == "path" or database_file(target):
                self.copies.for_writing(target, arguments.get("storage"), real.name if _is_standard(real) else "")
        return self._write(real, input, arguments, step, targets)

    def _write(
        self, real: Strategy, input: Any, arguments: Arguments, step: RunningStep, targets: Sequence[Location]
    ) -> Any:
        moved = dict(arguments)
        for source in (place for place in locations_in(arguments) if not place.writes and self.copies.overlap(place)):
            moved[source.argument] = self._copy_to_read(source, arguments)
        server = next((target for target in targets if target.kind == "database" and not database_file(target)), None)
        kind = "duckdb" if real.name == "replicate" else "sqlite"  # which has schemas, and most types
        for target in targets:
            place = self._empty_for(target, kind) if target is server else self.copies.moved(target)
            resource: Any = target.resource
            if resource and resource.models:
                resource = self._on_copy(target, resource)
            moved[target.argument], step.folder = replace(place, resource=resource), place.folder
        if real.name == "replicate":
            return self._replicate(real.call(input, moved, step), arguments, moved["to"], step)
        if server is None:
            return real.call(input, moved, step)
        return self._write_to_server(real, input, moved, step, server)

    def _write_to_server(
        self, real: Strategy, input: Any, arguments: Arguments, step: RunningStep, target: Location
    ) -> Any:
        from pipecfg.preview.server_tables import ServerTableSink
        from pipecfg.write.database_sink import DatabaseSink

        if "model" in arguments:
            from pipecfg.preview.models import continue_ids

            with self._lock:
                if place_of(target) not in self._inserted:
                    continue_ids(arguments[target.argument], self._server_table(target))
                    self._inserted[place_of(target)] = arguments[target.argument]
        output = real.call(input, arguments, step)
        for action in step.run.pending.actions:
            if action.origin is step and isinstance(sink := action.sink, DatabaseSink):
                action.sink = ServerTableSink(self._server_table(target), sink.options, sink.rows)
        return output

    def _replicate(self, output: LazyTable, arguments: Arguments, copy: Location, step: RunningStep) -> Any:
        """Note each table that was copied. A server's went to an empty database, and now replace those in memory."""
        from pipecfg.preview.server_tables import primary_key

        counts, schema = output.to("records"), arguments.get("schema")
        for row in counts:
            table = f"{schema}.{row['table'].split('.', 1)[-1]}" if schema else row["table"]
            target, key = replace(arguments["to"], table=table), primary_key(replace(copy, table=table))
            self.writes.append(Write(target, {"key": key}, step))
            if not database_file(target):
                row |= self._server_table(target).become(replace(copy, table=table), key)
        if any(table.location.overlaps(arguments["from"]) for table in self._tables.values()):
            step.note("its source is taken as the server has it, without what earlier steps would write there")
        return as_table(counts) if counts else output

    def _server_table(self, target: Location) -> "ServerTable":
        from pipecfg.preview.server_tables import ServerTable

        with self._lock:
            return self.table_at(target) or self._tables.setdefault(place_of(target), ServerTable(target))

    def _fetch(self, real: Strategy, input: Any, arguments: Arguments, step: Any) -> Any:
        if self._replies is None:
            return real.call(input, arguments, step)
        from pipecfg.bind.values import from_user
        from pipecfg.run.steps import awaited

        self._fetched[asked := _call_text(real, arguments)] += 1  # a run that polls gets a new reply each time
        if (key := f"{self._fetched[asked]} {asked}") not in self._replies:
            self._replies[key] = from_user(awaited(real.call(input, arguments, step), step.call))
        return self._replies[key]

    def _leave_out(self, real: Strategy, input: Any, arguments: Arguments, step: Any) -> Any:
        places = ", ".join(
            place.database if place.kind == "database" else str(place) for place in locations_in(arguments)
        )
        if real.name == "request":
            what = f"{str(arguments.get('method') or 'POST').upper()} {places} was not made"
        elif real.name == "emit":
            what = f"the event '{arguments['name']}' was not raised"
        elif real.name == "execute":
            what = f"its statements were not run, so what they would change in {places} cannot be foreseen"
        else:
            what = f"it was not run, so what it would do{f' to {places}' * bool(places)} cannot be foreseen"
        if not real.traits.passes_on and _has_next(step):
            what += "; the next step got this one's input in place of its output"
        spec = step.spec
        if _is_standard(real):  # whose arguments are plain values
            self.calls_left_out[_call_text(real, arguments)] = f"{spec.name} at line {spec.line}"
        self._left_out[LeftOut(spec.job, spec.name, spec.line, step.mask(what))] += 1
        return input if real.input else step.call.previous

    def _read(self, real: Strategy, input: Any, arguments: Arguments, context: StrategyContext) -> Any:
        moved, step = dict(arguments), cast(RunningStep, context)
        for source in () if context.checking else locations_in(arguments):
            if source.kind == "database" and not database_file(source):
                if (rows := self._from_server(source, arguments)) is not None:
                    return rows
                continue
            if getattr(source.resource, "models", None):  # whose tables a run would have made by now
                self._on_copy(source, cast(Any, source.resource))
            if self.copies.overlap(source):
                moved[source.argument] = self._copy_to_read(source, arguments)
                later = {place for path in step.later_outputs() for place in (path, str(self.copies.path_of(path)))}
                step.later_outputs = later.copy  # type: ignore[method-assign]
        return real.call(input, moved, context)

    def _copy_to_read(self, source: Location, arguments: Arguments) -> Location:
        if source.kind == "path":
            self.copies.for_reading(source, arguments.get("storage"))
        copy = self.copies.moved(source)
        if source.query and copy.text.startswith("duckdb") and not guard().confines:  # a query may name files
            return replace(source, text=f"duckdb:///{copy.identity}")
        return copy

    def _from_server(self, source: Location, arguments: Arguments) -> Any:
        """Return the rows of a table or a query, or None if the server has them as they would be."""
        if source.table is not None and (table := self.table_at(source)) and table.columns:
            return as_table(table.rows)
        places = [table.location for table in list(self._tables.values()) if table.location.identity == source.identity]
        if not (tables := [table for place in places if (table := self.table_at(place)) and table.columns]):
            return None
        from pipecfg.preview.server_queries import run_query

        rows = run_query(source, arguments.get("query"), tables)
        return None if rows is None else LazyTable(lambda: Scan(rows))


def _is_standard(strategy: Strategy) -> bool:
    return getattr(strategy.function, "__module__", "") == STANDARD.get(strategy.name)


def _call_text(strategy: Strategy, arguments: Arguments) -> str:
    """Return a text that is the same for calls with equal arguments."""
    plain = {name: value.text if isinstance(value, Location) else value for name, value in arguments.items()}
    return to_json([strategy.name, plain])


def _is_device(target: Location) -> bool:
    return target.is_local and os.path.exists(target) and not (os.path.isfile(target) or os.path.isdir(target))


def _has_next(step: RunningStep) -> bool:
    return any(other.spec.job == step.job and other.spec.index > step.spec.index for other in step.run.steps())


def _is_read_back(targets: Sequence[Location], step: RunningStep) -> bool:
    """Return whether any step may read what is written there. That may be through a view, or by a resource."""
    places = (place for other in step.run.steps() for place in other.locations if not place.writes)
    sources = (replace(place, table=None, query=None) for place in places)
    return bool(step.run.outer_job or any(target.resource for target in targets)) or any(
        source.kind == "config" or any(map(source.overlaps, targets)) for source in sources
    )
