import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from pipecfg.cli import main


@pytest.fixture(autouse=True)
def in_the_project(project, monkeypatch):
    monkeypatch.chdir(project.folder)


def cli(*arguments, status=0):
    done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stderr if status else done.stdout


def result(*arguments):
    return json.loads(cli(*arguments, "--format", "json"))


def test_a_run_imports_no_other_command():
    code = "import sys, pipecfg.cli as c; c.main(['run', '-e', 'use?1'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pipecfg.testing.runner", "pipecfg.views", "pipecfg.cli.check", "polars"} & set(loaded)


def test_the_help_needs_no_extra():
    code = "import sys, pipecfg.cli; pipecfg.cli.main(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "serve" in loaded
    assert not {"starlette", "fastapi", "psutil", "matplotlib", "pygraphviz", "pyspark", "psycopg"} & set(loaded)


def test_a_run_that_only_reads_imports_no_writer(project):
    project.write("numbers.csv", "n\n1\n")
    steps = "read?numbers.csv|filter?n > 0|aggregate?total=sum(n)|sort?total"
    code = f"import sys, pipecfg.cli; pipecfg.cli.main(['run', '-e', '{steps}'], standalone_mode=False)"
    command = [sys.executable, "-c", f"{code}; print(*sys.modules)"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not {"pipecfg.write.file_sink", "pipecfg.check.habits", "toolz", "duckdb"} & set(loaded)


@pytest.mark.parametrize(
    ("steps", "values"),
    [
        ("limit?1", ["x|y"]),
        ("filter?s='x|y'", ["x|y"]),
        ("filter?where=n % 2 = 0", ["a&b"]),
        ("filter? n>=2 and s like '%&%' ", ["a&b"]),
        ("derive?t='it''s|'&s=t||n", ["it's|1", "it's|2"]),
        ("derive?s=${'a' | upper}|distinct?s", ["A"]),
    ],
)
def test_inline(project, steps, values):
    project.write("o'k.csv", "n,s\n1,x|y\n2,a&b\n")
    assert [row["s"] for row in result("run", "-e", f"read?o'k.csv|{steps}")] == values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "either a FILE"),
        (["run", "-e", "now|"], "a step is empty"),
        (["run", "-e", "raed?a.csv"], "mean 'read'"),
        (["run", "-e", "read?paht=a.csv"], "mean 'path'"),
        (["call", "limit", "n=1", "n=2"], "twice"),
        (["call", "derive", "x"], "KEY=VALUE"),
        (["strategies", "jion"], "mean 'join'"),
        (["chekc"], "mean 'check'"),
    ],
)
def test_wrong_calls(arguments, message):
    assert message in cli(*arguments, status=2)


@pytest.mark.parametrize(
    ("typed", "value"), [("007", "007"), ("7", 7), ("'7'", "7"), *[(t, t) for t in ("${x}", "context:a")]]
)
def test_call_takes_scalars(typed, value):
    assert result("call", "use", f"value={typed}") == value


def test_own_strategies(project):
    project.write("sub/own.py", 'def times(n, by: int = 2):\n    """Multiply."""\n    return n * by\n')
    project.write("sub/p.yaml", "strategies: [own.py]\npipeline: [fail]")
    assert result("call", "times", "by=3", "--input", "5", "--config", "sub/p.yaml") == 15
    assert "Multiply" in cli("strategies", "--config", "sub/p.yaml")
    assert "by        integer  2" in cli("strategies", "times", "--config", "sub/p.yaml")
    assert "Multiply" in cli("schema", "sub/p.yaml")


@pytest.mark.parametrize(
    "header", ["rows,total", "2024,null", '"a, b: #c","it\'s ""x"" `y`"', '"two\nlines",größe €', "by,select"]
)
def test_init_with_odd_names(project, header):
    project.write("my ${data} [1].csv", f"{header}\nx,1\nx,2\n")
    cli("init", "my ${data} [1].csv", "-o", "sub/p.yaml")
    assert [list(row.values()) for row in result("run", "sub/p.yaml")] == [["x", 2, 3]]


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("Region;Net amount;Year\nN;1,5;2024\nN;2;2025\n", {"total_net_amount": 3.5}),
        ("Paid;Region;Share;orderID\n1.234,50 €;N;5%;1\n10,00 €;N;6%;2\n", {"total_paid": 1244.5}),
        ("Region,Total,kg\nN,1,0.5\nN,2,0.5\n", {"total": 3}),
        ("Region,Paid,Year\nN,$1,2024\nN,€2,2025\n", {}),
    ],
)
def test_init_totals_the_amounts(project, text, row):
    project.write("a.csv", text)
    cli("init", "a.csv")
    project.write("pipeline.yaml", project.read("pipeline.yaml").replace("#- write", "- write"))
    assert result("run", "pipeline.yaml") == [{"Region": "N", "rows": 2} | row]
    assert (project.folder / "out/summary.xlsx").exists()


def test_init_leaves_ambiguous_columns_alone(project):
    project.write("a.csv", "day,name\n03/04/2024,x\n")
    cli("init", "a.csv")
    assert result("run", "pipeline.yaml") == [{"name": "x", "rows": 1}]


def test_init_makes_a_sample_and_overwrites_nothing(project):
    cli("init")
    assert result("run", "pipeline.yaml")[0] == {"product": "Tea", "rows": 2, "total_amount": 13.5}
    project.write("pipeline.yaml", "mine")
    assert "pipeline.yaml exists" in cli("init", "sample.csv", status=2)
    assert "sample.csv exists" in cli("init", "-o", "new.yaml", status=2)
    assert project.read("pipeline.yaml") == "mine"


@pytest.mark.parametrize(
    ("words", "answers"),
    [
        ("sch", ["schema"]),
        ("call jo", ["join"]),
        ("strategies unp", ["unpivot"]),
        ("run p.yaml --job ", ["first", "second"]),
        ("run p.yaml --job s", ["second"]),
        ("run absent.yaml --job s", []),
    ],
)
def test_completion(project, words, answers):
    project.write("p.yaml", "pipeline: [first: [now], second: [now]]")
    asked = {
        "_PIPECFG_COMPLETE": "bash_complete",
        "COMP_WORDS": f"pipecfg {words}",
        "COMP_CWORD": str(words.count(" ") + 1),
    }
    done = CliRunner().invoke(main, prog_name="pipecfg", env=asked, catch_exceptions=False)
    assert done.stdout.split() == [f"plain,{each}" for each in answers]
