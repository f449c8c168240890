"""The options of steps and jobs. Each is a function around the call, whose keyword parameters are its settings."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from importlib import import_module
from inspect import Parameter, signature
from typing import Any

from pipecfg.bind.coerce import ArgumentTypeError, coerce
from pipecfg.bind.values import from_user
from pipecfg.errors import UsageError
from pipecfg.run.call import Action, Call
from pipecfg.run.step_context import RunningStep
from pipecfg.spec.templates import resolve

# Each option with its module, outermost first.
NESTING = {
    "rejects": "rejects",
    "when": "when",
    "store": "rejects",
    "on_failure": "retry",
    "cache": "cache",
    "foreach": "foreach",
    "per": "per",
    "retry": "retry",
    "timeout": "timeout",
}


@lru_cache
def wrapper_of(option: str) -> Callable[..., Any]:
    wrapper: Callable[..., Any] = getattr(import_module(f"{__name__}.{NESTING[option]}"), option)
    return wrapper


@lru_cache
def settings_of(option: str) -> dict[str, Parameter]:
    parameters = signature(wrapper_of(option)).parameters
    return {name: each for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}


def wrapped(action: Action, options: Mapping[str, object]) -> Action:
    for option in reversed(NESTING):
        if options.get(option) is not None:
            action = partial(_apply, option, action, options)
    return action


def _apply(option: str, action: Action, options: Mapping[str, object], call: Call) -> Any:
    with RunningStep(call).attribute_errors():
        given = [name for name in settings_of(option) if options.get(name) is not None]
        settings = {name: setting(option, name, options[name], call) for name in given}
    return wrapper_of(option)(action, call, **settings)


def setting(option: str, name: str, value: object, call: Call) -> Any:
    try:
        return coerce(
            resolve(value, call.scope), settings_of(option)[name].annotation, RunningStep(call).path, from_user
        )
    except UsageError as mistake:
        mistake.argument = name
        if isinstance(mistake, ArgumentTypeError):
            mistake.args = (f"'{name}' {mistake}",)
        raise
