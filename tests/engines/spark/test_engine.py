"""What is particular to Spark. The tests of strategies, queries and expressions run on it too."""

import subprocess
import sys
import time
from datetime import UTC, date, datetime, timedelta
from datetime import time as clock
from decimal import Decimal

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from pipecfg import ConfigError

NAN, INF = float("nan"), float("inf")
ODD = pl.DataFrame(
    {
        "id": range(8),
        "f": [NAN, 0.0, None, -0.0, INF, NAN, -1.5, None],
        "s": ["\U0001f600", "\uffff", "a", "A", None, "", "a ", "a"],
        "S": [2**63 - 1, 1, -5, None, 3, 3, 0, 1],
        "l": [[1, None], [1, 2], [], None, [None], [1], [1, None], [0]],
        "r": [{"a": 1}, {"a": None}, None, {"a": 0}] * 2,
    }
)


def on(engine, project, steps, rows=ODD, **options):
    rows.write_parquet(project.folder / "in.parquet")
    found = []

    def keep(input: pl.DataFrame):
        found.append(input)

    config = f"- t: [read: in.parquet]\n- result: [use: 'context:t', {steps}, keep]"
    project.result(config, keep, engine=engine, **options)
    return found[0]


@pytest.mark.spark
@pytest.mark.parametrize(
    "steps",
    [
        "sort: [f desc, s]",
        "sort: s",
        "sort: l",
        "sort: l desc",
        "sort: r",
        "sort: r desc",
        "distinct: f",
        "aggregate: {by: f, n: count(*), ids: list(id)}",
        "aggregate: {by: [l, r], n: count(distinct f), top: max(f), low: min(f)}",
        "sort: s desc, aggregate: {by: S, last: last(id)}",
        "join: {table: 'context:t', on: f, how: full, expect: many-to-many}",
        "join: {table: 'context:t', on: l, how: right, expect: many-to-many}",
        "join: {table: 'context:t', on: r, how: left, expect: many-to-many}",
        "sql: select id from t order by s limit 3 offset 2",
        "sql: select id from t order by s offset 5",
        "sort: s, derive: {n: row_number() over (), share: id / sum(id) over (), mid: median(id) over ()}",
        "derive: {x: case when S < 9 then S + 1 end}",
        "filter: id < 3, aggregate: {total: sum(S)}",
        ", ".join(["derive: {id: id + id}, filter: id >= 0"] * 40),
    ],
    ids=lambda steps: steps[:60],
)
def test_odd_values_fare_as_on_polars(steps, project):
    assert_frame_equal(on("spark", project, steps), on("polars", project, steps), check_exact=True)


def test_every_type_comes_back_as_it_went(spark):
    from pipecfg.engines.spark.frames import from_polars, map_batches, to_polars

    moment = datetime(1500, 3, 1, 2, 30)
    values = [
        (pl.UInt64, 2**64 - 1),
        (pl.UInt8, 255),
        (pl.Float32, 0.1),
        (pl.Decimal(38, 10), Decimal("-1.5")),
        (pl.Date, date(1, 1, 1)),
        (pl.Datetime("ms"), moment),
        (pl.Datetime("ns", "Asia/Tokyo"), 1),
        (pl.Datetime("us", "Europe/Paris"), moment.replace(tzinfo=UTC)),
        (pl.Duration("us"), timedelta(-1)),
        (pl.Time, clock(1, 2)),
        (pl.Binary, b"\xff"),
        (pl.Categorical, "a"),
        (pl.Null, None),
        (pl.List(pl.Null), [None, None]),
        (pl.List(pl.Null), []),
        (pl.Array(pl.UInt8, 2), [1, 2]),
        (pl.Struct({}), {}),
        (pl.List(pl.Struct({"*": pl.Null, "a": pl.Int64, "A": pl.List(pl.Duration("ns"))})), [{"a": 1}, None]),
    ]
    rows = pl.DataFrame({f"^`{n}.$": pl.Series([one, None], dtype=dtype) for n, (dtype, one) in enumerate(values)})
    back = to_polars(map_batches(from_polars(rows), lambda rows: rows, rows.schema), rows.schema)
    assert (back.schema, back.rows()) == (rows.schema, rows.rows())


@pytest.mark.spark
@pytest.mark.parametrize(
    "step", ["derive: {x: S + 1}", "aggregate: {x: sum(abs(S))}", "filter: id = 2 and s::integer > 0"]
)
def test_a_failure_reads_as_on_polars(step, project):
    ODD.write_parquet(project.folder / "in.parquet")
    config = f"- read: in.parquet\n- {step}\n- write: out.parquet"
    assert str(project.failure(config, engine="spark")) == str(project.failure(config))
    assert not (project.folder / "out.parquet").exists()


@pytest.mark.spark
def test_the_cache_gives_what_the_run_gave(project):
    steps = "sort: s desc, aggregate: {by: f, n: count(*)}"
    for rows in (ODD, ODD, ODD.head(3)):
        assert_frame_equal(on("spark", project, steps, rows, cache=True), on("polars", project, steps, rows))


def test_a_timeout_cancels_the_job(spark, project):
    pl.DataFrame({"n": range(100)}).write_parquet(project.folder / "in.parquet")
    note = f"open({str(project.folder / 'calls')!r}, 'w').close()"
    project.write("slow.py", f"import time\ndef dawdle(record): {note}; time.sleep(1)")
    config = """
        execution: {engine: spark, timeout: 3}
        strategies: [slow.py]
        pipeline: [{read: in.parquet}, {dawdle: , per: record}]
    """
    assert "timed out" in str(project.failure(config))
    calls = project.folder / "calls"
    for _ in range(10):
        calls.unlink(missing_ok=True)
        time.sleep(2)
        if not calls.exists():
            break
    assert not calls.exists()


@pytest.mark.spark
def test_the_command_shows_nothing_of_spark(project):
    project.write("in.csv", "s\nx\n")
    project.context("- read: in.csv\n- derive: {n: 's::integer'}")
    command = [sys.executable, "-c", "from pipecfg.cli import main; main()", "run", "p.yaml", "--engine", "spark"]
    ours, local = (
        subprocess.run(words, cwd=project.folder, capture_output=True, text=True) for words in (command, command[:-2])
    )
    assert "cannot cast 'x' to integer" in local.stderr
    assert (ours.returncode, ours.stdout, ours.stderr) == (local.returncode, local.stdout, local.stderr)


@pytest.mark.spark
def test_small_tables_at_hand_stay_here(project, monkeypatch):
    monkeypatch.setattr("pipecfg.engines.spark.session.spark", None)
    assert project.json("- use: {value: [{n: 2}, {n: 1}]}\n- sort: n", "--engine", "spark") == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ("engine: sprak", "spark"),
        ("master: localhost", "not a Spark master"),
        ("spark: {executor.memory: 2g}", "start with 'spark.'"),
    ],
)
def test_settings_are_checked(settings, says, project):
    [(line, message)] = project.faults(f"execution: {{{settings}}}\npipeline: [use: 1]")
    assert line == 1 and says in message


def test_only_a_run_needs_java(project, monkeypatch):
    monkeypatch.setenv("JAVA_HOME", str(project.folder))
    config = "execution: {engine: spark}\npipeline: [use: 1]"
    with project.context(config) as pc:
        pc.check()
        with pytest.raises(ConfigError, match=r"the Spark engine needs .*install"):
            pc.execute()
    assert project.result(config, engine="polars") == 1


@pytest.fixture
def fetched(spark, monkeypatch):
    """The number of rows of each table that is brought to the driver, where more than three are many."""
    from pipecfg.engines.spark import engine

    heights, to_polars = [], engine.to_polars

    def fetch(*arguments):
        heights.append((rows := to_polars(*arguments)).height)
        return rows

    monkeypatch.setattr(engine, "to_polars", fetch)
    monkeypatch.setattr(engine, "MAX_FETCHED_ROWS", 3)
    return heights


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", ", retry: 2"])
@pytest.mark.parametrize("cache", [False, True])
def test_a_large_result_comes_to_the_driver_when_it_is_read(options, cache, project, fetched, monkeypatch):
    monkeypatch.setattr("pipecfg.state.cache.plans.MAX_LIMIT_ROWS", 2)
    ODD.write_parquet(project.folder / "in.parquet")
    config = f"- read: in.parquet\n- aggregate: {{by: id, n: count(*)}}\n- {{sort: id desc{options}}}"
    with project.context(config, engine="spark", history=True, cache=cache) as pc:
        store = pc.execute()
    assert max(fetched, default=0) <= 3
    (project.folder / "in.parquet").unlink()
    assert store["main"]["id"].tolist() == [7, 6, 5, 4, 3, 2, 1, 0]


@pytest.mark.slow
def test_a_result_that_has_ended_with_its_session_says_so_and_spares_the_next(project):
    pl.select(id=pl.int_range(20_000)).write_parquet(project.folder / "in.parquet")
    program = """
        import pytest
        from pipecfg import PipelineContext, StepError

        def run(parts):
            execution = {"engine": "spark", "spark": {"spark.sql.shuffle.partitions": parts}}
            return PipelineContext({"execution": execution, "pipeline": [{"read": "in.parquet"}]}).execute()

        old, new = run(1), run(2)
        with pytest.raises(StepError, match="that session has ended"):
            old["main"]
        assert len(new["main"]) == 20_000
    """
    subprocess.run([sys.executable, project.write("runs.py", program)], cwd=project.folder, check=True, timeout=300)


@pytest.mark.slow
def test_a_result_that_is_not_read_still_fails_the_run(project, fetched):
    ODD.write_parquet(project.folder / "in.parquet")
    assert project.failure("- read: in.parquet\n- derive: {x: S + 1}\n- sort: id", engine="spark").line == 3


@pytest.mark.slow
def test_random_values_are_drawn_once_and_stay_on_the_workers(project, fetched):
    ODD.write_parquet(project.folder / "in.parquet")
    config = """
        - drawn: [read: in.parquet, derive: {x: random()}, select: x, write: one.csv]
        - again: [use: "context:drawn", {write: two.csv, retry: 2}]
    """
    with project.context(config, engine="spark") as pc:
        pc.execute()
    assert not fetched
    assert project.read("one.csv") == project.read("two.csv")
    assert len(set(project.read("one.csv").split())) == 1 + ODD.height
