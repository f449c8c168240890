"""Which outputs are out of date, what a load's targets have had, and `trace` and `diff` over HTTP."""

import os
import sqlite3
import time
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from pipecfg import PipelineContext
from pipecfg.errors import PipelineError
from pipecfg.server.outputs import Outputs
from pipecfg.spec.load import load
from pipecfg.state.history.runs import History

COPY = "pipeline: [read: in/*.csv, check: n > 0, write: clean.csv]"
DB = "database: 'sqlite:///w.db'"


class Folder:
    def __init__(self, project):
        self.path, self._project, self.history = project.folder, project, History(project.folder)
        self._outputs = Outputs(self.history, self.path)
        self.write("in/a.csv", "n\n1\n")

    def write(self, name, text):
        time.sleep(0.02)  # files are stamped by a coarse clock
        self._project.write(name, text)
        time.sleep(0.02)

    def run(self, name, text=None):
        if text:
            self.write(f"{name}.yaml", text)
        with suppress(PipelineError):
            PipelineContext(self.path / f"{name}.yaml", history=True).execute()

    def reasons(self, field="outdated"):
        paths = sorted(self.path.glob("*.yaml"))
        pipelines = [SimpleNamespace(name=path.stem, path=path, config=load(path)) for path in paths]
        return {output["target"]: output[field] for output in self._outputs.describe(pipelines)}

    def change_since(self, id):
        return self._outputs.change_since(self.history.run(id), None)


@pytest.fixture
def folder(project):
    return Folder(project)


def test_a_failure_spreads_through_other_pipelines_until_each_has_run(folder):
    folder.run("clean", COPY)
    folder.run("report", "pipeline: [read: clean.csv, write: report.csv]")
    assert folder.reasons() == {"clean.csv": None, "report.csv": None}
    folder.write("in/b.csv", "n\n0\n")
    assert folder.reasons()["clean.csv"] == "in/b.csv changed"
    folder.run("clean")
    folder.run("report")
    assert folder.reasons() == {
        "clean.csv": "run 3 failed",
        "report.csv": "it is made from clean.csv, which clean has left out of date",
    }
    folder.write("in/b.csv", "n\n2\n")
    folder.run("clean")
    assert folder.reasons() == {"clean.csv": None, "report.csv": "clean.csv changed"}
    folder.run("report")
    assert not any(folder.reasons().values())


def test_an_edit_a_missed_run_and_a_file_with_an_old_time(folder):
    folder.run("p", COPY)
    folder.write("in/b.csv", "n\n2\n")
    os.utime(folder.path / "in/b.csv", (0, 0))
    assert folder.reasons() == {"clean.csv": "in/b.csv changed"}
    folder.write("p.yaml", "pipeline: [")
    assert folder.reasons() == {"clean.csv": "p.yaml changed"}
    folder.history.add_unstarted("p.yaml", "nightly", "missed", "down")
    assert folder.reasons() == {"clean.csv": "run 2 was missed"}
    folder.run("p", COPY.replace("clean", "other"))
    folder.history.add_unstarted("p.yaml", "nightly", "missed", "down", due=time.time() - 60)
    assert folder.reasons() == {"other.csv": None}


def test_each_output_goes_by_its_own_job(folder):
    folder.write("b.csv", "n\n1\n")
    folder.run("p", "pipeline:\n- a: [read: in/a.csv, write: x.csv]\n- b: [read: b.csv, check: n > 0, write: y.csv]")
    folder.write("b.csv", "n\n0\n")
    assert folder.reasons() == {"x.csv": None, "y.csv": "b.csv changed"}
    folder.run("p")
    assert folder.reasons() == {"x.csv": None, "y.csv": "run 2 failed"}


def test_a_loop_that_fails_keeps_the_outputs_that_it_did_not_reach(folder):
    folder.write("in/b.csv", "n\n1\n")
    steps = "[read: 'in/${item}.csv', check: n > 0, write: 'out/${item}.csv']"
    folder.run("p", f"pipeline:\n- all: {steps}\n  foreach: [a, b]")
    folder.write("in/b.csv", "n\n0\n")
    folder.run("p")
    assert folder.reasons()["out/b.csv"] == "run 2 failed"


def test_tables_are_followed_into_queries_and_a_load_with_nothing_new_is_current(folder):
    steps = f"- read: in/*.csv\n  incremental: files\n- write: {{{DB}, table: t, mode: append}}"
    folder.run("load", f"pipeline:\n{steps}")
    folder.run("side", f"pipeline: [read: in/a.csv, write: {{{DB}, table: u, mode: replace}}]")
    folder.run("sum", f"pipeline: [read: {{{DB}, query: select sum(n) as n from t}}, write: sum.csv]")
    folder.run("side")
    folder.write("load.yaml", f"pipeline:\n{steps}  # edited")
    for _ in range(7):
        folder.run("load")
    assert list(folder.reasons().values()) == [None] * 3
    folder.write("in/b.csv", "n\n2\n")
    assert "which load has left out of date" in folder.reasons()["sum.csv"]
    folder.run("load")
    assert folder.reasons()["sum.csv"].startswith("load has since written table t")


def test_a_pipeline_may_write_where_it_reads(folder):
    folder.run("p", "pipeline: [read: in/a.csv, write: in/a.csv]")
    assert folder.reasons() == {"in/a.csv": None}


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ("{write: o.csv, when: '${previous | length < 2}'}", "in/a.csv changed"),
        ("{stop: enough, when: '${previous | length > 1}'}, write: o.csv", "in/a.csv changed"),
        ("check: n > 0, write: o.csv]\n  on_failure: continue #", "job 'a' failed in run 2"),
        ("write: {path: o.csv, mode: append}, check: n > 0]\n  foreach: [1, 2] #", "run 2 failed"),
        ("write: o.csv]\n- b: [use: 'context:a', check: n > 0, write: {path: o.csv, mode: append}", "run 2 failed"),
        ("write: o.csv, check: n > 0", None),
    ],
)
def test_a_run_leaves_an_output_current_only_if_it_wrote_all_of_it(folder, steps, reason):
    folder.run("p", f"pipeline:\n- a: [read: in/a.csv, {steps}]")
    assert folder.reasons() == {"o.csv": None}
    folder.write("in/a.csv", "n\n0\n0\n")
    folder.run("p")
    assert folder.reasons() == {"o.csv": reason}


@pytest.mark.parametrize(
    ("text", "input", "output"),
    [
        ("pipeline: [read: in/a.csv, sql: {file: q.sql}, write: o.csv]", "q.sql", "o.csv"),
        ("strategies: [own.py]\npipeline: [read: in/a.csv, same, write: o.csv]", "own.py", "o.csv"),
        ("pipeline: [run_pipeline: in/inner.yaml]", "in/a.csv", "in/o.csv"),
        ("pipeline: [{a: [read: in/a.csv], cache: true}, b: [use: 'context:a', write: o.csv]]", "in/a.csv", "o.csv"),
    ],
)
def test_all_that_an_output_is_made_from_counts(folder, text, input, output):
    folder.write("q.sql", "select n from input")
    folder.write("own.py", "def same(rows): return rows")
    folder.write("in/inner.yaml", "pipeline: [read: a.csv, write: o.csv]")
    folder.run("p", text)
    folder.run("p")
    assert (folder.reasons(), folder.reasons("is_removed")) == ({output: None}, {output: False})
    folder.write(input, (folder.path / input).read_text() + "\n")
    assert folder.reasons() == {output: f"{input} changed"}
    assert folder.change_since(2) == f"{input} changed"
    (folder.path / output).unlink()
    assert folder.reasons("is_removed") == {output: True}


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_database_file_that_another_program_changes(folder, journal):
    with closing(sqlite3.connect(folder.path / "w.db")) as db:
        db.executescript(f"pragma journal_mode = {journal}; create table t (n integer)")
        folder.run("p", f"pipeline: [read: {{{DB}, table: t}}, write: o.csv]")
        folder.write("other.csv", "")
        assert folder.reasons() == {"o.csv": None}
        db.executescript("insert into t values (1)")
        assert folder.reasons() == {"o.csv": "w.db changed"}
        assert folder.change_since(1) == "w.db changed"


def test_a_table_that_is_emptied_has_changed(folder):
    folder.run("fill", f"pipeline: [read: in/a.csv, filter: n > 0, write: {{{DB}, table: t, mode: replace}}]")
    folder.run("p", f"pipeline: [read: {{{DB}, table: t}}, write: o.csv]")
    folder.write("in/a.csv", "n\n0\n")
    folder.run("fill")
    assert folder.reasons()["o.csv"] == "fill has since written table t in w.db"
    assert not any(folder.reasons("is_removed").values())


def test_rows_depend_on_a_database_file(api):
    text = "pipeline: [read: {database: 'sqlite:///in.db', table: t}, write: {database: 'sqlite:///out.db', table: t}]"
    assert api.post("check", json={"text": text}).json()["inputs"] == ["in.db"]


def test_marks_say_which_target_is_behind(api):
    text = f"""
        environment: {{all: true}}
        pipeline:
          - {{read: ids.csv, incremental: id}}
          - write: {{path: first.csv, mode: append}}
          - {{write: {{{DB}, table: second, mode: append}}, when: "${{all}}"}}
    """
    assert api.put("pipelines/load", content=text).is_success  # and so confined
    assert api.get("pipelines/load/marks").json() == {"sources": []}
    for rows, environment in (("1\n", {}), ("1\n2\n", {"all": False})):
        (api.folder / "ids.csv").write_text(f"id\n{rows}")
        assert api.post("pipelines/load/run", json={"environment": environment}).json()["status"] == "succeeded"
    [source] = api.get("pipelines/load/marks").json()["sources"]
    assert [(each["target"], each["progress"], each["rows"], each["state"]) for each in source["targets"]] == [
        ("first.csv", "id = 2", 2, ""),
        ("w.db: second", "id = 1", 1, "behind"),
    ]
    blocks = api.post("diff", json={"text": text, "name": "load"}).json()["blocks"]
    assert [block["heading"] for block in blocks if "heading" in block] == [
        "second in w.db: 1 row added (1 → 2 rows, compared whole)"
    ]


def test_a_trace_counts_up_to_a_failure_and_writes_nothing(api):
    (api.folder / "n.csv").write_text("n\n1\n2\n3\n")
    text = "environment: {least: 0}\npipeline:\n- read: n.csv\n- filter: n > ${least}\n- write: no.csv\n- check: n > 2"
    answer = api.post("trace", json={"text": text, "where": "n = 1", "environment": {"least": 1}}).json()
    assert [step["rows"] for step in answer["steps"]] == [3, 2, 2, None]
    assert answer["blocks"][0]["rows"][1][-1] == "1 matching row went here"
    assert [fault["line"] for fault in answer["faults"]] == [6]
    assert not (api.folder / "no.csv").exists()


@pytest.mark.parametrize("route", ["trace", "diff"])
def test_they_are_confined(api, route):
    (api.folder.parent / "outside.csv").write_text("n\n1\n")
    for steps in ("read: ../outside.csv", "use: {value: [n: 1]}, write: ../outside.csv"):
        assert api.post(route, json={"text": f"pipeline: [{steps}]"}).status_code == 403


def test_a_condition_cannot_spell_out_the_operators_secret(serve, project, monkeypatch):
    monkeypatch.setenv("KEY", "sesame-1234")
    text = """pipeline: [use: {value: [n: 1]}, derive: {key: "${secret('KEY')}"}]"""
    project.write("p.yaml", text)
    api, draft = serve(), {"text": text, "name": "p"}
    assert [step["rows"] for step in api.post("trace", json=draft).json()["steps"]] == [1, 1]
    for where in ("key like 's%'", "key like 'x%'", "cast(left(key, 2) as integer) = 1"):
        answer = api.post("trace", json=draft | {"where": where})
        assert answer.status_code == 403 and "puts a secret into SQL" in answer.text


def test_a_fault_in_the_condition_names_no_option(api):
    answer = api.post("trace", json={"text": "pipeline: [use: {value: [n: 1]}]", "where": "m = 1"})
    assert answer.json()["faults"][0]["message"].startswith("unknown column 'm'")


def test_a_refused_path_is_not_watched(api):
    id = api.run("pipeline: [read: ../private.csv]").json()["id"]
    (api.folder.parent / "private.csv").write_text("n\n1\n")
    assert api.get(f"runs/{id}/outdated").json() == {"outdated": None}
