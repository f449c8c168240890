"""The strategy reference as Markdown, made from signatures and docstrings."""

import inspect
import sys
from inspect import Parameter
from itertools import groupby
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, is_typeddict

from pipecfg.protocols import Sql
from pipecfg.run.registry import Registry
from pipecfg.run.strategy import Strategy
from pipecfg.run.values import frame_of, is_lazy
from pipecfg.spec.scalars import as_text
from pipecfg.strategies import STANDARD

_INTRODUCTION = """\
<!-- Made by `make docs` from the strategies' signatures and docstrings. Change those, not this page. -->
# Strategies

A value that is not a mapping goes to a strategy's first argument: `- limit: 10` is `- limit: {n: 10}`. The examples
follow a step that gives the table `orders`. See also [column expressions](expressions.md) and [files](files.md)."""

_WORDS = {Any: "any value", str: "text", int: "integer", float: "number", bool: "boolean", Sql: "expression"}


def page(registry: Registry) -> str:
    strategies = [registry[name] for name in registry.names()]
    index = (f"| [`{each.name}`](#{each.name}) | {summary(each)} |" for each in strategies)
    contents = "\n".join(["| Strategy | What it does |", "|---|---|", *index])
    return "\n\n".join([_INTRODUCTION, contents, *map(section, strategies)]) + "\n"


def summary(strategy: Strategy) -> str:
    """The docstring's first sentence."""
    first_line = _docstring(strategy).partition("\n")[0]
    return first_line.partition(". ")[0].removesuffix(".")


def section(strategy: Strategy) -> str:
    """One strategy. A paragraph of its docstring that starts with "- " is an example."""
    prose: list[str] = []
    examples: list[str] = []
    for is_example, paragraphs in groupby(_docstring(strategy).split("\n\n"), lambda text: text.startswith("- ")):
        if is_example:
            examples.append("\n".join(["```yaml", *paragraphs, "```"]))
        else:
            prose += paragraphs
    return "\n\n".join(filter(None, [f"## {strategy.name}", *prose, _arguments(strategy), *examples]))


def _docstring(strategy: Strategy) -> str:
    return inspect.getdoc(strategy.function) or ""


def _arguments(strategy: Strategy) -> str:
    rows = [
        f"| `{each.name}` | {_takes(each.annotation)} | {_default(each)} |"
        for each in strategy.parameters.values()
        if each is not strategy.input
    ]
    if strategy.rest:
        rows.append(f"| any name | {_takes(strategy.rest.annotation)} | |")
    return "\n".join(["| Argument | Takes | Default |", "|---|---|---|", *rows]) if rows else ""


def _default(parameter: Parameter) -> str:
    if parameter.default is Parameter.empty:
        return "required"
    return "" if parameter.default is None or parameter.default == "" else f"`{as_text(parameter.default)}`"


def _takes(annotation: Any) -> str:
    """A type in the words of a config.

    >>> _takes(str | list[str] | None), _takes(Literal["left", "right"])
    ('text or list of text', '`left`, `right`')
    """
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _takes(parts[0])
    if origin is Literal:
        return ", ".join(f"`{as_text(each)}`" for each in parts)
    if origin in (Union, UnionType):
        return " or ".join(dict.fromkeys(_takes(each) for each in parts if each is not NoneType))
    if origin is list:
        item = _takes(parts[0])
        return f"list of ({item})" if " or " in item else f"list of {item}"
    if origin is dict:
        return "mapping"
    if is_typeddict(annotation):
        return f"`{{{', '.join(annotation.__annotations__)}}}`"
    if is_lazy(annotation) or frame_of(annotation):
        return "table"
    return _WORDS.get(annotation) or str(getattr(annotation, "__name__", annotation))


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(Registry(STANDARD)), encoding="utf-8")
