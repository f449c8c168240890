"""A second opinion on workbooks, from a spreadsheet program."""

import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import openpyxl
import pytest

from pipecfg import PipelineContext

DEMO = Path(__file__).parents[3] / "demo"


def values(path):
    return {sheet.title: list(sheet.values) for sheet in openpyxl.load_workbook(path, data_only=True)}


def without_saved_values(path, copy):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
        for part in old.namelist():
            new.writestr(part, re.sub(rb"</f><v>[^<]*</v>", b"</f>", old.read(part)))
    return copy


def saved_by_libreoffice(path):
    if not shutil.which("soffice"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("LibreOffice Calc is not installed")
    profile = f"-env:UserInstallation={(path.parent / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", "--convert-to", "xlsx", "--outdir", path.parent / "saved", path]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    return path.parent / "saved" / path.name


@pytest.mark.slow
def test_libreoffice_calculates_the_same_totals(project):
    demo = shutil.copytree(DEMO, project.folder / "demo", ignore=shutil.ignore_patterns("out", ".pipecfg"))
    PipelineContext(demo / "pipeline.yaml").execute()
    written = demo / "out/rebates.xlsx"
    project.result(  # and a sheet that is added to the finished workbook
        "- read: demo/out/rebates.xlsx\n"
        "- write: {path: demo/out/rebates.xlsx, sheet: Added, totals: kg, chart: {x: cafe, y: kg, color: city}}"
    )
    bare = without_saved_values(written, project.folder / "bare.xlsx")
    assert values(bare)["Summary"][-1] == ("Total", None, None, None, None, None)
    saved = saved_by_libreoffice(bare)
    for sheet in ("Summary", "Invoices", "Added"):
        assert values(saved)[sheet][-1] == pytest.approx(values(written)[sheet][-1])
    assert [len(sheet._charts) for sheet in openpyxl.load_workbook(saved)] == [1, 0, 1, 0]
    assert project.result("- read: saved/bare.xlsx")["spent"].sum() == 12309.5
    project.result("- read: saved/bare.xlsx\n- write: {path: saved/bare.xlsx, sheet: Summary, chart: {y: kg}}")
    assert openpyxl.load_workbook(saved)["Summary"]["D2"].number_format.endswith("$#,##0.00")


CONDITIONS = [
    "n < 2", "not n < 2", "n is null", "n is not null and x > 1", "not (n > 1 or x > 1)", "n in (0, 3)",
    "n not in (0, null)", "n between 1 and 3", "abs(n - x * 2) / 2 >= 1", "-n < 0", "round(x) = 3",
    "round(x, 1) <> 0.5", "s = 'ab'", "s <> 'ab'", "s like 'a%'", "s ilike '%B'", "s not like '%*%'",
    "contains(s, '\"')", "length(s) = 2", "upper(s) in ('AB')", "ok", "not ok", "d >= '2024-03-01'",
    "d - date '2024-01-01' > 30", "month(d) = 1", "d + interval '12 hours' < '2024-01-31 13:00'",
]  # fmt: skip


@pytest.mark.slow
def test_libreoffice_agrees_on_subtotals_and_conditions(project):
    rows = [
        "a,0,0.5,ab,true,2024-01-31",
        "a,3,2.5,AB,false,2024-03-01",
        "b,,1.25,a*,,",
        'b,1,,"x""",true,2024-02-29',
        "b,,,,,",
    ]
    project.write("in.csv", "\n".join(["g,n,x,s,ok,d", *rows]))
    conditions = json.dumps({f"c{at}": condition for at, condition in enumerate(CONDITIONS)})
    steps = f"- read: in.csv\n- derive: {conditions}\n- write: {{path: o.xlsx, subtotals: g, highlight: {conditions}}}"
    table = project.json(steps)
    book = openpyxl.load_workbook(project.folder / "o.xlsx")  # which drops the formulas' saved values
    truth = book.create_sheet("Truth")
    for at, area in enumerate(book.active.conditional_formatting, 1):
        for row in range(2, 9):
            truth.cell(row - 1, at, "=" + re.sub(r"\$([A-Z]+)2", rf"Sheet1!\g<1>{row}", area.rules[0].formula[0]))
    book.active.row_dimensions[2].hidden = True  # as when its group is folded
    book.save(project.folder / "bare.xlsx")

    found = values(saved_by_libreoffice(project.folder / "bare.xlsx"))
    assert [row[:3] for row in found["Sheet1"]] == [row[:3] for row in values(project.folder / "o.xlsx")["Sheet1"]]
    for at, condition in enumerate(CONDITIONS):
        expected = [bool(row[f"c{at}"]) for row in table]
        assert [row[at] for row in found["Truth"]] == [*expected[:2], False, *expected[2:], False], condition
    assert list(project.result("- read: {path: saved/bare.xlsx, sheet: Sheet1}")["g"]) == list("aabbb")
