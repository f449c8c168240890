"""Every function in DuckDB's catalogue that takes plain types gives DuckDB's answer, or is refused on purpose."""

import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import duckdb
import polars as pl
import pytest

from pipecfg.engines.duckdb import database
from pipecfg.errors import UsageError
from pipecfg.protocols import Sql
from pipecfg.sql.bind import bind, bind_aggregate
from tests.sql.engines import computed

ROWS = pl.DataFrame(
    {
        "i": [2, 1, 2, None],
        "f": [0.5, 0.25, 0.75, None],
        "m": [Decimal("1.25"), Decimal("2.50"), Decimal("0.10"), None],
        "b": [True, False, True, None],
        "s": ["10", "11", "01", None],
        "j": ['{"a": 1}', "[1]", "2", None],
        "x": [b"ab", b"c", b"d", None],
        "d": [date(2024, 2, 29), date(2023, 1, 1), date(2024, 12, 31), None],
        "ts": [datetime(2024, 2, 29, 10, 30), datetime(2023, 1, 1), datetime(2024, 12, 31, 23, 59, 59), None],
        "t": [time(10, 30), time(0, 0), time(23, 59, 57), None],
        "span": [timedelta(hours=2), timedelta(minutes=5), timedelta(seconds=3), None],
        "l": [[1, 2], [3, 1], [1, 1], None],
        "fl": [[0.5, 2.0], [2.0, 1.0], [1.0, 1.0], None],
        "sl": [["a", "b"], ["c", "d"], ["e", "f"], None],
    }
).with_columns(tz=pl.col("ts").dt.replace_time_zone("UTC"))
# The ways to pass each type. The first that DuckDB accepts is compared.
ARGUMENTS = {
    "BIGINT": ["i", "2"],
    "INTEGER": ["i::integer", "2"],
    "DOUBLE": ["f", "0.5e0"],
    "DECIMAL": ["m"],
    "BOOLEAN": ["b", "true"],
    "VARCHAR": [
        "s",
        "'%Y'",
        "'day'",
        "'UTC'",
        "j",
        "'$'",
        "'g'",
        "'sum'",
        "'desc'",
        "'nulls last'",
        "'MTA='",
        "'1 KB'",
    ],
    "JSON": ["j"],
    "BLOB": ["x"],
    "DATE": ["d"],
    "TIMESTAMP": ["ts"],
    "TIMESTAMP WITH TIME ZONE": ["tz"],
    "TIME": ["t"],
    "INTERVAL": ["span"],
    "DOUBLE[]": ["fl"],
    "VARCHAR[]": ["sl"],
    **{name: ["i", "s", "l", "2"] for name in ("ANY", "T", None)},
    **{name: ["l"] for name in ("BIGINT[]", "ANY[]", "T[]")},
}
REFUSED = re.compile(
    "current_(?!date|local).*|getvariable|(next|curr|set)val|setseed|sleep_ms|write_log|stats|version|txid_current|user"
    "|session_user|in_search_path|vector_type|index_key|get_block_size|json_(de)?serialize_.*|pg_.*|has_.*|inet_.*"
    "|.*_description|__internal.*"
)


@pytest.fixture(scope="module")
def duck():
    settings = {"threads": 1, "enable_external_access": False, "autoload_known_extensions": False}
    with duckdb.connect(config=settings) as connection:
        connection.execute("set timezone = 'UTC'")
        connection.from_arrow(ROWS.to_arrow()).create("input")
        yield connection


def overloads(duck):
    """Each function's name and parameters, where all of them are plain."""
    found = duck.sql(
        "select distinct function_name, list_concat(parameter_types, if(varargs is null, [], [varargs])) "
        "from duckdb_functions() where function_type in ('scalar', 'aggregate', 'macro') order by all"
    )
    return [(name, kinds) for name, kinds in found.fetchall() if name.isidentifier() and set(kinds) <= ARGUMENTS.keys()]


def first_accepted(duck, name, kinds):
    """Return a call that DuckDB computes, with its values. It tries the usual arguments, then one other at a time."""
    usual = [ARGUMENTS[kind][0] for kind in kinds]
    others = ([*usual[:at], other, *usual[at + 1 :]] for at, kind in enumerate(kinds) for other in ARGUMENTS[kind][1:])
    for arguments in (usual, *others):
        text = f"{name}({', '.join(arguments)})"
        try:
            return text, duck.sql(f"select {text} from input").fetchall()
        except duckdb.Error:
            continue
    return None, None


def plain(value):
    """The value, in a form that does not depend on which library has made it."""
    if isinstance(value, dict):
        is_unnamed = list(value) == ["key", "value"] or "v1" in value
        return plain(list(value.values() if is_unnamed else value.items()))
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return f"{float(value) + 0:.10g}"
    return value


@pytest.mark.slow
def test_every_function_gives_duckdbs_answer(duck):
    compared, wrong = set(), []
    for name, kinds in overloads(duck):
        if database.is_refused(name) or name in database.NEED_A_QUERY:
            continue
        text, expected = first_accepted(duck, name, kinds)
        if text is None:
            continue
        try:
            if database.functions()[name.lower()].is_aggregate:
                ours = computed("polars", ROWS, {"x": bind_aggregate(Sql((text,)), ROWS.schema, [], {})}, [])["x"]
            else:
                ours = computed("polars", ROWS, {"x": bind(Sql((text,)), ROWS.schema)})["x"]
        except (UsageError, pl.exceptions.PolarsError) as error:
            if not re.search("interval of months|needs a condition", str(error)):  # documented differences
                wrong.append((text, str(error)))
            continue
        compared.add(name)
        if ours.dtype == pl.String:
            expected = duck.sql(f"select {text}::text from input").fetchall()
        if name == "list_distinct":  # which has no defined order
            ours, expected = ours.list.sort(), duck.sql(f"select list_sort({text}) from input").fetchall()
        is_fixed = not database.is_volatile(name, len(kinds))
        if is_fixed and plain(ours.to_list()) != plain([value for (value,) in expected]):
            wrong.append((text, ours.to_list(), expected))
    assert not wrong, "\n".join(map(str, wrong))
    assert len(compared) > 500


def test_only_a_few_functions_are_refused(duck):
    refused = [name for name in database.functions() if database.is_refused(name)]
    assert [name for name in refused if not REFUSED.fullmatch(name)] == []
    for name in [*refused, "getenv"]:
        with pytest.raises(UsageError, match="reaches no file, setting or variable"):
            bind(Sql((f"{name}(s)",)), ROWS.schema)
