import pickle
import sys
from importlib.metadata import EntryPoint

import pytest

from pipecfg import PipelineContext


def test_files_and_modules_beside_the_config(project):
    project.write("lib/steps.py", "from json import dumps\nfrom rates import RATE\ndef scale(n): return n * RATE")
    project.write("lib/rates.py", "RATE = 3")
    project.write("more/__init__.py", "")
    project.write("more/late.py", "def plus(n):\n    import rates\n    return n + rates.RATE\ndef _hidden(): ...")
    head = "strategies: [lib/steps.py, more.late]\npipeline: "
    assert project.result(head + "[{use: 2}, scale, plus]") == 9
    assert [message[:16] for _, message in project.faults(head + "[dumps, _hidden]")] == ["unknown strategy"] * 2


def test_two_projects_with_the_same_module_names(project):
    for name in "ab":
        project.write(f"{name}/helper.py", f"NAME = '{name}'")
        project.write(f"{name}/steps.py", "def name():\n    import helper\n    return helper.NAME")
        project.write(f"{name}/p.yaml", "strategies: [steps.py]\npipeline: [name]")
    path = list(sys.path)
    a, b = (PipelineContext(project.folder / name / "p.yaml") for name in "ab")
    assert [pc.execute()["main"] for pc in (a, b, a)] == ["a", "b", "a"]
    assert sys.path == path and "helper" not in sys.modules


def test_what_the_program_registers_wins(project):
    project.write("steps.py", "def f(): return 'file'\ndef now(): return 'file'")

    def f():
        return "program"

    with project.context("strategies: [steps.py]\npipeline: [{a: [f]}, {b: [now]}]", f) as pc:
        assert dict(pc.execute()) == {"a": "program", "b": "file"}


def test_a_module_that_cannot_be_loaded_is_the_only_fault(project):
    project.write("steps.py", "x = 1\nimport not_installed_anywhere")
    ((line, message),) = project.faults("strategies: [steps.py]\npipeline: [mine]")
    assert line == 1 and "not_installed_anywhere" in message and 'steps.py", line 2' in message
    assert "Did you mean 'steps.py'?" in project.faults("strategies: [step.py]\npipeline: [mine]")[0][1]


def test_entry_points(project, monkeypatch):
    entry = EntryPoint("shout", "string:capwords", "pipecfg.strategies")
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [entry] * (group == entry.group))
    assert project.result("- use: a b\n- shout") == "A B"


MODEL = """
    class Model:
        def predict(self):
            import late_weights
            return late_weights.W

    def fit():
        return Model()
    """


@pytest.mark.parametrize("on_path", [False, True])
def test_a_result_of_a_modules_class_outlasts_the_run(project, monkeypatch, on_path):
    if on_path:  # as in a notebook beside the config
        monkeypatch.syspath_prepend(project.folder)
    project.write("fitting.py", MODEL)
    with project.context("strategies: [fitting.py]\npipeline: [fit]") as pc:
        for weight in (1, 2):
            project.write("late_weights.py", f"W = {weight}")
            model = pc.execute()["main"]
            pc.check()
            assert pickle.loads(pickle.dumps(model)).predict() == weight
    assert pickle.loads(pickle.dumps(model)).predict() == 2


@pytest.mark.parametrize("runs_first", [False, True])
def test_an_edit_counts_though_the_program_has_imported_the_module(project, monkeypatch, runs_first):
    monkeypatch.syspath_prepend(project.folder)
    project.write("edited.py", "def rate(): return 1")
    pc, module = project.context("strategies: [edited.py]\npipeline: [rate]"), __import__("edited")
    try:
        if runs_first:
            assert pc.execute()["main"] == 1
        project.write("edited.py", "def rate(): return 2")
        assert pc.execute()["main"] == 2 and sys.modules["edited"] is module
    finally:
        del sys.modules["edited"]
