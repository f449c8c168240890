"""`pipecfg marks`."""

from contextlib import nullcontext
from pathlib import Path

import click

from pipecfg.spec.load import load
from pipecfg.state.home import home_of
from pipecfg.state.journal.files import dead_journals
from pipecfg.state.marks.store import Mark, MarkStore, taking_turns
from pipecfg.text import counting, escape_unprintable


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--reset", is_flag=True, help="Clear the marks, so that the next run loads everything again.")
@click.option("--job", metavar="NAME", help="Show or clear only this job's marks.")
@click.option("--abandon", is_flag=True, help="Give up a load that failed halfway, and keep the marks.")
def marks(file: Path, reset: bool, job: str | None, abandon: bool) -> None:
    """Show how far a pipeline's incremental steps have loaded."""
    config = load(file)
    home = home_of(config.folder)
    store = MarkStore(home, config.key)
    with taking_turns(home, config.key) if reset or abandon else nullcontext():
        for journal, (header, *_) in dead_journals(home, config.key):
            if any(job in (None, each["job"]) for each in header["loads"]):
                state = "was given up" if reset or abandon else "is unfinished; the next run takes it up"
                click.echo(f"the load of {header['identity'][1]} {state}")
                if reset or abandon:
                    journal.remove()
            journal.close()
        if reset:
            count = store.reset(job)
            click.echo(f"cleared {counting(count, 'mark')}")
            return
    found = [each for each in store.all() if job in (None, each.job)]
    for line in [line for each in found for line in _describe(each)] or ["no marks"]:
        click.echo(escape_unprintable(line))


def _describe(mark: Mark) -> list[str]:
    if "files" in mark.state:
        state = counting(len(mark.state["files"]), "file")
    else:
        state = f"{mark.state['column']} = {mark.state['mark'][1] if mark.state['mark'] else 'null'}"
    lines = [f"{mark.job}: {state}", f"  from   {mark.source}", *(f"  to     {each}" for each in mark.targets)]
    return [*lines, f"  moved  {mark.moved[:19].replace('T', ' ')} UTC"]
