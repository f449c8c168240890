"""What belongs to one run stays there."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent
from types import SimpleNamespace

import pytest

from pipecfg import PipelineContext, StepError

STEPS = """
    import asyncio, importlib
    import helpers
    async def whose(input=None):
        await asyncio.sleep(0.05)
        import helpers as late
        inner = importlib.import_module("parts.inner")
        return [*(input or []), helpers.NAME + late.NAME + inner.NAME]
"""


def write_project(project, folder, name, steps="[whose]"):
    project.write(f"{folder}/steps.py", STEPS)
    project.write(f"{folder}/helpers.py", f"NAME = '{name}'")
    project.write(f"{folder}/parts/__init__.py", "")
    project.write(f"{folder}/parts/inner.py", f"NAME = '{name}'")
    return project.write(f"{folder}/p.yaml", f"strategies: [steps.py]\npipeline: {steps}")


def test_a_nested_config_has_its_own_modules(project):
    write_project(project, "sub", "c")
    config = write_project(project, ".", "p", "[whose, {run_pipeline: sub/p.yaml}, whose]")
    assert PipelineContext(config).execute()["main"] == ["ppp", "ccc", "ppp"]


def test_concurrent_projects_have_their_own_modules(project):
    contexts, before = [PipelineContext(write_project(project, name, name)) for name in "abc"], __import__

    async def main():
        return await asyncio.gather(*(pc.aexecute() for pc in contexts))

    assert [store["main"] for store in asyncio.run(main())] == [["aaa"], ["bbb"], ["ccc"]]
    assert __import__ is before and "helpers" not in sys.modules


def test_a_run_that_starts_during_anothers_import_changes_nothing(project):
    first, second = (PipelineContext(write_project(project, name, name)) for name in "ab")
    project.write("a/parts/__init__.py", "import time; open(__file__ + '.begun', 'w').close(); time.sleep(0.2)")
    project.write("a/parts/inner.py", "from helpers import NAME")

    def run_second():
        while not (project.folder / "a/parts/__init__.py.begun").exists():
            time.sleep(0.01)
        return second.execute()

    project.write("b/parts/__init__.py", "import time; time.sleep(0.3)")
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(first.execute), pool.submit(run_second)]
    assert [run.result()["main"] for run in runs] == [["aaa"], ["bbb"]]


def test_overlapping_runs_of_one_project_share_its_classes(project):
    code = "import pickle, time\nclass Model: pass\ndef make(): return Model()\n"
    project.write(
        "steps.py", f"{code}def fits(m): time.sleep(0.05); return type(pickle.loads(pickle.dumps(m))) is Model"
    )
    project.write("sub/child.yaml", "strategies: [../steps.py]\npipeline: [fits]")
    config = "strategies: [steps.py]\npipeline: [make, {run_pipeline: sub/child.yaml, foreach: [1, 2], parallel: 2}]"
    assert project.result(config) == [True, True]


def test_the_programs_module_of_the_same_name_is_not_the_projects(project, monkeypatch):
    monkeypatch.syspath_prepend(project.write("program/helpers.py", "NAME = 'program'").parent)
    monkeypatch.delitem(sys.modules, "helpers", raising=False)
    import helpers

    try:
        assert PipelineContext(write_project(project, "a", "a")).execute()["main"] == ["aaa"]
        assert sys.modules["helpers"] is helpers
    finally:
        del sys.modules["helpers"]


def test_each_run_imports_the_code_as_it_is_then_and_only_once(project):
    code = "open(__file__ + '.log', 'a').write('.')\nseen = []\ndef count(): seen.append({}); return seen"
    project.write("steps.py", code.format(1))
    pc = project.context("strategies: [steps.py]\npipeline: [count]")
    pc.check()
    assert [pc.execute()["main"], pc.execute()["main"]] == [[1], [1]] and project.read("steps.py.log") == ".."
    pc.check()
    project.write("steps.py", code.format(2))
    assert pc.execute()["main"] == [2]


def test_concurrent_runs_of_one_context_return_their_own_store(project):
    together = threading.Barrier(3, timeout=20)

    def tenfold(n):
        together.wait()
        return n * 10

    async def main():
        return await asyncio.gather(*map(project.context("- tenfold", tenfold).aexecute, [1, 2, 3]))

    assert [store["main"] for store in asyncio.run(main())] == [10, 20, 30]


def test_a_file_that_a_hook_refreshes_is_read_as_it_is_then(project):
    os.utime(project.write("in.csv", "n\n1\n"), (0, 0))
    pc = project.context("- read: in.csv")
    pc.hook(SimpleNamespace(before_step=lambda _: project.write("in.csv", "n\n2\n")))
    assert pc.execute()["main"]["n"].tolist() == [2]


def test_a_failure_can_be_pickled(project):
    project.write("in.csv", "n\n1\n-1\n")
    error = project.failure("- read: in.csv\n- check: n > 0")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.step, copy.line, str(copy)) == (StepError, "check", 3, str(error))
    assert copy.rows["n"].tolist() == [-1] and copy.arguments == {"rules": "n > 0"}
    assert str(copy.__cause__) == str(error.__cause__)


def test_what_cannot_be_pickled_is_left_out_of_a_failure(project):
    def lock():
        return threading.Lock()

    def crash(value, n):
        raise ValueError(value)

    copy = pickle.loads(pickle.dumps(project.failure("- lock\n- crash: 2", lock, crash)))
    assert (copy.input, copy.arguments, copy.__cause__) == (None, {"n": 2}, None) and "ValueError" in str(copy)


def python(project, script):
    command = [sys.executable, "-c", dedent(script)]
    return subprocess.run(command, cwd=project.folder, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("parent", "wanted"),
    [
        ("import polars", "2"),
        ("run()", "with spawn"),
        ("import polars; polars.DataFrame({'n': range(9999)}).group_by('n').len()", "with spawn"),
    ],
)
def test_a_forked_child_runs_or_says_why_not(project, parent, wanted):
    project.write("in.csv", "n\n1\n2\n")
    script = f"""
        import multiprocessing
        def run():
            from pipecfg import PipelineContext
            return len(PipelineContext({{"pipeline": [{{"read": "in.csv"}}, {{"sort": "n"}}]}}).execute()["main"])
        {parent}
        with multiprocessing.get_context("fork").Pool(1) as pool:
            try:
                print(pool.apply(run))
            except Exception as error:
                print(error)
    """
    assert wanted in python(project, script).stdout


@pytest.mark.parametrize(
    ("pipeline", "last", "printed"),
    [
        ("[{use: 1}]", "[terminate, done]", "done"),
        ("[fail]", "[terminate, done]", "done"),
        ("[terminate, done]", "[done]", "done"),
        ("[{use: 1}]", "[terminate, terminate, done]", ""),
        ("[terminate]", "[terminate, done]", ""),
    ],
)
def test_only_a_second_sigterm_cuts_finally_short(project, pipeline, last, printed):
    project.write("p.yaml", f"pipeline: {pipeline}\nfinally: {last}")
    script = """
        import signal
        from pipecfg import PipelineContext
        pc = PipelineContext("p.yaml")
        pc.register(lambda: signal.raise_signal(signal.SIGTERM), "terminate")
        pc.register(lambda: print("done"), "done")
        pc.execute()
    """
    done = python(project, script)
    assert (done.returncode, done.stdout.strip()) == (128 + signal.SIGTERM, printed)
