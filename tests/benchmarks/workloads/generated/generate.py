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


def columns(count):
    with open("wide.csv", "w") as file:
        print(*(f"c{n}" for n in range(count)), sep=",", file=file)
        for row in range(1000):
            print(*range(row, row + count), sep=",", file=file)
    derived = [f"      d{n}: c{n} * 2" for n in range(count)]
    return ["pipeline:", "  - read: wide.csv", "  - derive:", *derived, "  - write: out/wide.parquet"]


kind = {kind.__name__: kind for kind in (steps, pypyr, table_steps, jobs, columns)}[sys.argv[1]]
Path("pipeline.yaml").write_text("\n".join(kind(int(sys.argv[2]))) + "\n")
