"""Targets that stand in for one another from run to run."""

import pytest

from tests.state.marks.test_targets import READ, arrive


@pytest.mark.parametrize("given", ["'${place}'", "'to ${place}/'", "resource:store"])
def test_a_trial_of_a_function_takes_no_rows_from_the_real_run(project, monkeypatch, given):
    got = []

    def save(rows, where, key):
        got.append(rows["id"].tolist())

    config = f"""
        environment: {{place: real}}
        resources: {{store: {{type: database, url: "sqlite:///${{place}}.db"}}}}
        pipeline: [main: [{READ}, save: {{where: {given}, key: "${{secret('KEY')}} ${{run.id}}"}}]]
    """
    for number, place in enumerate(["real", "trial", "real", "real"], start=1):
        arrive(project, number)
        monkeypatch.setenv("KEY", f"renewed-key-{number}")
        project.result(config, save, environment={"place": place})
    assert got == [[1], [1, 2], [2, 3], [4]]
