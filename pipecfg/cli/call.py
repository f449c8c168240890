"""`pipecfg call`."""

from dataclasses import replace
from pathlib import Path

import click

from pipecfg.cli.inline import find_strategy, parse_arguments
from pipecfg.cli.options import complete_strategy_name, config_option, result_options
from pipecfg.cli.progress import log_to_stderr
from pipecfg.cli.run import run_and_show
from pipecfg.context import PipelineContext
from pipecfg.spec.document import Document
from pipecfg.spec.model import Config, JobSpec, StepSpec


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
