"""What users are told, before the run and during it."""

import polars as pl
import pytest

from pipecfg.engines.polars.expressions.base import explain
from pipecfg.engines.polars.expressions.compiler import aggregate, select
from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.protocols import Sql
from pipecfg.sql.bind import bind, bind_aggregate, bind_condition
from pipecfg.sql.parse import parse


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a > > 1", "broken SQL near '>'"),
        ("round(x", "brackets do not match"),
        ("Unit Price > 1", '"double quotes"'),
        ("a as b", "broken SQL"),
        ("a; b", "one expression"),
        ("a = 'x", "never closed"),
        ("a = ?", "parameters"),
        ("Uper(a)", "unknown function 'Uper'. Did you mean 'upper'?"),
        ("current_setting('threads')", "reaches no file, setting or variable"),
        ("a = null", "write `is null`"),
        ("null != a", "write `is not null`"),
        ("read_csv('a.csv')", "unknown function"),
        ("upper(a, b)", "upper takes 1 argument, not 2"),
        ("substr(a)", "substr takes 2 to 3 arguments, not 1"),
        ("coalesce()", "at least 1 argument"),
        ("a in (select 1)", "subquery"),
        pytest.param("(" * 500 + "a" + ")" * 500, "nested too deeply", id="brackets"),
    ],
)
def test_errors_that_need_no_columns(text, message):
    with pytest.raises(UsageError) as caught:
        parse(Sql((text,)))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("numerl", "Did you mean 'numeral'?"),
        ('s = "DE"', "single quotes: 'DE'"),
        ("rec.z", "'rec' has no field 'z'"),
        ("sum(i)", "add `over ()`"),
        ("rank()", "needs a window"),
        ("upper(s) over ()", "no aggregate"),
        ("upper(distinct s)", "no aggregate"),
        ("lag(lag(i) over ()) over ()", "cannot stand inside lag"),
        ("sum(i) over w", "named windows"),
        ("sum(i) over (rows between 1 following and current row)", "ends before"),
        ("ntile(0) over ()", "at least 1"),
        ("md5(i)", "md5(BIGINT)"),
        ("md5(numerl)", "Did you mean 'numeral'?"),
        ("bit_or(i)", "add `over ()`"),
        ("unnest(l)", "use the explode step"),
        ("cast(s as intger)", "Did you mean 'integer'?"),
        ("cast(s as decimal(50, 2))", "1 to 38"),
        ("interval 1 month", "can only be added to a date"),
        ("d + interval 'one day'", "cannot read the interval"),
        ("d + interval 1 dya", "Did you mean 'day'?"),
        ("date_trunc('mnth', d)", "Did you mean 'month'?"),
        ("strftime(d, '%Q')", "unsupported code, %Q"),
        ("strftime(d, 'yyyy-mm')", "has no % code"),
        ("try_strptime(s, 'dd.mm.yyyy')", "has no % code"),
        ("to_char(d, 'YYYY-MM')", "write it like strftime(day, '%Y-%m')"),
        ("TO_DATE(s, 'YYYY-MM')", "write it like strptime("),
        ("strftime(d, s)", "must be a constant"),
        ("regexp_matches(s, '(')", "broken regular expression"),
        ("regexp_replace(s, 'a', '\\1')", "names a group"),
        ("s like 'a!' escape '!'", "ends with its escape"),
        pytest.param("f" + " / 2" * 300, "nested too deeply", id="divisions"),
    ],
)
def test_errors(text, message, table):
    with pytest.raises(UsageError) as caught:
        bind(Sql((text,)), table.schema)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message", "near"),
    [
        ("sum(s) over ()", "sum needs a number, but 's' is text", "s"),
        ("upper(i)", "upper needs text, but 'i' is integer; put ::text after it", "i"),
        ("year(s)", "year needs a date, but 's' is text", "s"),
        ("s + t", "text is joined with ||", "s"),
        ("s > 1", "'s' is text and 1 is integer", "s"),
        ("i > '2.5'", "'2.5' is not a valid integer", "2.5"),
        ("d > '31.01.2024'", "not a valid date, such as '2024-01-31'", "31.01.2024"),
        ("d > 2024-01-01", "'d' is date and the result of - is integer", "d"),
        ("case when b then i else s end", "'i' is integer and 's' is text", "i"),
        ("b and i", "'i' is integer", "i"),
        ("cast(d as integer)", "'d' is date, which cannot be cast to integer", "d"),
        ("i.x", "only a record has a field", "i"),
        ("i", "needs a condition (true or false), but 'i' is integer", "i"),
    ],
)
def test_type_mistakes(text, message, near, table):
    with pytest.raises(ColumnTypeError) as caught:
        bind_condition(Sql((text,)), table.schema)
    assert message in str(caught.value)
    assert caught.value.near == near


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("i + sum(i)", "'i' has many values in a group"),
        ("sum(max(i))", "max cannot stand inside sum"),
        ("sum(total)", "unknown column 'total'"),
        ("totl * 2", "Did you mean 'total'?"),
        ("quantile_cont(i, 50)", "between 0 and 1"),
        ("arg_max(distinct f, g)", "one column only"),
        ("sum(*)", "No function matches"),
    ],
)
def test_aggregate_mistakes(text, message, table):
    earlier = {"total": bind_aggregate(Sql(("sum(i)",)), table.schema, ["j"], {})}
    with pytest.raises(UsageError) as caught:
        bind_aggregate(Sql((text,)), table.schema, ["j"], earlier)
    assert message in str(caught.value)


EDGES = pl.LazyFrame({"high": [2**63 - 1] * 2, "low": [-(2**63)] * 2, "s": ["1", 'a "b", c']})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("high + 1", "integer overflow: 9223372036854775808 does not fit in 64 bits"),
        ("low - 1", "integer overflow: -9223372036854775809"),
        ("high * high", "integer overflow"),
        ("high + 1 - 1", "integer overflow"),
        ("-low", "integer overflow: 9223372036854775808"),
        ("abs(low)", "integer overflow"),
        ("low // -1", "integer overflow"),
        ("round(high, -1)", "integer overflow"),
        ("sum(high) over ()", "integer overflow: 18446744073709551614"),
        ("sum(high) over (rows 1 preceding)", "integer overflow"),
        ("list_sum([high, 1])", "integer overflow"),
        ("high * 1.0 * high * high", "decimal overflow"),
        ("cast(high as decimal(5, 2))", "does not fit in decimal(5,2)"),
        ("cast(high * 1e9 as integer)", "to integer: it is out of range"),
        ("cast(s as integer)", "cannot cast 'a \"b\", c' to integer"),
        ("cast('x' as integer)", "cannot cast 'x' to integer"),
        ("cast([s] as integer[])", "cannot cast 'a \"b\", c' to integer"),
        ("cast(left(s, 0) || '2024-02-30' as date)", "cannot cast '2024-02-30' to date"),
        ("case when s <> '1' then cast(s as boolean) end", "to boolean"),
        ("strptime(left(s, 0) || 'May', '%Y')", "cannot read 'May' with that date format"),
        ("make_date(2023, 2, 29)", "there is no date (2023, 2, 29)"),
        ("make_date(high, 1, 1)", "out of range"),
        ("date '2024-01-01' + 2000000000", "date overflow"),
        ("high * 1e9 % 7", "cannot be exact"),
    ],
)
def test_failures_name_the_value(text, message):
    with pytest.raises(pl.exceptions.PolarsError) as caught:
        select(EDGES, {"x": bind(Sql((text,)), EDGES.collect_schema())}).collect(engine="streaming")
    assert message in explain(caught.value)


@pytest.mark.parametrize("keys", [[], ["low"]])
def test_a_sum_never_wraps(keys):
    total = bind_aggregate(Sql(("sum(high)",)), EDGES.collect_schema(), keys, {})
    with pytest.raises(pl.exceptions.PolarsError) as caught:
        aggregate(EDGES, keys, {"x": total}, ordered=False).collect(engine="streaming")
    assert explain(caught.value).startswith("integer overflow: 18446744073709551614")
