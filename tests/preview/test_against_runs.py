"""What `diff` counts is what a run then does, in every mode and kind of target, and it changes nothing itself."""

import json
import random
from collections import Counter

import pytest

from tests.preview.conftest import snapshot
from tests.write.targets import *  # noqa: F403 - with the fixtures of the databases
from tests.write.targets import KINDS, Target

MODES = {
    "replace": {"mode": "replace"},
    "append": {"mode": "append"},
    "where": {"mode": "replace", "where": "k = 'a'"},
    "partitions": {"mode": "replace_partitions", "partition_by": "k"},
    "upsert": {"mode": "upsert", "key": "id"},
    "delete_when": {"mode": "upsert", "key": "id", "delete_when": "n = 0"},
    "delete_missing": {"mode": "upsert", "key": "id", "delete_missing": True},
    "keep": {"mode": "upsert", "key": "id", "missing_columns": "keep", "new_columns": "add"},
    "history": {"mode": "history", "key": "id", "at": "day", "delete_missing": True},
}
QUICK = {("csv", "upsert"), ("postgres", "keep")}


def suits(kind, mode):
    place = KINDS[kind][0]
    return {"append": kind != "parquet", "partitions": "partition_by" in place or "database" in place}.get(mode, True)


def batch(rng, mode, day):
    rows = [
        {
            "id": id,
            "k": rng.choice("ab"),
            "n": rng.randrange(3),
            "price": rng.choice([0.1 + 0.2, 2.5]),
            "name": rng.choice(["x", None]),
        }
        for id in rng.sample(range(8), rng.randint(4, 7))
    ]
    rows[0] |= {"name": "y", "n": 1}
    if mode == "keep" and day > 1:
        rows = [{name: value for name, value in row.items() if name != "name"} for row in rows]
    return [row | ({"k": "a"} if mode == "where" else {"day": day} if mode == "history" else {}) for row in rows]


def expected(old, new, key):
    """The rows added, removed and changed."""
    if not key:
        old, new = (Counter(json.dumps(row, sort_keys=True) for row in rows) for rows in (old, new))
        return (new - old).total(), (old - new).total(), 0
    old, new = ({tuple(row[name] for name in key): row for row in rows} for rows in (old, new))
    return len(new.keys() - old), len(old.keys() - new), sum(old[key] != new[key] for key in old.keys() & new)


def total(found):
    return tuple(sum(getattr(target, name) for target in found) for name in ("added", "removed", "changed"))


@pytest.mark.parametrize(
    ("kind", "mode", "where"),
    [
        *(
            pytest.param(kind, mode, "disk", marks=[] if (kind, mode) in QUICK else [pytest.mark.slow])
            for kind in KINDS
            for mode in MODES
            if suits(kind, mode)
        ),
        *(pytest.param(kind, "upsert", "s3", marks=pytest.mark.slow) for kind in ("csv", "partitions", "delta")),
    ],
)
def test_the_counts_are_those_of_the_run(project, request, kind, mode, where):
    target, rng, old = Target(project, request, kind, where), random.Random(f"{kind} {mode}"), []
    key = ("id", "valid_from") if mode == "history" else ("id",) * ("key" in MODES[mode])
    place = {name: target.place[name] for name in ("path", "database", "table") if name in target.place}
    steps = [{"write": target.place | MODES[mode]}, {"read": place}, {"write": "copy.jsonl"}]
    for day in (1, 2, 3):
        rows, pc = batch(rng, mode, day), project.context(json.dumps({"pipeline": steps}))
        files = snapshot(project.folder)
        found = [change for change in pc.diff(rows) if change.target != "copy.jsonl"]
        read_back = pc.trace(rows).steps[1].rows
        assert snapshot(project.folder) == files
        assert day == 1 or target.rows("id") == old
        target.write(rows, **MODES[mode])
        new = target.rows("id")
        assert total(found) == expected(old, new, key)
        assert read_back == len(new)
        old = new


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        pytest.param(kind, mode, marks=[] if (kind, mode) == ("csv", "append") else [pytest.mark.slow])
        for kind, mode in [*((kind, "append") for kind in KINDS if kind != "parquet"), ("csv", "replace")]
    ],
)
def test_a_load_shows_what_is_new_and_moves_no_mark(project, request, kind, mode):
    target, had = Target(project, request, kind), 0
    steps = [{"read": "in.csv", "incremental": "id"}, {"write": target.place | {"mode": mode}}]
    for count in (3, 3, 5):
        project.write("in.csv", "id,k\n" + "".join(f"{id},a\n" for id in range(count)))
        pc, files = project.context(json.dumps({"pipeline": steps})), snapshot(project.folder)
        for _ in range(2):
            assert total(pc.diff()) == (count - had, had * (mode == "replace" and count > had), 0)
        assert pc.trace().steps[0].rows == count - had
        assert snapshot(project.folder) == files
        pc.execute()
        assert [row["id"] for row in target.rows("id")][-1:] == [count - 1]
        assert mode == "replace" or len(target.rows("id")) == count
        had = count
