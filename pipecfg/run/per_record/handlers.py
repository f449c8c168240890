"""Calls a function or a job for one record."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import replace
from functools import partial
from inspect import Parameter
from itertools import count
from typing import Any, get_args, get_origin

from pipecfg.bind.coerce import describe_value
from pipecfg.bind.signature import POSITIONAL
from pipecfg.bind.values import to_user
from pipecfg.errors import UsageError
from pipecfg.protocols import Table
from pipecfg.run.call import Action, StepCall
from pipecfg.run.eager import run_eagerly
from pipecfg.run.options import with_options
from pipecfg.run.step_context import RunningStep
from pipecfg.run.steps import awaited

Record = dict[Any, Any]
Handler = Callable[[Record], object]

RECORD_OPTIONS = ("retry", "timeout")  # they apply to each record
OUT_OF_REACH = (
    "`per: record` runs on Spark's workers, which reach neither resources nor the store. "
    "Pass a stored result as an argument, and open a connection in the function's own module"
)


class NotARecord(UsageError):
    """A fault of the function, not of the record, so it is never a reject."""


def to_records(output: object, record: Record, call: StepCall) -> Record | list[Record]:
    """Return a handler's output as a record or as rows. They are copies: a generator may yield one dict many times."""
    output = awaited(output, call)
    if output is None:
        return record
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, Table) and call.one_record:
        return list(output)
    if not isinstance(output, list | tuple | Iterator):
        raise _not_a_record(describe_value(output))
    return [_row(each) for each in output]


def _row(value: object) -> Record:
    if not isinstance(value, Mapping):
        raise _not_a_record(f"{describe_value(value)} as a row")
    row: Record = to_user(dict(value))
    return row


def _not_a_record(what: str) -> NotARecord:
    return NotARecord(f"with `per: record` it must return a dict, a list or generator of dicts, or None, not {what}")


def job_handler(action: Action, call: StepCall, first: int = 0) -> Handler:
    """`first` is the number of the first record that it will get."""
    numbers = count(first)
    return lambda record: run_eagerly(action, replace(call, previous=record, path=(*call.path, next(numbers))))


def function_handler(call: StepCall, context: RunningStep) -> Handler:
    """Return what calls the function for a record, with the arguments that `context` has already."""
    binding = call.step.binding
    assert binding
    strategy, parameter = binding.strategy, binding.strategy.input
    if parameter is None:
        raise UsageError(f"'{strategy.name}' has no input parameter to take the record", "per")
    arguments, any_dict = context.arguments, _takes_any_dict(parameter)

    def handle(record: Record, step: RunningStep = context) -> object:
        if any_dict:
            return strategy.call(record, arguments, step)
        input = binding.coerce_input(record, step)
        if isinstance(input, dict):  # a TypedDict drops the keys that it does not name
            input = record = record | input
        output = awaited(strategy.call(input, arguments, step), call)
        return record | getattr(input, "__dict__", {}) if output is None else output

    def attempt(call: StepCall) -> object:
        with RunningStep(call) as step:
            record = to_user(call.previous)
            return to_records(handle(record, step), record, call)

    if options := {name: value for name in RECORD_OPTIONS if (value := call.step.options.get(name)) is not None}:
        action = with_options(attempt, options)
        return lambda record: action(replace(call, previous=record))
    first, *others = strategy.signature
    by_name = all(each.name in strategy.parameters and each.kind is not each.POSITIONAL_ONLY for each in others)
    if any_dict and first is parameter and first.kind in POSITIONAL and by_name:
        return partial(strategy.function, **arguments)
    return handle


def _takes_any_dict(parameter: Parameter) -> bool:
    kind, parts = get_origin(parameter.annotation) or parameter.annotation, get_args(parameter.annotation)
    return kind in (Any, object, dict, Mapping, MutableMapping) and parts in ((), (str, Any), (str, object))
