import gc
import tempfile
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest

from pipecfg import ConfigError, PipelineError, StepError
from pipecfg.databases import postgres_types, read
from pipecfg.protocols import Sql


@pytest.fixture
def people(db):
    db.sql(
        "create table t (id integer, name text, born date)",
        "insert into t values (1, 'O''Neil', '1990-01-02'), (2, '50% :x ?', '2001-03-04'), (3, null, null)",
    )
    return db


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(read, "batch_rows", lambda columns: 2)
    monkeypatch.setattr(postgres_types, "_BATCH_BYTES", 1)


def test_values_are_bound(people):
    values = {"name": "O'Neil", "part": "'N", "ids": [1, 3], "empty": [], "day": "2000-01-01", "sql": "x' or '1'='1"}
    expected = {
        "name = ${name}": [1],
        "name = '${name}'": [1],
        "name like '%${part}%'": [1],
        "name = ${sql} or name = '${sql}'": [],
        "id in ${ids}": [1, 3],
        "id not in ( ${ids} )": [2],
        "id in ${empty}": [],
        "id not in (${empty})": [1, 2, 3],
        "born > ${day}": [2],
        "born > date '${day}'": [2],
        "(${name} is null or name = ${name})": [1],
        "name = '50% :x ?'": [2],
        "id /* it's ${name} */ in /* ' */ ${ids}": [1, 3],
        "name = '50% :x ?' and id % 2 < ${1.5} -- it's ${name}\n": [2],
    }
    found = {where: people.query(f"select id from t where {where} order by id", **values) for where in expected}
    assert {where: rows["id"].to_list() for where, rows in found.items()} == expected


@pytest.mark.parametrize("query", ["delete from t", "delete from t returning id", "select 1; drop table t"])
def test_a_read_changes_nothing(people, query):
    with pytest.raises(StepError):
        people.query(query)
    assert people.sql("select count(*) from t") == [(3,)]


def test_an_empty_result_keeps_its_columns_and_repeated_names_differ(people):
    rows = people.query("select id, born, id from t where id > ${9};")
    assert rows.schema == {"id": pl.Int64, "born": pl.Date, "id_2": pl.Int64}


def test_unknown_names(people):
    people.sql("create view orders as select * from t")
    assert people.read("orders").height == 3
    with pytest.raises(ConfigError, match="Did you mean 'orders'"):
        people.read("ordres")
    with pytest.raises(StepError, match="nmae"):
        people.query("select nmae from t")


def test_a_missing_file_is_not_created(sqlite):
    with pytest.raises(PipelineError, match=r"no database file shop\.db"):
        sqlite.read()
    assert not (sqlite.project.folder / "shop.db").exists()


@pytest.mark.parametrize(
    ("declared", "stored", "read"),
    [
        ("integer", "1, 2, 2.5", [1.0, 2.0, 2.5]),
        ("integer", "1, 2.5, 'x'", ["1", "2.5", "x"]),
        ("", "9007199254740993, 1, 0.5", ["9007199254740993", "1", "0.5"]),
        ("", "null, null, 7", [None, None, 7]),
        ("boolean", "1, 0, 1", [True, False, True]),
        ("boolean", "1, 0, 2", [1, 0, 2]),
        ("decimal(5,2)", "1, 0.1, 2.25", [Decimal("1.00"), Decimal("0.10"), Decimal("2.25")]),
        ("decimal(5,2)", "1, 0.1, 2.255", [1.0, 0.1, 2.255]),
        ("date", "'2024-01-02', null, '2024-02-30'", ["2024-01-02", None, "2024-02-30"]),
        ("date", "'2024-01-02', null, '2024-01-02T03:04'", [datetime(2024, 1, 2), None, datetime(2024, 1, 2, 3, 4)]),
        ("datetime", "null, null, '2024-01-02 03:00:00+02:00'", [None, None, datetime(2024, 1, 2, 1, tzinfo=UTC)]),
    ],
)
def test_a_type_is_what_all_values_allow(sqlite, small_batches, declared, stored, read):
    sqlite.sql(f"create table t (v {declared})", f"insert into t values ({stored.replace(', ', '), (')})")
    values = sqlite.read()["v"].to_list()
    assert (values, list(map(type, values))) == (read, list(map(type, read)))


def test_postgres_quotes_comments_and_intervals(postgres):
    query = r"select /* a /* b */ it's */ e'\'', $a$'$a$, ${n}, interval '${n}' day, interval '${n} hours'"
    assert postgres.query(query, n=3).row(0) == ("'", "'", 3, timedelta(days=3), timedelta(hours=3))


def test_sqlite_brackets_and_comments(sqlite):
    sqlite.sql("create table t (n)")
    assert sqlite.query("select 1 as [it's], /* a/*.csv */ ${n}", n=3).row(0) == (1, 3)


def test_postgres_types(postgres, small_batches):
    expected = {
        "0.1::real": 0.1,
        "'{\"a\": 1.10}'::jsonb": '{"a": 1.10}',
        "'10.0.0.1'::inet": "10.0.0.1",
        "array[1, 2]": [1, 2],
        "interval '36 hours'": timedelta(hours=36),
        "interval '1 month'": "1 mon",
        "date '2024-01-02'": date(2024, 1, 2),
        "10::numeric ^ 40 + 1": "1" + "0" * 39 + "1." + "0" * 16,
    }
    assert postgres.query(f"select {', '.join(expected)}").row(0) == tuple(expected.values())
    late = postgres.query("select * from (values (1), (2.5), (0.12345678901234567890123)) as v")
    assert late.to_series().to_list() == [1, Decimal("2.5"), Decimal("0.12345678901234567890123")]


def test_the_spool_outlives_changes_and_goes_with_its_source(people, small_batches, tmp_path, monkeypatch):
    (spools := tmp_path / "spools").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spools))
    source = read.read_database(people.url, people.project.folder, None, Sql(("select id from t",)))
    people.sql("drop table t")
    assert source.scan().collect()["id"].to_list() == [1, 2, 3]
    assert [spool.stat().st_mode & 0o777 for spool in spools.iterdir()] == [0o700]
    del source
    gc.collect()
    assert list(spools.iterdir()) == []


def test_a_value_in_quotes_keeps_the_declared_types(people):
    assert people.query("select born from t where name like '%${w}%'", w="Neil").rows() == [(date(1990, 1, 2),)]


@pytest.mark.parametrize(
    ("where", "items", "ids"),
    [
        ("id in", range(2, 260_000), [2, 3]),
        ("id not in", [0.5, *range(2, 2000)], [1]),
        ("name in", ["O'Neil", None, *range(2000)], [1]),
        ("born in", [date(2000, 1, 1) + timedelta(days) for days in range(2000)], [2]),
        ("born in", ["1990-01-02"] * 2000, [1]),
    ],
)
def test_a_list_may_be_long(people, where, items, ids):
    query = Sql((f"select id from t where {where} ", " order by id"), (list(items),))
    source = read.read_database(people.url, people.project.folder, None, query)
    assert source.scan().collect()["id"].to_list() == ids
