"""What a test calls in place of the declared strategies that read, write or have other effects."""

import re
from collections.abc import Container, Mapping
from dataclasses import replace
from datetime import datetime
from glob import glob
from inspect import Parameter
from pathlib import Path
from typing import Any

from toolz import keyfilter

from pipecfg.bind.signature import Strategy
from pipecfg.bind.values import as_table, is_tabular
from pipecfg.check.given import given_name, name_of
from pipecfg.content import Content
from pipecfg.errors import UsageError
from pipecfg.formats.options import ReadOptions
from pipecfg.plugins import strategy
from pipecfg.preview.stand_ins import Arguments, StandIns, locations_in
from pipecfg.protocols import StrategyContext, Table, UnknownUntilRun
from pipecfg.security.confinement import guard
from pipecfg.spec.model import Config, TestSpec
from pipecfg.storage.locations import Location
from pipecfg.write.change import effect_of

_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*")
_AMOUNT = r"^\D{1,6}\d[\d\s.,'’]*\D{0,6}$|^\d[\d\s.,'’]*[^\d.,]{1,6}$"  # a number with something beside it


class GivenStandIns(StandIns):
    """These touch no target, so they know only what is given and what has been written whole."""

    def __init__(self, config: Config, case: TestSpec, scratch: Path) -> None:
        self._config, self._case, self._scratch = config, case, scratch
        self.unused = case.given.keys() - {job.name for job in config.jobs}
        self.read: list[str | None] = []  # the names of what steps have read
        self._files: dict[str, dict[str | None, Any]] = {}  # what would have been written: by path, then by sheet
        # A file of which only some rows were written has no sheets there.
        self._tables: dict[Location, Any] = {}  # likewise; None if rows were only added
        self._databases: dict[str, str] = {}  # the URL that stands in for each resource's

    def _changes(self, real: Strategy) -> dict[str, Any]:
        input = real.input or Parameter("previous", Parameter.POSITIONAL_ONLY, annotation=Any)
        traits = real.traits if real.traits.check or real.is_source else real.traits._replace(passes_on=True)
        return {"input": input, "traits": traits}

    def _open_database(self, real: Strategy, input: Any, arguments: Arguments, context: StrategyContext) -> Any:
        guard().scratch(self._scratch)
        [location] = locations_in(arguments)
        url = self._databases.setdefault(location.identity, f"sqlite:///{self._scratch}/{len(self._databases)}.db")
        return real.call(input, {**arguments, location.argument: replace(location, text=url)}, context)

    def _act(self, real: Strategy, input: Any, arguments: Arguments, context: StrategyContext) -> Any:
        """Hand the input on, and remember it as what the step would have written."""
        for source in locations_in(arguments) if real.is_source else ():
            self.read.append(name_of(source))
            if name := given_name(source, self._config, self._case):
                self.unused.discard(name)
                return given_rows(self._case.given[name], records=arguments.get("records"))
        targets = [place for place in locations_in(arguments) if place.writes]
        if real.reads and real.input is None and targets and all(target.kind == "database" for target in targets):
            self._tables |= dict.fromkeys(targets)  # it copies tables, whose source need not be there
            if context.checking:
                raise UnknownUntilRun
            return None
        if context.checking or (targets and all(target.text in self._databases.values() for target in targets)):
            return real.call(input, arguments, context)  # for its faults, or into the test's own database
        if real.name == "write" and arguments.get("split_by"):
            from pipecfg.strategies.splitting import ordinary_writes

            for rows, own in ordinary_writes(input, arguments):
                self._act(real, rows, own, context)
            return input
        keeps_rows = effect_of(arguments).keeps_rows
        for target in targets:
            if target.kind != "database" and keeps_rows:
                self._files[target.identity] = {}
            elif target.kind == "database":
                replaces = "model" not in arguments and not keeps_rows
                self._tables[target] = input if replaces else None
            else:
                sheet = arguments.get("sheet")
                kept = self._files.get(target.identity, {}) if sheet else {}
                sheets = (arguments.get("sheets") or {}).items()
                tables = {name: own["table"] if isinstance(own, dict) else own for name, own in sheets}
                self._files[target.identity] = tables or kept | {sheet: input}
        return input

    def _read(self, real: Strategy, input: Any, arguments: Arguments, context: StrategyContext) -> Any:
        if len(sources := locations_in(arguments)) != 1:
            return real.call(input, arguments, context)
        [source] = sources
        self.read.append(name_of(source))
        if name := given_name(source, self._config, self._case):
            self.unused.discard(name)
            options = keyfilter(("types", "source", "decimal").__contains__, arguments)
            return given_rows(self._case.given[name], name, is_file=source.kind == "path", **options)
        if source.kind == "database":
            rows = self._written_table(source)
            return real.call(input, arguments, context) if rows is None else rows
        where = source.identity
        if not (written := [path for path in self._files if source.overlaps(Location(path, source.folder))]):
            return real.call(input, arguments, context)
        matches = [where] if where in written else glob(f"{where}/*" if Path(where).is_dir() else where, recursive=True)
        parts = []
        for path in sorted({*written, *matches}):
            if path in self._files:
                parts += self._written_file(real, path, source, arguments)
            else:
                parts.append(real.call(input, {**arguments, source.argument: replace(source, text=path)}, context))
        from pipecfg.strategies.combine import union

        return parts[0] if len(parts) == 1 else union(None, parts)

    def _written_file(self, real: Strategy, path: str, source: Location, arguments: Arguments) -> list[Any]:
        """Return what a step would get of a file that an earlier one would have written: a table for each sheet."""
        sheets, sheet = self._files[path], arguments.get("sheet")
        if not sheets:
            raise UsageError(f"a test changes no file, so this would miss some rows: give {source}, or the job")
        first = next(iter(sheets.values()))
        if source.identity.startswith(f"{path}/") or real.traits.lazy != is_tabular(first):
            raise UsageError(
                f"a test writes no file, so it cannot tell what this would read: give {source}, or the job"
            )
        if isinstance(first, str | bytes):
            return [Content(Path(path).name, first)]
        if sheet not in (None, "*", *sheets):
            raise UsageError(f"a test writes no workbook, so give the rows of {Path(path).name}, or this job's result")
        chosen = list(sheets) if sheet == "*" else [sheet or next(iter(sheets))]
        types, column = arguments.get("types"), arguments.get("source")
        return [given_rows(sheets[name], name if sheet == "*" else Path(path).name, types, column) for name in chosen]

    def _written_table(self, source: Location) -> Any:
        """Return the rows that were written to the table, or None if it is as it was."""
        changed = [rows for target, rows in self._tables.items() if target.overlaps(replace(source, query=None))]
        if changed and (not source.table or changed[-1] is None):
            message = "a test changes no database, so this would miss what was written: give its table or its job"
            raise UsageError(message)
        return changed[-1] if changed else None


@strategy(lazy=True, rejects=True)
def given_rows(
    rows: Any,
    name: Any = None,
    types: Any = None,
    source: Any = None,
    records: Any = None,
    decimal: Any = None,
    is_file: bool = False,
) -> Any:
    """Return rows as `read` or `request` would with these options. A job or a reply may be any other value."""
    for key in records.split(".") if isinstance(rows, Mapping) and records not in (None, ".") else ():
        if not isinstance(rows, Mapping) or key not in rows:
            raise UsageError(f"the reply that is given has no '{records}'")
        rows = rows[key]
    if not is_tabular(rows):
        return rows
    table = as_table(_with_timestamps(rows) if isinstance(rows, list) else rows)
    if source and source not in table.type_names():
        table = as_table([row | {source: Path(name).name} for row in table])
    if is_file and isinstance(rows, list):
        table = _with_amounts(table, types or {}, decimal)
    if present := keyfilter(table.type_names().__contains__, types or {}):
        from pipecfg.strategies.columns import cast

        return cast(table, **present)  # type: ignore[arg-type]
    return table


def _with_amounts(table: Table, declared: Container[str], decimal: str | None) -> Table:
    """Have given text such as `$1,200.50` or `12%` count by its value, as it would in a file."""
    from pipecfg.column import TEXT, reading_of, saved_readings
    from pipecfg.formats.read import open_in_memory
    from pipecfg.tables.table import to_table

    frame, amounts = to_table(table).collect(), {}
    options = ReadOptions(separator=",", skip=0, header=True, footer=0, decimal=decimal)
    for cells in frame:
        if cells.dtype == TEXT and cells.name not in declared and cells.str.contains(_AMOUNT).any():
            text = cells.drop_nulls().to_frame("cell").write_csv()
            dtype = open_in_memory("given.csv", text.encode(), options).columns["cell"]
            if (reading := reading_of(dtype)) and reading.unit:
                amounts[cells.name] = dtype
    return to_table(frame, saved_readings(amounts)) if amounts else table


def _with_timestamps(rows: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
    """A config has no timestamps, so a column of their ISO texts is one, as it would be in a file."""
    for name in {name for row in rows for name in row}:
        values = [row[name] for row in rows if row.get(name) is not None]
        if all(isinstance(value, str) and _TIMESTAMP.fullmatch(value) for value in values):
            try:
                rows = [row | {name: datetime.fromisoformat(row[name])} if row.get(name) else row for row in rows]
            except ValueError:
                continue
    return rows
