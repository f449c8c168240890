"""The planner's rules hold for database tables, and a small write does not scan a large table."""

from datetime import date, datetime
from decimal import Decimal
from uuid import uuid4

import polars as pl
import pytest
from sqlalchemy import Engine, event

from pipecfg import StepError

UPSERT = {"mode": "upsert", "key": "id"}
HISTORY = {"mode": "history", "key": "id", "at": "day"}
DAYS = [date(2024, 3, day) for day in range(1, 9)]


def test_a_column_that_an_upsert_lacks(db):
    db.sql("create table t (id int, n int, note text, origin text default 'x')")
    db.sql("insert into t values (1, 0, 'a', 'y'), (2, 0, 'b', 'y')")
    with pytest.raises(StepError, match=r"'note'.*missing_columns"):
        db.write({"id": [1], "n": [1]}, **UPSERT)
    db.write({"ID": [1, 3], "n": [2.0, 2.0]}, **UPSERT, missing_columns="keep")
    db.write({"id": [2], "n": [3]}, **UPSERT, missing_columns="clear")
    assert db.read().sort("id").rows() == [(1, 2, "a", "y"), (2, 3, None, "y"), (3, 2, None, "x")]


@pytest.mark.parametrize("key", [[1, 2, 3], ["a", "b", "c"], DAYS[:3]])
def test_delete_missing(db, key):
    db.write({"id": key[:2], "part": [1, 1], "v": [0, 0]}, mode="upsert", key=["part", "id"])
    db.write({"id": key[1:], "part": [1, 1], "v": [1, 2]}, mode="upsert", key=["part", "id"], delete_missing=True)
    assert db.read().sort("id").rows() == [(key[1], 1, 1), (key[2], 1, 2)]


def test_names_that_look_like_sql(db):
    names = ["%(x)s", ":x", "50%", 'a"b', "?", "values", "*"]
    rows = pl.DataFrame({name: [1, 2] for name in names})
    for options in (
        {"mode": "upsert", "key": names[:3]},
        {"mode": "replace_partitions", "partition_by": names[:5]},
    ) * 2:
        db.write(rows, "50% :t", **options)
    db.write(rows[1:], "50% :t", mode="upsert", key=names[0], delete_missing=True)
    assert db.read("50% :t").rows() == rows[1:].rows()


def test_a_decimals_scale_grows(postgres):
    postgres.sql("create table s (n numeric)", "insert into s values (5)")
    copy = [
        {"read": {"database": "${db}", "table": "s"}},
        {"write": {"database": "${db}", "table": "t", "mode": "append", "new_columns": "add"}},
    ]
    for value in ("0.5", "0.125", "0"):
        postgres.run(copy)
        postgres.sql(f"update s set n = {value}")
    assert postgres.sql("select n from t") == [(5,), (Decimal("0.5"),), (Decimal("0.125"),)]
    postgres.sql(f"create table big as select {'9' * 38}::numeric(38,0) as n")
    with pytest.raises(StepError, match="cannot hold"):
        postgres.write({"n": [0.5]}, "big", mode="append", new_columns="add")


def test_widening_keeps_what_a_column_had(postgres):
    postgres.sql("create table t (n int not null default 7 check (n > 0)); comment on column t.n is 'why'")
    postgres.write({"n": [0.5]}, mode="append", new_columns="add")
    postgres.sql("insert into t default values")
    assert postgres.sql("select n, col_description('t'::regclass, 1) from t") == [(0.5, "why"), (7, "why")]
    for value, message in [(None, "not-null"), (-1.0, "check")]:
        with pytest.raises(StepError, match=message):
            postgres.write({"n": [value]}, mode="append")


@pytest.mark.parametrize("options", [{"mode": "append"}, UPSERT, {"mode": "replace"}])
def test_a_column_of_nulls_gets_the_type_of_its_first_values(db, options):
    db.write({"id": [1], "n": [None], "day": [None], "note": [None]}, **options)
    db.write({"id": [2], "n": [5], "day": [DAYS[0]], "note": ["007"]}, **options)
    db.write({"id": [3], "n": [None], "day": [None], "note": [None]}, mode="append")
    assert db.read().sort("id").rows()[-2:] == [(2, 5, DAYS[0], "007"), (3, None, None, None)]
    with pytest.raises(StepError, match="cannot hold"):
        db.write({"id": [4], "n": ["x"]}, mode="append")


def test_a_column_that_someone_has_filled_stays_text(db):
    db.write({"id": [1], "n": [None]})
    db.sql("update t set n = '007'")
    db.write({"id": [2], "n": [5]}, mode="append")
    assert db.sql("select n from t order by id") == [("007",), ("5",)]


def test_an_empty_record_fits_any_column(db):
    write = {"write": {"database": "${db}", "table": "t", "mode": "append"}}
    for id, meta in enumerate([{}, 5, {}]):
        db.run([{"use": {"value": [{"id": id, "meta": meta}]}}, write])
    assert db.sql("select meta from t order by id") == [(None,), (5,), (None,)]


def test_history(db):
    first = {"id": [1, 2, 1], "city": ["Rome", "Oslo", "Bern"], "day": [DAYS[0], DAYS[0], DAYS[1]]}
    for _ in range(2):
        db.write(first, **HISTORY)
    db.write({"id": [1, 2**40], "city": ["Bern", "Riga"], "day": [DAYS[2]] * 2}, **HISTORY, delete_missing=True)
    db.write({"id": [1], "city": [None], "day": [DAYS[3]], "gone": [True]}, **HISTORY, delete_when="gone")
    with pytest.raises(StepError, match="no later than"):
        db.write({"id": [1], "city": ["Kyiv"], "day": [DAYS[2]]}, **HISTORY)
    assert db.read().sort("id", "valid_from").drop("day").rows() == [
        (1, "Rome", DAYS[0], DAYS[1]),
        (1, "Bern", DAYS[1], DAYS[3]),
        (2, "Oslo", DAYS[0], DAYS[2]),
        (2**40, "Riga", DAYS[2], None),
    ]


def test_a_history_is_widened_and_dated_by_the_run(db):
    db.sql("create table t (id int, n int, valid_from timestamptz, valid_to timestamptz)")
    for ids, n in [([1], 1), ([1], 1), ([1, 2**40], 0.5)]:
        db.write({"id": ids, "n": [n] * len(ids)}, mode="history", key="id", new_columns="add")
    old, new, other = db.read().sort("id", "valid_from").rows()
    assert (old[:2], new[:2], other[:2]) == ((1, 1), (1, 0.5), (2**40, 0.5))
    assert old[3] == new[2] == other[2] and new[3] is other[3] is None


def test_a_history_compares_values_as_they_are_stored(postgres):
    postgres.sql("create table t (id uuid, code char(5), j jsonb, n numeric, day date, valid_from date, valid_to date)")
    row = {"id": [str(uuid4()).upper()], "code": ["ab"], "j": [{"b": 1, "a": 2}], "n": [1.5]}
    for day in DAYS[:2]:
        postgres.write(row | {"day": [day]}, **HISTORY)
    assert postgres.sql("select valid_from, valid_to from t") == [(DAYS[0], None)]


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "append"},
        UPSERT,
        UPSERT | {"delete_when": "v = 2"},
        {"mode": "upsert", "key": ["id", "day"]},
        {"mode": "upsert", "key": ["day", "id"]},
        HISTORY,
    ],
)
def test_a_small_write_does_not_scan_the_table(db, options):
    size = 20_000
    db.write(pl.select(id=pl.int_range(size), day=pl.lit(datetime(2024, 1, 1)), v=0), **options)
    steps = []

    def count_steps(connection):
        connection.connection.set_progress_handler(lambda: steps.append(1), 1000)

    def count_rows(connection):
        query = "select seq_tup_read + coalesce(idx_tup_fetch, 0) from pg_stat_xact_user_tables where relname = 't'"
        steps.extend([1] * (connection.exec_driver_sql(query).scalar() // 1000))

    listener = ("begin", count_steps) if db.is_sqlite else ("commit", count_rows)
    event.listen(Engine, *listener)
    try:
        db.write({"id": [5, 6, size], "day": [datetime(2024, 2, 1)] * 3, "v": [1, 2, 3]}, **options)
    finally:
        event.remove(Engine, *listener)
    assert len(steps) < 10 and db.sql("select count(*) from t where v = 3") == [(1,)]


@pytest.mark.parametrize("dtype", [pl.Int64, pl.String, pl.Date])
def test_delete_missing_looks_each_key_up(sqlite, dtype):
    rows, steps = pl.select(id=pl.int_range(2000).cast(dtype), v=0), []
    sqlite.write(rows, **UPSERT)
    sqlite.sql("insert into t values (null, 0)")

    def count_steps(connection):
        connection.connection.set_progress_handler(lambda: steps.append(1), 2000)

    event.listen(Engine, "begin", count_steps)
    try:
        sqlite.write(rows[1:], **UPSERT, delete_missing=True)
    finally:
        event.remove(Engine, "begin", count_steps)
    assert 0 < len(steps) < 500 and sqlite.read().height == 1999


def test_times_with_a_zone_go_back_into_their_sqlite_column(sqlite):
    sqlite.sql("create table t (id int, at datetime)", "insert into t values (1, '2024-01-01T10:00:00Z')")
    rows = sqlite.read()
    for _ in range(2):
        sqlite.write(rows, mode="upsert", key="id")
    assert sqlite.read().equals(rows)
