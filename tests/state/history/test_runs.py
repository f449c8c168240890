import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from pipecfg import PipelineContext, PipelineError
from pipecfg.state.history import runs
from pipecfg.state.history.runs import History


def statuses(history):
    return sorted(run["status"] for run in history.runs())


def test_eight_runs_at_once_of_which_three_are_killed(project):
    code = """
        import pathlib, time
        def wait(input, gate):
            while not pathlib.Path(gate).exists():
                time.sleep(0.02)
        """
    project.write("steps.py", code)
    project.context(f"strategies: [steps.py]\npipeline: [{{use: 1}}, {{wait: '{project.folder}/go'}}]")
    history, command = History(project.folder), [sys.executable, "-m", "pipecfg", "run", str(project.config)]
    processes = [subprocess.Popen(command) for _ in range(8)]
    try:
        while [history.run(run["id"])["steps"][1]["status"] for run in history.runs()] != ["running"] * 8:
            assert all(each.poll() is None for each in processes)
            time.sleep(0.1)
        assert statuses(history) == ["running"] * 8
        for each in processes[:3]:
            each.kill()
    finally:
        project.write("go", "")
    assert [each.wait() for each in processes] == [-9] * 3 + [0] * 5
    assert statuses(history) == ["interrupted"] * 3 + ["succeeded"] * 5
    killed = next(history.run(run["id"]) for run in history.runs() if run["status"] == "interrupted")
    assert ([step["status"] for step in killed["steps"]], killed["seconds"]) == (["succeeded", "interrupted"], None)
    project.result("- use: 1", history=True)
    assert sorted(path.name for path in history.home.iterdir()) == [".gitignore", "history.db", "unfinished"]
    with closing(sqlite3.connect(history.home / "history.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_configs_share_a_home_without_mixing(project, tmp_path, monkeypatch):
    monkeypatch.setenv("PIPECFG_HOME", str(tmp_path / "home"))
    for name in ("a/p.yaml", "a/q.yaml", "b/p.yaml"):
        PipelineContext(project.write(name, "pipeline: [{use: 1}]"), history=True).execute()
    a, b = History(project.folder / "a"), History(project.folder / "b")
    assert [[run["id"] for run in found] for found in (a.runs(), a.runs("p.yaml"), b.runs())] == [[2, 1], [1], [3]]
    assert [run["id"] for run in a.runs(limit=1, before=2)] == [1]
    assert a.run(3) is None


def test_a_queued_run_is_carried_out_under_its_id(project):
    history = History(project.folder)
    id = history.queue("p.yaml", "webhook: orders")
    assert history.run(id)["status"] == "queued"
    pc = project.context("- use: 1", history=id)
    pc.execute()
    assert not history.end(id, "cancelled")
    assert [(run["id"], run["status"], run["trigger"]) for run in history.runs()] == [
        (pc.run_id, "succeeded", "webhook: orders")
    ]


def test_a_run_that_was_ended_from_outside_stays_so(project):
    history = History(project.folder)
    before, during = history.queue("p.yaml"), history.queue("p.yaml")
    history.end(before, "failed", "no worker")

    def cancel():
        return history.end(during, "cancelled")

    with pytest.raises(PipelineError, match="not queued"):
        project.result("- cancel", cancel, history=before)
    assert project.result("- cancel", cancel, history=during)
    assert [(run["status"], run["error"]) for run in history.runs()] == [("cancelled", None), ("failed", "no worker")]


def test_the_oldest_runs_go_first(project, monkeypatch):
    history = History(project.folder)
    waiting = history.queue("p.yaml")
    monkeypatch.setattr(runs, "MAX_RUNS", 3)
    for _ in range(5):
        project.result("- use: 1", history=True)
    assert [run["id"] for run in history.runs()] == [6, 5, 4, waiting]
    monkeypatch.setattr(runs, "MAX_BYTES", 100_000)
    for _ in range(3):
        project.result(f"- use: 1 # {'x' * 50_000}", history=True)
    assert [run["id"] for run in history.runs()] == [9, waiting]


def test_a_config_keeps_its_last_failure_and_is_not_crowded_out(project, monkeypatch):
    history = History(project.folder)
    for file in ("rare.yaml", "rare.yaml", "p.yaml"):
        history.add_unstarted(file, "nightly", "failed", "why")
    monkeypatch.setattr(runs, "MAX_RUNS", 2)
    for _ in range(3):
        project.result("- use: 1", history=True)
    assert [run["id"] for run in history.runs()] == [6, 5, 3, 2, 1]
    monkeypatch.setattr(runs, "MAX_RUNS", 500)
    monkeypatch.setattr(runs, "MAX_BYTES", 200_000)
    for _ in range(5):
        project.result(f"- use: 1 # {'x' * 50_000}", history=True)
    assert [run["id"] for run in history.runs(status="failed")] == [3, 2, 1]
    assert [run["id"] for run in history.runs(status="succeeded")] == [11, 10, 9]


def test_a_live_run_does_not_hide_an_interrupted_one(project):
    history = History(project.folder)
    history.end(interrupted := history.queue("p.yaml"), "interrupted")
    _, lock = history.start("p.yaml", {})
    assert [run["id"] for run in history.runs(limit=1, status="interrupted")] == [interrupted]
    lock.remove()
