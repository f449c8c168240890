import dataclasses
import datetime
import functools
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Literal

import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pytest

from pipecfg import PipelineContext, StepContext


def run(function, step, *, first=False, input=None, **how):
    steps = [{"f": step}] if first else [{"use": 7}, {"f": step}]
    with PipelineContext({"pipeline": [{"job": steps}]}) as pc:
        pc.register(function, name="f", **how)
        return pc.execute(input)["job"]


@pytest.mark.parametrize(
    ("function", "step", "expected"),
    [
        (lambda *, a=1, b=None, c=None: [a, b, c], None, [1, 7, None]),
        (lambda *, b=None, c=None: [b, c], {"b": None}, [7, None]),
        (lambda *, b=None, c=None: [b, c], {"b": 0}, [0, None]),
        (lambda *, a="x": [a], {"a": None}, [None]),
        (lambda df, limit=None: [df, limit], None, [7, None]),
        (lambda df, limit=None: [df, limit], 3, [7, 3]),
        (lambda df, limit=None: [df, limit], {"df": 1}, [1, None]),
        (lambda text, input=None: [text, input], "t", ["t", 7]),
        (lambda *, limit=None, input=None: [limit, input], None, [None, 7]),
        (lambda *, data=None: [data], 5, [5]),
        (lambda x, y=2, /: [x, y], {"y": 3}, [7, 3]),
        (lambda input, /, **rest: [input, rest], {"input": 1, 2024: 2}, [7, {"input": 1, "2024": 2}]),
        (functools.partial(lambda x, y: [x, y], y=2), None, [7, 2]),
        (str, None, "7"),
    ],
)
def test_the_input_rule(function, step, expected):
    assert run(function, step) == expected


def test_shorthand_is_a_required_input_only_where_the_step_opens_its_job():
    assert run(lambda path, sep=None: [path, sep], "a.csv", first=True) == ["a.csv", None]
    assert run(lambda input=None, n=0: [input, n], 3, first=True, input="in") == ["in", 3]


def test_a_standard_step_that_opens_a_job_works_on_the_input(project):
    assert project.result("- filter: n > 1", input=pd.DataFrame({"n": [1, 2]}))["n"].tolist() == [2]


def test_register_chooses_the_input():
    assert run(lambda a=None, b=None: [a, b], None, input=None) == [7, None]
    with PipelineContext({"pipeline": [{"use": 7}, "second", {"none": 1}]}) as pc:
        pc.register(lambda a=None, b=None: [a, b], name="second", input="b")
        pc.register(lambda n, m=None: [n, m], name="none", input=False)
        assert pc.execute()["main"] == [1, None]
        with pytest.raises(ValueError, match="no parameter 'c'"):
            pc.register(lambda a: a, input="c")


class Point(pydantic.BaseModel):
    x: int


@dataclasses.dataclass
class Size:
    width: float


def annotated(annotation):
    def f(*, value):
        return [value]

    f.__annotations__["value"] = annotation
    return f


@pytest.mark.parametrize(
    ("annotation", "typed", "value"),
    [
        (bool, "no", False),
        (bool | None, "yes", True),
        (str, "1.10", "1.10"),
        (list[str], "[2024, 007]", ["2024", "007"]),
        (float, "2", 2.0),
        (int | str, "'5'", "5"),
        (datetime.date, "2024-01-31", datetime.date(2024, 1, 31)),
        (str, "2024-01-31", "2024-01-31"),
        (Literal["a", 1], "1", 1),
        (tuple[int, int], "[1, 2]", (1, 2)),
        (dict[str, float], "{a: 1}", {"a": 1.0}),
        (Decimal, "12345678901234567.89", Decimal("12345678901234567.89")),
        (tuple[str, ...], "[1.10]", ("1.10",)),
        (Sequence[str], "[1.10]", ["1.10"]),
        (Point, "{x: 1}", Point(x=1)),
        (Size, "{width: 1}", Size(1.0)),
        ("NotImportedAnywhere", "1", 1),
    ],
)
def test_annotations_convert(project, annotation, typed, value):
    (got,) = project.result(f"- f: {{value: {typed}}}", annotated(annotation))
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize(
    ("annotation", "typed", "says"),
    [
        (int, "many", "'value' must be a valid integer, not 'many'"),
        (int, "2.5", "must be a valid integer"),
        (bool, "maybe", "must be a valid boolean"),
        (str, "[a]", "not a list"),
        (Literal["left", "right"], "lfet", "Did you mean 'left'?"),
        (Point, "{y: 1}", "x"),
        (pd.DataFrame, "3", "must be a table, not '3'"),
    ],
)
def test_annotations_refuse_before_the_run(project, annotation, typed, says):
    ((line, message),) = project.faults(f"- f:\n    value: {typed}", annotated(annotation))
    assert line == 3 and says in message


def test_a_path_parameter_starts_at_the_config(project):
    assert project.result("- f: data/a.txt", annotated(Path)) == [project.folder / "data/a.txt"]


@pytest.mark.parametrize(
    ("annotation", "kind"),
    [
        (object, pd.DataFrame),
        (pl.DataFrame, pl.DataFrame),
        (pl.LazyFrame | None, pl.LazyFrame),
        ("pa.Table", pa.Table),
        (list[dict], list),
    ],
)
def test_annotations_choose_the_frame(project, annotation, kind):
    def f(input=None):
        return type(input)

    f.__annotations__["input"] = annotation
    assert project.result("- use: {value: [{n: 1}]}\n- limit: 1\n- f", f) is kind


def test_a_date_from_the_config_compares_with_a_date_column(project):
    def recent(df, since):
        return df[df["day"] >= since]

    config = "- use: {value: [{day: 2023-12-31}, {day: 2024-01-01}]}\n- limit: 5\n- recent: 2024-01-01"
    assert len(project.result(config, recent)) == 1


def test_step_context(project, caplog):
    def f(context: StepContext, n):
        context.log.warning("got %d", n)
        return [n, context.environment["k"], context.store["a"], context.path("x")]

    config = "environment: {k: v}\npipeline:\n  - a: [{use: 1}]\n  - b: [{use: 2}, f]"
    assert project.result(config, f) == [2, "v", 1, project.folder / "x"]
    assert [(each.job, each.step, each.getMessage()) for each in caplog.records] == [("b", "f", "got 2")]


def test_a_whole_mapping_of_arguments_may_come_from_a_template(project):
    config = "environment: {names: {a: b}}\npipeline:\n  - use: {value: [{a: 1}]}\n  - rename: ${names}"
    assert list(project.result(config)) == ["b"]
