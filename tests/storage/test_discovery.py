"""Folders, globs, archives, Parquet, and files that change."""

import gzip
import io
import zipfile
from datetime import UTC, date, datetime

import polars as pl
import pytest
import zstandard

from pipecfg.errors import DataError, UsageError
from pipecfg.formats import archives
from pipecfg.formats.listing import MissingFile, list_files
from pipecfg.tables.source_sink import SourceError

CSV = b"n\n" + b"1\n" * 20


def parquet(columns):
    pl.DataFrame(columns).write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(content, others=()):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (("data.csv", content), *others):
            archive.writestr(name, data)
    return buffer.getvalue()


PACKERS = pytest.mark.parametrize(
    ("name", "pack"), [("in.CSV.GZ", gzip.compress), ("in.csv.zst", zstandard.compress), ("in.zip", zipped)]
)


@pytest.mark.parametrize("location", ["d", "d/*.csv", "d/**/*.csv"])
def test_files_are_stacked_and_typed_together(any_size, opened, collect, location):
    content = {"d/b.csv": "Title\n\nN;x\n2,5;b\n", "d/a.csv": "n\n1\n", "d/.a.csv": "?", "d/~$a.csv": "?"}
    table = collect(opened(content | {"d/README.txt": "?", "d/_SUCCESS": ""}, location, source="file"))
    assert table.to_dict(as_series=False) == {"n": [1.0, 2.5], "x": [None, "b"], "file": ["d/a.csv", "d/b.csv"]}


def test_an_existing_name_is_no_glob(opened, collect):
    assert collect(opened({"a[1].csv": "n\n1\n", "a1.csv": "n\n2\n"}, "a[1].csv")).item() == 1


def test_home(opened, collect, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert collect(opened({"home/a.csv": "n\n1\n"}, "~/a.csv")).item() == 1


@pytest.mark.parametrize(
    ("location", "says"),
    [
        ("data/order.csv", "'data/order.csv' not found. Did you mean 'data/orders.csv'"),
        ("dta/orders.csv", "Did you mean 'data/orders.csv'"),
        ("data/*.tsv", r"no file matches 'data/\*.tsv'"),
        ("notes", "holds no file"),
    ],
)
def test_missing(opened, location, says):
    with pytest.raises(MissingFile, match=says):
        opened({"data/orders.csv": CSV, "notes/a.md": ""}, location)


def test_formats_are_not_mixed(opened, collect):
    content = {"d/a.csv": CSV, "d/b.parquet": parquet({"n": [2]})}
    with pytest.raises(UsageError, match="csv and parquet"):
        opened(content, "d")
    assert collect(opened(content, "d", format="parquet")).item() == 2
    with pytest.raises(UsageError, match="format:"):
        opened(CSV, "in.bin")


@pytest.mark.parametrize(("suffix", "content"), [("csv", "n,own\n1,x\n"), ("parquet", parquet({"n": [1], "own": "x"}))])
def test_partitions(any_size, opened, collect, suffix, content):
    folders = ["k=a%2Fb/own=1/day=2024-01-02", "k=__HIVE_DEFAULT_PARTITION__/own=2/day=2024-01-03"]
    table = collect(opened({f"v=1/{folder}/0.{suffix}": content for folder in folders}, "v=1"))
    assert table.columns == ["n", "own", "k", "day"]
    assert table.rows() == [(1, "x", None, date(2024, 1, 3)), (1, "x", "a/b", date(2024, 1, 2))]


@PACKERS
def test_archives(any_size, opened, collect, name, pack):
    assert collect(opened(pack(CSV), name)).height == 20
    with pytest.raises(DataError, match="cannot be unpacked"):
        collect(opened(pack(CSV)[:-3], name))


@PACKERS
def test_archives_expand_only_so_far(monkeypatch, opened, collect, name, pack):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1000)
    with pytest.raises(DataError, match="200 times"):
        collect(opened(pack(CSV + b"1\n" * 500_000), name))


def test_archives_of_several_parts(opened, collect):
    others = [("more.csv", "n\n2\n"), ("__MACOSX/._data.csv", "?"), ("notes.pdf", "?")]
    assert collect(opened(zipped("n\n1\n", others), "in.zip"))["n"].to_list() == [1, 2]
    assert collect(opened(zstandard.compress(CSV) + zstandard.compress(b"2\n"), "in.csv.zst")).height == 21


def test_parquet_types(any_size, opened, collect):
    first = {
        "n": pl.Series([1], dtype=pl.UInt8),
        "big": pl.Series([2**63], dtype=pl.UInt64),
        "kind": pl.Series(["a"], dtype=pl.Categorical),
        "at": pl.Series([datetime(2024, 1, 1, 9)]).dt.replace_time_zone("Europe/Rome"),
        "record": [{"a": 1, "b": "x"}],
    }
    source = opened(
        {"a.parquet": parquet(first), "b.parquet": parquet({"record": [{"c": 2}], "n": [2.5]})}, "*.parquet"
    )
    table = collect(source)
    assert table.schema == source.columns and table.schema["at"] == pl.Datetime("us", "Europe/Rome")
    assert table.rows() == [
        (1.0, str(2**63), "a", datetime(2024, 1, 1, 8, tzinfo=UTC), {"a": 1, "b": "x", "c": None}),
        (2.5, None, None, None, {"a": None, "b": None, "c": 2}),
    ]


def test_parquet_gets_filters_pushed_down(any_size, opened):
    plan = opened(parquet({"n": [1], "m": [2]}), "in.parquet").scan().filter(pl.col("n") > 0).select("n").explain()
    assert "SELECTION" in plan and "1/2 COLUMNS" in plan


def test_bad_parquet(opened):
    with pytest.raises(DataError, match="not a readable Parquet"):
        opened(CSV, "in.parquet")
    with pytest.raises(DataError, match=r"b\.parquet: column 'n' is text, but integer"):
        opened({"a.parquet": parquet({"n": [1]}), "b.parquet": parquet({"n": ["x"]})}, "?.parquet")


EITHER = pytest.mark.parametrize(("name", "content"), [("in.csv", CSV), ("in.parquet", parquet({"n": [1] * 20}))])


@EITHER
def test_a_small_file_may_change(opened, collect, tmp_path, name, content):
    source = opened(content, name)
    (tmp_path / name).write_text("other")
    assert collect(source).height == 20


@EITHER
def test_a_large_file_may_go_but_not_change(as_large, opened, collect, tmp_path, name, content):
    as_large()
    source = opened(content, name)
    (tmp_path / name).unlink()
    assert collect(source).height == 20
    source = opened(content, name)
    (tmp_path / name).write_text("other")
    with pytest.raises(SourceError, match=f"{name} has changed"):
        collect(source)


DELTA = {"lake/t/_delta_log/00000000000000000000.json": "{}", "lake/t/k=1/a.parquet": parquet({"n": [1]})}
ICEBERG = {"lake/t/metadata/00001-9c12.metadata.json": "{}", "lake/t/data/a.parquet": parquet({"n": [1]})}


@pytest.mark.parametrize("as_url", [False, True])
@pytest.mark.parametrize(
    ("content", "kind", "location"),
    [
        *((ICEBERG, "Iceberg", each) for each in ("lake", "lake/t", "lake/t/data", "lake/*", "**/*.parquet")),
        *((DELTA, "Delta Lake", each) for each in ("lake/t/k=1", "lake/*/*/*.parquet", "**/*.parquet")),
        (DELTA | {"lake/other.parquet": parquet({"n": [1]})}, "Delta Lake", "lake"),
    ],
)
def test_the_files_of_table_formats_are_refused(opened, tmp_path, content, kind, location, as_url):
    with pytest.raises(UsageError, match=kind):
        opened(content, f"file://{tmp_path}/" * as_url + location)


def test_a_zipped_table_is_refused_but_one_named_file_is_read(opened, collect):
    with pytest.raises(UsageError, match="Delta Lake"):
        opened(zipped(CSV, DELTA.items()), "in.zip", format="parquet")
    assert collect(opened(DELTA, "lake/t/k=1/a.parquet")).item() == 1
    assert collect(opened({"d/metadata/cat.metadata.json": '{"n": 1}'}, "d")).item() == 1


@pytest.mark.parametrize("stray", ["export.log", "notes.txt", "x.dat"])
@pytest.mark.parametrize("location", ["d", "d/*", "in.zip"])
def test_a_stray_file_is_left_out_with_a_warning(opened, collect, monkeypatch, location, stray):
    monkeypatch.setattr("pipecfg.formats.left_out.report", (warnings := []).append)

    def content(text):
        return {"d/a.csv": "n\n1\n", f"d/{stray}": text, "in.zip": zipped("n\n1\n", [(stray, text)])}

    assert collect(opened(content("All done\n"), location)).rows() == [(1,)]
    assert len(warnings) == 1 and stray in warnings[0]
    with pytest.raises(DataError, match=f"{stray} may hold rows.*`format: {stray[-3:]}`"):
        opened(content("n\n2\n"), location)
    assert collect(opened(content("n\n2\n"), location, format=stray[-3:])).rows() == [(1,), (2,)]


@pytest.mark.parametrize(("name", "text", "where"), [("a.csv.1", "N\n2\n", "d"), ("export", '"n"\r\n2\r\n', "d/*")])
def test_a_file_of_another_name_that_holds_the_table_is_not_left_out(opened, collect, name, text, where):
    content = {"d/a.csv": "n\n1\n", f"d/{name}": text}
    with pytest.raises(DataError, match=rf"{name} may hold rows.*`format: csv`.*\*\.csv"):
        opened(content, "d")
    assert collect(opened(content, where, format="csv")).rows() == [(1,), (2,)]
    assert collect(opened(content, "d/*.csv")).rows() == [(1,)]
    with pytest.raises(DataError, match=rf"{name} may hold rows.*`format: csv`.*\*\.csv"):
        opened({"d/0.txt": "All done\n", "d/z.txt": "All done\n", **content}, "d")


def test_generic_suffixes_alone_are_tables(opened, collect):
    assert collect(opened({"d/a.log": "n\n1\n", "d/b.txt": "n\n2\n"}, "d")).rows() == [(1,), (2,)]


def test_listing_files_of_any_kind(tmp_path):
    for name in ("d/b.png", "d/_SUCCESS", "d/.hidden", "d/sub/a.md", "other/c.md"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "d/link").symlink_to(tmp_path / "other")
    assert list(list_files("d", tmp_path)) == ["_SUCCESS", "b.png", "sub/a.md"]
    assert list_files("d/s*", tmp_path) == {"sub/a.md": tmp_path / "d/sub/a.md"}
    assert list(list_files("d/b.png", tmp_path)) == ["b.png"]
    with pytest.raises(MissingFile, match=r"Did you mean 'd/b\.png'"):
        list_files("d/b.pn", tmp_path)


@pytest.mark.parametrize("source", ["m", "m/*.csv", "m/**/*"])
@pytest.mark.parametrize("target", ["m/all.csv", "m/all.parquet", "{path: m/by, partition_by: n}"])
def test_the_output_is_no_input(project, source, target):
    project.write("m/1.csv", "n,k\n1,a\n")
    for _ in range(2):
        assert project.json(f"- read: {source}\n- write: {target}") == [{"n": 1, "k": "a"}]


def test_what_an_earlier_step_writes_is_input_and_so_is_a_folder_that_is_rewritten(project):
    project.write("m/1.csv", "n\n1\n")
    assert len(project.result("- read: m/1.csv\n- write: m/2.csv\n- read: m\n- write: lake/")) == 2
    assert len(project.result("- read: lake/*.parquet\n- write: lake/\n- read: lake")) == 2


@pytest.mark.parametrize("step", ["read: m", "read: m/*/a.csv", "read: m/**/*.csv", "load: m", "load: m/*/*"])
def test_a_broken_link_is_not_passed_over(project, step):
    project.write("m/1/a.csv", "n\n1\n")
    (project.folder / "m/2").symlink_to("unmounted")
    done = project.command("run", f"- {step}")
    assert done.exit_code and "m/2 cannot be read" in done.stderr


@pytest.mark.parametrize("pattern", ["m/*/a.csv", "m/*/*.csv", "m/**/*.csv", "m/**"])
def test_a_closed_folder_is_not_passed_over(project, monkeypatch, pattern):
    for name in "12":
        project.write(f"m/{name}/a.csv", "n\n1\n")
    monkeypatch.setattr("os.access", lambda path, _: not str(path).endswith("m/2"))  # root may open anything
    done = project.command("run", f"- read: {pattern}")
    assert done.exit_code and "m/2 cannot be read" in done.stderr


@pytest.mark.parametrize(
    ("source", "output", "is_fault"),
    [
        ("in/*.csv", "in/all-${today}.csv", True),
        ("in", "in/done/${previous | length}.csv", True),
        ("in/*.csv", "in/done/${today}.csv", False),
        ("in/a.csv", "in/${'a'}.csv", False),
    ],
)
def test_an_output_with_a_changing_name_that_would_be_read_back(project, source, output, is_fault):
    project.write("in/a.csv", "n\n1\n")
    done = project.command("run", f"- read: {source}\n- write: {output}")
    assert (done.exit_code, "count its rows twice" in done.stderr) == (2 * is_fault, is_fault)
