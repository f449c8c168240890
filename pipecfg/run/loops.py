"""The option `foreach`, and how the items of any loop are kept apart."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, cast

from pipecfg.bind.coerce import describe_value
from pipecfg.bind.scope import FROM_TABLE, Unknown
from pipecfg.bind.values import is_tabular
from pipecfg.errors import UsageError
from pipecfg.protocols import Table, TimedOut, Validator
from pipecfg.run.options import replayable
from pipecfg.run.state import Action, Reachability, RunningStep, StepCall
from pipecfg.run.store import Store
from pipecfg.run.threads import MAX_PARALLEL, in_parallel
from pipecfg.spec.templates import Placeholder, path_prefixes
from pipecfg.storage.locations import as_loop

if TYPE_CHECKING:
    from pipecfg.tables.combining import LazyStack

MAX_CHECKED_ITEMS = 50  # a longer list is checked once, with an unknown item
ITEMS = " items"  # their key among a step's names, which no template can spell


class Item(NamedTuple):
    value: object
    place: int
    among: Sequence[object] | None  # all of the loop's items, if they are known


Items = tuple[Item, ...]  # one for each loop around a step, the outermost first


def _is_list(items: object) -> None:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise UsageError(f"'foreach' takes a list or a table, not {describe_value(items)}")


def _in_range(threads: int) -> None:
    if not 1 <= threads <= MAX_PARALLEL:
        raise UsageError(f"'parallel' is from 1 to {MAX_PARALLEL:,}")


Parallel = Annotated[int, Validator(_in_range)]


def run_foreach(
    action: Action, call: StepCall, *, foreach: Annotated[Any, Validator(_is_list)], parallel: Parallel = 1
) -> Any:
    """Once for each `item` of a list, or row of a table. The output is the list of outputs; tables are stacked."""
    with RunningStep(call):
        calls = _calls_for(foreach, replace(call, previous=replayable(call.previous, call)))
    on_threads = parallel > 1 and "per" not in call.step.options  # there, it is records that run on threads
    with loop_of(action, call) as run_item:
        outputs = run_in_parallel(run_item, calls, parallel) if on_threads else list(map(run_item, calls))
    with RunningStep(call):
        return _stack(outputs) if _are_tables(outputs) else outputs


def check_foreach(action: Action, call: StepCall, *, foreach: object, parallel: object = 1) -> Any:
    with loop_of(action, call) as check_item:
        if not (isinstance(foreach, list) and 0 < len(foreach) <= MAX_CHECKED_ITEMS):
            is_empty = isinstance(foreach, list) and not foreach
            check_item(*_calls_for([Unknown(call.spec)], call.doubted(Reachability.WILL_NOT_RUN) if is_empty else call))
            return Unknown(call.spec)
        outputs = list(map(check_item, _calls_for(foreach, call)))
    with RunningStep(call):
        return stack if _are_tables(outputs) and (stack := _stack(outputs)).fits() else Unknown(call.spec)


@contextmanager
def loop_of(action: Action, loop: StepCall) -> Iterator[Action]:
    """Give the action as the body of a loop. Each call of it is one item, whose place ends its `path`.

    An item has its own store and its own view of the journal, so it never depends on another, whichever ran first.
    """
    whole, context = loop.run, RunningStep(loop)
    body = action if context.checking else as_loop(action)  # the checker also tries the writes that an item will skip
    left: dict[tuple[int, ...], Store] = {}
    called_again: set[str] = set()

    def run_item(call: StepCall) -> object:
        store, journal = whole.store.fork(), whole.journal.for_item(loop, call.path[-1]) if whole.journal else None
        try:
            return body(replace(call, run=replace(call.run, store=store, journal=journal)))
        finally:
            if store.leaves_something:
                left[call.path] = store
            called_again.update(journal.called_again if journal else ())

    try:
        yield run_item
    finally:
        if whole.journal:
            whole.journal.called_again |= called_again
        if not isinstance(sys.exception(), TimedOut):  # or this may be a thread that the run has left behind
            with context:
                whole.store.merge(store for _, store in sorted(left.items()))


def run_in_parallel(action: Action, calls: list[StepCall], threads: int) -> list[object]:
    """Run the calls on threads, each with pending work of its own, and return the outputs in order."""
    if not calls:
        return []
    calls[0].run.pending.flush()

    def run_apart(call: StepCall) -> object:
        pending = call.run.pending.fork()
        output = action(replace(call, run=replace(call.run, pending=pending)))
        pending.flush()
        return output

    return in_parallel(run_apart, calls, threads, calls[0].run.limit)


def _calls_for(items: Iterable[object], call: StepCall) -> list[StepCall]:
    values, outer = list(items), items_in(call)
    names = {**call.names, FROM_TABLE: isinstance(items, Table) or _is_from_stored_table(call)}
    return [
        replace(call, names={**names, **names_of((*outer, Item(item, place, values)))}, path=(*call.path, place))
        for place, item in enumerate(values)
    ]


def _is_from_stored_table(call: StepCall) -> bool:
    """Return whether the items come from stored records, or from a column as by `context:teams.name`."""
    setting, results = call.step.options["foreach"], call.run.store.results
    paths = (setting.references or ()) if isinstance(setting, Placeholder) else ()
    return any(is_tabular(results.get(name)) for path in paths for name in path_prefixes(path))


def names_of(items: Items) -> dict[str, object]:
    """Return the names that a step has within these loop items."""
    return {"item": items[-1].value, ITEMS: items} if items else {}


def items_in(call: StepCall) -> Items:
    return cast(Items, call.names.get(ITEMS, ()))


def _are_tables(outputs: list[object]) -> bool:
    return bool(outputs) and all(isinstance(output, Table) for output in outputs)


def _stack(tables: list[Any]) -> "LazyStack":
    from pipecfg.tables.combining import LazyStack

    return LazyStack(tables)
