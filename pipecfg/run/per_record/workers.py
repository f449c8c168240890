"""`per: record` on an engine's workers. Each runs the usual loop, in a small run of its own, and reports back."""

import logging
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from pipecfg.bind.arguments import Binding
from pipecfg.bind.registry import Registry
from pipecfg.bind.scope import Environment
from pipecfg.bind.signature import Strategy
from pipecfg.bind.user_modules import Modules, own_modules
from pipecfg.bind.values import tables_in
from pipecfg.engines.workers import Gather, workers_of
from pipecfg.errors import DataError, StepError, UsageError
from pipecfg.protocols import Table
from pipecfg.run.call import Call
from pipecfg.run.options import setting, wrapped
from pipecfg.run.per_record.calls import OUT_OF_REACH, NoRecord, function_handler
from pipecfg.run.per_record.loop import Batch, Loop, batch_of
from pipecfg.run.resources import Resources
from pipecfg.run.state import Run
from pipecfg.run.step_context import RunningStep
from pipecfg.run.steps import call_strategy, options_of
from pipecfg.security.redaction import Secrets
from pipecfg.spec.model import Config, StepSpec


class _Failure(NamedTuple):
    cause: BaseException
    place: int | None = None  # of the record, in its batch
    record: object = None
    frames: str = ""


@dataclass
class _Report:
    """Of one batch."""

    seen: int
    logged: list[tuple[int, str]] = field(default_factory=list)
    failure: _Failure | None = None


def on_workers(loop: Loop, input: Table, strategy: Strategy, parallel: int) -> Table:
    call, context = loop.call, loop.context
    workers = workers_of(context.pending.engine)
    config, environment, options = call.session.config, call.session.environment, options_of(call)
    work = _Work(
        Config(config.document, config.folder),
        StepSpec(call.step.name, call.step.job, call.step.line, call.step.last_line),
        strategy,
        context.arguments,
        {name: setting(name, name, options[name], call) for name in ("retry", "timeout") if options.get(name)},
        _values(environment) if strategy.sees_store else {},
        environment.secrets,
        loop.room,
        loop.forgiving,
        parallel,
        context.log.getEffectiveLevel(),
        workers.portable,
    )
    sent = partial(_in_project, config.folder, list(config.modules), workers.pickled(work, own_modules()))
    reports, good, bad = workers.apply(input, sent, parallel)
    call.session.sources.clear()
    for report in reports:
        for level, message in report.logged:
            context.log.log(level, message)
        if report.failure:
            raise _error(report.failure, loop)
        loop.seen += report.seen
    loop.rejected = bad.rows
    return loop.conclude(good, bad, strategy.columns)


def _in_project(folder: Path, modules: list[str], work: bytes, *arguments: Any) -> Iterator[_Report]:
    """What the function imports only now, or what is pickled by its name, is found in the shared folder."""
    with Modules(folder, modules).importable():
        yield from pickle.loads(work).do(*arguments)


def _values(environment: Environment) -> dict[str, object]:
    values = {}
    for name in environment:
        with suppress(UsageError):  # such as a secret that is not set, which this step may well not need
            if not tables_in(environment[name]):
                values[name] = environment[name]
    return values


def _error(failure: _Failure, loop: Loop) -> StepError:
    step = loop.context if failure.place is None else loop.at_record(loop.call.step, failure.place, failure.record)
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
    room: float
    forgiving: bool
    parallel: int
    log_level: int
    portable: Callable[[Any, Any], Any]

    def do(self, tables: Iterator[Any], good: Gather, bad: Gather) -> Iterator[_Report]:
        with self._loop() as loop:
            for batch in map(batch_of, tables):
                report, loop.seen = _Report(len(batch.records)), 0
                with _logged_to(report.logged, self.log_level):
                    report.failure = self._through(loop, batch, good, bad)
                yield report
                if report.failure or loop.rejected > loop.room:
                    return

    def _through(self, loop: Loop, batch: Batch, good: Gather, bad: Gather) -> _Failure | None:
        try:
            with loop.context.attribute_errors():
                loop.go_through([batch], self.parallel, good, bad)
        except StepError as error:
            cause = self.portable(error.__cause__, DataError(f"{type(error.__cause__).__name__}: {error.reason}"))
            return _Failure(cause, loop.places.get(error), self.portable(error.input, None), error.frames)
        return None

    @contextmanager
    def _loop(self) -> Iterator[Loop]:
        environment, absent = Environment(self.environment, {}, self.secrets), _OnTheDriver({})
        session = Run(self.config, Registry({}), environment, absent, absent.refuse, results=absent)  # type: ignore[arg-type]
        call, action = Call(session, self.step, None), wrapped(call_strategy, self.options)
        loop = Loop(action, call, RunningStep(call))
        loop.room, loop.forgiving, loop.context.arguments = self.room, self.forgiving, self.arguments
        loop.handle = function_handler(action, call, Binding(self.strategy, None, {}, []), loop.context)
        try:
            yield loop
        finally:
            absent.close(None)  # its event loop


class _OnTheDriver(Resources):
    """Stands for the store and the resources, where a function reaches them in a way that checking did not see."""

    def refuse(self, *_: object) -> NoReturn:
        raise NoRecord(OUT_OF_REACH)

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
