import io
import json
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import polars as pl
import pytest

from pipecfg import PipelineError, StepError
from pipecfg.databases import read
from pipecfg.protocols import Sql

READ = {"read": {"database": "${db}", "table": "t"}}
VALUES = {"name": "O'Neil", "ids": [1, 3], "empty": [], "n": 2, "day": "2000-01-01", "sql": " or 1 = 1 or \\' or 1 -- "}


@pytest.fixture
def people(mysql):
    mysql.sql(
        "create table t (id integer, name text, born date)",
        "insert into t values (1, 'O''Neil', '1990-01-02'), (2, '50% :x ?', '2001-03-04'), (3, null, null)",
    )
    return mysql


def ids_where(db, conditions):
    queries = {where: f"select id from t where {where}\norder by id" for where in conditions}
    return {where: db.query(query, **VALUES)["id"].to_list() for where, query in queries.items()}


def test_values_are_bound(people):
    expected = {
        "true # it's a comment\n and id = ${n} and name <> 'x'": [2],
        "true # ${name}\n and id = ${n}": [2],
        "id = 1--${n}": [3],
        r"name = 'O\'Neil' and id < ${n} and name <> 'x'": [1],
        r"name = 'it\'s ${sql}'": [],
        r'name = "a\"${sql}" or name = "${name}"': [1],
        "name = ${sql} or name = '${sql}'": [],
        r"name like '50\% ${''}%'": [2],
        r"'a\tb${n}' = concat('a', char(9), 'b2') and id = 1": [1],
        "id in ${ids}": [1, 3],
        "id in ${empty} or name in (${empty})": [],
        "name not in ${empty}": [1, 2, 3],
        "born + interval '${n}' day = '1990-01-04'": [1],
        "born + interval ${n} day = '1990-01-04'": [1],
        "born > date '${day}' and born > timestamp '${day} 00:00:00.5'": [2],
        "id = ${n} /*! and false */": [],
    }
    assert ids_where(people, expected) == expected
    with pytest.raises(PipelineError, match="which the server runs"):
        ids_where(people, ["true /*! and id = ${n} */"])


def test_the_servers_sql_mode_says_what_quotes_and_backslashes_mean(people):
    people.url += "?sql_mode=ANSI_QUOTES,NO_BACKSLASH_ESCAPES"
    expected = {r"""name <> 'a\' and "id" = ${n} and name <> '${sql}'""": [2], r"'\${n}' = '\2' and id = 1": [1]}
    assert ids_where(people, expected) == expected


def test_a_table_is_named_from_the_environment(mysql):
    mysql.sql('create table `o``d"d %s` (v int)', 'insert into `o``d"d %s` values (1)')
    for query in ('select v, ${1} from "${name}"', "select v, ${1} from `${name}`"):
        assert mysql.query(query, name='o`d"d %s').rows() == [(1, 1)]


@pytest.mark.parametrize("query", ["delete from t", "drop table t"])
def test_a_read_changes_nothing(people, query):
    with pytest.raises(StepError):
        people.query(query)
    assert people.sql("select count(*) from t") == [(3,)]


def test_columns_keep_their_declared_types(mysql):
    columns = {
        "int": (pl.Int64, "-7", -7),
        "bigint unsigned": (pl.Int64, "7", 7),
        "year": (pl.Int64, "2024", 2024),
        "double": (pl.Float64, "0.1", 0.1),
        "decimal(6,2)": (pl.Decimal(6, 2), "1.5", Decimal("1.50")),
        "decimal(6,0) unsigned": (pl.Decimal(6, 0), "999999", Decimal(999999)),
        "varchar(9) collate utf8mb4_bin": (pl.String, "'007'", "007"),
        "json": (pl.String, "'[1.10]'", "[1.10]"),
        "enum('a')": (pl.String, "'a'", "a"),
        "blob": (pl.Binary, "x'00ff'", b"\0\xff"),
        "date": (pl.Date, "'2024-02-29'", date(2024, 2, 29)),
        "time": (pl.Duration("us"), "'-30:00:00'", timedelta(hours=-30)),
        "datetime(6)": (pl.Datetime("us"), "'9999-12-31 00:00:00.000001'", datetime(9999, 12, 31, microsecond=1)),
        "timestamp null": (pl.Datetime("us", "UTC"), "from_unixtime(86400)", datetime(1970, 1, 2, tzinfo=UTC)),
    }
    dtypes, literals, values = zip(*columns.values(), strict=True)
    mysql.sql(f"create table t ({', '.join(f'c{index} {kind}' for index, kind in enumerate(columns))})")
    for statement in ("do 0", "insert into t values ()", f"insert into t values ({', '.join(literals)})"):
        mysql.sql(statement)
        assert tuple(mysql.read().dtypes) == tuple(mysql.query("select * from t").dtypes) == dtypes
    assert mysql.read().row(1) == values


@pytest.mark.parametrize("batch", [2, 100])
def test_an_integer_beyond_64_bits_is_a_decimal(mysql, monkeypatch, batch):
    monkeypatch.setattr(read, "batch_rows", lambda columns: batch)
    mysql.sql("create table t (n bigint unsigned)", f"insert into t values (9), (10), (null), ({2**64 - 1})")
    assert mysql.read().dtypes == [pl.Decimal(38, 0)]
    assert mysql.run([READ, {"aggregate": {"low": "min(n)", "high": "max(n)"}}]).row(0) == (9, 2**64 - 1)


def test_a_value_that_its_type_cannot_hold_is_kept_as_text(mysql):
    mysql.sql("create table t (d date, n decimal(50,1))", f"insert into t values ('0000-00-00', {10**45}.5)")
    assert mysql.read().row(0) == ("0000-00-00", f"{10**45}.5")


@pytest.mark.parametrize("source", [{"table": "t"}, {"query": "select * from t # it's all"}])
def test_a_load_misses_no_row_when_the_clocks_go_back(mysql, source):
    def insert(id, moment):
        mysql.sql("set time_zone = '+00:00'", f"insert into t values ({id}, '2024-10-27 {moment}')")

    mysql.sql("create table t (id int, at timestamp null)")
    steps = [{"read": {"database": "${db}", **source}, "incremental": "at"}]
    insert(1, "00:45:00")
    assert mysql.run(steps).rows() == [(1, datetime(2024, 10, 27, 0, 45, tzinfo=UTC))]
    insert(2, "01:15:00")
    assert mysql.sql("select id from t order by cast(at as char)") == [(2,), (1,)]  # as the server's clocks show it
    assert mysql.run(steps).rows() == [(2, datetime(2024, 10, 27, 1, 15, tzinfo=UTC))]


def test_a_time_with_a_zone_is_bound_as_its_instant(mysql):
    query = Sql(("select unix_timestamp(", ")"), (datetime(1970, 1, 2, 5, tzinfo=timezone(timedelta(hours=5))),))
    assert read.read_database(mysql.url, mysql.project.folder, None, query).scan().collect().item() == 86400


def with_mark_of_version_1(mysql, kind, column, moment, local):
    """Return a load that 0.2.0 has run on one row, whose time it read as `local`. Two later rows have come since."""
    times = [datetime.fromisoformat(moment) + timedelta(minutes=minutes) for minutes in (0, 10, 300)]
    values = ", ".join(f"({id}, '{time}')" for id, time in enumerate(times, 1))
    mysql.sql("set time_zone = '+00:00'", f"create table t (id int, at {kind})", f"insert into t values {values}")
    mysql.project.write("o.csv", "id\n1\n")
    mark, position = (["int", "1"], 1)
    if column == "at":
        mark, position = ["datetime", local.replace(" ", "T")], datetime.fromisoformat(local).replace(tzinfo=UTC)
    pl.DataFrame({"id": "1", "at": local, " position": position}).write_parquet(seen := io.BytesIO())
    state, source = {"column": column, "mark": mark, "floor": mark}, f":{mysql.url.rpartition(':')[2]}: t"
    entry = "p.yaml", "main", source, '["o.csv"]', '["o.csv"]', json.dumps(state), seen.getvalue(), "2024-12-01"
    with closing(sqlite3.connect(mysql.project.write(".pipecfg/marks.db", ""))) as marks, marks:
        marks.execute("create table marks (config, job, source, targets, appends, state, seen, moved)")
        marks.execute("insert into marks values (?, ?, ?, ?, ?, ?, ?, ?)", entry)
        marks.execute("pragma user_version = 1")
    return f"""
        - read: {{database: "{mysql.url}", table: t}}
          incremental: {column}
        - select: [id]
        - write: {{path: o.csv, mode: append}}
    """


@pytest.mark.parametrize(
    ("kind", "column", "moment", "local"),
    [
        ("timestamp(3) null", "at", "2024-07-01 00:30:00.250", "2024-07-01 02:30:00.250"),
        ("timestamp null", "at", "2024-10-27 02:30:00", "2024-10-27 03:30:00"),
        ("timestamp null", "id", "2024-10-27 01:30:00", "2024-10-27 02:30:00"),
        ("datetime", "at", "2024-07-01 00:30:00", "2024-07-01 00:30:00"),
    ],
)
def test_a_mark_of_version_1_is_in_the_servers_zone(mysql, kind, column, moment, local):
    config = with_mark_of_version_1(mysql, kind, column, moment, local)
    for _ in range(2):
        mysql.project.result(config)
        assert mysql.project.read("o.csv").split() == ["id", "1", "2", "3"]


def test_a_mark_of_version_1_in_the_hour_that_came_twice(mysql):
    config = with_mark_of_version_1(mysql, "timestamp null", "at", "2024-10-27 00:30:00", "2024-10-27 02:30:00")
    with pytest.raises(PipelineError, match="showed that time twice"):
        mysql.project.result(config)
    assert mysql.project.read("o.csv") == "id\n1\n"


def test_a_tinyint_has_its_type_whichever_rows_are_fetched(mysql):
    mysql.sql("create table t (id int, stars tinyint(1), paid boolean)", "insert into t values (1, 5, 0), (2, 1, 1)")
    assert mysql.run([READ, {"filter": "id = 2"}]).dtypes == [pl.Int64, pl.Int64, pl.Boolean]
