"""The option `foreach`."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pipecfg.bind.coerce import described
from pipecfg.errors import Mistake
from pipecfg.protocols import Backlog, Table, Verified
from pipecfg.run.call import Action, Call
from pipecfg.run.state import Session
from pipecfg.run.step_context import RunningStep, replayable
from pipecfg.run.threads import in_parallel

MAX_PARALLEL = 1_000


def _is_list(items: object) -> None:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise Mistake(f"'foreach' takes a list or a table, not {described(items)}")


def _in_range(threads: int) -> None:
    if not 1 <= threads <= MAX_PARALLEL:
        raise Mistake(f"'parallel' is from 1 to {MAX_PARALLEL:,}")


Parallel = Annotated[int, Verified(_in_range)]


def foreach(action: Action, call: Call, *, foreach: Annotated[Any, Verified(_is_list)], parallel: Parallel = 1) -> Any:
    """Once for each `item` of a list, or row of a table. The output is the list of outputs; tables are stacked."""
    with RunningStep(call).blamed():
        previous = replayable(call.previous, call)
        calls = [replace(call, previous=previous, names={**call.names, "item": item}) for item in foreach]
    at_once = parallel > 1 and "per" not in call.step.options  # there, it is records that run side by side
    outputs = side_by_side(action, calls, parallel) if at_once else [action(each) for each in calls]
    with RunningStep(call).blamed():
        return combined(outputs)


def combined(outputs: list[object]) -> object:
    if not outputs or not all(isinstance(each, Table) for each in outputs):
        return outputs
    from pipecfg.tables.unions import stack

    return stack(outputs)


def side_by_side(action: Action, calls: list[Call], threads: int) -> list[object]:
    """Each call has a store and a backlog of its own, which are merged in order, so timing changes no result."""
    if not calls:
        return []
    session = calls[0].session
    session.settle()

    def alone(call: Call) -> tuple[object, Session]:
        results = ChainMap[str, object]({}, session.results)
        backlog = Backlog(memory=session.backlog.memory, cache=session.backlog.cache, engine=session.backlog.engine)
        own = replace(session, backlog=backlog, results=results, stored_at={}, sources={}, rejected=[*earlier])
        output = action(replace(call, session=own))
        own.settle()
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
