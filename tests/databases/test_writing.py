import os
import random
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from pipecfg import StepError

TEXTS = ["", " ", "00420", "1e3", "NULL", "\\.", "\\N", 'a,"b"\r\n', "it's", "Zoë 山", "2024-01-02", "%s ? :x"]
VALUES = {
    pl.Int64(): lambda rng: rng.choice([-(2**63), 2**63 - 1, rng.randint(-(2**62), 2**62), 0]),
    pl.Float64(): lambda rng: rng.choice([rng.random() * 10 ** rng.randint(-300, 300), 3.0, float("-inf")]),
    pl.String(): lambda rng: rng.choice(TEXTS),
    pl.Boolean(): lambda rng: rng.random() < 0.5,
    pl.Decimal(15, 4): lambda rng: Decimal(rng.randint(-(10**14), 10**14) // 10 ** rng.randint(0, 14)).scaleb(-4),
    pl.Decimal(38, 9): lambda rng: Decimal(rng.randint(-99, 99)).scaleb(rng.randint(-9, 25)),
    pl.Date(): lambda rng: date.min + timedelta(rng.randint(0, 3_600_000)),
    pl.Datetime("us"): lambda rng: datetime.min + timedelta(microseconds=rng.randint(0, 3 * 10**17)),
    pl.Datetime("us", "UTC"): lambda rng: datetime.fromtimestamp(rng.randint(0, 2**32), UTC),
    pl.Time(): lambda rng: time(rng.randint(0, 23), 5, 6, rng.choice([0, 7])),
    pl.Binary(): lambda rng: rng.randbytes(rng.randint(0, 4)),
}
NAMES = ["order", "Mixed Case", 'a"b', "50%", "%s", ":x", "?", "a.b", "größe", "select", "%(x)s", "*", "^a$"]


def test_any_table_reads_back_the_same(db):
    rng = random.Random(3)
    for _ in range(25):
        height, table = rng.choice([0, 1, 30, 30]), rng.choice(NAMES[:5])
        columns = zip(rng.sample(NAMES, rng.randint(1, 11)), rng.sample(list(VALUES), 11), strict=False)
        rows = pl.DataFrame(
            pl.Series(name, [VALUES[dtype](rng) if rng.random() < 0.8 else None for _ in range(height)], dtype)
            for name, dtype in columns
        )
        db.write(rows, table)
        db.write(rows, table, mode="append")
        assert_frame_equal(db.read(table), pl.concat([rows, rows]), check_exact=True)
        db.sql('drop table "{}"'.format(table.replace('"', '""')))


@pytest.mark.parametrize("value", [float("nan"), Decimal("1234567890123456789.01"), timedelta(days=-2, microseconds=1)])
def test_what_only_postgres_holds(postgres, sqlite, value):
    postgres.write({"v": [value]})
    assert_frame_equal(postgres.read(), pl.DataFrame({"v": [value]}))
    with pytest.raises(StepError, match="'v'"):
        sqlite.write({"v": [value]})
    assert sqlite.sql("select name from sqlite_master") == []


def test_what_postgres_cannot_hold(postgres):
    for rows, message in [({"v": ["a\0"]}, "NUL"), ({"v" * 64: [1]}, "63 bytes")]:
        with pytest.raises(StepError, match=message):
            postgres.write(rows)


def test_create_leaves_an_existing_table(db):
    db.write({"n": [1]})
    with pytest.raises(StepError, match="`mode`"):
        db.write({"n": [2]})
    assert db.read().rows() == [(1,)]


def test_append_matches_columns_by_name(db):
    db.sql("create table t (a integer, b decimal(6,2), c text default 'x', d timestamp)")
    db.write({"d": [date(2024, 1, 2)], "B": [0.1], "a": [2.0]}, mode="append")
    with pytest.raises(StepError, match="no column 'e'"):
        db.write({"a": [1], "e": [1]}, mode="append")
    assert db.read().rows() == [(2, Decimal("0.10"), "x", datetime(2024, 1, 2))]


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        ("integer", 2.5),
        ("integer", "00420"),
        ("integer", date(2024, 1, 2)),
        ("decimal(6,2)", 1.005),
        ("decimal(6,2)", Decimal("1.005")),
        ("numeric", "00420"),
        ("double precision", 2**53 + 1),
        ("date", datetime(2024, 1, 2, 3)),
        ("boolean", 2),
    ],
)
def test_append_changes_no_value(db, declared, value):
    db.sql(f"create table t (v {declared})")
    with pytest.raises(StepError, match="column 'v'"):
        db.write({"v": [value]}, mode="append")
    assert db.sql("select * from t") == []


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        ("varchar(2)", "ab "),
        ("real", 0.123456789),
        ("timestamp(0)", datetime(2024, 1, 2, 3, 4, 5, 6)),
        ("int2", 10**6),
        ("numeric(50,1)", 0.25),
    ],
)
def test_append_respects_sizes(postgres, declared, value):
    postgres.sql(f"create table t (v {declared})")
    with pytest.raises(StepError, match="column 'v'"):
        postgres.write({"v": [value]}, mode="append")


@pytest.mark.parametrize("unique", ["", ", primary key (a, b)"])
def test_upsert(db, unique):
    db.sql(f"create table t (a int, b text, v text, kept text{unique})", "insert into t values (1, 'x', 'old', 'k')")
    upsert = {"mode": "upsert", "key": ["a", "b"], "missing_columns": "keep"}
    db.write({"a": [1, 1], "b": ["x", "y"], "v": [None, "new"]}, **upsert)
    db.write({"a": [1], "b": ["x"]}, **upsert)
    assert db.read().sort("b").rows() == [(1, "x", None, "k"), (1, "y", "new", None)]


def test_upsert_refuses_bad_keys(db):
    db.write({"id": [2, 1]}, mode="upsert", key="id")
    for ids, message in [([3, 3], "repeated.*id = 3"), ([3, None], "null in 1 ")]:
        with pytest.raises(StepError, match=message):
            db.write({"id": ids}, mode="upsert", key="id")
    assert db.read()["id"].to_list() == [2, 1]


@pytest.mark.parametrize("rest", [{"v": [1, 2]}, {"v": ["a", "b"]}, {"w": [0.5, 1.5], "v": [1, 2]}, {}])
def test_replace_keeps_indexes_and_views(db, rest):
    db.sql("create table t (id int unique, v int)", "insert into t values (9, 9)", "create view w as select id from t")
    db.sql("create index by_id on t (id)")
    rows = pl.DataFrame({"id": [1, 2], **rest})
    db.write(rows, mode="replace")
    with pytest.raises(StepError, match=r"(?i)unique"):
        db.write({"id": [5, 5], "new": [1, 2]}, mode="replace")
    with pytest.raises(StepError, match="view"):
        db.write({"other": [1]}, mode="replace")
    assert_frame_equal(db.read(), rows, check_column_order=False)
    assert db.sql("drop index by_id", "select * from w") == [(1,), (2,)]


def test_replace_widens_a_column_that_is_too_small(db):
    db.sql("create table t (n int, d decimal(3,1), s varchar(1))")
    rows = {"n": [2**40], "d": [Decimal("0.125")], "s": ["long"]}
    db.write(rows, mode="replace")
    assert db.read().to_dict(as_series=False) == rows


def test_replace_in_a_schema_keeps_grants(postgres):
    postgres.sql("create schema s", 'create table s."order" (n int)', 'grant select on s."order" to public')
    postgres.write({"a": ["x"], "n": [1]}, "s.order", mode="replace")
    assert postgres.read("s.order").rows() == [(1, "x")]
    assert postgres.sql("select has_table_privilege('public', 's.order', 'select')") == [(True,)]


def test_ordinary_values_go_into_postgres_own_types(postgres):
    postgres.sql("create table t (id serial, r real, n numeric(50,2), j jsonb, z timestamptz, d date, i int2)")
    rows = {"r": [0.1], "n": [1.25], "j": ['{"a":1}'], "z": [datetime(2024, 1, 2)], "d": ["2024-01-02"], "i": ["7"]}
    postgres.write(rows, mode="append")
    day = datetime(2024, 1, 2, tzinfo=UTC)
    assert postgres.read().rows() == [(1, 0.1, Decimal("1.25"), '{"a": 1}', day, day.date(), 7)]


def test_the_folder_of_a_file_is_made(sqlite):
    sqlite.url = "sqlite:///new/50% #1.db"
    sqlite.write({"n": [1]})
    assert os.listdir(sqlite.project.folder / "new") == ["50% #1.db"]


KILLED = """
import os, sys
from pipecfg import PipelineContext
from pipecfg.write import database_table as writing

def batches(rows, whole=writing.column_batches):
    yield from whole(rows)
    os.kill(os.getpid(), 9)

if sys.argv[2] == "kill":
    writing.column_batches = batches
PipelineContext(sys.argv[1]).execute()
"""


@pytest.mark.slow
@pytest.mark.parametrize("columns", ["n, note", "n as other, note"])
def test_a_killed_replace_leaves_the_old_table_and_no_litter(db, tmp_path, columns):
    (spools := tmp_path / "spools").mkdir()
    db.write({"n": [1], "note": ["old"]})
    db.write(pl.select(n=pl.int_range(60_000), note=pl.lit("x" * 60)), "big")
    config = db.project.write(
        "killed.yaml",
        f"""
        pipeline:
          - read: {{database: "{db.url}", query: "select {columns} from big"}}
          - write: {{database: "{db.url}", table: t, mode: replace}}
        """,
    )

    def run(ending):
        return subprocess.run([sys.executable, "-c", KILLED, config, ending], env=os.environ | {"TMPDIR": str(spools)})

    assert run("kill").returncode == -9 and list(spools.iterdir())
    assert db.read().rows() == [(1, "old")]
    assert run("finish").returncode == 0 and not list(spools.iterdir())
    assert db.sql("select count(*) from t") == [(60_000,)]
    assert set(os.listdir(db.project.folder)) <= {"p.yaml", "killed.yaml", "shop.db"}
