"""The store and the log, as a step's own code gets them from its context."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pipecfg.bind.values import View
from pipecfg.errors import UsageError
from pipecfg.protocols import StepContext


class StoreView(View):
    """The store, which never takes an earlier job that was left out for one that has no result."""

    def __init__(self, results: Mapping[str, Any], left_out: Mapping[str, str], job: str) -> None:
        super().__init__(results)
        self._left_out, self._job = left_out, job

    def __getitem__(self, name: str) -> Any:
        self._require([name])
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        self._require([name])
        return super().__contains__(name)

    def __iter__(self) -> Iterator[str]:
        self._require(self._left_out)
        return super().__iter__()

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _require(self, names: Iterable[Any]) -> None:
        jobs = (self._left_out[name] for name in names if name in self._left_out and name not in self.raw)
        if other := next(jobs, None):
            raise UsageError(f"job '{other}' was not run; give job '{self._job}' the option `needs: [{other}]`")


class StepLog(logging.LoggerAdapter[Any]):
    """Puts the job and the step on each record, and keeps secrets out of it."""

    def __init__(self, step: StepContext) -> None:
        super().__init__(logging.getLogger("pipecfg"), {"job": step.job, "step": step.step})
        self._mask = step.mask

    def log(self, level: int, msg: object, *args: Any, **kwargs: Any) -> None:
        if self.isEnabledFor(level):
            text = logging.LogRecord("", level, "", 0, msg, args, None).getMessage()
            if kwargs.pop("exc_info", None):
                from traceback import format_exc

                text += f"\n{format_exc().rstrip()}"
            super().log(level, self._mask(text), **kwargs)
