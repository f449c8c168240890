"""The demo and every example in configs/, each on a copy."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import openpyxl
import polars as pl
import pytest
from click.testing import CliRunner

from pipecfg.cli import main

ROOT = Path(__file__).parent.parent

NEED_A_SERVER = {"paged_api"}  # run by strategies/test_web.py
RESULTS = {
    "aggregate": [{"branch": "north", "loans": 3, "longest": 30}, {"branch": "south", "loans": 2, "longest": 21}],
    "check": [{"checked": 5}],
    "class_step": {"late": 2, "longest": 30},
    "doubler": {"success": True, "number": 5, "doubled": 10, "id": 1},
    "environment": [{"book_id": 2, "lent": "2025-03-10"}, {"book_id": 1, "lent": "2025-05-06"}],
    "filter": [{"book_id": 2, "fine": 4.5}, {"book_id": 1, "fine": 2}],
    "function": [{"id": 1, "slug": "tide-tables"}, {"id": 2, "slug": "the-salt-road"}],
    "hello": "Hello, world!",
    "join": [{"title": "A Quiet Street"}],
    "stamp": "reminder.pdf is stamped",
    "pivot": [
        {"book_id": 1, "north": 39, "south": None},
        {"book_id": 2, "north": 30, "south": 7},
        {"book_id": 3, "north": None, "south": 21},
    ],
    "records": {"weeks": 10, "enriched": 4, "dead": ["a loan lasts at most 28 days"]},
}


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("out"))


def run(config, *arguments):
    return CliRunner().invoke(main, ["run", str(config), *arguments], catch_exceptions=False)


@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("configs/*.yaml")} - NEED_A_SERVER))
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


def test_the_doubler_saves_only_what_it_could_double(copy):
    config = copy("configs") / "doubler.yaml"
    assert CliRunner().invoke(main, ["check", str(config)]).exit_code == 0
    assert not (config.parent / "out").exists()
    assert run(config, "--input", '{"number": 5}').exit_code == 0
    refused = run(config, "--input", '{"number": "five"}')
    assert refused.exit_code == 1 and "'five' is not a whole number" in refused.stderr
    with closing(sqlite3.connect(config.parent / "out/doubler.db")) as database:
        assert database.execute("select id, number, doubled from results").fetchall() == [(1, 5, 10)]


def test_the_stamp_example_changes_only_the_field(copy):
    configs = copy("configs")
    run(configs / "stamp.yaml")
    stamped = (configs / "out/reminder.pdf").read_bytes()
    assert b"(OVERDUE " in stamped
    assert stamped.replace(b"OVERDUE", b" " * 7) == (configs / "data/reminder.pdf").read_bytes()


def test_the_demo_writes_its_report(copy):
    demo = copy("demo")
    done = run(demo / "pipeline.yaml")
    assert done.exit_code == 0, done.stderr
    book = openpyxl.load_workbook(demo / "out/rebates.xlsx", data_only=True)
    assert [row[:5] for row in book["Summary"].values][3:] == [
        ("Platform Two", "Leeds", 240, 4612.5, 110.62),
        ("Early Bird", "Leeds", 152, 3356.5, 47.82),
        ("The Daily Grind", "York", 99, 2195.5, 13.91),
        ("Harbour Lights", "Whitby", 57, 1186.5, 0),
        ("Inkwell", "York", 41, 958.5, 0),
        ("Total", None, 589, 12309.5, pytest.approx(172.35)),
    ]
    assert list(book["Invoices"].values)[-1] == ("Total", None, None, None, None, 589, 12309.5)


def test_the_demo_runs_from_python(copy):
    done = subprocess.run([sys.executable, copy("demo") / "run.py"], capture_output=True, text=True)
    assert done.stdout == "3 of 5 cafes earn a rebate, 172.35 in all.\n", done.stderr
