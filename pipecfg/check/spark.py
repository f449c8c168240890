"""What a step asks of Spark's workers, where there are none or they cannot do it."""

import inspect
from collections.abc import Iterator
from types import CodeType

from pipecfg.bind.signature import Strategy
from pipecfg.engines import NEEDS_SPARK, has_workers
from pipecfg.errors import UsageError
from pipecfg.run.call import StepCall
from pipecfg.run.per_record.handlers import OUT_OF_REACH
from pipecfg.spec.templates import ResourceReference


def worker_errors(call: StepCall) -> Iterator[UsageError]:
    step, strategy = call.spec, call.step.binding.strategy if call.step.binding else None
    if not has_workers(call.run.pending.engine):
        if strategy and strategy.needs_spark:
            yield UsageError(f"'{step.name}' {NEEDS_SPARK}")
    elif step.options.get("per") is None:
        return
    elif strategy is None:
        yield UsageError("on Spark, `per: record` goes with a function, not with a job; put it on each step", "per")
    elif strategy.needs_spark:
        yield UsageError(f"'{step.name}' needs the Spark session, which the workers that run `per: record` lack", "per")
    elif any(isinstance(each, ResourceReference) for each in step.placeholders()) or _names_the_store(strategy):
        yield UsageError(OUT_OF_REACH, "per")


def _names_the_store(strategy: Strategy) -> bool:
    """Return whether the function itself uses `context.store` or `context.resources`. The run catches any other use."""
    code = getattr(inspect.unwrap(strategy.function), "__code__", None)
    return strategy.sees_store and code is not None and not {"store", "resources"}.isdisjoint(_names(code))


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))
