"""A first pipeline for a data file."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pipecfg.spec.scalars import parse_scalar

if TYPE_CHECKING:
    from pipecfg.column import Columns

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
      #- write: out/summary.xlsx
"""
# Words in a column's name. Keys, parts of dates and rates are numbers whose sum means nothing.
_LABELS = {"id", "key", "no", "nr", "number", "code", "zip", "postcode", "phone", "year", "quarter", "month", "week"}
_LABELS |= {"day", "hour", "date", "jahr", "monat", "plz", "age", "rate", "percent", "price", "latitude", "longitude"}
_AMOUNTS = {"amount", "total", "sum", "revenue", "sales", "net", "gross", "cost", "spent", "betrag", "umsatz", "qty"}


def starter_text(source: Mapping[str, str], rows: object) -> str:
    """Return a config that reads these rows, with `source` as the arguments of `read`, and sums them up."""
    from pipecfg.tables.table import to_table

    table = to_table(rows)
    columns = "\n".join(f"      #   {_yaml_scalar(name)}: {kind}" for name, kind in table.type_names().items())
    summary = "\n".join(f"          {line}" for line in _summary_lines(table.columns))
    values = {
        key: _yaml_scalar(escape_path(Path(value)) if key == "path" else value.replace("${", "$${"))
        for key, value in source.items()
    }
    mapping = ", ".join(f"{key}: {value}" for key, value in values.items())
    read = values["path"] if len(values) == 1 else f"{{{mapping}}}"
    return _PIPELINE.format(source=read, columns=columns, summary=summary)


def _summary_lines(columns: "Columns") -> list[str]:
    """Count the rows by the first text column, and total the numbers that look most like amounts."""
    from pipecfg.column import TEXT, reading_of

    usable = {name: dtype for name, dtype in columns.items() if "${" not in name and not name.startswith("context:")}
    with_unit = {name: found for name, dtype in usable.items() if (found := reading_of(dtype)) and found.unit}
    money = [name for name, found in with_unit.items() if found.unit != "%" and not (found.odd_cell or found.doubt)]
    numbers = [name for name, dtype in usable.items() if dtype.is_numeric() or name in money]
    amounts = [name for name in numbers if "total" in _words(name) or _LABELS.isdisjoint(_words(name))]
    by = next((name for name, dtype in usable.items() if dtype == TEXT and name not in with_unit), None)

    def likeness(name: str) -> tuple[bool, ...]:
        return name in money, not _AMOUNTS.isdisjoint(_words(name)), not usable[name].is_integer()

    def unused(name: str) -> str:
        return _yaml_scalar(f"{name}_2" if name == str(by).casefold() else name)

    lines = [] if by is None else [f"by: [{_yaml_scalar(by)}]"]
    lines.append(f"{unused('rows')}: count(*)")
    if summed := max(reversed(amounts), key=likeness, default=None):  # the first is often a key
        total, quoted = "_".join(dict.fromkeys(["total", *_words(summed)])), summed.replace('"', '""')
        lines.append(f"""{unused(total)}: {_yaml_scalar(f'sum("{quoted}")')}""")
    return lines


def _words(name: str) -> list[str]:
    """Return the words of a name.

    >>> _words("orderID"), _words("Net amount_2")
    (['order', 'id'], ['net', 'amount', '2'])
    """
    return re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())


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
