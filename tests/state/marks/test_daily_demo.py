import shutil
import subprocess
import sys
from pathlib import Path


def test_three_days(tmp_path):
    demo = Path(__file__).parents[3] / "demo/daily"
    copy = shutil.copytree(demo, tmp_path / "daily", ignore=shutil.ignore_patterns("out"))
    done = subprocess.run([sys.executable, copy / "run.py"], capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "2025-06-02: Ada 20 min, Ben 30 min, Cleo 0 min",
        "2025-06-03: Ada 20 min, Ben 30 min, Cleo 14 min, Dev 25 min",
        "2025-06-04: Ada 60 min, Cleo 20 min, Dev 25 min",
    ], done.stderr
