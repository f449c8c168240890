"""The commands `run` and `call`, and the steps that they take on the command line."""

import re
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import click

from pipecfg.bind.registry import Registry
from pipecfg.bind.signature import Strategy, takes_sql
from pipecfg.cli import debugging, print_outcomes
from pipecfg.cli.options import (
    complete_job_name,
    complete_strategy_name,
    config_option,
    environment_options,
    environment_overrides,
    parse_value,
    result_options,
)
from pipecfg.cli.progress import PREVIEW_ROWS, JsonLog, ProgressReporter, log_to_stderr, preview, print_result
from pipecfg.context import PipelineContext
from pipecfg.errors import UsageError
from pipecfg.protocols import EngineName
from pipecfg.run.runner import Keep
from pipecfg.run.threads import MAX_PARALLEL
from pipecfg.spec.document import Document
from pipecfg.spec.model import Config, JobSpec, StepSpec
from pipecfg.spec.scalars import parse_scalar


@click.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option("-e", "inline", metavar="STEPS", help="Run these in place of a file: 'read?path=a.csv|limit?n=3'.")
@click.option(
    "--job",
    "jobs",
    multiple=True,
    metavar="NAME",
    shell_complete=complete_job_name,
    help="Run only the jobs of this name or glob, and those that they depend on. NAME+ adds those downstream.",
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
    "--repeat", is_flag=True, help="As --resume, but call functions again, and steps whose outcome is in doubt."
)
@click.option(
    "--parallel",
    type=click.IntRange(1, MAX_PARALLEL),
    metavar="N",
    help="Run up to N jobs at once, if they do not depend on one another.",
)
@click.option("--keep-going", is_flag=True, help="Let a failure stop only the jobs that depend on it.")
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
    parallel: int | None,
    keep_going: bool,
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
    if (jobs and only) or ((resume or repeat) and (watch or not file)):
        raise click.UsageError("--job and --only exclude each other; --resume and --repeat need a FILE and no --watch")
    if log_format == "json":
        sys.stderr = JsonLog(sys.stderr)
    selection = {"jobs": jobs or None, "only": only or None, "resume": "repeat" if repeat else resume}
    config = file or inline_config(str(inline), Registry())

    def make_context() -> PipelineContext:
        environment, history = environment_overrides(settings, env_file), bool(file) and not no_history
        return PipelineContext(
            config,
            environment=environment,
            engine=engine,
            history=history,
            cache=cache or watch,
            parallel=parallel,
            keep_going=keep_going or None,
        )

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
    progress = ProgressReporter(pc.secrets.mask, verbose=verbose)
    with pc, progress, log_to_stderr(pc, verbose=verbose, names_jobs=progress.is_side_by_side):
        pc.hook(progress)
        pc.keep = Keep(every_result=False, rows_of_last=None if format else PREVIEW_ROWS, after_write=bool(format))
        pc.execute(input, **selection)
    result = pc.last_result
    if format:
        print_result(result, format)
    elif progress.last_job not in progress.jobs_ending_in_write:
        click.echo(pc.secrets.mask(preview(result)))
    for line in progress.write_messages:
        click.echo(line, err=bool(format) or hasattr(sys.stderr, "write_record"))
    print_outcomes(progress.outcomes)


@click.command()
@click.argument("name", shell_complete=complete_strategy_name)
@click.argument("arguments", nargs=-1, metavar="[KEY=VALUE]...")
@result_options
@config_option
def call(name: str, arguments: tuple[str, ...], input: object, format: str | None, config: Path | None) -> None:
    """Call one strategy, and show its result."""
    pc = PipelineContext(config or Config(Document("call"), Path.cwd()))
    with log_to_stderr(pc):
        strategy = find_strategy(name, pc.strategies())
    step = StepSpec(name, "main", None, None, arguments=dict(list(parse_arguments(strategy, arguments).items())))
    loaded = pc.config  # of which only the environment and the modules are wanted
    job = JobSpec("main", "main", None, None, steps=(step,))
    config_only = Config(loaded.document, Path.cwd(), loaded.faults, (job,), environment=loaded.environment)
    pc.config = replace(config_only, modules=loaded.modules, modules_folder=loaded.folder)
    run_and_show(pc, input, format)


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
