"""The targets of a rehearsal: what each one holds before and after, and by which columns its rows may be paired."""

import filecmp
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from pipecfg.errors import DataError, NotFound, UsageError
from pipecfg.formats.listing import hold_files, list_location
from pipecfg.formats.options import ReadOptions
from pipecfg.formats.read import open_files
from pipecfg.formats.registry import COMPRESSIONS, CSV, EXCEL, JSON, JSON_LINES, Format, format_by_suffix, format_of
from pipecfg.preview.copies import database_file
from pipecfg.preview.excerpts import Rows, height_of
from pipecfg.preview.rehearsal import Place, Rehearsal, Write, place_of
from pipecfg.protocols import loaded_class
from pipecfg.state.marks.targets import exists
from pipecfg.storage.locations import Location
from pipecfg.tables.plan import Scan
from pipecfg.tables.source_sink import Source
from pipecfg.tables.table import LazyTable
from pipecfg.write.change import effect_of
from pipecfg.write.history import VALID_FROM

MAX_HELD_CELLS = 100_000_000  # of a table, unless it is text, whose types only reading it all can tell
Tables = dict[str | None, Rows]  # by sheet; None for a target that has no sheets
Key = tuple[str, ...]
_DRAWN_ANEW = re.compile(rb"<dc:date>[^<]*|/CreationDate \([^)]*|(?<=[a-z_])[0-9a-f]{10}\b")  # a chart's date and ids
_AS_WRITTEN: dict[str, Any] = {"header": True, "header_rows": 1, "footer": 0, "odd_rows": "keep"}


@dataclass
class Target:
    location: Location
    writes: list[Write] = field(default_factory=list)

    @property
    def label(self) -> str:
        return str(self.location)

    @property
    def is_table(self) -> bool:
        """Whether it holds rows, unlike a chart or a file that is saved as it is."""
        return self.location.kind == "database" or any(write.step.step == "write" for write in self.writes)

    @property
    def is_text_file(self) -> bool:
        """Whether equal rows would give it equal bytes."""
        is_plain = self.location.is_local and self.location.path.suffix.lower() not in COMPRESSIONS
        return is_plain and self.is_table and self._format in (CSV, JSON, JSON_LINES) and self.location.path.is_file()

    @property
    def _arguments(self) -> Mapping[str, Any]:
        return self.writes[-1].arguments

    def keys(self) -> list[Key]:
        """Return what may identify a row: the key of a write, or else the nearest `unique` or `by` before it."""
        found: list[Key] = []
        for write in self.writes:
            if key := _names(write.arguments.get("key")):
                found.append((*key, VALID_FROM) if effect_of(write.arguments).keeps_versions else key)
        for write in {write.step.bound: write for write in self.writes}.values():
            found += keys_before(list(write.step.run.steps()), write.step.bound)
        return found

    def _place(self, state: Rehearsal | None) -> Location:
        return state.copies.moved(self.location) if state and state.copies.overlap(self.location) else self.location

    def has_same_bytes(self, before: Rehearsal | None, after: Rehearsal) -> bool:
        old, new = self._place(before), self._place(after)
        is_file = all(place.is_local and place.path.is_file() for place in (old, new))
        if is_file and self.writes[-1].step.step == "plot":
            return _DRAWN_ANEW.sub(b"", old.path.read_bytes()) == _DRAWN_ANEW.sub(b"", new.path.read_bytes())
        return is_file and filecmp.cmp(old, new, shallow=False)

    def exists(self, state: Rehearsal | None) -> bool:
        """Return whether it is there after a rehearsal, or without one whether it is now."""
        if state and (table := state.table_at(self.location)):
            return table.columns is not None
        return exists(self._place(state), self._arguments.get("storage"))

    def read(self, state: Rehearsal | None) -> Tables:
        """Return its rows as a `read` would give them after a rehearsal, or now. Raise if they cannot be read."""
        if state and (table := state.table_at(self.location)):
            return {} if table.columns is None else {None: table.rows}
        if not self.exists(state):
            return {}
        place = self._place(state)
        if place.kind == "database":
            from pipecfg.databases.read import read_database

            return {None: _rows(read_database(place.text, place.folder, place.table, None))}
        if place.is_local and place.path.is_file() and place.path.stat().st_size < 2:
            return {None: pl.DataFrame()}
        if self._format is EXCEL:
            return {name: self._read_sheet(place, name) for name in self._sheets(place)}
        given = {name: self._arguments.get(name) for name in ("separator", "encoding", "decimal")}
        with suppress(NotFound):  # a folder that has only marks
            return {None: self._read_file(place, {"skip": 0, **_AS_WRITTEN, **given} if self._format is CSV else {})}
        return {}

    @property
    def _format(self) -> Format | None:
        named = self._arguments.get("format")
        return format_of(self.label, named) if named else format_by_suffix(self.label)

    def _read_file(self, place: Location, layout: Mapping[str, Any], **always: Any) -> Rows:
        """Read it as it is written, so that no row is taken for a total. An old file may be laid out in another way."""
        options = ReadOptions(storage=None if place.is_local else self._arguments.get("storage"), **always)
        text = place.local_text if place.is_local else place.text
        with suppress(DataError, UsageError):
            return _rows(
                open_files(text, place.folder, replace(options, format=self._arguments.get("format"), **layout))
            )
        return _rows(open_files(text, place.folder, options))

    def _sheets(self, place: Location) -> list[str]:
        from pipecfg.formats.excel.reader import open_workbook

        options = ReadOptions(format=EXCEL.name, storage=self._arguments.get("storage"))
        listing = list_location(place.local_text if place.is_local else place.text, place.folder, options, tuple)
        if (book := open_workbook((listing.files or hold_files(listing.local))[0])) is None:
            raise DataError(f"{self.label} is no workbook")
        named = {str(write.arguments.get("sheet") or "").casefold() for write in self.writes}
        return [name for name in book.names if "" in named or name.casefold() in named]

    def _read_sheet(self, place: Location, name: str) -> Rows:
        specs = [write.arguments for write in self.writes]
        specs += [sheet for spec in specs for sheet in (spec.get("sheets") or {}).values() if isinstance(sheet, dict)]
        is_report = any(spec.get(word) for spec in specs for word in ("title", "totals", "subtotals"))
        return self._read_file(place, {} if is_report else {"footer": 0, "odd_rows": "keep"}, sheet=(name,))


def _rows(source: Source) -> Rows:
    height = source.stated_height()
    if source.is_fetched or isinstance(source, loaded_class("pipecfg.formats.parquet.delta", "DeltaSource")):
        height = height_of(source)
    is_large = (height or 0) * len(source.columns) > MAX_HELD_CELLS
    return source if is_large else LazyTable(lambda: Scan(source)).collect()


def targets_of(rehearsal: Rehearsal) -> dict[Place, Target]:
    """Return each file, folder and table that has been written to, in the order of the first writes."""
    targets: dict[Place, Target] = {}
    for write in rehearsal.writes:
        for location in _written(write, rehearsal):
            targets.setdefault(place_of(location), Target(location)).writes.append(write)
    return targets


def _written(write: Write, rehearsal: Rehearsal) -> Iterator[Location]:
    target = write.target
    if target.kind == "database" and not database_file(target):
        yield target
    elif "split_by" in write.arguments or (write.step.step == "save" and rehearsal.copies.moved(target).path.is_dir()):
        yield from rehearsal.copies.files_at(target)
    else:
        yield target


def keys_before(steps: list[Any], last: Any) -> list[Key]:
    """Return each `unique` of a check and `by` of an aggregate that a step's rows stem from, the nearest first."""
    found, wanted, renames = list[Key](), {last.spec.job}, list[dict[str, Any]]()
    for step in reversed(steps[: steps.index(last) + 1]):
        if step.spec.job not in wanted and step.options.get("store") not in wanted:
            continue
        wanted |= {step.spec.job, *step.results}
        verb = step.strategy.name if step.strategy.traits.declared else ""
        if verb == "rename":
            renames.insert(0, {old.casefold(): new for old, new in step.arguments.items() if isinstance(new, str)})
        elif verb == "aggregate" or (verb == "check" and "unique" in step.arguments):
            key = _names(step.arguments.get("by" if verb == "aggregate" else "unique"))
            for names in renames:
                key = tuple(names.get(name.casefold(), name) for name in key)
            found.append(key)
    return found


def _names(value: object) -> Key:
    if isinstance(value, str):
        return tuple(name.strip() for name in value.split(","))
    if isinstance(value, list):
        return tuple(name for item in value for name in (item if isinstance(item, dict) else [str(item)]))
    return tuple(value) if isinstance(value, dict) else ()
