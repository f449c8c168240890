"""A function seen as a strategy: which parameter is the input, what the others take, and what it returns."""

import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from inspect import Parameter
from keyword import iskeyword
from math import inf
from typing import Any, Literal

from pipecfg.bind.coerce import describe_value
from pipecfg.bind.values import as_table, frame_of, is_lazy, is_tabular
from pipecfg.engines import spark_workers
from pipecfg.errors import DataError, UsageError
from pipecfg.protocols import (
    Function,
    Sql,
    StepContext,
    StrategyContext,
    Table,
    Traits,
    awaited_work,
    deadline,
    raise_if_late,
    waited_for,
)
from pipecfg.storage.locations import Access

Declared = Mapping[str, str | None]  # the columns that a function returns, each with its type if that is declared
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_USUAL_IMPORTS = {"pd": "pandas", "pl": "polars", "pa": "pyarrow"}
_USUAL_IMPORTS |= {name: name for name in (*_USUAL_IMPORTS.values(), "pipecfg")}


@dataclass(frozen=True, eq=False, repr=False)
class Strategy:
    """A function that steps can name, with what its signature and its traits tell."""

    name: str
    function: Callable[..., Any]
    traits: Traits
    signature: tuple[Parameter, ...]  # without *args and **kwargs
    parameters: Mapping[str, Parameter]  # those that a step may name
    rest: Parameter | None  # **kwargs
    input: Parameter | None
    locations: Mapping[str, Access]  # by the parameter that names each
    columns: Mapping[str, str | None] | None = None  # of its output, with their types, if it declares them

    @cached_property
    def argument_parameters(self) -> list[Parameter]:
        """The parameters that a step may name, without the input. A shorthand goes to the first."""
        return [parameter for parameter in self.parameters.values() if parameter is not self.input]

    @cached_property
    def reads(self) -> bool:
        return any(not access.writes for access in self.locations.values())

    @cached_property
    def writes(self) -> bool:
        return any(access.writes for access in self.locations.values())

    @cached_property
    def has_effects(self) -> bool:
        """Whether it may change something outside the run."""
        return self.traits.effects or self.writes

    def is_repeatable(self, arguments: Mapping[str, object]) -> bool:
        repeatable = self.traits.repeatable
        return repeatable(arguments) if callable(repeatable) else repeatable

    def output_needs_effect(self, arguments: Mapping[str, object]) -> bool:
        """Return whether it declares an effect, and leaving that out would leave it without an output."""
        only_fetches = self.is_repeatable(arguments) and not self.writes
        return self.traits.declared and self.has_effects and not self.traits.passes_on and not only_fetches

    @property
    def takes_table(self) -> bool:
        return self.input is not None and takes_table(self.input)

    @property
    def is_source(self) -> bool:
        """Whether its output is just what it reads or fetches, so that a test can give that in its place."""
        return self.traits.declared and self.reads and self.input is None and not self.writes

    @cached_property
    def runs_config(self) -> bool:
        return any(access.kind == "config" for access in self.locations.values())

    @cached_property
    def sees_store(self) -> bool:
        """Whether it may look at any stored result, which a declared strategy would have to name."""
        return not self.traits.declared and any(map(takes_context, self.signature))

    @cached_property
    def needs_spark(self) -> bool:
        parts = (part for parameter in self.signature for part in annotation_parts(parameter.annotation))
        return self.traits.needs_spark or any(_is_spark_session(part) or frame_of(part) == "spark" for part in parts)

    @cached_property
    def _special_parameters(self) -> list[Parameter]:
        """The parameters that do not simply get the step's argument of their name."""
        return [
            parameter
            for parameter in self.signature
            if parameter is self.input
            or parameter.name not in self.parameters
            or parameter.kind is Parameter.POSITIONAL_ONLY
        ]

    def call(self, input: object, arguments: Mapping[str, object], context: StrategyContext) -> Any:
        """Call the function, or during the check its `check` if it has one."""
        positional, named = [], dict(arguments)
        for parameter in self._special_parameters:
            if parameter is self.input:
                value = input
            elif parameter.name in self.parameters:
                value = named.pop(parameter.name, parameter.default)
            else:
                value = context if takes_context(parameter) else spark_workers(context.pending.engine).spark()
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                named[parameter.name] = value
        function = self.traits.check if self.traits.check and context.checking else self.function
        if self.needs_spark:
            function = partial(_with_spark_errors, function, context)
        if deadline.get() == inf and not awaited_work.get():
            return function(*positional, **named)
        return self._call_in_time(partial(function, *positional, **named), context)

    def _call_in_time(self, function: Callable[[], Any], context: StrategyContext) -> Any:
        """Call a function under a time limit. What it returns or raises after it has caught `TimedOut` is dropped."""
        if self.traits.declared:
            with waited_for(context) if self.writes and not self.traits.lazy else nullcontext():
                return function()
        try:
            output = function()
        except (Exception, SystemExit):
            raise_if_late()
            raise
        raise_if_late()
        return output


def _with_spark_errors(
    function: Callable[..., Any], context: StrategyContext, /, *positional: Any, **named: Any
) -> Any:
    with spark_workers(context.pending.engine).translate_errors():
        return function(*positional, **named)


def strategy_of(function: Callable[..., Any], name: str, input: str | Literal[False] | None = None) -> Strategy:
    """Read a function's signature. `input` names the parameter for the previous output; False means none."""
    columns = getattr(function, "declared_columns", None)
    if is_step_class(function):
        function = function.as_function()  # type: ignore[attr-defined]
    try:
        declared = list(inspect.signature(function).parameters.values())
    except ValueError:  # some built-ins have no signature
        declared = [Parameter("input", Parameter.POSITIONAL_ONLY)]
    declared = [
        parameter.replace(name=_name_in_config(parameter), annotation=_evaluate(parameter.annotation, function))
        for parameter in declared
    ]
    rest = next((parameter for parameter in declared if parameter.kind is Parameter.VAR_KEYWORD), None)
    signature = tuple(
        parameter for parameter in declared if parameter is not rest and parameter.kind is not Parameter.VAR_POSITIONAL
    )
    parameters = {
        parameter.name: parameter
        for parameter in signature
        if not (takes_context(parameter) or _takes_spark_session(parameter))
    }
    locations = {
        name: part
        for name, parameter in parameters.items()
        for part in annotation_parts(parameter.annotation)
        if isinstance(part, Access)
    }
    traits = found if isinstance(found := getattr(function, "traits", None), Traits) else Traits()
    if input and input not in parameters:
        raise ValueError(f"'{name}' has no parameter '{input}' to be its input")
    chosen = parameters[input] if input else None
    if input is None and traits.takes_input:
        chosen = _input_parameter({name: parameter for name, parameter in parameters.items() if name not in locations})
    if chosen and rest and chosen.kind is Parameter.POSITIONAL_ONLY:
        del parameters[chosen.name]  # as in Python, its name is then free for **kwargs
    columns = columns if isinstance(columns, dict) else None
    return Strategy(name, function, traits, signature, parameters, rest, chosen, locations, columns)


def _name_in_config(parameter: Parameter) -> str:
    """Return a parameter's name. A positional-only one may stand for a keyword of Python's, as `from_` does."""
    word = parameter.name.removesuffix("_")
    return word if parameter.kind is Parameter.POSITIONAL_ONLY and iskeyword(word) else parameter.name


def is_step_class(value: object) -> bool:
    """Return whether it is a `Step` class, without importing pydantic."""
    return isinstance(value, type) and hasattr(value, "as_function")


def takes_table(parameter: Parameter) -> bool:
    return any(map(is_lazy, annotation_parts(parameter.annotation)))


def takes_sql(parameter: Parameter) -> bool:
    has_sql = any(part is Sql for part in annotation_parts(parameter.annotation))
    return has_sql and not (takes_named_sql(parameter) or sql_fields(parameter))


def sql_fields(parameter: Parameter) -> set[str]:
    """Return the fields that take SQL in the typed mappings that the parameter takes."""
    mappings = filter(typing.is_typeddict, annotation_parts(parameter.annotation))
    fields = (field for mapping in mappings for field in mapping.__annotations__.items())
    return {name for name, annotation in fields if any(part is Sql for part in annotation_parts(annotation))}


def takes_named_sql(parameter: Parameter) -> bool:
    """Return whether the parameter takes plain text, and SQL only as the values of a mapping."""
    return str in typing.get_args(parameter.annotation) and any(
        part is Sql for part in annotation_parts(parameter.annotation)
    )


def _input_parameter(parameters: Mapping[str, Parameter]) -> Parameter | None:
    """Return the parameter named `input`, or else a required first one, or else the first that defaults to None."""
    if "input" in parameters:
        return parameters["input"]
    first = next(iter(parameters.values()), None)
    if first and first.kind in POSITIONAL and first.default is Parameter.empty:
        return first
    return next((parameter for parameter in parameters.values() if parameter.default is None), None)


def takes_context(parameter: Parameter) -> bool:
    kind = parameter.annotation
    return kind is StepContext or kind is StrategyContext or kind == StepContext | None


def _takes_spark_session(parameter: Parameter) -> bool:
    return any(map(_is_spark_session, annotation_parts(parameter.annotation)))


def _is_spark_session(kind: object) -> bool:
    return isinstance(kind, type) and kind.__name__ == "SparkSession" and kind.__module__.startswith("pyspark.sql.")


def annotation_parts(annotation: Any) -> Iterator[Any]:
    """Yield an annotation and all that it is made of."""
    if annotation is not Any:
        yield annotation
        parts = typing.get_args(annotation)
        if typing.is_typeddict(annotation) and annotation.__module__.startswith("pipecfg."):
            parts = tuple(annotation.__annotations__.values())
        for part in parts:
            yield from annotation_parts(part)


def _evaluate(annotation: object, function: Callable[..., Any]) -> Any:
    """Return the type that an annotation stands for, or `Any` if it cannot be told."""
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


def parse_declared(columns: Iterable[str] | Mapping[str, str]) -> Declared:
    if not isinstance(columns, Mapping):
        return dict.fromkeys([columns] if isinstance(columns, str) else columns)
    from pipecfg.column import parse_type, type_name

    try:
        return {name: type_name(parse_type(kind)) for name, kind in columns.items()}
    except UsageError as error:
        raise ValueError(str(error)) from None


def columns(*names: str | Mapping[str, str], **types: str) -> Callable[[Function], Function]:
    """Declare the table that a function returns, by its columns' names or by names with types.

    The steps after it are checked against them, and the run holds the function to them.
    """

    def declare(function: Function) -> Function:
        parts = [parse_declared(given) for given in (*names, types) if given]
        function.declared_columns = {name: kind for part in parts for name, kind in part.items()}  # type: ignore[attr-defined]
        return function

    return declare


def as_declared(output: object, columns: Declared) -> Table:
    """Return the output as a table, or raise if its columns are not the declared ones."""
    if not is_tabular(output):
        raise DataError(f"it declares columns, but returned {describe_value(output)}")
    table = as_table(output)
    found = table.type_names()
    if not table.open and found.keys() != columns.keys():
        raise DataError(f"it declares the columns {', '.join(columns)}, but returned {', '.join(found)}")
    for name, kind in found.items():
        if columns[name] not in (None, kind) and kind != "empty":
            raise DataError(f"it declares '{name}' as {columns[name]}, but returned {kind}")
    return table
