import pytest

TEXT = "# kept\r\ndescription: Größe\r\nenvironment: {n: 1, password: hunter22, t: '${n}'}\r\npipeline:\r\n- use: 1\r\n"


def test_saving_keeps_the_text_and_anothers_change(api):
    made = api.put("pipelines/new one", content=TEXT.encode())
    assert (made.status_code, (api.folder / "new one.yaml").read_bytes()) == (201, TEXT.encode())
    read = api.get("pipelines/new one")
    assert (read.json()["text"], read.json()["environment"]) == (TEXT, {"n": 1, "password": "***", "t": "${n}"})
    version = {"If-Match": read.headers["etag"]}
    assert api.put("pipelines/new one", content="pipeline: [now]", headers={"If-None-Match": "*"}).status_code == 412
    assert api.put("pipelines/new one", content="pipeline: [now]", headers=version).status_code == 200
    assert api.put("pipelines/new one", content=TEXT.encode(), headers=version).status_code == 412
    assert (api.folder / "new one.yaml").read_text() == "pipeline: [now]"
    assert not list(api.folder.glob(".pipecfg-saving*"))


def test_a_plain_put_replaces(api):
    for n, status in ((1, 201), (2, 200)):
        assert api.put("pipelines/plain", content=f"pipeline: [use: {n}]").status_code == status
        assert api.post("pipelines/plain/run").json()["result"] == n


@pytest.mark.parametrize("name", ["..%2Fout", "%2E%2E", ".hidden", "a%00b", "a%5Cb", "a%0A", "x" * 300])
def test_a_name_stays_in_the_folder(api, name):
    before = set(api.folder.parent.glob("*.yaml")) | set(api.folder.iterdir())
    assert api.put(f"pipelines/{name}", content="pipeline: [now]").status_code in (404, 422)
    assert api.get(f"pipelines/{name}").status_code == 404
    assert set(api.folder.parent.glob("*.yaml")) | set(api.folder.iterdir()) == before


def test_one_with_faults_is_listed_until_it_is_mended(api):
    def faults():
        return next(each for each in api.get("pipelines").json() if each["name"] == "broken")["faults"]

    (api.folder / "broken.yml").write_text("pipeline: [now")
    assert faults()[0]["file"] == "broken.yml"
    (api.folder / "broken.yml").write_text("pipeline: [raed: a.csv]")
    assert "unknown strategy 'raed'" in faults()[0]["message"]
    (api.folder / "broken.yml").write_text("pipeline: [read: not-yet.csv]")
    assert faults() == []


def test_trust_is_the_operators_alone(serve, project):
    (project.folder.parent / "outside.csv").write_text("a\ncanary\n")
    own = project.write("own.yaml", "pipeline:\n- read: ../outside.csv\n").read_text()
    project.write("parent.yaml", "pipeline:\n- run_pipeline: saved.yaml\n")
    api = serve()
    assert api.put("pipelines/copy", content=own).json()["trusted"]
    assert not api.put("pipelines/saved", content=f"\ufeff{own}# é\n".encode()).json()["trusted"]
    assert api.post("preview", json={"text": own, "name": "own", "line": 2}).json()["rows"] == [{"a": "canary"}]
    assert api.post("preview", json={"text": f"{own}#", "name": "own", "line": 2}).status_code == 403
    api.stop()
    api = serve()
    statuses = {name: api.post(f"pipelines/{name}/run").status_code for name in ("own", "saved", "parent")}
    assert statuses == {"own": 200, "saved": 403, "parent": 403}
