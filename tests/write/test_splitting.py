import json
import os

import openpyxl
import polars as pl
import pytest

from pipecfg.security.confinement import Confinement, confined
from pipecfg.strategies import splitting
from pipecfg.strategies.splitting import safe_names

PEOPLE = "team,name,pay,note\nIT,Ann,90,\nHR / People,Bo,50,new\nIT,Cy,70,\n"
SPLIT = "- read: in.csv\n- write: {path: 'out/{team}.csv', split_by: team}"
SHEETS = """
    - people: [read: in.csv]
    - teams: [use: {value: [{Team: Ops, desks: 2}, {Team: IT, desks: 4}]}]
    - all: [use: "context:people", aggregate: {pay: avg(pay)}]
    - out:
        - write:
            path: "out/{team}.xlsx"
            split_by: team
            sheets:
              People: {table: "context:people", title: "Pay in {team}", totals: pay}
              Desks: "context:teams"
              All: {table: "context:all", shared: true}
"""


@pytest.fixture(autouse=True)
def _people(project):
    project.write("in.csv", PEOPLE)


def files(project):
    folder = project.folder / "out"
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def cells(path):
    return {sheet.title: list(sheet.values) for sheet in openpyxl.load_workbook(path, data_only=True)}


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "jsonl", "json", "parquet", "xlsx"])
def test_each_file_has_its_rows_and_every_column(project, suffix):
    assert len(project.json(SPLIT.replace("}.csv", f"}}.{suffix}"))) == 3
    assert files(project) == [f"HR - People.{suffix}", f"IT.{suffix}"]
    rows = project.json(f"- read: out/IT.{suffix}")
    assert [list(row.items()) for row in rows] == [
        [("team", "IT"), ("name", name), ("pay", pay), ("note", None)] for name, pay in (("Ann", 90), ("Cy", 70))
    ]


def test_each_sheet_has_only_its_values_rows(project):
    project.result(SHEETS)
    assert files(project) == ["HR - People.xlsx", "IT.xlsx", "Ops.xlsx"]
    hr, ops = (cells(project.folder / f"out/{name}.xlsx") for name in ("HR - People", "Ops"))
    assert hr["People"][0][0] == "Pay in HR / People"
    assert hr["People"][3:] == [("HR / People", "Bo", 50, "new"), ("Total", None, 50, None)]
    assert hr["Desks"] == [("Team", "desks")] and ops["Desks"][1:] == [("Ops", 2)]
    assert ops["People"][2:] == [("team", "name", "pay", "note")]
    assert hr["All"] == ops["All"] == [("pay",), (70,)]


def test_awkward_values_get_files_of_their_own_inside_the_folder(project):
    values = ["IT", "it", "a/b", "a:b", "a-b", "../up", "/etc", "..", "", None, "(no value)", "CON", "é", "e\u0301"]
    values += ["x" * 300, "x" * 301, "{team}", "%2F", "a\nb", "_x", "[a]", "a-b "]
    rows = [{"team": value, "n": n} for n, value in enumerate(values)]
    project.result("- write: {path: 'out/{team}/rows.jsonl', split_by: team}", input=rows)
    assert len({name.casefold() for name in files(project)}) == len(values)
    assert {"IT/rows.jsonl", "a-b/rows.jsonl", "CON-/rows.jsonl"} < set(files(project))
    assert sorted(project.result("- read: out/*/rows.jsonl")["n"]) == list(range(len(values)))
    assert safe_names(values) == safe_names(reversed(values))


def test_a_file_does_not_list_the_categories_of_other_files(project):
    names = pl.Series(["Ann", "Secret", "Cy", None], dtype=pl.Enum(["Cy", "Secret", "Ann"]))
    pl.DataFrame({"team": ["IT", "HR", "IT", "Ops"], "name": names}).write_parquet(project.folder / "in.parquet")
    project.result(SPLIT.replace(".csv", ".parquet"))
    assert pl.read_parquet_schema(project.folder / "out/IT.parquet")["name"] == pl.Enum(["Cy", "Ann"])
    assert [row["name"] for row in project.json("- read: out/*.parquet")] == ["Secret", "Ann", "Cy", None]


def test_the_file_of_a_value_that_is_gone_is_named(project):
    assert "did not write" not in project.command("run", SPLIT).stderr
    project.write("in.csv", "team,name\nIT,Bo\n")
    assert "1 file that this step did not write: out/HR - People.csv\n" in project.command("run", SPLIT).stderr


def test_several_columns(project):
    project.result("- read: in.csv\n- write: {path: 'out/{team}/{pay}.csv', split_by: 'team, pay'}")
    assert files(project) == ["HR - People/50.csv", "IT/70.csv", "IT/90.csv"]
    rows = "- use: {value: [{a: x-y, b: z}, {a: x, b: y-z}]}"
    assert "out/x-y-z.csv" in str(project.failure(rows + "\n- write: {path: 'out/{a}-{b}.csv', split_by: [a, b]}"))


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("path: out/a.csv, split_by: team", "in braces"),
        ("path: 'out/{team}/{name}.csv', split_by: team", "in braces"),
        ("path: 'out/{taem}.csv', split_by: taem", "Did you mean 'team'"),
        ("path: 'out/{team}.csv', split_by: team, mode: append", "whole files"),
        ("path: 'out/{team}.csv', split_by: team, partition_by: pay", "whole files"),
        ("path: 'out/{team}', split_by: team, format: delta", "whole files"),
        ("path: 'out/{team}.csv', split_by: team, totals: pay", "needs a workbook"),
        ("path: 'out/{team}.parquet', split_by: team, separator: tab", "does not apply"),
        ("path: 'out/{team}.xlsx', split_by: team, sheets: {A: [{team: a}], B: [{n: 1}]}", "shared: true"),
        ("path: 'out/{team}.xlsx', split_by: team, sheets: {A: [{team: a}], B: [{team: 1}]}", "cast one"),
        ("path: 'out/{team}.xlsx', split_by: team, sheets: {A: {table: [{n: 1}], shared: true}}", "nothing to split"),
        ("database: 'sqlite:///a.db', table: t, split_by: team", "goes with 'path'"),
    ],
)
def test_faults(project, arguments, says):
    [(line, message)] = project.faults(f"- read: in.csv\n- write: {{{arguments}}}")
    assert line == 3 and says in message


@pytest.mark.parametrize(
    ("last", "mode", "says"),
    [
        ("Ops,Di,inf", "replace", "out/Ops.xlsx: sheet"),
        ("Ops,Zed,1", "replace", "Zed"),
        ("Folder,Di,1", "replace", "is a folder"),
        ("Ops,Di,1", "create", "IT.xlsx"),
    ],
)
def test_no_file_changes_if_one_cannot_be_written(project, last, mode, says):
    steps = "- read: in.csv\n- check: name <> 'Zed'\n- derive: {pay: pay::double}\n"
    steps += f"- write: {{path: 'out/{{team}}.xlsx', split_by: team, mode: {mode}}}"
    project.write("in.csv", "team,name,pay\nIT,Ann,1\n")
    project.result(steps)
    before = (project.folder / "out/IT.xlsx").read_bytes()
    (project.folder / "out/Folder.xlsx").mkdir()
    project.write("in.csv", f"team,name,pay\nHR,Bo,1\nIT,Cy,2\n{last}\n")
    assert says in str(project.failure(steps))
    assert files(project) == ["IT.xlsx"] and (project.folder / "out/IT.xlsx").read_bytes() == before


def test_other_files_and_sheets_stay(project):
    project.write("out/notes.txt", "mine")
    for sheet in "AB":
        project.result(f"- read: in.csv\n- write: {{path: 'out/{{team}}.xlsx', split_by: team, sheet: {sheet}}}")
    assert "notes.txt" in files(project) and list(cells(project.folder / "out/IT.xlsx")) == ["A", "B"]


def test_no_rows_make_no_file_and_too_many_values_fail(project, monkeypatch):
    done = project.command("run", SPLIT.replace("- write", "- filter: pay < 0\n- write"))
    assert done.exit_code == 0 and "no file is written" in done.stderr
    monkeypatch.setattr(splitting, "MAX_FILES", 1)
    assert "the limit" in str(project.failure(SPLIT)) and not files(project)


def test_a_reader_waits_for_the_split(project):
    config = "- a: [read: in.csv, write: {path: 'out/{team}.csv', split_by: team}]\n- b: [read: out/IT.csv]"
    assert list(project.result(config)["pay"]) == [90, 70]
    with project.context(config) as pc:
        assert pc.check().all_jobs[1].depends_on == {"a"}


def test_files_that_a_later_run_would_read_back_are_a_fault(project):
    [(_, message)] = project.faults("- read: '*.csv'\n- write: {path: '{team}.csv', split_by: team}")
    assert "read it back" in message


def test_a_batch_replaces_files_only_if_that_is_said(project):
    config = SPLIT.replace("read: in.csv", "{read: in.csv, incremental: pay}")
    [(_, message)] = project.faults(config)
    assert "only the new rows" in message
    config = config.replace("split_by: team", "split_by: team, mode: replace")
    project.result(config)
    project.write("in.csv", PEOPLE + "IT,Di,95,\n")
    for _ in range(2):
        project.result(config)
        assert project.read("out/IT.csv") == "team,name,pay,note\nIT,Di,95,\n" and len(files(project)) == 2


def test_two_items_of_a_loop_do_not_share_a_file(project):
    assert "two items" in str(project.failure(SPLIT + "\n  foreach: [1, 2]"))
    project.result(SPLIT.replace("out/", "out/${item}/") + "\n  foreach: [1, 2]")
    assert {"1/IT.csv", "2/IT.csv"} < set(files(project))


@pytest.mark.parametrize("again", ["retry", "resume"])
def test_a_split_that_has_taken_place_is_not_in_its_own_way(project, again):
    steps = "read: in.csv, write: {path: 'out/{team}.csv', split_by: team, mode: create}, flaky"
    project.write(
        "steps.py", "import os\ndef flaky(input):\n    if os.environ.pop('FLAKY', None):\n        raise OSError\n"
    )
    config = f"strategies: [steps.py]\npipeline:\n- job: [{steps}]\n" + "  retry: {max_attempts: 2, backoff: none}" * (
        again == "retry"
    )
    os.environ["FLAKY"] = "1"
    assert project.command("run", config).exit_code == (again == "resume")
    if again == "resume":
        assert project.command("run", config, "--resume").exit_code == 0
    assert len(files(project)) == 2


def test_a_test_reads_what_a_split_would_write(project):
    config = """
        pipeline:
          - a: [read: in.csv, write: {path: 'out/{team}.csv', split_by: team}]
          - b: [read: out/X.csv, select: pay]
        tests:
          - name: one team
            given: {in.csv: [{team: X, pay: 1}, {team: Y, pay: 2}]}
            expect: [{pay: 1}]
    """
    done = project.command("test", config)
    assert "1 passed" in done.stdout and not files(project), done.output


def test_a_confined_split_writes_only_what_a_plain_write_may(project, tmp_path):
    (project.folder / "out").mkdir()
    (project.folder / "out/IT").symlink_to(tmp_path)
    with confined(Confinement(project.folder)):
        assert project.failure(SPLIT.replace("{team}", "{team}/a")).refused
        assert not files(project) and not (tmp_path / "a.csv").exists()
        project.result(SPLIT)
    assert files(project) == ["HR - People.csv", "IT.csv"]


def test_diff_sees_each_file_and_changes_none(project):
    project.result(SPLIT)
    project.write("in.csv", PEOPLE + "IT,Di,95,\nOps,Ed,1,\n")
    changes = json.loads(project.command("diff", SPLIT, "--format", "json").stdout)
    assert {change["target"]: change["added"] for change in changes if change["added"]} == {
        "out/IT.csv": 1,
        "out/Ops.csv": 1,
    }
    assert len(files(project)) == 2 and "Di" not in project.read("out/IT.csv")


@pytest.mark.slow
def test_a_store_gets_all_the_files(project, s3):
    project.result(SPLIT.replace("out/", f"{s3.url}/out/"))
    assert sorted(project.result(f"- read: {s3.url}/out/*.csv")["pay"]) == [50, 70, 90]


@pytest.mark.spark
def test_spark_writes_the_same_files(project, spark):
    project.result(SHEETS)
    expected = {name: cells(project.folder / "out" / name) for name in files(project)}
    project.result(SHEETS.replace("out/", "other/"), engine="spark")
    assert {path.name: cells(path) for path in (project.folder / "other").iterdir()} == expected
