import random
from collections import Counter
from datetime import date

import polars as pl
import pytest

from pipecfg import PipelineContext, StepError
from pipecfg.strategies.comparing import Comparison


def compare(project, new, old, key="id", **options):
    def older():
        return pl.DataFrame(old)

    config = f'- old: [older]\n- new: [compare: {{table: "context:old", key: {key}}}]'
    with project.context(config, older, **options) as pc:
        return pc.execute(pl.DataFrame(new)).raw["new"].to("polars").rows()


def test_each_changed_cell_and_each_other_row(project, engine):
    new = {"id": [3, 1, None, 2], "n": [1.5, 5.0, 1, 0.1 + 0.2], "Day": [None, date(2024, 1, 2), None, None]}
    old = {"day": [None, None, None, None], "id": [1, 2, None, 4], "n": [6.0, 0.3, 1, 1]}
    assert compare(project, new, old, engine=engine) == [
        (3, "added", None, None, None),
        (1, "changed", "n", "6.0", "5.0"),
        (1, "changed", "Day", None, "2024-01-02"),
        (4, "removed", None, None, None),
    ]


@pytest.mark.parametrize(
    ("new", "old", "differ"),
    [
        (2.0, 2, False),
        (float("nan"), float("nan"), False),
        (1.00000001, 1.0, True),
        (1e15 + 1000, 1e15, False),
        (10**15 + 1, 10**15, True),
        (float("inf"), 1.0, True),
        (2**53 + 1, 2.0**53, True),
        ("5", 5, False),
        ("", None, True),
        ([1, 2], [1, 3], True),
        ({"a": 1}, "x", True),
        (b"a", b"a", False),
    ],
)
def test_what_differs(new, old, differ):
    tables = [pl.DataFrame({"^id$": [1], "*": [value]}) for value in (new, old)]
    assert Comparison(*tables, ["^id$"]).to_frame().height == len(Comparison(*tables, None).added) == differ


def test_whole_rows_are_counted_with_their_repeats():
    rng = random.Random(1)
    for _ in range(30):
        sides = [
            [(rng.choice(["a", None]), rng.choice([1.23456785, 2.5])) for _ in range(rng.randrange(9))] for _ in "ab"
        ]
        noisy = ([(text, value * (1 + rng.uniform(-1e-14, 1e-14))) for text, value in rows] for rows in sides)
        found = Comparison(
            *(pl.DataFrame(rows, {"k": pl.String, "x": pl.Float64}, orient="row") for rows in noisy), None
        )
        new, old = map(Counter, sides)
        assert (len(found.added), len(found.removed)) == ((new - old).total(), (old - new).total())


def test_a_table_without_rows_and_a_column_of_one_table(project, caplog):
    assert compare(project, {"id": [1]}, {}) == [(1, "added", None, None, None)]
    assert compare(project, {"id": [1], "extra": [1]}, {"id": [1.0]}) == []
    assert "only the new table has 'extra'" in caplog.text


def test_a_repeated_key_is_an_error(project):
    with pytest.raises(StepError, match=r"'id' is repeated in the old table \(id = 1\)"):
        compare(project, {"id": [1]}, {"id": [1, 1]})


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("- compare: {table: [{id: 1}], key: idd}", "unknown column 'idd'"),
        ("- compare: {table: [{id: a}], key: id}", "cast one of them to compare"),
        ("- compare: {table: [{status: a}], key: status}", "rename the key"),
        ("- compare: {table: [{id: 1}], key: id}\n- select: olld", "unknown column 'olld'"),
        ("  incremental: id\n- compare: {table: [{id: 1}], key: id}", "after `incremental`, `compare`"),
    ],
)
def test_faults(project, steps, message):
    project.write("in.csv", "id,status\n1,a\n")
    [(_, found)] = project.faults(f"- read: in.csv\n{steps}")
    assert message in found


def test_tiny_floats_are_equal_only_to_nine_digits():
    old, new = ([{"id": id, "p": p} for id, p in enumerate(ps)] for ps in ((1e-13, 0.0), (5e-13, 0.1 + 0.2 - 0.3)))
    steps = [{"use": {"value": new}}, {"compare": {"table": old, "key": "id"}}]
    assert list(PipelineContext({"pipeline": steps}).execute()["main"]["id"]) == [0]
