"""A function seen as a strategy: which parameter is the input, and what the others take."""

import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from inspect import Parameter
from typing import Any, Literal

from pipecfg.bind.values import frame_of, is_lazy
from pipecfg.protocols import Sql, StepContext, Traits

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Strategy:
    name: str
    function: Callable[..., Any]
    traits: Traits
    signature: tuple[Parameter, ...]  # without *args and **kwargs
    parameters: Mapping[str, Parameter]  # those that a step may name
    rest: Parameter | None  # **kwargs
    input: Parameter | None
    columns: Mapping[str, str | None] | None = None  # of its output, with their types, if it declares them

    @property
    def standard(self) -> bool:
        return str(getattr(self.function, "__module__", "")).startswith("pipecfg.strategies.")

    @property
    def sees_store(self) -> bool:
        return not self.standard and any(map(_is_context, self.signature))

    @cached_property
    def needs_spark(self) -> bool:
        return self.traits.needs_spark or any(_mentions(each.annotation, _is_sparks) for each in self.signature)

    def call(self, input: object, arguments: Mapping[str, object], context: StepContext) -> Any:
        positional, named = [], dict(arguments)
        for parameter in self.signature:
            if parameter is self.input:
                value = input
            elif _is_context(parameter):
                value = context
            elif _takes_session(parameter):
                value = _workers(context).spark()
            elif parameter.kind is Parameter.POSITIONAL_ONLY:
                value = named.pop(parameter.name, parameter.default)
            else:
                continue
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                named[parameter.name] = value
        with _workers(context).translated() if self.needs_spark else nullcontext():
            return self.function(*positional, **named)


def _workers(context: StepContext) -> Any:
    from pipecfg.engines.workers import workers_of

    return workers_of(context.pending.engine)


def strategy_of(function: Callable[..., Any], name: str, input: str | Literal[False] | None = None) -> Strategy:
    if is_step_class(function):
        function = function.as_function()  # type: ignore[attr-defined]
    try:
        declared = list(inspect.signature(function).parameters.values())
    except ValueError:  # some built-ins do not say
        declared = [Parameter("input", Parameter.POSITIONAL_ONLY)]
    declared = [each.replace(annotation=_evaluated(each.annotation, function)) for each in declared]
    rest = next((each for each in declared if each.kind is Parameter.VAR_KEYWORD), None)
    signature = tuple(each for each in declared if each is not rest and each.kind is not Parameter.VAR_POSITIONAL)
    parameters = {each.name: each for each in signature if not (_is_context(each) or _takes_session(each))}
    traits = found if isinstance(found := getattr(function, "traits", None), Traits) else Traits()
    if input and input not in parameters:
        raise ValueError(f"'{name}' has no parameter '{input}' to be its input")
    chosen = parameters[input] if input else None
    if input is None and traits.takes_input:
        chosen = _input_of(parameters)
    if chosen and rest and chosen.kind is Parameter.POSITIONAL_ONLY:
        del parameters[chosen.name]  # as in Python, its name is then free for **kwargs
    return Strategy(name, function, traits, signature, parameters, rest, chosen)


def is_step_class(value: object) -> bool:
    """Found without importing pydantic."""
    return isinstance(value, type) and hasattr(value, "as_function")


def _input_of(parameters: Mapping[str, Parameter]) -> Parameter | None:
    if "input" in parameters:
        return parameters["input"]
    first = next(iter(parameters.values()), None)
    if first and first.kind in POSITIONAL and first.default is Parameter.empty:
        return first
    return next((each for each in parameters.values() if each.default is None), None)


def _is_context(parameter: Parameter) -> bool:
    return parameter.annotation is StepContext or parameter.annotation == StepContext | None


def _takes_session(parameter: Parameter) -> bool:
    return "pyspark.sql" in sys.modules and _mentions(parameter.annotation, _is_session)


def _is_session(kind: object) -> bool:
    return "pyspark.sql" in sys.modules and kind is sys.modules["pyspark.sql"].SparkSession


def _is_sparks(kind: object) -> bool:
    return _is_session(kind) or frame_of(kind) == "spark"


def takes_table(parameter: Parameter) -> bool:
    return _mentions(parameter.annotation, is_lazy)


def takes_sql(parameter: Parameter) -> bool:
    return _mentions(parameter.annotation, lambda kind: kind is Sql)


def _mentions(annotation: Any, wanted: Callable[[object], bool]) -> bool:
    if annotation is Any:
        return False
    parts = typing.get_args(annotation)
    if typing.is_typeddict(annotation) and annotation.__module__.startswith("pipecfg."):
        parts = tuple(annotation.__annotations__.values())
    return wanted(annotation) or any(_mentions(part, wanted) for part in parts)


def _evaluated(annotation: object, function: Callable[..., Any]) -> Any:
    if annotation is Parameter.empty:
        return Any
    if not isinstance(annotation, str):
        return annotation
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    module = sys.modules.get(getattr(function, "__module__", ""))
    names = {"StepContext": StepContext, **getattr(function, "__globals__", vars(module) if module else {})}
    holder = type("Holder", (), {"__annotations__": {"it": annotation}})
    while True:
        try:
            return typing.get_type_hints(holder, names, names, include_extras=True)["it"]
        except NameError as error:  # imported only for type checkers, or inside a function
            if error.name not in _USUAL_IMPORTS:
                return Any
            names[error.name] = import_module(_USUAL_IMPORTS[error.name])
        except (AttributeError, SyntaxError, TypeError):
            return Any


_USUAL_IMPORTS = {"pd": "pandas", "pl": "polars", "pa": "pyarrow"}
_USUAL_IMPORTS |= {name: name for name in (*_USUAL_IMPORTS.values(), "pipecfg")}
