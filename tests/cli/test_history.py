import json
import sys

import pytest
from click.testing import CliRunner

from pipecfg.cli import main


def ask(project, command, *arguments):
    return CliRunner().invoke(main, [command, str(project.config), *arguments], catch_exceptions=False)


def test_only_running_a_file_keeps_history(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    config = "pipeline: [{use: 1}]\ntests: [{name: one, job: main, expect: 1}]"
    for command in (["run", config, "--no-history"], ["test", config], ["check", config], ["history", config]):
        assert project.command(*command).exit_code == 0
    assert CliRunner().invoke(main, ["run", "-e", "use?1"]).exit_code == 0
    assert not (project.folder / ".pipecfg").exists()
    project.command("run", config)
    project.command("run", "- fail: oops")
    runs = json.loads(ask(project, "history", "--format", "json").stdout)
    assert [(run["id"], run["status"]) for run in runs] == [(2, "failed"), (1, "succeeded")]
    assert "2 | - fail: oops" in ask(project, "show", "last").stdout


@pytest.mark.parametrize("run", ["7", "first", "9" * 19, "last"])
def test_an_unknown_run_is_a_fault_of_the_call(project, run):
    done = project.command("show", "- use: 1", run)
    assert (done.exit_code, "p.yaml" in done.stderr) == (2, True)


def test_the_page_needs_neither_the_config_nor_graphviz_and_keeps_text_as_text(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    project.write("<i>.csv", "<u>\n1\n")
    config = """
        - <em>: [{read: <i>.csv}]
        - next: [{use: "context:<em>"}, {fail: "<script>\\e[2J"}]
        """
    project.command("run", config, "--input", '"<img>"')
    project.config.unlink()
    page = ask(project, "show", "1", "--html").stdout
    assert not [tag for tag in ("<em>", "<i>", "<u>", "<script", "<img") if tag in page]
    assert '<div id="line-3" class="source failed">' in page
    assert page.count('<path class="edge"') == 2
    assert "\\x1b[2J" in ask(project, "show", "1").stdout
