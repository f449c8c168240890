def test_the_folders_own_strategies_are_listed_and_called(serve, project, capfd):
    project.write("steps.py", "def times(n: int, by: int = 2, key='canary'):\n    print('canary')\n    return n * by\n")
    project.write("broken.py", "1 / 0\n")
    project.write("a.yaml", "strategies: [broken.py, os]\npipeline: [now]\n")
    project.write("b.yaml", "strategies: [steps.py]\npipeline: [use: 1, times]\n")
    api = serve()
    assert [bool(each["faults"]) for each in api.get("pipelines").json()] == [True, False]
    listed = api.get("strategies")
    assert [(each["name"], each["module"]) for each in listed.json() if "module" in each] == [("times", "steps.py")]
    assert api.post("strategies/times/call", json={"input": 7, "by": 3}).json()["result"] == 21
    assert api.get("strategies/getcwd/call").status_code == 422
    assert api.run("pipeline: [use: canary, show]").json()["result"] == "canary"
    assert "canary" not in listed.text + "".join(capfd.readouterr())
    project.write("steps.py", "def hello():\n    return 'hi'\n")
    assert api.get("strategies/hello/call").json()["result"] == "hi"
