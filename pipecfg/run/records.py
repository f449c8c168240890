"""Takes records through a function or a job, a batch at a time, and keeps count of those that fail."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import replace
from functools import cache, partial
from inspect import Parameter
from itertools import count, islice
from typing import Any, NamedTuple, get_args, get_origin

from pipecfg.bind.coerce import describe_value
from pipecfg.bind.pipeline import BoundJob, BoundStep
from pipecfg.bind.signature import POSITIONAL, Declared, as_declared
from pipecfg.bind.values import as_table, from_user, to_user
from pipecfg.engines import AddRecords, Records
from pipecfg.errors import CannotResume, DataError, StepError, UsageError
from pipecfg.protocols import Stop, Table
from pipecfg.run.failures import LimitedRejects
from pipecfg.run.loops import run_in_parallel
from pipecfg.run.options import with_options
from pipecfg.run.state import Action, RunningStep, StepCall
from pipecfg.run.steps import awaited
from pipecfg.run.threads import Unstoppable, in_parallel

Record = dict[Any, Any]
Handler = Callable[[Record], object]

BATCH = 10_000  # records
RECORD_OPTIONS = ("retry", "timeout")  # they apply to each record
OUT_OF_REACH = (
    "`per: record` runs on Spark's workers, which reach neither resources nor the store. "
    "Pass a stored result as an argument, and open a connection in the function's own module"
)


class RecordBatch(NamedTuple):
    records: list[Record]  # for the function to change
    originals: Callable[[], list[Record]]


def batch_of(rows: Any) -> RecordBatch:
    from pipecfg.tables.records import frame_to_records

    return RecordBatch(frame_to_records(rows), cache(partial(frame_to_records, rows)))


def record_batches(input: object, at_least: int, call: StepCall) -> Iterator[RecordBatch]:
    if isinstance(input, Table):
        from pipecfg.storage.rows import batches_of

        return map(batch_of, batches_of(input, at_least))
    if not isinstance(input, Mapping | list | tuple | Iterator):
        before = call.step.follows
        hint = f" (the step before it, '{before}', returned nothing)" if before and input is None else ""
        raise UsageError(f"`per: record` takes a table or records, not {describe_value(input)}{hint}")
    records = map(_copy, [input] if isinstance(input, Mapping) else input)
    return (
        RecordBatch(list(map(_copy, chunk)), chunk.copy) for chunk in iter(lambda: list(islice(records, BATCH)), [])
    )


def _copy(record: object) -> Record:
    if not isinstance(record, Mapping):
        found = describe_value(record)
        raise DataError(f"`per: record` takes records, which are mappings, but the input holds {found}")
    copy: Record = to_user(dict(record))
    return copy


class NotARecord(UsageError):
    """A fault of the function, not of the record, so it is never a reject."""


def _to_records(output: object, record: Record, call: StepCall) -> Record | list[Record]:
    """Return a handler's output as a record or as rows. They are copies: a generator may yield one dict many times."""
    output = awaited(output, call)
    if output is None:
        return record
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, Table) and call.one_record:
        return list(output)
    if not isinstance(output, list | tuple | Iterator):
        raise _not_a_record(describe_value(output))
    return [_row(row) for row in output]


def _row(value: object) -> Record:
    if not isinstance(value, Mapping):
        raise _not_a_record(f"{describe_value(value)} as a row")
    row: Record = to_user(dict(value))
    return row


def _not_a_record(what: str) -> NotARecord:
    return NotARecord(f"with `per: record` it must return a dict, a list or generator of dicts, or None, not {what}")


def _job_handler(action: Action, call: StepCall, first: int = 0) -> Handler:
    """Return what sends a record through a job. `first` is the number of the first record that it will get."""
    numbers = count(first)
    return lambda record: action(replace(call, previous=record, path=(*call.path, next(numbers))))


def function_handler(call: StepCall, context: RunningStep) -> Handler:
    """Return what calls the function for a record, with the arguments that `context` has already."""
    binding = call.step.binding
    assert binding
    strategy, parameter = binding.strategy, binding.strategy.input
    if parameter is None:
        raise UsageError(f"'{strategy.name}' has no input parameter to take the record", "per")
    arguments, any_dict = context.arguments, _takes_any_dict(parameter)

    def handle(record: Record, step: RunningStep = context) -> object:
        if any_dict:
            return strategy.call(record, arguments, step)
        input = binding.coerce_input(record, step)
        if isinstance(input, dict):  # a TypedDict drops the keys that it does not name
            input = record = record | input
        output = awaited(strategy.call(input, arguments, step), call)
        return record | getattr(input, "__dict__", {}) if output is None else output

    def attempt(call: StepCall) -> object:
        with RunningStep(call) as step:
            record = to_user(call.previous)
            return _to_records(handle(record, step), record, call)

    if options := {name: value for name in RECORD_OPTIONS if (value := call.step.options.get(name)) is not None}:
        action = with_options(attempt, options)
        return lambda record: action(replace(call, previous=record))
    first, *others = strategy.signature
    by_name = all(other.name in strategy.parameters and other.kind is not other.POSITIONAL_ONLY for other in others)
    if any_dict and first is parameter and first.kind in POSITIONAL and by_name:
        return partial(strategy.function, **arguments)
    return handle


def _takes_any_dict(parameter: Parameter) -> bool:
    kind, parts = get_origin(parameter.annotation) or parameter.annotation, get_args(parameter.annotation)
    return kind in (Any, object, dict, Mapping, MutableMapping) and parts in ((), (str, Any), (str, object))


class RecordLoop:
    """Handles records a batch at a time, and keeps count of those that fail."""

    def __init__(self, action: Action, call: StepCall, context: RunningStep) -> None:
        self.action, self.call, self.context = action, call, context
        self.handle = _job_handler(action, call)
        self.rejects = context.rejects if isinstance(context.rejects, LimitedRejects) else None
        self.max_rejects = self.rejects.remaining() if self.rejects else 0
        self.rejects_failures = self.rejects is not None
        self.positions: dict[StepError, int] = {}  # in its batch, of the record behind each error
        self.seen = self.rejected = 0  # in the batches before this one
        self.failures: dict[int, str] = {}  # by position in this batch

    def run_one(self, batch: RecordBatch, declared: Declared | None) -> object:
        output = self._try_record(0, batch, self.handle)
        if self.rejects:
            self._count(as_table(self._take_rejects(batch)), 1)
        if isinstance(output, list):
            return as_table(output) if declared is None else as_declared(output, declared)
        if declared is not None:
            as_declared([output], declared)
        return from_user(output)

    def run_table(self, batches: Iterator[RecordBatch], parallel: int, declared: Declared | None) -> Table:
        from pipecfg.formats.records import RecordBuffer

        good, bad = RecordBuffer(), RecordBuffer()
        self.process(batches, parallel, good.add, bad.add)
        return self.finish(good, bad, declared)

    def process(self, batches: Iterable[RecordBatch], parallel: int, good: AddRecords, bad: AddRecords) -> None:
        for batch in batches:
            if parallel == 1:
                self._process_serially(batch, good)
            else:
                good([row for result in self._process_in_parallel(batch, parallel) for row in _rows(result)])
            bad(self._take_rejects(batch))
            self.seen += len(batch.records)
            if self.rejected > self.max_rejects:
                break

    def finish(self, good: Records, bad: Records, declared: Declared | None) -> Table:
        from pipecfg.column import EMPTY, parse_type
        from pipecfg.tables.table import LazyTable

        input = self.context.input
        types = dict(input.columns) if isinstance(input, LazyTable) else {}
        if self.rejects:
            self._count(bad.table(types), self.seen)
        if not good.rows:  # nothing shows which columns the function makes, or of which types
            types = dict.fromkeys(types if declared is None else declared, EMPTY)
        output = good.table(types | {name: parse_type(kind) for name, kind in (declared or {}).items() if kind})
        output.open = declared is None and not good.rows
        return output if declared is None else as_declared(output, declared)

    def _process_serially(self, batch: RecordBatch, add: AddRecords) -> None:
        handle, rows = self.handle, list[Record]()
        for position, record in enumerate(batch.records):
            try:
                output = handle(record)
                if output is None or output is record:
                    rows.append(record)
                    continue
                if type(output) is dict:
                    rows.append(output.copy())
                    continue
                rows += _rows(_to_records(output, record, self.call))
            except (Exception, SystemExit) as error:
                self._on_error(position, batch, error)
            if self.rejected + len(self.failures) > self.max_rejects:
                break
            if len(rows) > len(batch.records) + BATCH:  # each record may give many rows
                add(rows)
                rows = []
        add(rows)

    def _process_in_parallel(self, batch: RecordBatch, threads: int) -> list[Any]:
        positions = range(len(batch.records))
        if not self.call.one_record:
            try_record = partial(self._try_record, batch=batch, handle=self.handle)
            return in_parallel(try_record, positions, threads, self.call.run.limit)

        def through_job(call: StepCall) -> object:
            assert isinstance(call.previous, int)
            return self._try_record(call.previous, batch, _job_handler(self.action, call, self.seen + call.previous))

        return run_in_parallel(through_job, [replace(self.call, previous=position) for position in positions], threads)

    def _try_record(
        self, position: int, batch: RecordBatch, handle: Callable[[Record], object]
    ) -> Record | list[Record]:
        if self.rejected + len(self.failures) <= max(self.max_rejects, 0):
            try:
                return _to_records(handle(batch.records[position]), batch.records[position], self.call)
            except (Exception, SystemExit) as error:
                self._on_error(position, batch, error)
        return []

    def _on_error(self, position: int, batch: RecordBatch, error: BaseException) -> None:
        """Note a reject, or raise the error with the record and its number."""
        if isinstance(error, Stop) or (isinstance(error, StepError) and error.number < self.call.number):
            raise error
        inner = error if isinstance(error, StepError) else None
        cause = error.__cause__ or error if inner else error
        if self.rejects_failures and not isinstance(cause, Unstoppable | NotARecord | CannotResume):
            self.failures[position] = inner.reason if inner else self.context.mask(str(cause) or type(cause).__name__)
            return
        own = self.call.step
        steps = own.steps if isinstance(own, BoundJob) else []
        step = next((inner_step for inner_step in steps if inner and inner_step.spec is inner.spec), own)
        failure = self.at_record(step, position, batch.originals()[position]).failure(cause)
        self.positions[failure] = position
        failure.frames = inner.frames if inner else failure.frames
        raise failure from failure.__cause__

    def at_record(self, bound: BoundStep, position: int, record: object) -> RunningStep:
        step = RunningStep(replace(self.call, step=bound))
        step.input, step.arguments = record, self.context.arguments
        step.hint = f" (record {self.seen + position + 1:,})"
        return step

    def _take_rejects(self, batch: RecordBatch) -> list[Record]:
        failures, self.failures = self.failures, {}
        self.rejected += len(failures)
        return [batch.originals()[position] | {"_error": failures[position]} for position in sorted(failures)]

    def _count(self, bad: Table, total: int) -> None:
        assert self.rejects
        if self.rejected > self.max_rejects:
            stopped = f"more records were rejected than max_rejects allows ({self.rejects.limit}), so the step stopped"
            raise DataError(f"{stopped}\n{bad.preview(5)}", bad)
        self.rejects.add(self.context, bad)
        self.rejects.count(self.context, bad, self.rejected, total - self.rejected)


def _rows(output: Record | list[Record]) -> list[Record]:
    return output if isinstance(output, list) else [output]
