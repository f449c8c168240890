"""What a server has accepted outlasts it."""

import shutil
from pathlib import Path

import pytest

from pipecfg.server.accepted import AcceptedRuns
from pipecfg.server.service import Service
from pipecfg.server.settings import CALLED, Settings, Task
from pipecfg.server.triggers.files import HandledFiles
from pipecfg.server.triggers.launcher import Launcher
from pipecfg.server.triggers.poller import Poller

VERSION_1 = Path(__file__).with_name("version_1")
HOOK = "triggers: [webhook: order]\nstrategies: [steps.py]\npipeline: [echo]"
CODE = """
    import os, time
    def echo(value):
        open("started", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.01)
        return value
    """


@pytest.fixture
def idle(project):
    """A service without workers, so that all it accepts stays queued."""
    service = Service(project.folder, Settings("a-token-for-the-tests-0123", workers=0, inspectors=0, queue=1))
    yield service
    service.close()


@pytest.mark.slow
def test_accepted_work_starts_after_a_restart(project, serve):
    project.write("steps.py", CODE)
    project.write("p.yaml", HOOK)
    api = serve()
    hook = {"Authorization": f"Bearer {api.get('webhooks').json()[0]['secret']}"}
    answers = [api.post(f"{api.url}/hooks/order", json={"n": n}, headers=hook) for n in (1, 2)]
    answers.append(api.post("run?wait=false", json={"pipeline": [{"read": "a.csv"}], "files": {"a.csv": "bgo3Cg=="}}))
    answers.append(api.post("strategies/fail/call?wait=false&message=1.10"))
    assert [each.status_code for each in answers] == [202] * 4
    api.eventually((project.folder / "started").exists)
    api.stop()

    project.write("go", "")
    api = serve()
    assert [api.ended(id)["result"] for id in (2, 3)] == [{"n": 2}, [{"n": 7}]]
    assert "1.10" in api.ended(4)["error"]
    assert api.ended(1)["status"] == "interrupted"
    assert api.post("runs/1/restart").json()["result"] == {"n": 1}
    assert [api.post(f"runs/{id}/restart").status_code for id in (1, 2, 99)] == [409, 409, 404]
    assert not [*api.service.state_folder.glob("accepted/*"), *api.service.uploads.iterdir()]


def test_only_unawaited_runs_stay_queued_and_an_event_is_never_dropped(project, idle):
    project.write("p.yaml", "pipeline: [use: 1]")
    idle.submit("p", trigger="api", from_http=True, awaited=True)
    idle.submit("p", trigger="event: past the limit", from_http=True, depth=1)
    idle.close()
    idle.submit("p", trigger="event: while stopping", from_http=True, depth=1)
    assert [run["status"] for run in idle.history.runs()] == ["queued", "queued", "interrupted"]


def test_the_records_of_version_1(project, idle, serve, caplog):
    """They also start without their history, and beside a record that cannot be read."""
    project.write("p.yaml", "environment: {n: 0}\npipeline: [use: '${previous.id + n}']")
    idle.close()
    shutil.copytree(VERSION_1, idle.state_folder, dirs_exist_ok=True)
    (newer := idle.state_folder / "accepted/newer.json").write_text('{"version": 99}')
    api = serve()
    assert api.ended(1)["result"] == 9
    assert "newer pipecfg" in caplog.text and newer.exists()
    assert HandledFiles(idle.state_folder, api.service.configs.get("p"), 0).states["inbox/a.csv"].size == 4


def test_events_outlast_a_server_that_dies_before_it_delivers_them(project, serve, monkeypatch):
    project.write("p.yaml", "pipeline: [emit: {name: done, data: {n: 7}}]")
    project.write("q.yaml", "triggers: [event: done]\npipeline: [use: '${previous.n}']")
    with monkeypatch.context() as patch:
        patch.setattr(Service, "_deliver_events", lambda *_: None)
        api = serve()
        assert api.service.submit("p", trigger="api", from_http=False).done.result()["status"] == "succeeded"
        api.stop()
    api = serve()
    assert api.ended(2)["result"] == 7
    assert not [*api.service.state_folder.glob("accepted/*")]


def test_a_stored_call_still_takes_its_input_as_a_table(idle):
    idle.start(Task("run", CALLED, idle.confinement, strategy="use", input=[{"n": 1}], as_table=True), "call use")
    [run] = AcceptedRuns(idle.state_folder / "accepted", idle.uploads, idle.confinement).load()
    assert (run.task.input, run.task.as_table) == ([{"n": 1}], True)


INBOX = """
    triggers: [{file: inbox/*.csv, quiet: 0.1}]
    environment: {tag: none}
    strategies: [steps.py]
    pipeline:
      - {read: inbox/*.csv, incremental: files}
      - write: {path: first.csv, mode: append}
      - crash_once
      - derive: {tag: "${tag}"}
      - write: {path: second.csv, mode: append}
    """
CRASH = """
    import os
    def crash_once(table):
        if os.path.exists("crash"):
            os.remove("crash")
            os.kill(os.getpid(), 9)
        return table
    """


class Killed(BaseException):
    pass


def test_a_file_starts_one_run_though_the_server_dies_as_it_queues_that(project, idle, serve, monkeypatch):
    def die(*_):
        raise Killed

    project.write("p.yaml", "triggers: [{file: inbox/*.csv, quiet: 0.1}]\npipeline: [use: '${previous}']")
    poller = Poller(Launcher(idle), since=0)
    project.write("inbox/a.csv", "n")
    poller.poll(0)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(HandledFiles, "add", lambda _, states: states and die())
        poller.poll(9)
    idle.close()
    api = serve()
    assert api.ended(1)["result"] == ["inbox/a.csv"]
    project.write("inbox/b.csv", "n")
    api.eventually(lambda: api.get("runs/2").status_code == 200)
    assert api.ended(2)["result"] == ["inbox/b.csv"]


@pytest.mark.slow
def test_triggers_load_each_row_once_through_a_crash_and_a_restart(project, serve):
    def arrives(n, id):
        project.write(f"inbox/{n}.csv", f"n\n{n}\n")
        api.eventually(lambda: api.get(f"runs/{id}").status_code == 200)
        return api.ended(id)["status"]

    project.write("steps.py", CRASH)
    project.write("p.yaml", INBOX)
    api = serve()
    assert arrives(1, id=1) == "succeeded"
    project.write("crash", "")
    assert arrives(2, id=2) == "failed"
    api.stop()
    api = serve()
    assert arrives(3, id=3) == "succeeded"
    assert project.read("first.csv") == "n\n1\n2\n3\n"
    assert project.read("second.csv") == "n,tag\n1,none\n2,none\n3,none\n"


@pytest.mark.slow
def test_values_from_http_do_not_outlast_a_failed_load(project, serve):
    project.write("steps.py", CRASH)
    project.write("p.yaml", INBOX.replace("{file: inbox/*.csv, quiet: 0.1}", "webhook: load"))
    project.write("inbox/1.csv", "n\n1\n")
    project.write("crash", "")
    api = serve()
    assert api.post("pipelines/p/run", json={"environment": {"tag": "a"}}).json()["status"] == "failed"
    assert api.post("pipelines/p/run").json()["status"] == "succeeded"
    assert (project.read("first.csv"), project.read("second.csv")) == ("n\n1\n", "n,tag\n1,none\n")
