"""Time each step, format and kind of target on a table of few rows, and on one of ten times the columns.

All runs share one process, so that start-up hides nothing. The figures are its CPU seconds.
`source .ci/postgres` and `source .ci/mariadb` add those servers.
"""

import argparse
import gc
import os
import time
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr
from datetime import date
from fnmatch import fnmatch
from functools import cache
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit
from uuid import uuid4

import polars as pl
import yaml
from in_place import run_statements

from pipecfg import PipelineContext

ROWS, TARGET = 20, 10
SERVERS = {"postgres": "PIPECFG_TEST_POSTGRES", "mariadb": "PIPECFG_TEST_MYSQL"}
MOST_COLUMNS = {"sqlite": 1900, "postgres": 800, "mariadb": 600}  # a server limits a row's bytes too
OTHER = "context:other"  # the same rows
MODES = {
    "append": {"mode": "append"},
    "replace": {"mode": "replace"},
    "upsert": {"mode": "upsert", "key": "id"},
    "replace_partitions": {"mode": "replace_partitions", "partition_by": "kind"},
    "history": {"mode": "history", "key": "id"},
}
FILE_MODES = {"csv": ("append", "upsert", "history"), "jsonl": ("append", "upsert"), "parquet": ("upsert", "history")}


@cache
def table(width, version=0):
    """Return integers, floats, text and dates. Each version changes every other row."""
    kinds = [int, lambda n: n + 0.5, lambda n: "ab"[n % 2] + chr(97 + n % 26), lambda n: date.fromordinal(738_000 + n)]
    values = [2 * row + version * (row % 2) for row in range(ROWS)]
    columns = {f"c{n}": [kinds[n % 4](value + n) for value in values] for n in range(width)}
    return pl.DataFrame({"id": range(ROWS), "kind": ["a", "b"] * (ROWS // 2), **columns})


def steps(width):
    """Return the steps of each case that changes a table."""
    names = [f"c{n}" for n in range(width)]
    numbers, listed = names[::4], ", ".join(names)
    return {
        "select": [{"select": names[::-1]}],
        "select pattern": [{"select": "c*"}],
        "drop": [{"drop": names[::2]}],
        "rename": [{"rename": {name: f"new_{name}" for name in names}}],
        "derive one": [{"derive": {"new": "id + 1"}}],
        "derive all": [{"derive": {f"new_{name}": f"{name} + 1" for name in numbers}}],
        "derive window": [{"derive": {"new": "sum(c0) over (partition by kind order by id)"}}],
        "derive windows": [{"derive": {name: f"lag({name}) over (partition by kind order by id)" for name in numbers}}],
        "fill": [{"fill": 0}],
        "fill named": [{"fill": dict.fromkeys(numbers, 0)}],
        "cast": [{"cast": dict.fromkeys(names, "text")}],
        "cast text": [{"cast": dict.fromkeys(numbers, "text")}, {"cast": dict.fromkeys(numbers, "integer")}],
        "unnest": [{"use": {"value": [{"id": 1, "record": dict.fromkeys(names, 1)}]}}, {"unnest": "record"}],
        "explode": [{"derive": {"items": "[id, c0]"}}, {"explode": "items"}],
        "filter": [{"filter": "id > 2"}],
        "filter all": [{"filter": [f"{name} >= 0" for name in numbers]}],
        "filter on_what": [{"filter": {"on_what": OTHER, "by": "id"}}],
        "sort": [{"sort": "id desc"}],
        "sort all": [{"sort": names}],
        "limit": [{"limit": 3}],
        "distinct": ["distinct"],
        "distinct key": [{"distinct": "kind"}],
        "distinct named": [{"distinct": names}],
        "join": [{"join": {"table": OTHER, "on": "id"}}],
        "join full": [{"join": {"table": OTHER, "on": "id", "how": "full"}}],
        "join all": [{"join": {"table": OTHER, "on": names}}],
        "join asof": [{"join": {"table": OTHER, "on": "kind", "asof": "id"}}],
        "union": [{"union": [OTHER]}],
        "sql": [{"sql": "select * from input where id > 2"}],
        "sql named": [{"sql": f"select {listed} from input"}],
        "sql distinct": [{"sql": "select distinct * from input"}],
        "sql join": [{"sql": "select * from input join other using (id)"}],
        "sql except": [{"sql": "select * from input except select * from other where id > 2"}],
        "sql in DuckDB": [{"sql": "select columns('c.*') from input"}],
        "match": [{"match": {"table": OTHER, "on": "kind", "within": {"c0": 1}}}],
        "compare": [{"compare": {"table": OTHER, "key": "id"}}],
        "aggregate": [{"aggregate": {"by": "kind", **{name: f"max({name})" for name in names}}}],
        "aggregate sums": [{"aggregate": {"by": "kind", **{name: f"sum({name})" for name in numbers}}}],
        "aggregate by all": [{"aggregate": {"by": names, "rows": "count(*)"}}],
        "pivot": [{"pivot": {"index": "id", "columns": "kind", "values": numbers}}],
        "unpivot": [{"unpivot": {"index": "id", "columns": numbers}}],
        "describe": ["describe"],
        "complete": [{"complete": {"column": "id", "by": "kind"}}],
        "bin": [{"bin": {"column": "id", "edges": [0, 5, 100]}}],
        "check": [{"check": {"not_null": names}}],
        "check rules": [{"check": [f"{name} >= 0" for name in numbers]}],
        "check unique": [{"check": {"unique": names}}],
        "show": ["show"],
        "plot": [{"plot": {"path": "chart.svg", "x": "id", "y": "c0"}}],
        "cache": [{"limit": 3, "cache": True}],
    }


def cases(width, databases):
    """Return, by name, the steps that prepare a case and those that are timed."""
    found = {name: ([], timed) for name, timed in steps(width).items()}
    files = {suffix: {"path": f"t.{suffix}"} for suffix in ("csv", "parquet", "json", "jsonl", "xlsx")}
    folders = {"folder": {"path": "t/"}, "delta": {"path": "t", "format": "delta"}}
    tables = {kind: {"database": url, "table": f"t_{uuid4().hex}"} for kind, url in databases.items()}
    for kind, target in (files | folders | tables).items():
        found[f"{kind} write"] = [], [{"write": target}]
        found[f"{kind} read"] = [{"write": target}], [{"read": target}]
        for name, mode in MODES.items():
            if kind not in files or name in FILE_MODES.get(kind, ()):
                found[f"{kind} {name}"] = ([{"write": target | mode}],) * 2
        if f"{kind} append" in found:  # each value is then tested
            floats = {"cast": {f"c{n}": "float" for n in range(0, width, 4)}}
            found[f"{kind} append other types"] = [{"write": target}], [floats, {"write": target | MODES["append"]}]
    for kind, target in tables.items():
        query = {"database": target["database"], "query": f"select * from {target['table']}"}
        copy = target | {"table": f"copy_{target['table']}"}
        replicate = {"from": target["database"], "to": "sqlite:///copy.db", "tables": target["table"]}
        found[f"{kind} query"] = [{"write": target}], [{"read": query}]
        found[f"{kind} in place"] = [{"write": target}], [{"read": query}, {"write": copy}]
        if kind != "duckdb":
            found[f"{kind} replicate"] = [{"write": target | MODES["upsert"]}], [{"replicate": replicate}]
    for suffix in ("csv", "parquet", "jsonl"):
        split = {"path": f"t/{{kind}}.{suffix}", "split_by": "kind"}
        found[f"{suffix} split"] = [], [{"write": split}]
        found[f"{suffix} read several"] = [{"write": split}], [{"read": f"t/*.{suffix}"}]
    for suffix in ("csv", "jsonl"):  # these steps ask how the file spells each column's values
        for name, step in {
            "distinct": "distinct",
            "describe": "describe",
            "cache": {"limit": 3, "cache": True},
        }.items():
            found[f"{suffix} {name}"] = [{"write": f"t.{suffix}"}], [{"read": f"t.{suffix}"}, step]
    found["arrow read"] = ["as_arrow"], [{"read": "t.arrow"}]
    found["xml read"] = ["as_xml"], [{"read": "t.xml"}]
    found["pandas function"] = [], ["in_pandas"]
    return found


def as_arrow(rows: pl.DataFrame):
    rows.write_ipc("t.arrow")


def as_xml(rows: pl.DataFrame):
    records = ("".join(f"<{name}>{value}</{name}>" for name, value in row.items()) for row in rows.to_dicts())
    with open("t.xml", "w") as file:
        file.write(f"<rows>{''.join(f'<row>{record}</row>' for record in records)}</rows>")


def in_pandas(rows):
    return rows.copy()


def run(pipeline, rows):
    """Return the CPU seconds that the steps take, from their YAML to their last row."""
    text = yaml.safe_dump({"pipeline": [{"other": [{"limit": ROWS}]}, {"main": pipeline}]}, sort_keys=False)
    gc.collect()
    gc.freeze()  # or a search for garbage, through every library, would fall into one case and not the next
    start = time.process_time()
    with PipelineContext(text) as pc, open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):
        for function in as_arrow, as_xml, in_pandas:
            pc.register(function)
        pc.execute(rows)
    return time.process_time() - start


def measure(name, width, databases):
    before, timed = cases(width, databases)[name]
    with TemporaryDirectory() as folder, chdir(folder):
        if before:
            run(before, table(width))
        return run(timed, table(width, version=1))


@contextmanager
def scratch_databases():
    urls, name = {"sqlite": "sqlite:///t.db", "duckdb": "duckdb:///t.duckdb"}, f"bench_{uuid4().hex}"
    with ExitStack() as stack:
        for kind, variable in SERVERS.items():
            if server := os.environ.get(variable):
                run_statements(server, [f"create database {name}"])
                stack.callback(run_statements, server, [f"drop database {name}"])
                urls[kind] = urlsplit(server)._replace(path=name).geturl()
        yield urls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help="names or globs, such as 'delta *'")
    parser.add_argument("--columns", type=int, default=1500, help="of the wider table")
    options = parser.parse_args()
    gc.set_threshold(200_000)  # as the command does
    with scratch_databases() as databases:
        for name in cases(4, databases):
            if any(fnmatch(name, pattern) for pattern in options.cases):
                width = min(options.columns, MOST_COLUMNS.get(name.split()[0], options.columns))
                measure(name, 4, databases)  # which imports what it needs
                narrow, wide = (measure(name, columns, databases) for columns in (width // 10, width))
                verdict = "met" if wide <= TARGET * narrow else "MISSED"
                figures = f"{wide:6.2f} s / {narrow:5.2f} s = {wide / narrow:4.1f}"
                print(f"{name:28} {width:6,} columns {figures}  {verdict}", flush=True)


if __name__ == "__main__":
    main()
