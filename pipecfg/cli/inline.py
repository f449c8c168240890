"""Parse steps that are written on the command line, for `run -e` and `call`."""

import re
from collections.abc import Iterable
from typing import Any

import click

from pipecfg.bind.registry import Registry
from pipecfg.bind.signature import Strategy, takes_sql
from pipecfg.cli.options import parse_value
from pipecfg.errors import UsageError
from pipecfg.spec.scalars import parse_scalar

_TOKEN = re.compile(r"""(?<!\w)(?:'[^']*')+|"[^"]*"|`[^`]*`|\$\{[^}]*\}|\|\||.""", re.DOTALL)


def inline_config(text: str, registry: Registry) -> dict[str, Any]:
    """Return the config for the steps of `run -e`."""
    steps: list[object] = []
    for step in _split(text, "|"):
        name, _, arguments = (part.strip() for part in step.partition("?"))
        if not name:
            raise click.UsageError(
                "a step is empty: write STRATEGY?KEY=VALUE&KEY=VALUE|STRATEGY…, and quote a | in a value"
            )
        texts = filter(None, _split(arguments, "&"))
        steps.append({name: parse_arguments(find_strategy(name, registry), texts)})
    return {"pipeline": [{"main": steps}]}


def find_strategy(name: str, registry: Registry) -> Strategy:
    """Return the strategy, or raise a usage error for click to print."""
    try:
        return registry[name]
    except UsageError as error:
        raise click.UsageError(str(error)) from None


def parse_arguments(strategy: Strategy, texts: Iterable[str]) -> dict[str, object]:
    """Parse texts that are KEY=VALUE, or a value alone for the first argument. SQL keeps its quotes."""
    parameters = strategy.parameters
    first = next(iter(strategy.argument_parameters), None if strategy.rest else strategy.input)
    arguments: dict[str, object] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        key = key.strip()
        may_be_misspelt = key.isidentifier() and not (first and takes_sql(first) and first.name not in arguments)
        if not equals or not (key in parameters or strategy.rest or may_be_misspelt):
            if first is None or first.name in arguments:
                raise click.UsageError(f"'{text}' is not KEY=VALUE, as an argument of '{strategy.name}' must be")
            key, value = first.name, text
        if key in arguments:
            raise click.UsageError(f"'{strategy.name}' is given '{key}' twice")
        parameter = parameters.get(key, strategy.rest)
        arguments[key] = (parse_scalar if parameter and takes_sql(parameter) else parse_value)(value.strip())
    return arguments


def _split(text: str, separator: str) -> list[str]:
    """Split at each separator that is outside quotes and templates.

    >>> _split("derive?x=a || '|' | log?${x | upper}", "|")
    ["derive?x=a || '|'", 'log?${x | upper}']
    """
    parts = [""]
    for token in _TOKEN.findall(text):
        if token == separator:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]
