"""Runs a config's `tests`: the same pipeline, with stand-ins for what is given and for what reaches outside."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, date, datetime, time
from decimal import Decimal
from difflib import SequenceMatcher
from itertools import islice, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from toolz import concat, keyfilter, keymap, unique

from pipecfg.bind.pipeline import Selection
from pipecfg.bind.signature import strategy_of
from pipecfg.bind.values import as_table, is_tabular
from pipecfg.check.compiler import load_modules
from pipecfg.check.given import given_faults, given_name, locations_read, unused_fault
from pipecfg.check.order import Routes
from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError, StepError
from pipecfg.protocols import Table
from pipecfg.run.state import Run
from pipecfg.run.to_json import to_json
from pipecfg.spec.flow import SUCCESS, Flow
from pipecfg.spec.model import Config, JobSpec, StepSpec, TestSpec
from pipecfg.spec.scalars import as_text
from pipecfg.testing.stand_ins import GivenStandIns, given_rows
from pipecfg.text import truncate

_GIVEN = "given rows"


def load_tests(file: Path, *, may_have_none: bool = False) -> list["PipelineTest"]:
    pc = PipelineContext(file)
    config = pc.config
    with pc.inspection() as run:
        load_modules(run)
        faults = [*config.faults, *(Routes(config.flow).faults(config) if config.flow else ()), *given_faults(run)]
    if faults:
        raise ConfigError(faults)
    if not config.tests and not may_have_none:
        raise ConfigError([config.document.fault(None, "there is nothing to test: the config has no 'tests'")])
    return [PipelineTest(config, case) for case in config.tests]


class PipelineTest:
    """One test, in a context of its own."""

    def __init__(self, config: Config, case: TestSpec) -> None:
        self.config, self.case = config, case
        self.pc = PipelineContext(config, environment=case.environment)
        self.pc.host.new_cache, self.pc.host.keeps_state = None, False
        self._jobs: list[str] | None = None  # those to run; None along a flow

    def run(self) -> list[str]:
        """Return how the result differs from the expected one. Raises `ConfigError` if the test cannot be run."""
        case = self.case
        with self.prepared() as stand_ins:
            try:
                results = self.execute()
            except StepError as error:
                return f"{error}\n{error.frames}".rstrip().split("\n")
            if stand_ins.unused:
                raise ConfigError(unused_fault(name, self.config, case, stand_ins.read) for name in stand_ins.unused)
            if case.job not in results:
                return [f"the run stopped before job '{case.job}'"]
            return differences(case.expect, results[case.job])

    def execute(self) -> dict[str, object]:
        """Run the tested job and what it needs, within `prepared`, and return the results."""
        return dict(self.pc.execute(self.case.input, self._jobs).raw)

    @contextmanager
    def prepared(self) -> Iterator[GivenStandIns]:
        """Put the stand-ins in place, and leave out the jobs that are not needed."""
        pc, case = self.pc, self.case
        with TemporaryDirectory() as scratch, pc:
            stand_ins = GivenStandIns(self.config, case, Path(scratch))
            pc.host.substitute = stand_ins.substitute
            pc.host.strategies[_GIVEN] = strategy_of(given_rows, _GIVEN, input=False)
            with pc.inspection() as run:
                load_modules(run)
                jobs = list(self._with_given_rows(run, stand_ins))
            flow = self.config.flow and _up_to(case.job, self.config.flow)
            pc.config = replace(self.config, jobs=tuple(jobs), flow=flow, finally_=None)
            if flow:
                needed = {path.start for path in flow.paths}
                jobs = [job for job in jobs if job.name in needed]
            else:  # the other jobs lose their steps, which may want columns that the given rows lack
                given = (job.name for job in jobs if job.name in case.given)
                self._jobs = list(pc.compile(case.input).select(Selection((case.job, *given))).jobs)
                jobs = [job if job.name in self._jobs else replace(job, options={}, steps=()) for job in jobs]
            pc.config = replace(pc.config, jobs=tuple(jobs))
            yield stand_ins

    def _with_given_rows(self, run: Run, stand_ins: GivenStandIns) -> Iterator[JobSpec]:
        """Yield the jobs. One that is given, and a read that is, lose their steps and so all that those need."""
        given, registry = self.case.given, run.registry
        reads = list(locations_read(run, self.case))
        names = {step.id: name for step, location in reads if (name := given_name(location, self.config, self.case))}
        stand_ins.unused -= set(names.values())
        of_files = {step.id for step, location in reads if step.name == "read" and location.kind == "path"}

        def replace_read(step: StepSpec) -> StepSpec:
            if (name := names.get(step.id)) is None:
                return step
            kept = keyfilter(("types", "source", "records", "decimal").__contains__, step.arguments)
            kept["is_file"] = step.id in of_files
            return replace(step, name=_GIVEN, shorthand=None, arguments={"rows": given[name], "name": name, **kept})

        for job in self.config.jobs:
            if job.name not in given:
                yield job.with_steps(map(replace_read, job.steps))
                continue
            writes: list[StepSpec] = []  # those at its end would write the given rows
            for step in reversed(job.steps):
                if step.name not in registry or not (
                    registry[step.name].writes and registry[step.name].traits.passes_on
                ):
                    break
                writes.insert(0, step)
            first = StepSpec(_GIVEN, job.name, job.line, None, arguments={"rows": given[job.name]})
            yield replace(job, options={}).with_steps([first, *writes])


def _up_to(job: str, flow: Flow) -> Flow:
    """Return the flow, ending as soon as it can no longer reach the job. A failure that would lead away fails it."""
    kept = {job, *Routes(flow).before(job)}
    paths = (path for path in flow.paths if path.start in kept and (path.end in kept or path.type != "on_failure"))
    return replace(flow, paths=tuple(path if path.end in kept else replace(path, end=SUCCESS) for path in paths))


MAX_LINES = 20
MAX_ALIGNED = 2_000  # more rows than this are compared by position
Row = Mapping[str, Any]


def differences(expected: Any, actual: Any) -> list[str]:
    """Return a line for each difference, or no lines if the result matches.

    >>> differences([{"n": 1}, {"n": 2}], [{"n": 1.0}, {"n": "2"}])
    ['row 2, n: expected 2, got "2"']
    """
    if not (is_tabular(expected) and is_tabular(actual)):
        return (
            []
            if matches(expected, actual)
            else [f"expected {_format_value(expected)}", f"     got {_format_value(actual)}"]
        )
    expected_rows, actual_rows = _rows(expected), _rows(actual)
    expected_columns = list(unique(concat(expected_rows)))
    actual_columns = list(actual.type_names() if isinstance(actual, Table) else unique(concat(actual_rows)))
    lines = []
    if expected_rows and actual_columns:
        lines += [f"missing column: {name}" for name in expected_columns if name not in actual_columns]
        lines += [f"extra column: {name}" for name in actual_columns if name not in expected_columns]
    lines += islice(
        _row_differences(expected_rows, actual_rows, [name for name in expected_columns if name in actual_columns]),
        MAX_LINES + 1,
    )
    if len(lines) > MAX_LINES:
        return [*lines[:MAX_LINES], f"and more; rows expected: {len(expected_rows):,}, got: {len(actual_rows):,}"]
    return lines


def matches(expected: Any, actual: Any) -> bool:
    """Return whether a result equals the expected value, allowing for float rounding and for dates as text."""
    if isinstance(actual, Table) or (is_tabular(actual) and is_tabular(expected) and len(actual)):
        return is_tabular(expected) and not differences(expected, actual)
    if hasattr(actual, "tolist"):  # NumPy's numbers and arrays
        return matches(expected, actual.tolist())
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        expected_items, actual_items = keymap(as_text, expected), keymap(as_text, actual)
        return expected_items.keys() == actual_items.keys() and all(
            matches(expected_items[key], actual_items[key]) for key in expected_items
        )
    if isinstance(actual, list | tuple) and isinstance(expected, list):
        return len(expected) == len(actual) and all(map(matches, expected, actual))
    if _is_number(expected) and _is_number(actual):
        if isinstance(actual, float):
            return math.isclose(expected, actual, rel_tol=1e-9, abs_tol=1e-12)
        return bool(Decimal(str(expected)) == actual)
    if isinstance(actual, datetime) and isinstance(expected, str | date):
        try:
            return _in_utc(datetime.fromisoformat(as_text(expected))) == _in_utc(actual)
        except ValueError:
            return False
    if isinstance(actual, date | time) or isinstance(expected, date):
        return as_text(expected) == as_text(actual)
    return to_json(expected) == to_json(actual)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def _in_utc(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _rows(table: Any) -> list[Row]:
    return [keymap(as_text, row) for row in (table if isinstance(table, list | tuple) else as_table(table))]


def _row_differences(expected_rows: list[Row], actual_rows: list[Row], columns: list[str]) -> Iterator[str]:
    for expected_index, actual_index in _align_rows(expected_rows, actual_rows, columns):
        if actual_index is None:
            yield f"missing row {expected_index + 1}: {_format_value(expected_rows[expected_index])}"
        elif expected_index is None:
            yield f"extra row {actual_index + 1}: {_format_value(actual_rows[actual_index])}"
        else:
            for name in columns:
                if not matches(
                    expected_cell := expected_rows[expected_index].get(name),
                    actual_cell := actual_rows[actual_index].get(name),
                ):
                    expected, actual = _format_value(expected_cell), _format_value(actual_cell)
                    yield f"row {expected_index + 1}, {name}: expected {expected}, got {actual}"


def _align_rows(
    expected_rows: Sequence[Row], actual_rows: Sequence[Row], columns: list[str]
) -> Iterator[tuple[Any, Any]]:
    """Yield pairs of row indexes, aligned so that one missing row does not make all later rows differ."""

    def match_key(row: Row) -> tuple[str, ...]:
        cells: list[Any] = [row.get(name) for name in columns]
        return tuple(f"{float(cell):.6g}" if _is_number(cell) else to_json(cell) for cell in cells)

    if len(expected_rows) == len(actual_rows) or max(len(expected_rows), len(actual_rows)) > MAX_ALIGNED:
        yield from zip_longest(range(len(expected_rows)), range(len(actual_rows)))
        return
    matcher = SequenceMatcher(None, list(map(match_key, expected_rows)), list(map(match_key, actual_rows)))
    for _, start, end, actual_start, actual_end in matcher.get_opcodes():
        yield from zip_longest(range(start, end), range(actual_start, actual_end))


def _format_value(value: object) -> str:
    return truncate(to_json(value).replace("\n", ""), 500)
