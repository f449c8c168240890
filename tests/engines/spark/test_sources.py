"""Files that the workers read give what they give on one machine."""

import bz2
import gzip
import json
import lzma

import polars as pl
import pytest

from pipecfg import StepError
from pipecfg.storage import files

pytestmark = pytest.mark.spark

ROWS = 20_000  # more than the types are guessed from
PADDING = "x" * 30


@pytest.fixture(autouse=True)
def _no_file_is_small(monkeypatch):
    monkeypatch.setattr(files, "MAX_HELD_BYTES", 0)


@pytest.fixture
def reads_here(monkeypatch):
    """The sources that the driver had to go through."""
    from pipecfg.engines.spark import sources

    labels, read_on_driver = [], sources._read_on_driver
    monkeypatch.setattr(
        sources, "_read_on_driver", lambda source, piece: labels.append(source.label) or read_on_driver(source, piece)
    )
    return labels


def orders(last="", note=PADDING):
    return "id,amount,note\n" + "".join(f"{i},{i % 7},{note}\n" for i in range(ROWS)) + last


def outcome(project, config, engine):
    with project.context(config, engine=engine) as pc:
        try:
            pc.execute()
        except StepError as error:
            return str(error)
        return {name: (table.dtypes.to_dict(), table.to_json(date_format="iso")) for name, table in pc.store.items()}


def same(project, config):
    expected = outcome(project, config, "polars")
    assert outcome(project, config, "spark") == expected
    return expected


def test_the_other_formats(project):
    rows = [(i, f"item {i % 9}", i / 4) for i in range(300)]
    project.write("a.xml", "<r>" + "".join(f"<o id='{i}'><k>{k}</k><v>{v}</v></o>" for i, k, v in rows) + "</r>")
    project.write("a.txt", "id   k         v\n" + "".join(f"{i:<5}{k:<10}{v}\n" for i, k, v in rows))
    project.write("a.dat", text := "id::k::v\n" + "".join(f"{i}::{k}::{v}\n" for i, k, v in rows))
    for suffix, library in (("bz2", bz2), ("xz", lzma)):
        (project.folder / f"a.csv.{suffix}").write_bytes(library.compress(text.replace("::", ",").encode()))
    table = pl.DataFrame(rows, ["id", "k", "v"], orient="row")
    table.write_ipc(project.folder / "a.arrow")
    names = ["xml", "txt", "dat", "csv.bz2", "csv.xz", "arrow"]
    found = same(project, "".join(f"- from_{name[-3:].strip('.')}: [read: a.{name}]\n" for name in names))
    assert [cells for _, cells in found.values()] == [table.to_pandas().to_json()] * len(names)


def test_money_within_records(project):
    project.write("a.jsonl", '{"paid": {"net": "$1,200.50"}}\n{"paid": {"net": null}}\n{"paid": {"net": "$9.00"}}\n')
    found = same(project, "- most: [read: a.jsonl, aggregate: {x: \"max(coalesce(paid.net, '$0.00'))\"}]")
    assert found["most"][1] == '{"x":{"0":1200.5}}'


def test_a_written_file_has_its_decimal_mark_and_encoding(project):
    project.write("a.csv", "k,v\n" + "Köln,2.5\n" * 3)
    outcome(project, "- j: [read: a.csv, write: {path: o.csv, separator: ;, decimal: ',', encoding: utf-16}]", "spark")
    assert (project.folder / "o.csv").read_text("utf-16") == "k;v\n" + "Köln;2,5\n" * 3


def test_sound_files_never_pass_through_the_driver(project, reads_here):
    project.write("in/year=2024/a.csv", "\ufeffOrders of 2024\n\n" + orders("1,2,é\n").replace(",", ";"))
    (project.folder / "in/year=2024/b.csv.gz").write_bytes(gzip.compress(b"note,id,extra\nhi,1,2024-01-02\n"))
    rows = [{"id": i, "day": "2024-01-02", "tags": [{"a": i}]} for i in range(300)] + [{"late": 1.5}]
    project.write("a.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    pl.DataFrame({"id": range(1000), "*": "x"}).write_parquet(project.folder / "a.parquet", row_group_size=64)
    found = same(
        project,
        """
        - csv: [read: {path: in, source: file, rename: false}]
        - lines: [read: {path: a.jsonl, source: file}]
        - parquet: [read: {path: a.parquet, source: file}]
        - counted: [read: a.parquet, aggregate: {n: count(*)}]
        """,
    )
    assert found["counted"][1] == '{"n":{"0":1000}}'
    assert not reads_here


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(orders("1,2.5,x\n").encode(), id="a late value changes a type"),
        pytest.param(orders('1,2,"' + "a,b,c\n" * 300_000 + '"\n').encode(), id="a cut within quotes"),
        pytest.param(orders("1,2,café crème\n", PADDING * 3).encode("cp1252"), id="an encoding that shows late"),
    ],
)
def test_a_wrong_bet_changes_nothing(project, reads_here, content):
    (project.folder / "a.csv").write_bytes(content)
    found = same(project, "- read: a.csv\n- cast: {id: integer}")
    assert isinstance(found, dict)
    assert not reads_here


def test_a_ragged_row_is_named_by_its_line_even_past_a_limit(project):
    project.write("a.csv", orders("1,2,3,4\n"))
    assert f"a.csv, line {ROWS + 2}: 4 values" in same(project, "- read: a.csv\n- limit: 1")


def test_rejects(project, reads_here):
    project.write("a.csv", orders("1,2,3,4\nseven,1,x\n"))
    project.write("a.jsonl", '{"id": 1}\n' * 200 + '{"id": \n{"id": 2}\n')
    found = same(
        project,
        """
        - csv: [{read: {path: a.csv, types: {id: integer}}, rejects: bad}]
        - lines: [{read: a.jsonl, rejects: broken}]
        """,
    )
    assert f"line {ROWS + 3}" in found["bad"][1]
    assert "line 201" in found["broken"][1]
    assert not reads_here


def test_a_file_that_the_run_replaces_keeps_its_rows(project):
    project.write("a.csv", "id\n1\n2\n3\n")
    config = """
        - old: [read: a.csv]
        - first: [use: "context:old", limit: 1, write: a.csv]
        - new: [read: a.csv]
        - both: [use: "context:old", union: "context:new"]
        """
    assert project.result(config, engine="spark")["id"].tolist() == [1, 2, 3, 1]


@pytest.fixture
def second_reads(monkeypatch):
    """The numbers of the tasks that were run apart from a query."""
    from pipecfg.engines.spark.tasks import Tasks

    seen, run = [], Tasks.run
    monkeypatch.setattr(Tasks, "run", lambda self, numbers, *rest: seen.extend(numbers) or run(self, numbers, *rest))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("closure_bytes", [0, 1 << 20])
def test_a_query_reads_each_piece_once(project, second_reads, monkeypatch, closure_bytes):
    monkeypatch.setattr("pipecfg.engines.spark.tasks.MAX_CLOSURE_BYTES", closure_bytes)
    project.write("a.csv", orders())
    project.write("b.csv", "amount,word\n1,one\n2,two\n")
    same(
        project, "- b: [read: b.csv]\n- a: [read: a.csv, join: {table: 'context:b', on: amount, how: inner}, limit: 5]"
    )
    same(project, "- read: a.csv\n- sort: amount")  # whose result stays on the workers
    assert not second_reads


@pytest.mark.slow
def test_a_filter_reaches_no_source_that_is_used_twice(project, second_reads):
    project.write("a.csv", orders())
    same(
        project,
        """
        - all: [read: a.csv, select: [id, amount]]
        - few: [use: "context:all", filter: id < 3, join: {table: "context:all", on: {amount: id}, how: inner}]
        """,
    )
    assert not second_reads


def test_a_source_that_spark_has_no_need_of_is_still_read(project):
    project.write("a.csv", orders("1,2,3,4\n"))
    assert "4 values" in same(project, "- read: a.csv\n- filter: 1 = 2")
