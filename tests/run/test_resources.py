import asyncio
import contextlib
import signal
import subprocess
import sys

import pytest

from pipecfg import StepContext, StepError


def test_properties_are_shared_within_a_run_and_new_in_the_next(project):
    def count(context: StepContext, *, stats):
        assert context.resources["stats"] is stats
        stats.set("n", stats.get("n") + 1)
        return stats.get("n")

    config = (
        "resources: {stats: {type: properties, values: {n: 0}}}\npipeline: [{count: 'resource:stats', foreach: [a, b]}]"
    )
    pc = project.context(config, count)
    assert pc.execute()["main"] == pc.execute()["main"] == [1, 2]


def test_a_provided_resource_is_not_copied_and_sees_the_failure(project):
    shared, seen = {}, []

    @contextlib.contextmanager
    def transaction():
        try:
            yield shared
        except StepError as error:
            seen.append(error.step)

    def put(*, into: dict):
        into["k"] = 1

    pc = project.context("- put: resource:db\n- fail", put)
    pc.provide("db", transaction)
    pc.provide("idle", lambda: 1 / 0)
    with pytest.raises(StepError):
        pc.execute()
    assert (shared, seen) == ({"k": 1}, ["fail"])


def test_async_steps_and_resources_share_one_loop(project):
    loops = []

    @contextlib.asynccontextmanager
    async def session():
        loops.append(asyncio.get_running_loop())
        yield
        loops.append(asyncio.get_running_loop())

    async def step(*, session):
        loops.append(asyncio.get_running_loop())
        yield 1

    pc = project.context("- step: resource:s\n- step: resource:s", step)
    pc.provide("s", session)

    async def main():
        assert pc.execute()["main"] == [1] and len(loops) == 4 and len(set(loops)) == 1
        loops.clear()
        await pc.aexecute()
        assert set(loops) == {asyncio.get_running_loop()}

    asyncio.run(main())


@pytest.mark.parametrize(
    ("config", "line", "says"),
    [
        ("resources: {stats: {type: properties}}\npipeline: [{use: 'resource:stat'}]", 2, "mean 'stats'"),
        ("pipeline: [now]\nresources:\n  s:\n    type: propertys", 4, "mean 'properties'"),
        ("pipeline: [now]\nresources:\n  s:\n    type: properties\n    valeus: {}", 5, "mean 'values'"),
    ],
)
def test_faults(project, config, line, says):
    ((found, message),) = project.faults(config)
    assert found == line and says in message


PROGRAM = """
import contextlib, signal, sys, time
from pipecfg import PipelineContext

@contextlib.contextmanager
def resource():
    try:
        yield
    finally:
        print("closed")

def work(*, r):
    print("working", flush=True)
    assert sys.argv[1] != "failure"
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
step = {"work": "resource:r", "timeout": 0.1 if sys.argv[1] == "timeout" else None}
pc = PipelineContext({"pipeline": [step], "finally": ["tidy"]})
pc.register(work), pc.register(lambda: print("tidied"), name="tidy"), pc.provide("r", resource)
pc.execute()
"""


@pytest.mark.parametrize("end", ["failure", "timeout", "SIGINT", "SIGTERM"])
def test_finally_runs_and_resources_are_closed_whatever_happens(end):
    command = [sys.executable, "-c", PROGRAM, end]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        assert process.stdout.readline() == "working\n"
        if end.startswith("SIG"):
            process.send_signal(getattr(signal, end))
        assert process.stdout.read() == "tidied\nclosed\n" and process.wait() != 0


def test_a_failure_in_finally_does_not_hide_the_first(project, caplog):
    assert "first" in str(project.failure("pipeline: [{fail: first}]\nfinally: [{fail: second}]"))
    assert "second" in caplog.text
    assert "second" in str(project.failure("pipeline: [now]\nfinally: [{fail: second}]"))


def test_finally_may_use_results_and_is_no_result_itself(project):
    assert (
        project.json(
            "pipeline: [{a: [{use: [{n: 1}]}]}, {b: [{use: 2}]}]\nfinally: [{use: 'context:a'}, {write: a.csv}]"
        )
        == 2
    )
    assert project.read("a.csv") == "n\n1\n"
