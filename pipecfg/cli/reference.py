"""`pipecfg strategies` and `pipecfg schema`."""

import json
from pathlib import Path

import click

from pipecfg.bind.registry import Registry
from pipecfg.cli.inline import find_strategy
from pipecfg.cli.options import complete_strategy_name, config_option
from pipecfg.cli.progress import log_to_stderr
from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError
from pipecfg.views import reference
from pipecfg.views.schema import json_schema as schema_of


@click.command()
@click.argument("name", required=False, shell_complete=complete_strategy_name)
@config_option
def strategies(name: str | None, config: Path | None) -> None:
    """List the strategies, or describe one."""
    registry = _registry(config)
    click.echo(reference.text_section(find_strategy(name, registry)) if name else reference.text_index(registry))


@click.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
def schema(file: Path | None) -> None:
    """Print a JSON Schema for editors; with FILE, for its strategies too."""
    click.echo(json.dumps(schema_of(_registry(file)), indent=2))


def _registry(file: Path | None) -> Registry:
    if file is None:
        return Registry()
    with PipelineContext(file) as pc, log_to_stderr(pc):
        if pc.config.faults and not pc.config.modules:  # it may have meant to list some
            raise ConfigError(pc.config.faults)
        return pc.strategies()
