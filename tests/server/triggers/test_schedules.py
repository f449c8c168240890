from datetime import datetime

import pytest

EVERY_MINUTE = "triggers: [schedule: '* * * * *']\npipeline: [use: 1]\n"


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
    assert caplog.text.count("while it has faults") == caplog.text.count("the queue is full") == 1


def test_an_unknown_strategy_starts_no_run(project, bench, caplog):
    project.write("p.yaml", EVERY_MINUTE.replace("use", "sue"))
    bench.poll(0, 60, 60)
    assert bench.started == [] and "it has faults" in caplog.text
