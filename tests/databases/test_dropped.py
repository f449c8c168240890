"""A table that an `execute` fills gets everything again once it has been dropped."""

import json

import pytest

from pipecfg import StepError

CREATE, FILL = "create table if not exists m (id bigint)", "insert into m select id from stg"
SLOW = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("postgres", "duck", "mysql")]
everywhere = pytest.mark.parametrize("db", ["sqlite", *SLOW], indirect=True)


def execute(sql, **options):
    return {"execute": {"database": "${db}", "sql": sql}, **options}


def load(db, rows, *steps, before=()):
    db.project.write("in.csv", "id\n" + "".join(f"{id}\n" for id in range(1, rows + 1)))
    stage = {"write": {"database": "${db}", "table": "stg", "mode": "replace"}}
    job = [*before, {"read": "in.csv", "incremental": "id"}, stage, *steps]
    db.project.result(json.dumps({"environment": {"db": db.url}, "pipeline": [{"main": job}]}))
    return sorted(id for (id,) in db.sql("select id from m"))


@everywhere
def test_a_table_that_the_statements_create(db):
    steps = [execute(f"{CREATE}; {FILL}")]
    assert load(db, 1, *steps) == [1]
    db.sql("drop table m")
    assert load(db, 1, *steps) == [1]
    assert load(db, 2, *steps) == [1, 2]


@everywhere
def test_a_table_that_is_made_anew_before_the_load_but_not_one_that_is_emptied(db):
    steps, before = [execute(FILL)], [execute(CREATE)]
    assert load(db, 1, *steps, before=before) == [1]
    db.sql("drop table m")
    assert load(db, 2, *steps, before=before) == [1, 2]
    db.sql("delete from m")
    assert load(db, 3, *steps, before=before) == [3]


def test_a_table_that_is_built_from_the_loaded_one(sqlite):
    append = {"write": {"database": "${db}", "table": "t", "mode": "append"}}
    steps = [append, execute("drop table if exists m; create table m as select * from t")]
    assert [load(sqlite, rows, *steps) for rows in (1, 2)] == [[1], [1, 2]]
    sqlite.sql("drop table m")
    assert load(sqlite, 2, *steps) == [1, 2]


def test_a_table_to_work_in_is_dropped_in_each_run(sqlite):
    work = execute("create table if not exists w (id bigint); insert into w select id from stg")
    steps = [work, execute(f"{CREATE}; insert into m select id from w; drop table w")]
    assert [load(sqlite, rows, *steps) for rows in (1, 2, 2)] == [[1], [1, 2], [1, 2]]


def test_one_of_two_tables(sqlite):
    steps = [execute(f"{CREATE}; {FILL}")]
    load(sqlite, 1, *steps)
    steps = [execute(f"{CREATE}; {FILL}; create table if not exists n (id); insert into n select id from stg")]
    assert load(sqlite, 2, *steps) == [1, 2]
    sqlite.sql("drop table n")
    with pytest.raises(StepError, match=r"'n' has been dropped .* also fill 'm'"):
        load(sqlite, 3, *steps)
    sqlite.sql("drop table m")
    assert load(sqlite, 3, *steps) == [1, 2, 3]


def test_a_renamed_table_goes_on(sqlite):
    sqlite.sql(CREATE, "create table old (id bigint)")
    load(sqlite, 1, execute("insert into old select id from stg"))
    sqlite.sql("drop table m", "alter table old rename to m")
    assert load(sqlite, 2, execute(FILL)) == [1, 2]
