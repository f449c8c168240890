"""Narrows a SELECT to the rows that are wanted.

A database has its own collations, affinities and time zone. So it is only asked for a condition that lets at least
those rows through, and pipecfg applies the real one afterwards.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal

from pipecfg.errors import UsageError
from pipecfg.io.databases.column_types import ColumnType
from pipecfg.io.databases.database import Database
from pipecfg.protocols import Increment, Sql
from pipecfg.tables.columns import TEXT, find_column
from pipecfg.tables.expr.signatures import MIRRORED
from pipecfg.tables.expr.tree import Call, Column, Expression, Literal

_MAX_TESTS = 200  # a database takes only so many in one statement

Types = Mapping[str, ColumnType]


def restricted(database: Database, select: Sql, conditions: Sequence[Expression], types: Types) -> Sql:
    """Return the SELECT, which has no WHERE, with one for as much of the conditions as the database can test."""
    condition = _combined("and", (_loosely(database, each, types) for each in conditions))
    is_usable = condition and "".join(condition.pieces).count("(") < _MAX_TESTS
    return joined(select, " where ", condition) if condition and is_usable else select


def from_mark(database: Database, select: Sql, increment: Increment, types: Types) -> Sql:
    """Return the SELECT, which has no WHERE, with one for the rows from the mark on and those without a value."""
    try:
        name = find_column(increment.column or "", types)
    except UsageError:
        return select  # the run reports it
    column, since, declared = database.quote(name), increment.since, types[name]
    if isinstance(since, str) and re.match(r"\d{4}-\d\d-\d\d", since):
        with suppress(ValueError):
            since = datetime.fromisoformat(since)
    elif isinstance(since, str) and re.fullmatch(r"-?\d+(\.\d+)?", since):
        since = Decimal(since)
    if not (condition := database.at_least_where(column, declared, ">=", since)):
        return select
    other_lengths = f" or length({column}) <> {len(since)}" if isinstance(since, str) else ""  # which the run refuses
    return joined(select, " where ", condition, f" or {column} is null{other_lengths}")


def joined(*parts: Sql | str) -> Sql:
    pieces, values = [""], list[object]()
    for part in (Sql((each,)) if isinstance(each, str) else each for each in parts):
        pieces[-1:] = [pieces[-1] + part.pieces[0], *part.pieces[1:]]
        values += part.values
    return Sql(tuple(pieces), tuple(values))


def _loosely(database: Database, condition: Expression, types: Types) -> Sql | None:
    """Return a condition in the database's SQL that is true wherever this one is."""
    match condition:
        case Call(function="and", arguments=parts):
            return _combined("and", (_loosely(database, each, types) for each in parts))
        case Call(function="or", arguments=parts):
            options = [_loosely(database, each, types) for each in parts]
            return None if None in options else _combined("or", options)
        case Call(function="is_null", arguments=(Column(name=name),)):
            return Sql((f"{database.quote(name)} is null",))
        case Call(function="not", arguments=(Call(function="is_null", arguments=(Column(name=name),)),)):
            return Sql((f"{database.quote(name)} is not null",))
        case Call(function="in", arguments=(Column(name=name), Literal(value=tuple(values)))):
            return _comparison(database, name, types[name], "=", values)
        case Call(function=test, arguments=(Column(name=name), Literal(value=value))) if test in MIRRORED:
            return _comparison(database, name, types[name], test, [value])
        case Call(function=test, arguments=(Literal(value=value), Column(name=name))) if test in MIRRORED:
            return _comparison(database, name, types[name], MIRRORED[test], [value])
    return None


def _comparison(database: Database, name: str, declared: ColumnType, test: str, values: Sequence[object]) -> Sql | None:
    values = [each for each in values if each is not None]
    if not values or declared.dtype is None or isinstance(values[0], str) != (declared.dtype == TEXT):
        return None
    return database.at_least_where(database.quote(name), declared, test, values if test == "=" else values[0])


def _combined(operator: str, conditions: Iterable[Sql | None]) -> Sql | None:
    parts = [part for each in conditions if each for part in (f" {operator} ", "(", each, ")")]
    return joined(*parts[1:]) if parts else None
