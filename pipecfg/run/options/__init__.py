"""The options of steps and jobs. Each is a function around the call, whose keyword parameters are its settings."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from inspect import Parameter, signature
from typing import Any

from pipecfg.errors import Mistake
from pipecfg.run.call import Action, Call
from pipecfg.run.conform import Misfit, conform
from pipecfg.run.options.storing import rejects
from pipecfg.run.running import RunningStep
from pipecfg.run.values import taken
from pipecfg.spec.templates import resolve

WRAPPERS: tuple[Callable[..., Any], ...] = (rejects,)  # outermost first


def wrapped(action: Action, options: Mapping[str, object]) -> Action:
    for wrapper in reversed(WRAPPERS):
        if options.get(wrapper.__name__) is not None:
            action = partial(_apply, wrapper, action, options)
    return action


def _apply(wrapper: Callable[..., Any], action: Action, options: Mapping[str, object], call: Call) -> Any:
    with RunningStep(call).blamed():
        settings = {name: setting(name, options[name], call) for name in settings_of(wrapper) if name in options}
    return wrapper(action, call, **settings)


def setting(name: str, value: object, call: Call) -> Any:
    parameter = next(settings_of(wrapper)[name] for wrapper in WRAPPERS if name in settings_of(wrapper))
    try:
        return conform(resolve(value, call.scope), parameter.annotation, RunningStep(call).path, taken)
    except Mistake as mistake:
        mistake.argument = name
        if isinstance(mistake, Misfit):
            mistake.args = (f"'{name}' {mistake}",)
        raise


@cache
def settings_of(wrapper: Callable[..., Any]) -> dict[str, Parameter]:
    return {name: each for name, each in signature(wrapper).parameters.items() if each.kind is each.KEYWORD_ONLY}
