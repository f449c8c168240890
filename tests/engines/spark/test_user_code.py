"""The user's functions on Spark: for each record, and with Spark's own objects."""

import logging
import subprocess
import sys

import pytest

from pipecfg import StepContext

STEPS = """
    import os
    from decimal import Decimal

    from helper import double
    from pipecfg import StepContext

    def price(row, context: StepContext, calls: str):
        import late

        with open(context.path(calls), "a") as log:
            log.write(f"{row['id']} {os.getpid()}\\n")
        if row["id"] == 3 and context.attempt == 1:
            raise TimeoutError("slow")
        if row["id"] % 40 == 7:
            raise ValueError(f"no price for {row['id']}")
        if row["id"] == 5:
            context.log.warning("five in %s", context.environment["shop"])
        extra = {"last": late.WORD} if row["id"] == 99 else {}
        mixed = "x" if row["id"] == 98 else 1.5 if row["id"] == 1 else row["id"]
        return [row | {"twice": double(row["id"]), "mixed": mixed, "cost": Decimal(row["id"]) / 4} | extra] * 2

    async def picky(row):
        if row["id"] in (70, 90):
            raise KeyError("price")
"""


@pytest.fixture(autouse=True)
def _files(project):
    project.write("in.csv", "id,Name,name\n" + "".join(f"{i},a{i},b\n" for i in range(100)))
    project.write("steps.py", STEPS)
    project.write("helper.py", "import functools\n@functools.cache\ndef double(x):\n    return 2 * x\n")
    project.write("late.py", "WORD = 'end'\n")


@pytest.mark.spark
def test_records_give_the_same_table_and_are_each_handled_once(project, caplog):
    config = """
        environment: {shop: York, calls: ~}
        strategies: [steps.py]
        pipeline:
          - read: in.csv
          - sort: id desc
          - {price: "${calls}", per: record, rejects: bad, retry: {max_attempts: 2, backoff: none}}
          - check: {min_rows: 1}
        """
    stores, calls, logs = {}, {}, {}
    for engine in ("polars", "spark"):
        caplog.clear()
        with (
            caplog.at_level(logging.WARNING),
            project.context(config, engine=engine, environment={"calls": engine}) as pc,
        ):
            stores[engine] = dict(pc.execute())
        calls[engine] = [line.split() for line in project.read(engine).splitlines()]
        logs[engine] = caplog.messages
    for name in ("main", "bad"):
        assert stores["spark"][name].equals(stores["polars"][name])
    assert stores["spark"]["bad"]["id"].tolist() == [87, 47, 7]
    assert sorted(id for id, _ in calls["spark"]) == sorted(id for id, _ in calls["polars"])
    assert not {pid for _, pid in calls["spark"]} & {pid for _, pid in calls["polars"]}
    assert logs["spark"] == logs["polars"]
    assert "five in York" in logs["spark"]


@pytest.mark.spark
def test_the_first_failing_record_is_named(project):
    config = "strategies: [steps.py]\npipeline:\n- read: in.csv\n- {picky: , per: record, parallel: 1}"
    ours, theirs = (project.failure(config, engine=engine) for engine in ("spark", "polars"))
    assert "KeyError: 'price' (record 71)" in str(ours)
    assert (str(ours), ours.input, type(ours.__cause__)) == (str(theirs), theirs.input, KeyError)
    assert "steps.py" in ours.frames


@pytest.mark.spark
def test_the_store_is_refused_even_where_checking_cannot_see_it(project):
    def stored(context):
        return context.store["other"]

    def look_up(row, context: StepContext):
        return stored(context)

    error = project.failure("- read: in.csv\n- {look_up: , per: record, rejects: bad}", look_up, engine="spark")
    assert "reach neither resources nor the store" in str(error)


def test_what_cannot_go_to_the_workers_is_a_fault(project):
    def look_up(row, context: StepContext):
        return context.store["other"]

    def count(row, seen):
        seen.set("last", row)

    config = """
        execution: {engine: spark}
        resources: {seen: {type: properties}}
        pipeline:
          - a: [read: in.csv, {look_up: , per: record}]
          - b: [read: in.csv, {count: "resource:seen", per: record}]
          - c: [count: {seen: 1}]
            per: record
        """
    faults = project.faults(config, look_up, count)
    assert [line for line, _ in faults] == [4, 5, 7]
    assert "not with a job" in faults[2][1]


@pytest.mark.spark
def test_sparks_own_objects(project):
    from pyspark.sql import DataFrame, SparkSession

    from pipecfg import SparkStep, StepOutput

    def bands(spark: SparkSession, n: int):
        return spark.range(n).selectExpr("cast(id as int) as id", "named_struct('low', id) as `the.band`")

    def low(table: DataFrame):
        assert table.columns == ["id", "the.band"]
        return table.selectExpr("*", "`the.band`.low * 2 as twice").orderBy(table.id.desc())

    def lost(table: DataFrame):
        return table.select("nope")

    class Top(SparkStep):
        table: DataFrame

        class Output(StepOutput):
            table: DataFrame

        def execute(self):
            self.output.table = self.spark.sql("select * from {rows} limit 2", rows=self.table)

    config = "- bands: 5\n- filter: id < 4\n- low\n- Top"
    rows = project.result(config, bands, low, Top, engine="spark").to_dict("records")
    assert rows == [{"id": i, "the.band": {"low": i}, "twice": 2 * i} for i in (3, 2)]
    error = project.failure("- read: in.csv\n- select: id\n- lost", lost, engine="spark")
    assert "`nope` cannot be resolved" in str(error)
    assert "Project" not in str(error)
    faults = project.faults(config, bands, low, Top)
    assert [line for line, message in faults if "`engine: spark`" in message] == [2, 4, 5]


def test_pyspark_is_not_imported_without_a_use(project):
    project.context("strategies: [steps.py]\npipeline: [read: in.csv, limit: 3, {picky: , per: record}]")
    program = "import sys, pipecfg; pipecfg.SparkStep; pipecfg.PipelineContext('p.yaml').execute(); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=project.folder, capture_output=True, text=True, check=True
    )
    assert "pyspark" not in done.stdout.split()
