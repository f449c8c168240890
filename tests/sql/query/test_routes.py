"""A query gives the same answer whether pipecfg plans it or DuckDB takes all of it, or else DuckDB's route refuses."""

import re
from contextlib import nullcontext
from datetime import datetime
from decimal import Decimal

import polars as pl
import pytest

from pipecfg import ConfigError, StepError
from pipecfg.column import type_name
from pipecfg.engines.duckdb.database import DuckError
from pipecfg.errors import UsageError
from pipecfg.expressions.tree import UnknownSyntax
from pipecfg.protocols import Sql
from pipecfg.sql.parse import for_duckdb
from pipecfg.sql.query import statement
from pipecfg.sql.query.fallback import plan_query
from pipecfg.sql.query.syntax import parse_as_duckdb
from pipecfg.tables.actions import engine_named
from pipecfg.tables.plan import InMemory
from tests.sql.query.test_queries import SMALL, config, queries, saved, shop
from tests.sql.test_against_duckdb import AGGREGATES, ROWS, WINDOWS, alike

SALES = """
    id,k,code,zip,amount,fee,euros,price,day
    1,a,007,010,"$1,200.50",12%,"1.200,00 €",2.4,2024-01-31
    2,a,010,007,$90.00,0.5%,"950,00 €",2.40,2024-02-29
    3,a,07,020,($45.00),100%,"1.000,00 €",1.5,2023-12-01
    4,b,9,010,$90,9%,"3,00 €",3.5,2024-01-31
    5,b,,,,,,,
    6,c,007,100,$7.00,12.0%,"7,00 €",0.5,2024-03-31
"""
CODES = "n,code,zip,word\n7,007,007,007\n10,10,010,x\n2,02,9,10\n"
BANDS = pl.DataFrame(
    {
        "id": range(1, 7),
        "band": pl.Series(["low", "high", "mid", "low", None, "high"], dtype=pl.Enum(["low", "mid", "high"])),
        "size": pl.Series(["S", "L", "M", "M", "S", None], dtype=pl.Enum(["S", "M", "L"])),
    }
)
NANOS = [1500, 1400, -1500, 1_711_846_800_000_000_001, None, 2000]
TYPED = pl.DataFrame(
    {
        "id": range(1, 7),
        "rome": pl.Series([datetime(2024, 3, 30, hour, 30) for hour in (23, 0, 12, 22, 1)] + [None]),
        "nanos": pl.Series(NANOS, dtype=pl.Datetime("ns")),
        "zoned": pl.Series(NANOS, dtype=pl.Datetime("ns", "Europe/Rome")),
        "wait": pl.Series([1500, 1400, -1500, 1, None, 2000], dtype=pl.Duration("ns")),
        "round_wait": pl.Series([1000, 86_401 * 10**9, -5000, 0, None, 2000], dtype=pl.Duration("ns")),
        "clock": pl.Series([1500, 1400, 0, 1, None, 2000]).cast(pl.Time),
        "m": pl.Series(
            [Decimal(m) for m in ("-1.25", "-0.10", "0.33", "-0.55", "2.50", "-0.15")], dtype=pl.Decimal(10, 2)
        ),
    }
).with_columns(pl.col("rome").dt.replace_time_zone("UTC").dt.convert_time_zone("Europe/Rome"))


@pytest.fixture
def answers(project, monkeypatch):
    """The planner's answer and DuckDB's, each as columns and rows or as the message of a refusal."""

    def answer(query, stored, then):
        found = []

        def keep(input: pl.DataFrame):
            found.append(input)

        try:
            project.result(f"{config(query, stored)}{then}  - keep\n", keep)
        except (ConfigError, StepError) as error:
            return str(error)
        rows = [
            repr([round(cell, 8) + 0 if isinstance(cell, float) else cell for cell in row])
            for row in exact(found[0]).rows()
        ]
        types = [(name, kind(dtype)) for name, dtype in found[0].schema.items()]
        return types, rows if "-- ordered" in query or then else sorted(rows)

    def leave_to_duckdb(sql):
        raise UnknownSyntax("left to DuckDB")

    def both(query, stored, then=""):
        planned = answer(query, stored, then)
        with monkeypatch.context() as patch:
            patch.setattr(statement, "parse_query", leave_to_duckdb)
            patch.setattr(statement, "_remembered", statement.Statement)
            return planned, answer(query, stored, then)

    return both


def exact(frame):
    """Python's times have no nanoseconds."""
    return frame.with_columns(
        pl.selectors.datetime().dt.epoch("ns"),
        pl.selectors.duration().dt.total_nanoseconds(),
        pl.col(pl.Time).to_physical(),
    )


def kind(dtype):
    name = re.sub(r"decimal\(\d+,", "decimal(", type_name(dtype))
    return name, getattr(dtype, "time_zone", None), isinstance(dtype, pl.Enum) and dtype.categories.to_list()


@pytest.fixture
def edges(project):
    project.write("sales.csv", SALES)
    project.write("codes.csv", CODES)
    return {"sales": "read: sales.csv", "codes": "read: codes.csv"} | saved(project, {"typed": TYPED, "bands": BANDS})


def used_by(query, stored):
    return {name: step for name, step in stored.items() if name in query}


@pytest.mark.parametrize("query", queries("answers.sql"))
def test_plain_queries(query, answers, project):
    planned, whole = answers(query, saved(project, SMALL))
    assert whole == planned and not isinstance(planned, str)


@pytest.mark.slow
@pytest.mark.parametrize("query", queries("tpch.sql"))
def test_tpch_shapes(query, answers, project):
    planned, whole = answers(query, used_by(query, saved(project, shop())))
    assert whole == planned and not isinstance(planned, str)


@pytest.mark.parametrize("query", queries("edges.sql"))
def test_edge_queries(query, answers, edges):
    then = re.search("-- then (.*)", query)
    planned, whole = answers(query, used_by(query, edges), f"  - {then[1]}\n" if then else "")
    if refusal := re.search("-- (both refuse|refused): (.*)", query):
        assert isinstance(whole, str) and refusal[2] in whole, planned
        assert isinstance(planned, str) == (refusal[1] == "both refuse")
    else:
        assert whole == planned and not isinstance(planned, str)


def test_a_decimal_from_the_config_stays_one():
    query, tables = Sql(("select id * ", " as x from t"), (Decimal("0.10"),)), {"t": InMemory(TYPED)}
    planned = statement.Statement(query).plan(tables, lenient=False).plan
    whole = plan_query(parse_as_duckdb(for_duckdb(query)), tables)
    assert [plan.columns["x"].scale for plan in (planned, whole)] == [2, 2]


# A whole query has DuckDB's widths of integers, and no dots in plain names.
REFUSED = {
    **dict.fromkeys(["small * small", "tiny - 200", "sum(big * 2) filter (where big between -9 and 9)"], "Overflow"),
    **dict.fromkeys(["round(f, j)", "lpad(s, j, '0')", "rpad(s, j, 'xy')", "d + j", "chr(abs(j) + 65)"], "type casts"),
    "item.sku": "not found",
}
# It also has DuckDB's order among ties, so these get a key that leaves none.
TIES = {
    "row_number() over (partition by b order by j desc)": "j desc",
    "lag(i) over (partition by b order by j)": "by j",
    "count(*) filter (where b) over (order by k rows 1 preceding exclude current row)": "by k",
    "lag(s, abs(j) ignore nulls) over (order by k)": "by k",
    "arg_max(s, id % 97) over (order by k rows between 70 preceding and 1 preceding)": "by k",
}


@pytest.mark.slow
@pytest.mark.parametrize("text", [case.id for case in ROWS + WINDOWS + AGGREGATES])
def test_expressions(text, table):
    is_aggregate = any(text == case.id for case in AGGREGATES)
    value = text.replace(TIES[text], f"{TIES[text]}, id") if text in TIES else text
    query = Sql(
        (f"select {value} as x from input {'group by j, c order by min(id)' if is_aggregate else 'order by id'}",)
    )
    tables = {"input": InMemory(table)}

    def values(plan):
        return engine_named("polars").compute([(plan, None)])[0].frame["x"]

    planned = values(statement.Statement(query).plan(tables, lenient=False).plan)
    with pytest.raises((UsageError, DuckError), match=REFUSED[text]) if text in REFUSED else nullcontext():
        whole = values(plan_query(parse_as_duckdb(for_duckdb(query)), tables))
    if text in REFUSED:
        return
    assert kind(whole.dtype) == kind(planned.dtype)
    assert [pair for pair in zip(whole.to_list(), planned.to_list(), strict=True) if not alike(*pair)] == []


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("select max(wait) as a, min(wait) as b, count(distinct wait) as n from typed where id < 3", [1500, 1400, 2]),
        (
            "select lag(wait) over (order by id) as a, coalesce(wait, interval 1 day) as b from typed limit 1 offset 1",
            [1500, 1400],
        ),
        ("select count(*) as n from typed a join typed b using (wait)", [5]),
        ("select count(*) as n from typed where wait > interval 1 microsecond and wait < interval 1 day", [3]),
        ("select count(*) as n from typed a join typed b on a.wait < b.wait and a.clock < b.clock", [10]),
    ],
)
def test_only_the_planner_has_nanoseconds_in_intervals(query, expected, answers, edges):
    (_, rows), whole = answers(query, used_by(query, edges))
    assert rows == [repr(expected)] and "would lose the nanoseconds" in whole


def test_an_earlier_cast_lets_a_whole_query_take_them(project, edges):
    steps = (
        "- read: typed.parquet\n- derive: {wait: 'wait::interval', clock: 'clock::time', nanos: 'nanos::timestamp'}\n"
    )
    query = "select wait, clock, nanos, nanos + wait as later from input, range(1)"
    assert len(project.json(f"{steps}- sql: {query}")) == TYPED.height
