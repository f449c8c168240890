"""`pipecfg cache`."""

from datetime import datetime
from pathlib import Path

import click

from pipecfg.cli.outcome import printable
from pipecfg.state.cache.digests import Uncacheable
from pipecfg.state.cache.store import CacheStore
from pipecfg.state.home import home_of


@click.command()
@click.argument("file", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--clear", is_flag=True, help="Remove every entry.")
def cache(file: Path | None, clear: bool) -> None:
    """Show or clear the cache of the configs in FILE's folder, by default the working directory."""
    place = (file or Path()).absolute()
    store = CacheStore(home_of(place if place.is_dir() else place.parent))
    try:
        stored, limit = store.files_by_key(), store.max_bytes
        results = {key: each for key, each in stored.items() if any(path.suffix == ".json" for path in each.paths)}
        total = f"{len(results):,} {'entry' if len(results) == 1 else 'entries'}"
        size = _size(sum(each.size for each in stored.values()))
        if clear:
            store.clear()
            click.echo(f"removed {total} ({size})")
            return
    except Uncacheable as error:
        raise click.UsageError(str(error)) from None
    except OSError as error:
        raise click.ClickException(f"{store.folder} cannot be changed: {error.strerror}") from None
    for key, each in reversed(results.items()):
        entry = store.peek(key)
        what = f"{entry['config']}  {entry['step']}" if entry else "damaged"
        click.echo(printable(f"{datetime.fromtimestamp(each.last_used):%Y-%m-%d %H:%M}  {_size(each.size):>9}  {what}"))
    click.echo(f"{total}, {size} of {_size(limit)}, in {store.folder}")


def _size(size: int) -> str:
    return f"{size >> 10:,} kB" if size < 10 << 20 else f"{size >> 20:,} MB"
