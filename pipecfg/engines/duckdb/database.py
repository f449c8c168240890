"""A DuckDB that reaches no user's file, network or extension, with its types and its functions."""

import math
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import polars as pl

from pipecfg.column import BOOLEAN, DATE, EMPTY, FLOAT, INTEGER, TEXT, TIMESTAMP, Columns
from pipecfg.protocols import TimedOut, deadline

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

Value = TypeVar("Value")

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "threads": 1,  # with more, the order of rows and the last digits of sums change from run to run
    "async_threads": 0,
    "error_on_division_by_zero": False,
    "lambda_syntax": "ENABLE_SINGLE_ARROW",
}

_LEAST_MEMORY = 64_000_000  # for each thread; with less, DuckDB gives up where it could spill


class Limit(NamedTuple):
    """What a database of its own may use. Beyond `memory` bytes, it spills into the folder."""

    memory: int
    folder: Path
    threads: int


class ResultColumn(NamedTuple):
    name: str
    sql: str  # converts DuckDB's value to one that Polars can cast to `type`
    type: pl.DataType
    real_type: str | None = None  # DuckDB's, if `type` only stands in for it, as text does for JSON


class DuckError(pl.exceptions.ComputeError):
    """DuckDB refused a query or failed on a value. It is a Polars error, so that the failing step is looked for."""

    @property
    def reason(self) -> str:
        """Return the message without DuckDB's name for its kind, and without the SQL that it quotes."""
        return re.sub(r"^[A-Za-z ]+ Error: ", "", str(self).split("\n\n")[0]).strip()


@cache
def _shared_database(zone: str, process: int) -> "DuckDBPyConnection":
    return _database(zone, {})


def _limited_database(zone: str, limit: Limit) -> "DuckDBPyConnection":
    memory = max(limit.memory, _LEAST_MEMORY)
    threads = min(limit.threads, memory // _LEAST_MEMORY)
    return _database(
        zone, {"memory_limit": f"{memory}B", "threads": threads, "temp_directory": f"{limit.folder}/duckdb"}
    )


def _database(zone: str, settings: Mapping[str, Any]) -> "DuckDBPyConnection":
    import duckdb

    database = duckdb.connect(config={**_SETTINGS, **settings})
    database.execute(f"set global timezone = {quote_text(zone)}")
    database.execute("set enable_progress_bar = false")  # which it would print in a notebook or at a prompt
    for sign in ("/", "%", "mod"):  # the setting for division by zero leaves out floats
        database.execute(f'create macro "{sign}"(a, b) as system.main."{sign}"(a, if(b = 0, null, b))')
    database.execute("set lock_configuration = true")
    return database


@contextmanager
def session(zone: str = "UTC", limit: Limit | None = None) -> Iterator["DuckDBPyConnection"]:
    """Open a connection whose tables are its own. It is interrupted at the step's deadline."""
    import duckdb

    with _limited_database(zone, limit) if limit else _shared_database(zone, os.getpid()).cursor() as connection:
        ended = threading.Event()

        def interrupt_after(seconds: float) -> None:
            while not ended.wait(seconds):  # again and again, since one that falls between two statements is lost
                connection.interrupt()
                seconds = 0.05

        timer = threading.Thread(target=interrupt_after, args=[deadline.get() - time.monotonic()])
        if deadline.get() < math.inf:
            timer.start()
        try:
            yield connection
        except (duckdb.Error, RuntimeError) as error:
            if time.monotonic() >= deadline.get():
                raise TimedOut from None
            if str(error) == "Query interrupted":  # which DuckDB raises in place of what a signal's handler did
                raise KeyboardInterrupt from None
            raise DuckError(str(error)) from None
        finally:
            ended.set()
            if timer.ident:
                timer.join()


class ArrowStream:
    """Rows that DuckDB takes as Arrow, without importing pyarrow or pandas. Lazy ones come `batch` at a time."""

    def __init__(self, rows: pl.DataFrame | pl.LazyFrame, batch: int | None = None) -> None:
        self.rows, self.batch = rows, batch

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        rows: Any = self.rows
        has_null = "Null" in repr(rows.collect_schema().dtypes())  # DuckDB rejects the way in which Polars exports it
        if isinstance(rows, pl.LazyFrame):
            import pyarrow as pa

            parts = rows.collect_batches(chunk_size=self.batch, lazy=True, engine="streaming")
            batches = (batch for part in parts for batch in part.to_arrow().to_batches())
            rows = (
                pa.RecordBatchReader.from_batches(rows.clear().collect().to_arrow().schema, batches)
                if has_null
                else parts
            )
        elif has_null:
            rows = rows.to_arrow()
        return rows.__arrow_c_stream__(requested_schema)


def _add_tables(connection: "DuckDBPyConnection", tables: Mapping[str, pl.DataFrame | ArrowStream]) -> None:
    """Copy the tables in. The copies have statistics for the planner, and do not depend on how rows were batched."""
    for name, table in tables.items():
        stream = table if isinstance(table, ArrowStream) else ArrowStream(table)
        columns = list(enumerate(stream.rows.collect_schema().items()))
        renamed = stream.rows.rename({column: f"c{index}" for index, (column, _) in columns})
        connection.register(" rows", ArrowStream(renamed, stream.batch))
        values = (f"{_imported(f'c{index}', dtype)} as {quote_name(column)}" for index, (column, dtype) in columns)
        connection.execute(f'create temp table {quote_name(name)} as select {", ".join(values)} from " rows"')
        connection.unregister(" rows")


def _result_columns(connection: "DuckDBPyConnection", query: str, zone: str) -> list[ResultColumn]:
    result = connection.sql(query)
    pairs = enumerate(zip(result.columns, result.types, strict=True))
    return [_exported(name, f"c{index}", kind, zone) for index, (name, kind) in pairs]


def describe(query: str, tables: Mapping[str, Columns], zone: str = "UTC") -> list[ResultColumn]:
    """Return the columns that the query would give. No row is computed."""
    with session(zone) as connection:
        _add_tables(connection, {name: pl.DataFrame(schema=columns) for name, columns in tables.items()})
        return _result_columns(connection, query, zone)


def require_microseconds(rows: pl.DataFrame) -> None:
    """Refuse the intervals and times of day that DuckDB would round."""
    for column in rows:
        if _has_nanoseconds(column):
            raise DuckError(
                f"this query would lose the nanoseconds of '{column.name}'; "
                "in an earlier step, leave it out, or cast it to `interval` or `time`, which have microseconds"
            )


def _has_nanoseconds(values: pl.Series) -> bool:
    if isinstance(values.dtype, pl.Struct):
        return any(map(_has_nanoseconds, values.struct.unnest()))
    if values.dtype.is_nested():
        return _has_nanoseconds(values.explode(empty_as_null=False))
    return values.dtype in (pl.Duration("ns"), pl.Time) and bool((values.to_physical() % 1000 != 0).any())


def run(query: str, tables: Mapping[str, pl.DataFrame], columns: Columns, zone: str = "UTC") -> pl.DataFrame:
    """Return the query's rows, under the names and types of `columns`."""
    try:
        with session(zone) as connection:
            result, typed = prepare(connection, query, tables, columns, zone)
            rows = pl.DataFrame(result)
    except DuckError as error:
        raise DuckError(error.reason) from None
    return typed(rows)


def prepare(
    connection: "DuckDBPyConnection",
    query: str,
    tables: Mapping[str, pl.DataFrame | ArrowStream],
    columns: Columns,
    zone: str,
) -> "tuple[DuckDBPyRelation, Callable[[pl.DataFrame], pl.DataFrame]]":
    """Return the query's result, and what gives its rows the names and types of `columns`."""
    _add_tables(connection, tables)
    found = _result_columns(connection, query, zone)
    values = (f"{column.sql} as r{index}" for index, column in enumerate(found))
    names = (f"c{index}" for index in range(len(found)))

    def typed(rows: pl.DataFrame) -> pl.DataFrame:
        pairs = zip(rows, found, columns.items(), strict=True)
        return pl.DataFrame([values.cast(own.type).cast(dtype).alias(name) for values, own, (name, dtype) in pairs])

    return connection.sql(f"select {', '.join(values)} from ({query}\n) as result({', '.join(names)})"), typed


def within(limit: Limit, work: "Callable[[DuckDBPyConnection], Value]", zone: str = "UTC") -> Value:
    """Do the work in a database of its own. What DuckDB cannot spill gets more memory, so a budget fails no run.

    A failure of the disk is an `OSError`.
    """
    for factor in (1, 2, 4, 16, 256):
        try:
            with session(zone, limit._replace(memory=max(limit.memory, _LEAST_MEMORY) * factor)) as connection:
                return work(connection)
        except DuckError as error:
            reason = error.reason
            if "failed to offload" in reason or f"{limit.folder}/duckdb" in reason:
                raise OSError(reason.splitlines()[0]) from None
            if not str(error).startswith("Out of Memory"):
                break
    raise DuckError(reason)


def batches(result: "DuckDBPyRelation", height: int) -> Iterator[pl.DataFrame]:
    """Yield the rows, so many at a time."""
    import duckdb
    import pyarrow as pa

    try:
        with result.to_arrow_reader(height) as reader:
            yield from map(pl.DataFrame, reader)
    except (OSError, pa.ArrowException) as error:  # as which Arrow hands on DuckDB's errors
        raise duckdb.Error(str(error)) from None


# Values and types on their way into DuckDB and out of it

_DAY = 86_400_000_000  # microseconds
_SIGNED = ("tinyint", "smallint", "integer", "bigint")
_SAME: dict[str, pl.DataType] = {
    **dict.fromkeys([*_SIGNED, "utinyint", "usmallint", "uinteger"], INTEGER),
    "double": FLOAT,
    "float": pl.Float32(),
    "boolean": BOOLEAN,
    "varchar": TEXT,
    "blob": pl.Binary(),
    **dict.fromkeys(["time", "time_ns"], pl.Time()),
    "null": EMPTY,
}
_MOMENTS: dict[str, pl.DataType] = {
    **dict.fromkeys(["timestamp", "timestamp_s", "timestamp_ms"], TIMESTAMP),
    "timestamp_ns": pl.Datetime("ns"),
    "date": DATE,
}
_INFINITY = "a table cannot hold the date infinity"
_MONTHS = "an interval of months or years has no fixed length; add it to a date, take a part of it or cast it to text"


def quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_text(text: str) -> str:
    quoted = "'" + text.replace("'", "''") + "'"
    return "(" + quoted.replace("\0", "' || chr(0) || '") + ")" if "\0" in text else quoted


def literal_sql(value: object) -> str:
    """Return a constant as SQL.

    >>> literal_sql([-1, "it's", None])
    "[(-1), 'it''s', null]"
    """
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case str():
            return quote_text(value)
        case int() | Decimal():
            digits = f"{Decimal(value):f}"
            return f"({digits})" if digits.startswith("-") else digits
        case float():
            return f"cast('{value!r}' as double)"
        case datetime():
            return f"cast('{value}' as timestamp{'tz' * bool(value.tzinfo)})"
        case date():
            return f"cast('{value}' as date)"
        case timedelta():
            return _interval(f"({value // timedelta(microseconds=1)})")
    assert isinstance(value, list | tuple)
    return f"[{', '.join(map(literal_sql, value))}]"


def _interval(microseconds: str) -> str:
    """Return the interval with its whole days apart, as DuckDB has the difference of two timestamps."""
    return f"(to_days(cast({microseconds} // {_DAY} as integer)) + to_microseconds({microseconds} % {_DAY}))"


def _imported(value: str, dtype: pl.DataType) -> str:
    """Return SQL that restores what Arrow does not tell DuckDB about a column."""
    if isinstance(dtype, pl.Enum) and len(dtype.categories):
        return f"cast({value} as enum({', '.join(map(quote_text, dtype.categories))}))"
    if dtype == pl.Time:  # few functions take DuckDB's times with nanoseconds
        return f"cast({value} as time)"
    return _interval(f"epoch_us({value})") if isinstance(dtype, pl.Duration) else value


def _exported(name: str, value: str, kind: Any, zone: str) -> ResultColumn:
    """Return how a value of DuckDB's type `kind` becomes a column. Text stands in for a type that tables lack."""
    if kind.id in _SAME:
        return ResultColumn(name, value, _SAME[kind.id], "JSON" if str(kind) == "JSON" else None)
    if kind.id in _MOMENTS or kind.id == "timestamp with time zone":
        finite = f"if(isinf({value}), error('{_INFINITY}'), {value})"
        return ResultColumn(name, finite, _MOMENTS.get(kind.id, pl.Datetime("us", zone)))
    match kind.id:
        case "timestamptz_ns":  # which `isinf` does not take
            finite = f"if({value} in ('infinity', '-infinity'), error('{_INFINITY}'), {value})"
            return ResultColumn(name, finite, pl.Datetime("ns", zone))
        case "decimal":
            return ResultColumn(name, value, pl.Decimal(*dict(kind.children).values()))
        case "hugeint":
            overflow = f"error('integer overflow: ' || {value} || ' does not fit in 64 bits')"
            whole = f"if({value} is null, null, coalesce(try_cast({value} as bigint), {overflow}))"
            return ResultColumn(name, whole, INTEGER, str(kind))
        case "ubigint":
            return ResultColumn(name, value, pl.UInt64(), str(kind))
        case "uhugeint":
            return ResultColumn(name, f"cast({value} as varchar)", pl.UInt128(), str(kind))
        case "enum":
            return ResultColumn(name, f"cast({value} as varchar)", pl.Enum(kind.children[0][1]))
        case "interval":
            length = f"if(year({value}) <> 0 or month({value}) <> 0, error('{_MONTHS}'), epoch_us({value}))"
            return ResultColumn(name, length, pl.Duration("us"), str(kind))
        case "list" | "array":
            item = _exported(name, "item", kind.children[0][1], zone)
            items = value if item.sql == "item" else f"list_transform({value}, lambda item: {item.sql})"
            return ResultColumn(
                name, items, pl.List(item.type), str(kind) if item.real_type or kind.id == "array" else None
            )
        case "map":
            entry = _record(name, "item", kind, zone)
            entries = f"list_transform(map_entries({value}), lambda item: {entry.sql})"
            return ResultColumn(name, entries, pl.List(entry.type), str(kind))
        case "struct" | "tuple" if kind.children:
            return _record(name, value, kind, zone)
    return ResultColumn(name, f"cast({value} as varchar)", TEXT, str(kind))


def _record(name: str, value: str, kind: Any, zone: str) -> ResultColumn:
    fields = [
        _exported(field or f"v{number}", f"struct_extract_at({value}, {number})", child, zone)
        for number, (field, child) in enumerate(kind.children, 1)
    ]
    packed = ", ".join(f"{quote_name(field.name)} := {field.sql}" for field in fields)
    dtype = pl.Struct({field.name: field.type for field in fields})
    is_exact = kind.id == "struct" and all(field.real_type is None for field in fields)
    return ResultColumn(
        name, f"if({value} is null, null, struct_pack({packed}))", dtype, None if is_exact else str(kind)
    )


# Its functions: which there are, of what kind, and which a pipeline may not call

# These tell of the database, its settings or the machine, act on them, or take SQL as text.
_REFUSED = re.compile(
    r"getenv|getvariable|current_(?!date$|local|time).*|currval|nextval|setval|setseed|sleep_ms|write_log|stats|version"
    r"|txid_current|in_search_path|vector_type|index_key|get_block_size|user|session_user|json_(de)?serialize_.*"
    r"|pg_(?!typeof$|size_pretty$).*|has_.*_privilege|inet_.*|.*_description|__internal.*"
)
TABLE_FUNCTIONS = ("generate_series", "range", "unnest", "repeat", "repeat_row", "json_each", "json_tree")
NEED_A_QUERY = (
    "unnest", "unlist", "generate_subscripts", "regexp_split_to_table", "grouping", "grouping_id", "columns", "unpack",
    "alias",
)  # fmt: skip
BY_ORDER = (
    "min", "max", "greatest", "least", "median", "quantile", "quantile_disc", "quantile_cont", "arg_min", "arg_max",
    "argmin", "argmax", "min_by", "max_by", "arg_min_null", "arg_max_null", "arg_min_nulls_last", "arg_max_nulls_last",
)  # fmt: skip
PICK_A_VALUE = (
    "first", "last", "any_value", "arbitrary", "mode", "lag", "lead", "first_value", "last_value", "nth_value",
    "nullif",
)  # fmt: skip
RANDOM = ("random", "uuid", "uuidv4", "uuidv7", "gen_random_uuid")
CLOCKS = (
    "now", "today", "ago", "current_date", "current_time", "current_timestamp", "current_localtime", "localtime",
    "current_localtimestamp", "localtimestamp", "get_current_time", "get_current_timestamp", "transaction_timestamp",
)  # fmt: skip
_SYNTAX = ("try", *NEED_A_QUERY)  # written like calls, but not in the catalogue


@dataclass
class Function:
    is_aggregate: bool = False
    is_window: bool = False
    gives_text: bool = False  # in some form of it
    arities: set[int | None] = field(default_factory=set)  # None for any number of arguments
    text_places: set[tuple[bool, ...]] = field(default_factory=set)  # for each form, which parameters can be text

    def takes_text(self, index: int, quoted: Collection[int]) -> bool:
        """Return whether an argument can be text, in a call whose arguments at `quoted` are text in quotes."""
        forms = [form for form in self.text_places if all(form[min(place, len(form) - 1)] for place in quoted)]
        return not self.text_places or any(form[min(index, len(form) - 1)] for form in forms or self.text_places)


def is_refused(name: str) -> bool:
    return bool(_REFUSED.fullmatch(name.lower()))


def is_volatile(name: str, arguments: int) -> bool:
    """Return whether the function may give another result for the same arguments."""
    return name in RANDOM or name in CLOCKS or (name, arguments) == ("age", 1)


def _can_be_text(type_name: str | None) -> bool:
    """Return whether a type in the catalogue can be text. A macro has no types, and a single letter stands for any."""
    return not type_name or len(type_name) == 1 or type_name in ("VARCHAR", "ANY", "JSON")


@cache
def functions() -> Mapping[str, Function]:
    """Return the functions that give values, by their names in lower case."""
    with session() as connection:
        rows = connection.sql(
            "select lower(function_name), function_type, parameter_types, varargs, return_type, macro_definition "
            "from duckdb_functions() where internal and function_type in ('scalar', 'aggregate', 'window', 'macro')"
        ).fetchall()
    found = {name: Function(gives_text=True, arities={None}) for name in _SYNTAX}
    aggregates = {name for name, kind, *_ in rows if kind == "aggregate"}
    for name, kind, parameters, varargs, result, definition in rows:
        function = found.setdefault(name, Function())
        function.arities |= {None} if varargs else set(range(len(parameters) + 1)) if kind == "window" else set()
        function.arities.add(len(parameters))
        if types := [*parameters, *filter(None, [varargs])]:
            function.text_places.add(tuple(map(_can_be_text, types)))
        function.gives_text |= _can_be_text(result)
        function.is_window |= kind == "window"
        function.is_aggregate |= kind == "aggregate"
        if definition and not is_refused(name):
            function.is_aggregate |= not aggregates.isdisjoint(re.findall(r'(\w+)"?\(', definition))
    for name, function in found.items():  # a macro may call another
        function.is_aggregate |= name in ("geometric_mean", "wavg", "json_group_structure")
    return found
