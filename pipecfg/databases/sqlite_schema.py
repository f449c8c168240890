"""SQLite's schema: what a declared type stands for, and edits to the text of its CREATE statements."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, date, datetime, time
from decimal import Decimal
from itertools import pairwise, takewhile
from typing import Any

import polars as pl

from pipecfg.column import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, TIMESTAMP, TIMESTAMPTZ
from pipecfg.databases.column_types import ColumnType, decimal_type, to_sql_text
from pipecfg.errors import DataError, UsageError

UNTYPED = "UNTYPED TEXT"  # the declared type of a column that was made for nulls of no type
_NANOSECONDS = re.compile(r"\.\d{6}0*[1-9]")
_DTYPES: dict[str, pl.DataType] = {  # the first four are SQLite's own rules, in its order
    "int": INTEGER,
    "char|clob|text": TEXT,
    "blob": pl.Binary(),
    "real|floa|doub": FLOAT,
    "^bool": BOOLEAN,
    "^timestamptz|with time zone": TIMESTAMPTZ,
    "^timestamp|^datetime": TIMESTAMP,
    "^date": DATE,
    "^time": pl.Time(),
}
_TOKEN = re.compile(
    r"""--[^\n]* | /\*.*?\*/ | '(?:[^']|'')*' | "(?:[^"]|"")*" | `(?:[^`]|``)*` | \[[^\]]*\] | [\w$]+ | \S""",
    re.DOTALL | re.VERBOSE,
)
_AFTER_TYPE = re.compile("constraint|primary|not|null|unique|check|default|collate|references|generated|as", re.I)
_STRICT_TYPES = {"BIGINT": "INT", "BOOLEAN": "INT", "REAL": "REAL", "decimal": "REAL", "BLOB": "BLOB"}  # or else TEXT


def column_type(name: str) -> ColumnType:
    """Infer a column's type from the words in its declared name."""
    dtype = next((dtype for pattern, dtype in _DTYPES.items() if re.search(pattern, name.lower())), None)
    return ColumnType(
        "" if name.lower() == "any" else name,
        dtype or (decimal_type(name) if re.match("dec|num", name.lower()) else None),
        untyped=name == UNTYPED,
    )


def to_parameter(value: object) -> object:
    """Convert a query's value to one that the driver binds and that compares with stored values."""
    if isinstance(value, list):
        return json.dumps(list(map(to_parameter, value)), ensure_ascii=False)
    if isinstance(value, datetime | time):
        return to_sql_text(pl.Series([value])).item()
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise UsageError(f"SQLite cannot hold {value}, which has more than 64 bits")
    return str(value) if isinstance(value, date) else float(value) if isinstance(value, Decimal) else value


def to_stored_values(name: str, values: pl.Series) -> list[Any]:
    """Convert a column to values that the driver binds. Raise `DataError` for one that SQLite would change."""
    if values.dtype.is_float() and values.is_nan().any():
        raise DataError(f"SQLite cannot hold the NaN in column '{name}'; make it null first")
    if values.dtype.is_decimal():
        return [None if value is None else _decimal_to_number(value, name) for value in values]
    return (to_sql_text(values) if values.dtype.is_temporal() else values).to_list()


def _decimal_to_number(value: Decimal, column: str) -> int | float:
    """Return the integer or float that equals a decimal, or raise `DataError`."""
    if value == int(value) and -(2**63) <= value < 2**63:
        return int(value)
    if Decimal(repr(float(value))) != value:
        raise DataError(f"SQLite keeps 15 digits, so it would round {value} in column '{column}'; cast it to text")
    return float(value)


def normal_moment(value: Any) -> Any:
    """Return one spelling for all ISO texts of a date or a timestamp, and any other value as it is.

    >>> normal_moment("2024-03-01T02:00+02:00"), normal_moment("2024-03-01")
    ('2024-03-01 00:00:00', '2024-03-01 00:00:00')
    """
    try:
        moment = datetime.fromisoformat(value)
        moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (TypeError, ValueError, OverflowError):
        return value
    return value if _NANOSECONDS.search(value) else str(moment)


def normal_time(value: Any) -> Any:
    return normal_moment(f"2000-01-01 {value}") if isinstance(value, str) else value


def edit_table(sql: str, columns: Sequence[str], types: Mapping[str, str], dropped: Collection[str]) -> str:
    """Return a CREATE TABLE of these `columns` without the `dropped` ones, and with `types` changed or added.

    A constraint of the table goes with a column that it names. All else stays as it is written.

    >>> edit_table("create table t (a int not null, b, unique (b))", ["a", "b"], {"a": "TEXT", "c": "REAL"}, ["b"])
    'create table t (a TEXT not null, "c" REAL)'
    """
    head, parts, tail = _split(sql)
    types = allowed_types(sql, types)
    definitions = []
    for name, part in zip(columns, parts, strict=False):
        if name in dropped:
            continue
        if mentions(_with_type(part, ""), dropped):
            raise DataError(f"the definition of column '{name}' needs a column that the new rows lack")
        definitions.append(_with_type(part, types[name]) if name in types else part)
    definitions += [' "{}" {}'.format(name.replace('"', '""'), types[name]) for name in types if name not in columns]
    constraints = [part for part in parts[len(columns) :] if not mentions(part, dropped)]
    return head + ",".join([*definitions, *constraints]) + tail


def allowed_types(sql: str, types: Mapping[str, str]) -> Mapping[str, str]:
    """Return the types as the table of this CREATE TABLE takes them. A strict one knows only a few."""
    if not any(token[0].lower() == "strict" for token in _tokens(_split(sql)[2])):
        return types
    return {name: _STRICT_TYPES.get(sql_type.partition("(")[0], "TEXT") for name, sql_type in types.items()}


def mentions(sql: str, columns: Collection[str]) -> bool:
    """Return whether an index, a constraint or a column's definition uses one of its table's `columns`.

    >>> mentions('check ("B" > 0)', ["b"]), mentions("a date references other (b)", ["b", "date"])
    (True, False)
    """
    names = {column.lower() for column in columns}
    words = [token[0].lower() for token in _tokens(sql)]
    depth, foreign, in_where = 0, False, False
    for word, following in zip(words, [*words[1:], ""], strict=True):
        depth += (word == "(") - (word == ")")
        in_where |= word == "where"
        foreign = word == "references" or (foreign and word not in (")", "check", "as"))
        name = word[1:-1].replace(word[0] * 2, word[0]) if word[0] in '"`[' else word
        if (depth or in_where) and not foreign and following != "(" and name in names:
            return True
    return False


def _tokens(sql: str) -> list[re.Match[str]]:
    return [token for token in _TOKEN.finditer(sql) if not token[0].startswith(("--", "/*"))]


def _split(sql: str) -> tuple[str, list[str], str]:
    """Split a CREATE TABLE into the text before its definitions, each of them, and the text after them."""
    depth, marks = 0, []
    for token in _tokens(sql):
        depth += token[0] == "("
        if depth == 1 and token[0] in ("(", ",", ")"):
            marks.append(token)
        depth -= token[0] == ")"
    parts = [sql[before.end() : after.start()] for before, after in pairwise(marks)]
    return sql[: marks[0].end()], parts, sql[marks[-1].start() :]


def _with_type(definition: str, sql_type: str) -> str:
    """Return a column's definition with another type."""
    name, *rest = _tokens(definition)
    old_type = list(takewhile(lambda token: not _AFTER_TYPE.fullmatch(token[0]), rest))
    return f"{definition[: name.end()]} {sql_type} {definition[[name, *old_type][-1].end() :].lstrip(' ')}"
