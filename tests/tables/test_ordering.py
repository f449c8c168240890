"""Joins beneath an aggregate run in any order, and the groups must still come in order of first appearance."""

import random

import polars as pl
import pytest

from pipecfg import PipelineContext


@pytest.mark.parametrize("joins", [1, 2, 3, 5])
@pytest.mark.parametrize("how", ["inner", "left", "semi", "full"])
def test_groups_come_as_if_the_joined_rows_had_been_in_order(joins, how):
    chance = random.Random(joins)

    def table(name, rows, keys):
        columns = {"k": [chance.randrange(keys) for _ in range(rows)], name: [chance.randrange(9) for _ in range(rows)]}
        return pl.concat(pl.DataFrame(columns).iter_slices(500), rechunk=False)

    steps = [{"use": table("g0", 300, 5_000)}]
    steps += [
        {"join": {"table": table(f"g{n + 1}", 8_000, 4_000), "on": "k", "how": how, "expect": "many-to-many"}}
        for n in range(joins)
    ]
    keys = ["g0"] if how == "semi" else ["g0", f"g{joins}"]
    jobs = [{"rows": steps}, {"groups": [*steps, {"filter": "k > 9"}, {"aggregate": {"by": keys, "n": "count(*)"}}]}]
    store = PipelineContext({"pipeline": jobs}).execute().raw
    expected = store["rows"].to("polars").filter(pl.col("k") > 9).group_by(keys, maintain_order=True).len()
    assert store["groups"].to("polars").rows() == expected.rows()


def test_a_sort_by_some_of_the_keys_keeps_the_order_of_ties(project):
    rows = [{"a": n % 2, "b": -n} for n in range(500)]
    result = project.result("- aggregate: {by: [a, b]}\n- sort: a", input=rows)
    assert result.to_dict("records") == sorted(rows, key=lambda row: row["a"])


def test_a_memory_budget_is_checked_and_changes_no_result(project):
    config = "execution: {memory: %s}\npipeline:\n- use: {value: [{n: 2}, {n: 1}]}\n- sort: n"
    assert project.json(config % "200MB") == [{"n": 1}, {"n": 2}]
    assert project.faults(config % "lots") == [(1, "'lots' is not a size such as 500MB or 2GB")]
