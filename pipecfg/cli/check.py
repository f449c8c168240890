"""`pipecfg check`."""

from collections.abc import Iterator
from pathlib import Path

import click

from pipecfg.bind.pipeline import BoundJob
from pipecfg.bind.scope import Unknown
from pipecfg.cli import render
from pipecfg.cli.options import config_files, environment_options, environment_overrides
from pipecfg.cli.progress import log_to_stderr
from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError, Fault
from pipecfg.protocols import Table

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
        if notes := [note for job in jobs for note in unchecked_columns(job)]:
            click.echo(pc.secrets.mask("\n".join([*notes, _HOW_TO_DECLARE])), err=True)
        click.echo(f"{file}: no faults", err=True)
    if faults:
        raise ConfigError(faults)


def unchecked_columns(job: BoundJob) -> Iterator[str]:
    """Yield a note for each step after which a job's table steps could not be checked against their columns."""
    source = None
    for step in job.steps:
        if source and step.strategy.takes_table and not step.strategy.traits.passes_on:
            spec = source.spec
            place = f"{spec.file}:{spec.line}: " if spec.line else ""
            yield f"{place}from '{spec.name}' on, the columns of job '{job.name}' are not known before the run"
            return
        is_unknown = isinstance(step.output, Unknown) or (isinstance(step.output, Table) and step.output.open)
        source = (source or step) if is_unknown else None
