"""The two ways in which a run uses the cache: around a step, and around a pass over the data."""

from collections.abc import Sequence
from typing import Any

from pipecfg.run.call import Action, StepCall
from pipecfg.spec.model import JobSpec
from pipecfg.state.cache.run_cache import RunCache
from pipecfg.state.cache.steps import cached


class Cache(RunCache):
    def around(self, action: Action, call: StepCall, wanted: bool) -> Any:
        """Run a step through the cache if `wanted`; otherwise run it and keep its tables out of the cache."""
        if wanted:
            return cached(self, action, call)
        self.disabled.update(step.id for step in (call.spec.steps if isinstance(call.spec, JobSpec) else [call.spec]))
        return action(call)

    def compute(self, actions: Sequence[Any], engine: Any, memory: int | None) -> list[Any]:
        """Compute pending actions, reusing and storing the results of their plans."""
        from pipecfg.state.cache.plans import CachedPass

        return CachedPass(self, actions, engine, memory).results()
