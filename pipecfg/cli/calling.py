"""`pipecfg call`."""

from pathlib import Path

import click

from pipecfg.cli.commands import run_and_show
from pipecfg.cli.inline import strategy_named, typed_arguments
from pipecfg.cli.options import config_option, result_options, strategy_names
from pipecfg.cli.progress import commentary
from pipecfg.context import PipelineContext
from pipecfg.spec.document import Document
from pipecfg.spec.model import Config, JobSpec, StepSpec


@click.command()
@click.argument("name", shell_complete=strategy_names)
@click.argument("arguments", nargs=-1, metavar="[KEY=VALUE]...")
@result_options
@config_option
def call(name: str, arguments: tuple[str, ...], input: object, format: str | None, config: Path | None) -> None:
    """Call one strategy, and show its result."""
    pc = PipelineContext(config or Config(Document("call"), Path.cwd()))
    with commentary(pc):
        strategy = strategy_named(name, pc.strategies())
    step = StepSpec(name, "main", None, None, arguments=dict(list(typed_arguments(strategy, arguments).items())))
    own = pc.config  # of which only the environment is wanted
    job = JobSpec("main", "main", None, None, steps=(step,))
    pc.config = Config(own.document, Path.cwd(), own.faults, (job,), environment=own.environment)
    run_and_show(pc, input, format)
