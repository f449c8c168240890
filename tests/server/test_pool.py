import pytest

STEPS = """
import os, signal, time

seen = []

def nap(*, deaf=False):
    if deaf:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    open("napping", "w").close()
    time.sleep(60)

def crash():
    os._exit(3)

def grow():
    while len(seen) < 100:
        seen.append(b"x" * 10_000_000)
        time.sleep(0.01)

def meddle():
    seen.append(1)
    os.environ["MARKS"] = os.environ.get("MARKS", "") + "x"
    return [len(seen), os.environ["MARKS"], os.environ.get("PIPECFG_TOKEN")]

def tidy():
    open("tidied", "w").close()
"""


@pytest.fixture(autouse=True)
def pipelines(project):
    project.write("steps.py", STEPS)
    for name in ("nap", "crash", "grow", "meddle"):
        project.write(f"{name}.yaml", f"strategies: [steps.py]\npipeline: [{name}]\nfinally: [tidy]\n")
    project.write("deaf.yaml", "strategies: [steps.py]\npipeline:\n- nap: {deaf: true}\n")


def napping(api, name="nap"):
    id = api.post(f"pipelines/{name}/run?wait=false").json()["id"]
    api.eventually((api.folder / "napping").exists)
    return id


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("crash", {}, "exit status 3"),
        ("grow", {"memory": 500_000_000}, "memory limit of 500 MB"),
        ("deaf", {"timeout": 2, "grace": 0.2}, "time limit of 2 seconds"),
    ],
)
def test_one_run_ends_and_the_next_works(serve, name, settings, words):
    api = serve(**settings)
    run = api.post(f"pipelines/{name}/run").json()
    for each in (run, api.get(f"runs/{run['id']}").json()):
        assert each["status"] == "failed"
        assert words in each["error"]
    assert api.get("strategies/use/call?value=1").json()["result"] == 1


def test_a_busy_server_queues_checks_and_cancels(serve):
    api = serve(workers=2, queue=1)
    first = napping(api)
    second = api.post("pipelines/nap/run?wait=false").json()["id"]
    assert api.get("strategies/use/call?value=1").status_code == 429
    assert api.post("check", json={"text": "pipeline: [now]"}).json()["faults"] == []
    api.eventually(lambda: api.get(f"runs/{first}").json()["progress"])
    assert [run["status"] for run in api.get("runs").json()] == ["queued", "running"]
    assert api.get(f"runs/{second}/report").status_code == 200
    assert [api.post(f"runs/{id}/cancel").json()["status"] for id in (second, first)] == ["cancelled"] * 2
    assert [run["status"] for run in api.get("runs").json()] == ["cancelled"] * 2
    assert (api.folder / "tidied").exists()
    assert not api.service.is_active("nap")
    assert api.post(f"runs/{first}/cancel").status_code == 409


def test_no_run_sees_anothers_state_or_the_token(serve, project, monkeypatch):
    monkeypatch.setenv("PIPECFG_TOKEN", "not-for-the-runs")
    project.write("parent.yaml", "pipeline:\n- run_pipeline: meddle.yaml\n")
    api = serve()
    assert [api.post(f"pipelines/{name}/run").json()["result"] for name in ("parent", "meddle")] == [[1, "x", None]] * 2


def test_stopping_lets_a_run_tidy_up(serve):
    api = serve()
    napping(api)
    api.post("pipelines/nap/run?wait=false")
    api.stop()
    assert [run["status"] for run in api.service.history.runs()] == ["queued", "interrupted"]
    assert (api.folder / "tidied").exists()
