"""The demo and every example in configs/, each on a copy."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner

from pipecfg.cli import main

ROOT = Path(__file__).parent.parent

RESULTS = {
    "aggregate": [{"branch": "north", "loans": 3, "longest": 30}, {"branch": "south", "loans": 2, "longest": 21}],
    "check": [{"checked": 5}],
    "environment": [{"book_id": 2, "lent": "2025-03-10"}, {"book_id": 1, "lent": "2025-05-06"}],
    "filter": [{"book_id": 2, "fine": 4.5}, {"book_id": 1, "fine": 2}],
    "function": [{"id": 1, "slug": "tide-tables"}, {"id": 2, "slug": "the-salt-road"}],
    "hello": "Hello, world!",
    "join": [{"title": "A Quiet Street"}],
    "pivot": [
        {"book_id": 1, "north": 39, "south": None},
        {"book_id": 2, "north": 30, "south": 7},
        {"book_id": 3, "north": None, "south": 21},
    ],
}


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("out"))


def run(config, *arguments):
    return CliRunner().invoke(main, ["run", str(config), *arguments], catch_exceptions=False)


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("configs/*.yaml")))
def test_each_config_gives_its_result(copy, name):
    done = run(copy("configs") / f"{name}.yaml", "--format", "json")
    assert done.exit_code == 0, done.stderr
    assert json.loads(done.stdout) == RESULTS[name]


def test_the_check_example_writes_only_if_it_passes(copy):
    configs = copy("configs")
    assert run(configs / "check.yaml", "--set", "longest=21").exit_code == 1
    assert not (configs / "out/loans.parquet").exists()
    assert run(configs / "check.yaml").exit_code == 0
    assert pl.read_parquet(configs / "out/loans.parquet")["days"].to_list() == [14, 30, 7, 21, 25]


def test_the_demo_writes_its_report(copy):
    demo = copy("demo")
    done = run(demo / "pipeline.yaml")
    assert done.exit_code == 0, done.stderr
    assert pl.read_csv(demo / "out/report.csv").rows() == [
        ("Platform Two", "Leeds", 3, 1518, 35.9),
        ("Early Bird", "Leeds", 4, 1185, 19.25),
        ("The Daily Grind", "York", 3, 655, 3.1),
        ("Harbour Lights", "Whitby", 2, 327, 0),
        ("Inkwell", "York", 2, 297, 0),
    ]


def test_the_demo_runs_from_python(copy):
    done = subprocess.run([sys.executable, copy("demo") / "run.py"], capture_output=True, text=True)
    assert done.stdout == "3 of 5 cafes earn a rebate, 58.25 in all.\n", done.stderr
