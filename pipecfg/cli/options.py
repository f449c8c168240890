"""Options that several commands take."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

import click

from pipecfg.bind.registry import Registry
from pipecfg.errors import ConfigError, UsageError
from pipecfg.protocols import Function
from pipecfg.spec.document import line_of, parse_yaml, read_text
from pipecfg.spec.load import load
from pipecfg.spec.scalars import as_text, parse_scalar
from pipecfg.spec.templates import parse_placeholders

_CONFIG = re.compile(r"""^["']?(pipeline|include)\b""", re.MULTILINE)
_ASSIGNMENT = re.compile(r"\s*(?:export\s+)?([\w.-]+)\s*=(.*)")


def environment_options(command: Function) -> Function:
    settings = click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Set an environment value.")
    file = click.option(
        "--env-file",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Set environment values from a YAML mapping or KEY=VALUE lines.",
    )
    return settings(file(command))


def input_option(command: Function) -> Function:
    input = click.option("--input", callback=_parse_json, metavar="JSON", help="What each job's first step gets.")
    return input(command)


def result_options(command: Function) -> Function:
    format = click.option("--format", type=click.Choice(["json", "csv"]), help="Print all of the result like this.")
    return input_option(format(command))


config_option = click.option(
    "--config", type=click.Path(dir_okay=False, path_type=Path), help="A config whose own strategies are wanted too."
)


def config_files(paths: Iterable[Path]) -> list[Path]:
    """Return the files, and the configs directly in the folders: YAML files with jobs that no other config includes."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        configs = {file: load(file) for file in sorted(path.glob("[!.]*.y*ml")) if _CONFIG.search(read_text(file))}
        included = {os.path.normpath(file) for config in configs.values() for file in config.included}
        if not (found := [file for file in configs if os.path.normpath(file) not in included]):
            raise click.UsageError(f"there is no config in {path}")
        files += found
    return list(dict.fromkeys(files))


def complete_strategy_name(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    """Complete standard strategies only, since shell completion must not run a user's code."""
    return [name for name in Registry().names() if name.startswith(prefix)]


def complete_job_name(context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    # While an option lacks its value, click leaves the arguments unparsed.
    file = context.params.get("file") or next(iter(context.args), None)
    try:
        return [job.name for job in load(file).jobs if job.name.startswith(prefix)] if file else []
    except ConfigError:
        return []


def environment_overrides(settings: tuple[str, ...], env_file: Path | None) -> dict[str, object]:
    """Return the values of `--env-file` and `--set`. Those of `--set` win."""
    return (_read_environment_file(env_file) if env_file else {}) | _parse_assignments(settings)


def _parse_assignments(texts: tuple[str, ...]) -> dict[str, object]:
    for text in texts:
        if "=" not in text:
            raise click.UsageError(f"'{text}' is not KEY=VALUE")
    return {key.strip(): parse_value(value) for key, _, value in (text.partition("=") for text in texts)}


def parse_value(text: str) -> object:
    """Parse a value as a YAML scalar. A quoted one is always text."""
    quoted = re.fullmatch(r"'([^']*)'|\"([^\"]*)\"", text)
    return quoted[1] or quoted[2] or "" if quoted else parse_scalar(text)


def _read_environment_file(path: Path) -> dict[str, object]:
    text = read_text(path)
    lines = [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    if all(matches := [_ASSIGNMENT.fullmatch(line) for line in lines]):
        uncommented = ((match[1], re.sub(r"""\s+#[^'"]*$""", "", match[2]).strip()) for match in matches if match)
        return {key: parse_value(value) for key, value in uncommented}
    document, values, faults = parse_yaml(text, str(path))
    if not isinstance(values, dict):
        raise ConfigError([document.fault(1, "an environment file is a YAML mapping, or KEY=VALUE lines")])

    def report(error: UsageError) -> None:
        faults.append(document.fault(line_of(values, key), str(error)))

    environment = {}
    for key, value in values.items():
        environment[as_text(key)] = parse_placeholders(value, None, report)
    if faults:
        raise ConfigError(faults)
    return environment


def _parse_json(_context: click.Context, _option: click.Parameter, text: str | None) -> object:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"this is not JSON: {error}") from None
