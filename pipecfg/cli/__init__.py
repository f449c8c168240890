"""The command line: parse, call the API, render."""

from pipecfg.cli.group import main

__all__ = ["main"]
