"""A first pipeline for a data file."""

import json
import re
from pathlib import Path

from pipecfg.spec.scalars import parse_scalar

_PIPELINE = """\
# `pipecfg run` runs this file, `pipecfg check` finds its faults, and `pipecfg strategies` lists the steps.
pipeline:
  # A job is a name with a list of steps. Each step gets the output of the one before.
  - data:
      - read: {source}
      # Its columns:
{columns}

  - summary:
      - use: context:data  # the result of the job above
      - aggregate:  # each new column is an SQL expression
{summary}
      # To save the result, take away the # below.
      # - write: out/summary.xlsx
"""


def starter_text(path: Path, types: dict[str, str], sheet: str | None = None) -> str:
    """Return a config that reads the file, whose columns have these types, and sums it up."""
    columns = "\n".join(f"      #   {_yaml_scalar(name)}: {kind}" for name, kind in types.items())
    summary = "\n".join(f"          {line}" for line in _summary_lines(types))
    source = _yaml_scalar(escape_path(path))
    if sheet is not None:
        source = f"{{path: {source}, sheet: {_yaml_scalar(sheet.replace('${', '$${'))}}}"
    return _PIPELINE.format(source=source, columns=columns, summary=summary)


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


def escape_path(path: Path) -> str:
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
