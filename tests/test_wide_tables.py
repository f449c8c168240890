"""Tables of many columns take other routes to the same answers."""

import json

import deltalake
import pytest

from pipecfg import ConfigError, StepError
from pipecfg.engines.polars.operations import WIDE
from pipecfg.formats.inference.stack import SheetStack
from pipecfg.write import delta_sink
from tests.write import test_changes
from tests.write.targets import Target, elsewhere

WIDTH = delta_sink.MAX_MERGED_COLUMNS + 1


def row(key, value):
    return {"id": key, **{f"c{n}": value for n in range(WIDTH)}}


@pytest.mark.parametrize("where", ["disk", elsewhere("s3")])
def test_an_upsert_rewrites_only_the_delta_files_with_its_keys(project, request, where):
    target = Target(project, request, "delta", where)
    target.write([row(1, "a"), row(2, "b")])
    target.write([row(3, "c")], mode="append")
    target.write([row(2, "new"), row(4, "d")], mode="upsert", key="id")
    assert target.rows("id") == [row(1, "a"), row(2, "new"), row(3, "c"), row(4, "d")]
    if where == "disk":
        log = project.read(f"t/_delta_log/{2:020}.json")
        assert log.count('"remove"') == 1
        assert "MERGE" not in log


def test_a_change_data_feed_gets_the_changed_rows_alone(project, request):
    target = Target(project, request, "delta")
    target.write([row(1, "a"), row(2, "b")])
    deltalake.DeltaTable(project.folder / "t").alter.set_table_properties({"delta.enableChangeDataFeed": "true"})
    target.write([row(2, "new")], mode="upsert", key="id")
    changes = deltalake.DeltaTable(project.folder / "t").load_cdf(starting_version=2).read_all()
    assert changes["id"].to_pylist() == [2, 2]


def test_a_delta_table_that_only_takes_appends_keeps_its_rows(project, request):
    target = Target(project, request, "delta")
    target.write([row(1, "a")])
    deltalake.DeltaTable(project.folder / "t").alter.set_table_properties({"delta.appendOnly": "true"})
    with pytest.raises(StepError, match="append"):
        target.write([row(1, "new")], mode="upsert", key="id")
    assert target.rows("id") == [row(1, "a")]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in test_changes.CASES if test_changes.suits(name, "delta")])
@pytest.mark.parametrize("kind", ["delta", "delta partitions"])
def test_a_delta_table_changes_alike_without_a_merge(project, request, monkeypatch, name, kind):
    monkeypatch.setattr(delta_sink, "MAX_MERGED_COLUMNS", 0)
    test_changes.test_case(project, request, name, kind, "disk")


def write_floats(project, last):
    names = [f"c{n}" for n in range(64)]
    lines = [names, *([f"{n}.{digit}" for n in range(63)] + [end] for digit, end in enumerate(last, 1))]
    project.write("in.csv", "".join(",".join(line) + "\n" for line in lines))


def test_distinct_does_not_read_a_file_once_for_each_float_column(project, monkeypatch):
    write_floats(project, ["2.4", "2.5"])
    passes, batches = [], SheetStack.batches
    monkeypatch.setattr(SheetStack, "batches", lambda *arguments: passes.append(1) or batches(*arguments))
    assert len(project.json("- read: in.csv\n- distinct")) == 2
    assert len(passes) < 32


def test_two_codes_of_one_number_are_found_in_the_last_of_many_columns(project):
    write_floats(project, ["2.4", "2.40"])
    with pytest.raises((ConfigError, StepError), match=r"'c63' holds both 2\.4 and 2\.40"):
        project.result("- read: in.csv\n- distinct")


def test_each_of_many_columns_is_tested_against_its_own_values(project, request):
    target = Target(project, request, "delta")
    target.write([row(1, 1)])
    with pytest.raises(StepError, match="'c99'"):
        target.write([row(2, 2.0) | {"c99": 2.5}], mode="append")
    target.write([row(2, 2.0)], mode="append")
    assert json.dumps(target.rows("id")) == json.dumps([row(1, 1), row(2, 2)])


@pytest.mark.slow
def test_many_windows_and_aggregates_of_a_file_whose_type_changes_late(project):
    names = [f"c{n}" for n in range(WIDE)]
    project.write("in.csv", "kind,n\n" + "b,1\na,2\n" * 100_000 + "b,0.5\n")
    windows = {name: f"lag(n, {place}) over (partition by kind)" for place, name in enumerate(names)}
    totals = {name: f"count({name}) + sum(n)" for name in names}
    steps = [{"read": "in.csv"}, {"derive": windows}, {"aggregate": {"by": "kind", **totals}}]
    assert project.json(json.dumps({"pipeline": steps})) == [
        {"kind": kind, **{name: rows - place + total for place, name in enumerate(names)}}
        for kind, rows, total in (("b", 100_001, 100_000.5), ("a", 100_000, 200_000))
    ]


@pytest.mark.parametrize(("step", "over"), [("aggregate", ""), ("derive", " over ()")])
def test_one_of_many_totals_that_nothing_uses_cannot_fail(project, step, over):
    totals = {f"c{n}": f"count(n) filter (where n > {n}){over}" for n in range(WIDE)} | {"overflows": f"sum(n){over}"}
    steps = [{"use": {"value": [{"n": 2**63 - 1}] * 2}}, {step: totals}, {"select": "c1"}, {"limit": 1}]
    assert project.json(json.dumps({"pipeline": steps})) == [{"c1": 2}]


def test_the_fields_of_wide_records_are_null_where_the_record_is(project):
    record = {"*": 1, "^a$": [2], "blank": None, "inner": {"a": 3}, **{f"c{n}": n for n in range(WIDTH)}}
    rows = [{"one": record, "other": None}, {"one": None, "other": record}]
    project.write("in.json", json.dumps(rows))
    assert project.json("- read: in.json\n- unnest: [one, other]") == [
        {f"{name}.{field}": own and own[field] for name, own in entry.items() for field in record} for entry in rows
    ]
