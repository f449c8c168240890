"""`pipecfg test`."""

from pathlib import Path

import click

from pipecfg.cli.options import config_files
from pipecfg.cli.progress import log_to_stderr
from pipecfg.errors import ConfigError
from pipecfg.testing.runner import load_tests
from pipecfg.text import escape_unprintable


@click.command()
@click.argument("paths", metavar="FILE_OR_FOLDER...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.pass_context
def test(ctx: click.Context, paths: tuple[Path, ...]) -> None:
    """Run the tests of configs, writing nothing."""
    statuses, tests, faults = [], [], []
    for file in config_files(paths):
        try:
            tests += load_tests(file, may_have_none=file not in paths)
        except ConfigError as error:
            faults += error.faults
    if faults:
        raise ConfigError(faults)
    if not tests:
        raise click.UsageError("there is nothing to test: no config has 'tests'")
    for each in tests:
        try:
            with log_to_stderr(each.pc):
                lines = each.run()
            statuses.append(1 if lines else 0)
        except ConfigError as error:
            lines = str(error).split("\n")
            statuses.append(2)
        location = f" ({each.case.file}:{each.case.line})" if lines else ""
        click.secho(
            f"{'FAIL' if lines else 'ok':4}  {escape_unprintable(each.case.name)}{location}",
            fg="red" if lines else None,
        )
        for line in lines:
            click.echo(f"      {escape_unprintable(each.pc.secrets.mask(line))}")
    passed = statuses.count(0)
    click.echo(f"{passed} passed, {len(statuses) - passed} failed")
    ctx.exit(max(statuses))
