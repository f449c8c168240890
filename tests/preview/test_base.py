import subprocess

import pytest

from pipecfg import ConfigError
from tests.preview.conftest import counts

CONFIG = """
strategies: [steps.py]
pipeline:
  - read: in.csv
  - check: {unique: id}
  - sql: {file: query.sql}
  - scale
  - run_pipeline: inner.yaml
  - write: {path: out.csv, mode: history, key: id}
"""


def write_version(project, folder, number):
    project.write(f"{folder}/steps.py", f"def scale(table):\n    return table.assign(a={number})\n")
    project.write(f"{folder}/query.sql", f"select *, {number} as b from input")
    project.write(f"{folder}/inner.yaml", f"pipeline:\n  - derive: {{c: {number}}}\n")
    project.write(f"{folder}/p.yaml", CONFIG)


def git(project, *arguments):
    settings = "-c", "user.name=test", "-c", "user.email=test@example.org"
    subprocess.run(["git", *settings, *arguments], cwd=project.folder.parent, check=True, capture_output=True)


@pytest.mark.parametrize("kind", ["revision", "file"])
def test_the_base_runs_its_own_code_on_the_same_inputs(project, diff, kind):
    project.write("in.csv", "id\n1\n")
    write_version(project, "." if kind == "revision" else "old", 1)
    if kind == "revision":
        for arguments in (["init"], ["add", "."], ["commit", "-m", "First"]):
            git(project, *arguments)
    base = "HEAD" if kind == "revision" else project.folder / "old/p.yaml"
    project.write("in.csv", "id\n1\n2\n")
    write_version(project, ".", 1)
    assert str(diff(CONFIG, base=base)).startswith(f"No difference from {base}.")
    write_version(project, ".", 10)
    [change] = diff(CONFIG, base=base)
    assert (change.added, change.removed, change.changed) == (0, 0, 2)
    assert {column.column: (column.total_before, column.total_after) for column in change.columns} == dict.fromkeys(
        "abc", (2, 20)
    )


def test_both_versions_get_the_same_reply_and_results_are_compared(project, diff, api):
    base = project.write("old.yaml", f'pipeline:\n  - request: {{url: "{api.url}", records: .}}\n  - derive: {{n: 1}}')
    [change] = diff(f'- request: {{url: "{api.url}", records: .}}\n- derive: {{n: 2}}', base=base, key="id")
    assert (change.target, [column.column for column in change.columns], api.methods) == ("the result", ["n"], ["GET"])


def test_both_versions_of_a_load_get_the_new_rows(project, diff):
    config = "pipeline: [{{read: in.csv, incremental: id}}, derive: {{n: {}}}, write: {{path: out.csv, mode: append}}]"
    project.write("in.csv", "id\n1\n")
    project.result(config.format(1))
    project.write("in.csv", "id\n1\n2\n")
    base = project.write("old.yaml", config.format(1))
    assert counts(found := diff(config.format(2), base=base, key="id")) == {"out.csv": (0, 0, 1)}
    assert not found.notes
    project.result(config.format(1))
    assert "The load in job 'main' has no new rows" in str(diff(config.format(2), base=base))


def test_both_versions_get_the_same_time(project, diff):
    config = """
    pipeline:
      - started: [now: "%S.%f"]
      - rows: [use: {value: [at: "${context.started}"]}, derive: {seen: now(), day: current_timestamp}, write: out.csv]
    """
    assert not diff(config, base=project.write("old.yaml", config)).differs


def test_an_edit_of_what_is_not_run_is_a_difference(project, diff, api):
    config = """
    pipeline:
      - use: {{value: [n: {}]}}
      - request: {{url: "{}", json: "${{previous}}"}}
      - execute: {{database: "sqlite:///shop.db", sql: drop table {}}}
    """
    base = project.write("old.yaml", config.format(1, api.url, "a"))
    assert not diff(config.format(1, api.url, "a"), base=base).differs
    assert [change.target.split()[0] for change in diff(config.format(1, api.url, "b"), base=base)] == ["execute"]
    assert [change.target.split()[0] for change in diff(config.format(2, api.url, "a"), base=base)] == ["request"]
    assert api.methods == []


def test_one_target_of_another_name_and_a_setting_that_the_base_lacks(project):
    base = project.write("old.yaml", "pipeline:\n  - use: {value: [{n: 1}]}\n  - write: old.csv")
    config = "environment: {n: 1}\npipeline:\n  - use: {value: [{n: '${n}'}]}\n  - write: new.csv"
    assert project.command("diff", config, "--base", str(base), "--exit-code").exit_code == 0
    done = project.command("diff", config, "--base", str(base), "--exit-code", "--set", "n=2")
    assert done.exit_code == 1 and "new.csv is compared with old.csv" in done.stdout


@pytest.mark.parametrize("base", ["nowhere.yaml", "--output=x"])
def test_an_unknown_base(project, diff, base):
    git(project, "init")
    with pytest.raises(ConfigError, match="is neither a config file nor a git revision"):
        diff("- use: 1", base=base)
