"""Tries a step without running it: its arguments are filled in, and it is called only if its strategy is lazy."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from types import CodeType

from pipecfg.bind.arguments import Binding, Key
from pipecfg.bind.pipeline import BoundJob, BoundStep
from pipecfg.bind.scope import Unknown
from pipecfg.bind.signature import Strategy, takes_table
from pipecfg.bind.tracebacks import user_frames
from pipecfg.bind.values import as_table, from_user, is_tabular
from pipecfg.check.recovery import map_values, rebound, with_suggestion
from pipecfg.databases.reach import Reach, Tables
from pipecfg.engines import NEEDS_SPARK, has_workers
from pipecfg.errors import DataError, NotFound, Refused, StepError, UnknownColumn, UsageError, closest
from pipecfg.protocols import Table, UnknownUntilRun
from pipecfg.run.state import RunningStep, StepCall
from pipecfg.spec.templates import ContextReference, Placeholder, ResourceReference, placeholders, referenced_name
from pipecfg.storage.locations import Location

MAX_CORRECTIONS = 20


class InputState(Enum):
    """How a step will find what it reads."""

    UNCHANGED = auto()
    MAY_CHANGE = auto()  # it follows something that may write it unseen, such as a plain function
    UNKNOWN = auto()  # an earlier step writes it, or it is at a URL, and checking downloads nothing


class Dependencies:
    """Tracks which job depends on which through a location, and whether a location will still be as it is now."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self._written: dict[Location, set[BoundJob]] = {}
        self._used: dict[Location, set[BoundJob]] = {}  # all that is read or written, or may be
        self._after_function: set[BoundJob] = set()
        self._in_loop: set[BoundJob] = set()  # a job that is checked later may run before these
        self._outer_job: BoundJob | None = None  # the job that runs the config being checked as one of its steps
        self.job: BoundJob | None = None  # of the step being checked

    @property
    def any_file_may_appear(self) -> bool:
        """Whether a plain function comes earlier, which can make any file."""
        return bool(self._after_function)

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Within this block, all steps count as the current job's."""
        outer, job, self._outer_job = self._outer_job, self.job, self.job
        try:
            yield
        finally:
            self._outer_job, self.job = outer, job

    def runs_after(self, job: BoundJob, earlier: Iterable[BoundJob]) -> None:
        if not self._after_function.isdisjoint(earlier):
            self._after_function.add(self._outer_job or job)

    def runs_in_loop(self, job: BoundJob) -> None:
        self._in_loop.add(self._outer_job or job)

    def may_write_anything(self) -> None:
        """Record that the current step runs a config which only the run can tell."""
        assert self.job
        self._note(self.job, Reach([Location("*", Path(), True, kind, known=False) for kind in ("path", "database")]))

    def visit(self, job: BoundJob, strategy: Strategy, locations: list[Location], reach: Reach) -> InputState:
        """Record what a step of this job reads and writes."""
        job = self.job = self._outer_job or job
        state = self._visit_reads(job, locations, reach) if locations else InputState.UNCHANGED
        self._note(job, reach)
        if not strategy.traits.declared:
            self._after_function.add(job)
        return state

    def _visit_reads(self, job: BoundJob, locations: list[Location], reach: Reach) -> InputState:
        writers = {
            writer
            for read in reach.touched
            for place, jobs in (() if read.writes else self._written.items())
            if place.overlaps(read)
            for writer in jobs
        }
        job.depends_on |= {writer.name for writer in writers - {job}}
        if not (reads := [location for location in locations if not location.writes]):
            return InputState.UNCHANGED
        if writers or any(not read.known or not (read.is_local or read.kind == "database") for read in reads):
            return InputState.UNKNOWN
        unseen = job in self._after_function or job in self._in_loop or any(map(self._is_beside_a_write, reads))
        return InputState.MAY_CHANGE if unseen else InputState.UNCHANGED

    def _note(self, job: BoundJob, reach: Reach) -> None:
        for location in (*reach.touched, *reach.unseen):
            for place, jobs in self._used.items():
                if (place.writes or location.writes) and place.overlaps(location):
                    job.runs_after |= {other.name for other in jobs - {job}}
            self._used.setdefault(location, set()).add(job)
        for location in reach.touched:
            if location.writes:
                self._written.setdefault(location, set()).add(job)

    def _is_beside_a_write(self, read: Location) -> bool:
        """Return whether it is in a database that an earlier step writes to, which may change it unseen."""
        whole = replace(read, table=None, query=None)
        return read.kind == "database" and any(written.overlaps(whole) for written in self._written)


def dry_run(
    call: StepCall, step: BoundStep, job: BoundJob, dependencies: Dependencies
) -> tuple[list[UsageError], object]:
    """Return the step's errors and its output. After each error it is corrected and tried again, to find the next."""
    found: dict[str, UsageError] = {}
    blanked: set[Key] = set()  # formulas that are taken as null
    guessed: set[str | None] = set()  # arguments that were corrected by a guess
    for _ in range(MAX_CORRECTIONS):
        attempt = _Attempt(call, blanked, job, dependencies)
        with attempt.context:
            attempt.run()
        step.arguments = attempt.arguments
        if not attempt.errors:
            break
        from pipecfg.check.habits import habit_behind

        if habits := [habit for error in attempt.errors if (habit := habit_behind(error, call))]:
            found |= {str(habit.error): habit.error for habit in habits}
            if habits[0].corrected is None:
                return list(found.values()), Unknown(call.spec)
            call = rebound(call, habits[0].corrected)
            continue
        for mistake in attempt.errors:
            is_noise = mistake.argument in guessed and not mistake.suggestion and not isinstance(mistake, UnknownColumn)
            if not is_noise and mistake.argument not in blanked - {None}:
                found.setdefault(str(mistake), mistake)
        guessed.add((error := attempt.errors[0]).argument)
        if not call.step.binding:
            if not (name := closest(call.spec.name, [error.suggestion or ""], least=0.75)):
                break
            call = rebound(call, replace(call.spec, name=name))
            guessed.discard(None)
        elif isinstance(error, NotFound):  # a file with a similar name may well have other columns
            break
        elif error.suggestion and (spec := with_suggestion(call.spec, error)) != call.spec:
            call = rebound(call, spec)
        elif isinstance(error, UnknownColumn) and (table := attempt.input_assuming(str(error.near))) is not None:
            call = replace(call, previous=table)
        elif (key := attempt.formula_at_fault(error)) and key not in blanked:
            blanked.add(key)
        else:
            break
    return list(found.values()), attempt.output


class _Attempt:
    """One try at a step, which collects its errors and what is known of its arguments and output."""

    def __init__(self, call: StepCall, blanked: set[Key], job: BoundJob, dependencies: Dependencies) -> None:
        self.call, self.blanked, self.job, self.dependencies = call, blanked, job, dependencies
        self.context, self.scope, self.binding = RunningStep(call), call.scope, call.step.binding
        self.errors: list[UsageError] = []
        self.arguments: dict[str, object] = {}
        self.output: object = Unknown(call.spec)
        self.types_known = True

    def run(self) -> None:
        if not (binding := self.binding):
            with self._collecting_errors():
                self.call.run.registry[self.call.spec.name]
            return
        strategy, traits = binding.strategy, binding.strategy.traits
        self.errors += binding.errors
        if self.call.step.options or strategy.needs_spark:
            self.errors += self._option_errors(strategy)
        input = self._input(binding)
        for key in binding.arguments:
            self.arguments |= self._argument(binding, key)
        locations = binding.foresee_locations(self.scope, self.context) if strategy.locations else []
        self.call.step.locations += (location for location in locations if location not in self.call.step.locations)
        may_appear = strategy.reads and self.dependencies.any_file_may_appear
        reach = self.dependencies.tables.reach(locations, is_only_job=self._is_only_job()) if locations else Reach()
        if traits.locations:  # an earlier step may yet make a table that it would take too
            reach.unseen += {replace(location, table=None) for location in locations}
        self.call.step.touched += (place for place in reach.touched if place not in self.call.step.touched)
        state = self.dependencies.visit(self.job, strategy, locations, reach)

        needed = [*([] if traits.check else [input]), *self.arguments.values()]
        unknown = next((value for value in needed if isinstance(value, Unknown)), None)
        if traits.passes_on:
            self.output = input
        elif strategy.columns is not None:
            self.output = Unknown(self.call.spec).as_table(strategy.columns)
        elif unknown and traits.lazy and not self.errors:
            self.output = unknown  # which names the step that makes it unknown
        if strategy.runs_config and unknown:
            self.dependencies.may_write_anything()
        if unknown or self.errors or state is InputState.UNKNOWN:
            return
        may_change = state is InputState.MAY_CHANGE and not strategy.runs_config  # whose steps answer for themselves
        with self._collecting_errors(UsageError if may_change else NotFound if may_appear else ()):
            if traits.lazy or traits.check:
                self._call(strategy, input, may_change=may_change)
            elif local := [location for location in locations if location.is_local and not location.writes]:
                from pipecfg.formats.listing import list_files

                for location in local:
                    list_files(location.local_text, location.folder)

    def _is_only_job(self) -> bool:
        return len(self.call.run.config.jobs) == 1 and not self.call.run.outer_job

    def _call(self, strategy: Strategy, input: object, *, may_change: bool) -> None:
        input = input.with_unknown_types() if isinstance(input, Table) and not self.types_known else input
        output = from_user(strategy.call(input, self.arguments, self.context))
        if strategy.traits.check is None or not strategy.traits.passes_on:
            self.output = output.provisional() if may_change and isinstance(output, Table) else output

    def _option_errors(self, strategy: Strategy) -> Iterator[UsageError]:
        name, options = self.call.spec.name, self.call.step.options
        if "per" in options and strategy.input and takes_table(strategy.input):
            yield UsageError(f"'{name}' works on a whole table, not on each record", "per")
        if "rejects" in options and "per" not in options and not strategy.traits.rejects:
            yield UsageError(f"'{name}' has no rows to reject; read, cast, check and `per: record` have", "rejects")
        if "per" in options or strategy.needs_spark:
            yield from worker_errors(self.call)

    def _input(self, binding: Binding) -> object:
        if (parameter := binding.strategy.input) is None:
            return None
        value = self.call.previous
        if binding.input is not None:
            value = self._as_unknown(binding.input)
            with self._collecting_errors():
                value = binding.resolve_input(self.call.previous, self.scope)
        if isinstance(value, Unknown):
            return value.as_table() if takes_table(parameter) else value
        if "per" in self.call.step.options or (isinstance(value, Table) and not takes_table(parameter)):
            return value  # the run converts it, or takes it apart
        with self._collecting_errors():
            return binding.coerce_input(value, self.context)
        return Unknown().as_table() if takes_table(parameter) else Unknown()

    def _argument(self, binding: Binding, key: Key) -> dict[str, object]:
        """Fill in one argument. An unknown formula or table gets a stand-in, so that other columns can be followed."""
        value = binding.arguments[key]
        if key in self.blanked:
            value = "null"
        elif binding.takes_sql(key) and key is not None:
            value = map_values(value, self._null_if_unknown)
        elif takes_table(binding.parameter(key)):
            value = map_values(value, self._table_if_unknown)
        elif binding.strategy.runs_config and isinstance(value, dict):  # the config is checked with what is known
            value = {
                name: item if all(map(self._is_known, placeholders(item))) else Unknown()
                for name, item in value.items()
            }
        with self._collecting_errors():
            return binding.resolve_entry(key, value, self.scope, self.context)
        return {str(key): self._as_unknown(value)}

    def _null_if_unknown(self, value: object) -> object:
        if isinstance(value, Placeholder) and not self._is_known(value):
            self.types_known = False
            return value.with_nulls()
        return value

    def _table_if_unknown(self, value: object) -> object:
        is_unknown = isinstance(value, ContextReference) and not self._is_known(value)
        return self._as_unknown(value).as_table() if is_unknown else value

    def _is_known(self, placeholder: Placeholder) -> bool:
        try:
            placeholder.sql(self.scope)
        except UnknownUntilRun:
            return False
        except (UsageError, DataError):  # it is met again when the argument is filled in
            pass
        return True

    def _as_unknown(self, value: object) -> Unknown:
        """Return the `Unknown` for a value. For a stored result, it names the step that makes that unknown."""
        results = self.call.run.store.results
        if isinstance(value, ContextReference) and value.references and value.path.partition(".")[0] in results:
            result = results[referenced_name(value.path, results)]
            return result if isinstance(result, Unknown) else Unknown(self.call.spec)
        return Unknown(self.call.spec)

    def input_assuming(self, column: str) -> Table | None:
        """Return the previous table with this column added, or None if that is not the input or has it already."""
        previous = self.call.previous
        if self.binding is None or self.binding.input is not None or not is_tabular(previous):
            return None
        table = as_table(previous)
        return None if column in table.names else table.assuming(column)

    def formula_at_fault(self, error: UsageError) -> Key:
        """Return the SQL argument that the error is in, if that can be told."""
        formulas = [key for key in self.binding.arguments if self.binding.takes_sql(key)] if self.binding else []
        return error.argument if error.argument in formulas else formulas[0] if len(formulas) == 1 else None

    def _misspelt_parameter(self, error: UsageError) -> UsageError | None:
        """Return a better error if a new column's name is a misspelt parameter, such as `by` in `aggregate`."""
        name, binding = error.argument, self.binding
        if not (name and binding) or name in binding.strategy.parameters:
            return None
        unset = binding.strategy.parameters.keys() - binding.arguments.keys()
        if not closest(name, unset, least=0.75):
            return None
        better = UsageError(f"'{name}' makes no sense as a new column", name, unset)
        better.argument = name
        return better

    @contextmanager
    def _collecting_errors(self, excused: type[UsageError] | tuple[()] = ()) -> Iterator[None]:
        """Note the block's error, unless it is of the `excused` kind and no plain typo."""
        try:
            yield
        except UsageError as error:
            if not isinstance(error, excused) or error.is_typo or isinstance(error, Refused):
                self.errors.append(self._misspelt_parameter(error) or error)
        except (UnknownUntilRun, DataError, StepError):
            pass  # bad data fails the run at its step, where the step's options apply
        except Exception as crash:
            message = f"'{self.call.spec.name}' crashed while it was checked: {type(crash).__name__}: {crash}"
            self.errors.append(UsageError(f"{message}\n{user_frames(crash)}".rstrip()))


def worker_errors(call: StepCall) -> Iterator[UsageError]:
    """Yield what keeps a step from running on this engine: it needs Spark, or what Spark's workers lack."""
    step, strategy = call.spec, call.step.binding.strategy if call.step.binding else None
    if not has_workers(call.run.pending.engine):
        if strategy and strategy.needs_spark:
            yield UsageError(f"'{step.name}' {NEEDS_SPARK}")
    elif step.options.get("per") is None:
        return
    elif strategy is None:
        yield UsageError("on Spark, `per: record` goes with a function, not with a job; put it on each step", "per")
    elif strategy.needs_spark:
        yield UsageError(f"'{step.name}' needs the Spark session, which the workers that run `per: record` lack", "per")
    elif any(isinstance(placeholder, ResourceReference) for placeholder in step.placeholders()) or _names_the_store(
        strategy
    ):
        from pipecfg.run.records import OUT_OF_REACH

        yield UsageError(OUT_OF_REACH, "per")


def _names_the_store(strategy: Strategy) -> bool:
    """Return whether the function itself uses `context.store` or `context.resources`. The run catches any other use."""
    code = getattr(inspect.unwrap(strategy.function), "__code__", None)
    return strategy.sees_store and code is not None and not {"store", "resources"}.isdisjoint(_names(code))


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    )
