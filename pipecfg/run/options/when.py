"""The option `when`."""

from typing import Annotated, Any

from pipecfg.bind.scope import Unknown, either
from pipecfg.errors import UsageError
from pipecfg.protocols import Validator
from pipecfg.run.call import Action, Reachability, StepCall
from pipecfg.run.events import Event
from pipecfg.run.step_context import RunningStep
from pipecfg.spec.scalars import BOOLEAN_WORDS


def is_true(value: object) -> bool:
    if not isinstance(value, str):
        return bool(value)
    if value.strip().lower() not in BOOLEAN_WORDS:
        raise UsageError(f"a condition came out as the text '{value}', but text counts only as yes, no, true or false")
    return BOOLEAN_WORDS[value.strip().lower()]


def run(action: Action, call: StepCall, *, when: Annotated[Any, Validator(is_true)]) -> Any:
    """A condition. If it is false, the step is skipped and the previous output passes on."""
    with RunningStep(call):
        wanted = is_true(when)
    if wanted:
        return action(call)
    call.run.listeners.emit("on_skip", Event(call.spec))
    return call.previous


def check(action: Action, call: StepCall, *, when: object) -> Any:
    if isinstance(when, Unknown):
        return either(action(call.doubted(Reachability.MAY_NOT_RUN)), call.previous, call.spec)
    if is_true(when):
        return action(call)
    action(call.doubted(Reachability.WILL_NOT_RUN))
    return call.previous
