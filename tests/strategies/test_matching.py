import random
from decimal import Decimal

import polars as pl
import pytest

from pipecfg.errors import DataError
from pipecfg.tables import pairing
from pipecfg.tables.pairing import Tolerance, pair_rows

WITHIN = [Tolerance("amount", Decimal("0.02")), Tolerance("day", Decimal(3))]


def paired(left, right):
    """Rows are (key, cents, day). The pairs count from 0."""
    frames = [
        pl.DataFrame(
            [(key, (548_740 + cents) / 100, day) for key, cents, day in rows], ["key", "amount", "day"], orient="row"
        )
        for rows in (left, right)
    ]
    return [
        (ours - 1, theirs - 1)
        for ours, theirs in pair_rows(*frames, ["key"], WITHIN, []).select("left", "right").rows()
    ]


def cost(one, other):
    """In sixths of a tolerance, or None if the rows are no pair."""
    cents, days = abs(one[1] - other[1]), abs(one[2] - other[2])
    return 3 * cents + 2 * days if one[0] == other[0] and cents <= 2 and days <= 3 else None


def best(left, right):
    """The most pairs, negated, and their least cost, by trying all."""
    if not left:
        return 0, 0
    found = [best(left[1:], right)]
    for at, other in enumerate(right):
        if (own := cost(left[0], other)) is not None:
            count, rest = best(left[1:], right[:at] + right[at + 1 :])
            found.append((count - 1, rest + own))
    return min(found)


def test_pairs_are_the_most_and_closest_and_ties_go_by_order(monkeypatch):
    monkeypatch.setattr(pairing, "_BATCH_ROWS", 20)
    draw = random.Random(1)
    groups = [
        [[(key, draw.randint(0, spread), draw.randint(0, 2 * spread)) for _ in range(draw.randint(1, 6))] for _ in "lr"]
        for key in range(400)
        for spread in [key % 5]
    ]
    left, right = ([row for group in groups for row in group[side]] for side in (0, 1))
    draw.shuffle(left)
    draw.shuffle(right)
    pairs = paired(left, right)
    assert len({ours for ours, _ in pairs}) == len({theirs for _, theirs in pairs}) == len(pairs)
    for key, group in enumerate(groups):
        own = {ours: theirs for ours, theirs in pairs if left[ours][0] == key}
        assert (-len(own), sum(cost(left[ours], right[theirs]) for ours, theirs in own.items())) == best(*group)
        for ours, theirs in own.items():
            now = cost(left[ours], right[theirs])
            assert all(at in own for at in range(ours) if cost(left[at], right[theirs]) == now)
            assert all(at in own.values() for at in range(theirs) if cost(left[ours], right[at]) == now)
            for later, earlier in own.items():
                traded = cost(left[ours], right[earlier]), cost(left[later], right[theirs])
                if later > ours and earlier < theirs and None not in traded:
                    assert sum(traded) > now + cost(left[later], right[earlier])


@pytest.mark.parametrize(("left", "right"), [(70, 50), (50, 70)])
def test_duplicates_pair_first_with_first(left, right):
    assert paired([(0, 0, 0)] * left, [(0, 1, 2)] * right) == [(at, at) for at in range(50)]


def test_too_many_candidates_fail_before_they_are_made():
    with pytest.raises(DataError, match=r"compare 2,500,000,000 pairs of rows: the limit is 10,000,000.*`on`"):
        paired(*[[(0, 0, 0)] * 50_000] * 2)


def test_too_large_a_group_fails(monkeypatch):
    monkeypatch.setattr(pairing, "MAX_GROUP", 10)
    with pytest.raises(DataError, match=r"12 rows compete.*`on`"):
        paired(*[[(0, cents, 0) for cents in range(6)]] * 2)


@pytest.mark.parametrize("criteria", ["on: amount", "within: {amount: 0}"])
@pytest.mark.parametrize("cells", ['"$1,200.50"\n($3.00)', "1200.50\n-3.00"])
def test_money_is_read_by_value(project, criteria, cells):
    project.write("bank.csv", f"amount\n{cells}\n")
    project.write("ledger.csv", "id,amount\n1,-3\n2,1200.5\n")
    rows = project.json(f"- l: [read: ledger.csv]\n- b: [read: bank.csv, match: {{table: 'context:l', {criteria}}}]")
    assert [(row["id"], row["match"]) for row in rows] == [(2, "both"), (1, "both")]


def test_a_nan_is_no_key():
    rows = pl.DataFrame({"key": [float("nan"), 1.0]})
    assert pair_rows(rows, rows, ["key"], [], []).rows() == [(2, 2)]


def test_a_type_that_shows_late_is_used(project, as_large):
    as_large()
    project.write("in.csv", "n,note\n" + "1,1\n" * 20 + "7.5,x\n")
    rows = project.json("- read: in.csv\n- match: {table: [{n: 8}], within: {n: 0.5}}\n- filter: match = 'both'")
    assert rows == [{"n": 7.5, "note": "x", "n_right": 8, "match": "both", "n_difference": -0.5}]


@pytest.mark.parametrize("option", ["", ", cache: true"])
def test_a_second_run_sees_the_other_table_change(project, option):
    config = f"- o: [read: o.csv]\n- m: [read: in.csv, {{match: {{table: 'context:o', within: {{n: 1}}}}{option}}}]"
    project.write("in.csv", "n\n1\n")
    for other, expected in (("2", ["both"]), ("3", ["left", "right"])):
        project.write("o.csv", f"n\n{other}\n")
        assert [row["match"] for row in project.json(config, "--cache")] == expected


def test_a_batch_is_not_matched(project):
    project.write("in.csv", "n\n1\n")
    [(line, message)] = project.faults("- {read: in.csv, incremental: n}\n- match: {table: [{n: 1}], on: n}")
    assert line == 3 and "after `incremental`, `match`" in message


def test_an_empty_list_fits(project):
    step = "match: {table: [], on: a, within: {b: 3 days}, similar: {c: 0.5}}"
    assert project.json(f"- use: {{value: []}}\n- {step}") == []


def test_lineage_names_the_compared_columns(project):
    project.write("in.csv", "id,n,memo\n1,2,x\n")
    project.write("o.csv", "n,note\n1,y\n")
    config = "- o: [read: o.csv]\n- m: [read: in.csv, match: {table: 'context:o', within: {n: 1}}]"
    assert "match  in.csv: n; o.csv: n" in project.command("lineage", config, "m.note").stdout
