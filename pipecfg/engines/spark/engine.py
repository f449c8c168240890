"""Computes plans as Spark jobs, and stages their rows in sinks."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import polars as pl

from pipecfg.column import Columns
from pipecfg.engines.column_usage import used_columns
from pipecfg.engines.evaluation import Targets, compute_as_needed
from pipecfg.engines.polars import engine as local
from pipecfg.engines.polars.operations import RowOrder, required_order
from pipecfg.engines.spark import session, sources
from pipecfg.engines.spark.checkpoints import CheckpointSink, CheckpointSource, checkpoint, ensure_sorted
from pipecfg.engines.spark.errors import SparkOverflow, translate_errors
from pipecfg.engines.spark.expressions import WorkerError
from pipecfg.engines.spark.frames import SparkFrame, computed_now, from_polars, to_polars
from pipecfg.engines.spark.operations import FEW_ROWS, limit, translate
from pipecfg.engines.spark.session import run_cancellable
from pipecfg.engines.spark.sources import Scanned, required_conditions
from pipecfg.engines.spark.spark_sql import SqlTranslator
from pipecfg.engines.spark.tasks import SparkExecutor, collect_results, iter_results
from pipecfg.errors import DataError
from pipecfg.protocols import current_step
from pipecfg.storage.files import Spool, scan_spooled
from pipecfg.tables.actions import Holder, QueryResult
from pipecfg.tables.plan import Aggregate, Explode, Join, Limit, Plan, Query, RangeJoin, Scan, Sort, to_compute
from pipecfg.tables.source_sink import SchemaChanged, Sink, SourceError
from pipecfg.write.parts import PartSink

# Spark plans a shared frame once for each way that leads to it, and recurses down a chain. Past this many
# operations, counted that way, a frame is computed on its own.
MAX_WEIGHT = 60
MAX_ORDER_COLUMNS = 8  # beyond which the rows are sorted and numbered anew
MAX_FETCHED_ROWS = 10_000  # of a result that nobody has asked for; so few can still be read after the session has ended

PART_BYTES = 128 << 20  # in a worker's memory


def compute(targets: Targets, memory: int | None = None) -> list[QueryResult]:
    plans = to_compute(*(plan for plan, _ in targets))
    if _fits_on_driver(plans):
        return local.compute(targets, memory)
    for scan in (plan.held or plan for plan in plans if plan.materialized is None):
        if isinstance(scan, Scan) and isinstance(scan.source, CheckpointSource):
            scan.source.require_session()  # before its run's settings end a later run's session
    origin = current_step.get() or next((plan.origin for plan in reversed(plans) if plan.origin), None)
    token = current_step.set(origin)  # whose run says where Spark is
    try:
        return run_cancellable(lambda: compute_as_needed(targets, _run_with_overflow_retry))
    finally:
        current_step.reset(token)


def first_to_fail(roots: Sequence[Plan], error: Exception, memory: int | None = None) -> tuple[Plan | None, str]:
    if isinstance(error, WorkerError):
        return error.culprit, error.args[0]
    return local.first_to_fail(roots if _fits_on_driver(to_compute(*roots)) else [], error, memory)


def holder(plan: Plan) -> Holder | None:
    """Return a sink that keeps the rows on the workers, unless they will be few."""
    plans = to_compute(plan)
    if _fits_on_driver(plans):
        return None
    rows: dict[Plan, float] = {}  # a generous estimate
    for node in plans:
        if node.materialized is not None:
            rows[node] = node.materialized.height
        elif node.held or isinstance(node, Scan):
            made_of = node.source.made_of if isinstance(node, Scan) else None
            rows[node] = sum(file.size for file in made_of[0]) if made_of else math.inf
        elif isinstance(node, Aggregate) and not node.keys:
            rows[node] = 1
        elif isinstance(node, Limit) and node.rows is not None:
            rows[node] = min(node.rows, rows[node.parent])
        elif isinstance(node, Join | RangeJoin):
            rows[node] = (1 + rows[node.parent]) * (1 + rows[node.right])
        else:
            rows[node] = math.inf if isinstance(node, Explode) else sum(rows[parent] for parent in node.parents)
    return _WorkerHolder() if rows[plan] > MAX_FETCHED_ROWS else None


class _WorkerHolder(CheckpointSink, Holder):
    def hand_over(self, plan: Plan, rows: int) -> None:
        if rows > MAX_FETCHED_ROWS:
            plan.held = Scan(CheckpointSource(self.frame))
        else:
            plan.materialized = run_cancellable(lambda: to_polars(self.frame, plan.columns))


def _fits_on_driver(plans: Sequence[Plan]) -> bool:
    """Return whether all the rows are on the driver already, and cannot become many."""
    max_rows: dict[Plan, int] = {}
    for plan in plans:
        if plan.materialized is None and (isinstance(plan, Scan) or plan.held):
            return False
        sizes = (
            [plan.materialized.height]
            if plan.materialized is not None
            else [max_rows[parent] for parent in plan.parents]
        )
        max_rows[plan] = sum(sizes) + (
            math.prod(sizes) if isinstance(plan, Join | RangeJoin) and plan.materialized is None else 0
        )
        if max_rows[plan] > FEW_ROWS and plan.materialized is None and not isinstance(plan, Limit):
            return False
    return True


def _run_with_overflow_retry(targets: Targets) -> list[QueryResult]:
    """Run the query. After an overflow, retry with Polars' arithmetic, which names the step and value or succeeds."""
    if session.spark().conf.get("spark.sql.ansi.enabled") == "true":
        with suppress(SparkOverflow):
            return _run_query(targets, SqlTranslator(may_overflow=True))
        for sink in filter(None, (sink for _, sink in targets)):
            sink.discard()
    return _run_query(targets, SqlTranslator(may_overflow=False))


def _run_query(targets: Targets, translator: SqlTranslator) -> list[QueryResult]:
    roots = [plan for plan, _ in targets]
    computed = [plan for plan, sink in targets if sink or plan.materialized is None]
    scanned: Scanned = {}
    with ExitStack() as cleanup:
        try:
            with translate_errors():
                frames = _build_frames(computed, translator, scanned, cleanup)
                results = [_result(plan, sink, frames) for plan, sink in targets]
        except (DataError, WorkerError) as error:
            if isinstance(error, WorkerError):
                error.culprit = next((plan for plan in to_compute(*roots) if id(plan) == error.args[1]), None)
            if not isinstance(error, SourceError):
                sources.verify(scanned, error)
            raise
        with translate_errors():
            sources.verify(scanned)
    return results


def _result(plan: Plan, sink: Sink | None, frames: dict[Plan, SparkFrame]) -> QueryResult:
    if sink:
        return _stage(sink, frames[plan], plan.columns)
    rows = to_polars(frames[plan], plan.columns) if plan.materialized is None else plan.materialized
    return QueryResult(rows, rows.height)


def _build_frames(
    roots: Sequence[Plan], translator: SqlTranslator, scanned: Scanned, cleanup: ExitStack
) -> dict[Plan, SparkFrame]:
    """Return a frame for each plan. A shared plan is computed once, and persisted until `cleanup` closes."""
    plans = to_compute(*roots)
    consumers = Counter([*roots, *(parent for plan in plans if plan.materialized is None for parent in plan.parents)])
    need, used = required_order(plans, roots, consumers), used_columns(plans, roots)
    conditions = required_conditions(plans, roots)
    frames: dict[Plan, SparkFrame] = {}
    weights: dict[Plan, int] = {}
    for plan in plans:
        names = [name for name in plan.columns if name in used[plan]]
        if plan.materialized is not None:
            frame = from_polars(plan.materialized, names)
        elif isinstance(plan, Query):  # which has no table, or the step would have been refused
            frame = from_polars(local.compute([(plan, None)])[0].frame, names)
        elif isinstance(plan, Scan):
            frame = sources.scan(plan.source, used[plan], conditions[plan], scanned)
            if plan.source.columns != plan.columns:  # another query has corrected them
                raise SchemaChanged
        elif (
            isinstance(plan, Limit)
            and isinstance(sort := plan.parent, Sort)
            and sort.materialized is None
            and consumers[sort] == 1
        ):
            frame = limit(frames[sort.parent], plan, sort.keys)
        else:
            frame = translate(
                plan, used[plan], need[plan] != RowOrder.NONE, translator, *map(frames.__getitem__, plan.parents)
            )
        frame = frame.select_columns(names) if need[plan] else frame.select_columns(names).without_order()
        if len(frame.order) > MAX_ORDER_COLUMNS:
            frame = frame.with_order_of(frame.sorted_data())
        weights[plan] = 1 + sum(weights[parent] for parent in plan.parents if plan.materialized is None)
        if weights[plan] > MAX_WEIGHT:
            frame, weights[plan] = replace(frame, data=computed_now(frame.data)), 1
        elif consumers[plan] > 1 and plan.materialized is None:
            cleanup.callback(frame.data.persist().unpersist)
        frames[plan] = frame
    return frames


def _stage(sink: Sink, frame: SparkFrame, columns: Columns) -> QueryResult:
    frame = frame.select_columns(columns)
    if not sink.takes_rows:  # Spark would skip the columns if it did the counting itself
        return QueryResult(pl.DataFrame(), sum(collect_results(frame, lambda batches: [sum(map(len, batches))])))
    frame = ensure_sorted(frame)
    if isinstance(sink, CheckpointSink):
        sink.frame = checkpoint(frame)
        with translate_errors():
            return QueryResult(pl.DataFrame(), sink.frame.data.count())
    if isinstance(sink, PartSink) and columns and (write := sink.stage_parts(columns, SparkExecutor())):
        rebatch = partial(_rebatch, dict(columns))
        sink.join(written := collect_results(frame, lambda batches: map(write, rebatch(batches))))
        return QueryResult(pl.DataFrame(), sum(batch.rows for batch in written))
    return _stage_on_driver(sink, frame, columns)


def _rebatch(columns: Columns, batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    buffered, size = [], 0.0
    for rows in filter(len, batches):
        buffered.append(rows.select(pl.selectors.by_name(list(columns))))
        if (size := size + rows.estimated_size()) >= PART_BYTES:
            yield pl.concat(buffered)
            buffered, size = [], 0
    if buffered:
        yield pl.concat(buffered)


def _stage_on_driver(sink: Sink, frame: SparkFrame, columns: Columns) -> QueryResult:
    spool, count = Spool(), 0
    tables = [pl.LazyFrame(schema=dict(columns))]
    try:
        for number, rows in enumerate(iter_results(frame, partial(_rebatch, dict(columns)))):
            rows.write_ipc(path := spool.folder / str(number))
            tables.append(scan_spooled(path))
            count += rows.height
        return QueryResult(sink.stage(pl.concat(tables)).collect(engine="streaming"), count)
    finally:
        spool.remove()
