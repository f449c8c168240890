"""The loop of `per: record`: a batch at a time, with its rejects and its failures."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from pipecfg.bind.declared_columns import Declared, as_declared
from pipecfg.bind.values import as_table, from_user
from pipecfg.engines.workers import Gather, Gathered
from pipecfg.errors import DataError, StepError
from pipecfg.protocols import Stop, Table
from pipecfg.run.call import Action, Call
from pipecfg.run.options.foreach import side_by_side
from pipecfg.run.options.rejects import LimitedRejects
from pipecfg.run.per_record.calls import NoRecord, Record, job_handler, outcome
from pipecfg.run.step_context import RunningStep
from pipecfg.run.threads import Unstoppable, in_parallel
from pipecfg.spec.model import JobSpec, StepSpec

BATCH = 10_000  # records


class Batch(NamedTuple):
    records: list[Record]  # for the function to change
    originals: Callable[[], list[Record]]


def batch_of(rows: Any) -> Batch:
    from pipecfg.tables.convert.records import records_of

    return Batch(records_of(rows), cache(partial(records_of, rows)))


class Loop:
    def __init__(self, action: Action, call: Call, context: RunningStep) -> None:
        self.action, self.call, self.context = action, call, context
        self.handle = job_handler(action, call)
        self.rejects = context.rejects if isinstance(context.rejects, LimitedRejects) else None
        self.room = self.rejects.room(context) if self.rejects else 0
        self.forgiving = self.rejects is not None
        self.places: dict[StepError, int] = {}  # in its batch, of the record behind each error
        self.seen = self.rejected = 0  # in the batches before this one
        self.failures: dict[int, str] = {}  # by place in this batch

    def one(self, batch: Batch, declared: Declared | None) -> object:
        output = self.attempt(0, batch, self.handle)
        if self.rejects:
            self.count(as_table(self.dead_letters(batch)), 1)
        if isinstance(output, list):
            return as_table(output) if declared is None else as_declared(output, declared)
        if declared is not None:
            as_declared([output], declared)
        return from_user(output)

    def table(self, batches: Iterator[Batch], parallel: int, declared: Declared | None) -> Table:
        from pipecfg.io.record_buffer import Gathering

        good, bad = Gathering(), Gathering()
        self.go_through(batches, parallel, good.add, bad.add)
        return self.conclude(good, bad, declared)

    def go_through(self, batches: Iterable[Batch], parallel: int, good: Gather, bad: Gather) -> None:
        for batch in batches:
            if parallel == 1:
                self.in_turn(batch, good)
            else:
                good([row for each in self.at_once(batch, parallel) for row in _rows(each)])
            bad(self.dead_letters(batch))
            self.seen += len(batch.records)
            if self.rejected > self.room:
                break

    def conclude(self, good: Gathered, bad: Gathered, declared: Declared | None) -> Table:
        from pipecfg.tables.columns import EMPTY, parse_type
        from pipecfg.tables.table import LazyTable

        input = self.context.input
        types = dict(input.columns) if isinstance(input, LazyTable) else {}
        if self.rejects:
            self.count(bad.table(types), self.seen)
        if not good.rows:  # nothing shows which columns the function makes, or of which types
            types = dict.fromkeys(types if declared is None else declared, EMPTY)
        output = good.table(types | {name: parse_type(kind) for name, kind in (declared or {}).items() if kind})
        output.open = declared is None and not good.rows
        return output if declared is None else as_declared(output, declared)

    def in_turn(self, batch: Batch, gather: Gather) -> None:
        handle, rows = self.handle, list[Record]()
        for place, record in enumerate(batch.records):
            try:
                output = handle(record)
                if output is None or output is record:
                    rows.append(record)
                    continue
                if type(output) is dict:
                    rows.append(output.copy())
                    continue
                rows += _rows(outcome(output, record, self.call))
            except (Exception, SystemExit) as error:
                self.failed(place, batch, error)
            if self.rejected + len(self.failures) > self.room:
                break
            if len(rows) > len(batch.records) + BATCH:  # each record may give many rows
                gather(rows)
                rows = []
        gather(rows)

    def at_once(self, batch: Batch, threads: int) -> list[Any]:
        places = range(len(batch.records))
        if not self.call.one_record:
            return in_parallel(lambda place: self.attempt(place, batch, self.handle), places, threads)

        def through_job(call: Call) -> object:
            assert isinstance(call.previous, int)
            return self.attempt(call.previous, batch, job_handler(self.action, call))

        return side_by_side(through_job, [replace(self.call, previous=place) for place in places], threads)

    def attempt(self, place: int, batch: Batch, handle: Callable[[Record], object]) -> Record | list[Record]:
        if self.rejected + len(self.failures) <= max(self.room, 0):
            try:
                return outcome(handle(batch.records[place]), batch.records[place], self.call)
            except (Exception, SystemExit) as error:
                self.failed(place, batch, error)
        return []

    def failed(self, place: int, batch: Batch, error: BaseException) -> None:
        """Notes a reject, or raises the error with the record and its number."""
        if isinstance(error, Stop) or (isinstance(error, StepError) and error.number < self.call.number):
            raise error
        inner = error if isinstance(error, StepError) else None
        cause = error.__cause__ or error if inner else error
        if self.forgiving and not isinstance(cause, Unstoppable | NoRecord):
            self.failures[place] = inner.reason if inner else self.context.mask(str(cause) or type(cause).__name__)
            return
        own = self.call.step
        steps = own.steps if isinstance(own, JobSpec) else ()
        spec = next((each for each in steps if inner and each is inner.spec), own)
        failure = self.at_record(spec, place, batch.originals()[place]).failure(cause)
        self.places[failure] = place
        failure.frames = inner.frames if inner else failure.frames
        raise failure from failure.__cause__

    def at_record(self, spec: StepSpec, place: int, record: object) -> RunningStep:
        step = RunningStep(replace(self.call, step=spec))
        step.input, step.arguments = record, self.context.arguments
        step.hint = f" (record {self.seen + place + 1:,})"
        return step

    def dead_letters(self, batch: Batch) -> list[Record]:
        failures, self.failures = self.failures, {}
        self.rejected += len(failures)
        return [batch.originals()[place] | {"_error": failures[place]} for place in sorted(failures)]

    def count(self, bad: Table, total: int) -> None:
        assert self.rejects
        if self.rejected > self.room:
            stopped = f"more records were rejected than max_rejects allows ({self.rejects.limit}), so the step stopped"
            raise DataError(f"{stopped}\n{bad.preview(5)}", bad)
        self.rejects.add(self.context, bad)
        self.rejects.count(self.context, bad, self.rejected, total - self.rejected)


def _rows(output: Record | list[Record]) -> list[Record]:
    return output if isinstance(output, list) else [output]
