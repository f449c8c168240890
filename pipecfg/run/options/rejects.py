"""Options that put something in the store."""

import math
import re
from dataclasses import replace
from typing import Annotated, Any

from pipecfg.errors import DataError, UsageError
from pipecfg.protocols import Rejects, StepContext, Table, Validator
from pipecfg.run.call import Action, Call
from pipecfg.run.events import Event
from pipecfg.run.state import Rejected
from pipecfg.run.step_context import RunningStep, replayable


def store(action: Action, call: Call, *, store: str) -> Any:
    """The output is also stored under this name."""
    output = replayable(action(call), call)
    call.session.store(store, output)
    return output


def _is_limit(limit: int | str) -> None:
    if not re.fullmatch(r"\d+|\d+(\.\d+)? ?%", str(limit)):
        raise UsageError("'max_rejects' is a number of rows, or a share such as 5%")


def rejects(
    action: Action, call: Call, *, rejects: str, max_rejects: Annotated[int | str, Validator(_is_limit)] | None = None
) -> Any:
    """Rows that fail are stored under this name, and the rest go on."""
    output = action(replace(call, rejects=LimitedRejects(rejects, max_rejects, len(call.session.rejected))))
    with RunningStep(call).attribute_errors():
        call.session.store_rejects(rejects)
    return output


class LimitedRejects(Rejects):
    def __init__(self, name: str, limit: int | str | None, start: int) -> None:
        self._name, self.limit, self._start = name, limit, start

    def _ours(self, step: RunningStep) -> list[Rejected]:
        return [each for each in step.session.rejected[self._start :] if each.name == self._name]

    def room(self, step: RunningStep) -> float:
        """How many more rows may be rejected. A share sets no bound until all rows have been seen."""
        if self.limit is None or str(self.limit).endswith("%"):
            return math.inf
        return int(self.limit) - sum(each.rows for each in self._ours(step))

    def add(self, step: StepContext, table: Table) -> None:
        assert isinstance(step, RunningStep)
        step.session.rejected.append(Rejected(self._name, table, step.spec, self))

    def count(self, step: StepContext, table: Table, rejected: int, kept: int) -> None:
        assert isinstance(step, RunningStep)
        ours = self._ours(step)
        before, total, limit = sum(each.rows for each in ours), rejected + kept, self.limit
        own = next(each for each in ours if each.table is table)
        own.rows, own.kept = rejected, kept
        counts = f"{rejected:,} of {total:,} rows"
        if rejected and not kept:
            raise DataError(f"every row was rejected ({total:,})\n{table.preview(5)}", table)
        if isinstance(limit, str) and limit.endswith("%"):
            too_many = rejected * 100 > float(limit[:-1]) * total
        else:
            too_many = limit is not None and before + rejected > int(limit)
        if too_many:
            earlier = f", after {before:,} before" if before else ""
            raise DataError(f"{counts} were rejected{earlier}, but max_rejects is {limit}\n{table.preview(5)}", table)
        (step.log.warning if rejected else step.log.info)(f"{step.step} rejected {counts}, stored as '{self._name}'")
        step.session.listeners.emit("after_reject", Event(step.spec, target=self._name, rows=rejected))
