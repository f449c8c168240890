"""The option `when`."""

from typing import Annotated, Any

from pipecfg.errors import UsageError
from pipecfg.protocols import Validator
from pipecfg.run.call import Action, Call
from pipecfg.run.events import Event
from pipecfg.run.step_context import RunningStep
from pipecfg.spec.scalars import ANSWERS


def truth(value: object) -> bool:
    if not isinstance(value, str):
        return bool(value)
    if value.strip().lower() not in ANSWERS:
        raise UsageError(f"a condition came out as the text '{value}', but text counts only as yes, no, true or false")
    return ANSWERS[value.strip().lower()]


def when(action: Action, call: Call, *, when: Annotated[Any, Validator(truth)]) -> Any:
    """A condition. If it is false, the step is skipped and the previous output passes on."""
    with RunningStep(call).attribute_errors():
        wanted = truth(when)
    if wanted:
        return action(call)
    call.session.listeners.emit("on_skip", Event(call.step))
    return call.previous
