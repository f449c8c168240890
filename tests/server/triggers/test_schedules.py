import shutil
from datetime import datetime
from pathlib import Path

import pytest

from pipecfg.state.history.runs import History

EVERY_MINUTE = "triggers: [schedule: '* * * * *']\npipeline: [use: 1]\n"


def ended(project, name):
    runs = History(project.folder).runs(f"{name}.yaml")
    return [(run["status"], run["error"]) for run in runs if run["status"] != "queued"]


@pytest.fixture(autouse=True)
def at_a_known_time(bench):
    bench.now = datetime.fromisoformat("2025-06-02T05:59:30Z").timestamp()


def test_it_fires_once_at_its_time(project, bench):
    project.write("p.yaml", "triggers: [{schedule: 0 8 * * *, timezone: Europe/Berlin}]\npipeline: [use: 1]")
    bench.poll(0, 29)
    assert bench.started == []
    bench.poll(1)
    bench.run_next()
    bench.poll(0, 1, 3600)
    assert bench.started == [("p", None)]


def test_ticks_do_not_pile_up(project, bench, caplog):
    project.write("p.yaml", EVERY_MINUTE)
    bench.poll(0, 60, 60, 60)
    bench.run_next()
    bench.poll(1)
    assert len(bench.started) == 1 and "an earlier run has not ended" in caplog.text
    bench.poll(3600)
    bench.run_next()
    bench.poll(1, 1)
    assert len(bench.started) == 2


def test_it_follows_edits(project, bench):
    bench.poll(0)
    project.write("p.yaml", EVERY_MINUTE)
    bench.poll(0, 60)
    bench.run_next()
    project.write("p.yaml", "pipeline: [use: 1]")
    bench.poll(60, 60)
    assert bench.started == [("p", None)]


def test_faults_and_a_full_queue_stop_nothing_else(project, bench, caplog):
    project.write("a.yaml", EVERY_MINUTE.replace("* * *", "x"))
    project.write("b.yaml", EVERY_MINUTE)
    bench.full = True
    bench.poll(0, 60)
    bench.full = False
    bench.poll(60)
    assert bench.started == [("b", None)]
    assert caplog.text.count("while it has faults") == 1
    assert ended(project, "b") == [("missed", "the queue was full")]


def test_a_time_that_finds_faults_is_a_failed_run(project, bench):
    project.write("p.yaml", EVERY_MINUTE)
    bench.poll(0)
    project.write("p.yaml", "triggers: [")
    bench.poll(60, 1)
    bench.restart()  # the text no longer tells its schedule, but the record does
    bench.poll(1, 60)
    assert bench.started == []
    assert [(status, error[:9]) for status, error in ended(project, "p")] == [("failed", "p.yaml:1:")] * 2


@pytest.mark.parametrize(
    ("down", "reason", "last"),
    [(20, None, None), (40, "the server was down", "06:00"), (160, "the server was down at 3 of its times", "06:02")],
)
def test_times_that_pass_while_the_server_is_down_are_one_missed_run(project, bench, down, reason, last):
    project.write("p.yaml", EVERY_MINUTE)
    bench.poll(0)
    for pause in (down, 0):
        bench.restart()
        bench.poll(pause)
    runs = [(run["status"], run["error"], run["started"][11:16]) for run in History(project.folder).runs()]
    assert (runs, bench.started) == ([("missed", reason, last)] if reason else [], [])
    bench.poll(60)
    assert bench.started == [("p", None)]


def test_a_schedule_that_was_removed_meanwhile_is_not_missed(project, bench):
    project.write("p.yaml", EVERY_MINUTE)
    bench.poll(0)
    project.write("p.yaml", "pipeline: [use: 1]")
    bench.restart()
    bench.poll(600)
    assert ended(project, "p") == []


def test_the_due_times_of_version_1_are_read(project, bench):
    project.write("p.yaml", EVERY_MINUTE)
    shutil.copy(Path(__file__).parents[1] / "version_1/schedules.json", bench.state_folder)
    bench.restart()
    bench.poll(0)
    assert ended(project, "p") == [("missed", "the server was down")]


def test_a_damaged_record_stops_no_schedule(project, bench, caplog):
    project.write("p.yaml", EVERY_MINUTE)
    (bench.state_folder / "schedules.json").write_text("{")
    bench.restart()
    bench.poll(0, 60)
    assert bench.started == [("p", None)] and "is damaged" in caplog.text
