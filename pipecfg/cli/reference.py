"""The commands that help to write a config: `init`, `strategies` and `schema`."""

import json
import os
import shlex
from pathlib import Path

import click

from pipecfg.bind.registry import Registry
from pipecfg.cli.options import complete_strategy_name, config_option
from pipecfg.cli.progress import log_to_stderr
from pipecfg.cli.run import find_strategy
from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError
from pipecfg.protocols import Table
from pipecfg.views import reference
from pipecfg.views.schema import json_schema as schema_of
from pipecfg.views.starter import escape_path, starter_text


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


_SAMPLE = "product,sold,amount\nTea,2025-03-03,4.5\nCake,2025-03-03,3.25\nTea,2025-03-04,9\n"


@click.command()
@click.argument("data", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--output", default="pipeline.yaml", type=click.Path(path_type=Path), help="The file to make.")
def init(data: Path | None, output: Path) -> None:
    """Make a first pipeline for a data file, or for a small sample."""
    sample = output.parent / "sample.csv"
    if os.path.lexists(output):
        raise click.UsageError(f"{output} exists already; choose another name with -o")
    if data is None and os.path.lexists(sample):
        raise click.UsageError(f"{sample} exists already; to use it, run: pipecfg init {shlex.quote(str(sample))}")
    if data is None:
        _create_file(data := sample, _SAMPLE)
    path = data if data.is_absolute() else Path(os.path.relpath(data.absolute(), output.parent.resolve()))
    _create_file(output, _starter(path, data))
    click.echo(f"Next: pipecfg run {shlex.quote(str(output))}", err=True)


def _starter(path: Path, data: Path) -> str:
    with PipelineContext({"pipeline": [{"read": escape_path(data)}]}) as pc:
        table = pc.check().jobs["main"].output
        return starter_text({"path": str(path)}, table if isinstance(table, Table) else pc.execute().raw["main"])


def _create_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise click.UsageError(f"{path} cannot be made: {error.strerror}") from None
    click.echo(f"wrote {path}")
