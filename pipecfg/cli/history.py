"""`pipecfg history` and `pipecfg show`."""

import json
from pathlib import Path

import click

from pipecfg.state.history.runs import History
from pipecfg.text import escape_unprintable
from pipecfg.views.report import text

_format = click.option("--format", type=click.Choice(["json"]), help="Print it like this.")


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("-n", "limit", type=click.IntRange(1, 1_000_000), default=20, show_default=True, help="How many runs.")
@_format
def history(file: Path, limit: int, format: str | None) -> None:
    """List the past runs of a pipeline, or of all in a folder, newest first."""
    runs = History(file).runs(limit=limit) if file.is_dir() else History(file.parent).runs(file.name, limit=limit)
    if not runs and not file.exists():
        raise click.UsageError(f"there is no {file}, and no run of it")
    if format:
        click.echo(json.dumps(runs, indent=2))
    else:
        click.echo(text.render_run_list(runs) if runs else f"{file} has no runs yet", err=not runs)


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("run")
@_format
@click.option("--html", is_flag=True, help="Print one self-contained page.")
def show(file: Path, run: str, format: str | None, html: bool) -> None:
    """Show a past run's steps, times, rows and errors. RUN is an id from `history`, or `last`."""
    if format and html:
        raise click.UsageError("give either --format or --html")
    if run != "last" and not (run.isdecimal() and len(run) < 20):
        raise click.UsageError(f"RUN is an id from `pipecfg history {file}`, or `last`; not '{run}'")
    store = History(file.parent)
    ids = [each["id"] for each in store.runs(file.name, limit=1)] if run == "last" else [int(run)]
    if not ids:
        raise click.UsageError(f"{file} has no runs yet")
    if not (record := store.run(ids[0])) or record["file"] != file.name:
        raise click.UsageError(f"{file} has no run {run}; `pipecfg history {file}` lists those that are kept")
    if html:
        from pipecfg.views.report.page import render_page

        click.echo(render_page(record).encode())
    elif format:
        click.echo(json.dumps(record, indent=2))
    else:
        click.echo("\n".join(map(escape_unprintable, text.render_run(record).split("\n"))))
