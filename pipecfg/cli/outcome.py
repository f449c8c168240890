"""Errors as messages and exit statuses."""

import sys
from typing import Any

import click

from pipecfg.errors import ConfigError, PipelineError, StepError


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        sys.unraisablehook = _unless_interrupted
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            _complain(str(error))
            if len(error.faults) > 1:
                click.echo(f"{len(error.faults)} faults", err=True)
            ctx.exit(2)
        except StepError as error:
            _complain(f"{error}\n{error.frames}".rstrip())
            ctx.exit(1)
        except PipelineError as error:
            _complain(str(error))
            ctx.exit(1)
        except RecursionError:
            _complain("the result cannot be printed: it holds itself, or is nested too deeply")
            ctx.exit(1)
        except KeyboardInterrupt:
            _complain("Interrupted.")
            ctx.exit(130)


def _unless_interrupted(unraisable: "sys.UnraisableHookArgs") -> None:
    """Polars and Python each raise Ctrl-C, and the second may land in a finaliser."""
    if unraisable.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(unraisable)


def _complain(message: str) -> None:
    for line in message.split("\n"):
        click.secho(printable(line), err=True, fg=None if line.startswith(" ") else "red")


def printable(line: str) -> str:
    return "".join(each if each.isprintable() or each == "\t" else repr(each)[1:-1] for each in line)
