"""The order and selection of jobs, and what a run tells of itself."""

import json
import random
import re
from collections import Counter

import pytest

import pipecfg
from pipecfg import PipelineContext, StepError


def order(project, config):
    return list(project.context(config).outline().jobs)


def test_jobs_run_in_file_order_as_far_as_the_results_that_they_name_allow(project):
    config = """
        - a: [sql: select * from C]
        - b: [use: 1]
        - c: [use: [{n: "${context.kept}"}]]
        - d: [{use: 2, store: kept}]
        - e: [use: 3]
          needs: [f]
        - f: [use: 4]
    """
    assert order(project, config) == ["b", "d", "c", "a", "f", "e"]


def test_jobs_at_one_location_keep_their_order_when_one_has_to_wait(project):
    config = "- a: [use: context:c, write: x.csv]\n- b: [read: x.csv]\n- c: [use: [{n: 1}]]"
    assert order(project, config) == ["c", "a", "b"]


def test_a_named_result_outweighs_the_order_at_a_location(project):
    assert order(project, "- a: [read: x.csv, union: [context:b]]\n- b: [use: [{n: 1}], write: x.csv]") == ["b", "a"]


@pytest.mark.parametrize("place", ["x.csv", "{database: 'sqlite:///shop.db', table: x}"])
@pytest.mark.parametrize(("needs", "expected"), [("[]", ["stage", "mart"]), ("[mart]", ["mart", "stage"])])
def test_a_reader_waits_for_the_writer_in_another_file_unless_that_needs_it(project, place, needs, expected):
    project.write("marts.yaml", f"pipeline: [mart: [read: {place}]]")
    project.write("staging.yaml", f"pipeline: [{{stage: [use: [{{n: 1}}], write: {place}], needs: {needs}}}]")
    assert order(project, "include: [marts.yaml, staging.yaml]") == expected


def test_within_a_file_a_job_reads_what_the_last_run_left(project):
    assert order(project, "- old: [read: x.csv]\n- new: [use: [{n: 1}], write: x.csv]") == ["old", "new"]


def test_an_environment_value_is_not_taken_for_a_later_job(project):
    config = "environment: {b: 1}\npipeline: [a: [use: context:b], b: [use: 2]]"
    assert dict(project.context(config).execute()) == {"a": 1, "b": 2}


def test_a_cycle_is_the_only_fault(project):
    [(line, message)] = project.faults("- z: [use: context:a]\n- a: [use: context:b]\n- b: [use: '${context.a}']")
    assert line == 3 and "cycle: 'a' needs 'b' needs 'a'" in message


def test_jobs_are_selected_by_globs(project):
    pc = project.context("- stg_a: [use: 1]\n- mart: [use: 2]\n- stg_b: [use: 3]")
    assert list(pc.execute(jobs="stg_*")) == ["stg_a", "stg_b"]
    with pytest.raises(pipecfg.ConfigError, match="no job matches"):
        pc.execute(jobs="x*")


def test_only_has_no_other_jobs_effects(project):
    project.write("old.csv", "n\n5\n")
    project.write("child.yaml", "pipeline: [write: nested.csv]")
    config = """
        - fresh: [use: [{n: 6}], write: old.csv]
        - a: [use: [{n: 1}], write: a.csv, save: {input: x, path: a.txt}, use: [{n: 1}], run_pipeline: child.yaml]
        - b: [read: old.csv, union: [context:a], write: b.csv]
    """
    project.context(config).execute(only="b")
    assert project.read("b.csv") == "n\n5\n1\n"
    assert sorted(each.name for each in project.folder.iterdir()) == ["b.csv", "child.yaml", "old.csv", "p.yaml"]


def test_only_refuses_a_result_that_takes_an_effect(project):
    config = "- a: [request: {url: 'http://127.0.0.1:9/', json: {}}]\n- b: [use: context:a]"
    with pytest.raises(pipecfg.ConfigError, match="cannot be had without the effect of 'request'"):
        project.context(config).execute(only="b")


@pytest.mark.parametrize(("step", "status"), [("use: 1", "succeeded null"), ("fail: no export", "failed .*no export")])
def test_finally_sees_how_the_run_ended(project, step, status):
    config = (
        f"pipeline: [{step}]\nfinally: [save: {{input: '${{run.id}} ${{run.status}} ${{run.error}}', path: a.txt}}]"
    )
    project.command("run", config)
    assert re.fullmatch(f"1 {status}", project.read("a.txt"))


def test_the_status_exists_only_in_finally(project):
    assert "no key 'status'" in project.faults("- log: ${run.status}")[0][1]
    assert project.result("- use: ${run.started.date() == today}") is True


def test_dates_in_templates(project):
    values = "['${day - 1}', '${days(day, 1 + day)}', 'x${day + 31}']"
    config = f"environment: {{day: 2024-03-01}}\npipeline: [use: {{value: {values}}}]"
    assert project.json(config) == ["2024-02-29", ["2024-03-01", "2024-03-02"], "x2024-04-01"]


def test_the_environment_may_use_the_names_of_the_run(project):
    config = "environment: {days: 7, run: {id: 1}}\npipeline: [use: '${days + run.id}']"
    assert project.context(config).execute()["main"] == 8


def test_one_nested_value_is_set(project):
    config = "environment: {a: {b: {c: 1, d: 2}}, x.y: 1}\npipeline: [use: {value: ['${a}', 'context:x.y']}]"
    assert project.json(config, "--set", "a.b.c=5", "--set", "x.y=6") == [{"b": {"c": 5, "d": 2}}, 6]
    assert "Did you mean 'a.b.c'?" in project.command("run", config, "--set", "a.b.cc=5").stderr


def test_all_of_standard_error_is_json(project, monkeypatch):
    monkeypatch.setenv("KEY", "tulip-42")
    project.write("steps.py", "def talk(): print('two\\nlines', end='')")
    steps = "talk, log: \"${secret('KEY')}\", use: [{n: 1}], write: a.csv"
    config = f"strategies: [steps.py]\npipeline:\n- a: [{steps}]\n- b: [fail]"
    records = [json.loads(line) for line in project.command("run", config, "--log-format", "json").stderr.splitlines()]
    assert {"level": "info", "message": "***", "job": "a", "step": "log"}.items() <= records[1].items()
    assert (records[-1]["level"], records[-1]["job"], records[-1]["line"]) == ("error", "b", 4)


def test_check_says_where_it_loses_the_columns_and_a_module_can_declare_them(project):
    project.write("in.csv", "n\n1\n")
    config = "strategies: [steps.py]\npipeline:\n- read: in.csv\n- same\n- sort: m"
    project.write("steps.py", "def same(table): return table")
    assert "p.yaml:4: from 'same' on, the columns" in project.command("check", config).stderr
    project.write("steps.py", "import pipecfg\n@pipecfg.columns(n='integer')\ndef same(table): return table")
    assert "unknown column 'm'" in project.faults(config)[0][1]


@pytest.mark.parametrize("reply", ["{data: [{id: 1}]}", "[{id: 1}]"])
def test_a_test_gives_a_requests_reply(project, reply):
    steps = "[request: {url: 'http://127.0.0.1:9/orders', records: data}, derive: {id: id + 1}]"
    config = f"pipeline: {steps}\ntests: [{{given: {{'http://127.0.0.1:9/orders': {reply}}}, expect: [{{id: 2}}]}}]"
    assert "1 passed" in project.command("test", config).stdout


STEPS = """
    import os
    def flaky(table, name):
        assert os.environ.get("FAIL") != name
        return table
    def notify(table, name):
        with open(os.path.join(os.path.dirname(__file__), "sent.log"), "a") as log:
            print(name, file=log)
        return table
"""


def random_project(random):
    """Return jobs that each double a table from earlier ones, append it to a database and write it to a file."""
    jobs, spots = {}, []
    for n in range(random.randint(3, 6)):
        sources = [f"context:job{each}" for each in random.sample(range(n), min(n, random.randint(0, 2)))]
        source = f"out/{random.randrange(n)}.csv" if n else "in.csv"
        steps = [{"union": sources} if sources else {"read": source}, {"derive": {"n": f"n * 2 + {n}"}}]
        table = {"database": "sqlite:///shop.db", "table": f"t{n}", "mode": "append"}
        rest = [{"write": table}, {"write": f"out/{n}.csv"}, *([{"notify": f"job{n}"}] * (not random.randrange(2)))]
        for place, step in enumerate(random.sample(rest, len(rest))):
            spots.append(f"{n}.{place}")
            steps += [{"flaky": f"spot {spots[-1]}"}, step]
        jobs[f"job{n}"] = steps
    return jobs, spots


@pytest.mark.parametrize("seed", range(6))
def test_whole_job_by_job_and_resumed_runs_agree(project, monkeypatch, seed):
    import sqlite3

    chance = random.Random(seed)
    jobs, spots = random_project(chance)
    shuffled = chance.sample(list(jobs), len(jobs))

    def outputs(name, run):
        project.write(f"{name}/in.csv", "n\n1\n2\n")
        project.write(f"{name}/steps.py", STEPS)
        for place, job in enumerate(shuffled):
            project.write(f"{name}/jobs/{place}.yaml", json.dumps({"pipeline": [{job: jobs[job]}]}))
        run(
            PipelineContext(project.write(f"{name}/p.yaml", "include: jobs/*.yaml\nstrategies: steps.py"), history=True)
        )
        database, log = sqlite3.connect(project.folder / name / "shop.db"), project.folder / name / "sent.log"
        tables = [database.execute(f"select n from t{n}").fetchall() for n in range(len(jobs))]
        database.close()
        files = [project.read(f"{name}/out/{n}.csv") for n in range(len(jobs))]
        return tables, files, Counter(log.read_text().split() if log.exists() else [])

    def fail_and_resume(pc):
        monkeypatch.setenv("FAIL", f"spot {chance.choice(spots)}")
        with pytest.raises(StepError, match="flaky"):
            pc.execute()
        monkeypatch.delenv("FAIL")
        pc.execute(resume=True)

    whole = outputs("whole", PipelineContext.execute)
    assert outputs("resumed", fail_and_resume) == whole and set(whole[2].values()) <= {1}
    assert outputs("only", lambda pc: [pc.execute(only=job) for job in jobs])[:2] == whole[:2]
