"""`pipecfg test`."""

from pathlib import Path

import click

from pipecfg.cli.errors import printable
from pipecfg.cli.progress import log_to_stderr
from pipecfg.errors import ConfigError
from pipecfg.testing.runner import load_tests


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.pass_context
def test(ctx: click.Context, file: Path) -> None:
    """Run a config's tests, writing nothing."""
    statuses = []
    for trial in load_tests(file):
        try:
            with log_to_stderr(trial.pc):
                lines = trial.run()
            statuses.append(1 if lines else 0)
        except ConfigError as error:
            lines = str(error).split("\n")
            statuses.append(2)
        location = f" ({file}:{trial.case.line})" if lines else ""
        click.secho(
            f"{'FAIL' if lines else 'ok':4}  {printable(trial.case.name)}{location}", fg="red" if lines else None
        )
        for line in lines:
            click.echo(f"      {printable(trial.pc.secrets.mask(line))}")
    passed = statuses.count(0)
    click.echo(f"{passed} passed, {len(statuses) - passed} failed")
    ctx.exit(max(statuses))
