from pipecfg.server.api import app
from pipecfg.server.triggers import launcher


def test_the_first_file_starts_a_run_whose_event_starts_another(project, serve, monkeypatch):
    project.write(
        "first.yaml",
        """
        triggers: [{file: inbox/*.csv, quiet: 0.01}]
        pipeline:
          - emit: {name: seen, data: [{path: "${previous[0]}"}]}
          - use: {value: [{n: 1}]}
          - write: inbox/own.csv
        """,
    )
    project.write("second.yaml", "triggers: [event: seen]\npipeline: [write: seen.csv]")
    create_app = app.create_app

    def as_the_port_opens(service):
        project.write("inbox/a.csv", "n\n1\n")
        return create_app(service)

    monkeypatch.setattr(app, "create_app", as_the_port_opens)
    api = serve()
    api.eventually((project.folder / "seen.csv").exists)
    assert project.read("seen.csv") == "path\ninbox/a.csv\n"


def test_a_cycle_that_fans_out_ends(project, serve, monkeypatch, caplog):
    monkeypatch.setattr(launcher, "MAX_CHAIN", 6)
    project.write("p.yaml", "triggers: [event: x]\npipeline: [emit: x, emit: x]")
    api = serve()
    api.run("pipeline: [emit: x]")
    expected = ["missed"] * 7 + ["succeeded"] * 6  # of the 13 events, 6 start a run
    api.eventually(lambda: sorted(run["status"] for run in api.service.runs("p.yaml", 100)) == expected)
    api.eventually(lambda: caplog.text.count("cycle") == 7)
    assert not api.service.is_active("p")
