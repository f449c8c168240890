"""A file counts if the function opens it, however its name comes about."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest

CONFIG = "strategies: [steps.py]\npipeline:\n- f:\n  cache: true"
CODE = """
    import os, sqlite3, tempfile
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path
    import pandas as pd, polars as pl, pyarrow as pa, pyarrow.csv, pyarrow.dataset, pyarrow.feather, pyarrow.json
    import pyarrow.parquet as pq
    from polars import scan_parquet
    def f():
        p = os.path.join(os.path.dirname(__file__), "DATA".lower(), "N.".lower())
        {}
    """


def write_data(folder, n):
    (folder := folder / "data").mkdir(exist_ok=True)
    for kind in ("csv", "parquet", "ipc", "ndjson", "json", "avro"):
        getattr(pl.DataFrame({"n": [n]}), f"write_{kind}")(folder / f"n.{kind}")
    with closing(sqlite3.connect(folder / "n.db")) as database:
        database.executescript(f"drop table if exists t; create table t as select {n} as n")


@pytest.mark.parametrize(
    "read",
    [
        "open(p + 'csv').read()[2]",
        "ThreadPoolExecutor().submit(Path(p + 'csv').read_text).result()[2]",
        "pd.read_csv(p + 'csv').n[0]",
        "pd.read_parquet(p + 'parquet').n[0]",
        *(f"pl.read_{kind}(p + '{kind}').item()" for kind in ("csv", "parquet", "ipc", "ndjson", "json", "avro")),
        *(f"pl.scan_{kind}([p + '{kind}']).collect().item()" for kind in ("csv", "parquet", "ipc", "ndjson")),
        "scan_parquet(p + 'par*').collect().item()",
        "pq.read_table(p + 'parquet')[0][0].as_py()",
        "pq.ParquetFile(p + 'parquet').read()[0][0].as_py()",
        "pa.csv.read_csv(p + 'csv')[0][0].as_py()",
        "pa.json.read_json(p + 'ndjson')[0][0].as_py()",
        "pa.feather.read_table(p + 'ipc')[0][0].as_py()",
        "pa.dataset.dataset([p + 'parquet']).to_table()[0][0].as_py()",
        "sqlite3.connect(p + 'db').execute('select n from t').fetchone()[0]",
        "sqlite3.connect(f'file:{p}db?mode=ro', uri=True).execute('select n from t').fetchone()[0]",
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_file_that_is_read(project, run, read):
    project.write("steps.py", CODE.format(f"return int({read})"))
    write_data(project.folder, 1)
    first, second = run(CONFIG), run(CONFIG)
    assert (second.result, second.hits) == (1, ["f"]), first.reasons + second.reasons
    write_data(project.folder, 2)
    assert run(CONFIG).result == 2


@pytest.mark.parametrize(
    "code",
    [
        "return len(os.listdir(p[:-2]))",
        "return 1 + os.path.exists(p + 'new')",
        "return 1 + Path(p + 'new').is_file()",
        "try: return len(Path(p + 'new').read_text()) + 1\n        except OSError: return 1",
    ],
)
def test_a_file_that_appears(project, run, code):
    project.write("steps.py", CODE.format(code))
    project.write("data/old", "")
    assert [(each.result, each.hits) for each in (run(CONFIG), run(CONFIG))] == [(1, []), (1, ["f"])]
    project.write("data/n.new", "x")
    assert run(CONFIG).result == 2


@pytest.mark.parametrize(
    "size", ["os.path.getsize(p + 'txt')", "Path(p + 'txt').stat().st_size", "os.stat(p + 'txt')[6]"]
)
def test_a_file_that_is_measured(project, run, size):
    project.write("steps.py", CODE.format(f"return {size}"))
    project.write("data/n.txt", "x")
    assert [(each.result, each.hits) for each in (run(CONFIG), run(CONFIG))] == [(1, []), (1, ["f"])]
    project.write("data/n.txt", "xx")
    assert run(CONFIG).result == 2


def test_a_file_that_is_written_is_written_again_once_it_is_gone(project, run):
    code = "with tempfile.NamedTemporaryFile() as t: Path(p + 'out').write_text(Path(t.name).read_text() + 'x')"
    project.write("steps.py", CODE.format(code))
    project.write("data/old", "")
    first, second = run(CONFIG), run(CONFIG)
    assert second.hits, first.reasons + second.reasons
    (project.folder / "data/n.out").unlink()
    run(CONFIG)
    assert project.read("data/n.out") == "x"


def test_a_file_that_is_read_and_changed(project, run):
    project.write("steps.py", CODE.format("return Path(p + 'txt').write_text(Path(p + 'txt').read_text() + 'x')"))
    project.write("data/n.txt", "")
    assert [run(CONFIG).result for _ in range(3)] == [1, 2, 3]
