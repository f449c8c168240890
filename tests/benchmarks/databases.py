"""Time reading PostgreSQL and MariaDB beside ConnectorX, and writing PostgreSQL beside ADBC, on TPC-H's orders.

`make bench-setup` comes first, then `source .ci/postgres` and `source .ci/mariadb`.
"""

import argparse
import os
import shutil
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit
from uuid import uuid4

import psycopg
import pymysql
from in_place import run_statements
from replicate import TABLES
from report import print_table, rows
from run import BENCH, Contestant, compare_answers, furnish, take_turn

SCRATCH = BENCH / "scratch/databases"
# For each workload: the peer, its command, and the multiples of its time that pipecfg must and should stay within.
WORKLOADS = {
    "from_postgres": ("connectorx", "with_connectorx.py POSTGRES 'select * from orders where orderkey > 0'", 1.2, 1),
    "from_mariadb": ("connectorx", "with_connectorx.py MYSQL 'select * from orders'", 2, 1.2),
    "into_postgres": ("adbc", "with_adbc.py", 1.2, 1),
}
IS_EQUAL = """select count(*) = (select count(*) from by_{0}) and not exists (table by_{0} except all table orders)
    from orders"""


@contextmanager
def new_database(server):
    name = f"bench_{uuid4().hex}"
    run_statements(server, [f"create database {name}"])
    try:
        yield f"{server.rpartition('/')[0]}/{name}"
    finally:
        run_statements(server, [f"drop database {name}"])


def fill_postgres(url, orders):
    with psycopg.connect(url, autocommit=True) as database, open(orders, "rb") as file:
        database.execute(f"create table orders ({TABLES['orders']})")
        with database.cursor().copy("copy orders from stdin (format csv, header)") as copy:
            shutil.copyfileobj(file, copy)
        database.execute("vacuum analyze")


def fill_mariadb(url, orders):
    parts = urlsplit(url)
    login = {"user": parts.username, "password": parts.password or "", "database": parts.path[1:]}
    with closing(pymysql.connect(host=parts.hostname, port=parts.port, local_infile=True, **login)) as database:
        database.query(f"create table orders ({TABLES['orders']}, primary key (orderkey))")
        layout = """fields terminated by ',' optionally enclosed by '"' ignore 1 lines"""
        database.cursor().execute(f"load data local infile %s into table orders {layout}", [str(orders)])
        database.commit()


def race(workload, urls, rounds):
    """Return the rows of the table of figures. The first round warms up."""
    peer, command, must, aim = WORKLOADS[workload]
    shared = {"folder": "databases", "data": SCRATCH / "from_postgres/pipecfg/out", "env": urls}
    racers = [
        Contestant("pipecfg", SCRATCH / workload / "pipecfg", run=f"pipecfg run {workload}.yaml", **shared),
        Contestant(peer, SCRATCH / workload / peer, run=f"python {command}", **shared),
    ]
    racers[1].must, racers[1].aim, runs = {"time": must}, {"time": aim}, {}
    for racer in racers:
        furnish(racer)
    for _ in range(1 + rounds):
        for racer in racers:
            run_statements(urls["POSTGRES"], [f"drop table if exists by_{racer.name}", "checkpoint"])
            runs.setdefault(racer.name, []).append(take_turn(racer))
    if workload.startswith("from"):
        compare_answers(racers)
    else:
        for racer in racers:
            assert run_statements(urls["POSTGRES"], [IS_EQUAL.format(racer.name)])[0][0], (
                f"{racer.name}'s table differs"
            )
    return rows(workload, "pipecfg", racers, {name: each[1:] for name, each in runs.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="sf1", choices=["sf1", "sf0.1", "sf0.01"], help="sf1 has 1.5 million orders")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each contestant, after one warm-up")
    options = parser.parse_args()
    with ExitStack() as databases:
        urls = {
            kind: databases.enter_context(new_database(os.environ[f"PIPECFG_TEST_{kind}"]))
            for kind in ("POSTGRES", "MYSQL")
        }
        fill_postgres(urls["POSTGRES"], BENCH / options.data / "orders.csv")
        fill_mariadb(urls["MYSQL"], BENCH / options.data / "orders.csv")
        print_table([row for workload in WORKLOADS for row in race(workload, urls, options.rounds)])


if __name__ == "__main__":
    main()
