"""`pipecfg init`."""

import json
import os
import re
import shlex
from pathlib import Path

import click

from pipecfg.bind.values import as_table
from pipecfg.context import PipelineContext
from pipecfg.protocols import Table
from pipecfg.spec.scalars import parse_scalar

_SAMPLE = "product,sold,amount\nTea,2025-03-03,4.5\nCake,2025-03-03,3.25\nTea,2025-03-04,9\n"
_PIPELINE = """\
# `pipecfg run` runs this file, `pipecfg check` finds its faults, and `pipecfg strategies` lists the steps.
pipeline:
  # A job is a name with a list of steps. Each step gets the output of the one before.
  - data:
      - read: {path}
      # Its columns:
{columns}

  - summary:
      - use: context:data  # the result of the job above
      - aggregate:  # each new column is an SQL expression
{summary}
      # To save the result, take away the # below.
      # - write: out/summary.xlsx
"""


@click.command()
@click.argument("data", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--output", default="pipeline.yaml", type=click.Path(path_type=Path), help="The file to make.")
def init(data: Path | None, output: Path) -> None:
    """Make a first pipeline for a data file, or for a small sample."""
    sample = output.parent / "sample.csv"
    if os.path.lexists(output):
        raise click.UsageError(f"{output} exists already; choose another name with -o")
    if data is None and os.path.lexists(sample):
        raise click.UsageError(f"{sample} exists already; to use it, run: pipecfg init {shlex.quote(str(sample))}")
    if data is None:
        _create_file(data := sample, _SAMPLE)
    types = _column_types(data)
    path = data if data.is_absolute() else Path(os.path.relpath(data.absolute(), output.parent.resolve()))
    columns = "\n".join(f"      #   {_yaml_scalar(name)}: {kind}" for name, kind in types.items())
    summary = "\n".join(f"          {line}" for line in _summary_lines(types))
    _create_file(output, _PIPELINE.format(path=_yaml_scalar(_escape_path(path)), columns=columns, summary=summary))
    click.echo(f"Next: pipecfg run {shlex.quote(str(output))}", err=True)


def _column_types(data: Path) -> dict[str, str]:
    with PipelineContext({"pipeline": [{"read": _escape_path(data)}]}) as pc:
        table = pc.check().jobs["main"].output
        return as_table(table if isinstance(table, Table) else pc.execute().raw["main"]).type_names()


def _summary_lines(types: dict[str, str]) -> list[str]:
    usable = {name: kind for name, kind in types.items() if "${" not in name and not name.startswith("context:")}
    by = next((name for name, kind in usable.items() if kind == "text"), None)
    numbers = [name for name, kind in usable.items() if kind.startswith(("integer", "float", "decimal"))]
    rows, total = (f"{name}_2" if name == str(by).casefold() else name for name in ("rows", "total"))
    lines = [] if by is None else [f"by: [{_yaml_scalar(by)}]"]
    lines.append(f"{rows}: count(*)")
    if numbers:  # the first is often a key
        quoted = numbers[-1].replace('"', '""')
        lines.append(f"""{total}: {_yaml_scalar(f'sum("{quoted}")')}""")
    return lines


def _escape_path(path: Path) -> str:
    """Return the path so that no part of it is read as a template or a reference."""
    return re.sub(r"^(?=context:|~)", "./", path.as_posix()).replace("${", "$${")


def _yaml_scalar(text: str) -> str:
    if (
        re.fullmatch(r'\w[\w./-]*|sum\("\w+"\)', text)
        and parse_scalar(text) == text
        and isinstance(parse_scalar(text), str)
    ):
        return text
    if text.isprintable():
        return "'" + text.replace("'", "''") + "'"
    return json.dumps(text).replace("\x7f", r"\x7f")


def _create_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise click.UsageError(f"{path} cannot be made: {error.strerror}") from None
    click.echo(f"wrote {path}")
