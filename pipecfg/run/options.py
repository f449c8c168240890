"""The options of steps and jobs: how they nest, what they share, and the small ones: `when`, `store` and `cache`.

An option `x` is a function `run_x(action, call, **settings)`, which calls `action(call)` as it sees fit. Its keyword
parameters are the option's settings. If the option changes whether a step runs or what it gives, `check_x` does the
same for the checker, with `Unknown` for a setting that only the run can tell.
"""

import functools
from collections.abc import Callable, Mapping
from importlib import import_module
from inspect import signature
from typing import Annotated, Any

from pipecfg.bind.coerce import ArgumentTypeError, coerce
from pipecfg.bind.scope import Unknown, either
from pipecfg.bind.values import from_user, is_one_shot, tables_in
from pipecfg.errors import CannotResume, StepError, UsageError
from pipecfg.protocols import TimedOut, Validator
from pipecfg.run.events import Event
from pipecfg.run.state import Action, Reachability, RunningStep, StepCall
from pipecfg.run.threads import Unstoppable
from pipecfg.spec.scalars import BOOLEAN_WORDS
from pipecfg.spec.templates import Placeholder, resolve

# Outermost first, each with its module, which is imported only if a config has the option.
NESTING = {
    "rejects": "failures",
    "when": "options",
    "store": "options",
    "on_failure": "failures",
    "cache": "options",
    "foreach": "loops",
    "incremental": "incremental",
    "per": "per",
    "retry": "failures",
    "timeout": "timeout",
}

Apply = Callable[[str, Action, Mapping[str, object], StepCall], Any]


class Option:
    """The functions of one option, and its settings."""

    def __init__(self, name: str) -> None:
        module = import_module(f"pipecfg.run.{NESTING[name]}")
        self.run: Callable[..., Any] = getattr(module, f"run_{name}")
        self.check: Callable[..., Any] | None = getattr(module, f"check_{name}", None)
        parameters = signature(self.run).parameters.values()
        self.settings = {setting.name: setting for setting in parameters if setting.kind is setting.KEYWORD_ONLY}


option_named = functools.cache(Option)


def _run_option(option: str, action: Action, options: Mapping[str, object], call: StepCall) -> Any:
    with RunningStep(call):
        names = [name for name in option_named(option).settings if options.get(name) is not None]
        settings = {name: resolve_setting(option, name, options[name], call) for name in names}
    return option_named(option).run(action, call, **settings)


def with_options(action: Action, options: Mapping[str, object], apply: Apply = _run_option) -> Action:
    """Return the action inside the wrappers of these options."""
    for option in reversed(NESTING):
        if options.get(option) is not None:
            action = functools.partial(apply, option, action, options)
    return action


def resolve_setting(option: str, name: str, value: object, call: StepCall) -> Any:
    try:
        annotation = option_named(option).settings[name].annotation
        return coerce(resolve(value, call.scope), annotation, RunningStep(call).path, from_user)
    except UsageError as error:
        error.argument = name
        if isinstance(error, ArgumentTypeError):
            error.reword(f"'{name}' {error}")
        raise


def run_eagerly(action: Action, call: StepCall) -> Any:
    """Run the action with its checks, writes and tables. If a step fails, what it and later ones did is undone."""
    pending, store = call.run.pending, call.run.store
    pending.flush()
    before, rejected = store.snapshot(), len(store.rejected)
    try:
        output = replayable(action(call), call)
        pending.flush()
        with RunningStep(call):
            for table in tables_in(output):
                if table is not call.previous:
                    table.force()
    except TimedOut:  # the time limit cleans up, since this thread may be one that the run has left behind
        raise
    except BaseException as error:
        pending.discard()
        store.withdraw_rejects(rejected)
        if isinstance(error, StepError):
            store.roll_back(error.number, before)
        raise
    return output


def is_recoverable(error: StepError, call: StepCall) -> bool:
    """Return whether this call's `retry` or `on_failure` may handle the error, which may be an earlier step's."""
    return error.number >= call.number and not isinstance(error.__cause__, Unstoppable | CannotResume)


def replayable(value: Any, call: StepCall) -> object:
    """Return a generator's items as a list, since they may be wanted twice, and any other value as it is."""
    if not is_one_shot(value):
        return value
    with RunningStep(call):
        return from_user(list(value))


def is_true(value: object) -> bool:
    if not isinstance(value, str):
        return bool(value)
    if value.strip().lower() not in BOOLEAN_WORDS:
        raise UsageError(f"a condition came out as the text '{value}', but text counts only as yes, no, true or false")
    return BOOLEAN_WORDS[value.strip().lower()]


def run_when(action: Action, call: StepCall, *, when: Annotated[Any, Validator(is_true)]) -> Any:
    """A condition. If it is false, the step is skipped and the previous output passes on."""
    with RunningStep(call):
        wanted = is_true(when)
    if wanted:
        return action(call)
    call.run.listeners.emit("on_skip", Event(call.spec))
    if call.run.loads:
        call.run.loads.note_skip(call)
    return call.previous


def check_when(action: Action, call: StepCall, *, when: object) -> Any:
    if isinstance(when, Unknown):
        return either(action(call.doubted(Reachability.MAY_NOT_RUN)), call.previous, call.spec)
    if is_true(when):
        return action(call)
    action(call.doubted(Reachability.WILL_NOT_RUN))
    return call.previous


def run_store(action: Action, call: StepCall, *, store: str) -> Any:
    """The output is also stored under this name."""
    output = replayable(action(call), call)
    call.run.store.put(store, output, lasting=_is_named_by_item(call))
    return output


def check_store(action: Action, call: StepCall, *, store: object) -> Any:
    output = action(call)
    if isinstance(store, str):
        call.run.store.put(store, output, lasting=_is_named_by_item(call))
    return output


def _is_named_by_item(call: StepCall) -> bool:
    """Return whether each item of a `foreach` stores under a name of its own, which may then outlast the loop."""
    name = call.step.options["store"]
    return isinstance(name, Placeholder) and "item" in name.names and not call.one_record


def run_cache(action: Action, call: StepCall, *, cache: bool) -> Any:
    """`true`: it is skipped when nothing that it depends on has changed. `false`: it always runs."""
    return call.run.cache.around(action, call, cache) if call.run.cache else action(call)
