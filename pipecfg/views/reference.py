"""Build the strategy reference from signatures and docstrings, as Markdown, terminal text or JSON."""

import inspect
import posixpath
import re
import sys
from inspect import Parameter
from itertools import groupby
from pathlib import Path
from textwrap import fill, indent
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, is_typeddict

from pipecfg.bind.registry import Registry
from pipecfg.bind.signature import Strategy
from pipecfg.bind.values import frame_of, is_lazy
from pipecfg.protocols import Sql
from pipecfg.spec.scalars import as_text
from pipecfg.storage.locations import Location
from pipecfg.text import aligned

_INTRODUCTION = """\
<!-- Made by `make docs` from the strategies' signatures and docstrings. Change those, not this page. -->
# Strategies

A value that is not a mapping goes to a strategy's first argument: `- limit: 10` is `- limit: {n: 10}`. The examples
follow a step that gives the table `orders`. See also [column expressions](expressions.md) and [files](files.md).
`pipecfg strategies` lists these steps with a line for each."""

_TYPE_NAMES = {Any: "any value", str: "text", int: "integer", float: "number", bool: "boolean", Sql: "expression"}


def markdown_page(registry: Registry) -> str:
    strategies = [registry[name] for name in registry.names()]
    contents = fill(", ".join(f"[`{name}`](#{name})" for name in registry.names()), 120)
    return "\n\n".join([_INTRODUCTION, contents, *map(markdown_section, strategies)]) + "\n"


def summary(strategy: Strategy) -> str:
    """Return the first sentence of the strategy's docstring."""
    first_line = _docstring(strategy).partition("\n")[0]
    return first_line.partition(". ")[0].removesuffix(".")


def markdown_section(strategy: Strategy) -> str:
    prose, examples = _split_docstring(strategy)
    rows = [f"| {name} | {takes} | {default} |" for name, takes, default in _argument_rows(strategy)]
    table = "\n".join(["| Argument | Takes | Default |", "|---|---|---|", *rows]) if rows else ""
    blocks = (f"```yaml\n{example}\n```" for example in examples)
    return "\n\n".join(filter(None, [f"## {strategy.name}", *prose, table, *blocks]))


def describe_strategy(strategy: Strategy) -> dict[str, Any]:
    """Return the strategy's reference as data for JSON."""
    prose, examples = _split_docstring(strategy)
    named = [_describe_parameter(parameter.name, parameter) for parameter in strategy.argument_parameters]
    rest = [_describe_parameter("any name", strategy.rest) | {"required": False}] if strategy.rest else []
    texts = {"name": strategy.name, "summary": summary(strategy), "description": without_links("\n\n".join(prose))}
    return texts | {"examples": examples, "arguments": named + rest}


def _describe_parameter(name: str, parameter: Parameter) -> dict[str, Any]:
    required = parameter.default is Parameter.empty
    fields = {"name": name, "takes": describe_type(parameter.annotation), "choices": _choices(parameter.annotation)}
    return fields | {"required": required, "default": None if required else parameter.default}


def _choices(annotation: Any) -> list[object]:
    """Return all the values that an annotation allows, or an empty list if it is not a fixed set."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _choices(parts[0])
    if origin in (Union, UnionType):
        groups = [_choices(part) for part in parts if part is not NoneType]
        return [choice for group in groups for choice in group] if all(groups) else []
    return list(parts) if origin is Literal else [True, False] if annotation is bool else []


def text_index(registry: Registry) -> str:
    """Return each strategy's name and summary, for a terminal."""
    return "\n".join(aligned([(name, summary(registry[name])) for name in registry.names()]))


def text_section(strategy: Strategy) -> str:
    """Return one strategy's reference, for a terminal."""
    prose, examples = _split_docstring(strategy)
    prose = list(map(without_links, prose))
    rows = [[cell.replace("`", "") for cell in row] for row in _argument_rows(strategy)]
    table = "\n".join(aligned([("Argument", "Takes", "Default"), *rows])) if rows else ""
    parts = filter(
        None, [*(paragraph if "\n " in paragraph else fill(paragraph, 78) for paragraph in prose), table, *examples]
    )
    return "\n\n".join([strategy.name, *(indent(part, "  ") for part in parts)])


def without_links(text: str) -> str:
    """Spell out each link to a page of the docs, for a reader who is not in their folder.

    >>> without_links("See [modes](writing.md#modes) and [recipes](../guide/recipes.md).")
    'See modes (docs/reference/writing.md#modes) and recipes (docs/guide/recipes.md).'
    """
    link = r"\[([^][]+)\]\(([\w./-]+\.md[\w#-]*)\)"
    return re.sub(link, lambda found: f"{found[1]} ({posixpath.normpath(f'docs/reference/{found[2]}')})", text)


def _split_docstring(strategy: Strategy) -> tuple[list[str], list[str]]:
    """Return the docstring's prose and its examples, which are the paragraphs that start with "- "."""
    prose: list[str] = []
    examples: list[str] = []
    for is_example, paragraphs in groupby(_docstring(strategy).split("\n\n"), lambda text: text.startswith("- ")):
        if is_example:
            examples.append("\n".join(paragraphs))
        else:
            prose += paragraphs
    return prose, examples


def _docstring(strategy: Strategy) -> str:
    return inspect.getdoc(strategy.function) or ""


def _argument_rows(strategy: Strategy) -> list[tuple[str, str, str]]:
    parameters = strategy.argument_parameters
    named = [
        (f"`{parameter.name}`", describe_type(parameter.annotation), _default(parameter)) for parameter in parameters
    ]
    rest = [("any name", describe_type(strategy.rest.annotation), "")] if strategy.rest else []
    return named + rest


def _default(parameter: Parameter) -> str:
    if parameter.default is Parameter.empty:
        return "required"
    return "" if parameter.default is None or parameter.default == "" else f"`{as_text(parameter.default)}`"


def describe_type(annotation: Any) -> str:
    """Describe a type annotation in the terms of a config.

    >>> describe_type(str | list[str] | None), describe_type(Literal["left", "right"])
    ('text or list of text', '`left`, `right`')
    """
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return describe_type(str if parts[0] is Location else parts[0])
    if origin is Literal:
        return ", ".join(f"`{as_text(part)}`" for part in parts)
    if origin in (Union, UnionType):
        return " or ".join(dict.fromkeys(describe_type(part) for part in parts if part is not NoneType))
    if origin is list and parts:
        item = describe_type(parts[0])
        return f"list of ({item})" if " or " in item else f"list of {item}"
    if origin is dict:
        return "mapping"
    if is_typeddict(annotation):
        return f"`{{{', '.join(annotation.__annotations__)}}}`"
    if is_lazy(annotation) or frame_of(annotation):
        return "table"
    return _TYPE_NAMES.get(annotation) or str(getattr(annotation, "__name__", annotation))


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(markdown_page(Registry()), encoding="utf-8")
