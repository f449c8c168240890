"""The option `per: record`, which runs a `RecordLoop` here or on an engine's workers.

Each worker runs the same loop, in a small run of its own, and reports back.
"""

import logging
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

from pipecfg.bind.arguments import Binding
from pipecfg.bind.pipeline import BoundStep
from pipecfg.bind.registry import Registry
from pipecfg.bind.scope import Environment, Unknown
from pipecfg.bind.signature import Strategy
from pipecfg.bind.user_modules import UserModules, own_modules
from pipecfg.bind.values import tables_in
from pipecfg.engines import AddRecords, has_workers, spark_workers
from pipecfg.errors import DataError, StepError, UsageError
from pipecfg.protocols import Table
from pipecfg.run.loops import Parallel, loop_of
from pipecfg.run.options import resolve_setting, run_eagerly
from pipecfg.run.records import (
    OUT_OF_REACH,
    RECORD_OPTIONS,
    NotARecord,
    RecordBatch,
    RecordLoop,
    batch_of,
    function_handler,
    record_batches,
)
from pipecfg.run.resources import Resources
from pipecfg.run.state import Action, Host, Run, RunningStep, StepCall
from pipecfg.run.steps import at_most_once, call_strategy
from pipecfg.run.store import Store
from pipecfg.security.redaction import Secrets
from pipecfg.spec.model import Config, StepSpec


def run_per(action: Action, call: StepCall, *, per: Literal["record"], parallel: Parallel = 1) -> Any:
    """`record`: the function gets each row as a dict, and what it returns forms the new table."""
    binding = call.step.binding  # a job has none
    with RunningStep(call) as context:
        if not binding:
            context.input = call.previous
            with loop_of(partial(run_eagerly, action), call) as run_record:
                return _loop(run_record, context, parallel)
        context.input = binding.resolve_input(call.previous, call.scope)
        context.arguments = binding.resolve_arguments(call.scope, context)
        return at_most_once(context, partial(_loop, action, context, parallel))


def _loop(action: Action, context: RunningStep, parallel: int) -> object:
    call, input, binding = context.call, context.input, context.bound.binding
    inner = replace(call, rejects=None, one_record=binding is None)
    if binding and isinstance(input, Table) and has_workers(call.run.pending.engine):
        return _run_on_workers(RecordLoop(action, inner, context), input, parallel)
    batches = record_batches(input, parallel, call)
    call.run.pending.flush()
    loop, declared = RecordLoop(action, inner, context), binding.strategy.columns if binding else None
    if binding:
        loop.handle = function_handler(inner, context)
    if isinstance(input, Mapping):
        return loop.run_one(next(batches), declared)
    return loop.run_table(batches, parallel, declared)


def check_per(action: Action, call: StepCall, *, per: object, parallel: object = 1) -> Any:
    with loop_of(action, call) as check_record:
        output = check_record(replace(call, previous=Unknown(call.spec), one_record=call.step.binding is None))
    return output if call.step.binding and call.step.strategy.columns else Unknown(call.spec)


class _Failure(NamedTuple):
    cause: BaseException
    position: int | None = None  # of the record, in its batch
    record: object = None
    frames: str = ""


@dataclass
class _Report:
    """What a worker says about one batch."""

    seen: int
    logged: list[tuple[int, str]] = field(default_factory=list)
    failure: _Failure | None = None


def _run_on_workers(loop: RecordLoop, input: Table, parallel: int) -> Table:
    call, context, strategy = loop.call, loop.context, loop.call.step.strategy
    workers = spark_workers(context.pending.engine)
    config, environment, options = call.run.config, call.run.environment, call.step.options
    work = _Work(
        Config(config.document, config.folder),
        StepSpec(call.spec.name, call.spec.job, call.spec.line, call.spec.last_line),
        strategy,
        context.arguments,
        {name: resolve_setting(name, name, options[name], call) for name in RECORD_OPTIONS if options.get(name)},
        _values(environment) if strategy.sees_store else {},
        environment.secrets,
        loop.max_rejects,
        loop.rejects_failures,
        parallel,
        context.log.getEffectiveLevel(),
        workers.picklable_or,
    )
    sent = partial(_in_project, config.folder, list(config.modules), workers.pickle_by_value(work, own_modules()))
    reports, good, bad = workers.map_records(input, sent, parallel)
    for report in reports:
        for level, message in report.logged:
            context.log.log(level, message)
        if report.failure:
            raise _error(report.failure, loop)
        loop.seen += report.seen
    loop.rejected = bad.rows
    return loop.finish(good, bad, strategy.columns)


def _in_project(folder: Path, modules: list[str], work: bytes, *arguments: Any) -> Iterator[_Report]:
    """Do the work where the project's modules can be imported from the shared folder."""
    with UserModules(folder, modules).importable():
        yield from pickle.loads(work).run(*arguments)


def _values(environment: Environment) -> dict[str, object]:
    values = {}
    for name in environment:
        with suppress(UsageError):  # such as a secret that is not set, which this step may well not need
            if not tables_in(environment[name]):
                values[name] = environment[name]
    return values


def _error(failure: _Failure, loop: RecordLoop) -> StepError:
    step = (
        loop.context if failure.position is None else loop.at_record(loop.call.step, failure.position, failure.record)
    )
    error = step.failure(failure.cause)
    error.frames = failure.frames
    return error


@dataclass(frozen=True)
class _Work:
    """All that a worker is sent."""

    config: Config
    step: StepSpec
    strategy: Strategy
    arguments: Mapping[str, object]
    options: Mapping[str, object]
    environment: Mapping[str, object]
    secrets: Secrets
    max_rejects: float
    rejects_failures: bool
    parallel: int
    log_level: int
    picklable_or: Callable[[Any, Any], Any]

    def run(self, tables: Iterator[Any], good: AddRecords, bad: AddRecords) -> Iterator[_Report]:
        with self._loop() as loop:
            for batch in map(batch_of, tables):
                report, loop.seen = _Report(len(batch.records)), 0
                with _logged_to(report.logged, self.log_level):
                    report.failure = self._process_batch(loop, batch, good, bad)
                yield report
                if report.failure or loop.rejected > loop.max_rejects:
                    return

    def _process_batch(
        self, loop: RecordLoop, batch: RecordBatch, good: AddRecords, bad: AddRecords
    ) -> _Failure | None:
        try:
            with loop.context:
                loop.process([batch], self.parallel, good, bad)
        except StepError as error:
            cause = self.picklable_or(error.__cause__, DataError(f"{type(error.__cause__).__name__}: {error.reason}"))
            return _Failure(cause, loop.positions.get(error), self.picklable_or(error.input, None), error.frames)
        return None

    @contextmanager
    def _loop(self) -> Iterator[RecordLoop]:
        environment, absent = Environment(self.environment, {}, self.secrets), _OnTheDriver({})
        modules, store = UserModules(self.config.folder, []), Store(absent)  # type: ignore[arg-type]
        run = Run(self.config, Host(), modules, Registry(), environment, absent, store=store)
        call = StepCall(run, BoundStep(self.step, self.options, Binding(self.strategy, None, {}, [])), None)
        loop = RecordLoop(call_strategy, call, RunningStep(call))
        loop.max_rejects, loop.rejects_failures = self.max_rejects, self.rejects_failures
        loop.context.arguments = self.arguments
        loop.handle = function_handler(call, loop.context)
        try:
            yield loop
        finally:
            absent.close(None)  # its event loop


class _OnTheDriver(Resources):
    """Stands for the store and the resources, where a function reaches them in a way that checking did not see."""

    def refuse(self, *_: object) -> NoReturn:
        raise NotARecord(OUT_OF_REACH)

    __getitem__ = __iter__ = refuse


@contextmanager
def _logged_to(lines: list[tuple[int, str]], level: int) -> Iterator[None]:
    def note(record: logging.LogRecord) -> bool:
        lines.append((record.levelno, record.getMessage()))
        return False

    logger = logging.getLogger("pipecfg")
    logger.setLevel(level)
    logger.addFilter(note)
    try:
        yield
    finally:
        logger.removeFilter(note)
