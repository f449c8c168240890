import os
import re
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
from click.testing import CliRunner

from pipecfg.cli import main
from pipecfg.server.api.app import create_app


def command(project, *options, **environment):
    return CliRunner(env=environment).invoke(main, ["serve", str(project.folder), *options], catch_exceptions=False)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_workers_die_with_the_server_and_the_next_one_starts_its_queued_run(project, serve, api):
    project.write("steps.py", "import time\ndef nap():\n    open('napping', 'w').close()\n    time.sleep(60)\n")
    project.write("nap.yaml", "strategies: [steps.py]\npipeline: [nap]\n")
    arguments = [sys.executable, "-m", "pipecfg", "serve", str(project.folder), "--port=0", "--workers=1"]
    environment = os.environ | {"PIPECFG_TOKEN": ""}
    with subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            said = server.stdout.readline() + server.stdout.readline()
            url, token = re.search(r"(http://127\.0\.0\.1:\d+)/#token=(\S{32,})", said).groups()
            for _ in range(2):
                path = f"{url}/api/pipelines/nap/run?wait=false"
                assert httpx.post(path, headers={"apitoken": token}, trust_env=False, timeout=60).status_code == 202
            api.eventually((project.folder / "napping").exists)
            workers = psutil.Process(server.pid).children()
        finally:
            server.kill()
    assert workers
    api.eventually(lambda: all(map(has_ended, workers)), 20)
    project.write("steps.py", "def nap(): return 'woke'")
    again = serve()
    assert (again.ended(1)["status"], again.ended(2)["result"]) == ("interrupted", "woke")
    assert again.post("runs/1/restart").json()["result"] == "woke"


def test_a_port_in_use(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = command(project, f"--port={taken.getsockname()[1]}")
    assert done.exit_code == 1
    assert re.fullmatch(r"cannot listen on 127.0.0.1:\d+: .*; choose another --port or --host\n", done.stderr)


def test_a_folder_has_one_server(project, serve):
    serve()
    assert "is already being served" in command(project, "--port=0").stderr


def test_a_missing_extra(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "pipecfg.server.api.app", None)
    assert command(project).stderr == "serving needs the extra 'server': pip install 'path/to/pipecfg[server]'\n"


@pytest.mark.parametrize("token", ["short", "long enough but with spaces"])
def test_a_poor_token(project, token):
    done = command(project, PIPECFG_TOKEN=token)
    assert (done.exit_code, token in done.output) == (2, False)


def test_a_file_that_arrives_before_the_first_look_fires(project, serve, monkeypatch):
    def with_a_file(service):
        project.write("inbox/a.csv", "n\n1\n")
        return create_app(service)

    project.write("p.yaml", "triggers: [{file: inbox/*.csv, quiet: 0.1}]\npipeline: [read: inbox/a.csv, write: b.csv]")
    monkeypatch.setattr("pipecfg.server.api.app.create_app", with_a_file)
    serve().eventually((project.folder / "b.csv").exists)
