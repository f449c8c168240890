import subprocess
import sys
from traceback import extract_tb, format_exception

import pytest

from pipecfg import ConfigError, PipelineContext

STEPS = """
    def helper(rows):
        wanted = "nope"
        return rows[wanted]

    def broken(t):
        return helper(t)
    """
CONFIG = "strategies: [steps.py]\npipeline:\n  - use: {value: [{a: 1}]}\n  - limit: 1\n  - broken"


def test_each_execute_reads_the_config_again(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.write("p.yaml", "pipeline: [use: 1]")
    pc = PipelineContext("p.yaml")
    monkeypatch.chdir(project.folder.parent)
    project.write("p.yaml", "pipeline: [use: 2]")
    assert pc.execute()["main"] == 2
    project.write("p.yaml", "pipeline: [ues: 2]")
    with pytest.raises(ConfigError, match=r"^p\.yaml:1: unknown strategy"):
        pc.check()
    project.write("p.yaml", "pipeline: [use: 3]")
    assert pc.execute()["main"] == 3


def test_yaml_text_is_a_config(project):
    assert PipelineContext("pipeline: [use: 1]").execute()["main"] == 1
    assert PipelineContext(str(project.write("a: b", "pipeline: [use: 2]"))).execute()["main"] == 2
    with pytest.raises(ConfigError, match="<config>:3: unknown strategy"):
        PipelineContext("\n    pipeline:\n      - nwo\n    ").execute()
    with pytest.raises(ConfigError, match="cannot be read"):
        PipelineContext("to do: a.yaml")


def test_a_traceback_has_only_the_users_frames(project):
    project.write("steps.py", STEPS)
    error = project.failure(CONFIG)
    assert [frame.name for frame in extract_tb(error.__traceback__)] == ["failure", "execute", "broken", "helper"]
    assert "site-packages" not in "".join(format_exception(error))
    assert isinstance(error.__cause__, KeyError) and "__getitem__" in [f.name for f in extract_tb(error.full_traceback)]


def test_a_crash_in_installed_code_keeps_its_traceback(project):
    from json import loads

    error = project.failure("- use: '{'\n- loads", loads)
    assert "raw_decode" in "".join(format_exception(error))


def test_pdb_starts_in_the_users_frame(project):
    project.write("steps.py", STEPS)
    command = [sys.executable, "-m", "pipecfg", "run", "--pdb", project.write("p.yaml", CONFIG)]
    done = subprocess.run(command, input="p wanted * 2\nup\np list(t)\nq\n", capture_output=True, text=True)
    assert "'nopenope'" in done.stdout and "['a']" in done.stdout and done.returncode == 1
