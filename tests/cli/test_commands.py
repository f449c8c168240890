import os
import signal
import subprocess
import sys

import pytest

TABLE = "- use: {value: [{city: Zürich, day: 2024-01-31, n: 10}, {city: ~, day: ~, n: 2}]}\n- cast: {n: 'decimal(5,2)'}"


def test_the_result_is_a_table_and_each_job_has_a_line(project):
    done = project.command("run", TABLE)
    assert done.stderr == "ok  main (2 rows)\n"
    assert done.stdout.splitlines() == [
        "city    day             n",
        "------  ----------  -----",
        "Zürich  2024-01-31  10.00",
        "null    null         2.00",
        "(2 rows)",
    ]


def test_formats(project):
    assert project.command("run", TABLE, "--format", "csv").stdout == "city,day,n\nZürich,2024-01-31,10.00\n,,2.00\n"
    assert project.json(TABLE)[0] == {"city": "Zürich", "day": "2024-01-31", "n": 10.0}


def test_what_was_written_is_shown_in_place_of_the_result(project):
    assert project.command("run", f"{TABLE}\n- write: out/r.csv").stdout == "wrote out/r.csv (2 rows)\n"


def test_only_the_result_goes_to_standard_output(project):
    project.write("steps.py", "def noisy():\n    print('hello')\n    return 1")
    assert project.json("strategies: [steps.py]\npipeline: [noisy, show, {log: hi}]") == 1


@pytest.mark.parametrize("text", ["a: 1\nb: '007'", "# values\nexport a=1\nb = '007' # code"])
def test_overrides(project, text):
    file = project.write("prod.env", text)
    config = "environment: {a: 0, b: 0, c: 0}\npipeline: [{use: '${[a, b, c, previous]}'}]"
    arguments = "--env-file", str(file), "--set", "c=x=1", "--input", '{"k": 1}'
    assert project.json(config, *arguments) == [1, "007", "x=1", {"k": 1}]


@pytest.mark.parametrize(
    ("config", "arguments", "status", "says"),
    [
        ("- fail: out of tea", [], 1, "p.yaml:2: job 'main', step 'fail': out of tea\n    2 | - fail: out of tea"),
        ("- fial", [], 2, "Did you mean 'fail'?"),
        ("- now", ["--set", "a=1"], 2, "no 'a'"),
        ("- now", ["--set", "a"], 2, "KEY=VALUE"),
        ("- now", ["--input", "{"], 2, "not JSON"),
        ("- now", ["--format", "csv"], 1, "not a table"),
    ],
)
def test_exit_statuses(project, config, arguments, status, says):
    done = project.command("run", config, *arguments)
    assert (done.exit_code, done.stdout) == (status, "") and says in done.stderr


def test_only_the_users_frames_are_shown(project):
    project.write("steps.py", "import json\ndef parse():\n    return json.loads('{')")
    told = project.command("run", "strategies: [steps.py]\npipeline: [parse]").stderr
    assert told.count('File "') == 1 and 'steps.py", line 3, in parse' in told


def test_a_secret_is_not_shown_even_in_part(project, monkeypatch):
    monkeypatch.setenv("KEY", "canary" + "x" * 60)
    done = project.command("run", "- use: {value: [{key: \"${secret('KEY')}\"}]}\n- show\n- log: ${previous}", "-v")
    assert "canary" not in done.output and "***" in done.stdout


def test_check_shows_the_columns_and_runs_nothing(project):
    done = project.command("check", f"{TABLE}\n- write: r.csv")
    assert done.stdout.split() == ["main", "city", "text", "day", "date", "n", "decimal(5,2)"]
    assert os.listdir(project.folder) == ["p.yaml"]


def test_ctrl_c_ends_cleanly(project):
    project.write("steps.py", "import time\ndef wait():\n    print('waiting', flush=True)\n    time.sleep(60)")
    project.context("strategies: [steps.py]\npipeline: [wait]")
    command = [sys.executable, "-m", "pipecfg", "run", str(project.config)]
    interruptible = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible) as process:
        assert process.stderr.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("Interrupted.\n", 130)


def test_what_a_function_prints_is_masked(project, monkeypatch):
    monkeypatch.setenv("KEY", "canary")
    project.write("steps.py", "def tell(*, key): print(key)")
    done = project.command("run", "strategies: [steps.py]\npipeline:\n- tell: ${secret('KEY')}")
    assert done.stderr.startswith("***\n")


@pytest.mark.parametrize("step", ["read: {database: '%s', tabel: t}", "log: '%s'", "fail: '%s'", "use: '%s'"])
def test_a_password_in_a_url_is_never_shown(project, step):
    told = project.command("run", f"- {step % 'postgresql://ann:canary@127.0.0.1/shop'}").output
    assert "canary" not in told and "ann:***@127.0.0.1" in told
