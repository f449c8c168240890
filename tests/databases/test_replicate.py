import json
import random
import shutil
import time
from collections import Counter
from datetime import date, datetime
from decimal import Decimal

import polars as pl
import psycopg
import pytest
from polars.testing import assert_frame_equal

from pipecfg import ConfigError, StepError
from pipecfg.databases import postgres_pages
from pipecfg.databases.read import fetch
from pipecfg.databases.snapshot import Snapshot, snapshot
from pipecfg.protocols import Sql
from pipecfg.security.confinement import Confinement, confined
from pipecfg.write import difference, replica
from pipecfg.write.difference import Difference

ORDERS = "create table o (id integer primary key, v integer, stamp integer)"


@pytest.fixture
def shop(request, make_db):
    return make_db(getattr(request, "param", "sqlite"), "shop")


@pytest.fixture
def copy(request, make_db):
    return make_db(getattr(request, "param", "sqlite"), "copy")


def between(*pairs, slow=()):
    cases = [*(pair.split() for pair in pairs), *(pytest.param(*pair.split(), marks=pytest.mark.slow) for pair in slow)]
    return pytest.mark.parametrize(("shop", "copy"), cases, indirect=True)


any_pair = between("sqlite sqlite", slow=["sqlite duckdb", "postgres postgres", "mysql duckdb", "duckdb mysql"])
postgres_only = between("postgres postgres")


@pytest.fixture(autouse=True)
def short_look_back(monkeypatch):
    """Or a small table would be compared whole, whatever its cursors say."""
    monkeypatch.setattr(replica, "_LOOK_BACK", 1)


@pytest.fixture
def sent(monkeypatch):
    """The width and the number of the rows of each fetch from the source."""
    sizes, rows = [], replica._SourceTable.rows

    def record(*arguments):
        fetched = rows(*arguments)
        sizes.append((len(fetched.columns), fetched.scan().collect().height))
        return fetched

    monkeypatch.setattr(replica._SourceTable, "rows", record)
    return sizes


def step(shop, copy, **arguments):
    return {"replicate": {"from": shop.url, "to": copy.url, **arguments}}


def replicate(shop, copy, **arguments):
    output = shop.run([step(shop, copy, **{"cursor": "stamp", **arguments})])
    assert output.columns == ["table", "added", "changed", "deleted"]
    return {table: tuple(counts) for table, *counts in output.rows()}


def assert_equal(shop, copy, table="o", columns="*"):
    query = f"select {columns} from {table}"
    assert Counter(copy.sql(query)) == Counter(shop.sql(query))


@any_pair
def test_what_a_highest_cursor_would_miss(shop, copy):
    shop.sql(ORDERS, "insert into o values (1, 1, 10), (2, 2, 20), (3, 3, 30), (4, 4, null), (5, 5, 50), (6, 6, 50)")
    assert replicate(shop, copy) == {"o": (6, 0, 0)}
    for database, statement, counts in [
        (shop, "select 1", (0, 0, 0)),
        (shop, "update o set v = 40 where id = 4", (0, 1, 0)),  # a null cursor
        (shop, "update o set v = 60 where id = 6", (0, 1, 0)),  # within the same tick
        (shop, "insert into o values (7, 7, 1)", (1, 0, 0)),  # committed late
        (shop, "update o set v = 0, stamp = 11 where id = 1", (0, 1, 0)),
        (shop, "update o set v = 0, stamp = 2 where id = 3", (0, 1, 0)),  # restored from a backup
        (shop, "update o set id = 8 where id = 2", (1, 0, 1)),
        (copy, "delete from o where id = 1", (1, 0, 0)),
        (copy, "insert into o values (9, 9, 99)", (0, 0, 1)),
        (copy, "alter table o drop column v", (0, 7, 0)),
        (copy, "drop table o", (7, 0, 0)),
        (shop, "delete from o", (0, 0, 7)),
        (shop, "insert into o values (1, 1, 1)", (1, 0, 0)),
    ]:
        database.sql(statement)
        assert replicate(shop, copy) == {"o": counts}, statement
        assert_equal(shop, copy, columns="id, v, stamp")


@any_pair
def test_only_keys_and_changed_rows_are_sent(shop, copy, sent):
    shop.sql(ORDERS, f"insert into o values {', '.join(f'({n}, 0, {n})' for n in range(50))}")
    replicate(shop, copy)
    shop.sql(
        "update o set v = 1, stamp = 60 where id = 5", "insert into o values (70, 1, 3)", "delete from o where id = 9"
    )
    assert replicate(shop, copy) == {"o": (1, 1, 1)}
    assert sent == [(3, 50), (2, 50), (3, 3)]
    assert_equal(shop, copy)


def test_a_time_in_the_future_hides_no_change(shop, copy):
    shop.sql("create table o (id integer primary key, v, stamp date)")
    shop.sql("insert into o values (1, 1, '2024-01-01'), (2, 2, '2024-01-01'), (3, 3, '9999-12-31')")
    replicate(shop, copy)
    shop.sql("update o set v = 5")
    assert replicate(shop, copy) == {"o": (0, 3, 0)}


def test_keys_that_the_source_spells_in_its_own_way(shop, copy):
    shop.sql("create table o (id timestamp, line text, v, stamp integer, primary key (id, line))")
    shop.sql("insert into o values ('2024-01-01T09:00', 'a', 1, 5), ('2024-01-01T09:00', 'A', 1, 6)")
    replicate(shop, copy)
    shop.sql("insert into o values ('2024-01-02T09:00', 'a', 2, 1)", "delete from o where line = 'A'")
    assert replicate(shop, copy) == {"o": (1, 0, 1)}
    assert copy.read("o").sort("id").rows() == [
        (datetime(2024, 1, day, 9), "a", day, stamp) for day, stamp in [(1, 5), (2, 1)]
    ]


@any_pair
def test_other_tables_are_replaced(shop, copy):
    shop.sql("create table log (v integer)", "insert into log values (1), (1), (null)")
    shop.sql("create table k (id integer primary key, v integer)", "insert into k values (1, 1), (2, 2)")
    shop.sql("create table unused (id integer primary key, stamp date)")
    assert replicate(shop, copy) == {"k": (2, 0, 0), "log": (3, 0, 0), "unused": (0, 0, 0)}
    shop.sql("insert into log values (1)", "delete from log where v is null", "update k set v = 3 where id = 1")
    assert replicate(shop, copy) == {"k": (0, 1, 0), "log": (1, 0, 1), "unused": (0, 0, 0)}
    for table in ("k", "log", "unused"):
        assert_equal(shop, copy, table)


@any_pair
def test_columns_follow_the_source(shop, copy, caplog):
    shop.sql(ORDERS, "insert into o values (1, 1, 1), (2, 2, 2), (3, 3, 3)")
    replicate(shop, copy)
    shop.sql("alter table o add column n integer default 7")
    assert replicate(shop, copy) == {"o": (0, 3, 0)}
    assert_equal(shop, copy)
    shop.sql("alter table o rename column v to w")
    replicate(shop, copy)
    assert copy.sql("select v, w from o order by id") == [(None, 1), (None, 2), (None, 3)]
    assert "has no column 'v', so its values" in caplog.text
    assert replicate(shop, copy) == {"o": (0, 0, 0)}
    shop.sql("alter table o add column v text", "update o set v = '007'")
    replicate(shop, copy)
    assert_equal(shop, copy, columns="id, v, w, n, stamp")
    assert "column 'v' of table o in" in caplog.text


@between("sqlite duckdb", slow=["sqlite postgres"])
def test_a_value_that_the_copy_cannot_hold_changes_its_type(shop, copy):
    shop.sql(
        "create table o (id integer primary key, v, stamp integer)", "insert into o values (1, null, 1), (2, null, 2)"
    )
    replicate(shop, copy)
    for stamp, (value, values) in enumerate([(1, [1, None]), (1.5, [1.5, None]), ("'x'", ["x", None])], 3):
        shop.sql(f"update o set v = {value}, stamp = {stamp} where id = 1")
        assert replicate(shop, copy) == {"o": (0, 1, 0)}
        assert copy.read("o").sort("id")["v"].to_list() == values


def test_text_beside_times_keeps_its_spelling(shop, copy):
    shop.sql("create table o (id integer primary key, due timestamp, stamp integer)")
    shop.sql("insert into o values (1, 'never', 1), (2, null, 2), (3, null, 3)")
    replicate(shop, copy)
    shop.sql("insert into o values (4, '2024-01-01T09:00', 4)")
    replicate(shop, copy)
    assert_equal(shop, copy)


@between(slow=["mysql duckdb", "mysql postgres"])
def test_mysql_types(shop, copy):
    columns = "paid boolean, doc json, size enum('s', 'm'), big bigint unsigned, p decimal(6,2), span time, raw blob"
    shop.sql(f"create table o (id varchar(9) primary key, stamp timestamp(6) null, {columns})")
    insert = "insert into o values ('{}', '{}', true, '[1]', 'm', 18446744073709551615, 1.5, '30:00:00', 'x')"
    for id, stamp in [("a", "2024-02-01"), ("b", "2024-01-01")]:
        shop.sql(insert.format(id, stamp))
        assert replicate(shop, copy) == {"o": (1, 0, 0)}
    assert replicate(shop, copy, cursor=None) == {"o": (0, 0, 0)}
    assert copy.read("o").sort("id").rows() == shop.read("o").rows()
    assert copy.read("o")["paid"].dtype == pl.Boolean


@between("postgres duckdb")
def test_infinity_stays_a_time_in_duckdb(shop, copy):
    shop.sql("create table o (id integer primary key, due timestamptz, stamp integer)")
    shop.sql("insert into o values (1, 'infinity', 1), (2, now(), 2)")
    replicate(shop, copy)
    shop.sql("insert into o values (3, now(), 3)")
    assert replicate(shop, copy) == {"o": (1, 0, 0)}
    assert replicate(shop, copy, cursor=None) == {"o": (0, 0, 0)}
    assert copy.sql("select id from o where due > now()") == [(1,)]


def test_a_table_that_an_earlier_job_makes_is_waited_for(project, shop, copy):
    shop.sql(ORDERS)
    new = {"database": shop.url, "table": "new"}
    jobs = {
        "make": ["slowly", {"write": new}],
        "raw": [step(shop, copy)],
        "use": [{"read": new | {"database": copy.url}}],
    }

    def slowly():
        time.sleep(0.3)
        return [{"v": 1}]

    config = {"execution": {"parallel": 3}, "pipeline": [{name: steps} for name, steps in jobs.items()]}
    assert len(project.result(json.dumps(config), slowly)) == 1


@any_pair
def test_the_primary_key_follows_the_source(shop, copy):
    shop.sql(ORDERS, "insert into o values (1, 1, 1)")
    replicate(shop, copy)
    with pytest.raises(Exception, match=r"(?i)unique|duplicate"):
        copy.sql("insert into o values (1, 2, 2)")
    shop.sql("drop table o", "create table o (id integer, v integer, stamp integer, primary key (id, v))")
    shop.sql("insert into o values (1, 1, 1), (1, 2, 1)")
    assert replicate(shop, copy) == {"o": (1, 0, 0)}
    assert_equal(shop, copy)


def test_another_source_is_compared_whole(shop, copy, make_db, caplog):
    other = make_db("sqlite", "other")
    for value, source in enumerate([shop, other]):
        source.sql(ORDERS, f"insert into o values (1, {value}, 1), (2, 2, 2), (3, 3, 3)")
        replicate(source, copy)
    assert_equal(other, copy)
    assert "was a copy of table o in shop.db" in caplog.text


def test_two_sources_do_not_share_a_copy(shop, copy, make_db):
    other = make_db("sqlite", "other")
    for value, source in enumerate([shop, other]):
        source.sql(ORDERS, f"insert into o values (1, {value}, 1)")
    with pytest.raises(StepError, match="give each source its own `schema`"):
        shop.run([step(shop, copy), step(shop, copy), step(other, copy)])
    assert_equal(shop, copy)


@between("postgres sqlite")
def test_another_search_path_is_another_source(shop, copy):
    url = shop.url
    for value, schema in enumerate("ab"):
        shop.sql(f"create schema {schema}")
        shop.url = f"{url}?options=-csearch_path%3D{schema}"
        shop.sql(ORDERS, f"insert into o values (1, {value}, 1), (2, 2, 2), (3, 3, 3)")
        replicate(shop, copy)
        assert_equal(shop, copy)


def test_a_table_that_was_no_copy_is_not_replaced_silently(shop, copy, caplog):
    shop.sql(ORDERS)
    copy.sql(ORDERS, "insert into o values (1, 1, 1)")
    assert replicate(shop, copy) == {"o": (0, 0, 1)}
    assert "was no copy, and 1 of its rows" in caplog.text


@between("sqlite sqlite", slow=["sqlite duckdb"])
def test_a_key_with_nulls_is_none(shop, copy):
    shop.sql("create table o (id text primary key, v integer, stamp integer)")
    for statement in [
        "insert into o values ('a', 1, 8), ('b', 1, 9)",
        "insert into o values (null, 1, 1), (null, 2, 2)",
        "insert into o values (null, 1, 1)",
        "delete from o where v = 2",
        "delete from o where id is null",
    ]:
        shop.sql(statement)
        replicate(shop, copy)
        assert_equal(shop, copy)


@pytest.mark.parametrize(("row", "cursor"), [("'1', 2, 9", "stamp"), ("'1', 1, 1", "stamp"), ("'1', 1, 1", None)])
@between("sqlite duckdb")
def test_two_keys_that_would_be_one_are_an_error(shop, copy, row, cursor):
    shop.sql("create table o (id primary key, v integer, stamp integer)")
    shop.sql("insert into o values (1, 1, 1), ('a', 0, 7), ('b', 0, 8)")
    replicate(shop, copy)
    shop.sql(f"insert into o values ({row})")
    with pytest.raises(StepError, match=r"would have 3 rows, and its source has 4|(?i:duplicate)"):
        replicate(shop, copy, cursor=cursor)
    assert copy.sql("select v from o where id = '1'") == [(1,)]


@pytest.mark.parametrize(("kind", "values"), [("boolean", (1, 0)), ("", (1, 2.5)), ("decimal(6,2)", (1, 2.5))])
def test_numbers_beside_text_keep_their_spelling(shop, copy, kind, values):
    shop.sql(f"create table o (id integer primary key, v {kind}, stamp integer)")
    shop.sql("insert into o values (1, 'unknown', 1), (2, null, 2), (3, null, 3)")
    replicate(shop, copy)
    shop.sql("insert into o values (4, {}, 4), (5, {}, 5)".format(*values))
    replicate(shop, copy)
    assert copy.sql("select v from o where id > 3 order by id") == [(str(value),) for value in values]


JOINED = {
    "bigint": ["9223372036854775807", "-1", "-9223372036854775808"],
    "smallint": ["1"],
    "oid": ["4294967295"],
    "date": ["0001-01-01", "9999-12-31", "infinity", "-infinity", "0001-12-31 BC", "10000-01-01"],
    "timestamp(3)": ["1969-12-31 23:59:59.999", "-infinity"],
    "timestamptz": ["9999-12-31 23:59:59.999999+00", "2024-01-01 00:00+05:30", "infinity"],
    "text": ["", 'é,"\n', "a\x1fb", "\x1e"],
    "char(3)": ["a"],
    "boolean": ["t", "f"],
    "real": ["0.1", "Infinity"],
    "numeric(6,2)": ["-1.5", "NaN"],
    "inet": ["10.0.0.1"],
    "json": ["null"],
    "pair": ["(,)"],
}


@pytest.mark.parametrize("kind", JOINED)
def test_pages_give_what_copy_gives(postgres, monkeypatch, kind):
    """Each value is in a page of its own, which it shares with a null in every other case."""
    monkeypatch.setattr(postgres_pages, "_PAGES", 1)
    rows = [row for value in JOINED[kind] for row in [f"'{value}'"] * 3 + ["null"]]
    postgres.sql(
        "create type pair as (a int, b int)", f"create table o (id serial, v {kind}, pad char(330) default '')"
    )
    postgres.sql("alter table o set (fillfactor = 10)", f"insert into o (v) values ({'), ('.join(rows)}), (null)")
    with snapshot(postgres.url, postgres.project.folder, ["o"]) as source, source.reading() as database:
        types, query = database.column_types("o"), Sql(("select * from o",))
        batches = database.bulk_table("o", list(types), list(types.values()))
        assert (
            batches
            and len(rows) // 2 < database.execute("select count(distinct (ctid::text::point)[0]) from o").scalar()
        )
        joined, copied = (fetch(database, "", query, types, way).collect().sort("id") for way in (batches, None))
    assert_frame_equal(joined, copied, check_exact=True)


TYPES = {
    "uuid": "gen_random_uuid()",
    "jsonb": """'{"a": [1, 2.50]}'""",
    "json": """'{"b":1,  "b":2}'""",
    "integer[]": "'[0:1][0:0]={{1},{null}}'",
    "character varying(5)[]": """'{"a,b",NULL,"NULL"}'""",
    "numeric": "1.50",
    "numeric(60,20)": "1e39 + 1e-20",
    "numeric(6,2)": "'NaN'",
    "smallint": "1",
    "real": "0.1",
    "character(3)": "'a'",
    "text": "''",
    "interval": "'1 month -2 days 25:00'",
    "time with time zone": "'09:00+02'",
    "timestamp(3) with time zone": "'infinity'",
    "date": "'0044-03-15 BC'",
    "bytea": r"'\x00ff'",
    "inet": "'10.0.0.1/8'",
    "int4range": "'[1,5)'",
    "bit(3)": "'101'",
    "money": "1.25",
}


@postgres_only
def test_postgres_keeps_its_declared_types(shop, copy):
    columns = ", ".join(f"c{place} {kind}" for place, kind in enumerate(TYPES))
    shop.sql("create type mood as enum ('ok', 'sad')", "create domain small as numeric(3,1)")
    shop.sql(f"create table o (id uuid primary key, stamp timestamptz, {columns}, m mood, ms mood[], d small)")
    insert = f"insert into o values (gen_random_uuid(), '{{}}', {', '.join(TYPES.values())}, 'ok', '{{sad}}', 1)"
    shop.sql(
        insert.replace("{}", "2024-01-02", 1), "insert into o (id, stamp) values (gen_random_uuid(), '2024-01-03')"
    )
    assert replicate(shop, copy) == {"o": (2, 0, 0)}
    shop.sql(insert.replace("{}", "2024-01-01", 1))
    assert replicate(shop, copy) == {"o": (1, 0, 0)}
    assert replicate(shop, copy, cursor=None) == {"o": (0, 0, 0)}
    assert_equal(shop, copy, columns="o::text")
    types = "select format_type(atttypid, atttypmod) from pg_attribute where attrelid = 'o'::regclass and attnum > 2"
    assert [kind for (kind,) in copy.sql(f"{types} order by attnum")] == [*TYPES, "text", "text[]", "numeric(3,1)"]
    shop.sql("alter table o alter c8 type numeric(8,3) using c8 / 8.0")
    assert replicate(shop, copy) == {"o": (0, 2, 0)}
    assert_equal(shop, copy, columns="o::text")


@between("postgres duckdb", slow=["postgres sqlite", "postgres mysql"])
def test_postgres_types_in_other_databases(shop, copy):
    shop.sql(
        "create table o (id uuid primary key, stamp date, doc jsonb, tags int[], price numeric(6,2), span interval)"
    )
    shop.sql("""insert into o values (gen_random_uuid(), '2024-01-01', '{"a": 1}', '{1,2}', 1.5, '1 month')""")
    assert replicate(shop, copy) == {"o": (1, 0, 0)}
    assert replicate(shop, copy) == replicate(shop, copy, cursor=None) == {"o": (0, 0, 0)}
    tags = [1, 2] if "duckdb" in copy.url else "[1,2]"
    assert copy.read("o").row(0) == (
        str(shop.sql("select id from o")[0][0]),
        date(2024, 1, 1),
        '{"a": 1}',
        tags,
        Decimal("1.50"),
        "1 mon",
    )
    if "duckdb" in copy.url:
        assert [row[1] for row in copy.sql("describe o")][:3] == ["UUID", "DATE", "JSON"]


@between("sqlite sqlite", "postgres sqlite", slow=["mysql sqlite"])
def test_all_tables_are_of_one_moment(shop, copy, monkeypatch):
    shop.sql(*["pragma journal_mode = wal"] * shop.is_sqlite, ORDERS, "create table p (v integer)")
    reading = Snapshot.reading

    def write_first(snapshot):
        shop.sql("insert into o select count(*), 0, count(*) from o", "insert into p values (1)")
        return reading(snapshot)

    with monkeypatch.context() as patch:
        patch.setattr(Snapshot, "reading", write_first)
        for _ in range(3):
            before = len(shop.sql("select * from p"))
            replicate(shop, copy)
            assert len(copy.sql("select * from o")) == len(copy.sql("select * from p")) == before


@between("postgres sqlite")
def test_a_table_is_not_truncated_under_the_snapshot(shop, copy, monkeypatch):
    shop.sql("create table p as select 1 as v")
    reading = Snapshot.reading

    def truncate_first(snapshot):
        with pytest.raises(psycopg.errors.LockNotAvailable):
            shop.sql("set lock_timeout = 10", "truncate p")
        return reading(snapshot)

    monkeypatch.setattr(Snapshot, "reading", truncate_first)
    assert replicate(shop, copy) == {"p": (1, 0, 0)}


@postgres_only
def test_failing_tables_do_not_stop_the_others(shop, copy):
    shop.sql(
        "create table b as select 0 as v", "create view a as select 1 / v as v from b", "create table c as table b"
    )
    copy.sql("create table b (v integer check (v > 0))", "insert into b values (1)")
    with pytest.raises(StepError, match=r"(?s)2 of 3 tables could not.*a: .*division by zero.*b: .*check constraint"):
        replicate(shop, copy, tables=["a", "*"])
    assert (copy.sql("table b"), copy.sql("table c")) == ([(1,)], [(0,)])


@between("postgres sqlite")
def test_which_tables_are_copied(shop, copy):
    shop.sql("create schema sales", "create table sales.s (v int)", "create table sales.tmp_s (v int)")
    shop.sql("create table t (v int) partition by list (v)", "create table t_1 partition of t for values in (1)")
    shop.sql('create table "Tmp_a" (v int)', "create table pipecfg_marks (v int)", "create view w as table t")
    for tables, found in [
        ("*", ["Tmp_a", "t"]),
        ("!tmp_*", ["t"]),
        (["w", "T", "public.t"], ["w", "t"]),
        (["*.*", "!tmp_*"], ["t", "sales.s"]),
    ]:
        assert list(replicate(shop, copy, tables=tables)) == found


def test_through_a_pooler(pooled, copy):
    pooled.sql(ORDERS, "insert into o values (1, 1, 1)")
    assert [replicate(pooled, copy) for _ in range(2)] == [{"o": (1, 0, 0)}, {"o": (0, 0, 0)}]


def test_within_one_database(postgres):
    postgres.sql(ORDERS, "insert into o values (1, 1, 1)")
    with pytest.raises(ConfigError, match="copied onto themselves"):
        replicate(postgres, postgres, schema="Public")
    assert replicate(postgres, postgres, schema="raw") == {"o": (1, 0, 0)}
    assert postgres.sql("table raw.o") == [(1, 1, 1)]


@between("sqlite postgres", "postgres duckdb", slow=["mysql mysql"])
def test_tables_side_by_side(project, shop, copy):
    shop.sql(*(f"create table t{n} as select {n} as v" for n in range(6)))
    config = json.dumps({"pipeline": [step(shop, copy, schema=None if "mysql" in copy.url else "raw")]})
    rows = project.json(config, "--parallel", "4")
    assert rows == [{"table": f"t{n}", "added": 1, "changed": 0, "deleted": 0} for n in range(6)]


def test_a_cursor_that_no_table_has(shop, copy, caplog):
    shop.sql(ORDERS)
    replicate(shop, copy, cursor="ta")
    assert "no table has both a primary key and the column 'ta'" in caplog.text


def test_a_role_without_a_table_of_marks(shop, postgres, clerk, caplog):
    shop.sql(ORDERS, "insert into o values (1, 1, 1), (2, 2, 2)")
    postgres.sql(ORDERS, "grant all on o to public")
    assert replicate(shop, clerk) == {"o": (2, 0, 0)}
    shop.sql("update o set v = 5 where id = 1")
    assert replicate(shop, clerk) == {"o": (0, 1, 0)}
    assert "all rows are compared" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tables": "ordres"}, "no table 'ordres' in shop.db. Did you mean 'orders'"),
        ({"tables": ["x*"]}, "no table of shop.db matches x"),
        ({"tables": []}, "'tables' is empty"),
        ({"to": "sqlite:///./shop.db", "schema": "raw"}, "are the same file"),
        ({"from": "sqlite:///shp.db"}, "no database file shp.db"),
    ],
)
def test_faults(shop, copy, arguments, message):
    shop.sql("create table orders (v)")
    with pytest.raises(ConfigError, match=message):
        replicate(shop, copy, **arguments)
    assert not (shop.project.folder / "copy.db").exists()


@pytest.mark.parametrize("argument", ["from", "to"])
def test_confinement(project, shop, copy, argument):
    shop.sql(ORDERS)
    outside = project.folder.parent / "outside.db"
    shutil.copy(project.folder / "shop.db", outside)
    before = outside.read_bytes()
    with confined(Confinement(project.folder)), pytest.raises(ConfigError) as caught:
        replicate(shop, copy, **{argument: f"sqlite:///{outside}"})
    assert caught.value.refused and outside.read_bytes() == before


def test_two_items_of_a_loop_do_not_share_a_copy(shop, copy):
    shop.sql(ORDERS)
    with pytest.raises(StepError, match="two items of the loop"):
        shop.run([step(shop, copy) | {"foreach": [1, 2]}])


PROJECT = """
include: [marts.yaml, raw.yaml]
tests:
  - {job: mart, given: {raw.o: [{v: 5}]}, expect: [{v: 5}]}
"""


def test_its_tables_are_known_before_the_run(project, shop):
    shop.sql(ORDERS, "insert into o values (1, 2, 3)", "create table tmp (v)")
    project.write(
        "raw.yaml",
        json.dumps({"pipeline": [{"raw": [step(shop, shop, to="sqlite:///w.db", tables="!tmp", schema="raw")]}]}),
    )
    project.write("marts.yaml", "pipeline:\n  - mart: [read: {database: 'sqlite:///w.db', table: raw.o}, select: v]")
    graph = project.command("graph", PROJECT).stdout
    assert "raw.o" in graph and "any table" not in graph and '("tmp' not in graph
    assert project.command("test", PROJECT).stdout.endswith("1 passed, 0 failed\n")
    assert not (project.folder / "w.db").exists()
    assert project.json(PROJECT) == [{"v": 2}]


@between("sqlite sqlite", slow=["sqlite postgres"])
def test_a_preview_changes_nothing(project, shop, copy):
    shop.sql(ORDERS, "insert into o values (1, 1, 1), (2, 2, 2)")
    replicate(shop, copy)
    shop.sql("delete from o where id = 1", "update o set v = 5, stamp = 3")
    config = json.dumps({"pipeline": [step(shop, copy, cursor="stamp")]})
    done = project.command("diff", config, "--format", "json")
    assert '"removed": 1' in done.stdout and '"changed": 1' in done.stdout, done.stderr
    assert copy.sql("select v from o order by id") == [(1,), (2,)]


def test_a_retry_and_a_resume_finish_the_failed_table(project, shop, copy):
    shop.sql(ORDERS, "insert into o values (1, 0, 1)", "create table p as select 1 as v")
    copy.sql("create table o (id integer primary key, v integer check (v > 0), stamp integer)")
    config = json.dumps({"pipeline": [step(shop, copy) | {"retry": {"max_attempts": 2, "backoff": "none"}}]})
    assert "1 of 2 tables could not be replicated: o:" in project.command("run", config).stderr
    shop.sql("update o set v = 1")
    assert [row["added"] for row in project.json(config, "--resume")] == [1, 0]


def test_a_load_may_read_or_take_over_a_copy(shop, copy):
    shop.sql(ORDERS, "insert into o values (1, 1, 1)")
    load = {"read": {"database": copy.url, "table": "o"}, "incremental": "stamp"}
    for stamp in (2, 3):
        shop.sql(f"update o set stamp = {stamp}")
        shop.run(
            [step(shop, copy), load, {"write": {"database": copy.url, "table": "h", "mode": "upsert", "key": "stamp"}}]
        )
    assert copy.sql("select stamp from h order by stamp") == [(2,), (3,)]
    load["read"]["database"] = shop.url
    assert shop.run([load, {"write": {"database": copy.url, "table": "o", "mode": "upsert", "key": "id"}}]).height == 1


@pytest.mark.parametrize("key_size", [0, 1])
def test_a_difference_in_parts(monkeypatch, key_size):
    monkeypatch.setattr(difference, "_PART_BYTES", 1000)
    chance = random.Random(key_size)
    new, old = (
        [(id if key_size else id % 7, chance.choice([None, 1, 2])) for id in chance.sample(range(120), 90)]
        for _ in "ab"
    )
    frames = (
        pl.LazyFrame(rows, {"*": kind, "v": pl.Int64}, orient="row")
        for rows, kind in [(new, pl.Int64), (old, pl.Float64)]
    )
    found = Difference(*frames, key_size)
    assert Counter(found.rows.collect().rows()) == Counter(new) - Counter(old)
    gone = dict(old).keys() - dict(new).keys() if key_size else list((Counter(old) - Counter(new)).elements())
    assert (found.added, found.deleted) == (len(gone), len(gone))
    assert not key_size or set(found.deleted_keys.collect().to_series()) == gone


@pytest.mark.parametrize("collide", [False, True])
def test_a_difference_goes_by_values_and_not_by_their_hashes(monkeypatch, collide):
    if collide:
        monkeypatch.setattr(pl.DataFrame, "hash_rows", lambda rows: pl.zeros(rows.height, pl.UInt64, eager=True))
    same = {
        "id": [1, 2, 3],
        "none": [None] * 3,
        "float": [float("nan"), None, 0.5],
        "record": [{"a": None}, None, None],
    }
    new, old = (pl.LazyFrame({**same, "list": [[None, "a"], None, last]}) for last in ([], None))
    found = Difference(new, old.reverse(), 1)
    assert (found.added, found.changed, found.deleted, found.rows.collect()["id"].to_list()) == (0, 1, 0, [3])
