"""Every function and operator gives DuckDB's values, and its kind of type."""

import math
import re
from pathlib import Path

import polars as pl
import pytest
from sqlglot import exp

from pipecfg.protocols import Sql
from pipecfg.tables.columns import type_name
from pipecfg.tables.engines.polars.expressions import aggregate, select
from pipecfg.tables.sql import signatures
from pipecfg.tables.sql.bind import bind, bind_aggregate
from pipecfg.tables.sql.parse import function_name, parse
from pipecfg.tables.sql.tree import Call, columns_in, walk


def cases(name):
    lines = (Path(__file__).parent / "cases" / f"{name}.sql").read_text(encoding="utf-8").splitlines()
    halves = [line.split(" => ") for line in lines if not line.startswith("--")]
    return [pytest.param(each[0], each[-1], id=each[0]) for each in halves]


ROWS, WINDOWS, AGGREGATES = cases("rows"), cases("windows"), cases("aggregates")


def kind(dtype):
    return re.sub(r"decimal\(\d+,", "decimal(", type_name(dtype))


def ask(oracle, query):
    """DuckDB's column `x`, with its 128-bit integers and its intervals in the types used here."""
    dtype = oracle.execute(f"select column_type from (describe {query})").fetchall()[0][0]
    value = {"HUGEINT": "x::bigint", "INTERVAL": "epoch_us(x)"}.get(dtype, "x")
    answer = pl.from_arrow(oracle.sql(f"select {value} from ({query})").to_arrow_table()).to_series()
    return answer.cast(pl.Duration("us")) if dtype == "INTERVAL" else answer


def alike(ours, theirs):
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-12, abs_tol=1e-300) or (math.isnan(ours) and math.isnan(theirs))
    return ours == theirs


def compare(frame, expression, expected):
    ours = frame.collect(engine="streaming")["x"]
    assert ours.dtype == expression.type == frame.collect_schema()["x"]
    assert kind(ours.dtype) == kind(expected.dtype)
    pairs = zip(ours.to_list(), expected.to_list(), strict=True)
    assert [(row, *pair) for row, pair in enumerate(pairs) if not alike(*pair)] == []


@pytest.mark.parametrize(("text", "theirs"), ROWS + WINDOWS)
def test_rows(text, theirs, table, oracle):
    expression = bind(Sql((text,)), table.schema)
    expected = ask(oracle, f"select {theirs} as x from input order by id")
    compare(select(table.lazy(), {"x": expression}), expression, expected)
    assert select(table.lazy().head(0), {"x": expression}).collect(engine="streaming").height == 0


@pytest.mark.parametrize(("text", "theirs"), AGGREGATES)
def test_aggregates(text, theirs, table, oracle):
    expression = bind_aggregate(Sql((text,)), table.schema, [], {})
    for rows, keys, clause in [
        (table, ["j", "c"], "group by j, c order by min(id)"),
        (table, [], ""),
        (table.head(0), [], "where id < 0"),
    ]:
        expected = ask(oracle, f"select {theirs} as x from input {clause}")
        compare(aggregate(rows.lazy(), keys, {"x": expression}, ordered=True), expression, expected)


@pytest.mark.parametrize("text", ["i / 49", "f / 100", "round(f, 2)", "m::double", "f % 0.1", "epoch(ts)"])
def test_floats_that_users_compare_are_equal_to_the_last_bit(text, table, oracle):
    ours = select(table.lazy(), {"x": bind(Sql((text,)), table.schema)}).collect(engine="streaming")["x"]
    assert ours.to_list() == ask(oracle, f"select {text} as x from input order by id").to_list()


@pytest.mark.parametrize("text", [case.id for case in ROWS + WINDOWS + AGGREGATES])
def test_a_column_without_values_fits_everywhere(text, table):
    is_aggregate = any(text == case.id for case in AGGREGATES)

    def bound(columns):
        return bind_aggregate(Sql((text,)), columns, [], {}) if is_aggregate else bind(Sql((text,)), columns)

    used = sorted(columns_in(bound(table.schema)))
    for emptied in {tuple(used[:1]), tuple(used)} - {()}:
        rows = table.head(5).with_columns(pl.lit(None).alias(name) for name in emptied).with_row_index("key")
        expression = bound(rows.schema)
        columns = {"x": expression}
        frame = aggregate(rows.lazy(), ["key"], columns, ordered=True) if is_aggregate else select(rows.lazy(), columns)
        result = frame.collect(engine="streaming")["x"]
        assert (result.dtype, result.len()) == (expression.type, 5)


def test_every_function_and_operator_has_a_case(table):
    texts = [Sql((case.id,)) for case in ROWS + WINDOWS + AGGREGATES]
    covered = {function_name(call) for text in texts for call in parse(text).find_all(exp.Anonymous)}
    for text in texts[: len(ROWS)]:
        covered |= {part.function for part in walk(bind(text, table.schema)) if isinstance(part, Call)}
    known = {*signatures.OPERATORS, *signatures.SCALARS, *signatures.AGGREGATES, *signatures.WINDOWS}
    assert known - covered == set()


def test_duckdb_knows_every_name(oracle):
    theirs = {name for (name,) in oracle.execute("select function_name from duckdb_functions()").fetchall()}
    grammar = {"coalesce", "ifnull", "date", *signatures.PERCENTILES}
    assert set(signatures.FUNCTION_NAMES) - theirs - grammar == set()
