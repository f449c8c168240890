import pytest


def test_an_upload_is_listed_read_and_never_replaced_unasked(api):
    assert api.put("files/in/a [1].csv", content="n\n1\n").status_code == 201
    assert api.put("files/in/a [1].csv", content="n\n2\n").status_code == 409
    head = api.get("files/in/a [1].csv?rows=true").json()
    assert (head["rows"], head["columns"]) == ([{"n": 1}], {"n": "integer"})
    assert api.run(head["starter"]).json()["result"] == [{"rows": 1, "total_n": 1}]
    assert api.put("files/in/a [1].csv?replace=true", content="n\n2\n").status_code == 200
    assert api.get("files/in/a [1].csv").text == "n\n2\n"
    assert "in/a [1].csv" in [each["path"] for each in api.get("files").json()["files"]]
    assert [each.name for each in (api.folder / "in").iterdir()] == ["a [1].csv"]


def test_a_page_comes_back_only_as_an_attachment(api):
    api.put("files/page.html", content="<p>hello</p>")
    headers = api.get("files/page.html").headers
    assert headers["content-type"] == "application/octet-stream"
    assert "attachment" in headers["content-disposition"] and "sandbox" in headers["content-security-policy"]


@pytest.mark.parametrize(
    "name", ["m.py", "q.sql", "p.yaml", "p.YML/a.csv", ".pipecfg/a.csv", "..%2Fa.csv", "%2Fa.csv", "out/a.csv", "m.csv"]
)
def test_only_data_in_the_folder_is_reached(api, tmp_path_factory, name):
    if not (api.folder / "m.py").exists():
        (outside := tmp_path_factory.mktemp("outside")).joinpath("a.csv").write_text("kept")
        (api.folder / "m.py").write_text("kept")
        (api.folder / "out").symlink_to(outside)
        (api.folder / "m.csv").symlink_to("m.py")
    assert api.put(f"files/{name}?replace=true", content="new").status_code == 403
    assert api.get(f"files/{name}").status_code in (403, 404)
    assert name not in [each["path"] for each in api.get("files").json()["files"]]
    assert (api.folder / "m.py").read_text() == (api.folder / "out/a.csv").read_text() == "kept"


def test_a_run_keeps_no_copy_of_what_it_wrote_outside(api):
    (api.folder / "far.yaml").write_text("pipeline:\n- use: {value: [a: 1]}\n- write: ../far.csv\n- write: near.csv\n")
    run = api.ended(api.post("pipelines/far/run").json()["id"])
    assert [each["target"] for each in run["outputs"]] == ["near.csv"]


def test_rejected_rows_are_kept_before_their_source_is_replaced(api):
    (api.folder / "self.csv").write_text("n\n1\n2\n")
    steps = "- read: self.csv\n- check: n > 1\n  rejects: low\n- write: self.csv\n"
    id = api.run(f"pipeline:\n{steps}").json()["id"]
    assert api.get(f"runs/{id}/bad-rows/0").json()["result"] == [{"n": 1, "_error": "n > 1 is false"}]
    assert api.get(f"runs/{id}/bad-rows/1").status_code == 404


def test_an_included_file_is_not_changed_or_shadowed(api):
    (api.folder / "whole.yaml").write_text("include: [./part-*.yaml]\npipeline: [a: [now]]\n")
    (api.folder / "part-1.yaml").write_text("pipeline:\n- b:\n  - use: context:x\n")
    (api.folder / "loose.yaml").write_text("pipeline: [c: [now]]\n")
    assert [fault["line"] for fault in api.post("pipelines/whole/run").json()["faults"]] == [None]
    assert api.delete("pipelines/part-1").status_code == 403
    assert api.post("pipelines/part-1/rename", json={"name": "free"}).status_code == 403
    assert api.post("pipelines/loose/rename", json={"name": "part-2"}).status_code == 403
    assert api.post("pipelines/loose/rename", json={"name": "part-1"}).status_code == 412
    assert api.put("pipelines/part-2", content="pipeline: [now]").status_code == 403
    assert api.delete("pipelines/whole").status_code == 409
    assert [each.name for each in api.folder.glob("part-*")] == ["part-1.yaml"]


def test_a_renamed_pipeline_gains_no_trust(api):
    (api.folder / "theirs.yaml").write_text("pipeline: [use: theirs]\n")
    api.put("pipelines/mine", content="pipeline: [read: ../far.csv]\n")
    assert api.delete("pipelines/theirs", headers={"If-Match": "older"}).status_code == 412
    assert api.delete("pipelines/theirs").status_code == 204
    assert api.post("pipelines/mine/rename", json={"name": "theirs"}).json()["trusted"] is False
    assert api.post("pipelines/theirs/run").status_code == 403
    assert api.post("pipelines/theirs/run", json={"version": "older"}).status_code == 412


def test_neither_a_preview_nor_a_new_name_moves_a_mark(api):
    (api.folder / "rising.csv").write_text("n\n1\n2\n")
    (api.folder / "load.yaml").write_text(text := "pipeline:\n- read: rising.csv\n  incremental: n\nfinally: [now]\n")
    for step in (0, 1):
        assert api.post("preview", json={"text": text, "name": "load", "step": step}).status_code == 200
    assert api.post("pipelines/load/run").json()["rows"] == 2
    assert api.post("pipelines/load/rename", json={"name": "other"}).status_code == 200
    assert api.post("pipelines/other/run").json()["rows"] == 0


@pytest.mark.parametrize("mode", ["replace", "append"])
def test_a_target_keeps_its_mark_when_its_pipeline_is_deleted(api, mode):
    (api.folder / "few.csv").write_text("n\n1\n2\n")
    text = f"pipeline: [{{read: few.csv, incremental: n}}, write: {{path: {mode}.csv, mode: {mode}}}]"
    assert api.put(f"pipelines/{mode}", content=text).status_code == 201
    assert api.post(f"pipelines/{mode}/run").json()["rows"] == 2
    assert api.delete(f"pipelines/{mode}").status_code == 204
    assert api.put(f"pipelines/{mode}", content=text).status_code == 201
    assert api.post(f"pipelines/{mode}/run").json()["rows"] == 0
    assert (api.folder / f"{mode}.csv").read_text() == "n\n1\n2\n"


def test_no_rows_show_what_sql_made_from_a_secret(project, serve, monkeypatch):
    monkeypatch.setenv("KEY", "k3y-0f-mine")
    project.write("a.csv", "n\n1\n")
    steps = "- read: a.csv\n- derive:\n    key: upper(${secret('KEY')})\n- check: n > 1\n"
    project.write("p.yaml", f"pipeline:\n{steps}")
    api = serve()
    run = api.ended(api.post("pipelines/p/run").json()["id"])
    assert "n > 1 is false" in run["error"] and run["bad_rows"] == []
    assert "are not kept" in run["messages"][0]["text"]

    made = "{up: upper(key), part: \"'k=' || left(key, 5)\", back: reverse(key), list: '[upper(key)]'}"
    made = made.replace("}", ", chance: \"'undermined'\"}")
    steps = f"- read: a.csv\n- derive:\n    key: ${{secret('KEY')}}\n- derive: {made}\n"
    masked = [{"n": 1, "key": "***", "up": "***", "part": "k=***", "back": "***", "list": ["***"]}]
    masked[0]["chance"] = "undermined"
    for text in (f"pipeline:\n{steps}- use: ${{previous | list}}\n", f"pipeline:\n{steps}"):
        project.write("p.yaml", text)
        assert (run := api.post("pipelines/p/run").json())["result"] == masked
    assert "MINE" not in api.get(f"runs/{run['id']}/result?format=csv").text
    assert api.post("preview", json={"text": text, "name": "p", "step": 2}).json()["rows"] == masked


def test_a_file_that_another_run_replaces_meanwhile_is_not_offered(api):
    (api.folder / "pause.py").write_text(
        "import os, time\ndef pause():\n    while not os.path.exists('go'):\n        time.sleep(0.01)\n"
    )
    writes = "pipeline:\n- use: {value: [n: %d]}\n- write: both.csv\n"
    slow = (
        f"strategies: [pause.py]\n{writes % 1}- write: mine.csv\n- write: {{path: mine.csv, mode: append}}\n- pause\n"
    )
    first = api.run(slow, params={"wait": False}).json()["id"]
    api.eventually((api.folder / "mine.csv").exists)
    second = api.run(writes % 2).json()["id"]
    (api.folder / "go").touch()
    assert [(each["kept"], each["changed"]) for each in api.ended(first)["outputs"]] == [(False, True), (True, False)]
    assert api.get(f"runs/{first}/outputs/0").status_code == 404
    assert api.get(f"runs/{first}/outputs/1").text.split() == ["n", "1", "1"]
    assert api.get(f"runs/{second}/outputs/0").text.split() == ["n", "2"]


def test_a_pipeline_that_watches_files_keeps_its_name(api):
    (api.folder / "watcher.yaml").write_text("triggers: [file: inbox/*.csv]\npipeline: [now]\n")
    answer = api.post("pipelines/watcher/rename", json={"name": "other"})
    assert answer.status_code == 409 and "files that it has handled" in answer.text


@pytest.mark.parametrize(
    ("within", "found"),
    [
        ("./deep/a [1].csv", ["deep/a [1].csv"]),
        ("deep/*.csv", ["deep/a [1].csv", "deep/er/b.csv"]),
        ("deep/**/b.*", ["deep/er/b.csv"]),
        ("deep/er", ["deep/er/b.csv"]),
        *((other, []) for other in ("deep/absent.csv", "deep/own.py", "../*", "/**", "s3://bucket/*", "a\0")),
    ],
)
def test_files_are_listed_within_a_place(api, within, found):
    (api.folder / "deep/er").mkdir(parents=True, exist_ok=True)
    for name in ("a [1].csv", "er/b.csv", "own.py"):
        (api.folder / "deep" / name).write_text("n\n1\n")
    assert [file["path"] for file in api.get("files", params={"within": within}).json()["files"]] == found


def test_a_data_file_is_not_taken_for_a_duckdb_file(api):
    (api.folder / "plain.csv").write_text("n\n1\n")
    run = api.run("pipeline: [use: [n: 2], write: {database: 'duckdb:///plain.csv', table: t}]").json()
    assert run["status"] == "failed" and (api.folder / "plain.csv").read_text() == "n\n1\n"
