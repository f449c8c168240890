"""Rows that are fetched or sent in bulk equal those that the driver handles one by one."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from pipecfg import StepError
from pipecfg.databases import mysql_packets, mysql_reader, postgres_types
from pipecfg.databases.database import driver_errors, transaction
from pipecfg.databases.postgres import Postgres
from pipecfg.databases.read import fetch, read_database
from pipecfg.errors import DataError
from pipecfg.protocols import Sql


def fetched(db, query):
    return read_database(db.url, db.project.folder, None, query).collect()


def assert_same(rows, expected):
    assert_frame_equal(rows, expected, check_exact=True)
    assert (
        rows.select(pl.col(pl.Float64)).write_csv() == expected.select(pl.col(pl.Float64)).write_csv()
    )  # which tells -0.0 from 0.0


def by_copy_and_by_cursor(db, query, monkeypatch):
    copied = fetched(db, query)
    with monkeypatch.context() as patch:
        patch.setattr(Postgres, "bulk_types", lambda *_: None)
        return copied, fetched(db, query)


POSTGRES_COLUMNS = [
    ("int8", [str(-(2**63)), str(2**63 - 1)]),
    ("float8", ["-0", "NaN", "-Infinity", "5e-324", "1.7976931348623157e308", "0.30000000000000004"]),
    ("real", ["0.1", "3.4e38"]),
    ("numeric", ["1", "-2.50", "0.001"]),
    ("numeric", ["1", "2.5", "NaN", "Infinity"]),
    ("numeric", ["9" * 38, "0.5"]),
    ("numeric", ["0." + "1" * 40, "1"]),
    ("numeric(6,2)", ["1.5", "NaN"]),
    ("text", ["", " a ", '"', "\\.", "a,\r\nb", "\r", "\ufeffé", "NULL", "\\N", "#"]),
    ("char(3)", ["a"]),
    ("bytea", ["", "\\x00ff"]),
    ("bool", ["t", "f"]),
    ("date", ["0001-01-01", "9999-12-31"]),
    ("date", ["2024-01-02", "infinity", "0001-12-31 BC"]),
    ("time", ["01:02:03.5", "24:00"]),
    ("timestamptz", ["1800-01-01 00:00+00", "2024-01-01 00:00:00.000001+05:30"]),
    ("timestamp", ["2024-01-01 00:00:00.5", "10000-01-01"]),
    ("interval", ["-36 hours", "1 month"]),
    ("money", ["-1234.5"]),
    ("int[]", ["{}", "{1,NULL}"]),
    ("text[]", ['{"a,b",""}']),
    ("jsonb", ['{"a": 1.10}', "null"]),
    ("mood", ["sad"]),
    ("mood[]", ["{sad}"]),
    ("pair", ["(,)"]),
]


@pytest.mark.parametrize("batch_bytes", [1 << 20, pytest.param(1, marks=pytest.mark.slow)])
def test_copy_gives_what_a_cursor_gives(postgres, monkeypatch, batch_bytes):
    monkeypatch.setattr(postgres_types, "_BATCH_BYTES", batch_bytes)
    postgres.sql("create type mood as enum ('sad')", "create type pair as (a int, b int)")
    postgres.url += "?options=-ctimezone%3DEurope/Amsterdam"
    columns = [f"unnest(array[null, $${'$$, $$'.join(texts)}$$])::{kind}" for kind, texts in POSTGRES_COLUMNS]
    assert_same(*by_copy_and_by_cursor(postgres, Sql((f"select {', '.join(columns)}",)), monkeypatch))


@pytest.mark.parametrize("has_standard_strings", ["on", "off"])
def test_a_value_has_the_type_of_a_parameter(postgres, monkeypatch, has_standard_strings):
    postgres.url += f"?options=-cstandard_conforming_strings%3D{has_standard_strings}"
    values = [-32768, 2**40, 10**30, 1.5, -0.0, float("inf"), Decimal("1.50"), True, "\\'); %s --", b"\\\0", time(1)]
    values += [date(2024, 1, 2), datetime(2024, 1, 2), datetime(2024, 1, 2, tzinfo=UTC), timedelta(-1, 5)]
    values += [[1, None], [0.1], ["a", "'\\"], [date(2024, 1, 2)], []]
    query = Sql(("select '%', ", *[", "] * (len(values) - 1), ""), tuple(values))
    assert_same(*by_copy_and_by_cursor(postgres, query, monkeypatch))
    pieces = "select n / ", ", n + ", " from generate_series(3, 1, -1) as n group by n, ", " order by ", ", n desc"
    rows = fetched(postgres, Sql(pieces, (3.0, "1", "a", 1)))
    assert rows.rows() == [(1.0, 4), (2 / 3, 3), (1 / 3, 2)]


@pytest.mark.parametrize(
    "query",
    ["select 1 -- one", "select 1; -- ;", "/* ; */ values (1);;", "with t as (select 1) table t", "(select 1) limit 1"],
)
def test_any_select_can_be_copied(postgres, query):
    assert postgres.query(query).rows() == [(1,)]


@pytest.mark.parametrize("end", [";", "; -- one", ";\n/* one */"])
def test_a_column_named_case_does_not_hide_the_end_of_a_query(postgres, end):
    assert postgres.query(f"select 1 as case{end}").rows() == [(1,)]


def test_a_secret_stays_out_of_the_statement_that_the_server_shows(postgres, monkeypatch):
    monkeypatch.setenv("WORD", "open'sesame")
    shown = "select current_query() as statement, "
    assert "plain" in postgres.query(shown + "${'plain'}")["statement"].item()
    for value in ("${secret('WORD')}", "'%${secret(\"WORD\") | upper}%'", "'a' in ${[secret('WORD')]}"):
        assert "sesame" not in postgres.query(shown + value)["statement"].item().lower()
    postgres.sql("create view t as select current_query() as statement, 'a'::text as word")
    steps = [{"read": {"database": "${db}", "table": "t"}}, {"filter": "word < ${secret('WORD')}"}]
    assert "sesame" not in postgres.run(steps)["statement"].item()


def test_a_query_is_run_once_and_without_workers(postgres):
    count = "set_config('my.runs', concat(current_setting('my.runs', true), 'x'), true)"
    assert postgres.query(f"select {count}, current_setting('max_parallel_workers_per_gather')").rows() == [("x", "0")]


def test_a_query_that_fails_late_gives_no_rows(postgres):
    with pytest.raises(StepError, match="division by zero"):
        postgres.query("select 1 / (5000 - n) from generate_series(1, 5000) as n")


MYSQL_COLUMNS = [
    ("bigint", [-(2**63), 2**63 - 1]),
    ("bigint unsigned", [1, 2**64 - 1]),
    ("int(5) zerofill", [42]),
    ("boolean", [0, 1]),
    ("boolean", [0, 2]),
    ("year", [0, 2024]),
    ("double", ["5e-324", "1.7976931348623157e308", "0.30000000000000004", "-1e15"]),
    ("float", ["0.7", "16777216", "3.4e38"]),
    ("decimal(6,2) zerofill", ["1.5", "9999.99"]),
    ("decimal(38,38)", ["-0." + "9" * 38]),
    ("decimal(65,0)", [1, 2**128 + 1]),
    ("longtext", ["''", "'é😀'", "'NULL'", *(f"repeat('a', {size})" for size in (250, 251, 252, 65535, 65536))]),
    ("varchar(9) character set latin1", ["'é'"]),
    ("blob", ["''", "x'fbfeff00'"]),
    ("bit(9)", [256]),
    ("set('a','b')", ["'a,b'", "''"]),
    ("json", ["'[1.10]'"]),
    ("date", ["'0001-01-01'", "'9999-12-31'"]),
    ("date", ["'2024-01-02'", "'0000-01-01'"]),
    ("date", ["'2024-01-02'", "'2024-00-00'", "'0000-00-00'"]),
    ("datetime(6)", ["'0001-01-01'", "'9999-12-31 23:59:59.999999'"]),
    ("datetime(2)", ["'2024-01-02 03:04:05.6'", "'0000-01-01'"]),
    ("timestamp(3) null", ["'2024-01-02 03:04:05.6'"]),
    ("timestamp null", ["'2024-01-02 03:04:05'", 0]),
    ("time(1)", ["'-838:59:59.5'"]),
    ("int", []),
]


@pytest.fixture
def in_bulk(monkeypatch):
    monkeypatch.setattr(mysql_reader, "_FIRST_ROWS", 1)
    monkeypatch.setattr(mysql_packets, "_BATCH_BYTES", 1000)


@pytest.mark.parametrize("batch_bytes", [1 << 20, pytest.param(1, marks=pytest.mark.slow)])
def test_packets_give_what_the_driver_gives(mysql, monkeypatch, batch_bytes):
    columns = ", ".join(f"c{place} {kind}" for place, (kind, _) in enumerate(MYSQL_COLUMNS))
    values = ([*map(str, values), *["null"] * 9] for _, values in MYSQL_COLUMNS)
    rows = "), (".join(map(", ".join, zip(*values, strict=False)))
    mysql.sql(f"create table t ({columns})", "insert into t values ()", f"insert into t values ({rows})")
    expected = mysql.read()
    monkeypatch.setattr(mysql_reader, "_FIRST_ROWS", 1)
    monkeypatch.setattr(mysql_packets, "_BATCH_BYTES", batch_bytes)
    assert_same(mysql.read(), expected)


def test_a_null_has_no_type_however_many_rows_there_are(mysql, in_bulk):
    rows = mysql.query("select null as a, cast(null as date) as b, cast(null as float) as c from seq_1_to_3")
    assert rows.dtypes == [pl.Null, pl.Date, pl.Float64]
    assert rows.rows() == [(None, None, None)] * 3


def test_the_connection_goes_on_after_an_error_among_the_rows(mysql, in_bulk):
    numbers = Sql(("select seq from seq_1_to_3000",))
    with transaction(mysql.url, mysql.project.folder, writes=False) as database:
        with pytest.raises(DataError, match="out of range"), driver_errors(mysql.url):
            fetch(database, "", Sql(("select 2000 - seq from seq_1_to_3000",)))
        for _ in range(2):
            assert fetch(database, "", numbers).collect()["seq"].to_list() == list(range(1, 3001))


def test_a_row_may_take_several_packets(mysql, in_bulk):
    long = "repeat('a', if(seq = 3, 9e6, 1))"
    rows = mysql.query(f"select {long} as a, {long} as b from seq_1_to_5")
    assert rows["a"].str.len_bytes().to_list() == rows["b"].str.len_bytes().to_list() == [1, 1, 9_000_000, 1, 1]


def test_a_lost_connection_is_an_error(mysql, in_bulk):
    numbers = Sql(("select repeat('a', 100) from seq_1_to_10000000",))
    reading = transaction(mysql.url, mysql.project.folder, writes=False)
    with pytest.raises(DataError, match=r"Lost connection|killed"), reading as database:
        own = database.execute("select connection_id()").scalar()
        batches = database.bulk_select(numbers, [kind for _, kind in database.bulk_types(numbers)])
        next(batches), next(batches)
        mysql.sql(f"kill {own}")
        for _ in batches:
            pass


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mysql", "postgres"])
def test_a_timeout_stops_a_query_between_its_rows(request, in_bulk, kind):
    query = {
        "mysql": "select repeat('a', 100), sleep(if(seq = 5000, 600, 0)) from seq_1_to_5000",
        "postgres": "select pg_sleep(n / 5000 * 600)::text from generate_series(1, 5000) as n",
    }
    with pytest.raises(StepError, match="timed out"):
        request.getfixturevalue(kind).run([{"read": {"database": "${db}", "query": query[kind]}, "timeout": 1}])


def test_copy_writes_any_text_as_it_is(postgres):
    texts = [None, "", "\\N", "\\.", "a\tb", "a\r\nb\r", "\\", '"', "\\x00", "\b\f\v", "\ufeffé", " a "]
    postgres.write({"v": texts})
    assert postgres.sql("table t") == [(text,) for text in texts]
    rows = {"list": [texts], "bytes": [b"\\\t\n\0"], "kind": pl.Series(["a\t\\"], dtype=pl.Categorical), "none": [None]}
    postgres.write(rows, "u")
    assert postgres.sql("table u") == [(texts, b"\\\t\n\0", "a\t\\", None)]
