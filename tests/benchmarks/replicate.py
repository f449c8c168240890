"""Time `replicate` beside dlt on TPC-H's orders and lineitem in PostgreSQL: the first copy, then a day with 1% changed.

`make bench-setup` comes first, and `source .ci/postgres`.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import psycopg
from run import BENCH, Contestant, furnish, measure

COMMANDS = {"pipecfg": "pipecfg run replicate.yaml", "dlt": "python with_dlt.py"}
TABLES = {
    "orders": "orderkey bigint, custkey bigint, status char(1), totalprice numeric(15,2), orderdate date, "
    "priority varchar(15), clerk varchar(15), shippriority integer, comment varchar(79)",
    "lineitem": "orderkey bigint, partkey bigint, suppkey bigint, linenumber integer, quantity numeric(15,2), "
    "price numeric(15,2), discount numeric(15,2), tax numeric(15,2), returnflag char(1), status char(1), "
    "shipdate date, commitdate date, receiptdate date, instruct varchar(25), shipmode varchar(10), comment varchar(44)",
}
KEYS = {"orders": "orderkey", "lineitem": "orderkey, linenumber"}
CURSOR = "timestamptz '2024-01-01' + orderkey * interval '1 second'"


def fill(database, scale):
    for table, columns in TABLES.items():
        database.execute(f"create temporary table made ({columns})")
        command = [Path(sys.executable).with_name("tpchgen-cli"), "csv", "-s", scale, "--tables", table, "--stdout"]
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE) as generator,
            database.cursor().copy("copy made from stdin (format csv, header)") as copy,
        ):
            while block := generator.stdout.read(1 << 20):
                copy.write(block)
        database.execute(f"create table {table} as select *, {CURSOR} as updated_at from made; drop table made")
        database.execute(f"alter table {table} add primary key ({KEYS[table]}); create index on {table} (updated_at)")


def change(database):
    """Of each thousand orders, edit five, add four and delete one, with their lines."""
    for table, columns in TABLES.items():
        others = ", ".join(column.split()[0] for column in columns.split(", ")[1:])
        lot, later = "abs(hashint8(orderkey) % 1000)", "updated_at + interval '1 year'"
        database.execute(f"delete from {table} where {lot} = 0")
        database.execute(f"update {table} set status = 'X', updated_at = {later} where {lot} between 1 and 5")
        new = f"select orderkey + 1e10::bigint, {others}, {later} from {table} where {lot} between 6 and 9"
        database.execute(f"insert into {table} {new}")


def totals(connection, schema):
    query = "select count(*), sum(orderkey), count(*) filter (where status = 'X') from {}.{}"
    return [tuple(map(int, connection.execute(query.format(schema, table)).fetchone())) for table in TABLES]


def race(source, target, options):
    environment = {"SOURCE": source, "TARGET": target, "BACKEND": options.backend}
    environment |= {"RUNTIME__DLTHUB_TELEMETRY": "false", "DLT_DATA_DIR": "state"}
    racers = [
        Contestant(name, BENCH / "scratch/replicate" / name, "replicate", COMMANDS[name], env=environment)
        for name in options.only
    ]
    for each in racers:
        furnish(each)
    with psycopg.connect(source, autocommit=True) as database:
        for day, prepare in (("first copy", lambda database: fill(database, options.scale)), ("1% changed", change)):
            prepare(database)
            database.execute("vacuum analyze")
            for each in racers:
                seconds, cpu, memory = measure(each, each.run)
                print(f"{day:12} {each.name:8} {seconds:6.2f} s {cpu:6.2f} s of CPU {memory:6.0f} MB", flush=True)
        if "pipecfg" in options.only:
            import duckdb  # only now, since a child's peak memory starts at its parent's

            file = BENCH / "scratch/replicate/pipecfg/warehouse.duckdb"
            with duckdb.connect(file) if options.into == "duckdb" else psycopg.connect(target) as copy:
                assert totals(copy, "by_pipecfg") == totals(database, "public"), "the copy differs from the source"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", default="1", help="TPC-H's scale factor")
    parser.add_argument("--into", choices=["duckdb", "postgres"], default="duckdb")
    parser.add_argument("--backend", choices=["pyarrow", "connectorx"], default="connectorx", help="dlt's")
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    options = parser.parse_args()
    server, name = os.environ["PIPECFG_TEST_POSTGRES"], f"bench_{uuid4().hex}"
    source = f"{server.rpartition('/')[0]}/{name}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"create database {name}")
        try:
            race(source, "duckdb:///warehouse.duckdb" if options.into == "duckdb" else source, options)
        finally:
            connection.execute(f"drop database {name} with (force)")


if __name__ == "__main__":
    main()
