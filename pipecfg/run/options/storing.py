"""Options that put something in the store."""

import re
from dataclasses import replace
from typing import Annotated, Any

from pipecfg.errors import DataError, Mistake
from pipecfg.protocols import Rejects, StepContext, Table, Verified
from pipecfg.run.call import Action, Call
from pipecfg.run.events import Event
from pipecfg.run.running import RunningStep


def _is_limit(limit: int | str) -> None:
    if not re.fullmatch(r"\d+|\d+(\.\d+)? ?%", str(limit)):
        raise Mistake("'max_rejects' is a number of rows, or a share such as 5%")


def rejects(
    action: Action, call: Call, *, rejects: str, max_rejects: Annotated[int | str, Verified(_is_limit)] | None = None
) -> Any:
    """Rows that fail are stored under a name, and the rest go on."""
    collected = _Rejects(call, rejects, max_rejects)
    output = action(replace(call, rejects=collected))
    with RunningStep(call).blamed():
        from pipecfg.tables.rejects import all_rejects

        call.session.store(rejects, all_rejects(collected.tables))
    return output


class _Rejects(Rejects):
    def __init__(self, call: Call, name: str, limit: int | str | None) -> None:
        self.tables: list[Table] = []
        self._call, self._name, self._limit, self._so_far = call, name, limit, 0

    def add(self, table: Table) -> None:
        self.tables.append(table)

    def count(self, step: StepContext, table: Table, rejected: int, kept: int) -> None:
        self._so_far += rejected
        total, limit = rejected + kept, self._limit
        counts = f"{rejected:,} of {total:,} rows"
        if rejected and not kept:
            raise DataError(f"every row was rejected ({total:,})\n{table.preview(5)}", table)
        if isinstance(limit, str) and limit.endswith("%"):
            too_many = rejected * 100 > float(limit[:-1]) * total
        else:
            too_many = limit is not None and self._so_far > int(limit)
        if too_many:
            before = f", after {self._so_far - rejected:,} before" if self._so_far > rejected else ""
            raise DataError(f"{counts} were rejected{before}, but max_rejects is {limit}\n{table.preview(5)}", table)
        (step.log.warning if rejected else step.log.info)(f"{step.step} rejected {counts}, stored as '{self._name}'")
        assert isinstance(step, RunningStep)
        self._call.session.listeners.tell("after_reject", Event(step.spec, target=self._name, rows=rejected))
