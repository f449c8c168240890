"""From a user's own file to their result, and the slips on the way. One server and one browser serve them all."""

import csv
import io
import os
import re
import shutil
import sqlite3
import zipfile
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import polars as pl
import pytest
from playwright.sync_api import expect

from pipecfg.server.pool import INTERRUPTED
from pipecfg.server.triggers.launcher import Launcher
from pipecfg.server.triggers.schedules import ScheduleTrigger
from tests.server.conftest import Client
from tests.server.workbench import firefox
from tests.server.workbench.conftest import SALES

pytestmark = pytest.mark.slow

STOCK = "shop,unit price,qty,q2\nLeeds,1.10,3,0\nYork,2.50,1,9\nLeeds,0.20,7,0\n"
READ_STOCK = "pipeline:\n  - stock:\n      - read: stock.csv\n"
FUNCTIONS = """\
import time

def same(rows):
    return rows

def scaled(rows, by: dict[str, int]):
    return rows.assign(qty=rows["qty"] * by["qty"])

def stubborn(rows):
    try:
        open("started.txt", "w").close()
        time.sleep(600)
    except:
        pass
    return rows
"""


class _Source(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(b'[{"city": "Oslo"}, {"city": "Bern"}]')

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def source():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Source) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def api(tmp_path_factory, source):
    folder = tmp_path_factory.mktemp("served")
    (folder / "stock.csv").write_text(STOCK)
    (folder / "own.py").write_text(FUNCTIONS)
    client = Client(folder, urls=(source,), grace=30)
    yield client
    client.stop()


def upload(bench, name, text):
    file = {"name": name, "mimeType": "text/plain", "buffer": text.encode()}
    bench.page.locator("[type=file]").set_input_files(file)


def test_an_upload_becomes_a_downloaded_output(bench):
    name = "my stock"
    bench.visit("files")
    upload(bench, f"{name}.csv", STOCK)
    bench.page.get_by_role("table").get_by_role("link", name=f"{name}.csv").click()
    expect(bench.page.locator("th").first).to_have_text("shoptext")
    bench.click("Start a pipeline")
    bench.click("Create")
    expect(bench.faults).to_contain_text("No faults")
    bench.append(f"      - sort: shop\n      - write: out/{name}.csv\n")
    bench.click("Save and run")
    expect(bench.result.locator("td")).to_have_text(["Leeds", "2", "10", "York", "1", "1"])
    output = bench.page.get_by_role("group", name=f"out/{name}.csv")
    output.get_by_role("button", name="Open").click()
    expect(output.locator("tbody tr")).to_have_count(2)
    (bench.api.folder / "out/my stock.csv").write_text("a later run's")
    assert bench.download(output, "Download").split() == [b"shop,rows,total_qty", b"Leeds,2,10", b"York,1,1"]
    assert pl.read_excel(bench.download(bench.result, "Excel")).rows() == [("Leeds", 2, 10), ("York", 1, 1)]


def test_the_main_path_in_firefox(api, tmp_path):
    if not (program := shutil.which("firefox-esr")):
        assert os.environ.get("CI") != "true", "CI needs firefox-esr on PATH"
        pytest.skip("firefox-esr is not on PATH")
    (file := tmp_path / "fox.csv").write_text("shop,n\nLeeds,9007199254740993\n")
    with firefox.launch(program, tmp_path / "profile", downloads=tmp_path) as fox:
        fox.send("Navigate", url=f"{api.url}/#token={api.token}")
        fox.click("//nav/a[.='Files']")
        fox.type("//input[@type='file']", str(file))
        fox.find("//p[starts-with(., 'Uploaded')]")
        fox.click("//p/a[.='fox.csv']")
        fox.click("//button[.='Start a pipeline']")
        fox.click("//button[.='Create']")
        fox.find("//p[.='✓ No faults']")
        fox.click("//div[@class='heading']//button[.='Run']")
        fox.find("//section[@aria-label='Result']//td[.='9007199254740993']")
        fox.click("//button[.='CSV']")
        api.eventually(lambda: any(each.read_text() for each in tmp_path.glob("run-*.csv")))
    [download] = tmp_path.glob("run-*.csv")
    assert download.read_text().split() == ["shop,rows,total_n", "Leeds,1,9007199254740993"]


def test_a_file_that_needs_an_option_still_starts_a_pipeline(bench):
    bench.refusals = [422]
    (bench.api.folder / "days.csv").write_text("day\n01/02/2024\n")
    bench.visit("files/days.csv")
    expect(bench.page.get_by_role("alert")).to_contain_text("dates: day-first")
    bench.click("Start a pipeline")
    bench.click("Create")
    bench.append("          dates: day-first")
    bench.click("Save and run")
    expect(bench.result.locator("td")).to_have_text(["2024-02-01"])


def test_each_sheet_of_a_workbook_opens(bench):
    bench.open("pipeline:\n  - write: {path: out/two.xlsx, sheets: {Jan: [n: 1], Feb 25: [n: 2]}}\n")
    bench.click("Run")
    bench.click("Open")
    bench.click("Feb 25")
    expect(bench.page.get_by_role("region", name="Outputs").locator("td")).to_have_text(["2"])
    bench.visit("files/out%2Ftwo.xlsx")
    bench.click("Feb 25")
    expect(bench.page.locator("td")).to_have_text(["2"])
    bench.click("Start a pipeline")
    bench.click("Create")
    bench.click("Run")
    expect(bench.result.locator("td")).to_have_text(["1", "2"])


def test_a_drop_asks_before_it_replaces_and_takes_no_code(bench):
    bench.refusals = [403, 409]
    bench.visit("files")
    bench.drop("orders.csv", "new")
    bench.click("Cancel")
    expect(bench.page.get_by_text("left as it is")).to_be_visible()
    assert (bench.api.folder / "orders.csv").read_text() != "new"
    bench.drop("orders.csv", "new")
    bench.click("Replace")
    expect(bench.page.get_by_text("Uploaded")).to_be_visible()
    assert (bench.api.folder / "orders.csv").read_text() == "new"
    bench.drop("mine.py", "")
    expect(bench.page.get_by_role("alert")).to_contain_text("named like code")


def test_charts_and_folders_come_from_their_run(bench):
    steps = "      - plot: {path: out/qty.svg, x: shop, y: qty}\n      - write: {path: out/parts, partition_by: shop}\n"
    bench.open(READ_STOCK + "      - aggregate: {by: shop, qty: sum(qty)}\n" + steps)
    bench.click("Run")
    expect(chart := bench.page.get_by_role("img", name="qty.svg")).to_have_js_property("complete", True)
    assert chart.evaluate("image => image.naturalWidth") > 0
    archive = bench.download(bench.page.get_by_role("group", name="out/parts"), "Download")
    assert {Path(each).parent.name for each in zipfile.ZipFile(io.BytesIO(archive)).namelist()} == {
        "shop=Leeds",
        "shop=York",
    }


def test_all_bad_and_rejected_rows_are_paged_and_downloaded(bench):
    wide = ",".join(f"a_rather_long_name_{n}" for n in range(7))
    (bench.api.folder / "many.csv").write_text(f"n,{wide}\n" + "".join(f"{n},{wide}\n" for n in range(130)))
    bench.open("pipeline:\n  - read: many.csv\n  - check: n >= 60\n    rejects: low\n  - check: n >= 120\n")
    bench.click("Run")
    rejected, bad = (bench.page.get_by_role("region", name=name) for name in ("Rejected by", "Bad rows of"))
    rejected.get_by_role("button", name="Next").click()
    expect(rejected.locator("td:last-child")).to_have_text(["n >= 60 is false"] * 10)
    rows = list(csv.DictReader(io.StringIO(bench.download(bad, "CSV").decode())))
    assert [(row["n"], row["_error"]) for row in rows] == [(str(n), "n >= 120 is false") for n in range(60, 120)]
    expect(bench.page.get_by_role("alert").locator("pre").last).to_have_css("white-space", "pre")


def test_a_pipeline_is_renamed_and_deleted(bench):
    bench.open(SALES)
    bench.click("Rename")
    bench.page.get_by_label("Name", exact=True).fill("other name")
    bench.page.keyboard.press("Enter")
    expect(bench.page.get_by_role("heading", level=1)).to_have_text("other name")
    assert not bench.file.exists() and bench.file.with_stem("other name").read_text() == SALES
    bench.click("Delete")
    bench.page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(bench.page.get_by_role("heading", name="Pipelines")).to_be_visible()
    assert not bench.file.with_stem("other name").exists()


def test_a_path_is_completed(bench):
    (bench.api.folder / "in").mkdir()
    (bench.api.folder / "in/the orders.csv").write_text("a\n1\n")
    with bench.page.expect_response("**/api/files"):
        bench.open("pipeline:\n")
    bench.append("  - read: in/the")
    bench.complete("orders.csv")
    assert bench.text() == "pipeline:\n  - read: in/the orders.csv"


def test_a_form_gives_a_function_rows_or_a_file_as_a_dataframe(bench):
    bench.file.write_text("strategies: [own.py]\npipeline: [now]\n")
    bench.visit("strategies/scaled")
    bench.page.get_by_label("byrequired").fill("{qty: 2}")
    bench.page.get_by_label("JSON or YAML").fill("[{qty: 4}]")
    bench.click("Run scaled")
    expect(bench.result.locator("td")).to_have_text(["8"])
    upload(bench, "posted.csv", "qty\n5\n")
    bench.click("Run scaled")
    expect(bench.result.locator("td")).to_have_text(["10"])
    bench.visit("runs")
    expect(bench.page.get_by_role("link", name=re.compile(r"^scaled #"))).to_have_count(2)


def test_rows_and_forms_read_a_database_and_the_web(bench, source):
    with closing(sqlite3.connect(bench.api.folder / "shop.db")) as db:
        db.executescript("create table t (n integer); insert into t values (7)")
    bench.open(
        f"pipeline:\n  - a: [read: {{database: 'sqlite:///shop.db', table: t}}]\n  - b:\n    - read: {source}/c.json\n"
    )
    for line, cells in ((0, ["7"]), (1, ["Oslo", "Bern"])):
        bench.page.get_by_role("navigation", name="Steps").get_by_role("button").nth(line).click()
        expect(bench.rows.locator("td")).to_have_text(cells)
    bench.visit("strategies/read")
    bench.page.get_by_label("database", exact=True).fill("sqlite:///shop.db")
    bench.page.get_by_label("table", exact=True).fill("t")
    bench.click("Run read")
    expect(bench.result.locator("td")).to_have_text(["7"])
    bench.visit("strategies/request")
    bench.page.get_by_label("urlrequired").fill(f"{source}/cities")
    bench.click("Run request")
    expect(bench.result).to_contain_text("Bern")


def test_triggers_and_their_runs_appear_without_a_reload(bench):
    bench.visit("pipelines")
    expect(bench.page.get_by_role("heading", name="Pipelines")).to_be_visible()
    (listener := bench.file.with_stem("listener")).write_text("triggers: [event: done]\npipeline: [now]\n")
    triggers = "[webhook: in, {schedule: 0 6 29 2 *, timezone: Asia/Tokyo}]"
    bench.file.write_text(f"triggers: {triggers}\npipeline: [emit: done]\n")
    row = bench.page.get_by_role("row", name=bench.name)
    expect(row).to_contain_text(re.compile(r"POST /hooks/in.*\(Asia/Tokyo\)next Feb 28, \d+, 9:00\sPM UTC"))
    expect(bench.page.get_by_role("row", name="listener")).to_contain_text("event: done")
    bench.visit("runs")
    bench.api.eventually(lambda: any(each.read_text() for each in bench.api.service.state_folder.glob("webhooks/in-*")))
    [secret] = (each.read_text() for each in bench.api.service.state_folder.glob("webhooks/in-*"))
    assert bench.api.post(f"{bench.api.url}/hooks/in", headers={"Authorization": f"Bearer {secret}"}).is_success
    expect(row).to_contain_text(re.compile("succeeded.*webhook in"))
    expect(bench.page.get_by_role("row", name="listener")).to_contain_text(re.compile("succeeded.*event done"))
    listener.unlink()


def test_enter_takes_no_completion_that_was_not_chosen(bench):
    bench.open(READ_STOCK)
    bench.append("      - filter: qty > ")
    bench.page.keyboard.type("2\n- sort: q", delay=150)
    expect(bench.offered).to_be_visible()
    bench.page.keyboard.press("Enter")
    assert bench.text() == f"{READ_STOCK}      - filter: qty > 2\n      - sort: q\n      "


def test_a_version_that_was_not_seen_does_not_run(bench):
    bench.open("pipeline: [use: mine]\n")
    bench.file.write_text("pipeline: [use: theirs]\n")
    expect(bench.page.get_by_text("The file has changed")).to_be_visible()
    bench.click("Save")
    bench.click("Cancel")
    bench.click("Run")
    expect(bench.page.get_by_role("dialog")).to_be_visible()
    assert bench.runs() == []
    bench.click("Take theirs")
    bench.click("Run")
    expect(bench.result).to_contain_text("theirs")


def test_rows_are_marked_once_their_step_is_edited(bench):
    bench.open(f"{READ_STOCK}      - filter: qty > 0")
    bench.step("filter")
    expect(bench.rows.locator("tbody tr")).to_have_count(3)
    bench.append(" + 5")
    bench.click("Show again")
    expect(bench.rows.locator("tbody tr")).to_have_count(1)
    expect(bench.rows.get_by_text("before your last change")).to_be_hidden()


def test_a_form_shows_a_failure(bench):
    bench.visit("strategies/check")
    bench.page.get_by_label("rules").fill("amount > 10")
    bench.click("Run check")
    expect(bench.page.get_by_role("alert")).to_contain_text("amount > 10 is false in 1 row")


def test_a_double_click_is_one_run_which_a_bare_except_cannot_save(bench):
    bench.open("strategies: [own.py]\npipeline:\n  - read: stock.csv\n  - stubborn\n  - write: never.csv\n")
    (bench.api.folder / "started.txt").unlink(missing_ok=True)
    bench.page.get_by_role("button", name="Run", exact=True).dblclick()
    bench.api.eventually((bench.api.folder / "started.txt").exists)
    bench.page.reload()
    bench.click("Cancel")
    expect(bench.page.get_by_role("status").filter(has_text="cancelled")).to_be_visible()
    assert [run["status"] for run in bench.runs()] == ["cancelled"]
    assert not (bench.api.folder / "never.csv").exists()


def test_an_interrupted_run_is_started_again(bench):
    bench.file.write_text("strategies: [own.py]\npipeline: [use: 1, stubborn]\n")
    (started := bench.api.folder / "started.txt").unlink(missing_ok=True)
    id = bench.api.post(f"pipelines/{bench.name}/run?wait=false").json()["id"]
    bench.api.eventually(started.exists)
    service = bench.api.service
    service._runners.stop(service._active[id][1], INTERRUPTED)  # as the server's stop does
    bench.api.ended(id)
    assert bench.api.post(f"pipelines/{bench.name}/rename", json={"name": "resumed"}).is_success
    bench.file.with_stem("resumed").write_text("pipeline: [use: again]\n")
    bench.file.write_text("pipeline: [use: another]\n")
    bench.visit(f"runs/{id}")
    bench.click("Start again")
    expect(bench.result).to_contain_text("again")


def test_a_run_shows_the_values_that_were_set(bench):
    bench.open(
        f"environment: {{shops: [Leeds]}}\n{READ_STOCK}      - filter: shop in ${{shops}}\n      - select: qty\n"
    )
    bench.set("shops", "[York, Hull]")
    bench.click("Run with these")
    expect(bench.result.locator("td")).to_have_text(["1"])
    bench.tab("History").get_by_role("link").first.click()
    expect(bench.page.locator(".page .given")).to_contain_text("shops: [York, Hull]")


def test_columns_keep_their_order_and_numbers_their_digits(bench):
    (bench.api.folder / "years.csv").write_text("shop,year,n\nLeeds,2024,0.1\nLeeds,2024,0.2\nLeeds,2025,1.5\n")
    pivot = "  - pivot: {index: shop, columns: year, values: n, aggregate: sum}\n"
    bench.open(f"pipeline:\n  - read: years.csv\n{pivot}  - derive:\n      d: cast(1.1 as decimal(5,2))\n")
    bench.click("Run")
    expect(bench.result.locator("td")).to_have_text(["Leeds", "0.3", "1.5", "1.10"])


def test_a_column_with_a_space_is_completed_as_valid_yaml(bench):
    bench.open(READ_STOCK)
    for typed, rest in (("filter: uni", " > 1"), ("sort: uni", " desc"), ("aggregate:\n          by: uni", "")):
        bench.append(f"\n      - {typed}")
        bench.complete("unit price")
        bench.page.keyboard.insert_text(rest)
    bench.append("\n          n: count(*)")
    bench.click("Save and run")
    expect(bench.result.locator("td")).to_have_text(["2.5", "1", "1.1", "1"])


def test_a_conflict_is_merged_by_hand(bench):
    bench.refusals = [412]
    bench.open(SALES)
    bench.append("# both")
    bench.file.write_text(f"{SALES}# both")
    bench.click("Save")
    expect(bench.page.get_by_text("Saved", exact=True)).to_be_visible()
    bench.append(" and mine")
    bench.file.write_text(f"{SALES}# theirs")
    bench.click("Save")
    bench.click("Keep mine")
    expect(bench.page.get_by_text("Saved", exact=True)).to_be_visible()
    assert bench.file.read_text() == f"{SALES}# both and mine"


@pytest.mark.parametrize(
    "steps", ["      - read: stocks.csv\n      - filter: price > 1\n", "       - now\n      - now\n      - now\n"]
)
def test_one_slip_is_one_fault_on_its_line(bench, steps):
    bench.open(f"pipeline:\n  - job:\n{steps.replace('now', 'use: 1')}")
    expect(bench.faults.locator("b")).to_have_text(["Line 3"])


def test_unchecked_columns_are_named(bench):
    bench.open(f"strategies: [own.py]\n{READ_STOCK}      - same\n      - filter: missing > 1\n")
    expect(bench.faults).to_contain_text("from 'same' on, the columns of job 'stock' are not known")


def test_rows_reach_every_step_and_messages_are_shown(bench):
    bench.open(
        "pipeline:\n  - job: [limit: 2, log: hello, select: a, stop: enough]\nfinally:\n  - use: ${run.status}\n"
    )
    bench.set("JSON, for the first step", '[{"a": 1, "b": 2}, {"a": 3, "b": 4}, {"a": 5, "b": 6}]')
    bench.step("log")
    expect(bench.rows.locator("td")).to_have_text(["1", "2", "3", "4"])
    expect(bench.rows.get_by_role("region", name="Messages")).to_contain_text("hello")
    bench.step("use")
    expect(bench.rows).to_contain_text("succeeded")
    bench.click("Run")
    expect(bench.page.get_by_role("region", name="Messages").locator("pre")).to_have_text(["hello", "enough"])


def test_a_pipeline_in_several_files(bench):
    (part := bench.api.folder / "part.yaml").write_text(
        "pipeline:\n  - base:\n      - read: stock.csv\n      - check: qty > 1\n"
    )
    bench.open("include: [part.yaml]\npipeline:\n  - top:\n      - use: context:base\n")
    bench.step("read")
    expect(bench.rows.locator("tbody tr")).to_have_count(3)
    bench.refusals = [422]
    (graph := bench.tab("Graph")).locator("[data-step]", has_text="check").first.click()
    expect(graph.get_by_role("alert")).to_contain_text(re.compile(r"^part.yaml:4: "))
    bench.click("Run")
    expect(bench.page.get_by_role("alert")).to_contain_text(re.compile(r"^part.yaml:4: "))
    part.unlink()


def test_a_fault_in_a_sql_file_marks_no_line_of_the_config(bench):
    (bench.api.folder / "query.sql").write_text("select\n  missing\nfrom input\n")
    bench.open(f"{READ_STOCK}      - sql: {{file: query.sql}}\n")
    expect(bench.faults).to_contain_text("query.sql:2: ")
    expect(bench.page.locator(".fault-mark")).to_have_count(0)
    bench.click("Run")
    expect(bench.page.get_by_role("alert")).to_contain_text(re.compile(r"^query.sql:2: "))


def test_a_cancel_that_an_inner_config_swallows_still_ends_the_run(api):
    (api.folder / "inner.yaml").write_text(
        "strategies: [own.py]\npipeline: [read: stock.csv, stubborn, write: never.csv]\n"
    )
    (started := api.folder / "started.txt").unlink(missing_ok=True)
    outer = "pipeline: [run_pipeline: inner.yaml]\nfinally: [read: stock.csv, write: last.csv]\n"
    id = api.run(outer, params={"wait": False}).json()["id"]
    api.eventually(started.exists)
    assert api.post(f"runs/{id}/cancel").json()["status"] == "cancelled"
    assert [(api.folder / name).exists() for name in ("never.csv", "last.csv")] == [False, True]
    (api.folder / "inner.yaml").unlink()


def test_the_panels_fit_and_the_graph_keeps_the_focus(bench):
    bench.page.set_viewport_size({"width": 900, "height": 800})
    bench.open(f"{READ_STOCK}      - fail: {'a long reason ' * 20}\n")
    bench.step("read")
    expect(bench.rows.locator("tbody tr").last).to_be_in_viewport(ratio=1)
    (step := (graph := bench.tab("Graph")).locator('[data-step="0"]').first).click()
    expect(graph.locator("tbody tr")).to_have_count(3)
    expect(step).to_be_focused()
    bench.page.set_viewport_size({"width": 1280, "height": 800})
    history = bench.tab("History")
    bench.api.post(f"pipelines/{bench.name}/run")
    expect(history).to_contain_text("a long reason")
    assert history.evaluate("panel => panel.scrollWidth <= panel.clientWidth")


@pytest.mark.parametrize("token", ["100%sure", "“curly”"])
def test_an_odd_token_is_asked_for_again(bench, token):
    bench.refusals = [401]
    bench.page.goto(f"{bench.api.url}/#token={token}")
    bench.page.get_by_label("Token").fill(bench.api.token)
    bench.click("Sign in")
    expect(bench.page.get_by_role("heading", name="Pipelines")).to_be_visible()


def test_names_of_new_pipelines(bench):
    bench.refusals = [422]
    bench.visit("pipelines")
    bench.click("New pipeline")
    bench.page.get_by_label("Name").fill("a/b")
    bench.click("Create")
    expect(bench.page.get_by_role("alert")).to_contain_text("a pipeline's name is")
    bench.page.get_by_label("Name").fill("report.yaml")
    bench.click("Create")
    expect(bench.page.get_by_role("heading", level=1)).to_have_text("report")
    (bench.api.folder / "report.yml").write_text("pipeline: [now]\n")
    bench.visit("pipelines")
    expect(bench.page.get_by_role("link", name=re.compile("^report"))).to_have_text(["report", "report.yml"])


def test_a_schedule_that_finds_an_unknown_strategy_has_failed(bench):
    bench.file.write_text("triggers: [schedule: 0 0 29 2 *]\npipeline: [raed: stock.csv]\n")
    pipeline = bench.api.service.configs.get(bench.name)
    schedule = ScheduleTrigger(Launcher(bench.api.service), pipeline.config.triggers[0], now=0)
    schedule.poll(pipeline, now=1e9)
    bench.visit("pipelines")
    expect(bench.page.get_by_role("row", name=bench.name)).to_contain_text(
        re.compile("1 fault.*failed.*unknown strategy")
    )


def test_a_new_line_is_indented(bench):
    bench.open("pipeline:")
    bench.append("")
    bench.page.keyboard.type("\n- a:\n- now")
    assert bench.text() == "pipeline:\n  - a:\n      - now"


def test_strategies_are_found_by_format(bench):
    bench.visit("strategies")
    for word in ("csv", "excel"):
        bench.page.get_by_label("Filter strategies").fill(word)
        expect(bench.page.get_by_role("link", name="read", exact=True)).to_be_visible()
        expect(bench.page.get_by_role("link", name="limit")).to_be_hidden()
