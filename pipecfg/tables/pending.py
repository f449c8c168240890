"""The work that makes lazy tables real: holding a result, asserting a rule, writing an output.

Steps put duties in the pending. `settle` computes them all in one pass, then concludes them in the
order of their steps. So a write is committed only after every check above it has passed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import polars as pl

from pipecfg.engines import engine_named
from pipecfg.engines.polars.engine import Result
from pipecfg.errors import DataError, PipelineError
from pipecfg.protocols import Engine, StepContext, UnknownUntilRun, current_step
from pipecfg.tables.expr.functions import count_rows
from pipecfg.tables.plan import Aggregate, Scan, ancestry, to_compute
from pipecfg.tables.source_sink import SchemaChanged, Sink, SourceError
from pipecfg.tables.table import LazyTable


class PendingAction(ABC):
    sink: Sink | None = None

    def __init__(self, table: LazyTable) -> None:
        self.table, self.origin = table, current_step.get() or table.origin

    @abstractmethod
    def conclude(self, result: Result) -> None: ...


class Materialize(PendingAction):
    def __init__(self, table: LazyTable) -> None:
        super().__init__(table)
        table.is_pending = True

    def conclude(self, result: Result) -> None:
        self.table.plan.held = result.frame


class Count(PendingAction):
    """`judge` gets the number of rows, and may raise."""

    def __init__(self, table: LazyTable, judge: Callable[[int], None]) -> None:
        super().__init__(counted(table))
        self.judge = judge

    def conclude(self, result: Result) -> None:
        self.judge(result.frame.item())


class Write(PendingAction):
    sink: Sink

    def __init__(self, table: LazyTable, sink: Sink) -> None:
        super().__init__(table)
        self.sink, table.is_pending = sink, True

    def conclude(self, result: Result) -> None:
        self.sink.commit(result.frame)
        self.table.counted_rows = result.rows
        if self.origin:
            self.origin.wrote(self.sink.label, result.rows)


class Evaluate(PendingAction):
    """Computes every value, to see that it can be done, and keeps none."""

    def __init__(self, table: LazyTable) -> None:
        super().__init__(table)
        self.sink, table.is_pending = _Nowhere(), True

    def conclude(self, result: Result) -> None:
        self.table.counted_rows = result.rows


class _Nowhere(Sink):
    takes_rows = False

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows.select(pl.len())

    def commit(self, staged: pl.DataFrame) -> None:
        pass

    def discard(self) -> None:
        pass


def counted(table: LazyTable) -> LazyTable:
    return table.then(lambda plan: Aggregate(plan, (), {"rows": count_rows()}))


def defer(duty: PendingAction) -> None:
    assert duty.origin
    if not duty.origin.pending.dry:
        duty.origin.pending.append(duty)


def flush_with(*duties: PendingAction) -> None:
    """Carry these out at once, and the pending with them."""
    step = current_step.get()
    if step and step.pending.dry:
        raise UnknownUntilRun
    pending = step.pending if step else []
    pending += duties
    flush(pending)


def flush(pending: list[PendingAction]) -> None:
    duties = pending.copy()
    pending.clear()
    with ExitStack() as staged:
        for duty in duties:
            if duty.sink:
                staged.callback(duty.sink.discard)
        start, outcome = perf_counter(), _compute(duties)
        if duties and (origin := duties[0].origin):
            origin.computed(perf_counter() - start, not isinstance(outcome, Exception), lambda: _steps_behind(duties))
        if not isinstance(outcome, Exception):
            for duty, result in zip(duties, outcome, strict=True):
                _conclude(duty, result)
            return
    culprit, cause = _blame(duties, outcome)
    if culprit is None and len(duties) > 1:
        for duty in duties:
            flush([duty])
        return
    if culprit:  # the steps before the failing one still take effect
        flush([duty for duty in duties if _comes_before(duty, culprit)])
    raise _failure(culprit or duties[0].origin, cause)


def _steps_behind(duties: Sequence[PendingAction]) -> list[StepContext | None]:
    plans = to_compute(*(duty.table.plan for duty in duties))
    return [*(duty.origin for duty in duties), *(plan.origin for plan in plans if plan.held is None)]


def _comes_before(duty: PendingAction, step: StepContext) -> bool:
    """A job starts before its steps, so the order alone does not tell."""
    earlier = duty.origin is not None and duty.origin.number < step.number
    return earlier and all(plan.origin is not step for plan in to_compute(duty.table.plan))


def _conclude(duty: PendingAction, result: Result) -> None:
    token = current_step.set(duty.origin)
    try:
        duty.conclude(result)
    except Exception as cause:
        error = _failure(duty.origin, cause)
    else:
        count_as_computed(duty.table)
        return
    finally:
        current_step.reset(token)
    raise error


def count_as_computed(table: LazyTable) -> None:
    for each in ancestry([table], lambda table: () if table.computed else table.parents):
        each.computed = True


def engine_of(duties: Sequence[PendingAction]) -> Any:
    origin = duties[0].origin if duties else None
    return engine_named((origin.pending.engine if origin else Engine()).name)


def _compute(duties: Sequence[PendingAction]) -> list[Result] | Exception:
    memory = duties[0].origin.pending.memory if duties and duties[0].origin else None
    cache = duties[0].origin.pending.cache if duties and duties[0].origin else None
    while True:
        try:
            if cache:
                return list(cache.compute(duties, memory))
            return list(engine_of(duties).compute([(duty.table.plan, duty.sink) for duty in duties], memory))
        except SchemaChanged:
            LazyTable.revision += 1
            for duty in duties:
                if duty.sink:
                    duty.sink.discard()
        except (Exception, pl.exceptions.PanicException) as cause:
            error = cause if isinstance(cause, Exception) else DataError(str(cause))
            return duties[0].sink.explain(error) if len(duties) == 1 and duties[0].sink else error


def _blame(duties: Sequence[PendingAction], cause: Exception) -> tuple[StepContext | None, Exception]:
    """The step that caused the failure, if it is not the one that needed the rows, and the failure in its terms."""
    if isinstance(cause, SourceError):
        scans = (plan for plan in to_compute(*(duty.table.plan for duty in duties)) if isinstance(plan, Scan))
        return next((scan.origin for scan in scans if scan.source is cause.source), None), cause
    if isinstance(cause, pl.exceptions.PolarsError):
        culprit, message = engine_of(duties).first_to_fail([duty.table.plan for duty in duties], cause)
        return culprit.origin if culprit else None, DataError(message)
    return None, cause


def _failure(origin: StepContext | None, cause: Exception) -> BaseException:
    if isinstance(cause, OSError) and not isinstance(cause, PipelineError):
        cause = DataError(f"{cause.filename}: {cause.strerror}" if cause.filename else str(cause))
    return origin.failure(cause) if origin else cause
