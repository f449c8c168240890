"""How to build a table's plan. A guessed column type may prove wrong, and then the plan is built again."""

from collections.abc import Callable, Iterable

from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.protocols import current_step
from pipecfg.tables.plan import Plan, Scan, ancestry, to_compute
from pipecfg.tables.source_sink import Source


class Recipe:
    def __init__(self, build: Callable[..., Plan], *parents: "Recipe") -> None:
        """`build` gets the plan of each parent."""
        self.build, self.parents, self.origin = build, parents, current_step.get()
        self.computed = False
        self.counted_rows: int | None = None
        self.is_pending = False  # with all its rows and columns
        self._plan: Plan | None = None
        # All tables of a run share one list, so a plan is stale when the list has grown since it was built.
        inherited = parents[0]._schema_changes if parents else []
        self._schema_changes: list[object] = self.origin.pending.schema_changes if self.origin else inherited
        self._built_after = 0

    @property
    def plan(self) -> Plan:
        if not self._is_current():
            for table in ancestry([self], lambda table: () if table._is_current() else table.parents):
                if not table._is_current():
                    table._rebuild()
        assert self._plan
        return self._plan

    def sources(self) -> list[Source]:
        return [each.source for each in to_compute(*(p.plan for p in self.parents)) if isinstance(each, Scan)]

    def correct_guess(self) -> bool:
        """Replace what `build` or a later step has only assumed of the rows by the truth. Return whether it did."""
        return False

    def mark_computed(self) -> None:
        for each in ancestry([self], lambda table: () if table.computed else table.parents):
            each.computed = True

    def _is_current(self) -> bool:
        if (plan := self._plan) is None:
            return False
        return self._built_after == len(self._schema_changes) or plan.materialized is not None or bool(plan.held)

    def _rebuild(self) -> None:
        token, changes = current_step.set(self.origin), len(self._schema_changes)
        try:
            self._plan, self._built_after = self.build(*(parent.plan for parent in self.parents)), changes
        except UsageError as error:
            if isinstance(error, ColumnTypeError) and error.near:
                reasons = filter(None, (source.why(error.near) for source in self.sources()))
                error.reword("\n".join([str(error), *reasons]))
            if self.origin and self._plan:  # it was sound with the guessed types, and its step is long past
                raise self.origin.failure(error) from error
            raise
        finally:
            current_step.reset(token)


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
    """Mark the plans of these tables' run as stale, since a source has corrected its columns."""
    lists = {id(each._schema_changes): each._schema_changes for each in ancestry(tables, lambda table: table.parents)}
    for changes in lists.values():
        changes.append(None)
