"""SQL that stands in a file of its own: `sql: {file: …}`, or `query: {file: …}`."""

import os
from dataclasses import replace

from pipecfg.bind.signature import Strategy, takes_sql
from pipecfg.errors import ConfigError, UsageError
from pipecfg.security.confinement import guard
from pipecfg.spec.document import Document, read_text
from pipecfg.spec.model import Config, StepSpec
from pipecfg.spec.templates import parse_placeholders


def with_sql_files(spec: StepSpec, strategy: Strategy, config: Config) -> StepSpec:
    """Return the step with the text of each file in its place. Raises `UsageError` if one cannot be read."""
    arguments = dict(spec.arguments)
    first = next(iter(strategy.argument_parameters), None)
    if first and takes_sql(first) and "file" in arguments and "file" not in strategy.parameters and not strategy.rest:
        arguments[first.name] = {"file": arguments.pop("file")}
    for name, parameter in strategy.parameters.items():
        if isinstance(value := arguments.get(name), dict) and value.keys() == {"file"} and takes_sql(parameter):
            document = _read(value["file"], config)
            spec = replace(spec, arguments=arguments, sql_file=(name, document))
            arguments[name] = parse_placeholders("\n".join(document.lines), spec.line, _raise)
    return spec


def _read(name: object, config: Config) -> Document:
    if not isinstance(name, str) or not name.lower().endswith(".sql"):
        raise UsageError("'file' must name a file that ends in .sql, with no ${…} in its name", "file")
    path = guard().path(name, config.folder) / name
    if not path.is_file():
        others = (
            os.path.join(os.path.dirname(name), each.name)
            for each in path.parent.glob("*.sql")
            if guard().may_reveal(each)
        )
        raise UsageError(f"there is no file '{name}'", name, others)
    try:
        text = read_text(path)
    except ConfigError as error:
        raise UsageError(f"{name} {error.faults[0].message}", name) from None
    return Document(config.label_of(name), text.replace("\r\n", "\n").split("\n"))


def _raise(error: UsageError) -> None:
    raise error
