"""The `pipecfg` command. A command's module is imported only when it is used, so that each starts fast."""

import atexit
import gc
from importlib import import_module

import click

from pipecfg import __version__
from pipecfg.cli.errors import ErrorHandlingGroup
from pipecfg.errors import UsageError

COMMANDS = {  # each module has a click command of that name
    "run": "pipecfg.cli.run",
    "check": "pipecfg.cli.check",
    "test": "pipecfg.cli.tests",
    "init": "pipecfg.cli.init",
    "call": "pipecfg.cli.call",
    "strategies": "pipecfg.cli.reference",
    "schema": "pipecfg.cli.reference",
    "graph": "pipecfg.cli.graph",
    "lineage": "pipecfg.cli.graph",
    "history": "pipecfg.cli.history",
    "show": "pipecfg.cli.history",
    "cache": "pipecfg.cli.cache",
    "marks": "pipecfg.cli.marks",
    "serve": "pipecfg.cli.serve",
}


class _LazyGroup(ErrorHandlingGroup):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in COMMANDS:
            command: click.Command = getattr(import_module(COMMANDS[name]), name)
            return command
        if ctx.resilient_parsing or name.startswith("-"):
            return None
        raise click.UsageError(str(UsageError(f"there is no command '{name}'", name, COMMANDS)), ctx)


def _print_version(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from pipecfg.io import scanner

        click.echo(f"pipecfg, version {__version__} ({scanner.describe()})")
        ctx.exit()


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the version and exit.",
)
def main() -> None:
    """Run data pipelines that are written as YAML.

    The exit status is 0; 1 if the run failed; 2 for a fault in the config or the call.
    """
    # Libraries make many objects as they load, and none is garbage. Searching them takes a fifth of a short run.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
