"""Runs on several threads share an engine, and leave one another alone."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest

from pipecfg import PipelineContext, StepError

STEPS = """
    import time
    from pathlib import Path

    def wait(row, folder: str):
        Path(folder, "started").touch()
        for _ in range(1200):
            if Path(folder, "go").exists():
                return row
            time.sleep(0.1)

    def dawdle(row):
        for _ in range(10):
            time.sleep(0.05)
        return row
"""


def run(project, name, steps, execution="{}", **options):
    path = project.write(f"{name}.yaml", f"execution: {execution}\nstrategies: [steps.py]\npipeline: [{steps}]")
    with PipelineContext(path, **options) as pc:
        return pc.execute()["main"].to_dict("records")


def test_runs_at_once_give_what_they_give_in_order(engine, project, as_large):
    """Each file is read in pieces, and has a late value that makes its query run again."""
    as_large(block=1 << 10)
    project.write("steps.py", "")
    for name, last in (("a", "0.5"), ("b", '"1\n"')):
        project.write(f"{name}.csv", "k,n\n" + "".join(f"{n % 3},{n}\n" for n in range(2000)) + f"0,{last}\n")
    configs = {
        "a_sums": "read: a.csv, aggregate: {by: k, n: sum(n)}",
        "a_first": "read: a.csv, limit: 2",
        "b_last": "read: b.csv, sort: n desc, limit: 2",
    }

    def result(name, engine):
        return run(project, name, configs[name], engine=engine)

    with ThreadPoolExecutor(len(configs)) as pool:
        at_once = list(pool.map(result, configs, [engine] * len(configs)))
    assert repr(at_once) == repr([result(name, "polars") for name in configs])
    assert at_once[0][0] == {"k": 0, "n": sum(range(0, 2000, 3)) + 0.5}


@pytest.mark.spark
@pytest.mark.slow
def test_queries_at_once_share_a_source_on_spark(project, as_large):
    as_large(block=256)
    project.write("in.csv", "a,b,c\n" + "1,1,1\n" * 300 + "0.5,1,1\n1,0.25,1\n")
    config = """
        - totals: [read: in.csv, select: "${item}", total]
          foreach: [a, b, c, a]
          parallel: 4
    """

    def total(table):
        return float(table.iloc[:, 0].sum())

    assert project.result(config, total, engine="spark") == [301.5, 301.25, 302, 301.5]


def test_a_run_outlasts_the_end_the_failure_and_the_timeout_of_others(engine, project):
    if engine == "spark" and os.cpu_count() == 1:
        pytest.skip("the waiting record would take Spark's only core")
    project.write("steps.py", STEPS)
    project.write("one.csv", "s\nx\n")
    project.write("many.csv", "n\n" + "1\n" * 100)
    steps = f"read: one.csv, {{wait: {{folder: '{project.folder}'}}, per: record}}, derive: {{t: upper(s)}}"
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(run, project, "waits", steps, engine=engine)
        try:
            while not ((project.folder / "started").exists() or waiting.done()):
                time.sleep(0.05)
            assert run(project, "ends", "read: many.csv, aggregate: {n: sum(n)}", engine=engine) == [{"n": 100}]
            with pytest.raises(StepError, match="cannot cast 'x' to integer"):
                run(project, "fails", "read: one.csv, derive: {n: 's::integer'}", engine=engine)
            with pytest.raises(StepError, match="timed out"):
                run(project, "slow", "read: many.csv, {dawdle: , per: record}", "{timeout: 1}", engine=engine)
            assert not waiting.done()
        finally:
            (project.folder / "go").touch()
        assert waiting.result() == [{"s": "x", "t": "X"}]


@pytest.mark.parametrize("library", ["pandas", "pyarrow", "matplotlib.artist"])
def test_a_library_that_another_thread_is_importing_stops_no_run(library, project, monkeypatch):
    monkeypatch.setitem(sys.modules, library, ModuleType(library))
    with project.context("- use: {value: [{n: 2}, {n: 1}]}\n- sort: n\n- write: out.csv") as pc:
        pc.execute()
    assert project.read("out.csv") == "n\n1\n2\n"
