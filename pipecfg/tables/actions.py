"""A table's recipe, and the actions that make it real: holding a result, testing a rule, writing an output.

`execute` computes the actions in one pass, then completes them in the order of their steps. So a write is committed
only after every check above it has passed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from importlib import import_module
from time import perf_counter
from typing import Any, Protocol, cast

import polars as pl

from pipecfg.errors import ColumnTypeError, DataError, PipelineError, UsageError
from pipecfg.expressions.functions import count_rows
from pipecfg.protocols import CommitToken, EngineSettings, StrategyContext, current_step, raise_if_late, waited_for
from pipecfg.tables.plan import Aggregate, Plan, Scan, ancestry, to_compute
from pipecfg.tables.source_sink import Corrections, SchemaChanged, Sink, Source, SourceError


class Recipe:
    """How to build a table's plan. A guessed column type may prove wrong, and then the plan is built again."""

    def __init__(self, build: Callable[..., Plan], *parents: "Recipe") -> None:
        """`build` gets the plan of each parent."""
        self.build, self.parents, self.origin = build, parents, current_step.get()
        self.computed = False
        self.counted_rows: int | None = None
        self.is_pending = False  # with all its rows and columns
        self.diagnose: Callable[[], None] | None = (
            None  # after a query has failed at its step: may raise a better error
        )
        self._plan: Plan | None = None
        self._corrections: Sequence[Corrections] = () if parents else (Corrections(),)  # of the rows that it stems from
        self._built_after = 0  # so many of them

    @property
    def plan(self) -> Plan:
        if not self._is_current():
            for table in ancestry([self], lambda table: () if table._is_current() else table.parents):
                if not table._is_current():
                    table._rebuild()
        assert self._plan
        return self._plan

    def sources(self) -> list[Source]:
        plans = to_compute(*(parent.plan for parent in self.parents))
        return [plan.source for plan in plans if isinstance(plan, Scan)]

    def correct_guess(self) -> bool:
        """Replace what `build` or a later step has only assumed of the rows by the truth. Return whether it did."""
        return False

    def mark_computed(self) -> None:
        for ancestor in ancestry([self], lambda table: () if table.computed else table.parents):
            ancestor.computed = True

    def keep(self, plan: Plan) -> None:
        """Stay with a plan that has its rows."""
        self._plan = plan

    def _is_current(self) -> bool:
        if (plan := self._plan) is None:
            return False
        return self._built_after == _total(self._corrections) or plan.materialized is not None or bool(plan.held)

    def _rebuild(self) -> None:
        token = current_step.set(self.origin)
        try:
            if len(self.parents) == 1:
                self._corrections = self.parents[0]._corrections
            elif self.parents:
                self._corrections = tuple({counter for parent in self.parents for counter in parent._corrections})
            count = _total(self._corrections)
            plan = self.build(*(parent.plan for parent in self.parents))
            if self._plan is None and not self.parents and isinstance(plan, Scan):  # other tables may scan it too
                self._corrections = (plan.source.corrections,)
            self._plan, self._built_after = plan, count
        except UsageError as error:
            if isinstance(error, ColumnTypeError) and error.near:
                reasons = filter(None, (source.why(error.near) for source in self.sources()))
                error.reword("\n".join([str(error), *reasons]))
            if self.origin and self._plan:  # it was sound with the guessed types, and its step is long past
                raise self.origin.failure(error) from error
            raise
        finally:
            current_step.reset(token)


def _total(corrections: Iterable[Corrections]) -> int:
    return sum(counter.count for counter in corrections)


def recover(tables: Iterable[Recipe]) -> bool:
    """After a query failed: have these tables and their ancestors correct their guesses. Return whether any did."""
    changed = False
    for table in ancestry(tables, lambda table: () if table.computed else table.parents):
        token = current_step.set(table.origin)
        try:
            if table.correct_guess():
                replan([table])
                changed = True
        finally:
            current_step.reset(token)
    return changed


def replan(tables: Iterable[Recipe]) -> None:
    """Mark as stale the plans that share rows with these tables, since a guess about those rows has been corrected."""
    roots = (table for table in ancestry(tables, lambda table: table.parents) if not table.parents)
    for corrections in {counter for root in roots for counter in root._corrections}:
        corrections.count += 1


@dataclass(frozen=True)
class QueryResult:
    frame: pl.DataFrame  # the rows; for a sink, what its query gave
    rows: int


class Holder(Sink):
    """Keeps a result on an engine's workers."""

    @abstractmethod
    def hand_over(self, plan: Plan, rows: int) -> None:
        """Make the rows that were staged those of the plan."""


class Engine(Protocol):
    def compute(self, wanted: Sequence[tuple[Plan, Sink | None]], memory: int | None) -> list[QueryResult]:
        """Compute each plan, into its sink if it has one."""

    def first_to_fail(self, roots: Sequence[Plan], error: Exception, memory: int | None) -> tuple[Plan | None, str]:
        """Return the operation that caused a query's error, and the error in the user's terms."""

    def holder(self, plan: Plan) -> Holder | None:
        """Return a sink for rows that have to be kept, unless they are best kept in this process."""


class PendingAction(ABC):
    sink: Sink | None = None
    writes = keeps_rows = is_done = False

    def __init__(self, table: Recipe) -> None:
        self.table, self.origin = table, current_step.get() or table.origin
        self.plan: Plan  # the one that is computed, whatever another thread corrects meanwhile

    @abstractmethod
    def complete(self, result: QueryResult) -> None: ...

    def defer(self) -> None:
        """Add the action to its run's pending work."""
        assert self.origin
        self.origin.pending.add(self)


class Materialize(PendingAction):
    """Keeps the rows in memory."""

    keeps_rows = True

    def __init__(self, table: Recipe) -> None:
        super().__init__(table)
        table.is_pending = True

    def complete(self, result: QueryResult) -> None:
        self.plan.materialized, self.plan.held = result.frame, None
        self.table.keep(self.plan)


class Hold(Materialize):
    """Keeps the rows wherever the engine computes them, until somebody asks for them."""

    sink: Holder | None = None

    def complete(self, result: QueryResult) -> None:
        if self.sink:
            self.sink.hand_over(self.plan, result.rows)
            self.table.keep(self.plan)
            self.table.counted_rows = result.rows
        else:
            super().complete(result)


class Count(PendingAction):
    """Passes the number of rows to `test`, which may raise."""

    def __init__(self, table: Recipe, test: Callable[[int], None]) -> None:
        super().__init__(Recipe(row_count, table))
        self.test = test

    def complete(self, result: QueryResult) -> None:
        self.test(result.frame.item())


class Write(PendingAction):
    sink: Sink
    writes = True

    def __init__(self, table: Recipe, sink: Sink) -> None:
        super().__init__(table)
        self.sink, table.is_pending = sink, True

    def complete(self, result: QueryResult) -> None:
        self.commit(result.frame)
        self.table.counted_rows = result.rows
        if self.origin:
            self.origin.wrote(self.sink.label, result.rows)

    def commit(self, staged: pl.DataFrame) -> None:
        """Commit with the step's marks, unless an earlier try has."""
        self.sink.moves = self.origin.mark_moves if self.origin else ()
        commit_token = self.origin.receipt if self.origin else None
        self._commit_once(staged, commit_token) if commit_token else self.sink.commit(staged)

    def _commit_once(self, staged: pl.DataFrame, commit_token: CommitToken) -> None:
        if commit_token.earlier_value is not None and not commit_token.repeatable:
            if committed := self.sink.was_committed(commit_token):
                return
            if committed is None:
                commit_token.refuse_unless_repeated()
        if self.sink.uses_commit_token and not commit_token.repeatable:
            self.sink.commit_token = commit_token
            self.sink.commit(staged)
            return
        commit_token.begin()
        try:
            self.sink.commit(staged)
        except Exception:
            commit_token.failed()
            raise


class Evaluate(PendingAction):
    """Computes every value, so that any error is raised, and keeps none."""

    def __init__(self, table: Recipe) -> None:
        super().__init__(table)
        self.sink, table.is_pending = _NullSink(), True

    def complete(self, result: QueryResult) -> None:
        self.table.counted_rows = result.rows


class _NullSink(Sink):
    takes_rows = False

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows.select(pl.len())

    def commit(self, staged: pl.DataFrame) -> None:
        pass

    def discard(self) -> None:
        pass


def engine_named(name: str) -> Engine:
    return cast(Engine, import_module(f"pipecfg.engines.{name}.engine"))


def row_count(plan: Plan) -> Plan:
    return Aggregate(plan, (), {"rows": count_rows()})


def flush_with(*actions: PendingAction) -> None:
    """Carry out these actions at once. Within a step, the run's pending work shares the pass."""
    if step := current_step.get():
        step.pending.flush(*actions)
    elif origin := actions[0].origin:
        origin.pending.fork().flush(*actions)
    else:
        execute(actions, EngineSettings(), None, None)


def execute(actions: Sequence[PendingAction], settings: EngineSettings, memory: int | None, cache: Any) -> None:
    engine = engine_named(settings.name)
    with ExitStack() as staged:
        for action in actions:
            if isinstance(action, Hold):
                action.sink = engine.holder(action.table.plan)
            if action.sink:
                staged.callback(action.sink.discard)
        start, outcome = perf_counter(), _compute(actions, engine, memory, cache)
        if origin := actions[0].origin:
            origin.report_pass(perf_counter() - start, not isinstance(outcome, Exception), lambda: _steps(actions))
        if not isinstance(outcome, Exception):
            _note_sources(actions)
            for action, result in zip(actions, outcome, strict=True):
                _complete(action, result)
            return
    culprit, cause = _find_culprit(actions, engine, outcome, memory)
    if culprit is None and len(actions) > 1:
        for action in actions:
            execute([action], settings, memory, cache)
        return
    if culprit and (earlier := [action for action in actions if _comes_before(action, culprit)]):
        execute(earlier, settings, memory, cache)  # the steps before the failing one still take effect
    raise _failure(culprit or actions[0].origin, _diagnosed(actions, culprit, cause) if culprit else cause)


def _diagnosed(actions: Sequence[PendingAction], culprit: StrategyContext, cause: Exception) -> Exception:
    """Return the error that the failing step finds when it looks at its rows, or else the query's own."""
    token = current_step.set(culprit)
    try:
        for table in ancestry((action.table for action in actions), lambda table: table.parents):
            if table.origin is culprit and table.diagnose:
                table.diagnose()
    except DataError as error:
        return error
    finally:
        current_step.reset(token)
    return cause


def _compute(
    actions: Sequence[PendingAction], engine: Engine, memory: int | None, cache: Any
) -> list[QueryResult] | Exception:
    while True:
        targets = []
        try:
            for action in actions:
                action.plan = action.table.plan
            targets = [(action.plan, action.sink) for action in actions]
            return list(cache.compute(actions, engine, memory)) if cache else engine.compute(targets, memory)
        except SchemaChanged:
            replan(action.table for action in actions)
        except (Exception, pl.exceptions.PanicException) as cause:
            plans = to_compute(*(plan for plan, _ in targets))
            recovered = [plan for plan in plans if isinstance(plan, Scan) and plan.source.recover(cause)]
            if not (recovered or recover(action.table for action in actions)):
                error = cause if isinstance(cause, Exception) else _panic_error(str(cause))
                return actions[0].sink.explain(error) if len(actions) == 1 and actions[0].sink else error
        for action in actions:
            if action.sink:
                action.sink.discard()


def _panic_error(message: str) -> DataError:
    if "out-of-range date" in message:
        message = "a date lies beyond the year 262,000, which only Parquet can hold; filter it out or replace it"
    return DataError(message)


def _note_sources(actions: Sequence[PendingAction]) -> None:
    """Report what only showed far down a large file, such as its footer."""
    for plan in to_compute(*(action.table.plan for action in actions)):
        if isinstance(plan, Scan) and plan.origin and (note := plan.source.note()):
            plan.origin.note(note)


def _complete(action: PendingAction, result: QueryResult) -> None:
    token = current_step.set(action.origin)
    try:
        if action.writes:
            raise_if_late()
        with waited_for(action.origin) if action.writes else nullcontext():
            action.complete(result)
    except Exception as cause:
        error = _failure(action.origin, cause)
    else:
        action.table.mark_computed()
        action.is_done = True
        return
    finally:
        current_step.reset(token)
    raise error


def _steps(actions: Sequence[PendingAction]) -> list[StrategyContext | None]:
    """Return the steps whose work these actions do."""
    plans = to_compute(*(action.table.plan for action in actions))
    return [*(action.origin for action in actions), *(plan.origin for plan in plans if plan.materialized is None)]


def _comes_before(action: PendingAction, step: StrategyContext) -> bool:
    # A job starts before its steps, so the numbers alone do not tell.
    earlier = action.origin is not None and action.origin.number < step.number
    return earlier and all(plan.origin is not step for plan in to_compute(action.table.plan))


def _find_culprit(
    actions: Sequence[PendingAction], engine: Engine, cause: Exception, memory: int | None
) -> tuple[StrategyContext | None, Exception]:
    """Return the step that caused the failure, if it is not the one that needed the rows, and its error."""
    if isinstance(cause, SourceError):
        scans = (plan for plan in to_compute(*(action.table.plan for action in actions)) if isinstance(plan, Scan))
        return next((scan.origin for scan in scans if scan.source is cause.source), None), cause
    if isinstance(cause, pl.exceptions.PolarsError):
        culprit, message = engine.first_to_fail([action.table.plan for action in actions], cause, memory)
        return culprit.origin if culprit else None, DataError(message)
    return None, cause


def _failure(origin: StrategyContext | None, cause: Exception) -> BaseException:
    if isinstance(cause, OSError) and not isinstance(cause, PipelineError):
        cause = DataError(f"{cause.filename}: {cause.strerror}" if cause.filename else str(cause))
    return origin.failure(cause) if origin else cause
