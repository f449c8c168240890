"""A memory budget changes where rows are held, and no answer."""

import json
import os
import random
import subprocess
import sys
import tempfile
from datetime import date, time, timedelta
from decimal import Decimal

import polars as pl
import pytest

from pipecfg import StepError
from pipecfg.engines.duckdb import database
from pipecfg.engines.polars import budget, spilling

NAN, INF = float("nan"), float("inf")
RECORD = pl.Struct({"a": pl.Float64, "A": pl.List(pl.Date), "": pl.Enum(["z", "a"])})
VALUES = {
    "n": (pl.Int64, [0, 1, 2, -(2**63), 2**63 - 1]),
    "x": (pl.Float64, [0.0, -0.0, NAN, -NAN, INF, -INF, 1.5]),
    "text": (pl.String, ["", "a", "A", "a\0", "é", "long enough to lie outside its view"]),
    "^flag$": (pl.Boolean, [True, False]),
    "grade": (pl.Enum(["low", "high", "above"]), ["low", "high", "above"]),
    "kind": (pl.Categorical, ["z", "b", "m"]),
    "money": (pl.Decimal(38, 2), [Decimal("-1.10"), Decimal(10**35), Decimal(0)]),
    "day": (pl.Date, [date(1, 1, 1), date(2024, 2, 29)]),
    "moment": (pl.Datetime("ns", "Europe/Berlin"), [1729989000_000000001, 1729992600_000000001, 0]),
    "clock": (pl.Time, [time(0), time(23, 59, 59, 1)]),
    "span": (pl.Duration("us"), [timedelta(days=30), timedelta(hours=-1)]),
    "bytes": (pl.Binary, [b"", b"\0", b"\xff\0"]),
    "items": (pl.List(pl.Float64), [[], [None], [0.0], [-0.0], [NAN, 1.0]]),
    "record": (RECORD, [{"a": None, "A": None, "": None}, {"a": -0.0, "A": [date.max], "": "z"}, {"a": 0.0, "": "a"}]),
    "nothing": (pl.Null, []),
}
JOIN = "join: {table: 'context:other', on: KEY, expect: many-to-many, how: %s}"
STEPS = [
    "sort: [KEY desc, few]",
    "sort: [KEY nulls first]",
    "distinct: KEY",
    "aggregate: {by: [KEY, few], total: sum(amount), ids: list(id), one: first(x), middle: median(amount)}",
    "derive: {before: lag(record) over (partition by KEY order by few), all: sum(id) over (partition by few % 2)}",
    "sql: select * from input qualify row_number() over (partition by KEY order by few desc) < 3",
    *(JOIN % how for how in ("inner", "left", "right", "full")),
    *(f"join: {{table: 'context:other', on: KEY, how: {how}}}" for how in ("semi", "anti")),
    "join: {table: 'context:other', on: KEY, asof: few, how: left}",
]
KEYS = [name for name in VALUES if name not in ("^flag$", "nothing")]


def table(seed, height):
    choose = random.Random(seed).choice
    columns = [
        pl.Series(name, [choose([None, *values]) for _ in range(height)], dtype)
        for name, (dtype, values) in VALUES.items()
    ]
    few = [choose([None, 1, 2, 3]) for _ in range(height)]
    return pl.DataFrame(columns).with_columns(
        id=pl.row_index().cast(int), few=pl.Series(few), amount=pl.row_index() / 4
    )


@pytest.fixture
def spills(monkeypatch, tmp_path):
    """What DuckDB has done on disk. A few rows make several parts, and the temporary folder must end up empty."""
    calls, within = [], database.within
    monkeypatch.setattr(database, "within", lambda *arguments: calls.append(arguments) or within(*arguments))
    monkeypatch.setattr(spilling.Disk, "_count", lambda *_: 3)
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield calls
    assert not list(folder.iterdir())


def computed(project, steps, memory, rows, other=None):
    found = []

    def given(*, name):
        return {"rows": rows, "other": other}[name]

    def keep(input: pl.DataFrame):
        found.append(input)

    config = f"execution: {{memory: {memory}}}\n" if memory else ""
    config += "pipeline:\n" + "- other: [given: {name: other}]\n" * (other is not None)
    config += "".join(["- result:\n", *(f"  - {step}\n" for step in ["given: {name: rows}", *steps, "keep"])])
    project.result(config, given, keep)
    return found[0].schema, repr(found[0].rows())  # as text, so that NaN equals itself and -0.0 differs from 0.0


def pairs():
    """Each step and each type of key is quick, and all their other pairs are slow."""
    for row, step in enumerate(STEPS):
        for place, key in enumerate(KEYS):
            if not ("asof" in step and VALUES[key][0].is_nested()):  # which Polars lacks
                yield pytest.param(step, key, marks=() if place % len(STEPS) == row else pytest.mark.slow)


@pytest.mark.parametrize(("step", "key"), list(pairs()))
def test_the_disk_gives_the_answer_of_memory(step, key, project, spills):
    steps, tables = [step.replace("KEY", key)], (table(step, 40), table(key, 8))
    expected = computed(project, steps, None, *tables)
    assert not spills
    assert computed(project, steps, "0MB", *tables) == expected
    assert spills


@pytest.mark.parametrize("name", ["*", "^a.*$"])
def test_the_name_of_a_field_is_no_pattern(name, project, spills):
    records = [{name: 1, "ab": 2}, None, {name: None, "ab": 3}]
    rows = pl.DataFrame({"n": [3, 2, 1], "record": records, "items": [records, None, []]})
    assert computed(project, ["sort: n"], "0MB", rows) == (rows.schema, repr(rows.reverse().rows()))
    assert spills


@pytest.mark.skipif(sys.platform != "linux", reason="it writes to /dev/full")
def test_a_full_temporary_folder_is_not_blamed_on_the_output(project, spills, monkeypatch):
    write = pl.DataFrame.write_ipc
    monkeypatch.setattr(pl.DataFrame, "write_ipc", lambda rows, _: write(rows, "/dev/full"))
    project.write("in.csv", "n\n2\n1\n")
    with pytest.raises(StepError, match=r"cannot write temporary files in \S+temporary: No space left.*TMPDIR"):
        project.result("execution: {memory: 0MB}\npipeline: [read: in.csv, sort: n, write: out.csv]")
    assert not (project.folder / "out.csv").exists()


def test_a_database_that_cannot_spill_reports_its_folder(tmp_path):
    query = "create temp table wide as select repeat('x', 1000) || n from range(200000) as numbers(n)"
    with pytest.raises(OSError, match="missing"):
        database.within(database.Limit(0, tmp_path / "missing" / "too", 1), lambda db: db.execute(query))


@pytest.mark.parametrize(
    "query",
    [
        "select few, text, sum(amount), list(id) from input group by rollup (few, text) order by all",
        "select id, grade, nothing, span, unnest(items) from input",
    ],
)
def test_a_whole_query_streams_through_duckdb(query, project, spills):
    expected = computed(project, [f"sql: {query}"], None, table(0, 40))
    assert computed(project, [f"sql: {query}"], "0MB", table(0, 40)) == expected
    assert spills


@pytest.mark.parametrize(
    "step",
    [
        "aggregate: {by: few, total: sum(big)}",
        "derive: {total: sum(big) over (partition by few)}",
        "sql: select few, sum(big) from input group by rollup (few)",
    ],
)
def test_an_error_stays_the_same(step, project, spills):
    errors, rows = [], pl.DataFrame({"few": [1, 2, 2], "big": [1, 2**62, 2**62]})
    for memory in (None, "0MB"):
        with pytest.raises(StepError, match="integer overflow") as caught:
            computed(project, [step], memory, rows)
        errors.append(caught.value.fault.message)
    assert errors[0] == errors[1]


def test_a_group_that_a_filter_drops_by_its_key_is_not_computed(project, spills):
    rows = pl.DataFrame({"few": [1, 2, 2, 3], "big": [1, 2**62, 2**62, 3]})
    for memory in (None, "0MB"):
        steps = ["aggregate: {by: few, total: sum(big)}", "filter: few <> 2 and total > 1"]
        assert computed(project, steps, memory, rows)[1] == "[(3, 3)]"
        steps = ["aggregate: {by: few, all: sum(count(*)) over ()}", "filter: few = 1"]
        assert computed(project, steps, memory, rows)[1] == "[(1, 4)]"
    assert spills


@pytest.mark.parametrize(
    ("steps", "spilled"),
    [
        (["aggregate: {by: few, total: sum(n)}"], False),
        (["distinct: few"], False),
        (["sort: n desc", "limit: 3"], False),
        (["filter: n < 100", "sort: n desc"], False),
        (["aggregate: {by: n, total: sum(few)}", "aggregate: {most: max(total)}"], True),
        (["aggregate: {by: few, total: median(n)}"], True),
    ],
)
def test_only_what_holds_too_much_goes_to_disk(steps, spilled, project, spills):
    rows = pl.select(n=pl.int_range(100_000)).with_columns(few=pl.col("n") % 3)
    assert computed(project, steps, "1MB", rows) == computed(project, steps, None, rows)
    assert bool(spills) == spilled


def test_a_table_that_waits_for_its_own_totals_is_saved(project, monkeypatch):
    saves, save = [], spilling.Disk.numbered
    monkeypatch.setattr(spilling.Disk, "numbered", lambda *arguments: saves.append(1) or save(*arguments))
    project.write("in.csv", "k,n\n" + "".join(f"{n % 2},{n}\n" for n in range(50_000)))
    config = """
        execution: {memory: 1MB}
        pipeline:
        - rows: [read: in.csv]
        - totals: [use: context:rows, aggregate: {by: k, most: max(n)}]
        - gaps: [use: context:rows, join: {table: "context:totals", on: k}, aggregate: {gap: max(most - n)}]
    """
    assert project.json(config) == [{"gap": 49_998}]
    assert saves


def test_without_a_budget_the_machine_gives_one(project, spills, monkeypatch):
    monkeypatch.setattr(budget, "machine_memory", lambda: 100)
    assert computed(project, ["sort: n"], None, pl.DataFrame({"n": range(9, 0, -1)}))[1].startswith("[(1,), (2,)")
    assert spills


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000", "memory.max": "7000"}),
        ("5:cpu:/\n4:memory:/unseen", {"memory/memory.limit_in_bytes": "5000"}),
    ],
)
def test_a_container_has_less_than_its_machine(groups, files, project):
    project.write("proc/self/cgroup", groups)
    for name, text in files.items():
        project.write(f"sys/fs/cgroup/{name}", text)
    assert budget.machine_memory(project.folder) == 5000


def test_a_database_that_spills_reaches_no_other_file(tmp_path):
    (tmp_path / "other.csv").write_text("n\n1\n")
    with pytest.raises(database.DuckError, match="disabled by configuration"):
        database.within(database.Limit(0, tmp_path, 1), lambda db: db.sql(f"from '{tmp_path}/other.csv'").fetchall())


CAP, HEIGHT, LENGTH = 590_000_000, 3_000_000, 200
# Ends the process once its highest resident size is over the cap, as a container would.
CAPPED = f"""
import os, re, threading, time
from pathlib import Path
from pipecfg.cli import main

def watch():
    while int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024 < {CAP}:
        time.sleep(0.01)
    os._exit(137)

threading.Thread(target=watch, daemon=True).start()
main()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    "step", ["aggregate: {by: text, n: min(n)}", "select: n, join: {table: 'context:rows', on: n}"]
)
def test_more_rows_than_a_hard_cap_allows(step, project):
    assert HEIGHT * LENGTH > CAP
    rows = pl.LazyFrame({"n": range(HEIGHT)}).with_columns(text=pl.col("n").cast(str).str.pad_end(LENGTH, "."))
    rows.sink_parquet(project.folder / "in.parquet", row_group_size=20_000)
    steps = f"use: context:rows, {step}, aggregate: {{last: last(n), letters: sum(length(text))}}"
    project.context(f"execution: {{memory: 200MB}}\npipeline:\n- rows: [read: in.parquet]\n- result: [{steps}]")
    command = [sys.executable, "-c", CAPPED, "run", "p.yaml", "--format", "json"]
    environment = os.environ | {"POLARS_MAX_THREADS": "2"}  # each thread has buffers of its own
    done = subprocess.run(command, cwd=project.folder, env=environment, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == [{"last": HEIGHT - 1, "letters": HEIGHT * LENGTH}]
