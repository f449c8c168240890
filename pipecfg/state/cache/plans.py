"""`--cache`: before a pass over the data, parts of its plan are looked up; after it, the small results are kept.

A plan's key has the types that its sources guessed. A result is kept only after a pass has borne those guesses out.
"""

from collections.abc import Sequence
from contextlib import suppress

import polars as pl

from pipecfg.engines.column_usage import used_columns
from pipecfg.engines.polars.engine import Result
from pipecfg.errors import DataError
from pipecfg.run.step_context import RunningStep
from pipecfg.spec.model import StepSpec
from pipecfg.state.cache.cache import Cache
from pipecfg.state.cache.digests import Uncacheable
from pipecfg.state.cache.frames import of_file, of_plan
from pipecfg.state.cache.parquet import packed_frame
from pipecfg.tables.pending import Evaluate, PendingAction, engine_of
from pipecfg.tables.plan import Aggregate, InMemory, Limit, Plan, Scan, ancestry, to_compute
from pipecfg.tables.source_sink import SchemaChanged

SMALL = 64 << 20  # bytes; a larger table is as quickly computed as kept or fingerprinted
FEW_ROWS = 100_000


class Pass:
    def __init__(self, cache: Cache, duties: Sequence[PendingAction], memory: int | None) -> None:
        self.cache, self.duties, self.memory = cache, duties, memory
        self._told: set[tuple[int, bool]] = set()
        self._barred: set[Plan] = set()
        for plan in ancestry((duty.table.plan for duty in duties), lambda plan: plan.parents):
            if self._bars(plan) or not self._barred.isdisjoint(plan.parents):
                self._barred.add(plan)

    def results(self) -> list[Result]:
        known: dict[PendingAction, Result] = {
            duty: result for duty in self.duties if isinstance(duty, Evaluate) and (result := self._counted(duty))
        }
        rest = [duty for duty in self.duties if duty not in known]
        roots = [duty.table.plan for duty in rest]
        for _ in ancestry(roots, self._parents_unless_found):
            pass
        extras, results = self._computed(rest, self._worth_keeping(roots))
        for plan, result in zip(extras, results[len(rest) :], strict=True):
            self._keep(plan, result)
        for duty, plan, result in zip(rest, roots, results, strict=False):
            if duty.sink is None or isinstance(duty, Evaluate):
                self._keep(plan, result, only_count=duty.sink is not None)
        known |= zip(rest, results, strict=False)
        return [known[duty] for duty in self.duties]

    def _computed(self, duties: list[PendingAction], extras: list[Plan]) -> tuple[list[Plan], list[Result]]:
        engine, wanted = engine_of(self.duties), [(duty.table.plan, duty.sink) for duty in duties]
        if extras:
            try:
                return extras, engine.compute([*wanted, *((plan, None) for plan in extras)], self.memory)
            except SchemaChanged:
                raise
            except (DataError, pl.exceptions.PolarsError):  # perhaps in a row that only the cache wanted
                for sink in filter(None, (duty.sink for duty in duties)):
                    sink.discard()
        return [], engine.compute(wanted, self.memory) if wanted else []

    def _bars(self, plan: Plan) -> bool:
        """Whether nothing that stands on it is cached."""
        if isinstance(plan, InMemory):
            return plan.frame.estimated_size() > SMALL
        if isinstance(plan, Scan) and plan.source.made_of is None:
            return True
        return id(_step_of(plan)) in self.cache.refused

    def _key(self, plan: Plan, kind: str = "rows") -> str | None:
        step = _step_of(plan)
        if step and plan not in self._barred and (self.cache.every_table or step.job in self.cache.jobs):
            with suppress(Uncacheable, DataError, OSError):  # the pass itself reports a file that cannot be read
                return self.cache.key(of_plan(plan), kind, self.cache.session.pending.engine.name)
        return None

    def _counted(self, duty: PendingAction) -> Result | None:
        key = self._key(duty.table.plan, "count")
        if entry := key and self.cache.get(key):
            self._tell(duty.table.plan, hit=True)
            return Result(pl.DataFrame(), entry.body["rows"])
        return None

    def _parents_unless_found(self, plan: Plan) -> Sequence[Plan]:
        if plan.held is None and (key := self._key(plan)) and (entry := self.cache.get(key)):
            plan.held = pl.read_parquet(entry.tables[0])
            self._tell(plan, hit=True)
        return plan.parents if plan.held is None else ()

    def _worth_keeping(self, roots: list[Plan]) -> list[Plan]:
        """Those that reduce, and that the pass computes in all their columns anyway."""
        plans = to_compute(*roots)
        used = used_columns(plans, roots)
        whole = {duty.table.plan for duty in self.duties if duty.sink is None}
        return [
            plan
            for plan in plans
            if plan.held is None and plan not in whole and used[plan] >= plan.columns.keys()
            if self._reduces(plan) and self._key(plan)
        ]

    def _reduces(self, plan: Plan) -> bool:
        if isinstance(plan, Limit):
            return plan.rows is not None and plan.rows <= FEW_ROWS
        return isinstance(plan, Aggregate) and not (self.memory and plan.keys)  # groups may be too many to hold

    def _keep(self, plan: Plan, result: Result, *, only_count: bool = False) -> None:
        step, key = _step_of(plan), self._key(plan, "count" if only_count else "rows")
        if not (step and key) or plan.held is not None:
            return
        self._tell(plan, hit=False, reason=self.cache.outdated.get(key))
        try:
            if only_count:
                self.cache.put(key, step, {"rows": result.rows})
            elif result.frame.estimated_size() <= SMALL:
                secrets = self.cache.session.environment.secrets.spellings
                self.cache.put(key, step, {}, [packed_frame(result.frame, secrets)])
        except Uncacheable as why:
            self.cache.decline(step, why)

    def _tell(self, plan: Plan, *, hit: bool, reason: str | None = None) -> None:
        step = _step_of(plan)
        if step is None or (id(step), hit) in self._told:
            return
        self._told.add((id(step), hit))
        scans = (each for each in ancestry([plan], lambda plan: plan.parents) if isinstance(each, Scan))
        files = {
            f"the file {file.label}": of_file(file)
            for scan in scans
            if scan.source.made_of
            for file in scan.source.made_of[0]
        }
        changes = self.cache.changes(step, files | {"its plan": of_plan(plan)}, "plan")
        reason = "nothing has changed" if hit else reason or changes.replace(", its plan changed", " changed")
        self.cache.tell(step, hit=hit, reason=reason)


def _step_of(plan: Plan) -> StepSpec | None:
    return plan.origin.spec if isinstance(plan.origin, RunningStep) else None
