"""What a write changes is the same in every kind of target."""

import json
from pathlib import Path

import deltalake
import polars as pl
import pyarrow as pa
import pytest
import yaml
from deltalake import Field, Schema

from pipecfg import StepError
from tests.write.targets import KINDS, Target, elsewhere, mysql, postgres  # noqa: F401 - fixtures

CASES = {case["name"]: case for case in yaml.safe_load(Path(__file__).with_name("changes.yaml").read_text())}
ELSEWHERE = [("partitions", "spark"), ("csv partitions", "spark"), ("delta partitions", "spark"), ("partitions", "s3")]


def suits(name, kind):
    appends = any(write.get("mode") == "append" for write in CASES[name]["writes"])
    return CASES[name].get("only") in (None, *KINDS[kind][1]) and not (appends and kind == "parquet")


@pytest.mark.parametrize(
    ("name", "kind", "where"),
    [
        *(
            pytest.param(name, kind, "disk", marks=[pytest.mark.slow] * (kind in ("duckdb", "mysql")))
            for name in CASES
            for kind in KINDS
            if suits(name, kind)
        ),
        *(elsewhere(name, kind, where) for name in CASES for kind, where in ELSEWHERE if suits(name, kind)),
    ],
)
def test_case(project, request, name, kind, where):
    target, holds = Target(project, request, kind, where), CASES[name]["holds"]
    for write in map(dict, CASES[name]["writes"]):
        rows, error = write.pop("rows"), write.pop("fails", None)
        steps = [{step: write.pop(step)} for step in ("cast", "unnest") if step in write]
        if error is None:
            target.write(rows, *steps, **write)
        else:
            with pytest.raises(StepError, match=error):
                target.write(rows, *steps, **write)
    found = target.rows(*(column for column in ("id", "valid_from") if column in holds[0]))
    assert json.dumps(found, sort_keys=True) == json.dumps(holds, sort_keys=True)  # in which 2 is not 2.0


@pytest.mark.parametrize("kind", ["parquet", "folder", "delta", "sqlite"])
def test_a_code_that_was_read_as_a_float_is_not_respelt(project, request, kind):
    target = Target(project, request, kind)
    target.write([{"id": 1, "code": "A1"}])
    project.write("in.csv", "id,code\n2,1.10\n")
    with pytest.raises(StepError, match=r"1\.10 would be respelt"):
        target.write(None, {"read": "in.csv"}, mode="upsert", key="id")


@pytest.mark.parametrize("path", ["t.parquet", "t.csv"])
def test_empty_records_are_null_in_a_file_that_has_none(project, path):
    project.result(f"- write: {path}", input=[{"id": 1, "meta": {}}])
    assert project.json(f"- read: {path}") == [{"id": 1, "meta": None}]


@pytest.mark.parametrize("options", [{}, {"cache": True}])
@pytest.mark.parametrize("kind", ["jsonl", "folder", "delta", "postgres"])
def test_a_file_with_empty_records_leaves_their_type_open(project, request, kind, options):
    target = Target(project, request, kind)
    project.write("a.jsonl", '{"id": 1, "m": {}, "in": {"r": {}, "all": [{}]}}\n{"id": 2, "m": null}\n')
    project.write("b.jsonl", '{"id": 3, "m": {"x": 5}, "in": {"r": {"y": 1}, "all": [{"z": 1}]}}\n')
    for name in ("a.jsonl", "a.jsonl", "b.jsonl"):
        target.write(None, {"read": name} | options, mode="upsert", key="id")
    rows = target.rows("id")
    assert [row["id"] for row in rows] == [1, 2, 3] and rows[2]["m"] in ({"x": 5}, '{"x": 5}')


def test_the_text_of_kept_cells_stays_as_it_is(project):
    project.write("t.csv", 'id,n,price,note\n1,1,1.50,"a,\nb"\n2,2,$3, x \n')
    project.result("- write: {path: t.csv, mode: upsert, key: id, missing_columns: keep}", input=[{"id": 1, "n": 5}])
    assert project.read("t.csv") == 'id,n,price,note\n2,2,$3, x \n1,5,1.50,"a,\nb"\n'


def test_the_json_of_kept_values_stays_as_it_is(project):
    kept = ['"v":5,"r":{"x": 1.50}', '"v":"x","r":[1e2, "}"]', '"v":2.5,"r":null']
    project.write("t.jsonl", "".join(f'{{"id":{id},"n":0,{rest}}}\n' for id, rest in enumerate(kept)))
    rows = [{"id": id, "n": 1} for id in range(3)]
    project.result("- write: {path: t.jsonl, mode: upsert, key: id, missing_columns: keep}", input=rows)
    assert project.read("t.jsonl") == "".join(f'{{"id":{id},"n":1,{rest}}}\n' for id, rest in enumerate(kept))


def test_a_version_that_ends_keeps_its_json(project):
    for rows in (
        [{"id": 1, "n": 1, "v": 5}],
        [{"id": 2, "n": 1, "v": "x"}],
        [{"id": id, "n": 2, "v": 0} for id in (1, 2)],
    ):
        project.result("- write: {path: t.jsonl, mode: history, key: id, at: n}", input=rows)
    assert [json.loads(line)["v"] for line in project.read("t.jsonl").splitlines()] == [5, "x", 0, 0]


@pytest.mark.parametrize("kind", ["jsonl", "folder", "delta", "postgres"])
def test_a_history_of_records_has_a_version_only_for_a_change(project, request, kind):
    target = Target(project, request, kind)
    filled = '{"id": 1, "m": {"a": 1}, "l": [1]}\n'
    for lines in ('{"id": 1, "m": {}, "l": []}\n', filled, filled + '{"id": 2, "m": {"b": 1e22}, "l": [2.5]}\n', None):
        if lines:
            project.write("in.jsonl", lines)
        target.write(None, {"read": "in.jsonl"}, mode="history", key="id", new_columns="add")
    assert [row["id"] for row in target.rows("id")] == [1, 1, 2]


@pytest.mark.parametrize("kind", ["partitions", "delta partitions"])
def test_a_partition_key_keeps_its_type(project, request, kind):
    target = Target(project, request, kind)
    for row in ({"id": 1, "k": 5}, {"id": 2, "k": None}, {"id": 3, "k": "6"}):
        target.write([row], mode="append")
    with pytest.raises(StepError, match="cannot hold '007'"):
        target.write([{"id": 4, "k": "007"}], mode="append")
    target.write([{"id": 5, "k": "5"}], mode="replace_partitions")
    assert target.rows("id") == [{"id": 2, "k": None}, {"id": 3, "k": 6}, {"id": 5, "k": 5}]


def test_a_key_keeps_its_place_when_a_version_ends(project, request):
    target = Target(project, request, "partitions")
    for n in (1, 2):
        target.write([{"id": 1, "k": "a", "n": n, "m": n}], mode="history", key="id", at="n")
    assert list(target.rows("n")[0]) == ["id", "k", "n", "m", "valid_from", "valid_to"]


def test_a_field_of_a_delta_table_stays_not_null(project):
    records = pa.array([{"a": 1}, None], pa.struct([pa.field("a", pa.int64(), nullable=False)]))
    deltalake.write_deltalake(path := project.folder / "t", pa.table({"id": [1, 2], "s": records}))
    for rows in ([{"id": 3}], [{"id": 4, "s": {"a": 2}}, {"id": 4.5}]):
        project.result("- write: {path: t, mode: append, new_columns: add}", input=rows)
    assert pl.read_delta(path).sort("id")["s"].to_list() == [{"a": 1}, None, None, {"a": 2}, None]
    assert not deltalake.DeltaTable(path).schema().fields[1].type.fields[0].nullable


DELETES = "write: {path: t.csv, mode: upsert, key: id, delete_missing: true}"


@pytest.mark.parametrize(
    ("config", "says"),
    [
        (f"- {{read: in.csv, incremental: id}}\n- same\n- {DELETES}", "`incremental` gives only new ones"),
        (f"- a: [{{read: in.csv, incremental: id}}]\n- b: [use: 'context:a', {DELETES}]", "`incremental`"),
        ("- {read: in.csv, incremental: id}\n- run_pipeline: inner.yaml", "`incremental`"),
        (
            "- {same: {table: 1}, store: full}\n- {read: in.csv, incremental: id}\n"
            '- write: {path: t.csv, mode: upsert, key: id, delete_missing: "${context.full}"}',
            "`incremental`",
        ),
        (f"- read: in.csv\n- {{check: id > 1, rejects: bad}}\n- {DELETES}", "`rejects` has set aside"),
        (f"- a: [read: in.csv, check: id > 1, {DELETES}]\n  rejects: bad", "`rejects`"),
        (f"- a: [read: in.csv, {DELETES}]\n  foreach: [1, 2]", "the loop's other items"),
        ("- read: in.csv\n- write: {path: t.csv, mode: append, delete_missing: true}", "goes with `mode: upsert`"),
        ("- read: in.csv\n- write: {path: t.csv, missing_columns: keep}", "goes with `mode: upsert`"),
        ("- read: in.csv\n- write: {path: t.csv, mode: upsert, key: id, at: id}", "goes with `mode: history`"),
        ("- read: in.csv\n- write: {path: t.csv, mode: history}", "`key`"),
        ("- read: in.csv\n- write: {path: t.csv, mode: history, key: id, at: day}", "unknown column 'day'"),
        ("- read: in.csv\n- write: {path: t.csv, mode: history, key: id, at: id}", "part of the key"),
        ("- read: in.csv\n- write: {path: t.xlsx, mode: history, key: id}", "`mode: history` takes"),
    ],
)
def test_faults(project, config, says):
    def same(table):
        return table

    project.write("in.csv", "id\n1\n2\n")
    project.write("inner.yaml", f"pipeline:\n- {DELETES}")
    assert says in project.faults(config, same)[0][1]


def test_missing_keys_are_deleted_where_the_rows_are_whole(project):
    project.write("in.csv", "id\n1\n2\n")
    config = """
        - other: [read: in.csv, {check: id > 1, rejects: bad}]
        - each:
            - read: in.csv
            - filter: id = ${item}
            - write: {path: "t${item % 2}.csv", mode: upsert, key: id, delete_missing: true}
          foreach: ITEMS
    """
    project.result(config.replace("ITEMS", "[1, 2]"))
    assert (project.read("t1.csv"), project.read("t0.csv")) == ("id\n1\n", "id\n2\n")
    assert "two items of the loop" in str(project.failure(config.replace("ITEMS", "[1, 1]")))


@pytest.mark.parametrize(
    ("options", "row", "holds"),
    [
        ("mode: append", {"id": 2, "v": 2}, [(1, 1, 2), (2, 2, 4)]),
        ("mode: append, new_columns: add", {"id": 2, "v": 2, "w": 0}, [(1, 1, 2, None), (2, 2, 4, 0)]),
        ("mode: append, new_columns: add", {"id": 0.5, "v": 2}, [(0.5, 2, 4), (1, 1, 2)]),
        ("mode: upsert, key: id", {"id": 1, "v": 2}, [(1, 2, 4)]),
        ("mode: upsert, key: id, new_columns: add", {"id": 1, "v": 2, "w": 0}, [(1, 2, 4, 0)]),
        ("mode: upsert, key: id, delete_missing: true", {"id": 2, "v": 2}, [(2, 2, 4)]),
        ("mode: replace", {"id": 2, "v": 2}, [(2, 2, 4)]),
        ("mode: replace", {"id": 0.5, "v": 2, "w": 0}, [(0.5, 2, 4, 0)]),
    ],
)
def test_a_delta_table_keeps_its_rules_and_comments(project, options, row, holds):
    generated = {"delta.generationExpression": "v * 2"}
    fields = [Field("id", "long", False, {"comment": "ours"}), Field("v", "long"), Field("g", "long", True, generated)]
    deltalake.DeltaTable.create(path := project.folder / "t", Schema(fields), description="orders")
    project.result("- write: {path: t, mode: append}", input=[{"id": 1, "v": 1}])
    project.result(f"- write: {{path: t, {options}}}", input=[row])
    table = deltalake.DeltaTable(path)
    kept = {field.name: (field.nullable, field.metadata) for field in table.schema().fields}
    assert (kept["id"], kept["g"]) == ((False, {"comment": "ours"}), (True, generated))
    assert table.metadata().description == "orders"
    assert pl.read_delta(table).select("id", "v", "g", *["w"] * ("w" in row)).sort("id").rows() == holds
    with pytest.raises(StepError, match="null"):
        project.result(f"- write: {{path: t, {options}}}", input=[row | {"id": None}])
