import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from pipecfg import PipelineContext, PipelineError, StepError
from pipecfg.security.confinement import Confinement, confined


def execute(db, sql):
    db.run([{"execute": {"database": "${db}", "sql": sql}}], pl.DataFrame({"n": [1]}))


def test_each_type_comes_back(duck):
    values = [-(2**63), float("nan"), "a\0'", True, Decimal("1.50"), date(1, 1, 1), datetime(9999, 12, 31, 1, 2, 3, 4)]
    values += [datetime(2024, 1, 1, tzinfo=UTC), time(1, 2, 3, 4), timedelta(-3, 5), b"\0", [1, None], {"a b": ["x"]}]
    rows = pl.DataFrame({f"c{place}": [value, None] for place, value in enumerate(values)})
    for mode in ("create", "append", "replace"):
        duck.write(rows, mode=mode)
    assert_frame_equal(duck.read(), rows, check_exact=True)


def test_values_that_a_table_lacks_are_text_and_can_be_written_back(duck):
    columns = {
        "'infinity'::date": "infinity",
        "interval 14 months": "1 year 2 months",
        "uuid '0e3c1a52-7b1d-4f0a-9c55-2d6f8a41b9e7'": "0e3c1a52-7b1d-4f0a-9c55-2d6f8a41b9e7",
        "'[1.10]'::json": "[1.10]",
        "'b'::enum('a', 'b')": "b",
        "map {'a': 1}": "{a=1}",
        "0.1::float": 0.1,
        "7::hugeint": 7,
        f"{2**64}::hugeint": Decimal(2**64),
    }
    duck.sql(f"create table t as select {', '.join(f'{sql} as c{place}' for place, sql in enumerate(columns))}")
    rows = duck.read()
    assert rows.rows() == [tuple(columns.values())]
    duck.write(rows, mode="append")
    assert duck.sql("select count(*) from t group by t") == [(2,)]


def test_only_a_write_creates_the_file(duck):
    assert "no database file shop.duckdb" in duck.project.faults(f"- read: {{database: '{duck.url}', table: t}}")[0][1]
    with duck.project.context(f"- use: {{value: [{{n: 1}}]}}\n- write: {{database: '{duck.url}', table: t}}") as pc:
        pc.check()
    assert not list(duck.project.folder.glob("shop*"))


def test_a_file_of_another_kind_is_left_alone(duck):
    duck.project.write("in.csv", "n\n1\n")
    duck.url = "duckdb:///in.csv"
    with pytest.raises(StepError, match="not a valid DuckDB database"):
        duck.write({"n": [2]})
    assert duck.project.read("in.csv") == "n\n1\n"


@pytest.mark.parametrize("query", ["delete from t", "select 1; commit; delete from t", "copy t to 'out.csv'"])
def test_a_read_changes_nothing(duck, query):
    duck.sql("create table t as select 1 as n")
    with pytest.raises(PipelineError, match="the query must be"):
        duck.query(query)
    assert duck.sql("from t") == [(1,)]


def test_no_extension_is_downloaded(duck):
    with pytest.raises(StepError, match="downloads no DuckDB extension"):
        execute(duck, "select 1; /* */ FORCE install './none.duckdb_extension'")
    assert duck.query("select current_setting('autoinstall_known_extensions')").item() is False


def test_a_replace_leaves_comments_and_views_working(duck):
    duck.sql("create table t (id int primary key, v int)", "create view w as select v from t")
    duck.sql("comment on table t is 'it''s'", "comment on column t.id is 'why'")
    duck.sql("create index by_v on t (v)", "comment on index by_v is 'quick'")
    duck.sql("create table x (n int)", "create view broken as from x", "drop table x")
    with pytest.raises(StepError, match=r'view .*"w" needs a column'):
        duck.write({"id": [1]}, mode="replace")
    duck.write({"id": ["a"], "v": [1]}, mode="replace")
    comments = "select comment from duckdb_tables() union select comment from duckdb_columns() where not internal"
    assert set(duck.sql(comments)) == {("it's",), ("why",), (None,)}
    assert duck.sql("select comment from duckdb_indexes()") == [("quick",)]


def test_a_sequence_moves_past_the_written_ids(duck):
    duck.sql("create sequence ids", "create table t (id int primary key default nextval('ids'), n int)")
    duck.write({"id": [5], "n": [1]}, mode="append")
    duck.write({"n": [2]}, mode="append")
    assert duck.sql("from t") == [(5, 1), (6, 2)]


@pytest.mark.slow
def test_threads_take_turns_at_reading_and_writing(duck):
    duck.write({"n": [0]})
    steps = f"- read: {{database: '{duck.url}', query: from t limit 1}}\n"
    steps += f"- write: {{database: '{duck.url}', table: t, mode: append}}\n"
    config = duck.project.write("both.yaml", f"pipeline:\n{steps}")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: PipelineContext(config).execute(), range(4)))
    assert duck.read().height == 5


def test_a_connection_of_the_calling_program_is_joined(duck):
    with duckdb.connect(duck.project.folder / "shop.duckdb") as own:
        duck.write({"n": [1]})
        assert duck.read().rows() == own.sql("from t").fetchall() == [(1,)]


@contextmanager
def another_program(duck):
    """Hold the file until the program gets a line, and a little longer."""
    code = "import duckdb, time; db = duckdb.connect('shop.duckdb'); print(flush=True); input(); time.sleep(0.5)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=duck.project.folder, **pipes) as program:
        assert program.stdout.readline()
        yield program


@pytest.mark.slow
def test_another_program_is_waited_for(duck):
    duck.write({"n": [1]})
    with another_program(duck) as program:
        duck.url += "?timeout=0.1"
        with pytest.raises(StepError, match=rf"PID {program.pid}\) has had .*shop.duckdb open"):
            duck.write({"n": [2]}, mode="append")
        duck.url = duck.url.partition("?")[0]
        program.stdin.write(b"\n")
        program.stdin.flush()
        duck.write({"n": [3]}, mode="append")
    assert duck.sql("from t") == [(1,), (3,)]


def test_confined_sql_reaches_no_other_file(duck):
    other = duck.project.write("other.csv", "n\n1\n")
    execute(duck, "create table t as from 'other.csv'")
    with confined(Confinement(duck.project.folder)):
        duck.write({"n": [2]}, mode="upsert", key="n")
        assert duck.read().rows() == [(1,), (2,)]
        for sql in (f"from '{other}'", f"copy t to '{other}'", f"attach '{other}.duckdb'", "from glob('*')"):
            with pytest.raises(PipelineError, match="may use no other file"):
                execute(duck, sql)
        with pytest.raises(PipelineError, match="locked"):
            execute(duck, "set enable_external_access = true")
    assert duck.project.read("other.csv") == "n\n1\n"


@pytest.mark.slow
def test_no_part_of_a_value_is_rounded(duck):
    moment = datetime(2024, 1, 1)
    fit_and_unfit = {
        "timestamp_s[]": ([moment], [moment.replace(microsecond=600_000)]),
        "struct(t timestamp_ms)": ({"t": moment}, {"t": moment.replace(microsecond=600)}),
        "time[]": (pl.Series([1000]).cast(pl.Time), pl.Series([1001]).cast(pl.Time)),
        "bignum": (15, 1.5),
        "map(text, int)": ("{a=1}", "{a=1.5}"),
    }
    for kind, (fit, unfit) in fit_and_unfit.items():
        duck.sql(f"create or replace table t (c {kind})")
        duck.write({"c": [fit, None]}, mode="append")
        with pytest.raises(StepError, match="unchanged"):
            duck.write({"c": [unfit]}, mode="append")


@pytest.mark.slow
def test_a_time_that_a_list_cannot_hold_is_refused(duck):
    duck.sql("create table t (n int)")
    for value in ("['24:00:00'::time]", "{'n': 1, 'days': [['infinity'::date]]}"):
        with pytest.raises(StepError, match="cast it to text"):
            duck.query(f"select {value}")
    assert duck.query("select [{'a': 'infinity', 'b': [null::date]}, null]").rows() == [
        ([{"a": "infinity", "b": [None]}, None],)
    ]


def test_intervals_beside_one_with_months_can_be_written_back(duck):
    duck.sql("create table t as select unnest(['1 month', '36 hours', '-1.5 seconds', '0 hours'])::interval as c")
    duck.write(duck.read(), mode="append")
    assert duck.sql("select count(*) from t group by epoch_us(c)") == [(2,)] * 4


def test_an_upsert_changes_a_row_that_is_referred_to(duck):
    duck.sql("create table t (id int primary key, mail text unique, tags int[], s text collate nocase)")
    duck.sql("create table child (id int references t (id))", "insert into t values (1, 'a', [1], 'x')")
    duck.sql("insert into child values (1)")
    for _ in range(2):
        duck.write({"id": [1, 2], "mail": ["a", "b"], "tags": [[1], []], "s": ["X", None]}, mode="upsert", key="id")
    assert duck.sql("from t order by id") == [(1, "a", [1], "X"), (2, "b", [], None)]


def test_a_file_of_the_working_directory_does_not_stand_in(duck, monkeypatch):
    duck.sql("create table t (n int)")
    duck.project.write("in.csv", "n\n1\n")
    other = duck.project.write("other/in.csv", "n\n2\n")
    monkeypatch.chdir(other.parent)
    with pytest.raises(PipelineError, match="from the working directory"):
        duck.query("from 'in.csv'")
    other.unlink()
    assert duck.query("from 'in.csv'").item() == 1


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("text collate nocase", "a", "A"),
        ("double", 0.5, float("nan")),
        ("text[]", [None], ["NULL"]),
        ("integer", 1, None),
    ],
)
def test_an_upsert_sets_a_column_whose_new_value_merely_equals_the_old(duck, kind, old, new):
    duck.sql(f"create table t (id integer primary key, same text, v {kind})")
    for value in (old, new):
        duck.write({"id": [1], "same": ["x"], "v": [value]}, mode="upsert", key="id")
    assert repr(duck.sql("from t")) == repr([(1, "x", new)])


@pytest.mark.parametrize("is_referred_to", [False, True])
def test_an_upsert_tells_thirty_days_from_a_month(duck, is_referred_to):
    duck.sql(
        "create table t (id integer primary key, v interval)",
        "insert into t values (1, '1 month'), (2, '30 days'), (3, '1 month'), (4, '1 month'), (5, null)",
        *["create table u (id integer references t)", "insert into u values (1)"] * is_referred_to,
    )
    duck.write({"id": [1, 2, 3, 5], "v": ["720:00:00", "1 month", "1 month", "1 month"]}, mode="upsert", key="id")
    found = duck.sql("select cast(v as text) from t order by id")
    assert found == [("720:00:00",), *[("1 month",)] * 4]
