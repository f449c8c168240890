import json
import os
import sqlite3
from contextlib import closing

import pytest

from pipecfg import ConfigError, StepError
from tests.databases.conftest import postgres  # noqa: F401 - a fixture
from tests.preview.conftest import counts

ORDERS = "id,item,amount,day\n1,tea,10.5,2024-03-01\n2,cake,500,2024-03-02\n3,tea,-1,\n"
TOTALS = "- read: in.csv\n- filter: {}\n- aggregate: {{by: item, amount: sum(amount)}}\n- write: out.csv"


@pytest.fixture(autouse=True)
def _orders(project):
    project.write("in.csv", ORDERS)


def test_the_text_has_counts_totals_and_rows(project):
    project.result(TOTALS.format("amount > 0"))
    done = project.command("diff", TOTALS.format("amount < 99"), "--exit-code")
    assert (done.exit_code, done.stdout.splitlines()) == (
        1,
        [
            "out.csv: 1 row changed, 1 removed (2 → 1 row, paired by item)",
            "",
            "  column  rows changed  total before  total after  difference",
            "  amount             1         510.5          9.5        -501  -98.1%",
            "",
            "     item      amount",
            "  ~  tea   10.5 → 9.5",
            "  -  cake       500.0",
            "",
            "Nothing was written or sent.",
        ],
    )
    assert project.command("diff", TOTALS.format("amount < 99")).exit_code == 0
    done = project.command("diff", TOTALS.format("amount > 0"), "--exit-code", "--format", "json")
    assert (done.exit_code, json.loads(done.stdout)) == (0, [])


@pytest.mark.parametrize(
    "write",
    [
        "out.csv",
        "{path: out.csv.gz, separator: ';', decimal: ','}",
        "out.json",
        "out.xlsx",
        "{path: out.xlsx, title: Orders, totals: amount, formats: {amount: '0.00'}}",
        "{path: out, partition_by: item, format: csv}",
        "{database: 'sqlite:///shop.db', table: t, mode: replace}",
    ],
)
def test_values_are_compared_as_the_target_stores_them(project, diff, write):
    config = "- read: in.csv\n- derive: {{third: amount / 3, big: id > 1, code: \"'00' || id\", n: {}}}\n- write: {}"
    project.result(config.format("id", write))
    assert not diff(config.format("id", write)).differs
    [change] = diff(config.format("id + (id // 3)", write), key="id")
    assert (change.added, change.removed, change.changed) == (0, 0, 1)
    assert [(column.column, column.total_before, column.total_after) for column in change.columns] == [("n", 6, 7)]


def test_columns_that_come_go_or_change_their_type(project, diff):
    project.result("- read: in.csv\n- write: out.parquet")
    [change] = diff("- read: in.csv\n- derive: {id: id * 1.0e0, n: 2}\n- drop: day\n- write: out.parquet")
    assert (change.added, change.removed, change.changed) == (0, 0, 0)
    assert {column.column: (column.type_before, column.type_after) for column in change.columns} == {
        "id": ("integer", "float"),
        "n": (None, "integer"),
        "day": ("date", None),
    }


@pytest.mark.parametrize(
    ("steps", "key"),
    [
        ("", None),
        ("- check: {unique: id}", ["id"]),
        ("- check: {unique: id}\n- rename: {id: number}", ["number"]),
        ("- aggregate: {by: [item, {late: day is null}], amount: sum(amount)}\n- same", ["item", "late"]),
        ("- aggregate: {amount: sum(amount)}", []),
    ],
)
def test_what_pairs_the_rows(project, diff, steps, key):
    def same(table):
        return table

    project.result(config := f"- read: in.csv\n{steps}\n- write: out.csv", same)
    project.write("in.csv", ORDERS.replace("500", "501"))
    [change] = found = diff(config, same)
    assert (change.key, change.changed, change.added, change.removed) == (
        key,
        key is not None,
        key is None,
        key is None,
    )
    assert ("your own functions did run, with any effects: same" in str(found)) == ("same" in steps)


def test_a_key_that_is_repeated_or_unknown(project, diff):
    project.result("- read: in.csv\n- write: out.csv")
    config = "- read: in.csv\n- filter: id < 3\n- write: out.csv"
    [change] = diff(config, key="item")
    assert (change.key, change.removed) == (None, 1) and "'item' is repeated in the old table" in change.note
    with pytest.raises(ConfigError, match=r"no target has iten.*Did you mean 'item'"):
        diff(config, key="iten")


def test_a_row_called_total_counts(project, diff):
    config = "- use: {{value: [{{k: a, n: 1}}, {{k: b, n: 2}}, {{k: Total, n: {}}}]}}\n- write: {}"
    for path in ("out.csv", "out.xlsx"):
        project.result(config.format(3, path))
        assert counts(diff(config.format(4, path), key="k")) == {path: (0, 0, 1)}


def test_each_sheet_is_a_target_and_the_largest_difference_comes_first(project, diff):
    config = """
    - all: [read: in.csv]
    - some: [use: "context:all", filter: {}]
    - book: [write: {{path: out.xlsx, sheets: {{All: "context:all", Some: "context:some"}}}}]
    - new: [use: "context:all", write: new/rows.jsonl]
    """
    project.result(config.format("id > 0").replace("new/", "old/"))
    found = diff(config.format("id > 1"))
    assert list(counts(found).items()) == [("new/rows.jsonl", (3, 0, 0)), ("out.xlsx, sheet Some", (0, 1, 0))]
    assert "new/rows.jsonl: created, with 3 rows" in str(found)
    assert found._repr_html_().count("<table>") == 4
    assert list(counts(diff(config.format("id > 1"), jobs=["book"]))) == ["out.xlsx, sheet Some"]


def test_later_steps_read_what_would_be_there(project, diff):
    project.write("parts/a.csv", "id\n7\n")
    config = """
    - parts:
        - use: {value: [{id: "${item}"}]}
        - write: parts/${item}.csv
      foreach: [1, 2]
    - all: [read: {path: "parts/*.csv", source: file}, write: parts/all.csv]
    """
    rows = {change.target: [row.new for row in change.rows] for change in diff(config)}
    project.result(config)
    assert sorted(rows["parts/all.csv"], key=str) == sorted(project.json("- read: parts/all.csv"), key=str)
    assert not diff(config).differs


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_query_sees_the_rows_of_an_upsert(project, request, diff, kind):
    url = request.getfixturevalue("postgres").url if kind == "postgres" else "sqlite:///shop.db"
    config = f"""
    - read: in.csv
    - write: {{database: "{url}", table: orders, mode: upsert, key: id}}
    - read: {{database: "{url}", query: "with o as (select * from orders) select sum(amount) as total from o"}}
    - write: total.csv
    """
    assert diff(config).targets[1].rows[0].new == {"total": 509.5}
    project.result(config)
    project.write("in.csv", "id,item,amount,day\n3,tea,1,2024-03-03\n4,tea,7,2024-03-03\n")
    table, total = sorted(diff(config), key=lambda change: change.target)
    assert (table.added, table.changed, total.rows[0].new) == (1, 1, {"total": 518.5})
    assert len(project.json(f'- read: {{database: "{url}", table: orders}}')) == 3


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_an_insert_creates_no_table(project, request, diff, kind):
    server = request.getfixturevalue("postgres") if kind == "postgres" else None
    url = server.url if server else "sqlite:///shop.db"
    config = f"""
    resources: {{shop: {{type: database, url: "{url}", models: {{sales: {{item: text}}}}}}}}
    pipeline:
      - use: {{value: [{{item: tea}}, {{item: cake}}]}}
      - insert: {{database: "resource:shop", model: sales}}
      - read: {{database: "resource:shop", table: sales}}
      - aggregate: {{last: max(id)}}
      - write: last.csv
    """
    for last in (2, 4):
        table, file = diff(config)
        assert (table.added, table.removed, file.rows[0].new) == (2, 0, {"last": last})
        assert last == 4 or not server or server.sql("select to_regclass('sales')") == [(None,)]
        project.result(config)


def test_a_request_that_sends_and_statements_are_named(project, diff, api):
    with closing(sqlite3.connect(project.folder / "shop.db")) as database:
        database.execute("create table t (id)")
    found = diff(f"""
    - request: {{url: "{api.url}", records: .}}
    - write: out.csv
    - execute: {{database: "sqlite:///shop.db", sql: drop table t}}
    - request: {{url: "{api.url}?token=abcdefgh", json: {{n: "${{item}}"}}}}
      foreach: [1, 2]
    """)
    assert (api.methods, counts(found)) == (["GET"], {"out.csv": (1, 0, 0)})
    assert found.caveats()[:2] == [
        "execute at line 4: its statements were not run, so what they would change in shop.db cannot be foreseen.",
        f"request at line 5 (2 times): POST {api.url} was not made.",
    ]


def test_files_that_are_no_tables(project, diff):
    project.write("docs/a.txt", "a")
    project.write("docs/b.txt", "b")
    config = "- load: docs\n- save: kept/\n- save: {input: done, path: status.txt}"
    project.result(config)
    project.write("docs/b.txt", "B")
    project.write("docs/c.txt", "c")
    assert {change.target: change.status for change in diff(config)} == {
        "kept/b.txt": "changed",
        "kept/c.txt": "created",
    }


def test_no_write_goes_through_a_link_or_up_out_of_the_copy(project, diff, tmp_path):
    project.write("real/out.csv", "id\n9\n")
    (project.folder / "out.csv").symlink_to("real/out.csv")
    far = "../" * 30 + str(tmp_path / "far.csv")
    found = diff(f"""
    - read: in.csv
    - select: id
    - write: {{path: out.csv, mode: append}}
    - write: {far}
    - write: {{path: /dev/null, format: csv}}
    """)
    assert counts(found) == {"out.csv": (3, 0, 0), far: (3, 0, 0)}
    assert not (tmp_path / "far.csv").exists() and "/dev/null" in found.left_out[0].what


def test_a_write_that_would_fail_does(project, diff):
    project.result(config := "- read: in.csv\n- write: {database: 'sqlite:///data/shop.db', table: t}")
    with pytest.raises(StepError, match=r"table t in data/shop\.db exists already"):
        diff(config)


def test_a_retry_appends_once_and_nothing_is_cached(project, diff):
    tries = []

    def flaky(table):
        tries.append(1)
        if len(tries) == 1:
            raise OSError
        return table

    config = """
    - job: [read: in.csv, write: {path: out.csv, mode: append}, {flaky: , cache: true}]
      retry: {max_attempts: 2, delay: 0}
    """
    assert counts(diff(config, flaky)) == {"out.csv": (3, 0, 0)}


def test_secrets_are_masked(project, diff, monkeypatch):
    monkeypatch.setenv("TOKEN", token := "open-sesame-" + "x1y2" * 12)
    found = diff("- use: {value: [{token: \"${secret('TOKEN')}\", html: <b>}]}\n- write: out.csv")
    for text in (str(found), found.to_json(), found._repr_html_()):
        assert token[:12] not in text and "***" in text
    assert '<td style="text-align: left">&lt;b&gt;' in found._repr_html_()


def test_no_temporary_folder_is_left(project, diff, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    diff("- read: in.csv\n- write: {path: out, partition_by: item}")
    assert os.listdir(tmp_path / "tmp") == []
