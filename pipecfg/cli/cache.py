"""`pipecfg cache`."""

from datetime import datetime
from pathlib import Path

import click

from pipecfg.state.cache.digests import Uncacheable
from pipecfg.state.cache.store import CacheStore
from pipecfg.state.home import home_of
from pipecfg.text import escape_unprintable


@click.command()
@click.argument("file", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--clear", is_flag=True, help="Remove every entry.")
def cache(file: Path | None, clear: bool) -> None:
    """Show or clear the cache of the configs in FILE's folder, by default the working directory."""
    target = (file or Path()).absolute()
    store = CacheStore(home_of(target if target.is_dir() else target.parent))
    try:
        files_by_key, limit = store.files_by_key(), store.max_bytes
        results = {
            key: each for key, each in files_by_key.items() if any(path.suffix == ".json" for path in each.paths)
        }
        total = f"{len(results):,} {'entry' if len(results) == 1 else 'entries'}"
        size = _format_size(sum(each.size for each in files_by_key.values()))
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
        description = f"{entry['config']}  {entry['step']}" if entry else "damaged"
        click.echo(
            escape_unprintable(
                f"{datetime.fromtimestamp(each.last_used):%Y-%m-%d %H:%M}  {_format_size(each.size):>9}  {description}"
            )
        )
    click.echo(f"{total}, {size} of {_format_size(limit)}, in {store.folder}")


def _format_size(size: int) -> str:
    return f"{size >> 10:,} kB" if size < 10 << 20 else f"{size >> 20:,} MB"
