"""The option `per`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, Literal

from pipecfg.bind.arguments import bind
from pipecfg.bind.coerce import describe_value
from pipecfg.bind.values import to_user
from pipecfg.engines.workers import has_workers
from pipecfg.errors import DataError, UsageError
from pipecfg.protocols import Table
from pipecfg.run.call import Action, Call
from pipecfg.run.options.foreach import Parallel
from pipecfg.run.per_record.calls import Record, function_handler
from pipecfg.run.per_record.loop import BATCH, Batch, Loop, batch_of
from pipecfg.run.step_context import RunningStep
from pipecfg.spec.model import JobSpec


def per(action: Action, call: Call, *, per: Literal["record"], parallel: Parallel = 1) -> Any:
    """`record`: the function gets each row as a dict, and what it returns forms the new table."""
    context, session, declared = RunningStep(call), call.session, None
    inner = replace(call, rejects=None, one_record=isinstance(call.step, JobSpec))
    with context.attribute_errors():
        binding = (
            None if inner.one_record else bind(session.registry[call.step.name], call.step, opens_job=not call.before)
        )
        context.input = input = binding.input_value(call.previous, call.scope) if binding else call.previous
        if binding and isinstance(input, Table) and has_workers(session.pending.engine):
            from pipecfg.run.per_record.workers import on_workers

            context.arguments = binding.prepared_arguments(call.scope, context)
            return on_workers(Loop(action, inner, context), input, binding.strategy, parallel)
        batches = _batches(input, parallel, call)
        session.flush()
        session.sources.clear()
        loop = Loop(action, inner, context)
        if binding:
            context.arguments = binding.prepared_arguments(call.scope, context)
            loop.handle, declared = function_handler(action, inner, binding, context), binding.strategy.columns
        if isinstance(input, Mapping):
            output = loop.one(next(batches), declared)
        else:
            output = loop.table(batches, parallel, declared)
        session.sources.clear()
        return output


def _batches(input: object, at_least: int, call: Call) -> Iterator[Batch]:
    if isinstance(input, Table):
        from pipecfg.io.batches import batches_of

        return map(batch_of, batches_of(input, at_least))
    if not isinstance(input, Mapping | list | tuple | Iterator):
        before = f" (the step before it, '{call.before.name}', returned nothing)" if call.before else ""
        raise UsageError(
            f"`per: record` takes a table or records, not {describe_value(input)}{before * (input is None)}"
        )
    records = map(_copy, [input] if isinstance(input, Mapping) else input)
    return (Batch(list(map(_copy, each)), each.copy) for each in iter(lambda: list(islice(records, BATCH)), []))


def _copy(record: object) -> Record:
    if not isinstance(record, Mapping):
        raise DataError(
            f"`per: record` takes records, which are mappings, but the input holds {describe_value(record)}"
        )
    twin: Record = to_user(dict(record))
    return twin
