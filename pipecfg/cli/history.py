"""The commands that show what runs have left: `history`, `show`, `cache` and `marks`."""

import json
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path

import click

from pipecfg.bind.scope import Unknown
from pipecfg.check.compiler import compile_pipeline
from pipecfg.cli.options import environment_options, environment_overrides
from pipecfg.context import PipelineContext
from pipecfg.errors import DataError, UsageError
from pipecfg.state.cache.digests import Uncacheable
from pipecfg.state.cache.entries import CacheFolder
from pipecfg.state.history.runs import History
from pipecfg.storage.state_folder import home_of
from pipecfg.tables.pending import DryWork
from pipecfg.text import counting, escape_unprintable
from pipecfg.views import report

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
        click.echo(report.render_run_list(runs) if runs else f"{file} has no runs yet", err=not runs)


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
    ids = [past["id"] for past in store.runs(file.name, limit=1)] if run == "last" else [int(run)]
    if not ids:
        raise click.UsageError(f"{file} has no runs yet")
    if not (record := store.run(ids[0])) or record["file"] != file.name:
        raise click.UsageError(f"{file} has no run {run}; `pipecfg history {file}` lists those that are kept")
    if html:
        click.echo(report.render_page(record).encode())
    elif format:
        click.echo(json.dumps(record, indent=2))
    else:
        click.echo("\n".join(map(escape_unprintable, report.render_run(record).split("\n"))))


@click.command()
@click.argument("file", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--clear", is_flag=True, help="Remove every entry.")
def cache(file: Path | None, clear: bool) -> None:
    """Show or clear the cache of the configs in FILE's folder, by default the working directory."""
    target = (file or Path()).absolute()
    entries = CacheFolder(home_of(target if target.is_dir() else target.parent))
    try:
        files_by_key, limit = entries.files_by_key(), entries.max_bytes
        results = {
            key: files for key, files in files_by_key.items() if any(path.suffix == ".json" for path in files.paths)
        }
        total = f"{len(results):,} {'entry' if len(results) == 1 else 'entries'}"
        size = _format_size(sum(files.size for files in files_by_key.values()))
        if clear:
            entries.clear()
            click.echo(f"removed {total} ({size})")
            return
    except Uncacheable as error:
        raise click.UsageError(str(error)) from None
    except OSError as error:
        raise click.ClickException(f"{entries.folder} cannot be changed: {error.strerror}") from None
    for key, stored in reversed(results.items()):
        entry = entries.peek(key)
        description = f"{entry['config']}  {entry['step']}" if entry else "damaged"
        used = datetime.fromtimestamp(stored.last_used)
        click.echo(escape_unprintable(f"{used:%Y-%m-%d %H:%M}  {_format_size(stored.size):>9}  {description}"))
    click.echo(f"{total}, {size} of {_format_size(limit)}, in {entries.folder}")


def _format_size(size: int) -> str:
    return f"{size >> 10:,} kB" if size < 10 << 20 else f"{size >> 20:,} MB"


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("name", required=False)
@click.option("--reset", is_flag=True, help="Clear the marks, so that the next run gives their targets everything.")
@click.option("--job", metavar="NAME", help="Show or clear only this job's marks.")
@environment_options
def marks(
    file: Path, name: str | None, reset: bool, job: str | None, settings: tuple[str, ...], env_file: Path | None
) -> None:
    """Show what each target of a pipeline's loads has had. NAME limits that to a job or a target."""
    from pipecfg.state.marks.locks import config_lock
    from pipecfg.state.marks.report import Report

    if name and job:
        raise click.UsageError("give either a NAME or --job")
    with PipelineContext(file, environment=environment_overrides(settings, env_file)) as pc, pc.inspection() as run:
        pipeline = compile_pipeline(run, Unknown())
        pipeline.raise_faults()
        run.pending = DryWork()  # so that no resource creates its tables
        try:
            with config_lock(home_of(pc.config.folder), pc.config.key) if reset else nullcontext():
                found = Report(run, pipeline, name or job)
                lines = [f"cleared {counting(found.reset(), 'mark')}"] if reset else found.lines()
        except UsageError as error:
            raise click.UsageError(pc.secrets.mask(str(error))) from None
        except DataError as error:
            raise click.ClickException(pc.secrets.mask(str(error))) from None
        finally:
            run.resources.close(None)
    for line in lines or ["no marks"]:
        click.echo(escape_unprintable(line))
