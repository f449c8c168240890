"""The option `store`."""

from typing import Any

from pipecfg.run.call import Action, StepCall
from pipecfg.run.step_context import replayable


def run(action: Action, call: StepCall, *, store: str) -> Any:
    """The output is also stored under this name."""
    output = replayable(action(call), call)
    call.run.store.put(store, output)
    return output


def check(action: Action, call: StepCall, *, store: object) -> Any:
    output = action(call)
    if isinstance(store, str):
        call.run.store.put(store, output)
    return output
