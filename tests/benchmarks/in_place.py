"""Time a query that is written to its own database beside the bare statements, as whole processes.

The target is replaced in each round. `source .ci/postgres` and `source .ci/mariadb` add those servers.
"""

import argparse
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from importlib import import_module
from pathlib import Path
from urllib.parse import urlsplit
from uuid import uuid4

QUERIES = {
    "join": "select o.id, c.name, o.amount, o.ordered, o.note from orders as o "
    "join customers as c on c.id = o.customer",
    "sums": "select c.name, o.ordered, count(*) as orders, sum(o.amount) as amount from orders as o "
    "join customers as c on c.id = o.customer % 1000 group by c.name, o.ordered",
}
NUMBERS = {  # each has the column `n`
    "sqlite": "(with recursive up(n) as (select 1 union all select n + 1 from up limit {0}) select n from up) as up",
    "duckdb": "generate_series(1, {0}) as up(n)",
    "postgresql": "generate_series(1, {0}) as up(n)",
    "mysql": "(select seq as n from seq_1_to_{0}) as up",
}
DAYS = {"sqlite": "date('2024-01-01', n % 365 || ' days')", "mysql": "date '2024-01-01' + interval n % 365 day"}


def run_statements(url, statements):
    """Run them in one transaction, by the driver alone, and return the last one's rows."""
    kind, _, place = url.partition("://")
    if kind == "sqlite":
        connection = sqlite3.connect(place[1:])
    elif kind == "duckdb":
        connection = import_module("duckdb").connect(place[1:])
        statements = ["begin", *statements]
    elif kind == "postgresql":
        connection = import_module("psycopg").connect(url, autocommit="database" in statements[0])
    else:
        parts = urlsplit(url)
        login = {"user": parts.username, "password": parts.password or "", "database": parts.path[1:]}
        connection = import_module("pymysql").connect(host=parts.hostname, port=parts.port, **login)
    with closing(connection):
        cursor = connection if kind == "duckdb" else connection.cursor()
        for statement in statements:
            cursor.execute(statement)
        rows = cursor.fetchall() if cursor.description else None
        connection.commit()
    return rows


def text(start, kind):
    return f"concat('{start}', n)" if kind == "mysql" else f"'{start}' || n"


def fill(url, kind, rows):
    day = DAYS.get(kind, "date '2024-01-01' + cast(n % 365 as integer)")
    run_statements(
        url,
        [
            "create table customers (id bigint primary key, name text)",
            f"insert into customers select n - 1, {text('Customer ', kind)} from {NUMBERS[kind].format(50_000)}",
            "create table orders (id bigint, customer bigint, amount double precision, ordered date, note text)",
            f"insert into orders select n, n % 50000, n % 9973 / 4.0, {day}, {text('Note ', kind)} "
            f"from {NUMBERS[kind].format(rows)}",
            *["analyze"] * (kind == "postgresql"),
        ],
    )


def seconds(*command):
    start = time.perf_counter()
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    return time.perf_counter() - start


def race(url, kind, folder, rounds):
    for name, query in QUERIES.items():

        def by_pipecfg(query, table):
            steps = [{"read": {"database": url, "query": query}}]
            steps += [{"write": {"database": url, "table": table, "mode": "replace"}}]
            (config := folder / "model.yaml").write_text(json.dumps({"pipeline": steps}))
            return seconds("-m", "pipecfg", "run", config)

        def bare(query, table):
            return seconds(__file__, "--bare", url, f"delete from {table}", f"insert into {table} {query}")

        for table in (f"{name}_ours", f"{name}_bare"):
            by_pipecfg(query, table)
        times = [(by_pipecfg(query, f"{name}_ours"), bare(query, f"{name}_bare")) for _ in range(rounds)]
        ours, theirs = map(min, zip(*times, strict=True))
        start_up = min(by_pipecfg("select id from customers where id = 1", "one_row") for _ in range(rounds))
        print(
            f"{kind:10} {name:5} {ours:6.2f} s, bare {theirs:6.2f} s: {ours / theirs:4.2f} times; "
            f"a query of one row takes {start_up:4.2f} s",
            flush=True,
        )
        totals = (f"select count(*), sum(amount) from {name}_{route}" for route in ("ours", "bare"))
        assert len({tuple(run_statements(url, [total])[0]) for total in totals}) == 1, "the tables differ"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=5_000_000, help="DuckDB gets ten times as many")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=NUMBERS, default=list(NUMBERS))
    options = parser.parse_args()
    servers = {"postgresql": "PIPECFG_TEST_POSTGRES", "mysql": "PIPECFG_TEST_MYSQL"}
    for kind in options.only:
        name, server = f"bench_{uuid4().hex}", os.environ.get(servers.get(kind, ""))
        if kind in servers and not server:
            continue
        with tempfile.TemporaryDirectory() as folder:
            url = f"{server.rpartition('/')[0]}/{name}" if server else f"{kind}:///{folder}/shop.db"
            if server:
                run_statements(server, [f"create database {name}"])
            try:
                fill(url, kind, options.rows * (10 if kind == "duckdb" else 1))
                race(url, kind, Path(folder), options.rounds)
            finally:
                if server:
                    run_statements(server, [f"drop database {name}"])


if __name__ == "__main__":
    run_statements(sys.argv[2], sys.argv[3:]) if sys.argv[1:2] == ["--bare"] else main()
