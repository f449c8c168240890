import json
import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import uuid4

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sqlalchemy import make_url

from pipecfg import PipelineError, StepError
from pipecfg.databases.marks import Marks
from pipecfg.errors import CannotKeepMarks, DataError
from tests.databases.conftest import MySqlDb
from tests.databases.test_marks import add, at, load

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("modes", ["", "?sql_mode=ANSI_QUOTES,NO_BACKSLASH_ESCAPES"])
def test_each_type_comes_back(mysql, modes):
    mysql.url += modes
    values = [-(2**63), 1e-320, 0.1 + 0.2, "🙂\\'\0\r\n%s\\", True, Decimal("1.50"), date(1, 1, 1), b"\0\xff'"]
    values += [datetime(9999, 12, 31, 1, 2, 3, 4), datetime(2024, 10, 27, 0, 30, tzinfo=UTC), timedelta(-2, 1800, 1)]
    rows = pl.DataFrame({f"c{place}": [value, None] for place, value in enumerate(values)})
    more = rows.with_columns(clock=time(1, 2, 3), items=[1])
    for mode in ("create", "append", "replace"):
        mysql.write(more, mode=mode)
    expected = rows.with_columns(clock=timedelta(seconds=3723), items=pl.lit("[1]"))
    assert_frame_equal(mysql.read(), expected, check_exact=True)


def test_a_float_has_all_its_digits(mysql):
    mysql.sql("create table t (id int, x float)", "insert into t values (1, 1234567.5), (2, 0.1), (3, null)")
    assert mysql.read()["x"].to_list() == [1234567.5, 0.1, None]
    query = "select x, x from t where id < ${n} order by id desc"
    assert mysql.query(query, n=3).rows() == [(0.1, 0.1), (1234567.5, 1234567.5)]
    assert mysql.query("with a as (select * from t) select x from a order by x desc limit 1").item() == 1234567.5


def test_no_value_is_changed_to_fit(mysql):
    unfit = {
        "varchar(3)": "abc ",
        "char(3)": "a ",
        "tinytext": "é" * 200,
        "varchar(3) character set latin1": "猫",
        "enum('a', 'b')": "A",
        "set('a', 'b')": "b,a",
        "int unsigned": -1,
        "mediumint": 2**23,
        "year": 24,
        "float": 16777217,
        "double(6,2)": 1.005,
        "double": float("inf"),
        "binary(2)": b"a",
        "datetime": datetime(2024, 1, 1, microsecond=1),
        "time": timedelta(milliseconds=1),
        "timestamp null": datetime(1960, 1, 1, tzinfo=UTC),
    }
    mysql.url += "?sql_mode=NO_ENGINE_SUBSTITUTION"
    mysql.sql(f"create table t ({', '.join(f'c{place} {kind}' for place, kind in enumerate(unfit))})")
    for place, value in enumerate(unfit.values()):
        with pytest.raises(StepError, match=rf"['`]c{place}['`]"):
            mysql.write({f"c{place}": [value]}, mode="append")
    mysql.write({"c4": ["b"], "c5": ["a,b"], "c8": [2024], "c10": [1.25]}, mode="append")
    assert mysql.sql("select c4, c5, c8, c10 from t") == [("b", "a,b", 2024, 1.25)]


def test_an_id_of_zero_and_an_unsigned_one_stay(mysql):
    mysql.sql("create table t (id bigint unsigned auto_increment primary key)")
    mysql.write({"id": pl.Series([0, 2**64 - 2], dtype=pl.UInt64)}, mode="append")
    assert mysql.sql("select id from t") == [(0,), (2**64 - 2,)]


def test_text_keys_are_told_apart(mysql):
    keys = ["a", "A", "a ", "ä", "x" * 768]
    for n in (1, 2):
        mysql.write({"k": keys, "n": [n] * 5}, mode="upsert", key="k")
    assert sorted(mysql.read().rows()) == [(key, 2) for key in sorted(keys)]
    with pytest.raises(StepError, match="cannot hold"):
        mysql.write({"k": ["x" * 769], "n": [1]}, mode="upsert", key="k")
    mysql.sql("create table own (k varchar(9) collate utf8mb4_general_ci, n int)")
    with pytest.raises(StepError, match="the key is repeated"):
        mysql.write({"k": ["a", "A"], "n": [1, 2]}, "own", mode="upsert", key="k")


def test_a_write_that_fails_leaves_no_table(mysql):
    mysql.write({"n": [1]}, "old")
    for table in ("new", "old"):
        with pytest.raises(StepError, match="NaN"):
            mysql.write({"x": [float("nan")]}, table, mode="replace")
    assert (mysql.sql("show tables"), mysql.read("old").rows()) == ([("old",)], [(1,)])


def test_what_could_not_be_undone_is_refused(mysql):
    mysql.sql("create table old (n int) engine = MyISAM", "create table t (id int primary key)")
    mysql.sql("create table child (id int, foreign key (id) references t (id) on delete cascade)")
    for table, name, says in [("old", "n", "MyISAM table"), ("t", "id", "those of child"), ("t", "n", "foreign keys")]:
        with pytest.raises(StepError, match=says):
            mysql.write({name: [1]}, table, mode="replace")


def test_a_copy_of_a_table_has_marks_of_its_own(mysql):
    mysql.sql("create table t (n int)")
    add(mysql, 1, None, "a")
    mysql.sql("create table u like t")
    assert at(mysql, "u").read() == {}
    add(mysql, 1, None, "b" * 100_000, "u")
    assert (at(mysql).read(), at(mysql, "u").read()) == ({"m": "a"}, {"m": "b" * 100_000})
    mysql.sql("rename table t to old")
    assert (at(mysql, "old").read(), at(mysql, "u").read()) == ({"m": "a"}, {"m": "b" * 100_000})
    mysql.sql("create table new like old")
    with pytest.raises(DataError, match="'new' and 'old' both have the marks"):
        at(mysql, "new").read()


def test_marks_leave_foreign_keys_and_computed_columns_alone(mysql):
    link = "foreign key ({}) references p (id) on delete set null"
    columns = f"today date as (curdate()), a char(1), b int, n int, x text, y text, {link.format('a')}"
    mysql.sql("create table p (id char(1) primary key)", "create table q (id int primary key)")
    mysql.sql(f"create table t ({columns})")
    add(mysql, 1, None, "a")
    mysql.sql(f"alter table t add {link.format('b').replace(' p ', ' q ')}", "alter table t drop x")
    assert at(mysql).read() == {"m": "a"}


def test_empty_text_is_not_null_in_any_mode(mysql):
    mysql.url += "?sql_mode=EMPTY_STRING_IS_NULL"
    mysql.write({"s": ["", "a", None]})
    assert mysql.run([{"read": {"database": "${db}", "table": "t"}}, {"filter": "s >= ''"}]).rows() == [("",), ("a",)]


def test_a_number_of_over_38_digits_can_be_written_back(mysql):
    mysql.sql("create table t (n decimal(65,30))", "insert into t values (123456789012.5)")
    mysql.write(mysql.read(), mode="append")
    with pytest.raises(StepError, match="cannot hold"):
        mysql.write({"n": [f"0.{'1' * 31}"]}, mode="append")
    assert mysql.sql("select n from t") == [(Decimal("123456789012.5"),)] * 2


def test_a_role_is_told_what_to_have_run(mysql, monkeypatch):
    user = f"clerk_{uuid4().hex[:8]}"
    clerk = MySqlDb(mysql.project, make_url(mysql.url).set(username=user, password="sesame").render_as_string(False))
    mysql.sql("create table t (n int)", f"create user {user} identified by 'sesame'")
    try:
        mysql.sql(f"grant select, insert, delete on t to {user}")
        with pytest.raises(CannotKeepMarks, match="may not create") as caught:
            at(clerk).read()
        mysql.sql(*re.search("once: (.*); (.*)", str(caught.value)).groups())
        assert [load(clerk, ids, mode="append") for ids in ([1], [1, 2])] == [[1], [2]]
        mysql.sql("delete from pipecfg_marks")
        with monkeypatch.context() as patch, pytest.raises(StepError):
            patch.setattr(Marks, "put", None)
            load(clerk, [3], mode="append")
        assert mysql.sql("select n from t") == []
    finally:
        mysql.sql(f"drop user {user}")


def test_statements_that_commit_come_first_in_a_load(mysql):
    def run(sql):
        steps = [{"use": {"value": [{"n": 1}]}, "incremental": "n"}, {"execute": {"database": mysql.url, "sql": sql}}]
        mysql.project.result(json.dumps({"pipeline": steps}))

    create, insert = "create table if not exists t (s text)", r"insert into t values ('a\';b')"
    with pytest.raises(PipelineError, match="commits at 'create'"):
        run(f"{insert}; {create}")
    for _ in range(2):
        run(f"{create}; {insert}")
    assert mysql.sql("select s from t") == [("a';b",)]
