"""DuckDB's functions: which there are, of what kind, and which of them a pipeline may not call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from pipecfg.engines.duckdb.database import session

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
    "min", "max", "greatest", "least", "median", "quantile", "quantile_disc", "arg_min", "arg_max", "argmin", "argmax",
    "min_by", "max_by", "arg_min_null", "arg_max_null", "arg_min_nulls_last", "arg_max_nulls_last",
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
    takes_text: bool = False
    arities: set[int | None] = field(default_factory=set)  # None for any number of arguments


def is_refused(name: str) -> bool:
    return bool(_REFUSED.fullmatch(name.lower()))


def is_volatile(name: str, arguments: int) -> bool:
    """Return whether the function may give another result for the same arguments."""
    return name in RANDOM or name in CLOCKS or (name, arguments) == ("age", 1)


@cache
def functions() -> Mapping[str, Function]:
    """Return the functions that give values, by their names in lower case."""
    with session() as connection:
        rows = connection.sql(
            "select lower(function_name), function_type, parameter_types, varargs, macro_definition "
            "from duckdb_functions() where internal and function_type in ('scalar', 'aggregate', 'window', 'macro')"
        ).fetchall()
    found = {name: Function(arities={None}) for name in _SYNTAX}
    aggregates = {name for name, kind, *_ in rows if kind == "aggregate"}
    for name, kind, parameters, varargs, definition in rows:
        function = found.setdefault(name, Function())
        function.arities |= {None} if varargs else set(range(len(parameters) + 1)) if kind == "window" else set()
        function.arities.add(len(parameters))
        function.takes_text |= bool({"VARCHAR", "ANY", "T", None} & {*parameters[:1], varargs or ""})
        function.is_window |= kind == "window"
        function.is_aggregate |= kind == "aggregate"
        if definition and not is_refused(name):
            function.is_aggregate |= not aggregates.isdisjoint(re.findall(r'(\w+)"?\(', definition))
    for name, function in found.items():  # a macro may call another
        function.is_aggregate |= name in ("geometric_mean", "wavg", "json_group_structure")
    return found
