"""The options of steps and jobs, each in the module of its name.

A module's `run(action, call, **settings)` calls `action(call)` as it sees fit; its keyword parameters are the option's
settings. If the option changes whether a step runs or what it gives, the module's `check` does the same for the
checker, with `Unknown` for a setting that only the run can tell.
"""

import functools
from collections.abc import Callable, Mapping
from importlib import import_module
from inspect import Parameter, signature
from types import ModuleType
from typing import Any

from pipecfg.bind.coerce import ArgumentTypeError, coerce
from pipecfg.bind.values import from_user
from pipecfg.errors import UsageError
from pipecfg.run.call import Action, StepCall
from pipecfg.run.step_context import RunningStep
from pipecfg.spec.templates import resolve

# Outermost first.
NESTING = ("rejects", "when", "store", "on_failure", "cache", "foreach", "incremental", "per", "retry", "timeout")

Apply = Callable[[str, Action, Mapping[str, object], StepCall], Any]


def module_of(option: str) -> ModuleType:
    return import_module(f"{__name__}.{option}")


@functools.cache
def settings_of(option: str) -> dict[str, Parameter]:
    parameters = signature(module_of(option).run).parameters
    return {name: each for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}


def _run_option(option: str, action: Action, options: Mapping[str, object], call: StepCall) -> Any:
    with RunningStep(call):
        names = [name for name in settings_of(option) if options.get(name) is not None]
        settings = {name: resolve_setting(option, name, options[name], call) for name in names}
    return module_of(option).run(action, call, **settings)


def with_options(action: Action, options: Mapping[str, object], apply: Apply = _run_option) -> Action:
    """Return the action inside the wrappers of these options."""
    for option in reversed(NESTING):
        if options.get(option) is not None:
            action = functools.partial(apply, option, action, options)
    return action


def resolve_setting(option: str, name: str, value: object, call: StepCall) -> Any:
    try:
        annotation = settings_of(option)[name].annotation
        return coerce(resolve(value, call.scope), annotation, RunningStep(call).path, from_user)
    except UsageError as error:
        error.argument = name
        if isinstance(error, ArgumentTypeError):
            error.reword(f"'{name}' {error}")
        raise
