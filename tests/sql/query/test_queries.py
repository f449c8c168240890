from datetime import date, timedelta
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from random import Random

import duckdb
import polars as pl
import pytest

from pipecfg.protocols import Sql
from pipecfg.sql.query import statement
from pipecfg.sql.query.planner import Planner
from pipecfg.sql.query.syntax import parse_query
from pipecfg.tables.plan import InMemory, Join, RangeJoin, to_compute

T = {"id": [1, 2, 3, 4, 5, 6], "k": [1, 1, 2, None, 3, None], "v": [10, 20, 20, 5, None, 30], "s": [*"aabbc", None]}
SMALL = {"t": pl.DataFrame(T), "u": pl.DataFrame({"k": [1, 1, 2, None, 4], "w": [5, 20, None, 7, 30]})}


def queries(file):
    return [line for line in (Path(__file__).parent / file).read_text().splitlines() if not line.startswith("--")]


def shop():
    days = [date(2024, 1, 1) + timedelta(n) for n in range(400)]
    pick = Random(1).choices

    def table(rows, key=None, **columns):
        return pl.DataFrame(({key: range(rows)} if key else {}) | {n: pick(v, k=rows) for n, v in columns.items()})

    keys = {"l_order": range(40), "l_part": range(8), "l_seller": range(6)}
    amounts = {"qty": range(1, 10), "price": range(10, 99), "off": [0.0, 0.25, 0.5]}
    return {
        "regions": pl.DataFrame({"r_id": [0, 1], "r_name": ["east", "west"]}),
        "nations": pl.DataFrame({"n_id": [0, 1, 2], "n_name": ["n0", "n1", "n2"], "n_region": [0, 0, 1]}),
        "sellers": pl.DataFrame({"s_id": range(6), "s_nation": [0, 1, 2] * 2}),
        "parts": table(8, "p_id", p_name=["red pen", "blue cup", "dark red hat"]),
        "buyers": table(20, "b_id", b_nation=range(3), funds=range(-20, 99), phone=["12", "34"]),
        "stock": table(30, k_part=range(8), k_seller=range(6), cost=range(1, 9), held=range(30)),
        "orders": table(40, "o_id", o_buyer=range(12), placed=days, urgency=range(4)),
        "lines": table(120, **keys, **amounts, flag="RAN", shipped=days, due=days),
    }


def config(query, stored):
    jobs = "".join(f"- {name}: [{step}]\n" for name, step in stored.items())
    return f"{jobs}- answer:\n  - sql: |\n      {query}\n"


def saved(project, tables):
    for name, frame in tables.items():
        frame.write_parquet(project.folder / f"{name}.parquet")
    return {name: f"read: {name}.parquet" for name in tables}


def compare(project, query, tables, engine="polars"):
    found = []

    def keep(input: pl.DataFrame):
        found.append(input)

    def rows(given):
        plain = [repr([round(float(v), 8) if isinstance(v, int | float | Decimal) else v for v in r]) for r in given]
        return plain if query.endswith("-- ordered") else sorted(plain)

    project.result(config(query, saved(project, tables)) + "  - keep\n", keep, engine=engine)
    with duckdb.connect(config={"threads": 1}) as oracle:
        for name, frame in tables.items():
            oracle.from_arrow(frame.to_arrow()).create(name)
        expected = oracle.sql(query).pl()
    assert found[0].columns == expected.columns
    assert rows(found[0].rows()) == rows(expected.rows())
    return expected


@pytest.mark.parametrize("query", queries("answers.sql"))
def test_answers_as_duckdb_does(query, engine, project):
    compare(project, query, SMALL, engine)


@pytest.mark.parametrize("query", queries("duckdb.sql"))
def test_queries_that_duckdb_computes(query, project):
    compare(project, query, SMALL)
    with project.context(config(query, dict.fromkeys(SMALL, "later")), later) as pc:
        pc.check()


@pytest.mark.parametrize("empty", ["t", "u"])
@pytest.mark.parametrize("query", queries("answers.sql"))
def test_answers_with_an_empty_table(query, empty, project):
    compare(project, query, {name: frame.clear() if name == empty else frame for name, frame in SMALL.items()})


@pytest.mark.parametrize("query", queries("tpch.sql"))
def test_tpch_shapes(query, engine, project):
    assert compare(project, query, shop(), engine).drop_nulls().height


@pytest.mark.parametrize("query", queries("tpch.sql"))
def test_equalities_in_where_spare_the_cross_product(query):
    plan = Planner({name: InMemory(frame) for name, frame in shop().items()}, lenient=False).plan(
        parse_query(Sql((query,)))
    )
    crossed = [node.right for node in to_compute(plan) if isinstance(node, Join) and node.how == "cross"]
    assert all(getattr(right, "keys", None) == [] for right in crossed)  # only a subquery's one row of totals


@pytest.mark.parametrize(
    "values",
    [[2.5, None, 2.5, float("nan"), -0.0, 0.0], [[1], None, [1], [], [None], [2]], [None] * 6],
    ids=["floats", "lists", "nulls"],
)
def test_a_subquery_is_correlated_by_any_value(values, project):
    query = """select id, (select count(*) from t as o where o.x is not distinct from t.x) as alike,
        id in (select id from t as o where o.x is not distinct from t.x and id > 1) as found from t"""
    compare(project, " ".join(query.split()), {"t": pl.DataFrame({"id": range(6), "x": values})})


@pytest.mark.parametrize(
    "test", ["exists (from u where w < spread)", "(select count(*) from u where w between -total and total) = 1"]
)
def test_a_subquery_is_correlated_by_sums_whose_last_digits_vary(test, project):
    draw = Random(1)
    rows = pl.DataFrame({"k": draw.choices(range(50), k=200_000), "f": [draw.random() for _ in range(200_000)]})
    rows.write_parquet(project.folder / "t.parquet", row_group_size=5_000)
    query = f"select count(*) as n from (select sum(f) as total, stddev(f) as spread from t group by k) where {test}"
    stored = {"t": "read: t.parquet"} | saved(project, {"u": pl.DataFrame({"w": [0.0, 1e12]})})
    assert project.json(config(query, stored)) == [{"n": 50}]


@pytest.mark.parametrize("value", ["random() * 10", "(random() * 10)::int"])
def test_a_subquery_sees_the_random_value_that_its_row_has(value, project):
    query = f"select r, exists (from u where w < r) as found from (select {value} as r from t)"
    rows = project.json(config(query, saved(project, {"t": pl.DataFrame({"id": range(99)}), "u": SMALL["u"]})))
    assert [row["found"] for row in rows] == [row["r"] > 5 for row in rows] and len(rows) == 99


def test_a_value_for_in_is_not_computed_for_rows_that_a_join_drops(project):
    tables = {"t": pl.DataFrame({"k": [1, 9], "s": ["5", "x"]}), "u": SMALL["u"]}
    query = "select distinct s from t join u using (k) where cast(s as int) in (select w from u)"
    assert project.json(config(query, saved(project, tables))) == [{"s": "5"}]


def test_a_query_is_parsed_once(project, monkeypatch):
    parsed = []
    monkeypatch.setattr(statement, "parse_query", lambda sql: parsed.append(sql) or parse_query(sql))
    assert project.json("- sql: select 7 as parsed_once") == [{"parsed_once": 7}] and len(parsed) == 1


def test_a_subquery_compares_numbers_that_are_spelt_in_two_ways(project):
    (project.folder / "t.csv").write_text("id,price\n1,2.4\n2,2.40\n3,3.5\n")
    query = "select id, (select count(*) from t as o where o.price > t.price and o.id > 0 limit 1) as n from t"
    exists = "select id from t where exists (from t as o where o.price * 2 > t.price + 3.6)"
    assert project.json(config(exists, {"t": "read: t.csv"})) == [{"id": 1}, {"id": 2}]
    assert [row["n"] for row in project.json(config(query, {"t": "read: t.csv"}))] == [1, 1, 0]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("seed", range(3))
def test_groups_of_many_joined_tables_come_in_order_of_first_appearance(seed, suffix, project):
    pick, names = Random(seed).choices, "abcdef"
    tables = {n: pl.DataFrame({f"{n}_key": pick(range(4), k=9), n: pick(range(3), k=9)}) for n in names}
    for name, frame in tables.items():
        getattr(frame, f"write_{suffix}")(project.folder / f"{name}.{suffix}")
    joins = " ".join(f"join {right} on {left}_key = {right}_key" for left, right in pairwise(names))
    query = f"select b, e, f, count(*) as n from a {joins} group by b, e, f"
    expected = tables["a"]
    for name in names[1:]:
        expected = expected.join(tables[name], left_on="a_key", right_on=f"{name}_key", maintain_order="left_right")
    found = project.json(config(query, {name: f"read: {name}.{suffix}" for name in names}))
    assert found == expected.group_by("b", "e", "f", maintain_order=True).len("n").to_dicts()


@pytest.mark.parametrize("query", queries("answers.sql"))
def test_open_tables_fit_any_query(query, project):
    project.result(config(query, dict.fromkeys(SMALL, "use: {value: []}")))
    with project.context(config(query, dict.fromkeys(SMALL, "later")), later) as pc:
        pc.check()


def later():
    raise AssertionError("checking calls no function")


@pytest.mark.parametrize(
    ("query", "says"),
    [
        ("select * from read_csv('t.csv')", "no file"),
        ("select * from 't.parquet'", "no file"),
        ("select * from 't'", "no file"),
        ("drop table t", "one SELECT"),
        ("select 1; select 2", "one expression or query"),
        ("select 1 into x", "broken SQL"),
        ("select * from tt", "Did you mean 't'"),
        ("select idd from t", "Did you mean 'id'"),
        ("select u.id from t, u", "unknown column 'id' in 'u'"),
        ("select k from t, u", "could be t.k or u.k"),
        ("select 1 from t, t", "give one an alias"),
        ("select s + 1 from t", "'s' is text"),
        ("select v from t group by k", "'v' has many values in a group; add it to GROUP BY"),
        ("select k from t where sum(v) > 1", "use HAVING"),
        ("select sum(v) as x, max(x) from t", "cannot hold another"),
        ("select k from t order by 2", "from 1 to 1"),
        ("select k from t order by 'k'", "a constant"),
        ("select k from t limit -1", "whole number"),
        ("select k, v from t union select k from u", "not 2 and 1"),
        ("select (select k, w from u)", "must give 1 column"),
        ("select k, sum(vv) from t group by rollup (k)", "unknown column 'vv'"),
        ("select t.vv from t asof join u on v > w", "unknown column 'vv'"),
        ("select s + 1 from t group by cube (s)", "+(VARCHAR, INTEGER_LITERAL)"),
        ("select k from t where v <> null group by cube (k)", "is not null"),
        ("pivot t on s using sum(v)", "must be known before the run"),
        ("select shaa1(s) from t, range(2)", "Did you mean 'sha1'"),
        ("select sum(v) over w from t", "unknown window 'w'"),
    ],
)
def test_errors_are_found_before_the_run(query, says, project):
    [(_, message)] = project.faults(config(query, saved(project, SMALL)))
    assert says in message


@pytest.mark.parametrize(
    "query",
    [
        "select id, w from t join u on v between w and w + 10",
        "select id, w from t left join u on w <= v and v < w * 2",
        "select id from t anti join u on t.k = u.k and v < w",
        "select id from t where exists (from u where w > v)",
        "select id from t where not exists (from u where u.k = t.k and w < v and w > 1)",
        "select id, (select sum(w) from u where w between v - 5 and v) as near from t",
    ],
)
def test_a_join_on_ranges_tries_no_pair_that_cannot_match(query, engine, project):
    compare(project, f"{query} order by all -- ordered", SMALL, engine)
    tables = {name: InMemory(frame) for name, frame in SMALL.items()}
    plans = to_compute(Planner(tables, lenient=False).plan(parse_query(Sql((query,)))))
    assert any(isinstance(each, RangeJoin) for each in plans)
    assert not any(isinstance(each, Join) and each.how == "cross" for each in plans)


def test_a_join_on_ranges_follows_the_left_table(project):
    rows = project.json(config("select id, w from t join u on v between w and w + 10", saved(project, SMALL)))
    assert [tuple(row.values()) for row in rows] == [(1, 5), (1, 7), (2, 20), (3, 20), (4, 5), (6, 20), (6, 30)]


@pytest.mark.parametrize(("first", "rest"), [("v", "where id = 1"), ("max(v)", "where id = 1 group by all")])
def test_aliases_may_build_on_one_another(first, rest, project):
    chain = ", ".join(f"(a{n} + a{n}) % 1000 as a{n + 1}" for n in range(60))
    [row] = project.json(config(f"select k, {first} as a0, {chain} from t {rest}", saved(project, SMALL)))
    assert row["a60"] == 10 * 2**60 % 1000


@pytest.mark.parametrize("subquery", ["select w from u", "select w from u where u.k = t.k"])
def test_several_rows_are_no_value(subquery, engine, project):
    error = project.failure(
        config(f"select ({subquery}) from t", saved(project, SMALL)) + "  - limit: 1\n", engine=engine
    )
    assert error.step == "sql" and "more than one row" in str(error)


def test_columns_get_readable_and_distinct_names(project):
    rows = project.json("- use: {value: [{a: 1}]}\n- sql: select a, a, COUNT(*), sum(a) + 1 from input group by a")
    assert rows == [{"a": 1, "a_1": 1, "count(*)": 1, "sum(a) + 1": 2}]


def test_a_value_stays_a_value(project):
    pipeline = "pipeline:\n- sql: select ${x} as a, '${x}!' as b limit ${n}"
    assert project.json(f"environment: {{x: 1 from t, n: 1}}\n{pipeline}") == [{"a": "1 from t", "b": "1 from t!"}]


def test_ties_keep_their_order(project):
    rows = project.json(config("select id from t order by v desc", saved(project, SMALL)))
    assert [row["id"] for row in rows] == [6, 2, 3, 1, 4, 5]
