"""Write a pipeline.yaml, and its data, for a shape that must take time in step with its size: `KIND COUNT`."""

import json
import random
import sys
from datetime import date, timedelta
from itertools import pairwise
from pathlib import Path


def table(name, header, rows):
    with open(name, "w") as file:
        print(header, file=file)
        file.writelines(",".join(map(str, row)) + "\n" for row in rows)


def on_numbers(rows, *steps):
    table("in.csv", "id,k,v", ((n, n * 7919 % 1000, n * 104729 % rows) for n in range(rows)))
    return ["pipeline:", "  - read: in.csv", *(f"  - {step}" for step in steps), "  - write: out/rows.csv"]


def aliases(count):
    chain = ", ".join(f"(a{n} + a{n}) % 1000 + id as a{n + 1}" for n in range(count))
    return on_numbers(1000, f"sql: select k as a0, {chain} from input")


def case(count):
    branches = " ".join(f"when id * 3 + k = {n} then v + {n}" for n in range(count))
    return on_numbers(1000, f"derive: {{x: case {branches} else -1 end}}")


def windows(count):
    return on_numbers(
        count, "derive: {n: count(distinct k) over (order by id), top: 'arg_max(k, v) over (order by id)'}"
    )


def between(count):
    return on_numbers(count, "sql: select a.id, b.k from input a join input b on a.v between b.id and b.id + 1")


def exists(count):
    return on_numbers(count, "sql: select id from input a where exists (from input b where b.id > a.v + 10)")


def match(count):
    """A thousand payments a day. One in ten is made twice, and the ledger lacks one in twenty."""
    draw, bank, ledger = random.Random(0), [], []
    for n in range(count):
        if n % 10 != 1:
            day, cents, payee = date(2020, 1, 1) + timedelta(n // 1000), draw.randrange(500_000), draw.randrange(999)
        bank.append((n, day, cents / 100, f"SHOP {payee} LTD"))
        booked = day + timedelta(draw.randint(-3, 3)), (cents + draw.randint(-1, 1) + 50 * (n % 20 == 5)) / 100
        ledger.append((n, *booked, f"Shop {payee} Limited"))
    draw.shuffle(ledger)
    table("bank.csv", "id,day,amount,payee", bank)
    table("ledger.csv", "id,day,amount,payee", ledger)
    step = "match: {table: 'context:ledger', within: {amount: 0.01, day: 3 days}, similar: {payee: 0.85}}"
    return ["pipeline:", "  - ledger: [read: ledger.csv]", f"  - pairs: [read: bank.csv, {step}, write: out/rows.csv]"]


def pivot(count):
    table("in.csv", "row,label,v", ((n // count, f"c{n % count}", n) for n in range(400_000)))
    step = "pivot: {index: row, columns: label, values: v, aggregate: sum}"
    return ["pipeline:", "  - read: in.csv", f"  - {step}", "  - write: out/rows.csv"]


def with_mapping(count, *lines):
    table("in.csv", "id", ([n] for n in range(count)))
    return ["strategies: [steps.py]", "pipeline:", "  - names:", f"      - all_names: {{count: {count}}}", *lines]


def foreach(count):
    step = '      - name_of: {id: "${item}", names: "context:names"}'
    return with_mapping(count, "  - found:", step, f"        foreach: ${{range({count})}}", "      - count")


def per_record(count):
    job = ["  - named:", '      - add_name: {names: "context:names"}', "    per: record"]
    order = "names", "rows", "named", "end_with_success"
    flow = ["flow:", "  paths:", *(f"    - {{from: {one}, to: {other}}}" for one, other in pairwise(order))]
    return with_mapping(count, "  - rows:", "      - read: in.csv", *job, *flow)


def json_items(count):
    items = [{"id": n, "name": f"item {n}", "price": n / 4, "tags": ["a", "b"]} for n in range(count)]
    Path("in.json").write_text(json.dumps({"items": items}))
    return ["pipeline:", "  - read: in.json", "  - explode: items", "  - unnest: items", "  - write: out/rows.parquet"]


def unclosed_quote(count):
    Path("in.csv").write_text('a,b\n1,2\n3,"x\n' + "4,5\n" * count)
    return ["pipeline:", "  - rows:", "      - read: in.csv", "      - write: out/rows.csv", "    on_failure: continue"]


KINDS = aliases, case, windows, between, exists, match, pivot, foreach, per_record, json_items, unclosed_quote
kind = {kind.__name__: kind for kind in KINDS}[sys.argv[1]]
Path("pipeline.yaml").write_text("\n".join(kind(int(sys.argv[2]))) + "\n")
