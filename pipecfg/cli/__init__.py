"""The `pipecfg` command. A command's module is imported only when it is used, and errors become exit statuses here."""

import atexit
import gc
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

from pipecfg import __version__
from pipecfg.bind.tracebacks import user_traceback
from pipecfg.errors import ConfigError, Outcome, PipelineError, StepError, UsageError
from pipecfg.text import escape_unprintable, truncate

_STATUSES = ("succeeded", "failed", "unfinished", "not run")
_SHOWN_SUCCESSES = 10


class ErrorHandlingGroup(click.Group):
    """A group of commands that prints an error as a short message and exits with the matching status."""

    def invoke(self, ctx: click.Context) -> Any:
        # Libraries make many objects as they load, and none is garbage. Searching them takes a fifth of a short run.
        gc.set_threshold(200_000)
        sys.unraisablehook = _ignore_interrupt
        stderr = sys.stderr
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            for fault in error.faults:
                _print_error(str(fault), file=fault.file, line=fault.line)
            if len(error.faults) > 1:
                click.echo(f"{len(error.faults)} faults", err=True)
            ctx.exit(2)
        except StepError as error:
            print_failures(error)
            ctx.exit(1)
        except PipelineError as error:
            _print_error(str(error))
            ctx.exit(1)
        except RecursionError:
            _print_error("the result cannot be printed: it holds itself, or is nested too deeply")
            ctx.exit(1)
        except KeyboardInterrupt:
            _print_error("Interrupted.")
            ctx.exit(130)
        finally:
            sys.stderr = stderr  # which --log-format replaces, up to and including the last error


@contextmanager
def debugging() -> Iterator[None]:
    """If the user's code fails within the block, open Python's debugger in its innermost frame."""
    try:
        yield
    except PipelineError as error:
        if frames := user_traceback(error):
            import pdb

            _print_error(str(error))
            pdb.post_mortem(frames)
        raise


def print_failures(error: StepError) -> None:
    for failure in error.failures:
        place = {"file": failure.file, "line": failure.line, "job": failure.job, "step": failure.step}
        _print_error(f"{failure.fault}\n{failure.frames}".rstrip(), **place)
    print_outcomes(error.outcomes)


def print_outcomes(outcomes: Mapping[str, Outcome]) -> None:
    """Print how jobs side by side have ended: a line for those that share a status and a reason."""
    if write_record := getattr(sys.stderr, "write_record", None):  # each success has had its record
        for job, (status, reason) in outcomes.items():
            if status != "succeeded":
                write_record("error", f"{status}: {reason or job}", job=job, status=status)
        return
    groups: dict[Outcome, list[str]] = {}
    for job, outcome in sorted(outcomes.items(), key=lambda entry: _STATUSES.index(entry[1].status)):
        groups.setdefault(outcome, []).append(job)
    for (status, reason), jobs in groups.items():
        shown = _SHOWN_SUCCESSES if status == "succeeded" else len(jobs)
        names = ", ".join(jobs[:shown]) + (f" and {len(jobs) - shown:,} more" if len(jobs) > shown else "")
        click.echo(escape_unprintable(f"{status:10} {names}{f': {truncate(reason, 100)}' if reason else ''}"), err=True)


def _ignore_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Ignore an unraisable Ctrl-C. Polars and Python each raise one, and the second may land in a finaliser."""
    if unraisable.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(unraisable)


def _print_error(message: str, **place: object) -> None:
    if write_record := getattr(sys.stderr, "write_record", None):  # under --log-format json
        write_record("error", message, **place)
        return
    for line in message.split("\n"):
        click.secho(escape_unprintable(line), err=True, fg=None if line.startswith(" ") else "red")


COMMANDS = {  # each module has a click command of that name
    "run": "pipecfg.cli.run",
    "check": "pipecfg.cli.check",
    "test": "pipecfg.cli.check",
    "trace": "pipecfg.cli.preview",
    "diff": "pipecfg.cli.preview",
    "init": "pipecfg.cli.reference",
    "call": "pipecfg.cli.run",
    "strategies": "pipecfg.cli.reference",
    "schema": "pipecfg.cli.reference",
    "graph": "pipecfg.cli.check",
    "lineage": "pipecfg.cli.check",
    "history": "pipecfg.cli.history",
    "show": "pipecfg.cli.history",
    "cache": "pipecfg.cli.history",
    "marks": "pipecfg.cli.history",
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
        from pipecfg import scanner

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
    atexit.register(gc.freeze)
