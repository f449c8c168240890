import sys
from importlib.metadata import EntryPoint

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
