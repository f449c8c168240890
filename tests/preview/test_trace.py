import json
from types import SimpleNamespace

import pytest

from pipecfg import ConfigError, StepError
from pipecfg.engines.polars import engine as polars_engine
from tests.preview.conftest import snapshot

CONFIG = """
- tags: [use: {value: [{item: tea, tag: hot}, {item: tea, tag: cheap}]}]
- sales:
    - read: in.csv
    - filter: amount > 0
    - join: {table: "context:tags", on: item, how: inner}
    - aggregate: {by: tag, amount: sum(amount)}
    - write: out.csv
"""


@pytest.fixture(autouse=True)
def _orders(project):
    project.write("in.csv", "id,item,amount\n1,tea,10\n2,cake,500\n3,tea,-1\n")


def test_the_text_says_where_rows_multiplied(project):
    project.write("tags.csv", "item,tag\ntea,hot\ntea,cheap\n")
    before = snapshot(project.folder)
    config = CONFIG.replace("use: {value: [{item: tea, tag: hot}, {item: tea, tag: cheap}]}", "read: tags.csv")
    assert project.command("trace", config, "--where", "id = 1", "--job", "sales").stdout.splitlines() == [
        "job    line  step               rows  change  matching",
        "tags      2  read tags.csv         2",
        "sales     4  read in.csv           3                 1",
        "          5  filter amount > 0     2      -1         1",
        "          6  join tags             2                 2  1 matching row multiplied into 2 here",
        "          7  aggregate by tag      2                    'id' ends here",
        "          8  write out.csv         2",
        "",
        "Nothing was written or sent.",
    ]
    assert snapshot(project.folder) == before


def test_all_steps_are_counted_in_one_pass(project, monkeypatch):
    passes, compute = [], polars_engine.compute
    monkeypatch.setattr(polars_engine, "compute", lambda *arguments: passes.append(1) or compute(*arguments))
    trace = project.context(CONFIG.replace("how: inner", "how: inner, expect: many-to-many")).trace(where="id > 1")
    assert [(step.rows, step.matching) for step in trace][1:4] == [(3, 2), (2, 1), (2, 0)]
    assert [step.note for step in trace][2:4] == ["1 of 2 matching rows went here", "1 matching row went here"]
    assert len(passes) == 1


@pytest.mark.slow
def test_the_counts_on_each_engine(project, engine):
    trace = project.context(CONFIG, engine=engine).trace(where="amount < 99")
    assert [(step.rows, step.matching) for step in trace] == [(2, None), (3, 2), (2, 1), (2, 2), (2, 2), (2, 2)]


def test_the_rows_after_a_line(project):
    done = project.command("trace", CONFIG, "--line", "6", "--format", "json")
    assert [row["tag"] for row in json.loads(done.stdout)] == ["hot", "cheap"]
    trace = project.context(CONFIG).trace(line=4, where="item = 'tea'", limit=1)
    assert str(trace).splitlines()[:5] == [
        "After line 4 (read in.csv): 3 rows, 2 with item = 'tea'; the first 1",
        "",
        "id  item  amount",
        "--  ----  ------",
        " 1  tea       10",
    ]
    assert "<table>" in trace._repr_html_()
    assert project.context("- use: 42").trace(line=2).to_json() == "42"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "idd = 1"}, "--where: unknown column 'idd'.*Did you mean 'id'"),
        ({"where": "id = "}, "--where: "),
        ({"where": "id = 1", "line": 7}, "--where: unknown column 'id'"),
        ({"line": 99}, "no step of the pipeline is at line 99"),
    ],
)
def test_a_wrong_condition_or_line(project, options, message):
    with pytest.raises(ConfigError, match=message):
        project.context(CONFIG).trace(**options)


def test_loops_skipped_steps_functions_and_retries(project):
    tries = []

    def first_row(table):
        tries.append(1)
        if len(tries) == 1:
            raise OSError
        return table.head(1)

    config = """
    - job:
        - read: in.csv
        - filter: id >= ${item}
        - {limit: 0, when: false}
        - first_row
        - use: done
      foreach: [1, 2]
      retry: {max_attempts: 2, delay: 0}
    """
    pc, seen = project.context(config, first_row), []
    pc.hook(SimpleNamespace(after_step=seen.append))
    trace = pc.trace()
    assert [(step.rows, step.note) for step in trace] == [
        (6, "2 times"),
        (5, "2 times"),
        (5, "skipped"),
        (2, "2 times"),
        (None, "2 times"),
    ]
    assert (trace.functions, seen) == (["first_row"], [])


def test_a_job_that_takes_each_record(project):
    config = """
    - rows: [read: in.csv]
    - job:
        - use: context:rows
        - {double: , per: record}
    """

    def double(record):
        return [record, record]

    assert [(step.rows, step.matching) for step in project.context(config, double).trace(where="id = 2")][-1] == (6, 2)


def test_a_failure_shows_the_steps_before_it(project):
    config = "- read: in.csv\n- filter: id > 1\n- check: amount > 0\n- write: out.csv"
    with pytest.raises(StepError) as caught:
        project.context(config).trace()
    assert [(step.rows, step.note) for step in caught.value.trace] == [(3, ""), (2, ""), (None, "the run fails here")]
    done = project.command("trace", config)
    assert done.exit_code == 1 and "the run fails here" in done.stdout and "amount > 0 is false" in done.stderr


def test_secrets_are_masked(project, monkeypatch):
    monkeypatch.setenv("TOKEN", token := "open-sesame-" + "x1y2" * 12)
    trace = project.context("- use: {value: [{token: \"${secret('TOKEN')}\"}]}").trace(line=2)
    assert trace.rows == [{"token": "***"}] and token[:12] not in str(trace)


def test_a_function_gets_the_copy_of_a_database_file(project):
    def count(table, shop):
        with shop.engine.connect() as connection:
            return [{"id": id} for id in connection.exec_driver_sql("select id from t").scalars()]

    config = """
    resources: {shop: {type: database, url: "sqlite:///shop.db"}}
    pipeline:
      - read: in.csv
      - write: {database: "resource:shop", table: t}
      - count: {shop: "resource:shop"}
      - stop
    """
    assert [(step.rows, step.note) for step in project.context(config, count).trace()][2:] == [
        (3, ""),
        (None, "the run stops here"),
    ]
    assert not (project.folder / "shop.db").exists()


def test_other_jobs_are_shown_if_the_run_keeps_going(project):
    config = "- a: [read: in.csv, check: id > 1, write: a.csv]\n- b: [read: in.csv, limit: 1]"
    with pytest.raises(StepError) as caught:
        project.context(config, keep_going=True).trace()
    assert [(step.job, step.rows) for step in caught.value.trace] == [("a", 3), ("a", None), ("b", 3), ("b", 1)]
