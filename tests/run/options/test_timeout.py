"""Each step here would take a minute or more, so a test that ends at all shows that it was stopped."""

import asyncio
import threading
import time

import polars as pl
import pytest

from pipecfg import StepError


def sleeps():
    time.sleep(600)


def spins():
    while True:
        try:  # noqa: SIM105
            sum(range(100))
        except Exception:
            pass


async def awaits():
    await asyncio.sleep(600)


def numbers():
    return pl.DataFrame({"n": range(1_000_000)})


FUNCTIONS = sleeps, spins, awaits, numbers
LONG_TABLE_STEP = "sql: select count(*) from big a cross join big b where (a.n + b.n) % 7 = 3"


@pytest.mark.parametrize("step", ["sleeps:", "spins:", "awaits:", LONG_TABLE_STEP])
def test_a_step_is_stopped(project, step):
    config = f"- big: [numbers]\n- slow:\n  - {step}\n    timeout: 0.1\n    on_failure: continue"
    assert project.result(config, *FUNCTIONS) == {"success": False, "error": "timed out after 0.1 s"}


@pytest.mark.parametrize("step", ["spins:", "awaits:"])
def test_a_step_is_stopped_on_another_thread(project, step):
    config = f"- {step}\n  timeout: 0.1\n  foreach: [1, 2]\n  parallel: 2\n  on_failure: continue"
    assert project.result(config, *FUNCTIONS)["error"] == "timed out after 0.1 s"


def test_a_step_that_cannot_be_stopped_fails_the_run_and_does_no_more(project):
    release, late = threading.Event(), []

    def blocks():
        release.wait()
        late.append(1)

    pc = project.context("- {blocks: , timeout: 0.1, on_failure: skip, retry: 3}\n- fail", blocks)
    with pytest.raises(StepError, match="cannot be stopped"):
        asyncio.run(pc.aexecute())
    release.set()
    for thread in threading.enumerate():
        if type(thread).__name__ == "Worker":
            thread.join()
    assert not late


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ("- job:\n  - {sleeps: , timeout: 99, on_failure: skip}\n  timeout: 0.1", "job 'job': timed out after 0.1 s"),
        ("execution: {timeout: 0.1}\npipeline: [{sleeps: , retry: 3}]", "the run: timed out after 0.1 s"),
        ("- job:\n  - {now: , timeout: 99}\n  - sleeps\n  timeout: 0.1", "job 'job': timed out"),
    ],
)
def test_an_outer_limit_is_not_an_inner_steps_failure(project, config, says):
    assert says in str(project.failure(config, *FUNCTIONS))
