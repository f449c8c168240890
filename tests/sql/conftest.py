"""A table of nulls and edge values, in Polars and in DuckDB."""

import random
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import polars as pl
import pytest

ROWS = 150
INF, NAN = float("inf"), float("nan")
DAYS = [date(2024, 1, 31), date(2024, 2, 29), date(2023, 12, 31), date(2021, 1, 3), date(1969, 7, 20), date(2025, 1, 1)]
MOMENTS = [datetime(2024, 1, 31, 10), datetime(2024, 2, 29, 23, 59, 59, 999000), datetime(1969, 12, 31, 0, 30, 1, 500)]
TEXTS = ["abc", "", " a b ", "AB-12 x", "a,b,,c", "Éßé٣b", "50%", "a.c", "a\nc", "\ta\u00a0", "ΟΔΟΣ İ", "aaa", "日本b"]
NUMERALS = "7|-7|+7| 7 |007|2.5|-2.5|2.0|1.005|.5|5.|1e2|25e-1|1_000|0x1F|x||1,5|nan|-inf|9223372036854775808|yes|F|1|0"
STAMPS = (
    "2024-01-31|2024-1-5|2024/01/31| 2024-01-31 |2024-02-30|31.01.2024|2024-01-31 10:00|2024-01-31 10:00:05|"
    "2024-01-31T10:00:05.25|2024-01-31T23:00:00-02:00|2024-01-31 10:00:00Z|2024-01-31 10:00:00.1234567|20240131|x|"
)
RECORD = pl.Struct({"x": pl.Int32, "inner": pl.Struct({"y": pl.String})})
POOLS = {
    "i": (pl.Int64, [0, 1, -1, 2, 7, -7, 15, -25, 49, 1000]),
    "j": (pl.Int64, [0, 1, 2, 3, -1, -2, -7, 5]),
    "k": (pl.Int64, [0, 1, 2, -1, -3, 9]),
    "big": (pl.Int64, [2**63 - 1, -(2**63), 2**53 + 1, 3]),
    "small": (pl.Int32, [2**31 - 1, -5]),
    "tiny": (pl.UInt8, [0, 255]),
    "f": (pl.Float64, [0.0, 0.1, 0.5, 1.0, 1.005, 2.5, -2.5, 3.5, -0.75, 49.0, 1234.5678]),
    "g": (pl.Float64, [0.0, 0.1, 2.0, -3.0, 7.0]),
    "odd": (pl.Float64, [NAN, INF, -INF, 1e300, 1e20, 1e15, 1e-5, -2.5e-5, 1.5e-7, 1.0]),
    "single": (pl.Float32, [0.1, -2.5]),
    "m": (pl.Decimal(10, 2), [Decimal(text) for text in ("0", "0.1", "1.25", "-1.25", "2.5", "-0.5", "995.35")]),
    "n": (pl.Decimal(6, 3), [Decimal(text) for text in ("0", "0.005", "-2", "1.25")]),
    "b": (pl.Boolean, [True, False]),
    "c": (pl.Boolean, [True, False]),
    "s": (pl.String, TEXTS),
    "t": (pl.String, ["a", "", "b", ",", "a%", "_b_", ".", "aa", "50"]),
    "kind": (pl.Categorical, ["b", "a"]),
    "numeral": (pl.String, NUMERALS.split("|")),
    "stamp": (pl.String, STAMPS.split("|")),
    "d": (pl.Date, DAYS),
    "e": (pl.Date, DAYS),
    "ts": (pl.Datetime("us"), MOMENTS),
    "nanos": (pl.Datetime("ns"), MOMENTS),
    "millis": (pl.Datetime("ms"), MOMENTS),
    "utc": (pl.Datetime("us", "UTC"), [moment.replace(tzinfo=UTC) for moment in MOMENTS]),
    "l": (pl.List(pl.Int64), [[], [1, 2, 3], [3, None, 3, -1], [None]]),
    "words": (pl.List(pl.String), [[], ["abc", "7"], ["b", None, ""]]),
    "rec": (RECORD, [{"x": 1, "inner": {"y": "a"}}, {"x": None, "inner": None}]),
    "Unit Price": (pl.Int64, [2, 3]),
    "item.sku": (pl.String, ["a"]),
}


@pytest.fixture(scope="session")
def table() -> pl.DataFrame:
    chance = random.Random(1)
    columns = [pl.Series("id", range(ROWS))]
    for name, (dtype, pool) in POOLS.items():
        values = ([*pool, None] * ROWS)[:ROWS]
        chance.shuffle(values)
        columns.append(pl.Series(name, values, dtype))
    whole = pl.DataFrame(columns).with_columns(nothing=None)
    return pl.concat([whole.head(40), whole.tail(-40)], rechunk=False)


@pytest.fixture(scope="session")
def oracle(table):
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("set timezone = 'UTC'")
        connection.register("given", table.with_columns(pl.col("kind").cast(pl.String)).to_arrow())
        connection.execute("create table input as select * from given")
        yield connection
