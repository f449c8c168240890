"""What the workers write is what one machine writes."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest

pytestmark = pytest.mark.spark


@pytest.fixture(autouse=True)
def _orders(project):
    kinds = ["a", "A", "", "x/y"]
    project.write("in.csv", "id,kind,day\n" + "".join(f"{i},{kinds[i % 4]},2024-01-02\n" for i in range(100)))


def test_one_path_gets_one_file_in_order(project):
    names = ["a.csv", "a.jsonl", "a.csv.gz", "a.json", "a.parquet"]
    for engine in ("polars", "spark"):
        writes = "".join(f"- write: {engine}/{name}\n" for name in names)
        project.result(
            f"- read: in.csv\n- sort: kind desc\n{writes}- filter: id < 0\n- write: {engine}/none.csv", engine=engine
        )
    ours, theirs = project.folder / "spark", project.folder / "polars"
    for name in [*names[:-1], "none.csv"]:
        assert (ours / name).read_bytes() == (theirs / name).read_bytes()
    assert pl.read_parquet(ours / "a.parquet").equals(pl.read_parquet(theirs / "a.parquet"))


def test_a_folder_gets_parts_that_either_engine_replaces(project):
    config = "- read: in.csv\n- write: {path: kinds, partition_by: kind}\n- write: {path: all/, format: csv}"
    found = {}
    for engine in ("polars", "spark", "polars"):
        project.result(config, engine=engine)
        folders = sorted(path.name for path in (project.folder / "kinds").iterdir())
        read = folders, project.json("- read: kinds"), project.json("- read: all")
        assert found.setdefault("read", read) == read
        found[engine] = sorted(path.name for path in (project.folder / "all").iterdir())
    assert found["polars"] == ["part-0.csv"]
    assert found["spark"][0] == "part-0.csv"
    assert [row["id"] for row in found["read"][2]] == list(range(100))


def test_a_database_is_written_through_the_driver(project):
    project.result('- read: in.csv\n- sort: id desc\n- write: {database: "sqlite:///a.db", table: t}', engine="spark")
    with closing(sqlite3.connect(project.folder / "a.db")) as database:
        assert [row[0] for row in database.execute("select id from t")] == list(range(99, -1, -1))


@pytest.mark.parametrize(
    ("step", "says"),
    [("check: {rules: id < 99}", "id < 99"), ("derive: {x: \"cast('nan' as double) + id\"}", "JSON cannot")],
)
def test_a_failure_leaves_the_old_file(project, step, says):
    project.write("out.jsonl", "old")
    assert says in str(project.failure(f"- read: in.csv\n- {step}\n- write: out.jsonl", engine="spark"))
    assert project.read("out.jsonl") == "old"
    assert sorted(path.name for path in project.folder.iterdir()) == ["in.csv", "out.jsonl", "p.yaml"]
