"""A value that cannot be computed is an error only where it is needed, on both engines."""

import random

import polars as pl
import pytest

from pipecfg import StepError
from pipecfg.engines.evaluation import as_needed

ROWS = pl.DataFrame({"id": [1, 2, 3], "k": ["a", "b", "a"], "s": ["1", "2", "x"], "big": [1, 2, 2**63 - 1]})
KEYS = "- keys: [use: {value: [{id: 1, w: 10}, {id: 2, w: 20}, {id: 9, w: 90}]}]"
# Each is bad in the last row, and equals `id` in the others. Spark computes the second itself.
BAD = {"cast": "s::integer", "overflow": "big + 1 - 1", "duckdb": "factorial(big)::integer"}

PASSING = {
    "filter: id < 3": [1, 2],
    "filter: n > 1 and s <> 'x'": [2],
    "limit: 2": [1, 2],
    "sort: k desc, limit: 2": [2, 1],
    "distinct: k": [1, 2],
    "derive: {n: n * 2}, rename: {id: key}, filter: key < 3": [2, 4],
    "derive: {n: n + id}, derive: {n: n + id}, derive: {id: -id}, derive: {n: n + id}, limit: 2": [2, 4],
    "derive: {r: row_number() over ()}, filter: r < 3": [1, 2],
    "join: {table: 'context:keys', on: id, how: inner}": [1, 2],
    "join: {table: 'context:keys', on: id, how: semi}": [1, 2],
    "derive: {id: 12 - id}, join: {table: 'context:keys', on: id, how: anti}": [1, 2],
    "derive: {n: 'coalesce(n, 0)'}, join: {table: 'context:keys', on: id, how: right}": [1, 2, None],
    "sql: select n from keys left join input using (id)": [1, 2, None],
    "sql: select a.n + b.n as n from input a join input b on a.id = b.id + 1 where a.id < 3": [3],
    "union: ['context:keys'], filter: id <> 3": [1, 2, None, None, None],
    "derive: {l: '[1, 2]'}, explode: l, limit: 3": [1, 1, 2],
    "filter: id < 3, aggregate: {n: sum(n)}": [3],
    "aggregate: {n: count(*)}": [3],
    "aggregate: {by: k, total: sum(n), n: count(*)}, drop: total": [2, 1],
    "derive: {n: id}": [1, 2, 3],
    "sql: select n from (select * from input limit 2) where n > 1": [2],
}
FAILING = [
    "filter: id > 1",
    "filter: n > 0, filter: id < 3",
    "filter: n > 0, limit: 1",
    "filter: n > 0, limit: 0",
    "filter: n > 0, join: {table: 'context:keys', on: id, how: inner}",
    "sort: n, filter: id < 3",
    "sort: n, aggregate: {n: count(*)}",
    "distinct: n, limit: 1",
    "aggregate: {by: k, n: sum(n)}, filter: k = 'b'",
    "derive: {n: sum(n) over (partition by k)}, filter: k = 'b'",
    "derive: {n: case when id < 3 then n end}",
    "join: {table: 'context:keys', on: {n: id}, how: inner}, filter: id < 3",
    "join: {table: 'context:keys', on: id, how: left}",
    "union: ['context:keys'], filter: id > 2",
]


def outcome(project, steps, engine, rows=ROWS):
    """The column `n`, or the line of the step that failed. The `derive` that the steps start with is on line 5."""
    rows.write_parquet(project.folder / "in.parquet")
    first, rest = steps
    config = f"""{KEYS}
- result:
    [read: in.parquet,
     {first},
     {rest}, select: n]"""
    try:
        return [row["n"] for row in pl.from_pandas(project.result(config, engine=engine)).to_dicts()]
    except StepError as error:
        return error.line


def cases(steps):
    slow = [pytest.mark.spark, pytest.mark.slow]
    kinds = [
        ("polars", "cast", []),
        ("polars", "duckdb", pytest.mark.slow),
        ("spark", "overflow", slow),
    ]
    return [pytest.param(name, kind, each, marks=marks) for name, kind, marks in kinds for each in steps]


@pytest.mark.parametrize(("name", "kind", "steps"), cases(PASSING))
def test_a_bad_value_that_nothing_needs_is_no_error(name, kind, steps, project):
    assert outcome(project, (f"derive: {{n: '{BAD[kind]}'}}", steps), name) == PASSING[steps]


@pytest.mark.parametrize(("name", "kind", "steps"), cases(FAILING))
def test_a_bad_value_that_a_step_needs_fails_its_own_step(name, kind, steps, project):
    assert outcome(project, (f"derive: {{n: '{BAD[kind]}'}}", steps), name) == 5


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (("derive: {n: id}", "join: {table: 'context:keys', on: id, how: inner}, filter: big + 1 > 2"), [2]),
        (("derive: {n: id}", "filter: id < 3, filter: 'factorial(big) > 1'"), [2]),
        (("aggregate: {by: k, n: sum(big)}", "filter: k = 'a'"), 5),
        (("derive: {n: 'nullif(id, 3)'}", "derive: {n: n + big * 2}"), 6),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_step_computes_for_just_the_rows_that_reach_it(steps, expected, engine, project):
    assert outcome(project, steps, engine) == expected


def test_a_limit_hides_nothing_in_a_large_table(project):
    rows = pl.concat([ROWS.head(2).sample(1_000_000, with_replacement=True, seed=1), ROWS])
    assert outcome(project, ("filter: s::integer > 0", "derive: {n: id}, limit: 1"), "polars", rows) == 5


STEPS = [
    "derive: {m: n + id}",
    "derive: {n: 'coalesce(m, 7)', m: CAST(s as integer)}",
    "derive: {m: 'case when id > 1 then n end'}",
    "derive: {r: row_number() over ()}",
    "derive: {m: max(n) over (partition by k)}",
    "filter: s <> 'x'",
    "filter: id < 3 and m > 0",
    "filter: n > 0",
    "limit: 2",
    "sort: k desc",
    "sort: m",
    "distinct: k",
    "union: ['context:start']",
    *(
        f"join: {{table: 'context:{table}', on: id, how: {how}, expect: many-to-many}}"
        for table in ("keys", "start")
        for how in ("inner", "left", "full", "semi")
    ),
    "sql: 'select a.id, a.k, a.s, a.n, b.m from input a left join start b on a.id = b.id + 1'",
]


def random_result(project, seed, engine, cast):
    ROWS.write_parquet(project.folder / "in.parquet")
    choose = random.Random(seed)
    steps = ", ".join([*choose.choices(STEPS, k=4), choose.choice(["filter: id < 3", "limit: 2", "select: [id, n]"])])
    config = f"""{KEYS}
- start: [read: in.parquet, derive: {{n: CAST(s as integer), m: id}}]
- result: [use: 'context:start', {steps}]"""
    try:
        return project.result(config.replace("CAST", cast), engine=engine).to_json()
    except StepError as error:
        assert "cannot cast 'x'" in str(error)
        return None


@pytest.mark.slow
def test_a_value_that_has_waited_is_the_same(project):
    results = {seed: random_result(project, seed, "polars", "cast") for seed in range(40)}
    passed = {seed: result for seed, result in results.items() if result}
    assert 10 < len(passed) < 40
    assert passed == {seed: random_result(project, seed, "polars", "try_cast") for seed in passed}


@pytest.mark.spark
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_random_steps_fare_alike_on_both_engines(seed, project):
    assert random_result(project, seed, "spark", "cast") == random_result(project, seed, "polars", "cast")


@pytest.mark.parametrize("value", ["random()", "uuid()"])
def test_each_row_draws_its_own_random_value(value, project):
    assert (
        len(set(outcome(project, ("derive: {k: 1}", f"derive: {{n: {value}}}"), "polars", pl.concat([ROWS] * 9)))) == 27
    )


@pytest.mark.parametrize(
    "step",
    [
        "filter: id > 1.5",
        "derive: {id: id + 1}, filter: id > 2",
        "filter: id % 2 = 0 and id // 2 > 0, limit: 1",
        "aggregate: {by: k, n: sum(id)}, filter: n > 1",
        "derive: {n: sum(id) over (partition by k)}, filter: k = 'a'",
    ],
)
def test_a_plan_in_which_no_error_can_hide_is_left_to_the_optimiser(step, project):
    ROWS.write_parquet(project.folder / "in.parquet")
    plan = project.context(f"- t: [read: in.parquet, {step}]").check().jobs["t"].output.plan
    assert as_needed([plan]) == [plan]


def test_a_filter_on_the_keys_of_an_aggregate_reaches_the_file(project, monkeypatch):
    ROWS.write_parquet(project.folder / "in.parquet")
    queries, collect_all = [], pl.collect_all
    monkeypatch.setattr(pl, "collect_all", lambda frames, **how: queries.extend(frames) or collect_all(frames, **how))
    project.json("- t: [read: in.parquet, aggregate: {by: k, n: sum(id)}, filter: k = 'a']")
    assert 'SELECTION: col("k") == "a"' in queries[0].explain()


@pytest.mark.parametrize("join", ["cross join r b", "join r b on a.id = b.one", "left join r b on a.id = b.one"])
def test_a_join_follows_left_rows_that_are_all_equal(join, project):
    ROWS.write_parquet(project.folder / "l.parquet")
    pl.DataFrame({"n": [7, 8], "one": 1}).write_parquet(project.folder / "r.parquet")
    steps = f"read: l.parquet, derive: {{id: 1}}, sql: 'select a.id, b.n from input a {join}'"
    assert project.result(f"- r: [read: r.parquet]\n- pairs: [{steps}]")["n"].tolist() == [7, 8] * 3
