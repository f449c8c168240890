"""A `Step` class as an ordinary function with a signature, which is all that the rest of the core knows."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import Parameter
from typing import Annotated, Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from pipecfg.bind.signature import annotation_parts
from pipecfg.bind.values import frame_of
from pipecfg.errors import DataError, UsageError
from pipecfg.protocols import StepContext, Table


class _Computed:
    """Stands for a default that a factory makes."""

    def __repr__(self) -> str:
        return "computed"


def function_of(kind: Any) -> Callable[..., Any]:
    if inspect.isabstract(kind):
        raise TypeError(f"{kind.__name__} does not define {' or '.join(sorted(kind.__abstractmethods__))}")
    fields: dict[str, FieldInfo] = kind.model_fields

    def instantiate(context: StepContext, arguments: dict[str, Any]) -> Any:
        values = {
            k: v for k, v in arguments.items() if v is not None or k not in fields or fields[k].default is not None
        }
        try:
            step = kind(**values)
        except ValidationError as error:
            place = error.errors()[0]["loc"]
            raise UsageError(_describe(error, "the arguments"), str(place[0]) if place else None) from error
        step._context = context
        return step

    def call(*, context: StepContext, **arguments: Any) -> object:
        step = instantiate(context, arguments)
        with _output_errors(kind):
            return _result(step.execute())

    async def call_async(*, context: StepContext, **arguments: Any) -> object:
        step = instantiate(context, arguments)
        with _output_errors(kind):
            return _result(await step.execute())

    parameters = [_parameter(kind, name, first=not place) for place, name in enumerate(fields)]
    parameters.append(Parameter("context", Parameter.KEYWORD_ONLY, annotation=StepContext))
    if kind.model_config["extra"] == "allow":
        parameters.append(Parameter("_others", Parameter.VAR_KEYWORD))
    function: Any = call_async if inspect.iscoroutinefunction(kind.execute) else call
    function.__name__, function.__module__, function.__doc__ = kind.__name__, kind.__module__, kind.get_description()
    function.__signature__, function.__wrapped__ = inspect.Signature(parameters), kind.execute
    return function  # type: ignore[no-any-return]


def _parameter(kind: Any, name: str, *, first: bool) -> Parameter:
    field = kind.model_fields[name]
    default = Parameter.empty if field.is_required() else _Computed() if field.default_factory else field.default
    place = Parameter.POSITIONAL_OR_KEYWORD if first else Parameter.KEYWORD_ONLY
    return Parameter(name, place, default=default, annotation=_annotation(kind, name, field))


def _annotation(kind: Any, name: str, field: FieldInfo) -> Any:
    """Return the type to check before the run. The class's own validators run later, and may take other values."""
    parts = list(annotation_parts(field.annotation))
    if any(map(frame_of, parts)):
        return field.annotation
    declared = kind.__pydantic_decorators__
    validators = [each for each in declared.field_validators.values() if {name, "*"} & set(each.info.fields)]
    modes = {each.info.mode for each in (*validators, *declared.model_validators.values())}
    functions = [each for each in field.metadata if hasattr(each, "func")]
    if modes - {"after"} or functions or any(hasattr(each, "__metadata__") for each in parts):
        return Any
    bounded = field.annotation in (int, float) and field.metadata
    return Annotated[field.annotation, *field.metadata] if bounded else field.annotation


def _result(output: Any) -> object:
    fields = dict(output)
    only = next(iter(fields.values())) if len(fields) == 1 else None
    return only if isinstance(only, Table) or frame_of(type(only)) else fields


@contextmanager
def _output_errors(kind: Any) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        if error.title != kind.Output.__name__:
            raise
        raise DataError(_describe(error, "the output", "the output's ")) from error


def _describe(error: ValidationError, whole: str, whose: str = "") -> str:
    """Return pydantic's error as one message, without the values, any of which may be a secret."""
    problems = []
    for each in error.errors(include_url=False, include_input=False):
        subject = f"{whose}'{'.'.join(map(str, each['loc']))}'" if each["loc"] else whole
        wish = each["msg"].partition(", unable")[0].removeprefix("Value error, ")
        wish = {"missing": "was not set", "extra_forbidden": "is not a declared field"}.get(each["type"]) or (
            wish.replace("Input should", "must", 1) if wish.startswith("Input should") else f"is not valid: {wish}"
        )
        problems.append(f"{subject} {wish}" if each["loc"] else f"{subject}: {wish.removeprefix('is not valid: ')}")
    return "; ".join(problems)
