"""DuckDB and MySQL keep the promises that the tests of SQLite and PostgreSQL hold."""

from decimal import Decimal

import polars as pl
import pytest

from pipecfg import StepError
from pipecfg.databases.read import describe
from pipecfg.protocols import Sql
from tests.databases import test_marks, test_planned_writes, test_pushdown, test_resource, test_retries
from tests.databases.test_marks import add, at
from tests.databases.test_pushdown import READ, fetched  # noqa: F401 - a fixture

pytestmark = pytest.mark.slow

test_names_that_look_like_sql = test_planned_writes.test_names_that_look_like_sql
test_nulls_get_a_type_later = test_planned_writes.test_a_column_of_nulls_gets_the_type_of_its_first_values
test_a_filled_column_stays_text = test_planned_writes.test_a_column_that_someone_has_filled_stays_text
test_only_one_run_writes = test_marks.test_of_runs_that_read_one_mark_only_one_writes
test_a_view_keeps_its_mark = test_marks.test_a_view_that_is_made_again_keeps_its_mark
test_only_what_is_needed_is_fetched = test_pushdown.test_only_the_needed_rows_and_values_are_fetched
test_a_models_types_come_back = test_resource.test_every_type_comes_back


@pytest.fixture(params=["duck", "mysql"])
def db(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(("how", "lands"), [("retry", True), ("retry", False), ("load", True)])
def test_a_write_whose_commit_fails_takes_effect_once(db, monkeypatch, how, lands):
    test_retries.test_a_commit_that_fails(db, monkeypatch, "write", how, lands, then_down=True)


def test_a_mark_in_text_is_pushed_down(db, fetched):  # noqa: F811
    test_pushdown.test_a_database_is_asked_from_the_mark(db, fetched, {"table": "t"}, "2024-01-{:02}T12:00:00Z".format)


def test_a_mark_belongs_to_the_real_table(db):
    db.sql("create table t (n int, other int)")
    add(db, 1, None, "a")
    db.sql("delete from t", "alter table t drop column other")
    db.write({"n": [0.5]}, mode="append", new_columns="add")
    db.write({"n": ["text"], "more": [1]}, mode="replace")
    db.write({"else": [1]}, mode="replace")
    assert at(db, "T").read() == {"m": "a"}
    db.sql("alter table t rename to u", "create table t (n int)")
    assert (at(db).read(), at(db, "u").read()) == ({}, {"m": "a"})
    db.sql("drop table u", "create table u (n int)")
    assert at(db, "u").read() == {}


def test_widening_and_replacing_keep_what_a_table_had(db):
    db.sql("create table t (id int primary key, n int not null default 7 check (n > 0), s varchar(3), old int)")
    db.sql("create unique index by_s on t (s)", "insert into t values (1, 1, 'a', 1)")
    db.write({"id": [2**40], "n": [0.5], "s": ["longer"], "old": [2]}, mode="upsert", key="id", new_columns="add")
    assert db.read().sort("id").rows() == [(1, 1.0, "a", 1), (2**40, 0.5, "longer", 2)]
    for id, n, s in [("aa", 1, "xy"), ("ab", None, "xy"), ("ab", -1, "xy"), ("ab", 1, "xx")]:
        with pytest.raises(StepError, match=r"(?i)duplicate|null|constraint"):
            db.write({"id": list(id), "n": [1, n], "s": list(s)}, mode="replace")
    assert db.read().height == 2
    db.write({"id": ["a", "A"], "s": ["x", "y"]}, mode="replace")
    assert db.read().sort("s").rows() == [("a", 7.0, "x"), ("A", 7.0, "y")]


def test_a_filter_means_the_same_when_it_is_pushed(db, fetched):  # noqa: F811
    text = "text collate nocase" if db.url.startswith("duckdb") else "varchar(9) character set latin1"
    db.sql(
        f"create table t (id int primary key, s {text}, x float, m decimal(6,2), d date)",
        "create index by_s on t (s)",
        "insert into t values (1, 'b', 0.7, 1.5, '2024-03-01'), (2, 'B', 1, 1.49, '2024-02-29'), "
        "(3, null, null, null, null), (4, 'a ', -1, 2, '2024-03-09'), (5, 'é', 2, 0, '2023-01-01')",
    )
    whole = db.run([READ | {"store": "all"}])
    for condition in ["s = 'b'", "s < 'a'", "s > 'a'", "s in ('é', '猫')", "x >= 0.7", "m >= 1.5", "d < '2024-03-01'"]:
        assert db.run([READ, {"filter": condition}]).rows() == db.run([{"filter": condition}], whole).rows() != []
    assert fetched[-1].height == 2


def test_the_columns_are_known_before_the_run(db):
    db.write({"id": [1], "s": ["a"], "m": [Decimal("1.5")]})
    assert describe(db.url, db.project.folder, "T", None) == dict(db.read().schema)
    query = Sql(("select id, s as id from t where id > ", " order by 1 limit 5; -- all"), (0,))
    assert describe(db.url, db.project.folder, None, query) == {"id": pl.Int64, "id_2": pl.String}


@pytest.mark.parametrize("kind", ["duck", "mysql", "postgres"])
def test_a_load_makes_its_schema(request, kind):
    db = request.getfixturevalue(kind)
    schema = f"{db.url.rpartition('/')[2]}_raw" if kind == "mysql" else "shop"  # as DuckDB's file is named
    for ids, name in [([1], schema), ([1, 2], schema.upper())]:
        write = {"write": {"database": "${db}", "table": f"{name}.t", "mode": "append"}}
        db.run([{"use": {"value": [{"id": id} for id in ids]}, "incremental": "id"}, write])
    db.write({"id": [3.5]}, f"{schema}.t", mode="upsert", key="id", new_columns="add")
    found = db.read(f"{schema}.t")["id"].to_list()
    if kind == "mysql":
        db.sql(f"drop database {schema}")
    assert found == [1, 2, 3.5]
