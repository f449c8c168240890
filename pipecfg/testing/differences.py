"""How a result differs from the one that a test expects."""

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

MAX_LINES = 20
MAX_ALIGNED = 2_000  # more rows than this are compared by position
Row = Mapping[str, Any]


def differences(expected: Any, actual: Any) -> list[str]:
    """
    >>> differences([{"n": 1}, {"n": 2}], [{"n": 1.0}, {"n": "2"}])
    ['row 2, n: expected 2, got "2"']
    """
    if not (is_tabular(expected) and is_tabular(actual)):
        return [] if same(expected, actual) else [f"expected {_shown(expected)}", f"     got {_shown(actual)}"]
    wanted, found = _rows(expected), _rows(actual)
    ours = list(unique(concat(wanted)))
    theirs = list(actual.type_names() if isinstance(actual, Table) else unique(concat(found)))
    lines = []
    if wanted and theirs:
        lines += [f"missing column: {name}" for name in ours if name not in theirs]
        lines += [f"extra column: {name}" for name in theirs if name not in ours]
    lines += islice(_row_differences(wanted, found, [name for name in ours if name in theirs]), MAX_LINES + 1)
    if len(lines) > MAX_LINES:
        return [*lines[:MAX_LINES], f"and more; rows expected: {len(wanted):,}, got: {len(found):,}"]
    return lines


def same(expected: Any, actual: Any) -> bool:
    if isinstance(actual, Table) or (is_tabular(actual) and is_tabular(expected) and len(actual)):
        return is_tabular(expected) and not differences(expected, actual)
    if hasattr(actual, "tolist"):  # NumPy's numbers and arrays
        return same(expected, actual.tolist())
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        ours, theirs = keymap(as_text, expected), keymap(as_text, actual)
        return ours.keys() == theirs.keys() and all(same(ours[key], theirs[key]) for key in ours)
    if isinstance(actual, list | tuple) and isinstance(expected, list):
        return len(expected) == len(actual) and all(map(same, expected, actual))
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


def _row_differences(wanted: list[Row], found: list[Row], columns: list[str]) -> Iterator[str]:
    for ours, theirs in _pairs(wanted, found, columns):
        if theirs is None:
            yield f"missing row {ours + 1}: {_shown(wanted[ours])}"
        elif ours is None:
            yield f"extra row {theirs + 1}: {_shown(found[theirs])}"
        else:
            for name in columns:
                if not same(one := wanted[ours].get(name), other := found[theirs].get(name)):
                    yield f"row {ours + 1}, {name}: expected {_shown(one)}, got {_shown(other)}"


def _pairs(wanted: Sequence[Row], found: Sequence[Row], columns: list[str]) -> Iterator[tuple[Any, Any]]:
    """Row numbers, lined up so that one missing row does not make all that follow it differ."""

    def likeness(row: Row) -> tuple[str, ...]:
        cells: list[Any] = [row.get(name) for name in columns]
        return tuple(f"{float(cell):.6g}" if _is_number(cell) else to_json(cell) for cell in cells)

    if len(wanted) == len(found) or max(len(wanted), len(found)) > MAX_ALIGNED:
        yield from zip_longest(range(len(wanted)), range(len(found)))
        return
    matcher = SequenceMatcher(None, list(map(likeness, wanted)), list(map(likeness, found)))
    for _, start, end, their_start, their_end in matcher.get_opcodes():
        yield from zip_longest(range(start, end), range(their_start, their_end))


def _shown(value: object) -> str:
    text = to_json(value).replace("\n", "")
    return text if len(text) <= 500 else f"{text[:500]}…"
