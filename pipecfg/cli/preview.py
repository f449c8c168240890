"""The commands that show what a run would do, without its effects: `trace` and `diff`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from pipecfg.cli.options import complete_job_name, environment_options, environment_overrides, input_option
from pipecfg.cli.progress import PREVIEW_ROWS, log_to_stderr
from pipecfg.context import PipelineContext
from pipecfg.errors import StepError
from pipecfg.protocols import EngineName, Function

if TYPE_CHECKING:
    from pipecfg.preview.report import Report

_COLOURS = {"  + ": "green", "  - ": "red", "  ~ ": "yellow"}


def _shared_options(command: Function) -> Function:
    for option in (
        click.option("--format", type=click.Choice(["json"]), help="Print it like this."),
        click.option("--engine", type=click.Choice(get_args(EngineName)), help="Compute tables with this."),
        input_option,
        environment_options,
        click.option(
            "--job",
            "jobs",
            multiple=True,
            metavar="NAME",
            shell_complete=complete_job_name,
            help="Take only the jobs of this name or glob, and those that they depend on.",
        ),
        click.argument("file", type=click.Path(dir_okay=False, path_type=Path)),
    ):
        command = option(command)
    return command


def _context(
    file: Path, settings: tuple[str, ...], env_file: Path | None, engine: EngineName | None
) -> PipelineContext:
    return PipelineContext(file, environment=environment_overrides(settings, env_file), engine=engine)


@click.command()
@click.option("--where", metavar="CONDITION", help='Also count the rows for which this is true, such as "id = 1042".')
@click.option("--line", type=int, metavar="N", help="Show the rows after the step at this line.")
@_shared_options
def trace(
    where: str | None, line: int | None, jobs: tuple[str, ...], input: object, format: str | None, **config: Any
) -> None:
    """Count the rows after each step. Nothing is written or sent, but your own functions do run."""
    try:
        with _context(**config) as pc, log_to_stderr(pc):
            found = pc.trace(input, jobs or None, where=where, line=line, limit=None if format else PREVIEW_ROWS)
    except StepError as error:
        if error.trace:
            _show(error.trace, format)
        raise
    _show(found, format)


@click.command()
@click.option("--base", metavar="FILE_OR_REVISION", help="Compare with a run of this config, or of this git revision.")
@click.option("--key", "keys", multiple=True, metavar="COLUMNS", help="Pair rows by these columns: a, or a,b.")
@click.option("--exit-code", is_flag=True, help="Exit with 1 if anything differs.")
@_shared_options
def diff(
    base: str | None,
    keys: tuple[str, ...],
    exit_code: bool,
    jobs: tuple[str, ...],
    input: object,
    format: str | None,
    **config: Any,
) -> None:
    """Show what a run would change in each target. Nothing is written or sent, but your own functions do run."""
    with _context(**config) as pc, log_to_stderr(pc):
        found = pc.diff(input, jobs or None, base=base, key=[name.strip() for key in keys for name in key.split(",")])
    _show(found, format)
    if exit_code and found.differs:
        sys.exit(1)


def _show(report: "Report", format: str | None) -> None:
    if format:
        sys.stdout.buffer.write(f"{report.to_json()}\n".encode())
        sys.stdout.flush()
        click.echo("\n".join(report.caveats()), err=True)
        return
    for line in str(report).split("\n"):
        click.secho(line, fg=_COLOURS.get(line[:4]))
