"""A query that is written to its own database runs there, with the answers of one whose rows are fetched."""

import json

import pytest

from pipecfg.write import in_place

SOURCE = "create table s (id integer, k varchar(5), f double precision, d decimal(8,2), day date, at_ {}, ok boolean)"
ROWS = """insert into s values (2, 'b', 0.1, 1.50, '2024-02-29', '2024-01-01 10:00:00.250', true),
    (1, 'a ', 2, 3, '9999-12-31', '2024-01-02 00:00:00', false), (3, null, null, null, null, null, null)"""
ALL, SUMS = (
    "select * from s order by id",
    "select ok, count(*) as id, sum(d) as d, avg(f) as f from s group by ok order by 1",
)
NEXT = "select id + 1 as id, k, f, d, day, at_, ok from s order by id"


@pytest.fixture(params=["sqlite", "postgres", "duck", "mysql"])
def db(request):
    found = request.getfixturevalue(request.param)
    found.kind = request.param
    found.sql(SOURCE.format("datetime(6)" if found.kind == "mysql" else "timestamp"), ROWS)
    return found


@pytest.fixture
def placed(monkeypatch):
    """Whether each write that tried to was made in place."""
    outcomes, real = [], in_place.UnfetchedQuery.write_in_place
    monkeypatch.setattr(
        in_place.UnfetchedQuery, "write_in_place", lambda *given: outcomes.append(real(*given)) or outcomes[-1]
    )
    return outcomes


def model(query, table, *between, **options):
    return [
        {"read": {"database": "${db}", "query": query}},
        *between,
        {"write": {"database": "${db}", "table": table, **options}},
    ]


def run(db, *jobs, flags=(), **sections):
    config = {"environment": {"db": db.url, "low": 2}, "pipeline": list(jobs), **sections}
    return db.project.command("run", json.dumps(config), "--no-history", *flags)


def outcome(db, table, writes, *between):
    """What a user can see of some writes: the messages, and the table's types and rows."""
    said = []
    for query, options in writes:
        done = run(db, {"m": model(query.replace("TARGET", table), table, *between, **options)})
        message = done.stdout if done.exit_code == 0 else done.stderr.partition("step '")[2].splitlines()[0]
        said.append(message.replace(table, "TARGET"))
    try:
        rows = db.read(table)
    except Exception as error:
        return said, type(error)
    return said, rows.schema, db.sql(f"select * from {table}") if db.kind == "sqlite" else rows.rows()


def agree(db, placed, *writes, tables=None):
    """Make the writes by both routes, and return for each whether it was made in place."""
    for statement in tables or ():
        db.sql(*(statement.replace("TARGET", table) for table in ("t_here", "t_away")))
    fetched = outcome(db, "t_away", writes, {"filter": "true"})
    assert not placed
    assert outcome(db, "t_here", writes) == fetched
    return placed


UPSERT = {"mode": "upsert", "key": "ID"}
IN_PLACE = {
    "create": [(ALL, {})],
    "sums": [(SUMS, {"mode": "replace"})] * 2,
    "append": [
        (ALL, {"mode": "append"}),
        ("select k, id from s where id >= ${low} and k like '%'", {"mode": "append"}),
    ],
    "replace with its own rows": [(ALL, {}), ("select * from TARGET where id > 1", {"mode": "replace"})],
    "replace with no rows": [(ALL, {}), ("select * from s where id > 9", {"mode": "replace"})],
    "upsert": [(ALL, UPSERT), (NEXT, UPSERT)],
    "delete_missing": [(ALL, UPSERT), (NEXT, {**UPSERT, "delete_missing": True})],
    "clear": [(ALL, UPSERT), ("select id, k from s where id = 2", {**UPSERT, "missing_columns": "clear"})],
    "keep": [(ALL, UPSERT), ("select id, 'z' as k from s where id = 2", {**UPSERT, "missing_columns": "keep"})],
    "partitions": [(query, {"mode": "replace_partitions", "partition_by": "k"}) for query in (ALL, NEXT + " limit 1")],
}
FETCHED = {
    "it exists": [(ALL, {}), (ALL, {})],
    "a repeated key": [(ALL, UPSERT), ("select a.* from s as a, s as b", UPSERT)],
    "a repeated key in a new table": [("select a.* from s as a, s as b", UPSERT)],
    "a null key": [(ALL, {"mode": "upsert", "key": "k"})],
    "a lacking column": [(ALL, UPSERT), ("select id from s", UPSERT)],
    "nothing for delete_missing": [(ALL, UPSERT), ("select * from s where id > 9", {**UPSERT, "delete_missing": True})],
    "a fraction": [(ALL, {}), ("select f as id from s", {"mode": "append"})],
    "more digits": [(ALL, {}), ("select d * 0.001 as d from s", {"mode": "append"})],
    "wider": [(ALL, {}), ("select d * 0.001 as d, 1 as n from s", {"mode": "append", "new_columns": "add"})],
    "other columns": [(ALL, {}), ("select k as id from s", {"mode": "replace"})],
    "where": [(ALL, {}), ("select * from s where id = 1", {"mode": "replace", "where": "id < 3"})],
    "history": [("select id, day from s where id < 3", {"mode": "history", "key": "id", "at": "day"})],
    "names twice": [('select id, id, k as "ID" from s', {})],
    "broken": [("select absent from s", {})],
}
QUICK = ("sums", "upsert", "a fraction")


def cases(named):
    return [
        pytest.param(case, id=name, marks=() if name in QUICK else pytest.mark.slow) for name, case in named.items()
    ]


@pytest.mark.parametrize("writes", cases(IN_PLACE))
def test_it_runs_in_the_database(db, placed, writes):
    assert agree(db, placed, *writes) == [True] * len(writes)


@pytest.mark.parametrize("writes", cases(FETCHED))
def test_whatever_needs_the_rows_gets_them(db, placed, writes):
    assert agree(db, placed, *writes).count(True) <= len(writes) - 1


ODD_VALUES = {
    "sqlite": [
        "update s set id = 'x' where id = 1",
        "update s set day = '2024-02-30', at_ = '2024-01-01T10:00' where id = 1",
        "update s set at_ = '2024-01-01 10:00:00.5', ok = 2 where id = 1",
        "update s set d = 1.005 where id = 1",
    ],
    "postgres": ["update s set day = 'infinity' where id = 1", "update s set d = 'NaN' where id = 1"],
    "duck": ["update s set day = 'infinity' where id = 1", "update s set at_ = '12000-01-01' where id = 1"],
    "mysql": ["update s set day = '2024-00-10' where id = 1", "update s set ok = 2 where id = 1"],
}


@pytest.mark.slow
def test_a_value_that_would_give_its_column_another_type(db, placed):
    for statement in ODD_VALUES[db.kind]:
        db.sql("delete from s", ROWS, statement, "drop table if exists t_here", "drop table if exists t_away")
        placed.clear()
        assert agree(db, placed, (ALL, {})) == [False]


@pytest.mark.slow
@pytest.mark.parametrize(("value", "fits"), [("ab", True), ("ab   ", False), ("abcd", False)])
def test_text_is_not_cut(db, placed, value, fits):
    writes = (f"select '{value}' as k", {"mode": "append"})
    has_lengths = db.kind in ("postgres", "mysql")
    assert agree(db, placed, writes, tables=["create table TARGET (k varchar(3))"]) == [fits or not has_lengths]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("db", "query"),
    [
        ("sqlite", "select id from s union all select '12'"),
        ("sqlite", "select k from s union all select 12"),
        ("sqlite", "select coalesce(f, 0) as f, x'00' as b, null as n from s"),
        ("sqlite", "select (id), true, k collate nocase from s"),
        ("postgres", "select 'a'::char(3) as c, md5(k)::uuid as u, '{\"a\":1}'::jsonb as j, '::1'::inet as i from s"),
        ("postgres", "select id / 3.0 as n, at_ at time zone 'UTC' as z, k::bytea as b, id::int2 as small from s"),
        ("postgres", "select f::real as r, d::money as m, array[id] as a, at_::time as t, row(id, k) as both from s"),
        ("postgres", "select 1e40 as n union all select 0.5"),
        (
            "duck",
            "select sum(id) as n, md5(k)::uuid as u, to_json(k) as j, 'a'::enum('a') as e from s group by k order by k",
        ),
        ("duck", "select 2::hugeint ** 0 as f, 9223372036854775808::hugeint as n"),
        ("mysql", "select id / 3 as n, cast(f as decimal(6,1)) as r, cast(k as binary) as b from s order by id desc"),
    ],
    indirect=["db"],
)
def test_types(db, placed, query):
    agree(db, placed, *[(query, {"mode": "replace"})] * 2)


@pytest.mark.slow
def test_a_view_of_the_target_is_read_before_the_target_is_emptied(db, placed):
    tables = ["create table TARGET as select id from s", "create view TARGET_view as select id from TARGET"]
    assert agree(db, placed, ("select id from TARGET_view where id > 1", {"mode": "replace"}), tables=tables) == [True]
    assert len(db.sql("select * from t_here")) == 2


@pytest.mark.parametrize(("source", "table"), [("shop.t", "t"), ("raw.v", "raw.t")])
def test_a_target_that_duckdb_knows_by_another_name_keeps_its_rows(duck, placed, source, table):
    duck.sql("create schema raw", f"create table {table} as from range(3) as r(id)")
    duck.sql("create view raw.v as from t")
    assert run(duck, {"m": model(f"from {source} where id > 0", table, mode="replace")}).exit_code == 0
    assert placed == [True] and duck.sql(f"from {table}") == [(1,), (2,)]


def test_duckdb_reads_a_file_that_the_run_has_written(duck, placed):
    duck.sql("create table t (id bigint)")
    for id in (1, 2):
        export = [{"use": [{"id": id}]}, {"write": {"path": "a.parquet", "mode": "replace"}}]
        run(duck, {"export": export}, {"m": model("from read_parquet('a.parquet')", "t", mode="append")})
    assert placed == [True, True] and duck.sql("from t") == [(1,), (2,)]


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_rows_that_something_may_look_at_are_fetched(db, placed):
    job = {"m": model("select id from s where id = 1", "t", mode="replace")}
    assert json.loads(run(db, job, flags=["--format", "json"]).stdout) == [{"id": 1}]
    for later in ({"n": [{"use": "context:m"}]}, {"n": [{"sql": "select * from m"}]}):
        assert json.loads(run(db, job, later, flags=["--format", "json"]).stdout) == [{"id": 1}]
    assert db.project.result(json.dumps({"environment": {"db": db.url}, "pipeline": [job]}))["id"].tolist() == [1]
    for options in ({"store": "kept"}, {"cache": True}, {"timeout": 60}):
        assert run(db, job | options).exit_code == 0
    assert not placed
    done = run(db, job, {"n": [{"use": 1}]}, flags=["--format", "json", "--verbose"])
    assert placed == [True] and "m (1 row" in done.stderr and "wrote table t in shop.db (1 row)" in done.stderr


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_a_loop(db, placed):
    query = "select id from s where id <= ${item}"
    assert "m (3 rows" in run(db, {"m": model(query, "t${item}"), "foreach": [1, 2]}).stderr
    assert placed == [True, True] and db.sql("select count(*) from t2") == [(2,)]
    assert "two items of the loop" in run(db, {"m": model(query, "t", mode="replace"), "foreach": [1, 2]}).stderr


@pytest.mark.slow
def test_a_commit_whose_answer_is_lost_is_not_repeated(db, placed, monkeypatch):
    from pipecfg.databases.database import Database
    from pipecfg.errors import DataError

    commits, real = [], Database.commit

    def commit(self):
        real(self)
        if not commits:
            commits.append(1)
            raise DataError("the connection is gone")

    monkeypatch.setattr(Database, "commit", commit)
    assert run(db, {"m": model("select id from s", "t", mode="append"), "retry": 2}).exit_code == 0
    assert commits and placed == [True] and len(db.sql("select * from t")) == 3


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_a_resumed_loop_repeats_no_item(db, placed):
    db.sql("create table t (id bigint check (id < 3))")
    job = {"m": model("select id from s where id = ${item}", "t", mode="append"), "foreach": [1, 3]}
    config = json.dumps({"environment": {"db": db.url}, "pipeline": [job]})
    assert "CHECK constraint" in db.project.command("run", config).stderr
    db.sql("alter table t rename to old", "create table t as select * from old")
    assert db.project.command("run", config, "--resume").exit_code == 0
    assert db.sql("select * from t") == [(1,), (3,)]


@pytest.mark.parametrize("db", [pytest.param("postgres", marks=pytest.mark.slow), "sqlite"], indirect=True)
def test_a_load_moves_its_mark_with_the_rows(db, placed):
    read = {"read": {"database": "${db}", "query": "select id from s"}, "incremental": "id"}
    stage = {"write": {"database": "${db}", "table": "stg", "mode": "replace"}}
    job = {"m": [read, stage, *model("select id * 10 as id from stg", "t", mode="append")]}
    for statement in ("select 1", "select 1", "insert into s (id) values (4)", "drop table t"):
        db.sql(statement)
        assert run(db, job).exit_code == 0
    assert placed == [True] * 3 and sorted(db.sql("select * from t")) == [(10,), (20,), (30,), (40,)]


@pytest.mark.slow
def test_a_query_may_still_change_nothing(postgres, placed):
    postgres.sql(
        "create sequence q", "create function drawn() returns bigint language sql as $$ select nextval('q') $$"
    )
    for query in ("select nextval('q') as n", "select drawn() as n"):
        assert "read-only" in run(postgres, {"m": model(query, "t")}).stderr
    assert True not in placed
