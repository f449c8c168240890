"""Codes stay text as they are written, and are read by their value where a step calculates with them."""

import polars as pl
import pytest

from pipecfg.column import written_of
from pipecfg.errors import PipelineError

MONEY = 'item,amount,fee\na,"$1,200.50",12%\nb,($45.00),0.5%\nc,$9.00,3%\nd,NA,\n'
GAPS = "k,v\na,$10\nb,\nc,$9\n"
NESTED = """[{"k": "a", "paid": {"net": "$1,200.50"}, "tips": ["$10", "$2"]},
{"k": "b", "paid": {"net": "$9.00"}, "tips": ["$9"]}]"""
RELEASES = "v,n\n2.4,1\n2.40,10\n"


def column(project, content, steps, read=None):
    project.write(name := "in.json" if content.startswith("[") else "in.csv", content)
    return project.result(f"- read: {read or name}\n{steps}").iloc[:, -1].dropna().tolist()


@pytest.mark.parametrize(
    ("content", "steps", "expected"),
    [
        (MONEY, "- select: amount", ["$1,200.50", "($45.00)", "$9.00", "NA"]),
        (MONEY, "- aggregate: {x: sum(amount)}", [1164.5]),
        (MONEY, "- aggregate: {x: max(amount)}", [1200.5]),
        (MONEY, "- derive: {x: fee * 100}", [12, 0.5, 3]),
        (MONEY, "- derive: {x: 'coalesce(amount, 0)'}", [1200.5, -45, 9, 0]),
        (GAPS, "- derive: {v: \"coalesce(v, '$0.00')\"}\n- sort: v", ["$0.00", "$9", "$10"]),
        (GAPS, "- derive: {v: \"case when k = 'b' then '$9.50' else v end\"}\n- aggregate: {x: sum(v)}", [28.5]),
        (GAPS, "- fill: {v: $20}\n- sort: v", ["$9", "$10", "$20"]),
        (GAPS, "- derive: {v: \"coalesce(v, '€5')\"}\n- sort: v", ["$10", "$9", "€5"]),
        (NESTED, "- sort: paid.net\n- select: k", ["b", "a"]),
        (NESTED, "- unnest: paid\n- aggregate: {x: 'max(\"paid.net\")'}", [1200.5]),
        (NESTED, "- explode: tips\n- sort: tips", ["$2", "$9", "$10"]),
        (MONEY, "- derive: {x: cast(amount as double)}", [1200.5, -45, 9]),
        (MONEY, "- derive: {x: 'left(amount, 1)'}", ["$", "(", "$", "N"]),
        (MONEY, "- derive: {x: rank() over (order by amount)}", [3, 1, 2, 4]),
        (MONEY, "- rename: {amount: paid}\n- filter: paid > 5\n- select: item", ["a", "c"]),
        (MONEY, "- sort: amount\n- select: item", ["b", "c", "a", "d"]),
        (MONEY, "- sql: select item from input order by amount desc", ["a", "c", "b", "d"]),
        (MONEY, "- cast: {amount: text}\n- sort: amount\n- select: item", ["a", "c", "b", "d"]),
        (MONEY, "- cast: {fee: float}", [0.12, 0.005, 0.03]),
        ("k;v\na;(€45,00)\nb;1.200,50 €\n", "- aggregate: {x: sum(v)}", [1155.5]),
        ("k;v\na;1.200 €\nb;2,50 €\n", "- cast: {v: float}", [1200, 2.5]),
        ("v\n007\n12E3\n", "- derive: {x: v + 1}", [8, 12001]),
        ("v\n007\n7\n", "- filter: v = '007'", ["007"]),
        ("v\n007\n7\n8\n", "- filter: v in (7, 9)", ["007", "7"]),
        ("v\n100000000000000000001\n99999999999999999999\n", "- sort: v\n- limit: 1", ["9" * 20]),
        ("k,v\na,25.11.12\n", "- derive: {x: year(v)}", [2012]),
        ("k,v\na,1.234.567\n", "- derive: {x: v + 0}", [1234567]),
        ("v\n$5\n$7\n", "- derive: {x: v - lag(v) over ()}", [2]),
        ("k,v\na,007\nb,\n", "- derive: {x: \"coalesce(v, 'none')\"}\n- sort: x desc", ["none", "007"]),
        ("v\n$5\n", "- sql: select sum(v) from (select v from input union all select v from input)", [10]),
        ("v\nb\n10\na\n", "- sort: v", ["10", "a", "b"]),
        (RELEASES, "- aggregate: {by: n, x: sum(v)}", [2.4, 2.4]),
    ],
)
def test_values(project, content, steps, expected):
    assert column(project, content, steps) == expected


def test_json_strings_are_read_by_value(project):
    assert column(project, '[{"v": "$5.50"}, {"v": "$10"}]', "- aggregate: {x: sum(v)}", "in.json") == [15.5]


def test_the_cast_step_finds_the_convention_of_any_column(project):
    result = project.result("- use: {value: [{d: 01/25/2024}, {d: 02/03/2024}]}\n- cast: {d: date}\n- cast: {d: text}")
    assert result["d"].tolist() == ["2024-01-25", "2024-02-03"]


@pytest.mark.parametrize(
    ("content", "steps", "says"),
    [
        ("v\n$5\n€5\n", "- aggregate: {x: sum(v)}", r"in \$, but also '€5' \(in.csv, line 3\)"),
        ("v\n$5\n€5\n", "- cast: {v: float}", "€5"),
        ("v\n9\n100\n20\n#DIV/0!\n", "- sort: v", r"alphabetical.*'#DIV/0!' \(in.csv, line 5\)"),
        ("v\n9\n100\n20\n#DIV/0!\n", "- aggregate: {x: max(v)}", "#DIV/0!"),
        ("v\n$9\n$100\n$20\nfree\n", "- derive: {x: v * 2}", "because of 'free'"),
        ("k;v\na;1.200 €\n", "- derive: {x: v * 2}", "ambiguous.*decimal:"),
        (RELEASES, "- aggregate: {by: v, x: sum(n)}", "2.4 and 2.40.*types"),
        ("a,b\n$5,€5\n", "- sql: select sum(a) from (from input select a union all from input select b)", "units"),
        (RELEASES, "- distinct: v", "2.4 and 2.40"),
        (RELEASES, "- sql: select v, count(*) from input group by v", "2.4 and 2.40"),
        (RELEASES, "- write: {path: out, partition_by: v}", "2.4 and 2.40"),
    ],
)
def test_faults(project, content, steps, says):
    with pytest.raises(PipelineError, match=says):
        column(project, content, steps)


@pytest.mark.parametrize(("kind", "groups"), [("text", [1, 10]), ("float", [11])])
def test_types_settles_what_a_key_is(project, kind, groups):
    read = f"{{path: in.csv, types: {{v: {kind}}}}}"
    assert column(project, RELEASES, "- aggregate: {by: v, x: sum(n)}", read) == groups


def test_a_code_is_not_respelt_in_a_text_column(project):
    write = '- write: {database: "sqlite:///shop.db", table: t, mode: append}'
    column(project, "v\nx\n", write)
    with pytest.raises(PipelineError, match=r"1\.10 would be respelt.*types"):
        column(project, "v\n1.10\n", write)
    assert project.result('- read: {database: "sqlite:///shop.db", table: t}')["v"].tolist() == ["x"]


def unchanged(table):
    return table


def without_the_first(table):
    return table.iloc[1:]


def in_polars(table: pl.DataFrame):
    return table.reverse()


def counted(table):
    return table.groupby("amount").count()


def respelt(table):
    return table.assign(amount=table["amount"].str.removeprefix("$"))


def test_the_cache_keeps_readings_within_records(project):
    project.write("in.json", NESTED)
    config = "- {read: in.json, cache: true}\n- aggregate: {x: max(paid.net)}"
    assert [project.result(config)["x"][0] for _ in range(2)] == [1200.5, 1200.5]


def test_stacked_records_are_read_by_value_only_if_all_would_be(project):
    project.write("in.json", NESTED)
    other = "- other: [use: {value: [{k: c, paid: {net: none, tax: 1}}]}]\n"
    config = other + "- both: [read: in.json, union: ['context:other'], sort: paid.net]"
    assert project.result(config)["k"].tolist() == ["a", "b", "c"]


@pytest.mark.parametrize("option", ["", ", cache: true"])
@pytest.mark.parametrize(
    ("functions", "greatest"),
    [
        ([unchanged], 1200.5),
        ([unchanged, without_the_first], 90),
        ([in_polars, unchanged], 1200.5),
        ([counted], 1200.5),
        ([respelt], "90.00"),
    ],
)
def test_a_function_hands_on_the_reading_of_cells_that_it_leaves_alone(project, functions, greatest, option):
    project.write("in.csv", 'item,amount\na,"$1,200.50"\nb,$90.00\nc,$9.50\n')
    steps = "".join(f"- {{{function.__name__}: {option}}}\n" for function in functions)
    config = f"- read: in.csv\n{steps}- aggregate: {{x: max(amount)}}"
    assert [project.result(config, *functions)["x"].item() for _ in range(2)] == [greatest] * 2


@pytest.mark.parametrize("limit", [None, 3])
def test_each_of_many_columns_has_its_own_spellings(opened, limit):
    """Later columns are read along with an earlier one. These reach the limit in different files, or never."""
    cells = {f"c{number}": [f"{number}.{row // (number + 1)}0" for row in range(20)] for number in range(12)}
    rows = pl.DataFrame(cells)
    files = {"a.csv": rows[:10].write_csv(), "b.csv": rows[10:].select(reversed(cells)).write_csv()}
    for name, dtype in opened(files, "*.csv").columns.items():
        assert written_of(dtype).spellings(limit)["cell"].to_list() == list(dict.fromkeys(cells[name]))[:limit]
