import base64
import io
from decimal import Decimal

import polars as pl
import pytest

from pipecfg.server import accepted


def test_a_stored_pipeline_takes_values_and_is_in_history(api):
    (api.folder / "in.csv").write_text("n\n1\n2\n")
    (api.folder / "some.yaml").write_text("environment: {k: 0}\npipeline:\n- read: in.csv\n- filter: n > ${k}\n")
    answer = api.post("pipelines/some/run", json={"environment": {"k": 1}}).json()
    id = answer.pop("id")
    table = {"result": [{"n": 2}], "rows": 1, "truncated": False, "columns": {"n": "integer"}}
    assert answer == {"status": "succeeded", "error": None, "faults": []} | table
    assert [(run["id"], run["trigger"]) for run in api.get("runs?pipeline=some").json()] == [(id, "api")]
    assert [step["step"] for step in api.get(f"runs/{id}").json()["steps"]] == ["read", "filter"]
    assert "some.yaml" in api.get(f"runs/{id}/report").text
    assert api.post("pipelines/some/run", json={"environment": {"other": 1}}).status_code == 422
    assert api.post("pipelines/some/run", json={"enviroment": {}}).status_code == 422
    assert "Did you mean 'some'" in api.post("pipelines/soem/run").json()["error"]


@pytest.mark.parametrize(("step", "status"), [("raed: a.csv", 422), ("read: ../a.csv", 403), ("fail: no good", 200)])
def test_a_fault_a_refusal_and_a_failure(api, step, status):
    answer = api.run(f"pipeline:\n- {step}\n")
    run = answer.json()
    assert (answer.status_code, run["status"], run["faults"][0]["line"]) == (status, "failed", 2)
    assert api.get(f"runs/{run['id']}").json()["status"] == "failed"
    assert api.get(f"runs/{run['id']}/result").status_code == 409


def test_a_run_that_keeps_going_has_every_failure(api):
    config = (
        "execution: {parallel: 2, keep_going: true}\npipeline:\n- a: [fail: first]\n- b: [fail: second]\n- c: [use: 1]"
    )
    run = api.run(config).json()
    assert [fault["line"] for fault in run["faults"]] == [3, 4]
    for record in (run, api.get(f"runs/{run['id']}").json()):
        assert "first" in record["error"] and "second" in record["error"]
    assert [job["status"] for job in record["jobs"]] == ["failed", "failed", "succeeded"]


def test_files_come_with_a_config_and_go_with_its_run(api):
    text, encoded = "pipeline:\n- read: up/a.csv\n", base64.b64encode(b"n\n7\n").decode()
    answers = [
        api.post("run", json={"pipeline": [{"read": "up/a.csv"}], "files": {"up/a.csv": encoded}}),
        api.run(f"files:\n  up/a.csv: {encoded}\n{text}"),
        api.post("run", data={"config": text}, files={"file": ("up/a.csv", b"n\n7\n")}),
        api.post("run", files={"config": ("p.yaml", text), "file": ("up/a.csv", b"n\n7\n")}),
    ]
    assert [each.json()["result"] for each in answers] == [[{"n": 7}]] * 4
    assert api.run(text).status_code == 422
    assert not any(api.service.uploads.iterdir())


def test_a_call(api):
    assert api.get("strategies/use/call?value=007").json()["result"] == "007"
    assert api.get("strategies/use/call", params={"value": "${1 + 1}"}).json()["result"] == "${1 + 1}"
    assert api.post("strategies/limit/call?n=1", json={"input": [{"a": 1}, {"a": 2}]}).json()["result"] == [{"a": 1}]
    assert api.get("strategies/use/call?value=1&value=2").status_code == 422
    assert "Did you mean 'use'" in api.get("strategies/ues/call").json()["error"]


def test_a_posted_file_is_the_input_and_comes_back_as_no_page(api):
    page = b"<script>1</script>"
    raw = {"Content-Type": "text/html", "Content-Disposition": 'attachment; filename="a.html"'}
    for options in ({"files": {"file": ("a.html", page)}}, {"content": page, "headers": raw}):
        answer = api.post("strategies/log/call?message=hello", **options)
        assert (answer.content, answer.headers["content-disposition"]) == (page, 'attachment; filename="a.html"')
        assert "sandbox" in answer.headers["content-security-policy"]
        assert api.get(f"runs/{answer.headers['x-run-id']}/result").content == page


def test_a_large_table_is_paged_and_downloaded(api):
    frame = pl.DataFrame({"n": range(2500), "price": Decimal("12345678901234567890.10")})
    frame.write_parquet(api.folder / "many.parquet")
    answer = api.run("pipeline:\n- read: many.parquet\n")
    run = answer.json()
    assert (len(run["result"]), run["rows"], run["truncated"]) == (1000, 2500, True)
    assert '"price": 12345678901234567890.10' in answer.text
    path = f"runs/{run['id']}/result"
    last = api.get(f"{path}?offset=2498&limit=5").json()
    assert ([row["n"] for row in last["result"]], last["truncated"]) == ([2498, 2499], False)
    assert api.get(f"{path}?offset=9999").json()["result"] == []
    assert pl.read_parquet(io.BytesIO(api.get(f"{path}?format=parquet").content)).equals(frame)
    assert api.get(f"{path}?format=csv").text == frame.write_csv()


def test_a_result_says_when_it_is_cut(api):
    pl.DataFrame({"n": pl.int_range(1_000_050, eager=True)}).write_parquet(api.folder / "more.parquet")
    run = api.run("pipeline:\n- read: more.parquet\n- filter: n >= 10\n").json()
    last = api.get(f"runs/{run['id']}/result?offset=999999").json()
    assert (last["rows"], last["kept"], last["result"]) == (1_000_040, 1_000_000, [{"n": 1_000_009}])
    assert last["truncated"]
    assert "first-1000000-rows" in api.get(f"runs/{run['id']}/result?format=parquet").headers["content-disposition"]


def test_large_rows_make_a_shorter_page(api):
    pl.DataFrame({"text": [f"{n}" + "x" * 100_000 for n in range(200)]}).write_parquet(api.folder / "wide.parquet")
    run = api.run("pipeline:\n- read: wide.parquet\n").json()
    assert (0 < len(run["result"]) < 100, run["rows"], run["truncated"]) == (True, 200, True)


def test_old_results_make_room(api, monkeypatch):
    monkeypatch.setattr(accepted, "MAX_RESULTS", 2)
    ids = [api.get(f"strategies/use/call?value={n}").json()["id"] for n in range(3)]
    assert [api.get(f"runs/{id}/result").json().get("result") for id in ids] == [None, 1, 2]
    assert not api.service.results.path(ids[0]).exists()
    assert [api.get(f"runs/{id}").json()["expired"] for id in ids] == [True, False, False]


def test_a_pipeline_keeps_its_own_results_and_its_last_failure(api, monkeypatch):
    monkeypatch.setattr(accepted, "MAX_RESULTS", 2)
    (api.folder / "rare.yaml").write_text("pipeline: [use: 7]")
    (api.folder / "busy.yaml").write_text("pipeline: [check: n > 0]")
    rare = api.post("pipelines/rare/run").json()["id"]
    failed, *_ = [api.post("pipelines/busy/run", json={"input": [{"n": n}]}).json()["id"] for n in range(5)]
    assert api.get(f"runs/{rare}/result").json()["result"] == 7
    assert api.get(f"runs/{failed}/bad-rows/0").json()["result"][0]["n"] == 0
    assert [run["id"] for run in api.get("runs?pipeline=busy&status=failed").json()] == [failed]


def test_secrets_are_masked_in_every_answer(serve, monkeypatch):
    monkeypatch.setenv("KEY", 'can"ary-1')
    monkeypatch.setenv("PIN", "918273")
    api = serve(variables=frozenset({"KEY", "PIN"}))
    head = "environment:\n  key: ${secret('KEY')}\n  pin: ${secret('PIN') | int}\npipeline:\n"
    rows = '- use: {value: [{a: "x ${key}", b: ["${key}"], c: {d: "${key}"}, e: "${pin}", f: 1}]}\n'
    masked = [{"a": "x ***", "b": ["***"], "c": {"d": "***"}, "e": "***", "f": 1}]
    for text in (head + rows, head + rows + "- limit: 5\n"):
        run = api.run(text).json()
        assert not run["error"]
        assert run["result"] == api.get(f"runs/{run['id']}/result").json()["result"] == masked
        assert "ary-1" not in api.get(f"runs/{run['id']}").text
    assert api.post("preview", json={"text": text, "line": 6}).json()["rows"] == masked
    for step in ("fail: ${key}", "read: ${key}.csv"):
        for answer in (api.run(f"{head}- {step}\n"), api.post("check", json={"text": f"{head}- {step}\n"})):
            assert "ary-1" not in answer.text


@pytest.mark.parametrize(
    "steps", ["[{use: {value: []}}, {limit: 1}]", "[{use: {value: [{a: [1]}]}}, {limit: 1}]", "[x]"]
)
def test_odd_results_are_no_server_error(api, steps):
    id = api.run(f"pipeline: {steps}").json()["id"]
    for path in ("", "/report", "/result", "/result?format=csv", "/result?format=parquet"):
        assert api.get(f"runs/{id}{path}").status_code in (200, 409, 422)


@pytest.mark.parametrize("kind", ["multipart/form-data", "multipart/form-data; boundary=b; charset=idna"])
@pytest.mark.parametrize(
    "body",
    [b"junk", b"--b\r\n\r\n\r\n--b--", b'--b\r\nContent-Disposition: form-data; name="config"\r\n\r\n\xff\r\n--b--'],
)
def test_a_malformed_form(api, kind, body):
    assert api.post("run", content=body, headers={"Content-Type": kind}).status_code in (400, 422)


@pytest.mark.parametrize(("step", "result"), [("use: hi", "hi"), ("read: a.csv", [{"n": 7}])])
def test_a_form_is_run_and_polled_for_its_result(api, step, result):
    files = {"pipeline": ("mine.yaml", f"pipeline: [{step}]"), "data": ("a.csv", "n\n7\n")}
    assert api.ended(api.post("run?wait=false", files=files).json()["id"])["result"] == result


@pytest.mark.parametrize(("call", "rows"), [("read/call", 2), ("limit/call?n=1", 1)])
def test_a_posted_file_is_read_for_a_table_strategy(api, call, rows):
    answer = api.post(f"strategies/{call}", files={"file": ("a.csv", "n\n1\n2\n")})
    assert answer.json()["result"] == [{"n": 1}, {"n": 2}][:rows]


def test_an_id_that_is_no_number_names_no_run(api):
    assert api.get("runs/nope").status_code == 404
