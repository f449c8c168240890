"""The option `foreach`."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pipecfg.bind.coerce import describe_value
from pipecfg.errors import UsageError
from pipecfg.protocols import PendingWork, Table, Validator
from pipecfg.run.call import Action, Call
from pipecfg.run.state import Run
from pipecfg.run.step_context import RunningStep, replayable
from pipecfg.run.threads import in_parallel

MAX_PARALLEL = 1_000


def _is_list(items: object) -> None:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise UsageError(f"'foreach' takes a list or a table, not {describe_value(items)}")


def _in_range(threads: int) -> None:
    if not 1 <= threads <= MAX_PARALLEL:
        raise UsageError(f"'parallel' is from 1 to {MAX_PARALLEL:,}")


Parallel = Annotated[int, Validator(_in_range)]


def foreach(action: Action, call: Call, *, foreach: Annotated[Any, Validator(_is_list)], parallel: Parallel = 1) -> Any:
    """Once for each `item` of a list, or row of a table. The output is the list of outputs; tables are stacked."""
    with RunningStep(call).attribute_errors():
        previous = replayable(call.previous, call)
        calls = [replace(call, previous=previous, names={**call.names, "item": item}) for item in foreach]
    at_once = parallel > 1 and "per" not in call.step.options  # there, it is records that run side by side
    outputs = side_by_side(action, calls, parallel) if at_once else [action(each) for each in calls]
    with RunningStep(call).attribute_errors():
        return combined(outputs)


def combined(outputs: list[object]) -> object:
    if not outputs or not all(isinstance(each, Table) for each in outputs):
        return outputs
    from pipecfg.tables.unions import stack

    return stack(outputs)


def side_by_side(action: Action, calls: list[Call], threads: int) -> list[object]:
    """Each call has a store and a pending of its own, which are merged in order, so timing changes no result."""
    if not calls:
        return []
    session = calls[0].session
    session.flush()

    def alone(call: Call) -> tuple[object, Run]:
        results = ChainMap[str, object]({}, session.results)
        pending = PendingWork(memory=session.pending.memory, cache=session.pending.cache, engine=session.pending.engine)
        own = replace(session, pending=pending, results=results, stored_at={}, sources={}, rejected=[*earlier])
        output = action(replace(call, session=own))
        own.flush()
        return output, own

    earlier = list(session.rejected)
    done = in_parallel(alone, calls, threads)
    for _, own in done:
        session.rejected += own.rejected[len(earlier) :]
        for name in own.stored_at:
            session.store(name, own.results[name])
    for name in {each.name for each in session.rejected[len(earlier) :]}:
        session.store_rejects(name)
    session.sources.clear()
    return [output for output, _ in done]
