"""What a step asks of an engine's workers, where there are none or they cannot do it."""

import inspect
from collections.abc import Iterator
from types import CodeType

from pipecfg.bind.signature import Strategy
from pipecfg.engines.workers import NEEDS_SPARK, has_workers
from pipecfg.errors import UsageError
from pipecfg.run.call import Call
from pipecfg.run.per_record.calls import OUT_OF_REACH
from pipecfg.spec.templates import Resource


def misplaced(call: Call, strategy: Strategy | None) -> Iterator[UsageError]:
    """`strategy` is None for a job."""
    step = call.step
    if not has_workers(call.session.pending.engine):
        if strategy and strategy.needs_spark:
            yield UsageError(f"'{step.name}' {NEEDS_SPARK}")
    elif step.options.get("per") is None:
        return
    elif strategy is None:
        yield UsageError("on Spark, `per: record` goes with a function, not with a job; put it on each step", "per")
    elif strategy.needs_spark:
        yield UsageError(f"'{step.name}' needs the Spark session, which the workers that run `per: record` lack", "per")
    elif any(isinstance(each, Resource) for each in step.placeholders()) or _reaches_the_run(strategy):
        yield UsageError(OUT_OF_REACH, "per")


def _reaches_the_run(strategy: Strategy) -> bool:
    code = getattr(inspect.unwrap(strategy.function), "__code__", None)
    return strategy.sees_store and code is not None and not {"store", "resources"}.isdisjoint(_names(code))


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))
