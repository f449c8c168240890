import json
import os
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from pipecfg import ConfigError, StepError
from pipecfg.errors import Refused
from pipecfg.preview.copies import Copies
from pipecfg.security.confinement import Confinement, confined
from pipecfg.strategies.comparing import Comparison
from tests.databases.conftest import mysql, postgres  # noqa: F401 - fixtures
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


@pytest.mark.parametrize("kind", ["sqlite", "postgres", pytest.param("mysql", marks=pytest.mark.slow)])
def test_a_query_sees_the_rows_of_an_upsert(project, request, diff, kind):
    url = "sqlite:///shop.db" if kind == "sqlite" else request.getfixturevalue(kind).url
    table = "public.orders" if kind == "postgres" else "orders"
    config = f"""
    - read: in.csv
    - write: {{database: "{url}", table: orders, mode: upsert, key: id}}
    - read: {{database: "{url}", query: "with o as (select * from {table}) select sum(amount) as total from o"}}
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


@pytest.mark.parametrize("kind", ["postgres", pytest.param("mysql", marks=pytest.mark.slow)])
def test_a_query_after_a_write_may_only_read(project, request, diff, kind):
    server = request.getfixturevalue(kind)
    server.sql("create sequence tickets")
    ticket = "nextval('tickets')" if kind == "postgres" else "nextval(tickets)"
    with pytest.raises(StepError, match=r"(?i)read.only transaction"):
        diff(f"""
        - read: in.csv
        - write: {{database: "{server.url}", table: orders}}
        - read: {{database: "{server.url}", query: "select {ticket} as ticket from orders"}}
        """)
    assert server.sql(f"select {ticket}")[0][0] == 1


@pytest.mark.parametrize("kind", ["postgres", pytest.param("mysql", marks=pytest.mark.slow)])
def test_reads_on_a_server_give_what_they_do_in_the_run(project, request, kind):
    server = request.getfixturevalue(kind)
    server.sql("create table orders (id bigint, item varchar(9))")
    server.sql("create view teas as select orders.id from orders where item like 't%' or item = 'tea'")
    server.sql("create view few as select id from teas where id < 3")
    schema = server.sql("select current_schema()" if kind == "postgres" else "select database()")[0][0]
    reads = [
        {"table": "few"},
        {"table": f"{schema}.orders"},
        {"query": f"select {schema}.orders.id from {schema}.orders where '{schema}.orders' like '%.orders';"},
        {"query": 'select o.id from "${name}" o join teas on teas.id = o.id where o.id > ${least}'},
        {"query": "with orders as (select * from orders where id > 1) select * from orders"},
        {"query": "select 1 as one where 2 in (select id from orders) and (select max(id) from orders) = 3"},
    ]
    jobs = [[{"read": "in.csv"}, {"select": ["id", "item"]}, {"write": {"table": "orders", "mode": "append"}}]]
    if kind == "postgres":
        jobs += [[{"use": {"value": [{"id": 7}]}}, {"write": {"table": "raw.orders"}}]]
        reads += [{"table": "orders"}, {"query": "select id from orders union all select orders.id from raw.orders"}]
    for job in jobs:
        job[-1]["write"]["database"] = server.url
    jobs += [[{"read": {"database": server.url, **read}}] for read in reads]
    pipeline = [{f"job{number}": steps} for number, steps in enumerate(jobs)]
    pc = project.context(json.dumps({"environment": {"name": "orders", "least": 1}, "pipeline": pipeline}))
    foreseen = {step.job: step.rows for step in pc.trace()}
    assert foreseen == {job: len(rows) for job, rows in pc.execute().items()}
    assert all(foreseen.values())


@pytest.mark.slow
def test_a_query_on_a_copy_finds_the_projects_files(project, diff, monkeypatch):
    monkeypatch.chdir("/")
    found = diff("""
    - read: in.csv
    - write: {database: "duckdb:///shop.duckdb", table: orders}
    - read: {database: "duckdb:///shop.duckdb", query: "select id from orders join 'in.csv' using (id)"}
    - write: out.csv
    """)
    assert counts(found)["out.csv"] == (3, 0, 0)


def test_a_write_that_was_cut_off_stays_unfinished(project, diff):
    project.result(config := "- {read: in.csv, incremental: id}\n- write: {path: out/, mode: append}")
    [part] = (path.name for path in (project.folder / "out").glob("[!.]*.parquet"))
    project.write("out/.pipecfg-half-written", json.dumps({"version": 1, "move": [], "delete": [part]}))
    with pytest.raises(StepError, match="half written"):
        diff(config)
    assert (project.folder / "out" / part).exists()


def test_parquet_files_are_not_copied_and_no_write_reaches_them(project, diff, monkeypatch):
    upsert = "- read: in.csv\n- filter: id > {}\n- write: {{path: out, partition_by: item, mode: upsert, key: id}}\n"
    others = "- write: {path: 'each/{id}.parquet', split_by: id}\n- write: each/all.parquet"
    project.result(upsert.format(0) + others)
    project.write("in.csv", ORDERS.replace("-1", "-2"))
    [part] = (project.folder / "out/item=cake").iterdir()
    assert counts(diff(f"{upsert.format(2)}{others}\n- write: {part}"))["each/3.parquet"] == (1, 1, 0)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=0))
    assert counts(diff(upsert.format(2))) == {"out": (0, 0, 1)}
    with pytest.raises(StepError, match="set TMPDIR to a larger disk"):
        diff("- read: in.csv\n- write: each/all.parquet")


@pytest.mark.parametrize(
    "place",
    [
        "path: out, partition_by: k",
        pytest.param("path: out, format: delta", marks=pytest.mark.slow),
        pytest.param("database: 'sqlite:///shop.db', table: t", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("mode", ["append", "upsert, key: id, delete_when: n = 0"])
def test_of_a_large_table_only_the_rows_that_differ_are_held(project, diff, monkeypatch, place, mode):
    config = f"- read: in.csv\n- write: {{{place}, mode: {mode}}}"
    project.write("in.csv", "id,k,n,*\n" + "".join(f"{id},k{id % 3},{id + 1},0.5\n" for id in range(50)))
    project.result(config)
    project.write("in.csv", "id,k,n,*\n1,k1,2,0.5\n2,k2,0,0.5\n3,k0,7,1.5\n99,k0,1,0.5\n")
    whole, held = diff(config).to_json(), []
    monkeypatch.setattr("pipecfg.preview.targets.MAX_HELD_CELLS", 10)
    monkeypatch.setattr(
        "pipecfg.preview.diff.Comparison", lambda *sides: held.append(len(sides[0])) or Comparison(*sides)
    )
    assert diff(config).to_json() == whole != "[]"
    assert max(held) < 10


def test_a_key_is_suggested_and_floats_are_short(project, diff):
    config = "- read: in.csv\n- derive: {{part: amount / {}}}\n- write: out.csv"
    project.result(config.format(3))
    assert "try --key id." in str(diff(config.format(7)))
    assert "166.67 → 71.43" in str(diff(config.format(7), key="id"))
    assert "166.666666667 → 166.666611111" in str(diff(config.format(3.000001), key="id"))


def test_what_is_not_run_is_not_said_to_change_nothing(project, diff):
    assert str(diff("- emit: done")).split("\n")[:3] == [
        "No target would change, except by the steps below.",
        "",
        "emit at line 2: the event 'done' was not raised.",
    ]


def test_a_load_of_the_files_that_the_run_has_just_written(project, diff):
    config = """
    - land: [read: in.csv, derive: {{day: {0}}}, write: landing/{0}.parquet]
    - load: [{{read: landing/*.parquet, incremental: files}}, write: {{path: all.csv, mode: append}}]
    """
    project.result(config.format(1))
    assert counts(diff(config.format(2))) == {"landing/2.parquet": (3, 0, 0), "all.csv": (3, 0, 0)}


def test_a_confined_run_gets_no_copy_of_what_it_may_not_read(project, tmp_path):
    project.write("data/a.csv", "id\n1\n")
    project.write("data/.env", "KEY=1")
    (tmp_path / "far.csv").write_text("id\n2\n")
    (project.folder / "data/far.csv").symlink_to(tmp_path / "far.csv")
    copies = Copies(tmp_path / "copies")
    with confined(Confinement(project.folder)):
        copies._copy(str(project.folder / "data"))
    assert os.listdir(copies.path_of(str(project.folder / "data"))) == ["a.csv"]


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


def test_each_file_of_a_split(project, diff):
    config = (
        "- read: in.csv\n- filter: {}\n- write: {{path: 'out/{{item}}.xlsx', split_by: item}}\n- read: out/tea.xlsx"
    )
    project.result(config.format("id = 1"))
    assert counts(diff(config.format("id > 0"))) == {"out/cake.xlsx": (1, 0, 0), "out/tea.xlsx": (1, 0, 0)}
    assert project.context(config.format("id > 0")).trace().steps[-1].rows == 2


@pytest.mark.slow
def test_a_chart_that_is_only_drawn_anew(project, diff):
    config = "- read: in.csv\n- filter: id > {}\n- plot: {{path: c.svg, x: id, y: amount}}"
    config += "\n- plot: {{path: c.pdf, x: id, y: amount}}"
    project.result(config.format(0))
    assert not diff(config.format(0)).differs
    assert [change.target for change in diff(config.format(1))] == ["c.svg", "c.pdf"]


def test_another_order_is_only_noted(project, diff):
    project.result("- read: in.csv\n- write: out.csv")
    found = diff("- read: in.csv\n- sort: id desc\n- write: out.csv")
    assert (found.differs, found.notes) == (False, ["out.csv would keep its values, but in another order or spelling."])


@pytest.mark.parametrize("mode", ["replace", "upsert, key: id"])
def test_values_that_a_server_spells_in_its_own_way(project, postgres, diff, mode):  # noqa: F811
    postgres.sql(
        "create table t (id uuid primary key, code char(5), price numeric, ratio real, extra jsonb, at timestamptz, "
        "seen int default 7)"
    )
    row = "id: A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11, code: ab, price: 1.5, ratio: 0.1, extra: {b: 1, a: x}"
    config = f"""
    - use: {{value: [{{{row}, at: "2024-03-01 10:00:00+02:00", seen: 7}}]}}
    - write: {{database: "{postgres.url}", table: t, mode: {mode}}}
    """
    project.result(config)
    assert not diff(config).differs
    [change] = diff(config.replace("1.5", "1.75"), key="id")
    assert [row.changed for row in change.rows] == [["price"]]
    assert ("The server would fill seen" in str(diff(config.replace(", seen: 7", "")))) == (mode == "replace")


def test_a_confined_run_has_its_copies_and_no_more(project, diff, tmp_path):
    config = """
    - read: in.csv
    - write: {path: out/lines.csv, mode: append}
    - write: {database: "sqlite:///shop.db", table: t, mode: append}
    - read: out/*.csv
    """
    project.result(config)
    with confined(Confinement(project.folder)):
        assert counts(diff(config)) == {"out/lines.csv": (3, 0, 0), "t in shop.db": (3, 0, 0)}
        with pytest.raises(ConfigError, match="leads outside"):
            diff(f"- read: in.csv\n- write: {tmp_path}/far.csv")
        with pytest.raises(Refused):
            diff(config, base="HEAD")


def test_jobs_side_by_side_and_a_nested_load(project, diff):
    project.write("load.yaml", "pipeline: [{read: in.csv, incremental: id}, write: {path: all.csv, mode: append}]")
    config = """
    execution: {parallel: 3}
    pipeline:
      - load: [run_pipeline: load.yaml]
      - other: [read: in.csv, write: other.csv]
      - total: [read: all.csv, aggregate: {n: count(*)}, write: n.csv]
    """
    assert counts(diff(config)) == {"all.csv": (3, 0, 0), "other.csv": (3, 0, 0), "n.csv": (1, 0, 0)}
    project.result(config)
    project.write("in.csv", f"{ORDERS}4,tea,1,\n")
    assert counts(diff(config)) == {"all.csv": (1, 0, 0), "other.csv": (1, 0, 0), "n.csv": (0, 0, 1)}
    assert [step.rows for step in project.context(config).trace()] == [None, 4, 4, 4, 1, 1]


@pytest.mark.slow
def test_a_write_on_each_engine(project, engine):
    project.result(config := "- read: in.csv\n- write: {path: out, partition_by: item, mode: upsert, key: id}")
    project.write("in.csv", ORDERS.replace("500", "501"))
    assert counts(project.context(config, engine=engine).diff()) == {"out": (0, 0, 1)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["duckdb", "postgres"])
def test_each_table_of_a_replica(project, request, diff, kind):
    url = request.getfixturevalue("postgres").url if kind == "postgres" else "duckdb:///copy.duckdb"
    load = "- read: in.csv\n- write: {database: 'sqlite:///shop.db', table: orders, mode: upsert, key: id}\n"
    config = f"{load}- replicate: {{from: 'sqlite:///shop.db', to: '{url}', schema: raw}}\n- write: counts.csv"
    project.result(config)
    project.write("in.csv", "id,item,amount,day\n3,tea,1,2024-03-03\n4,tea,7,2024-03-03\n")
    found = {change.target.split()[0]: change for change in diff(config)}
    assert (found["raw.orders"].added, found["raw.orders"].changed, found["raw.orders"].key) == (1, 1, ["id"])
    assert found["counts.csv"].rows[0].new == {"table": "orders", "added": 1, "changed": 1, "deleted": 0}
    assert len(project.json(f'- read: {{database: "{url}", table: raw.orders}}')) == 3


def test_a_failure_names_the_effects_that_were_left_out(project, diff, caplog):
    config = """
    - execute: {database: "sqlite:///shop.db", sql: create table t (id)}
    - read: {database: "sqlite:///shop.db", table: t}
    """
    with pytest.raises(StepError):
        diff(config)
    assert "execute at line 2: its statements were not run" in caplog.text
