"""Build a JSON Schema for editors from signatures and docstrings. It is draft 7, which they all support."""

import inspect
from collections.abc import Mapping, Sequence
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from pipecfg.bind.registry import Registry
from pipecfg.bind.signature import Strategy, takes_sql, takes_table
from pipecfg.bind.values import frame_of, is_lazy
from pipecfg.protocols import Sql
from pipecfg.run.options import NESTING, option_named
from pipecfg.run.settings import SECTIONS
from pipecfg.spec.cases import CASE_KEYS
from pipecfg.spec.flow import CONDITIONS, FAILURE, SUCCESS
from pipecfg.spec.load import KEYS
from pipecfg.spec.model import OPTIONS
from pipecfg.spec.scalars import as_text
from pipecfg.spec.triggers import TRIGGER_KINDS, TRIGGER_SETTINGS
from pipecfg.storage.locations import Location
from pipecfg.strategies import RESOURCE_TYPES
from pipecfg.views.reference import describe_type, summary, without_links

Schema = dict[str, Any]

_SCALAR = ["string", "number", "boolean"]  # an editor may take 00420 or `no` for something other than text
_SIMPLE: dict[Any, Schema] = {
    str: {"type": _SCALAR},
    Sql: {"type": [*_SCALAR, "null", "array"]},
    int: {"type": ["integer", "string"], "pattern": r"^\s*[-+]?[0-9_]+(\.0*)?\s*$"},
    float: {"type": ["number", "string"], "pattern": r"^\s*[-+]?([0-9.]|[iI]nf|[nN]a[nN])"},
    bool: {
        "anyOf": [
            {"enum": [True, False, 0, 1]},
            {
                "type": "string",
                "pattern": "^([01tTfFyYnN]|[yY][eE][sS]|[nN][oO]|[oO][nN]|[oO][fF][fF]|[tT]rue|[fF]alse)$",
            },
        ]
    },
    NoneType: {"type": "null"},
}


def json_schema(registry: Registry) -> Schema:
    """Return the schema of a config that may use the registry's strategies and resources."""
    strategies = [registry[name] for name in registry.names()]
    options = _options()
    entry = {"type": "object", "minProperties": 1, "allOf": [_ref("names-0-0")]}
    is_job = {"type": "object", "properties": dict.fromkeys(options, True), "additionalProperties": {"type": "array"}}
    definitions = {
        "placeholder": {"type": "string", "pattern": r"\$\{|^(context|resource):\S"},
        "job": entry | {"properties": options, "additionalProperties": _ref("steps")},
        "steps": {"type": "array", "minItems": 1, "items": _ref("step")},
        "step": {
            "if": {"type": "string"},
            "then": {
                "anyOf": [
                    {"enum": [strategy.name for strategy in strategies if not _required(strategy)]},
                    _user_strategy(strategies),
                ]
            },
            "else": entry | {"properties": {strategy.name: _strategy(strategy) for strategy in strategies} | options},
        },
        **_single_name_definitions(list(options)),
    }
    details = {
        "pipeline": {
            "description": "The jobs, in order; or the steps of one job.",
            "type": "array",
            "minItems": 1,
            "if": {"items": [is_job]},
            "then": {"items": _ref("job")},
            "else": {"items": _ref("step")},
        },
        "include": {
            "description": "YAML files or globs whose jobs and tests are added.",
            "type": ["array", "string", "null"],
            "items": {"type": "string"},
        },
        "environment": {"description": "Values for ${…}, which a caller may override.", "type": ["object", "null"]},
        "strategies": {
            "description": "Python files or modules whose public functions become strategies.",
            "type": ["array", "string", "null"],
            "items": {"type": "string"},
        },
        "tests": {"description": "What `pipecfg test` runs.", "type": ["array", "null"], "items": _test()},
        "triggers": {
            "description": "What starts the pipeline under `pipecfg serve`.",
            "type": ["array", "null"],
            "items": {"anyOf": list(map(_trigger, TRIGGER_KINDS))},
        },
        "flow": {"description": "Which job follows which, in place of file order.", **_flow()},
        "resources": {
            "description": "Opened at first use and always closed. A step names one as resource:NAME.",
            "type": ["object", "null"],
            "additionalProperties": _resource(registry),
        },
        "finally": {
            "description": "Steps that run whatever happened.",
            "type": ["array", "null"],
            "items": _ref("step"),
        },
        **{
            name: {"description": inspect.getdoc(kind), "anyOf": [_value(kind), {"type": "null"}]}
            for name, kind in SECTIONS.items()
        },
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "pipecfg pipeline",
        **_mapping({key: details.get(key, {}) for key in KEYS}, []),
        "anyOf": [{"required": [key]} for key in ("pipeline", "include", "tests")],
        "definitions": definitions,
    }


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _mapping(properties: Schema, required: Sequence[str], others: Schema | bool = False) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": others}


def _user_strategy(strategies: list[Strategy]) -> Schema:
    """Allow any other name, since it may be a function that a program registers."""
    return {"not": {"enum": [strategy.name for strategy in strategies]}}


def _test() -> Schema:
    kinds = {key: {"type": ["object", "null"]} for key in ("given", "environment")}
    return _mapping({key: {"description": text, **kinds.get(key, {})} for key, text in CASE_KEYS.items()}, ["expect"])


def _trigger(kind: str) -> Schema:
    keys = {kind: TRIGGER_KINDS[kind], **TRIGGER_SETTINGS[kind]}
    return _mapping({key: {"description": text, **_SIMPLE[str]} for key, text in keys.items()}, [kind])


def _flow() -> Schema:
    def keys(names: Sequence[str]) -> Schema:
        return _mapping({name: {} for name in ("type", *names)}, ["type", *names[:1]])

    job, kinds = _SIMPLE[str], {"enum": list(CONDITIONS)}
    condition = {
        "anyOf": [kinds, {"type": "null"}, _by_type({name: keys(allowed) for name, allowed in CONDITIONS.items()})]
    }
    path = {"from": job, "to": job | {"examples": [SUCCESS, FAILURE]}, "condition": condition, "description": {}}
    flow = {
        "start_at": job | {"description": "By default the first job."},
        "paths": {
            "description": "The first that matches wins.",
            "type": "array",
            "items": _mapping(path, ["from", "to"]),
        },
        "max_visits": {"description": "How often one job may run.", "type": "integer", "minimum": 1, "default": 100},
    }
    return _mapping(flow, ["paths"]) | {"type": ["object", "null"]}


def _resource(registry: Registry) -> Schema:
    def settings(kind: Strategy) -> Schema:
        named = {name: _argument(parameter) for name, parameter in kind.parameters.items()}
        return _mapping({"type": {"description": inspect.getdoc(kind.function)}, **named}, _required(kind))

    return _by_type({name: settings(registry.resource_type(name)) for name in RESOURCE_TYPES})


def _by_type(variants: Mapping[str, Schema]) -> Schema:
    """Return a schema that chooses among `variants` by the key `type`."""
    cases = [{"if": {"properties": {"type": {"const": name}}}, "then": variant} for name, variant in variants.items()]
    return _mapping({"type": {"enum": list(variants)}}, ["type"], True) | {"allOf": cases}


def _options() -> Schema:
    options: Schema = {name: {} for name in OPTIONS}
    options["needs"] = _argument(Parameter("needs", Parameter.KEYWORD_ONLY, annotation=str | list[str]))
    options["needs"]["description"] = (
        "Of a job: earlier jobs that it needs, though it names no result or file of theirs."
    )
    for option in NESTING:
        wrapper = option_named(option).run
        for name, setting in option_named(option).settings.items():
            options[name] = _argument(setting) | {"description": inspect.getdoc(wrapper) or name}
    return options


def _single_name_definitions(options: list[str]) -> Schema:
    """Return definitions that allow a step or a job only one key that is not an option.

    That key may be any name, so the options are counted one by one.
    """
    definitions: Schema = {}
    for index, option in enumerate(options):
        for found in range(index + 1):
            definitions[f"names-{index}-{found}"] = {
                "if": {"required": [option]},
                "then": _ref(f"names-{index + 1}-{found + 1}"),
                "else": _ref(f"names-{index + 1}-{found}"),
            }
    message = f"Beside the name of a step or a job stand only options: {', '.join(options)}"
    for found in range(len(options) + 1):
        definitions[f"names-{len(options)}-{found}"] = {"maxProperties": found + 1, "errorMessage": message}
    return definitions


def _required(strategy: Strategy) -> list[str]:
    return [parameter.name for parameter in strategy.argument_parameters if parameter.default is Parameter.empty]


def _strategy(strategy: Strategy) -> Schema:
    input, parameters = strategy.input, strategy.parameters
    arguments = {name: {} if parameter is input else _argument(parameter) for name, parameter in parameters.items()}
    first = next((parameter.name for parameter in strategy.argument_parameters), None)
    file = _mapping({"file": {"type": "string", "description": "A .sql file."}}, ["file"])
    for name in (name for name, parameter in parameters.items() if takes_sql(parameter)):
        arguments[name] = {"description": arguments[name].get("description", ""), "anyOf": [arguments[name], file]}
    alone = first and takes_sql(parameters[first]) and not strategy.rest
    named = _mapping(arguments, _required(strategy), _argument(strategy.rest) if strategy.rest else False)
    shorthand = [arguments[first] if first else _ref("placeholder")]
    if input and input.name in parameters and (not first or (input.default is input.empty and not takes_table(input))):
        shorthand.append({})
    if not _required(strategy):
        shorthand.append({"type": "null"})
    return {
        "description": without_links(inspect.getdoc(strategy.function) or summary(strategy)),
        "if": {"type": "object"},
        "then": {"anyOf": [named, file]} if alone else named,
        "else": {"anyOf": shorthand},
    }


def _argument(parameter: Parameter) -> Schema:
    value = _value(parameter.annotation)
    if parameter.default is None:
        value = {"anyOf": [value, {"type": "null"}]}
    elif isinstance(parameter.default, str | int):
        value = value | {"default": parameter.default}
    return value | {"description": describe_type(parameter.annotation)}


def _value(annotation: Any) -> Schema:
    literal = _literal(annotation)
    return {"anyOf": [literal, _ref("placeholder")]} if literal else {}


def _literal(annotation: Any) -> Schema:
    """Return the schema of a literal value of this type. It allows anything if the type is not known."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _literal(str if parts[0] is Location else parts[0])
    if origin is Literal:
        others = [part for part in parts if isinstance(part, int | None)]
        return {"enum": [*dict.fromkeys(map(as_text, parts)), *others]}
    if origin in (Union, UnionType):
        return {"anyOf": list(map(_literal, parts))}
    if origin in (list, Sequence) and parts:
        return {"type": "array", "items": _value(parts[0])}
    if origin in (dict, Mapping) and parts:
        return {"type": "object", "additionalProperties": _value(parts[1])}
    if is_typeddict(annotation) and annotation.__module__.startswith("pipecfg."):
        fields = {name: _value(kind) for name, kind in get_type_hints(annotation).items()}
        return _mapping(fields, sorted(annotation.__required_keys__))
    if is_lazy(annotation) or frame_of(annotation):
        return {"type": "array", "items": _value(dict[str, Any])}
    return _SIMPLE.get(annotation, {}) if isinstance(annotation, type) else {}
