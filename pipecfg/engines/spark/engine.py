"""Computes plans as Spark jobs."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from pipecfg.engines.column_usage import used_columns
from pipecfg.engines.polars import engine as local
from pipecfg.engines.polars.engine import Result
from pipecfg.engines.polars.ordering import Need, needs
from pipecfg.engines.spark import errors, reading, session, writing
from pipecfg.engines.spark.frames import Frame, from_polars, to_polars
from pipecfg.engines.spark.jobs import watched
from pipecfg.engines.spark.native import Dialect
from pipecfg.engines.spark.operations import FEW_ROWS, limit, translate
from pipecfg.engines.spark.workers import Failed
from pipecfg.errors import DataError
from pipecfg.protocols import current_step
from pipecfg.tables.plan import Join, Limit, Plan, Scan, Sort, to_compute
from pipecfg.tables.source_sink import Sink, SourceError

Wanted = Sequence[tuple[Plan, Sink | None]]

# Spark plans a shared frame once for each way that leads to it, and recurses down a chain. Past this many
# operations, counted that way, a frame is computed on its own.
MAX_WEIGHT = 60
MAX_ORDER = 8  # columns


def compute(wanted: Wanted, memory: int | None = None) -> list[Result]:
    plans = to_compute(*(plan for plan, _ in wanted))
    if _are_small(plans):
        return local.compute(wanted, memory)
    origin = current_step.get() or next((plan.origin for plan in reversed(plans) if plan.origin), None)
    token = current_step.set(origin)  # whose run says where Spark is
    try:
        return watched(lambda: _with_a_cause(wanted))
    finally:
        current_step.reset(token)


def first_to_fail(roots: Sequence[Plan], error: Exception) -> tuple[Plan | None, str]:
    plans = to_compute(*roots)
    if isinstance(error, Failed):
        message, blamed = error.args
        return next((plan for plan in plans if id(plan) == blamed), None), message
    return local.first_to_fail(roots if _are_small(plans) else [], error)


def _are_small(plans: Sequence[Plan]) -> bool:
    """Whether all the rows are here already, and cannot become many."""
    most: dict[Plan, int] = {}
    for plan in plans:
        if plan.held is None and not plan.parents:
            return False
        sizes = [plan.held.height] if plan.held is not None else [most[parent] for parent in plan.parents]
        most[plan] = sum(sizes) + (math.prod(sizes) if isinstance(plan, Join) and plan.held is None else 0)
        if most[plan] > FEW_ROWS and plan.held is None and not isinstance(plan, Limit):
            return False
    return True


def _with_a_cause(wanted: Wanted) -> list[Result]:
    """After an overflow, the workers do the arithmetic: they name the step and the value, or find that all is well."""
    if session.spark().conf.get("spark.sql.ansi.enabled") == "true":
        with suppress(errors.Overflow):
            return _query(wanted, Dialect(may_overflow=True))
        for sink in filter(None, (sink for _, sink in wanted)):
            sink.discard()
    return _query(wanted, Dialect(may_overflow=False))


def _query(wanted: Wanted, dialect: Dialect) -> list[Result]:
    roots = [plan for plan, _ in wanted]
    sources = [plan.source for plan in to_compute(*roots) if isinstance(plan, Scan) and plan.held is None]
    with ExitStack() as afterwards:
        for source in sources:
            afterwards.callback(reading.abandon, source)
        try:
            with errors.translated():
                frames = frames_of([plan for plan, sink in wanted if sink or plan.held is None], dialect, afterwards)
                results = [_result(plan, sink, frames) for plan, sink in wanted]
        except (DataError, Failed) as error:
            for source in () if isinstance(error, SourceError) else sources:  # a wrong guess may be the cause
                reading.finish(source)
            raise
        with errors.translated():
            for source in sources:
                reading.finish(source)
    return results


def _result(plan: Plan, sink: Sink | None, frames: dict[Plan, Frame]) -> Result:
    if sink:
        return writing.stage(sink, frames[plan], plan.columns)
    rows = to_polars(frames[plan], plan.columns) if plan.held is None else plan.held
    return Result(rows, rows.height)


def frames_of(roots: Sequence[Plan], dialect: Dialect, afterwards: ExitStack) -> dict[Plan, Frame]:
    """A frame for each plan. What several stand on is computed once, and kept until `afterwards`."""
    plans = to_compute(*roots)
    readers = Counter([*roots, *(parent for plan in plans if plan.held is None for parent in plan.parents)])
    need, used = needs(plans, roots, readers), used_columns(plans, roots)
    frames: dict[Plan, Frame] = {}
    weights: dict[Plan, int] = {}
    for plan in plans:
        names = [name for name in plan.columns if name in used[plan]]
        if plan.held is not None:
            frame = from_polars(plan.held, names)
        elif isinstance(plan, Scan):
            frame = reading.scan(plan.source, used[plan])
        elif (
            isinstance(plan, Limit)
            and isinstance(sort := plan.parent, Sort)
            and sort.held is None
            and readers[sort] == 1
        ):
            frame = limit(frames[sort.parent], plan, sort.keys)
        else:
            frame = translate(
                plan, used[plan], need[plan] != Need.NOTHING, dialect, *map(frames.__getitem__, plan.parents)
            )
        frame = frame.only(names) if need[plan] else frame.only(names).unordered()
        if len(frame.order) > MAX_ORDER:
            frame = frame.numbered(frame.in_order())
        weights[plan] = 1 + sum(weights[parent] for parent in plan.parents if plan.held is None)
        if weights[plan] > MAX_WEIGHT:
            frame, weights[plan] = replace(frame, data=frame.data.localCheckpoint()), 1
        elif readers[plan] > 1 and plan.held is None:
            afterwards.callback(frame.data.persist().unpersist)
        frames[plan] = frame
    return frames
