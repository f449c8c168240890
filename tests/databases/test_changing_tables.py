"""`new_columns`, `delete_when`, `where`, lists and records, and `execute`."""

from datetime import date, datetime
from decimal import Decimal

import polars as pl
import pytest

from pipecfg import ConfigError, StepError
from pipecfg.security.confinement import Confinement, confined

UPSERT = {"mode": "upsert", "key": "id"}


def execute(db, sql, **environment):
    return db.run([{"execute": {"database": "${db}", "sql": sql}}], pl.DataFrame({"n": [1]}), **environment)


def test_columns_are_added_and_widened(db):
    db.sql(
        "create table t (id integer primary key, n integer, price decimal(4,1), day date, code varchar(2))",
        "insert into t values (1, 1, 1.5, '2024-01-01', 'ab')",
    )
    new = {"id": [2**40], "n": [2.5], "price": [1234.125], "day": [datetime(2024, 1, 2, 3)], "code": ["long"]}
    with pytest.raises(StepError, match="new_columns: add"):
        db.write(new | {"tier": ["gold"]}, **UPSERT)
    db.write(new | {"tier": ["gold"]}, **UPSERT, new_columns="add")
    assert db.read().rows() == [
        (1, 1.0, Decimal("1.5"), datetime(2024, 1, 1), "ab", None),
        (2**40, 2.5, Decimal("1234.125"), datetime(2024, 1, 2, 3), "long", "gold"),
    ]


@pytest.mark.parametrize("value", ["x", 0.5])
def test_no_type_is_changed_that_would_change_an_old_value(db, value):
    db.write({"n": [2**53 + 1]})
    with pytest.raises(StepError, match="cannot hold"):
        db.write({"n": [value], "more": [1]}, mode="append", new_columns="add")
    assert db.read().to_dicts() == [{"n": 2**53 + 1}]


def test_a_column_is_added_once_its_type_is_known(db):
    for id, score in enumerate([None, None, 5]):
        db.write({"id": [id], "score": [score]}, mode="append", new_columns="add")
    assert db.read().rows() == [(0, None), (1, None), (2, 5)]


def test_widening_keeps_what_is_attached_to_a_sqlite_table(sqlite):
    sqlite.sql(
        "create table t (id integer primary key autoincrement, n integer not null)",
        "create table child (id references t on delete cascade)",
        "create table log (id)",
        "create index by_n on t (n)",
        "create trigger noted after insert on t begin insert into log values (new.id); end",
        "insert into t values (1, 1), (7, 7)",
        "insert into child values (1)",
        "delete from t where id = 7",
    )
    sqlite.write({"n": [0.5]}, mode="append", new_columns="add")
    assert sqlite.sql("select * from t indexed by by_n where n > 0") == [(8, 0.5), (1, 1.0)]
    assert (sqlite.sql("select * from child"), sqlite.sql("select * from log")) == ([(1,)], [(1,), (7,), (8,)])


def test_a_single_precision_column_keeps_its_digits(postgres):
    postgres.sql("create table t (x real)", "insert into t values (0.1)")
    postgres.write({"x": [0.123456789012]}, mode="append", new_columns="add")
    assert postgres.sql("select x from t") == [(0.1,), (0.123456789012,)]


def test_delete_when(db):
    db.sql("create table t (id integer, v text not null)", "insert into t values (1, 'a'), (2, 'b'), (3, 'c')")
    rows = {"id": [1, 2, 4, 5], "v": [None, "B", "d", None], "op": ["delete", None, "insert", "delete"]}
    db.write(rows, **UPSERT, delete_when="op = 'delete'")
    assert sorted(db.read().rows()) == [(2, "B"), (3, "c"), (4, "d")]
    with pytest.raises(StepError, match="repeated"):
        db.write({"id": [2, 2], "v": ["x", "y"], "gone": [True, False]}, **UPSERT, delete_when="gone")


def test_where_replaces_only_its_rows(db):
    db.write({"day": [date(2024, 1, 31), date(2024, 2, 1), date(2024, 2, 9), None], "n": [1, 2, 3, 4]})
    db.write({"day": [date(2024, 2, 5)], "n": [5]}, mode="replace", where="month(day) = 2 or day is null")
    assert db.read()["n"].sort().to_list() == [1, 5]
    with pytest.raises(StepError, match="not true for 2 of the new rows"):
        db.write({"day": [date(2024, 1, 5), None], "n": [6, 7]}, mode="replace", where="day >= '2024-02-01'")
    db.write(db.read().clear(), mode="replace", where="day >= '2024-02-01'")
    assert db.read()["n"].to_list() == [1]


def test_where_goes_by_value_on_sqlite(sqlite):
    sqlite.sql(
        "create table t (at timestamp, k text collate nocase)",
        "insert into t values ('2024-03-01T09:00', 'b'), ('2024-03-01 08:00:00', 'B'), ('2024-03-01T10:00:00', 'a')",
    )
    with pytest.raises(StepError, match="collation"):
        sqlite.write({"k": ["b"]}, mode="replace", where="k = 'b'")
    sqlite.write({"at": [datetime(2024, 3, 1)], "k": ["c"]}, mode="replace", where="at < '2024-03-01 09:30'")
    assert sqlite.sql("select k from t") == [("a",), ("c",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "id > 0"}, "mode: replace"),
        ({"delete_when": "gone"}, "mode: upsert"),
        (UPSERT | {"delete_when": "gone"}, "gone"),
    ],
)
def test_conditions_are_checked(sqlite, options, message):
    with pytest.raises(ConfigError, match=message):
        sqlite.write({"id": [1]}, **options)


def test_lists_and_records(postgres):
    tags = [['a "b"', "c\\", None, "NULL", "{,}"], [], None]
    items = [[{"n": 1, "price": Decimal("12345678901234567890.12")}], [], None]
    rows = {"id": [1, 2, 3], "tags": tags, "days": [[date(2024, 1, 1)], None, []], "items": items}
    rows["owner"] = [{"name": "Zoë", "since": date(2024, 1, 1)}, None, None]
    for options in ({}, UPSERT, {"mode": "replace"}):
        postgres.write(rows, **options)
        assert postgres.sql("select tags, days from t order by id") == list(zip(tags, rows["days"], strict=True))
        assert postgres.sql("select items->0->>'price', owner, pg_typeof(owner)::text from t where id = 1") == [
            ("12345678901234567890.12", {"name": "Zoë", "since": "2024-01-01"}, "jsonb")
        ]
    assert postgres.read().sort("id")["tags"].to_list() == tags


def test_no_item_is_rounded(postgres):
    postgres.sql("create table t (a numeric(3,1)[], b integer[], j jsonb)")
    for rows in ({"a": [[1.25]]}, {"b": [[1.5]]}, {"j": [{"x": float("nan")}]}):
        with pytest.raises(StepError, match="cannot hold"):
            postgres.write(rows, mode="append")
    postgres.write({"a": [[1.5]], "b": [[[1, 2], [3, 4]]], "j": [[1]]}, mode="append")
    assert postgres.sql("select * from t") == [([Decimal("1.5")], [[1, 2], [3, 4]], [1])]


def test_execute_is_one_transaction_with_bound_values(db):
    sql = "create table t (v text); -- one; two\n insert into t values (${v}), ('50%; ${v}');"
    assert execute(db, sql, v="'); drop table t; --").rows() == [(1,)]
    with pytest.raises(StepError, match="missing"):
        execute(db, "delete from t; insert into missing values (1)")
    with pytest.raises(ConfigError, match="leave out 'commit'"):
        execute(db, "delete from t; commit; select 1")
    assert db.sql("select v from t") == [("'); drop table t; --",), ("50%; '); drop table t; --",)]


def test_execute_takes_a_file_with_a_trigger(sqlite):
    sqlite.project.write(
        "setup.sql",
        """
        create table t (n); create table log (word);
        create trigger noted after insert on t begin
          insert into log values (case when new.n > 1 then 'many' end); insert into log values ('end;');
        end;
        insert into t values (${n})
        """,
    )
    execute(sqlite, {"file": "setup.sql"}, n=2)
    assert sqlite.sql("select * from log") == [("many",), ("end;",)]


def test_a_value_is_never_the_body_of_a_block(postgres):
    execute(postgres, "do $$ begin create table t (n int); insert into t values (1); end $$; delete from t")
    with pytest.raises(StepError, match="is a value"):
        execute(postgres, "do $$ begin perform ${v}; end $$", v="1; drop table t")
    assert postgres.sql("select * from t") == []


def test_a_table_is_named_from_the_environment(db):
    names = {"schema": "main" if db.is_sqlite else "public", "name": 'odd"; drop %s table --'}
    execute(db, 'create table "${name}" (v text); insert into "${schema}"."${name}" values (${name})', **names)
    assert db.query('select v from "${schema}"."${name}" where v = "${name}"', **names).rows() == [(names["name"],)]


def test_a_query_of_a_named_table_comes_after_its_writer(project):
    config = """
        environment: {name: t}
        pipeline:
          - make: [use: [{n: 1}], write: {database: "sqlite:///shop.db", table: t}]
          - show: [read: {database: "sqlite:///shop.db", query: 'select * from "${name}"'}]
    """
    assert project.json(config, "--job", "show") == [{"n": 1}]


def test_confined_statements_reach_no_other_file(sqlite, tmp_path):
    with confined(Confinement(sqlite.project.folder)):
        execute(sqlite, "create table t (n integer); insert into t values (1)")
        sqlite.write({"n": [0.5]}, mode="append", new_columns="add")
        with pytest.raises(StepError, match="may not ATTACH"):
            execute(sqlite, "attach ${file} as other", file=str(tmp_path / "other.db"))
        with pytest.raises(ConfigError, match=r"other\.db"):
            sqlite.run([{"execute": {"database": f"sqlite:///{tmp_path}/other.db", "sql": "create table t (n)"}}])
    assert sqlite.sql("select n from t") == [(1,), (0.5,)] and not (tmp_path / "other.db").exists()


def test_a_list_without_items_has_no_type_yet(postgres):
    for tags in ([], [1]):
        postgres.write({"id": [1], "tags": [tags]}, **UPSERT, new_columns="add")
    assert postgres.sql("select tags from t") == [([1],)]


def test_a_history_whose_old_rows_are_fetched_in_several_batches(sqlite, monkeypatch):
    monkeypatch.setattr("pipecfg.storage.files._BATCH_CELLS", 1)
    for value in (1, 2):
        sqlite.write({"id": range(250), "v": [value] * 250}, mode="history", key="id")
    assert sqlite.sql("select v, count(*), count(valid_to) from t group by v") == [(1, 250, 250), (2, 250, 0)]
