"""Restores what pandas keeps only in a Parquet file's metadata: the index, periods, orders, zones and names.

A period becomes text such as `2024-01` or `2024Q1`, and names in levels are joined, as in `amount sum`.
"""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import polars as pl

from pipecfg.column import INTEGER, TEXT, usual_zone, zone_of
from pipecfg.formats.inference.sheets import column_names


def restore(
    rows: pl.LazyFrame, metadata: Mapping[str, Any], height: int, categories: Callable[[str], list[str]]
) -> pl.LazyFrame:
    """Return the rows with their index as the first columns. An index of unnamed integers only numbers the rows."""
    schema = rows.collect_schema()
    described = {str(column.get("field_name", column["name"])): column for column in metadata["columns"]}
    values = {
        name: _restore_type(pl.nth(position), dtype, described.get(name, {}))
        for position, (name, dtype) in enumerate(schema.items())
    }
    for name, dtype in schema.items():
        if dtype in (TEXT, pl.Categorical) and (described.get(name, {}).get("metadata") or {}).get("ordered"):
            values[name] = values[name].cast(pl.Enum(categories(name)))
    levels, index = metadata["index_columns"], []
    for number, level in enumerate(levels):
        if isinstance(level, dict):
            labels = range(level["start"], level["stop"], level["step"])
            if level["name"] is not None and len(labels) == height:  # another program may have dropped rows since
                index.append((str(level["name"]), pl.int_range(pl.len(), dtype=INTEGER) * labels.step + labels.start))
        elif level in values:
            value = values.pop(level)
            if _is_named(described[level]):
                index.append((str(described[level]["name"]), value))
            elif not drops_index(metadata):
                index.append((f"level_{number}" if levels[1:] else "index", value))
    has_levels = len(metadata.get("column_indexes", ())) > 1
    names = [f"{name}_index" if name in values else name for name, _ in index]
    names += [_joined_levels(name) if has_levels else name for name in values]
    columns = zip(distinct_names(names), [*(value for _, value in index), *values.values()], strict=True)
    return rows.select(value.alias(name) for name, value in columns) if names else pl.DataFrame(height=height).lazy()


def drops_index(metadata: Mapping[str, Any]) -> bool:
    """Return whether the file stores an index of unnamed integers, such as a filter leaves."""
    levels = metadata["index_columns"]
    stored = (column for column in metadata["columns"] if [column.get("field_name", column["name"])] == levels)
    return any(
        not _is_named(column) and re.fullmatch(r"(?i)u?int\d+(\[pyarrow\])?", column["numpy_type"]) for column in stored
    )


def _is_named(described: Mapping[str, Any]) -> bool:
    return described["name"] is not None and not re.fullmatch(r"__index_level_\d+__", str(described["name"]))


def distinct_names(names: Sequence[str]) -> list[str]:
    """Return the names as they are, unless one is empty or repeated; then they are numbered as in a CSV file."""
    return list(names) if all(names) and len(set(names)) == len(names) else column_names("the file", names)


def _restore_type(value: pl.Expr, dtype: pl.DataType, described: Mapping[str, Any]) -> pl.Expr:
    if dtype.is_integer() and (period := re.fullmatch(r"period\[(.+)\]", described.get("numpy_type") or "")):
        return value.map_batches(partial(_period_names, period[1]), TEXT, is_elementwise=True)
    zone = usual_zone((described.get("metadata") or {}).get("timezone"))
    if zone and dtype == pl.Datetime and zone_of(dtype) in (None, "UTC"):
        return value.dt.convert_time_zone(zone)
    return value


def _period_names(frequency: str, ordinals: pl.Series) -> pl.Series:
    """Return periods as pandas prints them, such as 2024-01 or 2024Q1."""
    import pandas as pd

    # Earlier versions of pandas spell years, hours, minutes, seconds and their fractions otherwise.
    spellings = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}
    frequency = re.sub("[A-Za-z]+", lambda unit: spellings.get(unit[0], unit[0]), frequency, count=1)
    known = [ordinal for ordinal in ordinals.drop_nulls().unique() if ordinal != -(2**63)]  # which is NaT
    names = [str(pd.Period(ordinal=ordinal, freq=frequency)) for ordinal in known]
    return ordinals.alias("").replace_strict(known, names, default=None, return_dtype=TEXT)


def _joined_levels(name: str) -> str:
    """Join the levels of a column's name as two header rows are joined.

    >>> _joined_levels("('amount', 'sum')"), _joined_levels("('id', '')")
    ('amount sum', 'id')
    """
    try:
        levels = ast.literal_eval(name)
    except (SyntaxError, ValueError):
        return name
    return " ".join(map(str, levels)).strip() if isinstance(levels, tuple) else name
