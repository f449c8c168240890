"""Jobs wait for the tables that their SQL reads, also behind views."""

import json

import pytest

from pipecfg import PipelineContext
from pipecfg.bind.pipeline import Selection
from pipecfg.databases.sql_tables import Action, tables_in

PG, SQLITE, MYSQL, DUCK = "postgresql:///shop", "sqlite:///shop.db", "mysql+pymysql:///shop", "duckdb:///wh.duckdb"


@pytest.mark.parametrize(
    ("url", "sql", "reads", "changes"),
    [
        (PG, "drop table if exists m; create table m as select * from raw.a join b using (id)", "raw.a b", "m"),
        (PG, "create table x as select * from a; insert into y select * from X", "a", "x y"),
        (PG, "create table if not exists x (n int); insert into y select * from x", "x", "x y"),
        (PG, "with a as (select * from a), b as (select * from a, c) insert into b select * from b", "a c", "b"),
        (PG, "with recursive r as (select 1 union select 1 from r) insert into m select * from r, s.r", "s.r", "m"),
        (PG, "insert into m select * from (with a as (select 1) select * from a) as x, a", "a", "m"),
        (PG, "with gone as (delete from a using b returning *) insert into c select * from gone", "b", "c a"),
        (PG, "create temp table w on commit drop as select * from a; insert into m select * from w", "a", "m"),
        (PG, "select * into temp w from a; update w set n = 1; select * into m from pg_temp.w", "a", "m"),
        (PG, "update m set n = s.n from s where m.id = s.id", "m s", "m"),
        (PG, "merge into m using s on true when matched then update set n = 1", "m s", "m"),
        (PG, "delete from m where day < pipecfg_value and id in pipecfg_value; truncate a, b", "", "m a b"),
        (PG, "delete from m where id not in (select min(id) from m group by k)", "m", "m"),
        (PG, "create table s.new as table a; drop table s.m; alter table s.new rename to m", "a", "s.new s.m"),
        (PG, "create materialized view v as select * from a with no data", "a", "v"),
        (PG, "refresh materialized view concurrently s.v", "s.v", "s.v"),
        (PG, "drop index if exists i; create index i on m (n); analyze m; set local work_mem = '1GB'", "m", "m"),
        (PG, "create table c (p int references p (id))", "p", "c"),
        (PG, "insert into m select * from generate_series(1, 3), unnest('{1}'::int[]), jsonb_each('{}')", "", "m"),
        (PG, "insert into \"m_pipecfg_value\" select 'from x;' -- from y", "", "m_*"),
        (SQLITE, "replace into m select * from a indexed by i, json_each(a.j) where n in b", "b a", "m"),
        (SQLITE, "insert or replace into [m] select * from `a`; insert into temp.w select 1", "a", "m"),
        (MYSQL, "update a join b on a.id = b.id set b.n = a.n # from c", "a b", "a b"),
        (DUCK, "create or replace table m as from a, range(3)", "a", "m"),
        (PG, "create table m (like a including all); insert into m select * from a", "a", "m"),
        (MYSQL, "delete b from a join b using (id); replace m select 1", "a b", "a b m"),
        (MYSQL, "set @top = (select max(id) from a); insert into m values (@top)", "a", "m"),
        (DUCK, "set variable top = (from a); insert into WH.m from wh.b, wh.raw.c", "a b raw.c", "m"),
        (DUCK, "create view raw.v as from a, s.b", "a s.b raw.a", "raw.v"),
    ],
)
def test_the_tables_of_statements(url, sql, reads, changes):
    found = tables_in(sql, url)
    assert (found.reads, found.changed(*Action), found.is_complete) == (reads.split(), changes.split(), True)


@pytest.mark.parametrize(
    ("url", "sql"),
    [
        *((PG, sql) for sql in ("call build()", "do $$ begin end $$", "select * from rows_of()", "select from from")),
        *((PG, sql) for sql in ("set search_path = raw", "truncate a cascade", "drop schema s cascade", "select '")),
        (SQLITE, "create trigger t after insert on a begin insert into b values (1); end"),
        *((DUCK, sql) for sql in ("from query_table('a')", "from read_csv(pipecfg_value)", "copy a to 'a.csv'")),
    ],
)
def test_statements_that_may_use_any_table(url, sql, caplog):
    assert not tables_in(sql, url).is_complete and not caplog.records


def execute(sql, **options):
    return [{"execute": {"database": "${db}", "sql": sql}, **options}]


def read(**source):
    return [{"read": {"database": "${db}", **source}}]


def write(table, value=2, mode="replace", **options):
    return [{"use": [{"v": value}]}, {"write": {"database": "${db}", "table": table, "mode": mode}, **options}]


def included(db, **jobs):
    """A pipeline with each job in a file of its own."""
    for name, steps in jobs.items():
        db.project.write(f"{name}.yaml", json.dumps({"pipeline": [{name: steps}]}))
    config = {"environment": {"db": db.url}, "include": [f"{name}.yaml" for name in jobs]}
    return PipelineContext(db.project.write("p.yaml", json.dumps(config)))


def compiled(db, **jobs):
    config = {"environment": {"db": db.url}, "pipeline": [{name: steps} for name, steps in jobs.items()]}
    return PipelineContext(db.project.write("p.yaml", json.dumps(config))).outline()


@pytest.mark.parametrize("way", [list, reversed])
def test_models_are_built_in_order_whichever_file_comes_first(db, way):
    db.sql("create table stg (v bigint)", "insert into stg values (1)", "create table m (v bigint)")
    db.sql("create view old as select * from stg", "create view older as select * from old")
    jobs = {
        "stage": write("STG"),
        "mart": execute("delete from m; insert into m select v * 10 from older"),
        "views": execute("create view shown as select * from m"),
        "report": read(query="with m as (select * from shown) select v from m"),
    }
    assert included(db, **dict(way(jobs.items()))).execute()["report"]["v"].tolist() == [20]


def test_a_view_that_a_later_file_creates_stands_for_its_tables(sqlite):
    jobs = {"report": read(table="v"), "views": execute("create view v as select * from t"), "load": write("t")}
    pipeline = included(sqlite, **jobs).outline()
    assert list(pipeline.jobs) == ["load", "views", "report"]
    assert pipeline.jobs["report"].depends_on == {"load", "views"}


def test_a_loops_items_name_its_tables(sqlite):
    jobs = {
        "mart": execute('create table "m_${item}" as select * from "s_${item}"', foreach=["a", "b"]),
        "other": write("s_c"),
        "stage": write("s_${item}", foreach=["b", "a"]),
    }
    pc = included(sqlite, **jobs)
    assert pc.outline().jobs["mart"].depends_on == {"stage"}
    pc.execute()
    assert sqlite.sql("select * from m_a, m_b") == [(2, 2)]


def test_a_delete_keeps_its_place_before_another_files_load(sqlite):
    sqlite.sql("create table t (v bigint)", "insert into t values (2)")
    included(sqlite, clear=execute("delete from t where v = 2"), load=write("t", mode="append")).execute()
    assert sqlite.sql("select * from t") == [(2,)]


def test_sql_that_cannot_be_parsed_writes_any_table(sqlite):
    jobs = {"first": read(table="a"), "odd": execute("reindex"), "load": write("b")}
    pipeline = included(sqlite, **jobs).outline()
    assert list(pipeline.jobs) == ["odd", "first", "load"]
    assert pipeline.jobs["first"].depends_on == pipeline.jobs["load"].runs_after == {"odd"}


def test_a_named_table_counts_before_a_guess(sqlite):
    jobs = {
        "mart": execute("create table m as select * from stg; reindex"),
        "stage": read(table="a") + write("stg")[1:],
    }
    assert list(included(sqlite, **jobs).outline().jobs) == ["stage", "mart"]


def test_jobs_that_share_a_table_keep_their_order_without_needing_each_other(db):
    db.sql("create table t (v bigint)")
    pipeline = compiled(
        db,
        look=read(table="t"),
        look_again=read(query="select * from t"),
        add=write("t", mode="append"),
        clear=execute("delete from T"),
        other=execute("create table u as select 1 as v"),
    )
    assert {name: job.runs_after for name, job in pipeline.jobs.items()} == {
        "look": set(),
        "look_again": set(),
        "add": {"look", "look_again"},
        "clear": {"look", "look_again", "add"},
        "other": set(),
    }
    assert list(pipeline.select(Selection(("clear",))).jobs) == ["clear"]


def test_a_trigger_or_a_cascade_may_change_any_table(sqlite):
    sqlite.sql("create table a (v bigint)", "create table b (v bigint primary key)", "create table log (v)")
    sqlite.sql("create trigger noted after insert on a begin insert into log values (1); end")
    sqlite.sql("create table child (v references b on delete cascade)", "create table c (v bigint)")
    jobs = compiled(sqlite, a=write("a"), b=write("b"), c=write("c"), look=read(table="log")).jobs
    assert (jobs["look"].runs_after, jobs["look"].depends_on) == ({"a", "b"}, set())


def test_schemas_partitions_and_functions(postgres):
    postgres.sql(
        "create schema raw",
        "create table raw.t (v bigint) partition by list (v)",
        "create table raw.t2 partition of raw.t for values in (2)",
        'create view raw."My view" as select * from raw.t',
        "create function total() returns numeric language sql as 'select sum(v) from raw.t'",
        "create view totals as select total()",
    )
    jobs = compiled(
        postgres,
        part=write("raw.t2", mode="append"),
        mart=execute('create schema marts; create table public.t as select * from raw."My view"'),
        plain=read(table="t"),
        raw=read(query="select age(now()), v from raw.t"),
        called=read(query="select total()"),
        hidden=read(table="totals"),
        late=write("marts.x"),
    ).jobs
    assert {name: job.depends_on for name, job in jobs.items() if job.depends_on} == {
        "mart": {"part"},
        "plain": {"mart"},
        "raw": {"part"},
        "called": {"part", "mart"},
        "hidden": {"part", "mart"},
    }
    assert "mart" in jobs["late"].runs_after


def test_a_view_in_mysql(mysql):
    mysql.sql("create table t (v bigint)", "create view v as select * from t", "create view w as select * from v")
    [step] = compiled(mysql, look=read(table="w")).steps()
    assert [place.table for place in step.touched] == ["w", "v", "t"]


def test_another_database_of_a_mysql_server(make_db):
    raw, marts = make_db("mysql", "raw"), make_db("mysql", "marts")
    raw.write({"v": [1]})
    stage = [{"use": [{"v": 2}]}, {"write": {"database": raw.url, "table": "t", "mode": "replace"}}]
    jobs = {"report": read(query=f"select v from {raw.url.rpartition('/')[2]}.t"), "own": write("t"), "stage": stage}
    pc = included(marts, **jobs)
    assert pc.outline().jobs["report"].depends_on == {"stage"}
    assert pc.execute()["report"]["v"].tolist() == [2]


@pytest.mark.parametrize("source", ["'a.csv'", "read_csv('*.csv', header = true)", "read_csv_auto(['a.csv'])", "shown"])
def test_the_files_that_duckdb_reads(duck, source):
    duck.project.write("a.csv", "v\n1\n")
    duck.sql(f"create view shown as from '{duck.project.folder}/a.csv'")
    export = [{"use": [{"v": 2}]}, {"write": {"path": "a.csv", "mode": "replace"}}]
    pc = included(duck, report=read(query=f"from {source}"), export=export)
    assert pc.execute()["report"]["v"].tolist() == [2]


def test_a_database_that_cannot_be_asked_keeps_its_jobs_in_order(sqlite):
    sqlite.project.write("shop.db", "This is no database, " * 100)
    assert compiled(sqlite, load=write("t"), look=read(table="v")).jobs["look"].runs_after == {"load"}


def test_the_graph_and_the_lineage_name_the_tables(sqlite):
    sqlite.sql("create table s_a (v bigint)", "create view shown as select * from s_a")
    config = """
        environment: {db: "sqlite:///shop.db"}
        pipeline:
          - stage: [use: [{v: 1}], write: {database: "${db}", table: "s_${item}", mode: replace}]
            foreach: [a, b]
          - mart: [execute: {database: "${db}", sql: "create table m as select * from shown, s_b"}]
          - report: [read: {database: "${db}", query: "select v from shown"}, select: v]
    """
    graph = sqlite.project.command("graph", config, "--format", "mermaid").stdout
    tables = [line.split('[("')[1].split("<br/>")[0] for line in graph.splitlines() if '[("' in line]
    assert tables == ["s_a", "s_b", "shown", "m"]
    assert "shown, s_a in shop.db: v" in sqlite.project.command("lineage", config, "report.v").stdout


def test_views_and_macros_in_duckdb(duck):
    duck.sql("create schema raw", "create table raw.t (v bigint)", "create view v as from raw.t")
    duck.sql("create macro total() as (select sum(v) from raw.t)")
    jobs = compiled(
        duck, load=write("raw.t"), plain=write("t"), look=read(table="main.V"), called=read(query="select total()")
    ).jobs
    assert (jobs["look"].depends_on, jobs["called"].depends_on) == ({"load"}, {"load", "plain"})
