import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest


@pytest.mark.slow
def test_three_days(tmp_path):
    demo = Path(__file__).parents[3] / "demo/daily"
    copy = shutil.copytree(demo, tmp_path / "daily", ignore=shutil.ignore_patterns("out"))
    done = subprocess.run([sys.executable, copy / "run.py"], capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "2025-06-02",
        "  customers: 2 added, 0 changed, 0 deleted",
        "  orders: 3 added, 0 changed, 0 deleted",
        "  revenue: Leeds 40, York 35",
        "2025-06-03",
        "  customers: 0 added, 0 changed, 0 deleted",
        "  orders: 1 added, 1 changed, 1 deleted",
        "  revenue: Leeds 80, York 20",
        "2025-06-04",
        "  customers: 0 added, 1 changed, 0 deleted",
        "  orders: 1 added, 0 changed, 0 deleted",
        "  revenue: Hull 80, Leeds 70",
    ], done.stderr
    with duckdb.connect(copy / "out/warehouse.duckdb") as warehouse:
        cities = warehouse.sql("select city from marts.customer_history where id = 2 order by valid_from").fetchall()
    assert cities == [("York",), ("Hull",)]
