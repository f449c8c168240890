import subprocess
import sys
from datetime import datetime
from types import SimpleNamespace

import pytest

from pipecfg.spec.triggers import Trigger


def config(trigger):
    return f"pipeline: [use: 1]\ntriggers:\n  - event: fine\n  - {trigger}\n"


@pytest.mark.parametrize(
    ("trigger", "line", "words"),
    [
        ("shedule: '* * * * *'", 4, "Did you mean 'schedule'?"),
        ("cron: '* * * * *'", 4, "there are: schedule, webhook, file, event"),
        ("nightly", 4, "KIND: VALUE"),
        ("schedule: 0 6 * *", 4, "five fields"),
        ("schedule: 0 0 6 * * *", 4, "five fields"),
        ("schedule: 61 6 * * *", 4, "bad minute"),
        ("schedule: 0 0 30 2 *", 4, "bad day-of-month"),
        ("schedule: '*/0 * * * *'", 4, "bad minute"),
        ("schedule: 0 6 * * *\n    timezon: UTC", 5, "Did you mean 'timezone'?"),
        ("schedule: 0 6 * * *\n    timezone: Europe/Berln", 5, "Did you mean 'Europe/Berlin'?"),
        ("schedule: 0 6 * * *\n    timezone: Europe", 5, "unknown time zone"),
        ("schedule: 0 6 * * *\n    timezone: ../x", 5, "unknown time zone"),
        ("event: a\n    file: b", 5, "put a dash before it"),
        ("event:", 4, "needs one value"),
        ("event: ${name}", 4, "no template"),
        ("webhook: a/b", 4, "is no name"),
        ("webhook: a\n    secret: abc", 5, "it takes 'secret_variable'"),
        ("webhook: a\n    secret_variable: s3cr3t", 5, "not the secret itself"),
        ("file: ../*.csv", 4, "outside"),
        ("file: /data/*.csv", 4, "outside"),
        ("file: ~/*.csv", 4, "outside"),
        ("file: .pipecfg/*", 4, "hidden"),
        ("file: inbox/", 4, "names no files"),
        ("file: a.csv\n    quiet: 0", 5, "more than 0"),
    ],
)
def test_a_fault_is_at_its_line(project, trigger, line, words):
    [(found, message)] = project.faults(config(trigger))
    assert found == line and words in message


def test_triggers_are_a_list(project):
    [(line, message)] = project.faults("pipeline: [use: 1]\ntriggers: {event: a}\n")
    assert line == 2 and "put a dash" in message


def test_a_run_needs_no_server_and_no_cron_without_a_schedule(project):
    project.context(config("file: inbox/*.csv"))
    code = "import sys, pipecfg; pipecfg.PipelineContext(sys.argv[1]).execute(); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, project.config], capture_output=True, text=True, check=True)
    assert not {"cronsim", "fastapi", "pipecfg.server"} & set(done.stdout.split())


@pytest.mark.parametrize(
    ("cron", "zone", "times"),
    [
        ("0 6 * * 0", "UTC", "2025-06-02T00:00 2025-06-08T06:00"),  # Sunday
        ("0 6 * * 7", "UTC", "2025-06-02T00:00 2025-06-08T06:00"),
        ("0 6 * * 1-5", "UTC", "2025-06-06T07:00 2025-06-09T06:00"),
        ("0 0 10 * fri", "UTC", "2025-06-02T00:00 2025-06-06T00:00 2025-06-10T00:00 2025-06-13T00:00"),
        ("0 0 29 2 *", "UTC", "2025-01-01T00:00 2028-02-29T00:00"),
        ("30 2 * * *", "Europe/Berlin", "2025-03-29T01:30 2025-03-30T01:00 2025-03-31T00:30"),  # no 02:30
        ("30 2 * * *", "Europe/Berlin", "2025-10-25T00:30 2025-10-26T00:30 2025-10-27T01:30"),  # two of them
        ("30 2 * * *", "Europe/Berlin", "2025-10-26T01:10 2025-10-27T01:30"),  # asked just before the second
        ("0 * * * *", "Europe/Berlin", "2025-10-25T23:00 2025-10-26T00:00 2025-10-26T01:00 2025-10-26T02:00"),
    ],
)
def test_the_times_of_a_schedule(cron, zone, times):
    moments = [datetime.fromisoformat(f"{each}Z") for each in times.split()]
    assert [Trigger("schedule", cron, timezone=zone).next_after(each) for each in moments[:-1]] == moments[1:]


def test_emit_hands_its_input_on_and_is_heard_from_a_nested_config(project):
    project.write("inner.yaml", "pipeline:\n  - emit: {name: inner, data: {n: '${previous}'}}\n")
    heard = []
    with project.context("- use: 7\n- emit: outer\n- run_pipeline: inner.yaml") as pc:
        pc.hook(SimpleNamespace(on_emit=lambda event: heard.append((event.target, event.output))))
        pc.check()
        assert pc.execute()["main"] == 7
    assert heard == [("outer", None), ("inner", {"n": 7})]


def test_an_event_that_no_trigger_could_name_is_a_fault(project):
    [(line, message)] = project.faults("- use: 7\n- emit: all done")
    assert line == 3 and "is no name" in message
