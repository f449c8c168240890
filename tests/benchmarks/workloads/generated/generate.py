"""Write a pipeline.yaml of a given size: `python generate.py KIND COUNT`."""

import sys
from pathlib import Path


def steps(count):
    return ["strategies: [steps.py]", "pipeline:", *["  - add_one"] * count]


def pypyr(count):
    return ["steps:", *["  - pypyr_add_one"] * count, "on_success:", "  - pypyr_print"]


def table_steps(count):
    pair = ["  - derive: {l_quantity: l_quantity + 1}", "  - filter: l_quantity > 0"]
    return ["pipeline:", "  - read: data/lineitem.csv", *pair * (count // 2)]


def jobs(count):
    lines = ["pipeline:", "  - job0:", "      - read: data/lineitem.csv"]
    for n in range(1, count):
        lines += [f"  - job{n}:", f"      - use: context:job{n - 1}", "      - derive: {l_quantity: l_quantity + 1}"]
    return lines


def project(count):
    """Five jobs to a file, in reverse order. Each reads a file or another's result, and writes a file."""
    Path("jobs").mkdir(exist_ok=True)
    for first in range(0, count, 5):
        lines = ["pipeline:"]
        for n in range(first, first + 5):
            start = f"use: context:job{n - 1}" if n % 10 else "read: data/lineitem.csv"
            lines += [f"  - job{n}:", f"      - {start}", "      - derive: {l_quantity: l_quantity + 1}"]
            lines += ["      - filter: l_quantity > 0", f"      - write: out/{n}.parquet"]
        Path(f"jobs/{count - first:04}.yaml").write_text("\n".join(lines) + "\n")
    return ["include: jobs/*.yaml"]


def columns(count):
    with open("wide.csv", "w") as file:
        print(*(f"c{n}" for n in range(count)), sep=",", file=file)
        for row in range(1000):
            print(*range(row, row + count), sep=",", file=file)
    derived = [f"      d{n}: c{n} * 2" for n in range(count)]
    return ["pipeline:", "  - read: wide.csv", "  - derive:", *derived, "  - write: out/wide.parquet"]


kind = {kind.__name__: kind for kind in (steps, pypyr, table_steps, jobs, project, columns)}[sys.argv[1]]
Path("pipeline.yaml").write_text("\n".join(kind(int(sys.argv[2]))) + "\n")
