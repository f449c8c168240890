"""The command line: parse, call the API, render."""

from pipecfg.cli.commands import main

__all__ = ["main"]
