import socket
import sqlite3
from contextlib import closing

import polars as pl
import psycopg
import pytest

from pipecfg.databases import catalogue
from pipecfg.databases.read import describe, read_database
from pipecfg.errors import NotFound, Refused
from pipecfg.protocols import Sql
from pipecfg.security.confinement import Confinement, confined

ENDLESS = "with recursive r(n) as (select 1 union all select n + 1 from r) "


@pytest.fixture
def people(db):
    db.sql("create table people (id bigint, name text)", "insert into people values (1, 'Ann')")
    return db


def described(db, query=None, *values, table=None):
    return describe(db.url, db.project.folder, table, query and Sql(tuple(query.split("${}")), values))


def test_a_table(people):
    types = [None, None] if people.is_sqlite else [pl.Int64, pl.String]
    assert list(described(people, table="people").items()) == list(zip(["id", "name"], types, strict=True))


@pytest.mark.parametrize(
    ("query", "values"),
    [
        ("select * from people a join people b on a.id = b.id", ()),
        ('select ID, id + 1, name as "id:1", id as id_2, id from people;\n', ()),
        ("select count(*), max(name) from people where name like '%${}%' and id in ${} -- all", ("n", [1, 2])),
        ("select id, ${} from people order by id LIMIT ${} offset ${};", (7, 5, 0)),
        ("select * from (select id from people limit 1) a union all select 2", ()),
        ("select name as \"limit 1\" from people where name <> ' limit 1'", ()),
    ],
)
def test_the_names_are_those_of_the_run(people, query, values):
    run = read_database(people.url, people.project.folder, None, Sql(tuple(query.split("${}")), values))
    assert list(described(people, query, *values)) == list(run.columns)


def test_a_type_is_given_only_if_no_value_can_change_it(postgres):
    certain = {
        **{"smallint": "1", "integer": "1", "oid": "1", "real": "0.1", "float8": "NaN", "boolean": "t", "bytea": "a"},
        **{"varchar(9)": "007", "jsonb": "[1]", "uuid": "0" * 32, "timetz": "10:00+02", "money": "1"},
    }
    uncertain = {"numeric(5,2)": "NaN", "numeric": "1", "interval": "1 month", "int[]": "{1}"}
    uncertain |= {"date": "infinity", "time": "24:00", "timestamp": "infinity", "timestamptz": "-infinity"}
    query = "select " + ", ".join(f"'{text}'::{name} as \"{name}\"" for name, text in (certain | uncertain).items())
    for rows in (query, f"{query} where false"):
        run = postgres.query(rows).schema
        assert described(postgres, rows) == {name: run[name] if name in certain else None for name in run}


@pytest.mark.parametrize("select", ["select max(n) as n from r", "select n from r order by n desc limit 5"])
def test_an_endless_query_is_not_run(db, select):
    db.sql("create table t (n int)")
    assert list(described(db, ENDLESS + select)) == ["n"]


def test_an_endless_subquery_is_given_up(sqlite):
    sqlite.sql("create table t (n int)")
    assert described(sqlite, ENDLESS + "select a.n from r a, r b") in (None, {"n": None})


@pytest.mark.parametrize(
    "query",
    [
        "select * from later",
        "selec 1",
        "delete from people returning id",
        "with gone as (delete from people returning id) select * from gone",
        "select 1; commit; delete from people",
        "with one as (select 1) delete from people returning id /*",
        "select * into copied from people",
        "attach 'FOLDER/new.db' as new /*",
        ENDLESS + "select max(n) from r /*",
    ],
)
def test_a_rejected_query_has_no_columns_and_no_effect(people, query):
    before = sorted(people.project.folder.iterdir())
    assert described(people, query.replace("FOLDER", str(people.project.folder))) is None
    assert people.sql("select * from people") == [(1, "Ann")] and sorted(people.project.folder.iterdir()) == before


def test_a_function_is_not_called(postgres):
    postgres.sql("create sequence ids")
    assert described(postgres, "select nextval('ids') as id") == {"id": pl.Int64}
    assert postgres.sql("select nextval('ids')") == [(1,)]


def test_a_missing_table_gets_a_suggestion(people):
    with pytest.raises(NotFound, match=r"no table 'peple'.*Did you mean 'people'"):
        described(people, table="peple")


def test_a_missing_file_is_named_and_not_created(sqlite):
    with pytest.raises(NotFound, match=r"no database file shop\.db"):
        described(sqlite, "select 1")
    assert not (sqlite.project.folder / "shop.db").exists()


@pytest.mark.parametrize("listens", [False, True])
def test_a_server_that_refuses_or_is_silent(tmp_path, monkeypatch, listens):
    monkeypatch.setattr(catalogue, "DESCRIBE_TIMEOUT", 0.3)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        assert describe(f"postgresql://ann@127.0.0.1:{server.getsockname()[1]}/shop", tmp_path, "t", None) is None


def test_a_locked_table(people, monkeypatch):
    monkeypatch.setattr(catalogue, "DESCRIBE_TIMEOUT", 0.3)
    file = people.project.folder / "shop.db"
    with closing(sqlite3.connect(file) if people.is_sqlite else psycopg.connect(people.url)) as other:
        other.execute("begin exclusive" if people.is_sqlite else "lock table people")
        assert described(people, table="people") is None


def test_confinement_refuses(sqlite):
    sqlite.sql("create table t (n int)")
    with confined(Confinement(sqlite.project.folder)):
        assert described(sqlite, table="t") == {"n": None}
        with pytest.raises(Refused):
            describe("sqlite:///../other.db", sqlite.project.folder, "t", None)
        with pytest.raises(Refused):
            described(sqlite, "select load_extension('none')")
