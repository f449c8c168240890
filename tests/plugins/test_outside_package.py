"""Each test runs with the standard steps and with the package's, and expects the same of both."""

import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest

from pipecfg import ConfigError
from pipecfg.security.confinement import Confinement, confined

ENTRY_POINTS = """
[pipecfg.strategies]
top = pipecfg_outside:top
dump = pipecfg_outside:dump
shout = pipecfg_outside:shout
[pipecfg.formats]
feather = pipecfg_outside:feather
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    with zipfile.ZipFile(wheel := folder / "pipecfg_outside-1.0-py3-none-any.whl", "w") as archive:
        archive.write(Path(__file__).with_name("outside.py"), "pipecfg_outside.py")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: pipecfg-outside\nVersion: 1.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": ENTRY_POINTS,
            "RECORD": "",
        }.items():
            archive.writestr(f"pipecfg_outside-1.0.dist-info/{name}", text)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--disable-pip-version-check"]
    subprocess.run([*pip, "--target", folder / "site-packages", wheel], check=True)
    return folder / "site-packages"


@pytest.fixture(params=["standard", "outside"])
def kit(request, project, site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    rows = pl.DataFrame({"id": [2, 1], "amount": [7, 5]})
    rows.write_parquet(project.folder / "in.parquet")
    rows.write_ipc(project.folder / "in.feather")
    if request.param == "standard":
        return SimpleNamespace(first="limit: 1", by="sort", write="write", suffix="parquet")
    return SimpleNamespace(first="top: amount", by="top", write="dump", suffix="feather")


def test_it_runs(project, kit):
    config = f"- read: in.{kit.suffix}\n- {kit.first}\n- {kit.write}: out.csv\n- write: out.{kit.suffix}"
    assert "out.csv" in project.command("run", config).stdout
    assert project.read("out.csv") == "id,amount\n2,7\n"
    assert project.json(f"- read: out.{kit.suffix}") == [{"id": 2, "amount": 7}]


def test_check_follows_columns_and_files_past_it(project, kit):
    config = f"""
        - read: in.{kit.suffix}
        - {kit.by}: amuont
        - {kit.write}: out.csv
        - select: di
        - read: out.csv
        - read: absent.csv
    """
    faults = project.faults(config)
    assert [line for line, _ in faults] == [3, 5, 7]
    assert "'amount'?" in faults[0][1] and "'id'?" in faults[1][1] and "not found" in faults[2][1]
    assert not (project.folder / "out.csv").exists()


def two_jobs(kit):
    return f"""
        - make: [read: in.{kit.suffix}, {kit.first}, {kit.write}: out.csv]
        - other: [read: in.{kit.suffix}, {kit.write}: other.csv]
        - report: [read: out.csv]
    """


def test_a_job_needs_the_one_that_writes_its_file(project, kit):
    assert project.json(two_jobs(kit), "--job", "report") == [{"id": 2, "amount": 7}]
    assert not (project.folder / "other.csv").exists()


def test_the_graph_shows_its_files(project, kit):
    picture = project.command("graph", two_jobs(kit), "--format", "mermaid").stdout
    assert f"in.{kit.suffix}" in picture and "ƒ" not in picture
    assert picture.count("-->") == 5  # two reads of the input, two writes, and the read of out.csv


def test_a_test_writes_nothing_and_reads_what_would_be_written(project, kit):
    jobs = "\n".join(line.strip() for line in two_jobs(kit).splitlines())
    test = f"{{given: {{in.{kit.suffix}: [{{id: 9, amount: 1}}]}}, expect: [{{id: 9, amount: 1}}]}}"
    done = project.command("test", f"pipeline:{jobs}\ntests: [{test}]")
    assert done.exit_code == 0, done.output
    assert not (project.folder / "out.csv").exists()


def test_the_cache_skips_the_table_step_and_never_the_write(project, kit):
    config = f"- a: [read: in.{kit.suffix}, {kit.first}]\n  cache: true\n"
    config += f"- b: [use: context:a, {kit.write}: out.csv]\n  cache: true"

    def hits():
        found = []
        with project.context(config) as pc:
            pc.hook(SimpleNamespace(on_cache=lambda event: found.append(event.job) if event.hit else None))
            pc.execute()
        written = project.read("out.csv")
        (project.folder / "out.csv").unlink()
        return "a" in found, written

    assert [hits(), hits()] == [(False, "id,amount\n2,7\n"), (True, "id,amount\n2,7\n")]
    changed = pl.DataFrame({"id": [3], "amount": [8]})
    changed.write_parquet(project.folder / "in.parquet")
    changed.write_ipc(project.folder / "in.feather")
    assert hits() == (False, "id,amount\n3,8\n")


@pytest.mark.parametrize("target", ["../out.csv", ".hidden.csv", "steps.py"])
def test_confinement_allows_it_and_holds_it_to_the_folder(project, kit, target):
    head = f"- read: in.{kit.suffix}\n- {kit.first}\n"
    with confined(Confinement(project.folder)):
        assert len(project.result(f"{head}- {kit.write}: out.csv")) == 1
        with pytest.raises(ConfigError) as caught:
            project.result(f"{head}- {kit.write}: {target}")
    assert caught.value.refused and not (project.folder / target).exists()


def test_confinement_refuses_an_installed_function_that_declares_nothing(project, site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    assert project.result("- use: a\n- shout") == "A"
    with confined(Confinement(project.folder)), pytest.raises(ConfigError) as caught:
        project.result("- use: a\n- shout")
    assert caught.value.refused
