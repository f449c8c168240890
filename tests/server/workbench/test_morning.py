"""Looking after pipelines: the overview, a load that is finished from the browser, and runs without effects."""

import re

import openpyxl
import pytest
from playwright.sync_api import expect

from tests.databases.conftest import postgres  # noqa: F401
from tests.formats.excel.test_libreoffice import saved_by_libreoffice
from tests.server.workbench.conftest import SALES

pytestmark = pytest.mark.slow

LOAD = """\
environment: {db: "%s"}
pipeline:
  - shops:
      - read: inbox/${item}.csv
        incremental: id
      - check: amount > 0
      - write: {database: "${db}", table: sales, mode: append}
    foreach: [north, south]
"""


def test_a_load_into_postgresql_that_fails_halfway_is_finished_from_the_browser(bench, postgres):  # noqa: F811
    bench.refusals, page, folder = [409], bench.page, bench.api.folder
    (folder / "inbox").mkdir()
    bench.file.write_text(LOAD % postgres.url)
    (report := bench.file.with_stem("totals")).write_text(
        f"pipeline: [read: {{database: '{postgres.url}', query: select sum(amount) from sales}}, write: total.csv]"
    )
    for north, south in (("1,10\n", "2,20\n"), ("1,10\n3,30\n", "2,20\n4,40\n6,-60\n")):
        (folder / "inbox/north.csv").write_text(f"id,amount\n{north}")
        (folder / "inbox/south.csv").write_text(f"id,amount\n{south}")
        for name in (bench.name, "totals"):
            bench.api.post(f"pipelines/{name}/run")
    assert postgres.sql("select id from sales order by id") == [(1,), (2,), (3,)]

    bench.visit("pipelines")
    row, totals = (
        page.get_by_role("row").filter(has=page.get_by_role("link", name=name)) for name in (bench.name, "totals")
    )
    expect(row).to_contain_text(re.compile(r"failed.*amount > 0.*last success.*out of daterun \d+ failed"))
    expect(row.get_by_role("list", name="Targets of")).to_have_text(
        [re.compile("2 rows, up to id = 3"), re.compile("1 row, up to id = 2")]
    )
    expect(totals).to_contain_text(re.compile("succeeded.*total.csv out of dateit is made from table sales"))
    expect(page.get_by_text("2 of 2 need attention")).to_be_visible()
    row.get_by_text("failed", exact=True).click()
    expect(page.get_by_role("region", name="Bad rows of").locator("td")).to_have_text(
        ["6", "-60", "amount > 0 is false"]
    )

    bench.visit("files")
    page.get_by_label("Upload into folder").fill("inbox")
    bench.drop("south.csv", "id,amount\n2,20\n4,40\n6,60\n")
    bench.click("Replace")
    expect(page.get_by_text("Uploaded")).to_be_visible()
    bench.visit(f"pipelines/{bench.name}")
    changes = bench.tab("Changes")
    bench.click("Show what a run would change")
    expect(changes.get_by_role("heading")).to_contain_text("2 rows added (3 → 5 rows")
    bench.click("Run")
    expect(page.get_by_role("status").filter(has_text="succeeded")).to_be_visible()
    expect(bench.tab("Changes")).to_contain_text("from before the latest run")
    assert postgres.sql("select id, amount from sales order by id") == [(n, n * 10) for n in (1, 2, 3, 4, 6)]

    bench.visit("pipelines")
    expect(row).to_contain_text("3 rows, up to id = 6")
    expect(row).not_to_contain_text("out of date")
    expect(totals).to_contain_text("has since written table sales")
    bench.api.post("pipelines/totals/run")
    expect(page.get_by_text("attention")).to_be_hidden()
    report.unlink()


def test_a_success_hides_neither_an_earlier_failure_nor_its_own_setbacks(bench):
    bench.file.write_text("pipeline: [fail: broken]")
    failed = bench.api.post(f"pipelines/{bench.name}/run").json()["id"]
    checks = "{check: amount > 10, rejects: bad.csv}, {check: id > 1, on_failure: skip}"
    bench.file.write_text(f"pipeline: [read: orders.csv, {checks}, write: gone.csv]")
    bench.api.post(f"pipelines/{bench.name}/run")
    (bench.api.folder / "gone.csv").unlink()
    bench.visit("pipelines")
    row = bench.page.get_by_role("row", name=bench.name)
    expect(row).to_contain_text(re.compile("succeeded 1 step failed 1 row rejected.*last failed.*gone.csv +removed"))
    expect(row.locator(".earlier a")).to_have_attribute("href", f"#/runs/{failed}")
    expect(bench.page.get_by_text("1 of 1 needs attention")).to_be_visible()


def test_runs_are_filtered_by_pipeline_and_status(bench):
    bench.file.write_text(SALES)
    bench.api.post(f"pipelines/{bench.name}/run")
    for file in (bench.file.name, "other.yaml"):
        bench.api.service.history.add_unstarted(file, "schedule 0 6 * * *", "missed", "the server was down")
    bench.visit("runs")
    bench.page.get_by_label("Status").select_option("missed")
    expect(rows := bench.page.locator("tbody tr")).to_have_count(2)
    bench.page.get_by_label("Pipeline", exact=True).select_option(bench.name)
    expect(rows).to_have_count(1)
    rows.get_by_role("link").click()
    expect(bench.page.get_by_role("alert")).to_have_text("the server was down")
    bench.page.go_back()
    bench.page.get_by_label("Status").select_option("")
    expect(rows.locator(".pill")).to_have_text(["missed", "succeeded"])


def test_a_webhook_shows_its_secret_or_why_it_is_shut(bench):
    bench.file.write_text("triggers: [webhook: open, {webhook: closed, secret_variable: NOT_SET}]\npipeline: [now]\n")
    bench.visit("pipelines")
    row = bench.page.get_by_role("row", name=bench.name)
    expect(row).to_contain_text(re.compile("closed Secretshut set the server's environment variable NOT_SET"))
    row.get_by_role("button", name="Secret").first.click()
    address, secret = (bench.page.get_by_label(label, exact=True).input_value() for label in ("Address", "Secret"))
    answer = bench.api.post(address, headers={"Authorization": f"Bearer {secret}"})
    assert bench.api.ended(answer.json()["id"])["status"] == "succeeded"


def test_the_editor_counts_rows_and_follows_one(bench):
    bench.open(SALES)
    trace, counts = bench.tab("Trace"), bench.page.locator(".outline .count")
    bench.page.get_by_label("Follow the rows where").fill("country = 'FR'")
    bench.click("Count rows")
    expect(trace.get_by_role("row", name="filter")).to_contain_text("1 matching row went here")
    expect(counts).to_have_text(["3 rows", "2 rows", "2 rows"])
    bench.page.set_viewport_size({"width": 390, "height": 800})
    assert trace.get_by_role("group", name="Rows").evaluate("it => it.scrollWidth <= it.clientWidth")
    bench.set("least", "100")
    expect(trace).to_contain_text("from before your last change")
    expect(counts).to_have_text(["", "", ""])
    bench.click("Count rows")
    expect(counts).to_have_text(["3 rows", "1 row", "1 row"])
    assert bench.runs() == []


def test_libreoffice_opens_the_downloads(bench, tmp_path):
    (bench.api.folder / "mixed.csv").write_text('name,amount,day\n"Ann, B",1.5,2025-01-31\nZoe,-2,2025-02-01\n')
    bench.open("pipeline: [read: mixed.csv, write: out/mixed.xlsx]\n")
    bench.click("Run")
    output = bench.page.get_by_role("group", name="out/mixed.xlsx")
    buttons = {"a.csv": (bench.result, "CSV"), "b.xlsx": (bench.result, "Excel"), "c.xlsx": (output, "Download")}
    for name, button in buttons.items():
        (file := tmp_path / name).write_bytes(bench.download(*button))
        header, *rows = openpyxl.load_workbook(saved_by_libreoffice(file).with_suffix(".xlsx")).active.values
        assert header == ("name", "amount", "day")
        assert [(name, amount, day.day) for name, amount, day in rows] == [("Ann, B", 1.5, 31), ("Zoe", -2, 1)]
