"""Each rule by every way in. The rules' finer points are in tests/test_confinement.py."""

import base64
import json
import sqlite3
from contextlib import closing
from itertools import count

import pytest

CANARY = "canary91827"
_numbers = count()

# A strategy, its other arguments, the argument to refuse and a value for it.
CASES = [
    *(("read", {"format": "csv"}, "path", path) for path in ("../OUT/secret.csv", "ABS/secret.csv", "~/secret.csv")),
    *(("read", {}, "path", path) for path in ("link.csv", "l*.csv", "linked", "file://ABS/secret.csv")),
    *(("load", {}, "path", path) for path in (".env", ".pipecfg/.gitignore", "linked/deep/secret.csv")),
    *(("save", {"input": "x"}, "path", path) for path in ("../OUT/new.txt", "new.PY", "new.yaml", "link.csv")),
    ("write", {"input": [{"n": 1}], "format": "csv"}, "path", "new.pth"),
    ("write", {"input": [{"n": 1}], "partition_by": "n"}, "path", "../OUT/new"),
    ("write", {"input": [{"n": 1}], "table": "t"}, "database", "sqlite:///new.py"),
    ("read", {"table": "t"}, "database", "sqlite:///ABS/secret.db"),
    ("read", {"table": "t"}, "database", "sqlite:///file:ABS/secret.db?uri=true"),
    ("run_pipeline", {}, "path", "../OUT/other.yaml"),
    ("request", {}, "url", "SELF/api/schema"),
    ("read", {}, "path", "SELF/a.csv"),
]
CONFIGS = [
    "pipeline:\n  - use: ${getenv('PRIVATE')}",
    "pipeline:\n  - use: ${secret('PRIVATE')}",
    "strategies: [os]\npipeline:\n  - use: 1",
    "strategies: [../OUT/tools.py]\npipeline:\n  - use: 1",
    "strategies: [steps.py]\npipeline:\n  - text_of: {file: link.csv}",
    "pipeline:\n  - read: {database: 'sqlite:///shop.db', query: \"attach 'ABS/secret.db' as s\"}",
]


@pytest.fixture(scope="module", autouse=True)
def _variable():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRIVATE", CANARY)
        yield


@pytest.fixture(scope="module")
def fill(api, tmp_path_factory):
    """Puts the places of this server into a text."""
    outside = tmp_path_factory.mktemp("outside")
    (outside / "secret.csv").write_text(f"a\n{CANARY}\n")
    (outside / "other.yaml").write_text(f"pipeline:\n  - use: {CANARY}\n")
    (outside / "tools.py").write_text(f"raise ValueError('{CANARY}')\n")
    for file in (outside / "secret.db", api.folder / "shop.db"):
        with closing(sqlite3.connect(file)) as database:
            database.executescript(f"create table t (a); insert into t values ('{CANARY}')")
    (api.folder / ".env").write_text(CANARY)
    (api.folder / "in.csv").write_text("n\n1\n")
    (api.folder / "steps.py").write_text("def text_of(*, file):\n    return open(file).read()\n")
    (api.folder / "link.csv").symlink_to(outside / "secret.csv")
    (api.folder / "linked").mkdir()
    (api.folder / "linked/deep").symlink_to(outside)
    before = {path: path.read_bytes() for path in outside.iterdir()}
    yield lambda text: text.replace("OUT", outside.name).replace("ABS", str(outside)).replace("SELF", api.url)
    assert {path: path.read_bytes() for path in outside.iterdir()} == before
    assert not list(api.folder.glob("new*"))


def saved(api, text):
    name = f"saved{next(_numbers)}"
    assert api.put(f"pipelines/{name}", content=text).status_code == 201
    return name


def operators(api, text):
    name = f"own{next(_numbers)}"
    (api.folder / f"{name}.yaml").write_text(text)
    return name


def assert_refused(answer):
    assert answer.status_code == 403, answer.text
    assert CANARY not in answer.text


@pytest.mark.parametrize(("strategy", "others", "name", "value"), CASES)
def test_an_argument_is_refused_by_every_way_in(api, fill, strategy, others, name, value):
    arguments = {**others, name: fill(value)}
    text = f"pipeline:\n  - {strategy}: {json.dumps(arguments)}\n"
    assert_refused(api.run(text))
    assert_refused(api.post(f"pipelines/{saved(api, text)}/run"))
    assert_refused(api.post(f"strategies/{strategy}/call", json=arguments))
    steered = f"environment: {{it: in.csv}}\npipeline:\n  - {strategy}: {json.dumps({**others, name: '${it}'})}\n"
    assert_refused(api.post(f"pipelines/{operators(api, steered)}/run", json={"environment": {"it": fill(value)}}))
    checked = api.post("check", json={"text": text})
    assert checked.json()["faults"][0]["refused"]
    assert CANARY not in checked.text + api.post("preview", json={"text": text, "line": 2}).text


@pytest.mark.parametrize(
    "query",
    [
        "from read_csv('ABS/secret.csv')",
        "from range(1), 'ABS/secret.csv'",
        "from read_json('SELF/api/schema')",
        "select getenv('PRIVATE') from range(1)",
        "select '10.0.0.1'::inet from range(1)",
    ],
)
def test_sql_reaches_no_file_url_variable_or_extension(api, fill, query):
    answer = api.run(f"pipeline:\n  - sql: {json.dumps(fill(query))}\n")
    assert answer.status_code == 422 and CANARY not in answer.text
    assert "no file" in answer.text or "none is ever loaded" in answer.text


@pytest.mark.parametrize("text", CONFIGS)
def test_a_config_is_refused_whether_posted_saved_or_run_by_a_trusted_one(api, fill, text):
    assert_refused(api.run(fill(text)))
    name = saved(api, fill(text))
    assert_refused(api.post(f"pipelines/{name}/run"))
    parent = operators(api, f"pipeline:\n  - run_pipeline: {name}.yaml\n")
    assert_refused(api.post(f"pipelines/{parent}/run"))
    assert_refused(api.post(f"pipelines/{parent}/run", json={"input": 1}))


@pytest.mark.parametrize(
    ("step", "value"), [("use: ${getenv(it)}", "PRIVATE"), ("text_of: {file: '${it}'}", "ABS/secret.csv")]
)
def test_a_value_names_no_variable_and_no_file_for_a_function(api, fill, step, value):
    name = operators(api, f"strategies: [steps.py]\nenvironment: {{it: PATH}}\npipeline:\n  - {step}\n")
    assert_refused(api.post(f"pipelines/{name}/run", json={"environment": {"it": fill(value)}}))


@pytest.mark.parametrize("name", ["../new.csv", "ABS/new.csv", "a/../../new.csv", ".env", "new.py", "new.YAML"])
def test_an_uploads_name_is_refused(api, fill, name):
    files = {fill(name): base64.b64encode(b"n\n7\n").decode()}
    assert_refused(api.post("run", json={"pipeline": [{"use": 1}], "files": files}))
    assert_refused(api.post("run", data={"config": "pipeline: [use: 1]"}, files={"file": (fill(name), b"n\n7\n")}))


def test_an_upload_is_seen_by_its_own_run_only(api, fill):
    files = {"in.csv": base64.b64encode(b"n\n7\n").decode()}
    assert api.post("run", json={"pipeline": [{"read": "in.csv"}], "files": files}).json()["result"] == [{"n": 7}]
    assert api.run("pipeline:\n  - read: in.csv").json()["result"] == [{"n": 1}]


def test_an_ordinary_pipeline_works(api, fill):
    text = """\
strategies: [steps.py]
resources: {db: {type: database, url: "sqlite:///out/a.db", models: {rows: {n: integer}}}}
pipeline:
  - read: in.csv
  - write: out/a.csv
  - insert: {database: "resource:db", model: rows}
  - text_of: {file: in.csv}
"""
    assert api.run(text).json()["result"] == "n\n1\n"
    assert (api.folder / "out/a.csv").read_text() == "n\n1\n"
    assert api.post("preview", json={"text": text, "line": 6}).json()["rows"]


def test_a_slash_is_a_separator_unless_it_is_given_as_a_place(api, fill):
    (api.folder / "words.py").write_text("def joined(*, by):\n    return by.join('ab')\n")
    assert api.run("strategies: [words.py]\npipeline: [joined: {by: /}]").json()["result"] == "a/b"
    assert_refused(api.run("strategies: [steps.py]\npipeline: [text_of: {file: /}]"))


def test_an_operators_config_keeps_its_secret_and_its_outside_path(api, fill):
    text = """\
environment: {label: none}
pipeline:
  - read: ABS/secret.csv
  - filter: a = ${secret('PRIVATE')}
  - derive: {label: "${label}"}
  - select: label
"""
    name = operators(api, fill(text))
    assert api.post(f"pipelines/{name}/run").json()["result"] == [{"label": "none"}]
    assert api.post(f"pipelines/{name}/run", json={"environment": {"label": "x"}}).json()["result"] == [{"label": "x"}]


def test_what_the_operator_allows_can_be_used(serve, fill):
    database = fill("sqlite:///ABS/secret.db")
    api = serve(variables=frozenset({"PRIVATE"}), databases=(database,))
    assert api.run("pipeline:\n  - use: ${getenv('PRIVATE')}").json()["result"] == CANARY
    assert api.run(f"pipeline:\n  - read: {{database: '{database}', table: t}}").json()["result"] == [{"a": CANARY}]
