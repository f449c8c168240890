import pytest

from pipecfg.server.triggers.launcher import MAX_CHAIN, MAX_DEPTH
from pipecfg.server.triggers.poller import dispatch_event
from pipecfg.state.history.runs import History


def test_each_listener_without_faults_gets_the_data(project, bench, caplog):
    for name, event, more in (("a", "x", "oops: 1"), ("b", "x", ""), ("c", "x", ""), ("d", "y", "")):
        project.write(f"{name}.yaml", f"triggers: [event: {event}]\npipeline: [use: 1]\n{more}")
    dispatch_event(bench.launcher, "x", {"n": 1}, 0)
    assert bench.started == [("b", {"n": 1}), ("c", {"n": 1})] and "a was not started" in caplog.text
    [run] = History(project.folder).runs("a.yaml")
    assert (run["status"], run["trigger"]) == ("failed", "event x") and "oops" in run["error"]


def test_a_full_queue_is_logged(project, bench, caplog):
    project.write("p.yaml", "triggers: [event: x]\npipeline: [use: 1]")
    bench.full = True
    dispatch_event(bench.launcher, "x", None, 0)
    assert "p was not started by 'event x': the queue is full" in caplog.text


@pytest.mark.parametrize(("steps", "runs"), [("emit: x", MAX_DEPTH), ("emit: x, emit: x, emit: x", MAX_CHAIN)])
def test_a_cycle_ends(project, bench, caplog, steps, runs):
    project.write("p.yaml", f"triggers: [event: x]\npipeline: [{steps}]")
    dispatch_event(bench.launcher, "x", None, 0)
    bench.run_all()
    assert len(bench.started) == runs and "cycle" in caplog.text
    assert "cycle" in History(project.folder).runs(status="missed")[0]["error"]


def test_a_cycle_through_a_file_ends(project, bench):
    project.write("a.yaml", "triggers: [file: a.csv]\npipeline: [emit: x]")
    project.write("b.yaml", "triggers: [event: x]\npipeline: [read: a.csv, write: a.csv]")
    bench.poll(0)
    project.write("a.csv", "n\n1\n")
    bench.run_all()
    assert len(bench.started) == MAX_DEPTH + 1
    assert [run["file"] for run in History(project.folder).runs(status="missed")] == ["b.yaml"]
