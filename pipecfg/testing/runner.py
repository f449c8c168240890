"""Runs a config's `tests`: the same pipeline, with stand-ins for what is given and for what reaches outside."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from glob import glob
from inspect import Parameter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from toolz import keyfilter

from pipecfg.bind.signature import Strategy, strategy_of
from pipecfg.bind.values import as_table, is_tabular
from pipecfg.check.dependencies import overlap
from pipecfg.check.flow import Routes
from pipecfg.check.test_cases import given_faults, given_for, located, places_read, unmatched
from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError, StepError, UsageError
from pipecfg.protocols import StepContext, traits
from pipecfg.security.confinement import guard
from pipecfg.spec.flow import SUCCESS, Flow
from pipecfg.spec.model import Config, JobSpec, StepSpec, TestSpec
from pipecfg.strategies import STANDARD
from pipecfg.testing.differences import differences

HARMLESS = {"log", "show", "now", "stop", "fail", "emit"}
_GIVEN = "given rows"
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*")

Arguments = Mapping[str, Any]


def has_effects(strategy: Strategy) -> bool:
    """A standard strategy is taken to have them unless it is known not to, so a new one is safe by default."""
    harmless = strategy.traits.plans or strategy.traits.reads or strategy.name in HARMLESS
    return bool(strategy.traits.writes) or (strategy.standard and not harmless)


def trials(file: Path) -> list["Trial"]:
    pc = PipelineContext(file)
    of_flow = Routes(pc.config.flow).faults(pc.config) if pc.config.flow else ()
    if faults := [*pc.config.faults, *of_flow, *given_faults(pc.config, pc.strategies())]:
        raise ConfigError(faults)
    if not pc.config.tests:
        raise ConfigError([pc.config.document.fault(None, "there is nothing to test: the config has no 'tests'")])
    return [Trial(pc.config, case) for case in pc.config.tests]


@dataclass(frozen=True)
class _StandIn(Strategy):
    """Takes the same arguments as the strategy, and does something else with them."""

    instead: Callable[[Strategy, Any, Arguments, StepContext], Any] = field(kw_only=True)
    real: Strategy = field(kw_only=True)

    def call(self, input: object, arguments: Arguments, context: StepContext) -> Any:
        return self.instead(self.real, input, arguments, context)


class _Given(Strategy):
    standard = True  # so it gets values as the config has them


class Trial:
    """One test, in a context of its own."""

    def __init__(self, config: Config, case: TestSpec) -> None:
        self.config, self.case = config, case
        self.pc = PipelineContext(config, environment=case.environment, cache=None)
        self._unused = case.given.keys() - {job.name for job in config.jobs}
        self._places: list[str] = []
        self._files: dict[str, dict[str | None, Any]] = {}  # what would have been written: by path, then by sheet
        self._tables: dict[tuple[str, str], Any] = {}  # by database and table; None if rows were only added
        self._databases: dict[tuple[str, Path], str] = {}  # the URL that stands in for each resource's

    def run(self) -> list[str]:
        """How the result differs from the expected one. Raises `ConfigError` if the test cannot be run."""
        with self.prepared() as pc:
            return self._run(pc)

    @contextmanager
    def prepared(self) -> Iterator[PipelineContext]:
        """With the stand-ins, and only the jobs that are needed."""
        with TemporaryDirectory() as self._scratch, self.pc:
            self._prepare()
            yield self.pc

    def _prepare(self) -> None:
        pc, case = self.pc, self.case
        self._replace_strategies()
        flow = self.config.flow and _up_to(case.job, self.config.flow)
        pc.config = replace(self.config, jobs=tuple(self._jobs()), flow=flow, finally_=None)
        # The others may want columns that the given rows lack.
        needed = {path.start for path in flow.paths} if flow else pc.needed_for(case.job, case.input)
        pc.config = replace(pc.config, jobs=tuple(job for job in pc.config.jobs if job.name in needed))

    def _run(self, pc: PipelineContext) -> list[str]:
        case = self.case
        try:
            results = pc.execute(case.input).raw
        except StepError as error:
            return f"{error}\n{error.frames}".rstrip().split("\n")
        if self._unused:
            raise ConfigError(unmatched(name, self.config, case, self._places) for name in self._unused)
        if case.job not in results:
            return [f"the run stopped before job '{case.job}'"]
        return differences(case.expect, results[case.job])

    def _replace_strategies(self) -> None:
        registry = self.pc.strategies()
        registry.register(_Given(**vars(strategy_of(_given, _GIVEN, input=False))))
        if self.config.resources or any(step.name == "run_pipeline" for job in self.config.jobs for step in job.steps):
            real = registry.resource_type("database")
            registry.resource_stand_ins["database"] = _StandIn(**vars(real), real=real, instead=self._empty_database)
        for real in (registry[name] for name in STANDARD):
            if has_effects(real):
                input = real.input or Parameter("previous", Parameter.POSITIONAL_ONLY, annotation=Any)
                parts: dict[str, Any] = vars(real) | {"input": input, "traits": replace(real.traits, passes_on=True)}
                registry.register(_StandIn(**parts, real=real, instead=self._hand_on))
            elif real.traits.reads:
                registry.register(_StandIn(**vars(real), real=real, instead=self._read))

    def _jobs(self) -> Iterator[JobSpec]:
        """A given job, and a read that is known to be given, lose their steps and so all that those need."""
        registry, given = self.pc.registry, self.case.given
        reads = places_read(self.config, registry, self.case)
        names = {
            id(step): name for step, place in reads if place and (name := given_for(place, self.config, self.case))
        }
        self._unused -= set(names.values())

        def served(step: StepSpec) -> StepSpec:
            if (name := names.get(id(step))) is None:
                return step
            kept = keyfilter(("types", "source").__contains__, step.arguments)
            return replace(step, name=_GIVEN, shorthand=None, arguments={"rows": given[name], "place": name, **kept})

        for job in self.config.jobs:
            if job.name not in given:
                yield replace(job, steps=tuple(map(served, job.steps)))
                continue
            writes: list[StepSpec] = []  # those at its end would write the given rows
            for step in reversed(job.steps):
                if step.name not in registry or not registry[step.name].traits.writes:
                    break
                writes.insert(0, step)
            first = StepSpec(_GIVEN, job.name, self.case.lines[job.name], None, arguments={"rows": given[job.name]})
            yield replace(job, options={}, steps=(first, *writes))

    def _empty_database(self, real: Strategy, input: Any, arguments: Arguments, context: StepContext) -> Any:
        guard().scratch(Path(self._scratch))
        fresh = f"sqlite:///{self._scratch}/{len(self._databases)}.db"
        url = self._databases.setdefault((arguments["url"], context.folder), fresh)
        return real.call(input, {**arguments, "url": url}, context)

    def _hand_on(self, real: Strategy, input: Any, arguments: Arguments, context: StepContext) -> Any:
        if context.pending.dry:
            real.call(input, arguments, context)  # for its faults; `check` calls only what merely plans
        elif getattr(arguments.get("database"), "url", None) in self._databases.values():
            real.call(input, arguments, context)
        elif path := arguments.get(real.traits.writes or ""):
            place, sheet = located(str(path), context.folder), arguments.get("sheet")
            kept = self._files.get(place, {}) if sheet else {}
            self._files[place] = arguments.get("sheets") or kept | {sheet: input}
        elif "database" in arguments and "table" in arguments:
            adds = arguments.get("mode") in ("append", "upsert")
            self._tables[arguments["database"], arguments["table"]] = None if adds else input
        return input

    def _read(self, real: Strategy, input: Any, arguments: Arguments, context: StepContext) -> Any:
        parameter = str(real.traits.reads)
        place = str(arguments.get(parameter) or arguments.get("table") or "")
        self._places.append(place)
        meant = located(place, context.folder) if arguments.get(parameter) else place  # a nested config has its folder
        if place and (name := given_for(meant, self.config, self.case)):
            self._unused.discard(name)
            return _given(self.case.given[name], place, arguments.get("types"), arguments.get("source"))
        if not arguments.get(parameter):
            rows = self._in_database(arguments.get("database"), place)
            return real.call(input, arguments, context) if rows is None else rows
        where = located(place, context.folder)
        written = [path for path in self._files if overlap(Path(path), Path(where))]
        if not written:
            return real.call(input, arguments, context)
        matches = [where] if where in written else glob(f"{where}/*" if Path(where).is_dir() else where, recursive=True)
        parts = []
        for path in sorted({*written, *matches}):
            if path in self._files:
                parts += self._in_file(path, arguments)
            else:
                parts.append(real.call(input, {**arguments, parameter: path}, context))
        from pipecfg.strategies.combine import union

        return parts[0] if len(parts) == 1 else union(None, parts)

    def _in_file(self, path: str, arguments: Arguments) -> list[Any]:
        sheets, sheet = self._files[path], arguments.get("sheet")
        if sheet not in (None, "*", *sheets):
            raise UsageError(f"a test writes no workbook, so give the rows of {Path(path).name}, or this job's result")
        chosen = list(sheets) if sheet == "*" else [sheet or next(iter(sheets))]
        types, source = arguments.get("types"), arguments.get("source")
        return [_given(sheets[each], each if sheet == "*" else Path(path).name, types, source) for each in chosen]

    def _in_database(self, database: object, table: str) -> Any:
        """The rows that were written to the table; None if it is as it was."""
        changed = [rows for (url, name), rows in self._tables.items() if url == database and table in ("", name)]
        if changed and (not table or changed[0] is None):
            raise UsageError(
                "a test changes no database, so this would miss what was written: give its table or its job"
            )
        return changed[0] if changed else None


def _up_to(job: str, flow: Flow) -> Flow:
    """The flow ends as soon as it can no longer reach the job. A failure that would lead away is a failure."""
    kept = {job, *Routes(flow).before(job)}
    paths = (path for path in flow.paths if path.start in kept and (path.end in kept or path.type != "on_failure"))
    return replace(flow, paths=tuple(path if path.end in kept else replace(path, end=SUCCESS) for path in paths))


@traits(plans=True, rejects=True)
def _given(rows: Any, place: Any = None, types: Any = None, source: Any = None) -> Any:
    """Rows as `read` would give them with these options. A given job may have any other value as its result."""
    if not is_tabular(rows):
        return rows
    table = as_table(_with_timestamps(rows) if isinstance(rows, list) else rows)
    if source and source not in table.type_names():
        table = as_table([row | {source: Path(place).name} for row in table])
    if present := keyfilter(table.type_names().__contains__, types or {}):
        from pipecfg.strategies.columns import cast

        return cast(table, **present)  # type: ignore[arg-type]
    return table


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
