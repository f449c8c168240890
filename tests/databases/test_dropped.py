"""A table that an `execute` fills gets everything again once it has been dropped."""

import json

import pytest

from pipecfg import StepError

CREATE, FILL = "create table if not exists m (id bigint)", "insert into m select id from stg"
SLOW = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("postgres", "duck", "mysql")]
everywhere = pytest.mark.parametrize("db", ["sqlite", *SLOW], indirect=True)


def execute(sql, **options):
    return {"execute": {"database": "${db}", "sql": sql}, **options}


def load(db, rows, *steps, before=(), jobs=(), options=(), **sections):
    db.project.write("in.csv", "id\n" + "".join(f"{id}\n" for id in range(1, rows + 1)))
    stage = {"write": {"database": "${db}", "table": "stg", "mode": "replace"}}
    job = [*before, {"read": "in.csv", "incremental": "id"}, stage, *steps]
    pipeline = [{"main": job, **dict(options)}, *jobs]
    db.project.result(json.dumps({"environment": {"db": db.url}, "pipeline": pipeline, **sections}))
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


@pytest.mark.parametrize("dropper", ["finally", "a job with a condition"])
def test_a_table_to_work_in_is_dropped_elsewhere(sqlite, dropper):
    steps = [execute("create table if not exists w (id bigint); insert into w select id from stg")]
    steps += [execute(f"{CREATE}; insert into m select id from w")]
    drop = [execute("drop table if exists w")]
    more = {"finally": drop} if dropper == "finally" else {"options": {"when": "db != ''"}}
    steps += drop * (dropper != "finally")
    assert [load(sqlite, rows, *steps, **more) for rows in (1, 2, 2, 3)] == [[1], [1, 2], [1, 2], [1, 2, 3]]


def test_a_table_that_is_emptied_in_each_run_loses_nothing_by_a_drop(sqlite):
    steps = [execute("create table if not exists w (id bigint); insert into w select id from stg")]
    steps += [execute(f"{CREATE}; insert into m select id from w; delete from w")]
    load(sqlite, 1, *steps)
    sqlite.sql("drop table w")
    assert load(sqlite, 2, *steps) == [1, 2]


@pytest.mark.parametrize("own_jobs", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "build",
    [
        ["drop table if exists w; create table w as select id from stg"],
        ["create table if not exists w (id bigint); delete from w; insert into w select id from stg"],
        ["drop table if exists w; create table w as select -id as id from stg", "update w set id = -id"],
    ],
)
def test_a_table_that_is_built_from_the_batch_is_built_anew_for_the_next_statements(sqlite, build, own_jobs):
    steps = list(map(execute, [*build, "insert into m select id from w where id not in (select id from refused)"]))
    jobs = [{f"job_{place}": [step]} for place, step in enumerate(steps)]

    def day(rows):
        return load(sqlite, rows, jobs=jobs) if own_jobs else load(sqlite, rows, *steps)

    sqlite.sql(CREATE, "create table refused (id bigint)")
    assert day(1) == day(1) == [1]
    sqlite.sql("drop table refused")
    with pytest.raises(StepError, match="refused"):
        day(2)
    sqlite.sql("create table refused (id bigint)")
    assert day(3) == day(3) == [1, 2, 3]
    sqlite.sql("drop table m", CREATE)
    assert day(4) == [1, 2, 3, 4]


def test_a_table_that_is_emptied_and_filled_by_two_steps_keeps_its_rows(sqlite):
    sqlite.sql(CREATE, "create table w (id bigint)")
    steps = map(execute, ["delete from w", "insert into w select id from stg", "insert into m select id from w, gate"])
    steps = list(steps)
    with pytest.raises(StepError, match="gate"):
        load(sqlite, 1, *steps)
    sqlite.sql("create table gate as select 1")
    assert load(sqlite, 2, *steps) == [1, 2]


def test_a_model_of_all_rows_is_read_though_none_is_new(sqlite):
    append = {"write": {"database": "${db}", "table": "t", "mode": "append"}}
    steps = [append, execute("drop table if exists w; create table w as select id from t")]
    jobs = [{"mart": [execute("drop table if exists m; create table m as select * from w union select * from more")]}]
    sqlite.sql("create table more (id bigint)")
    assert load(sqlite, 1, *steps, jobs=jobs) == [1]
    sqlite.sql("insert into more values (9)")
    assert load(sqlite, 1, *steps, jobs=jobs) == [1, 9]


def test_a_table_that_is_rebuilt_with_its_own_rows_gets_a_batch_once(sqlite):
    sqlite.sql(CREATE, "create table t (id bigint)")
    merge = "create table new as select * from t union all select * from stg; drop table t; alter table new rename to t"
    steps = [execute(merge), execute("delete from m; insert into m select id from t, gate")]
    with pytest.raises(StepError, match="gate"):
        load(sqlite, 1, *steps)
    sqlite.sql("create table gate as select 1")
    assert load(sqlite, 2, *steps) == [1, 2]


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
