import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(serve, project, tmp_path):
    project.write("example.yaml", "environment: {n: 1}\npipeline:\n- use: [{a: '${n}'}]\n- limit: 1\n")
    api = serve()
    assert api.post("pipelines/example/run").json()["id"] == 1
    options = ["--checks=not_a_server_error", "--seed=1", "--max-examples=15", "--phases=examples,coverage,fuzzing"]
    options += ["--generation-database=none", "--suppress-health-check=all", f"--header=apitoken: {api.token}"]
    done = subprocess.run(
        [sys.executable, "-m", "schemathesis.cli", "run", f"{api.url}/api/openapi.json", *options],
        cwd=tmp_path,
        env=os.environ | {"no_proxy": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(api.get("runs").json()) > 5
