"""`pipecfg run` and `pipecfg check`."""

from pathlib import Path

import click

from pipecfg.cli import render
from pipecfg.cli.options import environment_options, json_value, overrides
from pipecfg.cli.progress import Progress, commentary
from pipecfg.context import PipelineContext


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--job", "jobs", multiple=True, metavar="NAME", help="Run only this job and what it needs.")
@environment_options
@click.option("--input", callback=json_value, metavar="JSON", help="What each job's first step gets.")
@click.option("--format", type=click.Choice(["json", "csv"]), help="Print all of the last job's result like this.")
@click.option("-v", "--verbose", is_flag=True, help="Log each step.")
def run(
    file: Path,
    jobs: tuple[str, ...],
    settings: tuple[str, ...],
    env_file: Path | None,
    input: object,
    format: str | None,
    verbose: bool,
) -> None:
    """Check a pipeline, run it, and show the last job's result, or what was written."""
    pc = PipelineContext(file, environment=overrides(settings, env_file))
    with pc, Progress(verbose=verbose) as progress, commentary(pc, verbose=verbose):
        pc.hook(progress)
        results = pc.execute(input, jobs or None).raw
    result = results[progress.last_job]
    if format:
        render.in_full(result, format)
    elif progress.last_job not in progress.ending_in_write:
        click.echo(pc.secrets.mask(render.in_brief(result)))
    for line in progress.written:
        click.echo(line, err=bool(format))


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@environment_options
def check(file: Path, settings: tuple[str, ...], env_file: Path | None) -> None:
    """Find a pipeline's faults without running it, and show each job's columns."""
    with PipelineContext(file, environment=overrides(settings, env_file)) as pc, commentary(pc):
        jobs = pc.check()
    click.echo(pc.secrets.mask(render.columns_by_job(jobs)))
    click.echo(f"{file}: no faults", err=True)
