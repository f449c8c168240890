import re

import pytest

TEXT = """\
pipeline:
  - first:
      - read: in.csv
      - write: out.csv
      - derive: {m: n * 2}
  - second:
      - use: context:first
      - filter: m > 4
"""


@pytest.fixture(autouse=True)
def rows(api):
    (api.folder / "in.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(150)))


def test_check_gives_columns_along_with_faults(api):
    found = api.post("check", json={"text": TEXT.replace("m > 4", "z > 4")}).json()
    both = {"n": "integer", "m": "integer"}
    assert [fault["line"] for fault in found["faults"]] == [8]
    place = {"step": 2, "job": "first", "name": "derive", "line": 5, "last_line": 5}
    assert found["steps"][2] == place | {"columns_in": {"n": "integer"}, "columns_out": both}
    assert found["steps"][4]["columns_in"] == found["results"]["first"] == both


@pytest.mark.parametrize("text", ["", "[", "strategies: [os]\npipeline: [getcwd]", "pipeline:\n- read: ../a.csv"])
def test_check_answers_whatever_the_text(api, text):
    answer = api.post("check", json={"text": text})
    assert answer.status_code == 200
    assert answer.json()["faults"]


def test_the_graph_knows_each_steps_line(api):
    svg = api.post("graph", json={"text": TEXT}).json()["svg"]
    assert set(re.findall(r'data-line="(\d+)"', svg)) == set("34578")
    assert "href" not in svg
    assert api.post("graph", json={"text": "["}).status_code == 422


def test_a_preview_writes_nothing(api):
    def after(line, text=TEXT):
        return api.post("preview", json={"text": text, "line": line})

    first, last = after(4).json(), after(8).json()
    assert (len(first["rows"]), first["truncated"], first["columns"]) == (100, True, {"n": "integer"})
    assert last["rows"][0] == {"n": 3, "m": 6}
    assert after(2, "pipeline:\n- use: hello\n- fail: later\n").json() == {"value": "hello"}
    assert after(99).status_code == 422
    assert not (api.folder / "out.csv").exists()
    assert api.get("runs").json() == []


def test_the_reference(api):
    join = next(each for each in api.get("strategies").json() if each["name"] == "join")
    assert join["examples"]
    assert any("left" in each["choices"] for each in join["arguments"])
    assert "pipeline" in api.get("schema").json()["properties"]
