"""Describe how a result differs from the one that a test expects."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, date, datetime, time
from decimal import Decimal
from difflib import SequenceMatcher
from itertools import islice, zip_longest
from typing import Any

from toolz import concat, keymap, unique

from pipecfg.bind.values import as_table, is_tabular
from pipecfg.protocols import Table
from pipecfg.run.to_json import to_json
from pipecfg.spec.scalars import as_text
from pipecfg.text import truncate

MAX_LINES = 20
MAX_ALIGNED = 2_000  # more rows than this are compared by position
Row = Mapping[str, Any]


def differences(expected: Any, actual: Any) -> list[str]:
    """Return a line for each difference, or no lines if the result matches.

    >>> differences([{"n": 1}, {"n": 2}], [{"n": 1.0}, {"n": "2"}])
    ['row 2, n: expected 2, got "2"']
    """
    if not (is_tabular(expected) and is_tabular(actual)):
        return (
            []
            if matches(expected, actual)
            else [f"expected {_format_value(expected)}", f"     got {_format_value(actual)}"]
        )
    expected_rows, actual_rows = _rows(expected), _rows(actual)
    expected_columns = list(unique(concat(expected_rows)))
    actual_columns = list(actual.type_names() if isinstance(actual, Table) else unique(concat(actual_rows)))
    lines = []
    if expected_rows and actual_columns:
        lines += [f"missing column: {name}" for name in expected_columns if name not in actual_columns]
        lines += [f"extra column: {name}" for name in actual_columns if name not in expected_columns]
    lines += islice(
        _row_differences(expected_rows, actual_rows, [name for name in expected_columns if name in actual_columns]),
        MAX_LINES + 1,
    )
    if len(lines) > MAX_LINES:
        return [*lines[:MAX_LINES], f"and more; rows expected: {len(expected_rows):,}, got: {len(actual_rows):,}"]
    return lines


def matches(expected: Any, actual: Any) -> bool:
    """Return whether a result equals the expected value, allowing for float rounding and for dates as text."""
    if isinstance(actual, Table) or (is_tabular(actual) and is_tabular(expected) and len(actual)):
        return is_tabular(expected) and not differences(expected, actual)
    if hasattr(actual, "tolist"):  # NumPy's numbers and arrays
        return matches(expected, actual.tolist())
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        expected_items, actual_items = keymap(as_text, expected), keymap(as_text, actual)
        return expected_items.keys() == actual_items.keys() and all(
            matches(expected_items[key], actual_items[key]) for key in expected_items
        )
    if isinstance(actual, list | tuple) and isinstance(expected, list):
        return len(expected) == len(actual) and all(map(matches, expected, actual))
    if _is_number(expected) and _is_number(actual):
        if isinstance(actual, float):
            return math.isclose(expected, actual, rel_tol=1e-9, abs_tol=1e-12)
        return bool(Decimal(str(expected)) == actual)
    if isinstance(actual, datetime) and isinstance(expected, str | date):
        try:
            return _in_utc(datetime.fromisoformat(as_text(expected))) == _in_utc(actual)
        except ValueError:
            return False
    if isinstance(actual, date | time) or isinstance(expected, date):
        return as_text(expected) == as_text(actual)
    return to_json(expected) == to_json(actual)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def _in_utc(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _rows(table: Any) -> list[Row]:
    return [keymap(as_text, row) for row in (table if isinstance(table, list | tuple) else as_table(table))]


def _row_differences(expected_rows: list[Row], actual_rows: list[Row], columns: list[str]) -> Iterator[str]:
    for expected_index, actual_index in _align_rows(expected_rows, actual_rows, columns):
        if actual_index is None:
            yield f"missing row {expected_index + 1}: {_format_value(expected_rows[expected_index])}"
        elif expected_index is None:
            yield f"extra row {actual_index + 1}: {_format_value(actual_rows[actual_index])}"
        else:
            for name in columns:
                if not matches(
                    expected_cell := expected_rows[expected_index].get(name),
                    actual_cell := actual_rows[actual_index].get(name),
                ):
                    expected, actual = _format_value(expected_cell), _format_value(actual_cell)
                    yield f"row {expected_index + 1}, {name}: expected {expected}, got {actual}"


def _align_rows(
    expected_rows: Sequence[Row], actual_rows: Sequence[Row], columns: list[str]
) -> Iterator[tuple[Any, Any]]:
    """Yield pairs of row indexes, aligned so that one missing row does not make all later rows differ."""

    def match_key(row: Row) -> tuple[str, ...]:
        cells: list[Any] = [row.get(name) for name in columns]
        return tuple(f"{float(cell):.6g}" if _is_number(cell) else to_json(cell) for cell in cells)

    if len(expected_rows) == len(actual_rows) or max(len(expected_rows), len(actual_rows)) > MAX_ALIGNED:
        yield from zip_longest(range(len(expected_rows)), range(len(actual_rows)))
        return
    matcher = SequenceMatcher(None, list(map(match_key, expected_rows)), list(map(match_key, actual_rows)))
    for _, start, end, actual_start, actual_end in matcher.get_opcodes():
        yield from zip_longest(range(start, end), range(actual_start, actual_end))


def _format_value(value: object) -> str:
    return truncate(to_json(value).replace("\n", ""), 500)
