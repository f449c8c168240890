"""`pipecfg run`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, get_args

import click

from pipecfg.bind.registry import Registry
from pipecfg.cli import render
from pipecfg.cli.errors import debugging
from pipecfg.cli.inline import inline_config
from pipecfg.cli.options import complete_job_name, environment_options, environment_overrides, result_options
from pipecfg.cli.progress import ProgressReporter, log_to_stderr
from pipecfg.context import PipelineContext
from pipecfg.protocols import EngineName
from pipecfg.run.runner import Keep


@click.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option("-e", "inline", metavar="STEPS", help="Run these in place of a file: 'read?path=a.csv|limit?n=3'.")
@click.option(
    "--job",
    "jobs",
    multiple=True,
    metavar="NAME",
    shell_complete=complete_job_name,
    help="Run only the jobs of this name or glob, and those that they depend on.",
)
@click.option(
    "--only",
    multiple=True,
    metavar="NAME",
    shell_complete=complete_job_name,
    help="Have the effects of these jobs alone; files and tables are taken as they are.",
)
@click.option("--resume", is_flag=True, help="Finish the last failed run, and repeat nothing that took effect.")
@click.option(
    "--repeat", is_flag=True, help="With --resume: call functions again, and steps whose outcome is in doubt."
)
@environment_options
@result_options
@click.option("--engine", type=click.Choice(get_args(EngineName)), help="Compute tables with this, whatever FILE says.")
@click.option("--cache", is_flag=True, help="Reuse the results of table steps of which nothing has changed.")
@click.option("--watch", is_flag=True, help="Run again, with --cache, when the config, its code or its inputs change.")
@click.option("--no-history", is_flag=True, help="Keep no record of this run.")
@click.option("--pdb", "debug", is_flag=True, help="If one of your functions fails, debug it where it failed.")
@click.option("--log-format", type=click.Choice(["text", "json"]), help="How messages on standard error are written.")
@click.option("-v", "--verbose", is_flag=True, help="Log each step.")
def run(
    file: Path | None,
    inline: str | None,
    jobs: tuple[str, ...],
    only: tuple[str, ...],
    resume: bool,
    repeat: bool,
    settings: tuple[str, ...],
    env_file: Path | None,
    input: object,
    format: str | None,
    engine: EngineName | None,
    cache: bool,
    watch: bool,
    no_history: bool,
    debug: bool,
    log_format: str | None,
    verbose: bool,
) -> None:
    """Check a pipeline, run it, and show the last job's result, or what was written."""
    if (file is None) == (inline is None):
        raise click.UsageError("give either a FILE, or steps with -e")
    if (jobs and only) or (repeat and not resume) or (resume and (watch or not file)):
        raise click.UsageError(
            "--job and --only exclude each other; --repeat needs --resume, which needs a FILE and no --watch"
        )
    if log_format == "json":
        from pipecfg.cli.json_log import JsonLog

        sys.stderr = JsonLog(sys.stderr)
    selection = {"jobs": jobs or None, "only": only or None, "resume": "repeat" if repeat else resume}
    config = file or inline_config(str(inline), Registry())

    def make_context() -> PipelineContext:
        environment, history = environment_overrides(settings, env_file), bool(file) and not no_history
        return PipelineContext(config, environment=environment, engine=engine, history=history, cache=cache or watch)

    def run_once(pc: PipelineContext) -> None:
        with debugging() if debug else nullcontext():
            run_and_show(pc, input, format, verbose, **selection)

    if watch:
        from pipecfg.cli.watch import WatchLoop

        WatchLoop(filter(None, [file, env_file]), make_context).run_forever(run_once)
    else:
        run_once(make_context())


def run_and_show(
    pc: PipelineContext, input: object, format: str | None, verbose: bool = False, **selection: Any
) -> None:
    with pc, ProgressReporter(verbose=verbose) as progress, log_to_stderr(pc, verbose=verbose):
        pc.hook(progress)
        pc.keep = Keep(every_result=False, rows_of_last=None if format else render.PREVIEW_ROWS)
        pc.execute(input, **selection)
    result = pc.last_result
    if format:
        render.print_result(result, format)
    elif progress.last_job not in progress.jobs_ending_in_write:
        click.echo(pc.secrets.mask(render.preview(result)))
    for line in progress.write_messages:
        click.echo(line, err=bool(format) or hasattr(sys.stderr, "write_record"))
