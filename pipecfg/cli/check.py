"""`pipecfg check`."""

from pathlib import Path

import click

from pipecfg.check.unchecked import unchecked_columns
from pipecfg.cli import render
from pipecfg.cli.options import config_files, environment_options, environment_overrides
from pipecfg.cli.progress import log_to_stderr
from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError, Fault

_HOW_TO_DECLARE = (
    "To have them checked, declare what a function returns with @pipecfg.columns(…), "
    "or follow the step with a `select` of its columns."
)


@click.command()
@click.argument("paths", metavar="FILE_OR_FOLDER...", nargs=-1, required=True, type=click.Path(path_type=Path))
@environment_options
def check(paths: tuple[Path, ...], settings: tuple[str, ...], env_file: Path | None) -> None:
    """Find the faults of pipelines without running them, and show each job's columns."""
    files, overrides = config_files(paths), environment_overrides(settings, env_file)
    faults: list[Fault] = []
    for file in files:
        try:
            with PipelineContext(file, environment=overrides) as pc, log_to_stderr(pc):
                jobs = pc.check().all_jobs
        except ConfigError as error:
            faults += error.faults
            continue
        if len(files) == 1:
            click.echo(pc.secrets.mask(render.format_columns(jobs)))
        if notes := [str(note) for job in jobs if (note := unchecked_columns(job))]:
            click.echo(pc.secrets.mask("\n".join([*notes, _HOW_TO_DECLARE])), err=True)
        click.echo(f"{file}: no faults", err=True)
    if faults:
        raise ConfigError(faults)
