"""Time TPC-H's 22 queries from Parquet, by the `sql` step and by DuckDB. `make bench-setup` comes first."""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from statistics import mean

from report import summary
from run import BENCH, HERE, Contestant, compare_answers, furnish, take_turn

TABLES = ["customer", "lineitem", "nation", "orders", "part", "partsupp", "region", "supplier"]


def make_data(scale):
    folder = BENCH / f"tpch{scale}"
    if not folder.exists():
        partial = BENCH / "tpch.partial"
        generator = Path(sys.executable).with_name("tpchgen-cli")
        subprocess.run([generator, "parquet", "-s", scale, "--output-dir", partial], check=True)
        partial.rename(folder)
    return folder.name


def race(query, data, rounds):
    tables = [table for table in TABLES if re.search(rf"\b{table}\b", query)]
    jobs = [{table: [{"read": f"data/{table}.parquet"}]} for table in tables]
    pipeline = {"pipeline": [*jobs, {"answer": [{"sql": query}, {"write": "out/answer.parquet"}]}]}
    commands = {"pipecfg": "pipecfg run pipeline.yaml", "duckdb": f"python with_duckdb.py query.sql {' '.join(tables)}"}
    racers = [Contestant(name, BENCH / "scratch/tpch" / name, "tpch", run, data) for name, run in commands.items()]
    for racer in racers:
        furnish(racer)
        (racer.home / "pipeline.yaml").write_text(json.dumps(pipeline))
        (racer.home / "query.sql").write_text(query)
    runs = [[take_turn(racer) for racer in racers] for _ in range(rounds)]
    compare_answers(racers)
    return [summary(own) for own in zip(*runs, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, default=range(1, 23))
    parser.add_argument("--scale", default="5")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    data, queries = make_data(options.scale), (HERE / "workloads/tpch/queries.sql").read_text().splitlines()
    ratios = []
    for number in options.numbers:
        ours, theirs = race(queries[number], data, options.rounds)
        ratios.append(ours.time / theirs.time)
        print(f"Q{number:<3}{ours.time:6.2f} s, DuckDB {theirs.time:5.2f} s: {ratios[-1]:.2f}", flush=True)
    print(f"mean {mean(ratios):.2f} (must 1.3, aim 1.0); worst {max(ratios):.2f} (must 2.0, aim 1.3)")


if __name__ == "__main__":
    main()
