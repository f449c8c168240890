"""What is made from a secret shows in no error, in no history and in no cache file."""

import traceback
from base64 import b64encode

import polars as pl
import pytest

KEY = "id-canary123456"
MADE_BY_FUNCTION = {
    "key[3:12]": "canary123",
    "key.upper()": "CANARY",
    "base64.b64encode(key.encode()).decode()": b64encode(KEY.encode()).decode()[4:16],
    "base64.b64encode(b'ann:' + key.encode()).decode()": b64encode(b"ann:" + KEY.encode()).decode()[8:20],
    "key.encode().hex()": KEY.encode().hex()[:12],
    "json.loads(login)['password']": "tulip",
}


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    monkeypatch.delenv("PIPECFG_HOME", raising=False)
    monkeypatch.setenv("KEY", KEY)
    monkeypatch.setenv("LOGIN", '{"user": "ann", "password": "tulip"}')


def stored(project):
    files = [path for path in project.folder.glob(".pipecfg/**/*") if path.is_file()]
    tables = [str(pl.read_parquet(path).rows()) for path in files if path.suffix == ".parquet"]
    return "".join([*tables, *(path.read_bytes().decode("latin-1") for path in files)])


def shown(project, config):
    error = project.failure(config, history=True)
    return "".join(traceback.format_exception(error)) + error.reason + stored(project)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("secret('KEY')[3:9]", "canary"),
        ("key[3:9] | upper | reverse", "YRANAC"),
        ("context.key.split('1')[0].replace('a', 'o')", "conory"),
        ("key | list", "c, a, n"),
        ("key[9:] | int + 1", "123457"),
        ("('%s' % key[3:8]) | int", "canar"),
    ],
)
def test_a_template(project, template, text):
    project.write("steps.py", "def one(): return 1")
    first = "- one\n- fail: Refused ${previous and (" + template + ")}"
    config = "environment:\n  key: ${secret('KEY')}\nstrategies: [steps.py]\npipeline:\n" + first
    assert text not in shown(project, config)


def test_what_stands_beside_a_secret_stays(project):
    config = "environment:\n  db: {key: \"${secret('LOGIN')}\", host: north}\npipeline:\n"
    error = project.failure(config + "- fail: wrong password ${'for ' ~ db.key} at ${db.host | upper}")
    assert error.reason == "wrong password for *** at NORTH"


@pytest.mark.parametrize(("code", "text"), MADE_BY_FUNCTION.items())
def test_a_function(project, code, text):
    project.write(
        "steps.py",
        f"""
        import base64, json, pandas as pd
        def value(*, key, login): return {code}
        def table(*, key, login): return pd.DataFrame({{"a": [value(key=key, login=login)]}})
        def broken(*, key, login): raise ValueError(value(key=key, login=login))
        """,
    )
    arguments = """{key: "${secret('KEY')}", login: "${secret('LOGIN')}"}"""
    steps = "".join(f"- {name}: {arguments}\n  cache: true\n" for name in ("value", "table", "broken"))
    assert text not in shown(project, f"strategies: [steps.py]\npipeline:\n{steps}")


@pytest.mark.parametrize("check", ["derive: {n: cast(k as int)}", "check: {rules: k = 'x'}", "check: {unique: k}"])
def test_sql(project, check):
    project.write("in.csv", "n\n4\n4\n")
    config = f"""
        - read: in.csv
        - derive:
            k: upper(substr(${{secret('KEY')}}, n, 6))
          cache: true
        - {check}
        - write: out.csv
        """
    assert "CANARY" not in shown(project, config)


@pytest.mark.parametrize(("sql", "text"), [("upper(substr({}, n, 6))", "CANARY"), ("reverse({})", "yranac")])
def test_a_cell_that_sql_made(project, capsys, sql, text):
    project.write("in.csv", "n\n4\n")
    project.write("steps.py", "def broken(rows): raise ValueError(rows.k[0])")
    steps = f"- read: in.csv\n- derive:\n    k: {sql}\n- show\n- broken".format("${secret('KEY')}")
    assert text not in shown(project, f"strategies: [steps.py]\npipeline:\n{steps}")
    printed = capsys.readouterr().err
    assert "***" in printed and text not in printed
